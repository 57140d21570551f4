import jax
import pytest


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(0)
    assert events, "JAX no longer reports compilations under this name"
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)

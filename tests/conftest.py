"""Settings for every test. Importing this starts no JAX back end."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several test processes share one GPU.

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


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

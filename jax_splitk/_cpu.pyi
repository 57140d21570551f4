"""The CPU's handlers, and direct launches for tests."""

from jax_splitk._planner import Call, Plan

def launch(call: Call, plan: Plan | None, workspace: int, workspace_bytes: int) -> None:
    """Runs the call on this thread, without XLA. The addresses must be those of host arrays of the stated sizes."""

def handlers() -> dict[str, object]:
    """A capsule for each custom call target."""

"""Recognises the functions that XLA applies to single elements, where a custom call would abort the process."""

import sys
import traceback

from jax.interpreters import mlir

SCALAR_BODIES = frozenset({"reduce", "reduce_window", "scatter", "select_and_scatter"})


def in_scalar_body(name: str) -> str:
    return f"it is inside the function that {name} applies to scalars, where XLA takes no custom call"


def enclosing_body() -> str | None:
    """Asks the lowering rules that are running. The program cannot tell: a `jit` in a body is a function of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        ctx = frame.f_locals.get("ctx") if frame.f_code.co_varnames[:1] == ("ctx",) else None
        if isinstance(ctx, mlir.LoweringRuleContext) and ctx.primitive and ctx.primitive.name in SCALAR_BODIES:
            return ctx.primitive.name
    return None

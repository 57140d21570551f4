"""Keeps custom calls out of the functions that XLA applies to single elements, where one would abort the process."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from jax_splitk._lowering import route
from jax_splitk._product import xla
from jax_splitk._product.labels import Product
from jax_splitk._rules import lowering
from jax_splitk._rules.primitive import product_p

SCALAR_BODIES = frozenset({"reduce", "reduce_window", "scatter", "select_and_scatter"})


def in_scalar_body(name: str) -> str:
    return f"it is inside the function that {name} applies to scalars, where XLA takes no custom call"


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, product: Product) -> Sequence[Any]:
    name = _enclosing_body()
    if name is None:
        return lowering._lower(ctx, *values, product=product)
    if not route.may_fall_back(product):
        raise route.refusal(product, in_scalar_body(name))
    rule = mlir.lower_fun(lambda *arrays: xla.compute(product, product.by_role(arrays)), multiple_results=False)
    results: Sequence[Any] = rule(ctx, *values)
    return results


def _enclosing_body() -> str | None:
    """Asks the lowering rules that are running. The program cannot tell: a `jit` in a body is a function of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        ctx = frame.f_locals.get("ctx") if frame.f_code.co_varnames[:1] == ("ctx",) else None
        if isinstance(ctx, mlir.LoweringRuleContext) and ctx.primitive and ctx.primitive.name in SCALAR_BODIES:
            return ctx.primitive.name
    return None


mlir.register_lowering(product_p, _lower, cacheable=False)

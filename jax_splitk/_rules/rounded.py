"""An identity that makes XLA compute its operand as written, and round it to its type.

XLA contracts a product and a sum into one multiply-add, regroups scalar factors, keeps a 16-bit value in f32, and
divides by a broadcast value through its reciprocal. Whether it does depends on what it fuses and broadcasts, and so on
the size of the batch. An optimisation barrier would stop that too, but only by writing every value to memory.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters.mlir import ir

from jax_splitk._product.dtypes import F64, allowing_64_bits

rounded_p = Primitive("jax_splitk_rounded")


def _rounded(x: jax.Array) -> jax.Array:
    """Only a NaN's payload changes, which is enough that no compiler may look through it."""
    integer = np.dtype(f"u{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integer)
    nan = lax.full_like(bits, np.array(np.nan, x.dtype).view(integer))
    return lax.bitcast_convert_type(lax.select(jnp.isnan(x), nan, bits), x.dtype)


def _quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    """Each operand depends on the other, so neither is a broadcast or a constant. Only a NaN result sees the change."""
    return _rounded(lax.div(lax.select(jnp.isnan(y), y, x), lax.select(jnp.isnan(x), x, y)))


def _in_f64(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return _rounded(function(x.astype(F64)).astype(x.dtype))


# On a GPU, a fusion goes to Triton or to XLA's own emitter according to its shape. They approximate these differently
# in f32, and call the same library in f64.
_ON_GPU = {"stablehlo.tanh": functools.partial(_in_f64, lax.tanh), "chlo.erf": functools.partial(_in_f64, lax.erf)}


def _maker(value: ir.Value) -> ir.Operation | None:
    if not isinstance(value, ir.OpResult):
        return None
    op = value.owner.operation
    return _maker(op.operands[0]) if op.name == "sdy.sharding_constraint" else op  # One follows each explicit result.


def _lower(ctx: mlir.LoweringRuleContext, x: ir.Value) -> Any:
    """Some operations are written again, here where `vmap` has added its broadcasts. XLA drops the unused original."""
    again: dict[str, Callable[..., jax.Array]] = {"stablehlo.divide": _quotient}
    if "cuda" in (ctx.platforms or ctx.module_context.platforms):
        again |= _ON_GPU
    op, given = _maker(x), cast(ShapedArray, ctx.avals_in[0])
    function, operands = (again[op.name], list(op.operands)) if op is not None and op.name in again else (_rounded, [x])
    with allowing_64_bits(given.dtype):
        return mlir.lower_fun(function, multiple_results=False)(
            ctx.replace(avals_in=[given] * len(operands)), *operands
        )


rounded_p.def_impl(functools.partial(xla.apply_primitive, rounded_p))
rounded_p.def_abstract_eval(lambda x: x)
ad.deflinear2(rounded_p, lambda cotangent, x: [cotangent])
batching.defvectorized(rounded_p)
mlir.register_lowering(rounded_p, _lower, cacheable=False)

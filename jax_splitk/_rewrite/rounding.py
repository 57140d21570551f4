"""What `batch_invariant` does with the elementwise arithmetic between products and sums: it is computed as written."""

from collections.abc import Iterable
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_splitk._product.dtypes import BF16, F16, F32, F64
from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite.substitute import is_unreduced
from jax_splitk._rules.rounded import rounded_p

# XLA merges these with what follows them only by skipping the rounding to 16 bits.
_SUMS = frozenset({lax.add_p, lax.sub_p, lax.convert_element_type_p})
_PRODUCTS = frozenset({lax.mul_p, lax.div_p, lax.square_p, lax.integer_pow_p})
# These may end in a multiplication. Their operands are rounded too, because on a CPU a large reduction takes the
# functions that follow it into a library, whose approximations are not XLA's.
_FUNCTIONS = frozenset(
    {
        *(lax.pow_p, lax.sqrt_p, lax.rsqrt_p, lax.cbrt_p, lax.exp_p, lax.exp2_p, lax.expm1_p, lax.log_p, lax.log1p_p),
        *(lax.logistic_p, lax.erf_p, lax.erfc_p, lax.erf_inv_p, lax.lgamma_p, lax.digamma_p),
        *(lax.sin_p, lax.cos_p, lax.tan_p, lax.sinh_p, lax.cosh_p, lax.tanh_p),
        *(lax.asin_p, lax.acos_p, lax.atan2_p, lax.acosh_p, lax.atanh_p),
    }
)
ARITHMETIC = _SUMS | _PRODUCTS | _FUNCTIONS


def apply(eqns: Iterable[JaxprEqn]) -> list[JaxprEqn]:
    """Each operation stays, so `checkify` and checkpoint policies see what they saw."""
    return [new for eqn in eqns for new in (_with_rounding(eqn) if _needs_rounding(eqn) else [eqn])]


def _with_rounding(eqn: JaxprEqn) -> list[JaxprEqn]:
    def rounding(source: Any, target: Var) -> JaxprEqn:
        return eqn.replace(primitive=rounded_p, params={}, invars=[source], outvars=[target])

    (first, *others), (result,), before = eqn.invars, eqn.outvars, []
    if eqn.primitive in _FUNCTIONS:
        before = [rounding(first, Var(first.aval))]
        (first,) = before[0].outvars
    raw = Var(result.aval)
    return [*before, eqn.replace(invars=[first, *others], outvars=[raw]), rounding(raw, result)]


def _needs_rounding(eqn: JaxprEqn) -> bool:
    if eqn.primitive not in ARITHMETIC:
        return False
    first, result = avals_of(eqn.invars[0], *eqn.outvars)
    if eqn.primitive is lax.convert_element_type_p and first.dtype not in (F32, F64):
        return False  # A kernel reads 8-bit weights in place only if it sees their conversion.
    types = (F16, BF16) if eqn.primitive in _SUMS else (F16, BF16, F32, F64)
    return result.dtype in types and not is_unreduced(result)

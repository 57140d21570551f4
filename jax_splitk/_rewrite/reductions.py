"""What `batch_invariant` does with the operations, other than products, whose bits depend on an order of summation.

XLA picks that order from the whole shape, batch included. A sum gets a fixed one, and with it means, norms, softmax and
logsumexp. The rest stay as they are, and a report names them. Maxima, minima and integer sums are exact in any order.
"""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_splitk._product.dtypes import allowing_64_bits, is_inexact
from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite import foreign
from jax_splitk._rewrite.late_rules import LATE_RULES
from jax_splitk._rewrite.substitute import Move, is_unreduced
from jax_splitk._rules.ordered_sum import as_products, ordered_sum_p
from jax_splitk._rules.planning import Plan, describe_device, is_offloaded, makers_in, plan_equation
from jax_splitk._rules.primitive import product_p

_UNORDERED = frozenset(
    {
        *("conv_general_dilated", "fft", "cumsum", "cumprod", "cumlogsumexp", "reduce", "reduce_prod"),
        *("reduce_window", "reduce_window_sum", "select_and_scatter_add"),
        *("scatter-add", "scatter-sub", "scatter-mul"),
        *("psum", "psum_invariant", "unreduced_psum", "reduce_scatter", "unreduced_reduce_scatter"),
        *("ffi_call", "pallas_call"),
    }
)
# On a CPU, XLA's vector code and its scalar code round these differently, so an element's position shows.
_UNEVEN = frozenset({"atan", "asinh"})


def may_vary(eqn: JaxprEqn) -> bool:
    """Whether it is not a product, and may give a row other bits in another batch if it is left to XLA."""
    name = eqn.primitive.name
    if not any(hasattr(x, "dtype") and is_inexact(x.dtype) for x in avals_of(*eqn.outvars)):
        return False
    if eqn.primitive in (lax.reduce_sum_p, ordered_sum_p):
        (x,) = avals_of(*eqn.invars)
        return 0 not in x.shape and any(x.shape[axis] != 1 for axis in eqn.params["axes"])
    if name in _UNORDERED or name in _UNEVEN:
        return not eqn.params.get("unique_indices", False)
    is_opened = name in LATE_RULES or "_prim" in eqn.params or any(map(foreign.is_jaxprs, eqn.params.values()))
    return not (is_opened or eqn.primitive is product_p or foreign.is_plain(eqn.primitive)) and (
        foreign.holds_functions(eqn)
    )


def obstacle(eqn: JaxprEqn, barrier: str | None) -> str | None:
    """Why an equation that may vary cannot be given a fixed order."""
    if eqn.primitive not in (lax.reduce_sum_p, ordered_sum_p):
        return f"no kernel computes {eqn.primitive.name}"
    if barrier is not None:
        return barrier
    if is_offloaded(eqn.ctx):
        return "it is offloaded to the host"
    x, result = avals_of(*eqn.invars, *eqn.outvars)
    if is_unreduced(x, result) or any(x.sharding.spec[axis] is not None for axis in eqn.params["axes"]):
        return "it adds across devices"
    try:
        (moved,) = avals_of(*_expansion(eqn).outvars)
    except ValueError as refusal:  # It is past a limit of the kernels.
        return str(refusal)
    return None if moved.sharding.spec == result.sharding.spec else "it reshards its result"


def name_of(eqn: JaxprEqn) -> str:
    return "reduce_sum" if eqn.primitive is ordered_sum_p else eqn.primitive.name


def unpromised(why: str) -> Plan:
    return Plan(reason=f"its bits may depend on the batch: {why}")


def move(eqn: JaxprEqn) -> Move:
    return Move(eqn.replace(primitive=ordered_sum_p, params={**eqn.params, "out_sharding": None}))


def plan(eqn: JaxprEqn, device: jax.Device | str | None) -> Plan:
    """That of the sum's first product, which reads the most."""
    try:
        jaxpr = _expansion(eqn, on_gpu=describe_device(device)[0] == "cuda")
        first = next(inner for inner in jaxpr.eqns if inner.primitive is product_p)
        if first.params["product"].kind == "reduce":
            return Plan(kernel="reduce", reason="its order depends on its length alone")
        return plan_equation(first, makers_in(jaxpr), device)
    except ValueError as refusal:  # The device has no back end.
        return unpromised(str(refusal))


def _expansion(eqn: JaxprEqn, *, on_gpu: bool = False) -> Any:
    (x,) = avals_of(*eqn.invars)
    with eqn.ctx.manager, allowing_64_bits(x.dtype):
        return jax.make_jaxpr(lambda x: as_products(x, eqn.params["axes"], on_gpu=on_gpu))(x).jaxpr

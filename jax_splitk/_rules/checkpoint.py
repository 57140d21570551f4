"""Makes `jax.checkpoint` treat a product as the `dot_general` that it stands for.

A policy recognises dots by their primitive, so without this it would silently recompute all of ours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval

from jax_splitk._product.labels import relabel
from jax_splitk._rules.primitive import product_p

# What runs forward, what runs backward, whether the result is unknown and is recomputed, and what is kept between.
Split = tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]


def dots_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that saves the results of jax_splitk's products and of XLA's."""
    return primitive is product_p or bool(jax.checkpoint_policies.dots_saveable(primitive, *avals, **params))


def _split(policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn) -> Split:
    needed = [x for x, there in zip(eqn.invars, available, strict=True) if isinstance(x, Var) and not there]
    if any(unknown):
        return None, eqn, [True], [True], needed
    verdict = _ask(policy, eqn)
    if isinstance(verdict, ad_checkpoint.Offloadable):
        return _offload(eqn, verdict)
    if verdict is ad_checkpoint.Recompute or not verdict:
        return eqn, eqn, [False], [True], needed
    return eqn, None, [False], [False], []


def _ask(policy: Callable[..., Any], eqn: JaxprEqn) -> Any:
    product, avals = eqn.params["product"], [x.aval for x in eqn.invars]
    if product.kind == "reduce":
        return policy(product_p, *avals, **eqn.params)
    return policy(
        lax.dot_general_p,
        *avals[:2],
        dimension_numbers=product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.preferred,
        out_sharding=relabel(product.sharding, product.out, product.natural),
    )


def _offload(eqn: JaxprEqn, verdict: ad_checkpoint.Offloadable) -> Split:
    def space(kind: str) -> Any:
        return jax.memory.Space.Host if "host" in kind else jax.memory.Space.Device

    def compute_and_store(*operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = product_p.bind(*operands, **eqn.params)
        return result, jax.device_put(result, space(verdict.dst), may_alias=False)

    (forward,) = jax.make_jaxpr(jax.jit(compute_and_store))(*(x.aval for x in eqn.invars)).eqns
    stored = Var(forward.outvars[1].aval)
    (backward,) = jax.make_jaxpr(lambda x: jax.device_put(x, space(verdict.src), may_alias=False))(stored.aval).eqns
    return (
        forward.replace(invars=eqn.invars, outvars=[*eqn.outvars, stored]),
        backward.replace(invars=[stored], outvars=eqn.outvars),
        [False],
        [True],
        [stored],
    )


partial_eval.partial_eval_jaxpr_custom_rules[product_p] = _split

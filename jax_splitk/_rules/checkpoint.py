"""Makes `jax.checkpoint` treat a product as the `dot_general` that it stands for.

A policy recognises dots by their primitive, so without this it would silently recompute all of ours.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Primitive, Var, set_current_trace
from jax.interpreters import partial_eval

from jax_splitk._product.labels import Product, avals_of, relabel
from jax_splitk._rules.primitive import bind_as_written, product_p

# What runs forward, what runs backward, whether the result is unknown and is recomputed, and what is kept between.
Split = tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]

_NAME = "jax_splitk"


def dots_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that saves the results of jax_splitk's products and of XLA's."""
    return primitive is product_p or bool(jax.checkpoint_policies.dots_saveable(primitive, *avals, **params))


if not inspect.isfunction(_jax_policy := jax.checkpoint_policies.dots_saveable):
    # Before jax 0.12, `jax_remat3` asks a policy about XLA's dots only if it is of this class.
    _policy_class = type("dots_saveable", (type(_jax_policy),), {"__call__": staticmethod(dots_saveable)})
    dots_saveable = functools.update_wrapper(_policy_class(**vars(_jax_policy)), dots_saveable)


def _split(policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn) -> Split:
    needed = [x for x, there in zip(eqn.invars, available, strict=True) if isinstance(x, Var) and not there]
    if any(unknown):
        return None, eqn, [True], [True], needed
    verdict = _ask(policy, eqn.params["product"], avals_of(*eqn.invars))
    if isinstance(verdict, ad_checkpoint.Offloadable):
        return _offload(eqn, verdict)
    if verdict is ad_checkpoint.Recompute or not verdict:
        return eqn, eqn, [False], [True], needed
    return eqn, None, [False], [False], []


def _bind_with_trace(trace: Any, args: Sequence[Any], avals: Sequence[Any], params: dict[str, Any], /) -> Any:
    """With `jax_remat3`, a trace carries the policy and has no public table of rules, but it can save a named value."""
    policy, product = getattr(trace, "policy", None), params["product"]
    if policy is not None and product.written:  # What the policy saves is the sum.
        with set_current_trace(trace):
            return bind_as_written(product, product.by_role(args))
    result = Primitive.bind_with_trace(product_p, trace, args, avals, params)
    if policy is None:
        return result
    verdict = _ask(policy, product, avals)
    if verdict is ad_checkpoint.Recompute or not verdict:
        return result
    trace.policy = jax.checkpoint_policies.save_only_these_names(_NAME)
    if isinstance(verdict, ad_checkpoint.Offloadable):
        trace.policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=(),
            names_which_can_be_offloaded=(_NAME,),
            offload_src=verdict.src,
            offload_dst=verdict.dst,
        )
    try:
        with set_current_trace(trace):
            return ad_checkpoint.checkpoint_name(result, _NAME)
    finally:
        trace.policy = policy


def _ask(policy: Callable[..., Any], product: Product, avals: Sequence[Any]) -> Any:
    if product.kind == "reduce" or product.ragged:
        return policy(product_p, *avals, product=product)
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
product_p.def_bind_with_trace(_bind_with_trace)

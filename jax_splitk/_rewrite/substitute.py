"""Turns the dots of one jaxpr, ragged or not, into the primitive's, with the same types."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._config import Config
from jax_splitk._lowering.route import UNREDUCED
from jax_splitk._product.dtypes import BF16, F16, F32
from jax_splitk._product.equations import product_of_dot, product_of_ragged_dot
from jax_splitk._product.labels import Product, avals_of
from jax_splitk._rewrite.dataflow import Graph, variables
from jax_splitk._rules.primitive import product_p, show_to_checkify

DOTS = ("dot_general", "ragged_dot_general")


@dataclasses.dataclass(frozen=True)
class Move:
    """What becomes of one dot.

    Attributes:
        eqn: The primitive's equation.
        folded: The later equations that it takes over, which would be one more kernel after a custom call.
        before: New equations that reshape its operands.
    """

    eqn: JaxprEqn
    folded: tuple[JaxprEqn, ...] = ()
    before: tuple[JaxprEqn, ...] = ()


def moves_in(jaxpr: Jaxpr, config: Config) -> dict[JaxprEqn, Move]:
    """For each of the jaxpr's own dots that the primitive can stand for, with its result's transposes and roundings."""
    graph = Graph(jaxpr.eqns, jaxpr.outvars)
    return {eqn: _move(eqn, config, graph) for eqn in jaxpr.eqns if eqn.primitive.name in DOTS and not obstacle(eqn)}


def obstacle(dot: JaxprEqn) -> str | None:
    """Why the primitive cannot stand for it."""
    if is_unreduced(*avals_of(*dot.invars, *dot.outvars)):
        return UNREDUCED
    if dot.params.get("group_offset") is not None:
        return "JAX does not say what the group_offset of a ragged product means"
    return None


def apply(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], moves: Mapping[JaxprEqn, Move]) -> list[JaxprEqn]:
    """`eqns` stand for those of `jaxpr`. A move goes where its result was made, and so after all of its operands."""
    by_result = {move.eqn.outvars[0]: move for move in moves.values()}
    gone = {eqn.outvars[0] for first, move in moves.items() for eqn in (first, *move.folded)}
    result = []
    for eqn in eqns:
        if gone.isdisjoint(eqn.outvars):
            result.append(eqn)
        elif move := by_result.get(eqn.outvars[0]):
            result += [*move.before, move.eqn, *_for_checkify(move.eqn)]
    return _without_bypassed(jaxpr, result) if moves else result


def _without_bypassed(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Drops the equations that have lost their last user to a move. An eager call would still run them."""
    were_used = {var for eqn in jaxpr.eqns for var in variables(eqn.invars)}
    used, kept = set(variables(jaxpr.outvars)), []
    for eqn in reversed(eqns):
        if eqn.effects or were_used.isdisjoint(eqn.outvars) or not used.isdisjoint(eqn.outvars):
            used.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def is_unreduced(*avals: Any) -> bool:
    """Whether a sharding leaves a sum across devices pending, which only XLA's dot knows how to do."""
    return any(x.sharding.spec.unreduced or x.sharding.spec.reduced or x.mat.unreduced or x.mat.reduced for x in avals)


def _move(dot: JaxprEqn, config: Config, graph: Graph) -> Move:
    product = (product_of_dot if dot.primitive is lax.dot_general_p else product_of_ragged_dot)(dot, config)
    (result,), operands, folded = dot.outvars, dot.invars[: len(product.inputs)], []
    while (user := graph.only_user(result)) and user.ctx == dot.ctx:
        longer = _followed_by(product, user)
        if longer is None:
            break
        folded.append(user)
        product, (result,) = longer, user.outvars
    eqn = dot.replace(primitive=product_p, params={"product": product}, invars=operands, outvars=[result])
    return Move(eqn, tuple(folded))


def _followed_by(product: Product, eqn: JaxprEqn) -> Product | None:
    """One product that also does what `eqn` does to its result, if there is one."""
    if eqn.primitive is lax.transpose_p:
        return product.with_result("".join(product.out[axis] for axis in eqn.params["permutation"]))
    if eqn.primitive is lax.convert_element_type_p:
        before, after = avals_of(*eqn.invars, *eqn.outvars)
        rounds = before.dtype == F32 and after.dtype in (F16, BF16)
        if (rounds or before.dtype == after.dtype) and before.sharding == after.sharding:
            return product.replace(dtype=after.dtype, weak_type=after.weak_type)
    return None


def _for_checkify(product: JaxprEqn) -> list[JaxprEqn]:
    (result,) = product.outvars
    with product.ctx.manager:
        eqns = jax.make_jaxpr(show_to_checkify)(result.aval).eqns
    return [
        product.replace(primitive=eqn.primitive, params=eqn.params, invars=[result], outvars=[Var(result.aval)])
        for eqn in eqns
    ]

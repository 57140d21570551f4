"""Turns the `dot_general` equations of one jaxpr into the primitive's, with the same types."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._config import Config
from jax_splitk._product.dtypes import BF16, F16, F32
from jax_splitk._product.labels import Product, avals_of, drop, explicit_sharding, fresh_labels
from jax_splitk._rules.primitive import product_p, show_to_checkify


@dataclasses.dataclass(frozen=True)
class Move:
    """What becomes of one dot.

    Attributes:
        eqn: The primitive's equation.
        folded: The later equations that it takes over: transposes and roundings of the result, each of which would be
            one more kernel after a custom call.
    """

    eqn: JaxprEqn
    folded: tuple[JaxprEqn, ...]


def moves_in(jaxpr: Jaxpr, config: Config) -> dict[JaxprEqn, Move]:
    """For each of the jaxpr's own dots that the primitive can stand for."""
    users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)  # None stands for the jaxpr's results.
    for user, atoms in [*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)]:
        for atom in atoms:
            if isinstance(atom, Var):
                users[atom].append(user)
    dots = (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.dot_general_p)
    return {dot: _move(dot, config, users) for dot in dots if not is_unreduced(*avals_of(*dot.invars, *dot.outvars))}


def apply(eqns: Iterable[JaxprEqn], moves: Mapping[JaxprEqn, Move]) -> list[JaxprEqn]:
    folded = {eqn for move in moves.values() for eqn in move.folded}
    result = []
    for eqn in eqns:
        if eqn in moves:
            result += [moves[eqn].eqn, *_for_checkify(moves[eqn].eqn)]
        elif eqn not in folded:
            result.append(eqn)
    return result


def is_unreduced(*avals: Any) -> bool:
    """Whether a sharding leaves a sum across devices pending, which only XLA's dot knows how to do."""
    return any(x.sharding.spec.unreduced or x.sharding.spec.reduced or x.mat.unreduced or x.mat.reduced for x in avals)


def _move(dot: JaxprEqn, config: Config, users: Mapping[Var, Sequence[JaxprEqn | None]]) -> Move:
    product, (result,), folded = _product_of(dot, config), dot.outvars, []
    while len(users[result]) == 1 and (user := users[result][0]) is not None and user.ctx == dot.ctx:
        longer = _followed_by(product, user)
        if longer is None:
            break
        folded.append(user)
        product, (result,) = longer, user.outvars
    return Move(dot.replace(primitive=product_p, params={"product": product}, outvars=[result]), tuple(folded))


def _product_of(dot: JaxprEqn, config: Config) -> Product:
    """The product that a `dot_general` equation computes."""
    (a_summed, b_summed), (a_batch, b_batch) = dot.params["dimension_numbers"]
    lhs, rhs, result = avals_of(*dot.invars, *dot.outvars)
    labels = fresh_labels()
    a = "".join(next(labels) for _ in range(lhs.ndim))
    shared = {j: a[i] for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True)}
    b = "".join(shared.get(j) or next(labels) for j in range(rhs.ndim))
    return Product(
        inputs=(("a", a), ("b", b)),
        out="".join(a[i] for i in a_batch) + drop(a, b) + drop(b, a),
        summed="".join(a[i] for i in a_summed),
        preferred=result.dtype,
        dtype=result.dtype,
        weak_type=result.weak_type,
        precision=dot.params["precision"],
        config=config,
        sharding=explicit_sharding(result),
    )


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
        product.replace(primitive=eqn.primitive, params=eqn.params, invars=[result], outvars=[Var(eqn.outvars[0].aval)])
        for eqn in eqns
    ]

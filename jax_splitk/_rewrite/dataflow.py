"""Which equation of one jaxpr makes each variable, and which read it."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_splitk._product.labels import avals_of
from jax_splitk._rules.primitive import product_p


class Graph:
    """An equation that leads nowhere is a user too, since an eager call runs it. None stands for the results.

    The sum that shows a product to `checkify` is no user. It is in `checks`, under the product's result.
    """

    def __init__(self, eqns: Sequence[JaxprEqn], results: Sequence[Any]) -> None:
        self.places = {eqn: index for index, eqn in enumerate(eqns)}
        self._makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for user, atoms in [*((eqn, eqn.invars) for eqn in eqns), (None, results)]:
            for var in variables(atoms):
                self.users[var].append(user)
        self.checks: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        for eqn in filter(self._is_a_check, eqns):
            (result,) = variables(eqn.invars)
            self.users[result].remove(eqn)
            self.checks[result].append(eqn)

    def _is_a_check(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive is not lax.reduce_sum_p or eqn.params["axes"] or self.users[eqn.outvars[0]]:
            return False
        return (maker := self.maker(eqn.invars[0])) is not None and maker.primitive is product_p

    def maker(self, atom: Any) -> JaxprEqn | None:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def only_user(self, var: Var) -> JaxprEqn | None:
        """If one equation reads it, once, and nothing else does."""
        return self.users[var][0] if len(self.users[var]) == 1 else None

    def depends_on(self, atom: Any, sources: Collection[Var]) -> bool:
        """Or is one of them. Each is the result of an equation."""
        first = min(self.places[self._makers[var]] for var in sources)
        queue, seen = variables([atom]), set()
        for var in queue:
            if var in sources:
                return True
            if (eqn := self.maker(var)) and self.places[eqn] > first and eqn not in seen:
                seen.add(eqn)
                queue += variables(eqn.invars)
        return False

    def descendants(self, var: Var, most: int) -> list[JaxprEqn]:
        """The nearest equations that depend on it, in the program's order."""
        found: dict[JaxprEqn, None] = {}
        queue = [var]
        for value in queue:
            for user in self.users[value]:
                if user is not None and user not in found and len(found) < most:
                    found[user] = None
                    queue += user.outvars
        return sorted(found, key=self.places.__getitem__)


def variables(atoms: Sequence[Any]) -> list[Var]:
    """Without the literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def moved_axes(eqn: JaxprEqn) -> dict[int, int] | None:
    """Where each axis whose size is not 1 goes, if the equation only reorders axes, and adds or drops some."""
    if eqn.primitive is lax.transpose_p:
        return {old: new for new, old in enumerate(eqn.params["permutation"])}
    if eqn.primitive is lax.broadcast_in_dim_p:
        return dict(enumerate(map(int, eqn.params["broadcast_dimensions"])))
    if eqn.primitive is lax.squeeze_p or (eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None):
        shapes = [aval.shape for aval in avals_of(eqn.invars[0], *eqn.outvars)]
        old, new = ({axis: size for axis, size in enumerate(shape) if size != 1} for shape in shapes)
        return dict(zip(old, new, strict=True)) if list(old.values()) == list(new.values()) else None
    return None

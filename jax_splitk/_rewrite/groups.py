"""Puts products that can share a call next to each other, and marks them as a group.

The platform is not known yet, so each stays an equation of its own, and lowering decides which are merged.
"""

import collections
import math
from collections.abc import Collection, Hashable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._lowering.route import PLATFORMS, may_fall_back
from jax_splitk._lowering.stacking import may_stack
from jax_splitk._product.labels import avals_of, drop
from jax_splitk._rewrite.dataflow import variables
from jax_splitk._rules.jaxpr_values import Scope
from jax_splitk._rules.planning import calls_shared_by, gate_of
from jax_splitk._rules.primitive import product_p

# These keep the search, and the lowering of a group, in proportion to the size of the program.
_FARTHEST = 256
_MOST_MEMBERS = 8
_LEAST_K = 1024  # No platform splits a shorter one.
_MOST_COLUMNS = 256  # Nor does any merge products with a wider factor.


def gather(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn]) -> tuple[list[JaxprEqn], list[list[JaxprEqn]]]:
    """`eqns`, which stand for those of `jaxpr`, with the members of each group side by side. Also the groups."""
    eqns = [_in_group(eqn, 0) if eqn.primitive is product_p else eqn for eqn in eqns]
    kinds = {eqn: kind for eqn in eqns if (kind := _kind(eqn))}
    counts = collections.Counter(kinds.values())
    if max(counts.values(), default=0) < 2:
        return eqns, []

    scope = Scope(jaxpr.replace(eqns=list(eqns)))
    kinds = {eqn: kind for eqn, kind in kinds.items() if counts[kind] > 1 and eqn.outvars[0] in scope.index.users}
    groups: list[list[JaxprEqn]] = []
    start = 0
    while start < len(eqns):
        window = eqns[start : start + _FARTHEST] if eqns[start] in kinds else []
        members = _sharing(_independent(window, kinds), scope) if window else []
        if not members:
            start += 1
            continue
        window = window[: window.index(members[-1]) + 1]
        later = _dependents(window, members)
        groups.append([_in_group(eqn, len(groups) + 1) for eqn in members])
        earlier = [eqn for eqn in window if eqn not in members and eqn not in later]
        eqns[start : start + len(window)] = [*earlier, *groups[-1], *later]
    return eqns, groups


def _kind(eqn: JaxprEqn) -> Hashable:
    """Equal for products that might be merged, and None for one that cannot be."""
    if eqn.primitive is not product_p:
        return None
    product = eqn.params["product"]
    avals = product.by_role(avals_of(*eqn.invars))
    sizes = product.sizes(avals)
    if not all(isinstance(size, int) for size in sizes.values()):
        return None
    k = math.prod(sizes[label] for label in product.summed)
    a, b = product.labels["a"], product.labels.get("b", "")
    widths = ([sizes[label] for label in own if sizes[label] != 1] for own in (drop(a, b), drop(b, a)))
    may_merge = may_fall_back(product) and k >= _LEAST_K and all(min(x, default=1) <= _MOST_COLUMNS for x in widths)
    return (k, product.dtype, eqn.ctx) if may_merge or may_stack(product, avals) else None


def _independent(window: Sequence[JaxprEqn], kinds: dict[JaxprEqn, Hashable]) -> list[JaxprEqn]:
    """The first equation, and the products of its kind that need no result of each other, except as a gate."""
    members, made = [window[0]], set(window[0].outvars)
    for eqn in window[1:]:
        if eqn.primitive is product_p and eqn.params["product"].group:
            break  # Passing another group could take it apart.
        depends = _reads(eqn, made)
        fits = kinds.get(eqn) == kinds[window[0]] and len(members) < _MOST_MEMBERS
        if fits and (not depends or _is_gated_by(eqn, members, made)):
            members.append(eqn)
            made.update(eqn.outvars)
        elif depends:
            if eqn.effects:  # It could not be put off past other effects.
                break
            made.update(eqn.outvars)
    return members


def _is_gated_by(eqn: JaxprEqn, members: Sequence[JaxprEqn], made: set[Var]) -> bool:
    """Whether its gate is a member's result, and is all that it needs of `made`."""
    gate = gate_of(eqn)
    needed = [var for var in variables(eqn.invars) if var in made]
    return needed == [gate] and any(gate in member.outvars for member in members)


def _sharing(eqns: Sequence[JaxprEqn], scope: Scope) -> list[JaxprEqn]:
    """Those that some platform would merge with the first, if any."""
    if len(eqns) < 2:
        return []
    reads, stacks = calls_shared_by(eqns, scope, *PLATFORMS)
    found: list[Collection[int]] = [*(merged.parts for merged, _ in reads), *(stack.members for stack in stacks)]
    return [eqns[index] for index in sorted({index for parts in found if 0 in parts for index in parts})]


def _dependents(window: Sequence[JaxprEqn], members: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    made, found = {var for eqn in members for var in eqn.outvars}, []
    for eqn in window:
        if _reads(eqn, made) and eqn not in members:
            found.append(eqn)
            made.update(eqn.outvars)
    return found


def _reads(eqn: JaxprEqn, made: set[Var]) -> bool:
    return not made.isdisjoint(variables(eqn.invars))


def _in_group(eqn: JaxprEqn, group: int) -> JaxprEqn:
    product = eqn.params["product"]
    return eqn if product.group == group else eqn.replace(params={"product": product.replace(group=group)})

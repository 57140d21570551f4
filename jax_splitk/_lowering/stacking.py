"""Decides which products of one small factor by different weights become one stacked call, as q, k and v do.

That saves no reading. It saves launches, and the narrow products no longer leave most of the GPU idle. Where one of two
results multiplies the other, as in `silu(x @ gate) * (x @ up)`, the call does that too.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping

from jax_splitk import _planner
from jax_splitk._config import for_derivatives
from jax_splitk._lowering import tables
from jax_splitk._lowering.call import Call
from jax_splitk._lowering.route import PLATFORMS, route
from jax_splitk._lowering.views import nominal_size
from jax_splitk._product.dtypes import BF16, F16, names_algorithm
from jax_splitk._product.labels import GATE, LATER_ROLES, Product, Shaped, T, keep, positions
from jax_splitk._product.origins import Absorbed

_MOST_ROWS = 128  # Beyond this a launch is little beside the arithmetic.


@dataclasses.dataclass(frozen=True)
class Member:
    """A product with its weights as `b` and without any gate, and its call."""

    absorbed: Absorbed
    call: Call


@dataclasses.dataclass(frozen=True)
class Stack:
    """`members` go by the caller's numbers. If it is `gated`, there are two, and the first is the second's gate."""

    members: dict[int, Member]
    gated: bool = False

    @property
    def calls(self) -> list[Call]:
        return [member.call for member in self.members.values()]


def may_stack(product: Product, avals: Mapping[str, Shaped]) -> bool:
    """What the product alone can say. A kernel's options are its own."""
    config, sizes = product.config, product.sizes(avals)
    if product.kind != "gemm" or product.ragged or product.sharding or names_algorithm(product):
        return False
    if config != for_derivatives(config) or not all(isinstance(size, int) for size in sizes.values()):
        return False
    rows, columns = sorted(math.prod(sizes[x] for x in keep(product.labels[role], product.out)) for role in "ab")
    return rows <= _MOST_ROWS and columns % _planner.STACK_ROWS == 0 and rows < columns


def stacks(products: Mapping[int, Absorbed], gates: Mapping[int, int], platform: str) -> list[Stack]:
    """Each product is part of at most one. `gates` says of a product which other one's result is its gate."""
    members = {index: x for index, direct in products.items() if platform in PLATFORMS and (x := _member(direct))}
    found = []
    for gated, gate in gates.items():
        if {gate, gated} <= members.keys() and _line_up(members[gate], members[gated], products[gated].product):
            found.append(Stack({index: members.pop(index) for index in (gate, gated)}, gated=True))
    alike: dict[Hashable, dict[int, Member]] = collections.defaultdict(dict)
    for index, member in members.items():
        if GATE not in products[index].product.labels:
            alike[_key(member)][index] = member
    found += [Stack(chunk) for same in alike.values() for chunk in _chunks(same)]
    return [stack for stack in found if _pays(stack.members, platform)]


def _line_up(gate: Member, gated: Member, product: Product) -> bool:
    """Whether each element that the call writes for one is the gate of the same element of the other."""

    def written(member: Member) -> tuple[object, ...]:
        view, product = member.call.layout.views["out"], member.call.product
        return _key(member), view.shape, positions(product.out, view.labels), product.shape(member.absorbed.avals)

    return product.labels[GATE] == product.out == gated.call.product.out and written(gate) == written(gated)


def _chunks(members: dict[int, Member]) -> Iterator[dict[int, Member]]:
    pairs = list(members.items())
    for start in range(0, len(pairs) - 1, _planner.MAX_STACK):
        yield dict(pairs[start : start + _planner.MAX_STACK])


def _pays(members: Mapping[int, Member], platform: str) -> bool:
    """If the widest would have a call of its own, the others are cheaper in it than anywhere else."""
    widest = max(members.values(), key=lambda member: member.call.layout.n).absorbed
    return _call_for(widest, platform) is not None


def _call_for(absorbed: Absorbed, platform: str | None) -> Call | None:
    try:
        call = route(absorbed.product, absorbed.avals, platform, absorbed.facts)
    except ValueError:  # The product's own lowering raises it.
        return None
    return None if isinstance(call, str) or call.before else call


def _member(direct: Absorbed) -> Member | None:
    product = direct.product.before_gate()
    if not may_stack(product, direct.avals) or direct.facts.offloaded or direct.facts.same:
        return None
    values = {role: direct.values[role] for role in product.labels}
    direct = Absorbed(product, values, {role: direct.avals[role] for role in values}, direct.facts)
    if nominal_size(direct.avals["a"].shape) > nominal_size(direct.avals["b"].shape):
        direct = _swapped(direct)
    if direct.product.scaling and direct.product.scaling.factor == "a":
        return None
    absorbed = tables.as_alpha(direct) or direct
    call = _call_for(absorbed, None)
    if call is None or "b" in dict(absorbed.facts.makings):
        return None
    layout, (a, b) = call.layout, call.types.factors
    reads_in_place = layout.orders in (("k", "k"), ("k", "outer")) and (
        call.product.scaling or b == absorbed.avals["b"].dtype
    )
    whole_tiles = layout.n % _planner.STACK_ROWS == 0 and layout.k % 32 == 0
    plain = len(layout.views["out"].axes) == 2 and a in (F16, BF16) and b.itemsize <= 2 and layout.m <= _MOST_ROWS
    return Member(absorbed, call) if reads_in_place and whole_tiles and plain else None


def _key(member: Member) -> tuple[object, ...]:
    absorbed, call = member.absorbed, member.call
    views, product = call.layout.views, call.product
    # Labels are each product's own, so the common factor's view is compared by the places of its axes.
    common = absorbed.values["a"], views["a"].shape, tuple(map(product.labels["a"].index, views["a"].labels))
    weights = tuple((role, absorbed.avals[role].dtype, views[role].axes) for role in ("b", *product.tables))
    return common, weights, views["out"].axes, call.types, call.block, product.dtype, product.config


def _swapped(direct: Absorbed) -> Absorbed:
    """With `a` and `b` in each other's roles."""

    def other(role: str) -> str:
        return role if role in LATER_ROLES else {"a": "b", "b": "a"}[role[0]] + role[1:]

    def renamed(by_role: Mapping[str, T]) -> dict[str, T]:
        return {role: by_role[other(role)] for role in ("a", "b", *map(other, by_role))}

    scaling = direct.product.scaling
    product = direct.product.replace(
        inputs=tuple(renamed(direct.product.labels).items()),
        scaling=scaling and dataclasses.replace(scaling, factor=other(scaling.factor)),
    )
    facts = dataclasses.replace(direct.facts, makings=tuple((other(role), x) for role, x in direct.facts.makings))
    return Absorbed(product, renamed(direct.values), renamed(direct.avals), facts)

"""Decides which products of one small factor by different weights become one stacked call, as q, k and v do.

That saves no reading. It saves launches, and the narrow products no longer leave most of the GPU idle.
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
from jax_splitk._lowering.views import N, nominal_size
from jax_splitk._product.dtypes import BF16, F16, F32, names_algorithm
from jax_splitk._product.labels import Product, Shaped, T, keep
from jax_splitk._product.origins import Absorbed

_MOST_ROWS = 128  # Beyond this a launch is little beside the arithmetic.


@dataclasses.dataclass(frozen=True)
class Member:
    """A product with its weights as `b`, and the call for its sum alone."""

    absorbed: Absorbed
    call: Call


@dataclasses.dataclass(frozen=True)
class Stack:
    """`members` go by the caller's numbers, in the order of their columns."""

    members: dict[int, Member]

    @property
    def call(self) -> Call:
        calls = [member.call for member in self.members.values()]
        first, columns = calls[0], sum(call.layout.n for call in calls)
        views, out = dict(first.layout.views), first.layout.views["out"]
        for index, call in enumerate(calls[1:], 1):
            views |= {f"{role}.{index}": call.layout.views[role] for role in ("b", *call.product.tables)}
        shape = tuple(columns if axis == N else size for axis, size in zip(out.axes, out.shape, strict=True))
        views["out"] = dataclasses.replace(out, shape=shape)
        layout = dataclasses.replace(first.layout, views=views, n=columns)
        return dataclasses.replace(first, layout=layout, stacked=len(calls))


def may_stack(product: Product, avals: Mapping[str, Shaped]) -> bool:
    """What the product alone can say. A kernel's options are its own, and an epilogue would be left to XLA."""
    config, sizes = product.config, product.sizes(avals)
    if product.kind != "gemm" or product.has_epilogue or product.ragged or product.sharding or names_algorithm(product):
        return False
    if config != for_derivatives(config) or not all(isinstance(size, int) for size in sizes.values()):
        return False
    rows, columns = sorted(math.prod(sizes[x] for x in keep(product.labels[role], product.out)) for role in "ab")
    return rows <= _MOST_ROWS and columns % _planner.STACK_ROWS == 0 and rows < columns


def stacks(products: Mapping[int, Absorbed], platform: str) -> list[Stack]:
    """Each product is part of at most one."""
    alike: dict[Hashable, dict[int, Member]] = collections.defaultdict(dict)
    for index, direct in products.items():
        if platform in PLATFORMS and (member := _member(direct)):
            alike[_key(member)][index] = member
    return [Stack(members) for found in alike.values() for members in _chunks(found) if _pays(members, platform)]


def _chunks(members: dict[int, Member]) -> Iterator[dict[int, Member]]:
    pairs = list(members.items())
    for start in range(0, len(pairs) - 1, _planner.MAX_STACK):
        yield dict(pairs[start : start + _planner.MAX_STACK])


def _pays(members: Mapping[int, Member], platform: str) -> bool:
    """If the widest would have a call of its own, the others are cheaper in it than anywhere else."""
    widest = max(members.values(), key=lambda member: member.call.layout.n).absorbed
    return _call_for(widest.product, widest, platform) is not None


def _call_for(product: Product, absorbed: Absorbed, platform: str | None) -> Call | None:
    try:
        call = route(product, {role: absorbed.avals[role] for role in product.labels}, platform, absorbed.facts)
    except ValueError:  # The product's own lowering raises it.
        return None
    return None if isinstance(call, str) or call.before else call


def _member(direct: Absorbed) -> Member | None:
    product = direct.product
    if not may_stack(product, direct.avals) or direct.facts.offloaded or direct.facts.same:
        return None
    if nominal_size(direct.avals["a"].shape) > nominal_size(direct.avals["b"].shape):
        direct = _swapped(direct)
    if direct.product.scaling and direct.product.scaling.factor == "a":
        return None
    absorbed = tables.as_alpha(direct) or direct
    scaled_after = absorbed.product.has_epilogue
    call = _call_for(absorbed.product.bare(F32 if scaled_after else product.dtype), absorbed, None)
    # XLA may fuse the scales into what follows, and round them otherwise than a kernel does.
    if call is None or "b" in dict(absorbed.facts.makings) or (scaled_after and product.config.batch_invariant):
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
        return {"a": "b", "b": "a"}[role[0]] + role[1:]

    def renamed(by_role: Mapping[str, T]) -> dict[str, T]:
        return {role: by_role[other(role)] for role in ("a", "b", *map(other, direct.product.tables))}

    scaling = direct.product.scaling
    product = direct.product.replace(
        inputs=tuple(renamed(direct.product.labels).items()),
        scaling=scaling and dataclasses.replace(scaling, factor=other(scaling.factor)),
    )
    facts = dataclasses.replace(direct.facts, makings=tuple((other(role), x) for role, x in direct.facts.makings))
    return Absorbed(product, renamed(direct.values), renamed(direct.avals), facts)

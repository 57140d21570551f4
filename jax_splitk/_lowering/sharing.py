"""Decides which of some independent products become one custom call."""

import collections
from collections.abc import Hashable, Mapping, Sequence

from jax_splitk import _planner
from jax_splitk._lowering.call import Call
from jax_splitk._lowering.route import PLATFORMS, may_fall_back, route
from jax_splitk._lowering.stacking import Stack, stacks
from jax_splitk._product.loads import gpu_reads
from jax_splitk._product.merging import Merged, Split, merge, splits_of
from jax_splitk._product.origins import Absorbed

# Up to here the GPU's fused kernel takes at most 1.5x the time of one read, and so less than two.
_MOST_COLUMNS = 64

Shared = tuple[list[tuple[Merged, Call]], list[Stack]]


def shared_calls(products: Sequence[Absorbed], gates: Mapping[int, int], platform: str) -> Shared:
    """Those that share a read, and those that share only a launch. Each product is part of at most one."""
    merged = _shared_reads(products, platform)
    taken = {index for x, _ in merged for index in x.parts}
    return merged, stacks({index: x for index, x in enumerate(products) if index not in taken}, gates, platform)


def _shared_reads(products: Sequence[Absorbed], platform: str) -> list[tuple[Merged, Call]]:
    candidates: dict[Hashable, dict[int, Split]] = collections.defaultdict(dict)
    for index, direct in enumerate(products):
        if platform in PLATFORMS and may_fall_back(direct.product) and not direct.facts.offloaded:
            for split in splits_of(direct, platform):
                candidates[split.key].setdefault(index, split)

    calls: list[tuple[Merged, Call]] = []
    for splits in candidates.values():
        free = [index for index in splits if not any(index in merged.parts for merged, _ in calls)]
        while len(free) > 1:
            chosen, best = free[:1], None
            for index in free[1:]:
                if found := _call_for({i: splits[i] for i in (*chosen, index)}, platform):
                    chosen, best = [*chosen, index], found
            calls += [best] if best else []
            free = [index for index in free if index not in chosen]
    return calls


def _call_for(splits: dict[int, Split], platform: str) -> tuple[Merged, Call] | None:
    merged = merge(splits)
    if merged is None or len(merged.absorbed.product.blocks("b")) > _planner.MAX_BLOCKS:
        return None
    absorbed = merged.absorbed
    call = route(absorbed.product, absorbed.avals, platform, absorbed.facts)
    if isinstance(call, str) or call.layout.orders[0] != "outer":
        return None
    dtype = call.types.factors[0]
    if platform == "cuda" and (call.layout.m > _MOST_COLUMNS or dtype.itemsize < 4 or not gpu_reads(absorbed, dtype)):
        return None
    return merged, call

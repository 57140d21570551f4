"""Fits a scaled factor's tables to a custom call, which has one size of block for the rows and one for K."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jax_splitk import _planner
from jax_splitk._lowering.views import ROWS, K, Layout
from jax_splitk._product.dtypes import (
    BF16,
    E8M0,
    EIGHT_BIT,
    F16,
    F32,
    F64,
    KernelTypes,
    NoKernel,
    is_float,
    names_algorithm,
)
from jax_splitk._product.labels import Product, Shaped, Size, T, drop, keep
from jax_splitk._product.origins import Absorbed
from jax_splitk._product.scaling import CODE_TYPES

_TABLE_TYPES = (*CODE_TYPES, E8M0, F16, BF16, F32)


def type_of(dtype: np.dtype, types: KernelTypes) -> np.dtype:
    """What a table is passed as."""
    return dtype if dtype in _TABLE_TYPES else types.accumulator


def block_of(product: Product, operands: Mapping[str, Shaped], types: KernelTypes, layout: Layout) -> tuple[int, int]:
    """Raises NoKernel."""
    if product.scaling is None:
        return 1, 1
    sizes, steps = product.sizes(operands), dict(product.scaling.steps)
    rows, k = layout.groups[ROWS[product.scaling.factor]], layout.groups[K]
    if any(sizes[label] != 1 for label in drop("".join(steps), rows + k)):
        raise NoKernel("its blocks span a batch axis")
    if types.accumulator != F64 and F64 in (operands[role].dtype for role in product.tables):
        raise NoKernel("its scales or zeros are wider than its sums")

    def along(labels: str) -> int:
        held = {keep(labels, product.labels[role]) for role in product.tables} - {""}
        found = {_block(labels, own, sizes, steps) for own in held}
        if len(found) > 1:
            raise NoKernel("its scales and its zeros have different blocks")
        return found.pop() if found else 1

    return along(rows), along(k)


def _block(labels: str, own: str, sizes: Mapping[str, Size], steps: Mapping[str, int]) -> int:
    """Along the axis that `labels` become, for a table that has `own` of them."""
    step, outer = steps.get(own[-1], 1), own[:-1]
    block = step * math.prod(sizes[label] for label in labels[len(own) :])
    regular = not outer or (not keep(outer, steps) and sizes[own[-1]] % step == 0)
    if not (labels.startswith(own) and regular and isinstance(block, int)):
        raise NoKernel("its blocks are not consecutive once its axes are merged")
    return max(1, min(block, _planner.MAX_EXTENT))


def as_alpha(direct: Absorbed) -> Absorbed | None:
    """8-bit codes whose scales are the same all along K are a plain operand, and the scales are the epilogue's."""
    product, labels = direct.product, direct.product.labels
    scaling = product.scaling
    if not scaling or product.ragged or scaling.steps or names_algorithm(product) or "alpha" in labels:
        return None
    if scaling.zeros in labels or keep(labels[scaling.scales], product.summed):
        return None
    codes, scales, other = (direct.avals[x].dtype for x in (scaling.factor, scaling.scales, drop("ab", scaling.factor)))
    if codes not in EIGHT_BIT or other not in (F16, BF16) or F64 in (scales, product.preferred):
        return None
    if not is_float(product.preferred):
        return None

    def renamed(by_role: Mapping[str, T]) -> dict[str, T]:
        return {"alpha" if role == scaling.scales else role: x for role, x in by_role.items()}

    plain = product.replace(inputs=tuple(renamed(labels).items()), scaling=None, preferred=F32, written=())
    values, avals = renamed(direct.values), renamed(direct.avals)
    facts = dataclasses.replace(direct.facts, dequantised=True)
    return dataclasses.replace(direct, product=plain, values=values, avals=avals, facts=facts)

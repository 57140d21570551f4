"""Fits a product's labels to a custom call's axes: one M, one N, one K, and a few batch axes.

A group of labels becomes one axis. That is free, a view, in an array where they are adjacent and in order. The groups
are chosen so that the factors are views whenever they can be; the result and the epilogue's operands, which are small,
are transposed or broadcast to match.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Literal

from jax_splitk import _planner
from jax_splitk._product.labels import SLICE, Product, Shaped, Size, drop, keep

M, N, K, SLICES, FIRST_BATCH = range(5)  # The custom call's axis labels.
GROUP = 10
ROWS = {"a": M, "b": N}
_REQUIRED = {"a": (M, K), "b": (N, K), "partials": (SLICES, M, N), "out": (M, N)}
_REQUIRED |= {"a_shift": (M,), "b_shift": (N,), "a_weights": (K,), "b_weights": (K,)}
_SYMBOLIC_GUESS = 1024  # Stands in for a symbolic size where sizes are only compared.

# How a factor lies in memory: K is innermost, M or N is, neither is, or it has to be copied first.
Order = Literal["k", "outer", "strided", "copied"]


@dataclasses.dataclass(frozen=True)
class View:
    """One array as the custom call sees it.

    Attributes:
        labels: The product's labels, in the order needed. An epilogue operand may gain some, by broadcasting.
        axes: The custom call's label for each axis.
        shape: The size of each axis.
    """

    labels: str
    axes: tuple[int, ...]
    shape: tuple[Size, ...]

    def mirrors(self, b: "View") -> bool:
        """Whether `b` is laid out as this is, with N for M."""
        return self.shape == b.shape and tuple(N if axis == M else axis for axis in self.axes) == b.axes

    def is_innermost(self, axis: int) -> bool:
        """Axes of size 1 can be anywhere."""
        position = self.axes.index(axis)
        return bool(self.shape[position] == 1) or all(size == 1 for size in self.shape[position + 1 :])


@dataclasses.dataclass(frozen=True)
class Layout:
    views: dict[str, View]  # By role, and "out".
    orders: tuple[Order, ...]
    batch: Size
    m: Size
    n: Size
    k: Size
    groups: dict[int, str]  # The product's labels in each of the call's axes.


def known(size: Size, guess: int) -> int:
    """The guess stands in for a symbolic size."""
    return size if isinstance(size, int) else guess


def nominal_size(shape: tuple[Size, ...]) -> int:
    return math.prod(known(size, _SYMBOLIC_GUESS) for size in shape)


def lay_out(product: Product, operands: Mapping[str, Shaped]) -> Layout:
    sizes, group = product.sizes(operands), product.ragged.group if product.ragged else ""
    # Axes of size 1 constrain nothing, so they are left out here and come back in a reshape.
    real = [label for label, size in sizes.items() if size != 1 or label in (SLICE, group)]
    stored = {role: keep(labels, real) for role, labels in (*product.inputs, ("out", product.out))}
    arrays = dict(stored)
    if product.kind == "reduce":
        kept = keep(arrays["out"], arrays["a"])
        groups = {M: kept[-2:-1], N: kept[-1:], SLICES: SLICE}
    else:
        k = _order_of_k(product, arrays, sizes)
        groups = {}
        for factor, rows in ROWS.items():
            barred = _not_rows(product, factor)
            for role in product.blocks(factor):
                arrays[role], groups[rows] = _fit_factor(arrays[role], barred, k, sizes)
        groups |= {K: k} | ({SLICES: SLICE} if product.kind == "partials" else {}) | ({GROUP: group} if group else {})

    batch = _batch_groups(arrays, drop(arrays["out"], "".join(groups.values())))
    if len(batch) > _planner.MAX_BATCH_AXES - len(group):
        batch = _gather_batch(product, arrays, "".join(batch))
    groups.update(enumerate(batch, FIRST_BATCH))

    def extent(labels: str, sizes: Mapping[str, Size] = sizes) -> Size:
        return math.prod(sizes[label] for label in labels)

    views = {}
    widths = {role: {x.joined: width} for x in product.loads for role, width in zip(x.blocks, x.widths, strict=False)}
    for role, labels in arrays.items():
        required = _REQUIRED.get("partials" if (product.kind, role) == ("reduce", "a") else role.partition(".")[0], ())
        axes = _axes_of(labels, groups, required)
        # A table is not repeated along the rows or K: it has larger blocks instead.
        parts = [keep(groups[x], labels) if x <= K and role in product.tables else groups[x] for x in axes]
        own = {x: operands[role].shape[product.labels[role].index(x)] for x in product.counted(role)}
        shape = tuple(extent(part, sizes | own | widths.get(role, {})) for part in parts)
        views[role] = View("".join(parts), axes, shape)
    largest = [max(product.blocks(x), key=lambda role: nominal_size(views[role].shape)) for x in product.factors]
    orders = tuple(_order(stored[role], views[role], groups) for role in largest)
    terms = extent(groups.get(K, SLICE))
    return Layout(views, orders, extent("".join(batch)), extent(groups[M]), extent(groups[N]), terms, groups)


def _order_of_k(product: Product, arrays: Mapping[str, str], sizes: Mapping[str, Size]) -> str:
    """The summed labels, in an order that is a view of the larger factor, or else of the smaller."""
    asked = keep(product.summed, arrays["a"])
    if product.config.batch_invariant:  # The order of the sum decides the bits, so the layouts must not affect it.
        return asked
    factors = sorted((arrays["a"], arrays["b"]), key=lambda labels: -nominal_size(tuple(map(sizes.get, labels))))
    return next((keep(labels, asked) for labels in factors if keep(labels, asked) in labels), asked)


def _not_rows(product: Product, factor: str) -> str:
    """The labels that cannot be part of a factor's M or N. Its weights are the same for every row."""
    load = product.load(factor)
    if load and load.joined:
        return drop("".join(product.labels.values()), load.joined)
    if product.ragged:
        cut, group, _ = product.ragged
        if cut in product.out and cut in product.labels[factor]:
            return drop(product.labels[factor], cut)
        return product.labels["b" if factor == "a" else "a"] + product.grouped + group
    others = [*product.roles_of("b" if factor == "a" else "a"), *([load.weights] if load else [])]
    return "".join(product.labels.get(role, "") for role in others)


def _fit_factor(labels: str, other: str, k: str, sizes: Mapping[str, Size]) -> tuple[str, str]:
    """A factor's labels, reordered if no view exists, and those of them that make its M or N."""
    own = drop(labels, other)
    runs = ["".join(run) for is_own, run in itertools.groupby(labels, own.__contains__) if is_own]
    if k in labels:
        if own and labels[-1] in own:
            return labels, runs[-1]
        if not own or not k or labels[-1] in k:
            return labels, max(runs, key=lambda run: nominal_size(tuple(map(sizes.get, run))), default="")
    batch = drop(labels, own + k)
    return (batch + k + own if labels[-1] in own else batch + own + k), own


def _batch_groups(arrays: Mapping[str, str], labels: str) -> list[str]:
    """Merges neighbours that every array has side by side, or lacks altogether."""
    groups: list[str] = []
    for label in labels:
        pair = groups[-1][-1] + label if groups else ""
        if pair and all(pair in array or not keep(array, pair) for array in arrays.values()):
            groups[-1] += label
        else:
            groups.append(label)
    return groups


def _gather_batch(product: Product, arrays: dict[str, str], labels: str) -> list[str]:
    """For too many batch axes: one group per set of factors that has them, moved to the front of the factors."""
    groups: dict[tuple[bool, ...], str] = {}
    for label in labels:
        owners = tuple(label in arrays[role] for role in product.factors)
        groups[owners] = groups.get(owners, "") + label
    for role in product.factors:
        arrays[role] = keep("".join(groups.values()), arrays[role]) + drop(arrays[role], labels)
    return list(groups.values())


def _axes_of(labels: str, groups: Mapping[int, str], required: tuple[int, ...]) -> tuple[int, ...]:
    """The groups that an array touches, in its own order, after those of size 1 that it must have."""
    last = {axis: max(map(labels.find, group), default=-1) for axis, group in groups.items()}
    return tuple(sorted((axis for axis in groups if last[axis] >= 0 or axis in required), key=last.__getitem__))


def _order(stored: str, view: View, groups: Mapping[int, str]) -> Order:
    if view.labels != stored:
        return "copied"
    if not stored or stored[-1] in groups.get(K, ""):
        return "k"
    return "outer" if view.axes[-1] in (M, N) else "strided"

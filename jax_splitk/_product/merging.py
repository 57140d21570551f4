"""Writes products that have a factor in common as one, whose other factor is theirs side by side.

`x.T @ y` and `x.T @ z` are parts of `x.T @ (y, z)`. With `x.T @ x` they are parts of the symmetric product of
`(x, y, z)`. Each element is the sum that it was, so a NaN stays in its own column.

A factor's weights apply to all its blocks, so the products must have the same ones. `x.T @ (w * x)` and `x.T @ r` would
need `r / w`, which is wrong where a weight is 0 or not finite.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_splitk._product.dtypes import F32, NoKernel, is_complex, is_float, kernel_types, names_algorithm
from jax_splitk._product.history import Making
from jax_splitk._product.labels import drop, fresh_labels, keep, positions, union
from jax_splitk._product.loads import Reading, is_computed, readings_of, with_load
from jax_splitk._product.origins import Absorbed, Facts, Source


@dataclasses.dataclass(frozen=True)
class Split:
    """A product as a common factor, with columns "m", by one of its own, with columns "n" unless it is a vector.

    The other labels are named in the order of the common factor's axes, so that they agree between products.

    Attributes:
        role: Of the common factor.
        sizes: Of the labels, none of which is 1.
        out, summed: As in the product.
        dtype: What both factors are multiplied as.
    """

    direct: Absorbed
    role: str
    common: Reading
    own: Reading
    sizes: dict[str, int]
    out: str
    summed: str
    dtype: np.dtype

    @property
    def key(self) -> Hashable:
        """Equal for those that can be merged."""
        product = self.direct.product
        options = product.preferred, product.dtype, product.precision, product.config
        return self.common, self.own.weights, self.own.divides, self.summed, self.dtype, options

    @property
    def width(self) -> int:
        return self.sizes.get("n", 1)

    @property
    def is_gram(self) -> bool:
        own = _renamed(self.own, {"n": "m"})
        return (own.blocks, own.shift) == (self.common.blocks, self.common.shift)


@dataclasses.dataclass(frozen=True)
class Part:
    """Where a product's result is in the merged one."""

    rows: int
    columns: range
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def take(self, whole: jax.Array) -> jax.Array:
        part = whole[..., : self.rows, self.columns.start : self.columns.stop]
        return lax.reshape(lax.transpose(part, self.order), self.shape)


@dataclasses.dataclass(frozen=True)
class Merged:
    """One product, with its loads. `parts` has those that it stands for, by the caller's numbers."""

    absorbed: Absorbed
    parts: dict[int, Part]


def splits_of(direct: Absorbed, platform: str) -> Iterator[Split]:
    """The ways in which a product could be merged with others."""
    product, sizes = direct.product, direct.product.sizes(direct.avals)
    if product.has_epilogue or product.sharding or names_algorithm(product) or is_complex(product.preferred):
        return
    if not product.is_dense or not all(isinstance(size, int) and size > 0 for size in sizes.values()):
        return
    try:
        dtype, other = kernel_types(product, direct.avals, platform).factors
    except NoKernel:
        return
    if dtype != other or not is_float(dtype) or dtype.itemsize == 1:
        return
    readings = {role: readings_of(direct, role, dtype) for role in "ab"}
    for role, partner in ("ab", "ba"):
        yield from filter(None, (_split(direct, role, readings[role][0], own, dtype) for own in readings[partner]))


def merge(splits: dict[int, Split]) -> Merged | None:
    """Of splits with one key. None if no loads can express it, or if it would save nothing."""
    first = next(iter(splits.values()))
    symmetric = any(x.is_gram for x in splits.values())
    others = {x.own: x for x in splits.values() if not x.is_gram}
    rows, added = first.sizes["m"], sum(x.width for x in others.values())
    # The factors that are added must be small beside the one whose reads are saved.
    if len(others) + symmetric < 2 or 2 * added > rows:
        return None
    if any(x.shift for x in others) or (symmetric and first.common.shift):
        return None  # A shift is one array for all the blocks.

    pieces = [(_renamed(first.common, {"m": "n"}), rows)] * symmetric + [(x, y.width) for x, y in others.items()]
    blocks = [pair for x, width in pieces for pair in zip(x.blocks, x.widths or (width,), strict=True)]
    b = Reading(tuple(x for x, _ in blocks), "n", tuple(width for _, width in blocks))
    a = dataclasses.replace(_renamed(b, {"n": "m"}), weights=first.common.weights) if symmetric else first.common
    a = dataclasses.replace(a, divides=first.common.divides)
    b = dataclasses.replace(b, weights=first.own.weights, divides=first.own.divides)
    absorbed = _product_of(list(splits.values()), a, b, symmetric=symmetric)

    starts, start = {}, rows * symmetric
    for own, split in others.items():
        starts[own], start = start, start + split.width
    out, parts = absorbed.product.out, {}
    for index, x in splits.items():
        start, shape = starts.get(x.own, 0), x.direct.product.shape(x.direct.avals)
        parts[index] = Part(rows, range(start, start + x.width), positions(out, x.out + drop(out, x.out)), shape)
    return Merged(absorbed, parts)


def _split(direct: Absorbed, role: str, common: Reading, own: Reading, dtype: np.dtype) -> Split | None:
    product = direct.product
    sizes = {label: size for label, size in product.sizes(direct.avals).items() if size != 1}
    ours, theirs = (keep(product.labels[x], sizes) for x in (role, "b" if role == "a" else "a"))
    rows = common.joined or drop(common.blocks[0].labels, theirs + _labels(common.weights))[-1:]
    columns = drop(theirs, ours)
    if not rows or len(columns) > 1 or own.joined not in ("", columns) or keep(_labels(own.weights), columns):
        return None
    if any(x.conjugate or x.rounds for x in (common, own)) or not all(x in _held(own) for x in columns):
        return None
    names = dict(zip(drop(_held(common), rows), fresh_labels("mn"), strict=False)) | {rows: "m", columns: "n"}

    def rename(labels: str) -> str:
        return "".join(names[label] for label in keep(labels, sizes))

    split = Split(
        direct,
        role,
        _renamed(common, names),
        _renamed(own, names),
        {names[label]: size for label, size in sizes.items()},
        rename(product.out),
        "".join(sorted(rename(product.summed))),
        dtype,
    )
    # XLA computes a matrix inside its dot. Only a vector is small enough to write out instead.
    written = sum(w for x, w in zip(own.blocks, own.widths or (split.width,), strict=True) if is_computed(x))
    return split if split.is_gram or written <= 1 else None


def _product_of(splits: Sequence[Split], a: Reading, b: Reading, *, symmetric: bool) -> Absorbed:
    first = splits[0]
    sizes = first.sizes | {"m": sum(a.widths) or first.sizes["m"], "n": sum(b.widths)}
    labels = {"a": drop(_held(a), "m") + "m", "b": drop(_held(b), "n") + "n"}
    # A product with a vector is not rounded to tf32 on its own, and must not be now.
    precise = first.dtype == F32 and any(x.width == 1 for x in splits)
    product = first.direct.product.replace(
        inputs=tuple(labels.items()),
        out=drop(labels["a"], first.summed) + "n",
        summed=first.summed,
        precision=(lax.Precision.HIGHEST,) * 2 if precise else first.direct.product.precision,
        weak_type=False,
        makings=(),
    )
    avals = {role: ShapedArray(tuple(sizes[x] for x in labels[role]), first.dtype) for role in "ab"}
    values = {"a": a.blocks[0].value, "b": b.blocks[0].value}
    absorbed = with_load(Absorbed(product, values, avals, Facts()), "a", a, first.dtype)
    absorbed = with_load(absorbed, "b", b, first.dtype)
    makings = dict(absorbed.facts.makings)
    if first.common == Reading(first.common.blocks[:1]):  # The product's own record saw more of the program.
        makings["a"] = dict(first.direct.facts.makings).get(first.role, Making.STORED)
    return dataclasses.replace(absorbed, facts=Facts(same=symmetric, makings=tuple(makings.items()), merged=True))


def _labels(source: Source | None) -> str:
    return source.labels if source else ""


def _held(reading: Reading) -> str:
    """All the labels of a factor."""
    sources = (*reading.blocks, reading.shift, reading.weights)
    return union(*map(_labels, sources), reading.joined)


def _renamed(reading: Reading, names: dict[str, str]) -> Reading:
    def rename(source: Source) -> Source:
        return dataclasses.replace(source, labels="".join(names.get(label, label) for label in source.labels))

    return dataclasses.replace(
        reading,
        blocks=tuple(map(rename, reading.blocks)),
        joined=reading.joined and names.get(reading.joined, reading.joined),
        shift=reading.shift and rename(reading.shift),
        weights=reading.weights and rename(reading.weights),
    )

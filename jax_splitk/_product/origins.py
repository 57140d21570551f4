"""Finds the arrays that a product's operands come from, to read them where they already are.

XLA folds a transpose or a widening conversion into its own dot, but would write it to memory for a custom call. The
kernels take any layout and mixed types, so the product can read the original array instead.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jax.core import ShapedArray

from jax_splitk._product.dtypes import ACCUMULATORS, BF16, EIGHT_BIT, F16, F32, F64, I8, I32, holds
from jax_splitk._product.history import REACH, Making, Value, making_of, without_unit_axes
from jax_splitk._product.labels import Product, drop, keep, relabel


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a product beyond its operands' shapes and types.

    Attributes:
        same: `a` and `b` are one array. With loads, the arrays of each pair of `Product.twins` are.
        constants: The role and value of each epilogue operand that is a constant scalar.
        makings: The role of each factor that is not in memory anyway, and what it takes to put it there.
        transposed: The program transposes `a`, and a kernel reads it from before that.
        offloaded: The product is under `compute_on("device_host")`.
        merged: It stands for several of the program's products, each of which would read `a`.
        computed_weights: The program computes the weights of a load.
        dequantised: `alpha` holds the scales of an 8-bit factor.
    """

    same: bool = False
    constants: tuple[tuple[str, float], ...] = ()
    makings: tuple[tuple[str, Making], ...] = ()
    transposed: bool = False
    offloaded: bool = False
    merged: bool = False
    computed_weights: bool = False
    dequantised: bool = False


@dataclasses.dataclass(frozen=True)
class Absorbed:
    """A product and its operands. A value's shape may differ from its type's in the axes of size 1.

    A value in `orders` must first have its other axes, whose labels are given there, put in the product's order.
    """

    product: Product
    values: dict[str, Value]
    avals: dict[str, ShapedArray]
    facts: Facts
    orders: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that holds the numbers of another."""

    value: Value
    labels: str  # Of its axes whose size is not 1.
    dtype: np.dtype


def absorb(
    product: Product, values: Mapping[str, Value], avals: Mapping[str, ShapedArray], *, offloaded: bool
) -> Absorbed:
    """An equal product on the earliest operands that a kernel can read."""
    choices = _choices(product, values, avals, product.factors)
    sources = dict(zip(choices, _choose(product, list(choices.values())), strict=True))
    # What was recorded saw more of the program than a lowering rule can.
    makings = dict(product.makings) if len(product.makings) == len(choices) else _makings(choices)
    makings |= product.makings

    tables = _choices(product, values, avals, product.tables)
    choices |= tables
    labels, values, avals = product.labels, dict(values), dict(avals)
    for role, source in (sources | {role: found[-1] for role, found in tables.items()}).items():
        order = labels[role]
        sizes = dict(zip(order, avals[role].shape, strict=True))
        if keep(order, source.labels) != source.labels:
            order = drop(order, source.labels) + source.labels
        sharding = relabel(avals[role].sharding, labels[role], order)
        avals[role] = avals[role].update(shape=tuple(map(sizes.get, order)), dtype=source.dtype, sharding=sharding)
        values[role], labels[role] = source.value, order
        if source is not choices[role][-1]:
            makings[role] = Making.COMPUTED  # No kernel reads the narrower type.

    scalars = {role: _before_renaming(values[role]).origin() for role in ("alpha", "beta") if labels.get(role) == ""}
    facts = Facts(
        same="b" in values and values["a"] == values["b"],
        constants=tuple(
            (role, x.detail) for role, x in scalars.items() if x.name == "constant" and x.detail is not None
        ),
        makings=tuple((role, makings[role]) for role in sources if makings.get(role)),
        transposed=labels["a"] != product.labels["a"],
        offloaded=offloaded,
    )
    return Absorbed(product.replace(inputs=tuple(labels.items())), values, avals, facts)


def with_makings(product: Product, values: Mapping[str, Value], avals: Mapping[str, ShapedArray]) -> Product:
    """Records in the product how its factors are made, as far as the program of `values` shows that."""
    return product.replace(makings=tuple(_makings(_choices(product, values, avals, product.factors)).items()))


def _choices(
    product: Product, values: Mapping[str, Value], avals: Mapping[str, ShapedArray], roles: Sequence[str]
) -> dict[str, list[Source]]:
    def given(role: str) -> Source:
        real = itertools.compress(product.labels[role], (size != 1 for size in avals[role].shape))
        return Source(values[role], "".join(real), avals[role].dtype)

    return {role: _sources(given(role)) for role in roles}


def _makings(choices: Mapping[str, Sequence[Source]]) -> dict[str, Making]:
    """Of the earliest sources, which do not depend on the type of the other factor."""
    earliest = [sources[-1].value for sources in choices.values()]
    makings = dict(zip(choices, map(making_of, earliest, reversed(earliest)), strict=True))
    return {role: making for role, making in makings.items() if making is not None}


def _sources(given: Source) -> list[Source]:
    """The arrays in the product's function that hold the same numbers: the earliest of each type, widest first."""
    return list({x.dtype: x for x in trail_of(given) if x.value.scope == given.value.scope}.values())


def trail_of(source: Source) -> list[Source]:
    """It, and what it comes from by transposes, widening conversions and changes of name, in any function."""
    trail = [source]
    while len(trail) <= REACH and (earlier := _step_back(trail[-1])):
        trail.append(earlier)
    return trail


def _step_back(source: Source) -> Source | None:
    origin = source.value.origin()
    if origin.name not in ("same", "reshape", "transpose", "convert"):
        return None
    before = origin.inputs[0]
    labels, dtype = source.labels, source.dtype
    if origin.name == "reshape":
        if None in before.shape or without_unit_axes(before.shape) != without_unit_axes(source.value.shape):
            return None
    elif origin.name == "transpose":
        axes = [axis for axis in origin.detail if before.shape[axis] != 1]
        labels = "".join(label for _, label in sorted(zip(axes, labels, strict=True)))
    elif origin.name == "convert":
        if origin.detail is None or not (holds(dtype, origin.detail) or (origin.detail, dtype) == (I8, I32)):
            return None
        dtype = origin.detail
    return Source(before, labels, dtype)


def _before_renaming(value: Value) -> Value:
    for _ in range(REACH):
        origin = value.origin()
        if origin.name != "same":
            break
        value = origin.inputs[0]
    return value


def _choose(product: Product, choices: list[list[Source]]) -> tuple[Source, ...]:
    """The narrowest sources that have a kernel, and are summed as the given ones would be."""
    given = tuple(sources[0] for sources in choices)
    if product.kind == "reduce" or not product.is_dense:
        return given
    dtypes = {source.dtype for source in given} | {product.preferred}
    accumulator = F64 if F64 in dtypes else I32 if product.preferred == I32 and dtypes <= {I8, I32} else F32
    pairs = [(a, b) for a, b in itertools.product(*choices) if ACCUMULATORS.get((a.dtype, b.dtype)) == accumulator]
    if product.config.batch_invariant:
        pairs = [pair for pair in pairs if _has_the_same_bits(pair, given)]

    sizes = [np.prod([size or 1 for size in source.value.shape], dtype=float) for source in given]

    def bytes_read(pair: tuple[Source, Source]) -> float:
        return float(sum(size * source.dtype.itemsize for size, source in zip(sizes, pair, strict=True)))

    return min(reversed(pairs), key=bytes_read, default=given)


def _has_the_same_bits(pair: Sequence[Source], given: Sequence[Source]) -> bool:
    """Only a jit shows the conversions, so reading through one must not change the instructions that multiply.

    A kernel widens an 8-bit operand to the other's 16-bit type, and then adds as the kernel for that type does.
    """
    wide = given[0].dtype
    dtypes = {source.dtype for source in pair}
    return wide in (F16, BF16) and given[1].dtype == wide and wide in dtypes and dtypes <= {wide, *EIGHT_BIT}

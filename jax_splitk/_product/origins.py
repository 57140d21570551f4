"""Looks at how the operands were made, to read them from where they already are.

XLA folds a transpose or a widening conversion into its own dot, but would write it to memory for a custom call. The
kernels take any layout and mixed types, so the product can read the original array instead.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_splitk._product.dtypes import ACCUMULATORS, F32, F64, I8, I32, holds
from jax_splitk._product.labels import Product, relabel

QUANTISED = tuple(
    map(np.dtype, (jnp.int8, jnp.uint8, jnp.int4, jnp.uint4, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn))
)
_DEQUANTISING_DEPTH = 6  # Enough for (w.astype(t) - zero) * scale, with reshapes.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The operation that made a value, in MLIR or in a jaxpr.

    Attributes:
        name: "transpose", "convert", "constant", "arithmetic" (which stands for reshapes too) or "other".
        inputs: Its operands.
        detail: A transpose's permutation, the dtype that a conversion starts from, or a scalar constant's value.
    """

    name: str = "other"
    inputs: tuple[Any, ...] = ()
    detail: Any = None


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of the operands beyond their shapes and types.

    Attributes:
        same: `a` and `b` are one array.
        constants: The role and value of each epilogue operand that is a constant scalar.
        widened: The factors that are computed from arrays of a much narrower type, such as quantised weights.
    """

    same: bool = False
    constants: tuple[tuple[str, float], ...] = ()
    widened: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Absorbed:
    product: Product
    values: dict[str, Any]
    avals: dict[str, ShapedArray]
    facts: Facts


@dataclasses.dataclass(frozen=True)
class _Source:
    value: Any
    labels: str
    dtype: np.dtype


def absorb(
    product: Product, values: Mapping[str, Any], avals: Mapping[str, ShapedArray], origin_of: Callable[[Any], Origin]
) -> Absorbed:
    """An equal product on the earliest operands that a kernel can read."""
    labels, values, avals = product.labels, dict(values), dict(avals)
    sizes = product.sizes(avals)
    choices = [_sources(_Source(values[role], labels[role], avals[role].dtype), origin_of) for role in product.factors]
    sources = _choose(product, choices)
    for role, source in zip(product.factors, sources, strict=True):
        sharding = relabel(avals[role].sharding, labels[role], source.labels)
        shape = tuple(sizes[label] for label in source.labels)
        avals[role] = avals[role].update(shape=shape, dtype=source.dtype, sharding=sharding)
        values[role], labels[role] = source.value, source.labels

    scalars = {role: origin_of(values[role]) for role in ("alpha", "beta") if labels.get(role) == ""}
    facts = Facts(
        same="b" in values and values["a"] == values["b"],
        constants=tuple((role, origin.detail) for role, origin in scalars.items() if origin.name == "constant"),
        widened=tuple(role for role in product.factors if _is_dequantised(values[role], origin_of)),
    )
    return Absorbed(product.replace(inputs=tuple(labels.items())), values, avals, facts)


def _sources(source: _Source, origin_of: Callable[[Any], Origin]) -> list[_Source]:
    """The arrays that hold the same numbers: for each type, widest first, the one before any transposes."""
    origin = origin_of(source.value)
    if origin.name == "transpose":
        labels = "".join(source.labels[axis] for axis in np.argsort(origin.detail))
        return _sources(_Source(origin.inputs[0], labels, source.dtype), origin_of)
    if origin.name == "convert" and (holds(source.dtype, origin.detail) or (origin.detail, source.dtype) == (I8, I32)):
        return [source, *_sources(_Source(origin.inputs[0], source.labels, origin.detail), origin_of)]
    return [source]


def _choose(product: Product, choices: list[list[_Source]]) -> tuple[_Source, ...]:
    """The narrowest sources that have a kernel, and are summed as the given ones would be."""
    given = tuple(sources[0] for sources in choices)
    # Other types may mean other instructions and other bits, and only a jit shows the conversions.
    if product.kind == "reduce" or product.config.batch_invariant:
        return given
    dtypes = {source.dtype for source in given} | {product.preferred}
    accumulator = F64 if F64 in dtypes else I32 if product.preferred == I32 and dtypes <= {I8, I32} else F32
    pairs = [(a, b) for a, b in itertools.product(*choices) if ACCUMULATORS.get((a.dtype, b.dtype)) == accumulator]
    return min(reversed(pairs), key=lambda pair: pair[0].dtype.itemsize + pair[1].dtype.itemsize, default=given)


def _is_dequantised(value: Any, origin_of: Callable[[Any], Origin], depth: int = _DEQUANTISING_DEPTH) -> bool:
    origin = origin_of(value)
    if origin.name == "convert" and origin.detail in QUANTISED:
        return True
    return depth > 0 and any(_is_dequantised(x, origin_of, depth - 1) for x in origin.inputs)

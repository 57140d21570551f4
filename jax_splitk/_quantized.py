"""An array that is stored as narrow codes, with a scale and a zero point for each block."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_splitk._product import blocks
from jax_splitk._product.axes import permuted
from jax_splitk._product.blocks import Block, Shape
from jax_splitk._product.dtypes import WIDE_TYPES, is_float, is_integer
from jax_splitk._product.scaling import CODE_TYPES, widen

_ARRAYS = jax.Array | np.ndarray | np.generic
_LEAVES = ("values", "scales", "zeros", "order")


@dataclasses.dataclass(frozen=True)
class _Axis:
    """What the arrays' shapes cannot say about one axis.

    Attributes:
        step: A block's size. None is the whole axis, so that one scale still serves a shard or a symbolic size.
        size: The axis's size, if a part of it would be misread: its last block is short, or it is reordered.
        reordered: `order` applies to it.
    """

    step: int | None = 1
    size: int | None = None
    reordered: bool = False


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """A pytree that stands for `((values - zeros) * scales).astype(dtype)`, with one scale and zero for each block.

    It can be either operand of `matmul`, `dot_general`, `einsum` and `gemm`, and `rhs` of the ragged products. Its
    arrays are kept as they are given.

    Args:
        values: int4, uint4, int8, uint8, `float8_e4m3fn`, `float8_e5m2` or `float4_e2m1fn`.
        scales: Of any floating type, with the rank of `values` and one entry for each block.
        zeros: Integers or floats, with the shape of `scales`. The subtraction never wraps.
        block: A block's size along each axis, where `None` is the whole axis. The last block may be short. By default
            the shape of `scales` must divide that of `values`.
        dtype: The type that it stands for: f16, bf16, f32 or f64.
        order: For a last axis that is stored in another order: the column that each stored column stands for. It is a
            permutation of shape `[..., 1, k]`. Blocks are cut in the stored order.
    """

    values: jax.Array
    scales: jax.Array
    zeros: jax.Array | None
    order: jax.Array | None
    _dtype: np.dtype
    _trailing: tuple[_Axis, ...]  # Leading axes with nothing to say are left out, so vmap and scan can add or take one.

    def __init__(
        self,
        values: Any,
        scales: Any,
        zeros: Any = None,
        *,
        block: Sequence[int | None] | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        order: Any = None,
    ) -> None:
        leaves = values, scales, zeros, order
        _check_types(*leaves)
        self._dtype = jax.dtypes.canonicalize_dtype(check_dtype("dtype", dtype, WIDE_TYPES))
        steps = _infer_block(values.shape, scales.shape) if block is None else blocks.check_block(block, values.ndim)
        axes = list(map(_axis_of, values.shape, steps))
        if order is not None:
            if not axes:
                raise ValueError("order needs values with at least 1 dimension, got shape ()")
            axes[-1] = dataclasses.replace(axes[-1], size=_if_known(values.shape[-1]), reordered=True)
        self._trailing = _without_leading(axes)
        self.values, self.scales, self.zeros, self.order = (
            jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves
        )
        self._check_shapes()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def block(self) -> tuple[int, ...]:
        """A block's size along each axis, at most that of the axis."""
        return tuple(axis.step or size for axis, size in zip(self._axes(), self.shape, strict=True))

    @property
    def T(self) -> "Quantized":
        """With its axes reversed. As for an array, this is a copy outside `jit`."""
        return self._transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Quantized":
        """With its last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least 2 dimensions, got shape {self.shape}")
        return self._transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def dequantize(self) -> jax.Array:
        """The array that it stands for, as if computed in f32 (f64 for f64) and then rounded to `dtype`."""
        result: jax.Array = _dequantize(self)
        return result

    def __repr__(self) -> str:
        def describe(x: Any) -> str:
            return f"{x.dtype}{list(x.shape)}" if _is_array(x) else repr(x)

        fields = [f"{name}={describe(x)}" for name, x in zip(_LEAVES, self._leaves(), strict=True) if x is not None]
        if _is_array(self.values) and self.ndim >= len(self._trailing):
            fields.append(f"block={self.block}")
        return f"Quantized({', '.join(fields)}, dtype={self.dtype})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[np.dtype, tuple[_Axis, ...]]]:
        keys = map(jax.tree_util.GetAttrKey, _LEAVES)
        return list(zip(keys, self._leaves(), strict=True)), (self._dtype, self._trailing)

    @classmethod
    def tree_unflatten(cls, static: tuple[np.dtype, tuple[_Axis, ...]], leaves: Iterable[Any]) -> "Quantized":
        """Checks nothing, since JAX puts any object in a leaf's place. The arrays are checked again when used."""
        self = object.__new__(cls)
        self._dtype, self._trailing = static
        self.values, self.scales, self.zeros, self.order = leaves
        return self

    def _leaves(self) -> tuple[Any, ...]:
        return self.values, self.scales, self.zeros, self.order

    @property
    def _tables(self) -> list[jax.Array]:
        return [x for x in (self.scales, self.zeros) if x is not None]

    def _checked_axes(self) -> tuple[_Axis, ...]:
        _check_types(*self._leaves())
        self._check_shapes()
        return self._axes()

    def _axes(self) -> tuple[_Axis, ...]:
        if self.ndim < len(self._trailing):
            raise ValueError(
                f"values has shape {self.shape}, but was made with blocks along its last {len(self._trailing)} axes. "
                "A Quantized can lose only a leading axis whose block size is 1"
            )
        return (_Axis(),) * (self.ndim - len(self._trailing)) + self._trailing

    def _transpose(self, permutation: Sequence[int]) -> "Quantized":
        axes = self._axes()
        leaves = [None if x is None else jnp.transpose(x, tuple(permutation)) for x in self._leaves()]
        return self.tree_unflatten((self.dtype, _without_leading([axes[i] for i in permutation])), leaves)

    def _squeeze(self, dimensions: Sequence[int]) -> "Quantized":
        axes = [axis for i, axis in enumerate(self._checked_axes()) if i not in dimensions]
        leaves = [None if x is None else jnp.squeeze(x, tuple(dimensions)) for x in self._leaves()]
        order = leaves.pop()  # That of one column says nothing.
        leaves.append(order if any(axis.reordered for axis in axes) else None)
        return self.tree_unflatten((self.dtype, _without_leading(axes)), leaves)

    def _as(self, dtype: np.dtype) -> "Quantized":
        return self.tree_unflatten((dtype, self._trailing), self._leaves())

    def _check_shapes(self) -> None:
        axes = self._axes()
        for axis, size in zip(axes, self.shape, strict=True):
            if axis.size not in (None, size):
                why = "is reordered" if axis.reordered else "ends in a short block"
                raise ValueError(
                    f"values has shape {self.shape}, but an axis that {why} must keep its size of {axis.size}"
                )
        expected = blocks.scales_shape(self.shape, tuple(axis.step for axis in axes))
        for name, x in (("scales", self.scales), ("zeros", self.zeros)):
            if x is not None and x.shape != expected:
                raise ValueError(
                    f"{name} must have shape {expected}, one entry for each block of {self.block} in values of shape "
                    f"{self.shape}, got shape {x.shape}"
                )
        if self.order is not None and not (
            self.order.ndim == self.ndim
            and all(
                given == size or (given == 1 and not axis.reordered)
                for given, size, axis in zip(self.order.shape, self.shape, axes, strict=True)
            )
        ):
            raise ValueError(
                f"order must have the rank of values, which has shape {self.shape}, the size of the reordered axis, "
                f"and broadcast along the others, got shape {self.order.shape}"
            )


def check_dtype(name: str, dtype: Any, choices: Sequence[np.dtype]) -> np.dtype:
    try:
        found = None if dtype is None else np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in choices:
        given = repr(dtype) if found is None else found
        raise TypeError(f"{name} must be one of {', '.join(map(str, choices))}, got {given}")
    return found


def check_array(name: str, x: Any) -> Any:
    if not isinstance(x, _ARRAYS):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(x).__name__}")
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, _ARRAYS | jax.ShapeDtypeStruct)


def _check_types(values: Any, scales: Any, zeros: Any, order: Any) -> None:
    for name, x in zip(_LEAVES, (values, scales, zeros, order), strict=True):
        if not isinstance(x, jax.ShapeDtypeStruct) and (x is not None or name in ("values", "scales")):
            check_array(name, x)
    check_dtype("the type of values", values.dtype, CODE_TYPES)
    if not is_float(scales.dtype):
        raise TypeError(f"scales must have a floating type, got {scales.dtype}")
    if zeros is not None and not (is_float(zeros.dtype) or is_integer(zeros.dtype)):
        raise TypeError(f"zeros must have an integer or floating type, got {zeros.dtype}")
    if order is not None and not is_integer(order.dtype):
        raise TypeError(f"order must have an integer type, got {order.dtype}")


def _infer_block(shape: Shape, counts: Shape) -> Block:
    if len(counts) != len(shape):
        raise ValueError(f"scales must have the rank of values, which has shape {shape}, got shape {counts}")
    pairs = list(zip(shape, counts, strict=True))
    if any(size != count and (count == 0 or size % count != 0) for size, count in pairs):
        raise ValueError(
            f"the shape of scales, {counts}, must divide that of values, {shape}. Give block if the last one is short"
        )
    return tuple(1 if size == count else None if count == 1 else size // count or 1 for size, count in pairs)


def _axis_of(size: Any, step: int | None) -> _Axis:
    """One form for each meaning, so that equal layouts are equal pytree structures."""
    if size == 1 or step == 1:
        return _Axis()
    if step is None or blocks.count_blocks(size, step) == 1:
        return _Axis(None)
    return _Axis(step, None if size % step == 0 else _if_known(size))


def _if_known(size: Any) -> int | None:
    return size if isinstance(size, int) else None


def _without_leading(axes: Sequence[_Axis]) -> tuple[_Axis, ...]:
    return tuple(axes[next((i for i, axis in enumerate(axes) if axis != _Axis()), len(axes)) :])


@functools.partial(jax.jit, inline=True)
def _dequantize(w: Quantized) -> jax.Array:
    axes = w._checked_axes()
    result = widen(w.values, *w._tables, block=tuple(axis.step for axis in axes), dtype=w.dtype)
    if w.order is None:
        return result
    axis = [axis.reordered for axis in axes].index(True)
    return permuted(result, jnp.argsort(w.order, axis), axis)


def _serialize(static: tuple[np.dtype, tuple[_Axis, ...]]) -> bytes:
    dtype, axes = static
    return json.dumps({"dtype": dtype.name, "axes": list(map(dataclasses.asdict, axes))}).encode()


def _deserialize(data: bytes) -> tuple[np.dtype, tuple[_Axis, ...]]:
    fields = json.loads(data)
    return np.dtype(fields["dtype"]), tuple(_Axis(**axis) for axis in fields["axes"])


# Exported programs hold this name and these fields, so neither may change.
jax.export.register_pytree_node_serialization(
    Quantized, serialized_name="jax_splitk.Quantized", serialize_auxdata=_serialize, deserialize_auxdata=_deserialize
)

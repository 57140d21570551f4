"""Reads the tensors of one quantised layer, as a checkpoint stores them.

Each function takes JAX or NumPy arrays, with any leading axes in common, and returns a `Quantized` of shape
`[..., n, k]` to use as `matmul(x, w.mT)`. Its `dtype` is f16 if the scales are, and otherwise bf16.
They rearrange the codes, so call them once, when loading.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk._config import check_flag, check_positive
from jax_splitk._product import blocks
from jax_splitk._product.dtypes import BF16, E4M3, E5M2, E8M0, F16, I32, is_float, is_integer
from jax_splitk._quantized import Quantized, check_array, check_dtype

__all__ = ["from_awq", "from_block_fp8", "from_compressed_tensors", "from_gptq", "from_mxfp4"]

_U8, _U32 = map(np.dtype, (jnp.uint8, jnp.uint32))
_WORDS = (I32, _U32)
_UNSIGNED = {4: jnp.uint4, 8: jnp.uint8}
_SIGNED = {4: jnp.int4, 8: jnp.int8}
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibble that holds each of a word's columns.


def from_gptq(
    qweight: Any,
    scales: Any,
    qzeros: Any,
    g_idx: Any = None,
    *,
    bits: int = 4,
    v2: bool = False,
    group_size: int | None = None,
) -> Quantized:
    """A GPTQ layer, with `p = 32 / bits` codes in a word.

    Args:
        qweight: int32 `[..., k / p, n]`.
        scales: `[..., groups, n]`.
        qzeros: int32 `[..., groups, n / p]`.
        g_idx: `[..., k]`, the group of each column, in any order. Each group but the last must have `group_size`
            columns. Otherwise this raises, or gives NaN scales if `g_idx` is traced.
        bits: 4 or 8.
        v2: The checkpoint's format is `gptq_v2`, which stores zero points as they are, and not less 1.
        group_size: -1 is a whole row. By default it is read from a `g_idx` that is not traced. Failing that it is
            `k / groups`, or a power of two if that is not whole.
    """
    per_word, v2 = _per_word(bits), check_flag("v2", v2)
    *leading, words, n = _check("qweight", qweight, _WORDS, (..., f"k/{per_word}", "n"))
    *_, groups, _ = _check("scales", scales, None, (*leading, "groups", n))
    _check("qzeros", qzeros, _WORDS, (*leading, groups, blocks.count_blocks(n, per_word)))
    step, g_idx = _grouping("scales", "g_idx", g_idx, (*leading, words * per_word), groups, group_size)
    result: Quantized = _gptq(qweight, scales, qzeros, g_idx, bits=int(bits), v2=v2, step=step)
    return result


def from_awq(qweight: Any, scales: Any, qzeros: Any) -> Quantized:
    """A four-bit AWQ layer, in the usual `gemm` version.

    Args:
        qweight: int32 `[..., k, n / 8]`.
        scales: `[..., groups, n]`.
        qzeros: int32 `[..., groups, n / 8]`.
    """
    *leading, k, words = _check("qweight", qweight, _WORDS, (..., "k", "n/8"))
    *_, groups, _ = _check("scales", scales, None, (*leading, "groups", 8 * words))
    _check("qzeros", qzeros, _WORDS, (*leading, groups, words))
    if groups == 0 or k % groups:
        raise ValueError(f"scales must have a number of groups that divides k = {k}, got shape {scales.shape}")
    result: Quantized = _awq(qweight, scales, qzeros)
    return result


def from_compressed_tensors(
    weight_packed: Any,
    weight_scale: Any,
    weight_zero_point: Any = None,
    *,
    bits: int = 4,
    weight_g_idx: Any = None,
    weight_shape: Any = None,
    group_size: int | None = None,
) -> Quantized:
    """A layer in compressed-tensors' `pack-quantized` format, with `p = 32 / bits` codes in a word.

    Args:
        weight_packed: int32 `[..., n, ceil(k / p)]`.
        weight_scale: `[..., n, groups]`.
        weight_zero_point: int32 `[..., ceil(n / p), groups]`, in asymmetric checkpoints.
        bits: 4 or 8.
        weight_g_idx: As `g_idx` in `from_gptq`, in checkpoints that have it.
        weight_shape: `(..., n, k)`, which cannot be traced. Needed if `p` does not divide `k`.
        group_size: As in `from_gptq`.
    """
    per_word = _per_word(bits)
    *leading, n, words = _check("weight_packed", weight_packed, _WORDS, (..., "n", f"k/{per_word}"))
    *_, groups = _check("weight_scale", weight_scale, None, (*leading, n, "groups"))
    if weight_zero_point is not None:
        _check("weight_zero_point", weight_zero_point, _WORDS, (*leading, blocks.count_blocks(n, per_word), groups))
    k = words * per_word if weight_shape is None else _stated_k(weight_shape, weight_packed.shape, per_word)
    step, g_idx = _grouping("weight_scale", "weight_g_idx", weight_g_idx, (*leading, k), groups, group_size)
    tensors = weight_packed, weight_scale, weight_zero_point, g_idx
    result: Quantized = _compressed_tensors(*tensors, bits=int(bits), k=k, step=step)
    return result


def from_mxfp4(blocks: Any, scales: Any) -> Quantized:
    """An MXFP4 layer, as gpt-oss stores it.

    Args:
        blocks: uint8 `[..., n, k / 32, 16]`, with two e2m1 codes in a byte.
        scales: uint8 `[..., n, k / 32]`, where `s` means `2 ** (s - 127)`, or `float8_e8m0fnu`.
    """
    shape = _check("blocks", blocks, (_U8,), (..., "n", "k/32", 16))
    _check("scales", scales, (_U8, E8M0), shape[:-1])
    result: Quantized = _mxfp4(blocks, scales)
    return result


def from_block_fp8(weight: Any, weight_scale_inv: Any, *, block: Sequence[int] = (128, 128)) -> Quantized:
    """An fp8 layer with a scale for each block, as DeepSeek stores it.

    Args:
        weight: fp8 `[..., n, k]`.
        weight_scale_inv: `[..., ceil(n / block[0]), ceil(k / block[1])]`. Despite its name, it multiplies.
        block: The checkpoint's `weight_block_size`.
    """
    shape = _check("weight", weight, (E4M3, E5M2), (..., "n", "k"))
    steps = (1,) * (len(shape) - 2) + blocks.check_block(block, 2)
    _check("weight_scale_inv", weight_scale_inv, None, blocks.scales_shape(shape, steps))
    return Quantized(weight, weight_scale_inv, block=steps, dtype=_dtype_for(weight_scale_inv))


# Each is compiled as a whole, so that the codes are never in memory as 32-bit numbers.
@functools.partial(jax.jit, static_argnames=("bits", "v2", "step"))
def _gptq(
    qweight: jax.Array,
    scales: jax.Array,
    qzeros: jax.Array,
    g_idx: jax.Array | None,
    *,
    bits: int,
    v2: bool,
    step: int | None,
) -> Quantized:
    zeros = _unpack(qzeros, bits)[..., : scales.shape[-1]].mT
    if not v2:
        zeros = (zeros + 1) % 2**bits  # Each field wraps alone.
    return _grouped(_unpack(qweight.mT, bits), scales.mT, zeros, _UNSIGNED[bits], step, g_idx)


@jax.jit
def _awq(qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> Quantized:
    values, zeros = (_unpack(words, 4, _AWQ_NIBBLES).mT.astype(jnp.uint4) for words in (qweight, qzeros))
    return Quantized(values, scales.mT, zeros, dtype=_dtype_for(scales))


@functools.partial(jax.jit, static_argnames=("bits", "k", "step"))
def _compressed_tensors(
    packed: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    g_idx: jax.Array | None,
    *,
    bits: int,
    k: int,
    step: int | None,
) -> Quantized:
    def signed(words: jax.Array, size: int) -> jax.Array:
        return _unpack(words, bits)[..., :size] - 2 ** (bits - 1)

    zeros = None if zero_points is None else signed(zero_points.mT, scales.shape[-2]).mT
    return _grouped(signed(packed, k), scales, zeros, _SIGNED[bits], step, g_idx)


@jax.jit
def _mxfp4(packed: jax.Array, scales: jax.Array) -> Quantized:
    codes = _unpack(lax.collapse(packed, packed.ndim - 2), 4).astype(jnp.uint4)
    return Quantized(lax.bitcast_convert_type(codes, jnp.float4_e2m1fn), lax.bitcast_convert_type(scales, E8M0))


def _unpack(words: jax.Array, bits: int, fields: Sequence[int] | None = None) -> jax.Array:
    """The fields of the words along the last axis, as int32, from the low bits up or in the order given."""
    shifts = bits * np.array(fields or range(8 * words.itemsize // bits), words.dtype)
    codes = (words[..., None] >> np.expand_dims(shifts, tuple(range(words.ndim)))) & (2**bits - 1)
    return lax.collapse(codes, words.ndim - 1).astype(I32)


def _grouped(
    codes: jax.Array, scales: jax.Array, zeros: jax.Array | None, qtype: Any, step: int | None, g_idx: jax.Array | None
) -> Quantized:
    """Sorts the columns by group, so that each scale covers a run of K and only the activations need reordering."""
    order = None
    if g_idx is not None:
        groups, k = g_idx[..., None, :].astype(I32), codes.shape[-1]
        order = jnp.argsort(groups, stable=True).astype(I32)
        byte = jnp.int8 if jnp.iinfo(qtype).min else jnp.uint8
        codes = jnp.take_along_axis(codes.astype(byte), order, -1, mode="clip")
        even = jnp.sort(groups) == lax.broadcasted_iota(I32, groups.shape, groups.ndim - 1) // (step or k)
        scales = jnp.where(even.all(-1, keepdims=True), scales, jnp.full_like(scales, jnp.nan))
    zeros, block = None if zeros is None else zeros.astype(qtype), (1,) * (codes.ndim - 1) + (step,)
    return Quantized(codes.astype(qtype), scales, zeros, block=block, dtype=_dtype_for(scales), order=order)


def _grouping(
    scales_name: str, name: str, g_idx: Any, shape: blocks.Shape, groups: int, group_size: int | None
) -> tuple[int | None, Any]:
    """The size of a group, and `g_idx` unless it is known to be in order already."""
    k, known = shape[-1], None
    if g_idx is not None:
        if not is_integer(check_array(name, g_idx).dtype):
            raise TypeError(f"{name} must have an integer type, got {g_idx.dtype}")
        _check(name, g_idx, (g_idx.dtype,), shape)
        known = None if isinstance(g_idx, jax.core.Tracer) else np.asarray(g_idx).astype(np.int64)

    if group_size is not None:
        step = None if group_size == -1 else check_positive("group_size", group_size)
    elif groups <= 1:
        step = None
    else:
        first = 0 if known is None else int((known == 0).sum(-1).max(initial=0))
        step = first if first and blocks.count_blocks(k, first) == groups else _likely_group_size(k, groups)
    if step == 0 or blocks.count_blocks(k, step) != groups:
        advice = "Give group_size" if group_size is None else f"group_size is {group_size}"
        raise ValueError(f"{scales_name} has {groups} groups, which do not fit k = {k}. {advice}")

    if known is None:
        return step, g_idx
    in_order = np.arange(k) // (step or k)
    if (np.sort(known) != in_order).any():
        raise ValueError(f"{name} must give {step or k} columns to each of {groups} groups, or fewer to the last")
    return step, None if (known == in_order).all() else g_idx


def _likely_group_size(k: int, groups: int) -> int:
    """Equal groups if there can be, and otherwise the one power of two that could leave a short last group."""
    return k // groups if k % groups == 0 else 1 << (k // groups).bit_length()


def _stated_k(weight_shape: Any, packed_shape: blocks.Shape, per_word: int) -> int:
    if isinstance(weight_shape, jax.core.Tracer):
        raise TypeError("weight_shape must be static, but is traced")
    stated = np.asarray(weight_shape)
    if stated.ndim == 1 and stated.size >= 2 and is_integer(stated.dtype):
        n, k = map(int, stated[-2:])
        if (n, blocks.count_blocks(k, per_word)) == packed_shape[-2:]:
            return k
    raise ValueError(f"weight_shape must be the unpacked shape of {packed_shape}, got {weight_shape!r}")


def _per_word(bits: Any) -> int:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits!r}")
    return 32 // int(bits)


def _dtype_for(scales: Any) -> np.dtype:
    return F16 if scales.dtype == F16 else BF16


def _check(name: str, x: Any, dtypes: Sequence[np.dtype] | None, pattern: Sequence[Any]) -> tuple[int, ...]:
    """Returns the shape. No `dtypes` means any float. In `pattern`, a string is any size and `...` any leading axes."""
    shape: tuple[int, ...] = check_array(name, x).shape
    if dtypes is not None:
        check_dtype(f"the type of {name}", x.dtype, dtypes)
    elif not is_float(x.dtype):
        raise TypeError(f"{name} must have a floating type, got {x.dtype}")
    sizes = [*["any"] * (len(shape) - len(pattern) + 1), *pattern[1:]] if pattern[0] is ... else pattern
    if len(sizes) != len(shape) or any(not isinstance(a, str) and a != b for a, b in zip(sizes, shape, strict=True)):
        expected = ", ".join("..." if size is ... else str(size) for size in pattern)
        raise ValueError(f"{name} must have shape [{expected}], got {shape}")
    return shape

"""Rounds an array to the nearest `Quantized`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_splitk._config import check_flag
from jax_splitk._product import blocks
from jax_splitk._product.dtypes import F32, F64, WIDE_TYPES, is_float
from jax_splitk._product.scaling import CODE_TYPES
from jax_splitk._quantized import Quantized, check_array, check_dtype


def quantize(w: ArrayLike, qtype: DTypeLike, *, block: Sequence[int | None], symmetric: bool = True) -> Quantized:
    """Rounds each element to the nearest code, with a scale for each block that lets the codes cover it.

    Zero stays exact. The scales are f32 (f64 for f64), and the result's `dtype` is that of `w`.

    Args:
        w: f16, bf16, f32 or f64. A block that holds an Inf or a NaN becomes NaN.
        qtype: The type of the codes: any that `Quantized` takes.
        block: A block's size along each axis, where `None` is the whole axis. The last block may be short.
        symmetric: Cover a range that is centred on zero; an unsigned type then has its middle as the zero point.
            `False` fits a zero point to each block, and needs an integer `qtype`.
    """
    array = check_array("w", w)
    check_dtype("the type of w", array.dtype, WIDE_TYPES)
    codes = check_dtype("qtype", qtype, CODE_TYPES)
    if not check_flag("symmetric", symmetric) and is_float(codes):
        raise ValueError(f"symmetric=False needs an integer qtype, got {codes}")
    result: Quantized = _quantize(jnp.asarray(w), codes, blocks.check_block(block, array.ndim), bool(symmetric))
    return result


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _quantize(w: jax.Array, qtype: np.dtype, block: blocks.Block, symmetric: bool) -> Quantized:
    wide = w.astype(F64 if w.dtype == F64 else F32)
    scales, zeros = _fit(blocks.split(wide, block), qtype, symmetric)
    steps = blocks.spread(scales, block, w.shape)
    codes = wide / steps
    if not is_float(qtype):
        codes = jnp.round(codes)
        # Near the largest finite number, the nearest code may stand for an Inf.
        codes -= jnp.where(jnp.isinf((codes * steps).astype(w.dtype)), jnp.sign(codes), 0)
    if zeros is not None:
        codes += blocks.spread(zeros, block, w.shape)
    values = jnp.clip(codes, *_limits(qtype)).astype(qtype)
    return Quantized(values, scales, None if zeros is None else zeros.astype(qtype), block=block, dtype=w.dtype)


def _fit(split: jax.Array, qtype: np.dtype, symmetric: bool) -> tuple[jax.Array, jax.Array | None]:
    """Each block's scale and zero point. Its range always includes zero."""
    inside = tuple(range(1, split.ndim, 2))
    low, high = split.min(inside, initial=0), split.max(inside, initial=0)
    first, last = _limits(qtype)
    middle = 0 if first < 0 else (last + 1) / 2
    # Halves, since high - low could overflow.
    scales = jnp.maximum(high, -low) / (last - middle) if symmetric else (high / 2 - low / 2) / ((last - first) / 2)
    scales = jnp.maximum(scales, jnp.finfo(split.dtype).tiny)
    scales = jnp.where(jnp.isfinite(split).all(inside), scales, jnp.nan)
    if symmetric:
        return scales, jnp.full_like(scales, middle) if middle else None
    return scales, jnp.clip(first - jnp.round(low / scales), first, last)


def _limits(qtype: np.dtype) -> tuple[float, float]:
    info = jnp.finfo(qtype) if is_float(qtype) else jnp.iinfo(qtype)
    return float(info.min), float(info.max)

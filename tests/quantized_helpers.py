"""Quantised weights for the tests, and what they stand for, worked out in NumPy."""

import jax.numpy as jnp
import numpy as np
from helpers import BF16, E4M3, E5M2, I8, wide

import jax_splitk as sk

I4, U4, U8, E2M1, E8M0 = map(np.dtype, (jnp.int4, jnp.uint4, jnp.uint8, jnp.float4_e2m1fn, jnp.float8_e8m0fnu))
INTEGER_CODES = [I4, U4, I8, U8]
CODES = [*INTEGER_CODES, E2M1, E4M3, E5M2]


def every_code(qtype):
    """The finite values of a type, in the order of their bits."""
    codes = np.arange(16 if qtype in (I4, U4, E2M1) else 256, dtype=np.uint8).view(qtype)
    return codes[np.isfinite(wide(codes))]


def per_element(x, block, shape):
    return wide(x)[np.ix_(*(np.arange(size) // step for size, step in zip(shape, block, strict=True)))]


def exact(values, scales, zeros, block):
    shifted = wide(values) - (0 if zeros is None else per_element(zeros, block, values.shape))
    return shifted * per_element(scales, block, values.shape)


def small(shape, block, dtype=BF16, reordered=False):
    """A `Quantized` and its value: integers that every type holds, tf32 included."""
    rng = np.random.default_rng(shape)
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    values, zeros = (rng.integers(0, 16, size).astype(U4) for size in (shape, counts))
    scales = rng.integers(1, 4, counts).astype(dtype)
    stored = exact(values, scales, zeros, block)
    if not reordered:
        return sk.Quantized(values, scales, zeros, block=block, dtype=dtype), stored
    order = np.argsort(rng.random((*shape[:-2], 1, shape[-1]))).astype(np.int32)
    expected = np.empty_like(stored)
    np.put_along_axis(expected, np.broadcast_to(order, shape), stored, -1)
    return sk.Quantized(values, scales, zeros, block=block, dtype=dtype, order=order), expected

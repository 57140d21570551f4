"""What the ragged products mean, with one mask for each group and no rule of jax_splitk's or of lax.ragged_dot's."""

import functools

import jax.numpy as jnp
import numpy as np
from helpers import KERNELS
from jax import lax

import jax_splitk as sk

RAGGED_K = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
SIZES = np.array([5, 0, 9, 3], np.int32)

by_rows = functools.partial(sk.ragged_dot, config=KERNELS)


def along_k(x, y, sizes, config=KERNELS, **options):
    return sk.ragged_dot_general(x, y, sizes, RAGGED_K, config=config, **options)


def masks(sizes, extent, held=None, offset=0):
    """`[held, extent]`, for sizes whose sum does not overflow."""
    ends = jnp.cumsum(jnp.maximum(sizes, 0))
    group = jnp.sum(jnp.arange(extent)[:, None] >= ends, 1)
    return (group == offset + jnp.arange(held or len(sizes))[:, None]) & (group < len(sizes))


def plain_by_rows(x, w, sizes, group_offset=0, bias=None):
    each = jnp.einsum("mk,gkn->gmn", x, w) + (0 if bias is None else bias[:, None])
    return jnp.where(masks(sizes, len(x), len(w), group_offset)[..., None], each, 0).sum(0)


def plain_along_k(x, y, sizes, group_offset=0):
    return jnp.einsum("gk,km,kn->gmn", masks(sizes, len(x), offset=group_offset).astype(x.dtype), x, y)

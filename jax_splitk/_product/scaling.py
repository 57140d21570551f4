"""A factor that is stored as codes, with a scale and a zero point for each block."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk._product import blocks
from jax_splitk._product.axes import arranged, sharded_like
from jax_splitk._product.dtypes import E4M3, E5M2, F32, F64, I8, is_integer
from jax_splitk._product.labels import Product, Scaling

CODE_TYPES = (*map(np.dtype, (jnp.int4, jnp.uint4)), I8, np.dtype(jnp.uint8), E4M3, E5M2, np.dtype(jnp.float4_e2m1fn))
_LEAST_IN_LARGE_TILES = 2**18


def with_scaling(product: Product, scaling: Scaling, scales: str, zeros: str | None = None) -> Product:
    """The product whose factor is codes. It takes the scales, and then any zeros, as its last operands.

    `scales` and `zeros` are their labels: any of the factor's, in any order.
    """
    tables = [(scaling.scales, scales), *([] if zeros is None else [(scaling.zeros, zeros)])]
    makings = tuple(entry for entry in product.makings if entry[0] != scaling.factor)
    return product.replace(inputs=(*product.inputs, *tables), scaling=scaling, makings=makings)


def without_scaling(
    product: Product, operands: Mapping[str, jax.Array], *, into_dot: bool = False
) -> tuple[Product, dict[str, jax.Array]]:
    """Widens the codes, if there are any. `into_dot` says that only XLA's dot will read the result."""
    scaling, labels, arrays = product.scaling, product.labels, dict(operands)
    if scaling is None:
        return product, arrays
    own = labels[scaling.factor]
    tables = [arranged(arrays.pop(role), labels.pop(role), own) for role in product.tables]
    block = tuple(dict(scaling.steps).get(label, 1) for label in own)
    codes = arrays[scaling.factor]
    if not (into_dot and isinstance(codes.size, int) and codes.size >= _LEAST_IN_LARGE_TILES):
        codes, *tables = map(_without_int4, (codes, *tables))
    arrays[scaling.factor] = widen(codes, *tables, block=block, dtype=scaling.dtype)
    return product.replace(inputs=tuple(labels.items()), scaling=None), arrays


def _without_int4(x: jax.Array) -> jax.Array:
    """The same values, by a way that Triton cannot take.

    On a GPU, jax 0.11.2 may give a fusion to Triton, which loses half of the int4 that it widens in a very small tile.
    """
    return (lax.bitcast_convert_type(x, jnp.uint4).astype(I8) ^ 8) - 8 if x.dtype == jnp.int4 else x


def widen(codes: jax.Array, *tables: jax.Array, block: blocks.Block, dtype: np.dtype) -> jax.Array:
    """`((codes - zeros) * scales).astype(dtype)`. `tables` are the scales and any zeros, with the rank of the codes."""
    return sharded_like(codes, functools.partial(_widen, block, dtype))(codes, *tables)


def _widen(
    block: blocks.Block, dtype: np.dtype, codes: jax.Array, scales: jax.Array, zeros: jax.Array | None = None
) -> jax.Array:
    # A 16-bit type holds every code, and every difference of two integer codes, so it rounds once as f32 would.
    exact = zeros is None or (zeros.dtype == codes.dtype and is_integer(zeros.dtype))
    wide = F64 if F64 in (dtype, *(x.dtype for x in (scales, zeros) if x is not None)) else F32
    arithmetic = dtype if exact and scales.dtype == dtype else wide

    result = codes.astype(arithmetic)
    if zeros is not None:
        result -= blocks.spread(zeros.astype(arithmetic), block, codes.shape)
    return (result * blocks.spread(scales.astype(arithmetic), block, codes.shape)).astype(dtype)

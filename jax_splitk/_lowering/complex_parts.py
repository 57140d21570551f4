"""A complex product as a real one.

Each row of a complex factor counts as two real rows, its real and then its imaginary part. The kernels sum the four
products of parts apart, and the signs, a conjugation's among them, are applied to the small result.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_splitk._product.labels import Size


def doubled(shape: Sequence[Size], *axes: int) -> tuple[Size, ...]:
    return tuple(2 * size if axis in axes else size for axis, size in enumerate(shape))


def split(x: jax.Array, axis: int) -> jax.Array:
    """Writes out what a handler sees in a complex array whose innermost axis is `axis`."""
    return lax.reshape(jnp.stack([lax.real(x), lax.imag(x)], axis + 1), doubled(x.shape, axis))


def combine(sums: jax.Array, axes: Sequence[int], conjugates: Sequence[bool]) -> jax.Array:
    """The complex result. `axes` are those that one or two complex factors have doubled."""

    def parts(x: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
        axis = axes[factor]
        pairs = lax.reshape(x, (*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :]))
        real, imaginary = (lax.index_in_dim(pairs, part, axis + 1, keepdims=False) for part in (0, 1))
        return real, -imaginary if conjugates[factor] else imaginary

    real, imaginary = parts(sums, 0)
    if len(axes) == 1:
        return lax.complex(real, imaginary)
    (real_real, real_imaginary), (imaginary_real, imaginary_imaginary) = parts(real, 1), parts(imaginary, 1)
    return lax.complex(real_real - imaginary_imaginary, real_imaginary + imaginary_real)

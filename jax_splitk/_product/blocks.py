"""An array cut into blocks that each have one scale. The last block along an axis may be short."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_splitk._product.labels import Size

Shape = tuple[Size, ...]
Block = tuple[int | None, ...]  # A block's size along each axis. None is the whole axis, whatever its size.


def check_block(block: Any, rank: int) -> Block:
    sizes = block if isinstance(block, tuple | list) else [False]
    if any(isinstance(size, bool) or not (size is None or hasattr(size, "__index__")) for size in sizes):
        raise TypeError(f"block must be a tuple with an integer or None for each axis, got {block!r}")
    if len(sizes) != rank or any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"block must have {rank} sizes of at least 1, got {block!r}")
    return tuple(None if size is None else operator.index(size) for size in sizes)


def count_blocks(size: Size, step: int | None) -> Size:
    if step is None:
        return 1
    return size // step if size % step == 0 else (size + step - 1) // step  # The first form keeps symbols simple.


def scales_shape(shape: Shape, block: Block) -> Shape:
    return tuple(map(count_blocks, shape, block))


def split(x: jax.Array, block: Block) -> jax.Array:
    """Makes two axes of each, the block and the place in it. Short blocks are filled with zeros."""
    counts = scales_shape(x.shape, block)
    steps = [size if count == 1 else step or 1 for size, count, step in zip(x.shape, counts, block, strict=True)]
    padding = [(0, count * step - size, 0) for size, count, step in zip(x.shape, counts, steps, strict=True)]
    if any(after != 0 for _, after, _ in padding):
        x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return x.reshape([size for pair in zip(counts, steps, strict=True) for size in pair])


def spread(x: jax.Array, block: Block, shape: Shape) -> jax.Array:
    """Repeats each entry over its block. The result broadcasts to `shape`."""
    for axis, (size, step) in enumerate(zip(shape, block, strict=True)):
        if step not in (None, 1) and x.shape[axis] != 1:
            before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, count, step, *after))
            x = lax.slice_in_dim(x.reshape(*before, count * step, *after), 0, size, axis=axis)
    return x

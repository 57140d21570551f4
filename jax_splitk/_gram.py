"""Weighted and centred Gram matrices.

`gram` is plain JAX around one product. Lowering hands the kernel what it can do as it loads (`_product/loads.py`), so
nothing here needs a rule of its own.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_splitk._config import Config, check_config
from jax_splitk._dots import matmul
from jax_splitk._jit import call_inlined, check_arrays
from jax_splitk._product.labels import explicit_sharding


def gram(
    x: ArrayLike | Sequence[ArrayLike],
    *,
    weights: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`z.conj().mT @ (weights[..., None] * z)` with `z = x - shift[..., None, :]`, exactly symmetric or Hermitian.

    The kernel applies the shift and the weights as it reads, so `x` is read once and nothing of its size is written.

    Args:
        x: `[..., k, n]`, or a tuple of such arrays and of vectors `[k]` that stands for their concatenation by columns.
            So `gram((x, y))` holds both `x.T @ x` and `x.T @ y`.
        weights: `[..., k]`, real and of either sign.
        shift: `[..., n]`. It is subtracted before multiplying, so data with a large mean keeps its digits.
        precision, preferred_element_type: As in `matmul`.
        config: See `Config`.

    Returns:
        `[..., n, n]`. The leading dimensions of all the arguments broadcast, and their types are promoted together.
    """
    several = isinstance(x, tuple | list)
    named = {f"x[{i}]": block for i, block in enumerate(x)} if isinstance(x, tuple | list) else {"x": x}
    if not named:
        raise ValueError(f"x must hold at least one array, got {x!r}")
    check_arrays(**named, **{name: v for name, v in (("weights", weights), ("shift", shift)) if v is not None})
    options = {
        "several": several,
        "precision": precision,
        "preferred_element_type": preferred_element_type,
        "config": check_config(config),
    }
    return call_inlined(_gram, (weights, shift, *named.values()), options)


def _gram(weights: Any, shift: Any, *given: jax.Array, several: bool, **options: Any) -> jax.Array:
    blocks = _as_matrices(given, several)
    _check(blocks, weights, shift)
    dtype = jnp.result_type(*(array for array in (*blocks, weights, shift) if array is not None))
    z = _side_by_side([block.astype(dtype) for block in blocks])
    if shift is not None:
        z = jnp.subtract(*_of_one_rank(z, shift.astype(dtype)[..., None, :]))
    weighted = z if weights is None else jnp.multiply(*_of_one_rank(z, weights.astype(dtype)[..., None]))
    return _mirrored(matmul(z.conj().mT, weighted, out_sharding=_whole_along(weighted, 2), **options))


def _as_matrices(blocks: Sequence[jax.Array], several: bool) -> list[jax.Array]:
    for i, block in enumerate(blocks):
        if block.ndim < 2 - several:
            name, shapes = (f"x[{i}]", "[..., k, n] or [k]") if several else ("x", "[..., k, n]")
            raise ValueError(f"{name} must have shape {shapes}, got shape {block.shape}")
    return [block[:, None] if block.ndim == 1 else block for block in blocks]


def _check(blocks: Sequence[jax.Array], weights: jax.Array | None, shift: jax.Array | None) -> None:
    k, n = blocks[0].shape[-2], sum(block.shape[-1] for block in blocks)
    for i, block in enumerate(blocks):
        if block.shape[-2] != k:
            raise ValueError(f"x[{i}] has {block.shape[-2]} rows, but x[0] has {k}")
    leading = [block.shape[:-2] for block in blocks]
    for name, vector, size, unit in (("weights", weights, k, "row"), ("shift", shift, n, "column")):
        if vector is not None:
            if vector.shape[-1:] != (size,):
                raise ValueError(f"{name} must have shape [..., {size}], one for each {unit}, got shape {vector.shape}")
            leading.append(vector.shape[:-1])
    if weights is not None and jnp.iscomplexobj(weights):
        raise TypeError(f"weights must be real, got {weights.dtype}")
    try:
        jnp.broadcast_shapes(*leading)
    except ValueError:
        raise ValueError(f"the leading dimensions of x, weights and shift do not broadcast: {leading}") from None


def _side_by_side(blocks: Sequence[jax.Array]) -> jax.Array:
    if len(blocks) == 1:
        return blocks[0]
    rows = jnp.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    blocks = [jnp.broadcast_to(block, (*rows, block.shape[-1])) for block in blocks]
    shardings = list(filter(None, (_whole_along(block, 1) for block in blocks)))
    if shardings:  # On an explicit mesh they must agree.
        finest = max(shardings, key=lambda sharding: len(list(filter(None, sharding.spec))))
        blocks = [jax.reshard(block, finest) for block in blocks]
    return lax.concatenate(blocks, len(rows))


def _of_one_rank(*arrays: jax.Array) -> list[jax.Array]:
    """For `jax_numpy_rank_promotion="raise"`."""
    rank = max(x.ndim for x in arrays)
    return [lax.expand_dims(x, range(rank - x.ndim)) for x in arrays]


def _whole_along(x: jax.Array, axes: int) -> NamedSharding | None:
    """The sharding of `x` on an explicit mesh, with its last few axes not split."""
    sharding = explicit_sharding(jax.typeof(x))
    if sharding is None:
        return None
    return sharding.update(spec=sharding.spec.update(partitions=sharding.spec.partitions[: x.ndim - axes]))


def _mirrored(product: jax.Array) -> jax.Array:
    """Neither XLA's dot nor a sum across devices need give both triangles the same bits."""
    row, column = (lax.broadcasted_iota(jnp.int32, product.shape, product.ndim - i) for i in (2, 1))
    if jnp.iscomplexobj(product):
        product = jnp.where(row == column, product.real.astype(product.dtype), product)
    return jnp.where(row <= column, product, product.conj().mT)

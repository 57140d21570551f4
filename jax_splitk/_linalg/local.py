"""The factorisations on one device: a custom call of docs/custom-calls.md where a kernel fits, and else JAX's own."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

QR_TARGET, SVD_TARGET = "jax_splitk_qr_v2", "jax_splitk_svd_v2"
KERNEL_PLATFORMS: tuple[str, ...] = ("cuda",)  # Elsewhere, `jnp.linalg` does each device's part.

# What is asked of the operands, which stand side by side. "basis" is the SVD of a square matrix for a solver: where s
# is zero, or nearly, V^H's row need not be orthogonal to the rest, and in return its small entries keep their digits.
Job = Literal["r", "qr", "s", "svd", "basis"]
Kind = Literal["square", "values", "tall"]
RESULTS: dict[Job, tuple[Kind, ...]] = {
    "r": ("square",),
    "qr": ("tall", "square"),
    "s": ("values",),
    "svd": ("tall", "values", "square"),
    "basis": ("tall", "values", "square"),
}


def at_least(size: Any, bound: Any) -> bool:
    """False too where symbolic sizes leave it open."""
    try:
        return bool(size >= bound)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def factor(job: Job, platform: str, *blocks: jax.Array) -> Sequence[jax.Array]:
    *batch, rows, _ = blocks[0].shape
    cols, dtype = sum(block.shape[-1] for block in blocks), blocks[0].dtype
    # The limits on columns are those of ffi/cuda/qr/params.h.
    possible = platform in KERNEL_PLATFORMS and at_least(rows, cols)
    has_qr = possible and cols <= (64 if dtype == np.complex128 else 128) and _pays(batch, rows, cols * dtype.itemsize)
    has_svd = possible and cols <= (48 if dtype.kind == "c" else 64)
    if job in ("r", "qr") and has_qr:
        return _call_qr(blocks, with_q=job == "qr")
    if job == "basis" and has_svd:
        return _call_svd(*blocks)
    if job == "basis" and possible:
        return _small_svd(blocks[0], compute_uv=True)
    if job not in ("s", "svd") or not (has_qr or has_svd):
        return _with_jax(job, jnp.concatenate(blocks, -1))
    if job == "s":
        (r,) = factor("r", platform, *blocks)
        return _call_svd(r)[1:2] if has_svd else _small_svd(r, compute_uv=False)

    q, r = factor("qr", platform, *blocks)
    u, s, vh = factor("basis", platform, r)
    if has_svd:
        # Supplies the vectors of zero singular values. The others keep their signs, as R's diagonal is not negative.
        vh = _call_qr([vh.mT], with_q=True)[0].mT
    return jnp.matmul(q, u, precision="highest"), s, vh


def _pays(batch: Sequence[Any], rows: Any, row_bytes: int) -> bool:
    """Long rows make short tiles and a deep tree, which takes longer than cuSOLVER does on one small matrix."""
    least_rows = 0 if row_bytes <= 256 else 1 << 16 if row_bytes <= 512 else 1 << 18
    return not (at_least(1, math.prod(batch)) and at_least(least_rows - 1, rows))


def _with_jax(job: Job, a: jax.Array) -> Sequence[jax.Array]:
    if job in ("r", "qr"):
        return jax.tree.leaves(jnp.linalg.qr(a, "r" if job == "r" else "reduced"))
    return jax.tree.leaves(jnp.linalg.svd(a, full_matrices=False, compute_uv=job != "s"))


def _small_svd(r: jax.Array, compute_uv: bool) -> Sequence[jax.Array]:
    """On a GPU JAX gives a small matrix to cuSOLVER's Jacobi, which is less accurate than what a tall one gets."""
    results = lax.linalg.svd(r, full_matrices=False, compute_uv=compute_uv, algorithm=lax.linalg.SvdAlgorithm.QR)  # type: ignore[call-overload]
    return jax.tree.leaves(results)


def _call_qr(blocks: Sequence[jax.Array], with_q: bool) -> Sequence[jax.Array]:
    rows, n, dtype = blocks[0].shape[-2], sum(block.shape[-1] for block in blocks), blocks[0].dtype
    # Room for every level's triangles and reflectors, with two slices on each of 160 multiprocessors.
    slices = jax.core.min_dim(rows // max(3 * n, 128), 320)
    workspace = (3 * slices // 2 + 6) * n * (n + 4) + with_q * n * (rows // 32)
    shapes = [(n, n), *[(rows, n)] * with_q, (workspace,)]
    r, *q, _ = _call(QR_TARGET, blocks, [(shape, dtype) for shape in shapes])
    return *q, r


def _call_svd(a: jax.Array) -> Sequence[jax.Array]:
    vectors = a.shape[-2:], a.dtype
    return _call(SVD_TARGET, [a], [vectors, (a.shape[-1:], jnp.finfo(a.dtype).dtype), vectors])


def _call(target: str, operands: Sequence[jax.Array], types: Sequence[Any]) -> Sequence[jax.Array]:
    """`types` holds the shape and dtype of each result for one matrix. The call itself has one batch axis."""
    batch = operands[0].shape[:-2]
    count = math.prod(batch)
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct((count, *shape), dtype) for shape, dtype in types])
    results = call(*(x.reshape(count, *x.shape[-2:]) for x in operands))
    # Without the barrier XLA may fuse the call with an update in place, which puts a result over an operand.
    return [lax.optimization_barrier(result).reshape(*batch, *result.shape[1:]) for result in results]

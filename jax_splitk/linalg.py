"""QR, least squares and SVD of tall matrices, by Householder QR of slices of the rows (TSQR).

Each function returns what its namesake in `jax.numpy.linalg` returns, and is as accurate at any conditioning, rank and
scale. The signs of columns may differ. Matrices that are not tall go to that namesake. See docs/linalg.md.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_splitk._linalg import solvers
from jax_splitk._linalg.local import at_least

__all__ = ["lstsq", "qr", "svd"]

_MODES = ("reduced", "r", "complete", "raw", "full")
_TYPES = (np.float32, np.float64, np.complex64, np.complex128)


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """`jax.numpy.linalg.qr`.

    Args:
        a: `[..., m, n]`, real or complex.
        mode: `"reduced"` returns `(Q, R)`, of shapes `[..., m, n]` and `[..., n, n]`. `"r"` returns R alone, from one
            read of `a`. JAX's other modes go to JAX.
    """
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    return _qr(_array("a", a), mode)


def svd(a: ArrayLike, full_matrices: bool = False, compute_uv: bool = True) -> Any:
    """`jax.numpy.linalg.svd`, but thin by default.

    Args:
        a: `[..., m, n]`, real or complex.
        full_matrices: Whether U is `[..., m, m]`, which JAX then computes, and not `[..., m, n]`.
        compute_uv: Whether to return `(U, S, Vh)`, and not S alone, which takes one read of `a`.
    """
    return _svd(_array("a", a), bool(full_matrices), bool(compute_uv))


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """`jax.numpy.linalg.lstsq`: the shortest `x` that minimises `|a @ x - b|`.

    Args:
        a: `[m, n]`, real or complex.
        b: `[m]` or `[m, k]`. With one column, the data is read once and never copied.
        rcond: Singular values under `rcond` times the largest count as zero. A negative one stands for the type's
            epsilon. The default is JAX's, epsilon times `m`, which in float32 is 0.12 at a million rows.

    Returns:
        `x`, the sum of squared residuals for each column of `b`, the rank of `a`, and its singular values.
    """
    results: tuple[jax.Array, jax.Array, jax.Array, jax.Array]
    results = _lstsq(_array("a", a), _array("b", b), None if rcond is None else _array("rcond", rcond))
    return results


@functools.partial(jax.jit, static_argnums=1)
def _qr(a: jax.Array, mode: str) -> Any:
    (a,) = _inexact(_matrices(a))
    if mode not in ("reduced", "r") or not _is_tall(a):
        return jnp.linalg.qr(a, mode)
    return solvers.r_factor(a) if mode == "r" else _result_type(jnp.linalg.qr)(*solvers.qr(a))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _svd(a: jax.Array, full_matrices: bool, compute_uv: bool) -> Any:
    (a,) = _inexact(_matrices(a))
    if (full_matrices and compute_uv) or not _is_tall(a):
        return jnp.linalg.svd(a, full_matrices=full_matrices and compute_uv, compute_uv=compute_uv)
    return _result_type(jnp.linalg.svd)(*solvers.svd(a)) if compute_uv else solvers.singular_values(a)


@jax.jit
def _lstsq(a: jax.Array, b: jax.Array, rcond: jax.Array | None) -> Any:
    a, b = _inexact(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise TypeError(f"a must be [m, n] and b must be [m] or [m, k], got {a.shape} and {b.shape}. Batch with vmap")
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"a and b must have the same number of rows, got {a.shape} and {b.shape}")
    if rcond is not None and (jnp.ndim(rcond) != 0 or jnp.iscomplexobj(rcond)):
        raise TypeError(f"rcond must be a real scalar or None, got {jax.typeof(rcond)}")
    if not _is_tall(a):
        return jnp.linalg.lstsq(a, b, rcond)  # type: ignore[arg-type]

    info = jnp.finfo(a.dtype)
    if rcond is None:
        rcond = jnp.asarray(a.shape[0], info.dtype) * info.eps
    rcond = jnp.asarray(rcond, info.dtype)
    x, *rest = solvers.lstsq(a, b[:, None] if b.ndim == 1 else b, jnp.where(rcond < 0, info.eps, rcond))
    return x[:, 0] if b.ndim == 1 else x, *rest


def _array(name: str, x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        return x
    if getattr(x, "__jax_array__", None) is not None:
        return x.__jax_array__()
    raise TypeError(f"{name} must be an array, got {type(x).__name__}")


def _matrices(a: jax.Array) -> jax.Array:
    if jnp.ndim(a) < 2:
        raise ValueError(f"a must have at least 2 dimensions, got shape {jnp.shape(a)}")
    return a


def _inexact(*arrays: jax.Array) -> list[jax.Array]:
    """In the type that JAX's functions would choose, which is that of a quotient."""
    one = jax.ShapeDtypeStruct((), jnp.result_type(*arrays))
    dtype = jax.eval_shape(jnp.true_divide, one, one).dtype
    return [jnp.asarray(x, dtype) for x in arrays]


def _is_tall(a: jax.Array) -> bool:
    """A symbolic number of rows is taken to be large, once it is known to exceed that of the columns."""
    rows, cols = a.shape[-2:]
    if a.dtype not in _TYPES or not isinstance(cols, int) or cols == 0:
        return False
    return rows >= max(256, 4 * cols) if isinstance(rows, int) else at_least(rows, cols + 1)


@functools.cache
def _result_type(function: Any) -> Any:
    """JAX does not export its named tuples."""
    return type(jax.eval_shape(function, jax.ShapeDtypeStruct((1, 1), np.float32)))

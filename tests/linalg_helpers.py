"""What the tests of `sk.linalg` share."""

import functools

import jax
import numpy as np
import pytest
from helpers import F64, ON_GPU, wide

from jax_splitk._linalg.local import KERNEL_PLATFORMS, QR_TARGET

C64, C128 = np.dtype(np.complex64), np.dtype(np.complex128)
ON_KERNELS = ("cuda" if ON_GPU else "cpu") in KERNEL_PLATFORMS
needs_kernels = pytest.mark.skipif(not ON_KERNELS, reason="needs a GPU")


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def random(*shape, dtype=F64, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def with_values(rows, values, dtype=F64):
    """A dense matrix with these singular values."""
    n, exact = len(values), np.promote_types(dtype, F64)
    u, v = _orthonormal(rows, n, exact), _orthonormal(n, n, exact)
    return (u * values @ v).astype(dtype)


@functools.cache
def _orthonormal(rows, cols, dtype):
    return np.linalg.qr(random(rows, cols, dtype=dtype))[0]


def call(function, *args):
    """Runs a function under jit, and on a GPU makes sure that it used the kernel."""
    lowered = jax.jit(function).lower(*args)
    assert (QR_TARGET in lowered.as_text()) == ON_KERNELS
    return jax.device_get(lowered.compile()(*args))


def assert_orthonormal(q, units=30):
    # Pairwise sums, because a matrix product's own rounding would be the larger error.
    columns = np.ascontiguousarray(wide(q).swapaxes(-1, -2))
    products = np.stack([(columns[..., [j], :].conj() * columns).sum(-1) for j in range(q.shape[-1])], -1)
    assert np.abs(products - np.eye(q.shape[-1])).max() <= units * np.finfo(q.dtype).eps


def assert_qr(a, q, r, units=30):
    """Each column is reproduced to within so many roundings of its own length."""
    assert (q.dtype, r.dtype, q.shape) == (a.dtype, a.dtype, a.shape)
    diagonal = np.diagonal(r, axis1=-2, axis2=-1)
    assert not np.tril(r, -1).any() and not diagonal.imag.any()
    assert_orthonormal(q, units)
    _assert_product(a, q, wide(r), -2, units)


def assert_svd(a, u, s, vh, units=60):
    assert (u.dtype, vh.dtype, s.dtype, u.shape) == (a.dtype, a.dtype, a.real.dtype, a.shape)
    assert (s >= 0).all() and (np.diff(s) <= 0).all()
    assert_orthonormal(u, units)
    assert_orthonormal(vh, units)
    _assert_product(a, u, wide(s)[..., None] * wide(vh), (-2, -1), units)


def _assert_product(a, left, right, axis, units):
    scale = np.maximum(np.abs(wide(a)).max(axis, keepdims=True), 1e-305)
    norm = functools.partial(np.linalg.norm, axis=axis)
    error = norm(wide(left) @ (right / scale) - wide(a) / scale)
    assert (error <= units * np.finfo(a.dtype).eps * norm(wide(a) / scale)).all()

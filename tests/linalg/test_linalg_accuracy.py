"""Conditioning, rank, scale and NaNs, and NIST's certified values."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F32, F64, assert_close, reference, slow_after, wide
from linalg_helpers import C64, C128, ON_KERNELS, assert_qr, assert_svd, call, random, with_values, x64  # noqa: F401

import jax_splitk as sk

NIST = json.loads((Path(__file__).parents[1] / "fixtures" / "nist_strd.json").read_text())
ROWS, COLS = 4500, 12
each_type = pytest.mark.parametrize("dtype", slow_after(1, [F64, C64, F32, C128][: 4 if ON_KERNELS else 2]), ids=str)


def hard_matrices(dtype):
    info, plain = np.finfo(dtype), random(ROWS, COLS, dtype=dtype)
    # Nearer the top, LAPACK's complex Q is not orthonormal under XLA, which flushes subnormal numbers to zero.
    large, small = info.max / 1024 * (1 if ON_KERNELS else info.eps), info.tiny / info.eps**2
    cols, rows = np.arange(COLS), np.arange(ROWS)[:, None]
    matrices = [with_values(ROWS, np.geomspace(1, 10.0**-digits, COLS), dtype) for digits in range(0, 16, 3)]
    matrices += [
        with_values(ROWS, cols < 5, dtype),
        plain[:, cols // 2],
        plain * (cols % 3 > 0),
        plain * (rows >= ROWS - 3),
        plain * (rows % COLS == cols),  # One-hot.
        np.eye(ROWS, COLS),
        np.zeros_like(plain),
        np.ones_like(plain),
        plain + 1 / np.sqrt(info.eps),
        plain * large,
        plain * small,
        plain * np.where(cols % 2, large, small),
        plain * np.exp(np.linspace(np.log(small), np.log(large), ROWS))[:, None],
        plain * np.exp(np.linspace(np.log(large), np.log(small), ROWS))[:, None],
    ]
    return np.stack(matrices).astype(dtype)


@each_type
def test_factorisations_of_hard_matrices(dtype):
    def function(a):
        return sk.linalg.qr(a), sk.linalg.qr(a, "r"), sk.linalg.svd(a), sk.linalg.svd(a, compute_uv=False)

    a = hard_matrices(dtype)
    qr, r, svd, s = call(function, a)
    units = 300  # LAPACK's own sums, over a constant column, need this many.
    assert_qr(a, *qr, units)
    assert_svd(a, *svd, units)
    np.testing.assert_array_equal(r, qr.R)
    exact = np.linalg.svd(wide(a), compute_uv=False)
    assert (np.abs(s - exact) <= units * np.finfo(dtype).eps * exact[:, :1]).all()


@each_type
def test_lstsq_loses_only_what_the_conditioning_costs(dtype):
    eps = np.finfo(dtype).eps
    conditions = np.array([c for c in 10.0 ** np.arange(16) if c * eps < 0.3])
    a = np.stack([with_values(ROWS, np.geomspace(1, 1 / c, COLS), dtype) for c in conditions])
    truth = random(COLS, 2, dtype=dtype)
    b = (wide(a) @ wide(truth)).astype(dtype)
    for x, _, rank, _ in call(jax.vmap(lambda a, b: [sk.linalg.lstsq(a, b[:, :k], 0) for k in (1, 2)]), a, b):
        error = np.linalg.norm(x - truth[:, : x.shape[2]], axis=(1, 2))
        assert (rank == COLS).all() and (error <= 10 * eps * conditions * np.linalg.norm(truth)).all()


@each_type
def test_lstsq_at_any_rank_and_scale(dtype):
    info, cols, plain = np.finfo(dtype), np.arange(COLS), random(ROWS, COLS, dtype=dtype)
    a = [plain, with_values(ROWS, cols < 5, dtype), plain[:, cols // 2], plain * (cols % 3 > 0), plain * 0]
    a = np.stack([*a, plain * info.max**0.7, plain * info.max**-0.7]).astype(dtype)
    b = random(ROWS, dtype=dtype)
    results = call(jax.vmap(sk.linalg.lstsq, (0, None)), a, b)
    expected = reference(jax.vmap(jnp.linalg.lstsq, (0, None)), a, b)
    assert list(results[2]) == [12, 5, 6, 8, 0, 12, 12]
    for ours, theirs in zip(results, jax.device_get(expected), strict=True):
        assert_close(list(ours), list(theirs), 300 * info.eps)


@pytest.mark.parametrize(
    ("name", "digits"), [("longley", 10), ("wampler2", 9), ("wampler3", 8), ("wampler5", 4.5), ("filip", 6)]
)
def test_certified_values(name, digits):
    """Repeating the observations makes the matrix tall, and leaves the solution as it is."""
    data, repeats = NIST[name], 128
    powers = [np.array(x, F64) ** power for x in data["x"] for power in range(1, data["degree"] + 1)]
    a, b = np.column_stack([np.ones_like(powers[0]), *powers]), np.array(data["y"], F64)
    x, squares, rank, _ = call(lambda a, b: sk.linalg.lstsq(a, b, 0), np.tile(a, (repeats, 1)), np.tile(b, repeats))
    assert rank == a.shape[1]
    np.testing.assert_allclose(x, data["coefficients"], rtol=10**-digits)
    np.testing.assert_allclose(squares / repeats, [data["residual_squares"]], rtol=10**-digits, atol=1e-15)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_stays_in_its_matrix_and_spares_earlier_columns(value):
    a = random(2, ROWS, COLS)
    a[1, 3000, 5] = value
    (q, r), (u, s, vh) = call(lambda a: (sk.linalg.qr(a), sk.linalg.svd(a)), a)
    assert_qr(a[0], q[0], r[0])
    assert_svd(a[0], u[0], s[0], vh[0])
    assert_qr(a[1, :, :5], q[1, :, :5], r[1, :5, :5])
    assert not np.isfinite(np.diagonal(r[1])[5:]).any() and not np.isfinite(q[1, :, 5:]).all(0).any()
    assert np.isnan(s[1]).all()


def test_a_nan_in_b_spoils_only_its_own_solution():
    a, b = random(ROWS, COLS), random(ROWS, 2)
    b[7, 0] = np.nan
    both, first = call(lambda a, b: (sk.linalg.lstsq(a, b), sk.linalg.lstsq(a, b[:, 0])), a, b)
    x, squares, _, s = np.linalg.lstsq(a, b[:, 1])
    assert_close((both[0][:, 1], both[1][1:], both[3], first[3]), (x, squares, s, s), 1e-12)
    assert np.isnan(both[0][:, 0]).all() and np.isnan(first[0]).all()

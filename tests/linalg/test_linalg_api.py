"""Results have the structure and types of `jnp.linalg`'s, and bad input is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F32, F64, assert_close, assert_equal, integers, spec
from linalg_helpers import C64, assert_qr, random, with_values, x64  # noqa: F401

import jax_splitk as sk


def types_of(function, *args, **options):
    return jax.tree.map(lambda x: (x.shape, x.dtype), jax.eval_shape(functools.partial(function, **options), *args))


@pytest.mark.parametrize("shape", [(999, 3), (2, 0, 999, 3), (999, 0), (0, 3), (5, 3), (3, 999)])
@pytest.mark.parametrize("dtype", [F32, C64, np.int64, np.bool_])
def test_types_are_those_of_jax(shape, dtype):
    a = spec(*shape, dtype=dtype)
    calls = [("qr", (a,), {"mode": mode}) for mode in ("reduced", "r", "complete", "raw")]
    calls += [("svd", (a,), {"full_matrices": full, "compute_uv": uv}) for full in (0, 1) for uv in (0, 1)]
    calls += [("lstsq", (a, spec(shape[0], *rest)), {}) for rest in [(), (0,), (1,), (2,)] if len(shape) == 2]
    for name, args, options in calls:
        ours, theirs = (types_of(getattr(module, name), *args, **options) for module in (sk.linalg, jnp.linalg))
        assert (type(ours), ours) == (type(theirs), theirs)


def test_other_shapes_and_modes_go_to_jax():
    small, tall = random(6, 4), random(300, 2)
    assert_equal(sk.linalg.qr(small), jnp.linalg.qr(small))
    assert_equal(sk.linalg.qr(tall, "complete"), jnp.linalg.qr(tall, "complete"))
    assert_equal(sk.linalg.svd(small.T), jnp.linalg.svd(small.T, full_matrices=False))
    assert_equal(sk.linalg.lstsq(small, small[:, 0], 0.5), jnp.linalg.lstsq(small, small[:, 0], 0.5))


def test_input_as_users_hold_it():
    a = integers(900, 4, dtype=np.int32)
    expected = sk.linalg.qr(jnp.asarray(a, F32))
    assert_qr(a.astype(F32), *jax.device_get(expected))
    for same in (a, np.asfortranarray(a), np.repeat(a, 2, axis=1)[:, ::2]):
        assert_equal(sk.linalg.qr(same), expected)
    with jax.enable_x64(False):
        assert_equal(sk.linalg.qr(a.astype(F64)), expected)
    with jax.disable_jit():
        assert_close(sk.linalg.qr(a), expected)


def test_rcond_may_be_traced_or_negative():
    a, b = with_values(900, [1, 1e-3, 1e-14, 0]), random(900)
    rank = jax.jit(lambda rcond: sk.linalg.lstsq(a * [1, 1, 1, 0], b, rcond)[2])
    assert [rank(0.1), rank(1e-5)] == [1, 2]
    a = np.eye(900, 4) * [1, 1e-3, 1e-14, 1e-17]
    assert [sk.linalg.lstsq(a, b, rcond)[2] for rcond in (None, -1, 0)] == [2, 3, 4]


def test_strict_settings():
    def loss(a, b):
        results = sk.linalg.qr(a), sk.linalg.svd(a), sk.linalg.lstsq(a, b)[:2]
        return sum(abs(x).sum() for x in jax.tree.leaves(results))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(loss), spec(999, 3, dtype=C64), spec(999, dtype=C64)).dtype == C64


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (sk.linalg.qr, (np.ones((999, 2)), "economic"), ValueError, "mode must be one of 'reduced'.*'economic'"),
        (sk.linalg.qr, (np.ones(999),), ValueError, r"at least 2 dimensions, got shape \(999,\)"),
        (sk.linalg.svd, (1.0,), ValueError, "at least 2 dimensions"),
        (sk.linalg.svd, ([[1.0]],), TypeError, "a must be an array, got list"),
        (sk.linalg.lstsq, (np.ones((999, 2)), None), TypeError, "b must be an array, got NoneType"),
        (sk.linalg.lstsq, (np.ones((999, 2)), np.ones(998)), ValueError, r"number of rows, got \(999, 2\) and \(998,"),
        (sk.linalg.lstsq, (np.ones((2, 999, 2)), np.ones((2, 999))), TypeError, "Batch with vmap"),
        (sk.linalg.lstsq, (np.ones((999, 2)), np.ones(999), np.ones(2)), TypeError, "rcond must be a real scalar"),
    ],
)
def test_bad_input(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)


@pytest.mark.parametrize(("device", "kernels"), [("H100", ["tsqr", "jacobi"]), ("cpu", ["xla", "xla"])])
def test_report_lists_the_factorisations(device, kernels):
    report = sk.report(sk.linalg.lstsq, device=device)(spec(100_000, 8, dtype=F64), spec(100_000, dtype=F64))
    assert [entry.plan.kernel for entry in report if entry.operation == "factorisation"] == kernels
    assert "batch-invariant" not in repr(report)

"""gemm, partials and reduce."""

import functools
import itertools

import jax
import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    KERNELS,
    LONG,
    REDUCTIONS,
    assert_close,
    assert_equal,
    assert_reads_in_place,
    integers,
    lowered_for,
    normal,
    reference,
    run,
    spec,
    wide,
)

import jax_splitk as sk

gemm = functools.partial(sk.gemm, config=KERNELS)
M, N, K = 5, 7, 200
A, B, C, BIAS = integers(M, K), integers(K, N), integers(M, N), integers(N)


def both_ways(function, *args):
    """The results of a function of `config` and the arguments: on the kernels, and through the fallback."""
    return run(functools.partial(function, config=KERNELS), *args, calls=1), reference(function, *args)


@pytest.mark.parametrize(("trans_a", "trans_b", "trans_out"), list(itertools.product((False, True), repeat=3)))
def test_layouts(trans_a, trans_b, trans_out):
    def function(a, b, c, scales, bias, config=None):
        flags = {"trans_a": trans_a, "trans_b": trans_b, "trans_out": trans_out}
        return sk.gemm(a, b, c, alpha=scales, beta=3, bias=bias, activation="relu", config=config, **flags)

    scales = integers(M, 1)
    args = (A.T if trans_a else A, B.T if trans_b else B, C.T if trans_out else C, scales, BIAS)
    expected = np.maximum(scales * (A @ B) + 3 * C + BIAS, 0)
    assert_equal(both_ways(function, *args), (expected.T if trans_out else expected,) * 2)
    assert "transpose" not in assert_reads_in_place(functools.partial(function, config=KERNELS), *args).split("loc(")[0]


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_activations(activation):
    expected = reference(lambda: ACTIVATIONS[activation]((A @ B) / 32 + BIAS))
    function = functools.partial(sk.gemm, alpha=1 / 32, bias=BIAS, activation=activation)
    assert_close(both_ways(function, A, B), (expected,) * 2)


@pytest.mark.parametrize("alpha", [(), (N,), (1, N), (M, 1)])
@pytest.mark.parametrize("c", [(), (M, 1), (4, 1, N), (2, 4, M, N)])
def test_broadcasting(alpha, c):
    def function(a, b, c, alpha, beta, config=None):
        return sk.gemm(a, b, c, alpha=alpha, beta=beta, config=config)

    a, b, c, alpha = integers(2, 1, M, K), integers(4, K, N), integers(*c), integers(*alpha, seed=3)
    assert_equal(both_ways(function, a, b, c, alpha, np.float32(-2)), (alpha * (a @ b) - 2 * c,) * 2)


@pytest.mark.parametrize(
    ("a", "b", "plain", "scaled"),
    [
        (BF16, BF16, BF16, BF16),
        (BF16, I8, BF16, BF16),
        (E5M2, F16, F16, F16),
        (BF16, F32, F32, F32),
        (F16, BF16, F32, F32),
        (F32, I8, F32, F32),
        (E4M3, E5M2, F32, F32),
        (E4M3, I8, F32, F32),
        (I8, I8, I32, F32),
        (F64, F32, F64, F64),
    ],
)
def test_result_types(a, b, plain, scaled):
    with jax.enable_x64(a == F64):
        a, b = A.astype(a), B.astype(b)
        assert_close(both_ways(sk.gemm, a, b), ((A @ B).astype(plain),) * 2, 0)
        assert_close(both_ways(functools.partial(sk.gemm, alpha=0.5), a, b), ((A @ B / 2).astype(scaled),) * 2, 0)


def test_other_types_are_converted_around_the_call():
    function = functools.partial(sk.gemm, alpha=np.int32(2), bias=BIAS.astype(E4M3), preferred_element_type=E5M2)
    expected = (2 * A @ B + C + BIAS).astype(E5M2)
    assert_close(both_ways(function, A.astype(BF16), B.astype(BF16), C.astype(I8)), (expected,) * 2, 0)


def test_int8_sums_are_exact():
    a = np.full((1, 3001), 127, I8)
    assert run(lambda a: gemm(a, a.T), a) == 3001 * 127**2 != int(np.float32(3001 * 127**2))


def test_f64_keeps_its_scalars():
    with jax.enable_x64(True):
        a, b, c = wide(A), wide(B), wide(C)
        function = functools.partial(gemm, alpha=0.1, beta=1 / 3)
        assert_close((run(function, a, b, c), function(a, b, c)), (0.1 * (a @ b) + c / 3,) * 2, 1e-15)


def test_constant_scalars_are_attributes():
    text = lowered_for("cuda", functools.partial(gemm, alpha=2, beta=0), A, B, C)
    assert "alpha = 2.0" in text
    assert "operands = 0" in text


def test_a_zero_beta_hides_c_in_the_fallback_too():
    assert_equal(reference(lambda c, beta: sk.gemm(A, B, c, beta=beta), C * np.nan, 0.0), A @ B)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("swizzle", ["identity", "horizontal"])
@pytest.mark.parametrize("slices", [None, 3, 1000])
def test_forced_options(slices, swizzle, reduction):
    a, b = integers(150, 700, dtype=BF16), integers(700, 264, dtype=BF16)
    config = sk.Config(slices=slices, reduction=reduction, swizzle=swizzle)
    assert_equal(run(functools.partial(sk.gemm, preferred_element_type=F32, config=config), a, b), wide(a) @ wide(b))
    plan = sk.plan(a, b, config=config)
    assert plan.swizzle == swizzle
    assert slices is None or plan.slices == min(slices, 11)
    assert reduction in ("auto", plan.reduction)


def test_empty_results_need_no_call():
    assert run(gemm, integers(0, K), B, calls=0).shape == (0, N)
    assert run(functools.partial(sk.partials, slices=3), integers(0, M, K), B, calls=0).shape == (0, 3, M, N)
    assert run(sk.reduce, integers(3, M, 0), calls=0).shape == (M, 0)


def test_empty_sums_get_their_epilogue():
    assert_equal(run(lambda a, b: gemm(a, b, C, bias=BIAS), integers(M, 0), integers(0, N)), C + BIAS)
    assert_equal(run(lambda x: sk.reduce(x, C), integers(0, M, N)), C)


@pytest.mark.parametrize(("k", "slices"), [(64, 1), (1000, 3), (1000, 16), (130, 7), (0, 2)])
@pytest.mark.parametrize(("dtype", "accumulator"), [(BF16, F32), (I8, I32)])
def test_partials_cut_k_as_documented(k, slices, dtype, accumulator):
    a, b = integers(2, k, M), integers(N, k)
    bounds = [s * -(-k // 64) // slices * 64 for s in range(slices + 1)]
    expected = np.stack([a[:, i:j].swapaxes(1, 2) @ b[:, i:j].T for i, j in itertools.pairwise(bounds)], axis=1)
    function = functools.partial(sk.partials, slices=slices, trans_a=True, trans_b=True)
    assert_close(run(function, a.astype(dtype), b.astype(dtype), calls=1), expected.astype(accumulator), 0)


def test_reduce_of_partials_is_gemm():
    a, b = normal(2, M, LONG), normal(LONG, N)
    epilogue = {"alpha": normal(N) / 90, "beta": 0.5, "bias": BIAS, "activation": "gelu"}
    two = run(lambda a, b: sk.reduce(sk.partials(a, b, slices=9, precision="highest"), C, **epilogue), a, b, calls=2)
    assert_close(two, run(lambda a, b: gemm(a, b, C, precision="highest", **epilogue), a, b))


def test_reduce_types():
    x = np.array([256, 1, 1], BF16).reshape(3, 1, 1)  # In bf16, 256 + 1 is 256.
    assert_close(run(sk.reduce, x), np.array([[258]], BF16), 0)
    assert_close(run(functools.partial(sk.reduce, preferred_element_type=F16), x), np.array([[258]], F16), 0)
    x = np.array([2**24, 1], I32).reshape(2, 1, 1)
    assert_close(run(sk.reduce, x), np.array([[2**24 + 1]], I32), 0)
    assert jax.eval_shape(functools.partial(sk.reduce, alpha=0.5), x) == spec(1, 1)


def test_eager_calls_compile_once_for_all_scalars(compilations):
    gemm(A, B, C, alpha=2.0, beta=3.0)
    compilations.clear()
    assert_equal(gemm(A, B, C, alpha=4.0, beta=0.0), 4 * A @ B)
    assert not compilations


def test_debug_nans():
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        gemm(np.full_like(A, np.inf), 0 * B, alpha=2.0)


def test_without_jit():
    with jax.disable_jit():
        assert_equal(gemm(A, B, C, alpha=2.0, bias=1 * BIAS), 2 * A @ B + C + BIAS)
        assert_equal(sk.matmul(A, B, config=KERNELS), A @ B)
        assert_equal(sk.reduce(sk.partials(A, B, slices=2), 1.0), A @ B + 1)

"""Accuracy, special values, and bits that must not change."""

import itertools
import os

import numpy as np
import pytest
from direct import (
    BACK_ENDS,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    LAYOUTS,
    TYPES,
    K,
    M,
    N,
    Product,
    cuda,
    device_of,
    dtype_of,
    integers,
    needs_gpu,
    normal,
    one_of_each,
    reduction_of,
)

from jax_splitk import _planner

REPEATS = int(os.environ.get("JAX_SPLITK_REPEATS", "200"))


def relative_error(product, plan):
    return np.linalg.norm(product.run(plan) - product.exact) / np.linalg.norm(product.exact)


def each_tile(plans):
    return one_of_each(plans, lambda plan: (plan.kernel, plan.warp_rows, plan.warp_cols, reduction_of(plan)))


@pytest.mark.parametrize(("a_type", "b_type", "highest"), TYPES)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_random_values_against_float64(back_end, a_type, b_type, highest):
    rng = np.random.default_rng(0)
    tf32 = back_end == "cuda" and F32 in (a_type, b_type) and not highest
    bound = 5e-15 if a_type == F64 else 4e-4 if tf32 else 1e-6 if highest else 1e-5
    for m, n in ((72, 40), (5, 7)):
        a, b = normal(rng, (m, 9000), a_type), normal(rng, (9000, n), b_type)
        product = Product(back_end, a, b, "TN", highest=highest)
        for plan in one_of_each(product.candidates()):
            assert relative_error(product, plan) < bound, plan


@pytest.mark.parametrize("options", [{}, {"slices": 1}, {"slices": 7}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize(
    ("back_end", "m", "k"),
    [
        ("cpu", 4, 1 << 20),
        pytest.param("cuda", 8, 1 << 24, marks=needs_gpu),
        pytest.param("cuda", 256, 1 << 17, marks=needs_gpu),
    ],
)
def test_error_does_not_grow_with_k(back_end, m, k, options):
    """On positive data every truncation has the same sign."""
    a = np.random.default_rng(1).random((2, k, m), np.float32).astype(dtype_of(BF16))
    product = Product(back_end, a[0].T, a[1], "TN", **options)
    worst = max(np.abs(product.run(plan) / product.exact - 1).max() for plan in each_tile(product.candidates()))
    print(f"largest relative error {worst:.2e}")
    assert worst < 2e-5


@pytest.mark.parametrize("narrow", [I8, E4M3, E5M2])
@pytest.mark.parametrize("wide", [F16, BF16])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_8_bit_value_is_widened_exactly(back_end, wide, narrow):
    weights = np.zeros((16, 256), np.uint8)
    weights[np.arange(256) % 16, np.arange(256)] = np.arange(256)
    weights = weights.view(dtype_of(narrow))
    for layout in ("NN", "NT"):
        product = Product(back_end, np.ones((1, 16), dtype_of(wide)), weights, layout)
        values = np.arange(256, dtype=np.uint8).view(weights.dtype).astype(np.float32)
        for plan in one_of_each(product.candidates(), lambda plan: plan.kernel):
            np.testing.assert_array_equal(product.run(plan)[0], values, repr(plan))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_highest_precision_keeps_the_range_of_f32(back_end):
    largest, least = np.finfo(np.float32).max, np.finfo(np.float32).tiny
    rows = np.float32([np.inf, -np.inf, np.nan, largest, -largest, 1.2345678e30, least * 1.2345678, 1.2345678, 0])
    cols = np.float32([1, 0.3456789, -0.5, 0, 3, 1.7654321e30, 1.7654321e-30, np.inf])
    a, b = np.zeros((9, 3000), np.float32), np.zeros((3000, 8), np.float32)
    a[:, 1234], b[1234] = rows, cols
    with np.errstate(all="ignore"):
        expected = np.outer(rows, cols)
    product = Product(back_end, a, b, highest=True)
    for plan in each_tile(product.candidates()):
        np.testing.assert_allclose(product.run(plan), expected, rtol=5e-7, atol=least, err_msg=repr(plan))


@pytest.mark.parametrize("other", [F32, BF16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_default_precision_keeps_the_special_values_of_f32(back_end, layout, other):
    """3.4e38 would round to Inf in bf16."""
    rows = np.float32([np.inf, -np.inf, np.nan, 3.4e38, 1.2345678, -1.999, 1, 0])
    cols = np.float32([1, -0.5, 0, 3, 2.0**-100, np.inf, -np.inf, np.nan])
    a, b = np.zeros((8, 3000), np.float32), np.zeros((3000, 8), dtype_of(other))
    a[:, 1234], b[1234] = rows, cols
    with np.errstate(all="ignore"):
        expected = np.outer(rows, cols)
    product = Product(back_end, a, b, layout)
    for plan in one_of_each(product.candidates(), lambda plan: (plan.kernel, plan.swap, reduction_of(plan))):
        np.testing.assert_allclose(product.run(plan), expected, rtol=2.0**-11, err_msg=repr(plan))


@pytest.mark.parametrize(("dtype", "highest"), [(BF16, False), (F32, False), (F32, True), (F64, False)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_nan_and_inf_stay_in_their_rows(back_end, layout, dtype, highest):
    """They sit at both ends of K, next in memory to the neighbouring rows and batch entries."""
    rng = np.random.default_rng(2)
    for m, n, k in ((7, 5, 1001), (24, 16, 1000)):
        a, b = integers(rng, (2, m, k), dtype), integers(rng, (2, k, n), dtype)
        clean = a.astype(np.float64) @ b.astype(np.float64)
        a[1, 0, 0], a[0, 3, [0, -1]], b[1, [0, -1], 2] = np.nan, np.inf, np.nan
        spoiled = np.zeros(clean.shape, bool)
        spoiled[1, 0] = spoiled[0, 3] = spoiled[1, :, 2] = True
        product = Product(back_end, a, b, layout, highest=highest)
        for plan in one_of_each(product.candidates()):
            result = product.run(plan)
            np.testing.assert_array_equal(~np.isfinite(result), spoiled, repr(plan))
            np.testing.assert_array_equal(result[~spoiled], clean[~spoiled], repr(plan))


@pytest.mark.parametrize(("dtype", "highest"), [(BF16, False), (F32, False), (F32, True), (F64, False)])
@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_gram_matrices_are_exactly_symmetric(back_end, layout, dtype, highest):
    rng = np.random.default_rng(3)
    tf32 = back_end == "cuda" and dtype == F32 and not highest
    tolerance = 1e-14 if dtype == F64 else 1e-4 if tf32 else 1.5e-6 if dtype == F32 else 2e-5
    for m in (3, 8, 24, 37, 64, 200):
        product = Product(back_end, normal(rng, (m, 3000), dtype), None, layout, highest=highest)
        for plan in each_tile(product.candidates()):
            result = product.run(plan)
            np.testing.assert_array_equal(result, result.T, repr(plan))
            # The diagonal, near 3000, is the largest sum.
            np.testing.assert_allclose(result, product.exact, rtol=0, atol=3000 * tolerance, err_msg=repr(plan))


@pytest.mark.parametrize(("a_type", "b_type", "highest"), TYPES)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_batch_invariant_plan_gives_the_same_bits(back_end, a_type, b_type, highest):
    rng = np.random.default_rng(4)
    options = {"highest": highest, "batch_invariant": True, "alpha": 0.01, "activation": "gelu"}
    options["out"] = F64 if a_type == F64 else F32
    for k in (4096, 2501, 20000):
        a, b = normal(rng, (48, k), a_type), normal(rng, (k, 144), b_type)
        expected = Product(back_end, a, b, **options).run()
        for layout, m in zip(LAYOUTS, (48, 1, 32, 17), strict=True):
            product = Product(back_end, a[-m:], b, layout, **options)
            for plan in one_of_each(product.candidates(), lambda plan: (plan.kernel, plan.swap, reduction_of(plan))):
                np.testing.assert_array_equal(product.run(plan), expected[-m:], f"{layout} {plan}")
        np.testing.assert_array_equal(Product(back_end, b.T, a.T, **options).run().T, expected)


@needs_gpu
@pytest.mark.parametrize(
    ("kernel", "reduction", "batch", "m", "n", "k"),
    [
        ("wgmma", "cluster", 1, 8, 128, 16384),
        ("wgmma", "both", 1, 64, 64, 32768),
        ("mma", "cluster", 1, 17, 33, 20001),
        ("mma", "workspace", 1, 17, 33, 20001),
        ("fma", "workspace", 1, 3, 3, 200001),
        ("gemv", "none", 64, 1, 32, 512),
    ],
)
def test_repeats_give_the_same_bits(kernel, reduction, batch, m, n, k):
    """JAX_SPLITK_REPEATS sets how many."""
    if reduction in ("cluster", "both") and not device_of("cuda").hopper:
        pytest.skip("needs Hopper")
    rng = np.random.default_rng(5)
    product = Product("cuda", normal(rng, (batch, m, k), BF16), normal(rng, (batch, k, n), BF16))
    plan = next(plan for plan in product.candidates() if (plan.kernel, reduction_of(plan)) == (kernel, reduction))
    first = product.run(plan).tobytes()
    workspace, out = cuda().Buffer(plan.workspace_bytes), product.memory["out"]
    for _ in range(REPEATS):
        out.poison()
        cuda().launch(product.call, plan, workspace.address, plan.workspace_bytes)
        assert out.read().tobytes() == first


@needs_gpu
def test_the_bits_do_not_depend_on_earlier_calls():
    """A launch remembers its plan. A call that differs only in its result's layout must not be given that one."""
    size, k = 1 << 23, 2048

    def slices(m, n, out):
        a, b = _planner.Array(BF16, (m, k), (M, K)), _planner.Array(BF16, (k, n), (K, N))
        return _planner.plan(
            _planner.Call("gemm", a=a, b=b, out=_planner.Array(F32, *out)), device_of("cuda"), size
        ).slices

    m, n = next(
        (m, n)
        for m, n in itertools.product(range(24, 400, 32), range(256, 4096, 320))
        if slices(m, n, ((m, n), (M, N))) != slices(m, n, ((n, m), (N, M)))
    )
    rng, workspace = np.random.default_rng(6), cuda().Buffer(size)
    a, b = normal(rng, (m, k), BF16), normal(rng, (k, n), BF16)
    for trans_out in (False, True):
        product = Product("cuda", a, b, trans_out=trans_out)
        product.run(_planner.plan(product.call, device_of("cuda"), size))
        planned = product.memory["out"].read()
        cuda().launch(product.call, None, workspace.address, size)
        np.testing.assert_array_equal(product.memory["out"].read(), planned)

"""The kernels that read codes and block scales."""

import dataclasses
import itertools

import numpy as np
import pytest
from direct import (
    BF16,
    E4M3,
    E5M2,
    EMULATOR,
    EMULATORS,
    F16,
    F32,
    F64,
    GPU,
    I8,
    WORKSPACE_LIMIT,
    K,
    M,
    Memory,
    N,
    Product,
    device_of,
    dtype_of,
    integers,
    normal,
    one_of_each,
    reduction_of,
)
from scaled import (
    CODES,
    E2M1,
    E8M0,
    EVERY_LOOP,
    I4,
    KERNELS,
    LOOPS,
    PLAIN_LOOPS,
    U4,
    U8,
    Codes,
    ScaledProduct,
    any_codes,
    codes_for_loop,
    draw_codes,
    has_loop,
    packed,
)

from jax_splitk import _planner

everywhere = pytest.mark.parametrize("back_end", ["cpu", EMULATOR, GPU])
on_a_gpu = pytest.mark.parametrize("back_end", [EMULATOR, GPU])
on_every_gpu = pytest.mark.parametrize("back_end", [*EMULATORS, GPU])


def ones(shape, dtype=BF16):
    return np.ones(shape, np.float32).astype(dtype_of(dtype))


def plans_with(product, loop, kernel="scaled_mma"):
    """The fewest blocks that run the loop, for each tile that has it."""
    plans = [plan for plan in product.candidates() if plan.kernel == kernel and product.loop(plan) == loop]
    plans.sort(key=lambda plan: (plan.slices, -plan.tile_rows))
    assert plans
    return one_of_each(plans, lambda plan: plan.warp_cols)


@everywhere
@pytest.mark.parametrize("slices", range(1, 7))
def test_a_slice_may_start_inside_a_group(back_end, slices):
    w = Codes(ones((32, 384), I4), np.tile([1, 3, 9], (32, 1)).astype(dtype_of(BF16)), None, (1, 128), BF16)
    product = ScaledProduct(back_end, ones((4, 384)), w, slices=slices)
    for plan in one_of_each(product.candidates()):
        assert plan.slices == slices
        np.testing.assert_array_equal(product.run(plan), 1664)


@on_a_gpu
@pytest.mark.parametrize("codes", [I4, I8])
@pytest.mark.parametrize("stage_k", [128, 256])
def test_a_slice_may_start_inside_a_stage(back_end, codes, stage_k):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (32, 768), codes, (1, 128), BF16)
    product = ScaledProduct(back_end, integers(rng, (4, 768), BF16), w, slices=4)
    for plan in one_of_each(product.candidates(), lambda plan: plan.kernel):
        if plan.kernel == "scaled_mma" or stage_k == 256 or codes == I8:
            plan.stage_k, plan.stages, plan.k_warps = stage_k, 2, 1
            product.check(plan)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("loop", PLAIN_LOOPS, ids=str)
@on_a_gpu
def test_plain_8_bit_weights(back_end, loop, dtype):
    """Each of x's rows picks one k. Then the sums of a batch take every way out of a block."""
    if not device_of(back_end).hopper:
        pytest.skip("needs Hopper")
    rng, layout = np.random.default_rng(0), "N" + "TN"[loop.order == "T"]
    x = np.eye(320, dtype=dtype_of(dtype))[[*range(0, 256, 23), 1, 63, 64, 319]]
    product = Product(back_end, x, any_codes(rng, (320, 160), loop.codes), layout, batch_invariant=loop.invariant)
    terms = {
        "alpha": integers(rng, (160,), F32),
        "c": integers(rng, (2, 5, 160), F32),
        "batch_invariant": loop.invariant,
    }
    batched = Product(
        back_end, integers(rng, (5, 1088), dtype), integers(rng, (2, 1088, 160), loop.codes), layout, **terms
    )
    for each, key in [(product, lambda plan: (plan.kernel, plan.warp_cols)), (batched, reduction_of)]:
        plans = [plan for plan in each.candidates() if plan.kernel in KERNELS]
        plans = [plan for plan in plans if EVERY_LOOP[each.geometry(plan).loop] == loop]
        assert plans
        for plan in one_of_each(plans, key):
            each.check(plan)


@everywhere
def test_a_group_may_be_narrower_than_a_tile(back_end):
    w = Codes(ones((32, 48), I8), np.tile([1, 2, 4], (32, 1)).astype(dtype_of(BF16)), None, (1, 16), BF16)
    np.testing.assert_array_equal(ScaledProduct(back_end, ones((4, 48)), w).run(), 112)


@everywhere
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("codes", [I4, U4, E2M1])
def test_each_code_in_each_position(back_end, codes, dtype, order):
    values = ((np.arange(32)[:, None] + np.arange(64)) % 16).astype(np.uint8).view(dtype_of(codes))
    w = Codes(values, ones((32, 2), E4M3 if codes == E2M1 else dtype), None, (1, 32), dtype, order * 3)
    result = ScaledProduct(back_end, np.eye(64, dtype=dtype_of(dtype)), w).run()
    np.testing.assert_array_equal(result, values.astype(np.float32).T)


@pytest.mark.parametrize(
    ("back_end", "kernel", "loop", "dtype"),
    [
        pytest.param(*back_end.values, kernel, loop, dtype, marks=back_end.marks)
        for back_end, kernel in [*itertools.product([EMULATOR], KERNELS[:2]), *itertools.product([GPU], KERNELS)]
        for loop, dtype in itertools.product(LOOPS, (BF16, F16))
        if any(has_loop(loop, dtype, kernel, cols) for cols in (8, 16, 32, 64))
    ],
    ids=str,
)
def test_each_loop_makes_each_element_exactly(back_end, kernel, loop, dtype):
    """Each of x's rows picks one k, so the result is the elements themselves, or unrounded where a sum is scaled.

    scaled_mma leaves the last 32 of K to the general loop.
    """
    if kernel != "scaled_mma" and not device_of(back_end).hopper:
        pytest.skip("needs Hopper")
    rng, k = np.random.default_rng(0), 288 if kernel == "scaled_mma" else 320
    x = np.eye(k, dtype=dtype_of(dtype))[[*range(0, 256, 17), 1, 63, 64, 259, 287]]
    for variant in (0, 1):
        w = codes_for_loop(rng, loop, (160 if kernel == "scaled_wgmma" else 64, k), dtype, variant)
        w.values = any_codes(rng, w.values.shape, w.values.dtype.name)
        w.zeros = None if w.zeros is None else any_codes(rng, w.zeros.shape, w.zeros.dtype.name)
        signs = 1 if w.scales.dtype.name == E8M0 else rng.choice([1, -1], w.scales.shape)
        w.scales = (signs * np.exp2(rng.uniform(-22, 5, w.scales.shape))).astype(np.float32).astype(w.scales.dtype)
        elements = w.compute().astype(np.float32)
        if loop and "sums" in loop.traits:
            elements[:, : k // 64 * 64] = dataclasses.replace(w, dtype=F32).compute()[:, : k // 64 * 64]
        product = ScaledProduct(back_end, x, w, batch_invariant=bool(loop and loop.invariant))
        widths = {plan.warp_cols for plan in product.candidates() if plan.kernel == kernel}
        widths = {cols for cols in widths if has_loop(loop, dtype, kernel, cols)}
        if not widths and back_end == "emulator":
            pytest.skip("JAX_SPLITK_EMULATOR_TILES has no tile with this loop")
        plans = plans_with(product, loop, kernel)
        assert {plan.warp_cols for plan in plans} == widths
        for plan in plans:
            np.testing.assert_array_equal(product.run(plan), x.astype(np.float32) @ elements.T)


@on_every_gpu
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize("codes", [U4, I8])
def test_laps_of_the_ring_by_each_way_of_copying(back_end, codes, order):
    rng = np.random.default_rng(0)
    n, k = (480, 608) if order == "T" else (45, 6176)
    w = draw_codes(rng, (n, k), codes, (1, 64), BF16, zeros=codes, orders=order * 3)
    product = ScaledProduct(back_end, integers(rng, (3, k), BF16), w, slices=1)
    plan = max(product.candidates(), key=lambda plan: (plan.kernel == "scaled_mma", plan.tile_rows, plan.stage_k))
    for plan.tma, plan.stage_k in [(False, 128), (True, 128), (True, 256)][: 3 if device_of(back_end).hopper else 1]:
        plan.stages, plan.k_warps = 2, min(plan.k_warps, 2)
        geometry = product.geometry(plan)
        assert product.loop(plan)
        assert geometry.copies[0] == ("tma_tensor" if plan.tma else "cp_async")
        assert geometry.swizzled[0] == (plan.tma and (order == "T" or codes == I8 or plan.stage_k == 256))
        product.check(plan)


@on_a_gpu
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize("codes", [U4, I8])
def test_laps_of_a_streamed_ring_by_each_arrangement_of_warps(back_end, codes, order):
    """K is no whole number of stages, and the slice has two runs."""
    if not device_of(back_end).hopper:
        pytest.skip("needs Hopper")
    rng, n, k = np.random.default_rng(0), 224 + 32 * (order == "T"), 4288
    w = draw_codes(rng, (n, k), codes, (1, 64), BF16, zeros=codes, orders=order * 3)
    product = ScaledProduct(back_end, integers(rng, (3, k), BF16), w, slices=1)
    plans = [plan for plan in product.candidates() if plan.kernel == "tma_mma" and plan.tile_rows in (32, 128, n)]
    assert {plan.k_warps for plan in plans} >= {1, 8}
    assert max(plan.tile_rows // plan.warp_rows * plan.k_warps for plan in plans) == 16
    for plan in one_of_each(plans, lambda plan: (plan.tile_rows, plan.k_warps)):
        plan.stages, plan.runs = 2, 2
        product.check(plan)


@everywhere
def test_every_reduction_with_a_batch_and_an_epilogue(back_end):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (2, 64, 512), U4, (1, 32), BF16, zeros=U4, orders="TNT")
    terms = {"alpha": 2.0, "bias": integers(rng, (64,), F32), "c": integers(rng, (2, 5, 64), F32), "activation": "relu"}
    product = ScaledProduct(back_end, integers(rng, (5, 512), BF16), w, out=BF16, **terms)
    plans = one_of_each(product.candidates())
    assert back_end == "cpu" or {"none", "workspace"} <= set(map(reduction_of, plans))
    for plan in plans:
        product.check(plan)


@everywhere
@pytest.mark.parametrize("codes", CODES)
def test_the_bits_are_those_of_widening_first(back_end, codes):
    rng = np.random.default_rng(0)
    formats = [(BF16, BF16, None), (BF16, F32, None), (BF16, F32, F32), (F16, F16, codes), (F16, E4M3, None)]
    for dtype, scales, zeros in formats[: 3 if back_end == "emulator" else None]:
        table = (normal(rng, (32, 8), F32) / 64).astype(dtype_of(scales))
        points = zeros and (any_codes if zeros == codes else normal)(rng, (32, 8), zeros)
        w = Codes(any_codes(rng, (32, 1024), codes), table, points, (1, 128), dtype)
        x = normal(rng, (5, 1024), dtype)
        expected = Product(back_end, x, w.compute().T, batch_invariant=True).run()
        product = ScaledProduct(back_end, x, w, batch_invariant=True)
        for plan in one_of_each(product.candidates(), lambda plan: (plan.kernel, plan.warp_cols, plan.slices)):
            np.testing.assert_array_equal(product.run(plan), expected)


@everywhere
@pytest.mark.parametrize("k", [96, 128])
@pytest.mark.parametrize(
    ("codes", "scales", "special"),
    [(I4, BF16, np.inf), (I4, BF16, np.nan), (E2M1, E8M0, np.nan), (E2M1, E4M3, np.nan), (E4M3, F32, -np.inf)],
)
def test_a_scale_that_is_not_finite_reaches_its_own_row_alone(back_end, codes, scales, special, k):
    """Nor does the padding after K, whose codes are 0, turn an Inf into NaN."""
    table = np.ones((32, k // 32), np.float32)
    table[5, -1] = special
    w = Codes(ones((32, k), codes), table.astype(dtype_of(scales)), None, (1, 32), BF16)
    expected = np.where(np.arange(32) == 5, special, k)[None]
    np.testing.assert_array_equal(ScaledProduct(back_end, ones((1, k)), w).run(), expected)


@on_a_gpu
@pytest.mark.parametrize(("codes", "scales"), [(I4, BF16), (I8, BF16), (E2M1, E8M0)])
@pytest.mark.parametrize("order", "NT")
def test_the_least_and_the_greatest_scales(back_end, codes, scales, order):
    table = np.exp2(np.resize([-127, -126, 0, 125], (32, 1))).astype(dtype_of(scales))
    w = Codes(np.full((32, 64), 4.0).astype(dtype_of(codes)), table, None, (1, 64), BF16, order * 3)
    product = ScaledProduct(back_end, np.eye(2, 64, dtype=dtype_of(BF16)), w)
    assert product.loop(product.candidates()[0])
    product.check()


@on_every_gpu
@pytest.mark.parametrize("order", "NT")
def test_tables_that_start_inside_a_chunk_and_lack_an_axis(back_end, order):
    """As a slice of a stacked array does. The zeros have no axis of rows."""
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (37, 192), I4, (1, 64), BF16, zeros=I4)
    w.zeros[:] = w.zeros[0]
    product = ScaledProduct(back_end, integers(rng, (3, 192), BF16), w)
    stored, axes = (w.scales, (N, K)) if order == "N" else (w.scales.T, (K, N))
    scales = Memory(back_end, np.concatenate([ones(7), stored.reshape(-1)]))
    zeros = Memory(back_end, np.concatenate([np.zeros(15, np.uint8), packed(w.zeros[0])]))
    product.call = _planner.Call(
        "gemm",
        a=_planner.Array(BF16, (3, 192), (M, K), product.memory["a"].address),
        b=_planner.Array(I4, (37, 192), (N, K), product.memory["b0"].address),
        out=_planner.Array(F32, (3, 37), (M, N), product.memory["out"].address),
        b_load=_planner.Load(
            BF16,
            scales=_planner.Array(BF16, stored.shape, axes, scales.address + 14),
            zeros=_planner.Array(I4, (3,), (K,), zeros.address + 15),
            block=w.block,
        ),
    )
    for plan in one_of_each(product.candidates()):
        product.check(plan)


@on_a_gpu
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize(("codes", "rows"), [(U4, 16), (E2M1, 16), (U8, 32), (E5M2, 48)])
def test_scales_that_change_with_each_k(back_end, codes, rows, order):
    """Those of the gradient for the activations, where the weights' rows are summed over."""
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (160, 160), codes, (rows, 1), BF16, zeros=codes if "u" in codes else None, orders=order * 3)
    product = ScaledProduct(back_end, integers(rng, (5, 160), BF16), w)
    for plan in plans_with(product, None):
        product.check(plan)


@pytest.mark.parametrize("device", ["H100", "A100", "L4"])
@pytest.mark.parametrize(
    ("shape", "codes", "block", "dtype", "orders", "message"),
    [
        ((64, 256), I4, (1, 32), F32, "NNN", "not float32 by float32"),
        ((64, 240), I4, (1, 16), BF16, "NNN", "multiple of 32 int4 codes .* got 240"),
        ((40, 256), I8, (1, 32), BF16, "TNN", "multiple of 16 int8 codes .* got 40"),
        ((64, 0), I8, (1, 32), BF16, "NNN", "positive multiple"),
        ((64, 256), I4, (8, 24), BF16, "NNN", "got 8 by 24"),
    ],
)
def test_what_a_gpu_refuses(device, shape, codes, block, dtype, orders, message):
    rng = np.random.default_rng(0)
    product = ScaledProduct(
        "cpu", ones((4, shape[1]), dtype), draw_codes(rng, shape, codes, block, dtype, orders=orders)
    )
    with pytest.raises(ValueError, match=message):
        _planner.plan(product.call, _planner.device_named(device), WORKSPACE_LIMIT)


def test_the_smallest_gpu_has_a_plan_for_the_largest_tables():
    rng = np.random.default_rng(0)
    for n, m, orders, invariant in itertools.product([32, 512], [1, 200], ["NNN", "NTT", "TNN", "TTT"], [False, True]):
        w = draw_codes(rng, (n, 1024), I8, (16, 1), BF16, scales=F32, zeros=F32, orders=orders)
        call = ScaledProduct("cpu", ones((m, 1024)), w, batch_invariant=invariant).call
        assert _planner.plan(call, _planner.device_named("L4"), 0).kernel == "scaled_mma"


@pytest.mark.parametrize("seed", range(4))
def test_the_cpu_takes_any_format(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        m, n, k = (int(rng.choice(sizes)) for sizes in ([1, 3, 20], [1, 7, 33, 160], [1, 45, 129, 700]))
        batch = [(), (3,)][rng.integers(2)]
        dtype = str(rng.choice([BF16, F16, F32, F64]))
        w = draw_codes(
            rng,
            (*batch, n, k),
            str(rng.choice(CODES)),
            (int(rng.choice([1, 1, 5, 128])), int(rng.choice([1, 7, 32, 128, 1000]))),
            dtype,
            scales=str(rng.choice([dtype, F32, E4M3, E8M0])),
            zeros=[None, U4, I8, dtype][rng.integers(4)],
            orders="".join(rng.choice(list("NT"), 3)),
        )
        role, x_order = list(itertools.product("ab", "NT"))[rng.integers(4)]
        product = ScaledProduct("cpu", integers(rng, (m, k), dtype), w, role=role, x_order=x_order)
        for plan in product.candidates():
            product.check(plan)

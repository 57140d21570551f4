"""The kernels that find their work from group sizes."""

import re

import emulator
import numpy as np
import pytest
from direct import (
    BF16,
    E4M3,
    EMULATED,
    EMULATOR,
    EMULATOR_SM80,
    EMULATORS,
    F16,
    F32,
    F64,
    GPU,
    LAYOUTS,
    K,
    M,
    N,
    Product,
    device_of,
    dtype_of,
    integers,
    normal,
    one_of_each,
    reduction_of,
)
from ragged import RaggedProduct, RaggedScaledProduct, drawn
from scaled import E2M1, E8M0, I4, draw_codes

from jax_splitk import _planner

everywhere = pytest.mark.parametrize("back_end", ["cpu", EMULATOR, GPU])
on_gpus = pytest.mark.parametrize("back_end", [*EMULATORS, GPU])
MOST = np.iinfo(np.int32).max
TYPES = {"f16": F16, "bf16": BF16, "tf32": F32, "tf32x3": F32, "f64": F64}
EMULATED_TILES = emulator.TILES or "bf16-32-(8|16)|(tf32|tf32x3)-16-16"


def ones(*shape):
    return np.ones(shape, dtype_of(BF16))


def is_tested(back_end, math, rows, cols):
    return back_end not in EMULATED or re.fullmatch(EMULATED_TILES, f"{math}-{rows}-{cols}")


def plans_of(product):
    """On the emulator, those whose tile it compiles."""
    math = "tf32x3" if product.highest else next(math for math, dtype in TYPES.items() if dtype == product.a.dtype)
    plans = [plan for plan in product.candidates() if is_tested(product.back_end, math, plan.warp_rows, plan.warp_cols)]
    assert plans
    return plans


def kinds_of(product):
    """A plan for each reduction. The emulator's time goes with the number of threads, so it gets few."""
    plans = plans_of(product)
    if product.back_end in EMULATED:
        plans.sort(key=lambda plan: product.geometry(plan).blocks * plan.slices)
    return one_of_each(plans)


def check(product):
    for plan in kinds_of(product):
        product.check(plan)


@everywhere
def test_an_empty_group_of_k_gives_zeros(back_end):
    product = RaggedProduct(back_end, ones(16, 8), ones(8, 24), "TN", sizes=[5, 0, 3, 0], cut=K)
    for plan in kinds_of(product):
        np.testing.assert_array_equal(product.run(plan), np.array([5, 0, 3, 0])[:, None, None] * np.ones((16, 24)))


@everywhere
@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_k_past_the_last_group_is_not_used(back_end, layout):
    x = ones(256, 32)
    x[100:] = np.nan
    product = RaggedProduct(back_end, x.T, x, layout, sizes=[100], cut=K)
    for plan in kinds_of(product):
        np.testing.assert_array_equal(product.run(plan), 100)


@everywhere
def test_rows_past_the_last_group_are_zero_whatever_the_epilogue(back_end):
    x, bias = ones(40, 192), np.float32([1, 2])[:, None, None] * np.ones(32, np.float32)
    x[7:] = np.nan
    product = RaggedProduct(back_end, x, ones(2, 192, 32), sizes=[3, 4], bias=bias)
    for plan in kinds_of(product):
        np.testing.assert_array_equal(product.run(plan), np.repeat([193, 194, 0], [3, 4, 33])[:, None] * np.ones(32))


@everywhere
def test_a_nan_scale_stays_with_its_expert(back_end):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (3, 32, 128), E2M1, (1, 32), BF16, scales=E8M0)
    w.scales[1] = np.nan
    product = RaggedScaledProduct(back_end, ones(9, 128), w, sizes=[2, 3, 4])
    result = product.run(plans_of(product)[0])
    np.testing.assert_array_equal(np.isfinite(result).all(1), np.repeat([True, False, True], [2, 3, 4]))
    check(product)


@everywhere
@pytest.mark.parametrize("cut", [M, N, K])
@pytest.mark.parametrize(
    "sizes", [[-5, 7, -MOST - 1, 9], [MOST, MOST, MOST, 3], [30, 30, 30, 30], [0, 0, 0, 0], [3, MOST, -1, 1]], ids=str
)
def test_any_sizes_stay_inside_the_arrays(back_end, cut, sizes):
    check(
        drawn(
            back_end, np.random.default_rng(0), cut, sizes, 136 if cut == K else 40, widths=(24, 24 if cut == K else 72)
        )
    )


@everywhere
def test_sizes_that_add_up_to_two_to_the_32_do_not_wrap(back_end):
    sizes = np.full(2**19 + 1, 2**13)
    product = RaggedProduct(
        back_end, ones(8, 2**13), ones(2**13, 8), sizes=sizes, cut=K, held=1, offset=2**19, slices=1
    )
    np.testing.assert_array_equal(product.run(plans_of(product)[0]), 0)


@everywhere
@pytest.mark.parametrize("cut", [M, N, K])
@pytest.mark.parametrize("offset", [0, 2, 4, 5, -1, -2, MOST, -MOST - 1])
def test_the_arrays_hold_the_groups_from_an_offset_on(back_end, cut, offset):
    sizes, extent, widths = ([4, 70, 0, 90, 11], 190, (24, 8)) if cut == K else ([4, 9, 0, 12, 3], 30, (24, 72))
    check(drawn(back_end, np.random.default_rng(0), cut, sizes, extent, held=2, offset=offset, widths=widths))


@everywhere
@pytest.mark.parametrize("cut", [M, K])
def test_many_tiny_groups_and_one_large(back_end, cut):
    rng = np.random.default_rng(0)
    sizes = rng.integers(0, 8, 700) // 7
    sizes[333] = 300
    # Of so many groups along K, the emulator has time for those around the large one.
    some = {"held": 40, "offset": 310} if back_end in EMULATED and cut == K else {}
    check(drawn(back_end, rng, cut, sizes, 424, widths=(8, 16), **some))


def plain_invariant(back_end, a, b, layout="NN"):
    product = Product(back_end, a, b, layout, batch_invariant=True)
    return product.run(plans_of(product)[0])


@pytest.mark.parametrize("back_end", [EMULATOR, GPU])
def test_an_invariant_group_of_k_has_the_bits_of_a_plain_product(back_end):
    rng = np.random.default_rng(0)
    x, y, sizes = normal(rng, (2700, 24), BF16), normal(rng, (2700, 8), BF16), [3, 1601, 1096]
    parts = zip(*(np.split(z, np.cumsum(sizes)[:-1]) for z in (x, y)), strict=True)
    expected = np.stack([plain_invariant(back_end, left.T, right, "TN") for left, right in parts])
    product = RaggedProduct(back_end, x.T, y, "TN", sizes=sizes, cut=K, batch_invariant=True)
    for plan in kinds_of(product):
        np.testing.assert_array_equal(product.run(plan), expected)


@everywhere
def test_an_invariant_row_has_the_bits_of_a_plain_product(back_end):
    rng = np.random.default_rng(0)
    x, w, sizes = normal(rng, (50, 1024), BF16), normal(rng, (3, 1024, 32), BF16), [1, 40, 9]
    parts = zip(np.split(x, np.cumsum(sizes)[:-1]), w, strict=True)
    expected = np.concatenate([plain_invariant(back_end, *part) for part in parts])
    product = RaggedProduct(back_end, x, w, sizes=sizes, batch_invariant=True)
    for plan in kinds_of(product):
        np.testing.assert_array_equal(product.run(plan), expected)


@everywhere
@pytest.mark.parametrize("seed", range(3))
def test_drawn_groups(back_end, seed):
    rng, emulated = np.random.default_rng(seed), back_end in EMULATED
    for _ in range(4 if emulated else 20):
        cut, count, extent = (int(rng.choice(values)) for values in ([M, N, K], [1, 3, 9], [1, 37, 300]))
        batch = [(), (2,)][rng.integers(2)]
        sizes = rng.integers(0, 2 * extent // count + 2, (*batch[: rng.integers(2)], count))
        options = {
            "dtype": str(rng.choice([BF16, F32] if emulated else [BF16, F16, F32, F64])),
            "widths": (int(rng.choice([1, 16, 37])), int(rng.choice([5, 64, 70 if emulated else 330]))),
            "layout": "".join(rng.choice(list("NT"), 2)),
            "slices": int(rng.choice([0, 0, 1, 3])),
            "trans_out": bool(rng.integers(2)),
            "alpha": float(rng.choice([1, 2])),
        }
        check(drawn(back_end, rng, cut, sizes, extent, batch=batch, **options))


@everywhere
@pytest.mark.parametrize("orders", ["NNN", "TTT"])
@pytest.mark.parametrize(("role", "cut"), [("b", M), ("a", N)])
def test_scaled_experts(back_end, role, cut, orders):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (4, 64, 256), I4, (1, 64), BF16, zeros=I4, orders=orders)
    check(RaggedScaledProduct(back_end, integers(rng, (30, 256), BF16), w, role=role, cut=cut, sizes=[1, 0, 19, 7]))


@everywhere
@pytest.mark.parametrize(("codes", "block", "scales"), [(E2M1, (1, 32), E8M0), (E4M3, (128, 128), F32)])
def test_experts_of_checkpoints_with_a_bias_for_each(back_end, codes, block, scales):
    rng = np.random.default_rng(0)
    w, bias = draw_codes(rng, (3, 160, 288), codes, block, BF16, scales=scales), integers(rng, (3, 1, 160), F32)
    check(RaggedScaledProduct(back_end, integers(rng, (14, 288), BF16), w, sizes=[2, 9, 0, 1], offset=1, bias=bias))


@everywhere
@pytest.mark.parametrize(("dtype", "width"), [(F32, 8), (F32, 37), (BF16, 40)])
def test_a_gram_matrix_for_each_group(back_end, dtype, width):
    rng = np.random.default_rng(0)
    x, c = integers(rng, (width, 700), dtype), integers(rng, (3, width, width), F32)
    check(RaggedProduct(back_end, x, None, "TN", sizes=[31, 601, 65], cut=K, c=c))


@everywhere
@pytest.mark.parametrize("cut", [M, K])
def test_infinity_at_highest_precision_stays_in_its_group(back_end, cut):
    x, y = np.ones((140, 16), np.float32), np.ones((140, 16) if cut == K else (3, 16, 16), np.float32)
    x[70, 2] = np.inf
    product = RaggedProduct(back_end, x.T if cut == K else x, y, sizes=[70, 3, 67], cut=cut, highest=True)
    assert np.isinf(product.exact).sum() == 16
    check(product)


def ragged_tiles(back_ends):
    return [
        pytest.param(*back_end.values, *tile, marks=back_end.marks)
        for back_end in back_ends
        for tile in _planner.tiles(ragged=True)
        if is_tested(*back_end.values, *tile[1:])
        and (back_end == GPU or tile[0] != "wgmma")
        and (emulator.TILES or back_end != EMULATOR_SM80 or tile[:2] == ("mma", "bf16"))
    ]


@pytest.mark.parametrize(("back_end", "kernel", "math", "rows", "cols"), ragged_tiles([*EMULATORS, GPU]))
def test_tile(back_end, kernel, math, rows, cols):
    """Aligned and not, with groups that start anywhere. What no group has is NaN."""
    if kernel in ("wgmma", "tma_mma") and not device_of(back_end).hopper:
        pytest.skip("needs Hopper")
    rng, seen, tile = np.random.default_rng(0), set(), (kernel, rows, cols)

    def check_tile(product):
        plans = [plan for plan in product.candidates() if (plan.kernel, plan.warp_rows, plan.warp_cols) == tile]
        for plan in one_of_each(sorted(plans, key=lambda plan: product.geometry(plan).blocks * plan.slices)):
            product.check(plan)
            seen.add((product.cut, reduction_of(plan)))

    for i, layout in enumerate(LAYOUTS):
        odd, sizes = i % 2, [1, 0, cols + 2]
        if kernel in ("scaled_mma", "tma_mma"):
            w = draw_codes(rng, (3, 64, 256), I4, (1, 32), TYPES[math], orders=3 * layout[0])
            x = integers(rng, (cols + 5, 256), TYPES[math])
            check_tile(RaggedScaledProduct(back_end, x, w, x_order=layout[1], sizes=sizes))
            continue
        options = {"dtype": TYPES[math], "layout": layout, "highest": math == "tf32x3"}
        if kernel == "wgmma":  # Its width follows the size of an even group.
            check_tile(drawn(back_end, rng, M, [*sizes, 0, 0, 0, 3, 0], cols * 2, widths=(rows + 8, 256), **options))
            continue
        check_tile(drawn(back_end, rng, M, sizes, cols + 8, widths=(rows + 8 - 3 * odd, 256 + odd), **options))
        for less in (0, 3)[: 1 + (layout == "TN")]:
            check_tile(
                drawn(back_end, rng, K, [7, 0, 203, 65], 288, widths=(2 * rows - less, 2 * cols - less), **options)
            )
    expected = {(M, "none"), (M, "workspace")}
    expected |= {(M, "cluster"), (M, "both")} if device_of(back_end).hopper else set()
    assert seen == expected | ({(K, "none"), (K, "workspace")} if kernel == "mma" else set())


@pytest.mark.parametrize("back_end", [EMULATOR, GPU])
@pytest.mark.parametrize("width", [64, 72])
def test_boxes_stop_before_the_next_group_of_k(back_end, width):
    """TMA brings whole units of a stage, and other copies the rest."""
    x = integers(np.random.default_rng(0), (1000, width), BF16)
    x[150] = x[150 + 1 + 64 + 449 :] = np.nan
    product = RaggedProduct(back_end, x.T, x, "TN", sizes=[150, 1, 64, 449], cut=K)
    plans = one_of_each(plans_of(product), lambda plan: (plan.stage_k, plan.workspace))
    boxed = [plan for plan in plans if "tma_tensor" in product.geometry(plan).copies]
    assert any(plan.stage_k > 64 for plan in boxed) or not device_of(back_end).hopper
    for plan in plans:
        np.testing.assert_array_equal(product.run(plan), product.exact)


@on_gpus
@pytest.mark.parametrize("cut", [M, K])
def test_warps_share_a_long_sum_of_the_workspace(back_end, cut):
    sizes, extent, long = ([2, 3], 5, 70 * 64) if cut == M else ([3, 4400, 70], 70 * 64, 8)
    rng = np.random.default_rng(0)
    check(drawn(back_end, rng, cut, sizes, extent, widths=(8, long), slices=70, reduction="workspace"))


@pytest.mark.parametrize("back_end", [EMULATOR])
def test_an_expert_without_rows_is_not_read(back_end):
    """The array ends after the second of four experts, and the emulator reports any read past it."""
    rng = np.random.default_rng(0)
    product = drawn(back_end, rng, M, [3, 9, 0, 0], 16, widths=(32, 128))
    library, weights = EMULATED[back_end].library, product.memory["b"]
    library.Unmap(weights.address)
    library.Map(weights.address, weights.host.nbytes // 2)
    check(product)
    library.Unmap(weights.address)
    library.Map(weights.address, weights.host.nbytes // 4)
    with pytest.raises(RuntimeError, match="outside global memory"):
        check(product)

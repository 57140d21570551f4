"""Several right operands in one call."""

import numpy as np
import pytest
from direct import (
    BF16,
    E4M3,
    EMULATORS,
    F16,
    F32,
    GPU,
    I8,
    device_of,
    integers,
    normal,
    one_of_each,
    reduction_of,
)
from scaled import E2M1, E8M0, I4, U4, ScaledProduct, draw_codes
from stacked import Stacked

EVERYWHERE = pytest.mark.parametrize("back_end", ["cpu", EMULATORS[0], GPU])


FORMATS = {
    "int4": (I4, (1, 128), {}),
    "zeros": (U4, (1, 64), {"zeros": U4}),
    "mxfp4": (E2M1, (1, 32), {"scales": E8M0}),
    "blocks of rows": (E4M3, (64, 128), {"scales": F32}),
}


@pytest.mark.parametrize("back_end", [EMULATORS[0], GPU])
@pytest.mark.parametrize("name", FORMATS)
def test_codes_in_one_launch(back_end, name):
    rng, (codes, block, options) = np.random.default_rng(0), FORMATS[name]
    matrices = [draw_codes(rng, (n, 512), codes, block, BF16, **options) for n in (256, 128, 128, 128)]
    product = Stacked(back_end, integers(rng, (5, 512), BF16), matrices, trans_out=name == "zeros")
    plans = [plan for plan in product.candidates() if plan.kernel == "scaled_wgmma" or plan.warp_cols == 8]
    if not plans:
        assert not device_of(back_end).hopper
        pytest.skip("needs TMA")
    for plan in one_of_each(plans, lambda plan: (plan.kernel, plan.tile_rows, reduction_of(plan))):
        assert product.geometry(plan).tiles[0] * plan.tile_rows == 640
        product.check(plan)


@pytest.mark.parametrize("back_end", [GPU])
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize(("x_type", "w_type"), [(BF16, BF16), (F16, F16), (BF16, I8), (F16, E4M3), (F32, F32)])
def test_plain_matrices_in_one_launch(back_end, order, x_type, w_type):
    rng = np.random.default_rng(0)
    for rows, k, widths in [(3, 2112, (512, 128, 128)), (40, 2080, (64, 192)), (128, 2112, (128, 256, 128, 384))]:
        matrices = [integers(rng, (n, k), w_type) for n in widths]
        product = Stacked(back_end, integers(rng, (rows, k), x_type), matrices, order)
        for plan in one_of_each(
            product.candidates(), lambda plan: (plan.kernel, plan.tile_rows, plan.tile_cols, reduction_of(plan))
        ):
            assert plan.apart != device_of(back_end).hopper
            product.check(plan)


@pytest.mark.parametrize(("w_type", "order"), [(BF16, "N"), (BF16, "T"), (I8, "N")])
def test_hopper_joins_whole_tiles_and_other_gpus_do_not(w_type, order):
    x, matrices = np.ones((16, 4096), BF16), [np.ones((n, 4096), w_type) for n in (1024, 192, 192)]
    product = Stacked("cpu", x, matrices, order)
    tiles = {("wgmma", 64), *([("tma_mma", 32), ("tma_mma", 64)] if w_type == I8 else [])}
    assert {(plan.kernel, plan.tile_rows) for plan in product.joined_plans("H100")} == tiles
    assert all(plan.swap for plan in product.joined_plans("H100"))
    assert not product.joined_plans("A100")


@EVERYWHERE
def test_matrices_that_no_kernel_joins_run_in_turn(back_end):
    rng = np.random.default_rng(0)
    matrices = [integers(rng, (n, 200), BF16) for n in (37, 0, 64, 1)]
    for trans_out in (False, True):
        product = Stacked(back_end, integers(rng, (5, 200), BF16), matrices, trans_out=trans_out, out=BF16)
        product.check(product.candidates()[0])


@EVERYWHERE
def test_invariant_bits_are_those_of_each_product_alone(back_end):
    rng = np.random.default_rng(0)
    x, matrices = normal(rng, (3, 1024), BF16), [draw_codes(rng, (n, 1024), I4, (1, 128), BF16) for n in (128, 64)]
    alone = [ScaledProduct(back_end, x, w, batch_invariant=True).run() for w in matrices]
    np.testing.assert_array_equal(Stacked(back_end, x, matrices, batch_invariant=True).run(), np.hstack(alone))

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
    WORKSPACE_LIMIT,
    device_of,
    integers,
    normal,
    one_of_each,
)
from scaled import E2M1, E8M0, I4, U4, ScaledProduct, draw_codes
from stacked import Stacked

from jax_splitk import _planner

EVERYWHERE = pytest.mark.parametrize("back_end", ["cpu", EMULATORS[0], GPU])


FORMATS = {
    "int4": (I4, (1, 128), {}),
    "zeros": (U4, (1, 64), {"zeros": U4}),
    "mxfp4": (E2M1, (1, 32), {"scales": E8M0}),
    "blocks of rows": (E4M3, (64, 128), {"scales": F32}),
}


def epilogues(rng, rows, widths):
    """A different one for each product, all exact."""
    kinds = [
        lambda n: {"alpha": integers(rng, (n,), BF16), "activation": "relu"},
        lambda n: {"bias": integers(rng, (n,), F32), "trans_out": True},
        lambda n: {},
        lambda n: {"c": integers(rng, (rows, n), F16), "alpha": integers(rng, (rows, 1), F32)},
    ]
    return [kind(n) for kind, n in zip(kinds, widths, strict=False)]


def check_each_kind(product, plans):
    assert plans
    for plan in one_of_each(plans, lambda plan: (plan.kernel, plan.tile_rows, plan.tile_cols, min(plan.cluster, 3))):
        assert plan.apart != device_of(product.back_end).hopper
        product.check(plan)


@pytest.mark.parametrize("back_end", [EMULATORS[0], GPU])
@pytest.mark.parametrize("name", FORMATS)
def test_codes_in_one_launch(back_end, name):
    rng, (codes, block, options), widths = np.random.default_rng(0), FORMATS[name], (256, 128, 128, 192)
    matrices = [draw_codes(rng, (n, 512), codes, block, BF16, **options) for n in widths]
    product = Stacked(back_end, integers(rng, (5, 512), BF16), matrices, own=epilogues(rng, 5, widths))
    plans = product.candidates()
    if device_of(back_end).hopper:
        assert all(product.geometry(x).tiles[0] == sum(-(-n // x.tile_rows) for n in widths) for x in plans)
        assert any(64 % plan.tile_rows for plan in plans)
    check_each_kind(product, [plan for plan in plans if back_end == "cuda" or plan.tile_rows in (32, 96)])


@pytest.mark.parametrize("back_end", [GPU])
@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize(("x_type", "w_type"), [(BF16, BF16), (F16, F16), (BF16, I8), (F16, E4M3)])
def test_plain_matrices_in_one_launch(back_end, order, x_type, w_type):
    rng = np.random.default_rng(0)
    for rows, k, widths in [(3, 2112, (512, 64, 128)), (40, 2080, (64, 192)), (128, 2112, (128, 320, 64, 384))]:
        x, matrices = integers(rng, (rows, k), x_type), [integers(rng, (n, k), w_type) for n in widths]
        for own in (None, epilogues(rng, rows, widths)):
            product = Stacked(back_end, x, matrices, order, own=own)
            check_each_kind(product, product.candidates())


@pytest.mark.parametrize(
    ("back_end", "w_type", "rows"),
    [
        pytest.param("emulator", I4, 5, marks=EMULATORS[0].marks),
        *(pytest.param("cuda", w, rows, marks=GPU.marks) for w in (BF16, I8, I4) for rows in (1, 13, 40, 128)),
    ],
)
def test_a_gate_in_one_launch(back_end, w_type, rows):
    rng, shape = np.random.default_rng(0), (320, 1024)
    matrices = [
        draw_codes(rng, shape, I4, (1, 128), BF16) if w_type == I4 else integers(rng, shape, w_type) for _ in "gu"
    ]
    x = integers(rng, (rows, 1024), BF16)
    for own in (epilogues(rng, rows, (320, 320)), [{}, {"alpha": 2.0**-8, "activation": "silu"}]):
        product = Stacked(back_end, x, matrices, own=own, gated=True)
        check_each_kind(product, [plan for plan in product.candidates() if back_end == "cuda" or plan.tile_rows < 128])


@pytest.mark.parametrize(("w_type", "order"), [(BF16, "N"), (BF16, "T"), (I8, "N")])
def test_hopper_joins_matrices_and_other_gpus_do_not(w_type, order):
    x, matrices = np.ones((16, 4096), BF16), [np.ones((n, 4096), w_type) for n in (1024, 192, 192)]
    product = Stacked("cpu", x, matrices, order)
    plans = product.joined_plans("H100")
    assert {plan.kernel for plan in plans} == {"wgmma", *(["tma_mma", "scaled_wgmma"] if w_type == I8 else [])}
    assert all(plan.swap and not plan.workspace for plan in plans)
    assert not product.joined_plans("A100")


def test_matrices_too_narrow_to_fill_the_gpu_with_clusters_are_planned_apart():
    x, matrices = np.ones((1, 2**17), BF16), [np.ones((64, 2**17), BF16)] * 2
    product = Stacked("cpu", x, matrices)
    assert product.joined_plans("H100")
    assert _planner.plan(product.call, _planner.device_named("H100"), WORKSPACE_LIMIT).workspace


@EVERYWHERE
@pytest.mark.parametrize(("widths", "gated"), [((37, 0, 64, 1), False), ((37, 37), True)])
def test_matrices_that_no_kernel_joins_run_in_turn(back_end, widths, gated):
    rng = np.random.default_rng(0)
    matrices = [integers(rng, (n, 200), BF16) for n in widths]
    product = Stacked(back_end, integers(rng, (5, 200), BF16), matrices, own=epilogues(rng, 5, widths), gated=gated)
    product.check(product.candidates()[0])


@EVERYWHERE
@pytest.mark.parametrize("trans_out", [False, True])
def test_matrices_in_turn_with_16_bit_results(back_end, trans_out):
    rng = np.random.default_rng(0)
    matrices = [integers(rng, (n, 200), BF16) for n in (37, 0, 64, 1)]
    product = Stacked(back_end, integers(rng, (5, 200), BF16), matrices, trans_out=trans_out, out=BF16)
    product.check(product.candidates()[0])


@EVERYWHERE
@pytest.mark.parametrize("order", "NT")
def test_f32_matrices_run_in_turn(back_end, order):
    rng = np.random.default_rng(0)
    matrices = [integers(rng, (n, 2080), F32) for n in (192, 64)]  # A forced plan has the workspace of the first.
    product = Stacked(back_end, integers(rng, (40, 2080), F32), matrices, order)
    assert not product.joined_plans("H100")
    product.check(product.candidates()[0])


@EVERYWHERE
def test_invariant_bits_are_those_of_each_product_alone(back_end):
    rng = np.random.default_rng(0)
    x, matrices = normal(rng, (3, 1024), BF16), [draw_codes(rng, (n, 1024), I4, (1, 128), BF16) for n in (128, 64)]
    alone = [ScaledProduct(back_end, x, w, batch_invariant=True).run() for w in matrices]
    np.testing.assert_array_equal(Stacked(back_end, x, matrices, batch_invariant=True).run(), np.hstack(alone))

"""Operands that are made as they are read: blocks side by side, a shift, weights and a cast."""

import numpy as np
import pytest
from direct import BF16, F16, F32, F64, GPU, I8, LAYOUTS, integers, needs_gpu, normal, one_of_each, reduction_of
from loaded import Factor, LoadedProduct

from jax_splitk import _planner

TILES = [tile[1:] for tile in _planner.tiles() if tile[0] == "fused_mma"]


def factor(rng, widths, k, dtype, *, batch=(), orders="T", shift=False, weights=False, as_type=None):
    """The blocks take their orders in turn. The first is shared by every batch entry, unless it is the only one."""
    real = F64 if F64 in (dtype, as_type) else F32
    shapes = [(*(batch if i or len(widths) == 1 else (1,) * len(batch)), width, k) for i, width in enumerate(widths)]
    return Factor(
        [integers(rng, shape, dtype) for shape in shapes],
        (orders * len(widths))[: len(widths)],
        as_type or dtype,
        integers(rng, (*batch, sum(widths), 1), real) if shift else None,
        integers(rng, (*batch, 1, k), real) if weights else None,
    )


def of_tile(product, rows, cols):
    plans = [plan for plan in product.candidates() if (plan.warp_rows, plan.warp_cols) == (rows, cols)]
    return one_of_each(plans, lambda plan: (plan.swap, reduction_of(plan), product.geometry(plan).blocks > 2))


@needs_gpu
@pytest.mark.parametrize(("math", "rows", "cols"), TILES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tile(layout, math, rows, cols):
    rng, dtype = np.random.default_rng(0), F64 if math == "f64" else F32
    for k, a_widths, b_widths in [(2048, [2 * rows], [2 * cols]), (2077, [1, 3 * rows - 9, 5], [2 * cols - 3, 1])]:
        for a_weights, b_weights in [(True, False), (False, False), (True, True)]:
            a = factor(rng, a_widths, k, dtype, orders=layout, shift=True, weights=a_weights)
            b = factor(rng, b_widths, k, dtype, orders=layout[::-1], shift=True, weights=b_weights)
            product = LoadedProduct("cuda", a, b, highest=math == "tf32x3")
            plans = of_tile(product, rows, cols)
            assert plans
            for plan in plans:
                product.check(plan)


@pytest.mark.parametrize("back_end", ["cpu", GPU])
@pytest.mark.parametrize(("dtype", "highest"), [(BF16, False), (F32, False), (F32, True), (F64, False)])
@pytest.mark.parametrize("widths", [[32], [37], [1, 20, 1], [50, 1], [3, 64, 1, 90], [144], [7, 272]])
@pytest.mark.parametrize("orders", ["T", "NT"])
def test_gram_matrices(orders, widths, dtype, highest, back_end):
    rng = np.random.default_rng(1)
    a = factor(rng, widths, 1100, dtype, batch=(2,), orders=orders, shift=True, weights=True)
    for product in (LoadedProduct(back_end, a, None, weigh=role, highest=highest) for role in "ab"):
        for plan in one_of_each(product.candidates(), lambda p: (p.swap, p.warp_rows, p.tile_rows == p.tile_cols)):
            product.check(plan)


@pytest.mark.parametrize("back_end", ["cpu", GPU])
@pytest.mark.parametrize(("stored", "as_type"), [(F32, BF16), (F32, F16), (F16, F16), (BF16, F32), (F32, F64)])
def test_an_operand_is_rounded_to_its_type_once(stored, as_type, back_end):
    rng, real = np.random.default_rng(2), F64 if as_type == F64 else F32
    a = Factor([normal(rng, (21, 300), stored)], "T", as_type, normal(rng, (21, 1), real), normal(rng, (1, 300), real))
    product = LoadedProduct(back_end, a, Factor([integers(rng, (9, 300), as_type)], "N", as_type), highest=True)
    np.testing.assert_allclose(product.run(), product.exact, rtol=0, atol=1e-11 if as_type == F64 else 3e-4)


@needs_gpu
@pytest.mark.parametrize("k", [0, 1, 15, 63, 64, 65, 4095])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_end_of_k_adds_no_shift(dtype, k):
    rng = np.random.default_rng(3)
    product = LoadedProduct("cuda", factor(rng, [5, 1], k, dtype, shift=True), None)
    for plan in one_of_each(product.candidates()):
        product.check(plan)


@needs_gpu
def test_infinities_at_highest_precision_are_those_of_f32():
    rng = np.random.default_rng(4)
    a = factor(rng, [9, 1], 700, F32, shift=True, weights=True)
    a.blocks[0][2, 650], a.weights[0, 650] = np.inf, -3
    product = LoadedProduct("cuda", a, None, highest=True)
    assert np.isinf(product.exact).any()
    assert np.isfinite(product.exact).any()
    for plan in one_of_each(product.candidates(), lambda plan: (plan.swap, reduction_of(plan))):
        product.check(plan)


@pytest.mark.parametrize("types", [[F32] * 5, [F32, BF16], [I8]])
def test_the_gpu_refuses_blocks_that_it_cannot_read(types):
    rng = np.random.default_rng(5)
    a = Factor([integers(rng, (2, 64), dtype) for dtype in types], "T" * len(types), F32)
    with pytest.raises(ValueError, match="at most 4 blocks of one floating type"):
        _planner.plan(LoadedProduct("cpu", a, None).call, _planner.device_named("H100"), 1 << 20)

"""Inputs that have broken other split-K GEMMs, on every kernel and reduction that can run them."""

import numpy as np
import pytest
from direct import BACK_ENDS, BF16, F16, F32, Product, dtype_of, module_of, one_of_each

pytestmark = pytest.mark.parametrize("back_end", BACK_ENDS)


def ones(back_end, m, n, k, dtype=BF16, value=1, batch=(), **options):
    a, b = (np.full((*batch, *shape), value, dtype_of(dtype)) for shape in ((m, k), (k, n)))
    return Product(back_end, a, b, **options)


def assert_always(product, value):
    for plan in one_of_each(product.candidates()):
        np.testing.assert_array_equal(product.run(plan).astype(np.float64), value, repr(plan))


@pytest.mark.parametrize("slices", [7, 8])
def test_slices_do_not_overlap(back_end, slices):
    assert_always(ones(back_end, 4, 128, 12800, slices=slices), 12800)


@pytest.mark.parametrize(("m", "dtype"), [(64, F32), (64, BF16), (3, F32)])
def test_empty_slices_add_nothing(back_end, m, dtype):
    assert_always(ones(back_end, m, m, 64, dtype, slices=16), 64)
    expected = np.zeros((16, m, m))
    expected[-1] = 64
    assert_always(ones(back_end, m, m, 64, dtype, slices=16, partials=True), expected)


def test_partials_are_not_rounded_to_the_result_type(back_end):
    a = np.zeros((8, 128), dtype_of(BF16))
    a[:, [0, 1, 64]] = 256, 1, -256
    assert_always(Product(back_end, a, np.ones((128, 8), a.dtype), slices=2, out=BF16), 1)


def test_scaling_comes_before_rounding(back_end):
    assert_always(ones(back_end, 8, 1, 1024, F16, 16, alpha=1 / 1024, out=F16), 256)


def test_alpha_and_beta_apply_once(back_end):
    assert_always(ones(back_end, 8, 8, 1024, slices=4, alpha=2.0, beta=3.0, c=np.ones((8, 8), np.float32)), 2051)


@pytest.mark.parametrize("beta", [0.0, np.zeros(1, np.float32)], ids=["value", "operand"])
@pytest.mark.parametrize("reduction", ["auto", "workspace"])
def test_c_is_ignored_when_beta_is_zero(back_end, reduction, beta):
    c = np.full((8, 8), np.nan, np.float32)
    assert_always(ones(back_end, 8, 8, 2, layout="TN", beta=beta, c=c, reduction=reduction), 2)


@pytest.mark.parametrize("m", [16, 1])
def test_the_batch_is_not_limited_by_a_grid_axis(back_end, m):
    assert_always(ones(back_end, m, 16, 8, batch=(65536,)), 8)


def test_unaligned_shapes(back_end):
    assert_always(ones(back_end, 256, 1152, 1076), 1076)


@pytest.mark.parametrize("reduction", ["auto", "workspace"])
def test_an_empty_sum_is_written(back_end, reduction):
    assert_always(ones(back_end, 4, 8, 0, reduction=reduction), 0)


def test_a_workspace_over_an_operand_is_left_alone(back_end):
    product = ones(back_end, 8, 8, 2**18)
    assert product.candidates()[0].workspace
    module_of(back_end).launch(product.call, None, product.memory["b"].address, product.b.nbytes)
    np.testing.assert_array_equal(product.memory["out"].read(), 2**18)
    np.testing.assert_array_equal(product.memory["b"].read(), product.b)

"""The kernels that read codes and block scales."""

import itertools

import numpy as np
import pytest
from direct import BF16, E4M3, F16, F32, F64, I8, Product, dtype_of, integers, normal, one_of_each
from scaled import CODES, E2M1, E8M0, I4, U4, Codes, ScaledProduct, any_codes, draw_codes

pytestmark = pytest.mark.parametrize("back_end", ["cpu"])


def ones(shape, dtype=BF16):
    return np.ones(shape, np.float32).astype(dtype_of(dtype))


@pytest.mark.parametrize("slices", range(1, 7))
def test_a_slice_may_start_inside_a_group(back_end, slices):
    w = Codes(ones((32, 384), I4), np.tile([1, 3, 9], (32, 1)).astype(dtype_of(BF16)), None, (1, 128), BF16)
    product = ScaledProduct(back_end, ones((4, 384)), w, slices=slices)
    for plan in one_of_each(product.candidates()):
        assert plan.slices == slices
        np.testing.assert_array_equal(product.run(plan), 1664)


def test_a_group_may_be_narrower_than_a_tile(back_end):
    w = Codes(ones((32, 48), I8), np.tile([1, 2, 4], (32, 1)).astype(dtype_of(BF16)), None, (1, 16), BF16)
    np.testing.assert_array_equal(ScaledProduct(back_end, ones((4, 48)), w).run(), 112)


@pytest.mark.parametrize("order", "NT")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("codes", [I4, U4, E2M1])
def test_each_code_in_each_position(back_end, codes, dtype, order):
    values = ((np.arange(32)[:, None] + np.arange(64)) % 16).astype(np.uint8).view(dtype_of(codes))
    w = Codes(values, ones((32, 2), dtype), None, (1, 32), dtype, order * 3)
    result = ScaledProduct(back_end, np.eye(64, dtype=dtype_of(dtype)), w).run()
    np.testing.assert_array_equal(result, values.astype(np.float32).T)


@pytest.mark.parametrize("codes", CODES)
def test_the_bits_are_those_of_widening_first(back_end, codes):
    rng = np.random.default_rng(0)
    for dtype, scales, zeros in [(BF16, BF16, None), (F16, F16, codes), (BF16, F32, F32), (F16, E4M3, None)]:
        table = (normal(rng, (64, 8), F32) / 64).astype(dtype_of(scales))
        points = zeros and (any_codes if zeros == codes else normal)(rng, (64, 8), zeros)
        w = Codes(any_codes(rng, (64, 1024), codes), table, points, (1, 128), dtype)
        x = normal(rng, (5, 1024), dtype)
        expected = Product(back_end, x, w.compute().T, batch_invariant=True).run()
        np.testing.assert_array_equal(ScaledProduct(back_end, x, w, batch_invariant=True).run(), expected)


@pytest.mark.parametrize("seed", range(4))
def test_drawn_formats(back_end, seed):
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
        product = ScaledProduct(back_end, integers(rng, (m, k), dtype), w, role=role, x_order=x_order)
        for plan in product.candidates():
            product.check(plan)

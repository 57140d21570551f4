"""The kernels that find their work from group sizes."""

import numpy as np
import pytest
from direct import BF16, F16, F32, F64, K, M, N, Product, dtype_of, integers, normal, one_of_each
from ragged import RaggedProduct, RaggedScaledProduct
from scaled import E2M1, E8M0, I4, draw_codes

pytestmark = pytest.mark.parametrize("back_end", ["cpu"])
MOST = np.iinfo(np.int32).max


def ones(*shape):
    return np.ones(shape, dtype_of(BF16))


def check(product):
    for plan in one_of_each(product.candidates()):
        product.check(plan)


def drawn(back_end, rng, cut, sizes, extent, dtype=BF16, held=None, batch=(), widths=(24, 200), **options):
    held = np.shape(sizes)[-1] if held is None else held
    width, long = widths
    m, n, k = {M: (extent, width, long), N: (width, extent, long), K: (width, long, extent)}[cut]
    a = integers(rng, (*[held] * (cut == N), *batch, m, k), dtype)
    b = integers(rng, (*[held] * (cut == M), *batch, k, n), dtype)
    return RaggedProduct(back_end, a, b, sizes=sizes, cut=cut, held=held, **options)


def test_an_empty_group_of_k_gives_zeros(back_end):
    product = RaggedProduct(back_end, ones(16, 8), ones(8, 24), "TN", sizes=[5, 0, 3, 0], cut=K)
    for plan in one_of_each(product.candidates()):
        np.testing.assert_array_equal(product.run(plan), np.array([5, 0, 3, 0])[:, None, None] * np.ones((16, 24)))


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_k_past_the_last_group_is_not_used(back_end, layout):
    x = ones(256, 32)
    x[100:] = np.nan
    product = RaggedProduct(back_end, x.T, x, layout, sizes=[100], cut=K)
    for plan in one_of_each(product.candidates()):
        np.testing.assert_array_equal(product.run(plan), 100)


def test_rows_past_the_last_group_are_zero_whatever_the_epilogue(back_end):
    x, bias = ones(40, 64), np.float32([1, 2])[:, None, None] * np.ones(32, np.float32)
    x[7:] = np.nan
    result = RaggedProduct(back_end, x, ones(2, 64, 32), sizes=[3, 4], bias=bias).run()
    np.testing.assert_array_equal(result, np.repeat([65, 66, 0], [3, 4, 33])[:, None] * np.ones(32))


def test_a_nan_scale_stays_with_its_expert(back_end):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (3, 32, 128), E2M1, (1, 32), BF16, scales=E8M0)
    w.scales[1] = np.nan
    product = RaggedScaledProduct(back_end, ones(9, 128), w, sizes=[2, 3, 4])
    np.testing.assert_array_equal(np.isfinite(product.run()).all(1), np.repeat([True, False, True], [2, 3, 4]))
    check(product)


@pytest.mark.parametrize("cut", [M, N, K])
@pytest.mark.parametrize(
    "sizes", [[-5, 7, -MOST - 1, 9], [MOST, MOST, MOST, 3], [30, 30, 30, 30], [0, 0, 0, 0], [3, MOST, -1, 1]], ids=str
)
def test_any_sizes_stay_inside_the_arrays(back_end, cut, sizes):
    check(drawn(back_end, np.random.default_rng(0), cut, sizes, 72))


@pytest.mark.parametrize("cut", [M, N, K])
@pytest.mark.parametrize("offset", [0, 2, 4, 5, -1, -2, MOST, -MOST - 1])
def test_the_arrays_hold_the_groups_from_an_offset_on(back_end, cut, offset):
    check(drawn(back_end, np.random.default_rng(0), cut, [4, 9, 0, 20, 11], 48, held=2, offset=offset))


@pytest.mark.parametrize("cut", [M, K])
def test_many_tiny_groups_and_one_large(back_end, cut):
    rng = np.random.default_rng(0)
    sizes = rng.integers(0, 8, 700) // 7
    sizes[333] = 300
    check(drawn(back_end, rng, cut, sizes, 424, widths=(8, 16)))


def test_an_invariant_row_has_the_bits_of_a_plain_product(back_end):
    rng = np.random.default_rng(0)
    x, w, sizes = normal(rng, (50, 1024), BF16), normal(rng, (3, 1024, 32), BF16), [1, 40, 9]
    parts = zip(np.split(x, np.cumsum(sizes)[:-1]), w, strict=True)
    expected = np.concatenate([Product(back_end, *part, batch_invariant=True).run() for part in parts])
    product = RaggedProduct(back_end, x, w, sizes=sizes, batch_invariant=True)
    for plan in one_of_each(product.candidates()):
        np.testing.assert_array_equal(product.run(plan), expected)


@pytest.mark.parametrize("seed", range(3))
def test_drawn_groups(back_end, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        cut, count, extent = (int(rng.choice(values)) for values in ([M, N, K], [1, 3, 9], [1, 37, 300]))
        batch = [(), (2,)][rng.integers(2)]
        sizes = rng.integers(0, 2 * extent // count + 2, (*batch[: rng.integers(2)], count))
        options = {
            "dtype": str(rng.choice([BF16, F16, F32, F64])),
            "widths": (int(rng.choice([1, 16, 37])), int(rng.choice([5, 64, 330]))),
            "layout": "".join(rng.choice(list("NT"), 2)),
            "slices": int(rng.choice([0, 0, 1, 3])),
            "trans_out": bool(rng.integers(2)),
            "alpha": float(rng.choice([1, 2])),
        }
        check(drawn(back_end, rng, cut, sizes, extent, batch=batch, **options))


@pytest.mark.parametrize("orders", ["NNN", "TTT"])
@pytest.mark.parametrize(("role", "cut"), [("b", M), ("a", N)])
def test_scaled_experts(back_end, role, cut, orders):
    rng = np.random.default_rng(0)
    w = draw_codes(rng, (4, 64, 256), I4, (1, 64), BF16, zeros=I4, orders=orders)
    check(RaggedScaledProduct(back_end, integers(rng, (30, 256), BF16), w, role=role, cut=cut, sizes=[1, 0, 19, 7]))

"""`ragged_dot` and `ragged_dot_general` beside JAX's, on the kernels and on XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    KERNELS,
    assert_equal,
    assert_same_bits,
    count_calls,
    integers,
    lowered_for,
    normal,
    reference,
    run,
    spec,
    wide,
)
from jax import lax
from quantized_helpers import E2M1, E8M0, small
from ragged_helpers import RAGGED_K, SIZES, along_k, by_rows, plain_along_k, plain_by_rows

import jax_splitk as sk

X, W, Y = integers(20, 32), integers(4, 32, 8), integers(20, 8)
MOST = np.iinfo(np.int32).max


def both_ways(function, *args):
    """On the kernels, and by XLA, to which the default config leaves anything so small."""
    by_xla = jax.jit(functools.partial(function, config=None)).lower(*args)
    assert count_calls(by_xla.as_text()) == 0
    return run(functools.partial(function, config=KERNELS), *args), by_xla.compile()(*args)


FORMS = {
    "experts": ((20, 32), (4, 32, 8), (4,), (([1], [1]), ([], [])), 0, [0]),
    "stored the other way": ((32, 20), (8, 4, 32), (4,), (([0], [2]), ([], [])), 1, [1]),
    "groups innermost": ((20, 32), (32, 8, 4), (4,), (([1], [0]), ([], [])), 0, [2]),
    "a batch": ((3, 20, 32), (4, 3, 32, 8), (3, 4), (([2], [2]), ([0], [1])), 1, [0]),
    "sizes for each outer row": ((3, 20, 2, 32), (4, 32, 8), (3, 4), (([3], [1]), ([], [])), 1, [0]),
    "two sums, two columns": ((20, 6, 5), (4, 5, 3, 6, 2), (4,), (([1, 2], [3, 1]), ([], [])), 0, [0]),
    "k": ((20, 32), (20, 8), (4,), (([0], [0]), ([], [])), 0, []),
    "k innermost, in a batch": ((3, 6, 20), (3, 8, 20), (3, 4), (([2], [2]), ([0], [0])), 2, []),
    "sizes for each outer term": ((3, 20, 6), (20, 3, 8), (3, 4), (([0, 1], [1, 0]), ([], [])), 1, []),
    "an inner sum": ((20, 3, 6), (20, 3, 8), (4,), (([0, 1], [0, 1]), ([], [])), 0, []),
    "a ragged batch": ((20, 6, 5), (20, 5, 8), (4,), (([2], [1]), ([0], [0])), 0, []),
    "one row, one group": ((1, 32), (1, 32, 1), (1,), (([1], [1]), ([], [])), 0, [0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_returns_what_jax_does(form):
    left, right, groups, dot, ragged, group = FORMS[form]
    numbers = lax.RaggedDotDimensionNumbers(dot, [ragged], group)
    args = integers(*left), integers(*right), np.random.default_rng(1).integers(1, 8, groups, np.int32)
    expected = reference(lambda *args: lax.ragged_dot_general(*args, numbers), *args)
    assert_equal(
        both_ways(lambda *args, config: sk.ragged_dot_general(*args, numbers, config=config), *args), (expected,) * 2
    )


@pytest.mark.parametrize(("dtype", "asked"), [(BF16, None), (BF16, F32), (F16, None), (F32, BF16), (I8, I32)])
def test_types_are_those_of_jax(dtype, asked):
    args = X.astype(dtype), W.astype(dtype), SIZES
    result = sk.ragged_dot(*args, preferred_element_type=asked, config=None if dtype == I8 else KERNELS)
    assert result.dtype == jax.eval_shape(functools.partial(lax.ragged_dot, preferred_element_type=asked), *args).dtype
    assert_equal(result, reference(plain_by_rows, X, W, SIZES))


@pytest.mark.parametrize("sizes", [[5, 0, 9, 3], np.uint8([5, 0, 9, 3]), np.int64([5, 0, 9, 3])], ids=repr)
def test_sizes_as_users_hold_them(sizes):
    assert_equal(by_rows(X, W, sizes), reference(plain_by_rows, X, W, SIZES))


@pytest.mark.parametrize(
    ("sizes", "meant"),
    [
        (np.int32([-5, 7, -MOST - 1, 9]), [0, 7, 0, 9]),
        (np.int32([3, MOST, MOST, 3]), [3, 17, 0, 0]),
        (np.uint32([3, 2**32 - 1, 2, 3]), [3, 17, 0, 0]),
        (np.int64([3, -(2**32) + 2, 2**32 + 1, 3]), [3, 0, 17, 0]),
    ],
    ids=str,
)
def test_sizes_out_of_range(sizes, meant):
    expected = reference(lambda s: (plain_by_rows(X, W, s), plain_along_k(X, Y, s)), np.int32(meant))

    def products(sizes, config):
        return by_rows(X, W, sizes, config=config), along_k(X, Y, sizes, config, group_offset=0)

    with jax.enable_x64(sizes.itemsize == 8):
        assert_equal(both_ways(products, sizes), (expected,) * 2)


def test_an_offset_and_a_bias():
    bias, offsets = integers(2, 8), np.int32([0, 1, 3, 4, -1, MOST, -MOST - 1])

    def products(rows, sums, offset):
        return rows(X, W[:2], SIZES, group_offset=offset, bias=bias), sums(X, Y, SIZES, group_offset=offset)

    def ours(offsets, config):
        kernels = functools.partial(by_rows, config=config), functools.partial(along_k, config=config)
        return lax.map(lambda offset: products(*kernels, offset[None]), offsets)

    expected = reference(jax.vmap(functools.partial(products, plain_by_rows, plain_along_k)), offsets.clip(-9, 9))
    assert_equal(both_ways(ours, offsets), (expected,) * 2)


def test_empty_arrays():
    assert by_rows(X[:0], W, SIZES).shape == (0, 8)
    assert along_k(X, Y, SIZES[:0]).shape == (0, 32, 8)
    assert_equal(along_k(X[:0], Y[:0], SIZES), np.zeros((4, 32, 8)))
    assert_equal(by_rows(X[:, :0], W[:, :0], SIZES), np.zeros((20, 8)))
    assert_equal(sk.ragged_dot(X, W[:0], SIZES[:0]), np.zeros((20, 8)))


def test_a_gram_matrix_for_each_group_reads_one_array():
    x, sizes = normal(3000, 12), np.int32([1000, 0, 1999])
    assert "symmetric = true" in lowered_for("cpu", lambda x: along_k(x, x, sizes), x)
    result = run(lambda x: along_k(x, x, sizes, precision="highest"), x)
    assert_same_bits(result, result.mT)
    groups = np.split(wide(x), np.cumsum(sizes))[:-1]
    np.testing.assert_allclose(result, [rows.T @ rows for rows in groups], atol=2e-3)


@pytest.mark.parametrize("stored", ["nk", "kn"])
def test_quantised_experts(stored):
    w, dense = small((4, 16, 64), (1, 1, 32)) if stored == "nk" else small((4, 64, 16), (1, 32, 1))
    x, bias = integers(20, 64, dtype=BF16), integers(4, 16)

    def layer(x, w, config):
        return sk.ragged_dot(x, w.mT if stored == "nk" else w, SIZES, None, F32, bias=bias, config=config)

    expected = reference(plain_by_rows, x.astype(F32), dense.mT if stored == "nk" else dense, SIZES, 0, bias)
    assert_equal(both_ways(layer, x, w), (expected,) * 2)
    assert "b_scales" in lowered_for("cpu", functools.partial(layer, config=KERNELS), x, w)


def test_one_experts_nan_reaches_no_other():
    scales = np.ones((3, 16, 2), E8M0)
    scales[1] = np.nan
    w = sk.Quantized(np.ones((3, 16, 64), E2M1), scales)
    result = run(lambda x, w: by_rows(x, w.mT, np.int32([2, 3, 4])), np.ones((9, 64), BF16), w)
    assert_equal(result, np.repeat([64, np.nan, 64], [2, 3, 4])[:, None] * np.ones(16))


def test_an_invariant_token_does_not_depend_on_the_routing():
    x, w, config = normal(70, 2048, dtype=BF16), normal(4, 2048, 32, dtype=BF16), sk.Config(batch_invariant=True)
    alone = sk.matmul(x[:1], w[2], preferred_element_type=F32, config=config)[0]
    for sizes, rows in [([0, 0, 1, 0], 1), ([3, 1, 2, 9], 70), ([0, 0, 70, 0], 70), ([40, 9, 20, 1], 70)]:
        place = sum(sizes[:3]) - 1
        tokens = np.roll(x[:rows], place, 0)
        assert_same_bits(sk.ragged_dot(tokens, w, sizes, preferred_element_type=F32, config=config)[place], alone)


def test_the_default_config_takes_experts_and_leaves_one_dense_group():
    def calls(groups):
        args = spec(64, 2048, dtype=BF16), spec(groups, 2048, 768, dtype=BF16), spec(groups, dtype=I32)
        return count_calls(lowered_for("cpu", sk.ragged_dot, *args))

    assert (calls(32), calls(1)) == (1, 0)


BAD = {
    "group_sizes must be an array": lambda: sk.ragged_dot(X, W, None),
    "subtype of np.integer": lambda: sk.ragged_dot(X, W, SIZES.astype(F32)),
    "rhs group dimension size to be 3": lambda: sk.ragged_dot(X, W, SIZES[:3]),
    "group_offset must be one integer": lambda: sk.ragged_dot(X, W, SIZES, group_offset=SIZES),
    r"bias must have shape \(4, 8\)": lambda: sk.ragged_dot(X, W, SIZES, bias=jnp.ones(8)),
    "real floating types": lambda: sk.ragged_dot(X, W, SIZES, bias=jnp.ones((4, 8), int)),
    "must be a jax.lax.RaggedDotDimensionNumbers": lambda: sk.ragged_dot_general(X, Y, SIZES, ((0, 0), ((), ()))),
    "has no meaning": lambda: sk.ragged_dot_general(
        X, X, SIZES, lax.RaggedDotDimensionNumbers((([1], [1]), ([0], [0])), [0], []), group_offset=1
    ),
    "no kernel has scales or groups in complex64": lambda: sk.ragged_dot_general(
        1j * X, 1j * Y, SIZES, RAGGED_K, config=KERNELS
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()

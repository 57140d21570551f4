"""rewrite and report reach JAX's ragged products."""

import jax
import numpy as np
import pytest
from helpers import BF16, I32, KERNELS, assert_equal, integers, operands_on_cpu, reference, run, spec
from jax import lax
from quantized_helpers import I4
from ragged_helpers import RAGGED_K, SIZES

import jax_splitk as sk

X, W = integers(20, 8), integers(4, 8, 6)
BY_BATCH = np.array([[3, 4], [0, 5]], I32)


def general(summed, batch, ragged, groups):
    numbers = lax.RaggedDotDimensionNumbers((summed, batch), ragged, groups)
    return lambda x, y, sizes: lax.ragged_dot_general(x, y, sizes, numbers)


FORMS = {
    "rows": (lax.ragged_dot, X, W, SIZES),
    "along_k": (lambda x, y, sizes: lax.ragged_dot_general(x, y, sizes, RAGGED_K), X, integers(20, 6), SIZES),
    "groups_last": (general(([0], [1]), ([], []), [1], [2]), X.T, W.T, SIZES),
    "batched": (general(([2], [2]), ([0], [0]), [1], [1]), integers(2, 7, 8), integers(2, 2, 8, 6), BY_BATCH),
    "ragged_batch": (general(([2], [1]), ([0], [0]), [0], []), integers(4, 3, 8), W, np.array([1, 3], I32)),
    "transposed": (lambda *args: lax.ragged_dot(*args).T.astype(BF16), X, W, SIZES),
    "with_a_bias": (lambda x, w, sizes: jax.nn.relu(lax.ragged_dot(x, w, sizes) + w[0, 0]), X, W, SIZES),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    function, *args = FORMS[form]
    assert_equal(run(sk.rewrite(function, KERNELS), *args, calls=1), reference(function, *args))


def gradient(function):
    return jax.grad(lambda x, w, *rest: (function(x, w, *rest) * integers(20, 6)).sum(), (0, 1))


def test_derivatives():
    expected = reference(gradient(lax.ragged_dot), X, W, SIZES)
    for ours in (gradient(sk.rewrite(lax.ragged_dot, KERNELS)), sk.rewrite(gradient(lax.ragged_dot), KERNELS)):
        assert_equal(run(ours, X, W, SIZES, calls=2), expected)


def quantised(x, s, q, sizes):
    w = q.astype(s.dtype).reshape(*s.shape[:2], -1, s.shape[2]) * s[:, :, None]
    return lax.ragged_dot(x, w.reshape(q.shape), sizes)


def test_quantised_experts():
    args = X, integers(4, 2, 6), W.astype(I4), SIZES
    ours = sk.rewrite(jax.jit(gradient(quantised)), KERNELS)
    for function, products in ((sk.rewrite(quantised, KERNELS), [True]), (ours, [False, True])):
        assert sorted("b_scales" in call for call in operands_on_cpu(function, *args)) == products
    assert_equal(run(sk.rewrite(quantised, KERNELS), *args), reference(quantised, *args))
    assert_equal(run(ours, *args), reference(gradient(quantised), *args))


def test_report_and_the_default_config():
    def function(x, w, sizes):
        return lax.ragged_dot(x, w, sizes), lax.ragged_dot(x[:4, :4], w[:, :4, :4], sizes)

    args = spec(64, 256), spec(8, 256, 128), spec(8, dtype=I32)
    large, small = sk.report(function, device="cpu")(*args)
    assert (large.product, large.plan.kernel) == ("f32[64,256] x f32[8,256,128] -> f32[64,128]", "cpu")
    assert (small.plan.kernel, "too small" in small.reason) == ("xla", True)
    assert operands_on_cpu(sk.rewrite(function), *args) == ["a b group_sizes", "dot"]
    assert operands_on_cpu(sk.rewrite(function, where=lambda entry: False), *args) == ["dot", "dot"]


def test_a_group_offset_is_left_alone():
    def function(x, w, sizes):
        return lax.ragged_dot(x, w, sizes, group_offset=(1,))

    (entry,) = sk.report(function)(X, W, SIZES)
    assert (entry.plan.kernel, "group_offset" in entry.reason) == ("xla", True)
    with pytest.raises(ValueError, match="group_offset"):
        sk.rewrite(function, KERNELS)(X, W, SIZES)

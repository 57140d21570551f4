"""vmap is one custom call, and never copies a shared operand."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KERNELS, assert_equal, assert_reads_in_place, integers, reference, run, spec

import jax_splitk as sk

matmul = functools.partial(sk.matmul, config=KERNELS)
M, N, K = 5, 7, 130


def stacked(shape, axis, seed=0):
    return integers(*(shape if axis is None else (*shape[:axis], 3, *shape[axis:])), seed=seed)


@pytest.mark.parametrize("axes", list(itertools.product((None, 0, 1, 2), repeat=2))[1:])
def test_any_axes(axes):
    a, b = stacked((M, K), axes[0]), stacked((K, N), axes[1])
    front = [x if axis is None else np.moveaxis(x, axis, 0) for x, axis in zip((a, b), axes, strict=True)]
    assert_equal(run(jax.vmap(matmul, axes), a, b, calls=1), front[0] @ front[1])
    if None in axes or 2 not in axes:  # An innermost axis that both operands have is the one case with no view.
        assert_reads_in_place(jax.vmap(matmul, axes), a, b)


def test_nested():
    a, b = integers(2, 4, M, K), integers(3, K, 2, N)
    function = jax.vmap(jax.vmap(jax.vmap(matmul, (0, None)), (None, 0)), (0, 2))
    assert_equal(run(function, a, b, calls=1), np.einsum("xymk,zkxn->xzymn", a, b))
    assert_reads_in_place(function, a, b)


def test_shared_weights_fold_the_batch_into_m():
    text = assert_reads_in_place(jax.vmap(matmul, (0, None)), spec(32, 2, K), spec(K, N))
    assert re.search(rf"custom_call @jax_splitk.*\(tensor<64x{K}xf32>, tensor<{K}x{N}xf32>\)", text)


@pytest.mark.parametrize(
    "mapped", ["a", "b", "c", "alpha", "beta", "bias", "a c", "b alpha bias", "a b c alpha beta bias"]
)
@pytest.mark.parametrize("config", [KERNELS, sk.Config(batch_invariant=True)])
def test_every_operand_of_gemm(mapped, config):
    shapes = {"a": (M, K), "b": (N, K), "c": (M, N), "alpha": (M, 1), "beta": (), "bias": (N,)}
    axes = tuple({"c": 1, "bias": 1}.get(name, 0) if name in mapped.split() else None for name in shapes)
    args = [stacked(shape, axis, seed) for seed, (shape, axis) in enumerate(zip(shapes.values(), axes, strict=True))]

    def ours(a, b, c, alpha, beta, bias, config=None):
        return sk.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation="relu", trans_b=True, config=config)

    def plain(a, b, c, alpha, beta, bias):
        return jax.nn.relu(alpha * (a @ b.T) + beta * c + bias)

    expected = reference(jax.vmap(plain, axes), *args)
    assert_equal(run(jax.vmap(functools.partial(ours, config=config), axes), *args, calls=1), expected)
    assert_equal(reference(jax.vmap(ours, axes), *args), expected)


@pytest.mark.parametrize("axes", [(0, None), (None, 2), (1, 0)])
def test_partials(axes):
    function = functools.partial(sk.partials, slices=2)
    a, b = stacked((M, K), axes[0]), stacked((K, N), axes[1])
    expected = reference(jax.vmap(lambda a, b: jnp.stack([a[:, :64] @ b[:64], a[:, 64:] @ b[64:]]), axes), a, b)
    assert_equal(run(jax.vmap(function, axes), a, b, calls=1), expected)


@pytest.mark.parametrize("axes", [(0, None), (1, 0), (3, 2), (None, 0)])
def test_reduce(axes):
    x, c = stacked((4, M, N), axes[0]), stacked((M, N), axes[1])
    expected = reference(jax.vmap(lambda x, c: x.sum(0) + c, axes), x, c)
    assert_equal(run(jax.vmap(sk.reduce, axes), x, c, calls=1), expected)

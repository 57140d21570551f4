"""Every mode of differentiation, against the same function written in plain JAX."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ACTIVATIONS,
    BF16,
    E4M3,
    F16,
    F32,
    I8,
    KERNELS,
    LONG,
    assert_close,
    assert_reads_in_place,
    count_calls,
    integers,
    lowered_for,
    normal,
    reference,
    run,
    spec,
)
from jax import lax

import jax_splitk as sk

M, N, K = 3, 4, 150
ARGS = (normal(2, M, K) / 4, normal(K, N) / 4, normal(M, N), normal(N, seed=1), np.float32(0.7), normal(N, seed=2))
ALL = tuple(range(len(ARGS)))
matmul = functools.partial(sk.matmul, precision="highest", config=KERNELS)


def fused(a, b, c, alpha, beta, bias, activation="gelu", config=KERNELS):
    return sk.gemm(
        a, b, c, alpha=alpha, beta=beta, bias=bias, activation=activation, precision="highest", config=config
    )


def plain(a, b, c, alpha, beta, bias, activation="gelu"):
    return ACTIVATIONS[activation](alpha * (a @ b) + beta * c + bias)


def loss(function):
    return lambda *args: jnp.sin(function(*args)).sum()


TRANSFORMS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "grad": lambda f: jax.value_and_grad(loss(f), ALL),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss(f), ALL), (0, *[None] * 5)),
    "grad of vmap": lambda f: jax.grad(loss(jax.vmap(f, (0, *[None] * 5))), ALL),
    "grad of vmap over alpha": lambda f: jax.grad(loss(jax.vmap(f, (None, None, None, 0, None, None))), ALL),
    "grad of vmap over c": lambda f: jax.grad(loss(jax.vmap(f, (None, None, 0, None, None, None))), ALL),
    "hessian": lambda f: jax.hessian(loss(f), (3, 4)),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f), 1)), ALL),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)), ALL),
    "scan": lambda f: jax.grad(
        loss(lambda a, b, c, *rest: lax.scan(lambda c, a: (f(a, b, c, *rest), c), c, a)[0]), ALL
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(transform):
    assert_close(run(transform(fused), *ARGS), reference(transform(plain), *ARGS), 1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("alpha", [np.float32(0.5), normal(M, 1)], ids=["scalar", "rows"])
def test_activations_and_scales(activation, alpha):
    args, gradient = (*ARGS[:3], alpha, *ARGS[4:]), TRANSFORMS["grad"]
    expected = reference(gradient(functools.partial(plain, activation=activation)), *args)
    assert_close(run(gradient(functools.partial(fused, activation=activation)), *args), expected, 1e-4)
    assert_close(
        reference(gradient(functools.partial(fused, activation=activation, config=None)), *args), expected, 1e-4
    )


@pytest.mark.parametrize("index", ALL)
def test_one_argument_at_a_time(index):
    assert_close(jax.grad(loss(fused), index)(*ARGS), reference(jax.grad(loss(plain), index), *ARGS), 1e-4)


def test_transposed_layouts():
    def ours(a, b, c):
        return sk.gemm(
            a, b, c, alpha=2, trans_a=True, trans_b=True, trans_out=True, precision="highest", config=KERNELS
        )

    args = normal(K, M) / 8, normal(2, N, K) / 8, normal(N, 1)
    expected = reference(jax.grad(loss(lambda a, b, c: 2 * b @ a + c), (0, 1, 2)), *args)
    assert_close(run(jax.grad(loss(ours), (0, 1, 2)), *args, calls=3), expected, 1e-4)


@pytest.mark.parametrize("subscripts", ["bmk,kn->nbm", "kbm,bnk->mbn", "mkl,lnk->mn"])
def test_einsum(subscripts):
    sizes = {"b": 2, "m": M, "n": N, "k": 20, "l": 5}
    args = [normal(*map(sizes.get, labels)) / 4 for labels in re.split(",|->", subscripts)[:2]]
    ours = functools.partial(sk.einsum, subscripts, precision="highest", config=KERNELS)
    expected = reference(jax.grad(loss(functools.partial(jnp.einsum, subscripts)), (0, 1)), *args)
    assert_close(run(jax.grad(loss(ours), (0, 1)), *args, calls=3), expected, 1e-4)


def test_one_array_twice():
    x = normal(K, N) / 8
    expected = reference(jax.grad(loss(lambda x: x.T @ x)), x)
    assert_close(run(jax.grad(loss(lambda x: matmul(x.T, x))), x), expected, 1e-4)


@pytest.mark.parametrize("linear", [(0, 2, 5), (1, 4), (3,)])
def test_linear_transpose(linear):
    def restricted(function):
        def partial(*values):
            given = dict(zip(linear, values, strict=True))
            return function(*(given.get(index, x) for index, x in enumerate(ARGS)), activation=None)

        return partial

    inputs, cotangent = [ARGS[index] for index in linear], normal(2, M, N)
    expected = reference(lambda y: jax.vjp(restricted(plain), *inputs)[1](y), cotangent)
    assert_close(run(jax.linear_transpose(restricted(fused), *inputs), cotangent), expected, 1e-4)


def test_what_is_not_linear_cannot_be_transposed():
    with pytest.raises(TypeError, match="relu is not linear in a"):
        jax.linear_transpose(lambda a: sk.gemm(a, ARGS[1], activation="relu"), ARGS[0])(normal(2, M, N))


@pytest.mark.parametrize(("k", "slices"), [(K, 2), (450, 3), (70, 5), (0, 2)])
def test_partials(k, slices):
    bounds = [s * -(-k // 64) // slices * 64 for s in range(slices + 1)]

    def sliced(a, b):
        return jnp.stack([a[..., i:j] @ b[:, i:j].T for i, j in itertools.pairwise(bounds)], axis=-3)

    ours = functools.partial(sk.partials, slices=slices, trans_b=True, precision="highest")
    args = normal(2, M, k) / 4, normal(N, k) / 4
    for transform in (lambda f: jax.grad(loss(f), (0, 1)), TRANSFORMS["jvp"]):
        assert_close(jax.jit(transform(ours))(*args), reference(transform(sliced), *args), 1e-4)


@pytest.mark.parametrize("name", ["jvp", "grad", "grad of grad", "grad of vmap over alpha"])
def test_reduce(name):
    def ours(x, scale, c, alpha, beta, bias):
        return sk.reduce(x * scale, c, alpha=alpha, beta=beta, bias=bias, activation="silu")

    def theirs(x, scale, c, alpha, beta, bias):
        return jax.nn.silu(alpha * (x * scale).sum(-3) + beta * c + bias)

    args = (normal(2, 5, M, N), np.float32(0.5), *ARGS[2:])
    assert_close(run(TRANSFORMS[name](ours), *args), reference(TRANSFORMS[name](theirs), *args), 1e-4)


@pytest.mark.parametrize(
    ("a", "b", "result"), [(BF16, BF16, None), (F16, F16, F32), (BF16, F32, None), (F16, E4M3, None)]
)
def test_gradients_have_their_operands_types(a, b, result):
    def gradient(dot_general):
        return jax.grad(lambda a, b: dot_general(a, b, (((1,), (0,)), ((), ())), None, result).sum(), (0, 1))

    args = integers(M, K, dtype=a), integers(K, N, dtype=b)
    ours = gradient(functools.partial(sk.dot_general, config=KERNELS))
    assert_close(run(ours, *args), reference(gradient(lax.dot_general), *args), 0)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_quantised_weights(dtype):
    x, w, scales = integers(M, K, dtype=dtype), integers(K, N, dtype=I8), 2.0 ** integers(N)
    ours = jax.grad(lambda x, scales: sk.gemm(x, w, alpha=scales, config=KERNELS).sum(), (0, 1))
    theirs = jax.grad(lambda x, scales: ((x.astype(F32) @ w) * scales).sum(), (0, 1))
    assert_close(run(ours, x, scales), reference(theirs, x, scales), 0)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jit(jax.hessian(f))])
@pytest.mark.parametrize("other", [3.0, 3, np.float16(3)], ids=repr)
def test_python_scalars(transform, other):
    def derivative(dot_general):
        multiply = functools.partial(dot_general, dimension_numbers=(((), ()), ((), ())))
        return jax.typeof(result := transform(lambda x: multiply(multiply(x, x), other))(2.0)), result

    assert derivative(sk.dot_general) == derivative(lax.dot_general)


def test_a_python_scalar_as_alpha():
    a, b = integers(M, K), integers(K, N)
    second = jax.hessian(lambda alpha: (sk.gemm(a, b, alpha=alpha, config=KERNELS) ** 2).sum())(1.0)
    assert second == 2 * ((a @ b) ** 2).sum()


def test_a_hidden_nan_stays_out_of_the_gradients():
    gradients = jax.grad(loss(fused), (0, 1, 2))(*ARGS[:2], ARGS[2] * np.nan, ARGS[3], 0.0, ARGS[5])
    assert all(np.isfinite(x).all() for x in gradients)


def test_backward_products_copy_nothing():
    def backward(x, w, cotangent):
        return jax.vjp(matmul, x, w)[1](cotangent)

    text = assert_reads_in_place(backward, spec(2, LONG, 8), spec(8, 16), spec(2, LONG, 16))
    assert count_calls(text) == 2
    assert "stablehlo.transpose" not in text


def forward_and_backward(function, m, k, n):
    """The program for a GPU, with a cotangent that is in memory."""

    def both(a, b, cotangent):
        result, backward = jax.vjp(function, a, b)
        return result, backward(cotangent)

    return lowered_for("cuda", both, spec(m, k), spec(k, n), spec(m, n))


def test_the_fallback_decides_each_product():
    text = forward_and_backward(sk.matmul, 2**17, 64, 64)
    assert (count_calls(text), text.count("stablehlo.dot_general")) == (1, 2)


def test_only_some_options_carry_over():
    def program(**options):
        return forward_and_backward(functools.partial(sk.matmul, config=sk.Config(**options)), 2**17, 128, 32)

    assert re.findall(r"slices = (\d+)", program(slices=2)) == ["2", "0"]
    assert program(batch_invariant=True).count("batch_invariant = true") == 3


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "batched", "saved"),
    [
        (None, False, False),
        (sk.dots_saveable, True, True),
        (POLICIES.dots_saveable, False, True),
        (POLICIES.dots_with_no_batch_dims_saveable, False, True),
        (POLICIES.dots_with_no_batch_dims_saveable, True, False),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), False, True),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), True, False),
        (POLICIES.save_only_these_names("other"), False, False),
    ],
)
def test_checkpoint_policies(policy, batched, saved):
    args = ARGS[0], np.stack([ARGS[1]] * 2) if batched else ARGS[1]
    rewrite = functools.partial(sk.rewrite, config=KERNELS)
    remat = functools.partial(jax.checkpoint, policy=policy)
    theirs = jax.value_and_grad(remat(loss(jnp.matmul)))
    assert str(jax.make_jaxpr(theirs)(*args)).count("dot_general") == 3 - saved
    expected = reference(theirs, *args)
    with jax.default_matmul_precision("highest"):
        for function in (remat(loss(matmul)), rewrite(remat(loss(jnp.matmul))), remat(rewrite(loss(jnp.matmul)))):
            assert_close(run(jax.value_and_grad(function), *args, calls=3 - saved), expected, 1e-4)


def test_dots_saveable_saves_xlas_dots_too():
    function = jax.value_and_grad(jax.checkpoint(loss(jnp.matmul), policy=sk.dots_saveable))
    assert str(jax.make_jaxpr(function)(*ARGS[:2])).count("dot_general") == 2

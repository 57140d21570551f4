"""checkify, jet and sparsify treat a product as they treat JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ACTIVATIONS, BF16, F32, KERNELS, assert_close, assert_equal, integers, reference, run
from jax import lax
from jax.experimental import checkify, jet, sparse

import jax_splitk as sk

A, B = integers(4, 70), integers(70, 3)
matmul = functools.partial(sk.matmul, config=KERNELS)


def transposed(a, b):
    return jax.linear_transpose(lambda a: matmul(a, b.T), a[:, :3])(a)[0]


@pytest.mark.parametrize(
    "function",
    [
        matmul,
        jax.jit(matmul),
        jax.vmap(matmul, (0, None)),
        transposed,
        functools.partial(sk.gemm, activation="gelu", config=KERNELS),
        functools.partial(sk.partials, slices=2),
        sk.rewrite(jnp.matmul, KERNELS),
        sk.rewrite(lambda a, b: lax.map(lambda row: (row @ b).astype(BF16), a), KERNELS),
    ],
)
def test_checkify_finds_the_nan_that_a_product_makes(function):
    checked = checkify.checkify(function, checkify.float_checks)
    error, result = run(checked, A, B)
    assert error.get() is None
    assert_equal(result, function(A, B))
    assert "nan generated" in run(checked, 0 * A, B + np.inf)[0].get()


def test_what_checkify_needs_is_not_compiled():
    for function in (matmul, sk.rewrite(jax.jit(jnp.matmul), KERNELS)):
        assert "stablehlo.reduce" not in jax.jit(function).lower(A, B).as_text()


def taylor(function):
    def series(*args):
        return jet.jet(function, args, [[x[::-1], 0 * x, -x] if x.ndim else [x, x, x] for x in args], False)

    return series


def test_jet():
    assert_equal(run(taylor(matmul), A, B), reference(taylor(jnp.matmul), A, B))
    assert_equal(run(taylor(lambda a: matmul(a, B)), A), reference(taylor(lambda a: a @ B), A))
    rewritten = sk.rewrite(lambda a, b: (a @ b).T, KERNELS)
    assert_equal(run(taylor(rewritten), A, B), reference(taylor(lambda a, b: (a @ b).T), A, B))
    in_two_steps = taylor(lambda a, b: sk.reduce(sk.partials(a, b, slices=2)))
    assert_equal(run(in_two_steps, A, B), reference(taylor(jnp.matmul), A, B))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_jet_with_an_epilogue(activation):
    def ours(a, b, c, alpha, beta, bias):
        return sk.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation=activation, config=KERNELS)

    def plain(a, b, c, alpha, beta, bias):
        activate = functools.partial(jnp.maximum, 0) if activation == "relu" else ACTIVATIONS[activation]
        return activate(alpha * (a @ b) + beta * c + bias)

    args = A, B, integers(4, 3), np.full(3, 1 / 32, F32), np.float32(0.5), integers(3) + 0.3
    assert_close(run(taylor(ours), *args), reference(taylor(plain), *args), 1e-4)


@pytest.mark.parametrize(("kind", "use_tracer"), [(sparse.BCOO, False), (sparse.BCOO, True), (sparse.BCSR, False)])
def test_sparsify(kind, use_tracer):
    a = kind.fromdense(A)
    sparsify = functools.partial(sparse.sparsify, use_tracer=use_tracer)
    for function in (sk.matmul, sk.gemm, sk.rewrite(jnp.matmul), functools.partial(sk.einsum, "ij,jk")):
        assert_equal(sparsify(function)(a, B), A @ B)
    assert_equal(sparsify(lambda a, b: sk.gemm(a, b, alpha=2.0, bias=B[0]))(a, B), 2 * A @ B + B[0])


@pytest.mark.slow
def test_sparsify_with_a_sparse_result():
    a, b = sparse.BCOO.fromdense(A), sparse.BCOO.fromdense(B)
    assert_equal(sparse.sparsify(sk.matmul)(a, b).todense(), A @ B)
    assert_equal(sparse.sparsify(lambda a, b: sk.einsum("ij,jk->ki", a, b))(a, b).todense(), (A @ B).T)


def test_a_sparse_operand_cannot_be_forced_onto_a_kernel():
    with pytest.raises(ValueError, match=r"fallback=False.*sparse"):
        sparse.sparsify(matmul)(sparse.BCOO.fromdense(A), B)

"""Complex products, which run as real ones with twice the rows and columns."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    I8,
    KERNELS,
    LONG,
    assert_equal,
    gaussian_integers,
    integers,
    normal,
    operands_on_cpu,
    reference,
    run,
    slow_after,
    spec,
    wide,
)

import jax_splitk as sk

K, C64 = 300, np.dtype(np.complex64)
A, B = gaussian_integers(K, 5), gaussian_integers(K, 3)


@pytest.mark.parametrize(
    "subscripts",
    slow_after(
        5,
        [
            "km,kn->mn",
            "mk,kn->nm",
            "mk,nk->mn",
            "k,kn->n",
            "bkm,bnk->nbm",
            "k,k->",
            "kmb,kn->bnm",
            "jkm,kjn->mn",
            "m,n->mn",
        ],
    ),
)
@pytest.mark.parametrize("conjugates", slow_after(2, [(1, 0), (1, 1), (0, 0), (0, 1)]))
def test_any_layout_and_conjugation(subscripts, conjugates):
    sizes = {"b": 2, "j": 4, "k": K, "m": 5, "n": 3}
    args = [gaussian_integers(*map(sizes.get, x), seed=i) for i, x in enumerate(subscripts.split("->")[0].split(","))]

    def function(einsum, *args):
        return einsum(subscripts, *(x.conj() if flag else x for x, flag in zip(args, conjugates, strict=True)))

    ours = functools.partial(function, functools.partial(sk.einsum, config=KERNELS))
    assert_equal(run(ours, *args, calls=1), function(np.einsum, *args))


@pytest.mark.parametrize("dtype", slow_after(3, [F32, BF16, np.complex128, I8, np.float64]))
def test_a_complex_operand_with_one_of_another_type(dtype):
    other = (B if dtype is np.complex128 else B.real).astype(dtype)

    def function(a, b):
        return sk.matmul(a.conj().T, b, config=KERNELS), sk.matmul(b.T, a, config=KERNELS)

    with jax.enable_x64(np.dtype(dtype).itemsize >= 8):
        assert_equal(run(function, A, other, calls=2), (A.conj().T @ wide(other), wide(other).T @ A))


@pytest.mark.parametrize("a", [A, A.real])
def test_the_epilogue(a):
    c, bias = gaussian_integers(5, 3), gaussian_integers(3)
    function = functools.partial(sk.gemm, alpha=2j, beta=3, trans_a=True, preferred_element_type=C64, config=KERNELS)
    assert_equal(run(lambda *args: function(*args, bias=bias), a, B.real, c), 2j * a.T @ B.real + 3 * c + bias)


def test_partials_and_reduce():
    partials = run(functools.partial(sk.partials, slices=5, trans_a=True), A, B)
    assert_equal(partials, np.stack([A[k : k + 64].T @ B[k : k + 64] for k in range(0, K, 64)]))
    assert_equal(run(functools.partial(sk.reduce, alpha=1j), partials), 1j * A.T @ B)


@pytest.mark.parametrize("b", [B, B.real])
def test_gradients(b):
    def gradients(matmul, a, b):
        return jax.vjp(lambda a, b: matmul(a.conj().T, b), a, b)[1](gaussian_integers(5, 3))

    ours = functools.partial(gradients, functools.partial(sk.matmul, config=KERNELS))
    assert_equal(run(ours, A, b), reference(functools.partial(gradients, jnp.matmul), A, b))


def test_batch_invariance():
    a, b = (normal(LONG, n) + 1j * normal(LONG, n, seed=1) for n in (20, 3))
    matmul = functools.partial(sk.matmul, config=sk.Config(batch_invariant=True))
    whole = run(lambda a, b: matmul(a.conj().T, b), a, b)
    assert_equal(matmul(np.ascontiguousarray(a.conj().T[7:8]), b), whole[7:8])
    with pytest.raises(ValueError, match="no kernel has an epilogue in complex64"):
        sk.gemm(a.T, b, alpha=2j, config=sk.Config(batch_invariant=True))


def test_by_default_only_operands_that_need_no_copy_move():
    for shapes in itertools.product([(LONG, 16), (16, LONG)], repeat=2):
        numbers = tuple((shape.index(LONG),) for shape in shapes), ((), ())
        function = functools.partial(sk.dot_general, dimension_numbers=numbers)
        operands = operands_on_cpu(function, *(spec(*shape, dtype=C64) for shape in shapes))
        assert operands == ["a b" if numbers[0] == ((0,), (0,)) else "dot"]


def test_a_real_operand_is_not_made_complex():
    text = str(sk.report(lambda a, b: a.T @ b.astype(C64), device="cpu")(spec(LONG, 5, dtype=C64), integers(LONG, 3)))
    assert "takes in a cast" in text

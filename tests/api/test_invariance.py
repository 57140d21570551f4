"""With batch_invariant, an element's bits depend on its row and its column, and on nothing around them."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    MIXED,
    ON_GPU,
    assert_close,
    assert_reads_in_place,
    assert_same_bits,
    lowered_for,
    normal,
    output_of,
    run,
    spec,
    start_python,
    wide,
)

import jax_splitk as sk

INVARIANT = sk.Config(batch_invariant=True)
ROWS = (1, 2, 7, 16, 33, 128, 257, 1000, 4096) if ON_GPU else (1, 2, 7, 33, 130)
K, N = (4133, 264) if ON_GPU else (2085, 24)
TYPES = [(F16, F16, None), (BF16, BF16, None), (F32, F32, None), (F32, F32, "highest"), (BF16, F32, "highest")]
TYPES += [(F64, F64, None), *((a, b, None) for a, b in MIXED)]


def windows():
    """Runs of rows, of every length in ROWS, at assorted offsets."""
    return [slice(start, start + m) for m in ROWS for start in [(ROWS[-1] - m) * 5 // 7]]


@pytest.mark.parametrize(("a_type", "b_type", "precision"), TYPES, ids=str)
@pytest.mark.parametrize("k", [K, K // 64 * 64], ids=["odd K", "aligned K"])
def test_any_rows_anywhere_on_either_side(a_type, b_type, precision, k):
    result = F64 if a_type == F64 else F32
    gemm = functools.partial(sk.gemm, precision=precision, preferred_element_type=result, config=INVARIANT)
    with jax.enable_x64(a_type == F64):
        a, b = normal(ROWS[-1], k, dtype=a_type), normal(k, N, dtype=b_type)
        parts = [a[window] for window in windows()]
        as_m, as_n = run(
            lambda b, parts: ([gemm(x, b) for x in parts], [gemm(b, x, trans_a=True, trans_b=True) for x in parts]),
            b,
            parts,
        )
    whole = np.asarray(as_m[-1])
    assert_close(whole[:8], (wide(a[:8]) @ wide(b)).astype(result), 2e-3)
    for window, rows, columns in zip(windows(), as_m, as_n, strict=True):
        assert_same_bits(rows, whole[window])
        assert_same_bits(np.asarray(columns).T, whole[window])


@pytest.mark.parametrize(("dtype", "precision"), [(BF16, None), (F16, None), (F32, None), (F32, "highest")], ids=str)
def test_every_function_layout_and_vmap(dtype, precision):
    options = {"precision": precision, "preferred_element_type": F32}
    matmul = functools.partial(sk.matmul, config=INVARIANT, **options)

    def ways(a, b, a_t, b_t, many_b):
        return [
            matmul(a, b),
            matmul(a_t.T, b_t.T),
            jnp.stack([matmul(a, b[:, column]) for column in (0, 1, 2)], axis=1),
            sk.gemm(a_t, b, trans_a=True, trans_out=True, config=INVARIANT, **options).T,
            sk.dot_general(b_t, a_t, ((1, 0), ((), ())), config=INVARIANT, **options).T,
            sk.einsum("xmk,nk->xmn", a.reshape(2, 3, K), b_t, config=INVARIANT, **options).reshape(6, N),
            sk.rewrite(functools.partial(jnp.dot, **options), config=INVARIANT)(a, b),
            jax.vmap(matmul, (0, None))(a, b),
            jax.vmap(matmul)(a, many_b),
            jax.vmap(jax.vmap(matmul, (None, 1)), (1, None))(a_t, b),
            jax.vmap(matmul, (1, 2))(a_t, jnp.moveaxis(many_b, 0, 2) * 1),
        ]

    a, b = normal(6, K, dtype=dtype), normal(K, N, dtype=dtype)
    first, *others = map(np.asarray, run(ways, a, b, a.T.copy(), b.T.copy(), np.stack([b] * 6)))
    for other in others:
        assert_same_bits(other, first[:, : other.shape[1]])
    assert_same_bits(matmul(a[:1], b), first[:1])


def test_several_summed_axes_in_any_layout():
    def ways(a, b, a_swapped, b_swapped):
        einsum = functools.partial(sk.einsum, config=INVARIANT)
        return einsum("mkl,kln->mn", a, b), einsum("mlk,lkn->mn", a_swapped, b_swapped), einsum("mlk,kln", a_swapped, b)

    a, b = normal(3, 20, 50), normal(20, 50, 40)
    first, *others = run(ways, a, b, a.swapaxes(1, 2).copy(), b.swapaxes(0, 1).copy())
    for other in others:
        assert_same_bits(other, first)


def test_einsum_keeps_one_order_of_contraction():
    function = functools.partial(sk.einsum, "mk,kl,ln->mn", config=INVARIANT)
    a, b, c = normal(300, 40), normal(40, 40, seed=1), normal(40, 40, seed=2)
    assert_same_bits(run(function, a[:1], b, c), np.asarray(run(function, a, b, c))[:1])


def test_a_conversion_gives_the_same_bits_inside_jit_and_outside():
    x, w = normal(4, K, dtype=BF16), normal(K, N, dtype=I8)

    def function(x, w):
        return sk.matmul(x.astype(F32), w.astype(BF16).astype(F32), config=INVARIANT)

    assert_same_bits(run(function, x, w), function(jnp.asarray(x), jnp.asarray(w)))


@pytest.mark.parametrize("narrow", [I8, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("k", [K, K // 64 * 64], ids=["odd K", "aligned K"])
def test_8_bit_weights_are_read_as_they_are_with_the_bits_of_widened_ones(narrow, dtype, k):
    matmul = functools.partial(sk.matmul, preferred_element_type=F32, config=INVARIANT)

    def ways(x, w, w_t):
        w, w_t = w.astype(dtype), w_t.astype(dtype)
        return matmul(x, w), matmul(x[:1], w), matmul(x[:9], w_t.T), matmul(w_t, x.T).T

    x, w = normal(130, k, dtype=dtype), normal(k, N + 8, dtype=narrow)
    assert_reads_in_place(lambda x, w: matmul(x, w.astype(dtype)), x, w)
    widened = np.asarray(matmul(x, w.astype(dtype)))
    for result in run(ways, x, w, w.T.copy(), calls=4):
        assert_same_bits(result, widened[: len(result)])


@pytest.mark.parametrize(
    ("narrow", "dtype", "read"), [(I8, BF16, "i8 bf16"), (E4M3, BF16, "f8E4M3FN bf16"), (BF16, F32, "f32 f32")]
)
def test_a_conversion_that_decides_the_instruction_is_carried_out(narrow, dtype, read):
    def function(a, b):
        return sk.matmul(a.astype(dtype), b.astype(dtype), config=INVARIANT)

    text = lowered_for("cuda", function, spec(64, K, dtype=narrow), spec(K, 8, dtype=narrow))
    a, b = read.split()
    assert f"(tensor<64x{K}x{a}>, tensor<{K}x8x{b}>) -> (" in text


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_the_epilogue(activation):
    def gemm(a, c):
        epilogue = {"alpha": scales, "beta": 0.3, "bias": bias, "activation": activation}
        return sk.gemm(a, b, c, preferred_element_type=F32, config=INVARIANT, **epilogue)

    def ways(a, c):
        differentiated = jax.jvp(gemm, (a, c), (a, c))[0]
        return gemm(a, c), differentiated, gemm(a[:1], c[:1]), jax.vmap(gemm, (None, 0))(a, jnp.stack([c, c]))[1]

    b, scales, bias = normal(K, N, dtype=I8), normal(N) / 2000, normal(N, seed=1)
    first, *others = map(np.asarray, run(ways, normal(33, K, dtype=BF16), normal(33, N)))
    for other in others:
        assert_same_bits(other, first[: len(other)])


def test_input_gradients():
    w = normal(N, K)
    gradient = jax.grad(lambda x, g: (sk.matmul(x, w, config=INVARIANT) * g).sum())
    x, g = normal(33, N), normal(33, K)
    assert_same_bits(run(gradient, x[5:6], g[5:6]), np.asarray(run(gradient, x, g))[5:6])


def test_across_processes():
    code = """
        import hashlib, sys, numpy as np, jax_splitk as sk
        from helpers import BF16, F32, normal

        k, n = map(int, sys.argv[1:])
        a, b = normal(33, k, dtype=BF16), normal(k, n, dtype=BF16)
        invariant = sk.matmul(a[:3], b, preferred_element_type=F32, config=sk.Config(batch_invariant=True))
        ordinary = sk.matmul(a, b, preferred_element_type=F32, config=sk.Config(fallback=False))
        print(*(hashlib.sha256(np.asarray(x)).hexdigest() for x in (invariant, ordinary)))
    """
    process = start_python(code, K, N)
    matmul = functools.partial(
        sk.matmul, normal(33, K, dtype=BF16), normal(K, N, dtype=BF16), preferred_element_type=F32
    )
    results = np.asarray(matmul(config=INVARIANT))[:3], np.asarray(matmul(config=sk.Config(fallback=False)))
    assert output_of(process) == [" ".join(hashlib.sha256(x).hexdigest() for x in results)]

"""matmul, dot_general and einsum behave as JAX's own do, and copy nothing that a view can express."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    KERNELS,
    LONG,
    MIXED,
    ON_GPU,
    assert_close,
    assert_equal,
    assert_reads_in_place,
    count_calls,
    import_nnx,
    integers,
    lowered_for,
    normal,
    reference,
    run,
    spec,
    wide,
)
from jax import lax

import jax_splitk as sk

matmul = functools.partial(sk.matmul, config=KERNELS)
einsum = functools.partial(sk.einsum, config=KERNELS)
dot_general = functools.partial(sk.dot_general, config=KERNELS)
PLAIN = (((1,), (0,)), ((), ()))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((70,), (70,)),
        ((70,), (70, 3)),
        ((5, 70), (70,)),
        ((2, 5, 70), (70, 3)),
        ((5, 70), (2, 70, 3)),
        ((70,), (2, 70, 3)),
        ((2, 1, 5, 70), (4, 70, 3)),
        ((1, 2, 5, 70), (1, 2, 70, 3)),
        ((5, 0), (0, 3)),
    ],
)
def test_matmul_broadcasts_in_one_call(a, b):
    a, b = integers(*a), integers(*b, seed=1)
    assert_equal(run(matmul, a, b, calls=1), a @ b)
    assert_equal(matmul(a, b), a @ b)


@pytest.mark.parametrize(("a", "b"), [*MIXED, (F16, BF16), (F16, F32), (F32, I8), (I32, F32), (np.dtype(bool),) * 2])
def test_each_function_keeps_its_own_promotion(a, b):
    def outcome(function):
        try:
            return jax.eval_shape(function, spec(2, 3, dtype=a), spec(3, 4, dtype=b))
        except (TypeError, ValueError) as error:
            return type(error)

    assert outcome(sk.matmul) == outcome(jnp.matmul)
    assert outcome(lambda a, b: sk.dot_general(a, b, PLAIN)) == outcome(lambda a, b: lax.dot_general(a, b, PLAIN))
    assert outcome(lambda a, b: sk.einsum("ij,jk", a, b)) == outcome(lambda a, b: jnp.einsum("ij,jk", a, b))


def test_weak_types():
    weak, strong = jnp.broadcast_to(2.0, (3, 3)), jnp.ones((3, 3), BF16)
    for a, b in [(weak, weak), (weak, strong)]:
        assert jax.typeof(matmul(a, b)) == jax.typeof(jnp.matmul(a, b))
        assert jax.typeof(einsum("ij,jk", a, b)) == jax.typeof(jnp.einsum("ij,jk", a, b))
        assert jax.typeof(dot_general(a, b, PLAIN)) == jax.typeof(lax.dot_general(a, b, PLAIN))
    assert jax.typeof(dot_general(2.0, 3.0, (((), ()), ((), ())))) == jax.typeof(2.0)


def test_strict_promotion():
    a, b = integers(4, 70, dtype=BF16), integers(70, 3, dtype=I8)
    gradients = []
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        with pytest.raises(ValueError, match="promotion"):
            matmul(a, b)
        for config in (None, KERNELS):
            gemm = functools.partial(sk.gemm, bias=integers(3), activation="gelu", config=config)
            gradient = jax.grad(lambda a, s, gemm=gemm: gemm(a, b, alpha=s).sum(), (0, 1))
            gradients.append((run if config else reference)(gradient, a, integers(3)))
    assert [x.dtype for x in gradients[0]] == [BF16, F32]
    assert_close(*gradients, 2**-7)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("btd,dh->bth", [(2, 3, 70), (70, 4)]),
        ("btnh,nhd->dbt", [(2, 3, 5, 14), (5, 14, 4)]),
        ("bhqk,bkhd->bqhd", [(2, 3, 4, 70), (2, 70, 3, 5)]),
        ("...k,...k", [(2, 3, 70), (3, 70)]),
        ("ij,jk,kl->li", [(3, 70), (70, 4), (4, 5)]),
        ("iij,jk->k", [(3, 3, 70), (70, 4)]),
        ("i,j", [(3,), (4,)]),
        ("abcdefghk,hgfedcbak->abcdefgh", [(2,) * 8 + (5,)] * 2),  # More batch axes than a call has.
    ],
)
def test_einsum(subscripts, shapes):
    operands = [integers(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_equal(run(functools.partial(einsum, subscripts), *operands), np.einsum(subscripts, *operands))


def test_einsum_takes_lists_of_axes_and_paths():
    a, b, c = integers(3, 70), integers(70, 4), integers(4, 2)
    assert_equal(run(lambda a, b: einsum(a, [0, 1], b, [1, 2], [2, 0]), a, b, calls=1), (a @ b).T)
    assert_equal(run(lambda a, b: einsum(a, [..., 1], b, [1, 2]), a, b, calls=1), a @ b)
    for path, between in [([(1, 2), (0, 1)], "70x2"), ([(0, 1), (0, 1)], "3x4")]:
        chain = functools.partial(einsum, "ij,jk,kl", optimize=path, precision="highest")
        assert_equal(run(chain, a, b, c, calls=2), a @ b @ c)
        first = lowered_for("cpu", chain, a, b, c).split("custom_call @jax_splitk")[1].splitlines()[0]
        assert sorted(re.search(r"-> \(tensor<(\w+)xf32", first)[1].split("x")) == sorted(between.split("x"))


def test_it_serves_as_the_dot_of_jnp_einsum():
    a, b = integers(LONG, 3), integers(LONG, 4)
    assert_equal(run(functools.partial(jnp.einsum, "ji,jk->ki", _dot_general=sk.dot_general), a, b), b.T @ a)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, w: sk.matmul(x.T, w), (spec(LONG, 8), spec(LONG, 16))),
        (lambda x, w: sk.matmul(x, w.mT), (spec(3, 8, LONG), spec(3, 16, LONG))),
        (lambda x, w: sk.matmul(x, w.astype(BF16)), (spec(8, LONG, dtype=BF16), spec(LONG, 16, dtype=I8))),
        (lambda x, w: sk.gemm(x, w.T.astype(F16)), (spec(12, LONG, dtype=F16), spec(16, LONG, dtype=E4M3))),
        (lambda x, w: sk.matmul(x.astype(F32), w.astype(F32)), (spec(8, LONG, dtype=F16), spec(LONG, 4, dtype=F16))),
        (lambda x, w: sk.matmul(x.astype(I32), w.astype(I32)), (spec(8, LONG, dtype=I8), spec(LONG, 4, dtype=I8))),
        (lambda x, w: sk.einsum("btd,bth->dh", x, w), (spec(4, LONG, 8), spec(4, LONG, 16))),
        (lambda x, w: sk.einsum("bhqk,bkhd->bqhd", x, w), (spec(2, 3, 4, LONG), spec(2, LONG, 3, 16))),
        (lambda x, w: sk.einsum("td,ndh->tnh", x, w), (spec(8, LONG), spec(4, LONG, 16))),
        (lambda x, w: sk.dot_general(x, w, (([2, 1], [1, 0]), ([], []))), (spec(8, 4, LONG), spec(4, LONG, 16))),
        (sk.rewrite(lambda x, w: x.T @ w.astype(BF16)), (spec(LONG, 8, dtype=BF16), spec(LONG, 16, dtype=I8))),
    ],
)
def test_views_and_widenings_are_not_copied(function, args):
    assert count_calls(assert_reads_in_place(function, *args)) == 1


def test_absorbed_operands_give_the_same_values():
    x, w = integers(LONG, 5, dtype=BF16), integers(7, LONG, dtype=I8)
    result = run(lambda x, w: sk.matmul(x.T.astype(F32), w.astype(BF16).T.astype(F32), config=KERNELS), x, w)
    assert_equal(result, wide(x).T @ wide(w).T)


def test_a_narrowing_conversion_still_rounds():
    x = np.full((1, LONG), 1 + 2**-10, F32)
    matmul = functools.partial(sk.matmul, preferred_element_type=F32, config=KERNELS)
    assert run(lambda x: matmul(x.astype(BF16), x.T.astype(BF16)), x) == LONG


@pytest.mark.parametrize("function", [lambda x: sk.matmul(x.mT, x), lambda x: sk.gemm(x, x, trans_a=True)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_one_array_twice_is_read_once(function, batch):
    x = normal(*batch, LONG, 37)
    assert "symmetric = true" in assert_reads_in_place(function, x)
    result = run(function, x)
    assert_equal(result, result.mT)
    x = integers(*x.shape)  # The diagonal is so much larger than the rest that a tolerance would hide an error.
    assert_equal(run(function, x), np.swapaxes(x, -1, -2) @ x)


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ijk,jil->kl", "ijk,ilj->kl", "ijk,ljm->iklm", "ijk,ilm->mjlk"])
def test_one_array_twice_need_not_be_symmetric(subscripts):
    x = integers(*[6] * subscripts.index(","))
    assert_equal(run(lambda x: einsum(subscripts, x, x), x), np.einsum(subscripts, x, x))


def test_precision():
    def flags(precision):
        text = lowered_for("cuda", lambda x, w: sk.matmul(x, w, precision=precision), spec(8, LONG), spec(LONG, 8))
        return "xla" if not count_calls(text) else "highest" if "highest = true" in text else "tf32"

    assert {flags(p) for p in (None, "default", "high", "TF32_TF32_F32", lax.DotAlgorithmPreset.DEFAULT)} == {"tf32"}
    assert {flags(p) for p in ("highest", "float32", "F32_F32_F32", ["default", "highest"])} == {"highest"}
    assert {flags(p) for p in ("BF16_BF16_F32_X3", "TF32_TF32_F32_X3", "BF16_BF16_F32")} == {"xla"}
    with jax.default_matmul_precision("highest"):
        assert (flags(None), flags("default")) == ("highest", "tf32")


def test_precision_decides_the_rounding():
    a, b = np.full((2, 256), 1 + 2**-12, F32), np.ones((256, 64), F32)
    assert run(functools.partial(matmul, precision="highest"), a, b)[0, 0] == 256 + 2**-4
    assert run(functools.partial(matmul, precision="BF16_BF16_F32"), a, b)[0, 0] == 256
    assert ON_GPU or run(matmul, a, b)[0, 0] == 256 + 2**-4


def test_a_wide_result_is_summed_wide():
    with jax.enable_x64(True):
        a, b = normal(3, 500), normal(500, 4)
        assert_close(run(functools.partial(matmul, preferred_element_type=F64), a, b), wide(a) @ wide(b), 1e-14)
    a = np.full((1, 2**18), -128, I8)  # Its square overflows an int32.
    assert run(lambda a: matmul(a, a.T, preferred_element_type=F32), a) == 2.0**32


def test_types_without_a_kernel_go_to_xla():
    for dtype in (np.int16, I32):
        a, b = integers(2, LONG, dtype=dtype), integers(LONG, 3, dtype=dtype)
        for function in (sk.matmul, sk.gemm):
            assert_close(reference(function, a, b), a @ b, 0)
            assert count_calls(lowered_for("cuda", function, a, b)) == 0


def test_flax_layers():
    linen, nnx = pytest.importorskip("flax.linen"), import_nnx()
    x = normal(2, 3, 70)
    layer = linen.DenseGeneral((4, 5), axis=(1, 2), precision="highest", dot_general=dot_general)
    variables = layer.init(jax.random.key(0), x)
    assert_close(run(layer.apply, variables, x), reference(layer.clone(dot_general=None).apply, variables, x))

    def gradient(dot_general):
        layer = nnx.Linear(70, 4, precision="highest", dot_general=dot_general, rngs=nnx.Rngs(0))
        return jax.tree.leaves(jax.grad(lambda layer: (layer(x) ** 2).sum())(layer))

    assert_close(run(lambda: gradient(dot_general)), reference(lambda: gradient(lax.dot_general)))

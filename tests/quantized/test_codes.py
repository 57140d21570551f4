"""The kernels read the arrays that a `Quantized` holds, however the product is written."""

import functools
import itertools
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
    I8,
    KERNELS,
    assert_equal,
    assert_reads_in_place,
    assert_same_bits,
    integers,
    lowered_for,
    normal,
    operands_on_cpu,
    run,
    slow_after,
    spec,
    wide,
)
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding
from quantized_helpers import CODES, E8M0, I4, U4, exact, small

import jax_splitk as sk

OPTIONS = {"config": KERNELS, "preferred_element_type": F32}
matmul = functools.partial(sk.matmul, **OPTIONS)
X, (W, DENSE) = integers(4, 256, dtype=BF16), small((32, 256), (1, 64))
SCALED = "a b b_scales b_zeros"
P = jax.P


def arguments_of_calls(platform, function, *args):
    return re.findall(r"custom_call @jax_splitk\w+\((.*?)\)", lowered_for(platform, function, *args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: matmul(x, w.T),
        lambda x, w: matmul(w, x.T),
        lambda x, w: sk.einsum("mk,nk->nm", x, w, **OPTIONS),
        lambda x, w: sk.gemm(x, w, trans_b=True, activation="silu", **OPTIONS),
    ],
)
def test_nothing_is_copied(function):
    (arguments,) = arguments_of_calls("cpu", function, X, W)
    assert sorted(arguments.split(", ")) == ["%arg0", "%arg1", "%arg2", "%arg3"]


def test_the_gradient_for_the_activations_reads_the_codes():
    gradient = jax.grad(lambda x, w: (sk.matmul(x, w.T, config=KERNELS) ** 2).sum())
    assert operands_on_cpu(gradient, X, W) == [SCALED] * 2


def test_reordered_columns_move_the_activations():
    w, dense = small((32, 256), (1, 64), reordered=True)
    assert operands_on_cpu(lambda x, w: matmul(x, w.T), X, w) == [SCALED]
    assert_equal(run(lambda x, w: matmul(x, w.T), X, w), wide(X) @ dense.T)


@pytest.mark.parametrize("qtype", [I8, E4M3])
def test_a_scale_for_each_row_of_bytes_is_an_epilogue(qtype):
    w = sk.Quantized(integers(32, 256, dtype=qtype), integers(32, 1, dtype=F16), dtype=F16)
    assert operands_on_cpu(lambda x, w: matmul(x, w.T), X.astype(F16), w) == ["v1"]
    assert_reads_in_place(lambda x, w: matmul(x, w.T), X.astype(F16), w)
    assert_equal(run(lambda x, w: matmul(x, w.T), X.astype(F16), w), wide(X) @ (wide(w.values) * wide(w.scales)).T)


@pytest.mark.parametrize(
    ("subscripts", "shape", "block", "reads_codes"),
    [
        ("mk,khd->mhd", (128, 4, 16), (32, 1, 1), True),
        ("mk,khd->mhd", (128, 4, 16), (32, 1, 16), True),
        ("mk,khd->mhd", (128, 5, 16), (32, 2, 16), True),
        ("mk,khd->mhd", (128, 4, 16), (32, 2, 1), False),
        ("mk,khd->mhd", (128, 4, 16), (32, 1, 5), False),
        ("mhd,hdn->mn", (4, 64, 16), (1, 32, 1), True),
        ("mdh,hdn->mn", (4, 64, 16), (1, 64, 16), True),
        ("bmk,bnk->bmn", (3, 16, 128), (3, 1, 32), True),
        ("bmk,bnk->bmn", (4, 16, 128), (2, 1, 32), False),
        ("mk,bnk->mn", (3, 16, 128), (1, 1, 32), False),
    ],
)
def test_several_axes(subscripts, shape, block, reads_codes):
    (w, dense), (left, right) = small(shape, block), subscripts.split("->")[0].split(",")
    x = integers(*(dict(zip(right, shape, strict=True)).get(label, 2) for label in left), dtype=BF16)
    function = functools.partial(sk.einsum, subscripts, **OPTIONS)
    assert operands_on_cpu(function, x, w) == [SCALED if reads_codes else "v1"]
    assert_equal(run(function, x, w), np.einsum(subscripts, wide(x), dense))


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
def test_drawn_formats(seed):
    rng, arguments, expected = np.random.default_rng(seed), [], []
    for qtype in CODES:
        m, n, k = (rng.choice(sizes) for sizes in ([1, 5], [1, 7, 48], [1, 45, 256]))
        block, dtype = (rng.choice([1, 1, 4, 128]), rng.choice([1, 7, 32, 256])), rng.choice([BF16, F16, F32])
        counts = [-(-size // step) for size, step in zip((n, k), block, strict=True)]
        values = rng.integers(0, 5, (n, k)).astype(F32).astype(qtype)
        scales = np.exp2(rng.integers(-1, 2, counts)).astype(rng.choice([dtype, F32, E8M0, jnp.float8_e4m3fnuz]))
        zeros = [None, *(rng.integers(0, 4, counts).astype(x) for x in (U4, np.int16, np.int32, dtype))][
            rng.integers(5)
        ]
        x = integers(m, k, dtype=rng.choice([dtype, dtype, F32]))
        arguments.append((x, sk.Quantized(values, scales, zeros, block=block, dtype=dtype)))
        expected.append(wide(x) @ exact(values, scales, zeros, block).T)
    assert_equal(run(lambda pairs: [matmul(x, w.T) for x, w in pairs], arguments), expected)


def test_invariant_bits_are_those_of_widening_first():
    x, w = normal(40, 2048, dtype=BF16), sk.quantize(normal(32, 2048, dtype=BF16), U4, block=(1, 128), symmetric=False)
    invariant = functools.partial(sk.matmul, preferred_element_type=F32, config=sk.Config(batch_invariant=True))
    expected = invariant(x, w.dequantize().T)
    for rows in (1, 40):
        assert_same_bits(run(lambda x, w: invariant(x, w.T), x[:rows], w), expected[:rows])


def test_vmap_over_the_scales_alone():
    def product(scales):
        return matmul(X, sk.Quantized(W.values, scales, W.zeros).T)

    assert_equal(
        run(jax.vmap(product), jnp.stack([W.scales, 2 * W.scales])), np.stack([wide(X) @ DENSE.T * i for i in (1, 2)])
    )


def test_jet():
    def series(x, scales):
        function = lambda x, scales: matmul(x, sk.Quantized(W.values, scales, W.zeros, dtype=F32).T)  # noqa: E731
        return jet.jet(function, (x, scales), ([x, 0 * x], [scales, 0 * scales]), factorial_scaled=False)

    product = wide(X) @ DENSE.T
    assert_equal(run(series, X.astype(F32), W.scales.astype(F32)), (product, [2 * product, product]))


@pytest.mark.parametrize(
    ("along", "axis_type", "k"),
    [*itertools.product(("n", "k"), (AxisType.Auto, AxisType.Explicit), [256]), ("k", AxisType.Explicit, 160)],
)
def test_each_device_reads_its_own_codes(along, axis_type, k):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    (w, dense), x = small((32, k), (1, 64)), integers(4, k, dtype=BF16)
    codes, rows, out = (P("x"), P(), P(None, "x")) if along == "n" else (P(None, "x"), P(None, "x"), P())
    tables = codes if k == 256 else P()
    with jax.set_mesh(mesh):
        args = jax.device_put((x, w), (rows, jax.tree.unflatten(jax.tree.structure(w), [codes, tables, tables])))
        sharding = out if axis_type == AxisType.Explicit else None
        program = jax.jit(lambda x, w: matmul(x, w.T, out_sharding=sharding), out_shardings=out)
        assert_equal(program(*args), wide(x) @ dense.T)
        text = program.lower(*args).compile().as_text()
    assert "b_scales" in text
    assert "all-gather" not in text


def test_shards_of_k_may_be_uneven():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    (w, dense), x = small((8, 150), (1, 32)), integers(4, 150, dtype=BF16)

    def product(x, w):
        x, values = (jax.lax.with_sharding_constraint(y, NamedSharding(mesh, P(None, "x"))) for y in (x, w.values))
        return matmul(x, sk.Quantized(values, w.scales, w.zeros, block=(1, 32)).T)

    program = jax.jit(product).lower(*jax.device_put((x, w), NamedSharding(mesh, P()))).compile()
    assert "all-reduce" in program.as_text()
    assert_equal(program(x, w), wide(x) @ dense.T)


@pytest.mark.parametrize("platform", ["cpu", "H100"])
def test_the_default_config_takes_decoding_and_leaves_prefill(platform):
    w = sk.Quantized(spec(4096, 4096, dtype=I4), spec(4096, 32, dtype=BF16))
    decoding, prefill = (sk.plan(spec(m, 4096, dtype=BF16), w, trans_b=True, device=platform) for m in (8, 2048))
    assert "takes in block scales" in decoding.reason
    assert decoding.kernel != "xla" == prefill.kernel


def test_beside_the_gradient_for_the_scales_that_for_the_activations_reads_the_codes():
    def loss(x, scales):
        return sk.matmul(x, sk.Quantized(W.values, scales, W.zeros).T, config=KERNELS).sum()

    gradients = jax.grad(loss, (0, 1))
    assert sorted(operands_on_cpu(gradients, X, W.scales)) == [SCALED, "v1"]
    assert_equal(run(gradients, X, W.scales)[0], (np.ones((4, 32)) @ DENSE).astype(BF16))


def test_of_two_the_invariant_mode_reads_the_right_one_at_any_batch():
    def product(x):
        return sk.matmul(x, W.T, config=sk.Config(batch_invariant=True))

    assert [operands_on_cpu(product, small((m, 256), (1, 64))[0]) for m in (4, 64)] == [[SCALED]] * 2

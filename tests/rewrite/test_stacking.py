"""Products of one activation by several weights become one call."""

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    I8,
    KERNELS,
    assert_equal,
    assert_same_bits,
    count_calls,
    integers,
    lowered_for,
    normal,
    run,
    spec,
    wide,
)
from jax.sharding import AxisType, NamedSharding
from quantized_helpers import I4, small

import jax_splitk as sk

WIDTHS, K = (256, 64, 64), 1024
X = integers(2, 3, K, dtype=BF16)


def project(x, weights):
    return [jnp.matmul(x, w.T, preferred_element_type=F32) for w in weights]


def with_scales(x, weights):
    return project(x, [w.dequantize() for w in weights])


def plain(k=K):
    return [integers(n, k, dtype=BF16, seed=i) for i, n in enumerate(WIDTHS)]


FORMS = {
    "stored by rows": (project, lambda w: w),
    "stored by columns": (lambda x, weights: project(x, [w.T for w in weights]), lambda w: w.T),
    "on the left": (
        lambda x, weights: [
            jnp.einsum("nk,btk->nbt", w, x, preferred_element_type=F32).transpose(1, 2, 0) for w in weights
        ],
        lambda w: w,
    ),
    "with heads": (
        lambda x, weights: [
            jnp.einsum("btk,khd->bthd", x, w, preferred_element_type=F32).reshape(2, 3, -1) for w in weights
        ],
        lambda w: w.T.reshape(K, -1, 16),
    ),
    "bytes": (lambda x, weights: project(x, [w.astype(BF16) for w in weights]), lambda w: w.astype(I8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_call_reads_the_weights_where_they_are(form):
    function, stored = FORMS[form]
    weights, ours = list(map(stored, plain())), sk.rewrite(function, KERNELS)
    assert_equal(run(ours, X, weights, calls=1), [wide(X) @ wide(w).T for w in plain()])
    text = lowered_for("cuda", ours, X, weights)
    assert count_calls(text) == 1
    assert "stablehlo.concatenate" not in text


def test_codes_and_their_scales():
    weights, dense = zip(*(small((n, K), (1, 128)) for n in (256, 128, 64)), strict=True)
    assert_equal(run(sk.rewrite(with_scales, KERNELS), X, weights, calls=1), [wide(X) @ w.T for w in dense])


@pytest.mark.slow
@pytest.mark.skipif(not emulator.AVAILABLE, reason="needs the emulator")
def test_on_the_emulated_gpu():
    weights, dense = zip(*(small((n, K), (1, 128)) for n in (256, 128, 64)), strict=True)
    assert_equal(emulator.H100.jit(sk.rewrite(with_scales, KERNELS))(X, weights), [wide(X) @ w.T for w in dense])


def test_a_scale_for_each_output_is_applied_afterwards():
    weights = [sk.Quantized(w.astype(I8), integers(len(w), 1, dtype=BF16)) for w in plain()]
    expected = [wide(X) @ wide(w.dequantize()).T for w in weights]
    assert_equal(run(sk.rewrite(with_scales, KERNELS), X, weights, calls=1), expected)


def test_what_differs_is_not_stacked():
    def function(x, y, weights, odd):
        return project(x, weights[:1]), project(y, weights[1:2]), project(x, [odd]), project(x[..., ::-1], weights[2:])

    run(sk.rewrite(function, KERNELS), X, X + 1, plain(), integers(100, K, dtype=BF16), calls=4)


def test_two_orders_of_the_rows_are_two_factors():
    def function(x, v, w):
        return jnp.einsum("mk,nk->mn", x, v, preferred_element_type=F32), jnp.einsum(
            "km,nk->mn", x, w, preferred_element_type=F32
        )

    x, v, w = integers(64, 64, dtype=BF16), integers(128, 64, dtype=BF16), integers(128, 64, dtype=BF16, seed=1)
    assert_equal(run(sk.rewrite(function, KERNELS), x, v, w, calls=2), (wide(x) @ wide(v).T, wide(x).T @ wide(w).T))


def test_derivatives_and_vmap():
    def gradient(function):
        return jax.grad(lambda x, weights: sum((y * y).sum() for y in jax.vmap(function, (0, None))(x, weights)), 1)

    x, weights = X[..., :64], plain(64)
    assert_equal(run(gradient(sk.rewrite(project, KERNELS)), x, weights), jax.jit(gradient(project))(x, weights))


def test_invariant_bits_do_not_depend_on_it():
    x, weights = normal(200, K, dtype=BF16), [normal(n, K, dtype=BF16, seed=i) for i, n in enumerate(WIDTHS)]
    ours = sk.rewrite(project, sk.Config(batch_invariant=True))
    for few, many in zip(run(ours, x[:2], weights, calls=1), run(ours, x, weights, calls=3), strict=True):
        assert_same_bits(few, many[:2])


def test_sharded_weights_are_not_gathered():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    weights = jax.device_put(plain(), NamedSharding(mesh, jax.P("x")))
    program = jax.jit(sk.rewrite(project, KERNELS)).lower(X, weights).compile()
    assert "all-gather" not in program.as_text()
    assert_equal(program(X, weights), [wide(X) @ wide(w).T for w in plain()])


@pytest.mark.parametrize(("dtype", "kernel"), [(BF16, "wgmma"), (I4, "tma_mma")])
def test_the_report_for_an_attention_layer(dtype, kernel):
    x, weights = spec(16, 4096, dtype=BF16), [spec(n, 4096, dtype=dtype) for n in (4096, 1024, 1024)]
    if dtype == I4:
        weights = [sk.Quantized(w, spec(w.shape[0], 32, dtype=BF16)) for w in weights]
    report = sk.report(with_scales if dtype == I4 else project, device="H100")(x, weights)
    assert [(entry.plan.kernel, entry.reason[:25]) for entry in report] == [(kernel, "3 products share one call")] * 3
    assert np.all([1024 % entry.plan.tile[1] == 0 for entry in report])

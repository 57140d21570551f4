"""Products of one activation by several weights become one call."""

import functools
import itertools
import re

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
    assert_close,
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
from jax import lax
from jax.experimental import checkify, jet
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


def test_a_scale_for_each_output():
    weights = [sk.Quantized(w.astype(I8), integers(len(w), 1, dtype=BF16)) for w in plain()]
    expected = [wide(X) @ wide(w.dequantize()).T for w in weights]
    assert_equal(run(sk.rewrite(with_scales, KERNELS), X, weights, calls=1), expected)


def test_each_product_has_its_own_epilogue():
    def function(x, weights, scales, bias):
        q, k, v = project(x, weights)
        return q * scales + 1, jax.nn.relu(k + bias), v

    args = X, plain(), integers(WIDTHS[0]), integers(WIDTHS[1])
    ours = sk.rewrite(function, KERNELS)
    assert_equal(run(ours, *args, calls=1), jax.jit(function)(*args))
    assert not re.search("stablehlo.(add|multiply|maximum|slice)", lowered_for("cuda", ours, *args))


def test_a_scan_slices_the_weights_and_stacks_each_result():
    def function(xs, layers):
        return lax.scan(lambda _, step: (None, [step[0] @ w.T for w in step[1]]), None, (xs, layers))[1]

    layers = [jnp.stack([w, -w]) for w in plain()]
    expected = [np.stack([wide(X[0]) @ wide(w).T, -wide(X[1]) @ wide(w).T]).astype(BF16) for w in plain()]
    assert_equal(run(sk.rewrite(function, KERNELS), X, layers, calls=1), expected)


def test_an_epilogue_does_not_take_a_stack_apart():
    def function(x, weights):
        k, v = project(x, weights[1:])
        return k + v

    assert_equal(run(sk.rewrite(function, KERNELS), X, plain(), calls=1), jax.jit(function)(X, plain()))


def gated(x, weights, scales):
    gate, up = project(x, weights)
    return jax.nn.relu(gate * scales) * (up * scales + 1)


def gate_first(x, weights, scales):
    up, gate = project(x, weights)
    return up * jax.nn.relu(gate + scales)


def with_the_gate(x, weights, scales):
    gate, up = project(x, weights)
    return (opened := jax.nn.relu(gate)) * up, opened


PAIR, SCALES = plain(64)[1:], integers(64)


@pytest.mark.parametrize("rows", [X[..., :64], X[0, :1, :64], X[0, 0, :64]], ids=["batch", "row", "vector"])
@pytest.mark.parametrize("function", [gated, gate_first, with_the_gate])
def test_a_gate_is_part_of_the_call(function, rows):
    ours, args = sk.rewrite(function, KERNELS), (rows, PAIR, SCALES)
    assert_equal(run(ours, *args, calls=1), jax.jit(function)(*args))
    assert_equal(ours(*args), function(*args))
    text = lowered_for("cuda", ours, *args)
    assert "gated = true" in text and "stablehlo.multiply" not in text


def test_a_gate_whose_axes_are_in_another_order():
    def function(x, gate, up):
        multiply = functools.partial(jnp.einsum, preferred_element_type=F32)
        return multiply("mk,abk->mab", x, gate) * multiply("mk,abk->mba", x, up)

    args = X[0, :, :64], *(w.reshape(8, 8, 64) for w in PAIR)
    assert_equal(run(sk.rewrite(function, KERNELS), *args), jax.jit(function)(*args))


def in_one_matrix(function, index):
    def of_matrix(w):
        return function(X[..., :64], [w if i == index else other for i, other in enumerate(PAIR)], SCALES)

    return of_matrix


TRANSFORMS = {
    "vmap": lambda f, w: jax.vmap(f)(jnp.stack([w, -w])),
    "jvp": lambda f, w: jax.jvp(f, (w,), (-w,)),
    "grad": lambda f, w: jax.grad(lambda w: f(w).sum())(w),
    "checkpoint": lambda f, w: jax.grad(lambda w: jax.checkpoint(f, policy=sk.dots_saveable)(w).sum())(w),
    "checkify": lambda f, w: checkify.checkify(f, checkify.nan_checks)(w)[1],
}


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_gate_under_a_transform_of_either_matrix(name, index):
    def transformed(function):
        return functools.partial(TRANSFORMS[name], in_one_matrix(function, index))

    ours = run(transformed(sk.rewrite(gate_first, KERNELS)), PAIR[index])
    assert_equal(ours, jax.jit(transformed(gate_first))(PAIR[index]))


def test_a_gated_product_has_taylor_coefficients():
    def expanded(relu, through):
        def function(w):
            up, gate = project(X[..., :64], [w, PAIR[1] * w[0, 0]])
            return up * relu(gate + 0.5)

        return lambda w: jet.jet(through(function), (w,), ([w, -w],))

    ours = run(expanded(jax.nn.relu, lambda f: sk.rewrite(f, KERNELS)), PAIR[0])
    assert_close(ours, expanded(lambda x: jnp.maximum(x, 0), lambda f: f)(PAIR[0]))


def test_a_gated_product_is_linear_in_its_gate():
    def transposed(function):
        return lambda y: jax.linear_transpose(in_one_matrix(function, 0), PAIR[0])(y)

    y = integers(2, 3, 64) % 2
    assert_close(run(transposed(sk.rewrite(gate_first, KERNELS)), y), jax.jit(transposed(gate_first))(y))


def test_a_gate_that_where_holds_back():
    args, asked = (X[..., :64], PAIR, SCALES), itertools.count()
    ours = sk.rewrite(gate_first, KERNELS, where=lambda _: next(asked) % 2)
    assert count_calls(jax.jit(ours).lower(*args).as_text()) == 1
    assert_equal(jax.jit(ours)(*args), gate_first(*args))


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


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gate_on_a_mesh(axis):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    weights = jax.device_put(PAIR, NamedSharding(mesh, jax.P(*[None] * axis, "x")))
    program = jax.jit(sk.rewrite(gated, KERNELS)).lower(X[..., :64], weights, SCALES).compile()
    assert program.as_text().count('custom_call_target="jax_splitk') == 2
    assert_equal(program(X[..., :64], weights, SCALES), gated(X[..., :64], PAIR, SCALES))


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

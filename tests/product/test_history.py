"""Which histories send a product to XLA, and that `report`, `rewrite` and the plain functions agree on them."""

import functools
import time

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
    assert_reads_in_place,
    count_calls,
    integers,
    lowered_for,
    run,
    spec,
)
from jax import lax

import jax_splitk as sk
from jax_splitk._lowering.copies import XLA_MAKES_COPIES

K = 2**18
X, Y, W = spec(K, 32), spec(K, 16), spec(32, 32)


def nested(dot):
    return jax.jit(lambda a, b: dot(a, b))


def transposing(dot):
    return jax.jit(lambda a, b: dot(a.T, b))


def in_a_loop(dot, x, y):
    x = jnp.sin(x)
    return lax.scan(lambda total, _: (total + dot(x.T, y), None), jnp.zeros((32, 16)), length=2)[0]


def beside_another_use(dot, x, y, w):
    z = x @ w
    return z.sum(0), dot(jnp.tanh(z).T, y)


# Whether the last product runs on a kernel, and a function of what multiplies and of arrays of the given types.
CASES = {
    "arguments": (True, lambda dot, x, y: dot(x.T, y), X, Y),
    "arithmetic": (False, lambda dot, x, y: dot(jnp.sin(x).T, y), X, Y),
    "broadcast": (False, lambda dot, v, y: dot(jnp.broadcast_to(v, (32, K)), y), spec(K), Y),
    "pad": (False, lambda dot, x, y: dot(jnp.pad(x, ((0, 0), (0, 4))).T, y), X, Y),
    "stride": (False, lambda dot, x, y: dot(x[::2].T, y[::2]), X, Y),
    "reshaped_transpose": (False, lambda dot, x, y: dot(x.T.reshape(K, 32).T, y), X, Y),
    "short_sum": (False, lambda dot, x, v: dot(x.sum(2).T, v), spec(K, 32, 3), spec(K)),
    "outer_product": (False, lambda dot, u, v, y: dot(u @ v, y), spec(32, 1), spec(1, K), Y),
    "rows_looked_up": (
        XLA_MAKES_COPIES,
        lambda dot, x, i, y: dot(lax.dynamic_slice_in_dim(x, i, K).T, y),
        spec(2 * K, 32),
        spec(dtype=np.int32),
        Y,
    ),
    "small_operand": (True, lambda dot, x, v: dot(x.T, jnp.sin(v)), X, spec(K)),
    "sorted": (True, lambda dot, x, y: dot(lax.sort(x).T, y), X, Y),
    "barrier": (True, lambda dot, x, y: dot(lax.optimization_barrier(jnp.sin(x)).T, y), X, Y),
    "loop_operand": (True, in_a_loop, X, Y),
    "epilogue_of_a_dot": (True, lambda dot, x, y, w: dot(jax.nn.relu(x @ w + 1).T, y), X, Y, W),
    "epilogue_beside_a_vector": (False, lambda dot, x, v, w: dot(jnp.exp(x @ w).T, v), X, spec(K), W),
    "epilogue_in_the_caller": (True, lambda dot, x, y, w: transposing(dot)(jnp.tanh(x @ w), y), X, Y, W),
    "dot_with_another_use": (False, beside_another_use, X, Y, W),
    "dot_that_is_the_other_factor": (False, lambda dot, x, w: (lambda z: dot(jnp.tanh(z).T, z))(x @ w), X, W),
    "arguments_of_a_callee": (True, lambda dot, x, y: transposing(dot)(x, y), X, Y),
    "transposed_by_the_caller": (False, lambda dot, x, y: nested(dot)(x.T, y), X, Y),
    "computed_two_calls_up": (False, lambda dot, x, y: nested(transposing(dot))(jnp.sin(x), y), X, Y),
    "transposed_in_a_callee": (True, lambda dot, x, y: dot(jax.jit(jnp.transpose)(x), y), X, Y),
    "computed_in_a_checkpoint": (False, lambda dot, x, y: dot(jax.checkpoint(jnp.sin)(x).T, y), X, Y),
}


def calls(function, *specs):
    return count_calls(lowered_for("cuda", function, *specs))


@pytest.mark.parametrize("case", CASES)
def test_every_way_decides_alike(case):
    ours, function, *specs = CASES[case]
    plain = functools.partial(function, jnp.matmul)
    assert (sk.report(plain, device="H100")(*specs)[-1].plan.kernel != "xla") == ours
    assert calls(sk.rewrite(plain), *specs) == ours
    assert calls(functools.partial(function, sk.matmul), *specs) == ours


def test_an_operand_that_is_also_a_result_is_written_anyway():
    def function(x, y):
        x = jnp.sin(x)
        return x.T @ y, x

    assert calls(sk.rewrite(function), X, Y) == 1


def test_a_function_is_decided_for_each_of_its_calls():
    product = transposing(jnp.matmul)
    text = lowered_for("cuda", sk.rewrite(lambda x, y: (product(x, y), product(jnp.sin(x), y))), X, Y)
    assert (count_calls(text), text.count("stablehlo.dot_general")) == (1, 1)


def test_an_argument_is_not_mistaken_for_a_value_of_its_type():
    def computing_first(x):
        y = jnp.sin(x)
        return transposing(jnp.matmul)(x, x), y.sum()

    assert sk.report(computing_first, device="H100")(X)[0].plan.kernel != "xla"
    assert calls(sk.rewrite(computing_first), X) == 1


def test_history_from_outside_a_rewritten_function_counts():
    product = sk.rewrite(lambda x, y: x.T @ y)
    assert calls(lambda x, y: product(jnp.sin(x), y), X, Y) == 0
    assert calls(lambda x, y: sk.rewrite(transposing(jnp.matmul))(jnp.sin(x), y), X, Y) == 0
    assert calls(lambda x, y: jax.jit(product)(jnp.sin(x), y), X, Y) == 0


@pytest.mark.parametrize(("activation", "ours"), [(jnp.tanh, 2), (jax.nn.relu, 1)])
def test_gradients_move_alike_inside_rewrite_and_outside(activation, ours):
    """The derivative of relu needs its input, so XLA keeps that and not the output."""

    def loss(layers, x):
        return (functools.reduce(lambda x, w: activation(x @ w), layers, x) ** 2).sum()

    assert calls(sk.rewrite(jax.grad(loss)), [W, W], X) == calls(jax.grad(sk.rewrite(loss)), [W, W], X) == ours


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda dot, x: dot(x.mT, x), (1, 300, 8)),
        (lambda dot, x: dot(x[0].T, x.reshape(300, 8)), (1, 300, 8)),
        (lambda dot, x: dot(x.T[None], x[None]), (300, 8)),
        (lambda dot, x: dot(jnp.squeeze(x.T), jnp.squeeze(x)), (300, 1, 8)),
    ],
)
def test_axes_of_size_one_hide_nothing(function, shape):
    x, ours = integers(*shape), functools.partial(function, functools.partial(sk.matmul, config=KERNELS))
    assert "symmetric = true" in assert_reads_in_place(ours, x)
    assert_equal(run(ours, x), function(np.matmul, x))


def test_transposes_and_conversions_are_read_through_a_callee():
    def function(x, w):
        return sk.matmul(x, jax.jit(lambda w: w.T.astype(BF16))(w), preferred_element_type=F32, config=KERNELS)

    x, w = integers(3, 300, dtype=BF16), integers(5, 300, dtype=I8)
    assert "(tensor<3x300xbf16>, tensor<5x300xi8>) -> (tensor<3x5xf32>" in lowered_for("cuda", function, x, w)
    assert_equal(run(function, x, w), x.astype(F32) @ w.T)


@pytest.mark.parametrize("length", [63, 64, 65, 1501])
def test_a_long_chain_of_transposes(length):
    def function(x, y):
        return sk.matmul(functools.reduce(lambda x, _: x.T, range(length), x), y, config=KERNELS)

    x, y = integers(8, 8), integers(8, 3)
    assert_equal(run(function, x, y), (x.T if length % 2 else x) @ y)


def test_a_long_program_takes_time_in_proportion():
    def seconds(layers):
        def function(x, w):
            for _ in range(layers):
                x = jnp.tanh(x + x @ w)
            return x

        start = time.process_time()
        assert calls(sk.rewrite(function), spec(8, 4096), spec(4096, 4096)) == layers
        return time.process_time() - start

    assert seconds(400) < 25 * seconds(50)

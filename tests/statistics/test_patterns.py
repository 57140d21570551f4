"""What lowering takes into a kernel from plain code, what it must leave, and that `report` says the same."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    I8,
    KERNELS,
    LONG,
    assert_close,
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
from jax import lax

import jax_splitk as sk

X, G, W, MEAN, Z = integers(LONG, 9), integers(LONG, 4), integers(LONG), integers(9), gaussian_integers(LONG, 9)
POWERS = 2 ** np.abs(W)
CENTRED = "a a_shift b b_shift"


def square(z):
    return z.T @ z


def weighted(x, w):
    return (x * w[:, None]).T @ x


def with_intercept(x, y):
    z = jnp.column_stack([jnp.ones_like(y), x])
    return z.T @ z, z.T @ y


def kept(x, mean):
    z = x - mean
    return lax.optimization_barrier(z)[0], square(z)


# The calls that a CPU makes, the function, and its arguments.
FOUND = {
    "weights": (["a a_weights b"], weighted, X, W),
    "weights_first": (["a b b_weights"], lambda x, w: x.T @ (w[:, None] * x), X, W),
    "weights_after_the_transpose": (["a a_weights b"], lambda x, w: (x.T * w) @ x, X, W),
    "weights_on_both_sides": (["a a_weights b b_weights"], lambda x, w: square(x * w[:, None]), X, W),
    "divisors": (["a a_weights b b_weights"], lambda x, w: square(x / w[:, None]), X, POWERS),
    "a_scalar": (["a a_weights b"], lambda x: 2 * x.T @ x, X),
    "einsum": (["a b b_weights"], lambda x, w: jnp.einsum("ki,k,kj->ij", x, w, x), X, W),
    "two_operands": (["a a_weights b"], lambda x, w, g: (x * w[:, None]).T @ g, X, W, G),
    "cross_covariance": ([CENTRED], lambda x, g, m: (x - m).T @ (g - m[:4]), X, G, MEAN),
    "cov": ([CENTRED], functools.partial(jnp.cov, rowvar=False), X),
    "corrcoef_of_rows": ([CENTRED], jnp.corrcoef, X.T),
    "weighted_cov": ([CENTRED + " b_weights"], lambda x, w: jnp.cov(x.T, aweights=w), X, POWERS),
    "complex_cov": ([CENTRED], functools.partial(jnp.cov, rowvar=False), Z),
    "complex_weights": (["a a_weights b"], lambda z, w: (z * w[:, None]).conj().T @ z, Z, W),
    "intercept": (["a a.1 a.2 b b.1 b.2"], with_intercept, X, W),
    "blocks_by_a_vector": (["a a.1 b"], lambda x, y: with_intercept(x, y)[1], X, W),
    "cast": (["a b"], lambda x, g: jnp.dot(x.astype(BF16).T, g.astype(BF16), preferred_element_type=F32), X, G),
    "in_a_helper": (["a a_weights b"], lambda x, w: jax.jit(lambda x, w: x * w[:, None])(x, w).T @ x, X, W),
    "mixture": (
        ["a a_shift a_weights b b_shift"],
        lambda x, ws, ms: jax.vmap(lambda w, m: weighted(x - m, w))(ws, ms),
        X,
        G.T,
        X[:4],
    ),
    "computed_data_on_both_sides": (["a a_weights b"], lambda x, w: weighted(abs(x), w), X, W),
    "bootstrap": (["a a_weights b"], jax.vmap(weighted, (None, 0)), X, integers(20, LONG)),
}
LEFT = {
    "weights_for_each_element": (["v1"], lambda x: (x * x[::-1]).T @ x, X),
    "weights_for_each_column": (["v1"], lambda x, m: square(x * m), X, MEAN),
    "weights_that_are_complex": (["a b"], lambda z: (z * z[:, :1]).T @ z, Z),
    "a_shift_for_each_row": (["v1"], lambda x, w: square(x - w[:, None]), X, W),
    "the_shift_less_the_data": (["v1"], lambda x, m: square(m - x), X, MEAN),
    "the_data_as_divisor": (["v1"], lambda x, w: square(w[:, None] / 2 ** abs(x)), X, W),
    "blocks_of_rows": (["v1"], lambda x: square(jnp.vstack([x, x])), X),
    "integers_that_wrap": (["v1"], lambda x, m: square((x - m).astype(F32)), 40 * X.astype(I8), 40 * MEAN.astype(I8)),
    "a_cast_of_what_is_computed": (
        ["v1"],
        lambda x, g: jnp.dot(abs(x).astype(BF16).T, g, preferred_element_type=F32),
        X,
        G.astype(BF16),
    ),
    "a_mean_from_another_function": (["v1"], lambda x: square(jax.jit(lambda x: x - x.mean(0))(x)), X),
    "computed_data": (["v1"], lambda x, m: square(abs(x) - m), X, MEAN),
    "in_memory_anyway": (["v1"], kept, X, MEAN),
}


@pytest.mark.parametrize("name", FOUND | LEFT)
def test_plain_code(name, request):
    if name == "complex_weights" and jax.__version_info__ >= (0, 12):
        request.applymarker(pytest.mark.xfail(reason="JAX multiplies each part by the weights, which no rule follows"))
    calls, function, *args = (FOUND | LEFT)[name]
    assert operands_on_cpu(sk.rewrite(function), *args) == calls
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(sk.rewrite(function))(*args), reference(function, *args), 1e-4)
    reasons = [entry.reason for entry in sk.report(function, device="cpu")(*args) if entry.plan.kernel != "xla"]
    loaded = [call != "v1" and name != "weights_that_are_complex" for call in calls]
    assert {"takes in" in reason for reason in reasons} == {*loaded}


@pytest.mark.parametrize("name", ["weights", "weighted_cov", "complex_cov", "mixture", "intercept", "divisors"])
def test_a_cpu_writes_no_operand_out(name):
    _, function, *args = FOUND[name]
    specs = [spec(*(2**22 if size == LONG else size for size in x.shape), dtype=x.dtype) for x in args]
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(sk.rewrite(function)).lower(*specs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < specs[0].size * specs[0].dtype.itemsize / 2


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_cast_that_is_taken_in_still_rounds(dtype):
    def function(x, identity):
        return sk.matmul(x.astype(dtype).T, identity, preferred_element_type=F32, config=KERNELS)

    args = normal(200, 19) * 10 ** np.linspace(-7, 3, 19, dtype=F32), np.eye(200, dtype=dtype)
    assert operands_on_cpu(function, *args) == ["a b"]
    assert_equal(run(function, *args), args[0].astype(dtype).T)


def test_invariant_mode_takes_nothing_in():
    assert operands_on_cpu(sk.rewrite(weighted, sk.Config(batch_invariant=True)), X, W) == ["v1"]


SIZES = {"b": 2, "c": 3, "j": 2, "k": 70, "u": 1, "m": 5, "n": 5}


def draw_operand(rng, labels, columns, arrays, imaginary):
    """A function from the arrays, to which it adds its own, to a value with these labels. Most steps could be loads."""

    def array(held, real=False, **sizes):
        order = "".join(rng.sample(held, len(held)))
        shape, index = [(SIZES | sizes)[x] for x in order], len(arrays)
        arrays.append(gaussian_integers(*shape, seed=index) if imaginary and not real else integers(*shape, seed=index))
        axes = [order.index(x) for x in labels if x in held]
        return lambda args: jnp.expand_dims(
            args[index].transpose(axes), [i for i, x in enumerate(labels) if x not in held]
        )

    def some(wanted, unwanted):
        return [x for x in labels if rng.random() < (0.9 if x in wanted else 0.1 if x in unwanted else 0.5)]

    def full(x, **sizes):
        return jnp.broadcast_to(x, [(SIZES | sizes)[label] for label in labels])

    axis = columns if rng.random() < 0.8 else rng.choice(labels)
    widths = [1, SIZES[axis] - 1] if SIZES[axis] > 1 and rng.random() < 0.4 else [SIZES[axis]]
    blocks = [(array(some("jk" + columns, ""), **{axis: width}), width) for width in widths]
    shift, weights = array(some(columns, "jk")), array(some("k", columns), real=rng.random() < 0.9)
    steps = [lambda x, args: x - shift(args), lambda x, args: weights(args) * x, lambda x, args: x.conj()]
    steps = [step for step in (steps if rng.random() < 0.7 else rng.sample(steps * 2, 4)) if rng.random() < 0.7]

    def operand(args):
        x = jnp.concatenate([full(block(args), **{axis: width}) for block, width in blocks], labels.index(axis))
        return functools.reduce(lambda x, step: step(x, args), steps, x)

    return operand


def draw_program(seed):
    rng, arrays = random.Random(seed), []
    shared = "k" + "".join(x for x in "bju" if rng.random() < 0.3)
    a, b = ("".join(rng.sample(x, len(x))) for x in (shared + "m" + "c" * (rng.random() < 0.3), shared + "n"))
    left = draw_operand(rng, a, "m", arrays, rng.random() < 0.3)
    right = draw_operand(rng, b, "n", arrays, rng.random() < 0.3)
    same = rng.random() < 0.4
    b = a.replace("m", "n").replace("c", rng.choice("cd")) if same else b
    out = sorted(set(a + b) - set("jk"))
    subscripts = f"{a},{b}->{''.join(rng.sample(out, len(out)))}"
    return (lambda einsum, *args: einsum(subscripts, left(args), (left if same else right)(args))), arrays


@pytest.mark.parametrize("first", slow_after(1, range(0, 150, 15)))
def test_random_operands(first):
    taken_in = 0
    for seed in range(first, first + 15):
        function, arrays = draw_program(seed)
        ours = functools.partial(function, functools.partial(sk.einsum, precision="highest", config=KERNELS))
        expected = reference(functools.partial(function, jnp.einsum), *arrays)
        np.testing.assert_array_equal(wide(run(ours, *arrays)), wide(expected), f"seed {seed}", strict=True)
        taken_in += operands_on_cpu(ours, *arrays) != ["v1"]
    assert taken_in >= 5

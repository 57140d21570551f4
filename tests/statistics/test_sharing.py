"""Products that read one tall operand share a call, where that is right and pays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F64, assert_equal, count_calls, integers, lowered_for, operands_on_cpu, reference, run, spec
from jax import lax

import jax_splitk as sk

K = 2**17  # Enough for a GPU to merge too.
X, Y, W, G = integers(K, 16), integers(K), integers(K, seed=1), integers(K, 3)
XS, YS = X.reshape(2, -1, 16), Y.reshape(2, -1)
PAIR, TRIPLE = "a a.1 b b.1", "a a.1 a.2 b b.1 b.2"


def normal_equations(x, y):
    return x.T @ x, x.T @ y


def with_intercept(x, y):
    return normal_equations(jnp.column_stack([jnp.ones_like(y), x]), y)


def weighted(x, y, w):
    xw = x * w[:, None]
    return xw.T @ x, xw.T @ y


def chained(x, y):
    first = x.T @ y
    return first, x.T @ (y * jnp.sign(first[0]))


def printing(x, y):
    gram = x.T @ x
    jax.debug.callback(lambda _: None, gram, ordered=True)
    return gram, x.T @ y


# The call, the function, and its arguments.
SHARED = {
    "normal_equations": (PAIR, normal_equations, X, Y),
    "matrix_first": (PAIR, lambda x, g: (g.T @ x, x.T @ x), X, G),
    "used_in_between": (TRIPLE, lambda x, y, g: (x.T @ x + jnp.eye(16), 2 * (abs(y) @ x), (x.T @ g).T), X, Y, G),
    "no_gram": ("a b b.1", lambda x, y, g: (x.T @ y, g.T @ x), X, Y, G),
    "intercept": (TRIPLE, with_intercept, X, Y),
    "weighted": ("a a.1 a_weights b b.1", weighted, X, Y, W),
    "weighted_target": ("a a.1 b b.1 b_weights", lambda x, y, w: (x.T @ (w[:, None] * x), x.T @ (w * y)), X, Y, W),
    "vmap": (TRIPLE, jax.vmap(with_intercept), XS, YS),
    "vmap_of_the_data": (PAIR, jax.vmap(normal_equations, (0, None)), XS, YS[0]),
    "nested_jit": (PAIR, lambda x, y: jax.jit(normal_equations)(x, y), X, Y),
    "in_a_loop": (PAIR, lambda x, y: lax.map(lambda y: normal_equations(x, y), y[None]), X, Y),
}
APART = {
    "dependent": (chained, X, Y),
    "an_effect_in_between": (printing, X, Y),
    "other_weights": (lambda x, y, w: ((x * w[:, None]).T @ x, x.T @ y), X, Y, W),
    "other_precision": (lambda x, y: (x.T @ x, jnp.dot(x.T, y, precision="highest")), X, Y),
    "centred": (lambda x, y: normal_equations(x - x[0], y), X, Y),
    "wide_target": (normal_equations, X, X[::-1]),
    "computed_target": (lambda x, g: normal_equations(x, abs(g)), X, G),
    "unused": (lambda x, y: normal_equations(x, y)[0], X, Y),
}


def sharers(function, *args, device="cpu", **options):
    return ["share one read" in entry.reason for entry in sk.report(function, device=device, **options)(*args)]


@pytest.mark.parametrize("name", SHARED)
def test_one_call(name):
    call, function, *args = SHARED[name]
    assert operands_on_cpu(sk.rewrite(function), *args) == [call]
    assert count_calls(lowered_for("cuda", sk.rewrite(function), *args)) == 1
    expected = reference(function, *args)
    assert_equal(run(sk.rewrite(function), *args, calls=1), expected)
    for device in ("cpu", "H100"):
        assert sharers(function, *args, device=device) == [True] * len(expected)


@pytest.mark.parametrize("name", APART)
def test_left_apart(name):
    function, *args = APART[name]
    assert not any(sharers(function, *args))
    assert "b.1" not in jax.jit(sk.rewrite(function)).lower(*args).as_text()


def test_what_is_not_finite_stays_in_its_own_product():
    y, w = Y.copy(), W.copy()
    y[5], y[K - 1] = np.nan, np.inf
    gram, moment = run(sk.rewrite(weighted), X, y, w, calls=1)
    assert_equal(gram, (X * w[:, None]).T @ X)
    assert np.isnan(moment).all()


def test_where_and_invariant_mode_are_respected():
    def three(x, y, g):
        return x.T @ x, x.T @ y, x.T @ g

    def no_vector(entry):
        return not entry.product.endswith("f32[16]")

    assert sharers(three, X, Y, G, where=no_vector) == [True, False, True]
    assert sorted(operands_on_cpu(sk.rewrite(three, where=no_vector), X, Y, G)) == [PAIR, "dot"]
    assert sharers(normal_equations, X, Y, where=no_vector) == [False, False]
    assert operands_on_cpu(sk.rewrite(normal_equations, where=no_vector), X, Y) == ["v1", "dot"]
    assert operands_on_cpu(sk.rewrite(normal_equations, sk.Config(batch_invariant=True)), X, Y) == ["v1", "v1"]


def test_transformations_of_a_rewritten_function():
    ours = sk.rewrite(normal_equations)
    assert_equal(run(jax.vmap(ours), XS, YS, calls=1), reference(jax.vmap(normal_equations), XS, YS))
    assert operands_on_cpu(lambda x, y: ours(x, y)[0], X, Y) == ["v1"]

    def gradients(function):
        return jax.value_and_grad(lambda x, y: sum(part[0].sum() for part in function(x, y)), (0, 1))

    assert_equal(jax.jit(gradients(ours))(X, Y), reference(gradients(normal_equations), X, Y))


@pytest.mark.parametrize(("columns", "dtype", "calls"), [(50, F64, 1), (64, F64, 2), (32, BF16, 2)])
def test_a_gpu_merges_only_what_its_fused_kernel_is_fast_at(columns, dtype, calls):
    args = spec(2**20, columns, dtype=dtype), spec(2**20, dtype=dtype)
    with jax.enable_x64():
        assert count_calls(lowered_for("cuda", sk.rewrite(normal_equations), *args)) == calls
        assert sharers(normal_equations, *args, device="H100") == [calls == 1] * 2


def test_a_product_with_a_vector_is_not_rounded_to_tf32():
    assert "highest = true" in lowered_for("cuda", sk.rewrite(normal_equations), X, Y)
    assert "highest = false" in lowered_for("cuda", sk.rewrite(normal_equations), X, G)

"""rewrite and report."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    KERNELS,
    assert_close,
    assert_equal,
    count_calls,
    import_nnx,
    integers,
    lowered_for,
    normal,
    reference,
    run,
    spec,
)
from jax import lax

import jax_splitk as sk

rewrite = functools.partial(sk.rewrite, config=KERNELS)
X, W = integers(3, 6), integers(6, 6)


@jax.custom_jvp
def with_jvp(x, w):
    return x @ w


@with_jvp.defjvp
def _(primals, tangents):
    return primals[0] @ primals[1], 2 * tangents[0] @ primals[1] + primals[0] @ tangents[1]


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (None, 3 * saved[0].T @ g))

NESTED = {
    "plain": lambda x, w: x @ w,
    "jit": jax.jit(lambda x, w: jax.jit(jnp.dot)(x, w)),
    "scan": lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x[0, 0] > -9, lambda: x @ w, lambda: x @ w.T),
    "checkpoint": jax.checkpoint(lambda x, w: x @ w @ w),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_vjp in scan": lambda x, w: lax.scan(lambda _, w: (None, jax.jit(with_vjp)(x, w)), None, w[None])[1],
    "vmap": lambda x, w: jax.vmap(jnp.dot, (0, None))(x, w),
}


def gradient(function):
    return jax.value_and_grad(lambda x, w: function(x, w).sum(), (0, 1))


@pytest.mark.parametrize("function", NESTED.values(), ids=NESTED)
def test_it_reaches_every_dot(function):
    assert_equal(run(rewrite(function), X, W), reference(function, X, W))
    expected = reference(gradient(function), X, W)
    assert_equal(run(rewrite(gradient(function)), X, W), expected)
    assert_equal(run(gradient(rewrite(function)), X, W), expected)
    assert_equal(gradient(rewrite(function))(X, W), expected)


def test_while_loop():
    def function(x, w):
        return lax.while_loop(lambda x: jnp.vdot(x, x, precision="highest") < 1e4, lambda x: x @ w, x)

    assert_equal(run(rewrite(function), X, W, calls=2), reference(function, X, W))


@pytest.mark.parametrize("order", [lambda f: sk.rewrite(jax.grad(f)), lambda f: jax.grad(sk.rewrite(f))])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_weight_gradients_are_one_bare_call(order, dtype):
    def loss(w, x):
        return jnp.tanh(jnp.dot(x, w, preferred_element_type=F32)).sum()

    text = lowered_for("cuda", order(loss), spec(64, 32, dtype=dtype), spec(2**17, 64, dtype=dtype))
    assert (count_calls(text), text.count("stablehlo.dot_general")) == (1, 1)
    assert "stablehlo." not in text.split("custom_call @jax_splitk")[1]


def test_a_result_with_two_uses_is_not_folded():
    def function(x, w):
        y = x @ w
        return y.T, y.astype(BF16), y

    assert_close(run(rewrite(function), X, W, calls=1), reference(function, X, W), 0)


def test_arguments_and_results_that_are_not_arrays():
    def function(arrays, repeats, *, name, activation):
        x = arrays["x"]
        for _ in range(repeats):
            x = activation(x @ arrays["w"])
        return {"y": x, "name": name.upper(), "none": None, "count": repeats, "constant": jnp.float32(2)}

    result = rewrite(function)({"x": X, "w": W}, 2, name="a", activation=abs)
    assert_equal(result.pop("y"), abs(abs(X @ W) @ W))
    assert isinstance(result.pop("constant"), jax.Array)
    assert result == {"name": "A", "none": None, "count": 2}
    assert inspect.signature(rewrite(function)) == inspect.signature(function)


def test_closures_are_read_on_every_call():
    weights = [W]
    function = rewrite(lambda x: x @ weights[0])
    function(X)
    weights[0] = 2 * W
    assert_equal(function(X), 2 * X @ W)
    assert_equal(run(lambda w: rewrite(lambda x: x @ w)(X), W), X @ W)


def test_a_changed_argument_raises():
    def function(state):
        state["x"] = state["x"] @ W

    with pytest.raises(TypeError, match="function changes one of its arguments"):
        rewrite(function)({"x": X})


def test_refs_are_updated():
    def accumulate(total, x, w):
        total[...] += x @ w

    total = jax.new_ref(jnp.ones((3, 6)))
    rewrite(accumulate)(total, X, W)
    run(lambda x, w: rewrite(accumulate)(total, x, w), X, W, calls=1)
    assert_equal(total[...], 2 * X @ W + 1)


def test_eager_calls_do_not_recompile(compilations):
    def body(x, w):
        return jax.nn.relu(x @ w), None

    def function(x, w):
        return lax.scan(body, NESTED["jit"](x, w) @ w, w[None])[0]

    rewrite(function)(X, W)
    compilations.clear()
    assert_equal(rewrite(function)(X + 1, W), np.maximum((X + 1) @ W @ W @ W, 0))
    assert not compilations


def test_no_tracer_is_kept():
    with jax.checking_leaks():
        function = rewrite(lambda arrays: {"y": with_vjp(arrays["x"], arrays["w"])})
        assert_equal(run(function, {"x": X, "w": W}), {"y": X @ W})


def test_the_original_is_untouched():
    rewrite(NESTED["jit"])(X, W)
    assert count_calls(NESTED["jit"].lower(X, W).as_text()) == 0


def test_a_demand_that_cannot_be_met_raises_inside_jit_too():
    with pytest.raises(ValueError, match="int16"):
        jax.eval_shape(rewrite(NESTED["jit"]), X.astype(np.int16), W.astype(np.int16))


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model, x = eqx.nn.MLP(6, 2, 8, 2, key=jax.random.key(0)), normal(5, 6)

    def loss(model, x):
        return jax.vmap(model)(x).sum()

    with jax.default_matmul_precision("highest"):
        expected = jax.tree.leaves(reference(lambda x: eqx.filter_grad(loss)(model, x), x))
        assert_close(jax.tree.leaves(run(lambda x: eqx.filter_grad(rewrite(loss))(model, x), x)), expected)
        assert_close(run(lambda x: rewrite(model)(x), x[0]), reference(lambda x: model(x), x[0]))


def test_equinox_state():
    eqx = pytest.importorskip("equinox")
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "batch", mode="batch")

    def forward(layer, state, x):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x @ W, state)

    ours = jax.tree.leaves(run(lambda state: rewrite(forward)(layer, state, X), state, calls=1))
    assert_close(ours, jax.tree.leaves(reference(lambda state: forward(layer, state, jnp.asarray(X)), state)))


@pytest.fixture
def nnx():
    return import_nnx()


@pytest.mark.parametrize("style", ["function", "module", "method", "inside jit", "around jit", "inside grad"])
def test_nnx_updates_are_kept(nnx, style):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(6, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def forward(model, x):
        return model(x)

    def with_gradient(model, x):
        return nnx.grad(rewrite(lambda model: (model(x).sum(), None)), has_aux=True)(model)

    def values(model):
        return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))

    call = {
        "function": rewrite(forward),
        "module": lambda model, x: rewrite(model)(x),
        "method": lambda model, x: rewrite(model.__call__)(x),
        "inside jit": nnx.jit(rewrite(forward)),
        "around jit": rewrite(nnx.jit(forward)),
        "inside grad": with_gradient,
    }[style]
    ours, theirs = build(), build()
    with jax.default_matmul_precision("highest"):
        for _ in range(2):
            call(ours, X)
            theirs(X)
    assert_close(values(ours), values(theirs))
    assert ours.layers[1].mean[...].any()
    assert count_calls(nnx.jit(call).lower(ours, X).as_text()) > 0


def test_an_nnx_variable_given_twice_is_one_variable(nnx):
    def function(first, second, x):
        first[...] += x @ W
        second[...] *= 2

    total = nnx.Variable(jnp.ones((3, 6)))
    rewrite(function)(total, total, X)
    assert_equal(total[...], 2 * (X @ W + 1))


def test_plain_jit_loses_nnx_updates_as_it_does_without_rewrite(nnx):
    model = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    for transform in (lambda f: f, rewrite):
        jax.jit(transform(lambda model, x: model(x @ W)))(model, X)
        assert not model.mean[...].any()


def test_nnx_changes_that_cannot_be_kept_raise(nnx):
    model = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="attribute of an NNX object"):
        rewrite(lambda model, x: setattr(model, "seen", nnx.Intermediate(x)))(model, X)
    with pytest.raises(Exception, match="trace level"):
        rewrite(lambda x: model(x))(X)
    assert not model.mean[...].any()

"""With a config that rules out XLA, rewrite reaches every product or says where it cannot. report lists it anyway."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    KERNELS,
    LONG,
    assert_close,
    assert_equal,
    count_calls,
    integers,
    lowered_for,
    output_of,
    reference,
    run,
    spec,
    start_python,
)
from jax import lax
from jax.experimental import pallas, sparse
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_splitk as sk

rewrite = functools.partial(sk.rewrite, config=KERNELS)
X, W = integers(4, 6), integers(6, 6)
SPD = integers(6, 6).T @ integers(6, 6) + 30 * np.eye(6, dtype=F32)


@contextlib.contextmanager
def option(name):
    if name not in jax.config.values:
        pytest.skip(f"this JAX has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


def gradient(function):
    return jax.value_and_grad(lambda x, w: function(x, w).sum(), (0, 1))


def batched(function):
    return lambda x, w: jax.vmap(function, (0, None))(jnp.stack([x, 2 * x]), w)


def forward(function):
    return lambda x, w: jax.jvp(function, (x, w), (x, w))


def assert_reached(function, *transforms, args=(X, W), tolerance=0):
    """Each transform is applied both before and after rewrite."""
    entries = sk.report(function, KERNELS)(*args)
    assert all(entry.plan.kernel != "xla" for entry in entries)
    with jax.default_matmul_precision("highest"):
        for transform in transforms:
            expected = reference(transform(function), *args)
            assert_close(run(transform(rewrite(function)), *args), expected, tolerance)
            assert_close(run(rewrite(transform(function)), *args), expected, tolerance)
    return entries


def plain(function):
    return function


def with_custom_vjp(**options):
    function = jax.custom_vjp(lambda x, w: x @ w)
    function.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 3 * saved[0].T @ g), **options)
    return function


def with_custom_jvp():
    function = jax.custom_jvp(lambda x, w: x @ w)
    function.defjvp(lambda x, t: (function(*x), 2 * t[0] @ x[1] + x[0] @ t[1]))
    return function


HIJAX = {
    "checkpoint": ("jax_remat3", lambda: jax.checkpoint(lambda x, w: abs(x @ w) @ w)),
    "custom_vjp": ("jax_custom_vjp3", with_custom_vjp),
    "custom_vjp with optimize_remat": ("jax_custom_vjp3", functools.partial(with_custom_vjp, optimize_remat=True)),
    "custom_jvp": ("jax_custom_jvp3", with_custom_jvp),
}


@pytest.mark.parametrize(("name", "make"), HIJAX.values(), ids=HIJAX)
def test_hijax_primitives(name, make):
    with option(name):
        function = make()
        assert assert_reached(function, plain, gradient, lambda f: gradient(batched(f)))
        assert_equal(gradient(rewrite(function))(X, W), reference(gradient(function), X, W))


def test_a_hijax_rule_inside_a_hijax_checkpoint():
    with option("jax_remat3"), option("jax_custom_vjp3"):
        inner = with_custom_vjp()
        assert len(assert_reached(jax.checkpoint(lambda x, w: inner(abs(inner(x, w)), w)), gradient)) == 2


def test_the_default_config_reaches_hijax_primitives_too():
    with option("jax_remat3"), option("jax_custom_vjp3"):
        for function in (jax.checkpoint(lambda x, w: x @ w), with_custom_vjp()):
            assert count_calls(lowered_for("cuda", sk.rewrite(function), spec(8, LONG), spec(LONG, 8))) == 1


def test_custom_vmap():
    function = jax.custom_batching.custom_vmap(lambda x, w: x @ w)
    function.def_vmap(lambda size, mapped, x, w: (3 * x @ w, True))
    assert assert_reached(function, plain, batched, lambda f: batched(forward(f)))


def test_rules_that_outlive_the_forward_pass():
    expected = reference(gradient(with_custom_vjp()), X, W)[1]

    def backward(x, w):
        _, linear = jax.linearize(with_custom_vjp(), x, w)
        return jax.linear_transpose(rewrite(linear), x, w)(jnp.ones_like(x))

    assert_equal(run(backward, X, W), expected)
    assert assert_reached(with_custom_vjp(optimize_remat=True), gradient)


def test_linear_call():
    def function(x, w):
        return jax.custom_derivatives.linear_call(lambda w, x: x @ w, lambda w, g: 2 * g @ w.T, W, x)

    assert assert_reached(function, plain, gradient)


def test_custom_linear_solve():
    def function(x, w):
        return jax.scipy.sparse.linalg.cg(lambda v: w @ v, x[0])[0]

    assert assert_reached(function, gradient, args=(X, SPD), tolerance=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jnp.linalg.cholesky(w),
        lambda x, w: jax.scipy.linalg.solve_triangular(w, x.T),
        lambda x, w: jnp.linalg.eigvalsh(w) ** 2,
    ],
    ids=["cholesky", "triangular_solve", "eigh"],
)
def test_the_derivatives_of_factorisations(function):
    assert_reached(function, lambda f: gradient(batched(f)), args=(X, SPD), tolerance=1e-4)


@pytest.mark.parametrize("solver", ["CG", "LU"])
def test_lineax(solver):
    lx = pytest.importorskip("lineax")

    def function(x, w):
        method = lx.CG(1e-6, 1e-6) if solver == "CG" else lx.LU()
        return lx.linear_solve(lx.MatrixLinearOperator(w, lx.positive_semidefinite_tag), x[0], method).value

    entries = assert_reached(function, lambda f: gradient(batched(f)), args=(X, SPD), tolerance=1e-4)
    assert bool(entries) == (solver == "CG")  # LU has products only in its derivative.
    left = sk.report(function)(X, SPD)
    assert len(left) == len(entries)
    assert any("inside linear_solve" in entry.reason for entry in left) == (solver == "CG")


def test_scaled_dot():
    def function(x, w):
        scales = jnp.full((4, 2), 2, jnp.float8_e8m0fnu)
        return lax.scaled_dot(x.astype(BF16), w.astype(BF16), lhs_scale=scales, preferred_element_type=F32)

    assert_equal(run(rewrite(function), X, W, calls=1), 2 * X @ W)
    assert_equal(rewrite(function)(X, W), 2 * X @ W)
    assert "stablehlo.composite" not in jax.jit(rewrite(function)).lower(X, W).as_text()
    assert [entry.reason for entry in sk.report(function)(X, W)] == ["it is inside scaled_dot"]


def test_a_composite_is_opened_only_on_demand():
    function = lax.composite(lambda x, w: x @ w, name="my.product")
    assert assert_reached(function, plain)
    text = lowered_for("cuda", sk.rewrite(function), spec(8, LONG), spec(LONG, 8))
    assert ("my.product" in text, count_calls(text)) == (True, 0)
    assert [entry.reason for entry in sk.report(function)(X, W)] == ["it is inside composite"]


def test_a_sparse_matrix():
    matrix = sparse.BCOO.fromdense(X)
    assert_equal(run(rewrite(lambda x, w: x @ w), matrix, W), X @ W)


def test_custom_partitioning():
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))
    rows, whole = NamedSharding(mesh, jax.P("rows")), NamedSharding(mesh, jax.P())
    function = custom_partitioning(lambda x, w: x @ w)
    function.def_partition(
        lambda mesh, *_: (mesh, lambda x, w: x @ w, rows, (rows, whole)), sharding_rule="i j, j k -> i k"
    )
    assert len(sk.report(function)(X, W)) == 1
    assert_equal(run(rewrite(function), X, W, calls=1), X @ W)
    compiled = jax.jit(rewrite(function), in_shardings=(rows, whole)).lower(X, W).compile()
    assert ("jax_splitk_gemm" in compiled.as_text(), " dot(" in compiled.as_text()) == (True, False)
    assert_equal(compiled(X, W), X @ W)


@dataclasses.dataclass(frozen=True)
class Box:
    content: Any


def unknown_primitive(body, **params):
    """A primitive that computes `body(x, w, **params)`, and is linear in x."""
    primitive = Primitive("unknown")
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda x, w, **_: x.update(shape=(*x.shape[:-1], w.shape[1])))
    mlir.register_lowering(primitive, mlir.lower_fun(body, multiple_results=False))
    ad.defbilinear(primitive, lambda g, x, w, **_: g @ w.T, lambda g, x, w, **_: x.T @ g)
    batching.primitive_batchers[primitive] = lambda args, dims, **_: (args[0] @ args[1], 0)
    return functools.partial(primitive.bind, **params)


def a_jaxpr():
    return jax.make_jaxpr(jnp.matmul)(X, W)


UNKNOWN = {
    "function": lambda: unknown_primitive(lambda x, w, f: f(x, w), f=lambda x, w: x @ w),
    "boxed jaxpr": lambda: unknown_primitive(lambda x, w, f: jaxpr_as_fun(f.content)(x, w)[0], f=Box(a_jaxpr())),
    "jaxpr among others": lambda: unknown_primitive(lambda x, w, f: jaxpr_as_fun(f[1])(x, w)[0], f=("a", a_jaxpr())),
    "no parameters": lambda: unknown_primitive(lambda x, w: jax.jit(jnp.matmul)(x, w)),
}


@pytest.mark.parametrize("make", UNKNOWN.values(), ids=UNKNOWN)
def test_unknown_primitives(make):
    function = make()
    assert len(assert_reached(function, plain, gradient, batched)) == 1
    assert_equal(rewrite(function)(X, W), X @ W)
    assert [entry.reason for entry in sk.report(function)(X, W)] == ["it is inside unknown"]
    held = jax.jit(rewrite(function, where=lambda entry: False)).lower(X, W).as_text()
    assert (count_calls(held), held.count("stablehlo.dot_general")) == (0, 1)


def test_an_unknown_primitive_with_symbolic_sizes():
    (rows,) = jax.export.symbolic_shape("rows")
    text = lowered_for("cpu", rewrite(UNKNOWN["no parameters"]()), spec(rows, 6), W)
    assert (count_calls(text), text.count("stablehlo.dot_general")) == (1, 0)


def in_pallas(x, w):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, out_shape=spec(4, 6), interpret=True)(x, w)


def in_a_lowering_rule(x, w):
    def lower(ctx, x, w):
        numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [0])
        return [stablehlo.dot_general(x.type, x, w, numbers)]

    primitive = Primitive("by_hand")
    primitive.def_abstract_eval(lambda x, w: x)
    mlir.register_lowering(primitive, lower)
    return primitive.bind(x, w)


def times(p, q):
    return jnp.dot(p[None], q[None])


UNREACHED = {
    "pallas_call": in_pallas,
    "by_hand": in_a_lowering_rule,
    "int16": lambda x, w: x.astype(jnp.int16) @ w.astype(jnp.int16),
    "reduce": lambda x, w: lax.reduce(x, 1.0, times, (0,)),
    "reduce_window": lambda x, w: lax.reduce_window(x, 1.0, jax.jit(times), (2, 2), (1, 1), "VALID"),
    "scatter": lambda x, w: x.at[jnp.array([1, 2])].apply(lambda p: times(p, p)),
}


@pytest.mark.parametrize("name", UNREACHED)
def test_what_cannot_be_reached_is_refused_and_listed(name):
    function = UNREACHED[name]
    for config in (KERNELS, sk.Config(batch_invariant=True), sk.Config(slices=2)):
        with pytest.raises(ValueError, match=rf"needs a jax_splitk kernel.*{name}.*test_escapes\.py:\d+"):
            jax.eval_shape(sk.rewrite(jax.jit(function), config), X, W)
    for config in (None, KERNELS):
        (entry,) = sk.report(function, config)(X, W)
        assert (entry.plan.kernel, name in entry.reason, "test_escapes.py" in entry.source) == ("xla", True, True)
    expected = reference(function, X, W)
    assert_equal(reference(sk.rewrite(function), X, W), expected)
    assert_equal(reference(rewrite(function, where=lambda entry: entry.plan.kernel != "xla"), X, W), expected)


def test_a_branch_for_another_platform_is_not_refused():
    def function(x, w):
        return lax.platform_dependent(x, w, tpu=in_pallas, default=jnp.matmul)

    assert len(assert_reached(function, plain)) == 1


def test_primitives_with_functions_and_no_products_still_work():
    def function(x, w):
        key = jax.random.wrap_key_data(jax.random.key_data(jax.random.key(0)))
        doubled = jax.pure_callback(lambda x: 2 * x, x, x, vmap_method="sequential")
        jax.debug.callback(lambda _: None, x)
        return jnp.split(doubled @ w, 2)[0] + jax.random.randint(key, (2, 6), 0, 9)

    assert len(assert_reached(function, plain, batched)) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_hidden_products_on_a_mesh(axis_type):
    def function(x, w):
        return gradient(rewrite(lambda x, w: jnp.linalg.cholesky(w) * UNKNOWN["no parameters"]()(w, w)))(x, w)

    expected = reference(gradient(lambda x, w: jnp.linalg.cholesky(w) * (w @ w)), X, SPD)
    mesh = Mesh(np.array(jax.devices("cpu")), ("rows",), axis_types=(AxisType.Auto,))
    if axis_type == AxisType.Explicit:
        mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P())
        args = jax.device_put((X, SPD), jax.P())
        compiled = jax.jit(mapped if axis_type == AxisType.Manual else function).lower(*args).compile()
        assert ("jax_splitk_gemm" in compiled.as_text(), " dot(" in compiled.as_text()) == (True, False)
        assert_close(compiled(*args), expected)


def test_a_direct_call_in_a_scalar_body_does_not_abort():
    code = """
        import jax, jax.numpy as jnp, pytest
        import jax_splitk as sk
        from helpers import KERNELS, LONG

        def body(config):
            return lambda p, q: sk.matmul(p[None], q[None], config=config)

        for function in (body(KERNELS), jax.jit(body(KERNELS))):
            with pytest.raises(ValueError, match="reduce applies to scalars"):
                jax.lax.reduce(jnp.ones(4), 1.0, function, (0,))

        def long(p, q):
            return sk.matmul(jnp.full((LONG, 2), p).T, jnp.full((LONG, 2), q))[0, 0]

        print("jax_splitk_gemm" in jax.jit(lambda x: jax.lax.reduce(x, 1.0, long, (0,))).lower(jnp.ones(4)).as_text())
    """
    assert output_of(start_python(code)) == ["False"]


POLICIES = {
    "ours": (sk.dots_saveable, 3),
    "JAX's": (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 3),
    "nothing": (jax.checkpoint_policies.nothing_saveable, 4),
    "none": (None, 4),
}


@pytest.mark.parametrize(("policy", "products"), POLICIES.values(), ids=POLICIES)
def test_policies_keep_their_meaning_with_remat3(policy, products):
    def step(matmul, transform=plain):
        return gradient(transform(jax.checkpoint(lambda x, w: matmul(x, w) ** 2, policy=policy)))

    matmul = functools.partial(sk.matmul, config=KERNELS)
    with option("jax_remat3"):
        expected = reference(step(jnp.matmul), X, W)
        assert jax.jit(step(jnp.matmul)).lower(X, W).as_text().count("stablehlo.dot_general") == products
        for function in (step(matmul), step(jnp.matmul, rewrite)):
            assert_equal(run(function, X, W, calls=products), expected)

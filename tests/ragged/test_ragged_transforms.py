"""The ragged products under derivatives, `vmap`, sharding and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, I32, assert_equal, integers, lowered_for, reference, run, slow_after, spec
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding
from quantized_helpers import small
from ragged_helpers import SIZES, along_k, by_rows, plain_along_k, plain_by_rows

import jax_splitk as sk

P = jax.P
X, W, Y, BIAS = integers(20, 16), integers(4, 16, 8), integers(20, 8), integers(4, 8)


def with_bias(product):
    return lambda x, w, bias, sizes, offset=0: product(x, w, sizes, group_offset=offset, bias=bias)


def with_gradients(function, count):
    """Its result, and a gradient for each of its first arguments."""

    def both(*args):
        result, backward = jax.vjp(lambda *varying: function(*varying, *args[count:]), *args[:count])
        return result, backward(jnp.asarray(integers(*result.shape, seed=1), result.dtype))

    return both


def check(ours, plain, *args, wrap):
    assert_equal(run(wrap(ours), *args), reference(wrap(plain), *args))


def test_an_empty_groups_gradient_is_zero():
    x, w = np.ones((8, 16), BF16), np.ones((4, 16, 8), BF16)
    gradient = run(jax.grad(lambda w: by_rows(x, w, np.int32([5, 0, 3, 0])).sum()), w)
    assert_equal(gradient, np.array([5, 0, 3, 0])[:, None, None] * np.ones((16, 8)))


def test_rows_past_the_last_group_reach_no_gradient():
    x, w = np.ones((256, 16), BF16), np.ones((1, 16, 8), BF16)
    x[100:] = np.nan
    assert_equal(run(jax.grad(lambda w: by_rows(x, w, np.int32([100])).sum()), w), np.full((1, 16, 8), 100))


def test_gradients_are_ragged_products_and_no_scatter():
    args, wrap = (X, W[:3], BIAS[:3], SIZES, 1), functools.partial(with_gradients, count=3)
    check(with_bias(by_rows), with_bias(plain_by_rows), *args, wrap=wrap)
    assert "stablehlo.scatter" not in lowered_for("cpu", wrap(with_bias(by_rows)), *args)
    check(along_k, plain_along_k, X, Y, SIZES, wrap=functools.partial(with_gradients, count=2))


def test_other_derivatives():
    def derivatives(product):
        def loss(x, w, bias):
            return (with_bias(product)(x, w, bias, SIZES) ** 2).sum()

        def all_of(*args):
            linear = jax.linear_transpose(lambda w, bias: with_bias(product)(args[0], w, bias, SIZES), *args[1:])
            second = jax.jvp(jax.grad(jax.checkpoint(loss), (0, 1, 2)), args, args)
            return linear(Y), second

        return all_of

    with jax.default_matmul_precision("highest"):
        check(by_rows, plain_by_rows, X, W, BIAS, wrap=derivatives)


def test_jet():
    def series(product):
        return lambda *args: jet.jet(lambda x, w: product(x, w), args, [[x, x] for x in args], factorial_scaled=False)

    mask = np.asarray(reference(plain_by_rows, np.ones((20, 1), F32), np.eye(4, dtype=F32)[:, None], SIZES))
    check(lambda x, w: by_rows(x, w, SIZES), lambda x, w: jnp.einsum("mg,mk,gkn->mn", mask, x, w), X, W, wrap=series)


def test_the_gradient_for_the_tokens_reads_packed_experts():
    w, dense = small((4, 32, 64), (1, 1, 32))
    x = integers(20, 64, dtype=BF16)
    ours = with_gradients(lambda x, w: by_rows(x, w.mT, SIZES), 1)
    assert lowered_for("cpu", ours, x, w).count("b_scales") == 2
    expected = reference(with_gradients(plain_by_rows, 1), x.astype(F32), dense.mT, SIZES)
    assert_equal(run(ours, x, w), jax.tree.map(lambda x: x.astype(BF16), expected))


def mapped(arrays, axes):
    others = {20: lambda x: x[::-1], 4: lambda x: np.roll(x, 1, 0)}
    return [
        x if axis is None else np.stack([x, others[len(x)](x) if x.ndim else x + 1], axis)
        for x, axis in zip(arrays, axes, strict=True)
    ]


@pytest.mark.parametrize(
    "axes",
    slow_after(
        3,
        [
            (0, None, None, None, None),
            (None, None, None, 1, None),
            (2, 1, 0, 0, 0),
            (None, 3, None, None, None),
            (None, None, 2, None, None),
            (None, None, None, None, 0),
        ],
    ),
    ids=str,
)
def test_gradients_of_a_vmap(axes):
    args = mapped((X, W, BIAS, SIZES, np.array(0, I32)), axes)
    check(by_rows, plain_by_rows, *args, wrap=lambda product: with_gradients(jax.vmap(with_bias(product), axes), 3))


@pytest.mark.parametrize("axes", slow_after(1, [(None, None, 0), (1, None, None), (0, 2, 1)]), ids=str)
def test_gradients_of_a_vmap_along_k(axes):
    args = mapped((X, Y, SIZES), axes)
    check(along_k, plain_along_k, *args, wrap=lambda product: with_gradients(jax.vmap(product, axes), 2))


def mesh_of(axis_type, devices=2):
    return jax.make_mesh((devices,), ("x",), (axis_type,), devices=jax.devices("cpu")[:devices])


SHARDINGS = {
    "experts": (P(), P("x"), P("x"), P()),
    "rows": (P("x"), P(), P(), P("x")),
    "k": (P(None, "x"), P(None, "x"), P(), P()),
    "columns": (P(), P(None, None, "x"), P(None, "x"), P(None, "x")),
}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("along", slow_after(1, SHARDINGS))
def test_sharded(along, axis_type):
    mesh = mesh_of(axis_type)
    *specs, out = (NamedSharding(mesh, x) for x in SHARDINGS[along])
    ours = functools.partial(by_rows, out_sharding=out if axis_type == AxisType.Explicit else None)

    def loss(product):
        return jax.value_and_grad(lambda *args: (with_bias(product)(*args, SIZES, 0) * Y).sum(), (0, 1, 2))

    with jax.set_mesh(mesh):
        args = jax.device_put([X, W, BIAS], specs)
        compiled = jax.jit(loss(ours), out_shardings=(P(), tuple(specs))).lower(*args).compile()
        result = compiled(*args)
    assert "jax_splitk_gemm_v2" in compiled.as_text()
    assert "all-gather" not in compiled.as_text()
    assert_equal(result, reference(loss(plain_by_rows), X, W, BIAS))


def test_xla_on_an_explicit_mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x, w, bias = jax.device_put([X, W, BIAS], [P("x"), P("x"), P()])
        result = sk.ragged_dot(x, w, SIZES, group_offset=1, bias=bias, out_sharding=P("x"))
    assert result.sharding.spec == P("x", None)
    assert_equal(result, reference(plain_by_rows, X, W, SIZES, 1, BIAS))


def test_expert_parallelism_under_shard_map():
    def local(x, w, bias, sizes):
        return jax.lax.psum(with_bias(by_rows)(x, w, bias, sizes, jax.lax.axis_index("x") * len(w)), "x")

    layer = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("x"), P("x"), P()), out_specs=P())
    check(layer, with_bias(plain_by_rows), X, W, BIAS, SIZES, wrap=functools.partial(with_gradients, count=3))


def test_export_with_any_number_of_rows():
    (rows,) = jax.export.symbolic_shape("rows")
    function = jax.jit(lambda x, w, y, sizes: (by_rows(x, w, sizes), along_k(x, y, sizes)))
    export = jax.export.export(function, disabled_checks=sk.export_safety_checks())
    program = jax.export.deserialize(export(spec(rows, 16), W, spec(rows, 8), SIZES).serialize())
    expected = reference(lambda: (plain_by_rows(X, W, SIZES), plain_along_k(X, Y, SIZES)))
    assert_equal(program.call(X, W, Y, SIZES), expected)

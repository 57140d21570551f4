"""Derivatives, vmap, sharding and export."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F32, F64, assert_close, reference, slow_after, spec
from jax import export, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from linalg_helpers import C128, assert_qr, assert_svd, call, random, with_values, x64  # noqa: F401

import jax_splitk as sk
from jax_splitk._linalg.local import KERNEL_PLATFORMS, QR_TARGET

FIXTURE = Path(__file__).parents[1] / "fixtures" / "exported_linalg_v2.bin"


# Each is a function of a library, `a` and `b`, whose results do not depend on the signs of columns.
def qr(linalg, a, b):
    q, r = linalg.qr(a)
    signs = jnp.sign(jnp.diagonal(r).real)
    return q * signs, r * signs[:, None]


def r_alone(linalg, a, b):
    r = linalg.qr(a, "r")
    return r * jnp.sign(jnp.diagonal(r).real)[:, None]


def svd(linalg, a, b):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u * jnp.arange(len(s)) @ vh, s


def values_alone(linalg, a, b):
    return linalg.svd(a, full_matrices=False, compute_uv=False)


def lstsq(linalg, a, b, rcond=None):
    x, squares, _, s = linalg.lstsq(a, b, rcond)
    return x, squares, s


def one_column(linalg, a, b):
    return lstsq(linalg, a, b.sum(1))


def truncated(linalg, a, b):
    return lstsq(linalg, a, b, 0.3)


def everything(linalg, a, b):
    return [function(linalg, a, b) for function in (qr, r_alone, svd, values_alone, lstsq, one_column)]


def loss(function, linalg, a, b):
    return sum(jnp.sin(x.real + 2 * x.imag).sum() for x in jax.tree.leaves(function(linalg, a, b)))


def problem(rows=400, dtype=F64):
    return with_values(rows, [5, 3, 1, 0.5], dtype), random(rows, 2, dtype=dtype)


def compare(program, *args, tolerance=1e-9):
    """`program` takes a library first."""
    ours = call(functools.partial(program, sk.linalg), *args)
    assert_close(ours, reference(functools.partial(program, jnp.linalg), *args), tolerance)


@pytest.mark.parametrize("function", slow_after(2, [qr, svd, r_alone, values_alone, one_column]))
def test_derivatives_are_those_of_jax(function):
    def program(linalg, a, b, da, db):
        forward = jax.jvp(functools.partial(function, linalg), (a, b), (da, db))
        return forward, jax.grad(functools.partial(loss, function, linalg), (0, 1))(a, b)

    a, b = problem(dtype=C128)
    compare(program, a, b, *(random(*x.shape, dtype=C128, seed=1) for x in (a, b)))


def test_derivatives_of_a_truncated_fit_are_its_finite_differences():
    """Those of `jnp.linalg.lstsq` are not, in jax 0.12.2."""
    function, step = functools.partial(truncated, sk.linalg), 1e-6
    total = functools.partial(loss, truncated, sk.linalg)

    def differences(function, args, dots):
        ends = (function(*(x + sign * step * dot for x, dot in zip(args, dots, strict=True))) for sign in (1, -1))
        return jax.tree.map(lambda high, low: (high - low) / (2 * step), *ends)

    def program(args, dots):
        gradients = jax.grad(total, (0, 1))(*args)
        backward = sum((gradient * dot).real.sum() for gradient, dot in zip(gradients, dots, strict=True))
        found = jax.jvp(function, args, dots)[1], backward
        return found, (differences(function, args, dots), differences(total, args, dots))

    args = problem(dtype=C128)
    assert_close(*call(program, args, tuple(random(*x.shape, dtype=C128, seed=1) for x in args)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("function", [qr, one_column])
def test_second_derivatives(function):
    def program(linalg, a, b, da):
        return jax.jvp(jax.grad(lambda a: loss(function, linalg, a, b)), (a,), (da,))[1]

    compare(program, *problem(), random(400, 4, seed=1), tolerance=1e-7)


def test_gradients_at_an_exact_fit_equal_singular_values_and_low_rank():
    a, truth = np.eye(400, 4) * [2, 2, 2, 0], np.array([1.0, 2, 3, 0])
    da, db = call(jax.grad(lambda a, b: sk.linalg.lstsq(a, b)[0][0], (0, 1)), a, a @ truth)
    assert_close((da, db), (-np.outer(a[:, 0], truth) / 4, a[:, 0] / 4), 1e-14)
    assert_close(call(jax.grad(lambda a: sk.linalg.svd(a, compute_uv=False)[:3].sum()), a), a / 2, 1e-14)


@pytest.mark.parametrize("axes", slow_after(1, [(None, 2), (1, None)]), ids=str)
def test_vmap(axes):
    args = [x if axis is None else np.stack([x, x[::-1] * 2], axis) for x, axis in zip(problem(), axes, strict=True)]
    compare(
        lambda linalg, *args: [jax.vmap(functools.partial(f, linalg), axes)(*args) for f in (svd, one_column)], *args
    )


def test_vmap_over_b_factors_a_once():
    solve = jax.jit(jax.vmap(sk.linalg.lstsq, (None, 0)))
    a, b = spec(10_000, 50), spec(30, 10_000)
    assert solve.lower(a, b).compile().memory_analysis().temp_size_in_bytes < 8 * a.size * 4


@pytest.mark.slow
def test_rewrite_scan_and_checkpoint():
    def program(linalg, a, b):
        step = jax.checkpoint(lambda a, _: (a + qr(linalg, a, b)[0], None))
        return jax.grad(sk.rewrite(lambda a: jnp.sin(lax.scan(step, a, length=2)[0]).sum()))(a)

    compare(program, *problem())


def mesh_of(axis_type):
    return Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"), axis_types=(axis_type,) * 2)


def gathered_sizes(compiled):
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* all-(?:gather|to-all)", compiled.as_text())
    return [np.prod([int(size) for size in shape.split(",")]) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "layout"),
    [(AxisType.Auto, P(("x", "y"))), (AxisType.Explicit, P(("x", "y"))), (AxisType.Explicit, P("y", "x"))],
    ids=str,
)
def test_sharded_rows_stay_where_they_are(axis_type, layout):
    def program(linalg, a, b):
        def total(a, b):
            results = linalg.qr(a)[0] ** 4, linalg.svd(a, full_matrices=False)[0] ** 4, *lstsq(linalg, a, b)
            return sum(x.sum() for x in results)

        plain = abs(linalg.qr(a)[0]), values_alone(linalg, a, b), lstsq(linalg, a, b), one_column(linalg, a, b)
        return *plain, jax.grad(total, (0, 1))(a, b)

    args, mesh = problem(), mesh_of(axis_type)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(args, NamedSharding(mesh, layout))
        compiled = jax.jit(functools.partial(program, sk.linalg)).lower(*sharded).compile()
        results = compiled(*sharded)
    assert_close(results, reference(functools.partial(program, jnp.linalg), *args), 1e-9)
    if layout == P(("x", "y")):
        assert 0 < max(gathered_sizes(compiled)) <= 4 * 5 * 5
        assert results[0].sharding.is_equivalent_to(sharded[0].sharding, 2)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(axis_type):
    a = random(4, 400, 3)
    sharded = jax.device_put(a, NamedSharding(mesh_of(axis_type), P("x", "y")))
    compiled = jax.jit(lambda a: (jax.vmap(sk.linalg.qr)(a), sk.linalg.svd(a))).lower(sharded).compile()
    qr, svd = jax.device_get(compiled(sharded))
    assert_qr(a, *qr)
    assert_svd(a, *svd)
    assert max(gathered_sizes(compiled)) <= 2 * 2 * 3 * 3


def test_rows_that_do_not_divide_among_the_devices():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P(("x", "y")))
    a = random(401, 4) * [1, 0, 1, 0]
    compiled = jax.jit(lambda a: sk.linalg.qr(lax.with_sharding_constraint(a - 1, sharding) + 1)).lower(a).compile()
    assert_qr(a - 1 + 1, *jax.device_get(compiled(a)))
    assert 4 * 4 * 4 in gathered_sizes(compiled)


def test_inside_shard_map():
    a, b = random(800, 3), random(400)
    solve = jax.shard_map(
        lambda a, b: sk.linalg.lstsq(a, b)[0], mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P()), out_specs=P("x")
    )
    expected = np.concatenate([np.linalg.lstsq(half, b)[0] for half in np.split(a, 2)])
    assert_close(jax.jit(solve)(a, b), expected, 1e-12)
    assert jax.eval_shape(jax.grad(lambda b: solve(a, b).sum()), b).shape == b.shape


def exported(function, *args, **options):
    return export.export(jax.jit(function), disabled_checks=sk.export_safety_checks(), **options)(*args)


@pytest.mark.slow
def test_export_with_symbolic_sizes_for_several_platforms():
    (m,) = export.symbolic_shape("m", constraints=["m >= 5"])
    function = functools.partial(everything, sk.linalg)
    program = exported(function, spec(m, 4, dtype=F64), spec(m, 2, dtype=F64), platforms=("cpu", "cuda"))
    assert (QR_TARGET in program.mlir_module()) == ("cuda" in KERNEL_PLATFORMS)
    for rows in (5, 3000):
        args = problem(rows)
        assert_close(program.call(*args), reference(functools.partial(everything, jnp.linalg), *args), 1e-9)


def test_the_stored_program_still_runs():
    """tests/fixtures/README.md says what it computes."""
    pytest.importorskip("flatbuffers")
    program = export.deserialize(bytearray(FIXTURE.read_bytes()))
    assert set(re.findall(r"@(jax_splitk_\w+_v2)", program.mlir_module())) == {"jax_splitk_qr_v2", "jax_splitk_svd_v2"}
    a, b = random(3000, 5, dtype=F32), random(3000, dtype=F32)
    jnp.linalg.svd(a[:5])  # JAX loads LAPACK only when it first lowers a call to it.
    q, r, x = jax.device_get(program.call(a, b))
    assert_qr(a, q, r)
    assert_close(x, np.linalg.lstsq(a, b)[0])

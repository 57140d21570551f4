"""gram: its values, its transforms and its errors. Small integers make every sum exact, on any back end."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    F64,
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
from jax import export
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_splitk as sk

K = 700
EVERYTHING = "a a.1 a_shift b b.1 b_shift b_weights"


def formula(x, weights=None, shift=None, np=np):
    blocks = [block[:, None] if block.ndim == 1 else block for block in (x if isinstance(x, tuple) else (x,))]
    rows = np.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    z = np.concatenate([np.broadcast_to(block, (*rows, block.shape[-1])) for block in blocks], -1)
    z = z if shift is None else z - shift[..., None, :]
    return z.conj().swapaxes(-1, -2) @ (z if weights is None else weights[..., None] * z)


def expected(*args):
    return formula(*jax.tree.map(wide, args))


def gram(x, weights=None, shift=None, config=KERNELS, **options):
    return sk.gram(x, weights=weights, shift=shift, config=config, **options)


def problem(k=K, n=5):
    return (integers(k, n), integers(k, seed=1)), integers(k, seed=2), integers(n + 1)


@pytest.mark.parametrize(
    "widths", slow_after(4, [(1,), (37,), (1, 8, 1), (150, 1, 20), (8, 8), (16,), (3, 300), (2,) * 64])
)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_blocks_of_any_width(widths, dtype):
    x = tuple(integers(K, n, dtype=dtype, seed=i) for i, n in enumerate(widths))
    args = x, integers(K, dtype=dtype), integers(sum(widths), dtype=dtype)
    with jax.enable_x64(dtype == F64):
        assert_equal(run(gram, *args, calls=1), expected(*args))


@pytest.mark.parametrize("k", slow_after(3, [0, 1, 129, 63, 128, 70_001]))
def test_any_number_of_rows(k):
    assert_equal(run(gram, *problem(k)), expected(*problem(k)))


@pytest.mark.parametrize(
    ("weights", "shift", "operands"),
    [(0, 0, "v1"), (1, 0, "a b b_weights"), (0, 1, "a a_shift b b_shift"), (1, 1, "a a_shift b b_shift b_weights")],
)
def test_the_default_config(weights, shift, operands):
    args = integers(LONG, 9), integers(LONG) if weights else None, integers(9) if shift else None
    assert operands_on_cpu(functools.partial(gram, config=None), *args) == [operands]
    assert_equal(gram(*args, config=None), expected(*args))


@pytest.mark.parametrize("dtype", [F32, BF16, np.dtype(np.complex64)])
def test_a_cpu_writes_nothing_of_the_size_of_the_data(dtype):
    args = (spec(2**21, 31, dtype=dtype), spec(2**21, dtype=dtype)), spec(2**21), spec(32, dtype=dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(functools.partial(gram, config=None)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21 * 32 * dtype.itemsize / 8


@pytest.mark.parametrize("config", [None, KERNELS, sk.Config(slices=3), sk.Config(batch_invariant=True)])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_the_result_is_exactly_its_own_conjugate_transpose(config, imaginary):
    args = normal(K, 19) + imaginary * normal(K, 19, seed=1), normal(K), normal(19)
    result = np.asarray(gram(*args, config=config, precision="highest"))
    np.testing.assert_array_equal(result, result.conj().T)
    assert_close(wide(result), expected(*args))


def test_a_large_mean_keeps_its_digits():
    x = integers(LONG, 6)
    assert_equal(run(gram, x + 1e6, None, np.full(6, 1e6, F32)), x.T @ x)


def test_leading_dimensions_broadcast():
    args = (integers(K, 4), integers(2, 1, K, 3), integers(K)), integers(3, K), integers(2, 3, 8)
    with jax.numpy_rank_promotion("raise"):
        assert_equal(run(gram, *args, calls=1), expected(*args))


@pytest.mark.parametrize("axes", [(None, 0, None), (None, None, 1), (None, 1, 0), (2, None, None), (0, 0, 0)])
def test_vmap(axes):
    shapes = (K, 5), (K,), (5,)
    args = [integers(*(s if a is None else (*s[:a], 7, *s[a:]))) for s, a in zip(shapes, axes, strict=True)]
    mapped = jax.vmap(gram, axes)
    assert operands_on_cpu(mapped, *args) == ["a a_shift b b_shift b_weights"]
    leading = [x if axis is None else np.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
    assert_equal(run(mapped, *args), expected(*leading))


@pytest.mark.parametrize(
    ("x", "weights", "asked", "result"),
    [
        (BF16, BF16, F32, F32),
        (F16, F16, F32, F32),
        (I8, F32, None, F32),
        (BF16, F32, None, F32),
        (F32, bool, None, F32),
        (F32, F32, F64, F64),
    ],
)
def test_types(x, weights, asked, result):
    args = (integers(K, 9, dtype=x), integers(K, dtype=x)), integers(K, seed=1).astype(weights), integers(10, dtype=x)
    function = functools.partial(gram, preferred_element_type=asked)
    with jax.enable_x64(asked is F64):
        assert operands_on_cpu(function, *args) == [EVERYTHING]
        actual = run(function, *args)
    assert actual.dtype == result
    assert_equal(actual, expected(*args))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex(dtype):
    x = gaussian_integers(K, 6, dtype=dtype), gaussian_integers(K, dtype=dtype)
    args = x, integers(K), gaussian_integers(7, dtype=dtype)
    with jax.enable_x64(dtype is np.complex128):
        assert operands_on_cpu(gram, *args) == [EVERYTHING]
        assert_equal(run(gram, *args, calls=1), expected(*args))


def test_input_as_users_hold_it():
    x, w = np.asfortranarray(integers(2 * K, 4, dtype=F64))[::2], integers(K, dtype=np.int64)
    assert_equal(sk.gram([x, w], weights=w), expected((x, w), w))
    with jax.disable_jit():
        assert_equal(sk.gram(x, weights=w, config=KERNELS), expected(x, w))
    assert_equal(run(gram, (x, x[:, :0], *[w] * 70)), expected((x, *[w] * 70)))


def test_nans_spread_as_in_the_formula():
    (x, y), weights, shift = problem()
    x[3, 1], weights[3], shift[4] = np.nan, 0, np.nan
    assert_equal(run(gram, (x, y), weights, shift), expected((x, y), weights, shift))


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_derivatives(imaginary):
    (x, y), weights, shift = problem()
    args, cotangent = (
        ((x + imaginary * x[::-1], y), weights, shift),
        integers(6, 6) + imaginary * integers(6, 6, seed=1),
    )

    def derivatives(function, *args):
        return jax.jvp(function, args, args), jax.vjp(function, *args)[1](cotangent)

    theirs = reference(functools.partial(derivatives, functools.partial(formula, np=jnp)), *args)
    assert_equal(run(functools.partial(derivatives, functools.partial(gram, precision="highest")), *args), theirs)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_a_sharded_k_costs_one_all_reduce(axis_type, imaginary):
    mesh = Mesh(jax.devices("cpu")[:4], ("k",), axis_types=(axis_type,))
    (x, y), weights, shift = problem(4 * LONG)
    args = (x + imaginary * x[::-1], y), weights, shift
    placed = jax.device_put(args, tuple(NamedSharding(mesh, axes) for axes in (P("k"), P("k"), P())))
    compiled = jax.jit(functools.partial(gram, config=None)).lower(*placed).compile()
    text = compiled.as_text()
    assert re.findall(r" (all-\w+|collective-permute)(?:-start)?\(", text) == ["all-reduce"]
    assert re.findall(r'operands = "(.*?)"', text) == [EVERYTHING]
    assert_equal(compiled(*placed), expected(*args))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "specs",
    slow_after(
        2, [((P(None, "i"), P("j")), P(), P()), ((P(), P()), P("i", "j"), P("i")), ((P("i", "j"), P()), P(), P())]
    ),
)
def test_other_shardings(axis_type, specs):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("i", "j"), axis_types=(axis_type,) * 2)
    args = (integers(K, 6), integers(K)), integers(2, K), integers(2, 7)
    placed = jax.device_put(args, jax.tree.map(lambda axes: NamedSharding(mesh, axes), specs))
    compiled = jax.jit(lambda *args: (gram(*args), gram(args[0][0]))).lower(*placed).compile()
    assert compiled.as_text().count('custom_call_target="jax_splitk') == 2
    assert_equal(compiled(*placed), (expected(*args), expected(args[0][0])))


def test_rows_that_the_devices_do_not_divide():
    mesh = Mesh(jax.devices("cpu")[:4], ("k",), axis_types=(AxisType.Auto,))

    def function(x, weights, shift):
        x, weights = jax.lax.with_sharding_constraint((x, weights), NamedSharding(mesh, P("k")))
        return gram(x, weights, shift)

    args = problem(K + 1)
    compiled = jax.jit(function, in_shardings=NamedSharding(mesh, P())).lower(*args).compile()
    assert "all-reduce" in compiled.as_text()
    assert_equal(compiled(*args), expected(*args))


def test_inside_shard_map():
    mesh = Mesh(jax.devices("cpu")[:4], ("k",), axis_types=(AxisType.Auto,))
    function = jax.shard_map(
        lambda *args: jax.lax.psum(gram(*args), "k"), mesh=mesh, in_specs=(P("k"), P("k"), P()), out_specs=P()
    )
    assert operands_on_cpu(function, *problem()) == [EVERYTHING]
    assert_equal(run(function, *problem()), expected(*problem()))


def test_export_with_symbolic_sizes_for_both_platforms():
    batch, k = export.symbolic_shape("batch, k")
    options = {"platforms": ["cpu", "cuda"], "disabled_checks": sk.export_safety_checks()}
    program = export.export(jax.jit(gram), **options)((spec(k, 5), spec(k)), spec(batch, k), spec(6))
    assert re.findall(r'operands = "(.*?)"', program.mlir_module()) == [EVERYTHING] * 2
    for batch, k in [(1, 1), (3, K)]:
        x, _, shift = problem(k)
        assert_equal(program.call(x, integers(batch, k), shift), expected(x, integers(batch, k), shift))


def test_the_manuals_example():
    manual = (Path(__file__).parents[2] / "docs" / "statistics.md").read_text()
    exec(re.findall(r"```python\n(import.*?)```", manual, re.DOTALL)[0], names := {})
    np.testing.assert_allclose(names["coefficients"], [3, 2, -1], rtol=1e-3)
    np.testing.assert_allclose(names["covariance"], np.cov(names["x"].T), atol=1e-3)


def test_report():
    function = functools.partial(gram, config=None)
    (on_cpu,), (on_gpu,) = (sk.report(function, device=name)(*problem(2**19)) for name in ("cpu", "H100"))
    assert (on_cpu.plan.kernel, on_gpu.plan.kernel) == ("cpu", "fused_mma")
    assert all(entry.reason.endswith("takes in column blocks, a shift, weights") for entry in (on_cpu, on_gpu))


X = integers(8, 3)
ERRORS = [
    (ValueError, "at least one array", lambda: sk.gram(())),
    (ValueError, r"x must have shape \[..., k, n\], got shape \(8,\)", lambda: sk.gram(X[:, 0])),
    (ValueError, r"x\[1\] must have shape .* got shape \(\)", lambda: sk.gram((X, 1.0))),
    (ValueError, r"x\[1\] has 7 rows, but x\[0\] has 8", lambda: sk.gram((X, X[1:]))),
    (TypeError, r"x\[0\] must be an array .* list", lambda: sk.gram([[1.0, 2.0]])),
    (TypeError, "x must be an array .* NoneType", lambda: sk.gram(None)),
    (ValueError, r"weights must have shape \[..., 8\].* got shape \(8, 1\)", lambda: sk.gram(X, weights=X[:, :1])),
    (ValueError, r"weights must .* got shape \(\)", lambda: sk.gram(X, weights=2.0)),
    (TypeError, "weights must be real, got complex64", lambda: sk.gram(X, weights=1j * X[:, 0])),
    (ValueError, r"shift must have shape \[..., 6\].* got shape \(3,\)", lambda: sk.gram((X, X), shift=X[0])),
    (ValueError, "do not broadcast", lambda: sk.gram(X, weights=X.T, shift=X)),
    (TypeError, "config must be", lambda: sk.gram(X, config="fast")),
]


@pytest.mark.parametrize(("kind", "message", "call"), ERRORS, ids=[message for _, message, _ in ERRORS])
def test_bad_input(kind, message, call):
    with pytest.raises(kind, match=message):
        call()

"""With batch_invariant, rewrite fixes the order of sums, and report names what has no fixed order."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    KERNELS,
    ON_GPU,
    assert_close,
    assert_equal,
    assert_reads_in_place,
    assert_same_bits,
    count_calls,
    integers,
    lowered_for,
    normal,
    offloaded,
    reference,
    run,
    slow_after,
    spec,
    wide,
)
from jax import lax
from jax.ad_checkpoint import print_saved_residuals
from jax.experimental import checkify, jet, sparse
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding

import jax_splitk as sk

INVARIANT = sk.Config(batch_invariant=True)
ROWS = (1, 3, 32, 100, 1000) if ON_GPU else (1, 3, 100)
X = integers(4, 6, 10)

invariant = functools.partial(sk.rewrite, config=INVARIANT)


def total(x):
    return x.sum(1)


def assert_invariant(function, *arrays, tolerance):
    """Each batch is a program of its own, since that is how XLA comes to choose another order."""
    whole = run(invariant(function), *arrays)
    assert_close(whole, reference(function, *arrays), tolerance)
    for rows in ROWS[:-1]:
        start = (ROWS[-1] - rows) * 5 // 7
        part = run(invariant(function), *(x[start : start + rows] for x in arrays))
        for actual, expected in zip(jax.tree.leaves(part), jax.tree.leaves(whole), strict=True):
            assert_same_bits(actual, np.asarray(expected)[start : start + rows])


def along_rows(x):
    rms = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    norms = rms, jax.nn.standardize(x), jnp.linalg.norm(x, axis=-1)
    return x.sum(-1), x.var(-1), *norms, jax.nn.softmax(x), jax.nn.log_softmax(x), jax.nn.logsumexp(x, -1)


@pytest.mark.parametrize("case", slow_after(1, [(F32, 4133), (BF16, 576), (F32, 7), (F16, 129), (F64, 2048)]), ids=str)
def test_a_row_has_the_same_bits_in_any_batch(case):
    dtype, width = case
    with jax.enable_x64(dtype == F64):
        tolerance = {F64: 1e-13, F32: 1e-5}.get(dtype, 3e-2)
        assert_invariant(along_rows, normal(ROWS[-1], width, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_arithmetic_with_values_that_the_rows_share(dtype):
    """At a batch of 1 nothing is broadcast, so XLA would divide and contract differently."""

    def row(x, w):
        return x / w, x + w * w, (x - w) / jnp.sqrt(w * w + 1), x * 0.3 * x.sum() * 1.7

    x, w = normal(ROWS[-1], 577, dtype=dtype), normal(577, dtype=dtype)
    for function in (invariant(jax.vmap(row, (0, None))), jax.vmap(invariant(row), (0, None))):
        for alone, together in zip(run(function, x[:1], w), run(function, x, w), strict=True):
            assert_same_bits(alone, np.asarray(together)[:1])


UNARY = [jnp.tanh, jnp.sin, jnp.negative, jax.nn.silu, jax.nn.gelu, jax.nn.softplus, jax.nn.softmax, jax.nn.standardize]
UNARY += [lambda x: x / 7, lambda x: x**3, lambda x: abs(x) ** 0.7, lambda x: lax.rsqrt(x * x + 0.1)]
UNARY += [lambda x: x.mean(-1, keepdims=True), lambda x: x.max(-1, keepdims=True), lambda x: x[..., ::-1]]
UNARY += [lambda x: x.astype(BF16), lambda x: x.astype(F32)]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.logaddexp, lambda x, y: x / (abs(y) + 0.5)]


@pytest.mark.parametrize("seed", slow_after(1, range(8)))
def test_random_arithmetic_on_rows_and_shared_values(seed):
    @jax.jit
    @invariant
    def function(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(14):
            last, other = rng.choice(values[-3:]), rng.choice(values)
            values.append(rng.choice(UNARY)(last) if rng.random() < 0.5 else rng.choice(BINARY)(other, last))
        return [x + values[0][:, :1] for x in values[-3:]]

    dtype, width = (F32, BF16, F16)[seed % 3], (577, 3000, 5, 64)[seed % 4]
    x, shared = normal(200, width, dtype=dtype), normal(2, width, dtype=dtype)
    whole = function(x, *shared)
    for row in range(0, 200, 11):
        for alone, together in zip(function(x[row : row + 1], *shared), whole, strict=True):
            assert_same_bits(alone, np.asarray(together)[row : row + 1])


@pytest.mark.parametrize("dtype", slow_after(1, [F32, BF16, F16]), ids=str)
def test_arithmetic_keeps_its_special_values(dtype):
    def function(x, y):
        return x * y, x / y

    values = np.array([0, -0.0, 1, -4, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = function(values[:, None], values)
    for actual, wanted in zip(jax.jit(invariant(function))(values[:, None], values), expected, strict=True):
        assert_equal(actual, wanted)
        assert_equal(np.signbit(wide(actual)[wanted == 0]), np.signbit(wide(wanted)[wanted == 0]))


@pytest.mark.parametrize("function", [jnp.tanh, lax.erf])
def test_functions_that_a_gpu_has_two_forms_of(function):
    """XLA fuses one with a row's maximum through Triton, at some shapes."""

    x = normal(128, 512) / 4
    shifted = x - x.max(-1, keepdims=True)
    alone = jax.jit(invariant(function))(shifted)
    assert_same_bits(jax.jit(invariant(lambda x: function(x - x.max(-1, keepdims=True))))(x), alone)
    assert_close(alone, reference(function, shifted), 1e-6)
    assert ["xf64>" in lowered_for(platform, invariant(function), x) for platform in ("cuda", "cpu")] == [True, False]


def test_8_bit_weights_are_still_read_in_place():
    function = invariant(lambda x, w: x @ w.astype(BF16))
    assert_reads_in_place(function, spec(4, 512, dtype=BF16), spec(512, 64, dtype=I8))


def test_any_axes():
    def function(x):
        return x.sum(1), x.mean((1, 2)), x.sum((1, 3)), x.sum((3, 2, 1)), jnp.einsum("bijk->bj", x)

    assert_invariant(function, normal(ROWS[-1], 70, 3, 33), tolerance=1e-5)


def test_vmap_and_layouts_give_the_same_bits():
    def ways(x, x_t):
        one, rows = invariant(jnp.sum), invariant(total)
        return rows(x), jax.vmap(one)(x), jax.vmap(one, 1)(x_t), rows(x_t.T), jax.vmap(rows, 2)(x_t[None])[:, 0]

    x = normal(9, 2085)
    first, *others = run(ways, x, x.T.copy())
    for other in (*others, invariant(total)(x)):
        assert_same_bits(other, first)


@pytest.mark.parametrize("dtype", slow_after(1, [F32, BF16]), ids=str)
@pytest.mark.parametrize("queries", slow_after(1, [1, 5]))
def test_attention_whatever_the_lengths_of_the_neighbours(dtype, queries):
    def attend(q, k, v, lengths):
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)

    q = normal(ROWS[-1], queries, 4, 32, dtype=dtype)
    k, v = (normal(ROWS[-1], 150, 2, 32, dtype=dtype, seed=seed) for seed in (1, 2))
    lengths = np.random.default_rng(0).integers(1, 151, ROWS[-1], np.int32)
    assert_invariant(attend, q, k, v, lengths, tolerance=3e-2 if dtype == BF16 else 5e-3)


@pytest.mark.slow
def test_per_example_gradients():
    w = normal(300, 300) / 17
    gradient = jax.grad(lambda x: jax.nn.logsumexp(jax.nn.standardize(x) @ w, -1).sum())
    assert_invariant(gradient, normal(ROWS[-1], 300), tolerance=5e-3)


@pytest.mark.parametrize("width", [3, 576, 16384, 49152, 1_000_003])
def test_sums_keep_the_accuracy_of_f32(width):
    """tf32 would round the second row's terms to 1, and one long chain would lose the third row's."""
    rows = [np.random.default_rng(0).uniform(size=width), np.full(width, 1 + 2**-12), np.full(width, 0.1)]
    x = np.stack(rows).astype(F32)
    with jax.default_matmul_precision("bfloat16"):
        np.testing.assert_allclose(run(invariant(total), x), wide(x).sum(1), rtol=4e-6)


def test_special_values_stay_in_their_rows():
    x = np.ones((6, 300), F32)
    x[1, 7], x[2, 299], x[3, 0], x[4, :2], x[5, 5] = np.inf, -np.inf, np.nan, (np.inf, -np.inf), np.finfo(F32).max
    assert_equal(run(invariant(total), x)[:5], np.array([300, np.inf, -np.inf, np.nan, np.nan]))
    np.testing.assert_allclose(run(invariant(total), x)[5], x[5, 5], rtol=2e-7)


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, np.dtype(np.complex64)], ids=str)
def test_other_types(dtype):
    x = (X * (1 + 2j) if dtype.kind == "c" else abs(X) // 2).astype(dtype)
    result = run(invariant(lambda x: lax.reduce_sum(x, (1,))), x)
    assert result.dtype == dtype
    assert_equal(result, wide(x).sum(1))


def test_what_has_no_order_is_left_alone():
    def function(x):
        exact = x.max(1), x.argmin(1), x.astype(int).sum(1), (x > 0).cumsum(1), jnp.sort(x)
        return *exact, x[:, :1].sum(1), x[:, :0].sum(1), x[:0].sum(1), jax.random.key(0)

    assert not sk.report(function, INVARIANT)(X)
    assert jax.jit(invariant(function)).lower(X).as_text() == jax.jit(function).lower(X).as_text()


@pytest.mark.parametrize("config", [None, KERNELS])
def test_other_configs_leave_sums_alone(config):
    assert count_calls(jax.jit(sk.rewrite(total, config)).lower(X).as_text()) == 0
    assert not sk.report(lambda x: (x.sum(), x.cumsum()), config)(X)


def test_a_weak_type_and_the_forced_options_of_products():
    function = sk.rewrite(lambda: lax.reduce_sum(jnp.full(5, 2.0), (0,)), sk.Config(batch_invariant=True, slices=3))
    assert (run(function), jax.typeof(function()).weak_type) == (10, True)


def scaled_total(x):
    return total(x * 3) / 2


def through_custom_rules(x):
    function = jax.custom_jvp(total)
    function.defjvp(lambda primals, tangents: (total(*primals), total(*tangents)))
    return jax.jvp(function, (x,), (x * x,))


TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x * x,)),
    "grad": lambda f: jax.grad(lambda x: (f(x) ** 2).sum()),
    "hessian": lambda f: jax.hessian(lambda x: (f(x) ** 2).sum()),
    "transpose": lambda f: lambda x: (f(x), jax.linear_transpose(f, x)(x[:, 0])),
    "vmap": lambda f: lambda x: [jax.vmap(f, axis)(x) for axis in range(3)],
    "scan": lambda f: lambda x: lax.map(f, x),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: (f(x) ** 2).sum())),
    "jet": lambda f: lambda x: jet.jet(f, (x,), ([x, x * x],)),
    "rewrite": lambda f: sk.rewrite(invariant(f), KERNELS),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    transform = TRANSFORMS[name]
    assert_close(run(transform(invariant(scaled_total)), X), reference(transform(scaled_total), X), 1e-6)


def test_custom_rules():
    assert_equal(run(invariant(through_custom_rules), X, calls=2), reference(through_custom_rules, X))


def test_the_transpose_is_exact_and_needs_no_kernel():
    cotangent = normal(4, 10)
    transposed = jax.jit(jax.linear_transpose(invariant(total), X))
    assert count_calls(transposed.lower(cotangent).as_text()) == 0
    assert_equal(transposed(cotangent)[0], np.broadcast_to(cotangent[:, None], X.shape))


def test_a_policy_that_saves_dots_saves_no_sum(capsys):
    function = jax.checkpoint(invariant(lambda x: jnp.sin(total(x))), policy=sk.dots_saveable)
    print_saved_residuals(function, X)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["f32[4,6,10]"]


@pytest.mark.slow
def test_checkify_and_sparsify():
    error, _ = checkify.checkify(invariant(total), checkify.nan_checks)(np.array([[np.inf, -np.inf]], F32))
    assert "nan" in error.get()
    error, _ = checkify.checkify(invariant(lambda x: 1 / x), checkify.div_checks)(X)
    assert "division by zero" in error.get()
    assert_equal(sparse.sparsify(invariant(scaled_total))(sparse.BCOO.fromdense(X)).todense(), scaled_total(X))


def test_export_with_symbolic_sizes_and_for_other_platforms():
    rows, x = spec(*jax.export.symbolic_shape("rows, width")), normal(5, 700)
    export = jax.export.export(jax.jit(invariant(scaled_total)), disabled_checks=sk.export_safety_checks())
    assert_same_bits(export(spec(rows.shape[0], 700)).call(x), run(invariant(scaled_total), x))
    any_width = export(rows)
    assert_close(any_width.call(x), reference(scaled_total, x))
    assert_same_bits(any_width.call(x[:2]), any_width.call(x)[:2])
    assert count_calls(lowered_for("cuda", invariant(total), rows)) == 1
    assert count_calls(lowered_for("tpu", invariant(total), rows)) == 0


@pytest.mark.parametrize(("width", "target"), [(16384, "reduce"), (16385, "gemm")])
def test_a_gpu_adds_a_short_row_without_a_product(width, target):
    assert f"jax_splitk_{target}_v1" in lowered_for("cuda", invariant(total), spec(4, width))
    assert (sk.report(total, INVARIANT, device="H100")(spec(4, width))[0].plan.kernel == "reduce") == (
        target == "reduce"
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_a_sharded_batch(axis_type):
    manual = axis_type == AxisType.Manual
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit if manual else axis_type,), devices=jax.devices("cpu"))
    x = normal(8, 700)
    expected = reference(invariant(scaled_total), x)
    with jax.set_mesh(mesh):
        function = jax.jit(invariant(jax.shard_map(scaled_total, out_specs=jax.P("x")) if manual else scaled_total))
        by_rows = jax.device_put(x, NamedSharding(mesh, jax.P("x")))
        text = function.lower(by_rows).compile().as_text()
        assert ("jax_splitk_gemm" in text, "all-gather" in text) == (True, False)
        assert_same_bits(function(by_rows), expected)
        assert_equal(jax.jit(jax.grad(lambda x: function(x).sum()))(by_rows), np.full_like(x, 1.5))


def test_a_sum_across_devices_is_named():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    by_hand = jax.shard_map(lambda x: lax.psum(x, "x"), out_specs=jax.P())
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P(None, "x"))
        assert_equal(invariant(total)(x), X.sum(1))
        first, second = sk.report(lambda x: (total(x), by_hand(x)), INVARIANT)(x)
    assert (first.plan.kernel, "across devices" in first.reason) == ("xla", True)
    assert (second.plan.kernel, "psum" in second.reason) == ("xla", True)


def in_pallas(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = total(x_ref[...])

    return pl.pallas_call(kernel, out_shape=spec(4, 10), interpret=True)(x)


def sum_of_two(a, b):
    return jnp.stack([a, b]).sum()


UNPROMISED = {
    "conv_general_dilated": lambda x: lax.conv(x, x[:2, :, :3], (1,), "VALID"),
    "cumsum": lambda x: x.cumsum(1),
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 1),
    "reduce_prod": lambda x: x.prod(1),
    "reduce_window_sum": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1, 1, 1), "VALID"),
    "scatter-add": lambda x: jax.ops.segment_sum(x, jnp.array([0, 1, 0, 0]), 2),
    "atan": jnp.arctan,
    "fft": jnp.fft.fft,
    "lu": lambda x: lax.linalg.lu(x)[0],
    "pure_callback": lambda x: jax.pure_callback(np.negative, spec(*x.shape), x),
    "pallas_call": in_pallas,
    "reduce": lambda x: lax.reduce(x, 0.0, sum_of_two, (1,)),
}


@pytest.mark.parametrize("name", UNPROMISED)
def test_what_cannot_be_promised_runs_and_is_named(name):
    function = UNPROMISED[name]
    assert_close(reference(invariant(function), X), reference(function, X))
    report = sk.report(function, INVARIANT, device="cpu")(X)
    assert {entry.plan.kernel for entry in report} == {"xla"}
    assert report[0].operation == name
    assert all("may depend on the batch" in entry.reason and name in entry.reason for entry in report)
    assert f"0 of {len(report)} other operations are batch-invariant" in str(report)


def test_a_rewritten_function_inside_a_scalar_body():
    assert_equal(reference(lambda x: lax.reduce(x, 0.0, invariant(sum_of_two), (1,)), X), X.sum(1))


def test_a_sum_on_the_host_is_xlas_and_is_named():
    (entry,) = sk.report(offloaded(total), INVARIANT, device="H100")(X)
    assert (entry.plan.kernel, "host" in entry.reason) == ("xla", True)
    for function in (invariant(offloaded(total)), offloaded(invariant(total))):
        assert count_calls(jax.jit(function).trace(X).lower(lowering_platforms=("cuda",)).as_text()) == 0


def test_a_sum_past_the_limits_is_named():
    x = spec(2, 2_000_000_001)
    (entry,) = sk.report(total, INVARIANT)(x)
    assert (entry.plan.kernel, "the limit is" in entry.reason) == ("xla", True)
    assert count_calls(lowered_for("cuda", invariant(total), x)) == 0


@pytest.mark.parametrize(("device", "platform"), [("H100", "cuda"), ("cpu", "cpu")])
def test_report_lists_sums_and_where_holds_them_back(device, platform):
    def function(x, w):
        return jax.nn.softmax(x @ w)

    args = spec(8, 512), spec(512, 64)
    dot, row_sum = report = sk.report(function, INVARIANT, device=device)(*args)
    assert (dot.operation, row_sum.operation, row_sum.product) == ("dot", "reduce_sum", "f32[8,64] -> f32[8]")
    assert "test_reductions.py" in row_sum.source
    assert str(report).endswith("1 of 1 other operations are batch-invariant\n1 of 1 dots run on jax_splitk's kernels")
    assert sk.report(invariant(function), device=device)(*args)[1].plan == row_sum.plan
    assert count_calls(lowered_for(platform, invariant(function), *args)) == 2
    only_dots = invariant(function, where=lambda entry: entry.operation == "dot")
    assert count_calls(lowered_for(platform, only_dots, *args)) == 1


def test_a_function_that_is_rewritten_as_it_runs():
    numpyro = pytest.importorskip("numpyro")
    model = invariant(lambda x: numpyro.deterministic("total", total(x)))
    assert_equal(run(lambda x: numpyro.handlers.trace(model).get_trace(x)["total"]["value"], X), X.sum(1))

"""report, and the `where` that it shares with rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, KERNELS, LONG, assert_equal, count_calls, import_nnx, integers, lowered_for, spec
from jax import lax

import jax_splitk as sk

X, W = integers(3, 6), integers(6, 6)


def counts(function, *args, platform="cpu"):
    """The custom calls, and XLA's dots."""
    text = lowered_for(platform, function, *args)
    return count_calls(text), text.count("stablehlo.dot_general")


def test_report():
    def function(x, w, z):
        gram = x.T @ x
        return jax.jit(lambda: x @ w)(), gram, z @ z, sk.gemm(w, w, config=KERNELS)

    report = sk.report(function)(spec(LONG, 8), np.ones((8, 8), F32), spec(2, 2, dtype=np.int16))
    assert [entry.plan.kernel != "xla" for entry in report] == [True, False, False, True]
    first = function.__code__.co_firstlineno
    for entry, line in zip(report, (1, 2, 2, 2), strict=True):
        assert f"test_report.py:{first + line}" in entry.source
    assert report[0].product == f"f32[8,{LONG}] x f32[{LONG},8] -> f32[8,8]"
    x = spec(LONG, 8)
    assert report[0].plan == sk.plan(x, x, trans_a=True)
    for entry, word in zip(report, ("long", "K = 8", "int16", "fallback=False"), strict=True):
        assert word in entry.reason
        assert entry.reason in str(report)
    assert str(report).endswith("2 of 4 dots run on jax_splitk's kernels")


def test_report_finds_the_line_that_called_into_jax():
    (entry,) = sk.report(lambda x: jnp.cov(x))(spec(4, LONG))
    assert "test_report.py" in entry.source


def test_report_leaves_out_what_does_not_run():
    assert len(sk.report(lambda x, y: jnp.linalg.solve(x.T @ x, y))(spec(LONG, 4), spec(4))) == 1


def test_report_changes_nothing():
    nnx = import_nnx()
    model = nnx.Sequential(nnx.Linear(6, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    assert len(sk.report(model)(X)) == 1
    assert not model.layers[1].mean[...].any()


def test_equal_products_are_printed_once():
    def model(x, layers):
        for up, down in layers:
            x = jax.nn.relu(x @ up) @ down
        return x

    layers = [(spec(1024, LONG, dtype=BF16), spec(LONG, 1024, dtype=BF16))] * 32
    report = sk.report(model, device="H100")(spec(8, 1024, dtype=BF16), layers)
    header, *rows, total = str(report).splitlines()
    assert (len(report), header.split()[0], [row.split()[0] for row in rows]) == (64, "count", ["32", "32"])
    for row, entry in zip(rows, report, strict=False):
        assert all(word in row for word in (entry.product, entry.plan.kernel, entry.reason, "test_report.py:"))
    assert "of 64 dots" in total
    assert str(sk.report(abs)(X)) == "0 of 0 dots run on jax_splitk's kernels"


def test_device():
    x, w = spec(16, LONG, dtype=BF16), spec(LONG, 64, dtype=BF16)
    for device in ("H100", "A100", "cpu", jax.devices("cpu")[0]):
        assert [entry.plan for entry in sk.report(jnp.matmul, device=device)(x, w)] == [sk.plan(x, w, device=device)]
    assert sk.plan(x, w, device="H100") != sk.plan(x, w, device="cpu")
    with pytest.raises(ValueError, match="abacus"):
        sk.report(jnp.matmul, KERNELS, device="abacus")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.T @ x,
        lambda x, w: (x * w[:, None]).T @ x,
        lambda x, w: jax.jit(lambda y: y.T @ x)(x * w[:, None]),
        lambda x, w: jax.jit(lambda x: x * w[:, None])(x).T @ x,
        lambda x, w: (y := jnp.einsum("ij,kj->ki", x[:8], x)).T @ y,
        lambda x, w: lax.scan(lambda _, x: (None, x.T @ x), None, x[None])[1],
    ],
)
@pytest.mark.parametrize(("device", "platform"), [("H100", "cuda"), ("cpu", "cpu")])
def test_report_agrees_with_the_program(function, device, platform):
    args = spec(2**20, 64), spec(2**20)
    kernels = [entry.plan.kernel != "xla" for entry in sk.report(function, device=device)(*args)]
    assert counts(sk.rewrite(function), *args, platform=platform) == (kernels.count(True), kernels.count(False))


def two_lines(x, w):
    y = jnp.cov(x.T @ w)
    return y, jnp.cov(x.T @ w)


@pytest.mark.parametrize("config", [KERNELS, sk.Config(batch_invariant=True), sk.Config(slices=2)])
def test_where_sees_the_entries_of_report_and_holds_products_back(config):
    everything, seen = sk.report(two_lines, config)(W, W), []
    half = 3 if config.batch_invariant else 2  # It lists the sum of the mean too.

    def first_line(entry):
        seen.append(entry)
        return entry.source.split(":")[1] == everything[0].source.split(":")[1]

    assert counts(sk.rewrite(two_lines, config, where=first_line), W, W) == (half, 2)
    assert seen == list(everything)
    report = sk.report(two_lines, config, where=first_line)(W, W)
    assert report[:half] == everything[:half]
    assert [(entry.plan.kernel, "where" in entry.reason) for entry in report[half:]] == [("xla", True)] * half


def test_where_with_the_default_config():
    def function(x):
        return x.T @ x

    assert counts(sk.rewrite(function, where=lambda entry: True), spec(LONG, 8)) == (1, 0)
    assert counts(sk.rewrite(function, where=lambda entry: False), spec(LONG, 8)) == (0, 1)
    assert counts(sk.rewrite(function, where=lambda entry: True), spec(*jax.export.symbolic_shape("k, 8"))) == (1, 0)


def test_where_is_asked_about_custom_rules_and_not_about_direct_calls():
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, x.T @ g))

    def loss(w):
        return sk.matmul(product(X, w), W, config=KERNELS).sum()

    gradient = jax.value_and_grad(sk.rewrite(loss, KERNELS, where=lambda entry: entry.product.endswith("f32[6,6]")))
    assert counts(gradient, W) == (3, 1)
    assert_equal(gradient(W)[1], X.T @ np.ones((3, 6)) @ W.T)


def test_where_may_change_its_mind_and_compiles_each_choice_once(compilations):
    allowed = [True]
    function = sk.rewrite(jax.jit(lambda x, w: x @ w), KERNELS, where=lambda entry: allowed[0])
    function(X, W)
    compilations.clear()
    assert_equal(function(X, W), X @ W)
    assert not compilations
    allowed[0] = False
    assert counts(function, X, W) == (0, 1)

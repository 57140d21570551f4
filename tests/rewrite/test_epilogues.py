"""rewrite folds the arithmetic that follows a product into its epilogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import Compiled, Program, compile_all
from helpers import (
    BF16,
    F32,
    I8,
    I32,
    KERNELS,
    LONG,
    assert_close,
    assert_equal,
    count_calls,
    integers,
    lowered_for,
    reference,
    run,
    spec,
)
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType

import jax_splitk as sk

X, W, V, R = integers(4, 8), integers(8, 6) / 4, integers(6), integers(4, 6, seed=1)
ARGS = X, W, V, R
CODES = sk.Quantized(integers(8, 6, dtype=I8), integers(2, 6), dtype=F32)


def epilogues(function, *args, config=KERNELS):
    """The steps that each product has taken in."""
    return [x.reason.partition("its epilogue has ")[2] for x in sk.report(function, config)(*args)]


def layer(x, w, v, r):
    return jax.nn.silu(x @ w * v + r + v)


def gated(x, w, v, r):
    return x @ (2 * w) * jax.nn.silu(x @ w + v)


FOLDED = {
    "everything": (layer, "a factor, an addend, a bias, silu"),
    "literals": (lambda x, w, v, r: 2 + 0.5 * (x @ w), "a factor, a bias"),
    "rows": (lambda x, w, v, r: jax.nn.relu(x @ w * R[:, :1] + v), "a factor, a bias, relu"),
    "transposed": (lambda x, w, v, r: jax.nn.gelu(r.T + (x @ w).T * v[:, None]), "a factor, an addend, gelu"),
    "casts": (lambda x, w, v, r: (x @ w + v).astype(BF16) + r.astype(BF16), "a bias, an addend"),
    "gate": (gated, "a factor", "a bias, silu"),
    "two_products": (lambda x, w, v, r: x @ w * v + x @ -w, "a factor, an addend", ""),
    "direct_call": (lambda x, w, v, r: sk.matmul(x, w, config=KERNELS) * v + r, "a factor, an addend"),
    "direct_addend": (lambda x, w, v, r: sk.gemm(x, w, bias=v, config=KERNELS) * v + x @ w, "", ""),
    "quantized": (lambda x, w, v, r: sk.matmul(x, CODES, config=KERNELS) * v + r, "a factor, an addend"),
    # The rest stop at a step that no epilogue can do.
    "factor_after_a_sum": (lambda x, w, v, r: (x @ w + v) * r, "a bias"),
    "sum_after_an_activation": (lambda x, w, v, r: jax.nn.relu(x @ w) + r, "relu"),
    "used_twice": (lambda x, w, v, r: ((y := x @ w + v), jax.nn.gelu(y)), "a bias"),
    "part_of_an_activation_is_used": (lambda x, w, v, r: ((s := lax.logistic(y := x @ w)), y * s), ""),
    "another_activation": (lambda x, w, v, r: (y := x @ w) * lax.logistic(1.702 * y), ""),
    "another_derivative": (lambda x, w, v, r: jnp.maximum(x @ w, 0), ""),
    "computed_addend": (lambda x, w, v, r: x @ w + jnp.sin(r), ""),
    "larger_result": (lambda x, w, v, r: x[:1] @ w + r, ""),
    "wider_result": (lambda x, w, v, r: (x.astype(BF16) @ w.astype(BF16)).astype(F32) + r, ""),
}


@pytest.mark.parametrize("case", FOLDED)
def test_values(case):
    function, *expected = FOLDED[case]
    assert epilogues(function, *ARGS) == expected
    assert_close(run(sk.rewrite(function, KERNELS), *ARGS, calls=len(expected)), reference(function, *ARGS))


def test_the_kernel_does_all_of_it():
    text = lowered_for("cpu", sk.rewrite(layer, KERNELS), *ARGS)
    assert count_calls(text) == 1
    assert not [name for name in ("multiply", "add", "exponential") if f"stablehlo.{name}" in text]
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(sk.rewrite(layer, KERNELS))(*ARGS).eqns] == [
        "jax_splitk",
        "reduce_sum",
    ]


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.silu])
def test_what_is_not_finite(activation):
    def function(r):
        return activation(jnp.dot(X.astype(BF16), W.astype(BF16)) + r)

    r = np.resize([np.nan, np.inf, -np.inf, 1e30, -1e30], R.shape).astype(BF16)
    assert epilogues(function, r) == [f"an addend, {activation.__name__}"]
    assert_equal(run(sk.rewrite(function, KERNELS), r), reference(function, r))


def test_integer_sums_are_scaled():
    def function(x, w, v):
        return (lax.dot(x, w, preferred_element_type=I32).astype(F32) * v).astype(BF16)

    args = X.astype(I8), integers(8, 6, dtype=I8), V
    assert epilogues(function, *args) == ["a factor"]
    assert_equal(run(sk.rewrite(function, KERNELS), *args), reference(function, *args))


def test_a_symmetric_product_takes_an_addend_that_is_not():
    def function(x, r):
        return x.T @ x + r

    args = integers(LONG, 8), integers(8, 8)
    assert epilogues(function, *args, config=None) == ["an addend"]
    assert_equal(run(sk.rewrite(function), *args), reference(function, *args))


def test_products_that_share_a_read_keep_it():
    args = integers(2**16, 32), integers(2**16), integers(32, 32)
    assert count_calls(lowered_for("cpu", sk.rewrite(lambda x, y, r: (x.T @ x + r, x.T @ y)), *args)) == 1


def test_invariant_bits_are_those_of_the_steps():
    invariant = sk.Config(batch_invariant=True)
    assert epilogues(FOLDED["direct_call"][0], *ARGS, config=invariant) == [""]
    assert epilogues(lambda x, w: sk.matmul(x, w, config=invariant) * 2, X, W) == [""]


@pytest.mark.parametrize("held", ["silu", "a factor"])
def test_where_holds_back_one_product_of_a_gate(held):
    rewritten = sk.rewrite(gated, KERNELS, where=lambda entry: held not in entry.reason)
    assert count_calls(jax.jit(rewritten).lower(*ARGS).as_text()) == 1
    assert_close(rewritten(*ARGS), reference(gated, *ARGS))


def gradient(function):
    return jax.grad(lambda *args: (function(*args) * R).sum(), (0, 1, 2, 3))


TRANSFORMS = {
    "grad": gradient,
    "jvp": lambda f: lambda x, w, v, r: jax.jvp(lambda v: f(x, w, v, r), (v,), (1 - v,)),
    "vmap": lambda f: (
        lambda x, w, v, r: jax.vmap(f, (0, None, None, 1))(jnp.stack([x, -x]), w, v, jnp.stack([r, r], 1))
    ),
    "vmap_of_the_epilogue": lambda f: lambda x, w, v, r: jax.vmap(f, (None, None, 0, None))(x, w, r, r),
    "checkpoint": lambda f: gradient(jax.checkpoint(f, policy=sk.dots_saveable)),
}


@pytest.mark.parametrize(("name", "function"), [*((name, layer) for name in TRANSFORMS), ("grad", gated)])
@jax.default_matmul_precision("highest")
def test_transforms(name, function):
    transform = TRANSFORMS[name]
    expected = reference(transform(function), *ARGS)
    assert_close(run(transform(sk.rewrite(function, KERNELS)), *ARGS), expected)
    assert_close(run(sk.rewrite(transform(function), KERNELS), *ARGS), expected)


def test_transpose():
    def function(x, r):
        return x @ W * V + r

    assert epilogues(function, X, R) == ["a factor, an addend"]
    assert_equal(run(jax.linear_transpose(sk.rewrite(function, KERNELS), X, R), R), ((R * V) @ W.T, R))


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_checkpoint_saves_what_it_saved(policy):
    def saved(function):
        pullback = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *(x.astype(BF16) for x in ARGS))
        return sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(pullback))

    plain = jax.checkpoint(layer, policy=policy)
    assert saved(sk.rewrite(plain, KERNELS)) == saved(plain)


def test_checkify_finds_a_nan_from_the_epilogue():
    checked = jax.jit(checkify.checkify(sk.rewrite(layer, KERNELS), checkify.nan_checks))
    assert [checked(X, W, v, R)[0].get() is None for v in (V, V + np.inf)] == [True, False]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_k_gets_the_epilogue_once(kind):
    mesh = jax.make_mesh((2, 2), ("k", "n"), axis_types=(kind,) * 2, devices=jax.devices("cpu"))
    specs = jax.P(None, "k"), jax.P("k", "n"), jax.P("n"), jax.P()

    def function(x, w, v, r):
        y = jnp.dot(x, w, out_sharding=jax.P(None, "n") if kind == AxisType.Explicit else None)
        return jax.nn.silu(y * v + r + v)

    with jax.set_mesh(mesh):
        args = list(map(jax.device_put, ARGS, specs))
        assert epilogues(function, *args) == [FOLDED["everything"][1]]
        compiled = jax.jit(sk.rewrite(function, KERNELS)).lower(*args).compile()
        result = compiled(*args)
    assert "jax_splitk_gemm" in compiled.as_text()
    assert_close(result, reference(layer, *ARGS))


def test_shard_map():
    def function(x, w, v, r):
        return jax.nn.gelu(x @ w * 0.5 + v + r)

    mesh, rows = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("m",)), jax.P("m")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(rows, jax.P(), jax.P(), rows), out_specs=rows)
    assert epilogues(mapped, *ARGS)[0].endswith("gelu")
    assert_close(run(sk.rewrite(mapped, KERNELS), *ARGS), reference(function, *ARGS))
    assert_close(run(gradient(sk.rewrite(mapped, KERNELS)), *ARGS), reference(gradient(function), *ARGS))


def block(x, gate, up, down, bias):
    return x + (jax.nn.silu(x @ gate + bias) * (x @ up)) @ down


MATRIX = spec(4096, 4096, dtype=BF16)
BLOCK = spec(16, 4096, dtype=BF16), MATRIX, MATRIX, MATRIX, spec(4096, dtype=BF16)
PROGRAMS = {"jax": Program(block, BLOCK), "rewrite": Program(sk.rewrite(block), BLOCK)}


def test_where_no_kernel_runs_the_program_is_the_one_that_xla_had():
    *stacked, last = sk.report(block, device="H100")(*BLOCK)
    assert "epilogue" in last.reason and all("share one call" in x.reason for x in stacked)
    assert stacked[0].reason.endswith("a bias, silu, a gate")

    def instructions(function):
        with jax.default_device(jax.devices("cpu")[0]):
            return Compiled(jax.jit(function).lower(*BLOCK).compile().as_text(), 0, 0).instructions

    assert instructions(sk.rewrite(block)) == instructions(block) != []


def test_a_block_is_two_launches_and_needs_only_their_workspace():
    compiled = compile_all(__file__, "PROGRAMS")
    ours, theirs = compiled["rewrite"], compiled["jax"]
    assert (ours.calls, ours.text.count(" fusion("), ours.text.count(" copy(")) == (2, 0, 0)
    assert ours.temporary_bytes <= theirs.temporary_bytes + 16 * 2**20

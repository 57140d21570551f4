"""With the default config, a program compiled for a GPU is no worse than JAX alone makes it."""

import functools

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import Program, compile_all
from helpers import BF16, F32, F64, I8, I32, KERNELS, assert_equal, count_calls, integers, offloaded, spec
from jax import lax

import jax_splitk as sk
from jax_splitk._lowering.copies import XLA_MAKES_COPIES
from jax_splitk._product.history import SLICES_IN_PLACE

WORKSPACE = 16 * 2**20  # More than any of these products sets aside, and at most half of what a copy would take.
ROWS, K, N = 2**19, 8192, 4096
X, TALL, WEIGHTS = spec(8, K, dtype=BF16), spec(ROWS, 32), spec(ROWS)
W8, SCALES = spec(K, N, dtype=I8), spec(N, dtype=BF16)


def dequantise(w, scales):
    return w.astype(BF16) / scales  # `rewrite` would take a multiplication into the kernel.


def weighted_gram(dot, x, w):
    return dot((x * w[:, None]).T, x)


def mlp_gradient(activation, dot, layers, x):
    def loss(layers):
        return (functools.reduce(lambda x, w: activation(dot(x, w)), layers, x) ** 2).sum()

    return jax.grad(loss)(layers)


def mlp(rows):
    return [spec(8, 64), spec(64, 64)], spec(rows, 8)


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


# Each takes the function that multiplies, and then arrays of the given types.
FUSED = {
    "weights": (weighted_gram, TALL, WEIGHTS),
    "cast": (lambda dot, x, w: dot(x, w.astype(BF16)), X, spec(K, N)),
    "one_hot": (lambda dot, i, x: dot(jax.nn.one_hot(i, 16).T, x), spec(ROWS, dtype=I32), TALL),
    "difference": (lambda dot, x, y: dot(x - y, x - y), spec(2**24), spec(2**24)),
    "f64_vector": (lambda dot, w, x: dot(w, jnp.exp(x)), spec(ROWS, dtype=F64), spec(ROWS, 32, dtype=F64)),
    "lookup": (lambda dot, v, i, table: dot(v, table[i], precision="highest"), spec(K), W8, spec(16)),
    "columns": (lambda dot, x, w: dot(x, w[:, :N]), X, spec(K, 2 * N, dtype=BF16)),
    "concatenation": (lambda dot, x, y: dot(jnp.hstack([x, y]).T, y), spec(ROWS, 64), spec(ROWS, 64)),
    "few_rows_by_scaled_weights": (lambda dot, x, w, s: dot(x, w.astype(BF16) * s), X, W8, SCALES),
    "made_in_a_callee": (lambda dot, x, w, s: dot(x, jax.jit(dequantise)(w, s)), X, W8, SCALES),
    "made_by_the_caller": (lambda dot, x, w, s: jax.jit(lambda x, w: dot(x, w))(x, dequantise(w, s)), X, W8, SCALES),
    "checkpoint": (lambda dot, x, w, s: jax.checkpoint(dot)(x, dequantise(w, s)), X, W8, SCALES),
    "custom_jvp": (lambda dot, x, w, s: with_custom_jvp(lambda x, w: dot(x, w))(x, dequantise(w, s)), X, W8, SCALES),
}
# These also say how many products are worth moving.
MOVED = {
    "batch_of_one": (1, lambda dot, x: dot(x.mT, x), spec(1, ROWS, 32)),
    "widened_in_a_callee": (1, lambda dot, x, w: dot(x, jax.jit(lambda w: w.astype(BF16))(w)), X, W8),
    "small_activations": (1, lambda dot, x, w: dot(jnp.tanh(x), w), X, spec(K, N, dtype=BF16)),
    "one_layer_of_many": (int(SLICES_IN_PLACE), lambda dot, x, w: dot(x, w[1]), X, spec(3, K, N, dtype=BF16)),
    "padded_by_xla": (int(XLA_MAKES_COPIES), weighted_gram, spec(500_000, 32), spec(500_000)),
    "f64": (1, weighted_gram, spec(ROWS, 32, dtype=F64), spec(ROWS, dtype=F64)),
    "tanh_gradient": (2, functools.partial(mlp_gradient, jnp.tanh), *mlp(2**18)),
}


def update_cache(cache, x, w):
    return lax.dynamic_update_slice(cache, (x @ w)[None], (1, 0, 0))


def on_host(a, b, config=None):
    return offloaded(functools.partial(sk.matmul, config=config))(a, b)


CACHE = spec(2048, 8, N, dtype=BF16), X, spec(K, N, dtype=BF16)
INVARIANT = functools.partial(sk.matmul, config=sk.Config(batch_invariant=True))
PROGRAMS = {
    "donated": Program(sk.rewrite(update_cache), CACHE, donate_argnums=(0,)),
    "invariant": Program(lambda x, w: INVARIANT(x, w.astype(BF16)), (X, W8)),
    "forced": Program(functools.partial(sk.matmul, config=sk.Config(slices=4)), (X, spec(K, 64, dtype=BF16))),
    "host": Program(on_host, (spec(16, K, dtype=F32), spec(K, 32, dtype=F32))),
}
for name, (function, *specs) in (FUSED | {name: case[1:] for name, case in MOVED.items()}).items():
    PROGRAMS[f"{name} jax"] = Program(functools.partial(function, jnp.matmul), specs)
    PROGRAMS[f"{name} rewrite"] = Program(sk.rewrite(functools.partial(function, jnp.matmul)), specs)
    PROGRAMS[f"{name} matmul"] = Program(functools.partial(function, sk.matmul), specs)


@pytest.fixture(scope="module")
def compiled():
    return compile_all(__file__, "PROGRAMS")


@pytest.mark.parametrize("way", ["rewrite", "matmul"])
@pytest.mark.parametrize("case", FUSED)
def test_what_xla_fuses_compiles_to_the_program_that_xla_had(compiled, case, way):
    ours, theirs = compiled[f"{case} {way}"], compiled[f"{case} jax"]
    assert ours.instructions == theirs.instructions != []
    assert ours.temporary_bytes == theirs.temporary_bytes


@pytest.mark.parametrize("way", ["rewrite", "matmul"])
@pytest.mark.parametrize("case", MOVED)
def test_what_moves_needs_no_more_memory_than_a_workspace(compiled, case, way):
    ours, theirs = compiled[f"{case} {way}"], compiled[f"{case} jax"]
    assert ours.calls == MOVED[case][0]
    assert ours.temporary_bytes <= theirs.temporary_bytes + WORKSPACE


def test_a_donated_array_is_still_updated_in_place(compiled):
    ours = compiled["donated"]
    assert (ours.calls, ours.aliased_bytes) == (1, 2 * CACHE[0].size)
    assert ours.temporary_bytes <= WORKSPACE


def test_invariant_mode_reads_8_bit_weights_as_they_are(compiled):
    assert compiled["invariant"].calls == 1
    assert compiled["invariant"].temporary_bytes <= WORKSPACE


def test_forced_options_need_no_device_to_ask(compiled):
    assert compiled["forced"].calls == 1


def test_a_product_on_the_host_is_xlas(compiled):
    assert compiled["host"].calls == 0
    assert "host" in compiled["host"].text.lower()


def test_a_gpu_program_refuses_a_kernel_on_the_host():
    traced = jax.jit(functools.partial(on_host, config=KERNELS)).trace(spec(16, K), spec(K, 32))
    assert count_calls(traced.lower(lowering_platforms=("cpu",)).as_text()) == 1
    with pytest.raises(ValueError, match="device_host"):
        traced.lower(lowering_platforms=("cuda",))


def test_report_sees_that_a_product_is_on_the_host():
    specs = spec(16, K), spec(K, 32)
    assert [sk.report(f, device="H100")(*specs)[0].plan.kernel == "xla" for f in (sk.matmul, on_host)] == [False, True]


@pytest.mark.gpu
def test_a_product_on_the_host_runs():
    a, b = integers(16, K), integers(K, 32)
    lowered = jax.jit(on_host).lower(a, b)
    assert count_calls(lowered.as_text()) == 0
    assert_equal(lowered.compile()(a, b), a @ b)

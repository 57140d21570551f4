"""rewrite recognises weights that the program widens from codes, and gives the product the codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    E4M3,
    F32,
    I8,
    I32,
    KERNELS,
    assert_close,
    assert_equal,
    assert_same_bits,
    integers,
    lowered_for,
    normal,
    operands_on_cpu,
    reference,
    run,
    spec,
    wide,
)
from jax import lax
from jax.sharding import AxisType
from quantized_helpers import E2M1, E8M0, I4, U4, U8, exact

import jax_splitk as sk

M, K, N, G = 3, 32, 6, 8
X, S = integers(M, K), integers(K // G, N) / 2
Q, Z = (np.random.default_rng(size).integers(0, 16, (size, N)).astype(U4) for size in (K, K // G))
ARGS = X, Q, S, Z
SCALED, SHIFTED = "a b b_scales", "a b b_scales b_zeros"


def in_blocks(q, s, z=None, dtype=F32):
    w = q.astype(dtype).reshape(len(s), -1, q.shape[1])
    w = w if z is None else w - z.astype(dtype)[:, None]
    return (w * s[:, None]).reshape(q.shape)


def plain(x, q, s, z):
    return x @ in_blocks(q, s, z)


def like_qwix(x, q, s, z):
    """What its `dot_general` traces to."""
    w, z = q.astype(s.dtype), z.astype(s.dtype)
    w = (w.reshape(-1, G, N) - z.reshape(-1, 1, N)).reshape(K, N)
    return lax.dot(x, (w.reshape(-1, G, N) * s.reshape(-1, 1, N)).reshape(K, N))


def repeated(x):
    return jnp.repeat(x, G, 0)


def by_outputs(x, q, s, z):
    """Stored as `[n, k]`, and widened as a flat list of blocks."""
    q, s = lax.optimization_barrier((q.T, s.T))
    return x @ (s.reshape(-1, 1) * q.reshape(-1, G).astype(F32)).reshape(N, K).T


def stacked(x, q, s, z):
    layers = jax.tree.map(lambda y: jnp.stack([y, y[::-1]]), (q, s, z))
    return lax.scan(lambda x, w: (-x, plain(x, *w)), x, layers)[1]


def stored_in_blocks(x, q, s, z):
    return x @ (lax.optimization_barrier(q.reshape(-1, G, N)).astype(F32) * s[:, None]).reshape(K, N)


FOUND = {
    "blocks": (plain, SHIFTED),
    "qwix": (like_qwix, SHIFTED),
    "repeat": (lambda x, q, s, z: x @ ((q.astype(F32) - repeated(z).astype(F32)) * repeated(s)), SHIFTED),
    "by_outputs": (by_outputs, SCALED),
    "stored_in_blocks": (stored_in_blocks, SCALED),
    "on_the_left": (lambda x, q, s, z: in_blocks(q, s).T @ x.T, "a b a_scales"),
    "heads": (
        lambda x, q, s, z: jnp.tensordot(x.reshape(M, 8, 4), in_blocks(q, s).reshape(8, 4, N)),
        SCALED,
    ),
    "square_blocks": (lambda x, q, s, z: x @ (q.astype(F32) * jnp.repeat(repeated(s[:, :2]), 3, 1)), SCALED),
    "short_block": (lambda x, q, s, z: x[:, :30] @ (q[:30].astype(F32) * repeated(s)[:30]), SCALED),
    "dequantize": (lambda x, q, s, z: x @ sk.Quantized(q, s, z, block=(9, 1), dtype=F32).dequantize(), SHIFTED),
    "one_zero": (lambda x, q, s, z: x @ ((q.astype(I8) - 8).astype(F32) * repeated(s)), SHIFTED),
    "integer_zeros": (lambda x, q, s, z: x @ ((q.astype(I32) - repeated(z.astype(I32))) * repeated(s)), SHIFTED),
    "integer_scales": (lambda x, q, s, z: x @ (q.astype(F32) * repeated(z).astype(F32)), SCALED),
    "rounded_scales": (lambda x, q, s, z: x @ (q.astype(F32) * repeated(s * 1.3).astype(I8).astype(F32)), SCALED),
    "scales_from_a_product": (lambda x, q, s, z: x @ in_blocks(q, (s @ s.T @ s + s).astype(BF16).astype(F32)), SCALED),
    "widened_in_a_callee": (lambda x, q, s, z: x @ jax.jit(jax.jit(in_blocks))(q, s, z), SHIFTED),
    "widened_by_the_caller": (lambda x, q, s, z: jax.jit(lambda w: x @ w)(in_blocks(q, s, z)), SHIFTED),
    "repeated_in_a_callee": (lambda x, q, s, z: x @ (q.astype(F32) * jax.jit(repeated)(s)), SCALED),
    "scan": (stacked, SHIFTED),
    "epilogue": (lambda *args: jax.nn.relu(plain(*args) + integers(N)), "a b bias b_scales b_zeros"),
    # The codes are what the program computes first.
    "wrapping_difference": (lambda x, q, s, z: x @ in_blocks(q.astype(U8) - repeated(z).astype(U8), s), SCALED),
    "wrapping_cast": (lambda x, q, s, z: x @ in_blocks(q.astype(I4), s), SCALED),
}
# No scaled product means these weights.
LEFT = {
    "interleaved": lambda q, s: (q.reshape(G, -1, N) * s).reshape(K, N),
    "blocks_across_rows": lambda q, s: (q.reshape(-1, 8) * s.reshape(-1, 1)).reshape(K, N),
    "other_blocks_of_zeros": lambda q, s: (q - jnp.repeat(s[:2], 16, 0)) * repeated(s),
    "zeros_first": lambda q, s: (repeated(s) - q) * repeated(s),
    "rounded_to_8_bits": lambda q, s: in_blocks(q, s).astype(E4M3).astype(F32),
    "a_scale_each": lambda q, s: q * jnp.abs(repeated(s)),
    "from_the_middle": lambda q, s: q * jnp.repeat(s, G + 1, 0)[4:],
}


@pytest.mark.parametrize("case", FOUND)
def test_forms(case):
    function, expected = FOUND[case]
    rewritten = sk.rewrite(function, KERNELS)
    assert set(operands_on_cpu(rewritten, *ARGS)[-1].split()) == set(expected.split())
    assert_equal(run(rewritten, *ARGS), reference(function, *ARGS))


@pytest.mark.parametrize("case", LEFT)
def test_other_forms_are_left_alone(case):
    rewritten = sk.rewrite(lambda x, q, s: x @ LEFT[case](q.astype(F32), s), KERNELS)
    assert "b_scales" not in str(jax.make_jaxpr(rewritten)(X, Q, S))


@pytest.mark.parametrize(("codes", "scales"), [(I4, BF16), (I8, F32), (E4M3, F32), (E2M1, E8M0)])
def test_it_is_no_less_accurate(codes, scales):
    x, q, s = normal(8, 512, dtype=BF16), (integers(512, 16) * 2).astype(codes), abs(normal(4, 16)).astype(scales)

    def function(x, q, s):
        w = in_blocks(q, s.astype(F32)) if scales == F32 else in_blocks(q, s.astype(BF16), dtype=BF16)
        return jnp.dot(x, w.astype(BF16), preferred_element_type=F32)

    rewritten, expected = sk.rewrite(function, KERNELS), wide(x) @ exact(q, s, None, (128, 1))
    assert operands_on_cpu(rewritten, x, q, s) == [SCALED]
    ours, theirs = (np.linalg.norm(wide(y) - expected) for y in (run(rewritten, x, q, s), function(x, q, s)))
    assert ours <= theirs + 1e-6 * np.linalg.norm(expected)


def gradient(function):
    return jax.value_and_grad(lambda *args: (function(*args) * integers(M, N)).sum(), (0, 2))


def frozen(x, q, s, z):
    return x @ lax.stop_gradient(in_blocks(q, s, z))


def with_a_rule(x, q, s, z):
    def rule(primals, tangents):
        (x, q, s), (dx, _, ds) = primals, tangents
        return function(x, q, s), dx @ in_blocks(q, s) + x @ in_blocks(q, ds)

    function = jax.custom_jvp(lambda x, q, s: x @ in_blocks(q, s))
    function.defjvp(rule)
    return function(x, q, s)


@pytest.mark.parametrize("function", [FOUND["widened_in_a_callee"][0], frozen, with_a_rule])
def test_derivatives(function):
    expected = reference(gradient(function), *ARGS)
    for ours in (gradient(sk.rewrite(function, KERNELS)), sk.rewrite(gradient(function), KERNELS)):
        assert any("b_scales" in call for call in operands_on_cpu(ours, *ARGS))
        assert_equal(run(ours, *ARGS), expected)


def test_inside_a_checkpoint():
    function = jax.checkpoint(lambda *args: plain(*args) ** 2, policy=jax.checkpoint_policies.dots_saveable)
    ours = gradient(sk.rewrite(function, KERNELS))
    assert SHIFTED in operands_on_cpu(ours, *ARGS)
    assert_equal(run(ours, *ARGS), reference(gradient(function), *ARGS))


def test_vmap_over_the_scales():
    args, axes = (X, Q, np.stack([S, 1 - S]), Z), (None, None, 0, None)
    for ours in (jax.vmap(sk.rewrite(plain, KERNELS), axes), sk.rewrite(jax.vmap(plain, axes), KERNELS)):
        assert_equal(run(ours, *args), reference(jax.vmap(plain, axes), *args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_sharding(kind):
    types = (AxisType.Auto if kind == AxisType.Manual else kind,)
    mesh, columns = jax.make_mesh((2,), ("n",), axis_types=types, devices=jax.devices("cpu")[:2]), jax.P(None, "n")
    specs, function = (jax.P(), columns, columns, columns), plain
    if kind == AxisType.Manual:
        specs = (jax.P(), columns, jax.P(), columns)
        function = jax.shard_map(lambda x, q, s, z: plain(x, q, s[:, :3], z), in_specs=specs, out_specs=columns)
    with jax.set_mesh(mesh):
        args = list(map(jax.device_put, (X, Q.astype(U8), S, Z.astype(U8)), specs))
        rewritten = sk.rewrite(function, KERNELS)
        compiled = jax.jit(rewritten).lower(*args).compile()
        assert "b_scales" in compiled.as_text()
        assert "all-gather" not in compiled.as_text()
        assert_equal(compiled(*args), jax.jit(function)(*args))
        assert_equal(jax.jit(gradient(rewritten))(*args), jax.jit(gradient(function))(*args))


def test_invariant_bits_do_not_depend_on_which_factor_is_larger():
    def function(x, s):
        return (x.astype(F32) * s) @ in_blocks(jnp.asarray(Q), scales)

    x, s, scales = normal(16, K, dtype=I8), normal(K), normal(K // G, N)
    rewritten = sk.rewrite(function, sk.Config(batch_invariant=True))
    assert_same_bits(run(rewritten, x[:1], s), run(rewritten, x, s)[:1])


LARGE = spec(4096, 1024, dtype=I4), spec(32, 1024, dtype=BF16)


def large(x, q, s):
    return x @ jax.jit(in_blocks, static_argnames="dtype")(q, s, dtype=BF16)


def test_the_default_config_reads_large_weights_in_place():
    args = spec(4, 4096, dtype=BF16), *LARGE
    (entry,) = sk.report(large, device="cpu")(*args)
    assert (entry.product, entry.plan.kernel) == ("bf16[4,4096] x i4[4096,1024] -> bf16[4,1024]", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        ours, theirs = (jax.jit(f).lower(*args).compile().memory_analysis() for f in (sk.rewrite(large), large))
    assert ours.temp_size_in_bytes < theirs.temp_size_in_bytes


def test_where_no_platform_gains_the_program_stays_as_it_is():
    args = spec(512, 4096, dtype=BF16), *LARGE
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(sk.rewrite(large))(*args).eqns][:2] == ["jit", "jax_splitk"]
    assert "jax_splitk_gemm" not in lowered_for("cuda", sk.rewrite(large), *args)


def test_scales_that_xla_applies_inside_its_dot():
    def products(axis, k=4096):
        def function(x, q, s):
            return x @ (q.astype(BF16) * jnp.expand_dims(s, axis))

        args = spec(16, k, dtype=BF16), spec(k, 4096, dtype=I4), spec(4096, dtype=BF16)
        return [(x.plan.kernel != "xla", "i4" in x.product) for x in sk.report(function, device="H100")(*args)]

    assert products(0) + products(1) + products(0, k=512) == [(True, True), (False, False), (False, False)]


def test_a_call_that_holds_all_of_it_stays_a_call():
    def function(x, q, s, z):
        return jax.jit(plain)(x, q.T.T, s.T.T, z)

    jaxpr = jax.make_jaxpr(sk.rewrite(function, KERNELS))(*ARGS)
    assert (jaxpr.eqns[-1].primitive.name, "b_scales" in str(jaxpr)) == ("jit", True)


def test_where_holds_it_back():
    rewritten = sk.rewrite(FOUND["widened_in_a_callee"][0], KERNELS, where=lambda entry: "u4" not in entry.product)
    assert operands_on_cpu(rewritten, *ARGS) == ["dot"]
    assert_equal(rewritten(*ARGS), plain(*ARGS))


def test_qwix():
    qwix = pytest.importorskip("qwix", exc_type=ImportError)
    w = qwix.quantize(normal(K, N), jnp.int4, channelwise_axes=[1], tiled_axes={0: G}, calibration_method="minmax")

    def function(x, w):
        return qwix.einsum("mk,kn->mn", x, w)

    assert "_scales" in operands_on_cpu(sk.rewrite(function, KERNELS), X, w)[0]
    assert_close(run(sk.rewrite(function, KERNELS), X, w), function(X, w), 1e-2)

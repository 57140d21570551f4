"""A `Quantized` as an operand, under every transform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import Program, compile_all
from helpers import (
    BF16,
    F16,
    F32,
    KERNELS,
    LONG,
    REDUCTIONS,
    assert_equal,
    count_calls,
    integers,
    lowered_for,
    run,
    spec,
    wide,
)
from jax.sharding import AxisType, NamedSharding
from quantized_helpers import E2M1, I4, U4, every_code, small

import jax_splitk as sk

IN_F32 = {"preferred_element_type": F32}
matmul = functools.partial(sk.matmul, config=KERNELS, **IN_F32)
X = integers(4, 80, dtype=BF16)


def ones_scaled_by(*scales, group):
    """Activations and `[8, k]` weights of ones."""
    k = len(scales) * group
    return np.ones((4, k), BF16), sk.Quantized(np.ones((8, k), I4), np.tile(np.array(scales, BF16), (8, 1)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_slice_may_start_inside_a_group(reduction):
    configs = [sk.Config(slices=slices, reduction=reduction) for slices in range(1, 7)]
    results = run(lambda x, w: [matmul(x, w.T, config=c) for c in configs], *ones_scaled_by(1, 3, 9, group=128))
    assert_equal(np.array(results), np.full((6, 4, 8), 1664))


def test_a_group_may_be_narrower_than_a_tile():
    assert_equal(run(lambda x, w: matmul(x, w.T), *ones_scaled_by(1, 2, 4, group=16)), np.full((4, 8), 112))


@pytest.mark.parametrize("qtype", [I4, U4, E2M1], ids=str)
def test_every_code_in_each_position_of_a_word(qtype):
    values = np.stack([np.roll(every_code(qtype), shift) for shift in range(16)])
    w, identity = sk.Quantized(values, np.ones((16, 1), BF16)), np.eye(16, dtype=BF16)
    assert_equal(run(lambda x, w: (matmul(x, w), matmul(x, w.T)), identity, w), (values, values.T))


def test_one_experts_nan_reaches_no_other():
    scales = np.ones((3, 8, 2), BF16)
    scales[1, 0, 0] = np.nan
    expected = np.full((3, 4, 8), 64.0)
    expected[1, :, 0] = np.nan
    w = sk.Quantized(np.ones((3, 8, 64), I4), scales)
    assert_equal(run(lambda x, w: matmul(x, w.mT), np.ones((3, 4, 64), BF16), w), expected)


@pytest.mark.parametrize("config", [None, KERNELS, sk.Config(batch_invariant=True)])
@pytest.mark.parametrize("reordered", [False, True])
def test_either_operand_of_each_function(config, reordered):
    w, dense = small((6, 80), (1, 32), reordered=reordered)
    options = {"config": config, **IN_F32}

    def products(x, w):
        return [
            sk.matmul(x, w.mT, **options),
            sk.matmul(w, x.T, **options).T,
            sk.dot_general(x, w, ((1, 1), ((), ())), **options),
            sk.einsum("nk,mk->mn", w, x, **options),
            sk.einsum(x, [0, 2], w, [1, 2], **options),
            sk.gemm(w, x, trans_b=True, trans_out=True, **options),
        ], sk.gemm(w, w, alpha=2.0, bias=jnp.ones(6), activation="relu", trans_b=True, **options)

    results = jax.jit(products)(X, w) if config is None else run(products, X, w)
    assert_equal(results, ([wide(X) @ dense.T] * 6, np.maximum(2 * dense @ dense.T + 1, 0)))


@pytest.mark.parametrize(("x_type", "w_type"), [(BF16, BF16), (F16, F16), (F32, BF16), (F16, BF16)])
def test_it_promotes_as_an_array_of_its_dtype(x_type, w_type):
    w, x = small((80, 6), (32, 1), w_type)[0], spec(4, 80, dtype=x_type)
    assert jax.eval_shape(sk.matmul, x, w) == jax.eval_shape(jnp.matmul, x, spec(80, 6, dtype=w_type))


@pytest.mark.parametrize("jit_disabled", [False, True])
def test_an_eager_call(jit_disabled):
    w, dense = small((80, 6), (80, 1))
    with jax.disable_jit(jit_disabled):
        assert_equal(matmul(X, w), wide(X) @ dense)


@pytest.mark.parametrize("reordered", [False, True])
def test_the_gradient_for_the_activations(reordered):
    w, dense = small((6, 80), (1, 32), F32, reordered)
    cotangent = integers(4, 6)
    gradient = run(jax.grad(lambda x, w: (matmul(x, w.T) * cotangent).sum()), X.astype(F32), w)
    assert_equal(gradient, cotangent @ dense)


def test_the_gradient_for_the_scales():
    x, w = ones_scaled_by(1, 3, group=16)
    gradient = run(jax.grad(lambda w: matmul(x, w.T).sum(), allow_int=True), w)
    assert_equal(gradient.scales, np.full((8, 2), 4 * 16))


def test_a_transpose_in_the_scales():
    x, w = ones_scaled_by(1, 3, group=16)
    transpose = jax.linear_transpose(lambda scales: matmul(x, sk.Quantized(w.values, scales).T), w.scales)
    assert_equal(run(transpose, np.ones((4, 8), F32)), (np.full((8, 2), 4 * 16),))


def test_layers_under_scan_vmap_and_rewrite():
    w, dense = small((3, 6, 80), (1, 1, 32))

    def layers(x, w):
        scanned = jax.lax.map(lambda layer: matmul(x, layer.T), w)
        plain = sk.rewrite(lambda w: jnp.matmul(x, w.dequantize().mT, **IN_F32), KERNELS)(w)
        return scanned, jax.vmap(matmul, (None, 0))(x, w.mT), plain

    assert_equal(run(layers, X, w), (wide(X) @ dense.mT,) * 3)


def on_two_devices(axis_type):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])


def placed(w, mesh, values, scales):
    specs = [values] + [scales] * (len(jax.tree.leaves(w)) - 1)
    return jax.device_put(w, jax.tree.unflatten(jax.tree.structure(w), [NamedSharding(mesh, x) for x in specs]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_of_k_may_cut_a_group(axis_type):
    mesh, (x, w) = on_two_devices(axis_type), ones_scaled_by(1, 3, 9, group=128)
    x, w = jax.device_put(x, NamedSharding(mesh, jax.P(None, "x"))), placed(w, mesh, jax.P(None, "x"), jax.P())
    out = NamedSharding(mesh, jax.P()) if axis_type == AxisType.Explicit else None
    assert_equal(jax.jit(lambda x, w: matmul(x, w.T, out_sharding=out))(x, w), np.full((4, 8), 1664))


def test_shard_map_refuses_to_cut_a_group():
    x, w = ones_scaled_by(1, 3, 9, group=128)
    specs = jax.P(None, "x"), jax.tree.unflatten(jax.tree.structure(w), [jax.P(None, "x"), jax.P()])
    local = jax.shard_map(
        lambda x, w: matmul(x, w.T), mesh=on_two_devices(AxisType.Auto), in_specs=specs, out_specs=specs[0]
    )
    with pytest.raises(ValueError, match=r"scales must have shape \(2, 8\)"):
        jax.eval_shape(local, x, w)


@pytest.mark.parametrize(("group", "scales"), [(20, jax.P(None, "x")), (80, jax.P())])
def test_shard_map_along_k(group, scales):
    mesh, (w, dense) = on_two_devices(AxisType.Auto), small((6, 80), (1, group))
    w = placed(w, mesh, jax.P(None, "x"), scales)
    specs = jax.P(None, "x"), jax.tree.map(lambda x: x.sharding.spec, w)
    total = jax.shard_map(lambda x, w: jax.lax.psum(matmul(x, w.T), "x"), mesh=mesh, in_specs=specs, out_specs=jax.P())
    assert_equal(jax.jit(total)(X, w), wide(X) @ dense.T)


def test_reordered_weights_sharded_along_n():
    mesh, (w, dense) = on_two_devices(AxisType.Explicit), small((6, 80), (1, 32), reordered=True)
    with jax.set_mesh(mesh):
        w = jax.tree.map(lambda x: jax.device_put(np.asarray(x), jax.P("x" if len(x) > 1 else None)), w)
        result = jax.jit(lambda x, w: matmul(x, w.T))(X, w)
    assert result.sharding.spec == jax.P(None, "x")
    assert_equal(result, wide(X) @ dense.T)


def serialised(function, *specs):
    export = jax.export.export(jax.jit(function), disabled_checks=sk.export_safety_checks())
    return jax.export.deserialize(export(*specs).serialize())


def test_export_with_one_as_argument_and_result():
    w, dense = small((6, 80), (1, 32), reordered=True)
    product, transposed = serialised(lambda x, w: (matmul(x, w.T), w.T), X, w).call(X, w)
    assert_equal((product, transposed.dequantize()), (wide(X) @ dense.T, dense.T))


@pytest.mark.parametrize("group", [16, 80])
def test_export_with_symbolic_sizes(group):
    m, n, groups = jax.export.symbolic_shape("m, n, groups")
    k, scales = 16 * groups, spec(n, groups if group == 16 else 1, dtype=BF16)
    abstract = sk.Quantized(spec(n, k, dtype=U4), scales, scales.update(dtype=U4))
    w, dense = small((6, 80), (1, group))
    assert_equal(
        serialised(lambda x, w: matmul(x, w.T), spec(m, k, dtype=BF16), abstract).call(X, w), wide(X) @ dense.T
    )


DECODING = spec(8, LONG, dtype=BF16), sk.Quantized(spec(4096, LONG, dtype=I4), spec(4096, LONG // 128, dtype=BF16))


def decode(x, w):
    return sk.matmul(x, w.T)


def decode_in_plain_jax(x, w):
    groups = w.values.astype(BF16).reshape(*w.scales.shape, -1) * w.scales[..., None]
    return x @ groups.reshape(w.shape).T


PROGRAMS = {"ours": Program(decode, DECODING), "plain": Program(decode_in_plain_jax, DECODING)}


def test_by_default_the_scaled_kernel_multiplies():
    (entry,) = sk.report(decode, device="H100")(*DECODING)
    assert entry.plan == sk.plan(*DECODING, trans_b=True, device="H100")
    assert entry.plan.kernel in ("scaled_mma", "tma_mma")
    assert count_calls(lowered_for("cuda", decode, *DECODING)) == 1


def test_it_needs_no_more_memory_than_plain_jax():
    compiled = compile_all(__file__, "PROGRAMS")
    assert compiled["ours"].temporary_bytes <= compiled["plain"].temporary_bytes

"""Checkpoint formats, against layers that their makers' code packed: see tests/fixtures/README.md."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import BF16, E4M3, F16, F32, KERNELS, assert_equal, integers, run, wide
from quantized_helpers import E2M1, E8M0, I4, U4, exact

import jax_splitk as sk
from jax_splitk.formats import from_awq, from_block_fp8, from_compressed_tensors, from_gptq, from_mxfp4

with np.load(Path(__file__).parents[1] / "fixtures" / "checkpoints.npz") as file:
    STORED = dict(file)
STORED["block_fp8.weight"] = STORED["block_fp8.weight"].view(E4M3)

# How to read each layer, and the types of its codes and of what it stands for.
LAYERS = {
    "gptq": (from_gptq, U4, F16),
    "gptq_reordered": (from_gptq, U4, F16),
    "gptq_v2": (functools.partial(from_gptq, v2=True), U4, F16),
    "gptq_8": (functools.partial(from_gptq, bits=8), np.uint8, F16),
    "awq": (from_awq, U4, F16),
    "compressed": (from_compressed_tensors, I4, BF16),
    "compressed_zeros": (from_compressed_tensors, I4, BF16),
    "compressed_8": (functools.partial(from_compressed_tensors, bits=8), np.int8, BF16),
    "compressed_padded": (from_compressed_tensors, I4, BF16),
    "mxfp4": (from_mxfp4, E2M1, BF16),
    "block_fp8": (functools.partial(from_block_fp8, block=(8, 16)), E4M3, BF16),
}


def stored(layer):
    """Its tensors by name, and the weights that they stand for."""
    tensors = {key.partition(".")[2]: x for key, x in STORED.items() if key.startswith(layer + ".")}
    return tensors, tensors.pop("expected").astype(LAYERS[layer][2])


def pack(codes, axis, bits=4):
    """Fills int32 words along an axis, from the low bits up."""
    fields = np.moveaxis(codes, axis, -1).astype(np.uint32)
    fields = fields.reshape(*fields.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint32)
    return np.moveaxis(fields.sum(-1, dtype=np.uint32).view(np.int32), -1, axis)


def gptq_layer(g_idx, bits=4):
    """Its first zero point is 0, which version 1 stores as all ones."""
    rng, groups = np.random.default_rng(0), g_idx.max() + 1
    codes, zeros = rng.integers(0, 2**bits, (len(g_idx), 8)), rng.integers(0, 2**bits, (groups, 8))
    zeros[0, 0], scales = 0, rng.integers(1, 4, (groups, 8)).astype(F16)
    tensors = pack(codes, 0, bits), scales, pack((zeros - 1) % 2**bits, 1, bits)
    return tensors, ((codes - zeros[g_idx]) * wide(scales)[g_idx]).T


def shuffled(k, group):
    return np.random.default_rng(1).permutation(k) // group


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_as_its_maker_packed_it(layer):
    (read, qtype, dtype), (tensors, expected) = LAYERS[layer], stored(layer)
    w = read(**tensors)
    assert (w.values.dtype, w.dtype) == (qtype, dtype)
    assert (w.order is not None) == layer.startswith("gptq_")
    assert_equal(w.dequantize(), expected)


@pytest.mark.parametrize("layer", ["gptq_reordered", "awq", "compressed_zeros", "block_fp8"])
def test_traced_tensors_with_a_leading_axis(layer):
    tensors, expected = stored(layer)
    stacked = {name: np.stack([x, x]) for name, x in tensors.items() if name != "weight_shape"}
    assert_equal(jax.jit(lambda x: LAYERS[layer][0](**x).dequantize())(stacked), np.stack([expected] * 2))


@pytest.mark.parametrize(("bits", "k", "group"), [(4, 64, 16), (8, 64, 16), (4, 40, 16)])
def test_a_product_with_a_traced_g_idx(bits, k, group):
    g_idx, x = shuffled(k, group), integers(3, k, dtype=F16)
    tensors, expected = gptq_layer(g_idx, bits)

    def layer(x, *tensors):
        return sk.matmul(x, from_gptq(*tensors, bits=bits).mT, preferred_element_type=F32, config=KERNELS)

    assert_equal(run(layer, x, *tensors, g_idx), wide(x) @ expected.T)


def test_each_expert_has_its_own_order():
    orders = [shuffled(32, 8), shuffled(32, 8)[::-1]]
    tensors, expected = zip(*map(gptq_layer, orders), strict=True)
    w = from_gptq(*map(np.stack, zip(*tensors, strict=True)), np.stack(orders))
    assert_equal(w.dequantize(), np.stack(expected))


def test_a_short_last_group_that_looks_like_equal_ones():
    g_idx = np.arange(48) // 32
    tensors, expected = gptq_layer(g_idx)
    assert_equal(from_gptq(*tensors, g_idx).dequantize(), expected)
    assert_equal(from_gptq(*tensors, group_size=32).dequantize(), expected)


def test_one_group_for_a_whole_row():
    tensors, expected = gptq_layer(np.zeros(16, int))
    assert_equal(from_gptq(*tensors, np.zeros(16, int), group_size=-1).dequantize(), expected)


def test_uneven_groups_are_never_misread():
    g_idx = np.repeat([0, 1], [4, 12])
    tensors, _ = gptq_layer(g_idx)
    with pytest.raises(ValueError, match="g_idx must give 8 columns to each of 2 groups"):
        from_gptq(*tensors, g_idx)
    assert np.isnan(jax.jit(lambda g_idx: from_gptq(*tensors, g_idx).dequantize())(g_idx)).all()


def test_compressed_tensors_with_reordered_columns():
    g_idx, codes, scales = shuffled(32, 8), integers(8, 32), np.arange(32, dtype=F32).reshape(8, 4).astype(BF16)
    w = from_compressed_tensors(pack(codes + 8, 1), scales, weight_g_idx=g_idx)
    assert_equal(w.dequantize(), codes * wide(scales)[:, g_idx])


def test_mxfp4_scales_of_their_own_type():
    tensors, expected = stored("mxfp4")
    assert_equal(from_mxfp4(tensors["blocks"], tensors["scales"].view(E8M0)).dequantize(), expected)


def test_block_fp8_with_short_blocks():
    weight, scales = integers(130, 200, dtype=E4M3), np.array([[1, 2], [4, 8]], F32)
    assert_equal(from_block_fp8(weight, scales).dequantize(), exact(weight, scales, None, (128, 128)))


@pytest.mark.parametrize("layer", ["gptq", "awq", "compressed_zeros", "mxfp4", "block_fp8"])
def test_a_wrong_tensor_is_named(layer):
    read, (tensors, _) = LAYERS[layer][0], stored(layer)
    tensors.pop("weight_shape", None)
    for name, x in tensors.items():
        for wrong, error in ((x.tolist(), TypeError), (x.astype(bool), TypeError), (x.ravel()[:3], ValueError)):
            with pytest.raises(error, match=rf"\b{name} must"):
                read(**{**tensors, name: wrong})


@pytest.mark.parametrize(
    ("layer", "change", "error", "message"),
    [
        ("gptq", {"bits": 3}, ValueError, "bits must be 4 or 8, got 3"),
        ("gptq", {"bits": 8}, ValueError, r"qzeros must have shape \[4, 8\], got \(4, 4\)"),
        ("gptq", {"v2": "gptq_v2"}, TypeError, "v2"),
        ("gptq", {"group_size": 32}, ValueError, "scales has 4 groups.* group_size is 32"),
        ("gptq", {"group_size": 0}, ValueError, "group_size must be at least 1"),
        ("gptq", {"g_idx": np.arange(64) // 16 + 1}, ValueError, "g_idx must give"),
        ("gptq", {"qweight": STORED["gptq.qweight"].astype(np.int64)}, TypeError, "qweight .* got int64"),
        ("awq", {"qweight": STORED["awq.qweight"][:62]}, ValueError, "scales .* divides k = 62"),
        ("compressed", {"weight_shape": (32, 56)}, ValueError, "weight_shape"),
        ("compressed", {"weight_scale": np.ones((32, 3), F16)}, ValueError, "weight_scale has 3 groups"),
        ("block_fp8", {"block": (128, 128)}, ValueError, r"weight_scale_inv must have shape \[1, 1\]"),
    ],
)
def test_errors(layer, change, error, message):
    with pytest.raises(error, match=message):
        LAYERS[layer][0](**{**stored(layer)[0], **change})

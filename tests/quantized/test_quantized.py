"""`Quantized` and `quantize`, apart from any product."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, E4M3, F16, F32, F64, I8, assert_equal, normal, spec, wide
from quantized_helpers import CODES, E2M1, E8M0, I4, INTEGER_CODES, U4, U8, every_code, exact, per_element, small

import jax_splitk as sk

dequantize = sk.Quantized.dequantize


@pytest.mark.parametrize("qtype", CODES, ids=str)
def test_every_code_in_each_position_of_a_word(qtype):
    values = np.stack([np.roll(every_code(qtype), shift) for shift in range(8)])
    assert_equal(sk.Quantized(values, np.ones((1, 1), BF16)).dequantize(), values)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((5, 70), (1, 32)), ((9, 20), (4, 8)), ((2, 12, 3), (1, 4, 3)), ((7,), (16,)), ((0, 8), (1, 4)), ((), ())],
)
def test_blocks(shape, block):
    w, expected = small(shape, block)
    assert (w.shape, w.ndim, w.dtype, w.dequantize().dtype) == (shape, len(shape), BF16, BF16)
    assert_equal(w.dequantize(), expected)
    assert_equal(w.T.dequantize(), expected.T)


@pytest.mark.parametrize(
    ("values", "zeros"), [(U4, U4), (I4, I4), (U8, U8), (I8, I8), (U8, I8), (U4, np.int32), (E2M1, F16)], ids=str
)
def test_the_subtraction_never_wraps(values, zeros):
    codes = every_code(values)
    points = np.array(
        [-1000, 1000] if zeros == np.int32 else [-0.25, 7.5] if zeros == F16 else every_code(zeros), zeros
    )
    codes, points = np.tile(codes, (len(points), 1)), points[:, None]
    scales = np.full(points.shape, 3, BF16)
    expected = exact(codes, scales, points, (1, codes.shape[1])).astype(BF16)
    assert_equal(sk.Quantized(codes, scales, points).dequantize(), expected)


@pytest.mark.parametrize(("scale_type", "dtype"), [(F32, BF16), (BF16, F16), (E8M0, F32), (E4M3, F16), (F64, F64)])
def test_the_result_is_rounded_once(scale_type, dtype):
    values, scales = every_code(I8).reshape(8, 32), (np.abs(normal(8, 2, dtype=F64)) + 0.1).astype(scale_type)
    with jax.enable_x64(dtype == F64):
        result = sk.Quantized(values, scales, dtype=dtype).dequantize()
    assert result.dtype == dtype
    assert_equal(result, exact(values, scales, None, (1, 16)).astype(F64 if dtype == F64 else F32).astype(dtype))


@pytest.mark.parametrize("reordered", [False, True])
def test_a_leading_axis_comes_and_goes(reordered):
    w, expected = small((3, 6, 20), (1, 4, 8), reordered=reordered)
    assert_equal(jax.vmap(dequantize)(w.mT), expected.mT)
    _, layers = jax.lax.scan(lambda _, layer: (None, layer.mT), None, w)
    assert layers.block == (1, 8, 4)
    assert_equal(layers.dequantize(), expected.mT)
    assert_equal(w.T.dequantize(), expected.T)
    assert_equal(jax.tree.map(lambda x: x[None], w).dequantize(), expected[None])


def test_vmap_over_rows():
    w, expected = small((3, 20), (1, 8))
    assert_equal(jax.vmap(dequantize)(w), expected)


def test_equal_layouts_are_equal_structures():
    values, scales = np.zeros((4, 32), I4), np.ones((1, 2), F32)
    blocks = None, (4, 16), [np.int64(128), 16], (None, 16)
    (structure,) = {jax.tree.structure(sk.Quantized(values, scales, block=block)) for block in blocks}
    assert structure != jax.tree.structure(sk.Quantized(values, scales, dtype=F16))


def test_its_arrays_are_kept_as_they_are():
    values, scales = jnp.zeros((4, 32), I4), jnp.ones((4, 2), F16)
    w = sk.Quantized(values, scales)
    assert w.values is values and w.scales is scales and w.zeros is None
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)] == [".values", ".scales"]
    assert repr(w) == "Quantized(values=int4[4, 32], scales=float16[4, 2], block=(1, 16), dtype=bfloat16)"
    assert repr(jax.tree.map(lambda _: 0, w)) == "Quantized(values=0, scales=0, dtype=bfloat16)"


def test_pickle():
    w, expected = small((3, 20), (1, 8))
    assert_equal(pickle.loads(pickle.dumps(w)).dequantize(), expected)


V, S = np.zeros((4, 32), I4), np.ones((4, 2), F32)


def narrowed(w):
    return jax.tree.map(lambda x: x[:, : x.shape[1] // 2], w).dequantize()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.Quantized([1], S), TypeError, "values must be a JAX or NumPy array, got list"),
        (lambda: sk.Quantized(V, 2.0), TypeError, "scales must be .* got float"),
        (lambda: sk.Quantized(V.astype(np.int64), S), TypeError, "values must be one of int4.* got int64"),
        (lambda: sk.Quantized(V, S.astype(I8)), TypeError, "scales .* got int8"),
        (lambda: sk.Quantized(V, S, S.astype(bool)), TypeError, "zeros .* got bool"),
        (lambda: sk.Quantized(V, S, dtype=I8), TypeError, "dtype .* got int8"),
        (lambda: sk.Quantized(V, S, dtype=None), TypeError, "dtype .* got None"),
        (lambda: sk.Quantized(V, S[0]), ValueError, r"scales must have the rank .* \(2,\)"),
        (lambda: sk.Quantized(V, S[:3]), ValueError, r"scales, \(3, 2\), must divide"),
        (lambda: sk.Quantized(V, S, S[:, :1]), ValueError, r"zeros must have shape \(4, 2\)"),
        (lambda: sk.Quantized(V, S, block=(1, 8)), ValueError, r"scales must have shape \(4, 4\)"),
        (lambda: sk.Quantized(V, S, block=16), TypeError, "block .* got 16"),
        (lambda: sk.Quantized(V, S, block=(1, 16.0)), TypeError, "block"),
        (lambda: sk.Quantized(V, S, block=(16,)), ValueError, "block must have 2 sizes"),
        (lambda: sk.Quantized(V, S, block=(1, 0)), ValueError, "block .* at least 1"),
        (lambda: sk.Quantized(V, S, order=np.arange(32)), ValueError, r"order .* \(32,\)"),
        (lambda: sk.Quantized(V, S, order=np.zeros((1, 32))), TypeError, "order .* float64"),
        (lambda: sk.Quantized(V[0], S[0]).mT, ValueError, "mT needs at least 2"),
        (lambda: jax.vmap(dequantize, 1)(sk.Quantized(V, S, block=(1, 16)).T), ValueError, "only a leading axis"),
        (lambda: narrowed(small((4, 24), (1, 16))[0]), ValueError, "short block must keep its size of 24"),
        (lambda: narrowed(small((4, 32), (1, 16), reordered=True)[0]), ValueError, "reordered must keep its size"),
        (lambda: sk.quantize(V, I4, block=(1, 8)), TypeError, "type of w .* got int4"),
        (lambda: sk.quantize(S, F16, block=(1, 2)), TypeError, "qtype .* got float16"),
        (lambda: sk.quantize(S, I4, block=(2,)), ValueError, "block"),
        (lambda: sk.quantize(S, I4, block=(1, 2), symmetric="no"), TypeError, "symmetric"),
        (lambda: sk.quantize(S, E2M1, block=(1, 2), symmetric=False), ValueError, "integer qtype"),
        (lambda: sk.gemm(S, S.T, bias=sk.Quantized(V, S)), TypeError, "bias .* got Quantized"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("qtype", "symmetric"), [(x, True) for x in CODES] + [(x, False) for x in INTEGER_CODES])
def test_quantize_rounds_to_nearest(qtype, symmetric):
    w, block = normal(6, 40), (1, 16)
    w[0], w[1], w[2], w[3, ::2] = 0, np.abs(w[1]) + 5, -np.abs(w[2]), 0
    q = sk.quantize(w, qtype, block=block, symmetric=symmetric)
    assert (q.shape, q.dtype, q.values.dtype, q.block) == (w.shape, F32, qtype, block)

    steps, result = per_element(q.scales, block, w.shape), wide(q.dequantize())
    zeros = 0 * steps if q.zeros is None else per_element(q.zeros, block, w.shape)
    choices = (wide(every_code(qtype))[:, None, None] - zeros) * steps
    assert (np.abs(result - w) <= np.abs(choices - w).min(0) + 1e-6 * np.abs(w)).all()
    assert_equal(result[w == 0], w[w == 0])

    # Being nearest proves little unless the codes just cover each block.
    low, high = min(0, w[4, :16].min()), max(0, w[4, :16].max())
    covered, needed = (choices[:, 4, 0].max(), max(high, -low)) if symmetric else (np.ptp(choices[:, 4, 0]), high - low)
    assert covered == pytest.approx(needed, 1e-5)
    if qtype in INTEGER_CODES:
        assert (np.abs(result - w) <= 0.5001 * steps).all()


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("symmetric", [True, False])
def test_quantize_at_the_ends_of_the_range(dtype, symmetric):
    top = float(np.finfo(dtype).max)
    w = np.array([[top, -top], [top, -top / 4], [np.inf, 1], [np.nan, 1], [6e-8, 0]], dtype)
    result = sk.quantize(w, I4, block=(1, None), symmetric=symmetric).dequantize()
    assert result.dtype == dtype
    np.testing.assert_allclose(wide(result)[:2], wide(w[:2]), atol=top / 6.9)
    assert np.isnan(wide(result)[2:4]).all()
    np.testing.assert_allclose(wide(result)[4], wide(w[4]), rtol=1e-6)


def test_quantize_under_vmap():
    w = normal(3, 10, 12, dtype=BF16)
    mapped = jax.vmap(lambda x: sk.quantize(x, U4, block=(4, 8), symmetric=False))(w)
    assert_equal(mapped, sk.quantize(w, U4, block=(1, 4, 8), symmetric=False))


def test_quantize_a_symbolic_shape():
    n, groups = jax.export.symbolic_shape("n, groups")
    w = jax.eval_shape(lambda w: sk.quantize(w, I4, block=(1, 32)), spec(n, 32 * groups))
    assert w.scales.shape == (n, groups)
    assert jax.eval_shape(dequantize, w).shape == (n, 32 * groups)

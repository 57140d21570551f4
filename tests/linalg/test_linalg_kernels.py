"""The CUDA kernels: every tile shape, the edges of tiles and slices, and calls that the handlers refuse."""

import functools

import jax
import numpy as np
import pytest
from gpu_compiler import Program, compile_all
from helpers import F32, F64, assert_equal, lowered_for, spec
from linalg_helpers import C64, C128, assert_qr, assert_svd, call, needs_kernels, random, x64  # noqa: F401

import jax_splitk as sk
from jax_splitk._linalg.local import KERNEL_PLATFORMS, QR_TARGET, SVD_TARGET

# For each type, a width in every entry of kShapes that takes it.
WIDTHS = {F32: (1, 9, 16, 17, 40, 50, 57, 65), F64: (8, 12, 13, 32, 33, 56, 64, 128), C64: (3, 9, 31, 48, 100)}
WIDTHS |= {C128: (7, 16, 20, 49)}


@needs_kernels
@pytest.mark.parametrize(("dtype", "cols"), [(dtype, n) for dtype in WIDTHS for n in WIDTHS[dtype]], ids=str)
def test_every_tile_shape(dtype, cols):
    a = random(2, 40_000 // max(cols, 8) + 6 * cols + 1, cols, dtype=dtype)
    a[1, :, cols // 2 :] = a[1, :, :1]
    qr, svd = call(lambda a: (sk.linalg.qr(a), sk.linalg.svd(a)), a)
    assert_qr(a, *qr)
    assert (np.diagonal(qr.R, axis1=1, axis2=2).real >= 0).all()
    assert_svd(a, *svd, units=200)


@needs_kernels
def test_the_same_bits_on_every_run_and_in_any_batch():
    a = random(2, 70_001, 20)
    qr = jax.jit(sk.linalg.qr)
    first = call(qr, a)
    assert_qr(a, *first)
    for _ in range(3):
        assert_equal(qr(a), first)
    assert_equal(tuple(qr(a[1])), (first.Q[1], first.R[1]))


@needs_kernels
def test_an_empty_batch():
    u, s, vh = jax.device_get(sk.linalg.svd(np.ones((0, 300, 2))))
    assert (u.shape, s.shape, vh.shape) == ((0, 300, 2), (0, 2), (0, 2, 2))


@pytest.mark.skipif("cuda" not in KERNEL_PLATFORMS, reason="the kernels are not in use")
def test_one_small_wide_matrix_goes_to_jax():
    shapes = [(256, 64), (512, 128), (2, 512, 128), (1 << 16, 128), (1 << 20, 129)]
    used = [QR_TARGET in lowered_for("cuda", sk.linalg.qr, spec(*shape)) for shape in shapes]
    assert used == [True, False, True, True, False]


def raw(target, operands, results):
    types = [x if isinstance(x, jax.ShapeDtypeStruct) else spec(*x) for x in results]
    return jax.device_get(jax.ffi.ffi_call(target, types)(*operands))


@needs_kernels
@pytest.mark.parametrize("workspace", [1000, 3000])
def test_a_small_workspace_means_fewer_slices(workspace):
    a = random(1, 30_000, 8, dtype=F32)
    r, q, _ = raw(QR_TARGET, [a[..., :3], a[..., 3:]], [(1, 8, 8), a.shape, (workspace,)])
    assert_qr(a, q, r)


@needs_kernels
@pytest.mark.parametrize(
    ("target", "operands", "results", "message"),
    [
        (QR_TARGET, [(9, 2)], [(2, 2), (0,)], "3 axes"),
        (QR_TARGET, [(1, 9, 2)], [(1, 2, 2)], "2 or 3 results"),
        (QR_TARGET, [(1, 9, 2), (1, 8, 1)], [(1, 3, 3), (0,)], "shape of b"),
        (QR_TARGET, [(1, 9, 2)], [(1, 2, 2), (1, 8, 2), (99,)], "shape of q"),
        (QR_TARGET, [(1, 9, 2)], [(1, 2, 2), (1, 9, 2), (0,)], "needs a workspace of 16 bytes"),
        (QR_TARGET, [(1, 2, 3)], [(1, 3, 3), (0,)], "at least as many rows"),
        (QR_TARGET, [(1, 200, 129)], [(1, 129, 129), (0,)], "at most 128 columns"),
        (SVD_TARGET, [(1, 3, 2)], [(1, 3, 3), (1, 3), (1, 3, 3)], "must be square"),
        (SVD_TARGET, [(1, 65, 65)], [(1, 65, 65), (1, 65), (1, 65, 65)], "at most 64 columns"),
    ],
)
def test_the_handlers_refuse(target, operands, results, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        raw(target, [np.ones(shape, F32) for shape in operands], results)


TALL = spec(1_000_000, 32, dtype=F64)
PROGRAMS = {
    "qr": Program(sk.linalg.qr, (TALL,)),
    "r": Program(functools.partial(sk.linalg.qr, mode="r"), (TALL,)),
    "lstsq": Program(sk.linalg.lstsq, (TALL, spec(1_000_000, dtype=F64))),
    "values": Program(functools.partial(sk.linalg.svd, compute_uv=False), (TALL,)),
}


@pytest.mark.slow
@pytest.mark.skipif("cuda" not in KERNEL_PLATFORMS, reason="the kernels are not in use")
def test_the_data_is_never_copied():
    for name, compiled in compile_all(__file__, "PROGRAMS").items():
        assert compiled.calls and "cusolver" not in compiled.text, name
        assert compiled.temporary_bytes < TALL.size * 8 / 16, name

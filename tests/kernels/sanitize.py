"""Runs every kernel family and reduction under compute-sanitizer's four tools, then checks that it sees an overrun.

    PYTHONPATH=tests python tests/kernels/sanitize.py

Each array is an allocation of its exact size, since XLA's memory pool would hide an overrun.
"""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
import numpy as np
from direct import BF16, E4M3, F16, F32, F64, I8, LAYOUTS, SLICE, K, M, Memory, N, Product, cuda, integers, reduction_of
from loaded import Factor, LoadedProduct
from ragged import RaggedProduct, RaggedScaledProduct, drawn
from scaled import E2M1, E8M0, I4, U4, ScaledProduct, draw_codes
from stacked import Stacked

from jax_splitk import _planner
from jax_splitk._linalg import local

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Operand types, batch, m, n (0 for a Gram matrix), k, layout, and other options.
PROBLEMS = [
    (BF16, BF16, (), 24, 136, 2056, "NN", {"activation": "gelu", "bias": np.ones(136, np.float32)}),
    (F16, F16, (2,), 136, 128, 1024, "TT", {}),
    (BF16, BF16, (), 64, 0, 1024, "TN", {}),
    (BF16, BF16, (), 17, 33, 2003, "NN", {}),
    (BF16, BF16, (9,), 1, 32, 200, "NN", {}),
    (F32, F32, (9,), 12, 1, 200, "NN", {}),
    (F32, F32, (), 3, 3, 9001, "TN", {}),
    (F32, F32, (), 64, 40, 1030, "TN", {"highest": True}),
    (F32, F32, (), 150, 0, 530, "TN", {"highest": True}),
    (F32, F32, (), 257, 5, 1030, "TN", {}),
    (F64, F64, (), 37, 0, 1001, "NT", {}),
    (F32, F32, (), 128, 128, 2560, "TN", {"slices": 40, "reduction": "workspace"}),
    (F32, F32, (), 72, 24, 1100, "NT", {}),
    (F32, BF16, (2,), 12, 136, 1100, "NN", {}),
    (BF16, I8, (), 8, 256, 1024, "NN", {}),
    (BF16, I8, (), 8, 64, 1024, "NT", {}),
    (E4M3, E4M3, (), 16, 64, 2048, "NT", {}),
    (I8, I8, (), 19, 21, 1001, "TN", {}),
    (BF16, BF16, (), 16, 16, 200, "NT", {"partials": True, "slices": 6}),
]
# Codes, the shape [n, k] and its blocks, scales, zeros, and each one's order.
SCALED = [
    (U4, (259, 2080), (1, 128), BF16, U4, "NNN"),
    (I4, (480, 1001), (1, 32), F32, None, "TNN"),
    (U4, (288, 1088), (1, 64), BF16, U4, "TNT"),
    (E2M1, (37, 1056), (1, 32), E8M0, None, "NTT"),
    (E4M3, (272, 1040), (128, 128), F32, None, "TTT"),
    (I8, (48, 701), (16, 1), F16, F32, "TTN"),
]
MOST = 2**31 - 1
# The sizes of groups along an axis of 700, and the offset of the two that the arrays hold.
GROUPS = [
    ([301, 0, 399], 0),
    ([-5, 77, -MOST - 1, 9], 1),
    ([3, MOST, MOST, 3], 1),
    ([500, 500], -1),
    ([1, 2], MOST),
    ([1] * 500 + [190, 99], 500),
]


def misleads_racecheck(product, plan):
    """racecheck misses a block's barrier if some warps pass a named barrier while the others already wait there.

    The wgmma tiles that rewrite B do that before their sums meet in shared memory. That code is every other tile's too.
    """
    rewrites_b = plan.kernel == "staged_wgmma" or (plan.kernel == "wgmma" and F32 in (product.a.dtype, product.b.dtype))
    return rewrites_b and product.geometry(plan).exit == "through_shared"


def products(rng):
    for a_type, b_type, batch, m, n, k, layout, options in PROBLEMS:
        b = integers(rng, (*batch, k, n), b_type) if n else None
        yield Product("cuda", integers(rng, (*batch, m, k), a_type), b, layout, poison=False, **options)
    for dtype, widths in ((F32, (1, 20, 3)), (F64, (90, 1, 8))):
        blocks = [integers(rng, (width, 701), dtype) for width in widths]
        shift, weights = integers(rng, (sum(widths), 1), dtype), integers(rng, (1, 701), dtype)
        yield LoadedProduct("cuda", Factor(blocks, "TTN", dtype, shift, weights), None, poison=False)
    for codes, shape, block, scales, zeros, orders in SCALED:
        w = draw_codes(rng, shape, codes, block, BF16, scales=scales, zeros=zeros, orders=orders)
        yield ScaledProduct("cuda", integers(rng, (9, shape[1]), BF16), w, poison=False)
    x = integers(rng, (9, 1024), BF16)
    for widths in ((128, 64, 192), (192, 192)):
        own = [{"bias": integers(rng, (n,), F32)} for n in widths]
        plain = [integers(rng, (n, 1024), BF16) for n in widths]
        for matrices in (plain, [draw_codes(rng, (n, 1024), U4, (1, 64), BF16, zeros=U4) for n in widths]):
            yield Stacked("cuda", x, matrices, own=own, gated=len(widths) == 2, poison=False)
    yield from ragged_products("cuda", rng)


def ragged_products(back_end, rng):
    for i, (sizes, offset) in enumerate(GROUPS):
        options = {"dtype": (BF16, F32)[i % 2], "held": 2, "offset": offset, "poison": False}
        yield drawn(back_end, rng, M, sizes, 700, widths=(40 - i // 3, 264), layout=LAYOUTS[i % 4], **options)
        yield drawn(back_end, rng, K, sizes, 700, widths=(64 - i // 3, 24), layout=LAYOUTS[(i + 2) % 4], **options)
    x, w = integers(rng, (9, 320), BF16), draw_codes(rng, (3, 37, 320), E2M1, (1, 32), BF16, scales=E8M0)
    yield RaggedScaledProduct(back_end, x, w, sizes=[-1, 4, MOST], poison=False)
    yield RaggedProduct(back_end, integers(rng, (37, 1001), F32), None, "TN", sizes=[7, MOST], cut=K, poison=False)


def run_everything(tool):
    rng = np.random.default_rng(0)
    seen = set()
    for product in products(rng):
        # Of each kind, the plan with the fewest slices: its ring goes round most often.
        plans = sorted(product.candidates(), key=lambda plan: -plan.slices)
        for kind, plan in {(plan.kernel, plan.multicast, reduction_of(plan)): plan for plan in plans}.items():
            if tool == "racecheck" and misleads_racecheck(product, plan):
                continue
            product.check(plan)
            seen.add(kind)
    assert {kernel for kernel, _, _ in seen} == {
        "wgmma",
        "staged_wgmma",
        "mma",
        "fused_mma",
        "scaled_mma",
        "tma_mma",
        "scaled_wgmma",
        "fma",
        "gemv",
    }

    partials, out = Memory("cuda", np.ones((40, 5, 7), np.float32)), Memory("cuda", np.zeros((5, 7), np.float32))
    source = _planner.Array(F32, (40, 5, 7), (SLICE, M, N), partials.address)
    cuda().launch(_planner.Call("reduce", a=source, out=_planner.Array(F32, (5, 7), (M, N), out.address)), None, 0, 0)
    assert (out.read() == 40).all()
    source = _planner.Array(F32, (5, 7, 40), (M, N, SLICE), partials.address)
    cuda().launch(_planner.Call("reduce", a=source, out=_planner.Array(F32, (5, 7), (M, N), out.address)), None, 0, 0)
    print(f"{len(seen)} kinds of plan")


def factorise():
    """The QR and SVD kernels have no direct launch, so XLA is told to give each buffer an allocation of its own."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    for dtype, rows, cols in ((np.float32, 3001, 9), (np.float64, 1201, 33), (np.complex64, 700, 5)):
        a = rng.standard_normal((2, rows, cols)).astype(dtype)
        assert local.QR_TARGET in str(jax.make_jaxpr(functools.partial(local.factor, "qr", "cuda"))(a))
        q, r = jax.device_get(jax.jit(functools.partial(local.factor, "qr", "cuda"))(a))
        u, s, vh = jax.device_get(jax.jit(functools.partial(local.factor, "basis", "cuda"))(r))
        np.testing.assert_allclose(q @ (u * s[:, None]) @ vh, a, atol=1e-3)


def overrun():
    """Claims one more row of output than there is."""
    a, out = Memory("cuda", np.ones((5, 63), np.float32)), Memory("cuda", np.zeros((4, 5), np.float32))
    operands = {name: _planner.Array(F32, (5, 63), (rows, K), a.address) for name, rows in (("a", M), ("b", N))}
    cuda().launch(_planner.Call("gemm", **operands, out=_planner.Array(F32, (5, 5), (M, N), out.address)), None, 0, 0)


def under(tool, what):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    if what == "factorise":
        command += ["--report-api-errors", "no"]  # JAX probes the driver as it starts.
    command += [sys.executable, __file__, what]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def main():
    if cuda() is None:
        return "This needs a GPU."
    jobs = [("memcheck", "overrun"), *((tool, what) for tool in TOOLS for what in (tool, "factorise"))]
    failures = 0
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = {pool.submit(under, *job): job for job in jobs}
        for future in as_completed(running):
            (tool, what), result = running[future], future.result()
            passed = "Invalid __global__ write" in result.stdout if what == "overrun" else result.returncode == 0
            failures += not passed
            print(f"{tool}, {'products' if what == tool else what}: {'passed' if passed else 'FAILED'}", flush=True)
            if not passed:
                print(result.stdout, result.stderr, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            sys.exit(main())
        case ["overrun"]:
            overrun()
        case ["factorise"]:
            factorise()
        case [tool]:
            run_everything(tool)

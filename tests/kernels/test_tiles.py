"""Every compiled tile, in every layout, swizzle and reduction."""

import numpy as np
import pytest
from direct import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    LAYOUTS,
    Product,
    device_of,
    integers,
    needs_gpu,
    one_of_each,
    reduction_of,
)
from scaled import KERNELS, LOOPS, ScaledProduct, codes_for_loop, has_loop

from jax_splitk import _planner

pytestmark = needs_gpu

OPERANDS = {
    "f16": [(F16, F16)],
    "bf16": [(BF16, BF16)],
    "tf32": [(F32, F32), (BF16, F32), (F32, BF16)],
    "split_bf16": [(BF16, F32)],
    "tf32x3": [(F32, F32), (BF16, F32)],
    "f64": [(F64, F64)],
    "byte_f16": [(I8, F16), (E4M3, F16), (E5M2, F16)],
    "byte_bf16": [(I8, BF16), (E4M3, BF16), (E5M2, BF16)],
    "fp8": [(E4M3, E5M2), (E5M2, E4M3)],
    "int8": [(I8, I8)],
}


def check_all(product, plans, named, hopper_only=False):
    """Checks the plans, and that the path which the test names is among them."""
    assert any(map(named, plans)) or (hopper_only and not device_of("cuda").hopper)
    for plan in plans:
        product.check(plan)


@pytest.mark.parametrize(
    ("kernel", "math", "rows", "cols"),
    [tile for tile in _planner.tiles() if tile[0] not in ("fused_mma", *KERNELS)],
)
def test_tile(kernel, math, rows, cols):
    hopper = device_of("cuda").hopper
    if "wgmma" in kernel and not hopper:
        pytest.skip("needs Hopper")
    rng = np.random.default_rng(0)
    sizes = [(3 * rows + 16, max(2 * cols, 16), 4240)]
    if kernel == "staged_wgmma":
        # With the second, the block's tile is smaller than the compiled one.
        sizes = [(3 * rows, 2 * cols, 4240), (2 * rows - 32, 2 * cols - 32, 4160)]
    if kernel != "wgmma":
        # Odd, even, and one operand aligned: with the layouts, every reading and every common pair of formats.
        sizes += [
            (3 * rows - 5, 2 * cols - 1, 4229),
            (3 * rows - 6, 2 * cols - 2, 4230),
            (3 * rows, 2 * cols - 1, 4229),
        ]
    for m, n, k in sizes:
        for a_type, b_type in OPERANDS[math]:
            if (kernel, math, a_type) == ("wgmma", "tf32", BF16):
                continue  # That is split_bf16.
            a, b = integers(rng, (m, k), a_type), integers(rng, (k, n), b_type)
            for i, layout in enumerate(LAYOUTS):
                if kernel == "wgmma" and math.startswith("byte") and layout[1] != "T":
                    continue  # It takes K-major activations.
                seen = set()
                for options in ({"swizzle": "identity"}, {"swizzle": "horizontal", "slices": 3}):
                    product = Product("cuda", a, b, layout, highest=math == "tf32x3", trans_out=i % 2 == 1, **options)
                    plans = [
                        plan
                        for plan in product.candidates()
                        if (plan.kernel, plan.warp_rows, plan.warp_cols, plan.swap) == (kernel, rows, cols, False)
                    ]
                    for plan in one_of_each(plans):
                        product.check(plan)
                        seen.add(reduction_of(plan))
                assert seen == ({"none", "workspace", "cluster", "both"} if hopper else {"none", "workspace"})


@pytest.mark.parametrize(("kernel", "math", "rows", "cols"), [tile for tile in _planner.tiles() if tile[0] in KERNELS])
def test_scaled_tile(kernel, math, rows, cols):
    rng, dtype, hopper = np.random.default_rng(0), OPERANDS[math][0][0], device_of("cuda").hopper
    if kernel != "scaled_mma" and not hopper:
        pytest.skip("needs Hopper")
    k = 4256 if kernel == "scaled_mma" else 4288
    for i, loop in enumerate(loop for loop in LOOPS if has_loop(loop, dtype, kernel, cols)):
        w = codes_for_loop(rng, loop, (15 * rows, k), dtype, i // 2 % 2)
        x, seen = integers(rng, (cols - 1 if cols == 8 else 2 * cols - 1, k), dtype), set()
        if kernel == "scaled_wgmma" and loop.group == 1:
            seen.add("none")  # No block has room for the tables of all of K.
        invariant = bool(loop and loop.invariant and kernel != "scaled_wgmma")  # Or a faster loop would be taken.
        for options in ({"swizzle": "identity"}, {"swizzle": "horizontal", "slices": 3}):
            product = ScaledProduct("cuda", x, w, trans_out=i % 3 == 1, batch_invariant=invariant, **options)
            plans = [plan for plan in product.candidates() if (plan.kernel, plan.warp_cols) == (kernel, cols)]
            ways = one_of_each(plans, lambda plan: (reduction_of(plan), product.geometry(plan).swizzled[0]))  # noqa: B023
            if kernel == "scaled_wgmma":
                ways += one_of_each(plans, lambda plan: (plan.tile_rows, plan.tile_cols, plan.k_warps))
            for plan in ways:
                assert product.loop(plan) == loop
                product.check(plan)
                seen.add(reduction_of(plan))
        assert seen - {"both"} == ({"none", "workspace", "cluster"} if hopper else {"none", "workspace"})


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kernel", "batch", "m", "n", "k"),
    [
        ("fma", (), 3, 3, 30011),
        ("fma", (), 8, 8, 30000),
        ("fma", (), 2, 64, 9001),
        ("fma", (), 37, 1, 9001),
        ("fma", (5,), 12, 12, 4099),
        ("gemv", (37,), 1, 32, 512),
        ("gemv", (5,), 72, 1, 1000),
    ],
)
def test_multiply_add_kernels(kernel, batch, m, n, k, layout, dtype):
    rng = np.random.default_rng(1)
    product = Product("cuda", integers(rng, (*batch, m, k), dtype), integers(rng, (*batch, k, n), dtype), layout)
    plans = [plan for plan in product.candidates() if plan.kernel == kernel]
    assert plans
    for plan in plans:
        product.check(plan)


@pytest.mark.parametrize(
    ("a_type", "b_type", "layout"),
    [(BF16, I8, "NN"), (BF16, I8, "NT"), (F16, E5M2, "NN"), (E4M3, E4M3, "NT"), (I8, I8, "NT")],
)
@pytest.mark.parametrize("k", [4096, 5008])
def test_swizzled_bytes(k, a_type, b_type, layout):
    """Aligned 8-bit operands are swizzled where a tile's lines are a multiple of 128 bytes."""
    rng = np.random.default_rng(3)
    product = Product("cuda", integers(rng, (24, k), a_type), integers(rng, (k, 656), b_type), layout)
    plans = one_of_each(
        product.candidates(), lambda p: (p.kernel, p.swap, p.warp_rows, p.warp_cols, p.tile_rows, p.stage_k)
    )
    check_all(
        product, plans, lambda plan: plan.kernel == "mma" and product.geometry(plan).swizzled[0], hopper_only=True
    )


@pytest.mark.parametrize("swizzle", ["identity", "horizontal"])
@pytest.mark.parametrize("layout", ["NN", "TT"])
def test_many_tiles(layout, swizzle):
    """Enough tile columns for several of the identity swizzle's bands, and a last band that is narrower."""
    rng = np.random.default_rng(2)
    a, b = integers(rng, (2, 1304, 136), BF16), integers(rng, (2, 136, 1416), BF16)
    product = Product("cuda", a, b, layout, swizzle=swizzle)
    plans = one_of_each(product.candidates(), lambda plan: (plan.kernel, plan.swap, plan.multicast))
    check_all(product, plans, lambda plan: min(product.geometry(plan).tiles) > 8)


@pytest.mark.parametrize("dtype", [BF16, F32, F64, I8])
@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_long_unaligned_lines(layout, dtype):
    """Each line is a bulk copy of its own, and odd batch entries start anywhere in 32 bytes."""
    rng = np.random.default_rng(4)
    m, n = (515, 259) if layout == "TN" else (19, 7)
    product = Product("cuda", integers(rng, (5, m, 4099), dtype), integers(rng, (5, 4099, n), dtype), layout)
    plans = one_of_each(product.candidates(), lambda p: (p.swap, p.tile_rows, p.tile_cols, p.stage_k > 64))
    check_all(product, plans, lambda plan: "tma_bulk" in product.geometry(plan).copies, hopper_only=True)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(("m", "n", "weights"), [(3, 200, BF16), (13, 200, BF16), (200, 16, BF16), (13, 208, I8)])
def test_the_epilogue_of_one_narrow_slice(m, n, weights, activation, dtype):
    """wgmma applies it in its own registers, unless there is a `c`."""
    rng = np.random.default_rng(5)
    a, b = integers(rng, (2, m, 256), BF16), integers(rng, (256, n), weights)
    for options in (
        {"alpha": -0.5},
        {"bias": integers(rng, (2, 1, n), dtype)},
        {"alpha": integers(rng, (m, 1), dtype), "bias": integers(rng, (n,), F32)},
        {"alpha": integers(rng, (n,), dtype), "c": integers(rng, (m, n), dtype)},
    ):
        product = Product("cuda", a, b, slices=1, activation=activation, **options)
        plans = one_of_each(product.candidates(), lambda p: (p.kernel, p.swap, p.tile_cols, p.workspace))
        exit = "through_shared" if "c" in options else "to_output"

        def named(plan, product=product, exit=exit):
            return plan.kernel == "wgmma" and plan.tile_cols <= 16 and product.geometry(plan).exit == exit

        check_all(product, plans, named, hopper_only=True)


@pytest.mark.parametrize("dtype", [BF16, F64, I8])
@pytest.mark.parametrize("slices", [2, 16, 17, 36, 37, 72, 73, 144, 145, 300])
def test_every_depth_of_the_workspace(slices, dtype):
    """The reduce kernel's lanes and rounds change at these counts, and it drops a large workspace from L2."""
    rng = np.random.default_rng(6)
    a, b = integers(rng, (72, 19200), dtype), integers(rng, (19200, 100), dtype)
    Product("cuda", a, b, "TN", slices=slices, reduction="workspace").check()
    Product("cuda", a, None, "TN", slices=slices, reduction="workspace").check()


@pytest.mark.parametrize(("dtype", "highest"), [(BF16, False), (F32, False), (F32, True), (E4M3, False)])
@pytest.mark.parametrize("layout", ["TN", "NT"])
@pytest.mark.parametrize("m", [31, 58, 64, 95, 128, 150, 299])
def test_gram_matrices_read_the_diagonal_once(m, layout, dtype, highest):
    a = integers(np.random.default_rng(7), (2, m, 2048 if m % 64 == 0 else 2077), dtype)
    product = Product("cuda", a, None, layout, highest=highest)
    plans = one_of_each(product.candidates(), lambda p: (p.kernel, p.kernel == "mma" or p.tile_rows, reduction_of(p)))
    check_all(product, plans, lambda plan: plan.kernel == "staged_wgmma", hopper_only=True)

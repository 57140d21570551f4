"""The emulator itself: kernels that are known to be right on a GPU are right on it, and planted faults are found."""

import re

import emulator
import jax.numpy as jnp
import numpy as np
import pytest
from direct import (
    BF16,
    EMULATORS,
    F32,
    F64,
    LAYOUTS,
    Memory,
    Product,
    device_of,
    integers,
    needs_emulator,
    one_of_each,
    reduction_of,
)
from test_tiles import OPERANDS

import jax_splitk as sk
from jax_splitk import _planner

pytestmark = [needs_emulator, pytest.mark.slow]
CHOSEN = emulator.TILES or "bf16-32-8|tf32-16-16"
TILES = [
    tile[1:] for tile in _planner.tiles() if tile[0] == "mma" and re.fullmatch(CHOSEN, "{}-{}-{}".format(*tile[1:]))
]


def on_tile(product, rows, cols):
    return [
        p for p in product.candidates() if (p.kernel, p.warp_rows, p.warp_cols, p.swap) == ("mma", rows, cols, False)
    ]


@pytest.mark.parametrize("back_end", EMULATORS)
@pytest.mark.parametrize(("math", "rows", "cols"), TILES)
def test_tile(back_end, math, rows, cols):
    rng, reductions, copies = np.random.default_rng(0), set(), set()
    for m, n, k in [(rows + 16, 2 * cols, 272), (2 * rows - 5, 2 * cols - 1, 261), (rows - 6, 2 * cols - 2, 262)]:
        for i, layout in enumerate(LAYOUTS):
            a_type, b_type = OPERANDS[math][i % len(OPERANDS[math])]
            a, b = integers(rng, (m, k), a_type), integers(rng, (k, n), b_type)
            product = Product(back_end, a, b, layout, highest=math == "tf32x3", trans_out=i % 2 == 1)
            for plan in one_of_each(on_tile(product, rows, cols)):
                product.check(plan)
                reductions.add(reduction_of(plan))
                copies.update(product.geometry(plan).copies)
    if device_of(back_end).hopper:
        assert reductions == {"none", "workspace", "cluster", "both"}
        # Lines of f64 may all be long enough for bulk copies.
        assert copies >= {"tma_bulk", "tma_tensor"} and ("cp_async" in copies or math == "f64")
    else:
        assert (reductions, copies) == ({"none", "workspace"}, {"cp_async"})


@pytest.mark.parametrize("back_end", EMULATORS)
def test_many_laps_of_the_ring_with_a_batch_and_an_epilogue(back_end):
    rng = np.random.default_rng(1)
    a, b = integers(rng, (2, 30, 6001), BF16), integers(rng, (6001, 8), BF16)
    terms = {"alpha": 2.0, "bias": integers(rng, (8,), F32), "c": integers(rng, (2, 30, 8), F32), "activation": "relu"}
    product = Product(back_end, a, b, slices=1, **terms)
    plan = min(on_tile(product, 32, 8), key=lambda plan: plan.stages * plan.stage_k)
    assert 3 * plan.stages * plan.stage_k < 6001
    product.check(plan)


@pytest.mark.parametrize("back_end", EMULATORS)
def test_multiply_adds_and_a_tree_of_slices(back_end):
    rng = np.random.default_rng(2)
    a, b = integers(rng, (3, 2600), F64), integers(rng, (2600, 5), F64)
    product = Product(back_end, a, b, "TN", slices=40, reduction="workspace")
    product.check(next(plan for plan in product.candidates() if plan.kernel == "fma"))


def test_a_jax_function():
    rng = np.random.default_rng(3)
    a, b = integers(rng, (4, 4096), F32), integers(rng, (4096, 4), F32)
    result = emulator.H100.jit(lambda a, b: jnp.abs(sk.matmul(a, b, config=sk.Config(slices=2))))(a, b)
    np.testing.assert_array_equal(result, np.abs(a @ b))


# In the order of tests/emulator/host/faults.cu. Data that is not there yet is NaN, and gives no message.
FAULTS = {
    "none": None,
    "load_past_end": "a load of .* outside global memory",
    "store_past_end": "a store of .* outside global memory",
    "misaligned_load": "misaligned: its type needs a multiple of 16",
    "misaligned_copy": "cp.async at .* is misaligned",
    "past_shared_memory": "outside shared memory",
    "read_before_barrier": None,
    "uninitialised": None,
    "missing_arrival": "deadlock(.|\n)*lacks 1 arrivals",
    "missing_wait_for_primary": "before griddepcontrol.wait",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    x = np.arange(128, dtype=np.float32)
    source, result = Memory("emulator", x), Memory("emulator", x)
    emulator.H100.library.Seed(0)
    error = emulator.H100.library.LaunchWithFault(list(FAULTS).index(fault), source.address, result.address)
    if FAULTS[fault]:
        assert re.search(FAULTS[fault], error.decode())
        assert re.search(r"faults\.cu:\d+", error.decode())
    else:
        assert error is None
        np.testing.assert_array_equal(result.read(), 4 * x if fault == "none" else np.nan)

"""Seeded random problems, each with a random one of its plans. JAX_SPLITK_FUZZ sets how many."""

import os

import numpy as np
import pytest
from direct import (
    ACTIVATIONS,
    BACK_ENDS,
    BF16,
    EMULATED,
    EMULATORS,
    F16,
    F32,
    F64,
    I32,
    LAYOUTS,
    SWIZZLES,
    TYPES,
    Product,
    accumulator_of,
    device_of,
    integers,
)
from scaled import draw_product

PROBLEMS = int(os.environ.get("JAX_SPLITK_FUZZ", "320"))
CHUNKS = 16


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_epilogue(rng, result_shape, accumulator):
    def operand(shape):
        return integers(rng, shape, F64 if accumulator == F64 else pick(rng, [F16, BF16, F32]))

    m, n = result_shape[-2:]
    return {
        "alpha": pick(rng, [1.0, -0.5, operand(()).reshape(1), operand((n,)), operand((m, 1))]),
        "beta": pick(rng, [1.0, 0.0, 2.0, operand((1,))]),
        "c": pick(rng, [None, operand(result_shape), operand((m, 1))]),
        "bias": pick(rng, [None, operand((n,))]),
        "activation": pick(rng, list(ACTIVATIONS)),
    }


def draw(rng, back_end):
    a_type, b_type, highest = pick(rng, TYPES[:6] if rng.random() < 0.6 else TYPES)
    multiple = pick(rng, [1, 1, 2, 8, 16, 16])

    def size(most):
        return -(-int(most ** rng.random()) // multiple) * multiple

    m, n = (1 if rng.random() < 0.08 else size(400) for _ in range(2))
    batch = pick(rng, [(), (), (), (3,), (2, 3), (9,)])
    k = 0 if rng.random() < 0.01 else size(max(64, min(40000, 1_000_000 // ((m + n) * int(np.prod(batch))))))
    owners = [pick(rng, ["a", "b", "ab", "ab"]) for _ in batch]
    a_batch, b_batch = ([s if side in o else 1 for s, o in zip(batch, owners, strict=True)] for side in "ab")
    a = integers(rng, (*a_batch, m, k), a_type)
    b = integers(rng, (*b_batch, k, n), b_type)
    if a_type == b_type and rng.random() < 0.2:
        b, n, batch = None, m, a_batch

    accumulator = accumulator_of(a_type, b_type)
    options = {"swizzle": pick(rng, list(SWIZZLES)), "batch_invariant": bool(rng.random() < 0.15)}
    if rng.random() < 0.1:
        options = {"partials": True, "slices": int(rng.integers(1, 20))}
    else:
        if rng.random() < 0.3:
            options["slices"] = int(rng.integers(1, 17))
            options["reduction"] = pick(rng, ["auto", "workspace", "cluster"][: 2 + device_of(back_end).hopper])
        options["out"] = F64 if accumulator == F64 else pick(rng, [accumulator, F32, F16, BF16])
        if options["out"] != I32 and rng.random() < 0.4:
            options |= draw_epilogue(rng, (*batch, m, n), accumulator)
    flags = {name: bool(rng.random() < 0.3) for name in ("trans_out", "batch_inside")}
    return Product(back_end, a, b, pick(rng, LAYOUTS), highest=highest, **flags, **options)


@pytest.mark.parametrize("chunk", range(CHUNKS))
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_random_problems(back_end, chunk):
    for seed in range(chunk, PROBLEMS, CHUNKS):
        rng = np.random.default_rng(seed)
        product = draw(rng, back_end)
        plans = product.candidates()
        kernel = pick(rng, sorted({plan.kernel for plan in plans}))
        product.check(pick(rng, [plan for plan in plans if plan.kernel == kernel]))
        product.check(plans[0])


@pytest.mark.parametrize("chunk", range(4))
@pytest.mark.parametrize("back_end", [*BACK_ENDS, *EMULATORS])
def test_random_scaled_problems(back_end, chunk):
    emulated = back_end in EMULATED
    for seed in range(chunk, PROBLEMS // (2 if back_end == "cuda" else 10), 4):
        rng = np.random.default_rng([seed, back_end == "emulator_sm80"])
        options = {"batch_invariant": bool(rng.random() < 0.15), "trans_out": bool(rng.random() < 0.3)}
        if rng.random() < 0.4:
            options["slices"] = int(rng.integers(1, 6))
        product = draw_product(rng, back_end, 60_000 if emulated else 1_000_000, **options)
        product.check(pick(rng, product.candidates()))

"""Seeded random calls of dot_general against lax.dot_general: value, shape, type and errors."""

import functools
import itertools
import random

import jax
import numpy as np
import pytest
from helpers import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, KERNELS, MIXED, count_calls, integers, slow_after, wide
from jax import lax

import jax_splitk as sk

FLOATS = (F16, BF16, F32, F64)
WITH_KERNELS = {*FLOATS, I8, E4M3, E5M2}
OTHERS = tuple(map(np.dtype, ("complex64", "int16", "uint8", "int32")))
PRECISIONS = (None, "default", "high", "highest", (lax.Precision.HIGHEST, lax.Precision.DEFAULT), "F32_F32_F32")


def draw(rng):
    """The arguments of one call, and the `in_axes` of the vmaps around it, innermost first."""
    labels = iter(range(100))
    batch, summed, *free = ([next(labels) for _ in range(rng.choice((0, 1, 1, 2)))] for _ in range(4))
    sizes = {
        label: rng.choices((0, 1, 2, 3, 5), (1, 6, 10, 10, 5))[0] for label in itertools.chain(batch, summed, *free)
    }
    if summed and rng.random() < 0.5:
        sizes[rng.choice(summed)] = rng.randrange(60, 200)
    orders = [rng.sample(batch + summed + own, len(batch + summed + own)) for own in free]
    dimensions = tuple(tuple([order.index(label) for label in group] for order in orders) for group in (summed, batch))
    shapes = [[sizes[label] for label in order] for order in orders]

    if rng.random() < 0.1 and shapes[0]:
        shapes[0][rng.randrange(len(shapes[0]))] += 1
    if rng.random() < 0.05:
        rng.choice(dimensions)[0].append(rng.randrange(-1, 4))
    maps = []
    for _ in range(rng.choice((0, 0, 1, 2))):
        size, mapped = rng.choice((0, 1, 2, 2, 3, 3, 3)), rng.choice(((0,), (1,), (0, 1)))
        maps.append([rng.randint(0, len(shape)) if side in mapped else None for side, shape in enumerate(shapes)])
        for shape, axis in zip(shapes, maps[-1], strict=True):
            if axis is not None:
                shape.insert(axis, size)

    anything = [rng.choice((*FLOATS, I8, E4M3, *OTHERS)) for _ in range(2)]
    dtypes = rng.choices(([rng.choice(FLOATS)] * 2, rng.sample(rng.choice(MIXED), 2), anything), (5, 3, 2))[0]
    operands = [integers(*shape, dtype=I8, seed=side) for side, shape in enumerate(shapes)]
    operands = [(abs(x) if dtype.kind == "u" else x).astype(dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    precision = "bad" if rng.random() < 0.02 else rng.choice(PRECISIONS)
    return operands, (dimensions, precision, rng.choice((None, None, None, F32, F32, BF16, F64, I32))), maps


def mapped(dot_general, arguments, maps):
    return functools.reduce(jax.vmap, map(tuple, maps), lambda a, b: dot_general(a, b, *arguments))


def check(seed):
    """Returns what ran: "error", "kernel" or "other"."""
    operands, arguments, maps = draw(random.Random(seed))
    try:
        expected = jax.eval_shape(mapped(lax.dot_general, arguments, maps), *operands)
    except Exception as error:
        with pytest.raises(TypeError if isinstance(error, IndexError) else type(error)):  # Under vmap, JAX trips first.
            jax.eval_shape(mapped(sk.dot_general, arguments, maps), *operands)
        return "error"

    dtypes = {x.dtype for x in operands}
    exact_integers = dtypes == {I8} and arguments[1] != "F32_F32_F32"
    has_kernel = dtypes <= WITH_KERNELS and (expected.dtype not in (I8, I32) or exact_integers)
    ours = jax.jit(mapped(functools.partial(sk.dot_general, config=KERNELS if has_kernel else None), arguments, maps))
    assert ours.eval_shape(*operands) == expected
    with jax.default_device(jax.devices("cpu")[0]):
        if not has_kernel:
            theirs = jax.jit(mapped(lax.dot_general, arguments, maps))
            np.testing.assert_array_equal(wide(ours(*operands)), wide(theirs(*operands)))
            return "other"
        exact = np.asarray(jax.jit(mapped(lax.dot_general, arguments[:1], maps))(*map(wide, operands)))
    lowered = ours.lower(*operands)
    assert count_calls(lowered.as_text()) == (exact.size > 0)
    rounded = (exact.astype(I32) if expected.dtype == I8 else exact).astype(expected.dtype)
    np.testing.assert_array_equal(wide(lowered.compile()(*operands)), wide(rounded), strict=True)
    return "kernel"


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("first", slow_after(2, range(0, 240, 30)))
def test_random_calls(first):
    outcomes = []
    with jax.enable_x64(True):
        for seed in range(first, first + 30):
            try:
                outcomes.append(check(seed))
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    assert outcomes.count("kernel") >= 10

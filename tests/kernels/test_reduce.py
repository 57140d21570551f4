"""The reduce kernel on the caller's own partials."""

import numpy as np
import pytest
from direct import (
    BACK_ENDS,
    BF16,
    EMULATOR,
    F16,
    F32,
    F64,
    FIRST_BATCH,
    GPU,
    I32,
    SLICE,
    M,
    Memory,
    N,
    dtype_of,
    integers,
    module_of,
    normal,
)

from jax_splitk import _planner

ORDERS = [(0, 1, 2, 3), (1, 0, 3, 2), (2, 3, 0, 1), (0, 2, 3, 1)]  # The last has a kernel of its own.


def reduce(back_end, partials, order):
    """Of [batch, slices, m, n], stored with its axes in that order."""
    dtype, shape = partials.dtype.name, partials[:, :1].sum(1).shape
    out_type, axes = dtype if dtype in (F64, I32) else F32, [(FIRST_BATCH, SLICE, M, N)[i] for i in order]
    source, out = Memory(back_end, partials.transpose(order)), Memory(back_end, np.full(shape, 99, dtype_of(out_type)))
    call = _planner.Call(
        "reduce",
        a=_planner.Array(dtype, source.host.shape, axes, source.address),
        out=_planner.Array(out_type, shape, [FIRST_BATCH, M, N], out.address),
    )
    module_of(back_end).launch(call, None, 0, 0)
    return out.read()


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64, I32])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_reduce(back_end, order, dtype):
    rng = np.random.default_rng(0)
    for shape in ((2, 5, 7, 12), (3, 300, 5, 3), (1, 17, 33, 64), (2, 0, 3, 4), (1, 4099, 2, 5)):
        partials = integers(rng, shape, dtype)
        np.testing.assert_array_equal(reduce(back_end, partials, order), partials.astype(np.float64).sum(1))


@pytest.mark.parametrize("slices", [17, 130, 513, 2085])
@pytest.mark.parametrize("back_end", [EMULATOR, GPU])
def test_the_order_depends_on_the_number_of_slices_alone(back_end, slices):
    partials = normal(np.random.default_rng(0), (2, slices, 3, 4), F32)
    first, *others = (reduce(back_end, partials, order) for order in ORDERS)
    np.testing.assert_allclose(first, partials.astype(np.float64).sum(1), atol=1e-4)
    for other in others:
        np.testing.assert_array_equal(other, first)
    assert reduce(back_end, partials[1:, :, 2:, 3:], ORDERS[0]) == first[1, 2, 3]

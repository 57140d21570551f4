"""The reduce kernel on the caller's own partials."""

import numpy as np
import pytest
from direct import BACK_ENDS, BF16, F16, F32, F64, FIRST_BATCH, I32, SLICE, M, Memory, N, cuda, dtype_of, integers

from jax_splitk import _cpu, _planner


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64, I32])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 3, 2), (2, 3, 0, 1)])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_reduce(back_end, order, dtype):
    rng = np.random.default_rng(0)
    out_type = dtype if dtype in (F64, I32) else F32
    for shape in ((2, 5, 7, 12), (3, 300, 5, 3), (1, 17, 33, 64), (2, 0, 3, 4)):
        partials = integers(rng, shape, dtype)
        axes = [(FIRST_BATCH, SLICE, M, N)[i] for i in order]
        source = Memory(back_end, partials.transpose(order))
        expected = partials.astype(np.float64).sum(1)
        out = Memory(back_end, np.full(expected.shape, 99, dtype_of(out_type)))
        call = _planner.Call(
            "reduce",
            a=_planner.Array(dtype, source.host.shape, axes, source.address),
            out=_planner.Array(out_type, expected.shape, [FIRST_BATCH, M, N], out.address),
        )
        (cuda() if back_end == "cuda" else _cpu).launch(call, None, 0, 0)
        np.testing.assert_array_equal(out.read(), expected)

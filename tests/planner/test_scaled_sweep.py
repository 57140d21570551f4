"""The sweep's scaled shapes, as far as they go without a GPU."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from bench.planner import fit, records, scaled
from bench.planner.problems import call_of, nbytes_of, workspace_bytes_of
from bench.shapes import DTYPE_NAMES
from jax_splitk import _cpu, _planner

SHAPES = scaled.draw_scaled_shapes(101, 40)


def test_the_operands_give_their_product():
    for drawn in SHAPES:
        shape = dataclasses.replace(drawn, m=3, n=256, k=512)
        arrays, product = scaled.random_operands(shape)
        assert sum(x.nbytes for x in arrays.values()) == nbytes_of(shape)
        out = np.zeros(product.shape, jnp.dtype(DTYPE_NAMES[shape.out]))
        call = call_of(shape, {name: x.ctypes.data for name, x in (arrays | {"out": out}).items()})
        _cpu.launch(call, _planner.plan(call, _planner.device_named("cpu"), 0), 0, 0)
        np.testing.assert_array_equal(out, product.astype(out.dtype))


def test_a_sweep_is_written_and_read_for_the_fit(tmp_path):
    device = _planner.device_named("H100")
    plans = [_planner.plan(call_of(shape), device, workspace_bytes_of(shape)) for shape in SHAPES]
    records.write(tmp_path, [records.Sweep("H100", s, {p: p.microseconds}) for s, p in zip(SHAPES, plans, strict=True)])
    assert {path.name for path in tmp_path.glob("*/*")} == {f"{plan.kernel}.csv.xz" for plan in plans}
    samples = fit.Samples(records.read(tmp_path))
    np.testing.assert_allclose(samples.estimates(np.array(list(fit.read_costs().values()))), samples.times, rtol=1e-3)

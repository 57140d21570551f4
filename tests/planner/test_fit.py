"""The committed constants are the ones that the committed sweeps give."""

import numpy as np
import pytest

from bench.planner import fit, records
from bench.planner.problems import call_of, workspace_bytes_of
from bench.shapes import read_shapes
from jax_splitk import _planner

COSTS = np.array(list(fit.read_costs().values()))


@pytest.fixture(scope="module")
def sweeps():
    return records.read(records.FITTED)


def test_a_refit_gives_the_committed_constants(sweeps):
    start = COSTS * np.random.default_rng(0).uniform(0.8, 1.25, len(COSTS))
    np.testing.assert_allclose(fit.fit(fit.Samples(sweeps), start), COSTS, rtol=0.02)


def test_the_build_has_the_committed_constants(sweeps):
    call, device = call_of(sweeps[0].shape), _planner.device_named("H100")
    plans = _planner.candidates(call, device, workspace_bytes_of(sweeps[0].shape))
    assert _planner.Estimator(call, device, plans)(COSTS.tolist()) == [plan.microseconds for plan in plans]


def test_no_named_or_held_out_shape_is_fitted(sweeps):
    others = [*read_shapes(), *(sweep.shape for sweep in records.read(records.HELD_OUT))]
    assert not {str(sweep.shape) for sweep in sweeps} & set(map(str, others))


def test_the_model_ranks_shapes_that_it_was_not_fitted_to():
    held_out = records.read(records.HELD_OUT)
    assert held_out
    for device in {sweep.device for sweep in held_out}:
        chosen, best = fit.Samples([sweep for sweep in held_out if sweep.device == device]).chosen_and_best(COSTS)
        assert np.exp(np.log(chosen / best).mean()) <= 1.06, device


def test_the_sweeps_stay_small():
    files = [*records.FITTED.glob("*/*"), *records.HELD_OUT.glob("*/*")]
    assert 0 < sum(path.stat().st_size for path in files) < 2e6

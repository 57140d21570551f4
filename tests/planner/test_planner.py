"""The GPU planner on described devices, which needs no GPU."""

import math

import pytest

from bench.problems import call_of, random_shapes, workspace_bytes_of
from bench.shapes import Shape, read_shapes
from jax_splitk import _planner

H100 = _planner.device_named("H100")
SHAPES = read_shapes()[::3] + random_shapes(15, seed=0)


def call(m, n, k, **options):
    a, b = _planner.Array("bfloat16", (m, k), (0, 2)), _planner.Array("bfloat16", (k, n), (2, 1))
    return _planner.Call("gemm", a=a, b=b, out=_planner.Array("float32", (m, n), (0, 1)), **options)


@pytest.mark.parametrize("name", ["H100", "A100", "RTX 4090", "B200"])
def test_every_candidate_is_legal(name):
    device = _planner.device_named(name)
    for shape in SHAPES:
        limit = workspace_bytes_of(shape)
        plans = _planner.candidates(call_of(shape), device, limit)
        assert repr(plans[0]) == repr(_planner.plan(call_of(shape), device, limit))
        for plan in plans[:: max(1, len(plans) // 50)]:
            assert 0 < plan.microseconds < math.inf
            assert plan.workspace_bytes <= limit
            assert plan.slices % plan.cluster == 0
            assert plan.workspace or plan.slices == plan.cluster
            assert device.hopper or not (plan.kernel == "wgmma" or plan.cluster > 1 or plan.tma)
            if plan.kernel in ("wgmma", "mma"):
                assert shape.k <= 4096 * plan.slices * plan.runs * plan.k_warps


@pytest.mark.parametrize("name", ["H100", "RTX 3090"])
def test_any_workspace_is_enough(name):
    for shape in SHAPES:
        assert not _planner.plan(call_of(shape), _planner.device_named(name), 0).workspace


@pytest.mark.parametrize("k", [1, 1000, 4096, 14336, 100003, 1 << 24])
def test_the_invariant_tree_depends_on_k_alone(k):
    plans = [
        plan
        for m, n in ((1, 4096), (33, 7), (4096, 4096))
        for plan in _planner.candidates(call(m, n, k, batch_invariant=True), H100, 1 << 26)
    ]
    assert len({plan.slices * plan.runs for plan in plans}) == 1
    assert all(1 in (plan.slices, plan.runs) and plan.cluster in (1, plan.slices) for plan in plans)
    assert {plan.k_warps for plan in plans} == {1}


def test_a_long_k_is_spread_over_the_chip():
    shape = Shape("", "", 1, 40, 40, 3_000_000, "TN", "f32", "f32", "f32")
    for name in ("H100", "L4"):
        device = _planner.device_named(name)
        plan = _planner.plan(call_of(shape), device, 1 << 23)
        blocks = plan.slices * math.ceil(40 / plan.tile_rows) * math.ceil(40 / plan.tile_cols)
        assert device.multiprocessors // 2 <= blocks <= 2 * device.multiprocessors


@pytest.mark.parametrize(
    ("device", "options", "workspace", "message"),
    [
        ("A100", {"reduction": 1}, 1 << 20, "needs a Hopper GPU"),
        ("H100", {"reduction": 1, "slices": 17}, 1 << 20, "slices is 17"),
        ("H100", {"slices": 32}, 1000, "need a workspace of 32768 bytes, got 1000"),
    ],
)
def test_impossible_options_say_why(device, options, workspace, message):
    with pytest.raises(ValueError, match=message):
        _planner.plan(call(16, 16, 8192, **options), _planner.device_named(device), workspace)

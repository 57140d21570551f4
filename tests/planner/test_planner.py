"""The GPU planner on described devices, which needs no GPU."""

import math

import jax
import pytest

import jax_splitk as sk
from bench.draw import draw_shapes, draw_unusual_shapes
from bench.planner.problems import call_of, workspace_bytes_of
from bench.shapes import Shape, read_shapes
from jax_splitk import _planner

H100 = _planner.device_named("H100")
SHAPES = read_shapes()[::3] + draw_shapes(0, each=3) + draw_unusual_shapes(0, 10)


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


@pytest.mark.parametrize("largest", [1, 4, 8])
def test_clusters_fit_a_partitioned_gpu(largest):
    device = _planner.Device(True, 16, H100.shared_bytes, True, 400, largest)
    for options in ({}, {"slices": 16}, {"batch_invariant": True}):
        plans = _planner.candidates(call(256, 256, 32768, **options), device, 1 << 26)
        assert max(plan.cluster * (1 + plan.multicast) for plan in plans) <= largest
    with pytest.raises(ValueError, match=f"holds at most {largest}"):
        _planner.plan(call(16, 16, 8192, slices=16, reduction=1), device, 0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GeForce RTX 4090", "rtx 4090"),
    ],
)
def test_a_device_kind_names_its_model(kind, name):
    assert repr(_planner.device_named(kind)) == repr(_planner.device_named(name))
    with pytest.raises(ValueError, match="unknown device"):
        _planner.device_named(kind.split()[0] + " A1000")


@pytest.mark.parametrize("k", [2**15 + 1, 65536, 500_000, 2_162_689, 2**25, 3 * 10**8])
@pytest.mark.parametrize("m", [8, 32, 256, 600])
def test_invariant_mode_fills_the_gpu_on_a_long_k(m, k):
    a, b = jax.ShapeDtypeStruct((m, k), "bfloat16"), jax.ShapeDtypeStruct((k, m), "bfloat16")
    plan = sk.plan(a, b, config=sk.Config(batch_invariant=True), device="H100")
    assert math.ceil(m / plan.tile[0]) * math.ceil(m / plan.tile[1]) * plan.slices >= min(64, k // 1024), plan

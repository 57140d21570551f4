"""Plans for ragged calls on described devices, which needs no GPU."""

import pytest

from bench.planner.problems import K, M, N
from bench.planner.ragged import GROUP, Case, draw_cases
from jax_splitk import _planner

H100 = _planner.device_named("H100")


def along_k(dtype="bfloat16", groups=4, **options):
    a, b = (_planner.Array(dtype, (4096, 32), (K, rows)) for rows in (M, N))
    out, sizes = _planner.Array("float32", (groups, 32, 32), (GROUP, M, N)), _planner.Array("int32", [groups], [GROUP])
    return _planner.Call("gemm", a=a, b=b, out=out, groups=_planner.Groups(K, sizes), **options)


@pytest.mark.parametrize("name", ["H100", "A100", "L4"])
def test_every_gpu_has_a_plan_for_any_workspace(name):
    device = _planner.device_named(name)
    for case in [*draw_cases(0, 8), Case(K, 3, 100, 70, 9000, "float64"), Case(M, 3, 1, 1, 0, "float64")]:
        for limit in (0, 50_000, case.workspace_bytes()):
            plan = _planner.plan(case.call({}), device, limit)
            assert plan.workspace_bytes <= limit
            assert _planner.geometry(case.call({}), plan).shared_bytes <= device.shared_bytes


@pytest.mark.parametrize("name", ["H100", "A100"])
def test_one_token_fills_the_gpu(name):
    case, device = Case(M, 64, 2, 256, 14336, "bfloat16"), _planner.device_named(name)
    plan = _planner.plan(case.call({}), device, case.workspace_bytes())
    assert plan.slices > 1
    assert _planner.geometry(case.call({}), plan).blocks * plan.slices >= device.multiprocessors / 3


@pytest.mark.parametrize("groups", [2, 200, 5000])
def test_a_group_with_all_of_k_is_shared_out(groups):
    case = Case(K, groups, 8, 8, 4_000_000, "float32")
    assert _planner.plan(case.call({}), H100, case.workspace_bytes()).slices >= 32


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("no ragged kernel for int8 by int8", {"dtype": "int8"}),
        ('no reduction="cluster" for groups along K', {"reduction": 1}),
        ("does not split a batch-invariant sum", {"slices": 2, "batch_invariant": True}),
        ("takes at most 1048576", {"groups": 2**20 + 1}),
        ("need a larger workspace than 1000 bytes", {"slices": 8}),
    ],
)
def test_refusals(message, options):
    with pytest.raises(ValueError, match=message):
        _planner.plan(along_k(**options), H100, 1000)

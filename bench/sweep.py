"""Times the planner's candidates on a GPU, by direct launch in a CUDA graph. Needs PyTorch.

    python -m bench.sweep --json FILE [--only GROUP_OR_NAME ...] [--random COUNT --seed SEED] [--plans COUNT]

It checks each result, and prints how far the planner's choice is from the best plan that it found.
`bench.fit` fits the cost model to the file.
"""

import argparse
import dataclasses
import json
import math
import random
import statistics
from pathlib import Path
from typing import Any

import torch

from bench.problems import PLAN_FIELDS, call_of, random_shapes, workspace_bytes_of
from bench.shapes import DTYPE_NAMES, Shape, read_shapes
from jax_splitk import _cuda, _planner

COLD_BYTES = 120e6


def random_tensor(dims: tuple[int, ...], dtype: str) -> torch.Tensor:
    values = torch.randn(dims, device="cuda", dtype=torch.float64 if dtype == "f64" else torch.float32)
    return (values * 16 if dtype == "i8" else values).to(getattr(torch, DTYPE_NAMES[dtype]))


class Bench:
    """One shape's operands, in enough copies to keep L2 cold."""

    def __init__(self, shape: Shape, batch_invariant: bool) -> None:
        first = [random_tensor(*operand) for operand in shape.stored]
        copies = min(32, max(2, math.ceil(COLD_BYTES / shape.nbytes)))
        self.operands = [first] + [[x.clone() for x in first] for _ in range(copies - 1)]
        a, b = (x.double() for x in (first[0], first[-1]))
        self.exact = (a.mT if shape.layout[0] == "T" else a) @ (b.mT if shape.layout[1] == "T" else b)
        self.out = torch.empty(self.exact.shape, device="cuda", dtype=getattr(torch, DTYPE_NAMES[shape.out]))
        self.workspace = torch.empty(workspace_bytes_of(shape), device="cuda", dtype=torch.uint8)
        self.calls = [
            call_of(shape, (xs[0].data_ptr(), xs[-1].data_ptr(), self.out.data_ptr()), batch_invariant)
            for xs in self.operands * (2 if copies < 4 else 1)
        ]

    def measure(self, plan: _planner.Plan) -> dict[str, Any]:
        self.out.zero_()
        time = _cuda.time(self.calls, plan, self.workspace.data_ptr(), len(self.workspace), 2)
        error = float((self.out - self.exact).norm() / self.exact.norm())
        if not error < 5e-3:
            raise SystemExit(f"wrong result, with a relative error of {error}: {plan}")
        return {field: getattr(plan, field) for field in PLAN_FIELDS} | {"time": time}


def explore(bench: Bench, plans: list[_planner.Plan], count: int) -> list[tuple[_planner.Plan, dict[str, Any]]]:
    """Times up to `count` plans, the planner's choice first. Half are picked beforehand, and half by what does well."""
    rows: dict[_planner.Plan, dict[str, Any]] = {}

    def measure(wanted: list[_planner.Plan], most: int) -> None:
        rows.update((plan, bench.measure(plan)) for plan in [plan for plan in wanted if plan not in rows][:most])

    def tile(plan: _planner.Plan) -> tuple[object, ...]:
        warps = plan.warp_rows, plan.warp_cols, plan.k_warps
        return plan.kernel, plan.swap, plan.tile_rows, plan.tile_cols, warps, plan.multicast

    plausible = [plan for plan in plans if plan.microseconds < 2.5 * plans[0].microseconds]
    favourites = set({tile(plan): plan for plan in reversed(plausible)}.values())
    measure(plans, count // 6)
    measure(sorted(favourites, key=lambda plan: (plan.kernel == "mma", plan.microseconds)), count // 4)
    measure(random.Random(0).sample(plausible, len(plausible)), count // 12)
    for _ in range(4):
        for leader in sorted(rows, key=lambda plan: rows[plan]["time"]):
            if others := [plan for plan in plausible if tile(plan) == tile(leader) and plan not in rows]:
                measure(others, count // 8)
                break
    return list(rows.items())


def summary(row: dict[str, Any]) -> str:
    return (
        "{time:6.1f} {kernel:5} {tile_rows}x{tile_cols} of {warp_rows}x{warp_cols}, {slices} slices in {cluster}s, "
        "{stages}x{stage_k}".format(**row)
        + " multicast" * row["multicast"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--random", type=int, default=0, help="sweep this many random shapes instead of the named ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plans", type=int, default=60, help="how many plans to time for each shape")
    parser.add_argument("--batch-invariant", action="store_true")
    args = parser.parse_args()

    device = _cuda.device(0)
    shapes = random_shapes(args.random, args.seed) if args.random else read_shapes(only=args.only)
    losses = []
    with args.json.open("w") as file:
        for shape in shapes:
            bench = Bench(shape, args.batch_invariant)
            plans = _planner.candidates(bench.calls[0], device, len(bench.workspace))
            rows = [row for _, row in explore(bench, plans, args.plans)]
            record = {"shape": dataclasses.asdict(shape), "batch_invariant": args.batch_invariant, "plans": rows}
            print(json.dumps(record), file=file, flush=True)
            best = min(rows, key=lambda row: row["time"])
            losses.append(rows[0]["time"] / best["time"])
            print(f"{shape!s:44} chosen {summary(rows[0]):54} best {summary(best)}", flush=True)
    print(f"chosen over best: geometric mean {statistics.geometric_mean(losses):.3f}, worst {max(losses):.3f}")


if __name__ == "__main__":
    main()

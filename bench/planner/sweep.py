"""Times the planner's candidates for drawn shapes on a GPU, by direct launch in a CUDA graph. Needs PyTorch.

    python -m bench.planner.sweep                     # replaces this GPU's files in bench/planner/sweeps
    python -m bench.planner.sweep --kernels gemv      # only that kernel's file, as a new kernel needs
    python -m bench.planner.sweep --held-out          # other shapes, which are scored and never fitted

It checks the results, and prints how far the planner's choice is from the best plan that it timed.
"""

import argparse
import collections
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from bench.draw import draw_loaded_shapes, draw_shapes, draw_unusual_shapes
from bench.planner import records, scaled
from bench.planner.fit import summary
from bench.planner.problems import arrays_of, call_of, nbytes_of, workspace_bytes_of
from bench.shapes import DTYPE_NAMES, Shape
from jax_splitk import _cuda, _planner

COLD_BYTES = 120e6


def random_tensor(dims: tuple[int, ...], dtype: str) -> torch.Tensor:
    values = torch.randn(dims, device="cuda", dtype=torch.float64 if dtype == "f64" else torch.float32)
    return (values * 16 if dtype == "i8" else values).to(getattr(torch, DTYPE_NAMES[dtype]))


def random_operands(shape: Shape) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Each array that the call reads, and the exact product."""
    if shape.group == scaled.GROUP:
        stored, product = scaled.random_operands(shape)
        return {name: torch.from_numpy(x).cuda() for name, x in stored.items()}, torch.from_numpy(product).cuda()
    arrays = {name: random_tensor(*array) for name, array in arrays_of(shape).items()}
    wide = {name: x.double() for name, x in arrays.items()}
    a = torch.cat([wide["a"], wide["y"]], -1) if "y" in wide else wide["a"]
    a = a - wide["s"] if "s" in wide else a
    a, b = a * wide["w"][:, None] if "w" in wide else a, wide.get("b", a)
    return arrays, (a.mT if shape.layout[0] == "T" else a) @ (b.mT if shape.layout[1] == "T" else b)


class Bench:
    """One shape's operands, in enough copies to keep L2 cold."""

    def __init__(self, shape: Shape) -> None:
        (first, self.exact), nbytes = random_operands(shape), nbytes_of(shape)
        copies = min(24, max(2, math.ceil(COLD_BYTES / nbytes)))
        self.operands = [first] + [{name: x.clone() for name, x in first.items()} for _ in range(copies - 1)]
        self.allowed = 1e-2 * float(self.exact.norm())
        self.out = torch.empty(self.exact.shape, device="cuda", dtype=getattr(torch, DTYPE_NAMES[shape.out]))
        self.workspace = torch.empty(workspace_bytes_of(shape), device="cuda", dtype=torch.uint8)
        self.calls = [
            call_of(shape, {name: x.data_ptr() for name, x in (xs | {"out": self.out}).items()})
            for xs in self.operands * (2 if copies < 4 and nbytes < 150e6 else 1)
        ]

    def measure(self, plan: _planner.Plan) -> float:
        self.out.zero_()
        time = _cuda.time(self.calls, plan, self.workspace.data_ptr(), len(self.workspace), 2)
        if not float((self.out - self.exact).norm()) < self.allowed:
            raise SystemExit(f"wrong result: {plan}")
        return time


def explore(measure: Callable[[_planner.Plan], float], plans: Sequence[_planner.Plan]) -> dict[_planner.Plan, float]:
    """Times the model's favourites, its favourite for each tile, and then the rest of the tiles that did best."""
    times: dict[_planner.Plan, float] = {}

    def time_all(wanted: Sequence[_planner.Plan]) -> None:
        times.update({plan: measure(plan) for plan in wanted if plan not in times})

    by_tile = collections.defaultdict(list)
    for plan in plans:
        by_tile[tile_of(plan)].append(plan)
    time_all(plans[:12])
    time_all([same[0] for same in by_tile.values() if same[0].microseconds < 2 * plans[0].microseconds][:24])
    leaders = dict.fromkeys(map(tile_of, sorted(times, key=times.__getitem__)))
    for tile, count in zip(leaders, (20, 12, 8, 4), strict=False):
        time_all(by_tile[tile][:count])
    return times


def tile_of(plan: _planner.Plan) -> tuple[object, ...]:
    warps = plan.warp_rows, plan.warp_cols, plan.k_warps
    return plan.kernel, plan.swap, plan.tile_rows, plan.tile_cols, warps, plan.multicast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--folder", type=Path, help="write here instead")
    args = parser.parse_args()

    name = next(word for word in torch.cuda.get_device_name().split() if any(map(str.isdigit, word)))
    fitted = draw_shapes(101, 40) + draw_unusual_shapes(101, 110) + draw_loaded_shapes(101, 40)
    fitted += scaled.draw_scaled_shapes(101, 96)
    shapes = draw_shapes(202, 17)[:100] + scaled.draw_scaled_shapes(202, 12) if args.held_out else fitted
    sweeps, chosen = [], []
    for shape in shapes:
        plans = _planner.candidates(call_of(shape), _cuda.device(0), workspace_bytes_of(shape))
        if plans := [plan for plan in plans if not args.kernels or plan.kernel in args.kernels]:
            sweeps.append(records.Sweep(name, shape, explore(Bench(shape).measure, plans)))
            chosen.append(sweeps[-1].times[plans[0]])
    records.write(args.folder or (records.HELD_OUT if args.held_out else records.FITTED), sweeps)
    print(name, summary(np.array(chosen), np.array([min(sweep.times.values()) for sweep in sweeps])))


if __name__ == "__main__":
    main()

"""Timed plans, and their files: FOLDER/DEVICE/KERNEL.csv.xz, with a shape, a plan and its time on each line."""

import collections
import csv
import dataclasses
import lzma
from collections.abc import Iterable
from pathlib import Path

from bench.shapes import Shape
from jax_splitk import _planner

FITTED = Path(__file__).with_name("sweeps")
HELD_OUT = Path(__file__).with_name("held_out")
_SHAPE_FIELDS = ("group", "batch", "m", "n", "k", "layout", "a", "b", "out", "precision", "load")
_FLAGS = ("swap", "mirror", "multicast", "workspace", "tma")
_COUNTS = ("tile_rows", "tile_cols", "warp_rows", "warp_cols", "k_warps", "slices", "cluster", "runs")
PLAN_FIELDS = (*_FLAGS, *_COUNTS, "stage_k", "stages", "workspace_bytes")


@dataclasses.dataclass
class Sweep:
    """The microseconds that plans for one shape took on one model of GPU."""

    device: str
    shape: Shape
    times: dict[_planner.Plan, float]


def key_of(plan: _planner.Plan) -> tuple[object, ...]:
    return plan.kernel, *(getattr(plan, field) for field in PLAN_FIELDS)


def write(folder: Path, sweeps: Iterable[Sweep]) -> None:
    """Replaces the files of the devices and kernels that were timed, and leaves the others."""
    files = collections.defaultdict(list)
    for sweep in sweeps:
        shape = [getattr(sweep.shape, field) for field in _SHAPE_FIELDS]
        for plan in sorted(sweep.times, key=key_of):
            row = [*shape, *(int(getattr(plan, field)) for field in PLAN_FIELDS), f"{sweep.times[plan]:.4g}"]
            files[folder / sweep.device / f"{plan.kernel}.csv.xz"].append(row)
    for path, rows in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with lzma.open(path, "wt", newline="") as file:
            csv.writer(file).writerows([[*_SHAPE_FIELDS, *PLAN_FIELDS, "microseconds"], *rows])


def read(folder: Path) -> list[Sweep]:
    """Joins each shape's plans of every kernel."""
    times: dict[tuple[str, ...], dict[_planner.Plan, float]] = collections.defaultdict(dict)
    for path in sorted(folder.glob("*/*.csv.xz")):
        with lzma.open(path, "rt", newline="") as file:
            for row in csv.DictReader(file):
                plan = _planner.Plan()
                plan.kernel = path.name.removesuffix(".csv.xz")
                for field in PLAN_FIELDS:
                    setattr(plan, field, row[field] == "1" if field in _FLAGS else int(row[field]))
                times[path.parent.name, *(row[field] for field in _SHAPE_FIELDS)][plan] = float(row["microseconds"])
    return [
        Sweep(
            device, Shape(group, "", int(batch), int(m), int(n), int(k), layout, a, b, out, precision, load=load), plans
        )
        for (device, group, batch, m, n, k, layout, a, b, out, precision, load), plans in times.items()
    ]

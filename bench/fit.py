"""Fits the planner's cost model to sweeps, and rewrites its coefficients. Needs SciPy, and no GPU.

    python -m bench.fit SWEEP.json ... [--check SWEEP.json ...] [--write]

Rebuild after writing. Shapes in the `--check` files are scored but not fitted.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from bench.problems import PLAN_FIELDS, call_of
from bench.shapes import Shape
from jax_splitk import _cpu

COSTS_FILE = Path(__file__).parents[1] / "ffi" / "planner" / "costs.inc"
COST = re.compile(r"SPLITK_COST\((\w+), ([^)]+)\)")


@dataclass
class Sweep:
    shape: Shape
    call: _cpu.Call
    plans: list[_cpu.Plan]
    log_times: np.ndarray

    def log_estimates(self, costs: list[float]) -> np.ndarray:
        return np.log(_cpu.estimate(self.call, _cpu.device_named("H100"), self.plans, costs))

    def residuals(self, costs: list[float]) -> np.ndarray:
        """The ranking matters more than the level, and most among plans that are fast or are thought to be."""
        estimates = self.log_estimates(costs)
        errors = estimates - self.log_times
        weights = np.exp(-5 * (self.log_times - self.log_times.min())) + np.exp(-8 * (estimates - estimates.min()))
        weights /= weights.sum()
        level = weights @ errors
        return np.append(np.sqrt(weights) * (errors - level), 0.2 * level)

    def loss(self, costs: list[float]) -> float:
        """The time of the plan that these costs choose, over the best time."""
        return float(np.exp(self.log_times[self.log_estimates(costs).argmin()] - self.log_times.min()))


def read_sweeps(paths: list[Path]) -> list[Sweep]:
    def plan_of(row: dict[str, object]) -> _cpu.Plan:
        plan = _cpu.Plan()
        for field in PLAN_FIELDS:
            setattr(plan, field, row.get(field, False))
        return plan

    sweeps = []
    for record in (json.loads(line) for path in paths for line in path.read_text().splitlines()):
        shape, rows = Shape(**record["shape"]), record["plans"]
        call = call_of(shape, batch_invariant=record["batch_invariant"])
        sweeps.append(Sweep(shape, call, [plan_of(row) for row in rows], np.log([row["time"] for row in rows])))
    return sweeps


def fit(sweeps: list[Sweep], start: list[float]) -> list[float]:
    """Fits logarithms, which keeps every cost positive, with a weak pull towards the start."""

    def residuals(steps: np.ndarray) -> np.ndarray:
        costs = (start * np.exp(steps)).tolist()
        return np.concatenate([sweep.residuals(costs) for sweep in sweeps] + [0.02 * steps])

    steps = least_squares(residuals, np.zeros(len(start)), diff_step=1e-3, max_nfev=15).x
    return [float(f"{cost:.3g}") for cost in start * np.exp(steps)]


def report(label: str, sweeps: list[Sweep], costs: list[float]) -> None:
    losses = np.array([sweep.loss(costs) for sweep in sweeps])
    print(f"{label}: {len(sweeps)} shapes, chosen over best {np.exp(np.log(losses).mean()):.3f}. The worst:")
    for index in np.argsort(-losses)[:5]:
        print(f"  {losses[index]:.2f}  {sweeps[index].shape.name}: {sweeps[index].shape}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--check", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()

    text = COSTS_FILE.read_text()
    sweeps = read_sweeps(args.sweeps)
    costs = fit(sweeps, [float(value) for _, value in COST.findall(text)])
    report("fitted", sweeps, costs)
    if args.check:
        report("not fitted", read_sweeps(args.check), costs)
    if args.write:
        values = iter(costs)
        COSTS_FILE.write_text(COST.sub(lambda match: f"SPLITK_COST({match[1]}, {next(values):g})", text))


if __name__ == "__main__":
    main()

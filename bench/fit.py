"""Fits the planner's cost model to sweeps: first the formulas' coefficients, then their correction. Needs no GPU.

    python -m bench.fit SWEEP.json ... [--check SWEEP.json ...] [--keep-costs] [--refine] [--write]

Rebuild after writing. Shapes in the `--check` files are scored but not fitted. A fit from nothing needs about 2000
shapes. `--refine` stays near the present fit, so a few hundred will do.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam
from scipy.optimize import least_squares

from bench.problems import PLAN_FIELDS, call_of
from bench.shapes import Shape
from jax_splitk import _planner

PLANNER = Path(__file__).parents[1] / "ffi" / "planner"
COST = re.compile(r"SPLITK_COST\((\w+), ([^)]+)\)")
DEVICE = _planner.device_named("H100")
# As in ffi/planner/correction.cc.
BOUND = 0.4
UNITS = 96


@dataclass
class Sweep:
    shape: Shape
    call: _planner.Call
    plans: list[_planner.Plan]
    log_times: np.ndarray

    def log_estimates(self, costs: list[float]) -> np.ndarray:
        return np.log(_planner.estimate(self.call, DEVICE, self.plans, costs))

    def features(self, costs: list[float]) -> np.ndarray:
        return np.array(_planner.features(self.call, DEVICE, self.plans, costs), np.float32)


def read_sweeps(paths: list[Path]) -> list[Sweep]:
    def plan_of(row: dict[str, object]) -> _planner.Plan:
        plan = _planner.Plan()
        for field in PLAN_FIELDS:
            setattr(plan, field, row[field])
        return plan

    sweeps = []
    for record in (json.loads(line) for path in paths for line in path.read_text().splitlines()):
        shape, rows = Shape(**record["shape"]), record["plans"]
        call = call_of(shape, batch_invariant=record["batch_invariant"])
        sweeps.append(Sweep(shape, call, [plan_of(row) for row in rows], np.log([row["time"] for row in rows])))
    return sweeps


def fit_costs(sweeps: list[Sweep], start: list[float], pull: float) -> list[float]:
    """Fits logarithms, which keeps every cost positive, with a pull towards the start."""

    def residuals_of(sweep: Sweep, costs: list[float]) -> np.ndarray:
        # The ranking matters more than the level, and most among plans that are fast or are thought to be.
        estimates = sweep.log_estimates(costs)
        errors = estimates - sweep.log_times
        weights = np.exp(-5 * (sweep.log_times - sweep.log_times.min())) + np.exp(-8 * (estimates - estimates.min()))
        weights /= weights.sum()
        level = weights @ errors
        return np.append(np.sqrt(weights) * (errors - level), 0.2 * level)

    def residuals(steps: np.ndarray) -> np.ndarray:
        costs = np.multiply(start, np.exp(steps)).tolist()
        return np.concatenate([residuals_of(sweep, costs) for sweep in sweeps] + [pull * steps])

    steps = least_squares(residuals, np.zeros(len(start)), diff_step=1e-3, max_nfev=10).x
    return [float(f"{cost:.3g}") for cost in start * np.exp(steps)]


def log_correction(units: jax.Array | np.ndarray, features: jax.Array | np.ndarray) -> jax.Array:
    return BOUND * jnp.tanh(jax.nn.relu(features @ units[:, 2:].T + units[:, 1]) @ units[:, 0])


def read_correction() -> list[list[float]]:
    rows = re.findall(r"{(.*)}", (PLANNER / "correction.inc").read_text())
    return [[float(weight) for weight in row.split(",")] for row in rows]


def fit_correction(sweeps: list[Sweep], costs: list[float], prior: list[list[float]], steps: int = 12000) -> np.ndarray:
    """Returns the network's rows. It lowers both the estimates' error and the time of the plan that they choose.

    The weights are pulled towards `prior`, in which missing units and features count as 0.
    """
    features = [sweep.features(costs) for sweep in sweeps]
    mean, scale = np.concatenate(features).mean(0), np.maximum(np.concatenate(features).std(0), 0.3)
    width = max(map(len, features))
    anchor = np.zeros((UNITS, 2 + len(mean)))
    for row, unit in zip(anchor, prior, strict=False):
        row[: len(unit)] = unit
    anchor[:, 1] += anchor[:, 2:] @ mean
    anchor[:, 2:] *= scale

    def stack(arrays: list[np.ndarray]) -> jax.Array:
        return jnp.array(np.stack([np.pad(x, [(0, width - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays]))

    data = (
        stack([(x - mean) / scale for x in features]),
        stack([sweep.log_estimates(costs) - sweep.log_times.min() for sweep in sweeps]),
        stack([sweep.log_times - sweep.log_times.min() for sweep in sweeps]),
        stack([np.ones(len(x), bool) for x in features]),
    )

    def loss(units: jax.Array, chosen: jax.Array) -> jax.Array:
        x, estimates, times, present = (array[chosen] for array in data)
        estimates += log_correction(units, x)
        choice = jax.nn.softmax(-estimates / 0.02, where=present)
        weights = jax.nn.softmax(-3 * times, where=present)
        level = (weights * (estimates - times)).sum(1, keepdims=True)
        spread = (weights * jnp.hypot(estimates - times - level, 0.02)).sum(1)
        misfit = spread + 0.3 * (choice * times).sum(1) + level[:, 0] ** 2
        return misfit.mean() + 2e-4 * ((units - anchor) ** 2).sum()

    start, update, units_of = adam(lambda step: 0.01 * (1 - step / steps))
    rng = np.random.default_rng(0)
    state, _ = jax.lax.scan(
        lambda state, xs: (update(cast(int, xs[0]), jax.grad(loss)(units_of(state), xs[1]), state), None),
        start(jnp.array(np.where(anchor == 0, 0.1 * rng.standard_normal(anchor.shape), anchor))),
        (jnp.arange(steps), rng.integers(len(sweeps), size=(steps, 48))),
    )
    units = np.array(units_of(state))
    units[:, 2:] /= scale
    units[:, 1] -= units[:, 2:] @ mean
    return units[np.abs(units[:, 0]) > 1e-3].round(4)


def report(label: str, sweeps: list[Sweep], costs: list[float], units: np.ndarray) -> None:
    def loss(sweep: Sweep, correct: bool) -> float:
        estimates = sweep.log_estimates(costs) + correct * np.asarray(log_correction(units, sweep.features(costs)))
        return float(sweep.log_times[estimates.argmin()] - sweep.log_times.min())

    plain, corrected = (np.array([loss(sweep, correct) for sweep in sweeps]) for correct in (False, True))
    print(f"{label}, {len(sweeps)} shapes: chosen over best {np.exp(corrected.mean()):.3f}", end=" ")
    print(f"({np.exp(plain.mean()):.3f} by the formulas alone). The worst:")
    for index in np.argsort(-corrected)[:3]:
        print(f"  {np.exp(corrected[index]):.2f}  {sweeps[index].shape}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--check", type=Path, nargs="+", default=[])
    parser.add_argument("--keep-costs", action="store_true", help="fit the correction alone")
    parser.add_argument("--refine", action="store_true", help="stay near the present fit")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()

    text = (PLANNER / "costs.inc").read_text()
    sweeps = read_sweeps(args.sweeps)
    costs = [float(value) for _, value in COST.findall(text)]
    if not args.keep_costs:
        costs = fit_costs(sweeps, costs, pull=0.3 if args.refine else 0.02)
    units = fit_correction(sweeps, costs, read_correction() if args.refine else [])
    report("fitted", sweeps, costs, units)
    for path in args.check:
        report(f"{path.name}, not fitted", read_sweeps([path]), costs, units)
    if args.write:
        values = iter(costs)
        (PLANNER / "costs.inc").write_text(COST.sub(lambda match: f"SPLITK_COST({match[1]}, {next(values):g})", text))
        rows = ["{" + ", ".join(f"{weight:g}" for weight in unit) + "},\n" for unit in units]
        (PLANNER / "correction.inc").write_text("// Written by `python -m bench.fit`.\n" + "".join(rows))


if __name__ == "__main__":
    main()

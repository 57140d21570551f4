"""Fits the cost model's constants to the sweeps in bench/planner/sweeps, and scores them. Needs no GPU.

The score is the time of the plan that the model picks among those that were timed, over the best of them. The shapes
in bench/planner/held_out are scored but not fitted. Build again after --write.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from bench.planner import records
from bench.planner.problems import call_of
from jax_splitk import _planner

COSTS_FILE = Path(__file__).parents[2] / "ffi" / "planner" / "costs.inc"
_COST = re.compile(r"SPLITK_COST\((\w+), ([^)]+)\)")


def read_costs() -> dict[str, float]:
    return {name: float(value) for name, value in _COST.findall(COSTS_FILE.read_text())}


class Samples:
    """Every timed plan, end to end, with each sweep's together."""

    def __init__(self, sweeps: Sequence[records.Sweep]) -> None:
        self.sweeps = sweeps
        self._estimators = [
            _planner.Estimator(call_of(sweep.shape), _planner.device_named(sweep.device), list(sweep.times))
            for sweep in sweeps
        ]
        self._counts = np.array([len(sweep.times) for sweep in sweeps])
        self._starts = np.cumsum(self._counts) - self._counts
        self.times = np.array([time for sweep in sweeps for time in sweep.times.values()])

    def estimates(self, costs: np.ndarray) -> np.ndarray:
        values = costs.tolist()
        return np.array([time for estimator in self._estimators for time in estimator(values)])

    def per_sweep(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """For each plan, the values of its sweep, reduced."""
        return np.repeat(operation.reduceat(values, self._starts), self._counts)

    def favour(self, times: np.ndarray, power: float) -> np.ndarray:
        """Weights that add up to 1 in each sweep, and fall with that power of the time."""
        weights = (self.per_sweep(np.minimum, times) / times) ** power
        return weights / self.per_sweep(np.add, weights)

    def chosen_and_best(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        picks = [part.argmin() for part in np.split(self.estimates(costs), self._starts[1:])]
        return self.times[self._starts + picks], np.minimum.reduceat(self.times, self._starts)


def fit(samples: Samples, start: np.ndarray) -> np.ndarray:
    """Least squares on logarithms, which keeps every constant positive."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        # The ranking matters more than the level, and most among the plans that are fast or are thought to be.
        estimates = samples.estimates(np.exp(logs))
        weights = samples.favour(samples.times, 6) + samples.favour(estimates, 12)
        errors = np.log(estimates / samples.times)
        return np.sqrt(weights) * (errors - 0.8 * samples.per_sweep(np.add, weights * errors) / 2)

    return np.exp(least_squares(residuals, np.log(start), loss="soft_l1", f_scale=0.03, ftol=1e-7).x)


def score(label: str, sweeps: Sequence[records.Sweep], costs: np.ndarray) -> None:
    for device in sorted({sweep.device for sweep in sweeps}):
        chosen, best = Samples([sweep for sweep in sweeps if sweep.device == device]).chosen_and_best(costs)
        print(f"{label}, {device}: {summary(chosen, best)}")


def summary(chosen: np.ndarray, best: np.ndarray) -> str:
    near = np.count_nonzero((chosen <= 1.25 * best) | (chosen <= best + 0.7))
    ratios = chosen / best
    return (
        f"chosen over best {np.exp(np.log(ratios).mean()):.3f}, worst {ratios.max():.2f}, "
        f"{near} of {len(best)} shapes within 25% or 0.7 us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help=f"put the constants in {COSTS_FILE.name}")
    args = parser.parse_args()

    sweeps, before = records.read(records.FITTED), read_costs()
    costs = fit(Samples(sweeps), np.array(list(before.values())))
    rounded = {name: f"{float(f'{value:.3g}'):g}" for name, value in zip(before, costs, strict=True)}
    for name, value in rounded.items():
        print(f"{name:20} {before[name]:8g} -> {value}")
    score("fitted", sweeps, costs)
    score("held out", records.read(records.HELD_OUT), costs)
    if args.write:
        COSTS_FILE.write_text(
            _COST.sub(lambda match: f"SPLITK_COST({match[1]}, {rounded[match[1]]})", COSTS_FILE.read_text())
        )


if __name__ == "__main__":
    main()

"""Times the planner's candidates for drawn ragged products on a GPU, and prints its choice beside the best.

    python -m bench.planner.ragged

The times depend on sizes that the planner never sees, so they score it and are not fitted. Results are not checked.
"""

import dataclasses
import functools
import math
import random
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from bench.planner.problems import K, M, N
from jax_splitk import Config, _planner
from jax_splitk._lowering.workspace import rows_in_groups, workspace_bytes

GROUP = 10
COLD_BYTES = 120e6


@dataclasses.dataclass(frozen=True)
class Case:
    """`groups` cut M or K."""

    cut: int
    groups: int
    m: int
    n: int
    k: int
    dtype: str

    @property
    def axes(self) -> dict[str, tuple[int, ...]]:
        if self.cut == K:
            return {"a": (K, M), "b": (K, N), "out": (GROUP, M, N)}
        return {"a": (M, K), "b": (GROUP, K, N), "out": (M, N)}

    def shape(self, name: str) -> list[int]:
        return [{M: self.m, N: self.n, K: self.k, GROUP: self.groups}[axis] for axis in self.axes[name]]

    def nbytes(self, *names: str) -> int:
        return sum(math.prod(self.shape(name)) for name in names) * jnp.dtype(self.dtype).itemsize

    def call(self, addresses: Mapping[str, int]) -> _planner.Call:
        a, b, out = (_planner.Array(self.dtype, self.shape(x), self.axes[x], addresses.get(x, 0)) for x in self.axes)
        sizes = _planner.Array("int32", [self.groups], [GROUP], addresses.get("sizes", 0))
        return _planner.Call("gemm", a=a, b=b, out=out, groups=_planner.Groups(self.cut, sizes))

    def workspace_bytes(self) -> int:
        """What XLA would set aside."""
        m = rows_in_groups(self.m, self.groups) if self.cut == M else self.m
        sizes = {"batch": 1, "m": m, "n": self.n, "k": self.k, "operand_bytes": self.nbytes("a", "b")}
        return int(workspace_bytes(**sizes, accumulator_bytes=4, config=Config()))

    def sizes(self) -> np.ndarray:
        """Some groups are far more popular than others."""
        rng = np.random.default_rng(self.groups)
        shares = np.exp(rng.standard_normal(self.groups))
        return rng.multinomial(self.k if self.cut == K else self.m, shares / shares.sum()).astype(np.int32)


def draw_cases(seed: int, each: int) -> list[Case]:
    """Experts at decode time, and long sums for each group."""
    dice, cases = random.Random(seed), []
    for _ in range(each):
        n, k = (256 * dice.randint(2, 12) for _ in range(2))
        cases.append(Case(M, dice.choice([8, 32, 128]), round(2 * 1024 ** dice.random()), n, k, "bfloat16"))
        m, n = dice.choice([8, 37, 128, 1024]), dice.choice([8, 16, 37, 128])
        k, dtype = round(5e6 * 16 ** dice.random() / (m + n)), dice.choice(["bfloat16", "float32"])
        cases.append(Case(K, round(4 * 256 ** dice.random()), m, n, k, dtype))
    return cases


def main() -> None:
    from bench.planner.sweep import explore
    from jax_splitk import _cuda

    for case in draw_cases(101, 12):
        sizes, limit = case.sizes(), case.workspace_bytes()
        copies = min(24, max(2, math.ceil(COLD_BYTES / case.nbytes("a", "b"))))
        on_gpu, workspace = _cuda.Buffer(sizes.nbytes), _cuda.Buffer(limit)
        on_gpu.upload(sizes.ctypes.data)
        arrays = [{name: _cuda.Buffer(case.nbytes(name)) for name in case.axes} for _ in range(copies)]
        for buffer in (x for copy in arrays for x in copy.values()):
            buffer.fill(0x3C)
        calls = [case.call({name: x.address for name, x in (copy | {"sizes": on_gpu}).items()}) for copy in arrays]
        plans = _planner.candidates(calls[0], _cuda.device(0), limit)
        measure = functools.partial(_cuda.time, calls, workspace=workspace.address, workspace_bytes=limit, replays=2)
        for _ in range(20):  # Fresh memory is slow at first.
            measure(plans[0])
        times = explore(measure, plans)
        best = min(times, key=times.__getitem__)
        print(f"{case}\n  chosen {times[plans[0]]:.1f} us: {plans[0]}\n  best {times[best]:.1f} us: {best}", flush=True)


if __name__ == "__main__":
    main()

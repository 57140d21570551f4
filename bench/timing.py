"""How time is measured: by the wall clock, with the contenders taking turns, and never while anything compiles."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from tqdm import tqdm

T = TypeVar("T")
U = TypeVar("U")
Operands = tuple[jax.Array, ...]

ROUNDS = 8
WARM_UP_ROUNDS = 2
# Python traces one function at a time, and XLA spreads each compilation over several cores.
DEFAULT_JOBS = min(8, os.cpu_count() or 1)


def chained(function: Callable[..., jax.Array], calls: int) -> Callable[[Sequence[Operands]], jax.Array]:
    """One program that calls `function` that many times, one after another, rotating through sets of operands.

    Its time includes all that XLA puts around a call: copies, padding, reductions and the gaps between launches.
    """

    function = jax.jit(function)  # Traced and lowered once.

    def chain(sets: Sequence[Operands]) -> jax.Array:
        results = [function(*lax.optimization_barrier(sets[0]))]
        for call in range(1, calls):
            # The barrier makes this call wait for the last, and hides from XLA that it has seen these operands.
            operands, results[-1] = lax.optimization_barrier((sets[call % len(sets)], results[-1]))
            results.append(function(*operands))
        # Behind a barrier, one element of a result keeps all of it alive.
        corners = [result[(0,) * result.ndim].astype(jnp.float32) for result in lax.optimization_barrier(results)]
        return sum(corners[1:], corners[0])

    return chain


def time_in_turns(contenders: Mapping[str, Callable[[], jax.Array]], repeats: int) -> dict[str, float]:
    """Each contender's median microseconds per call.

    They take turns, so that drift in the machine hits all alike. A later turn meets a hotter GPU, so the order
    alternates.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name, contender in list(contenders.items())[:: -1 if turn % 2 else 1]:
            contender().block_until_ready()
            start = time.perf_counter()
            # A result that is kept would move the next one's buffers, and XLA would record its CUDA graph again.
            for _ in range(repeats):
                result = contender()
            result.block_until_ready()
            samples[name].append(1e6 * (time.perf_counter() - start) / repeats)
    return {name: statistics.median(times[WARM_UP_ROUNDS:]) for name, times in samples.items()}


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Shows a progress bar, on a terminal only."""
    yield from tqdm(items, description, total, leave=False, disable=None)


def compile_ahead(compile_one: Callable[[T], U], items: Sequence[T], jobs: int = DEFAULT_JOBS) -> list[U]:
    """Maps in threads, and returns only when all of them have finished."""
    with ThreadPoolExecutor(jobs) as pool:
        return list(progress(pool.map(compile_one, items), "compiling", len(items)))

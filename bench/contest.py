"""Times and checks our product of each shape beside XLA's."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_splitk as sk
from bench import floor
from bench.results import Row
from bench.shapes import DTYPE_NAMES, Shape
from bench.timing import DEFAULT_JOBS, Operands, chained, compile_ahead, progress, time_in_turns


@dataclass(frozen=True)
class Method:
    """`repeats` runs of a program of `calls` products are timed together. It rotates through `sets` of operands."""

    calls: int
    sets: int
    repeats: int


def gpu_method(shape: Shape) -> Method:
    """A chain of about 1.5 ms, over 250 MB of operands so that L2 is cold."""
    guess = 2 + shape.nbytes / floor.BYTES_PER_MICROSECOND
    calls = min(max(int(1500 / guess), 8), 96)
    # Beyond 32 sets, passing the arguments takes the host longer than the chain takes the GPU.
    sets = min(max(math.ceil(250e6 / shape.nbytes), 2), calls, 32)
    return Method(calls, sets, repeats=10)


def cpu_method(shape: Shape) -> Method:
    """Single calls, since they are long beside the cost of dispatch."""
    return Method(calls=1, sets=1, repeats=1)


def default_method() -> Callable[[Shape], Method]:
    return cpu_method if jax.default_backend() == "cpu" else gpu_method


def product_of(shape: Shape, dot_general: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The shape's product, as a function of its distinct operands."""
    batch = (0,) if shape.batch > 1 and not shape.shared else ()
    a_axis, b_axis = len(batch) + "TN".index(shape.layout[0]), len(batch) + "NT".index(shape.layout[1])
    numbers = (((a_axis,), (b_axis,)), (batch, batch))

    def product(a: jax.Array, b: jax.Array | None = None) -> jax.Array:
        out = jnp.dtype(DTYPE_NAMES[shape.out])
        return dot_general(a, a if b is None else b, numbers, precision=shape.precision, preferred_element_type=out)

    return jax.vmap(product, (None, 0) if shape.shared == "a" else (0, None)) if shape.shared else product


def random_operands(shape: Shape, seed: int | jax.Array) -> Operands:
    def normal(key: jax.Array, dims: tuple[int, ...], dtype: str) -> jax.Array:
        values = jax.random.normal(key, dims, jnp.float64 if dtype == "f64" else jnp.float32)
        return (16 * values if dtype == "i8" else values).astype(DTYPE_NAMES[dtype])

    keys = jax.random.split(jax.random.key(seed))
    return tuple(normal(keys[i], dims, dtype) for i, (dims, dtype) in enumerate(shape.stored))


def exact_product(shape: Shape, operands: Operands) -> np.ndarray:
    arrays = [np.asarray(operand).astype(np.float64, copy=False) for operand in operands]
    a, b = (x.swapaxes(-1, -2) if t == "T" else x for x, t in zip((arrays[0], arrays[-1]), shape.layout, strict=True))
    return np.asarray(a @ b)


def relative_error(result: jax.Array, exact: np.ndarray) -> float:
    if result.shape != exact.shape:
        raise ValueError(f"expected a result of shape {exact.shape}, got {result.shape}")
    return float(np.linalg.norm(np.asarray(result).astype(np.float64) - exact) / np.linalg.norm(exact))


def allowed_error(shape: Shape, xla_error: float) -> float:
    """Twice XLA's error, but never less than a few roundings. Integers are exact."""
    if shape.out == "i32":
        return 0
    roundings = 2e-14 if shape.out == "f64" else 5e-7 if shape.precision == "highest" else 2e-5
    return max(2 * xla_error, roundings)


def falls_back(lowered: jax.stages.Lowered) -> bool:
    return "custom_call @jax_splitk" not in lowered.as_text()


class Contest:
    """One shape's programs. Making it compiles them all, and `run` compiles nothing."""

    def __init__(
        self, shape: Shape, method: Method, config: sk.Config | None = None, reader: Callable[..., Any] | None = None
    ) -> None:
        self.shape, self.method = shape, method
        specs = tuple(jax.ShapeDtypeStruct(dims, jnp.dtype(DTYPE_NAMES[dtype])) for dims, dtype in shape.stored)
        ours = functools.partial(sk.dot_general, config=config)
        functions = {"xla": product_of(shape, lax.dot_general), "ours": product_of(shape, ours)}
        lowered = {name: jax.jit(function).lower(*specs) for name, function in functions.items()}
        self.fell_back = falls_back(lowered["ours"])
        self.singles = {name: program.compile() for name, program in lowered.items()}
        self.draw = jax.jit(functools.partial(random_operands, shape)).lower(0).compile()
        self.chains = {
            name: jax.jit(chained(function, method.calls)).lower([specs] * method.sets).compile()
            for name, function in ({"read": reader, **functions} if reader else functions).items()
            if method.calls > 1
        }

    def run(self, pytorch: ModuleType | None = None) -> Row:
        """`pytorch` is bench.pytorch, where that can use the GPU."""
        shape, method = self.shape, self.method
        sets = jax.block_until_ready([self.draw(seed) for seed in range(method.sets)])
        chains = {name: functools.partial(chain, sets) for name, chain in self.chains.items()}
        singles = {name: functools.partial(single, *sets[0]) for name, single in self.singles.items()}
        times = {name: t / method.calls for name, t in time_in_turns(chains or singles, method.repeats).items()}
        cublas = pytorch.time_cublas(shape, sets, method.calls) if pytorch else None

        exact = (pytorch.exact_product if pytorch else exact_product)(shape, sets[0])
        ours, xla = singles["ours"](), singles["xla"]()
        ours_error, xla_error = relative_error(ours, exact), relative_error(xla, exact)
        memory = self.singles["ours"].memory_analysis()
        return Row(
            group=shape.group,
            name=shape.name,
            shape=str(shape),
            ours=times["ours"],
            xla=times["xla"],
            cublas=cublas,
            floor=floor.floor_time(shape, times["read"]) if "read" in times else None,
            ours_error=ours_error,
            xla_error=xla_error,
            workspace_bytes=memory.temp_size_in_bytes if memory else None,
            fell_back=self.fell_back,
            wrong=ours.dtype != xla.dtype or not ours_error <= allowed_error(shape, xla_error),
        )


def measure(
    shapes: Sequence[Shape],
    method: Callable[[Shape], Method],
    *,
    config: sk.Config | None = None,
    reader: Callable[..., Any] | None = None,
    pytorch: ModuleType | None = None,
    jobs: int = DEFAULT_JOBS,
) -> Iterator[Row]:
    contests = compile_ahead(lambda shape: Contest(shape, method(shape), config, reader), shapes, jobs)
    for _ in progress(shapes, "timing"):
        yield contests.pop(0).run(pytorch)  # A finished contest is dropped, and its CUDA graphs with it.


def load_pytorch() -> ModuleType | None:
    """bench.pytorch, if PyTorch is installed and sees a GPU."""
    try:
        from bench import pytorch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return None
    return pytorch if pytorch.HAS_CUDA else None

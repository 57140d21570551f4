"""Times the host's side of jax_splitk.matmul beside jnp.dot, on a product too small for the device to matter.

eager_call    one call outside jit, waited for
eager_stream  calls outside jit, back to back
jitted_call   one call of a jitted function, waited for
first_call    the first call with a new shape, which compiles
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_splitk as sk
from bench import command
from bench.results import Row
from bench.timing import time_in_turns

Product = Callable[[jax.Array, jax.Array], jax.Array]

M, N, K = 8, 8, 8192
NEW_SHAPES = 3


def operands(k: int) -> tuple[jax.Array, jax.Array]:
    a, b = (jax.device_put(np.ones(shape, np.float32)).block_until_ready() for shape in ((M, k), (k, N)))
    return a, b


def call_and_wait(product: Product, a: jax.Array, b: jax.Array) -> jax.Array:
    return product(a, b).block_until_ready()


def time_first_call(product: Product, k: int) -> float:
    a, b = operands(k)
    start = time.perf_counter()
    call_and_wait(product, a, b)
    return 1e6 * (time.perf_counter() - start)


def measure() -> Iterator[Row]:
    eager: dict[str, Product] = {"xla": jnp.dot, "ours": functools.partial(sk.matmul, config=sk.Config(fallback=False))}
    a, b = operands(K)
    cases = {
        "eager_call": {name: functools.partial(call_and_wait, f, a, b) for name, f in eager.items()},
        "eager_stream": {name: functools.partial(f, a, b) for name, f in eager.items()},
        "jitted_call": {name: functools.partial(call_and_wait, jax.jit(f), a, b) for name, f in eager.items()},
    }
    shape = f"{M} x {N} x {K} NN f32"
    for case, contenders in cases.items():
        times = time_in_turns(contenders, repeats=100)
        yield Row("host", case, shape, times["ours"], times["xla"])

    # The calls above have paid for all that happens once in a process.
    new = [K + 1024 * (i + 1) for i in range(NEW_SHAPES)]
    times = {name: statistics.median(time_first_call(f, k) for k in new) for name, f in eager.items()}
    yield Row("compile", "first_call", shape, times["ours"], times["xla"])


def main() -> int:
    args = command.make_parser(__doc__).parse_args()
    command.configure_jax()
    jax.config.update("jax_enable_compilation_cache", False)
    return command.publish(measure(), args.json)


if __name__ == "__main__":
    sys.exit(main())

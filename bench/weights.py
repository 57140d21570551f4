"""Times products with quantised weights and with experts, beside plain JAX. Each program is a stack of layers."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_splitk as sk
from bench.examples import Example, run

LAYERS = 8  # Together they are larger than L2, and take longer than the host does to start them.
ALONG_K = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def stacked(product: Callable[..., jax.Array]) -> Callable[..., list[jax.Array]]:
    return lambda x, layers, *rest: [product(x, w, *rest) for w in layers]


def routing(groups: int, rows: int) -> jax.Array:
    """Some groups are far more popular than others."""
    rng = np.random.default_rng(groups)
    return jnp.asarray(rng.multinomial(rows, rng.dirichlet(np.ones(groups))), jnp.int32)


def quantised(shrink: int) -> Iterator[Example]:
    formats: list[tuple[str, int, Any, tuple[int, int], bool]] = [
        ("int4", 1, jnp.int4, (1, 128), True),
        ("int4", 16, jnp.int4, (1, 128), True),
        ("int4", 128, jnp.int4, (1, 128), True),
        ("uint4_zeros", 4, jnp.uint4, (1, 64), False),
        ("e2m1", 8, jnp.float4_e2m1fn, (1, 32), True),
        ("block_fp8", 16, jnp.float8_e4m3fn, (128, 128), True),
    ]
    n, k = 5120 // shrink, 13824 // shrink
    plain, ours = stacked(lambda x, w: x @ w.dequantize().T), stacked(lambda x, w: sk.matmul(x, w.T))
    for name, m, qtype, block, symmetric in formats:
        quantize = jax.jit(functools.partial(sk.quantize, qtype=qtype, block=block, symmetric=symmetric))
        arguments = normal(0, m, k), [quantize(normal(1 + i, n, k)) for i in range(LAYERS)]
        yield Example(f"{name}_m{m}", f"{LAYERS} of {m} x {n} x {k}", plain, ours, arguments, 1e-2, "quantised")


def ragged(shrink: int) -> Iterator[Example]:
    k, n = 2048 // shrink, 1024 // shrink
    layers = [normal(1 + i, 64, k, n) for i in range(LAYERS)]
    for rows in (8, 128, 2048):
        arguments = normal(0, rows, k), layers, routing(64, rows)
        shape = f"{LAYERS} of {rows} x {n} x {k}, 64 experts"
        yield Example(
            f"experts_m{rows}", shape, stacked(lax.ragged_dot), stacked(sk.ragged_dot), arguments, 1e-2, "ragged"
        )

    k = 100_000 // shrink
    plain, ours = (
        stacked(functools.partial(dot, ragged_dot_dimension_numbers=ALONG_K))
        for dot in (lax.ragged_dot_general, sk.ragged_dot_general)
    )
    arguments = normal(0, k, 96), [normal(1 + i, k, 64) for i in range(LAYERS)], routing(24, k)
    yield Example("ragged_k", f"{LAYERS} of 96 x 64 x {k}, 24 groups", plain, ours, arguments, 1e-2, "ragged")


if __name__ == "__main__":
    sys.exit(run(__doc__, (quantised, ragged)))

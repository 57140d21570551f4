"""One decode step through a stack of feed-forward blocks whose weights are int8, with a scale for each column.

`gemm` reads the int8 weights as they are, and applies the scales, the activation and the residual in the same call.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_splitk as sk


class Quantised(NamedTuple):
    values: jax.Array  # int8, [inputs, outputs]
    scales: jax.Array  # f32, [outputs]


def fused_block(x: jax.Array, up: Quantised, down: Quantised) -> jax.Array:
    hidden = sk.gemm(x, up.values, alpha=up.scales, activation="silu")
    return sk.gemm(hidden, down.values, x, alpha=down.scales)


def plain_block(x: jax.Array, up: Quantised, down: Quantised) -> jax.Array:
    """The same block without jax_splitk."""

    def project(x: jax.Array, weights: Quantised) -> jax.Array:
        return jnp.dot(x, weights.values.astype(x.dtype), preferred_element_type=jnp.float32) * weights.scales

    hidden = jax.nn.silu(project(x, up)).astype(x.dtype)
    return (x + project(hidden, down)).astype(x.dtype)


def decode(block: Callable[..., jax.Array], x: jax.Array, layers: list[tuple[Quantised, Quantised]]) -> jax.Array:
    for up, down in layers:
        x = block(x, up, down)
    return x


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weights(seed: int, inputs: int, outputs: int) -> Quantised:
    weights = jax.random.normal(jax.random.key(seed), (inputs, outputs), jnp.float32) / inputs**0.5
    scales = abs(weights).max(axis=0) / 127
    return Quantised(jnp.round(weights / scales).astype(jnp.int8), scales)


def make_problem(
    tokens: int, width: int, hidden: int, depth: int
) -> tuple[jax.Array, list[tuple[Quantised, Quantised]]]:
    layers = [(random_weights(2 * i, width, hidden), random_weights(2 * i + 1, hidden, width)) for i in range(depth)]
    return jax.random.normal(jax.random.key(2 * depth), (tokens, width), jnp.bfloat16), layers


def main(tokens: int = 8, width: int = 4096, hidden: int = 14336, depth: int = 2) -> float:
    x, layers = make_problem(tokens, width, hidden, depth)
    print(sk.report(fused_block)(x, *layers[0]))
    step = jax.jit(decode, static_argnums=0)
    fused, plain = (step(block, x, layers).astype(jnp.float32) for block in (fused_block, plain_block))
    difference = float(jnp.linalg.norm(fused - plain) / jnp.linalg.norm(plain))
    print(f"Relative difference from jnp.dot: {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()

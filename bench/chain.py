"""Times a chain of decode layers, each fed by the last: gemm with its fused bias and activation, beside plain jnp.

Every layer has its own bf16 weights. Times are per layer.
"""

import functools
import sys
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

import jax_splitk as sk
from bench import command, contest
from bench.results import Row
from bench.timing import compile_ahead, time_in_turns

Activation = Literal["relu", "gelu", "silu"]
Layer = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Parameters = list[tuple[jax.Array, jax.Array]]


@functools.partial(jax.jit, static_argnames="width")
def random_layer(seed: int, width: int) -> tuple[jax.Array, jax.Array]:
    """Weights and a bias, scaled so that the activations keep their size from layer to layer."""
    values = jax.random.normal(jax.random.key(seed), (width + 1, width), jnp.float32)
    return (values[1:] * (2 / width) ** 0.5).astype(jnp.bfloat16), (0.1 * values[0]).astype(jnp.bfloat16)


def forward(layer: Layer, x: jax.Array, parameters: Parameters) -> jax.Array:
    for weights, bias in parameters:
        x = layer(x, weights, bias)
    return x


def measure(activation: Activation, rows: int, width: int, layers: int) -> Row:
    def plain(x: jax.Array, weights: jax.Array, bias: jax.Array) -> jax.Array:
        activate: Callable[[jax.Array], jax.Array] = getattr(jax.nn, activation)
        return activate(jnp.dot(x, weights) + bias)

    def fused(x: jax.Array, weights: jax.Array, bias: jax.Array) -> jax.Array:
        return sk.gemm(x, weights, bias=bias, activation=activation)

    x = jnp.asarray(np.random.default_rng(0).standard_normal((rows, width)), jnp.bfloat16)
    parameters = [random_layer(seed, width) for seed in range(layers)]
    exact = np.asarray(forward(jax.jit(plain), x.astype(jnp.float64), parameters))

    lowered = [jax.jit(functools.partial(forward, layer)).lower(x, parameters) for layer in (plain, fused)]
    xla, ours = (functools.partial(f, x, parameters) for f in compile_ahead(jax.stages.Lowered.compile, lowered))
    times = time_in_turns({"xla": xla, "ours": ours}, repeats=20)
    ours_error, xla_error = contest.relative_error(ours(), exact), contest.relative_error(xla(), exact)
    return Row(
        group="chain",
        name=f"{layers}_layers_{activation}",
        shape=f"{rows} x {width} x {width} NN bf16",
        ours=times["ours"] / layers,
        xla=times["xla"] / layers,
        ours_error=ours_error,
        xla_error=xla_error,
        fell_back=contest.falls_back(lowered[1]),
        wrong=not ours_error <= 2 * xla_error,
    )


def main() -> int:
    parser = command.make_parser(__doc__)
    parser.add_argument("--activations", nargs="+", choices=get_args(Activation), default=["gelu"])
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    command.configure_jax()
    return command.publish((measure(name, args.rows, args.width, args.layers) for name in args.activations), args.json)


if __name__ == "__main__":
    sys.exit(main())

"""A mixture-of-experts layer, forward and backward, with `sk.ragged_dot` beside `jax.lax.ragged_dot`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jax_splitk as sk

Weights = dict[str, jax.Array]


def layer(ragged_dot: Callable[..., jax.Array], weights: Weights, x: jax.Array, top: int) -> jax.Array:
    """Sends each token to its `top` experts, and adds their answers, weighted by the router's scores."""
    scores, chosen = jax.lax.top_k(jnp.matmul(x, weights["router"], preferred_element_type=jnp.float32), top)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(weights["up"]))  # They never leave the device.

    gate, up = jnp.split(ragged_dot(jnp.repeat(x, top, 0)[order], weights["up"], sizes), 2, axis=1)
    answers = ragged_dot(jax.nn.silu(gate) * up, weights["down"], sizes)

    answers = answers[jnp.argsort(order)].reshape(len(x), top, -1)
    return (jax.nn.softmax(scores)[..., None] * answers).sum(1).astype(x.dtype)


def step(ragged_dot: Callable[..., jax.Array], weights: Weights, x: jax.Array, top: int) -> dict[str, jax.Array]:
    """The layer's result, a loss, and its gradients."""

    def loss(weights: Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = layer(ragged_dot, weights, x, top)
        return jnp.square(y.astype(jnp.float32) - x).mean(), y

    (value, y), (gradients, of_x) = jax.value_and_grad(loss, (0, 1), has_aux=True)(weights, x)
    return {"result": y, "loss": value, **{f"gradient for {name}": g for name, g in (gradients | {"x": of_x}).items()}}


def make_problem(tokens: int, width: int, hidden: int, experts: int) -> tuple[Weights, jax.Array]:
    shapes = {"router": (width, experts), "up": (experts, width, 2 * hidden), "down": (experts, hidden, width)}
    *keys, last = jax.random.split(jax.random.key(0), 4)
    weights = {
        name: jax.random.normal(key, shape, jnp.bfloat16) * shape[-2] ** -0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return weights, jax.random.normal(last, (tokens, width), jnp.bfloat16)


def main(tokens: int = 512, width: int = 512, hidden: int = 256, experts: int = 16, top: int = 2) -> dict[str, float]:
    weights, x = make_problem(tokens, width, hidden, experts)
    ours, plain = (functools.partial(step, dot, top=top) for dot in (sk.ragged_dot, jax.lax.ragged_dot))
    print(sk.report(ours)(weights, x))

    def difference(found: jax.Array, expected: jax.Array) -> float:
        found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
        return float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))

    differences: dict[str, float] = jax.tree.map(difference, jax.jit(ours)(weights, x), jax.jit(plain)(weights, x))
    for name, value in differences.items():
        print(f"{name}: {value:.1e} from plain JAX's")
    return differences


if __name__ == "__main__":
    main()

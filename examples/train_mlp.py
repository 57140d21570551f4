"""Trains a narrow Flax MLP on a large batch.

Each weight gradient sums over the whole batch into a small matrix, which is split-K's case. `rewrite` takes those, and
leaves the forward products, whose K is short, to XLA.
"""

import itertools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_splitk as sk


class MLP(nnx.Module):
    def __init__(self, widths: list[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(before, after, rngs=rngs) for before, after in itertools.pairwise(widths)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = jnp.tanh(layer(x))
        return self.layers[-1](x)


def train_step(model: MLP, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss: jax.Array
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def make_problem(rows: int, width: int) -> tuple[MLP, nnx.Optimizer, jax.Array, jax.Array]:
    model = MLP([8, width, width, width, 2], nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(1), (rows, 8), jnp.float32)
    y = jnp.stack([jnp.sin(x[:, 0] + x[:, 1]), jnp.tanh(x[:, 2])], axis=1)
    return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), x, y


def main(rows: int = 100_000, width: int = 64, steps: int = 100) -> list[float]:
    problem = make_problem(rows, width)
    print(sk.report(train_step)(*problem))
    step = nnx.jit(sk.rewrite(train_step))
    losses = [float(step(*problem)) for _ in range(steps)]
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in {steps} steps")
    return losses


if __name__ == "__main__":
    main()

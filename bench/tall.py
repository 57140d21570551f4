"""Times statistics in plain JAX with and without `rewrite`, and `linalg` beside `jnp.linalg`."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_splitk as sk
from bench.examples import Example, run

MILLION = 1_000_000
OPTIONS: dict[str, dict[str, Any]] = {"r": {"mode": "r"}, "svd": {"full_matrices": False}}
TOLERANCES = {"float32": 3e-3, "complex64": 3e-3, "float64": 1e-9}


def weighted(x: jax.Array, w: jax.Array) -> jax.Array:
    return x.T @ (w[:, None] * x)


def covariance(x: jax.Array) -> jax.Array:
    return jnp.cov(x, rowvar=False)


def weighted_covariance(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.cov(x, rowvar=False, aweights=w)


def normal_equations(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x.T @ x, x.T @ y


def intercept(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return normal_equations(jnp.hstack([jnp.ones((len(x), 1), x.dtype), x]), y)


def newton_step(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Hessian and the gradient of a logistic regression."""
    chance = jax.nn.sigmoid(x @ jnp.linspace(-0.1, 0.1, x.shape[1], dtype=x.dtype))
    return weighted(x, chance - chance**2), x.T @ (chance - y)


def hermitian(z: jax.Array) -> jax.Array:
    return z.conj().T @ z


def make_data(rows: int, cols: int, dtype: str, count: int) -> tuple[jax.Array, ...]:
    """A matrix and, if `count` is 2, a positive vector."""
    matrix = jax.random.normal(jax.random.key(0), (rows, cols), dtype)
    return (matrix, jax.random.uniform(jax.random.key(1), (rows,), matrix.real.dtype))[:count]


def statistics(shrink: int) -> Iterator[Example]:
    programs: list[tuple[Callable[..., Any], int, int, str, int]] = [
        (weighted, 2**20, 32, "float32", 2),
        (weighted, MILLION, 50, "float64", 2),
        (covariance, MILLION, 50, "float32", 1),
        (covariance, MILLION, 50, "float64", 1),
        (weighted_covariance, MILLION, 37, "float32", 2),
        (normal_equations, MILLION, 50, "float64", 2),
        (intercept, 2 * MILLION, 20, "float32", 2),
        (newton_step, MILLION, 32, "float64", 2),
        (hermitian, MILLION, 32, "complex64", 1),
    ]
    for function, rows, cols, dtype, count in programs:
        data, shape = make_data(rows // shrink, cols, dtype, count), f"{rows // shrink} x {cols} {dtype}"
        yield Example(function.__name__, shape, function, sk.rewrite(function), data, TOLERANCES[dtype], "statistics")


def factorisations(shrink: int) -> Iterator[Example]:
    def solver(module: Any, name: str) -> Callable[..., Any]:
        function = functools.partial(getattr(module, "qr" if name == "r" else name), **OPTIONS.get(name, {}))

        def results(*data: jax.Array) -> list[jax.Array]:
            """The smallest comes first, to be compared. Close singular values leave their vectors undecided."""
            found: list[jax.Array] = jax.tree.leaves(function(*data))
            return found if name == "lstsq" else sorted(found, key=jnp.size)

        return results

    problems = [
        ("qr", MILLION, 32, "float32"),
        ("qr", MILLION, 32, "float64"),
        ("r", MILLION, 32, "float64"),
        ("lstsq", 4 * MILLION, 8, "float32"),
        ("lstsq", MILLION, 50, "float64"),
        ("svd", MILLION, 32, "float64"),
    ]
    for name, rows, cols, dtype in problems:
        data, shape = (
            make_data(rows // shrink, cols, dtype, 1 + (name == "lstsq")),
            f"{rows // shrink} x {cols} {dtype}",
        )
        yield Example(name, shape, solver(jnp.linalg, name), solver(sk.linalg, name), data, TOLERANCES[dtype], "linalg")


if __name__ == "__main__":
    sys.exit(run(__doc__, (statistics, factorisations)))

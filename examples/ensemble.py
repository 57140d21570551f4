"""An ensemble of ridge regressions under `vmap`, each fitted to its own sample. Each product is one call for all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import jax_splitk as sk


def fit(matmul: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """One member's coefficients, with `jnp.matmul` or `sk.matmul`."""
    gram = matmul(x.T, x, precision="highest")
    return jnp.linalg.solve(gram + jnp.eye(len(gram), dtype=x.dtype), matmul(x.T, y, precision="highest"))


def fit_all(matmul: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(fit, in_axes=(None, 0, 0))(matmul, x, y)


def make_data(members: int, rows: int, features: int) -> tuple[jax.Array, jax.Array]:
    """Every true coefficient is 1."""
    x_key, noise_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(x_key, (members, rows, features), jnp.float32)
    return x, x.sum(axis=-1) + jax.random.normal(noise_key, (members, rows), jnp.float32)


def main(members: int = 32, rows: int = 100_000, features: int = 16) -> jax.Array:
    x, y = make_data(members, rows, features)
    print(sk.report(fit_all)(sk.matmul, x, y))
    coefficients: jax.Array = jax.jit(fit_all, static_argnums=0)(sk.matmul, x, y)
    print(f"Coefficients: {coefficients.mean():.4f} on average, {coefficients.std(axis=0).mean():.4f} between members")
    return coefficients


if __name__ == "__main__":
    main()

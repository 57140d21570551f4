"""Least squares and covariance on a million rows, in float64. It is plain JAX, and `rewrite` is the one change."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg

import jax_splitk as sk


def least_squares(x: jax.Array, y: jax.Array) -> jax.Array:
    """Solves the normal equations. `x.T @ x` reads `x` once, and is exactly symmetric."""
    return jax.scipy.linalg.solve(x.T @ x, x.T @ y, assume_a="pos")


def covariance(x: jax.Array) -> jax.Array:
    """`rewrite` reaches the product inside JAX's own function."""
    return jnp.cov(x, rowvar=False)


def make_data(rows: int, features: int) -> tuple[jax.Array, jax.Array]:
    """Independent features of unit variance, and noisy targets whose true coefficients are 0, 1, 2, ..."""
    x_key, noise_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(x_key, (rows, features), jnp.float64)
    return x, (x * jnp.arange(features)).sum(axis=1) + jax.random.normal(noise_key, (rows,), jnp.float64)


def main(rows: int = 1_000_000, features: int = 50) -> tuple[float, float]:
    with jax.enable_x64(True):
        x, y = make_data(rows, features)
        print(sk.report(least_squares)(x, y))
        fit_error = float(abs(jax.jit(sk.rewrite(least_squares))(x, y) - jnp.arange(features)).max())
        covariance_error = float(abs(jax.jit(sk.rewrite(covariance))(x) - jnp.eye(features)).max())
    print(f"Largest difference from the truth: coefficients {fit_error:.1e}, covariance {covariance_error:.1e}")
    return fit_error, covariance_error


if __name__ == "__main__":
    main()

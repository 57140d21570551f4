"""A logistic regression with standard errors, and a PCA, on the RAND Health Insurance Experiment's 20,190 records.

The data is the RAND Corporation's, is in the public domain, and ships with statsmodels, which also checks the results.
"""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax import lax

import jax_splitk as sk


def logistic_regression(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Coefficients and their standard errors, by Newton's method. It is plain JAX, to be passed to `rewrite`."""

    def information(beta: jax.Array) -> jax.Array:
        p = jax.nn.sigmoid(x @ beta)
        return (x * (p * (1 - p))[:, None]).T @ x

    def newton_step(_: int, beta: jax.Array) -> jax.Array:
        return beta + jnp.linalg.solve(information(beta), x.T @ (y - jax.nn.sigmoid(x @ beta)))

    beta = lax.fori_loop(0, 8, newton_step, jnp.zeros(x.shape[1]))
    return beta, jnp.sqrt(jnp.diag(jnp.linalg.inv(information(beta))))


def principal_components(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Scores, loadings and shares of the variance. The SVD keeps the small components that a covariance would lose."""
    u, s, vh = sk.linalg.svd((x - x.mean(axis=0)) / x.std(axis=0))
    return u * s, vh.T, s**2 / (s**2).sum()


def main() -> dict[str, float]:
    data = sm.datasets.randhie.load_pandas()
    names, features = ["intercept", *data.exog.columns], data.exog.to_numpy(float)
    x, saw_a_doctor = sm.add_constant(features), (data.endog.to_numpy() > 0).astype(float)

    with jax.enable_x64(True):
        print(sk.report(logistic_regression)(x, saw_a_doctor))
        beta, errors = jax.device_get(jax.jit(sk.rewrite(logistic_regression))(x, saw_a_doctor))
        scores, loadings, shares = jax.device_get(jax.jit(principal_components)(features))

    print("\nLog odds of seeing a doctor, and standard errors:")
    for name, value, error in zip(names, beta, errors, strict=True):
        print(f"  {name:10} {value:7.4f} ({error:.4f})")
    print("Shares of the variance, by principal component:", np.round(shares, 3))

    logit, pca = sm.Logit(saw_a_doctor, x).fit(disp=False), sm.PCA(features, normalize=False, method="eig")
    signs = np.sign((loadings * pca.loadings).sum(axis=0))
    pairs = {
        "coefficients": (beta, logit.params),
        "standard errors": (errors, logit.bse),
        "scores": (scores * signs, pca.factors),
        "loadings": (loadings * signs, pca.loadings),
        "shares": (shares, pca.eigenvals / pca.eigenvals.sum()),
    }
    differences = {name: float(abs(ours - theirs).max()) for name, (ours, theirs) in pairs.items()}
    print("Largest differences from statsmodels:", ", ".join(f"{k} {v:.0e}" for k, v in differences.items()))
    return differences


if __name__ == "__main__":
    main()

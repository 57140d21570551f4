"""rewrite with the pytrees, solvers and effect handlers of other libraries."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F32, KERNELS, assert_close, assert_equal, integers, reference, run

import jax_splitk as sk

rewrite = functools.partial(sk.rewrite, config=KERNELS)
X, W = integers(4, 6), integers(6, 6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    layers: dict


def test_dictionaries_keep_their_order():
    def function(model, extra, **scales):
        results = collections.defaultdict(list)
        for name, w in model.layers.items():
            results[name] = {"y": X @ w, 0: list(extra[0]), "scales": list(scales)}
        return results

    args = Model({"up": W, "down": -W}), [{"z": X, 1: X, "a": X}]
    results = rewrite(function)(*args, second=X, first=X)
    assert (list(results), results["missing"]) == (["up", "down"], [])
    assert list(results["down"].items())[1:] == [(0, ["z", 1, "a"]), ("scales", ["second", "first"])]
    assert_equal(results["down"]["y"], -X @ W)


class Scaled:
    """Its leaf is made each time that it is flattened."""

    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Scaled.__init__


for kind in (Scaled, Slotted):
    jax.tree_util.register_pytree_node(
        kind, lambda x: ([{"twice": 2 * x.value}], type(x)), lambda kind, leaves: kind(leaves[0]["twice"] / 2)
    )


@pytest.mark.parametrize("kind", [Scaled, Slotted])
def test_a_pytree_that_makes_its_leaves(kind):
    function = rewrite(lambda x: kind(x[0].value @ W))
    assert_equal(run(lambda x: function([kind(x)]).value, X), X @ W)
    with pytest.raises(TypeError, match="changes one of its arguments"):
        rewrite(lambda x: setattr(x, "value", x.value @ W))(kind(X))


@pytest.mark.parametrize("config", [None, KERNELS])
@pytest.mark.parametrize("problem", ["root", "least squares"])
def test_optimistix(problem, config):
    optx = pytest.importorskip("optimistix")

    def function(a):
        if problem == "root":
            return optx.root_find(lambda y, a: a @ y - 1, optx.Newton(1e-4, 1e-4), jnp.zeros(6), a).value.sum()
        solver = optx.GaussNewton(1e-4, 1e-4)
        return optx.least_squares(lambda y, a: a @ y - 1, solver, jnp.zeros(6), a).value.sum()

    a = W / 4 + 8 * np.eye(6, dtype=F32)
    inverse = np.linalg.inv(a)
    with jax.default_matmul_precision("highest"):
        gradient = (run if config else reference)(jax.grad(sk.rewrite(function, config)), a)
    assert_close(gradient, -np.outer(inverse.sum(0), inverse.sum(1)), 1e-4)


@pytest.fixture
def numpyro():
    return pytest.importorskip("numpyro", exc_type=ImportError)


@pytest.fixture
def regression(numpyro):
    def model(x, y):
        w = numpyro.sample("w", numpyro.distributions.Normal(jnp.zeros(2), 10))
        with numpyro.plate("rows", len(x)):
            mean = numpyro.deterministic("mean", jax.nn.leaky_relu(x @ w, 1.0))
            numpyro.sample("y", numpyro.distributions.Normal(mean, 1), obs=y)

    x = integers(200, 2)
    return model, (x, x @ np.array([1, -2], F32))


def test_numpyro_densities(numpyro, regression):
    model, data = regression

    def density(model):
        return jax.value_and_grad(lambda w: numpyro.infer.util.log_density(model, data, {}, {"w": w})[0])

    w = np.array([2, 1], F32)
    assert_close(run(density(rewrite(model)), w, calls=2), reference(density(model), w))


@pytest.mark.slow
def test_numpyro_samples(numpyro, regression):
    model, data = regression
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(rewrite(model)), num_warmup=60, num_samples=40, progress_bar=False)
    mcmc.run(jax.random.key(0), *data)
    np.testing.assert_allclose(mcmc.get_samples()["w"].mean(0), [1, -2], atol=0.1)


def test_a_numpyro_handler_keeps_its_state(numpyro, regression):
    model, data = regression
    seeded = numpyro.handlers.seed(model, 0)
    rewrite(seeded)(*data)
    sites = numpyro.handlers.trace(rewrite(seeded)).get_trace(*data)
    assert_close(sites["mean"]["value"], data[0] @ np.asarray(sites["w"]["value"]), 1e-3)

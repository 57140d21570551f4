"""`jax.hessian` of a generalised linear model is a weighted Gram matrix, and what only looks like one is left alone."""

import jax
import jax.numpy as jnp
import pytest
from helpers import LONG, assert_close, normal, operands_on_cpu, reference, spec

import jax_splitk as sk

BETA, X, Y = normal(6) / 4, normal(LONG, 6), abs(normal(LONG)) % 1


def logistic(beta, x, y):
    return jnp.sum(jnp.logaddexp(0, x @ beta) - y * (x @ beta))


def cross_entropy(beta, x, y):
    eta = beta @ x.T
    return -jnp.mean(y * jax.nn.log_sigmoid(eta) + (1 - y) * jax.nn.log_sigmoid(-eta))


def poisson(beta, x, y):
    eta = x @ beta
    return jnp.mean(jnp.exp(eta) - y * eta)


def ridge(beta, x, y):
    return jnp.sum(jnp.where(y > 0.2, x @ beta - y, 0) ** 2) / 2 + jnp.sum(beta**2)


def through_identity(f):
    return lambda beta, x, y: f(x @ jnp.split(jnp.eye(6), 1)[0]).T @ x


FOUND = {
    "logistic": (jax.hessian(logistic), BETA, X, Y),
    "cross_entropy": (jax.hessian(cross_entropy), BETA, X, Y),
    "jitted_poisson": (jax.hessian(jax.jit(poisson)), BETA, X, Y),
    "ridge": (jax.jit(jax.hessian(ridge)), BETA, X, Y),
    "many_starts": (jax.vmap(jax.hessian(poisson), (0, None, None)), normal(3, 6) / 4, X, Y),
    "many_data_sets": (jax.vmap(jax.hessian(poisson), (None, 0, 0)), BETA, normal(3, LONG, 6), normal(3, LONG)),
}
LEFT = {
    "coupled_rows": jax.hessian(lambda beta, x, y: jax.nn.logsumexp(x @ beta)),
    "a_square": through_identity(lambda j: j * j),
    "an_offset": through_identity(lambda j: j + 1),
    "a_divisor": through_identity(lambda j: 1 / (j * 0)),
    "column_scales": through_identity(lambda j: j * BETA),
    "a_column_mask": through_identity(lambda j: jnp.where(BETA > 0, j, 0)),
    "another_diagonal": lambda beta, x, y: (x @ jnp.split(jnp.eye(6, k=1), 1)[0]).T @ x,
    "a_jacobian": jax.jacfwd(lambda beta, x, y: jnp.exp(x @ beta)),
}


@pytest.mark.parametrize("name", FOUND)
def test_a_hessian_is_a_weighted_gram_matrix(name):
    function, *args = FOUND[name]
    calls = [call.removesuffix(" bias") for call in operands_on_cpu(sk.rewrite(function), *args) if call != "dot"]
    assert calls == ["a a_weights b"]
    assert sum("takes in weights" in entry.reason for entry in sk.report(function, device="cpu")(*args)) == 1
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(sk.rewrite(function))(*args), reference(function, *args), 1e-4)


@pytest.mark.parametrize("name", LEFT)
def test_other_uses_of_an_identity_stay(name):
    def dots(**options):
        return [entry.product for entry in sk.report(LEFT[name], **options)(BETA, X, Y)]

    assert dots() == dots(where=lambda entry: True)


def test_a_cpu_writes_nothing_of_the_datas_size():
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(sk.rewrite(jax.hessian(logistic))).lower(spec(32), spec(2**21, 32), spec(2**21)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21 * 32


def test_a_hessian_can_be_differentiated():
    def gradients(hessian):
        return jax.grad(lambda beta, x: jnp.linalg.slogdet(hessian(beta, x, Y))[1], (0, 1))

    with jax.default_matmul_precision("highest"):
        expected = reference(gradients(jax.hessian(poisson)), BETA, X)
        assert_close(jax.jit(gradients(sk.rewrite(jax.hessian(poisson))))(BETA, X), expected, 1e-3)

"""The GPU's kernels take no load in, so there these programs are XLA's own, or plain products of what XLA computes."""

import functools

import jax.numpy as jnp
import pytest
from gpu_compiler import Program, compile_all
from helpers import F32, F64, KERNELS, lowered_for, spec

import jax_splitk as sk

ROWS, WORKSPACE = 2**19, 16 * 2**20
X, W, MEAN, Z = spec(ROWS, 32), spec(ROWS), spec(32), spec(ROWS, 32, dtype=jnp.complex64)


def formula(x, weights, shift):
    z = x - shift
    return z.conj().T @ (weights[:, None] * z)


def gram(x, weights, shift, config=None):
    return sk.gram(x, weights=weights, shift=shift, config=config)


LEFT = {
    "centred": (formula, X, W, MEAN),
    "cov": (functools.partial(jnp.cov, rowvar=False), X),
    "complex": (lambda z: z.conj().T @ z, Z),
    "complex_by_real": (lambda z, x: z.T @ x, Z, X),
}
GRAMS = {
    str(dtype): (spec(ROWS, 32, dtype=dtype), spec(ROWS, dtype=real), spec(32, dtype=dtype))
    for dtype, real in ((F32, F32), (F64, F64), (Z.dtype, F32))
}
PROGRAMS = {}
for name, (function, *specs) in LEFT.items():
    PROGRAMS |= {f"{name} jax": Program(function, specs), name: Program(sk.rewrite(function), specs)}
for name, specs in GRAMS.items():
    PROGRAMS |= {f"{name} jax": Program(formula, specs), name: Program(gram, specs)}


@pytest.fixture(scope="module")
def compiled():
    return compile_all(__file__, "PROGRAMS")


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT)
def test_rewrite_leaves_the_program_that_xla_had(compiled, name):
    assert compiled[name].instructions == compiled[f"{name} jax"].instructions != []


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAMS)
def test_gram_needs_no_more_memory_than_its_formula_and_a_workspace(compiled, name):
    assert compiled[name].temporary_bytes <= compiled[f"{name} jax"].temporary_bytes + WORKSPACE


@pytest.mark.parametrize("x", [X, Z])
def test_only_version_1_is_emitted(x):
    text = lowered_for("cuda", functools.partial(gram, config=KERNELS), (x, W), W, spec(33))
    assert (text.count("jax_splitk_gemm_v1"), text.count("jax_splitk_gemm_v2")) == (1, 0)

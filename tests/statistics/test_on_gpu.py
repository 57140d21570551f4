"""What becomes of loads and complex products in a program that is compiled for a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from gpu_compiler import Program, compile_all
from helpers import BF16, F16, F32, F64, I8, KERNELS, lowered_for, spec

import jax_splitk as sk
from jax_splitk._lowering.copies import XLA_MAKES_COPIES

ROWS, WORKSPACE = 2**19, 16 * 2**20
X, W, Z = spec(ROWS, 32), spec(ROWS), spec(ROWS, 32, dtype=jnp.complex64)


def weighted(x, w):
    return (x * w[:, None]).T @ x


def with_intercept(x, y):
    x = jnp.column_stack([jnp.ones_like(y), x])
    return x.T @ x


def gram(x, weights, shift, config=None):
    return sk.gram(x, weights=weights, shift=shift, config=config)


TAKEN_IN = {
    "cov": (sk.rewrite(functools.partial(jnp.cov, rowvar=False)), X),
    "odd_width": (sk.rewrite(weighted), spec(ROWS, 37), W),
    "computed_weights": (sk.rewrite(lambda x, w: weighted(x, w * (1 - w))), X, W),
    "hessian": (sk.rewrite(jax.hessian(lambda beta, x: jnp.exp(x @ beta).sum())), spec(32), X),
    "intercept": (sk.rewrite(with_intercept), X, W),
    "shared": (sk.rewrite(lambda x, y: (x.T @ x, x.T @ y)), X, W),
    "complex": (sk.rewrite(lambda z: z.conj().T @ z), Z),
    "complex_by_real": (sk.rewrite(lambda z, x: z.T @ x), Z, X),
}
for dtype, real in ((BF16, BF16), (F32, F32), (F64, F64), (Z.dtype, F32)):
    TAKEN_IN[str(dtype)] = gram, spec(ROWS, 32, dtype=dtype), spec(ROWS, dtype=real), spec(32, dtype=dtype)
PROGRAMS = {name: Program(function, specs) for name, (function, *specs) in TAKEN_IN.items()}


@pytest.fixture(scope="module")
def compiled():
    return compile_all(__file__, "PROGRAMS")


@pytest.mark.slow
@pytest.mark.parametrize("name", TAKEN_IN)
def test_nothing_of_the_datas_size_is_written(compiled, name):
    assert compiled[name].calls == 1
    assert compiled[name].temporary_bytes <= WORKSPACE + 2 * ROWS * 4


@pytest.mark.parametrize(
    ("specs", "kernel"),
    [
        ((spec(ROWS, 37), W), "fused_mma"),
        ((spec(ROWS, 32, dtype=F64), spec(ROWS, dtype=F64)), "fused_mma"),
        ((X, W), "xla"),
        ((spec(ROWS, 301), W), "xla"),
        ((spec(ROWS, 37, dtype=F16), spec(ROWS, dtype=F16)), "xla"),
    ],
    ids=["unaligned", "f64", "aligned", "wide", "f16"],
)
def test_the_fused_kernel_runs_where_it_wins(specs, kernel):
    with jax.enable_x64():
        assert [entry.plan.kernel for entry in sk.report(weighted, device="H100")(*specs)] == [kernel]


def test_computed_weights_go_to_the_fused_kernel_even_if_aligned():
    (entry,) = sk.report(lambda x, w: weighted(x, w * w), device="H100")(X, W)
    assert entry.plan.kernel == "fused_mma"


@pytest.mark.skipif(not XLA_MAKES_COPIES, reason="XLA pads nothing")
@pytest.mark.parametrize(
    ("matrix", "rows", "dtype", "kernel"),
    [
        (lambda x, y: jnp.column_stack([y, x]), ROWS, F32, "fused_mma"),
        (lambda x, y: x - x[0], ROWS + 1, F32, "fused_mma"),
        (lambda x, y: x - x[0], ROWS, F32, "xla"),
        (lambda x, y: x - x[0], ROWS // 2 + 1, F32, "xla"),
        (lambda x, y: x - x[0], ROWS + 1, F64, "xla"),
    ],
    ids=["blocks", "padded", "aligned", "small", "f64"],
)
def test_a_vector_product_moves_where_xla_would_write_the_matrix(matrix, rows, dtype, kernel):
    with jax.enable_x64():
        report = sk.report(lambda x, y: matrix(x, y).T @ y, device="H100")
        assert report(spec(rows, 32, dtype=dtype), spec(rows, dtype=dtype))[0].plan.kernel == kernel


def test_small_activations_do_not_take_weights_off_their_kernel():
    specs = spec(8, 8192, dtype=BF16), spec(8192, dtype=BF16), spec(8192, 4096, dtype=BF16)
    (entry,) = sk.report(lambda x, gain, w: (x * gain) @ w, KERNELS, device="H100")(*specs)
    assert entry.plan.kernel == "wgmma"


@pytest.mark.parametrize(
    ("blocks", "version"), [((X, W), 2), ((X, W, W, W), 2), ((X, W, W, W, W), 1), ((X, spec(ROWS, dtype=I8)), 1)]
)
def test_blocks_that_the_kernel_cannot_read_are_written_out(blocks, version):
    text = lowered_for("cuda", functools.partial(sk.gram, config=KERNELS), blocks)
    assert (text.count("jax_splitk_gemm"), text.count(f"jax_splitk_gemm_v{version}")) == (1, 1)

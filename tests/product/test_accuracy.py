"""No product is less accurate than XLA's for the same request."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    KERNELS,
    assert_close,
    assert_equal,
    count_calls,
    lowered_for,
    normal,
    run,
    spec,
    wide,
)
from jax import export, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_splitk as sk

WRAPS = 2**17 + 64  # So many products of -128 and -128 overflow an int32.
matmul = functools.partial(sk.matmul, config=KERNELS)
gemm = functools.partial(sk.gemm, config=KERNELS)

INT8_PRODUCTS = {
    "matmul": lambda a, b: matmul(a.T, b, preferred_element_type=F32),
    "gemm": lambda a, b: gemm(a, b, trans_a=True, preferred_element_type=F32),
    "epilogue": lambda a, b: gemm(a, b, trans_a=True, activation="relu"),
    "vmap": jax.vmap(lambda a, b: matmul(a, b, preferred_element_type=F32), (1, None)),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", INT8_PRODUCTS)
def test_a_float_sum_of_int8_does_not_wrap(case, symbolic):
    (k,) = export.symbolic_shape("k") if symbolic else (WRAPS,)
    exporter = export.export(jax.jit(INT8_PRODUCTS[case]), disabled_checks=sk.export_safety_checks())
    program, x = exporter(*[spec(k, 2, dtype=I8)] * 2), np.full((WRAPS, 2), -128, I8)
    assert count_calls(program.mlir_module()) == 1
    assert_equal(program.call(x, x), np.full((2, 2), WRAPS * 2.0**14))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_nor_does_it_across_devices(axis_type):
    mesh = Mesh(jax.devices("cpu")[:4], ("x",), axis_types=(axis_type,))
    x = jax.device_put(np.full((WRAPS, 2), -128, I8), NamedSharding(mesh, P("x")))
    out = NamedSharding(mesh, P()) if axis_type is AxisType.Explicit else None
    compiled = jax.jit(lambda x: gemm(x, x, trans_a=True, activation="relu", out_sharding=out)).lower(x).compile()
    assert "jax_splitk" in compiled.as_text()
    assert_equal(compiled(x), np.full((2, 2), WRAPS * 2.0**14))


ROUNDED_PRODUCTS = {
    "rewrite": sk.rewrite(lambda a, b: jnp.dot(a, b, preferred_element_type=F32).astype(a.dtype), config=KERNELS),
    "gemm": lambda a, b: gemm(a.astype(F32), b, preferred_element_type=a.dtype),
    "bias": lambda a, b: gemm(a, b, bias=jnp.zeros(2)),
    "activation": lambda a, b: gemm(a, b, activation="relu"),
}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("case", ROUNDED_PRODUCTS)
def test_tangents_are_added_before_they_are_rounded(case, dtype):
    """The two terms are 2049 and -2048."""
    a, b = np.ones((2, 2048), dtype), np.ones((2048, 2), dtype)
    a_dot = a.copy()
    a_dot[:, 0] = 2
    _, tangent = run(lambda *args: jax.jvp(ROUNDED_PRODUCTS[case], args[:2], args[2:]), a, b, a_dot, -b)
    assert_close(tangent, np.ones((2, 2), dtype), 0)


def test_a_tangent_is_added_to_that_of_the_epilogue_before_it_is_rounded():
    a, b, c = np.ones((2, 257), BF16), np.ones((257, 2), BF16), np.full((2, 2), -256, BF16)
    _, tangent = run(lambda a, c: jax.jvp(lambda a, c: gemm(a, b, c), (a, c), (a, c)), a, c)
    assert_close(tangent, np.ones((2, 2), BF16), 0)


def test_a_scaled_cotangent_is_not_rounded():
    """The scaled cotangents are 257 and -256."""
    a, b, scales = np.ones((2, 8), BF16), np.ones((8, 2), BF16), np.array([257, -256], F32)
    gradient = run(jax.grad(lambda a: gemm(a, b, alpha=scales).sum()), a)
    assert_close(gradient, np.ones((2, 8), BF16), 0)


VECTOR_PRODUCTS = {
    "matrix by vector": ((64, 8192), (8192,), F32),
    "vector by matrix": ((8192,), (8192, 256), F32),
    "batched": ((3, 1, 8192), (3, 8192, 64), F32),
    "beside bf16": ((8192,), (8192, 256), BF16),
    "outer": ((64, 1), (1, 64), F32),
}


@pytest.mark.parametrize("case", VECTOR_PRODUCTS)
def test_f32_keeps_its_accuracy_beside_a_vector(case):
    a_shape, b_shape, b_type = VECTOR_PRODUCTS[case]
    a, b = normal(*a_shape), normal(*b_shape, dtype=b_type, seed=1)
    assert "highest = true" in lowered_for("cuda", matmul, a, b)
    assert_close(run(matmul, a, b), (wide(a) @ wide(b)).astype(F32), 5e-6)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (2, {"config": KERNELS}),
        (1, {"config": sk.Config(batch_invariant=True)}),
        (1, {"config": KERNELS, "precision": lax.DotAlgorithmPreset.TF32_TF32_F32}),
    ],
)
def test_other_products_keep_the_precision_that_was_asked_for(rows, options):
    assert "highest = false" in lowered_for(
        "cuda", functools.partial(sk.matmul, **options), spec(rows, 99), spec(99, 8)
    )


def test_keeping_f32_does_not_change_the_fallback():
    """At highest precision this short, unaligned K would move."""
    a, b = spec(1, 2048), spec(2048, 1023)
    assert sk.plan(a, b, device="H100").kernel == "xla" != sk.plan(a, b, precision="highest", device="H100").kernel


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("differentiated", [False, True])
def test_x64_that_is_enabled_inside_jit(differentiated, devices):
    """The sum is 2**24 + 1 less 2**24, which f32 makes 0."""

    def function(x):
        with jax.enable_x64(True):
            return matmul(x.astype(F64).T, np.ones((8, 2), F64)).astype(F32)

    x = np.zeros((8, 2), F32)
    x[:3] = [[2**24], [1], [-(2**24)]]
    x = jax.device_put(x, NamedSharding(Mesh(jax.devices("cpu")[:devices], ("x",)), P("x")))
    traced = jax.jit(function)
    compiled = jax.jit((lambda x: jax.jvp(traced, (x,), (x,))[1]) if differentiated else traced).lower(x).compile()
    assert "jax_splitk" in compiled.as_text()
    assert_close(compiled(x), np.ones((2, 2), F32), 0)

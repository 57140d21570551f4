"""jax.export: round trips, symbolic sizes, other platforms, and a program that an earlier version exported."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    BF16,
    F32,
    I8,
    KERNELS,
    LONG,
    ON_GPU,
    assert_equal,
    count_calls,
    gaussian_integers,
    integers,
    reference,
    spec,
    wide,
)
from jax import export
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from quantized_helpers import small
from ragged_helpers import plain_along_k, plain_by_rows

import jax_splitk as sk

FIXTURES = Path(__file__).parents[1] / "fixtures"


def exported(function, *args, **options):
    return export.export(jax.jit(function), disabled_checks=sk.export_safety_checks(), **options)(*args)


def round_trip(program, **options):
    pytest.importorskip("flatbuffers")
    return export.deserialize(program.serialize(**options))


def stored(name):
    pytest.importorskip("flatbuffers")
    return export.deserialize(bytearray((FIXTURES / name).read_bytes()))


def test_the_safety_checks_are_needed():
    with pytest.raises(ValueError, match="jax_splitk_gemm_v1"):
        export.export(jax.jit(functools.partial(sk.matmul, config=KERNELS)))(spec(4, LONG), spec(LONG, 4))


def test_a_round_trip_keeps_the_gradient():
    a, b = integers(4, LONG), integers(LONG, 3)
    program = round_trip(exported(functools.partial(sk.matmul, config=KERNELS), a, b), vjp_order=1)
    assert count_calls(program.mlir_module()) == 1
    assert_equal(program.call(a, b), a @ b)
    assert_equal(jax.grad(lambda b: program.call(a, b).sum())(b), a.T @ np.ones((4, 3)))


@pytest.mark.parametrize(
    "config", [None, sk.Config(slices=3), sk.Config(reduction="workspace"), sk.Config(batch_invariant=True)]
)
def test_symbolic_sizes(config):
    batch, m, n, k = export.symbolic_shape("batch, m, n, k")

    def function(a, b, bias):
        return sk.gemm(a, b, bias=bias, trans_a=True, config=config), sk.matmul(a.mT, a, config=config)

    program = exported(function, spec(batch, k, m), spec(k, n), spec(n))
    assert count_calls(program.mlir_module()) == 2
    for batch, m, n, k in [(1, 1, 1, 1), (2, 5, 20, 700)]:
        a, b, bias = integers(batch, k, m), integers(k, n), integers(n)
        assert_equal(program.call(a, b, bias), (a.swapaxes(1, 2) @ b + bias, a.swapaxes(1, 2) @ a))


def test_symbolic_partials_and_their_gradient():
    (k,) = export.symbolic_shape("k")
    function = jax.value_and_grad(lambda a, b: sk.reduce(sk.partials(a, b, slices=3)).sum())
    a, b = integers(2, 300), integers(300, 4)
    assert_equal(exported(function, spec(2, k), spec(k, 4)).call(a, b), ((a @ b).sum(), np.ones((2, 4)) @ b.T))


def test_a_known_size_can_still_cause_the_fallback():
    (m,) = export.symbolic_shape("m")
    assert count_calls(exported(sk.matmul, spec(m, 8), spec(8, 1024)).mlir_module()) == 0


def test_one_program_for_several_platforms():
    a, b = integers(LONG, 4), integers(LONG, 3)
    program = exported(lambda a, b: sk.matmul(a.T, b), a, b, platforms=("cpu", "cuda", "tpu", "rocm"))
    assert (count_calls(program.mlir_module()), program.mlir_module().count("stablehlo.dot_general")) == (2, 2)
    assert_equal(program.call(a, b), a.T @ b)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded(axis_type):
    mesh = Mesh(jax.devices("cpu")[:4], ("x",), axis_types=(axis_type,))
    a, b = integers(LONG, 8), integers(LONG, 3)
    args = jax.device_put(a, NamedSharding(mesh, P(None, "x"))), jax.device_put(b, NamedSharding(mesh, P()))
    for config in (None, KERNELS):
        program = exported(functools.partial(sk.gemm, trans_a=True, config=config), *args, platforms=["cpu"])
        compiled = jax.jit(program.call).lower(*args).compile()
        assert_equal(compiled(*args), a.T @ b)
        # An exported program cannot hold the callback that an automatic mesh needs, so XLA's dot is the better choice.
        assert count_calls(program.mlir_module()) == (config is KERNELS or axis_type is AxisType.Explicit)
        assert config is KERNELS or "all-gather" not in compiled.as_text()


def test_the_stored_program_still_runs():
    """tests/fixtures/README.md says what it computes."""
    program = stored("exported_v1.bin")
    assert program.platforms == ("cpu", "cuda")
    assert count_calls(program.mlir_module()) == 8

    x, w = integers(2, 5, 300, dtype=BF16), integers(300, 24, dtype=I8)
    scales, c = integers(24, dtype=F32), integers(5, 24, dtype=BF16)
    product = wide(x) @ wide(w)
    expected = np.maximum(scales * product + 2 * wide(c) + scales, 0), wide(x) @ wide(x).swapaxes(1, 2), product / 2
    assert_equal(program.call(x, w, scales, c), expected)


def test_the_stored_program_of_version_2_still_runs():
    """On a GPU it runs the branch for CUDA, whose calls are of version 1."""
    program = stored("exported_v2.bin")
    assert program.mlir_module().count("custom_call @jax_splitk_gemm_v2") == 3

    x, y, w, shift, z = (
        integers(300, 5),
        integers(300, dtype=I8),
        integers(2, 300),
        integers(6),
        gaussian_integers(300, 3),
    )
    centred = np.column_stack([x, y]) - shift
    expected = centred.T * w[:, None] @ centred, 2 * x.T @ x + shift[:5], z.conj().T @ z
    assert_equal(program.call(x, y, w, shift, z), expected)


def test_the_stored_scaled_and_ragged_products_still_run():
    program = stored("exported_scaled_ragged_v2.bin")
    assert count_calls(program.mlir_module()) == 6
    x, (w, dense) = integers(20, 128, dtype=BF16), small((2, 32, 128), (1, 1, 64))
    sizes, bias = np.int32([4, 9, 5]), integers(2, 32)
    expected = reference(
        lambda x, w: (x @ w[0], plain_by_rows(x, w, sizes, 1, bias), plain_along_k(x, x, sizes)),
        x.astype(F32),
        dense.mT,
    )
    assert_equal(program.call(x, w.values, w.scales, w.zeros, sizes, bias), expected)


def test_the_stored_stack_still_runs():
    program = stored(f"exported_stacked_{'cuda' if ON_GPU else 'cpu'}_v2.bin")
    assert count_calls(program.mlir_module()) == 2 and "gated = true" in program.mlir_module()
    weights, dense = zip(*(small((n, 128), (1, 64)) for n in (128, 64)), strict=True)
    x, bias, gate, up = integers(4, 128, dtype=BF16), integers(64), *integers(2, 128, 64, dtype=BF16)
    expected = (
        wide(x) @ dense[0].T,
        wide(x) @ dense[1].T + bias,
        np.maximum(wide(x) @ wide(gate), 0) * (wide(x) @ wide(up)),
    )
    assert_equal(program.call(x, weights, bias, gate, up), expected)

"""What the tests of the public functions share."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compute_on import compute_on

import jax_splitk as sk

F16, BF16, F32, F64 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))
I8, I32, E4M3, E5M2 = map(np.dtype, (jnp.int8, jnp.int32, jnp.float8_e4m3fn, jnp.float8_e5m2))
MIXED = [(BF16, I8), (I8, F16), (BF16, E4M3), (E5M2, F16), (E4M3, E5M2), (I8, I8), (BF16, F32)]

KERNELS = sk.Config(fallback=False)
ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = ON_GPU and jax.devices()[0].compute_capability == "9.0"
REDUCTIONS = ("auto", "workspace", "cluster") if ON_HOPPER else ("auto", "workspace")
LONG = 8192  # A K at which the default config uses the kernels on every platform, for a small output.

ACTIVATIONS = {None: lambda x: x, "relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}


def slow_after(count, values):
    """Parameters of a test, of which only the first few run in a quick `make test`."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (i >= count)) for i, x in enumerate(values)]


def integers(*shape, dtype=F32, seed=0):
    """Small enough that every type holds them, tf32 included, and that their sums are exact in f32."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def normal(*shape, dtype=F32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.clip(values * 30 if dtype == I8 else values, -127, 127).astype(dtype)


def spec(*shape, dtype=F32):
    return jax.ShapeDtypeStruct(shape, dtype)


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_equal(actual, expected):
    """Compares values and shapes, through pytrees."""
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(wide(x), wide(y), strict=True), actual, expected)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares types and shapes too. The tolerance is relative to each array's largest element."""

    def compare(x, y):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(wide(x), wide(y), rtol=0, atol=tolerance * np.abs(wide(y)).max(initial=1e-30))

    jax.tree.map(compare, actual, expected)


def reference(function, *args):
    """Runs plain JAX on the CPU, where f32 is f32 and nothing is autotuned."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*args)


def run(function, *args, calls=None):
    """Runs a function under jit, and makes sure that it used a custom call (or so many) and none of XLA's dots."""
    lowered = jax.jit(function).lower(*args)
    text = lowered.as_text()
    assert "stablehlo.dot_general" not in text
    assert count_calls(text) == calls if calls is not None else count_calls(text) > 0
    return lowered.compile()(*args)


def count_calls(text):
    return text.count("custom_call @jax_splitk")


def lowered_for(platform, function, *args):
    """The program's text. It needs no device, and no build for that platform."""
    export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=sk.export_safety_checks())
    return export(*args).mlir_module()


def assert_reads_in_place(function, *args):
    """Both factors of every custom call are arguments of the program, at most reshaped."""
    text = lowered_for("cuda", function, *args)
    reshaped = dict(re.findall(r"(%\w+) = stablehlo.reshape (%\w+)", text))
    factors = re.findall(r"custom_call @jax_splitk\w+\((%\w+), (%\w+)", text)
    assert factors
    assert "func.func private" not in text
    for value in np.ravel(factors):
        while value in reshaped:
            value = reshaped[value]
        assert value.startswith("%arg"), text
    return text


def offloaded(function):
    if "out_memory_spaces" not in inspect.signature(compute_on).parameters:  # In older JAX it is a context.
        return compute_on("device_host")(jax.jit(function))
    return compute_on(function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def start_python(code, *args, **environment):
    """Starts another interpreter, which can import this module and the same jax_splitk."""
    path = [str(Path(__file__).parent), str(Path(sk.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(*processes):
    """Waits for them all to succeed, and returns the last line that each printed."""
    try:
        results = [process.communicate(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, results, strict=True):
        assert process.returncode == 0, errors
    return [output.splitlines()[-1] for output, _ in results]


def import_nnx():
    """Skips the test without Flax NNX, which also fails to import on a JAX that is newer than it knows."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def operands_on_cpu(function, *args):
    """For each custom call on a CPU, the names of its operands in version 2, or "v1". XLA's own dots are "dot"."""
    found = re.findall(
        r'@jax_splitk_\w+_(v1)|operands = "(.*?)"|stablehlo\.(dot)_general', lowered_for("cpu", function, *args)
    )
    return list(map("".join, found))


def gaussian_integers(*shape, dtype=np.complex64, seed=0):
    return (integers(*shape, seed=seed) + 1j * integers(*shape, seed=seed + 100)).astype(dtype)

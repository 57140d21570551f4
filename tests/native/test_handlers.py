"""The handlers through a bare ffi_call, on the default device: a malformed call is an error that names its cause."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_splitk  # noqa: F401 (registers the handlers)

M, N, K, SLICE, BATCH = range(5)
RNG = np.random.default_rng(0)
A = RNG.integers(-3, 4, (5, 20000)).astype(np.float32)
B = RNG.integers(-3, 4, (20000, 40)).astype(np.float32)
OUT = jax.ShapeDtypeStruct((5, 40), np.float32)
WORKSPACE = jax.ShapeDtypeStruct((1 << 18,), np.uint8)
ATTRIBUTES = {
    "axes": [M, K, K, N, M, N],
    "operands": 0,
    "alpha": 1.0,
    "beta": 1.0,
    "activation": 0,
    "highest": False,
    "symmetric": False,
    "slices": 0,
    "reduction": 0,
    "swizzle": 0,
    "batch_invariant": False,
}


def call(kind="gemm", args=(A, B), results=(OUT, WORKSPACE), **changes):
    """An attribute that is changed to None is left out."""
    attributes = {name: np.asarray(value)[()] for name, value in (ATTRIBUTES | changes).items() if value is not None}
    return jax.ffi.ffi_call(f"jax_splitk_{kind}_v1", results)(*args, **attributes)[0]


@pytest.mark.parametrize("size", [0, 1, 2000, 1 << 20])
def test_any_workspace_serves(size):
    np.testing.assert_array_equal(call(results=(OUT, jax.ShapeDtypeStruct((size,), np.uint8))), A @ B)


def test_optional_operands_are_told_apart():
    alpha, bias = np.float32(2), np.arange(40, dtype=np.float32)
    result = call(args=(A, B, alpha, bias), operands=1 + 8, axes=[M, K, K, N, N, M, N])
    np.testing.assert_array_equal(result, 2 * A @ B + bias)


def test_more_callers_than_threads_all_finish():
    several = jax.jit(lambda a, b: jnp.stack([call(args=(a + i, b), slices=16) for i in range(8)]))
    expected = np.stack([(A + i) @ B for i in range(8)])
    with ThreadPoolExecutor(16) as pool:
        for result in pool.map(lambda _: np.asarray(several(A, B)), range(64)):
            np.testing.assert_array_equal(result, expected)


def test_products_beside_other_work_on_a_large_pool():
    """A second stage that is started by a helper thread must not use the call frame, which XLA may have freed."""
    code = """
        import jax, jax.numpy as jnp, jax_splitk as sk

        def work(xs, small):
            products = [sk.matmul(x.T, x, config=sk.Config(slices=4)) for x in xs]
            return products, [jnp.sort((small + i) @ small) for i in range(8)]

        work, xs, small = jax.jit(work), [jnp.ones((4096, 150))] * 4, jnp.ones((24, 24))
        print(all((y == 4096).all() for _ in range(150) for y in work(xs, small)[0]))
    """
    environment = os.environ | {"NPROC": "8", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.strip()) == (0, "True"), done.stderr


PARTIALS = {"kind": "partials", "axes": [M, K, K, N, SLICE, M, N]}
MALFORMED = {
    "the attribute swizzle is missing": {"swizzle": None},
    "the attribute alpha is missing or mistyped": {"alpha": np.float32(3)},
    "operands is 16": {"operands": 16},
    "takes 3 operands and 2 results, not 2 and 2": {"operands": 4},
    "takes 2 operands and 2 results, not 2 and 1": {"results": (OUT,)},
    "axes has 5 labels, too few": {"axes": [M, K, K, N, M]},
    "axes has 7 labels, but the arrays have 6": {"axes": [M, K, K, N, M, N, N]},
    "out has the label 11": {"axes": [M, K, K, N, M, 11]},
    "a has K twice": {"axes": [K, K, K, N, M, N]},
    "b cannot have batch axis 4, which out lacks": {"args": (A, B[None]), "axes": [M, K, BATCH, K, N, M, N]},
    "b lacks N": {"args": (A, B[:, 0]), "axes": [M, K, K, M, N]},
    "K has size 19999 in b but 20000 in a": {"args": (A, B[1:])},
    "M or K must be the innermost axis of a": {
        "args": (np.stack([A, A], -1), B),
        "results": (jax.ShapeDtypeStruct((2, 5, 40), np.float32), WORKSPACE),
        "axes": [M, K, BATCH, K, N, BATCH, M, N],
    },
    "no kernel takes the element type": {"args": (A.astype(np.int16), B)},
    "no kernel multiplies float16 with float32": {"args": (A.astype(np.float16), B)},
    "out is int32; with sums in float32": {"results": (jax.ShapeDtypeStruct((5, 40), np.int32), WORKSPACE)},
    "out is int32, which allows no epilogue": {
        "args": (A.astype(np.int8), B.astype(np.int8)),
        "results": (jax.ShapeDtypeStruct((5, 40), np.int32), WORKSPACE),
        "alpha": 2.0,
    },
    "workspace must be a vector of bytes": {"results": (OUT, OUT)},
    "symmetric needs b to be a": {"symmetric": True},
    "activation is 4": {"activation": 4},
    "slices is -1": {"slices": -1},
    "slices is 17; the most with": {"slices": 17, "reduction": 1},
    "workspace": {"slices": 100, "reduction": 2, "results": (OUT, jax.ShapeDtypeStruct((8,), np.uint8))},
    "partials has no epilogue": {**PARTIALS, "results": (jax.ShapeDtypeStruct((2, 5, 40), np.float32),), "alpha": 2.0},
    "these partials are float32": {**PARTIALS, "results": (jax.ShapeDtypeStruct((2, 5, 40), np.float16),)},
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_call_is_an_error(message):
    # JAX raises the first when the call fails at once, and the second when it fails after dispatch.
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=f"jax_splitk: .*{re.escape(message)}"):
        call(**MALFORMED[message]).block_until_ready()

"""Results and workspaces that share memory with operands, as XLA's in-place updates and aliases make them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_handlers import ATTRIBUTES, K, M, N

import jax_splitk as sk

RNG = np.random.default_rng(0)
SIZE = 768  # Many tiles, so that some are stored before others have been loaded.
A, B, C = (RNG.integers(-2, 3, (SIZE, SIZE)).astype(np.float32) for _ in range(3))
OUT = jax.ShapeDtypeStruct((SIZE, SIZE), np.float32)


def aliased(aliases, arrays, workspace_bytes, **changes):
    attributes = {name: np.asarray(value)[()] for name, value in (ATTRIBUTES | changes).items()}
    results = OUT, jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    call = jax.ffi.ffi_call("jax_splitk_gemm_v1", results, input_output_aliases=aliases)
    return jax.jit(lambda *xs: call(*xs, **attributes)[0])(*arrays)


@pytest.mark.parametrize("operand", [0, 1, 2])
@pytest.mark.parametrize("room", [1, 4])
def test_a_result_over_any_operand(operand, room):
    """`c` is read transposed, so even it is not safe element by element."""
    result = aliased({operand: 0}, (A, B, C), room * A.nbytes, operands=4, axes=[M, K, K, N, N, M, M, N])
    np.testing.assert_array_equal(result, A @ B + C.T)


@pytest.mark.gpu
def test_a_gpu_with_no_room_for_the_result_says_so():
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="shares memory with an operand"):
        aliased({0: 0}, (A, B), 1000).block_until_ready()


CONFIGS = [sk.Config(fallback=False), sk.Config(slices=1), sk.Config(slices=2), sk.Config(batch_invariant=True)]
PRODUCTS = {repr(config): functools.partial(sk.matmul, config=config) for config in CONFIGS}
PRODUCTS["partials"] = lambda x, w: sk.partials(x, w, slices=1)[0]


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("shift", [0, 8])
def test_rows_replaced_by_their_product(product, shift):
    k = 16384 if jax.default_backend() == "gpu" else 512
    x = RNG.integers(-2, 3, (64, k)).astype(np.float32)
    order = RNG.permutation(k)
    w = jax.nn.one_hot(order, k, axis=0)

    def update(x, w):
        def step(i, x):
            rows = product(lax.dynamic_slice_in_dim(x, 16 * i, 16), w)
            return lax.dynamic_update_slice_in_dim(x, rows, 16 * i + shift, 0)

        x = lax.fori_loop(0, 3, step, x)
        return x.at[16 + shift : 32 + shift].set(product(x[16:32], w))

    expected = x.copy()
    for first in (0, 16, 32, 16):
        expected[first + shift : first + shift + 16] = expected[first : first + 16, order]
    function = jax.jit(update, donate_argnums=0)
    assert "custom_call @jax_splitk" in function.lower(x, w).as_text()
    for _ in range(3):
        np.testing.assert_array_equal(function(jnp.array(x), w), expected)

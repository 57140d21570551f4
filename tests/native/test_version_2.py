"""Version 2 of the custom call through a bare ffi_call, on the default device wherever it implements the call."""

import re

import jax
import numpy as np
import pytest
from helpers import BF16, F64, I8, I32, assert_equal, gaussian_integers, integers, spec

import jax_splitk  # noqa: F401 (registers the handlers)

M, N, K, SLICE, BATCH = range(5)
A, B, W, SHIFT = integers(3000, 5), integers(3000, 7), integers(3000), integers(5)
PLAIN = {"a": (A, [K, M]), "b": (B, [K, N])}
ERRORS = ValueError, jax.errors.JaxRuntimeError  # The second is for a call that fails after dispatch.


def call(arrays=PLAIN, out=((5, 7), [M, N]), aliases=None, later=(), **changes):
    """`arrays` has each operand and its axes by name. An attribute that is changed to None is left out.

    `later` has the shapes of further results. They are all returned side by side.
    """
    outs = [out, *((shape, [M, N]) for shape in later)]
    attributes = {
        "operands": " ".join(arrays),
        "results": " ".join(["out", *(f"out.{i}" for i in range(1, len(outs))), "workspace"]),
        "axes": np.array([axis for _, axes in (*arrays.values(), *outs) for axis in axes]),
        "bits": np.array([8 * x.itemsize for x, _ in arrays.values()]),
    }
    attributes = {name: value for name, value in (attributes | changes).items() if value is not None}
    results = *(spec(*shape) for shape, _ in outs), spec(1 << 20, dtype=np.uint8)
    function = jax.ffi.ffi_call("jax_splitk_gemm_v2", results, input_output_aliases=aliases)
    return np.concatenate(function(*(x for x, _ in arrays.values()), **attributes)[:-1], -1)


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_operands_come_in_any_order_and_options_have_defaults():
    arrays = {"bias": (B[0], [N]), "b": PLAIN["b"], "a": PLAIN["a"]}
    assert_equal(call(arrays, alpha=np.float64(2), a_type="float32"), 2 * A.T @ B + B[0])


def test_a_complex_array_is_a_real_one_with_twice_the_rows():
    z = gaussian_integers(3000, 5)
    real = z.view(np.float32)
    assert_equal(call({"a": (z, [K, M]), "b": (z, [K, N])}, ((10, 10), [M, N]), symmetric=True), real.T @ real)
    assert_equal(call(PLAIN | {"a": (z[None, :, 0], [M, K])}, ((2, 7), [M, N])), real[:, :2].T @ B)


def test_each_block_has_its_own_type_order_and_batch(on_cpu):
    more, shift, weights = integers(2, 3, 3000, dtype=I8), integers(8, 2), integers(2, 3000)
    arrays = {"a": (A.astype(BF16), [K, M]), "a.1": (A[:, :0], [K, M]), "a.2": (more, [BATCH, M, K]), "b": PLAIN["b"]}
    arrays |= {"a_shift": (shift, [M, BATCH]), "b_weights": (weights, [BATCH, K])}
    expected = [(np.vstack([A.T, more[i]]) - shift[:, i, None]) * weights[i] @ B for i in range(2)]
    assert_equal(call(arrays, ((2, 8, 7), [BATCH, M, N]), a_type="float32"), np.stack(expected))


def test_a_symmetric_call_reads_only_the_weights_of_b():
    arrays = {"a": PLAIN["a"], "a_shift": (SHIFT, [M]), "b": (A * np.nan, [K, N]), "b_shift": (SHIFT * np.nan, [N])}
    result = call(arrays | {"b_weights": (W, [K])}, ((5, 5), [M, N]), symmetric=True)
    assert_equal(result, (A - SHIFT).T * W @ (A - SHIFT))


def test_the_result_may_lie_over_an_array_of_a_load(on_cpu):
    x = integers(300, 300)
    arrays = {"a": (x.T, [M, K]), "b": (x[:0], [N, K]), "b.1": (x + 1, [N, K])}
    assert_equal(call(arrays, ((300, 300), [M, N]), aliases={2: 0}), x.T @ (x + 1).T)


@pytest.mark.parametrize("gated", [False, True])
def test_each_result_of_a_stack_may_lie_over_the_operand_of_another(gated):
    x, v, w = (integers(300, 300, seed=seed) for seed in range(3))
    arrays = {"a": (x, [M, K]), "b": (v, [K, N]), "bias.1": (w[0], [N]), "b.1": (w, [K, N])}
    options = {"later": [(300, 300)], "activations": np.array([1, 0]), "gated": gated}
    first, second = np.maximum(x @ v, 0), x @ w + w[0]
    result = call(arrays, ((300, 300), [M, N]), aliases={3: 0, 0: 1}, **options)
    assert_equal(result, np.hstack([first, second * first if gated else second]))


@pytest.mark.gpu
def test_a_gpu_refuses_blocks_of_two_types():
    with pytest.raises(ERRORS, match="at most 4 blocks of one floating type"):
        call(PLAIN | {"a": (A[:, :2], [K, M]), "a.1": (A[:, 2:].astype(BF16), [K, M])})


def adding(name, x, *axes, **changes):
    return {"arrays": PLAIN | {name: (x, axes)}, **changes}


TWINS = {"a": (A, [K, M]), "b": (A, [K, N])}
REFUSED = {
    "does not implement the operand b_mask": adding("b_mask", B, K, N),
    "b_scales needs b_type": adding("b_scales", B, K, N),
    "b_block needs b_scales": {"b_block": np.array([128, 1])},
    "b is float32, which cannot have scales": adding("b_scales", B, K, N, b_type="float32"),
    "K has size 3000 in b_scales, but 3000 in blocks of 128 needs 24": adding(
        "b_scales", B, K, N, b_type="float32", b_block=np.array([1, 128])
    ),
    "it must be two sizes from 1": adding("b_scales", B, K, N, b_type="float32", b_block=np.array([1, 0])),
    "group_sizes needs the attribute ragged": adding("group_sizes", W.astype(I32), 10),
    "does not implement the operand b_scales.1": adding("b_scales.1", B, K, N),
    "a gated call has two products, not 1": {"gated": True},
    "activations has 2 entries for 1 results": {"activations": np.array([0, 1])},
    "the results of a gated call differ: 5 by 7 and 5 by 6": adding("b.1", B[:, 1:], K, N, later=[(5, 6)], gated=True),
    "N has size 6 in b but 7 in out": adding("b.1", B[:, 1:], K, N, later=[(5, 7)]),
    "share a, so there is no a.1": adding("a.1", A, K, M, later=[(5, 7)]),
    "a stacked call is a gemm with no batch, shift": {
        "arrays": PLAIN | {"b.1": PLAIN["b"], "a_shift": (SHIFT, [M])},
        "later": [(5, 7)],
    },
    "ragged needs group_sizes": {"ragged": K},
    "ragged is 3; it must be 0 to 2": adding("group_sizes", W.astype(I32), 10, ragged=3),
    'does not implement the results "out out.2 workspace"': {"results": "out out.2 workspace"},
    "does not implement packed elements: bits is 4 for b": {"bits": np.array([32, 4])},
    "no kernel multiplies float32 with int4": {"b_type": "int4"},
    'b_type is "int2", which no kernel takes': {"b_type": "int2"},
    "the attribute bits is missing": {"bits": None},
    "the attribute operands is missing or mistyped": {"operands": 0},
    "the attribute slices is missing or mistyped": {"slices": 1.0},
    "names 3 operands and 2 results, but has 2 operands": {"operands": "a b c"},
    "operands has a twice": {"operands": "a a"},
    "operands has a.2 where the next block is a.1": adding("a.2", A, K, M),
    "b is missing": {"arrays": {"a": PLAIN["a"], "b.1": PLAIN["b"]}},
    "M has size 10 in the blocks of a but 5 in out": adding("a.1", A, K, M),
    "K has size 2999 in a.1 but 3000 in a": adding("a.1", A[1:], K, M),
    "a has 65 blocks": {"arrays": PLAIN | {f"a.{i}": (A[:, :0], [K, M]) for i in range(1, 65)}},
    "M has size 4 in a_shift but 5 in out": adding("a_shift", SHIFT[1:], M),
    "a_shift cannot have K": adding("a_shift", A, K, M),
    "b_weights cannot have N": adding("b_weights", B, K, N),
    "a_weights cannot have batch axis 4, which out lacks": adding("a_weights", W[None], BATCH, K),
    "a_weights is bfloat16; it must have the type of the sums, float32": adding("a_weights", W.astype(BF16), K),
    "a_weights is complex": adding("a_weights", 1j * W, K),
    "a is complex, so its innermost axis must be M": adding("a", 1j * A.T, M, K),
    "a is int32, which cannot be loaded as float32": adding("a", A.astype(I32), K, M, a_type="float32"),
    "a is float64, which cannot be loaded as float32": adding("a", A.astype(F64), K, M, a_type="float32"),
    "a is multiplied as int8": {"a_type": "int8", "b_type": "bfloat16"},
    "symmetric needs a and b to have the same blocks, shift and type": {
        "arrays": TWINS | {"b_shift": (SHIFT, [N])},
        "out": ((5, 5), [M, N]),
        "symmetric": True,
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_malformed_or_not_implemented_is_an_error(message):
    with jax.enable_x64("float64" in message), pytest.raises(ERRORS, match=f"jax_splitk: .*{re.escape(message)}"):
        call(**REFUSED[message])

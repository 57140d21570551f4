"""XLA may put a result over an operand only where the GPU's handler has room to write it elsewhere first."""

import functools
import re

import pytest
from gpu_compiler import Program, compile_all
from helpers import spec
from jax import lax

import jax_splitk as sk

ROWS, K = 16, 8192
PRODUCTS = {
    "default": sk.matmul,
    "invariant": functools.partial(sk.matmul, config=sk.Config(batch_invariant=True)),
    "one slice": functools.partial(sk.matmul, config=sk.Config(slices=1)),
    "cluster": functools.partial(sk.matmul, config=sk.Config(reduction="cluster")),
    "workspace": functools.partial(sk.matmul, config=sk.Config(slices=32, reduction="workspace")),
    "partials": lambda x, w: sk.partials(x, w, slices=1)[0],
    "reduce": lambda x, w: sk.reduce(x[None]),
}


def update(product, x, w):
    def step(i, x):
        rows = product(lax.dynamic_slice_in_dim(x, ROWS * i, ROWS), w)
        return lax.dynamic_update_slice_in_dim(x, rows, ROWS * i, 0)

    x = lax.fori_loop(0, 4, step, x)
    return x.at[ROWS : 2 * ROWS].set(product(x[ROWS : 2 * ROWS], w))


PROGRAMS = {
    name: Program(functools.partial(update, product), (spec(4 * ROWS, K), spec(K, K)), donate_argnums=(0,))
    for name, product in PRODUCTS.items()
}


@pytest.fixture(scope="module")
def compiled():
    return compile_all(__file__, "PROGRAMS")


def updating_calls(text):
    """The lines of our custom calls that share a fusion with an update in place."""
    fusions = re.findall(r"kind=kCustom, calls=(%[\w.-]+)", text)
    bodies = [re.search(rf"^{re.escape(name)} \(.*?^}}", text, re.MULTILINE | re.DOTALL)[0] for name in fusions]
    return [
        line for body in bodies if "dynamic-update-slice(" in body for line in body.split("\n") if '"jax_splitk' in line
    ]


@pytest.mark.parametrize("name", ["default", "invariant"])
def test_a_result_that_may_overlap_has_room(compiled, name):
    assert compiled[name].calls == 2
    for call in updating_calls(compiled[name].text):
        assert int(re.search(r"u8\[(\d+)\]", call)[1]) >= ROWS * K * 4


@pytest.mark.parametrize("name", ["one slice", "cluster", "workspace", "partials", "reduce"])
def test_a_result_with_no_room_is_kept_apart(compiled, name):
    assert compiled[name].calls == 2
    assert not updating_calls(compiled[name].text)

"""Inputs that have broken other split-K GEMMs, and hard use, through the public functions with each reduction."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BF16,
    F16,
    F32,
    I8,
    KERNELS,
    ON_GPU,
    REDUCTIONS,
    assert_equal,
    integers,
    output_of,
    run,
    start_python,
    wide,
)

import jax_splitk as sk


@pytest.fixture(params=REDUCTIONS)
def gemm(request):
    """gemm with one reduction, no fallback, an f32 result by default, and `slices` as a keyword."""

    def function(*args, slices=None, preferred_element_type=F32, **keywords):
        config = sk.Config(slices=slices, reduction=request.param, fallback=False)
        return sk.gemm(*args, preferred_element_type=preferred_element_type, config=config, **keywords)

    return function


def ones(m, n, k, dtype=BF16, batch=()):
    return np.ones((*batch, m, k), dtype), np.ones((*batch, k, n), dtype)


def assert_all(result, value):
    assert result.size
    np.testing.assert_array_equal(wide(result), value)


@pytest.mark.parametrize("slices", [7, 8])
def test_slices_that_are_not_whole_tiles(gemm, slices):
    assert_all(run(functools.partial(gemm, slices=slices), *ones(4, 128, 12800)), 12800)


def test_more_slices_than_units(gemm):
    assert_all(run(functools.partial(gemm, slices=16), *ones(64, 64, 64, F32)), 64)
    assert_all(np.asarray(run(functools.partial(sk.partials, slices=16), *ones(64, 64, 64, F32))).sum(0), 64)


def test_partials_stay_in_the_accumulator_type(gemm):
    a, b = ones(4, 8, 512)
    a[:, 0], a[:, 256:] = 2, -1
    assert_all(run(functools.partial(gemm, slices=2, preferred_element_type=BF16), a, b), 1)


def test_no_overflow_before_scaling(gemm):
    a, b = ones(4, 8, 1024, F16)
    assert_all(run(functools.partial(gemm, alpha=1 / 1024, preferred_element_type=F16), a * 16, b * 16), 256)


def test_the_epilogue_is_applied_once(gemm):
    assert_all(run(functools.partial(gemm, c=1.0, alpha=2, beta=3, slices=4), *ones(4, 8, 1024)), 2051)


def test_a_zero_beta_hides_c(gemm):
    def both(a, b, c, beta):
        return jnp.stack([gemm(a, b, c, beta=0), gemm(a, b, c, beta=beta)])

    assert_all(run(both, *ones(4, 8, 2), np.full((4, 8), np.nan, F32), 0.0), 2)


@pytest.mark.parametrize("batch", [(65536,), (257, 257)])
def test_more_batch_entries_than_a_grid_axis(gemm, batch):
    a, b = ones(16, 16, 8, batch=batch)
    a[..., 0] = marks = np.arange(np.prod(batch)).reshape(*batch, 1) % 101
    result = np.asarray(run(gemm, a, b))
    assert (result == marks[..., None] + 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("trans_a", [False, True])
def test_an_operand_of_more_than_two_billion_elements(gemm, trans_a):
    m, k = 2048, 1048704

    def function(one):
        a = jnp.broadcast_to(jnp.where(jnp.arange(m) == m - 1, 2 * one, one)[:, None], (m, k))
        a = jax.lax.optimization_barrier(a.T if trans_a else a)
        return gemm(a, jnp.full((k, 8), one), trans_a=trans_a)

    result = np.asarray(run(function, np.ones((), BF16)))
    assert_all(result[:-1], k)
    assert_all(result[-1], 2 * k)


def test_unaligned_shapes(gemm):
    assert_all(run(gemm, *ones(256, 1152, 1076)), 1076)


def test_an_empty_sum(gemm):
    assert_all(run(gemm, *ones(4, 8, 0)), 0)


def test_replays_leave_nothing_behind(gemm):
    function = jax.jit(lambda b, steps: jnp.stack([gemm(jnp.full((4, 7168), t), b) for t in steps]))
    b = jnp.ones((7168, 384), BF16)
    for first in (1, 11, 21):
        steps = np.arange(first, first + 10)
        assert (wide(function(b, steps.astype(BF16))) == 7168 * steps[:, None, None]).all()


def test_operands_that_were_only_just_written(gemm):
    function = jax.jit(lambda t, two: gemm(jnp.full((16, 8192), t), jnp.full((8192, 256), two)))
    results = [function(np.array(t, BF16), np.array(2, BF16)) for t in range(20)]
    for t, result in enumerate(results):
        assert_all(result, 16384 * t)


def test_threads_with_other_work_in_flight(gemm):
    a, b = integers(8, 16384, dtype=BF16), integers(16384, 128, dtype=BF16)
    exact, b = wide(a) @ wide(b), jnp.asarray(b)
    noise = jax.jit(lambda x: jnp.sin(x).sum())

    def work(thread):
        x, busy = jnp.asarray(a * (thread + 1)).astype(BF16), jnp.ones(2**22 if ON_GPU else 2**12)
        return [(noise(busy), gemm(x, b, slices=thread % 2 * 4 or None))[1] for _ in range(50 if ON_GPU else 4)]

    with ThreadPoolExecutor(6) as pool:
        for thread, results in enumerate(pool.map(work, range(6))):
            assert_equal(results, [(thread + 1) * exact] * len(results))


def test_donated_buffers(gemm):
    a, b, c = (integers(256, 256, seed=seed) for seed in range(3))
    for donated in range(3):
        args = [jnp.array(x) for x in (a, b, c)]
        assert_equal(jax.jit(functools.partial(gemm, slices=2), donate_argnums=donated)(*args), a @ b + c)
        assert args[donated].is_deleted()


@pytest.mark.parametrize(("b_type", "precision"), [(BF16, None), (I8, None), (F32, "highest")])
def test_inf_and_nan_stay_in_their_rows(gemm, b_type, precision):
    a, b = (
        integers(9, 1001, dtype=F32 if b_type == F32 else BF16),
        abs(integers(1001, 37, dtype=b_type)) + b_type.type(1),
    )
    expected = wide(a) @ wide(b)
    a[2, -1], a[5, 0], expected[2], expected[5] = np.nan, -np.inf, np.nan, -np.inf
    assert_equal(run(functools.partial(gemm, precision=precision), a, b), expected)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_device(platform):
    devices = jax.devices(platform)
    if len(devices) < 2:
        pytest.skip("needs a second device")
    for device in devices:
        result = sk.gemm(*jax.device_put(ones(64, 128, 4096), device), preferred_element_type=F32, config=KERNELS)
        assert result.device == device
        assert_all(result, 4096)


@pytest.mark.gpu
@pytest.mark.parametrize("commands", ["", "FUSION,CUSTOM_CALL"], ids=["off", "on"])
def test_cuda_graphs(commands):
    code = """
        import jax, numpy as np, jax_splitk as sk
        from jax_splitk import _cuda
        from helpers import BF16, F32, REDUCTIONS, assert_equal, integers, wide

        configs = [sk.Config(reduction=reduction, fallback=False) for reduction in REDUCTIONS]
        function = jax.jit(lambda a, b: [sk.gemm(a + 1, b, preferred_element_type=F32, config=c) for c in configs])
        b, kept = integers(7168, 384, dtype=BF16), []
        for seed in range(10):
            a = integers(4, 7168, dtype=BF16, seed=seed)
            results = function(a, b)
            assert_equal(results, [(wide(a) + 1) @ wide(b)] * len(configs))
            kept += results * (seed % 3 == 0)  # Moves the next call's buffers, so that the graph is updated too.
        a, b = jax.device_put((a, b))
        before = _cuda.handled_calls()
        for _ in range(40):
            jax.block_until_ready(function(a, b))
        calls = (_cuda.handled_calls() - before) / len(configs)
        print("launched" if calls == 40 else "replayed" if calls < 10 else calls)
    """
    flags = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer={commands} --xla_gpu_graph_min_graph_size=1"
    )
    assert output_of(start_python(code, XLA_FLAGS=flags.strip())) == ["replayed" if commands else "launched"]

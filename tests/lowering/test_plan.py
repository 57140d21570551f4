"""plan, the fallback rule, and the size of the workspace."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import BF16, E4M3, F32, F64, I8, KERNELS, LONG, count_calls, lowered_for, spec

import jax_splitk as sk

A, B = spec(64, 2**20, dtype=BF16), spec(2**20, 64, dtype=BF16)


@pytest.mark.parametrize("device", ["H100", "A100", "cpu", None, jax.devices()[0]])
def test_a_plan_fits_the_workspace_that_is_set_aside(device):
    plan = sk.plan(spec(*B.shape, dtype=BF16), B, trans_a=True, device=device)
    assert plan.kernel != "xla"
    assert plan.slices > 1
    assert plan.reduction in ("cluster", "workspace")
    assert plan.swizzle in ("identity", "horizontal")
    assert f"{plan.slices} slices" in str(plan)
    assert plan.workspace_bytes <= int(re.search(r"(\d+)xui8", lowered_for("cuda", sk.gemm, A, B))[1]) < 2**28 // 10
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.slices = 1


def test_the_tile_is_in_the_callers_orientation():
    rows, columns = sk.plan(spec(8, LONG, dtype=BF16), spec(LONG, 4096, dtype=BF16), device="H100").tile
    assert rows < columns
    rows, columns = sk.plan(spec(4096, LONG, dtype=BF16), spec(LONG, 8, dtype=BF16), device="H100").tile
    assert rows > columns


def test_clusters():
    config = sk.Config(reduction="cluster", slices=4)
    plan = sk.plan(A, B, config=config, device="H100")
    assert (plan.slices, plan.reduction, plan.workspace_bytes) == (4, "cluster", 0)
    assert "tensor<0xui8>" in lowered_for("cuda", functools.partial(sk.gemm, config=config), A, B)
    for device in ("A100", "cpu"):
        with pytest.raises(ValueError, match="cluster"):
            sk.plan(A, B, config=config, device=device)


@pytest.mark.parametrize(("platform", "device"), [("cpu", "cpu"), ("cuda", "H100")])
@pytest.mark.parametrize(
    ("m", "n", "k", "ours"), [(16, 16, 2**18, True), (4096, 4096, 4096, False), (2**18, 64, 64, False)]
)
def test_plan_and_lowering_agree_on_the_fallback(platform, device, m, n, k, ours):
    a, b = spec(k, m), spec(k, n)
    plan = sk.plan(a, b, trans_a=True, device=device)
    lowered = lowered_for(platform, functools.partial(sk.gemm, trans_a=True), a, b)
    assert (plan.kernel != "xla") == ours == count_calls(lowered)
    assert plan.reason
    assert sk.plan(a, b, trans_a=True, config=KERNELS, device=device).kernel != "xla"


def test_the_fallback_is_the_program_that_jax_would_emit():
    def operations(function):
        return re.findall(r"stablehlo\.\w+.*?(?= loc)", lowered_for("tpu", function, A, B))

    assert operations(sk.matmul) == operations(sk.gemm) == operations(jnp.matmul) != []


def test_the_rule_applies_after_vmap():
    function = jax.vmap(sk.matmul, (0, None))
    assert count_calls(lowered_for("cuda", function, spec(2, 8, LONG), spec(LONG, 1024))) == 1
    assert count_calls(lowered_for("cuda", function, spec(4096, 8, LONG), spec(LONG, 1024))) == 0


def test_a_shared_operand_is_not_read_again_and_again():
    function = jax.vmap(sk.matmul, (None, 0))
    assert count_calls(lowered_for("cuda", function, spec(1024, LONG), spec(8, LONG, 4))) == 0
    assert count_calls(lowered_for("cuda", function, spec(4, LONG), spec(8, LONG, 1024))) == 1


def test_dequantising_is_left_to_xla_which_fuses_it():
    args = spec(8, LONG, dtype=BF16), spec(LONG, 1024, dtype=I8), spec(1024, dtype=BF16)
    assert count_calls(lowered_for("cuda", lambda x, w, s: sk.matmul(x, w.astype(BF16) * s), *args)) == 0
    assert count_calls(lowered_for("cuda", lambda x, w, s: sk.matmul(x.astype(F32) * 2, w.astype(F32)), *args)) == 0
    assert count_calls(lowered_for("cuda", lambda x, w, s: sk.matmul(x, w.astype(BF16)) * s, *args)) == 1


@pytest.mark.parametrize(
    ("n", "k", "dtype", "precision", "ours"),
    [
        (1024, 1024, BF16, None, True),
        (4096, 512, BF16, None, False),
        (64, 2048, BF16, None, False),
        (1023, 1024, F32, "highest", True),
        (16, 1024, F32, "highest", False),
        (1024, 2048, F32, None, True),
        (1023, 2048, F32, None, False),
    ],
)
def test_a_short_k_runs_here_only_where_there_is_enough_to_gain(n, k, dtype, precision, ours):
    plan = sk.plan(spec(8, k, dtype=dtype), spec(k, n, dtype=dtype), precision=precision, device="H100")
    assert (plan.kernel != "xla") == ours


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "precision", "ours"),
    [
        (21, 208, 4096, F64, None, False),
        (28, 194, 8192, F64, None, False),
        (16, 128, 6035, F64, None, True),
        (244, 18, 16384, F64, None, True),
        (96, 1001, 4096, F64, None, False),
        (183, 75, 4096, F32, "highest", False),
        (48, 128, 4096, F32, "highest", False),
        (14, 94, 6151, F32, "highest", True),
        (91, 136, 12288, F32, "highest", True),
        (228, 17, 4096, BF16, None, False),
        (224, 16, 4096, BF16, None, True),
    ],
)
def test_slow_operands_need_a_k_that_is_long_or_uneven(m, n, k, dtype, precision, ours):
    with jax.enable_x64():
        a, b = spec(k, m, dtype=dtype), spec(k, n, dtype=dtype)
        assert (sk.plan(a, b, trans_a=True, precision=precision, device="H100").kernel != "xla") == ours


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: sk.matmul(a, b.T, precision="highest"), [(289, 4096), (20, 4096)]),
        (lambda a: sk.matmul(a.T, a, precision="highest"), [(4096, 262)]),
        (lambda a, b: sk.matmul(a.mT, b, precision="highest"), [(32, 4096, 16), (32, 4096, 16)]),
    ],
    ids=["k_innermost", "gram", "batch"],
)
def test_a_short_k_at_highest_precision_still_runs_here_where_xla_is_slow(function, shapes):
    assert count_calls(lowered_for("cuda", function, *(spec(*shape) for shape in shapes))) == 1


@pytest.mark.parametrize(
    ("m", "n", "types", "keywords", "ours"),
    [
        (256, 256, (F32, F32), {}, True),
        (256, 256, (F32, F32), {"precision": "highest"}, False),
        (512, 512, (F32, F32), {}, False),
        (192, 320, (BF16, BF16), {}, True),
        (192, 304, (BF16, BF16), {}, False),
        (192, 303, (BF16, BF16), {}, True),
        (128, 1024, (BF16, I8), {}, True),
        (128, 1024, (BF16, I8), {"trans_b": True}, True),
        (128, 1024, (E4M3, E4M3), {"trans_b": True}, False),
        (32, 1024, (E4M3, E4M3), {"trans_b": True}, True),
        (52, 1344, (E4M3, E4M3), {}, False),
        (32, 1024, (E4M3, E4M3), {}, True),
        (80, 8192, (BF16, BF16), {}, True),
        (98, 5184, (BF16, BF16), {}, False),
        (128, 4096, (BF16, BF16), {}, True),
        (108, 9536, (BF16, I8), {}, True),
        (144, 8192, (BF16, BF16), {}, False),
        (64, 19520, (BF16, BF16), {}, True),
        (108, 19520, (BF16, BF16), {}, False),
    ],
)
def test_a_wide_output_runs_here_only_where_the_arithmetic_keeps_up(m, n, types, keywords, ours):
    b_shape = (n, LONG) if "trans_b" in keywords else (LONG, n)
    plan = sk.plan(spec(m, LONG, dtype=types[0]), spec(*b_shape, dtype=types[1]), device="H100", **keywords)
    assert (plan.kernel != "xla") == ours


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "ours"),
    [
        (4, 4096, 4096, I8, False),
        (16, 4096, 4096, I8, True),
        (4, 8192, 16384, I8, True),
        (1, 20480, 5120, BF16, False),
        (2, 20480, 5120, BF16, True),
    ],
)
def test_few_rows_by_weights_with_k_innermost(m, n, k, dtype, ours):
    plan = sk.plan(spec(m, k, dtype=BF16), spec(n, k, dtype=dtype), trans_b=True, device="H100")
    assert (plan.kernel != "xla") == ours

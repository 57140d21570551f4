"""Bad input raises at trace time, and the message names the value."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import BF16, I8, KERNELS, count_calls, lowered_for, spec

import jax_splitk as sk
from jax_splitk import _native

A, B, P = np.ones((5, 2000), "f"), np.ones((2000, 7), "f"), np.ones((3, 5, 7), "f")
INT16 = A.astype(np.int16)

BAD = [
    (ValueError, "slices .* 0", lambda: sk.Config(slices=0)),
    (ValueError, "slices .* -1", lambda: sk.partials(A, B, slices=-1)),
    (TypeError, "slices .* 2.5", lambda: sk.Config(slices=2.5)),
    (TypeError, "slices .* True", lambda: sk.Config(slices=True)),
    (TypeError, "slices .* None", lambda: sk.partials(A, B, slices=None)),
    (ValueError, "reduction .* 'atomic'", lambda: sk.Config(reduction="atomic")),
    (ValueError, "swizzle .* None", lambda: sk.Config(swizzle=None)),
    (TypeError, "fallback .* 'no'", lambda: sk.Config(fallback="no")),
    (TypeError, "config .* {'slices': 2}", lambda: sk.matmul(A, B, config={"slices": 2})),
    (TypeError, "config .* 4", lambda: sk.rewrite(abs, config=4)),
    (TypeError, "where .* 'all'", lambda: sk.rewrite(abs, where="all")),
    (TypeError, "device .* 1", lambda: sk.report(abs, device=1)),
    (TypeError, "fun .* 4", lambda: sk.report(4)),
    (TypeError, "contracting dimensions", lambda: sk.matmul(A, A)),
    (TypeError, "list", lambda: sk.matmul([[1.0]], A)),
    (TypeError, "a must .* list", lambda: sk.gemm([[1.0]], A)),
    (TypeError, "alpha .* NoneType", lambda: sk.gemm(A, B, alpha=None)),
    (TypeError, "trans_a .* 'T'", lambda: sk.gemm(A, B, trans_a="T")),
    (ValueError, r"K is 2000 in a but 7 in b.*trans_b=True", lambda: sk.gemm(A, B, trans_b=True)),
    (ValueError, r"b must .* \(2000,\)", lambda: sk.gemm(A, B[:, 0])),
    (ValueError, r"broadcast.*\(3, 5, 7\).*\(2, 5, 7\)", lambda: sk.gemm(P, P[:2], trans_b=True)),
    (ValueError, r"alpha .* \(5,\)", lambda: sk.gemm(A, B, alpha=A[:, 0])),
    (ValueError, r"beta .* \(7,\)", lambda: sk.gemm(A, B, P[0], beta=B[0])),
    (ValueError, r"bias .* \(5, 7\)", lambda: sk.gemm(A, B, bias=P[0])),
    (ValueError, r"c .* \(3, 5, 7\)", lambda: sk.gemm(A, B, P)),
    (ValueError, r"c .* \(7, 5\).* \(5, 7\)", lambda: sk.gemm(A, B, P[0], trans_out=True)),
    (TypeError, "alpha .* complex64", lambda: sk.gemm(A, B, alpha=1j)),
    (ValueError, "activation .* 'tanh'", lambda: sk.gemm(A, B, activation="tanh")),
    (ValueError, "activation .*relu", lambda: sk.reduce(P, activation=jax.nn.relu)),
    (ValueError, "fastish", lambda: sk.gemm(A, B, precision="fastish")),
    (ValueError, r"partials .* \(5, 7\)", lambda: sk.reduce(P[0])),
    (TypeError, "partials .* int16", lambda: sk.reduce(P.astype(np.int16))),
    (ValueError, "fallback=False.*int16", lambda: sk.matmul(INT16, B, config=KERNELS)),
    (ValueError, "slices=2.*int16", lambda: sk.gemm(INT16, B, config=sk.Config(slices=2))),
    (
        ValueError,
        "batch_invariant=True.*int16",
        lambda: sk.gemm(INT16, B, config=sk.Config(batch_invariant=True)),
    ),
    (ValueError, "partials.*int16", lambda: sk.partials(INT16, B, slices=2)),
    (ValueError, "BF16_BF16_F32_X3", lambda: sk.matmul(A, B, precision="BF16_BF16_F32_X3", config=KERNELS)),
    (ValueError, "17.* at most 16", lambda: sk.gemm(A, B, config=sk.Config(slices=17, reduction="cluster"))),
    (ValueError, "65536.*65535", lambda: sk.partials(A, B, slices=65536)),
    (ValueError, "70000.*65535", lambda: sk.reduce(np.ones((70000, 1, 1), "f"))),
    (ValueError, "H100", lambda: sk.plan(A, B, device="abacus")),
    (TypeError, "device .* 0", lambda: sk.plan(A, B, device=0)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: call())


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((1, 2_000_000_001), (2_000_000_001, 1), "K is 2000000001"),
        ((2_000_000_001, 1), (1, 1), "M is 2000000001"),
        ((50_000, 50_000, 1, 2), (50_000, 50_000, 2, 1), "the batch is 2500000000"),
        ((400_000, 1), (1, 400_000), "tiles is 2500000000"),
    ],
)
def test_limits(a, b, message):
    args = spec(*a, dtype=BF16), spec(*b, dtype=I8)
    for function in (functools.partial(sk.gemm, config=KERNELS), functools.partial(sk.partials, slices=1)):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(function, *args)
    assert count_calls(lowered_for("cuda", sk.gemm, *args)) == 0


def test_vmap_can_pass_a_limit():
    with pytest.raises(ValueError, match="M is 2500000000"):
        jax.eval_shape(jax.vmap(lambda a: sk.gemm(a, B, config=KERNELS)), spec(50_000, 50_000, 2000))


@pytest.mark.parametrize(
    ("platform", "config", "message"),
    [("cpu", sk.Config(reduction="cluster"), "cluster.*CPU"), ("tpu", KERNELS, "no back end for tpu")],
)
def test_what_depends_on_the_platform_raises_at_lowering(platform, config, message):
    with pytest.raises(ValueError, match=message):
        lowered_for(platform, functools.partial(sk.matmul, config=config), A, B)


def test_an_unusable_back_end_is_reported_only_when_needed(monkeypatch):
    def require(platform):
        raise RuntimeError(f"reinstall for {platform}")

    monkeypatch.setattr(_native, "require", require)
    with pytest.raises(RuntimeError, match="reinstall"):
        jax.jit(lambda a, b: sk.matmul(a, b, config=KERNELS)).lower(A, B)
    assert count_calls(jax.jit(lambda a, b: sk.matmul(b, a, config=None)).lower(B.T, B).as_text()) == 0
    assert count_calls(lowered_for("cuda", lambda a, b: sk.matmul(a, b, config=KERNELS), A, B)) == 1


def test_config_is_a_value():
    assert len({sk.Config(slices=np.int64(3)), sk.Config(slices=3), sk.Config()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        KERNELS.fallback = True

"""The examples, at sizes that are small but still use the kernels."""

import re

import jax
import numpy as np
import pytest
from helpers import import_nnx

from examples import decode_int8, ensemble, experts


def dots_on_kernels(capsys):
    return int(re.search(r"(\d+) of \d+ dots run on", capsys.readouterr().out)[1])


def on_gpu():
    """On a CPU, `x @ w` goes to XLA."""
    return jax.default_backend() == "gpu"


def test_health_insurance(capsys):
    pytest.importorskip("statsmodels")
    from examples import health_insurance

    differences = health_insurance.main()
    assert len(differences) == 5 and all(difference < 1e-9 for difference in differences.values())
    assert dots_on_kernels(capsys) >= 1


def test_train_mlp(capsys):
    import_nnx()
    pytest.importorskip("optax")
    from examples import train_mlp

    losses = train_mlp.main(rows=20_000, width=16, steps=20)
    assert losses[-1] < losses[0] / 2
    assert dots_on_kernels(capsys) == 4  # One weight gradient for each layer.


def test_decode_int8(capsys):
    assert decode_int8.main(tokens=4, width=128, hidden=16384, depth=2) < 1e-2
    assert (dots_on_kernels(capsys) >= 1) == on_gpu()


def test_ensemble(capsys):
    np.testing.assert_allclose(ensemble.main(members=3, rows=20_000, features=5), np.ones((3, 5)), atol=0.04)
    assert dots_on_kernels(capsys) == 2


def test_experts(capsys):
    differences = experts.main(tokens=512, width=64, hidden=32, experts=8, top=2)
    assert len(differences) == 6 and max(differences.values()) < 2e-2
    assert dots_on_kernels(capsys) >= 6  # Both products, and both derivatives of each.

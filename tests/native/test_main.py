"""`python -m jax_splitk`."""

import re
import subprocess
import sys

import jax
import pytest

import jax_splitk as sk
from jax_splitk import __main__ as command
from jax_splitk import _native


def test_the_command_reports_versions_and_passes():
    result = subprocess.run([sys.executable, "-m", "jax_splitk"], capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"jax {jax.__version__}," in result.stdout
    assert re.search(
        r"CPU kernels +loaded.*\nCUDA kernels +(loaded, built with CUDA \d+\.\d|not loaded)", result.stdout
    )
    assert re.search(rf"Device +\d+ x {re.escape(jax.devices()[0].device_kind)}\n", result.stdout)
    assert (result.stdout.count(" ok ("), "xla" in result.stdout.split("Device")[-1]) == (4, False)


@pytest.fixture
def one_check(monkeypatch, request):
    """Of a size that no other test has compiled."""
    size = len(request.node.name)
    monkeypatch.setattr(command, "_CHECKS", {"product": lambda: command._exact(jax.numpy.float32, size, 5)})


def test_a_wrong_number_fails(one_check, monkeypatch, capsys):
    matmul = sk.matmul
    monkeypatch.setattr(sk, "matmul", lambda *args, **keywords: matmul(*args, **keywords).at[0, 0].add(1))
    assert command.main() == 1
    assert re.search(r"FAILED. ArithmeticError: 1 of \d+ elements are wrong", capsys.readouterr().out)


def test_kernels_that_did_not_load_are_explained(one_check, monkeypatch, capsys):
    monkeypatch.setattr(_native, "_OBSTACLES", {"cpu": "The first reason.", "cuda": "The second reason."})
    assert command.main() == 1
    assert re.search(r"not loaded. The first.*not loaded. The second.*FAILED.*reason", capsys.readouterr().out, re.S)


def test_a_back_end_that_does_not_start_is_explained(monkeypatch, capsys):
    def fail():
        raise RuntimeError("no plugin")

    monkeypatch.setattr(jax, "local_devices", fail)
    assert command.main() == 1
    assert "JAX could not start. RuntimeError: no plugin" in capsys.readouterr().out

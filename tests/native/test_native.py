"""Loading the compiled modules: what is registered, and what a user is told when a platform cannot work."""

import copy
import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import jax
import jaxlib
import pytest

from jax_splitk import _native, _planner

TARGETS = {f"jax_splitk_{kind}_v1" for kind in ("gemm", "partials", "reduce")} | {"jax_splitk_gemm_v2"}


def cuda_module(driver):
    return SimpleNamespace(
        RUNTIME_VERSION=13000, driver_version=lambda: driver, handlers=lambda: dict.fromkeys(TARGETS)
    )


@pytest.fixture
def load(monkeypatch):
    """Runs _native afresh beside a stand-in for the CUDA module. Returns it, and the targets it gave each platform."""

    def load(cuda, jaxlib_version=jaxlib.__version__):
        registered = {}
        monkeypatch.setitem(sys.modules, "jax_splitk._cuda", cuda)
        monkeypatch.setattr(jaxlib, "__version__", jaxlib_version)
        monkeypatch.setattr(
            jax.ffi, "register_ffi_target", lambda name, _, platform: registered.setdefault(platform, set()).add(name)
        )
        module = importlib.util.module_from_spec(_native.__spec__)
        _native.__spec__.loader.exec_module(module)
        return module, registered

    return load


@pytest.mark.parametrize("driver", [0, 13000, 13020, 14000])
def test_cuda_is_allowed_with_a_recent_driver_or_none(load, driver):
    native, registered = load(cuda_module(driver))
    assert registered == {"cpu": TARGETS, "CUDA": TARGETS}
    native.require("cpu")
    native.require("cuda")


def test_an_old_driver_is_named(load):
    native, _ = load(cuda_module(12080))
    native.require("cpu")
    with pytest.raises(RuntimeError, match=r"CUDA 13.*only CUDA 12\.8.*Update the driver"):
        native.require("cuda")


def test_a_cpu_only_build_says_how_to_get_the_gpu(load):
    native, registered = load(None)
    assert registered == {"cpu": TARGETS}
    native.require("cpu")
    with pytest.raises(RuntimeError, match="without JAX_SPLITK_CPU_ONLY"):
        native.require("cuda")


def test_a_cuda_module_that_fails_to_load_is_reported(load, monkeypatch):
    def fail(name):
        raise ImportError("undefined symbol: cuExample")

    monkeypatch.setattr(importlib, "import_module", fail)
    native, registered = load(None)
    assert registered == {"cpu": TARGETS}
    with pytest.raises(RuntimeError, match="undefined symbol: cuExample"):
        native.require("cuda")


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_an_older_jaxlib_gets_no_handler(load, platform):
    native, registered = load(cuda_module(13000), jaxlib_version="0.9.11.dev20260101")
    assert not registered
    with pytest.raises(RuntimeError, match=rf"jaxlib {_planner.JAXLIB_VERSION} and later, but jaxlib 0\.9\.11"):
        native.require(platform)


def test_importing_starts_no_back_end():
    # JAX refuses this setting once a back end has started.
    program = "import jax, jax_splitk; jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "3", result.stderr


def test_devices_are_described():
    assert not _native.describe(jax.devices("cpu")[0]).gpu
    default = _native.describe(jax.devices()[0])
    assert default.gpu == (default.multiprocessors > 0) == (jax.default_backend() == "gpu")


def test_a_plan_is_a_value():
    plan = _planner.Plan()
    other = copy.copy(plan)
    other.slices, other.swizzle = 7, "horizontal"
    assert plan.slices == 1
    assert "swizzle='horizontal', slices=7" in repr(other)
    with pytest.raises(ValueError, match='kernel is "tensor"; it must be one of cpu, wgmma'):
        other.kernel = "tensor"

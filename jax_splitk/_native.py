"""Loads the compiled modules, and registers the handlers that are safe to register.

Importing this starts no JAX back end and creates no CUDA context. A platform that cannot work is not an error until
something needs it, so the rest of JAX keeps working.
"""

import functools
import importlib
import re
from types import ModuleType

import jax
import jaxlib

from jax_splitk import _cpu, _planner


def require(platform: str) -> None:
    """Raises a RuntimeError that says what to do, unless custom calls for "cpu" or "cuda" can be emitted.

    A machine with no NVIDIA driver may still lower for CUDA, to export a program.
    """
    if platform not in _OBSTACLES:
        raise ValueError(f'platform must be "cpu" or "cuda", got {platform!r}')
    obstacle = _OBSTACLES[platform] or (_driver_obstacle() if platform == "cuda" else None)
    if obstacle:
        raise RuntimeError(obstacle)


def describe(device: jax.Device) -> _planner.Device:
    """What the planner needs to know of a device."""
    if device.platform == "cpu":
        return _planner.device_named("cpu")
    if "cuda" not in device.client.platform_version.lower():
        raise ValueError(f"jax_splitk has no back end for {device!r}")
    require("cuda")
    assert _cuda is not None
    # Another process's device has no ordinal here. JAX runs one program on like devices, so a local one stands in.
    if device.process_index != device.client.process_index():
        device = device.client.local_devices()[0]
    description: _planner.Device = _cuda.device(device.local_hardware_id)
    return description


def cuda_versions() -> str:
    """Those of the CUDA module's runtime and of the driver, in words. Empty if there is no such module."""
    if _cuda is None:
        return ""
    driver = _cuda.driver_version()
    found = f"the driver supports CUDA {_dotted(driver)}" if driver else "there is no NVIDIA driver"
    return f"built with CUDA {_dotted(_cuda.RUNTIME_VERSION)}; {found}"


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _jaxlib_obstacle() -> str | None:
    # XLA refuses a handler built with newer headers when its back end starts, and takes all of JAX down with it.
    if _release(jaxlib.__version__) >= _release(_planner.JAXLIB_VERSION):
        return None
    return (
        f"jax_splitk was built for jaxlib {_planner.JAXLIB_VERSION} and later, but jaxlib {jaxlib.__version__} is "
        f'installed. Run `pip install "jax>={_planner.JAXLIB_VERSION}"`, or build jax_splitk again with this jaxlib.'
    )


def _load_cuda() -> tuple[ModuleType | None, str | None]:
    """The CUDA module, or else why there is none."""
    try:
        return importlib.import_module("jax_splitk._cuda"), None
    except ModuleNotFoundError:
        return None, (
            "This build of jax_splitk is for CPUs only. To use a GPU, install it again on Linux without "
            "JAX_SPLITK_CPU_ONLY, with `pip install --force-reinstall --no-deps --no-cache-dir`."
        )
    except ImportError as error:
        return None, f"jax_splitk's CUDA module failed to load ({error}). Build jax_splitk again on this machine."


@functools.cache
def _driver_obstacle() -> str | None:
    """Asked late, so that a program that never uses a GPU never loads the driver."""
    if _cuda is None:
        return None
    # Versions are 1000 * major + 10 * minor, and a driver runs every runtime of its major version.
    driver, needed = _cuda.driver_version(), _cuda.RUNTIME_VERSION // 1000
    if driver == 0 or driver // 1000 >= needed:
        return None
    return (
        f"jax_splitk was built with CUDA {needed}, but the NVIDIA driver supports only CUDA {_dotted(driver)}. "
        "Update the driver, or build jax_splitk again with CUDACXX set to an older nvcc "
        "(12.5 is the oldest that will do)."
    )


def _register(module: ModuleType, platform: str) -> None:
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform=platform)


_cuda, _cuda_obstacle = _load_cuda()
_OBSTACLES = {"cpu": _jaxlib_obstacle(), "cuda": _jaxlib_obstacle() or _cuda_obstacle}

if not _OBSTACLES["cpu"]:
    _register(_cpu, "cpu")
if _cuda is not None and not _OBSTACLES["cuda"]:
    _register(_cuda, "CUDA")

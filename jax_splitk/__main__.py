"""`python -m jax_splitk` prints what a bug report needs, and exits with 1 if the kernels fail on JAX's device."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

import jax_splitk as sk
from jax_splitk import _native, _planner

_SETTINGS = ("JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES")
_K = 8229  # Long enough to split, and a multiple of no tile.


def _environment() -> Iterator[tuple[str, str]]:
    installed = {re.sub("[-.]", "_", x.name or ""): x.version for x in importlib.metadata.distributions()}
    plugins = [f"{name} {version}" for name, version in installed.items() if re.fullmatch(r"jax_cuda\d+_plugin", name)]
    yield "jax_splitk", f"{installed.get('jax_splitk', 'not installed')}, in {os.path.dirname(sk.__file__)}"
    yield "JAX", f"jax {jax.__version__}, jaxlib {jaxlib.__version__}, {', '.join(plugins) or 'no CUDA plugin'}"
    yield "Python", f"{platform.python_version()}, NumPy {np.__version__}, on {platform.platform()}"
    yield from ((name, os.environ[name]) for name in _SETTINGS if name in os.environ)
    yield "CPU kernels", _kernels("cpu", f"built for jaxlib {_planner.JAXLIB_VERSION} and later")
    yield "CUDA kernels", _kernels("cuda", _native.cuda_versions())


def _kernels(name: str, details: str) -> str:
    try:
        _native.require(name)
    except RuntimeError as obstacle:
        return f"not loaded. {obstacle}"
    return f"loaded, {details}"


def _exact(dtype: type, m: int, n: int) -> str:
    """Every type holds small integers, and their sums are exact in any order."""
    a, b = (np.random.default_rng(0).integers(-3, 4, shape) for shape in ((m, _K), (_K, n)))
    operands, config = (jnp.asarray(a, dtype), jnp.asarray(b, dtype)), sk.Config(fallback=False)
    _expect(sk.matmul(*operands, preferred_element_type=jnp.float32, config=config), a @ b)
    return str(sk.plan(*operands, preferred_element_type=jnp.float32, config=config))


def _invariant() -> str:
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((33, _K), (_K, 64)))
    layer = jax.jit(sk.rewrite(lambda x, w: jax.nn.softmax(x @ w / 64), sk.Config(batch_invariant=True)))
    _expect(layer(x[7:8], w), np.asarray(layer(x, w))[7:8])
    return "a row has the same bits alone and among 33"


def _expect(actual: jax.Array, expected: np.ndarray) -> None:
    if wrong := np.count_nonzero(np.asarray(actual) != expected):
        raise ArithmeticError(f"{wrong} of {expected.size} elements are wrong")


_CHECKS: dict[str, Callable[[], str]] = {
    "bf16 product": lambda: _exact(jnp.bfloat16, 16, 128),
    "f32 product": lambda: _exact(jnp.float32, 37, 37),
    "int8 product": lambda: _exact(jnp.int8, 8, 64),
    "rewrite": _invariant,
}


def _passes(device: jax.Device) -> bool:
    passed = True
    for name, check in _CHECKS.items():
        try:
            with jax.default_device(device):
                _show(f"  {name}", f"ok ({check()})")
        except Exception as error:  # Whatever it is, the report is to hold it.
            _show(f"  {name}", f"FAILED. {type(error).__name__}: {error}")
            passed = False
    return passed


def _show(name: str, value: str) -> None:
    print(f"{name:<15} {value}", flush=True)  # The next step may take the process down.


def main() -> int:
    for name, value in _environment():
        _show(name, value)
    try:
        devices = jax.local_devices()
    except Exception as error:  # JAX raises several kinds, depending on which plugin is missing.
        _show("Device", f"JAX could not start. {type(error).__name__}: {error}")
        return 1
    passed = True
    for kind in dict.fromkeys(device.device_kind for device in devices):
        alike = [device for device in devices if device.device_kind == kind]
        _show("Device", f"{len(alike)} x {kind}")
        passed &= _passes(alike[0])
    print("The self-check passed." if passed else "The self-check FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The program to be debugged may hold the GPU.
    sys.exit(main())

"""Runs the CUDA kernels' own source on the CPU, with the interface of `jax_splitk._cuda`'s direct launches.

README.md says what is checked. A fault in a kernel is a RuntimeError that names the thread and the source lines.
"""

import ctypes
import dataclasses
import functools
import mmap
import os
import platform
import shlex
import shutil
import subprocess
import sys
import weakref
import zlib
from pathlib import Path

import jax

import jax_splitk
from jax_splitk import _planner

ROOT = Path(__file__).resolve().parents[2]
SEED = int(os.environ.get("JAX_SPLITK_EMULATOR_SEED", "0"))
TILES = os.environ.get("JAX_SPLITK_EMULATOR_TILES")
AVAILABLE = (sys.platform, platform.machine()) == ("linux", "x86_64") and all(
    map(shutil.which, ("g++", "make", "flock"))
)

# Of one length, so that one can replace the other in a serialised program.
_PREFIX, _EMULATED_PREFIX = b"jax_splitk_", b"e%d_splitk_"


def runs(plan):
    return "wgmma" not in plan.kernel


class Buffer:
    """Global memory of exactly this size, full of NaN. It lies far from any other, so an overrun reaches none."""

    _GAP = 1 << 24

    def __init__(self, library, size):
        self._size, self._pages = size, mmap.mmap(-1, size + self._GAP, mmap.MAP_PRIVATE)
        # Aligned as cudaMalloc promises, and no better.
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + 256
        self.fill(0xFF)
        library.Map(self.address, size)
        weakref.finalize(self, library.Unmap, self.address)

    def upload(self, host):
        ctypes.memmove(self.address, host, self._size)

    def download(self, host):
        ctypes.memmove(host, self.address, self._size)

    def fill(self, byte):
        ctypes.memset(self.address, byte, self._size)


class Gpu:
    """It builds itself into build/emulator on first use, and each tile when that is first launched."""

    def __init__(self, name, arch):
        self.name, self.arch = name, arch

    @functools.cached_property
    def library(self):
        build = ROOT / "build" / "emulator"
        build.mkdir(parents=True, exist_ok=True)
        make = ["env", "MAKEFLAGS=", "flock", str(build / "lock"), "make", "-s", f"-j{os.cpu_count()}", "-C", str(ROOT)]
        make += ["-f", "tests/emulator/Makefile", "CXX=g++", f"BUILD={build}", f"ARCH={self.arch}"]
        make += [f"XLA_INCLUDE={jax.ffi.include_dir()}"]
        built = subprocess.run(make, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if built.returncode:
            raise RuntimeError(f"the emulator failed to compile:\n{built.stdout}")

        out = build / f"sm_{self.arch}"
        library = ctypes.CDLL(str(out / "host.so"))
        pointer, size, text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
        for name, result, *arguments in [
            ("SetBuild", None, text, text),
            ("SizeOfCallAndPlan", size),
            ("Seed", None, ctypes.c_uint64),
            ("Map", None, pointer, size),
            ("Unmap", None, pointer),
            ("LaunchCall", text, pointer, pointer, pointer, ctypes.c_int64, pointer),
            ("LaunchWithFault", text, ctypes.c_int, pointer, pointer),
            ("TargetName", text, size),
            ("Handler", pointer, size),
        ]:
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        if library.SizeOfCallAndPlan() != _planner.CALL_AND_PLAN_BYTES:
            raise RuntimeError("jax_splitk._planner was built from other sources than the emulator: build it again")
        library.SetBuild(shlex.join(make).encode(), bytes(out))
        return library

    def device(self, ordinal=0):
        return _planner.device_named(self.name)

    def Buffer(self, size):
        return Buffer(self.library, size)

    def launch(self, call, plan, workspace, workspace_bytes):
        """Without a plan, takes the planner's best among those that it runs."""
        refused = ctypes.c_bool()
        self.library.Seed(SEED << 32 | zlib.crc32(repr(plan).encode()))
        addresses = _planner.address_of(call), plan and _planner.address_of(plan)
        if error := self.library.LaunchCall(*addresses, workspace, workspace_bytes, ctypes.byref(refused)):
            raise ValueError(error.decode()) if refused else RuntimeError(f"{error.decode()}\n{plan}")

    @functools.cached_property
    def _registered_prefix(self):
        prefix, target = _EMULATED_PREFIX % self.arch, 0
        while name := self.library.TargetName(target):
            handler = jax.ffi.pycapsule(self.library.Handler(target))
            jax.ffi.register_ffi_target(name.replace(_PREFIX, prefix).decode(), handler, platform="cpu")
            target += 1
        return prefix

    def jit(self, function):
        """`function`, lowered for CUDA. Its products run on the emulator, and all else on XLA's CPU back end.

        Raises an AssertionError if no product of it takes a kernel.
        """

        def run(*args, **kwargs):
            checks = jax_splitk.export_safety_checks()
            exported = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(*args, **kwargs)
            assert f"custom_call @{_PREFIX.decode()}" in exported.mlir_module(), "every product is left to XLA"
            module = exported.mlir_module_serialized.replace(_PREFIX, self._registered_prefix)
            self.library.Seed(SEED)
            with jax.default_device(jax.devices("cpu")[0]):
                on_cpu = dataclasses.replace(exported, platforms=("cpu",), mlir_module_serialized=module)
                return jax.block_until_ready(on_cpu.call(*args, **kwargs))

        return run


H100, A100 = Gpu("H100", 90), Gpu("A100", 80)

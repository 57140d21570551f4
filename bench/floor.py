"""The least time that a product could take on an H100: that of its memory traffic, or of its arithmetic if more."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bench.shapes import Shape

BYTES_PER_MICROSECOND = 3e6
_TARGET = "bench_read_operands"


def build_reader(architecture: str = "native") -> Callable[..., Any] | None:
    """Compiles floor.cu into a function that reads its one or two operands. None if there is no nvcc."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        print("There is no nvcc on the PATH, so the floor is left out.", file=sys.stderr)
        return None
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "floor.so")
        options = f"-std=c++17 -O3 -w -arch={architecture} --shared -Xcompiler -fPIC".split()
        source = Path(__file__).with_suffix(".cu")
        subprocess.run([nvcc, *options, "-I", jax.ffi.include_dir(), "-o", library, source], check=True)
        handler = ctypes.CDLL(str(library)).ReadOperands
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="CUDA")
    return jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((1,), "uint32"))


def floor_time(shape: Shape, read_time: float) -> float:
    """In microseconds, given the measured time to read the operands. A Gram matrix has half the arithmetic."""
    if shape.precision == "highest" or shape.a == "f64":
        flops_per_microsecond = 60e6
    elif "f32" in (shape.a, shape.b):
        flops_per_microsecond = 395e6
    else:
        flops_per_microsecond = 790e6
    return max(
        read_time + shape.result_bytes / BYTES_PER_MICROSECOND,
        shape.flops / (1 + shape.symmetric) / flops_per_microsecond,
    )

"""Compiles programs for a GPU, to read what XLA makes of them: for the GPU that is there, or else for an H100.

Without a GPU it needs a CUDA build of jax_splitk and JAX's CUDA plugin, installed or in the folder that
`CUDA_PLUGIN_DIR` names. Tests skip where it cannot run, or fail if `JAX_SPLITK_REQUIRE_GPU_COMPILER` is 1.
"""

import dataclasses
import importlib.machinery
import importlib.util
import json
import os
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import pytest
from helpers import ON_GPU, output_of, start_python
from jax.experimental import topologies

# The fields of XLA's GpuDeviceInfoProto, for an H100 SXM.
H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": (1 << 31) - 1,
    "block_dim_limit_y": (1 << 16) - 1,
    "block_dim_limit_z": (1 << 16) - 1,
}


@dataclasses.dataclass(frozen=True)
class Program:
    """A function, the pytrees of `jax.ShapeDtypeStruct` to compile it for, and the arguments that it may overwrite."""

    function: Callable
    specs: tuple
    donate_argnums: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Compiled:
    text: str  # The optimised HLO.
    temporary_bytes: int
    aliased_bytes: int  # Of the results that are written over donated arguments.

    @property
    def calls(self):
        return self.text.count('custom_call_target="jax_splitk')

    @property
    def instructions(self):
        """The type and operation of each, without the names and sources by which equal programs differ."""
        return sorted(re.findall(r"^ *(?:ROOT )?%\S+ = (.+? [a-z-]+)\(", self.text, re.MULTILINE))


def compile_all(path, name):
    """Compiles the `Program`s of the dictionary `name` in the file `path`, and returns a `Compiled` for each key.

    They are compiled in one new process, because a plugin and XLA's flags take effect only when JAX starts.
    """
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_gpu_autotune_level=0"]
    environment = {}
    plugins = os.environ.get("CUDA_PLUGIN_DIR", "")
    if not ON_GPU:
        _skip_unless_possible(plugins)
        environment = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
        toolkit = Path(plugins, "nvidia", "cu13")  # Where NVIDIA's wheels put ptxas and libdevice.
        if (toolkit / "bin" / "ptxas").exists():
            flags.append(f"--xla_gpu_cuda_data_dir={toolkit}")
    code = "import sys; sys.path += sys.argv[3:]; import gpu_compiler; gpu_compiler.main(*sys.argv[1:3])"
    process = start_python(code, path, name, *[plugins] * (not ON_GPU), XLA_FLAGS=" ".join(flags), **environment)
    return {key: Compiled(*fields) for key, fields in json.loads(*output_of(process)).items()}


def _skip_unless_possible(plugins):
    find = importlib.machinery.PathFinder.find_spec
    if importlib.util.find_spec("jax_splitk._cuda") is None:
        missing = "a CUDA build of jax_splitk"
    elif not any(find(f"jax_cuda{major}_plugin", [*sys.path, plugins]) for major in (12, 13)):
        missing = "JAX's CUDA plugin"
    else:
        return
    stop = pytest.fail if os.environ.get("JAX_SPLITK_REQUIRE_GPU_COMPILER") == "1" else pytest.skip
    stop(f"needs a GPU, or {missing}")


def _device():
    if ON_GPU:
        return jax.devices()[0]
    fields = " ".join(f"{field}: {value}" for field, value in H100.items())
    target = f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {{ {fields} }}'
    return topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target).devices[0]


def main(path, name):
    """The new process's part of `compile_all`."""
    sharding = jax.sharding.SingleDeviceSharding(_device())
    results = {}
    for key, program in runpy.run_path(path)[name].items():
        print("Compiling", key, file=sys.stderr)
        specs = jax.tree.map(lambda x: x.update(sharding=sharding), program.specs)
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in jax.tree.leaves(specs))):
            compiled = jax.jit(program.function, donate_argnums=program.donate_argnums).lower(*specs).compile()
        memory = compiled.memory_analysis()
        results[key] = compiled.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes
    print(json.dumps(results))

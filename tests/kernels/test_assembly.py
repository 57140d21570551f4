"""What ptxas made of the kernels. It needs a CUDA build, but no GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest


@pytest.mark.slow
def test_no_copy_has_an_illegal_descriptor():
    """A descriptor is a pair of registers, and so starts at an even one. ptx/copy.cuh says when it does not."""
    module = pytest.importorskip("jax_splitk._cuda")
    tools = Path(pytest.importorskip("nvidia.cu13").__path__[0], "bin")
    if not (tools / "cuobjdump").exists():
        pytest.skip("needs the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm")
    command = [tools / "cuobjdump", "--dump-sass", "--gpu-architecture", "sm_90a", module.__file__]
    listing = subprocess.check_output(command, env=os.environ | {"NVDISASM_PATH": str(tools)}, text=True)
    if "sm_90a" not in listing:
        pytest.skip("needs a build for Hopper")
    registers = {int(number) for number in re.findall(r"LDGSTS[^;]*desc\[UR(\d+)\]", listing)}
    assert registers
    assert not [number for number in registers if number % 2]

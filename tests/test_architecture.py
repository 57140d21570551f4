"""Includes and imports point one way. docs/design.md has the map."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEVICE = ("layout/", "cuda/params.h", "cuda/kernels.h", "cuda/ptx/", "cuda/pipeline/", "cuda/output/")
# What the files under each path may include, besides each other. The longest match applies.
INCLUDES = {
    "layout/": (),
    "call/": ("layout/",),
    "planner/": ("layout/",),
    "cpu/": ("layout/",),
    "cpu/handler": ("layout/", "call/", "planner/", "cpu/"),
    "cuda/": DEVICE,
    "cuda/ptx/": (),
    "cuda/mma/": DEVICE,
    "cuda/wgmma/": (*DEVICE, "cuda/mma/"),
    "cuda/qr/": DEVICE,
    "cuda/qr/launch": ("layout/", "cuda/qr/params.h", "cuda/host/runtime"),
    "cuda/qr/handler": ("layout/", "call/", "cuda/qr/launch", "cuda/host/runtime"),
    "cuda/host/": ("layout/", "cuda/params.h", "cuda/kernels.h", "cuda/ptx/sync"),
    "cuda/host/handler": ("layout/", "call/", "planner/", "cuda/host/"),
    "cuda/host/direct": ("layout/", "call/", "cuda/host/"),
    "python/": ("layout/", "call/", "planner/", "cpu/handler", "cuda/host/", "cuda/qr/handler"),
}
LAYERS = ("_product", "_lowering", "_rules", "_rewrite")


def sources(folder, pattern):
    files = {path.relative_to(ROOT / folder).as_posix(): path.read_text() for path in (ROOT / folder).rglob(pattern)}
    assert files
    return files


def test_includes_point_one_way():
    wrong = []
    for name, text in sources("ffi", "*.*").items():
        rule = max((path for path in INCLUDES if name.startswith(path)), key=len)
        own = () if rule == "cuda/" else (rule,)
        included = re.findall(r'#include "ffi/(.*)"', text)
        wrong += [(name, other) for other in included if not other.startswith((*own, *INCLUDES[rule]))]
    assert not wrong


def test_only_ptx_holds_assembly():
    assert {Path(name).parent.name for name, text in sources("ffi", "*.*").items() if re.search(r"\basm\b", text)} == {
        "ptx"
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    above = {*LAYERS[LAYERS.index(layer) + 1 :], "_dots", "_gemm", "_gram", "_plan"}
    for name, text in sources(f"jax_splitk/{layer}", "*.py").items():
        assert not above & set(re.findall(r"from jax_splitk(?:\.| import )(\w+)", text)), name


def test_only_the_public_api_of_jax_is_used():
    assert not [
        name
        for name, text in sources("jax_splitk", "*.py").items()
        if re.search(r"import.*\b_src|jax\._src\b.* import", text)
    ]

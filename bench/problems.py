"""Shapes as the planner sees them, and random shapes of the kinds that the library is for."""

import math
import random

from bench.shapes import DTYPE_NAMES, Shape
from jax_splitk import Config, _planner
from jax_splitk._lowering.workspace import workspace_bytes

PLAN_FIELDS = (
    *("kernel", "swap", "tile_rows", "tile_cols", "mirror", "slices", "runs", "cluster", "workspace"),
    *("workspace_bytes", "warp_rows", "warp_cols", "k_warps", "stage_k", "stages", "multicast", "tma"),
)


def call_of(shape: Shape, addresses: tuple[int, int, int] = (0, 0, 0), batch_invariant: bool = False) -> _planner.Call:
    """The custom call for a shape, with the addresses of a, b and the result."""

    def array(stored: tuple[tuple[int, ...], str], axes: tuple[int, int], letter: str, address: int) -> _planner.Array:
        dims, dtype = stored
        labels = [4] * (len(dims) - 2) + list(axes[::-1] if letter == "T" else axes)
        return _planner.Array(DTYPE_NAMES[dtype], dims, labels, address)

    result = (shape.batch,) * (shape.batch > 1) + (shape.m, shape.n)
    return _planner.Call(
        "gemm",
        a=array(shape.stored[0], (0, 2), shape.layout[0], addresses[0]),
        b=array(shape.stored[-1], (2, 1), shape.layout[1], addresses[1]),
        out=array((result, shape.out), (0, 1), "N", addresses[2]),
        highest=shape.precision == "highest",
        symmetric=shape.symmetric,
        batch_invariant=batch_invariant,
    )


def workspace_bytes_of(shape: Shape) -> int:
    """What XLA would set aside."""
    sizes = {"batch": shape.batch, "m": shape.m, "n": shape.n, "k": shape.k}
    accumulator = 8 if shape.a == "f64" else 4
    return int(workspace_bytes(**sizes, accumulator_bytes=accumulator, operand_bytes=shape.nbytes, config=Config()))


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Operands of 1 MB to 300 MB."""
    rng = random.Random(seed)

    def size(least: float, most: float, multiple: int = 1) -> int:
        return max(1, round(math.exp(rng.uniform(math.log(least), math.log(most))) / multiple)) * multiple

    def draw(name: str) -> Shape:
        group = rng.choice(["decode", "decode", "gradient", "gradient", "uneven", "uneven", "precise", "gram", "mixed"])
        batch = 1 if rng.random() < 0.8 else size(2, 200)
        precision = "default"
        if group in ("decode", "mixed"):
            m, n, k = (
                rng.choice([size(1, 32), size(8, 256, 8), size(1, 1024)]),
                size(64, 16384, 64),
                size(512, 32768, 256),
            )
            layout = rng.choice(["NN", "NN", "NT"])
            pairs = [("bf16", "i8"), ("bf16", "f8"), ("f8", "f8"), ("i8", "i8"), ("bf16", "f32"), ("f32", "bf16")]
            a, b = rng.choice(pairs if group == "mixed" else [("bf16", "bf16")] * 4 + [("f32", "f32")])
        else:
            multiple = 8 if group == "gradient" else rng.choice([1, 1, 4])
            least = 96 if group == "gradient" and rng.random() < 0.3 else max(2, multiple)  # Several tiles each way.
            most = 1024 if group in ("gradient", "uneven") else 200
            m, n = (size(least, most, multiple) for _ in range(2))
            k = size(2048, 8e6, 1024 if group == "gradient" else rng.choice([1, 1000]))
            layout = rng.choice(["TN", "TN", "TN", "NT", "NN"])
            a = b = rng.choice({"precise": ["f32", "f64"], "gram": ["bf16", "f32", "f64"]}.get(group, ["bf16", "f32"]))
            if a == "f32" and (group == "precise" or (group == "gram" and rng.random() < 0.5)):
                precision = "highest"
            if group == "gram":
                n, b, layout = m, "=a", layout.replace("NN", "TN")
        out = "i32" if a == b == "i8" else "f32" if "f32" in (a, b) else "f64" if a == "f64" else "bf16"
        return Shape(group, name, batch, m, n, k, layout, a, b, out, precision)

    shapes: list[Shape] = []
    while len(shapes) < count:
        shape = draw(f"random_{seed}_{len(shapes)}")
        if 1e6 < shape.nbytes < 300e6 and shape.flops < 4e10:
            shapes.append(shape)
    return shapes

"""Shapes that nobody chose. This module needs neither JAX nor PyTorch."""

import dataclasses
import math
import random

from bench.shapes import ITEM_BYTES, Shape

GROUPS = ("gram", "precise", "uneven", "gradient", "decode", "mixed")
_FAST = [("bf16", "default"), ("f32", "default")]
_PRECISE = [("f32", "highest"), ("f64", "default")]


class _Dice(random.Random):
    def size(self, least: float, most: float, multiple: int = 1) -> int:
        """Uniform on a log scale."""
        return max(1, round(least * (most / least) ** self.random() / multiple)) * multiple


def draw_shapes(seed: int, each: int = 8) -> list[Shape]:
    """`each` shapes of every group, whose operands step from 2 MB to 300 MB on a log scale."""
    dice = _Dice(seed)
    return [
        (_layer if group in ("decode", "mixed") else _tall)(dice, group, 2e6 * 150 ** ((step + dice.random()) / each))
        for group in GROUPS
        for step in range(each)
    ]


def draw_unusual_shapes(seed: int, count: int) -> list[Shape]:
    """What `draw_shapes` leaves out: batches, vectors, wider outputs, larger operands and the other pairs of types."""
    dice = _Dice(seed)
    shapes: list[Shape] = []
    while len(shapes) < count:
        batch = dice.choice([1, dice.size(2, 200)])
        a = b = dice.choice(["bf16", "bf16", "f32"])
        match kind := dice.choice(["layer", "layer", "types", "tall", "tall", "wide", "vectors"]):
            case "layer" | "types":
                m = dice.choice([1, dice.size(1, 32), dice.size(8, 256, 8), dice.size(1, 1024)])
                n, k, layout = dice.size(32, 16384, 32), dice.size(1024, 32768, 256), dice.choice(["NN", "NN", "NT"])
                if kind == "types":
                    a, b = dice.choice([("i8", "i8"), ("bf16", "f32"), ("f32", "bf16"), ("bf16", "i8")])
            case "tall" | "wide":
                least, most, multiple = (
                    (64, 1024, dice.choice([8, 64])) if kind == "wide" else (2, 1024, dice.choice([1, 16]))
                )
                m, n = dice.size(least, most, multiple), dice.size(least, most / 2, multiple)
                k, layout = (
                    dice.size(4096, 8e6, dice.choice([1, 1000, 1024, 1024])),
                    dice.choice(["TN", "TN", "NT", "NN"]),
                )
                a = b = "f64" if max(m, n) < 128 and dice.random() < 0.2 else a
            case _:
                batch, m, n, k = dice.size(100, 20000), 1, dice.size(8, 256, 8), dice.size(256, 4096, 64)
                layout = dice.choice(["NN", "NT"])
        out = "i32" if a == b == "i8" else max(a, b, key=ITEM_BYTES.__getitem__)
        precision = "highest" if out == "f32" and min(m, n) == 1 else "default"
        shape = _named(kind, batch, m, n, k, layout, a, b, out, precision)
        if 1e6 < shape.nbytes < 600e6 and shape.flops < 6e10 and batch * m * n < 2**21:
            shapes.append(shape)
    return shapes


def draw_loaded_shapes(seed: int, count: int) -> list[Shape]:
    """Gram matrices of 10 MB to 300 MB and up to 128 columns, for the fused kernel."""
    dice = _Dice(seed)
    shapes = []
    for _ in range(count):
        (dtype, precision), n = dice.choice(_FAST + _PRECISE), dice.size(6, 128, dice.choice([1, 1, 8]))
        k, out = dice.size(10e6, 300e6) // (n * ITEM_BYTES[dtype]), "f64" if dtype == "f64" else "f32"
        shape = _named("loaded", 1, n, n, k, "TN", dtype, "=a", out, precision)
        shapes.append(dataclasses.replace(shape, load=dice.choice(["s", "w", "sw", "y", "wy"])))
    return shapes


def _layer(dice: _Dice, group: str, nbytes: float) -> Shape:
    """Up to 128 tokens by a matrix of weights."""
    a, b = ("bf16", "bf16") if group == "decode" else dice.choice([("bf16", "i8"), ("bf16", "f8"), ("f8", "f8")])
    side = math.sqrt(nbytes / ITEM_BYTES[b])
    k = max(dice.size(side / 2, side * 4, 256), 1024)
    n = 64 * math.ceil(side * side / k / 64)
    return _named(group, 1, dice.size(1, 128), n, k, dice.choice(["NN", "NT"]), a, b, "bf16", "default")


def _tall(dice: _Dice, group: str, nbytes: float) -> Shape:
    """Widths up to 330, which only `gradient` aligns."""
    dtype, precision = dice.choice({"gram": _FAST + _PRECISE, "precise": _PRECISE}.get(group, _FAST))
    gram, aligned = group == "gram", group == "gradient"
    widths = [dice.size(16, 330, 16) if aligned else dice.size(4, 330) for _ in range(1 if gram else 2)]
    k = max(int(nbytes / sum(widths) / ITEM_BYTES[dtype]), 4096)
    k -= k % 256 if aligned else 0
    layout = dice.choice(["TN", "TN", "NT", "TN" if gram else "NN"])
    out = "f64" if dtype == "f64" else "f32"
    return _named(group, 1, widths[0], widths[-1], k, layout, dtype, "=a" if gram else dtype, out, precision)


def _named(
    group: str, batch: int, m: int, n: int, k: int, layout: str, a: str, b: str, out: str, precision: str
) -> Shape:
    sizes = "x".join(map(str, [batch] * (batch > 1) + [m, n, k]))
    types = a + "h" * (precision == "highest") + ("" if b in (a, "=a") else f"_{b}")
    return Shape(group, f"{sizes}_{layout}_{types}", batch, m, n, k, layout, a, b, out, precision)

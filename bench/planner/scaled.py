"""Products with block-scaled weights, for the sweeps. This module does not need PyTorch.

Such a shape's `b` is the type that its weights stand for, and its `load` is their `Format`, as text.
"""

import dataclasses
import math
import random

import jax.numpy as jnp
import numpy as np

from bench.shapes import DTYPE_NAMES, Shape

GROUP = "scaled"
_DISTINCT_ROWS = 128  # The weights repeat them, so that they are quick to make and to check.
_NIBBLES = ("int4", "uint4", "float4_e2m1fn")


@dataclasses.dataclass(frozen=True)
class Format:
    """Unsigned codes have zero points of their own type."""

    codes: str
    scales: str
    block_n: int
    block_k: int

    @classmethod
    def of(cls, shape: Shape) -> "Format":
        codes, scales, block_n, block_k = shape.load.split()
        return cls(codes, scales, int(block_n), int(block_k))

    def __str__(self) -> str:
        return " ".join(map(str, dataclasses.astuple(self)))


def draw_scaled_shapes(seed: int, count: int) -> list[Shape]:
    """Up to 256 tokens by 8 to 256 million weights."""
    dice, shapes = random.Random(seed), []
    for _ in range(count):
        dtype = dice.choice(["bf16", "bf16", "f16"])
        own, group = DTYPE_NAMES[dtype], dice.choice([32, 64, 128, 128])
        formats = [
            *(Format(codes, own, 1, group) for codes in ("int4", "int4", "uint4", "int8")),
            Format("int4", "float32", 1, group),
            Format("uint4", own, group, 1),  # The gradient for the activations.
            Format("float4_e2m1fn", "float8_e8m0fnu", 1, 32),
            Format("float4_e2m1fn", "float8_e4m3fn", 1, 16),
            Format("float8_e4m3fn", "float32", 128, 128),
        ]
        weights = 8e6 * 32 ** dice.random()
        m, k = round(256 ** dice.random() ** 1.5), 256 * round(math.sqrt(weights) / 512 * 8 ** dice.random())
        n, layout = _DISTINCT_ROWS * math.ceil(weights / k / _DISTINCT_ROWS), dice.choice(["NT", "NT", "NN"])
        shapes.append(Shape(GROUP, "", 1, m, n, k, layout, dtype, dtype, dtype, load=str(dice.choice(formats))))
    return shapes


def arrays_of(shape: Shape) -> dict[str, tuple[tuple[int, ...], str]]:
    """The dimensions and NumPy's type name of the codes and their tables, as they are stored."""
    form, order = Format.of(shape), 1 if shape.layout[1] == "T" else -1
    blocks = (shape.n // form.block_n, shape.k // form.block_k)[::order]
    arrays = {"b": ((shape.n, shape.k)[::order], form.codes), "scales": (blocks, form.scales)}
    return arrays | ({"zeros": (blocks, form.codes)} if form.codes.startswith("u") else {})


def nbytes_of(shape: Shape) -> int:
    """Of the operands."""
    sizes = [
        math.prod(dims) * (0.5 if t in _NIBBLES else jnp.dtype(t).itemsize) for dims, t in arrays_of(shape).values()
    ]
    return int(sum(sizes)) + 2 * shape.m * shape.k


def random_operands(shape: Shape) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each array's bytes, and the product."""
    rng, form = np.random.default_rng(0), Format.of(shape)
    blocks = _DISTINCT_ROWS // form.block_n, shape.k // form.block_k
    low = 0 if form.codes.startswith("u") else -4
    values = {
        "b": rng.integers(low, low + 9, (_DISTINCT_ROWS, shape.k)).astype(np.float32),
        "scales": np.exp2(rng.integers(-6, -2, blocks)).astype(np.float32),
        "zeros": rng.integers(0, 9 if low == 0 else 1, blocks).astype(np.float32),
    }
    scales, zeros = (values[name].repeat(form.block_n, 0).repeat(form.block_k, 1) for name in ("scales", "zeros"))
    x = rng.integers(-4, 5, (shape.m, shape.k)).astype(np.float32)
    repeats = shape.n // _DISTINCT_ROWS

    stored = {"a": x.astype(jnp.dtype(DTYPE_NAMES[shape.a])).view(np.uint8).reshape(-1)}
    for name, (_, dtype) in arrays_of(shape).items():
        whole = np.tile(values[name].astype(jnp.dtype(dtype)), (repeats, 1))
        data = (whole if shape.layout[1] == "T" else whole.T).reshape(-1).copy().view(np.uint8)
        stored[name] = data[::2] & 15 | data[1::2] << 4 if dtype in _NIBBLES else data
    return stored, np.tile(x @ ((values["b"] - zeros) * scales).T, repeats)

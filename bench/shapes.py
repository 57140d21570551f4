"""The named products that the benchmarks time. This module needs neither JAX nor PyTorch."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SHAPES_FILE = Path(__file__).with_name("shapes.csv")

# The table's short type names, with the name that NumPy, JAX and PyTorch share, and the size in bytes.
DTYPE_NAMES = {
    "i8": "int8",
    "f8": "float8_e4m3fn",
    "f16": "float16",
    "bf16": "bfloat16",
    "i32": "int32",
    "f32": "float32",
    "f64": "float64",
}
ITEM_BYTES = {"i8": 1, "f8": 1, "f16": 2, "bf16": 2, "i32": 4, "f32": 4, "f64": 8}


@dataclass(frozen=True)
class Shape:
    """`batch` products of [m, k] with [k, n].

    `layout` has a letter for each operand: N is stored as written, and T transposed. A `b` of "=a" passes one array
    twice. `shared` names an operand that has no batch axis; the other is then mapped with `vmap`. Only the planner's
    sweeps use `load`, a letter for each thing that a Gram matrix takes in: a shift, weights, y as its last column.
    """

    group: str
    name: str
    batch: int
    m: int
    n: int
    k: int
    layout: str
    a: str
    b: str
    out: str
    precision: str = "default"
    shared: str = ""
    load: str = ""

    def __str__(self) -> str:
        sizes = [self.batch] * (self.batch > 1) + [self.m, self.n, self.k]
        types = self.a if self.b in (self.a, "=a") else f"{self.a} x {self.b}"
        highest = " highest" if self.precision == "highest" else ""
        return f"{' x '.join(map(str, sizes))} {self.layout} {types}{highest}"

    @property
    def symmetric(self) -> bool:
        return self.b == "=a"

    @property
    def stored(self) -> list[tuple[tuple[int, ...], str]]:
        """The dimensions and short type name of each distinct operand."""

        def operand(name: str, matrix: tuple[int, int], letter: str, dtype: str) -> tuple[tuple[int, ...], str]:
            batch = (self.batch,) if self.batch > 1 and self.shared != name else ()
            return batch + (matrix[::-1] if letter == "T" else matrix), dtype

        a = operand("a", (self.m, self.k), self.layout[0], self.a)
        return [a] if self.symmetric else [a, operand("b", (self.k, self.n), self.layout[1], self.b)]

    @property
    def nbytes(self) -> int:
        """Of the operands."""
        return sum(math.prod(dims) * ITEM_BYTES[dtype] for dims, dtype in self.stored)

    @property
    def result_bytes(self) -> int:
        return self.batch * self.m * self.n * ITEM_BYTES[self.out]

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


def read_shapes(path: Path = SHAPES_FILE, only: Sequence[str] | None = None) -> list[Shape]:
    """The table's shapes, or those whose group or name is in `only`."""
    with path.open(newline="") as file:
        _, *records = csv.reader(file)
    shapes = [
        Shape(group, name, int(batch), int(m), int(n), int(k), *rest) for group, name, batch, m, n, k, *rest in records
    ]
    if not only:
        return shapes
    if unknown := set(only) - {word for shape in shapes for word in (shape.group, shape.name)}:
        raise ValueError(f"{path.name} has no group or shape named {', '.join(sorted(unknown))}")
    return [shape for shape in shapes if shape.group in only or shape.name in only]

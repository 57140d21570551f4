"""Shapes as the planner sees them."""

from bench.shapes import DTYPE_NAMES, Shape
from jax_splitk import Config, _planner
from jax_splitk._lowering.workspace import workspace_bytes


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

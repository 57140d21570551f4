"""Shapes as the planner sees them."""

from collections.abc import Mapping

from bench.planner import scaled
from bench.shapes import DTYPE_NAMES, Shape
from jax_splitk import Config, _planner
from jax_splitk._lowering.workspace import workspace_bytes

M, N, K, BATCH = 0, 1, 2, 4


def arrays_of(shape: Shape) -> dict[str, tuple[tuple[int, ...], str]]:
    """The dimensions and short type name of each distinct array that the call reads."""
    arrays = dict(zip("ab", shape.stored, strict=False))
    if "y" in shape.load:
        arrays |= {"a": ((shape.k, shape.m - 1), shape.a), "y": ((shape.k, 1), shape.a)}
    vectors = {"s": ((shape.m,), shape.out), "w": ((shape.k,), shape.out)}
    return arrays | {letter: vectors[letter] for letter in "sw" if letter in shape.load}


def call_of(shape: Shape, addresses: Mapping[str, int] | None = None) -> _planner.Call:
    """The custom call for a shape, with the addresses of its arrays and of "out"."""
    if shape.group == scaled.GROUP:
        return _scaled_call_of(shape, addresses)
    arrays = arrays_of(shape) | {"out": ((shape.batch,) * (shape.batch > 1) + (shape.m, shape.n), shape.out)}

    def array(name: str, *axes: int, letter: str = "N") -> _planner.Array:
        dims, dtype = arrays[name]
        labels = [BATCH] * (len(dims) - len(axes)) + list(axes[::-1] if letter == "T" else axes)
        return _planner.Array(DTYPE_NAMES[dtype], dims, labels, addresses[name] if addresses else 0)

    def load(rows: int) -> _planner.Load:
        blocks = [array("y", K, rows)] if "y" in arrays else []
        shift = array("s", rows) if "s" in arrays else None
        return _planner.Load(
            DTYPE_NAMES[shape.a], blocks, shift, array("w", K) if "w" in arrays and rows == M else None
        )

    return _planner.Call(
        "gemm",
        a=array("a", M, K, letter=shape.layout[0]),
        b=array("a" if shape.symmetric else "b", K, N, letter=shape.layout[1]),
        out=array("out", M, N),
        a_load=load(M) if shape.load else None,
        b_load=load(N) if shape.load else None,
        highest=shape.precision == "highest",
        symmetric=shape.symmetric,
    )


def _scaled_call_of(shape: Shape, addresses: Mapping[str, int] | None) -> _planner.Call:
    form, dtype = scaled.Format.of(shape), DTYPE_NAMES[shape.a]
    described = scaled.arrays_of(shape) | {"a": ((shape.m, shape.k), dtype), "out": ((shape.m, shape.n), dtype)}
    of_weights, axes = (N, K) if shape.layout[1] == "T" else (K, N), {"a": (M, K), "out": (M, N)}
    arrays = {
        name: _planner.Array(stored, dims, axes.get(name, of_weights), addresses[name] if addresses else 0)
        for name, (dims, stored) in described.items()
    }
    load = _planner.Load(dtype, scales=arrays["scales"], zeros=arrays.get("zeros"), block=(form.block_n, form.block_k))
    return _planner.Call("gemm", a=arrays["a"], b=arrays["b"], out=arrays["out"], b_load=load)


def nbytes_of(shape: Shape) -> int:
    """Of the operands."""
    return scaled.nbytes_of(shape) if shape.group == scaled.GROUP else shape.nbytes


def workspace_bytes_of(shape: Shape) -> int:
    """What XLA would set aside."""
    sizes = {"batch": shape.batch, "m": shape.m, "n": shape.n, "k": shape.k}
    accumulator = 8 if shape.a == "f64" else 4
    return int(workspace_bytes(**sizes, accumulator_bytes=accumulator, operand_bytes=nbytes_of(shape), config=Config()))

"""How an operand is made, and so whether a custom call would have XLA write out what it could fuse into its own dot.

This is the only place that judges a history. A jaxpr and an MLIR module are both read through `Value`, which only
translates. Every walk is bounded, so a program costs time in proportion to its number of products.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp

REACH = 64  # The most values that one walk visits.
SLICES_IN_PLACE = jax.__version_info__ >= (0, 11, 2)  # XLA hands a custom call a contiguous slice where it lies.
_LONG_SUM = 256  # XLA may compute a shorter sum inside the loop of whatever reads it.

Operation = Literal[
    "argument",  # Of a function whose caller is unknown. The inputs are values that it might be.
    "stored",  # XLA fuses it into nothing, as with a loop or a custom call.
    "constant",  # The detail is its value, if it is one floating-point number.
    "same",  # Its input under another name.
    "view",  # Its input, which a product may not read in its place.
    "reshape",
    "transpose",  # The detail is the permutation.
    "convert",  # The detail is the dtype that it starts from, if a kernel reads that.
    "slice",  # With no stride, at a constant offset.
    "gather",  # At offsets that are computed.
    "move",  # Any other rearrangement.
    "sum",  # A dot or a reduction. The detail is its number of terms.
    "arithmetic",  # And whatever is unknown, since XLA may fuse it.
]


@dataclasses.dataclass(frozen=True)
class Origin:
    """The operation that made a value."""

    name: Operation
    inputs: tuple["Value", ...] = ()
    detail: Any = None


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation that a kernel might do as it loads. An input is repeated along the axes that it lacks or has as 1.

    Attributes:
        name: "round" converts f32 to a 16-bit float, and "complex" a real float to a complex one.
        axes: For each input, the result's axis that each of its own becomes. Without them, they keep their places.
        axis: Of a concatenation.
        dtype: Of the inputs, if it is not the result's.
    """

    name: Literal["multiply", "divide", "subtract", "concatenate", "broadcast", "conjugate", "round", "complex"]
    inputs: tuple["Value", ...]
    axes: tuple[tuple[int, ...], ...] = ()
    axis: int = 0
    dtype: Any = None


def conversion(value: "Value", before: Any, after: Any) -> Step | None:
    """The step that converts `value`, if there is one."""
    if before == jnp.float32 and after in (jnp.float16, jnp.bfloat16):
        return Step("round", (value,), dtype=before)
    if (before, after) in ((jnp.float32, jnp.complex64), (jnp.float32, jnp.complex128), (jnp.float64, jnp.complex128)):
        return Step("complex", (value,), dtype=before)
    return None


def outer_product(inputs: tuple["Value", ...], batch: Iterable[Sequence[int]]) -> Step:
    """A `dot_general` that sums nothing, as `einsum` makes them. `batch` has the batch axes of each input."""
    axes, later = [], 0
    for value, shared in zip(inputs, map(list, batch), strict=True):
        order = shared + [-1] * later + [axis for axis in range(len(value.shape)) if axis not in shared]
        axes.append(tuple(map(order.index, range(len(value.shape)))))
        later = len(order) - len(shared)
    return Step("multiply", inputs, tuple(axes))


class Value(Protocol):
    """An array in a program. Two that stand for the same array are equal."""

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None is a symbolic size."""

    @property
    def scope(self) -> object:
        """Equal for the values of one call of one function."""

    def origin(self) -> Origin: ...

    def step(self) -> Step | None: ...

    def users(self) -> Iterable["Value | None"]:
        """What is made from it. None stands for a use that needs it in memory, such as the program's result."""


class Making(enum.Flag):
    """The work between the arrays that are in memory anyway and an operand."""

    STORED = 0
    AFTER_A_SUM = enum.auto()  # Work that the kernel of a sum can do, to write the operand in place of its own result.
    GATHERED = enum.auto()
    MOVED = enum.auto()
    TRANSPOSED = enum.auto()
    COMPUTED = enum.auto()


def making_of(operand: Value, other: Value) -> Making | None:
    """What it takes to put `operand` in memory for a product with `other`. None if that is up to an unknown caller."""
    making, size = Making.STORED, _count(operand)
    # Smaller values cost little, and only those of the operand's size can lend it their buffer.
    origins: dict[Value, Origin] = {}
    queue, seen = [operand], {operand}
    for value in itertools.islice(queue, REACH):
        origin = origins[value] = value.origin()
        if not making and is_needed_in_memory(value):
            return making
        if not making and origin.name == "argument":
            return _guess(origin.inputs, other)
        if origin.name not in ("argument", "stored", "constant") and not _is_written_sum(value, origin):
            making |= _work_of(value, origin)
            queue += [x for x in dict.fromkeys(origin.inputs) if x not in seen and _count(x) >= size]
            seen.update(origin.inputs)
    if making and _replaces_a_sum(operand, other, origins):
        return Making.AFTER_A_SUM
    return making if len(queue) <= REACH else making | Making.MOVED


def without_unit_axes(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    return tuple(size for size in shape if size != 1)


def _count(value: Value) -> int:
    return math.prod(1024 if size is None else size for size in value.shape)


def _guess(candidates: Iterable[Value], other: Value) -> Making | None:
    """What is no better than any of them."""
    guess = None
    for making in filter(None, (making_of(candidate, other) for candidate in candidates)):
        if making != Making.AFTER_A_SUM:
            return Making.TRANSPOSED | Making.COMPUTED
        guess = making
    return guess


def _work_of(value: Value, origin: Origin) -> Making:
    match origin.name:
        case "same" | "view" | "reshape":
            return Making.STORED
        case "transpose":
            before = origin.inputs[0].shape
            order = [axis for axis in origin.detail if before[axis] != 1]
            return Making.STORED if order == sorted(order) else Making.TRANSPOSED
        case "slice":
            in_place = SLICES_IN_PLACE and _is_contiguous(value.shape, origin.inputs[0].shape)
            return Making.STORED if in_place else Making.MOVED
        case "gather":
            return Making.GATHERED
        case "move":
            return Making.MOVED
    return Making.COMPUTED


def _is_contiguous(part: tuple[int | None, ...], whole: tuple[int | None, ...]) -> bool:
    part = (1,) * (len(whole) - len(part)) + part
    first = next((axis for axis, size in enumerate(part) if size != 1), len(part))
    return None not in whole and part[first + 1 :] == whole[first + 1 :]


def _is_written_sum(value: Value, origin: Origin) -> bool:
    """Whether it comes from a kernel of its own: a long sum, or a product of two matrices."""
    if origin.name != "sum" or origin.detail <= 1:
        return False
    return bool(origin.detail >= _LONG_SUM or _count(value) * origin.detail > max(map(_count, origin.inputs)))


def is_needed_in_memory(value: Value) -> bool:
    """Another dot does not count, because XLA computes an operand again inside each."""
    names = [value]
    for name in itertools.islice(names, REACH):
        for user in itertools.islice(name.users(), REACH):
            if user is None:
                return True
            if user.origin().name in ("same", "view", "reshape"):
                names.append(user)
    return False


def _replaces_a_sum(operand: Value, other: Value, origins: dict[Value, Origin]) -> bool:
    """Whether the kernel of some sum can write the operand in place of its own result, which nothing else reads."""
    sums = {x for x, origin in origins.items() if _is_written_sum(x, origin) and _count(x) == _count(operand)}
    if not sums:
        return False
    shared = {x for x in origins if x != operand and (x == other or any(user not in origins for user in x.users()))}
    stack = list(shared - sums)
    while stack:
        earlier = (origins.keys() & origins[stack.pop()].inputs) - shared
        shared |= earlier
        stack += earlier - sums
    return not sums <= shared

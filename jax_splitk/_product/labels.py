"""What the primitive computes, written as an einsum with an epilogue.

Every axis of every array has a one-character label. `vmap` adds a label, a transposed operand or a backward product
only reorders labels, and nothing is reshaped until the product is lowered.
"""

import dataclasses
import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_splitk._config import Config
from jax_splitk._product.history import Making

T = TypeVar("T")
Size = Any  # An int, or a symbolic dimension.
DimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]

SLICE = "s"  # The label of the slice axis: in the result of `partials`, and summed by `reduce`.
EPILOGUE_ROLES = ("alpha", "beta", "c", "bias")
GATE = "gate"  # Another product's result, which multiplies this one's last of all. Only `rewrite` makes one.
LATER_ROLES = (*EPILOGUE_ROLES, GATE)
GROUP_ROLES = GROUP_SIZES, GROUP_OFFSET = "group_sizes", "group_offset"


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[Size, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class Load:
    """A factor that a kernel makes as it reads: `((concatenate(blocks) - shift) * weights).astype(dtype)`.

    Its arrays are operands of the product, and their roles are their names in version 2 of the custom call. Each is
    broadcast along the labels that it lacks. The shift and the weights may be absent.

    Attributes:
        factor: "a" or "b", which is also the role of the first block.
        dtype: The real type that it is multiplied as. The factor is complex if its blocks are.
        joined: The label along which several blocks lie side by side.
        widths: Their sizes along it.
        conjugate: The factor is the conjugate of all this.
        divides: The weights are the reciprocals of the array in their role.
    """

    factor: str
    dtype: np.dtype
    joined: str = ""
    widths: tuple[int, ...] = ()
    conjugate: bool = False
    divides: bool = False

    @property
    def blocks(self) -> tuple[str, ...]:
        return self.factor, *(f"{self.factor}.{index}" for index in range(1, len(self.widths)))

    @property
    def shift(self) -> str:
        return f"{self.factor}_shift"

    @property
    def weights(self) -> str:
        return f"{self.factor}_weights"


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A factor that is stored as codes, and stands for `((codes - zeros) * scales).astype(dtype)`.

    The scales and the zeros, which may be absent, are its tables. They are operands of the product with some of the
    factor's labels, and are the same all along the others.

    Attributes:
        factor: "a" or "b", which is also the role of the codes.
        steps: Each label along which one entry of a table serves a block of several codes, and the block's size. The
            last block may be short.
    """

    factor: str
    steps: tuple[tuple[str, int], ...]
    dtype: np.dtype

    @property
    def scales(self) -> str:
        return f"{self.factor}_scales"

    @property
    def zeros(self) -> str:
        return f"{self.factor}_zeros"


class Ragged(NamedTuple):
    """An axis that is cut into consecutive groups by the operand GROUP_SIZES.

    One factor or the result holds some of the groups, from the operand GROUP_OFFSET on if there is one. The other two
    have the cut axis, and every other label of the sizes and the offset. A row that no held group owns is zero. The
    epilogue is at most a bias for each group, and a scaled factor is the one that holds the groups.

    Attributes:
        cut: The label of the axis.
        group: The label of the groups, which is never among those that are summed.
        held: How many are held. The sizes may be of more.
    """

    cut: str
    group: str
    held: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product:
    """`activation(alpha * sum(a * b) + beta * c + bias)`, the primitive's one parameter.

    Attributes:
        kind: "gemm"; "partials", which keeps the slices apart; or "reduce", which has no `b`.
        inputs: The role and labels of each operand, of which a and b come first. An absent alpha or beta is 1. An
            epilogue operand is broadcast along the labels of `out` that it lacks.
        out: The labels of the result.
        summed: The labels that are summed over, slowest first.
        preferred: The type that the sum is asked for in, as `preferred_element_type` of `lax.dot_general`.
        dtype: The type of the result.
        precision: As `lax.dot_general` stores it.
        slices: The size of the slice axis of "partials".
        sharding: Of the result, where the mesh has explicit axes.
        makings: The role of each factor whose history `rewrite` has seen, and what it takes to put it in memory.
        loads: Only lowering makes a product that has any, so no other rule of the primitive meets one. Their arrays
            come last in `inputs`.
        bounds_sizes: XLA too must take sizes that are out of range as the kernels do, which costs it a launch. One of
            JAX's own ragged products promises nothing for those.
        group: If not 0, `rewrite` has put it next to products with the same number, which may share a call with it.
        written: For an epilogue that `rewrite` has folded, the program's own steps, each with the type that it is done
            in: "cast", the role of an operand, or "activation". The first is the cast of the sum. Outside a kernel they
            are done as written, so that XLA, derivatives and checkpoints get the program that they had.
    """

    kind: Literal["gemm", "partials", "reduce"] = "gemm"
    inputs: tuple[tuple[str, str], ...]
    out: str
    summed: str
    preferred: np.dtype
    dtype: np.dtype
    weak_type: bool = False
    precision: Any = None
    activation: str | None = None
    slices: int = 0
    config: Config
    sharding: NamedSharding | None = None
    makings: tuple[tuple[str, Making], ...] = ()
    loads: tuple[Load, ...] = ()
    scaling: Scaling | None = None
    ragged: Ragged | None = None
    bounds_sizes: bool = False
    group: int = 0
    written: tuple[tuple[str, np.dtype], ...] = ()

    def __str__(self) -> str:
        factors = ",".join(self.labels[role] for role in self.factors)
        others = [f"{role}[{labels}]" for role, labels in self.inputs if role not in self.factors]
        return " ".join([self.kind, f"{factors}->{self.out}", *others, *filter(None, [self.activation])])

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.inputs)

    @property
    def factors(self) -> tuple[str, ...]:
        return ("a",) if self.kind == "reduce" else ("a", "b")

    @property
    def has_epilogue(self) -> bool:
        return self.activation is not None or any(role in LATER_ROLES for role, _ in self.inputs)

    @property
    def joined(self) -> str:
        return "".join(load.joined for load in self.loads)

    @property
    def tables(self) -> list[str]:
        """The roles of the scales and of any zeros."""
        scaling = self.scaling
        return [role for role in (scaling.scales, scaling.zeros) if role in self.labels] if scaling else []

    @property
    def coded(self) -> list[str]:
        """The roles of the codes and of their tables."""
        return [self.scaling.factor, *self.tables] if self.scaling else []

    @property
    def grouped(self) -> str:
        """The labels along which the groups' sizes or offset vary."""
        return drop(union(*(self.labels.get(x, "") for x in GROUP_ROLES)), self.ragged.group) if self.ragged else ""

    @property
    def is_dense(self) -> bool:
        return self.scaling is None and self.ragged is None

    @property
    def twins(self) -> list[tuple[str, str]]:
        """The pairs of roles that are one array where the two factors are one but for their weights."""
        return [(role, "b" + role[1:]) for role in self.roles_of("a") if role != "a_weights"]

    @property
    def natural(self) -> str:
        """The labels of `out` that a factor has, in the order in which `lax.dot_general` returns them."""
        a, b = self.labels["a"], self.labels["b"]
        return keep(self.out, keep(a, b)) + drop(a, b) + drop(b, a)

    @property
    def dimension_numbers(self) -> DimensionNumbers:
        a, b = self.labels["a"], self.labels["b"]
        batch = keep(self.out, keep(a, b))
        return (positions(a, self.summed), positions(b, self.summed)), (positions(a, batch), positions(b, batch))

    def load(self, factor: str) -> Load | None:
        return next((load for load in self.loads if load.factor == factor), None)

    def blocks(self, factor: str) -> tuple[str, ...]:
        load = self.load(factor)
        return load.blocks if load else (factor,)

    def roles_of(self, factor: str) -> list[str]:
        """Of all the arrays that make a factor."""
        load = self.load(factor)
        return [role for role in (*load.blocks, load.shift, load.weights) if role in self.labels] if load else [factor]

    def counted(self, role: str) -> str:
        """The labels along which an operand has a size of its own: a table counts blocks, and the sizes all groups."""
        if self.scaling and role in self.tables:
            return keep(self.labels[role], dict(self.scaling.steps))
        return self.ragged.group if self.ragged and role == GROUP_SIZES else ""

    def fresh_label(self) -> str:
        return next(fresh_labels("".join(self.labels.values()) + self.out))

    def by_role(self, values: Iterable[T]) -> dict[str, T]:
        return dict(zip(self.labels, values, strict=True))

    def sizes(self, operands: Mapping[str, Shaped]) -> dict[str, Size]:
        sizes = {SLICE: self.slices} if self.kind == "partials" else {}
        for role, labels in self.inputs:
            counted = self.counted(role)
            sizes.update(pair for pair in zip(labels, operands[role].shape, strict=True) if pair[0] not in counted)
        if self.ragged:
            sizes[self.ragged.group] = self.ragged.held
        return sizes | {load.joined: sum(load.widths) for load in self.loads if load.joined}

    def shape(self, operands: Mapping[str, Shaped]) -> tuple[Size, ...]:
        return tuple(map(self.sizes(operands).__getitem__, self.out))

    def replace(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, **changes)

    def with_input(self, role: str, labels: str) -> "Product":
        """With one more operand, which comes last, or with other labels for one that it has."""
        return self.replace(inputs=tuple((self.labels | {role: labels}).items()))

    def with_result(self, out: str) -> "Product":
        """The same product with the result's axes reordered, or some of them gone."""
        return self.replace(out=out, sharding=relabel(self.sharding, self.out, out))

    def bare(self, dtype: np.dtype, *, keeping: Sequence[str] = ()) -> "Product":
        """The sum alone, or with some epilogue operands, in `dtype`."""
        inputs = tuple((role, labels) for role, labels in self.inputs if role in keeping or role not in LATER_ROLES)
        present = "".join(labels for _, labels in inputs) + SLICE
        changes = {"inputs": inputs, "dtype": dtype, "activation": None, "written": ()}
        return self.with_result(keep(self.out, present)).replace(**changes)

    def before_gate(self) -> "Product":
        if GATE not in self.labels:
            return self
        steps = tuple(step for step in self.written if step[0] != GATE)
        return self.bare(self.dtype, keeping=EPILOGUE_ROLES).replace(activation=self.activation, written=steps)


def fresh_labels(taken: str = "") -> Iterator[str]:
    everything = itertools.chain(string.ascii_letters, map(chr, itertools.count(0x100)))
    return (label for label in everything if label not in taken + SLICE)


def keep(labels: str, wanted: Iterable[str]) -> str:
    wanted = set(wanted)
    return "".join(label for label in labels if label in wanted)


def drop(labels: str, unwanted: Iterable[str]) -> str:
    return keep(labels, set(labels) - set(unwanted))


def union(*labels: str) -> str:
    return "".join(dict.fromkeys("".join(labels)))


def positions(labels: str, wanted: str) -> tuple[int, ...]:
    return tuple(map(labels.index, wanted))


def partitions(sharding: NamedSharding, labels: str) -> dict[str, Any]:
    """The entry of the partition spec for each label."""
    return dict(itertools.zip_longest(labels, sharding.spec.partitions))


def relabel(sharding: NamedSharding | None, old: str, new: str) -> NamedSharding | None:
    """The sharding of an array labelled `new` whose axes are split like those of one labelled `old`."""
    if sharding is None:
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*map(partitions(sharding, old).get, new)))


def explicit_sharding(aval: Any) -> NamedSharding | None:
    sharding: NamedSharding = aval.sharding
    return sharding if sharding.mesh.explicit_axes else None


def avals_of(*atoms: Any) -> list[ShapedArray]:
    """The types of a jaxpr's variables and literals."""
    return [atom.aval for atom in atoms]

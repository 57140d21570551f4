"""Finds the work on an operand that a kernel can do as it loads a tile: blocks, a shift, weights, a cast, a conjugate.

This is the only place that knows these patterns, and it has one rule for each. It runs when a product is lowered or
planned, so a product that falls back is the program as it was written, and derivatives and `vmap` never meet a
load. `gram` is plain JAX around a product, and gets its loads here too.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_splitk import _planner
from jax_splitk._product.dtypes import (
    BF16,
    F16,
    F32,
    F64,
    NoKernel,
    holds,
    is_complex,
    is_float,
    kernel_types,
    names_algorithm,
    real_type,
)
from jax_splitk._product.history import Making, Step, Value, is_needed_in_memory, making_of
from jax_splitk._product.labels import Load, Product, Shaped, drop, keep, relabel
from jax_splitk._product.origins import Absorbed, Source, trail_of


@dataclasses.dataclass(frozen=True)
class Reading:
    """One factor, as `(concatenate(blocks) - shift) * weights`, with a cast or a conjugation around it."""

    blocks: tuple[Source, ...]
    joined: str = ""
    widths: tuple[int, ...] = ()
    shift: Source | None = None
    weights: Source | None = None
    conjugate: bool = False
    divides: bool = False
    rounds: bool = False

    @property
    def data(self) -> tuple[Value | None, ...]:
        """Equal for two factors that differ at most in their weights and conjugation."""
        return *(x.value for x in self.blocks), self.shift.value if self.shift else None


@dataclasses.dataclass(frozen=True)
class _Search:
    """A search back from a factor.

    Attributes:
        scope: The product's function. A kernel can be handed only its values.
        summed: The summed labels. Like all labels here, they leave out the axes of size 1.
        columns: The labels that can still be the factor's M or N.
        dtype: What the factor is multiplied as.
        rules: The names of those that may still apply. A kernel does its steps in one order.
    """

    scope: object
    summed: str
    columns: str
    dtype: np.dtype
    rules: frozenset[str]

    def read(self, source: Source) -> Reading | None:
        """None if the value is made in another function, in a way that no rule can follow."""
        last = self._whole(source)[-1]
        step = last.value.step()
        if step and step.name in self.rules and _is_computable(last.dtype) and not is_needed_in_memory(last.value):
            rest = dataclasses.replace(self, rules=self.rules - {step.name, "round"})
            if reading := _RULES[step.name](rest, last, step):
                return reading
        block = self.block(source)
        return Reading((block,)) if block else None

    def only(self, *rules: str) -> "_Search":
        return dataclasses.replace(self, rules=self.rules & set(rules))

    def block(self, source: Source) -> Source | None:
        return self._reachable(self._whole(source))

    def smallest(self, source: Source) -> Source | None:
        return self._reachable(_unbroadcast(source, trail_of))

    def real(self, source: Source) -> Source | None:
        """The smallest real array that stands for `source`."""
        last = _unbroadcast(source, trail_of)[-1]
        if not is_complex(last.dtype):
            return self.smallest(source)
        step = last.value.step()
        return self.smallest(_input(last, step, 0)) if step and step.name == "complex" else None

    def _whole(self, source: Source) -> list[Source]:
        """The arrays that hold all of K, and the columns, of `source`, latest first."""
        needed = keep(source.labels, self.summed) + keep(source.labels, self.columns)[-1:]
        return [x for x in _unbroadcast(source, trail_of) if not drop(needed, x.labels)]

    def _reachable(self, sources: list[Source]) -> Source | None:
        return next((x for x in reversed(sources) if x.value.scope == self.scope), None)


def _weights(search: _Search, source: Source, step: Step) -> Reading | None:
    """`x * w`, where `w` is real and the same for every column. If either could be `x`, it has the later axis."""
    x, w = _input(source, step, 0), _input(source, step, 1)
    held = {side: _unbroadcast(side, trail_of)[-1].labels for side in (x, w)}
    column = next((c for c in reversed(keep(source.labels, search.columns)) if (c in held[x]) != (c in held[w])), None)
    if column is None:
        return None
    return _weighted(search, x, w, column) if column in held[x] else _weighted(search, w, x, column)


def _divisors(search: _Search, source: Source, step: Step) -> Reading | None:
    """`x / w`. XLA too multiplies by the reciprocals of a divisor that is broadcast."""
    column = keep(source.labels, search.columns)[-1:]
    reading = _weighted(search, _input(source, step, 0), _input(source, step, 1), column)
    return reading and dataclasses.replace(reading, divides=True)


def _weighted(search: _Search, x: Source, w: Source, column: str) -> Reading | None:
    weights = search.real(w)
    if weights is None or not drop(column, weights.labels):
        return None
    rest = search.only("subtract", "concatenate", "conjugate", "complex")
    reading = dataclasses.replace(rest, columns=drop(search.columns, weights.labels)).read(x)
    return reading and dataclasses.replace(reading, weights=weights)


def _shift(search: _Search, source: Source, step: Step) -> Reading | None:
    """`x - s`, where `s` is the same all along K."""
    shift = search.smallest(_input(source, step, 1))
    if shift is None or keep(shift.labels, search.summed):
        return None
    reading = search.only("concatenate").read(_input(source, step, 0))
    return reading and dataclasses.replace(reading, shift=shift)


def _blocks(search: _Search, source: Source, step: Step) -> Reading | None:
    """Arrays side by side."""
    joined = _labels_by_axis(source)[step.axis]
    widths = tuple(x.shape[step.axis] or 0 for x in step.inputs)
    if not joined or joined not in search.columns or 0 in widths or len(widths) > _planner.MAX_BLOCKS:
        return None
    search = dataclasses.replace(search, columns=joined)
    blocks = tuple(filter(None, (search.block(_input(source, step, i)) for i in range(len(widths)))))
    return Reading(blocks, joined, widths) if len(blocks) == len(widths) else None


def _cast(search: _Search, source: Source, step: Step) -> Reading | None:
    """From f32 to 16 bits. An array that is computed is better written after the cast, at half the size."""
    reading = search.read(_input(source, step, 0)) if source.dtype == search.dtype else None
    if reading is None or not all(map(_is_given, reading.blocks)):
        return None
    return dataclasses.replace(reading, rounds=True)


def _conjugate(search: _Search, source: Source, step: Step) -> Reading | None:
    reading = search.read(_input(source, step, 0))
    return reading and dataclasses.replace(reading, conjugate=True)


def _real(search: _Search, source: Source, step: Step) -> Reading | None:
    """A real array that was made complex only to match the other factor."""
    return search.read(_input(source, step, 0))


_RULES: dict[str, Callable[[_Search, Source, Step], Reading | None]] = {
    "multiply": _weights,
    "divide": _divisors,
    "subtract": _shift,
    "concatenate": _blocks,
    "round": _cast,
    "conjugate": _conjugate,
    "complex": _real,
}


def with_loads(direct: Absorbed, platform: str) -> Absorbed | None:
    """An equal product with all the loads that `platform` takes in, or None if there are none."""
    product = direct.product
    # Only a jit shows how an operand is made, so in invariant mode that must not decide what is rounded where.
    if (
        product.kind != "gemm"
        or not product.is_dense
        or product.config.batch_invariant
        or names_algorithm(product)
        or platform not in ("cpu", "cuda")
    ):
        return None
    try:
        dtypes = dict(zip("ab", kernel_types(product, direct.avals, platform).factors, strict=True))
    except NoKernel:
        return None
    given = {role: _given(direct, role) for role in "ab"}
    found = {role: _read(direct, role, dtypes[role]) for role in "ab"}
    plain = {role: Reading((given[role],)) for role in "ab"}
    a, b = (found[role] or plain[role] for role in "ab")
    # XLA does a load's work for nothing while it computes the blocks. And if a later product needed the factor, both it
    # and the blocks would be written. So computed blocks are taken only where they stand for two factors.
    if a.data != b.data or direct.facts.same:
        found = {role: x if x and not _is_mostly_computed(x) else None for role, x in found.items()}
        a, b = (found[role] or plain[role] for role in "ab")
    if not any(found.values()):
        return None

    same = a.data == b.data
    if same and F32 in dtypes.values() and not (a.rounds or b.rounds):
        dtypes = dict.fromkeys("ab", F32)  # The result is symmetric only if both are multiplied as one type.
    loaded = direct
    for role, reading in (("a", a), ("b", b)):
        if found[role] or same:
            loaded = with_load(loaded, role, reading, dtypes[role])
    if platform == "cuda" and not _suits_gpu(loaded, dtypes):
        return None
    weights = [x for reading in (a, b) if reading.weights for x in _beginnings(reading.weights) if x.labels]
    computed = any(x.value.origin().name not in ("argument", "stored", "constant") for x in weights)
    return dataclasses.replace(loaded, facts=dataclasses.replace(loaded.facts, same=same, computed_weights=computed))


def readings_of(direct: Absorbed, role: str, dtype: np.dtype) -> list[Reading]:
    """The ways to read a factor beside others. Either term of a vector `w * y` can be the weights of the other."""
    given, found = _given(direct, role), _read(direct, role, dtype)
    if found and not _is_mostly_computed(found):
        return [found]
    readings, last = [Reading((given,))], trail_of(given)[-1]
    step = last.value.step()
    if step and step.name == "multiply" and _is_computable(last.dtype):
        search = _Search(given.value.scope, keep(given.labels, direct.product.summed), "", dtype, frozenset())
        for x, w in itertools.permutations([_input(last, step, 0), _input(last, step, 1)]):
            block, weights = search.block(x), search.real(w)
            if block and weights and set(block.labels) == set(given.labels):
                readings.append(Reading((block,), weights=weights))
    return readings


def gpu_reads(loaded: Absorbed, dtype: np.dtype) -> bool:
    """The GPU does loads in one kernel, which reads fewer kinds of arrays than the others."""
    blocks = ([real_type(loaded.avals[x].dtype).name for x in loaded.product.blocks(role)] for role in "ab")
    return all(_planner.gpu_reads(names, "float64" if dtype == F64 else "float32") for names in blocks)


def has_work(product: Product, factor: str, operands: Mapping[str, Shaped]) -> bool:
    """Whether a kernel has to compute the factor. A conjugate alone only changes signs in the result."""
    load = product.load(factor)
    return load is not None and (len(product.roles_of(factor)) > 1 or real_type(operands[factor].dtype) != load.dtype)


def _suits_gpu(loaded: Absorbed, dtypes: Mapping[str, np.dtype]) -> bool:
    """The kernel that does loads reads more slowly than the others."""
    product, avals = loaded.product, loaded.avals
    working = [role for role in "ab" if has_work(product, role, avals)]
    if not working:
        return True
    if not gpu_reads(loaded, F64 if F64 in dtypes.values() else F32):
        return False
    sizes = {role: sum(avals[x].size * avals[x].dtype.itemsize for x in product.blocks(role)) for role in "ab"}
    known = all(isinstance(size, int) for size in sizes.values())
    # A factor that is tiny beside the other is better written out.
    return not known or 32 * sum(sizes[role] for role in working) > sum(sizes.values())


def _given(direct: Absorbed, role: str) -> Source:
    aval = direct.avals[role]
    labels = "".join(label for label, size in zip(direct.product.labels[role], aval.shape, strict=True) if size != 1)
    return Source(direct.values[role], labels, aval.dtype)


def _read(direct: Absorbed, role: str, dtype: np.dtype) -> Reading | None:
    """None if the factor is best read as it is."""
    product, given = direct.product, _given(direct, role)
    if dtype.itemsize == 1:
        return None
    summed = keep(given.labels, product.summed)
    columns = drop(given.labels, product.labels["b" if role == "a" else "a"])
    reading = _Search(given.value.scope, summed, columns, dtype, frozenset(_RULES)).read(given)
    if reading is None:
        return None
    held = "".join(x.labels for x in (*reading.blocks, reading.shift, reading.weights) if x) + reading.joined
    if drop(given.labels, held) or any(drop(summed, x.labels) for x in reading.blocks):
        return None  # An axis is only broadcast.
    (first, *_), plain = reading.blocks, Reading(reading.blocks[:1])
    return None if reading == plain and first.dtype == given.dtype and real_type(first.dtype) == dtype else reading


def with_load(absorbed: Absorbed, role: str, reading: Reading, dtype: np.dtype) -> Absorbed:
    product, aval = absorbed.product, absorbed.avals[role]
    load = Load(role, dtype, reading.joined, reading.widths, reading.conjugate, reading.divides)
    original, sizes = product.labels[role], product.sizes(absorbed.avals)
    units = "".join(label for label in original if sizes[label] == 1)
    labels, values, avals = product.labels, dict(absorbed.values), dict(absorbed.avals)
    orders = dict(absorbed.orders)

    def add(name: str, source: Source, order: str, own_sizes: Mapping[str, Any]) -> None:
        sharding = relabel(aval.sharding, original, order.replace(load.joined, "?") if load.joined else order)
        avals[name] = aval.update(shape=tuple(map(own_sizes.get, order)), dtype=source.dtype, sharding=sharding)
        values[name], labels[name] = source.value, order

    for name, block, width in zip(load.blocks, reading.blocks, load.widths or (0,), strict=True):
        stored = _stored_order(block)
        add(name, block, units + stored + drop(load.joined, stored), sizes | {load.joined: width})
        if stored != block.labels:
            orders[name] = block.labels
    for name, source in ((load.shift, reading.shift), (load.weights, reading.weights)):
        if source:
            add(name, source, source.labels, sizes)

    # What the blocks take is no more than the factor took. A few computed columns, such as ones, do not count.
    makings = {name: making for name, making in absorbed.facts.makings if name != role}
    if _is_mostly_computed(reading):
        makings[role] = dict(absorbed.facts.makings).get(role, Making.STORED) | Making.COMPUTED
    return Absorbed(
        product.replace(inputs=tuple(labels.items()), loads=(*product.loads, load)),
        values,
        avals,
        dataclasses.replace(absorbed.facts, makings=tuple(makings.items())),
        orders,
    )


def _stored_order(block: Source) -> str:
    """The order of a block's axes before another function transposed it, as in `jnp.cov(x.T)`.

    It is transposed back, and XLA drops both. Lowering can only guess what an argument is, and a wrong guess costs the
    one copy that XLA's dot would have needed anyway.
    """
    orders = {x.labels for x in _beginnings(block)}
    return orders.pop() if len(orders) == 1 else block.labels


def _beginnings(block: Source) -> list[Source]:
    """The first array with a block's numbers, in any function. If that is an argument, those that it might be."""
    first = trail_of(block)[-1]
    origin = first.value.origin()
    guesses = origin.inputs if origin.name == "argument" else ()
    return [trail_of(dataclasses.replace(first, value=x))[-1] for x in guesses] or [first]


def is_computed(block: Source) -> bool:
    return any(making_of(x.value, x.value) for x in _beginnings(block))


def _is_mostly_computed(reading: Reading) -> bool:
    widths = reading.widths or (1,)
    return 2 * sum(itertools.compress(widths, map(is_computed, reading.blocks))) > sum(widths)


def _labels_by_axis(source: Source) -> list[str]:
    """Empty for an axis of size 1."""
    labels = iter(source.labels)
    return ["" if size == 1 else next(labels) for size in source.value.shape]


def _input(source: Source, step: Step, index: int) -> Source:
    value, labels = step.inputs[index], _labels_by_axis(source)
    axes = step.axes[index] if step.axes else range(len(value.shape))
    held = "".join(labels[axis] for axis, size in zip(axes, value.shape, strict=True) if size != 1)
    return Source(value, held, source.dtype if step.dtype is None else step.dtype)


def _unbroadcast(source: Source, trail: Callable[[Source], list[Source]]) -> list[Source]:
    """The arrays that `source` repeats, latest first. Few programs broadcast more than this many times in a row."""
    sources = trail(source)
    for _ in range(8):
        step = sources[-1].value.step()
        if step is None or step.name != "broadcast":
            break
        sources += trail(_input(sources[-1], step, 0))
    return sources


def _is_computable(dtype: np.dtype) -> bool:
    """Whether a kernel's arithmetic stands for this type's. Integers wrap, and fp8 is rounded coarsely on purpose."""
    return is_complex(dtype) or (is_float(dtype) and dtype.itemsize > 1)


def _is_given(block: Source) -> bool:
    """Whether an array is in memory whatever the product does, or else is no wider than the cast would make it."""
    return block.value.origin().name in ("argument", "stored") or holds(F16, block.dtype) or holds(BF16, block.dtype)

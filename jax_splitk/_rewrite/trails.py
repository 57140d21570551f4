"""Follows a factor back through reshapes, transposes, broadcasts and casts, and tracks where its elements lie.

An array's flat index is a number whose digits, most significant first, are each a part of one index of the factor. A
reshape keeps the digits, a transpose reorders them, and the source of a broadcast lacks some.
"""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite.dataflow import Graph

MARKS = ("pvary", "stop_gradient")  # They change no number, but do change derivatives.


class Digit(NamedTuple):
    """`index // step % size`, for the factor's index along `axis`."""

    axis: int
    size: int
    step: int


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that a factor is made from.

    Attributes:
        shape: The factor's.
        path: The equations from it to the factor.
        casts: The conversions among them, as far as the first arithmetic.
    """

    atom: Any
    shape: tuple[int, ...]
    digits: tuple[Digit, ...]
    path: tuple[JaxprEqn, ...] = ()
    casts: tuple[JaxprEqn, ...] = ()

    @classmethod
    def of(cls, factor: Any) -> "Source":
        shape = factor.aval.shape
        return cls(factor, shape, tuple(Digit(axis, size, 1) for axis, size in enumerate(shape) if size != 1))

    @property
    def types(self) -> list[Any]:
        """Its own, and that after each cast."""
        return [aval.dtype for aval in avals_of(self.atom, *(cast.outvars[0] for cast in self.casts))]


def trail(source: Source, graph: Graph, ends: Container[Var]) -> list[Source]:
    """It, and the arrays with the same numbers that it is made from, latest first. The trail stops at any of `ends`."""
    found = [source]
    while (eqn := graph.maker(source.atom)) and source.atom not in ends:
        if (digits := _before(eqn, source)) is None:
            break
        casts = (eqn, *source.casts) if eqn.primitive is lax.convert_element_type_p else source.casts
        source = Source(eqn.invars[0], source.shape, digits, (eqn, *source.path), casts)
        found.append(source)
    return found


def operands(source: Source, eqn: JaxprEqn) -> list[Source]:
    """Those of the elementwise equation that makes it. Empty if its shape cuts across a digit."""
    axes = _by_axis(source)
    if axes is None:
        return []
    digits = [_present(axes, aval.shape) if aval.shape else () for aval in avals_of(*eqn.invars)]
    return [Source(x, source.shape, own, (eqn, *source.path)) for x, own in zip(eqn.invars, digits, strict=True)]


def _before(eqn: JaxprEqn, source: Source) -> tuple[Digit, ...] | None:
    name, params = eqn.primitive.name, eqn.params
    if name in ("convert_element_type", "copy", "squeeze", *MARKS) or (name == "reshape" and not params["dimensions"]):
        return source.digits
    if name not in ("transpose", "broadcast_in_dim", "slice") or (axes := _by_axis(source)) is None:
        return None
    shape = avals_of(*eqn.invars)[0].shape
    if name == "transpose":
        return _present([axes[params["permutation"].index(axis)] for axis in range(len(shape))], shape)
    if name == "broadcast_in_dim":
        return _present([axes[axis] for axis in params["broadcast_dimensions"]], shape)

    # Scales that are repeated past the end of a short block are cut to size.
    if any(params["start_indices"]) or set(params["strides"] or ()) - {1}:
        return None
    for digits, size, kept in zip(axes, shape, source.atom.aval.shape, strict=True):
        if size != kept:
            if not isinstance(size, int) or len(digits) != 1 or digits[0].size < source.shape[digits[0].axis]:
                return None
            digits[0] = digits[0]._replace(size=size)
    return _present(axes, shape)


def _by_axis(source: Source) -> list[list[Digit]] | None:
    """The digits of each of the array's own axes."""
    rest, axes = list(source.digits), []
    for size in source.atom.aval.shape:
        own = []
        while size > 1:
            digit = rest.pop(0)
            if size % digit.size:
                if digit.size % size:
                    return None
                rest.insert(0, digit._replace(size=digit.size // size))
                digit = Digit(digit.axis, size, digit.step * rest[0].size)
            own.append(digit)
            size //= digit.size
        axes.append(own)
    return axes


def _present(axes: Iterable[list[Digit]], shape: Sequence[int]) -> tuple[Digit, ...]:
    """The digits of those axes that are not broadcast, with neighbours joined where they can be."""
    joined: list[Digit] = []
    for digit in (digit for digits, size in zip(axes, shape, strict=True) if size != 1 for digit in digits):
        if joined and (joined[-1].axis, joined[-1].step) == (digit.axis, digit.size * digit.step):
            digit = digit._replace(size=digit.size * joined.pop().size)
        joined.append(digit)
    return tuple(joined)

"""Finds the weighted Gram matrix in the Hessian of a generalised linear model.

`jax.hessian` multiplies the data by an identity matrix, takes that through a function `f` which only scales each row,
and multiplies the outcome by the data. But `f(x @ I)` is `x * f(1)`, which is a load. So the first product becomes a
column of ones, and the last reads `x` with `f(1)` as its weights.

Unlike the rules of `_product/loads.py`, this one needs new equations, so it cannot wait for lowering.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._product.dtypes import is_float
from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite import inlining
from jax_splitk._rewrite.dataflow import moved_axes

_LEAST_ROWS = 1024  # No platform splits a shorter K.
_INDICES = (np.dtype(np.int32), np.dtype(np.int64))
_COPIES = frozenset({"convert_element_type", "copy", "neg"})
_SUMS = frozenset({"add", "add_any", "sub"})
_ELEMENTWISE = _COPIES | _SUMS | {"mul", "div", "select_n"}


@dataclasses.dataclass(frozen=True)
class _Scaled:
    """`data` with each row scaled. `order` has the data's axes, columns last, and `axes` says where they are now."""

    data: Var
    order: tuple[int, ...]
    axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Other:
    """Any other array. It is the same all along the axes in `repeated`. A `zero` one may hold NaN, from `0 * inf`."""

    repeated: frozenset[int]
    zero: bool = False


_ZERO = _Other(frozenset(), zero=True)  # A scalar.


def as_weighted_grams(jaxpr: Jaxpr) -> Jaxpr:
    """An equal jaxpr with no product of tall data and an identity, or else the same one."""
    if jaxpr.effects or not _may_hold_one(jaxpr):
        return jaxpr
    flat: list[JaxprEqn] = []
    results = inlining.inline(jaxpr, jaxpr.invars, flat)
    flat = inlining.live(flat, results)
    makers = {var: eqn for eqn in flat for var in eqn.outvars}
    known: dict[Var, _Scaled | _Other] = {}
    scales: dict[Any, Var] = {}  # For a scaled array, what it would be if the data were one column of ones.
    eqns: list[JaxprEqn] = []

    for eqn in flat:
        inputs = [_state(atom, known) for atom in eqn.invars]
        scaled = any(isinstance(x, _Scaled) for x in inputs)
        if eqn.primitive is lax.dot_general_p and scaled:
            pairs = zip(eqn.invars, inputs, strict=True)
            operands = [_weighted(x, scales[atom], eqn, eqns) if isinstance(x, _Scaled) else atom for atom, x in pairs]
            eqns.append(eqn.replace(invars=operands))
            continue
        state = _start(eqn, makers) if eqn.primitive is lax.dot_general_p else _after(eqn, inputs)
        if isinstance(state, _Scaled):
            scales[eqn.outvars[0]] = _on_one_column(eqn, state.axes[-1], scales, eqns)
        elif scaled:
            return jaxpr
        else:
            eqns.append(eqn)
        if state:
            known[eqn.outvars[0]] = state

    if not scales or any(isinstance(_state(atom, known), _Scaled) for atom in results):
        return jaxpr
    return jaxpr.replace(eqns=inlining.live(eqns, results), outvars=results)


def _may_hold_one(jaxpr: Jaxpr) -> bool:
    """A quick look. Before jax 0.12, forward mode cuts its identity into one part for each array, even only one."""
    cut = "split" if jax.__version_info__ < (0, 12) else "reshape"
    return {"iota", "eq", cut} <= {eqn.primitive.name for eqn in jaxpr.eqns}


def _start(dot: JaxprEqn, makers: Mapping[Var, JaxprEqn]) -> _Scaled | None:
    """If it is the product of tall data and an identity."""
    summed, (batch, _) = dot.params["dimension_numbers"]
    for side in (0, 1):
        data, other = dot.invars[side], dot.invars[1 - side]
        aval, result = avals_of(data, *dot.outvars)
        if batch or len(summed[side]) != 1 or not isinstance(data, Var) or not _is_identity(other, makers):
            continue
        plain = aval.sharding.mesh.empty and all(isinstance(size, int) for size in aval.shape)
        if not plain or aval.dtype != result.dtype or not is_float(aval.dtype) or result.weak_type:
            continue
        (column,) = summed[side]
        rows = [axis for axis in range(aval.ndim) if axis != column]
        if 1 not in aval.shape and math.prod(aval.shape[axis] for axis in rows) >= _LEAST_ROWS:
            axes = tuple(range(aval.ndim)) if side == 0 else (*range(1, aval.ndim), 0)
            return _Scaled(data, (*rows, column), axes)
    return None


def _is_identity(atom: Any, makers: Mapping[Var, JaxprEqn]) -> bool:
    def maker(atom: Any) -> JaxprEqn | None:
        """Past the steps that change no index, and no 0 or 1."""
        while eqn := makers.get(atom) if isinstance(atom, Var) else None:
            name, whole = eqn.primitive.name, len(eqn.outvars) == 1
            converts = name == "convert_element_type" and avals_of(*eqn.invars)[0].dtype not in _INDICES
            if not (converts or (name == "split" and whole) or (name == "add" and _state(eqn.invars[1], {}) == _ZERO)):
                break
            atom = eqn.invars[0]
        return eqn

    eqn, shape = maker(atom), atom.aval.shape
    if eqn is None or eqn.primitive is not lax.eq_p or len(shape) != 2 or shape[0] != shape[1]:
        return False
    iotas = [x for x in map(maker, eqn.invars) if x and x.primitive is lax.iota_p and x.params["dtype"] in _INDICES]
    return {x.params["dimension"] for x in iotas if x.params["shape"] == shape} == {0, 1}


def _state(atom: Any, known: Mapping[Var, _Scaled | _Other]) -> _Scaled | _Other:
    units = frozenset(axis for axis, size in enumerate(getattr(atom.aval, "shape", ())) if size == 1)
    if not isinstance(atom, Var):
        return _Other(units, not atom.aval.shape and bool(atom.val == 0))
    state = known.get(atom, _Other(units))
    return dataclasses.replace(state, repeated=state.repeated | units) if isinstance(state, _Other) else state


def _after(eqn: JaxprEqn, inputs: Sequence[_Scaled | _Other]) -> _Scaled | _Other | None:
    """What is known of an equation's result. None if it has a scaled operand and does more than scale its rows."""
    name = eqn.primitive.name
    if (moved := moved_axes(eqn)) is not None:
        if isinstance(first := inputs[0], _Scaled):
            return dataclasses.replace(first, axes=tuple(moved[axis] for axis in first.axes))
        varying = {new for old, new in moved.items() if old not in first.repeated}
        return _Other(frozenset(range(avals_of(*eqn.outvars)[0].ndim)) - varying, first.zero)
    if name not in _ELEMENTWISE:
        return None

    *before, after = avals_of(*eqn.invars, *eqn.outvars)
    others = [(x, aval) for x, aval in zip(inputs, before, strict=True) if isinstance(x, _Other)]
    repeated = frozenset(range(after.ndim)).intersection(*(x.repeated for x, aval in others if aval.ndim))
    # The operands that the result is linear in.
    terms = {"div": inputs[:1], "select_n": inputs[1:]}.get(name, inputs)
    scaled = [x for x in inputs if isinstance(x, _Scaled)]
    zeros = [isinstance(x, _Other) and x.zero for x in terms]
    if not scaled:
        return _Other(repeated, any(zeros) if name == "mul" else all(zeros))
    linear = len(scaled) == 1 if name == "mul" else len(scaled) + sum(zeros) == len(terms)
    linear &= len(scaled) == sum(isinstance(x, _Scaled) for x in terms) and before[-1].dtype == after.dtype
    return scaled[0] if linear and len(set(scaled)) == 1 and scaled[0].axes[-1] in repeated else None


def _on_one_column(eqn: JaxprEqn, column: int, scales: Mapping[Var, Var], eqns: list[JaxprEqn]) -> Any:
    """Adds what an equation with a scaled result does to the scales."""
    (aval,) = avals_of(*eqn.outvars)
    shape = tuple(1 if axis == column else size for axis, size in enumerate(aval.shape))
    if eqn.primitive is lax.dot_general_p:
        return inlining.emit(functools.partial(jnp.ones, shape, aval.dtype), (), eqn, eqns)

    def narrowed(atom: Any) -> Any:
        if isinstance(atom, Var) and atom in scales:
            return scales[atom]
        first = functools.partial(lax.slice_in_dim, start_index=0, limit_index=1, axis=column)
        return inlining.emit(first, (atom,), eqn, eqns) if atom.aval.ndim and atom.aval.shape[column] != 1 else atom

    operands, result = list(map(narrowed, eqn.invars)), Var(aval.update(shape=shape))
    params = {name: shape if name in ("shape", "new_sizes") else value for name, value in eqn.params.items()}
    eqns.append(eqn.replace(invars=operands, outvars=[result], params=params))
    return result


def _weighted(state: _Scaled, scales: Var, dot: JaxprEqn, eqns: list[JaxprEqn]) -> Any:
    """Adds the equations that make a scaled array from the data."""

    def function(data: jax.Array, scales: jax.Array) -> jax.Array:
        places, order = zip(*sorted(zip(state.axes, state.order, strict=True)), strict=True)
        shape = [data.shape[state.order[-1]] if i == state.axes[-1] else size for i, size in enumerate(scales.shape)]
        return lax.mul(lax.broadcast_in_dim(lax.transpose(data, order), shape, places), scales)

    return inlining.emit(function, (state.data, scales), dot, eqns)

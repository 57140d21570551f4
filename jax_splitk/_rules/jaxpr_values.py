"""Reads a jaxpr as the values of a history, through the calls that XLA inlines."""

import collections
import dataclasses
import math
import weakref
from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jax_splitk._lowering.route import may_fall_back
from jax_splitk._product.history import Operation, Origin, Step, conversion, outer_product
from jax_splitk._rules.primitive import product_p

# These need their operands in memory.
_OPAQUE = {
    "compute_on",
    "cond",
    "conv_general_dilated",
    "ffi_call",
    "optimization_barrier",
    "pallas_call",
    "scan",
    "while",
}
_NAMES: dict[Operation, str] = {
    "stored": "all_gather all_to_all dynamic_update_slice fft get io_callback ppermute psum psum_invariant "
    "pure_callback reduce_scatter scatter scatter-add sort top_k",
    "same": "copy name pvary stop_gradient",
    "view": "device_put reshard sharding_constraint",
    "reshape": "squeeze",
    "slice": "split unstack",
    "gather": "dynamic_slice gather",
    "move": "concatenate iota pad rev stack tile",
}
_OPERATIONS = {name: operation for operation, names in _NAMES.items() for name in names.split()}
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}


class _Index:
    """Who makes and who uses each variable. JAX drops the equations that lead nowhere, so they are no users."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.makers: dict[Var, tuple[JaxprEqn | None, int]] = {var: (None, i) for i, var in enumerate(jaxpr.invars)}
        self.users: dict[Var, list[tuple[JaxprEqn | None, int]]] = collections.defaultdict(list)
        self.types_made = {_type(var) for eqn in jaxpr.eqns for var in eqn.outvars}
        self._use(None, jaxpr.outvars)
        for eqn in reversed(jaxpr.eqns):
            self.makers.update({var: (eqn, i) for i, var in enumerate(eqn.outvars)})
            if eqn.effects or any(var in self.users for var in eqn.outvars):
                self._use(eqn, eqn.invars)

    def _use(self, user: JaxprEqn | None, atoms: Any) -> None:
        for position, atom in enumerate(atoms):
            if isinstance(atom, Var):
                self.users[atom].append((user, position))


_indices: weakref.WeakKeyDictionary[Jaxpr, _Index] = weakref.WeakKeyDictionary()


class Scope:
    """One run of a jaxpr: the whole program, a call that XLA inlines, or the body of anything else."""

    def __init__(self, jaxpr: Jaxpr, caller: "Scope | None" = None, call: JaxprEqn | None = None) -> None:
        if jaxpr not in _indices:
            _indices[jaxpr] = _Index(jaxpr)
        self.jaxpr, self.index, self.caller, self.call = jaxpr, _indices[jaxpr], caller, call
        self._callees: dict[JaxprEqn, Scope | None] = {}
        if caller and call:
            caller._callees[call] = self

    def value(self, atom: Any, settled: bool = False) -> "JaxprValue":
        return JaxprValue(atom if isinstance(atom, Var) else Var(atom.aval), self, settled)

    def makes(self, like: Var) -> bool:
        """Whether it, or a function that it is in, computes an array of this type."""
        return _type(like) in self.index.types_made or (self.caller is not None and self.caller.makes(like))

    def callee(self, eqn: JaxprEqn) -> "Scope | None":
        """The body of an equation that only calls it."""
        if eqn not in self._callees:
            body = _called_by(eqn)
            self._callees[eqn] = None if body is None else Scope(body, self, eqn)
        return self._callees[eqn]

    def inner(self, eqn: JaxprEqn, jaxpr: Jaxpr) -> "Scope":
        """The scope of any jaxpr among an equation's parameters."""
        return self.callee(eqn) or Scope(jaxpr, self)


@dataclasses.dataclass(frozen=True)
class JaxprValue:
    """A variable in one run of its jaxpr.

    The program's arguments are left for lowering to judge, which sees what is outside. It could mistake an argument of
    a nested call for another value of the same type, so where there is one they are `settled`, and count as stored.
    """

    var: Var
    scope: Scope
    settled: bool = dataclasses.field(default=False, compare=False)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return _shape(self.var)

    def origin(self) -> Origin:
        scope, settled = self.scope, self.settled
        eqn, position = scope.index.makers.get(self.var, (None, None))
        # A constant of the jaxpr may be a tracer that the function closes over.
        if position is None or (eqn is None and scope.caller is None):
            return Origin("stored" if settled else "argument")
        if eqn is None:
            if scope.caller is None or scope.call is None or _has_barrier(scope.call):
                return Origin("stored")
            passed = scope.caller.value(scope.call.invars[position], settled or scope.caller.makes(self.var))
            return Origin(_crossing(scope.call), (passed,))
        if callee := scope.callee(eqn):
            return Origin(_crossing(eqn), (callee.value(callee.jaxpr.outvars[position], settled),))
        name, detail = _describe(eqn)
        return Origin(name, () if name == "stored" else tuple(scope.value(x, settled) for x in eqn.invars), detail)

    def step(self) -> Step | None:
        eqn, _ = self.scope.index.makers.get(self.var, (None, None))
        return None if eqn is None else _step(eqn, tuple(self.scope.value(x, self.settled) for x in eqn.invars))

    def users(self) -> Iterator["JaxprValue | None"]:
        scope = self.scope
        for eqn, position in scope.index.users.get(self.var, ()):
            if eqn is None:
                yield scope.caller.value(scope.call.outvars[position]) if scope.caller and scope.call else None
            elif eqn.primitive.name in _OPAQUE or _has_barrier(eqn):
                yield None
            elif callee := scope.callee(eqn):
                yield callee.value(callee.jaxpr.invars[position])
            else:
                yield from map(scope.value, eqn.outvars)


def open_jaxpr(jaxpr: Any) -> Jaxpr:
    result: Jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
    return result


def _shape(atom: Any) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in getattr(atom.aval, "shape", ()))


def _type(var: Any) -> tuple[Any, ...]:
    return _shape(var), getattr(var.aval, "dtype", None)


def _called_by(eqn: JaxprEqn) -> Jaxpr | None:
    """A call is known by its one jaxpr, which takes and returns what the equation does."""
    bodies = list(jaxprs_in_params(eqn.params))
    if eqn.primitive.name in _OPAQUE or len(bodies) != 1:
        return None
    body = open_jaxpr(bodies[0])
    inside, outside = ([list(map(_shape, atoms)) for atoms in (x.invars, x.outvars)] for x in (body, eqn))
    return body if inside == outside or eqn.primitive.name == "shard_map" else None


def _crossing(call: JaxprEqn) -> Operation:
    return "view" if call.primitive.name == "shard_map" else "same"


def _has_barrier(eqn: JaxprEqn) -> bool:
    """What a checkpoint computes again is fenced off from its arguments."""
    return bool(eqn.params.get("differentiated")) and eqn.params.get("prevent_cse") is True


def _step(eqn: JaxprEqn, inputs: tuple[JaxprValue, ...]) -> Step | None:
    name, params = eqn.primitive.name, eqn.params
    dtypes = [_type(x)[1] for x in (*eqn.invars, eqn.outvars[0])]
    if name == "convert_element_type":
        return conversion(inputs[0], *dtypes)
    if len(set(dtypes)) > 1:
        return None
    if eqn.primitive is product_p:  # One that sums nothing is lowered to XLA's dot.
        product = params["product"]
        if not may_fall_back(product) or product.summed or product.has_epilogue:
            return None
        return Step("multiply", inputs, tuple(tuple(map(product.out.index, x)) for x in product.labels.values()))
    match name:
        case "mul":
            return Step("multiply", inputs)
        case "div":
            return Step("divide", inputs)
        case "sub":
            return Step("subtract", inputs)
        case "conj":
            return Step("conjugate", inputs)
        case "concatenate":
            return Step("concatenate", inputs, axis=params["dimension"])
        case "broadcast_in_dim":
            return Step("broadcast", inputs[:1], (tuple(params["broadcast_dimensions"]),))
        case "dot_general" if not params["dimension_numbers"][0][0]:
            return outer_product(inputs, params["dimension_numbers"][1])
    return None


def _describe(eqn: JaxprEqn) -> tuple[Operation, Any]:
    name, params = eqn.primitive.name, eqn.params
    before: Any = eqn.invars[0].aval if eqn.invars else None
    after: Any = eqn.outvars[0].aval

    def terms(axes: Any) -> int:
        return math.prod(_shape(eqn.invars[0])[axis] or 1024 for axis in axes)

    if eqn.primitive is product_p:
        return "sum", terms(map(params["product"].labels["a"].index, params["product"].summed))
    if name in _REDUCTIONS:
        return "sum", terms(params["axes"])
    match name:
        case "dot_general":
            return "sum", terms(params["dimension_numbers"][0][0])
        case "transpose":
            return "transpose", params["permutation"]
        case "convert_element_type":
            return ("same", None) if before.dtype == after.dtype else ("convert", before.dtype)
        case "reshape":
            return "reshape" if params["dimensions"] is None else "move", None
        case "broadcast_in_dim":
            return "reshape" if before.size == after.size else "move", None
        case "slice":
            return "slice" if set(params["strides"] or ()) <= {1} else "move", None
    if name in _OPAQUE or (name not in _OPERATIONS and any(True for _ in jaxprs_in_params(params))):
        return "stored", None
    return _OPERATIONS.get(name, "arithmetic"), None

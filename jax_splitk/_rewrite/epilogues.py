"""Folds what follows a product into its epilogue: a factor, two addends and an activation, with casts between them.

XLA would fuse these into its own dot, but has to launch them after a custom call. The product records the steps as they
were written, so nothing changes where no kernel runs it.

The products of a stack must not come to need each other's results. The exception is a last multiplication of one by
another, a gate, which their common call does.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._lowering.route import PLATFORMS, may_fall_back
from jax_splitk._lowering.tables import as_alpha
from jax_splitk._product.dtypes import BF16, F16, F32, F64, I32, holds
from jax_splitk._product.history import making_of, without_unit_axes
from jax_splitk._product.labels import EPILOGUE_ROLES, GATE, LATER_ROLES, Product, avals_of, explicit_sharding
from jax_splitk._rewrite import groups, inlining, substitute
from jax_splitk._rewrite.activations import activation_of
from jax_splitk._rewrite.dataflow import Graph, moved_axes, variables
from jax_splitk._rewrite.substitute import Move, is_unreduced
from jax_splitk._rules.jaxpr_values import Scope
from jax_splitk._rules.planning import absorb_equation, best_route, calls_shared_by
from jax_splitk._rules.primitive import product_p

# For each type of sum, the types that a kernel's epilogue reads and writes.
_TYPES = dict.fromkeys((F16, BF16, F32, I32), (F16, BF16, F32)) | {F64: (F64,)}
_LONGEST_BLOCK = 1024  # In equations, from a residual to the product that it is added to.


@dataclasses.dataclass(frozen=True)
class _Operand:
    """An array, and the product's label for each of its axes. One of size 1 has none."""

    atom: Any
    labels: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Step:
    """What some equations do, under its name in `Product.written`."""

    name: str
    eqns: list[JaxprEqn]
    operand: _Operand | None = None
    activation: str | None = None

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]


def fold(jaxpr: Jaxpr, moves: Mapping[JaxprEqn, Move]) -> dict[JaxprEqn, Move]:
    """The same moves, each with as much of what follows as its epilogue can do, and those of direct calls."""
    products = {eqn: moves.get(eqn) or Move(eqn) for eqn in jaxpr.eqns if eqn in moves or eqn.primitive is product_p}
    candidates = [(dot, move) for dot, move in products.items() if _may_have_one(move.eqn.params["product"])]
    found = dict(moves)
    if candidates:
        search = _Search(jaxpr, moves)
        # The second round finds the operands that a later product's epilogue makes, as in `x @ u * silu(x @ g)`.
        for dot, move in candidates * 2:
            if longer := search.extend(dot, move):
                found[dot] = longer
    return found


def _may_have_one(product: Product) -> bool:
    if product.kind != "gemm" or product.has_epilogue or product.ragged:
        return False
    # Folding skips roundings. JAX leaves out a broadcast or a reshape that changes nothing at some batch size, so what
    # directly follows a product can depend on the batch, and invariant bits must not.
    return bool(product.summed) and product.preferred in _TYPES and not product.config.batch_invariant


class _Search:
    def __init__(self, jaxpr: Jaxpr, moves: Mapping[JaxprEqn, Move]) -> None:
        self._jaxpr, self._moves = jaxpr, moves
        self._graph = Graph(jaxpr.eqns, jaxpr.outvars)
        eqns = [*(move.eqn for move in moves.values()), *(eqn for eqn in jaxpr.eqns if eqn.primitive is product_p)]
        self._written = {eqn.outvars[0] for eqn in eqns}  # By a product, with its epilogue.
        for move in moves.values():
            if move.eqn.params["product"].scaling:  # It reads arrays that its dot did not.
                self._keep([atom for eqn in (*move.before, move.eqn) for atom in eqn.invars])
        self._gains: dict[JaxprEqn, bool] = {}
        self._extended: set[JaxprEqn] = set()  # Of the products in stacks.
        self._possible_gates: dict[Var, Var] = {}  # From a product's result with its epilogue to that of its sum.

    def extend(self, dot: JaxprEqn, move: Move) -> Move | None:
        if dot in self._extended:
            return None
        steps = list(self._steps(dot, move.eqn))
        # XLA fuses a widening into whatever reads it, and a wider result would take more memory.
        types = [x.dtype for x in avals_of(*move.eqn.outvars, *(step.result for step in steps))]
        while steps and types[len(steps)].itemsize > min(types[0].itemsize, types[len(steps) - 1].itemsize):
            steps.pop()
        if all(step.name == "cast" for step in steps) or not self._may_gain(move.eqn):
            return None
        self._written.add(steps[-1].result)
        if self._stacks.get(total := move.eqn.outvars[0]):
            self._extended.add(dot)
            if steps[-1].name != GATE:
                self._possible_gates[steps[-1].result] = total
        self._keep([step.operand.atom for step in steps if step.operand])
        checks = self._graph.checks[move.eqn.outvars[0]]
        return _with_steps(dataclasses.replace(move, folded=(*move.folded, *checks)), steps)

    def _keep(self, atoms: Sequence[Any]) -> None:
        """No product may fold these away."""
        for var in variables(atoms):
            self._graph.users[var].append(None)

    def _steps(self, dot: JaxprEqn, eqn: JaxprEqn) -> Iterator[_Step]:
        product, (x,) = eqn.params["product"], eqn.outvars
        (first,), free = avals_of(x), ["alpha", "c", "bias", "activation"]
        if product.scaling and as_alpha(absorb_equation(eqn, self._scope)):
            free.remove("alpha")  # Lowering puts the scales there, which opens all the kernels to the codes.
        while step := self._gate(x, eqn) or self._step(x, dot, product, free):
            (aval,) = avals_of(step.result)
            alike = aval.shape == first.shape and explicit_sharding(aval) == explicit_sharding(first)
            if not alike or aval.dtype not in _TYPES[product.preferred] or any(x.ctx != dot.ctx for x in step.eqns):
                return
            if step.name in EPILOGUE_ROLES and step.operand and self._needs_its_stack(step.operand.atom, eqn):
                return
            yield step
            if step.name == GATE:
                return
            x = step.result
            if step.name != "cast":
                free = [] if step.activation else [name for name in free if name not in ("alpha", step.name)]

    def _gate(self, x: Var, eqn: JaxprEqn) -> _Step | None:
        user = self._graph.only_user(x)
        if user is None or user.primitive is not lax.mul_p:
            return None
        (other,) = (atom for atom in user.invars if atom is not x)
        if other not in variables(user.invars) or len({(y.shape, y.dtype) for y in avals_of(x, other)}) > 1:
            return None
        stacked = self._possible_gates.get(other, other) in self._stacks.get(eqn.outvars[0], ())
        return _Step(GATE, [user], _Operand(other, tuple(eqn.params["product"].out))) if stacked else None

    def _needs_its_stack(self, atom: Any, eqn: JaxprEqn) -> bool:
        stack = self._stacks.get(eqn.outvars[0])
        return bool(stack and self._graph.depends_on(atom, stack))

    def _step(self, x: Var, dot: JaxprEqn, product: Product, free: list[str]) -> _Step | None:
        (aval,), user = avals_of(x), self._graph.only_user(x)
        if user and user.primitive is lax.convert_element_type_p:
            return _Step("cast", [user])
        if not free or aval.dtype not in _TYPES[product.preferred]:
            return None
        if found := activation_of(x, self._graph):
            return _Step("activation", found[1], activation=found[0])
        if user is None or user.primitive.name not in ("mul", "add", "add_any"):
            return None
        (other,) = (atom for atom in user.invars if atom is not x)
        if {y.dtype for y in avals_of(other, *user.outvars)} != {aval.dtype} or is_unreduced(other.aval):
            return None
        shape = avals_of(other)[0].shape
        labels = tuple("" if size == 1 else label for size, label in zip(shape, product.out, strict=False))
        operand = self._source(_Operand(other, labels), _TYPES[product.preferred])
        # The kernels fetch a bias early.
        addends = ("c", "bias") if operand.atom.aval.size == aval.size else ("bias", "c")
        role = next((name for name in (("alpha",) if user.primitive is lax.mul_p else addends) if name in free), None)
        return _Step(role, [user], operand) if role and self._is_in_memory(operand.atom, dot) else None

    def _source(self, operand: _Operand, types: tuple[np.dtype, ...]) -> _Operand:
        """What it is made from by broadcasts, changes of layout, and conversions that the epilogue does anyway."""
        dtype = operand.atom.aval.dtype
        while (eqn := self._graph.maker(operand.atom)) and operand.atom not in self._written:
            if eqn.primitive is lax.convert_element_type_p:
                before, after = avals_of(*eqn.invars, *eqn.outvars)
                if before.dtype not in types or not (holds(after.dtype, before.dtype) or after.dtype == dtype):
                    break
                operand = _Operand(eqn.invars[0], operand.labels)
                if not holds(after.dtype, before.dtype):
                    break  # The derivative of an earlier broadcast would be summed in the narrower type.
            elif (axes := moved_axes(eqn)) is not None and len(eqn.invars) == 1:
                shape = avals_of(*eqn.invars)[0].shape
                labels = tuple("" if size == 1 else operand.labels[axes[axis]] for axis, size in enumerate(shape))
                operand = _Operand(eqn.invars[0], labels)
            else:
                break
        return operand

    def _is_in_memory(self, atom: Any, dot: JaxprEqn) -> bool:
        """Otherwise XLA would compute it where it is used, and the product would need one more launch to write it."""
        if not isinstance(atom, Var) or atom in self._written:
            return True
        value = self._scope.value(atom)
        # A residual is computed before the product in any case, on the way to its factor.
        return not making_of(value, value) or dot in self._graph.descendants(atom, _LONGEST_BLOCK)

    def _may_gain(self, eqn: JaxprEqn) -> bool:
        """Whether some platform has a call for it. One that shares a read can have no epilogue."""
        if eqn.outvars[0] in self._stacks:
            return bool(self._stacks[eqn.outvars[0]])
        if eqn not in self._gains:
            has_a_call = map(functools.partial(self._has_a_call, eqn), PLATFORMS)
            strict = not may_fall_back(eqn.params["product"])
            self._gains[eqn] = strict or any(has_a_call)
        return self._gains[eqn]

    def _has_a_call(self, eqn: JaxprEqn, platform: str) -> bool:
        explicit = eqn.params["product"].sharding is not None
        return not isinstance(best_route(absorb_equation(eqn, self._scope), platform, explicit=explicit)[2], str)

    @functools.cached_property
    def _scope(self) -> Scope:
        return Scope(self._jaxpr.replace(eqns=substitute.apply(self._jaxpr, self._jaxpr.eqns, self._moves)))

    @functools.cached_property
    def _stacks(self) -> dict[Var, list[Var]]:
        """For the result of each product in a group, those of them all. They are none where some share a read."""
        stacks: dict[Var, list[Var]] = {}
        for group in groups.gather(self._jaxpr, self._scope.jaxpr.eqns)[1]:
            reads, _ = calls_shared_by(group, self._scope, *PLATFORMS)
            results = [eqn.outvars[0] for eqn in group]
            stacks |= dict.fromkeys(results, [] if reads else results)
        return stacks


def in_words(product: Product) -> str:
    """The steps that have been folded, for a report."""
    names = {"alpha": "a factor", "c": "an addend", "bias": "a bias", "activation": product.activation, GATE: "a gate"}
    return ", ".join(filter(None, (names.get(step) for step, _ in product.written)))


def _with_steps(move: Move, steps: list[_Step]) -> Move:
    product, before = move.eqn.params["product"], list(move.before)
    operands = {step.name: step.operand for step in steps if step.operand}
    inputs, invars = list(product.inputs), list(move.eqn.invars)
    for role in filter(operands.__contains__, LATER_ROLES):
        atom, labels = operands[role].atom, operands[role].labels
        inputs.append((role, "".join(labels)))
        shape = without_unit_axes(atom.aval.shape)
        invars.append(atom if role == GATE else inlining.reshape(atom, shape, move.eqn, before))

    (result,) = avals_of(steps[-1].result)
    product = product.replace(
        inputs=tuple(inputs),
        activation=next((step.activation for step in steps if step.activation), None),
        dtype=result.dtype,
        weak_type=result.weak_type,
        written=(("cast", product.dtype), *((step.name, avals_of(step.result)[0].dtype) for step in steps)),
    )
    eqn = move.eqn.replace(params={"product": product}, invars=invars, outvars=[steps[-1].result])
    return Move(eqn, (*move.folded, *(eqn for step in steps for eqn in step.eqns)), tuple(before))

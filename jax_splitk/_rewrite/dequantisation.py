"""Recognises a factor that the program makes as `(codes - zeros) * scales`, so that its product reads the codes.

The product may round the factor less often than the program did, and never more. Casts that change the codes, the
scales or the zeros themselves are kept.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._config import Config
from jax_splitk._lowering.route import NO_FACTS, PLATFORMS, may_fall_back, route
from jax_splitk._product.blocks import count_blocks
from jax_splitk._product.dtypes import BF16, E8M0, F32, F64, WIDE_TYPES, holds, is_float, is_integer
from jax_splitk._product.history import without_unit_axes
from jax_splitk._product.labels import Scaling, avals_of, drop, keep
from jax_splitk._product.origins import Absorbed
from jax_splitk._product.scaling import CODE_TYPES, with_scaling
from jax_splitk._rewrite import inlining, substitute, trails
from jax_splitk._rewrite.dataflow import Graph
from jax_splitk._rewrite.substitute import Move, is_unreduced
from jax_splitk._rewrite.trails import Source
from jax_splitk._rules.planning import best_route

Trail = list[Source]


def with_codes(jaxpr: Jaxpr, moves: Mapping[JaxprEqn, Move]) -> dict[JaxprEqn, Move]:
    """The same moves, each reading the codes of a factor if it has any."""
    return {**moves, **{dot: move for dot, move, _ in _found(jaxpr, moves)}}


def exposed(jaxpr: Jaxpr, config: Config) -> Jaxpr:
    """An equal jaxpr, with those calls of `jit` inlined whose boundary lies between some codes and their product."""
    calls = {eqn for eqn in jaxpr.eqns if not eqn.effects and inlining.body_of(eqn)}
    if not calls or not _has_codes(jaxpr):
        return jaxpr
    flat, origins = inlining.opened(jaxpr, calls)
    found = _found(flat, substitute.moves_in(flat, config))
    spans = [{origins[eqn] for eqn in (dot, *needed)} for dot, _, needed in found]
    cut = calls & set().union(*(span for span in spans if len(span) > 1))
    return inlining.opened(jaxpr, cut)[0] if cut else jaxpr


def _has_codes(jaxpr: Jaxpr) -> bool:
    casts = (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.convert_element_type_p)
    bodies = set(filter(None, map(inlining.body_of, jaxpr.eqns)))
    return any(avals_of(*eqn.invars)[0].dtype in CODE_TYPES for eqn in casts) or any(map(_has_codes, bodies))


def _found(jaxpr: Jaxpr, moves: Mapping[JaxprEqn, Move]) -> Iterator[tuple[JaxprEqn, Move, list[JaxprEqn]]]:
    """Each dot that is to read codes, its move, and the equations without which it could not."""
    if not moves or not _has_codes(jaxpr):
        return
    graph, results = Graph(jaxpr.eqns, jaxpr.outvars), {move.eqn.outvars[0] for move in moves.values()}
    follow = functools.partial(trails.trail, graph=graph, ends=results)
    for dot, move in moves.items():
        factors = move.eqn.params["product"].by_role(move.eqn.invars)
        for role in "ba":  # A product has one scaled factor.
            parts = _parts(factors[role], graph, follow)
            if parts and (scaled := _scaled(move, role, parts)) and _may_gain(scaled.eqn, move.eqn):
                least = [min(part, key=lambda x: x.atom.aval.size) for part in parts]
                yield dot, scaled, [eqn for source in least for eqn in source.path]
                break


def _parts(factor: Any, graph: Graph, follow: Callable[[Source], Trail]) -> list[Trail] | None:
    """The arrays that could serve as the codes, as the scales, and as any zeros."""
    aval = factor.aval
    if aval.dtype not in WIDE_TYPES or not all(isinstance(size, int) and size for size in aval.shape):
        return None

    def operands(name: str, result: Source) -> list[Trail]:
        eqn = graph.maker(result.atom)
        # A product widens in f32 at most, unless it is in f64. Only a difference may be of integers.
        finer = all(
            x in WIDE_TYPES and x.itemsize <= max(aval.dtype.itemsize, 4) for x in result.types[name == "sub" :]
        )
        if eqn is None or eqn.primitive.name != name or not finer:
            return []
        alike = all(x.dtype == result.types[0] for x in avals_of(*eqn.invars))
        return list(map(follow, trails.operands(result, eqn))) if alike else []

    terms = operands("mul", follow(Source.of(factor))[-1])
    for values, scales in zip(terms, reversed(terms), strict=True):
        choices = [[values, scales]]
        if shifted := operands("sub", values[-1]):
            choices.insert(0, [shifted[0], scales, shifted[1]])
        for codes, *tables in choices:
            parts = [list(filter(_are_codes, codes)), *(list(filter(_is_a_table, table)) for table in tables)]
            if all(parts) and (len(parts) == 2 or _subtracts_as_well(parts[0][-1], parts[2][-1], aval.dtype)):
                return parts
    return None


def _are_codes(x: Source) -> bool:
    whole = x.atom.aval.size == math.prod(x.shape) and all(d.size == x.shape[d.axis] for d in x.digits)
    return whole and x.types[0] in CODE_TYPES and _keep_the_value(x.types) and _is_in_order(x)


def _is_a_table(x: Source) -> bool:
    blocks = all(d.size == count_blocks(x.shape[d.axis], d.step) for d in x.digits)
    real = is_float(x.types[0]) or is_integer(x.types[0])
    return blocks and real and _is_in_order(x)


def _is_in_order(x: Source) -> bool:
    """Whether a reshape, which moves nothing in memory or between devices, gives it one axis for each digit."""
    aval = x.atom.aval
    same = without_unit_axes(aval.shape) == tuple(digit.size for digit in x.digits)
    apart = len({digit.axis for digit in x.digits}) == len(x.digits)
    return apart and (same or not any(aval.sharding.spec.partitions)) and not is_unreduced(aval)


def _keep_the_value(types: Sequence[np.dtype]) -> bool:
    """Whether all of them hold every number of the first."""

    def keeps(first: np.dtype, other: np.dtype) -> bool:
        if is_integer(first) and is_integer(other):
            return bool(jnp.iinfo(other).min <= jnp.iinfo(first).min and jnp.iinfo(first).max <= jnp.iinfo(other).max)
        narrow = (first in CODE_TYPES and other in WIDE_TYPES) or (first == E8M0 and other in (BF16, F32, F64))
        return first == other or narrow or holds(other, first)

    return all(keeps(types[0], other) for other in types[1:])


def _subtracts_as_well(codes: Source, zeros: Source, factor: np.dtype) -> bool:
    """Whether the product's subtraction means what the program's does, which in a narrow integer type may wrap."""
    dtype = codes.types[-1]
    if not is_integer(dtype):
        return dtype in WIDE_TYPES and dtype.itemsize <= max(factor.itemsize, 4)
    own, room = jnp.iinfo(codes.types[0]), jnp.iinfo(dtype)
    held = jnp.iinfo(zeros.types[0] if _keep_the_value(zeros.types) else dtype)
    known = not isinstance(zeros.atom, Var) and not zeros.atom.aval.shape and not zeros.casts
    low, high = (int(zeros.atom.val),) * 2 if known else (held.min, held.max)
    return bool(room.min <= -(2**31) or (room.min <= own.min - high and own.max - low <= room.max))


def _scaled(move: Move, role: str, parts: Sequence[Trail]) -> Move | None:
    product, (codes, *tables) = move.eqn.params["product"], (part[-1] for part in parts)
    labels, steps = product.labels[role], {digit.axis: digit.step for x in tables for digit in x.digits}
    if any(digit.step != steps[digit.axis] for x in tables for digit in x.digits):
        return None  # The scales and the zeros have different blocks.
    if product.ragged and product.ragged.group not in labels:
        return None
    if any(eqn.ctx != move.eqn.ctx for x in (codes, *tables) for eqn in x.path) or not is_float(product.preferred):
        return None

    stored, *own = ("".join(labels[digit.axis] for digit in x.digits) for x in (codes, *tables))
    order = labels if stored == keep(labels, stored) else drop(labels, stored) + stored
    blocks = tuple((labels[axis], step) for axis, step in sorted(steps.items()) if step != 1)
    atoms = product.by_role(move.eqn.invars)
    scaling = Scaling(role, blocks, atoms[role].aval.dtype)
    product = with_scaling(product.with_input(role, order), scaling, *own)

    before: list[JaxprEqn] = []
    atoms[role] = _operand(codes, [codes.shape[labels.index(label)] for label in order], move.eqn, before)
    for name, x in zip(product.tables, tables, strict=True):
        atoms[name] = _operand(x, [d.size for d in x.digits], move.eqn, before, floating=name == scaling.scales)
    eqn = move.eqn.replace(params={"product": product}, invars=list(atoms.values()))
    return dataclasses.replace(move, eqn=eqn, before=tuple(before))


def _operand(x: Source, shape: Sequence[int], at: JaxprEqn, eqns: list[JaxprEqn], *, floating: bool = False) -> Any:
    """Repeats on the array itself what the program does to it, besides moving and widening it."""
    types, atom = x.types, x.atom
    casts = next(i for i, dtype in enumerate(types) if _keep_the_value(types[i:]) and (is_float(dtype) or not floating))
    for eqn in x.path:
        if eqn.primitive.name in trails.MARKS or eqn in x.casts[:casts]:
            atom = inlining.repeat(eqn, atom, eqns)
    return inlining.reshape(atom, shape, at, eqns)


def _may_gain(eqn: JaxprEqn, plain: JaxprEqn) -> bool:
    """Whether a scaled product may beat `plain`, which reads the factor as the program makes it."""
    product = eqn.params["product"]
    avals, factor = product.by_role(avals_of(*eqn.invars)), product.scaling.factor
    if product.config.batch_invariant:  # Sizes must not decide what is rounded.
        return True
    if any(avals[table].size == avals[factor].size for table in product.tables):
        return False
    if not may_fall_back(product):
        return True
    # The other factor may have to be written out, so it must be small beside the copy that is saved.
    other = math.prod(size for size in avals[drop("ab", factor)].shape if isinstance(size, int))
    if not product.ragged and avals[factor].size < 2 * other:
        return False
    # With no blocks and no batch, XLA applies the scales inside its own dot on a GPU, so only splitting K can gain.
    labels, wide = product.labels, plain.params["product"]
    if not (product.scaling.steps or product.ragged or drop(keep(labels["a"], labels["b"]), product.summed)):
        by_term = any(keep(labels[table], product.summed) for table in product.tables)
        if by_term or isinstance(route(wide, wide.by_role(avals_of(*plain.invars)), "cuda"), str):
            return False
    direct, explicit = Absorbed(product, {}, avals, NO_FACTS), product.sharding is not None
    return any(not isinstance(best_route(direct, platform, explicit=explicit)[2], str) for platform in PLATFORMS)

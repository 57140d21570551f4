"""Recognises the kernels' activations, by comparing a program's formula with the one that `jax.nn` traces to."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk._product.dtypes import allowing_64_bits
from jax_splitk._product.labels import avals_of
from jax_splitk._product.xla import ACTIVATE
from jax_splitk._rewrite import inlining
from jax_splitk._rewrite.dataflow import Graph, variables
from jax_splitk._rules.jaxpr_values import open_jaxpr

_REACH = 24  # Gelu has 8 equations. The search also meets some of what follows them.
_COMMUTATIVE = (lax.add_p, lax.mul_p)
_OTHERS = (lax.integer_pow_p, lax.logistic_p, lax.max_p, lax.tanh_p)

Formulas = Mapping[Var, Hashable]


def activation_of(x: Var, graph: Graph) -> tuple[str, list[JaxprEqn]] | None:
    """The activation that is all that the program does with `x`, and its equations."""
    known, eqns = _known(avals_of(x)[0].dtype), []
    formulas: dict[Var, Hashable] = {x: "x"}
    for eqn in graph.descendants(x, _REACH):
        for var in variables(eqn.invars):
            if not isinstance(source := _before_renaming(var, graph), Var):
                formulas[var] = _value(source, {})
        if (formula := _formula(eqn, formulas)) is None:
            continue
        formulas[eqn.outvars[0]] = formula
        eqns.append(eqn)
        if formula in known:
            inner = [x, *(eqn.outvars[0] for eqn in eqns[:-1])]
            private = all(graph.users[var] and set(graph.users[var]) <= set(eqns) for var in inner)
            return (known[formula], eqns) if private else None
    return None


def _before_renaming(atom: Any, graph: Graph) -> Any:
    while (eqn := graph.maker(atom)) and _only_renames(eqn):
        atom = eqn.invars[0]
    return atom


def _only_renames(eqn: JaxprEqn) -> bool:
    """Inside `shard_map` a literal is first made to vary, and from jax 0.12 on it then loses its weak type."""
    same_type = len({aval.dtype for aval in avals_of(*eqn.invars, *eqn.outvars) if isinstance(aval, ShapedArray)}) == 1
    return eqn.primitive.name in ("pvary", "convert_element_type") and same_type


@functools.cache
def _known(dtype: np.dtype) -> dict[Hashable, str]:
    with allowing_64_bits(dtype):
        jaxprs = {name: jax.make_jaxpr(f)(ShapedArray((), dtype)) for name, f in ACTIVATE.items() if name}
    return {_of_function(open_jaxpr(jaxpr), ["x"]): name for name, jaxpr in jaxprs.items()}


def _formula(eqn: JaxprEqn, formulas: Formulas) -> Hashable:
    """Equal for results that are computed alike. None for anything but a function of `x` and of literals."""
    arguments = [_value(atom, formulas) for atom in eqn.invars]
    if None in arguments or len(eqn.outvars) != 1 or eqn.effects:
        return None
    if body := inlining.body_of(eqn):
        return _of_function(body, arguments)
    if eqn.primitive.name == "custom_jvp_call":
        # It has a derivative of its own, so only the very same function will do.
        return open_jaxpr(eqn.params["call_jaxpr"]).debug_info.func_src_info, *arguments
    if _only_renames(eqn) and isinstance(arguments[0], bytes):  # A literal.
        return arguments[0]
    if eqn.primitive in (*_COMMUTATIVE, *_OTHERS):
        operands = frozenset(arguments) if eqn.primitive in _COMMUTATIVE else tuple(arguments)
        return eqn.primitive, frozenset(eqn.params.items()), operands
    return None


def _of_function(jaxpr: Jaxpr, arguments: list[Hashable]) -> Hashable:
    if len(jaxpr.eqns) > _REACH:
        return None
    formulas = dict(zip(jaxpr.invars, arguments, strict=True))
    for eqn in jaxpr.eqns:
        formulas.update(dict.fromkeys(eqn.outvars, _formula(eqn, formulas)))
    return _value(jaxpr.outvars[0], formulas)


def _value(atom: Any, formulas: Formulas) -> Hashable:
    if isinstance(atom, Var):
        return formulas.get(atom)
    return None if atom.aval.shape else np.asarray(atom.val, atom.aval.dtype).tobytes()

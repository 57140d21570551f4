"""Writes new equations, and flattens calls of `jit` for a rule that has to change equations on both sides of one."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.sharding import Sharding

from jax_splitk._product.dtypes import allowing_64_bits
from jax_splitk._product.labels import avals_of
from jax_splitk._rules.jaxpr_values import open_jaxpr


def inline(jaxpr: Jaxpr, arguments: Sequence[Any], eqns: list[JaxprEqn]) -> list[Any]:
    """Adds its equations to `eqns`, with new variables and no plain calls. Returns its results."""
    names: dict[Var, Any] = dict(zip(jaxpr.invars, arguments, strict=True))
    for eqn in jaxpr.eqns:
        if body := body_of(eqn):
            results = inline(body, _read(eqn.invars, names), eqns)
        else:
            results = [Var(var.aval) for var in eqn.outvars]
            eqns.append(eqn.replace(invars=_read(eqn.invars, names), outvars=results))
        names.update(zip(eqn.outvars, results, strict=True))
    return _read(jaxpr.outvars, names)


def opened(jaxpr: Jaxpr, calls: Container[JaxprEqn]) -> tuple[Jaxpr, dict[JaxprEqn, JaxprEqn]]:
    """It with some calls inlined, and for each of the new equations the one that it comes from."""
    names: dict[Var, Any] = {}
    origins = {}
    for eqn in jaxpr.eqns:
        eqns: list[JaxprEqn] = []
        if eqn in calls and (body := body_of(eqn)):
            names.update(zip(eqn.outvars, inline(body, _read(eqn.invars, names), eqns), strict=True))
        else:
            eqns.append(eqn.replace(invars=_read(eqn.invars, names)))
        origins.update(dict.fromkeys(eqns, eqn))
    return jaxpr.replace(eqns=list(origins), outvars=_read(jaxpr.outvars, names)), origins


def _read(atoms: Sequence[Any], names: Mapping[Var, Any]) -> list[Any]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def emit(function: Callable[..., jax.Array], atoms: Sequence[Any], at: JaxprEqn, eqns: list[JaxprEqn]) -> Any:
    """Adds the equations of a function, in the context of another."""
    with at.ctx.manager, allowing_64_bits(*(aval.dtype for aval in avals_of(*at.outvars, *atoms))):
        jaxpr = jax.make_jaxpr(function)(*avals_of(*atoms)).jaxpr
    (result,) = inline(jaxpr, atoms, eqns)
    return result


def reshape(atom: Any, shape: Sequence[Any], at: JaxprEqn, eqns: list[JaxprEqn]) -> Any:
    if atom.aval.shape == tuple(shape):
        return atom
    traced = emit(lambda x: lax.reshape(x, shape), [atom], at, eqns).aval
    # It is traced outside any `shard_map`, where JAX forgets along which mesh axes an array varies.
    result = Var(atom.aval.update(shape=traced.shape, sharding=traced.sharding))
    eqns[-1] = eqns[-1].replace(outvars=[result])
    return result


def repeat(eqn: JaxprEqn, atom: Any, eqns: list[JaxprEqn]) -> Var:
    """Adds an elementwise equation again, with an operand of another shape."""
    (made,), new, params = avals_of(*eqn.outvars), atom.aval, eqn.params
    if eqn.primitive is lax.convert_element_type_p:
        aval, params = new.update(dtype=made.dtype, weak_type=made.weak_type), params | {"sharding": None}
    else:
        aval = made.update(shape=new.shape, dtype=new.dtype, weak_type=new.weak_type, sharding=new.sharding)
    result = Var(aval)
    eqns.append(eqn.replace(invars=[atom], outvars=[result], params=params))
    return result


def live(eqns: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """Those that lead to a result. None may have an effect."""
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
            kept.append(eqn)
    return kept[::-1]


def body_of(eqn: JaxprEqn) -> Jaxpr | None:
    """Of a `jit` that says nothing of where or how its arrays are kept."""
    if eqn.primitive.name != "jit":
        return None
    params, body = eqn.params, open_jaxpr(eqn.params["jaxpr"])
    placed = any(isinstance(x, Sharding) for x in (*params["in_shardings"], *params["out_shardings"]))
    laid_out = any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
    if placed or laid_out or body.constvars or any(inner.ctx != eqn.ctx for inner in body.eqns):
        return None
    return body

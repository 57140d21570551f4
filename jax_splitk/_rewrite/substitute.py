"""Puts the primitive in place of each `dot_general` of a jaxpr, and of the jaxprs inside it.

Equations are swapped one for one, with the same types, so nothing is traced again and no other primitive needs a rule.
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_splitk._config import Config
from jax_splitk._lowering import route
from jax_splitk._product.dtypes import BF16, F16, F32
from jax_splitk._product.labels import Product, avals_of, drop, explicit_sharding, fresh_labels
from jax_splitk._rewrite.makings import record_makings
from jax_splitk._rewrite.tracing import Traced, trace
from jax_splitk._rules.primitive import product_p

# Their jaxprs are not lowered as ordinary XLA programs, or only stand for something else.
OPAQUE = frozenset({"pallas_call", "core_map", "mpmd_map", "custom_partitioning", "composite"})

# JAX caches compilations by the identity of a jaxpr, so the same one must come back each time. None means unchanged.
_results: weakref.WeakKeyDictionary[Any, dict[Config, Any]] = weakref.WeakKeyDictionary()


def substitute(jaxpr: Any, config: Config) -> Any:
    """Takes and returns a `Jaxpr` or a `ClosedJaxpr`."""
    known = _results.setdefault(jaxpr, {})
    if config not in known:
        result = _substitute(jaxpr, config)
        known[config] = None if result is jaxpr else result
    return known[config] or jaxpr


def evaluate(traced: Traced, config: Config) -> Any:
    """Runs a traced call with its dots replaced."""
    closed = record_makings(substitute(traced.jaxpr, config))
    return traced.finish(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *traced.arrays))


def is_unreduced(*avals: Any) -> bool:
    """Whether a sharding leaves a sum across devices pending, which only XLA's dot knows how to do."""
    return any(x.sharding.spec.unreduced or x.sharding.spec.reduced or x.mat.unreduced or x.mat.reduced for x in avals)


def _product_of(dot: JaxprEqn, config: Config) -> Product:
    """The product that a `dot_general` equation computes."""
    (a_summed, b_summed), (a_batch, b_batch) = dot.params["dimension_numbers"]
    lhs, rhs, result = avals_of(*dot.invars, *dot.outvars)
    labels = fresh_labels()
    a = "".join(next(labels) for _ in range(lhs.ndim))
    shared = {j: a[i] for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True)}
    b = "".join(shared.get(j) or next(labels) for j in range(rhs.ndim))
    return Product(
        inputs=(("a", a), ("b", b)),
        out="".join(a[i] for i in a_batch) + drop(a, b) + drop(b, a),
        summed="".join(a[i] for i in a_summed),
        preferred=result.dtype,
        dtype=result.dtype,
        weak_type=result.weak_type,
        precision=dot.params["precision"],
        config=config,
        sharding=explicit_sharding(result),
    )


def _substitute(jaxpr: Any, config: Config) -> Any:
    inner = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
    if inner is not jaxpr:  # Before jax 0.11, a closed jaxpr wraps an open one.
        result = substitute(inner, config)
        return jaxpr if result is inner else jaxpr.replace(jaxpr=result)

    users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
    for user, atoms in [*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)]:
        for atom in atoms:
            if isinstance(atom, Var):
                users[atom].append(user)

    eqns: list[JaxprEqn] = []
    folded: set[JaxprEqn] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.dot_general_p:
            eqns.append(_replace_dot(eqn, config, users, folded))
        elif eqn not in folded:
            eqns.append(_replace_inside(eqn, config))
    return jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)


def _replace_dot(
    dot: JaxprEqn, config: Config, users: dict[Var, list[JaxprEqn | None]], folded: set[JaxprEqn]
) -> JaxprEqn:
    """Also takes over a transpose or a rounding of the result, which would be one more kernel after a custom call."""
    product, avals = _product_of(dot, config), avals_of(*dot.invars)
    (result,) = dot.outvars
    if is_unreduced(*avals, result.aval):
        route.check_unreduced(product)
        return dot

    while len(users[result]) == 1 and (user := users[result][0]) is not None and user.ctx == dot.ctx:
        longer = _followed_by(product, user)
        if longer is None:
            break
        folded.add(user)
        product, (result,) = longer, user.outvars
    route.check(product, product.by_role(avals))
    return dot.replace(primitive=product_p, params={"product": product}, outvars=[result])


def _followed_by(product: Product, eqn: JaxprEqn) -> Product | None:
    """One product that also does what `eqn` does to its result, if there is one."""
    if eqn.primitive is lax.transpose_p:
        return product.with_result("".join(product.out[axis] for axis in eqn.params["permutation"]))
    if eqn.primitive is lax.convert_element_type_p:
        before, after = avals_of(*eqn.invars, *eqn.outvars)
        rounds = before.dtype == F32 and after.dtype in (F16, BF16)
        if (rounds or before.dtype == after.dtype) and before.sharding == after.sharding:
            return product.replace(dtype=after.dtype, weak_type=after.weak_type)
    return None


def _replace_inside(eqn: JaxprEqn, config: Config) -> JaxprEqn:
    if eqn.primitive.name in OPAQUE:
        return eqn
    params = {name: _replace_in_param(value, config) for name, value in eqn.params.items()}
    # Custom derivatives are traced only when they are needed.
    for name in params.keys() & {"jvp_jaxpr_fun", "fwd_jaxpr_thunk"}:
        params[name] = _in_traced_rule(params[name], config)
    if eqn.primitive.name == "custom_vjp_call":
        params["bwd"] = _in_backward_rule(params["bwd"], config)
    return eqn if all(params[name] is value for name, value in eqn.params.items()) else eqn.replace(params=params)


def _replace_in_param(value: Any, config: Config) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return substitute(value, config)
    if isinstance(value, tuple):
        items = [_replace_in_param(item, config) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", tuple)(items)
    return value


@linear_util.transformation2
def _in_traced_rule(rule: Callable[..., Any], config: Config, *arguments: Any) -> Any:
    jaxpr, *rest = rule(*arguments)
    return substitute(jaxpr, config), *rest


@linear_util.transformation2
def _in_backward_rule(rule: Callable[..., Any], config: Config, *arguments: Any) -> Any:
    return evaluate(trace(lambda: rule(*arguments)), config)

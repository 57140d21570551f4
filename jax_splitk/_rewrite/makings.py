"""Records in each product of a jaxpr how its factors are made.

Lowering cannot see a value's later users, nor what a caller passes to the function that it is in. A whole jaxpr shows
both, and with the record, lowering and `report` decide on the same facts.
"""

import weakref
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jax_splitk._lowering.route import may_fall_back
from jax_splitk._product.labels import avals_of
from jax_splitk._product.origins import with_makings
from jax_splitk._rewrite.foreign import is_jaxprs
from jax_splitk._rules.jaxpr_values import Scope, open_jaxpr
from jax_splitk._rules.primitive import product_p

# JAX caches compilations by the identity of a jaxpr, so the same changes must give the same one each time.
_results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
_has_choices: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def record_makings(jaxpr: Any) -> Any:
    """Takes and returns a `Jaxpr` or a `ClosedJaxpr`."""
    return _in_jaxpr(jaxpr, Scope(open_jaxpr(jaxpr)))


def _in_jaxpr(jaxpr: Any, scope: Scope) -> Any:
    """A function that is called twice may come back as two, if its arguments are made differently."""
    eqns = scope.jaxpr.eqns
    changes = tuple((index, change) for index, eqn in enumerate(eqns) if (change := _changed_params(eqn, scope)))
    if not changes:
        return jaxpr
    known = _results.setdefault(jaxpr, {})
    if changes not in known:
        eqns = list(eqns)
        for index, change in changes:
            eqns[index] = eqns[index].replace(params={**eqns[index].params, **dict(change)})
        result = scope.jaxpr.replace(eqns=eqns)
        # Before jax 0.11, a closed jaxpr wraps an open one.
        known[changes] = result if jaxpr is scope.jaxpr else jaxpr.replace(jaxpr=result)
    return known[changes]


def _changed_params(eqn: JaxprEqn, scope: Scope) -> tuple[tuple[str, Any], ...]:
    if _is_a_choice(eqn):
        product = eqn.params["product"]
        values, avals = product.by_role(map(scope.value, eqn.invars)), product.by_role(avals_of(*eqn.invars))
        recorded = with_makings(product, values, avals)
        return () if recorded == product else (("product", recorded),)
    params = {name: _in_param(value, eqn, scope) for name, value in eqn.params.items()}
    return tuple((name, value) for name, value in params.items() if value is not eqn.params[name])


def _in_param(value: Any, eqn: JaxprEqn, scope: Scope) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr) and _holds_a_choice(open_jaxpr(value)):
        return _in_jaxpr(value, scope.inner(eqn, open_jaxpr(value)))
    if isinstance(value, tuple) and is_jaxprs(value):
        items = [_in_param(item, eqn, scope) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", tuple)(items)
    return value


def _is_a_choice(eqn: JaxprEqn) -> bool:
    return eqn.primitive is product_p and may_fall_back(eqn.params["product"])


def _holds_a_choice(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _has_choices:
        inner = (open_jaxpr(x) for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
        _has_choices[jaxpr] = any(map(_is_a_choice, jaxpr.eqns)) or any(map(_holds_a_choice, inner))
    return _has_choices[jaxpr]

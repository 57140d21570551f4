"""Rules for `jet` and `sparsify`, the transforms of `jax.experimental` that need one for every primitive."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import jet

from jax_splitk._config import for_derivatives
from jax_splitk._lowering import route
from jax_splitk._product import xla
from jax_splitk._product.dtypes import epilogue_type, is_inexact
from jax_splitk._product.labels import LATER_ROLES, Product
from jax_splitk._product.scaling import without_scaling
from jax_splitk._rules.ordered_sum import ordered_sum_p
from jax_splitk._rules.primitive import bind, product_p
from jax_splitk._rules.rounded import rounded_p


def _taylor(primals: Sequence[Any], series: Sequence[Any], *, product: Product) -> tuple[jax.Array, Any]:
    """The sum's Taylor coefficients are a Cauchy product, added before it is rounded. `jet` does the epilogue."""
    terms = product.by_role([x, *rest] for x, rest in zip(primals, series, strict=True))
    result, fixed = bind(product, product.by_role(primals)), product.by_role(primals)
    if product.scaling:
        product, terms = _widened(product, terms)
    dtype = epilogue_type(product.preferred) if is_inexact(product.dtype) else product.dtype
    bare = product.bare(dtype).replace(config=for_derivatives(product.config))

    def coefficient(order: int) -> jax.Array:
        if product.kind == "reduce":
            return bind(bare, {"a": terms["a"][order]})
        products = (bind(bare, fixed | {"a": terms["a"][i], "b": terms["b"][order - i]}) for i in range(order + 1))
        total: jax.Array = functools.reduce(operator.add, products)
        return total

    epilogue = {role: x for role, x in terms.items() if role in LATER_ROLES}

    def finish(total: jax.Array, *arrays: jax.Array) -> jax.Array:
        operands = fixed | dict(zip(epilogue, arrays, strict=True))
        if product.activation != "relu":
            return xla.finish(product, total, bare.out, operands)
        # `jet` fails on the custom derivative of `jax.nn.relu`.
        before = xla.finish(product.before_gate().replace(activation=None), total, bare.out, operands)
        return xla.through_gate(product, jnp.maximum(before, 0), operands)

    inputs = [list(map(coefficient, range(len(terms["a"])))), *epilogue.values()]
    _, coefficients = jet.jet(finish, [x[0] for x in inputs], [x[1:] for x in inputs], factorial_scaled=False)
    return result, coefficients


def _widened(product: Product, terms: dict[str, list[Any]]) -> tuple[Product, dict[str, list[Any]]]:
    assert product.scaling
    factor, fixed = product.scaling.factor, {role: x[0] for role, x in terms.items()}
    varying = {role: terms[role] for role in product.coded if is_inexact(fixed[role].dtype)}

    def widen(*arrays: jax.Array) -> jax.Array:
        return without_scaling(product, fixed | dict(zip(varying, arrays, strict=True)))[1][factor]

    inputs = varying.values()
    first, rest = jet.jet(widen, [x[0] for x in inputs], [x[1:] for x in inputs], factorial_scaled=False)
    return without_scaling(product, fixed)[0], terms | {factor: [first, *rest]}


def register_sparse_rules() -> None:
    """Called on each use of the library. Importing `jax.experimental.sparse` is slow, so that is left to the user."""
    sparse = sys.modules.get("jax.experimental.sparse.transform")
    if sparse is not None and hasattr(sparse, "sparsify"):
        sparse.sparse_rules_bcoo[product_p] = sparse.sparse_rules_bcsr[product_p] = _sparse
        sparse.sparse_rules_bcoo[ordered_sum_p] = sparse.sparse_rules_bcoo[lax.reduce_sum_p]
        sparse.sparse_rules_bcoo[rounded_p] = sparse.sparse_rules_bcsr[rounded_p] = lambda environment, x: [x]


def _sparse(environment: Any, *values: Any, product: Product) -> Any:
    if not route.may_fall_back(product):
        raise route.refusal(product, "no kernel takes a sparse operand")
    sparsify = sys.modules["jax.experimental.sparse.transform"].sparsify_raw
    results, _ = sparsify(lambda *arrays: xla.compute(product, product.by_role(arrays)))(environment, *values)
    return results


jet.jet_rules[product_p] = _taylor  # type: ignore[assignment]
jet.deflinear(ordered_sum_p)
jet.deflinear(rounded_p)
register_sparse_rules()

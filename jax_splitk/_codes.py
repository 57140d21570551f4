"""Passes a `Quantized` through a function that was written for arrays, so that its products read the codes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_splitk._lowering.views import nominal_size
from jax_splitk._product.axes import arranged, permuted
from jax_splitk._product.dtypes import holds, is_complex
from jax_splitk._product.labels import Product, Scaling, drop, keep
from jax_splitk._product.scaling import with_scaling
from jax_splitk._quantized import Quantized
from jax_splitk._rules.jaxpr_values import open_jaxpr
from jax_splitk._rules.primitive import bind, product_p


def call_with_codes(function: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """Traces the function on the arrays that they stand for, so that shapes, promotion and errors are an array's."""
    types = [jax.typeof(x.values).update(dtype=x.dtype) if isinstance(x, Quantized) else x for x in operands]
    (result,) = _evaluate(jax.make_jaxpr(function)(*types), [x for x in operands if x is not None])
    array: jax.Array = _widened(result)
    return array


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = open_jaxpr(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            results = _apply(eqn, read(eqn.invars))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return read(jaxpr.outvars)


def _apply(eqn: JaxprEqn, inputs: Sequence[Any]) -> Any:
    if any(isinstance(x, Quantized) for x in inputs):
        name, w, params = eqn.primitive.name, inputs[0], eqn.params
        if eqn.primitive is product_p:
            return _multiply(params["product"], params["product"].by_role(inputs))
        if name == "jit":
            return _evaluate(params["jaxpr"], inputs)
        if name == "transpose":
            return w._transpose(params["permutation"])
        if name == "squeeze":
            return w._squeeze(params["dimensions"])
        if name == "pvary":  # `bind` does the same.
            return w
        if name == "convert_element_type" and holds(params["new_dtype"], w.dtype):
            return w._as(params["new_dtype"])
    return eqn.primitive.bind(*map(_widened, inputs), **eqn.primitive.get_bind_params(eqn.params))


def _multiply(product: Product, operands: dict[str, Any]) -> jax.Array:
    """A product has one scaled factor, so of two the smaller is widened. Invariant bits cannot depend on sizes."""
    readable = [role for role in product.factors if _can_read(product, role, operands[role])]
    if not product.config.batch_invariant:
        readable.sort(key=lambda role: nominal_size(operands[role].shape))
    factor = readable[-1] if readable else None
    arrays = {role: x if role == factor else _widened(x) for role, x in operands.items()}
    if factor is None:
        return bind(product, arrays)

    w, labels, other = operands[factor], product.labels[factor], drop("ab", factor)
    axes = dict(zip(labels, w._checked_axes(), strict=True))
    if w.order is not None:  # The other factor is put in the order of the stored columns.
        (label,) = (label for label, axis in axes.items() if axis.reordered)
        beside = drop(product.labels[other], label) + label
        x = arranged(arrays[other], product.labels[other], beside)
        product, arrays[other] = product.with_input(other, beside), permuted(x, w.order.reshape(-1), x.ndim - 1)

    whole = [index for index, axis in enumerate(axes.values()) if axis.step is None]
    steps = tuple((label, axis.step) for label, axis in axes.items() if axis.step not in (None, 1))
    own = drop(labels, (labels[index] for index in whole))
    product = with_scaling(product, Scaling(factor, steps, w.dtype), own, None if w.zeros is None else own)
    tables = {role: lax.squeeze(x, whole) for role, x in zip(product.tables, w._tables, strict=True)}
    return bind(product, arrays | tables | {factor: w.values})


def _can_read(product: Product, role: str, w: Any) -> bool:
    if not isinstance(w, Quantized) or product.kind != "gemm" or is_complex(product.preferred):
        return False
    labels = product.labels[role]
    if product.ragged and product.ragged.group not in labels:
        return False
    if w.order is None:
        return True
    varying = [label for label, size in zip(labels, w.order.shape, strict=True) if size != 1]
    return len(varying) == 1 and bool(keep(product.summed, varying))


def _widened(x: Any) -> Any:
    return x.dequantize() if isinstance(x, Quantized) else x

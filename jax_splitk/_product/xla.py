"""A product, and its epilogue, in JAX's own operations: the fallback, and the parts of derivatives around the dots."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk._product import ragged
from jax_splitk._product.axes import arranged, repeated
from jax_splitk._product.dtypes import F32, complex_type, epilogue_type, holds, is_complex, narrowest_holder
from jax_splitk._product.labels import EPILOGUE_ROLES, GATE, LATER_ROLES, Product, drop, relabel, union
from jax_splitk._product.scaling import without_scaling

ACTIVATE: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


def compute(product: Product, operands: Mapping[str, jax.Array]) -> jax.Array:
    shape = product.shape(operands)
    if 0 in shape:
        return jnp.zeros(shape, product.dtype, out_sharding=product.sharding)
    if product.ragged and product.sharding:  # JAX has no rules for the masks and gathers on an explicit mesh.
        automatic = functools.partial(compute, product.replace(sharding=None))
        result: jax.Array = jax.sharding.auto_axes(automatic, out_sharding=product.sharding)(dict(operands))
        return result
    product, operands = without_scaling(product, operands, into_dot=True)
    a, b = operands["a"], operands["b"]
    # JAX would widen mixed operands all the way to the preferred type, and lose the 16-bit tensor cores.
    common = narrowest_holder(a.dtype, b.dtype)
    if product.preferred == F32 and common is not None and holds(F32, common) and max(a.itemsize, b.itemsize) > 1:
        a, b = convert(a, common), convert(b, common)
    if product.ragged:
        return finish(product, *ragged.total(product, {**operands, "a": a, "b": b}), operands)
    total = lax.dot_general_p.bind(
        a,
        b,
        dimension_numbers=product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.preferred,
        out_sharding=relabel(product.sharding, product.out, product.natural),
    )
    return finish(product, total, product.natural, operands)


def without_loads(product: Product, operands: Mapping[str, jax.Array]) -> tuple[Product, dict[str, jax.Array]]:
    """Computes the factors that a kernel would have made as it read. The arrays are one device's."""
    labels, sizes, arrays = product.labels, product.sizes(operands), dict(operands)
    for load in product.loads:
        roles, first = product.roles_of(load.factor), labels[load.factor]
        order = drop(union(*(labels[role] for role in roles)), first) + first
        dtype = complex_type(load.dtype) if is_complex(arrays[load.factor].dtype) else load.dtype
        real = epilogue_type(dtype)
        terms = {role: repeated(convert(arrays.pop(role), real), labels.pop(role), order, sizes) for role in roles}
        blocks = [terms[role] for role in load.blocks]
        x = lax.concatenate(blocks, order.index(load.joined)) if load.joined else blocks[0]
        x = x - terms[load.shift] if load.shift in terms else x
        if load.weights in terms:
            x = x / terms[load.weights] if load.divides else x * terms[load.weights]
        arrays[load.factor], labels[load.factor] = convert(x.conj() if load.conjugate else x, dtype), order
    inputs = tuple((role, labels[role]) for role in product.labels if role in labels)
    return product.replace(inputs=inputs, loads=()), arrays


def finish(product: Product, total: jax.Array, labels: str, operands: Mapping[str, jax.Array]) -> jax.Array:
    """Applies the epilogue to a finished sum, whose axes are `labels`."""
    product, operands = ragged.with_bias_by_row(product, operands)
    result = align(product, total, labels)
    for step, dtype in product.written:
        result = convert(result, dtype)
        if step in LATER_ROLES:
            term = align(product, convert(operands[step], dtype), product.labels[step])
            result = result * term if step in ("alpha", GATE) else result + term
        elif step == "activation":
            result = ACTIVATE[product.activation](result)
    if product.has_epilogue and not product.written:
        terms = epilogue_terms(product, operands)
        result = convert(result, epilogue_type(product.preferred))
        if "alpha" in terms:
            result *= terms["alpha"]
        if "c" in terms:
            result += scale_unless_zero(terms["beta"], terms["c"]) if "beta" in terms else terms["c"]
        if "bias" in terms:
            result += terms["bias"]
        result = ACTIVATE[product.activation](result)
    return broadcast(product, convert(result, product.dtype), product.shape(operands))


def through_gate(product: Product, x: jax.Array, operands: Mapping[str, jax.Array]) -> jax.Array:
    """The product's result, where `x` is that of `product.before_gate()`."""
    if GATE not in product.labels:
        return x
    return align(product, x, product.before_gate().out) * align(product, operands[GATE], product.labels[GATE])


def epilogue_terms(product: Product, operands: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Those of `operands` that belong to the epilogue, in its type and aligned with the result."""
    dtype = epilogue_type(product.preferred)
    roles = [role for role in operands if role in EPILOGUE_ROLES]
    return {role: align(product, convert(operands[role], dtype), product.labels[role]) for role in roles}


def scale_unless_zero(beta: jax.Array, c: jax.Array) -> jax.Array:
    """`beta * c`, where a zero `beta` hides an Inf or NaN."""
    return jnp.where(beta == 0, jnp.zeros((), c.dtype), beta * c)


def align(product: Product, x: jax.Array, labels: str) -> jax.Array:
    """Gives `x` the result's axes, with size 1 where it lacks one, and the result's sharding."""
    if product.sharding is not None:
        x = jax.reshard(x, relabel(product.sharding, product.out, labels))
    return arranged(x, labels, product.out)


def broadcast(product: Product, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape, out_sharding=product.sharding)


def convert(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Like `astype`, but leaves a weak type alone and drops an imaginary part without a warning."""
    if x.dtype == dtype:
        return x
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        x = lax.real(x)
    return lax.convert_element_type(x, dtype)

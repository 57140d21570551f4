"""A product with one axis cut into groups, and what that means in JAX's own operations.

A negative size counts as 0, and groups stop at the end of the axis, here as in the kernels.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk._product.axes import arranged, repeated
from jax_splitk._product.dtypes import I32, epilogue_type
from jax_splitk._product.labels import GROUP_OFFSET, GROUP_ROLES, GROUP_SIZES, Product, Size, drop, keep, relabel, union

Arrays = Mapping[str, jax.Array]


def as_int32(x: jax.Array) -> jax.Array:
    """Sizes or an offset of any integer type. What is out of range stays out of range."""
    given, wanted = jnp.iinfo(x.dtype), jnp.iinfo(I32)
    if given.max > wanted.max:
        x = lax.clamp(np.array(max(given.min, wanted.min), x.dtype), x, np.array(wanted.max, x.dtype))
    return lax.convert_element_type(x, I32)


def ends_of(sizes: jax.Array, extent: Size, axis: int) -> jax.Array:
    """Where each group ends. No sum overflows."""
    end = jnp.asarray(extent, I32)
    return lax.associative_scan(lambda x, y: x + jnp.minimum(y, end - x), jnp.clip(as_int32(sizes), 0, end), axis=axis)


def owners(product: Product, operands: Arrays) -> tuple[jax.Array, str]:
    """Which held group each index of the cut axis is in, or their number if it is in none. Also its labels."""
    assert product.ragged
    (cut, group, held), labels = product.ragged, product.labels
    extent, batch = product.sizes(operands)[cut], product.grouped
    ends = ends_of(arranged(operands[GROUP_SIZES], labels[GROUP_SIZES], batch + cut + group), extent, len(batch) + 1)
    index = arranged(lax.iota(I32, extent), cut, batch + cut + group)
    number = local = jnp.sum(index >= ends, -1, dtype=I32)
    if GROUP_OFFSET in labels:
        offset = jnp.clip(as_int32(operands[GROUP_OFFSET]), -held, ends.shape[-1])
        local = number - arranged(offset, labels[GROUP_OFFSET], batch + cut)
    return jnp.where((number < ends.shape[-1]) & (local >= 0) & (local < held), local, held), batch + cut


def with_bias_by_row(product: Product, operands: Arrays) -> tuple[Product, dict[str, jax.Array]]:
    """Gives each row the bias of its group, or 0."""
    labels = product.labels
    if not product.ragged or product.ragged.group not in labels.get("bias", ""):
        return product, dict(operands)
    (cut, group, _), (owner, by_row) = product.ragged, owners(product, operands)
    order = keep(product.out, by_row + labels["bias"])
    bias, axis = arranged(operands["bias"], labels["bias"], order.replace(cut, group)), order.index(cut)
    bias = jnp.pad(bias, [(0, int(i == axis)) for i in range(bias.ndim)])
    rows = jnp.take_along_axis(bias, arranged(owner, by_row, order), axis, mode="clip")
    return product.with_input("bias", order), {**operands, "bias": rows}


def bias_as_product(product: Product, operands: Arrays) -> tuple[Product, dict[str, jax.Array]]:
    """What the bias adds, as a column of ones by it.

    Its transpose is a ragged sum. That of a gather is a scatter, whose order varies from run to run.
    """
    labels, sizes = product.labels, product.sizes(operands)
    rows = keep(product.out, product.grouped + drop(product.out, labels["bias"]))
    ones = jnp.ones([sizes[x] for x in rows], product.dtype, out_sharding=relabel(product.sharding, product.out, rows))
    groups = {role: labels[role] for role in GROUP_ROLES if role in labels}
    outer = product.replace(
        inputs=(("a", rows), ("b", labels["bias"]), *groups.items()),
        summed="",
        preferred=epilogue_type(product.preferred),
        precision=(lax.Precision.HIGHEST,) * 2,
        scaling=None,
        makings=(),
    )
    return outer, {"a": ones, "b": operands["bias"], **{role: operands[role] for role in groups}}


def with_one_sum(product: Product, operands: Arrays) -> tuple[Product, dict[str, jax.Array]]:
    """Where more than the cut axis is summed, as in the gradient of a `vmap`, sorts all the terms by group."""
    assert product.ragged
    (cut, group, held), labels, sizes = product.ragged, product.labels, product.sizes(operands)
    batch, terms = drop(product.grouped, product.summed), math.prod(sizes[label] for label in product.summed)

    def flattened(x: jax.Array, own: str) -> tuple[jax.Array, str]:
        rest = drop(own, batch + product.summed)
        x = repeated(x, own, batch + product.summed + rest, sizes)
        return x.reshape(*(sizes[label] for label in batch), terms, *(sizes[label] for label in rest)), rest

    owner, _ = flattened(*owners(product, operands))
    order = jnp.argsort(owner, stable=True)
    inputs, arrays = {}, {}
    for role in product.factors:
        x, rest = flattened(operands[role], labels[role])
        inputs[role] = batch + cut + rest
        arrays[role] = jnp.take_along_axis(x, arranged(order, batch + cut, inputs[role]), len(batch), mode="clip")
    inputs[GROUP_SIZES] = batch + group
    arrays[GROUP_SIZES] = jnp.sum(owner[..., None] == lax.iota(I32, held).reshape(*[1] * owner.ndim, held), -2, I32)
    return product.replace(inputs=tuple(inputs.items()), summed=cut), arrays


def total(product: Product, operands: Arrays) -> tuple[jax.Array, str]:
    """The sum without its epilogue, and its labels."""
    assert product.ragged
    (cut, group, held), labels, sizes = product.ragged, product.labels, product.sizes(operands)
    lhs, rhs = "ab" if cut in labels["a"] else "ba"
    x, y, given = labels[lhs], labels[rhs], operands[GROUP_SIZES]
    # Some back ends have an instruction for the usual forms, which adds the sizes up in 32 bits.
    usual = len(x) == len(drop(y, group)) == 2 and keep(x, y) == product.summed and len(product.summed) == 1
    fits = isinstance(sizes[cut], int) and 0 < sizes[cut] * held < 2**31
    if usual and (fits or not product.bounds_sizes) and given.shape == (held,) and GROUP_OFFSET not in labels:
        numbers = lax.RaggedDotDimensionNumbers(
            (([x.index(product.summed)], [y.index(product.summed)]), ([], [])),
            lhs_ragged_dimensions=[x.index(cut)],
            rhs_group_dimensions=[y.index(group)] if group in y else [],
        )
        bounded = jnp.clip(as_int32(given), 0, sizes[cut]) if product.bounds_sizes else given
        result = lax.ragged_dot_general(
            operands[lhs], operands[rhs], bounded, numbers, product.precision, product.preferred
        )
        return result, keep(group + x + drop(y, group), product.out)
    dense, arrays = _masked(product, operands)
    result = lax.dot_general(arrays["a"], arrays["b"], dense.dimension_numbers, product.precision, product.preferred)
    return result, dense.natural


def _masked(product: Product, operands: Arrays) -> tuple[Product, dict[str, jax.Array]]:
    """A dense product, with a copy for each group of whatever is cut, which is zero outside that group."""
    assert product.ragged
    (cut, group, held), sizes = product.ragged, product.sizes(operands)
    owner, by_index = owners(product, operands)
    labels, arrays = {role: product.labels[role] for role in "ab"}, dict(operands)
    for role in (role for role in "ab" if cut in labels[role]):
        own = union(group, labels[role])
        mask = arranged(owner, by_index, own) == arranged(lax.iota(I32, held), group, own)
        x = repeated(operands[role], labels[role], own, sizes)
        labels[role], arrays[role] = own, lax.select(jnp.broadcast_to(mask, x.shape), x, lax.full_like(x, 0))
    summed = product.summed + drop(group, product.out)
    return product.replace(inputs=tuple(labels.items()), summed=summed, ragged=None), arrays

"""The one primitive behind every public function: its type, its eager evaluation and its `vmap` rule."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, xla
from jax.sharding import NamedSharding, PartitionSpec

from jax_splitk._lowering import route
from jax_splitk._product.dtypes import is_inexact
from jax_splitk._product.labels import GROUP_ROLES, Product, partitions
from jax_splitk._product.xla import finish

product_p = Primitive("jax_splitk")
product_p.def_impl(functools.partial(xla.apply_primitive, product_p))


def bind(product: Product, operands: Mapping[str, jax.Array]) -> jax.Array:
    """Applies the primitive to those of `operands` that the product names."""
    arrays = vary_alike([operands[role] for role in product.labels])
    result: jax.Array = product_p.bind(*arrays, product=product)
    if isinstance(result, jax.core.Tracer):
        show_to_checkify(result)
    return result


def bind_as_written(product: Product, operands: Mapping[str, jax.Array]) -> jax.Array:
    """A product with a folded epilogue as the sum alone, and then the program's own steps."""
    bare = product.bare(product.written[0][1])
    return finish(product, bind(bare, operands), bare.out, operands)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, every operand of a primitive must vary over the same mesh axes."""
    varying = frozenset().union(*(jax.typeof(x).mat.varying for x in arrays))
    missing = [tuple(varying - jax.typeof(x).mat.varying) for x in arrays]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]


def show_to_checkify(result: jax.Array) -> None:
    """`checkify` looks for NaNs only in the results of JAX's own primitives, and has no public way to add one.

    So a product is followed by a sum over no axes. Nothing uses it, and it is never compiled.
    """
    if is_inexact(result.dtype):
        lax.reduce_sum(result, ())


@product_p.def_abstract_eval
def _result_type(*avals: ShapedArray, product: Product) -> ShapedArray:
    operands = product.by_role(avals)
    route.check(product, operands)
    mesh = next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), avals[0].sharding.mesh)
    result: ShapedArray = avals[0].update(
        shape=product.shape(operands),
        dtype=product.dtype,
        weak_type=product.weak_type,
        sharding=product.sharding or NamedSharding(mesh, PartitionSpec()),
    )
    return result


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, product: Product
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return product_p.bind(*arrays, product=product), None
    new, operands, mapped = product.fresh_label(), product.by_role(arrays), product.by_role(dims)
    for role in _following(product, {role for role, dim in mapped.items() if dim is not None}):
        operands[role], mapped[role] = lax.broadcast(operands[role], [axis.size]), 0
    inputs = tuple(
        (role, labels if dim is None else labels[:dim] + new + labels[dim:])
        for (role, labels), dim in zip(product.inputs, mapped.values(), strict=True)
    )
    sharding = product.sharding
    if sharding is not None:
        spec = PartitionSpec(axis.explicit_mesh_axis, *partitions(sharding, product.out).values())
        sharding = NamedSharding(sharding.mesh, spec)
    return bind(product.replace(inputs=inputs, out=new + product.out, sharding=sharding), operands), 0


def _following(product: Product, mapped: set[str]) -> set[str]:
    """The factors that must be mapped too: codes have the labels of their tables, and what is cut of its sizes."""
    roles = set()
    if product.scaling and mapped & set(product.tables):
        roles.add(product.scaling.factor)
    if product.ragged and mapped & set(GROUP_ROLES):
        roles.update(role for role in product.factors if product.ragged.cut in product.labels[role])
    return roles - mapped


batching.fancy_primitive_batchers[product_p] = _batch

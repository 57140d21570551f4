"""Moves an array's axes by their labels, and keeps its sharding."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_splitk._product.labels import Size, explicit_sharding, keep, positions


def arranged(x: jax.Array, labels: str, wanted: str) -> jax.Array:
    """Gives `x` the axes `wanted`, with size 1 where it lacks one."""
    x = lax.transpose(x, positions(labels, keep(wanted, labels)))
    return lax.expand_dims(x, [axis for axis, label in enumerate(wanted) if label not in labels])


def repeated(x: jax.Array, labels: str, wanted: str, sizes: Mapping[str, Size]) -> jax.Array:
    """Gives `x` the axes `wanted`, and repeats it along those that it lacks."""
    sizes, present = {**sizes, **dict(zip(labels, x.shape, strict=True))}, keep(wanted, labels)
    x = lax.transpose(x, positions(labels, present))
    return lax.broadcast_in_dim(x, [sizes[label] for label in wanted], positions(wanted, present))


def sharded_like(x: jax.Array, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """For work that JAX has no rules for on an explicit mesh, such as a gather or a reshape that cuts a shard."""
    sharding = explicit_sharding(jax.typeof(x))
    return function if sharding is None else jax.sharding.auto_axes(function, out_sharding=sharding)


def permuted(x: jax.Array, places: jax.Array, axis: int) -> jax.Array:
    """`places` broadcasts to `x`, and has the index along `axis` that each element comes from."""

    def gather(x: jax.Array, places: jax.Array) -> jax.Array:
        # An index for each element: a gather of whole columns ends in a transpose, which XLA on a CPU folds into a bf16
        # dot that it then cannot run.
        return jnp.take_along_axis(x, jnp.broadcast_to(places, x.shape), axis, mode="clip")

    return sharded_like(x, gather)(x, places)

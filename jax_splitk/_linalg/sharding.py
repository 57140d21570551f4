"""Factors a matrix whose rows are spread over devices: each factors its own, and all factor the gathered triangles.

Batch axes keep their sharding, and columns are gathered.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from jax_splitk._linalg import local
from jax_splitk._linalg.local import RESULTS, Job
from jax_splitk._product.dtypes import allowing_64_bits
from jax_splitk._rules.sharding import as_manual

Function = Callable[..., Sequence[jax.Array]]


def split_of(job: Job, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The mesh axes of each batch axis and of the rows: those of the first array that has any."""
    rank = len(arrays[0].shape)
    splits = [(*x.sharding.spec.partitions, *[None] * rank)[: rank - 1] for x in arrays]
    *batch, rows = next(filter(any, splits), splits[0])
    return *batch, None if job == "basis" else rows


def result_specs(job: Job, split: tuple[Any, ...]) -> tuple[PartitionSpec, ...]:
    last = {"square": (None, None), "values": (None,), "tall": (split[-1], None)}
    return tuple(PartitionSpec(*split[:-1], *last[kind]) for kind in RESULTS[job])


def over_explicit_mesh(job: Job, platform: str, mesh: Any, avals: Sequence[Any]) -> Function:
    split = split_of(job, avals)
    spec = PartitionSpec(*split, None)

    def function(*blocks: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            results: Sequence[jax.Array] = jax.shard_map(
                _per_device(job, platform, split[-1], avals[0].shape[-2]),
                in_specs=spec,
                out_specs=result_specs(job, split),
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )(*(jax.reshard(block, spec) for block in blocks))
        return results

    return function


def over_automatic_mesh(job: Job, platform: str, avals: Sequence[Any]) -> Function:
    def partition(mesh: Any, arguments: Sequence[Any], _: Any) -> tuple[Any, ...]:
        split = split_of(job, arguments)
        per_device = as_manual(_per_device(job, platform, split[-1], arguments[0].shape[-2]))
        results = tuple(NamedSharding(mesh, spec) for spec in result_specs(job, split))
        return mesh, per_device, results, (NamedSharding(mesh, PartitionSpec(*split, None)),) * len(arguments)

    batch = "".join(f"batch{axis} " for axis in range(avals[0].ndim - 2))
    operands = [f"rows cols{index}" for index in range(len(avals))]
    results = [{"square": "i j", "values": "k", "tall": "rows l"}[kind] for kind in RESULTS[job]]
    rule = " -> ".join(", ".join(batch + axes for axes in side) for side in (operands, results))
    whole = [axis for axis in " ".join(operands + results).split() if axis != "rows" or job == "basis"]
    partitioned = custom_partitioning(lambda *blocks: tuple(local.factor(job, platform, *blocks)))
    partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=tuple(dict.fromkeys(whole)))

    def function(*blocks: jax.Array) -> Sequence[jax.Array]:
        # The compilation cache sees the program but not the callback, so the program has to name what it depends on.
        with set_xla_metadata(jax_splitk=f"{job}_v2"):
            results: Sequence[jax.Array] = partitioned(*blocks)
        return results

    return function


def _per_device(job: Job, platform: str, axes: Any, rows: Any) -> Function:
    """`axes` are the mesh axes that split the rows, of which there are `rows` in all."""

    def per_device(*blocks: jax.Array) -> tuple[jax.Array, ...]:
        # On an automatic mesh this is traced while XLA compiles, outside the lowering rule.
        with allowing_64_bits(blocks[0].dtype):
            return across_devices(*blocks) if axes else tuple(local.factor(job, platform, *blocks))

    def across_devices(*blocks: jax.Array) -> tuple[jax.Array, ...]:
        index, own_rows = lax.axis_index(axes), blocks[0].shape[-2]
        if own_rows * math.prod(map(lax.axis_size, axes if isinstance(axes, tuple) else (axes,))) != rows:
            # XLA fills the last shards with anything at all. Rows of zeros at the end stay zero in Q, at any rank.
            is_real = (index * own_rows + jnp.arange(own_rows) < rows)[:, None]
            blocks = tuple(jnp.where(jnp.broadcast_to(is_real, block.shape), block, 0) for block in blocks)
        *q, r = local.factor("qr" if "tall" in RESULTS[job] else "r", platform, *blocks)
        first, *rest = local.factor(job, platform, lax.all_gather(r, axes, axis=r.ndim - 2, tiled=True))
        if q:
            share = lax.dynamic_slice_in_dim(first, index * r.shape[-2], r.shape[-2], -2)
            first = jnp.matmul(q[0], share, precision="highest")
        return first, *rest

    return per_device

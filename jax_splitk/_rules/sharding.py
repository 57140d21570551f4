"""Runs a product across devices: each computes its own block, and a sharded K ends in one all-reduce.

XLA cannot partition a custom call by itself, and would gather the operands onto every device. On an explicit mesh the
shardings are in the types and `shard_map` does the work. On an automatic one XLA calls back once it has chosen them.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
from jax import lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_splitk._lowering.views import nominal_size
from jax_splitk._product import xla
from jax_splitk._product.dtypes import allowing_64_bits, kernel_types
from jax_splitk._product.labels import SLICE, Product, drop, keep, partitions
from jax_splitk._product.origins import Facts
from jax_splitk._rules.shards import Split, count

Local = Callable[[Product, Mapping[str, jax.Array], Facts], jax.Array]


def mode_of(ctx: mlir.LoweringRuleContext) -> Literal["local", "explicit", "automatic", "opaque"]:
    """How to partition. "opaque" means that XLA will do it where no callback can reach."""
    context, mesh = ctx.module_context.axis_context, ctx.avals_out[0].sharding.mesh
    exporting = ctx.module_context.lowering_parameters.for_export
    if isinstance(context, mlir.ShardingContext):
        if context.num_devices == 1:
            return "local"
        automatic, reachable = bool(mesh.auto_axes) or not mesh.explicit_axes, not exporting
    else:
        undivided = set(context.mesh.axis_names) - set(context.manual_axes) - set(mesh.explicit_axes)
        automatic, reachable = any(context.mesh.shape[name] > 1 for name in undivided), False
    if automatic and reachable:
        return "automatic"
    if mesh.explicit_axes:
        return "explicit"
    return "opaque" if automatic else "local"


def on_each_device(product: Product, avals: Mapping[str, ShapedArray]) -> tuple[Product, dict[str, ShapedArray]]:
    """One device's share of the product and of each operand, on an explicit mesh."""
    assert product.sharding is not None
    return _choose_split(product, avals, product.sharding).local_types(avals)


def over_explicit_mesh(
    local: Local, product: Product, facts: Facts, avals: Mapping[str, ShapedArray]
) -> Callable[..., jax.Array]:
    assert product.sharding is not None
    mesh = product.sharding.mesh
    split = _choose_split(product, avals, product.sharding)
    specs = split.operand_specs

    def function(*arrays: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            result = jax.shard_map(
                _per_device(local, product, facts, avals, split),
                in_specs=specs,
                out_specs=split.spec(product.out),
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )(*map(jax.reshard, arrays, specs))
            resharded: jax.Array = jax.reshard(result, product.sharding)
        return resharded

    return function


def over_automatic_mesh(local: Local, product: Product, facts: Facts) -> Callable[..., jax.Array]:
    def partition(mesh: Any, arguments: Sequence[Any], result: Any) -> tuple[Any, ...]:
        avals = product.by_role(arguments)
        split = _choose_split(product, avals, result.sharding)
        manual = as_manual(_per_device(local, product, facts, avals, split))
        shardings = tuple(NamedSharding(mesh, spec) for spec in split.operand_specs)
        return mesh, manual, NamedSharding(mesh, split.spec(product.out)), shardings

    def names(labels: str) -> list[str]:
        return [f"axis{ord(label)}" for label in labels]

    def rule(index: int, role: str) -> str:
        """An array has a name of its own for an axis along which it has a size of its own."""
        labels = product.labels.get(role, product.out)
        suffixes = [f"of{index}" if label in product.joined + product.counted(role) else "" for label in labels]
        return " ".join(map(str.__add__, names(labels), suffixes))

    partitioned = custom_partitioning(lambda *arrays: local(product, product.by_role(arrays), facts))
    partitioned.def_partition(
        partition,
        sharding_rule=", ".join(map(rule, itertools.count(1), product.labels)) + " -> " + rule(0, "out"),
        reduction_factors=tuple(names(keep(product.labels["a"], product.summed))),  # Must be in order of appearance.
    )

    def function(*arrays: jax.Array) -> jax.Array:
        # The compilation cache sees the program but not the callback, so the program has to name what it depends on.
        with set_xla_metadata(jax_splitk=_fingerprint(product, facts)):
            result: jax.Array = partitioned(*arrays)
        return result

    return function


def as_manual(per_device: Callable[..., Any]) -> Callable[..., Any]:
    """Sharding annotations from the caller's explicit axes must not outlive partitioning."""

    def manual(*arrays: jax.Array) -> Any:
        current = jax.sharding.get_abstract_mesh()
        types = dict.fromkeys(current.axis_names, AxisType.Manual)
        with jax.sharding.use_abstract_mesh(current.update_axis_types(types) if current.explicit_axes else current):
            return per_device(*arrays)

    return manual


def with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """JAX lowers without devices, but `custom_partitioning` wants some, only to rebuild a mesh of the right shape."""
    module: Any = ctx.module_context
    context = module.axis_context
    if context.device_assignment is not None:
        return ctx
    mesh = context.abstract_mesh or ctx.avals_out[0].sharding.mesh
    context = dataclasses.replace(
        context,
        device_assignment=tuple(module.get_backend().devices()[: context.num_devices]),
        abstract_mesh=_finest_mesh(context.num_devices) if mesh.empty else mesh,
    )
    return ctx.replace(module_context=module.replace(axis_context=context))


def _choose_split(product: Product, avals: Mapping[str, Any], result: NamedSharding) -> Split:
    """Gives each mesh axis to at most one label, moving as little data as it can."""
    factors = sorted(product.factors, key=lambda role: -nominal_size(avals[role].shape))
    held = [partitions(avals[role].sharding, product.labels[role]) for role in factors]
    agreed = [(label, held[0][label]) for label in product.summed if held[0][label] == held[-1][label]]
    wishes = [*agreed, *partitions(result, product.out).items()]
    # Where only a factor is split, the result must be gathered or summed afterwards, unless the factor is smaller.
    for role, entries in zip(factors, held, strict=True):
        if nominal_size(avals[role].shape) > nominal_size(product.shape(avals)):
            wishes += [
                wish for wish in entries.items() if wish[0] not in product.summed or not product.config.batch_invariant
            ]
    # The slices of `partials` are defined on the whole of K, and blocks lie side by side on one device.
    whole = product.summed + SLICE if product.kind == "partials" else product.joined

    split: dict[str, tuple[str, ...]] = {}
    for label, entry in wishes:
        axes = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        taken = {axis for others in split.values() for axis in others}
        uneven = product.ragged and label == product.ragged.group and product.ragged.held % count(result.mesh, axes)
        if axes and label not in split and label not in whole and taken.isdisjoint(axes) and not uneven:
            split[label] = axes
    return Split(product, product.sizes(avals), result.mesh, split)


def _per_device(
    local: Local, product: Product, facts: Facts, avals: Mapping[str, Any], split: Split
) -> Callable[..., jax.Array]:
    if facts.same and any(split.spec(product.labels[a]) != split.spec(product.labels[b]) for a, b in product.twins):
        facts = dataclasses.replace(facts, same=False)
    accumulator = kernel_types(product, avals, None).total

    def per_device(*arrays: jax.Array) -> jax.Array:
        # On an automatic mesh this is traced while XLA compiles, outside the lowering rule.
        with allowing_64_bits(accumulator, product.dtype, *(aval.dtype for aval in avals.values())):
            result = summed_across_devices(*split.localised(product.by_role(arrays)))
        # Where the groups are dealt out, each row comes from one device and is zero on the others.
        group_axes = split.axes_of(drop(product.ragged.group, product.out) if product.ragged else "")
        return lax.psum(result, group_axes) if group_axes else result

    def summed_across_devices(product: Product, operands: Mapping[str, jax.Array]) -> jax.Array:
        summed_axes = split.axes_of(product.summed)
        if not summed_axes:
            return local(product, operands, facts)
        bare = product.bare(accumulator).replace(preferred=accumulator)
        factors, known = {role: operands[role] for role in bare.labels}, facts
        if bare.loads and any(map(split.is_padded, bare.summed)):
            # A shift or a weight would undo the zeros of the padding.
            (bare, factors), known = xla.without_loads(bare, factors), dataclasses.replace(facts, same=False)
        factors |= {role: split.zero_padding(factors[role], bare.labels[role]) for role in product.factors}
        return xla.finish(product, lax.psum(local(bare, factors, known), summed_axes), bare.out, operands)

    return per_device


def _finest_mesh(devices: int) -> AbstractMesh:
    """One axis per prime factor, for operands that carry no mesh."""
    factors: list[int] = []
    for factor in range(2, devices + 1):
        while devices % (math.prod(factors) * factor) == 0:
            factors.append(factor)
    return AbstractMesh(tuple(factors), tuple(f"factor{index}" for index in range(len(factors))))


def _fingerprint(product: Product, facts: Facts) -> str:
    return "v" + hashlib.sha256(repr((product, facts)).encode()).hexdigest()

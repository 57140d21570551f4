"""The primitive behind `linalg`: its types, its `vmap` rule and its lowering. The solvers supply the derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import batching, mlir, xla
from jax.interpreters.mlir import ir
from jax.sharding import NamedSharding

from jax_splitk import _native
from jax_splitk._linalg import local, sharding
from jax_splitk._linalg.local import RESULTS, Job
from jax_splitk._product.dtypes import allowing_64_bits
from jax_splitk._product.labels import avals_of
from jax_splitk._rules.planning import Plan, describe_device, is_offloaded
from jax_splitk._rules.sharding import mode_of, with_devices

factor_p = Primitive("jax_splitk_factor")
factor_p.multiple_results = True
factor_p.def_impl(functools.partial(xla.apply_primitive, factor_p))


def factor(job: Job, *blocks: jax.Array) -> Sequence[jax.Array]:
    """The blocks' types differ only in their numbers of columns. Together they are no wider than they are tall."""
    results: Sequence[jax.Array] = factor_p.bind(*blocks, job=job)
    return results


@factor_p.def_abstract_eval
def _result_types(*avals: ShapedArray, job: Job) -> list[ShapedArray]:
    *batch, rows, _ = avals[0].shape
    n, dtype = sum(aval.shape[-1] for aval in avals), avals[0].dtype
    kinds = {"square": ((n, n), dtype), "values": ((n,), jnp.finfo(dtype).dtype), "tall": ((rows, n), dtype)}
    specs = sharding.result_specs(job, sharding.split_of(job, avals))
    mesh = next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), avals[0].sharding.mesh)
    return [
        avals[0].update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=NamedSharding(mesh, spec))
        for (shape, dtype), spec in zip((kinds[kind] for kind in RESULTS[job]), specs, strict=True)
    ]


def plan_factorisation(eqn: JaxprEqn, device: jax.Device | str | None) -> Plan:
    """As on one device that held the whole matrix."""
    platform = "cpu" if is_offloaded(eqn.ctx) else describe_device(device)[0]
    blocks = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals_of(*eqn.invars)]
    with allowing_64_bits(blocks[0].dtype):
        steps = str(jax.make_jaxpr(functools.partial(local.factor, eqn.params["job"], platform))(*blocks))
    if local.QR_TARGET in steps:
        return Plan(kernel="tsqr", reason="the matrix is tall")
    if local.SVD_TARGET in steps:
        return Plan(kernel="jacobi", reason="the matrix is small")
    return Plan(reason=f"no kernel on {platform} is faster than jnp.linalg for this size")


def _batch(axis: Any, blocks: Sequence[jax.Array], dims: Sequence[int | None], *, job: Job) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = factor(job, *blocks)
        return results, [None] * len(results)
    at_front = functools.partial(batching.bdim_at_front, size=axis.size, mesh_axis=axis.explicit_mesh_axis)
    results = factor(job, *map(at_front, blocks, dims))
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, job: Job, platform: str) -> Sequence[ir.Value]:
    avals: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    platform = "cpu" if is_offloaded(ctx.jaxpr_eqn_ctx) else platform
    if platform in local.KERNEL_PLATFORMS and not ctx.module_context.lowering_parameters.for_export:
        _native.require(platform)
    mode = mode_of(ctx)
    with allowing_64_bits(avals[0].dtype):
        if mode == "explicit":
            function = sharding.over_explicit_mesh(job, platform, results[0].sharding.mesh, avals)
            lowered: Sequence[ir.Value] = mlir.lower_fun(function)(ctx, *values)
            return lowered

        function, inner = functools.partial(local.factor, job, platform), ctx
        if mode == "automatic":
            function, inner = sharding.over_automatic_mesh(job, platform, avals), with_devices(ctx)
        # The arrays are one device's, or XLA's to partition, so their types say nothing of the mesh.
        inner = inner.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in avals])
        lowered = mlir.lower_fun(function)(inner, *values)
        return [lower_with_sharding_in_types(ctx, *pair) for pair in zip(lowered, results, strict=True)]


batching.fancy_primitive_batchers[factor_p] = _batch
mlir.register_lowering(factor_p, functools.partial(_lower, platform="other"))
for _platform in local.KERNEL_PLATFORMS:
    mlir.register_lowering(factor_p, functools.partial(_lower, platform=_platform), platform=_platform)

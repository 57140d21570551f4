"""Lowers the primitive to a custom call or to XLA's dot, on one device or many."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.mlir import lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jax_splitk import _native
from jax_splitk._lowering import custom_call
from jax_splitk._lowering.call import Call
from jax_splitk._lowering.route import check_offloaded, may_fall_back, refusal, route
from jax_splitk._lowering.sharing import shared_calls
from jax_splitk._lowering.stacking import Stack
from jax_splitk._product import xla
from jax_splitk._product.dtypes import allowing_64_bits, epilogue_type
from jax_splitk._product.history import without_unit_axes
from jax_splitk._product.labels import GATE, Product, keep, positions
from jax_splitk._product.origins import Absorbed, Facts, absorb
from jax_splitk._rules import sharding
from jax_splitk._rules.mlir_groups import Member, lower_in_group
from jax_splitk._rules.mlir_values import MlirValue
from jax_splitk._rules.planning import best_route, is_offloaded
from jax_splitk._rules.primitive import bind, product_p
from jax_splitk._rules.scalar_bodies import enclosing_body, in_scalar_body


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, product: Product) -> Sequence[ir.Value]:
    given: Sequence[Any] = ctx.avals_in
    with allowing_64_bits(product.preferred, product.dtype, *(aval.dtype for aval in given)):
        body = enclosing_body()
        if body is None:
            return _lower_for_each_platform(ctx, values, product)
        if not may_fall_back(product):
            raise refusal(product, in_scalar_body(body))
        return _lower_to_dot(ctx, values, product)


def _lower_to_dot(ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], product: Product) -> Sequence[ir.Value]:
    return _inline(ctx, lambda *arrays: xla.compute(product, product.by_role(arrays)), values, ctx.avals_in)


def _lower_for_each_platform(
    ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], product: Product
) -> Sequence[ir.Value]:
    platforms = ctx.platforms or ctx.module_context.platforms
    if is_offloaded(ctx.jaxpr_eqn_ctx):
        for platform in ctx.module_context.platforms:
            check_offloaded(product, platform)
        platforms = ["cpu"]
    if len(platforms) == 1:
        if product.group and sharding.mode_of(ctx) not in ("explicit", "opaque"):
            return [lower_in_group(Member(ctx, values, product), functools.partial(_lower_group, platforms[0]))]
        return _lower_for(platforms[0], ctx, values, product)

    # JAX would branch for rules that are registered by platform, but fails to for one that is not cached.
    def position() -> jax.Array:
        return lax.platform_dependent(**{name: functools.partial(np.int32, i) for i, name in enumerate(platforms)})

    result_type = mlir.aval_to_ir_type(ctx.module_context, ctx.avals_out[0])
    case = stablehlo.CaseOp([result_type], index=_inline(ctx, position, (), ())[0], num_branches=len(platforms))
    for region, platform in zip(case.regions, platforms, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_(_lower_for(platform, ctx.replace(platforms=[platform]), values, product))
    return list(case.results)


def _lower_group(platform: str, members: Sequence[Member]) -> list[ir.Value]:
    """One result for each member, from as few calls as pay."""
    results = {}
    gates = {index: x.gate for index, x in enumerate(members) if x.gate is not None}
    reads, stacks = shared_calls([_absorb(x.ctx, x.values, x.product) for x in members], gates, platform)
    for merged, call in reads:
        product, ctx = merged.absorbed.product, members[min(merged.parts)].ctx
        aval = ShapedArray(product.shape(merged.absorbed.avals), product.dtype)
        whole = _lower_to_call(platform, ctx.replace(avals_out=[aval]), merged.absorbed, merged.absorbed.avals, call)
        for index, part in merged.parts.items():
            (results[index],) = _inline(members[index].ctx, part.take, whole, [aval])
    if sharding.mode_of(members[0].ctx) == "local":  # Across devices, each product's weights are split their own way.
        for stack in stacks:
            contexts = [members[index].ctx for index in stack.members]
            results.update(zip(stack.members, _lower_stack(platform, contexts, stack), strict=True))
    for index, x in enumerate(members):
        if index not in results:
            values = x.product.by_role(x.values) | ({} if x.gate is None else {GATE: results[x.gate]})
            (results[index],) = _lower_for(platform, x.ctx, list(values.values()), x.product)
    return [results[index] for index in range(len(members))]


def _lower_stack(platform: str, contexts: Sequence[mlir.LoweringRuleContext], stack: Stack) -> Sequence[ir.Value]:
    absorbed = [x.absorbed for x in stack.members.values()]
    if not contexts[0].module_context.lowering_parameters.for_export:
        _native.require(platform)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        remaining = iter(arrays)
        operands = [{role: next(remaining) for role in x.values} for x in absorbed]
        return custom_call.emit_stacked(stack.calls, operands, gated=stack.gated)

    values = [_as_operand(ctx, x, role) for ctx, x in zip(contexts, absorbed, strict=True) for role in x.values]
    types = [ShapedArray(aval.shape, aval.dtype) for x in absorbed for aval in x.avals.values()]
    ctx = contexts[0].replace(avals_in=types, avals_out=[ctx.avals_out[0] for ctx in contexts])
    results: Sequence[ir.Value] = mlir.lower_fun(function, multiple_results=True)(ctx, *values)
    return results


def _absorb(ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], product: Product) -> Absorbed:
    operands = (MlirValue(value, ctx.module_context, explicit=product.sharding is not None) for value in values)
    given: Sequence[Any] = ctx.avals_in
    return absorb(product, product.by_role(operands), product.by_role(given), offloaded=is_offloaded(ctx.jaxpr_eqn_ctx))


def _lower_for(
    platform: str, ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value], product: Product
) -> Sequence[ir.Value]:
    if GATE in product.labels:
        return _inline(ctx, functools.partial(_with_gate_apart, product), values, ctx.avals_in)
    mode = sharding.mode_of(ctx)
    direct, avals, call = best_route(_absorb(ctx, values, product), platform, explicit=mode == "explicit")
    if isinstance(call, str) or (mode == "opaque" and may_fall_back(product)):
        return _lower_to_dot(ctx, values, product)
    return _lower_to_call(platform, ctx, direct, avals, call)


def _with_gate_apart(product: Product, *arrays: jax.Array) -> jax.Array:
    operands = product.by_role(arrays)
    return xla.through_gate(product, bind(product.before_gate().replace(group=0), operands), operands)


def _lower_to_call(
    platform: str, ctx: mlir.LoweringRuleContext, direct: Absorbed, avals: Mapping[str, ShapedArray], call: Call
) -> Sequence[ir.Value]:
    module, result, mode = ctx.module_context, ctx.avals_out[0], sharding.mode_of(ctx)
    if not module.lowering_parameters.for_export and not call.empty:
        _native.require(platform)
        _check_options(call, avals, module, platform)
    product, facts = direct.product, direct.facts
    values = [_as_operand(ctx, direct, role) for role in direct.values]
    types = list(direct.avals.values())
    local = functools.partial(_on_one_device, platform=platform)
    if mode == "explicit":
        return _inline(ctx, sharding.over_explicit_mesh(local, product, facts, direct.avals), values, types)

    # From here on the arrays are one device's, or XLA's to partition, so their types say nothing of the mesh.
    product, types = product.replace(sharding=None), [ShapedArray(aval.shape, aval.dtype) for aval in types]

    def function(*arrays: jax.Array) -> jax.Array:
        return local(product, product.by_role(arrays), facts)

    if mode == "automatic":
        ctx, function = sharding.with_devices(ctx), sharding.over_automatic_mesh(local, product, facts)
    return [lower_with_sharding_in_types(ctx, _inline(ctx, function, values, types)[0], result)]


def _as_operand(ctx: mlir.LoweringRuleContext, absorbed: Absorbed, role: str) -> ir.Value:
    """Gives a value the axes that its type has."""
    operand: Any = absorbed.values[role]
    aval, value = absorbed.avals[role], cast(ir.Value, operand.value)
    if order := absorbed.orders.get(role):
        axes = [axis for axis, size in enumerate(operand.shape) if size != 1]
        moved = dict(zip(axes, positions(order, keep(absorbed.product.labels[role], order)), strict=True))
        value = stablehlo.transpose(value, [axes[moved[i]] if i in moved else i for i in range(len(operand.shape))])

    sizes = iter(without_unit_axes(aval.shape))
    shape = tuple(1 if size == 1 else next(sizes) for size in operand.shape)
    if shape == aval.shape:
        return value
    if None in operand.shape:
        reshape = functools.partial(lax.reshape, new_sizes=aval.shape)
        before, after = ShapedArray(shape, aval.dtype), ShapedArray(aval.shape, aval.dtype)
        return _inline(ctx.replace(avals_out=[after]), reshape, [value], [before])[0]
    return stablehlo.reshape(ir.RankedTensorType.get(aval.shape, ir.RankedTensorType(value.type).element_type), value)


def _on_one_device(product: Product, operands: Mapping[str, jax.Array], facts: Facts, *, platform: str) -> jax.Array:
    call = route(product, operands, platform, facts)
    if isinstance(call, str):
        return xla.compute(*xla.without_loads(product, operands))
    for step in call.before:
        product, operands = step(product, operands)
    # Where vmap maps only the epilogue, one sum serves every entry. And a complex product's epilogue is XLA's.
    bare = product.bare(epilogue_type(product.preferred))
    if (bare.out != product.out and not product.config.batch_invariant) or call.product != product:
        total = _on_one_device(bare, {role: operands[role] for role in bare.labels}, facts, platform=platform)
        return xla.finish(product, total, bare.out, operands)
    constants = {role: value for role, value in facts.constants if role in product.labels}
    return custom_call.emit(call, operands, constants)


def _check_options(call: Call, avals: Mapping[str, ShapedArray], module: mlir.ModuleContext, platform: str) -> None:
    """Asks the planner now, where the device is known, so that what it refuses is not found only at run time."""
    if call.product.kind != "gemm" or may_fall_back(call.product) or module.backend is None:
        return
    device = _present_device(module.backend)
    if device is not None and (device.platform == "cpu") == (platform == "cpu"):
        try:
            custom_call.native_plan(call, avals, _native.describe(device))
        except ValueError as why:
            raise refusal(call.product, why) from None


def _present_device(backend: Any) -> jax.Device | None:
    """None for a client that only compiles, ahead of time, for a device that is somewhere else."""
    try:
        device: jax.Device = backend.local_devices()[0]
        return device if device in jax.local_devices(backend=device.platform) else None
    except (IndexError, RuntimeError):
        return None


def _inline(
    ctx: mlir.LoweringRuleContext, function: Callable[..., jax.Array], values: Sequence[ir.Value], avals: Sequence[Any]
) -> Sequence[ir.Value]:
    results: Sequence[ir.Value] = mlir.lower_fun(function, multiple_results=False)(ctx.replace(avals_in=avals), *values)
    return results


# A cached lowering is a function of its operands' types alone, and could not see how they were made.
mlir.register_lowering(product_p, _lower, cacheable=False)

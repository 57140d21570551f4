"""Writes a described call in the format of docs/custom-calls.md, for XLA or for the planner."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk import _planner
from jax_splitk._config import ACTIVATIONS, REDUCTIONS, SWIZZLES
from jax_splitk._lowering import complex_parts, tables
from jax_splitk._lowering.call import Call
from jax_splitk._lowering.views import M, N, View, known
from jax_splitk._product.axes import repeated
from jax_splitk._product.dtypes import I32, complex_type, is_complex, real_type
from jax_splitk._product.labels import (
    EPILOGUE_ROLES,
    GROUP_OFFSET,
    GROUP_ROLES,
    GROUP_SIZES,
    Shaped,
    Size,
    keep,
    positions,
)
from jax_splitk._product.ragged import as_int32

TARGETS = {kind: f"jax_splitk_{kind}_v1" for kind in ("gemm", "partials", "reduce")}
VERSION_2 = "jax_splitk_gemm_v2"
_ANY_SIZE = 17  # Stands for a symbolic size. It is a multiple of nothing.


def export_safety_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """What to pass to `jax.export.export` as `disabled_checks`.

    JAX refuses to export custom calls that it does not know to be stable. These are: later versions of jax_splitk run
    what this one exports. The process that calls the exported program must import jax_splitk.
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, (*TARGETS.values(), VERSION_2)))


def emit(call: Call, operands: Mapping[str, jax.Array], constants: Mapping[str, float]) -> jax.Array:
    """Computes the product with one custom call. Constant alpha and beta travel as attributes."""
    if call.empty:
        return jnp.zeros(call.product.shape(operands), call.product.dtype)
    (out,) = _launch([call], [_as_viewed(call, operands, constants)], constants)
    return _as_result(call, out, operands)


def emit_stacked(calls: Sequence[Call], operands: Sequence[Mapping[str, jax.Array]], *, gated: bool) -> list[jax.Array]:
    """The results of products with one `a`, from one custom call. If `gated`, the first multiplies the second."""
    arrays = [_as_viewed(call, own, {}) for call, own in zip(calls, operands, strict=True)]
    for later in arrays[1:]:
        del later["a"]
    activations = np.array([ACTIVATIONS.index(call.product.activation) for call in calls], np.int64)
    return list(map(_as_result, calls, _launch(calls, arrays, {}, activations=activations, gated=gated), operands))


def _as_viewed(call: Call, operands: Mapping[str, jax.Array], constants: Mapping[str, float]) -> dict[str, jax.Array]:
    product, sizes, arrays = call.product, call.product.sizes(operands), {}
    for role, dtype in _operand_types(call, operands, constants).items():
        x = as_int32(operands[role]) if role in GROUP_ROLES else lax.convert_element_type(operands[role], dtype)
        x = _arrange(x, product.labels[role], call.layout.views[role], sizes)
        arrays[role] = complex_parts.split(x, *_doubled_axes(call, role)) if _is_split(call, role, x) else x
    arrays |= {load.weights: lax.reciprocal(arrays[load.weights]) for load in product.loads if load.divides}
    return arrays | {b: arrays[a] for a, b in product.twins if call.symmetric}


def _launch(
    calls: Sequence[Call], arrays: Sequence[Mapping[str, jax.Array]], constants: Mapping[str, float], **more: Any
) -> list[jax.Array]:
    """`arrays` has the operands of each of the calls."""
    first, room = calls[0], _workspace_bytes(calls)
    outs = [jax.ShapeDtypeStruct(_real_shape(call, "out"), call.types.for_result(call.product)) for call in calls]
    workspace = [jax.ShapeDtypeStruct((room,), np.uint8)] if first.product.kind == "gemm" else []
    views = [call.layout.views[role] for call, own in zip(calls, arrays, strict=True) for role in own]
    views += [call.layout.views["out"] for call in calls]
    named = {_suffixed(role, index): x for index, own in enumerate(arrays) for role, x in own.items()}
    target, naming = _version(first, named, len(calls))
    options = {name: np.int64(value) if type(value) is int else value for name, value in _options(first).items()}
    results = jax.ffi.ffi_call(target, outs + workspace)(
        *named.values(),
        axes=np.array([axis for view in views for axis in view.axes], np.int64),
        alpha=np.float64(constants.get("alpha", 1)),
        beta=np.float64(constants.get("beta", 1)),
        **naming,
        **options,
        **more,
    )[: len(calls)]
    return list(results if _may_overlap(first, room, results) else lax.optimization_barrier(results))


def _suffixed(name: str, index: int) -> str:
    return f"{name}.{index}" if index else name


def _workspace_bytes(calls: Sequence[Call]) -> Size:
    """The products of a stack use it in turn, if at all."""
    return max(call.workspace_bytes for call in calls) if calls[0].product.kind == "gemm" else 0


def _as_result(call: Call, out: jax.Array, operands: Mapping[str, Shaped]) -> jax.Array:
    product, written = call.product, call.layout.views["out"].labels
    if any(call.types.complex):
        loads = itertools.compress(map(product.load, "ab"), call.types.complex)
        out = complex_parts.combine(out, _doubled_axes(call, "out"), [bool(x and x.conjugate) for x in loads])
    out = lax.reshape(out, list(map(product.sizes(operands).__getitem__, written)))
    out = lax.transpose(out, positions(written, keep(product.out, written)))
    out = lax.reshape(out, product.shape(operands))
    return lax.convert_element_type(out if is_complex(product.dtype) else out.real, product.dtype)


def native_plan(call: Call, operands: Mapping[str, Shaped], device: _planner.Device) -> _planner.Plan:
    """The plan that the handler would pick on `device`. Raises a ValueError if the options cannot be honoured."""
    return _planner.plan(native_call(call, operands), device, known(_workspace_bytes([call]), 2**40))


def native_plan_of_stack(
    calls: Sequence[Call], operands: Sequence[Mapping[str, Shaped]], device: _planner.Device, *, gated: bool
) -> _planner.Plan:
    stack = _planner.stack(list(map(native_call, calls, operands)), gated)
    return _planner.plan(stack, device, _workspace_bytes(calls))


def native_call(call: Call, operands: Mapping[str, Shaped]) -> _planner.Call:
    product = call.product
    arrays: dict[str, Any] = {}
    types = _operand_types(call, operands, {}) | {"out": call.types.for_result(product)}
    for role, dtype in types.items():
        axes = list(zip(_real_shape(call, role), call.layout.views[role].axes, strict=True))
        if role in call.as_complex:
            axes.append(axes.pop(*_doubled_axes(call, role)))
        arrays[role] = _planner.Array(
            real_type(dtype).name, [known(size, _ANY_SIZE) for size, _ in axes], [axis for _, axis in axes]
        )
    for load in product.loads:
        blocks = [arrays.pop(role) for role in load.blocks[1:]]
        shift, weights = arrays.pop(load.shift, None), arrays.pop(load.weights, None)
        arrays[f"{load.factor}_load"] = _planner.Load(load.dtype.name, blocks, shift, weights)
    if scaling := product.scaling:
        scales, zeros, name = arrays.pop(scaling.scales), arrays.pop(scaling.zeros, None), _scaled_type(call).name
        arrays[f"{scaling.factor}_load"] = _planner.Load(name, scales=scales, zeros=zeros, block=call.block)
    if product.ragged:
        arrays["groups"] = _planner.Groups(call.cut, arrays.pop(GROUP_SIZES), arrays.pop(GROUP_OFFSET, None))
    return _planner.Call(product.kind, **arrays, **_options(call))


def _scaled_type(call: Call) -> np.dtype:
    assert call.product.scaling
    return call.types.factors["ab".index(call.product.scaling.factor)]


def _version(call: Call, arrays: Mapping[str, jax.Array], results: int) -> tuple[str, dict[str, Any]]:
    """The earliest target that can express the call, and the attributes that tell it which operand is which."""
    product = call.product
    if product.is_dense and not product.loads and not call.as_complex and results == 1:
        present = sum(1 << bit for bit, role in enumerate(EPILOGUE_ROLES) if role in arrays)
        return TARGETS[product.kind], {"operands": np.int64(present)}
    attributes: dict[str, Any] = {
        "operands": " ".join(arrays),
        "results": " ".join([*(_suffixed("out", index) for index in range(results)), "workspace"]),
        "bits": np.array([jax.dtypes.itemsize_bits(x.dtype) for x in arrays.values()], np.int64),
        **{f"{load.factor}_type": load.dtype.name for load in product.loads},
    }
    if product.scaling:
        attributes[f"{product.scaling.factor}_type"] = _scaled_type(call).name
        attributes[f"{product.scaling.factor}_block"] = np.array(call.block, np.int64)
    if product.ragged:
        attributes["ragged"] = np.int64(call.cut)
    return VERSION_2, attributes


def _doubled_axes(call: Call, role: str) -> list[int]:
    """The positions in an array's view of those of M and N that count complex numbers."""
    axes = call.layout.views[role].axes
    return [axes.index(axis) for axis in itertools.compress((M, N), call.types.complex) if axis in axes]


def _real_shape(call: Call, role: str) -> tuple[Size, ...]:
    return complex_parts.doubled(call.layout.views[role].shape, *_doubled_axes(call, role))


def _is_split(call: Call, role: str, x: jax.Array) -> bool:
    return is_complex(x.dtype) and role not in call.as_complex


def _may_overlap(call: Call, workspace_bytes: Size, results: Sequence[jax.Array]) -> bool:
    """Whether XLA may fuse the call with an update in place, which can put the result over an operand.

    The GPU's handler then writes it to the workspace first. That takes room, and options that can do without it.
    """
    config = call.product.config
    if call.product.kind != "gemm" or config.slices is not None or config.reduction != "auto":
        return False
    spare = workspace_bytes - sum(out.size * out.itemsize for out in results)
    return isinstance(spare, int) and spare >= 0


def _operand_types(call: Call, operands: Mapping[str, Shaped], constants: Mapping[str, float]) -> dict[str, np.dtype]:
    """The operands that the call takes, in order, and their types."""
    unused = {*constants, "c"} if constants.get("beta") == 0 else constants
    epilogue = [role for role in EPILOGUE_ROLES if role in call.product.labels and role not in unused]
    types: dict[str, np.dtype] = {}
    for factor, dtype in zip(call.product.factors, call.types.factors, strict=True):
        like_factor = complex_type if is_complex(operands[factor].dtype) else np.dtype
        if load := call.product.load(factor):
            sums = call.types.accumulator
            types |= {role: operands[role].dtype for role in load.blocks}
            vectors = {load.shift: like_factor(sums), load.weights: sums}
            types |= {role: x for role, x in vectors.items() if role in call.product.labels}
        elif call.product.scaling and call.product.scaling.factor == factor:
            types[factor] = operands[factor].dtype
            types |= {role: tables.type_of(operands[role].dtype, call.types) for role in call.product.tables}
        else:
            types[factor] = like_factor(dtype)
    types |= {role: I32 for role in GROUP_ROLES if role in call.product.labels}
    return types | {role: call.types.for_epilogue(operands[role].dtype) for role in epilogue}


def _options(call: Call) -> dict[str, Any]:
    config = call.product.config
    return {
        "activation": ACTIVATIONS.index(call.product.activation),
        "highest": call.types.highest,
        "symmetric": call.symmetric,
        "slices": min(config.slices or 0, _planner.MAX_SLICES),
        "reduction": REDUCTIONS.index(config.reduction),
        "swizzle": SWIZZLES.index(config.swizzle),
        "batch_invariant": config.batch_invariant,
    }


def _arrange(x: jax.Array, labels: str, view: View, sizes: Mapping[str, Size]) -> jax.Array:
    """Only reshapes, if the view is one of `x`."""
    sizes = {**sizes, **dict(zip(labels, x.shape, strict=True))}  # A block has a width of its own.
    present = keep(labels, view.labels)
    if present != view.labels:
        x = repeated(lax.reshape(x, [sizes[label] for label in present]), present, view.labels, sizes)
    return lax.reshape(x, view.shape)

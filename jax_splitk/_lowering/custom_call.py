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
    return _as_result(call, _launch(call, _as_viewed(call, operands, constants), constants), operands)


def emit_stacked(whole: Call, calls: Sequence[Call], operands: Sequence[Mapping[str, jax.Array]]) -> list[jax.Array]:
    """The result of each of the calls that `whole` stands for."""
    arrays = _as_viewed(calls[0], operands[0], {})
    for index in range(1, len(calls)):
        arrays |= {
            f"{role}.{index}": x for role, x in _as_viewed(calls[index], operands[index], {}).items() if role != "a"
        }
    parts = lax.split(
        _launch(whole, arrays, {}), [call.layout.n for call in calls], whole.layout.views["out"].axes.index(N)
    )
    return list(map(_as_result, calls, parts, operands))


def _as_viewed(call: Call, operands: Mapping[str, jax.Array], constants: Mapping[str, float]) -> dict[str, jax.Array]:
    product, sizes, arrays = call.product, call.product.sizes(operands), {}
    for role, dtype in _operand_types(call, operands, constants).items():
        x = as_int32(operands[role]) if role in GROUP_ROLES else lax.convert_element_type(operands[role], dtype)
        x = _arrange(x, product.labels[role], call.layout.views[role], sizes)
        arrays[role] = complex_parts.split(x, *_doubled_axes(call, role)) if _is_split(call, role, x) else x
    arrays |= {load.weights: lax.reciprocal(arrays[load.weights]) for load in product.loads if load.divides}
    return arrays | {b: arrays[a] for a, b in product.twins if call.symmetric}


def _launch(call: Call, arrays: Mapping[str, jax.Array], constants: Mapping[str, float]) -> jax.Array:
    results = [jax.ShapeDtypeStruct(_real_shape(call, "out"), call.types.for_result(call.product))]
    if call.product.kind == "gemm":
        results.append(jax.ShapeDtypeStruct((call.workspace_bytes,), np.uint8))
    target, naming = _version(call, arrays)
    options = {name: np.int64(value) if type(value) is int else value for name, value in _options(call).items()}
    out, *_ = jax.ffi.ffi_call(target, results)(
        *arrays.values(),
        axes=np.array([axis for role in (*arrays, "out") for axis in call.layout.views[role].axes], np.int64),
        alpha=np.float64(constants.get("alpha", 1)),
        beta=np.float64(constants.get("beta", 1)),
        **naming,
        **options,
    )
    return out if _may_overlap(call, out) else lax.optimization_barrier(out)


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
    workspace_bytes = known(call.workspace_bytes, 2**40) if call.product.kind == "gemm" else 0
    return _planner.plan(native_call(call, operands), device, workspace_bytes)


def native_call(call: Call, operands: Mapping[str, Shaped]) -> _planner.Call:
    product = call.product
    arrays: dict[str, Any] = {}
    types = _operand_types(call, operands, {}) | {"out": call.types.for_result(product)}
    later = {role: [f"{role}.{index}" for index in range(1, call.stacked)] for role in ("b", *product.tables)}
    for role, dtype in (types | {x: types[role] for role, names in later.items() for x in names}).items():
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
    blocks, *further = ([arrays.pop(name) for name in names] for names in later.values())
    if scaling := product.scaling:
        scales, zeros, name = arrays.pop(scaling.scales), arrays.pop(scaling.zeros, None), _scaled_type(call).name
        arrays[f"{scaling.factor}_load"] = _planner.Load(name, blocks, None, None, scales, zeros, call.block, *further)
    elif blocks:
        arrays["b_load"] = _planner.Load(types["b"].name, blocks)
    if product.ragged:
        arrays["groups"] = _planner.Groups(call.cut, arrays.pop(GROUP_SIZES), arrays.pop(GROUP_OFFSET, None))
    return _planner.Call(product.kind, **arrays, **_options(call), stacked=call.stacked > 1)


def _scaled_type(call: Call) -> np.dtype:
    assert call.product.scaling
    return call.types.factors["ab".index(call.product.scaling.factor)]


def _version(call: Call, arrays: Mapping[str, jax.Array]) -> tuple[str, dict[str, Any]]:
    """The earliest target that can express the call, and the attributes that tell it which operand is which."""
    product = call.product
    if product.is_dense and not product.loads and not call.as_complex and call.stacked == 1:
        present = sum(1 << bit for bit, role in enumerate(EPILOGUE_ROLES) if role in arrays)
        return TARGETS[product.kind], {"operands": np.int64(present)}
    attributes: dict[str, Any] = {
        "operands": " ".join(arrays),
        "results": "out workspace",
        "bits": np.array([jax.dtypes.itemsize_bits(x.dtype) for x in arrays.values()], np.int64),
        **{f"{load.factor}_type": load.dtype.name for load in product.loads},
    }
    if product.scaling:
        attributes[f"{product.scaling.factor}_type"] = _scaled_type(call).name
        attributes[f"{product.scaling.factor}_block"] = np.array(call.block, np.int64)
    if product.ragged:
        attributes["ragged"] = np.int64(call.cut)
    return VERSION_2, attributes | ({"stacked": True} if call.stacked > 1 else {})


def _doubled_axes(call: Call, role: str) -> list[int]:
    """The positions in an array's view of those of M and N that count complex numbers."""
    axes = call.layout.views[role].axes
    return [axes.index(axis) for axis in itertools.compress((M, N), call.types.complex) if axis in axes]


def _real_shape(call: Call, role: str) -> tuple[Size, ...]:
    return complex_parts.doubled(call.layout.views[role].shape, *_doubled_axes(call, role))


def _is_split(call: Call, role: str, x: jax.Array) -> bool:
    return is_complex(x.dtype) and role not in call.as_complex


def _may_overlap(call: Call, out: jax.Array) -> bool:
    """Whether XLA may fuse the call with an update in place, which can put the result over an operand.

    The GPU's handler then writes it to the workspace first. That takes room, and options that can do without it.
    """
    config = call.product.config
    if call.product.kind != "gemm" or config.slices is not None or config.reduction != "auto":
        return False
    spare = call.workspace_bytes - out.size * out.itemsize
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

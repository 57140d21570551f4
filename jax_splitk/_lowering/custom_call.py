"""Writes a described call in the format of docs/custom-calls.md, for XLA or for the planner."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk import _planner
from jax_splitk._config import ACTIVATIONS, REDUCTIONS, SWIZZLES
from jax_splitk._lowering.route import Call
from jax_splitk._lowering.views import View
from jax_splitk._product.labels import EPILOGUE_ROLES, Shaped, Size, keep, positions

TARGETS = {kind: f"jax_splitk_{kind}_v1" for kind in ("gemm", "partials", "reduce")}


def export_safety_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """What to pass to `jax.export.export` as `disabled_checks`.

    JAX refuses to export custom calls that it does not know to be stable. These are: later versions of jax_splitk run
    what this one exports. The process that calls the exported program must import jax_splitk.
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS.values()))


def emit(call: Call, operands: Mapping[str, jax.Array], constants: Mapping[str, float]) -> jax.Array:
    """Computes the product with one custom call. Constant alpha and beta travel as attributes."""
    product, views = call.product, call.layout.views
    sizes, shape = product.sizes(operands), product.shape(operands)
    if call.empty:
        return jnp.zeros(shape, product.dtype)

    dtypes = _operand_types(call, operands, constants)
    arrays = {
        role: _arrange(lax.convert_element_type(operands[role], dtype), product.labels[role], views[role], sizes)
        for role, dtype in dtypes.items()
    }
    if call.symmetric:
        arrays["b"] = arrays["a"]
    results = [jax.ShapeDtypeStruct(views["out"].shape, call.types.for_result(product))]
    if product.kind == "gemm":
        results.append(jax.ShapeDtypeStruct((call.workspace_bytes,), np.uint8))
    options = {name: np.int64(value) if type(value) is int else value for name, value in _options(call).items()}
    out, *_ = jax.ffi.ffi_call(TARGETS[product.kind], results)(
        *arrays.values(),
        axes=np.array([axis for role in (*arrays, "out") for axis in views[role].axes], np.int64),
        operands=np.int64(sum(1 << bit for bit, role in enumerate(EPILOGUE_ROLES) if role in arrays)),
        alpha=np.float64(constants.get("alpha", 1)),
        beta=np.float64(constants.get("beta", 1)),
        **options,
    )
    if not _may_overlap(call, out):
        out = lax.optimization_barrier(out)

    written = views["out"].labels
    out = lax.reshape(out, [sizes[label] for label in written])
    out = lax.transpose(out, positions(written, keep(product.out, written)))
    return lax.convert_element_type(lax.reshape(out, shape), product.dtype)


def native_plan(call: Call, operands: Mapping[str, Shaped], device: _planner.Device) -> _planner.Plan:
    """The plan that the handler would pick on `device`. Raises a ValueError if the options cannot be honoured."""
    dtypes = _operand_types(call, operands, {}) | {"out": call.types.for_result(call.product)}
    views = call.layout.views
    arrays: dict[str, Any] = {
        role: _planner.Array(dtype.name, views[role].shape, views[role].axes) for role, dtype in dtypes.items()
    }
    workspace_bytes = call.workspace_bytes if call.product.kind == "gemm" else 0
    return _planner.plan(_planner.Call(call.product.kind, **arrays, **_options(call)), device, workspace_bytes)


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
    epilogue = [role for role in EPILOGUE_ROLES if role in operands and role not in unused]
    factors = dict(zip(call.product.factors, call.types.factors, strict=True))
    return factors | {role: call.types.for_epilogue(operands[role].dtype) for role in epilogue}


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
    present = keep(labels, view.labels)
    if present != view.labels:
        ordered = keep(view.labels, present)
        x = lax.transpose(lax.reshape(x, [sizes[label] for label in present]), positions(present, ordered))
        x = lax.broadcast_in_dim(x, [sizes[label] for label in view.labels], positions(view.labels, ordered))
    return lax.reshape(x, view.shape)

"""Says how a product would run, without running it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import DTypeLike

from jax_splitk import _cpu, _custom_call, _native, _sharding
from jax_splitk._absorb import Origin, absorb
from jax_splitk._config import Config, demands
from jax_splitk._gemm import gemm
from jax_splitk._primitive import product_p
from jax_splitk._route import UNREDUCED, refusal, route
from jax_splitk._tracing import avals_of

_ARITHMETIC = (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.reshape_p, lax.squeeze_p)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How one product runs on one device. The values may change between releases.

    Attributes:
        kernel: The kernel family: `"wgmma"`, `"mma"`, `"fma"`, `"gemv"` or `"cpu"`. `"xla"` means fallback.
        tile: One block's share of the output, as (M, N). `None` for XLA.
        slices: How many parts K is cut into.
        reduction: Where the parts are added, `"cluster"` or `"workspace"`. `"auto"` for XLA.
        swizzle: The order in which blocks take tiles, `"identity"` or `"horizontal"`. `"auto"` for XLA.
        workspace_bytes: The memory that the partial sums need. XLA may set more aside.
        reason: Why the product runs here or in XLA.
    """

    kernel: str = "xla"
    tile: tuple[int, int] | None = None
    slices: int = 1
    reduction: str = "auto"
    swizzle: str = "auto"
    workspace_bytes: int = 0
    reason: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        if self.tile is None:
            return f"{self.kernel}: {self.reason}"
        return (
            f"{self.kernel}: {self.tile[0]} x {self.tile[1]} tiles, {self.slices} slice{'s' * (self.slices != 1)}, "
            f"{self.reduction} reduction, {self.swizzle} swizzle, {self.workspace_bytes:,} bytes of workspace"
        )


def plan(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    config: Config | None = None,
    device: jax.Device | str | None = None,
) -> Plan:
    """How `gemm` would run with these arguments, from the planner that the kernels use.

    Args:
        a, b: Arrays or `jax.ShapeDtypeStruct`s. One object given twice is planned as one array, as in `x.T @ x`.
        device: A `jax.Device`, or a name such as `"H100"` or `"cpu"`, which needs no GPU. By default, JAX's own.
    """

    def product(*arrays: jax.Array) -> jax.Array:
        return gemm(
            arrays[0],
            arrays[-1],
            trans_a=trans_a,
            trans_b=trans_b,
            precision=precision,
            preferred_element_type=preferred_element_type,
            config=config,
        )

    jaxpr = jax.make_jaxpr(product)(*((a,) if a is b else (a, b))).jaxpr
    eqn = next((eqn for eqn in jaxpr.eqns if eqn.primitive is product_p), None)
    return Plan(reason=UNREDUCED) if eqn is None else plan_equation(eqn, makers_in(jaxpr), device)


def makers_in(jaxpr: Jaxpr) -> dict[Var, JaxprEqn]:
    return {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}


def plan_equation(eqn: JaxprEqn, makers: Mapping[Var, JaxprEqn], device: jax.Device | str | None) -> Plan:
    """Takes the same steps as lowering does."""
    product = eqn.params["product"]
    avals = product.by_role(avals_of(*eqn.invars))
    for role, aval in avals.items():
        if not all(isinstance(size, int) for size in aval.shape):
            raise TypeError(f"a plan needs concrete sizes, but {role} has shape {aval.shape}")
    direct = absorb(product, product.by_role(eqn.invars), avals, lambda atom: _origin(atom, makers))
    avals = direct.avals if product.sharding is None else _sharding.local_types(direct.product, direct.avals)
    platform, description = _describe(device)
    call = route(direct.product, avals, platform, direct.facts)
    if isinstance(call, str):
        return Plan(reason=call)
    if call.empty:
        return Plan(reason="the result is empty")
    assert description is not None
    try:
        native = _custom_call.native_plan(call, avals, description)
    except ValueError as why:
        raise refusal(product, why) from None

    layout = call.layout
    if product.kind == "partials":
        reason = "partials has no fallback"
    elif demands(product.config):
        reason = f"Config({demands(product.config)}) asks for it"
    else:
        reason = f"K = {layout.k} is long for an output of {layout.m} x {layout.n}"
    return Plan(
        kernel=native.kernel,
        tile=(native.tile_cols, native.tile_rows) if native.swap else (native.tile_rows, native.tile_cols),
        slices=native.slices,
        reduction="workspace" if native.workspace or not description.hopper else "cluster",
        swizzle=native.swizzle,
        workspace_bytes=native.workspace_bytes,
        reason=reason,
    )


def _describe(device: jax.Device | str | None) -> tuple[str, _cpu.Device | None]:
    """The platform, and the device as the planner sees it if there is a back end."""
    if isinstance(device, str):
        description = _cpu.device_named(device)
        return "cuda" if description.gpu else "cpu", description
    if device is None:
        default = jax.config.jax_default_device
        device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    if not isinstance(device, jax.Device):
        raise TypeError(f'device must be a jax.Device or a name such as "H100", got {device!r}')
    if device.platform == "cpu" or "cuda" in device.client.platform_version.lower():
        return "cpu" if device.platform == "cpu" else "cuda", _native.describe(device)
    return device.device_kind, None


def _origin(atom: Any, makers: Mapping[Var, JaxprEqn]) -> Origin:
    if isinstance(atom, Literal) or atom not in makers:
        return Origin()
    eqn = makers[atom]
    inputs = tuple(eqn.invars)
    if eqn.primitive is lax.transpose_p:
        return Origin("transpose", inputs, eqn.params["permutation"])
    if eqn.primitive is lax.convert_element_type_p:
        before, after = (aval.dtype for aval in avals_of(*inputs, atom))
        return _origin(inputs[0], makers) if before == after else Origin("convert", inputs, before)
    return Origin("arithmetic", inputs) if eqn.primitive in _ARITHMETIC else Origin()

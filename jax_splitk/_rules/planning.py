"""How one equation of the primitive would run on a device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_splitk import _native, _planner
from jax_splitk._config import demands
from jax_splitk._lowering import custom_call, tables
from jax_splitk._lowering.call import Call
from jax_splitk._lowering.route import check_offloaded, refusal, route
from jax_splitk._lowering.sharing import Shared, shared_calls
from jax_splitk._product.labels import GATE, avals_of
from jax_splitk._product.loads import with_loads
from jax_splitk._product.origins import Absorbed, absorb
from jax_splitk._product.scaling import without_scaling
from jax_splitk._rules import sharding
from jax_splitk._rules.jaxpr_values import Scope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How one product runs on one device. The values may change between releases.

    Attributes:
        kernel: The kernel family: `"wgmma"`, `"staged_wgmma"`, `"mma"`, `"fused_mma"`, `"scaled_mma"`,
            `"tma_mma"`, `"scaled_wgmma"`, `"fma"`, `"gemv"` or `"cpu"`, for a factorisation `"tsqr"` or `"jacobi"`, or
            for an invariant sum `"reduce"`. `"xla"` means fallback.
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


def makers_in(jaxpr: Jaxpr) -> Scope:
    """What `plan_equation` needs to know of the jaxpr that an equation is in."""
    return Scope(jaxpr)


def is_offloaded(context: Any) -> bool:
    """Whether an equation with this context is under `compute_on("device_host")`."""
    if hasattr(context, "compute_type"):
        return bool(context.compute_type == "device_host")
    return "device_host" in getattr(context, "configs", ())  # Newer JAX keeps it in a tuple of settings.


def best_route(direct: Absorbed, platform: str, *, explicit: bool) -> tuple[Absorbed, dict[str, Any], Call | str]:
    """The product with its loads if a kernel takes that, or else without. Also one device's types, and the route."""
    for choice in filter(None, (with_loads(direct, platform), tables.as_alpha(direct) or direct)):
        product, avals = choice.product, choice.avals
        if explicit:
            product, avals = sharding.on_each_device(product, avals)
        call = route(product, avals, platform, choice.facts)
        if not isinstance(call, str):
            break
    return choice, avals, call


def plan_equation(eqn: JaxprEqn, makers: Scope, device: jax.Device | str | None) -> Plan:
    """Takes the same steps as lowering does."""
    product = eqn.params["product"]
    for role, aval in product.by_role(avals_of(*eqn.invars)).items():
        if not all(isinstance(size, int) for size in aval.shape):
            raise TypeError(f"a plan needs concrete sizes, but {role} has shape {aval.shape}")
    direct = absorb_equation(eqn, makers)
    platform, description = describe_device(device)
    if direct.facts.offloaded:
        check_offloaded(product, platform)
    _, avals, call = best_route(direct, platform, explicit=product.sharding is not None)
    if isinstance(call, str):
        return Plan(reason=call)
    if call.empty:
        return Plan(reason="the result is empty")
    return _plan_call(call, avals, description)


def plan_group(eqns: Sequence[JaxprEqn], makers: Scope, device: jax.Device | str | None) -> dict[Var, Plan]:
    """For the results of those products of a group that share a call."""
    platform, description = describe_device(device)
    plans: dict[Var, Plan] = {}
    reads, stacks = calls_shared_by(eqns, makers, platform)
    for merged, call in reads:
        plan = _plan_call(call, merged.absorbed.avals, description)
        plan = dataclasses.replace(plan, reason=f"{len(merged.parts)} products share one read: {plan.reason}")
        plans |= {eqns[index].outvars[0]: plan for index in merged.parts}
    for stack in stacks:
        assert description is not None
        avals = [member.absorbed.avals for member in stack.members.values()]
        native = custom_call.native_plan_of_stack(stack.calls, avals, description, gated=stack.gated)
        plan = _explained(stack.calls[0], native, description)
        plan = dataclasses.replace(plan, reason=f"{len(stack.members)} products share one call: {plan.reason}")
        plans |= {eqns[index].outvars[0]: plan for index in stack.members}
    return plans


def calls_shared_by(eqns: Sequence[JaxprEqn], makers: Scope, *platforms: str) -> Shared:
    """Those of each of `platforms`, one after another."""
    places = {eqn.outvars[0]: index for index, eqn in enumerate(eqns)}
    gates = {index: places[gate] for index, eqn in enumerate(eqns) if (gate := gate_of(eqn)) in places}
    products = [absorb_equation(eqn, makers) for eqn in eqns]
    each = [shared_calls(products, gates, platform) for platform in platforms]
    return [x for reads, _ in each for x in reads], [x for _, stacks in each for x in stacks]


def gate_of(eqn: JaxprEqn) -> Var | None:
    gate = eqn.params["product"].by_role(eqn.invars).get(GATE)
    return gate if isinstance(gate, Var) else None


def absorb_equation(eqn: JaxprEqn, makers: Scope) -> Absorbed:
    product = eqn.params["product"]
    values, avals = product.by_role(map(makers.value, eqn.invars)), product.by_role(avals_of(*eqn.invars))
    return absorb(product, values, avals, offloaded=is_offloaded(eqn.ctx))


def _plan_call(call: Call, avals: dict[str, Any], description: _planner.Device | None) -> Plan:
    assert description is not None
    try:
        native = custom_call.native_plan(call, avals, description)
    except ValueError as why:
        raise refusal(call.product, why) from None
    return _explained(call, native, description)


def _explained(call: Call, native: _planner.Plan, description: _planner.Device) -> Plan:
    product, layout = call.product, call.layout
    if product.kind == "partials":
        reason = "partials has no fallback"
    elif demands(product.config):
        reason = f"Config({demands(product.config)}) asks for it"
    elif product.ragged:
        reason = "XLA would multiply every group by all of the ragged axis"
    elif product.scaling:
        reason = "XLA would write the widened weights out"
    else:
        reason = f"K = {layout.k} is long for an output of {layout.m} x {layout.n}"
    if steps := _steps_taken_in(call):
        reason += f", and the kernel takes in {steps}"
    if without_scaling in call.before:
        reason += ", and the weights are widened first"
    return Plan(
        kernel=native.kernel,
        tile=(native.tile_cols, native.tile_rows) if native.swap else (native.tile_rows, native.tile_cols),
        slices=native.slices,
        reduction="workspace" if native.workspace or not description.hopper else "cluster",
        swizzle=native.swizzle,
        workspace_bytes=native.workspace_bytes,
        reason=reason,
    )


def _steps_taken_in(call: Call) -> str:
    product = call.product
    steps = {
        "column blocks": product.joined,
        "a shift": any(load.shift in product.labels for load in product.loads),
        "weights": any(load.weights in product.labels for load in product.loads),
        "block scales": product.scaling,
        "a conjugate": any(load.conjugate for load in product.loads),
    }
    return ", ".join(name for name, present in steps.items() if present) or ("a cast" if product.loads else "")


def describe_device(device: jax.Device | str | None) -> tuple[str, _planner.Device | None]:
    """The platform, and the device as the planner sees it if there is a back end."""
    if isinstance(device, str):
        description = _planner.device_named(device)
        return "cuda" if description.gpu else "cpu", description
    if device is None:
        default = jax.config.jax_default_device
        device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    if not isinstance(device, jax.Device):
        raise TypeError(f'device must be a jax.Device or a name such as "H100", got {device!r}')
    if device.platform == "cpu" or "cuda" in device.client.platform_version.lower():
        return "cpu" if device.platform == "cpu" else "cuda", _native.describe(device)
    return device.device_kind, None

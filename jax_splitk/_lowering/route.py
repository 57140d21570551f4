"""Decides whether a product becomes a custom call or XLA's dot, and describes the call."""

import dataclasses
import math
from collections.abc import Mapping

import jax
from jax.core import ShapedArray

from jax_splitk import _planner
from jax_splitk._config import demands
from jax_splitk._lowering import copies, custom_call, fallback, tables
from jax_splitk._lowering.call import Call, Preparation
from jax_splitk._lowering.views import ROWS, Layout, known, lay_out
from jax_splitk._product.dtypes import F32, KernelTypes, NoKernel, is_complex, kernel_types, names_algorithm, real_type
from jax_splitk._product.history import Making
from jax_splitk._product.labels import Product, Shaped, keep
from jax_splitk._product.loads import has_work
from jax_splitk._product.origins import Facts
from jax_splitk._product.ragged import with_one_sum
from jax_splitk._product.scaling import without_scaling

NO_FACTS = Facts()
PLATFORMS = ("cpu", "cuda")
UNREDUCED = "only XLA's dot takes reduced and unreduced shardings"


def may_fall_back(product: Product) -> bool:
    return product.kind == "gemm" and not demands(product.config)


def refusal(product: Product, why: object) -> ValueError:
    """The error for a product that must be a custom call and cannot be."""
    subject = f"Config({demands(product.config)})" if product.kind == "gemm" else f"jax_splitk.{product.kind}"
    return ValueError(f"{subject} needs a jax_splitk kernel, but {why}")


def check(product: Product, operands: Mapping[str, Shaped]) -> None:
    """Raises now what `route` would raise on every platform."""
    if not may_fall_back(product):
        route(product, operands, None)


def check_unreduced(product: Product) -> None:
    """Raises unless a product with a pending sum across devices may be left to XLA."""
    if not may_fall_back(product):
        raise refusal(product, UNREDUCED)


def check_offloaded(product: Product, platform: str) -> None:
    """Raises unless a program for this platform may compute the product on its host."""
    if platform != "cpu" and not may_fall_back(product):
        # XLA aborts the process on a custom call there.
        raise refusal(product, 'a GPU program cannot run one under compute_on("device_host")')


def route(
    product: Product, operands: Mapping[str, Shaped], platform: str | None, facts: Facts = NO_FACTS
) -> Call | str:
    """The custom call that computes the product, or else the reason to leave it to XLA.

    The call for a complex product leaves the epilogue out.
    """
    if 0 in product.shape(operands) and product.kind == "gemm":
        return "the result is empty"
    if facts.offloaded and may_fall_back(product):
        return "it is offloaded to the host"
    try:
        call = _describe(product, operands, platform, facts)
    except NoKernel as why:
        if may_fall_back(product):
            return str(why)
        raise refusal(product, why) from None
    if platform and may_fall_back(product):
        reason = (
            _fallback_reason(call, operands, platform, facts) if product.is_dense else _other_reason(call, platform)
        )
        if reason:
            return reason
    # Only now, so that the fallback compares with XLA at the precision that was asked for.
    return _at_full_precision(call)


def _describe(product: Product, operands: Mapping[str, Shaped], platform: str | None, facts: Facts) -> Call:
    """Raises NoKernel."""
    if platform is not None and platform not in PLATFORMS:
        raise NoKernel(f"there is no back end for {platform}")
    if product.ragged and product.ragged.cut in product.summed and len(product.summed) > 1:
        return _after(with_one_sum, product, operands, platform)
    try:
        return _as_it_is(product, operands, platform, facts)
    except NoKernel:
        if product.scaling is None or may_fall_back(product):
            raise
        return _after(without_scaling, product, operands, platform)


def _after(step: Preparation, product: Product, operands: Mapping[str, Shaped], platform: str | None) -> Call:
    def prepare(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        nonlocal product
        product, arrays = step(product, arrays)
        return arrays

    operands = jax.eval_shape(prepare, {role: ShapedArray(x.shape, x.dtype) for role, x in operands.items()})
    call = _describe(product, operands, platform, NO_FACTS)
    return dataclasses.replace(call, before=(step, *call.before))


def _as_it_is(product: Product, operands: Mapping[str, Shaped], platform: str | None, facts: Facts) -> Call:
    types = kernel_types(product, operands, platform)
    if is_complex(product.preferred) and not product.is_dense:
        raise NoKernel(f"no kernel has scales or groups in {product.preferred}")
    if is_complex(product.preferred) and product.has_epilogue:
        if product.config.batch_invariant:
            raise NoKernel(f"no kernel has an epilogue in {product.preferred}")
        product = product.bare(product.preferred)
    layout = lay_out(product, operands)
    symmetric = facts.same and _is_symmetric(product, types, layout)
    block = tables.block_of(product, operands, types, layout)
    call = Call(product, types, layout, symmetric, _read_as_complex(product, types, layout), block)
    if not call.empty:
        _check_limits(call, platform)
        if platform == "cuda" and not product.is_dense:
            return _as_any_gpu_takes_it(call, operands)
    return call


def _as_any_gpu_takes_it(call: Call, operands: Mapping[str, Shaped]) -> Call:
    """Which scaled and ragged calls the planner takes does not depend on the model. Raises NoKernel."""
    try:
        plan = custom_call.native_plan(_at_full_precision(call), operands, _planner.device_named("H100"))
    except ValueError as why:
        raise NoKernel(why) from None
    unusual = bool(call.product.scaling) and _planner.geometry(custom_call.native_call(call, operands), plan).loop < 0
    return dataclasses.replace(call, unusual=unusual)


def _at_full_precision(call: Call) -> Call:
    return dataclasses.replace(call, types=dataclasses.replace(call.types, highest=True)) if _keeps_f32(call) else call


def _keeps_f32(call: Call) -> bool:
    """Whether XLA might not round these f32 operands to tf32: in a product with a vector, or an outer product.

    Memory bounds those, so the accuracy is nearly free. Invariant bits cannot depend on the sizes.
    """
    product, layout = call.product, call.layout
    if product.kind == "reduce" or product.config.batch_invariant or names_algorithm(product):
        return False
    return F32 in call.types.factors and 1 in (layout.m, layout.n, layout.k)


def _is_symmetric(product: Product, types: KernelTypes, layout: Layout) -> bool:
    """Whether one array, given as both factors, makes a result that is its own transpose."""
    if product.kind != "gemm" or product.config.batch_invariant or len(set(types.factors)) > 1:
        return False
    if product.scaling or (product.ragged and product.ragged.cut not in product.summed):
        return False

    def mirrored(roles: tuple[str, str]) -> bool:
        a, b = (layout.views[role] for role in roles)
        twin = dict(zip(a.labels, b.labels, strict=False))
        stored = [keep(product.labels[role], layout.views[role].labels) for role in roles]
        return a.mirrors(b) and "".join(twin.get(label, "") for label in stored[0]) == stored[1]

    return all(map(mirrored, product.twins))


def _read_as_complex(product: Product, types: KernelTypes, layout: Layout) -> frozenset[str]:
    """The blocks that are already laid out as real rows. XLA writes any other complex array out that way."""
    if product.kind != "gemm":
        return frozenset()
    return frozenset(
        role
        for factor, has_parts in zip("ab", types.complex, strict=True)
        if has_parts
        for role in product.blocks(factor)
        if layout.views[role].is_innermost(ROWS[factor])
    )


def _check_limits(call: Call, platform: str | None) -> None:
    layout, config, (m, n) = call.layout, call.product.config, call.extents
    batch = layout.batch * (call.product.ragged.held if call.product.ragged else 1)
    if batch == 0:
        raise NoKernel("there are no groups")
    tiles = batch * ((m + 7) // 8) * ((n + 7) // 8)
    extents = {
        "M": m,
        "N": n,
        "K": layout.k,
        "the batch": batch,
        "the number of 8 x 8 tiles": tiles,
    }
    for name, size in extents.items():
        if isinstance(size, int) and size > _planner.MAX_EXTENT:
            raise NoKernel(f"{name} is {size}, and the limit is {_planner.MAX_EXTENT}")

    slices = call.product.slices or config.slices or 1
    if isinstance(layout.k, int) and call.product.kind != "partials":
        slices = layout.k if call.product.kind == "reduce" else min(slices, -(-layout.k // _planner.UNIT))
    if slices > _planner.MAX_SLICES:
        raise NoKernel(f"slices is {slices}, and the limit is {_planner.MAX_SLICES}")
    if config.reduction == "cluster" and slices > _planner.MAX_CLUSTER:
        raise NoKernel(f"slices is {slices}, and a cluster holds at most {_planner.MAX_CLUSTER}")
    if config.reduction == "cluster" and platform == "cpu":
        raise NoKernel("a CPU has no clusters")


def _fallback_reason(call: Call, operands: Mapping[str, Shaped], platform: str, facts: Facts) -> str | None:
    product, layout, types = call.product, call.layout, call.types
    split = {x for role in "ab" for x in product.blocks(role) if is_complex(operands[x].dtype)} - call.as_complex
    if split:
        return f"the kernels would need the {product.preferred} operands written out as real ones"
    # A factor with a load counts as XLA would compute it, whatever its arrays share.
    extents = product.sizes(operands)
    labels = [set().union(*(product.labels[x] for x in product.roles_of(role))) for role in "ab"]
    sizes = [math.prod(extents[label] for label in sorted(held)) for held in labels]
    read = layout.batch * (layout.m + layout.n) * layout.k
    reads = read / sum(sizes) if all(isinstance(size, int) and size > 0 for size in (read, *sizes)) else 1.0
    makings, arrays = _makings(call, operands, facts), 1 if facts.same else 2

    matrix = "a" if layout.n == 1 else "b"  # If the other is a vector.
    spares_a_copy = bool(product.load(matrix)) or (facts.transposed and layout.n == 1)
    computes_matrix = has_work(product, matrix, operands)

    computes = any(has_work(product, role, operands) for role in "ab")
    made_from = tuple(real_type(operands[role].dtype) for role in "ab" if computes)
    used_twice = call.symmetric and any(len(product.blocks(x)) > 1 or f"{x}_shift" in product.labels for x in "ab")

    def ask(outer: int) -> str | None:
        batch, m, n, k = known(layout.batch, 1), known(layout.m, outer), known(layout.n, outer), known(layout.k, 10**6)
        counts = [known(size, batch * rows * k) for size, rows in zip(sizes, (m, n), strict=True)]
        itemsizes = [dtype.itemsize * (1 + parts) for dtype, parts in zip(types.factors, types.complex, strict=True)]
        factors = list(map(copies.Factor, counts, itemsizes, makings))
        if platform == "cuda":  # Its rules count real rows.
            m, n = m * (1 + types.complex[0]), n * (1 + types.complex[1])
        outline = fallback.Outline(
            batch=batch,
            m=m,
            n=n,
            k=k,
            types=types.factors,
            layouts=layout.orders,
            highest=types.highest,
            symmetric=call.symmetric,
            reads=reads,
            spares_a_copy=spares_a_copy,
            made_from=made_from,
            used_twice=used_twice or facts.merged,
            computed_weights=facts.computed_weights,
            dequantised=facts.dequantised,
            steps="blocks" if len(product.blocks(matrix)) > 1 else "arithmetic" if computes_matrix else "",
        )
        reason = fallback.fallback_reason(platform, outline)
        return reason or copies.copy_reason(platform=platform, batch=batch, m=m, n=n, k=k, factors=factors[:arrays])

    # A symbolic size is never the reason: it gets values that favour the kernels.
    return ask(1) and ask(16)


def _other_reason(call: Call, platform: str) -> str | None:
    """For a scaled or a ragged product. XLA writes out a widened or a masked operand, so other copies hardly count."""
    product, layout = call.product, call.layout
    # A symbolic size is never the reason.
    batch, m, n, k = known(layout.batch, 1), known(layout.m, 16), known(layout.n, 16), known(layout.k, 10**6)
    if product.ragged:
        return fallback.ragged_reason(platform, (m, n, k), call.cut, product.ragged.held)
    assert product.scaling
    weights, rows = (m, n) if product.scaling.factor == "a" else (n, m)
    stored = known(math.prod(layout.views[product.scaling.factor].shape), batch * weights * k)
    uses = batch * rows * weights * k // max(stored, 1)
    return fallback.scaled_reason(stored=stored, uses=uses, k=k, tuned=platform == "cuda" and not call.unusual)


def _makings(call: Call, operands: Mapping[str, Shaped], facts: Facts) -> list[Making]:
    """What it takes to put each factor in memory as the kernel reads it: its history, and then the call's own work."""
    makings = []
    for role, dtype, order in zip("ab", call.types.factors, call.layout.orders, strict=True):
        making = dict(facts.makings).get(role, Making.STORED)
        if not call.product.load(role) and real_type(operands[role].dtype) != dtype:
            making |= Making.COMPUTED
        if order == "copied":
            making |= Making.TRANSPOSED
        makings.append(making)
    return makings

"""Decides whether a product becomes a custom call or XLA's dot, and describes the call."""

import dataclasses
import math
from collections.abc import Mapping

from jax_splitk import _planner
from jax_splitk._config import demands
from jax_splitk._lowering import fallback, workspace
from jax_splitk._lowering.views import Layout, lay_out, nominal_size
from jax_splitk._product.dtypes import F64, KernelTypes, NoKernel, kernel_types
from jax_splitk._product.labels import Product, Shaped, Size
from jax_splitk._product.origins import Facts

NO_FACTS = Facts()
PLATFORMS = ("cpu", "cuda")
UNREDUCED = "only XLA's dot takes reduced and unreduced shardings"


@dataclasses.dataclass(frozen=True)
class Call:
    """A custom call, all but its operands."""

    product: Product
    types: KernelTypes
    layout: Layout
    symmetric: bool

    @property
    def empty(self) -> bool:
        return 0 in self.layout.views["out"].shape

    @property
    def workspace_bytes(self) -> Size:
        views = self.layout.views
        sizes = [
            math.prod(views[role].shape) * dtype.itemsize for role, dtype in zip("ab", self.types.factors, strict=True)
        ]
        return workspace.workspace_bytes(
            batch=self.layout.batch,
            m=self.layout.m,
            n=self.layout.n,
            k=self.layout.k,
            accumulator_bytes=self.types.accumulator.itemsize,
            operand_bytes=sizes[0] if self.symmetric else sum(sizes),
            config=self.product.config,
        )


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


def route(
    product: Product, operands: Mapping[str, Shaped], platform: str | None, facts: Facts = NO_FACTS
) -> Call | str:
    """The custom call that computes the product, or else the reason to leave it to XLA."""
    empty = 0 in product.shape(operands)
    if empty and product.kind == "gemm":
        return "the result is empty"
    try:
        if platform is not None and platform not in PLATFORMS:
            raise NoKernel(f"there is no back end for {platform}")
        types = kernel_types(product, operands, platform)
        layout = lay_out(product, product.sizes(operands))
        call = Call(product, types, layout, facts.same and _is_symmetric(product, types, layout))
        if not empty:
            _check_limits(call, platform)
    except NoKernel as why:
        if may_fall_back(product):
            return str(why)
        raise refusal(product, why) from None
    if platform is not None and may_fall_back(product):
        return _fallback_reason(call, operands, platform, facts) or call
    return call


def _is_symmetric(product: Product, types: KernelTypes, layout: Layout) -> bool:
    """Whether one array, given as both factors, makes a result that is its own transpose."""
    if product.kind != "gemm" or product.config.batch_invariant or len(set(types.factors)) > 1 or not layout.mirrored:
        return False
    a, b = product.labels["a"], product.labels["b"]
    twin = dict(zip(a, b, strict=True))
    return "".join(twin[label] for label in layout.views["a"].labels) == layout.views["b"].labels


def _check_limits(call: Call, platform: str | None) -> None:
    layout, config = call.layout, call.product.config
    tiles = layout.batch * ((layout.m + 7) // 8) * ((layout.n + 7) // 8)
    extents = {
        "M": layout.m,
        "N": layout.n,
        "K": layout.k,
        "the batch": layout.batch,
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
    layout, types = call.layout, call.types
    layouts: list[str] = list(layout.orders)
    larger = int(nominal_size(operands["b"].shape) >= nominal_size(operands["a"].shape))
    role = "ab"[larger]
    # XLA fuses a conversion into its own kernels, but has none for f64.
    if types.accumulator != F64 and (role in facts.widened or operands[role].dtype != types.factors[larger]):
        layouts[larger] = "widened"

    sizes = [math.prod(operands[role].shape) for role in "ab"]
    read = layout.batch * (layout.m + layout.n) * layout.k
    reads = read / sum(sizes) if all(isinstance(size, int) and size > 0 for size in (read, *sizes)) else 1.0

    def ask(outer: int) -> str | None:
        def known(size: Size, guess: int) -> int:
            return size if isinstance(size, int) else guess

        return fallback.fallback_reason(
            platform=platform,
            batch=known(layout.batch, 1),
            m=known(layout.m, outer),
            n=known(layout.n, outer),
            k=known(layout.k, 2**20),
            types=types.factors,
            layouts=tuple(layouts),
            highest=types.highest,
            symmetric=call.symmetric,
            reads=reads,
        )

    # A symbolic size is never the reason: it gets values that favour the kernels.
    return ask(1) and ask(16)

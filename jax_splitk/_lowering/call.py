"""A custom call, described."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax

from jax_splitk._lowering import workspace
from jax_splitk._lowering.views import GROUP, K, Layout, M, N
from jax_splitk._product.dtypes import KernelTypes
from jax_splitk._product.labels import GROUP_SIZES, Product, Size

Preparation = Callable[[Product, Mapping[str, jax.Array]], tuple[Product, dict[str, jax.Array]]]


@dataclasses.dataclass(frozen=True)
class Call:
    """A custom call, all but its operands.

    Attributes:
        as_complex: The roles of the blocks that it reads as complex arrays.
        block: How many of a scaled factor's rows, and how much of K, share a scale.
        unusual: The GPU has only its general loop for this format of codes and scales.
        before: The steps in JAX that turn the product that was asked for into this one.
    """

    product: Product
    types: KernelTypes
    layout: Layout
    symmetric: bool
    as_complex: frozenset[str] = frozenset()
    block: tuple[int, int] = (1, 1)
    unusual: bool = False
    before: tuple[Preparation, ...] = ()

    @property
    def extents(self) -> tuple[Size, Size]:
        """M and N as the kernels count them, in real rows."""
        m, n = self.types.complex
        return self.layout.m * (1 + m), self.layout.n * (1 + n)

    @property
    def cut(self) -> int:
        """The axis that the groups of a ragged call cut."""
        product = self.product
        assert product.ragged
        return K if product.ragged.cut in product.summed else M if product.ragged.cut in product.labels["a"] else N

    @property
    def empty(self) -> bool:
        return 0 in self.layout.views["out"].shape

    @property
    def workspace_bytes(self) -> Size:
        views, (m, n) = self.layout.views, self.extents
        sizes = [
            sum(math.prod(views[role].shape) for role in self.product.blocks(factor)) * dtype.itemsize * (1 + parts)
            for factor, dtype, parts in zip("ab", self.types.factors, self.types.complex, strict=True)
        ]
        batch, config = self.layout.batch, self.product.config
        if self.product.ragged and self.cut == K:
            forced = config.slices is not None or config.reduction == "workspace"
            batch *= max(2, self.product.ragged.held) if forced else 1
        elif self.product.ragged:
            groups = views[GROUP_SIZES].shape[views[GROUP_SIZES].axes.index(GROUP)]
            m, n = (workspace.rows_in_groups(x, groups) if axis == self.cut else x for axis, x in ((M, m), (N, n)))
        return workspace.workspace_bytes(
            batch=batch,
            m=m,
            n=n,
            k=self.layout.k,
            accumulator_bytes=self.types.accumulator.itemsize,
            operand_bytes=sizes[0] if self.symmetric else sum(sizes),
            config=config,
        )

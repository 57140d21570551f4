"""direct.Product for groups along one axis."""

import functools

import numpy as np
from direct import BF16, FIRST_BATCH, GROUP, K, M, Memory, N, Product, integers
from scaled import ScaledProduct

from jax_splitk import _planner


def owners(sizes, extent):
    """The group of each index of the cut axis, or the number of groups past the last."""
    return np.searchsorted(np.cumsum(np.maximum(sizes, 0, dtype=np.int64)), np.arange(extent), side="right")


class Groups:
    """Cuts the axis `cut` by `sizes`, which is [..., groups]. The leading axis of the other operand holds the groups
    from `offset` on. If K is cut, that of the result holds `held` of them."""

    def __init__(self, *operands, sizes, cut=M, offset=None, held=None, **options):
        self.sizes, self.cut, self.offset = np.asarray(sizes, np.int32), cut, offset
        self.held = self.sizes.shape[-1] if held is None else held
        super().__init__(*operands, **options)

    def _batch_shape(self):
        return (self.held, *super()._batch_shape()) if self.cut == K else super()._batch_shape()

    def _batch_axes(self, sizes):
        return [GROUP if label == FIRST_BATCH else label for label in super()._batch_axes(sizes)]

    def _of_result(self, shape, axes):
        return (shape, axes) if self.cut == K else (shape[1:], axes[1:])

    def _further_arguments(self):
        def place(name, x, axes):
            self.memory[name] = Memory(self.back_end, x)
            return _planner.Array("int32", x.shape, axes, self.memory[name].address)

        sizes = place("sizes", self.sizes, [*self._batch_axes(self.sizes.shape[:-1]), GROUP])
        offset = None if self.offset is None else place("offset", np.int32(self.offset), [])
        return super()._further_arguments() | {"groups": _planner.Groups(self.cut, sizes, offset)}

    @functools.cached_property
    def exact(self):
        a, b = self.a.astype(np.float64), self.b.astype(np.float64)
        extent = {M: a.shape[-2], N: b.shape[-1], K: a.shape[-1]}[self.cut]
        owner = np.apply_along_axis(owners, -1, self.sizes, extent) if self.sizes.size else np.zeros(extent, int)
        group = (np.arange(self.batch[0]) + (self.offset or 0)).reshape(-1, *[1] * len(self.batch))
        mine = (owner == group) & (owner < self.sizes.shape[-1])  # [group, ..., extent]
        along_rows, along_columns = mine[..., None], mine[..., None, :]
        with np.errstate(invalid="ignore"):
            if self.cut == K:
                return self._epilogue(np.where(along_columns, a, 0) @ np.where(along_rows, b, 0))
            return np.where(along_rows if self.cut == M else along_columns, self._epilogue(a @ b), 0).sum(0)


class RaggedProduct(Groups, Product):
    pass


class RaggedScaledProduct(Groups, ScaledProduct):
    pass


def drawn(back_end, rng, cut, sizes, extent, dtype=BF16, held=None, batch=(), widths=(24, 200), **options):
    """Small integers, with NaN past the last group. `widths` are the other two axes, with K or else N last."""
    held = np.shape(sizes)[-1] if held is None else held
    width, long = widths
    m, n, k = {M: (extent, width, long), N: (width, extent, long), K: (width, long, extent)}[cut]
    a = integers(rng, (*[held] * (cut == N), *batch, m, k), dtype)
    b = integers(rng, (*[held] * (cut == M), *batch, k, n), dtype)
    end = np.maximum(sizes, 0, dtype=np.int64).sum(-1).max()
    for x in {M: [a.mT], N: [b], K: [a, b.mT]}[cut]:
        x[..., end:] = np.nan
    return RaggedProduct(back_end, a, b, sizes=sizes, cut=cut, held=held, **options)

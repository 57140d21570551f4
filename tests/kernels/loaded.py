"""direct.Product for operands with loads."""

import dataclasses
import functools

import numpy as np
from direct import K, M, Memory, N, Product, accumulator_of, dtype_of

from jax_splitk import _planner


@dataclasses.dataclass
class Factor:
    """`dtype((blocks - shift) * weights)`, with blocks of [..., rows, k]. Order "T" has K outermost."""

    blocks: list[np.ndarray]
    orders: str
    dtype: str
    shift: np.ndarray | None = None
    weights: np.ndarray | None = None

    def compute(self):
        real = accumulator_of(self.dtype, self.dtype)
        batch = np.broadcast_shapes(*(block.shape[:-2] for block in self.blocks))
        x = np.concatenate([np.broadcast_to(block.astype(real), batch + block.shape[-2:]) for block in self.blocks], -2)
        x = x if self.shift is None else x - self.shift
        return (x if self.weights is None else x * self.weights).astype(dtype_of(self.dtype))


class LoadedProduct(Product):
    """`a @ b.mT`. Without `b`, it is `a` again, and only the factor that `weigh` names keeps the weights."""

    def __init__(self, back_end, a, b, *, weigh="a", highest=False, poison=True):
        symmetric = b is None
        if symmetric:
            a, b = (a if role == weigh else dataclasses.replace(a, weights=None) for role in "ab")
        super().__init__(back_end, a.compute(), b.compute().mT, highest=highest, poison=poison)
        self.symmetric, self.stored = symmetric, {}
        (first_a, a_load), (first_b, b_load) = self._load(a, M), self._load(b, N)
        shape = self.memory["out"].host.shape
        out = _planner.Array(self.out, shape, [*self._batch_axes(self.batch), M, N], self.memory["out"].address)
        self.call = _planner.Call(
            "gemm", a=first_a, b=first_b, out=out, a_load=a_load, b_load=b_load, highest=highest, symmetric=symmetric
        )

    def _load(self, factor, rows):
        first, *others = (
            self._array(x, rows, order == "T") for x, order in zip(factor.blocks, factor.orders, strict=True)
        )
        shift, weights = (
            None if x is None else self._array(x, rows, False, label)
            for x, label in ((factor.shift, K), (factor.weights, rows))
        )
        return first, _planner.Load(factor.dtype, others, shift, weights)

    def _array(self, array, rows, transposed, without=None):
        stored = array.mT if transposed else array
        if id(array) not in self.stored:
            self.stored[id(array)] = array, Memory(self.back_end, stored)
        batch = [
            (axis, size)
            for axis, size in zip(self._batch_axes(array.shape[:-2]), array.shape, strict=False)
            if size > 1
        ]
        own = zip((K, rows) if transposed else (rows, K), stored.shape[-2:], strict=True)
        axes, shape = zip(*batch, *(pair for pair in own if pair[0] != without), strict=True)
        return _planner.Array(array.dtype.name, shape, axes, self.stored[id(array)][1].address)

    @functools.cached_property
    def exact(self):
        with np.errstate(invalid="ignore"):
            return np.einsum("...mk,...kn->...mn", self.a.astype(np.float64), self.b.astype(np.float64))

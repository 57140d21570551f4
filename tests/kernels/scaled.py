"""direct.Product for a scaled operand."""

import dataclasses

import numpy as np
from direct import GROUP, K, M, Memory, N, Product, accumulator_of, dtype_of

from jax_splitk import _planner

I4, U4, U8, E2M1, E8M0 = "int4", "uint4", "uint8", "float4_e2m1fn", "float8_e8m0fnu"
CODES = (I4, U4, "int8", U8, E2M1, "float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass
class Codes:
    """`dtype((values - zeros) * scales)`, of shape [..., rows, k]. In `orders`, "T" stores that array K outermost."""

    values: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    block: tuple[int, int]
    dtype: str
    orders: str = "NNN"

    def compute(self):
        real = accumulator_of(self.dtype, self.dtype)
        rows, k = (np.arange(size) // step for size, step in zip(self.values.shape[-2:], self.block, strict=True))
        x = self.values.astype(real)
        with np.errstate(all="ignore"):
            if self.zeros is not None:
                x = x - self.zeros.astype(real)[..., rows[:, None], k]
            return (x * self.scales.astype(real)[..., rows[:, None], k]).astype(dtype_of(self.dtype))


def packed(array):
    """Four-bit elements two to a byte, as XLA stores them."""
    if array.dtype.name not in (I4, U4, E2M1):
        return array
    nibbles = np.pad(np.ascontiguousarray(array).reshape(-1).view(np.uint8) & 15, (0, array.size % 2))
    return (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)


def small(rng, shape, dtype):
    """Codes or zero points, so small that sums of their products are exact."""
    low = 0 if dtype in (U4, U8) else -4
    return rng.integers(low, low + 9, shape).astype(np.float32).astype(dtype_of(dtype))


def any_codes(rng, shape, dtype):
    """Every finite code, equally often."""
    codes = np.arange(16 if dtype in (I4, U4, E2M1) else 256, dtype=np.uint8).view(dtype_of(dtype))
    return rng.choice(codes[np.isfinite(codes.astype(np.float32))], shape)


def draw_codes(rng, shape, codes, block, dtype, *, scales=None, zeros=None, orders="NNN"):
    """With scales that are small powers of two, so that every sum is exact."""
    counts = (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)))
    table = np.exp2(rng.integers(-1, 3, counts)).astype(np.float32).astype(dtype_of(scales or dtype))
    return Codes(small(rng, shape, codes), table, zeros and small(rng, counts, zeros), block, dtype, orders)


class ScaledProduct(Product):
    """`x @ w.mT`, or with `role="a"` `w @ x.mT`. The other options are those of `Product`."""

    def __init__(self, back_end, x, w, *, role="b", x_order="N", **options):
        self.w, self.role, self.loads = w, role, {}
        wide, other = w.compute(), "T" if x_order == "N" else "N"
        a, b, layout = (x, wide.mT, x_order + "N") if role == "b" else (wide, x.mT, "N" + other)
        super().__init__(back_end, a, b, layout, **options)

    def _place(self, name, array, labels, transposed):
        if name != self.role:
            return super()._place(name, array, labels, transposed)
        w = self.w
        values, scales, zeros = (
            None if x is None else self._table(f"{name}{i}", x, M if name == "a" else N, order == "T")
            for i, (x, order) in enumerate(zip((w.values, w.scales, w.zeros), w.orders, strict=True))
        )
        self.loads[f"{name}_load"] = _planner.Load(w.dtype, scales=scales, zeros=zeros, block=w.block)
        return values

    def _table(self, name, array, rows, transposed):
        stored = array.mT if transposed else array
        self.memory[name] = Memory(self.back_end, packed(stored))
        batch = zip(self._batch_axes(array.shape[:-2]), array.shape, strict=False)
        own = zip((K, rows) if transposed else (rows, K), stored.shape[-2:], strict=True)
        axes, shape = zip(*(pair for pair in batch if pair[1] > 1 or pair[0] == GROUP), *own, strict=True)
        return _planner.Array(array.dtype.name, shape, axes, self.memory[name].address)

    def _further_arguments(self):
        return self.loads

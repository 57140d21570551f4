"""direct.Product for a scaled operand."""

import dataclasses
import os
import re

import numpy as np
from direct import (
    BF16,
    E4M3,
    EMULATED,
    F16,
    F32,
    GROUP,
    I8,
    K,
    M,
    Memory,
    N,
    Product,
    accumulator_of,
    dtype_of,
    integers,
)

from jax_splitk import _planner

I4, U4, U8, E2M1, E8M0 = "int4", "uint4", "uint8", "float4_e2m1fn", "float8_e8m0fnu"
CODES = (I4, U4, "int8", U8, E2M1, "float8_e4m3fn", "float8_e5m2")
# Each takes a second or two to compile. That of 16 columns has a loop for every format.
EMULATED_TILES = {"emulator": "bf16-32-(8|16|64)|f16-32-16", "emulator_sm80": "bf16-32-16"}
MATHS = {BF16: "bf16", F16: "f16"}
KERNELS = ("scaled_mma", "tma_mma", "scaled_wgmma")
WIDTH_BITS = {"scaled_wgmma": 1, "tma_mma": 2}  # Among a loop's widths.


@dataclasses.dataclass(frozen=True)
class Loop:
    """An entry of kScaledLoops."""

    codes: str
    scales: str
    group: int
    widths: int
    order: str
    traits: tuple[str, ...] = ()

    @classmethod
    def named(cls, name):
        codes, scales, group, widths, order, *traits = name.split()
        return cls(codes, scales, int(group), int(widths), order, tuple(traits))

    @property
    def invariant(self):
        """Whether its bits are those of widening first."""
        return not {"permuted", "sums"} & set(self.traits)

    def __str__(self):
        return "-".join([self.codes, self.scales, str(self.group), self.order, *self.traits])


EVERY_LOOP = [*map(Loop.named, _planner.scaled_loops()), None]  # The last is the general one.
PLAIN_LOOPS = [loop for loop in EVERY_LOOP if loop and loop.scales == "none"]
LOOPS = [loop for loop in EVERY_LOOP if loop not in PLAIN_LOOPS]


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
        self.emulated_tiles = os.environ.get("JAX_SPLITK_EMULATOR_TILES", EMULATED_TILES.get(back_end))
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

    def candidates(self):
        plans = super().candidates()
        if self.back_end not in EMULATED:
            return plans
        math = MATHS[self.w.dtype]
        return [plan for plan in plans if re.fullmatch(self.emulated_tiles, f"{math}-32-{plan.warp_cols}")]

    def loop(self, plan):
        assert plan.kernel in KERNELS
        return EVERY_LOOP[self.geometry(plan).loop]


def has_loop(loop, dtype, kernel, cols):
    """Whether the kernel's tile of this type and width has the loop."""
    if loop is None:
        return kernel == "scaled_mma"
    return loop.widths & WIDTH_BITS.get(kernel, cols) != 0 and (loop.scales, dtype) != (E8M0, F16)


def codes_for_loop(rng, loop, shape, dtype, variant):
    """Variant 0 is signed and has K-major tables. 1 is unsigned, and has MN-major tables."""
    loop = loop or Loop(I4, E4M3, 48, 0, "NT"[variant], ("zeros",) * variant)
    codes = f"u{loop.codes}" if variant == 1 and loop.codes in (I4, I8) else loop.codes
    # Without zero points, a loop that has them is passed over if it has a twin without.
    twin = "permuted" in loop.traits or (loop.scales, loop.group) == ("own", 64)
    zeros = codes if "zeros" in loop.traits and (variant == 1 or twin) else None
    # So is one that scales sums of 32, with the operand's own type of scales.
    own = loop.scales == "own" or (
        "sums" in loop.traits and variant == 0 and (loop.widths & 8 or "permuted" in loop.traits)
    )
    rows = 128 if codes == E4M3 else 32 << variant if loop.group == 1 else 1
    block = (rows, loop.group * (2 if loop.group == 64 and variant == 0 else 1))
    orders = loop.order + "NT"[variant] * 2
    return draw_codes(rng, shape, codes, block, dtype, scales=None if own else loop.scales, zeros=zeros, orders=orders)


def draw_product(rng, back_end, most_elements, **options):
    """Any call that the GPU takes. Half of them are of a format that has a loop of its own."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def size(most, multiple):
        return -(-int(most ** rng.random()) // multiple) * multiple

    dtype, orders = BF16 if back_end == "emulator_sm80" else pick(BF16, F16), "".join(rng.choice(list("NT"), 3))
    if rng.random() < 0.5:
        codes, scales, group, *_ = dataclasses.astuple(pick(*LOOPS[:-1]))
        block = (pick(32, 96), 1) if group == 1 else (pick(1, 1, 1, 3, 128), group * pick(1, 1, 2, 4, 1 << 20))
        x_order, zeros = "N", None
        if codes in (I4, I8):
            codes = pick(codes, f"u{codes}")
            zeros = pick(None, codes)
        scales = dtype if scales == "own" else scales
    else:
        codes, scales, zeros = (
            pick(*CODES),
            pick(BF16, F16, F32, E8M0, *CODES[4:]),
            pick(None, F32, F16, "int32", *CODES),
        )
        block = pick((pick(1, 1, 5, 128), pick(16, 48, 128, 1 << 20)), (pick(16, 48, 128, 1 << 20), pick(1, 1, 7, 24)))
        x_order = pick("N", "T")
    line = 32 if codes in (I4, U4, E2M1) else 16
    batch = pick((), (), (3,), (2, 2))
    n = size(600, line if orders[0] == "T" else 1)
    k = size(
        max(128, most_elements // (max(n, 32) * int(np.prod(batch)))), line if orders[0] == "N" else pick(1, 8, 64)
    )
    owners = [pick("x", "w", "xw") for _ in batch]
    x_batch, w_batch = ([s if side in o else 1 for s, o in zip(batch, owners, strict=True)] for side in "xw")
    w = draw_codes(rng, (*w_batch, n, k), codes, block, dtype, scales=scales, zeros=zeros, orders=orders)
    if w_batch and rng.random() < 0.3:
        w.scales = w.scales[:1]
    x = integers(rng, (*x_batch, size(100, 1), k), dtype)
    return ScaledProduct(back_end, x, w, role=pick("a", "b"), x_order=x_order, **options)

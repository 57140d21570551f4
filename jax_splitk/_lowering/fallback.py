"""The rule that leaves a product to XLA's dot when XLA does it better."""

import dataclasses
import math
from typing import Literal

import numpy as np

from jax_splitk import _planner
from jax_splitk._lowering.copies import XLA_MAKES_COPIES, xla_pads
from jax_splitk._lowering.views import K


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outline:
    """What the rule knows of a custom call.

    Attributes:
        batch, m, n, k: The sizes that it would see.
        types: Of the two operands, as the kernel would multiply them.
        layouts: For each operand, "k" if K is innermost, "outer" if M or N is, "strided" if a batch axis is, and
            "copied" if it would be transposed first.
        highest: Whether the caller asks that f32 operands keep their accuracy.
        symmetric: Whether both operands are one array.
        reads: How often the kernels would read the average element. It is over 1 when an operand is shared along a
            batch axis that does not fold into M or N.
        spares_a_copy: Whether the kernel takes in a load, or the transpose of the left operand.
        made_from: The types of the operands' arrays if the kernel has to compute an operand, and otherwise empty.
        used_twice: Whether one shifted or concatenated array is behind both operands, or the call stands for several.
        computed_weights: Whether the program computes an operand's weights. XLA then writes that operand out.
        dequantised: Whether an 8-bit operand has scales, which XLA would apply inside its own dot.
        steps: In a product with a vector, what makes the matrix: "blocks", other "arithmetic", or nothing.
    """

    batch: int
    m: int
    n: int
    k: int
    types: tuple[np.dtype, ...]
    layouts: tuple[str, ...]
    highest: bool
    symmetric: bool
    reads: float
    spares_a_copy: bool
    made_from: tuple[np.dtype, ...]
    used_twice: bool
    computed_weights: bool
    dequantised: bool
    steps: Literal["blocks", "arithmetic", ""]

    @property
    def sizes(self) -> list[int]:
        return [dtype.itemsize for dtype in self.types]

    @property
    def alignment(self) -> int:
        """Of the operands' lines, in bytes, up to 128."""
        lines = zip((self.m, self.n), self.layouts, self.sizes, strict=True)
        return math.gcd(
            128, *(size * (rows if layout == "outer" and rows > 1 else self.k) for rows, layout, size in lines)
        )

    @property
    def reuse(self) -> float:
        """The multiply-adds for each element of the operands."""
        return self.m * self.n / (self.m + self.n)


def fallback_reason(platform: str, call: Outline) -> str | None:
    """Why XLA should run a product that a kernel for "cpu" or "cuda" could run, or None if the kernel should."""
    if "strided" in call.layouts:
        return "a batch axis is innermost, so the kernels would read with a stride"
    if call.reads > 3:
        return "the kernels would read a shared operand again for each batch entry"
    if platform == "cpu":
        return _cpu_reason(call)
    return _gpu_reason(call) or (_fused_reason(call) if call.made_from else None)


def _cpu_reason(call: Outline) -> str | None:
    m, n, layouts = call.m, call.n, call.layouts
    if call.k < 4096:
        return f"K = {call.k} is too short to split"
    if max(m, n) > 256:
        return f"an output of {m} x {n} keeps every core busy"
    if min(m, n) >= 2 and (layouts == ("outer", "outer") or (call.symmetric and m >= 8)):
        return None
    if call.spares_a_copy and min(m, n) == 1 and "outer" in layouts and "copied" not in layouts:
        return None  # XLA would write the matrix out before it multiplied the vector.
    return "XLA's dot is as fast on a CPU unless K is outermost in both operands, or they are one array"


def _gpu_reason(call: Outline) -> str | None:
    batch, m, n, k, sizes, aligned = call.batch, call.m, call.n, call.k, call.sizes, call.alignment >= 16
    if aligned and batch >= 1024 and min(m, n) == 1 and max(m, n) <= 256 <= k and sizes[0] == sizes[1] > 1:
        return None  # Many matrix-vector products, which have a kernel of their own.

    # On less than this, the cost of a custom call itself is more than a short K can win back.
    sizeable = batch * k * (m * sizes[0] + n * sizes[1]) >= 1.5e6
    if k < (1024 if sizeable and (aligned or call.highest) else 4096):
        return f"K = {k} is too short to split"
    # A few rows by a long K are bound by memory however many columns there are. More rows are, while their tiles make
    # one wave.
    narrow = batch == 1 and min(m, n) <= (128 if max(m, n) <= 16384 else 64) and k >= 4096
    if batch * m * n > (2**22 if narrow else 2**19):
        return f"an output of {batch * m * n} elements fills the GPU anyway"

    if aligned and min(m, n) == 1 and max(m, n) >= 16384 and min(sizes) > 1:
        return "XLA multiplies a vector by so large a matrix at the speed of memory"

    if aligned and sorted(sizes) == [1, 2] and min(m, n) <= 8 and batch * max(m, n) * k < 64e6 and k % 256 == 0:
        if call.layouts[sizes.index(1)] == "k":
            return "XLA is as fast on so few rows by 8-bit weights with K innermost"
        if call.dequantised:
            return "so few rows by scaled 8-bit weights would gain less than a custom call costs the host"

    # XLA copies both operands to pad a K that its own slices do not divide. Unaligned lines slow it over a long K, and
    # a short one leaves too little to gain, unless the kernels save a read or a copy.
    short = k <= (8192 if 8 in sizes else 6144) and not (call.symmetric or call.made_from)
    suits_xla = k % 256 == 0 and (aligned or short)
    if suits_xla and short and batch == 1 and max(m, n) <= 512 and _needs_a_long_k(call):
        return f"XLA splits K = {k} without a copy, and it is too short for the kernels of such operands to gain"
    if call.reuse > (_most_reuse(call) if suits_xla else 160):
        return f"an output of {m} x {n} is limited by arithmetic, at which XLA's kernels are faster"
    return None


def _needs_a_long_k(call: Outline) -> bool:
    """Whether the kernels for these operands are, on average, no faster than XLA's over a short K."""
    precise = call.highest and 4 in call.sizes
    return 8 in call.sizes or ("outer" in call.layouts and (precise or call.alignment < 16))


def _most_reuse(call: Outline) -> int:
    """The reuse up to which the kernels keep ahead, on operands that suit XLA."""
    types, layouts, sizes = call.types, call.layouts, call.sizes
    if 8 in sizes:
        return 40
    if call.highest and 4 in sizes:
        return 64
    if 1 in sizes:
        on_wgmma = any(
            _planner.wgmma_takes(types[i].name, types[1 - i].name, layouts[1 - i] == "outer") for i in (0, 1)
        )
        return 150 if on_wgmma else 32 if call.k >= 4096 else 16
    # 16-bit tiles are limited by L2: sooner if very many of them read the narrow operand, or if lines straddle its own.
    if sizes == [2, 2] and max(call.m, call.n) > 4096:
        return 90
    return 150 if sizes == [4, 4] or (sizes == [2, 2] and call.alignment == 128) else 100


def _fused_reason(call: Outline) -> str | None:
    """That kernel reads element by element, so it wins only where XLA writes an operand out or multiplies slowly."""
    batch, m, n, k, size = call.batch, call.m, call.n, call.k, min(call.sizes)
    if min(m, n) == 1 and not _xla_writes_the_matrix(call):
        return "XLA computes the operands of a product with a vector as it sums"
    if batch * k * (m + n) * size < 8e6:
        return "the operands are small enough to write out"
    if size == 2 and any(dtype.name != "bfloat16" for dtype in call.made_from + call.types):
        return "the fused kernel is slow at converting to 16 bits"
    precise = call.highest and size == 4
    if call.reuse > (32 if size == 2 or precise else 64):
        return f"an output of {m} x {n} is too wide for the fused kernel"
    suits_xla = call.alignment >= 16 and not xla_pads(batch, m, n, k, size)
    if suits_xla and min(m, n) > 1 and not (size == 8 or precise or call.used_twice or call.computed_weights):
        return "XLA computes aligned operands inside its own dot, at the speed of memory"
    return None


def _xla_writes_the_matrix(call: Outline) -> bool:
    """In a product with a vector. A large one is no plain sum to XLA, but a dot, which it pads and gives no blocks."""
    m, n, k, size = call.m, call.n, call.k, max(call.sizes)
    is_a_dot = XLA_MAKES_COPIES and size < 8 and not call.highest and k * (m + n) >= 10**7
    return is_a_dot and (call.steps == "blocks" or (bool(call.steps) and xla_pads(call.batch, m, n, k, size)))


def scaled_reason(*, stored: int, uses: int, k: int, tuned: bool) -> str | None:
    """Why XLA should widen `stored` codes and then multiply, if each is multiplied `uses` times.

    The kernel is `tuned` if it runs on a GPU and has a main loop for this format.
    """
    if k < 128 or stored < 2**18:
        return "the weights are small enough to widen first"
    if uses > (256 if tuned else 32):
        return f"{uses} rows are limited by arithmetic, so widening first costs XLA little"
    return None


def ragged_reason(platform: str, sizes: tuple[int, int, int], cut: int, groups: int) -> str | None:
    """XLA multiplies all of the cut axis for each group, which only its faster arithmetic can make up for."""
    m, n, k = (size / groups if axis == cut else size for axis, size in enumerate(sizes))
    if math.prod(sizes) * groups < 2**18:
        return "it is too small for a custom call to pay"
    if cut == K and sizes[K] < (1024 if platform == "cuda" else 64):
        return f"K = {sizes[K]} is so short that writing the results takes most of the time"
    if groups < 4 and (platform == "cpu" or groups == 1 or min(m, n, k) > 64):
        return f"XLA's dense product over {groups} group{'s' * (groups != 1)} is as fast"
    return None

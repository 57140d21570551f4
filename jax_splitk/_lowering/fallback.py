"""The rule that leaves a product to XLA's dot when XLA does it better."""

import math

import numpy as np

from jax_splitk import _planner


def fallback_reason(
    *,
    platform: str,
    batch: int,
    m: int,
    n: int,
    k: int,
    types: tuple[np.dtype, ...],
    layouts: tuple[str, ...],
    highest: bool,
    symmetric: bool,
    reads: float,
    spares_a_copy: bool,
) -> str | None:
    """Why XLA should run a product that a kernel could run, or None if the kernel should.

    Args:
        platform: "cpu" or "cuda".
        batch, m, n, k: The sizes that the custom call would see.
        types: Of the two operands, as the kernel would read them.
        layouts: For each operand, "k" if K is innermost, "outer" if M or N is, "strided" if a batch axis is, and
            "copied" if it would be transposed first.
        highest: Whether the caller asks that f32 operands keep their accuracy.
        symmetric: Whether both operands are one array.
        reads: How often the kernels would read the average element. It is over 1 when an operand is shared along a
            batch axis that does not fold into M or N.
        spares_a_copy: Whether the kernel takes in a load, or the transpose of the left operand.
    """
    if "strided" in layouts:
        return "a batch axis is innermost, so the kernels would read with a stride"
    if reads > 3:
        return "the kernels would read a shared operand again for each batch entry"
    if platform == "cpu":
        return _cpu_reason(m, n, k, layouts, symmetric, spares_a_copy)
    return _gpu_reason(batch, m, n, k, types, layouts, highest)


def _cpu_reason(m: int, n: int, k: int, layouts: tuple[str, ...], symmetric: bool, spares_a_copy: bool) -> str | None:
    if k < 4096:
        return f"K = {k} is too short to split"
    if max(m, n) > 256:
        return f"an output of {m} x {n} keeps every core busy"
    if min(m, n) >= 2 and (layouts == ("outer", "outer") or (symmetric and m >= 8)):
        return None
    if spares_a_copy and min(m, n) == 1 and m * n * k >= 2**16 and "outer" in layouts and "copied" not in layouts:
        return None  # XLA would write the matrix out before it multiplied the vector.
    return "XLA's dot is as fast on a CPU unless K is outermost in both operands, or they are one array"


def _gpu_reason(
    batch: int, m: int, n: int, k: int, types: tuple[np.dtype, ...], layouts: tuple[str, ...], highest: bool
) -> str | None:
    sizes = [dtype.itemsize for dtype in types]
    extents = [rows if layout == "outer" and rows > 1 else k for rows, layout in zip((m, n), layouts, strict=True)]
    alignment = math.gcd(128, *(extent * size for extent, size in zip(extents, sizes, strict=True)))
    aligned = alignment >= 16
    if aligned and batch >= 1024 and min(m, n) == 1 and max(m, n) <= 256 <= k and sizes[0] == sizes[1] > 1:
        return None  # Many matrix-vector products, which have a kernel of their own.

    # On less than this, the cost of a custom call itself is more than a short K can win back.
    sizeable = batch * k * (m * sizes[0] + n * sizes[1]) >= 1.5e6
    if k < (1024 if sizeable and (aligned or highest) else 4096):
        return f"K = {k} is too short to split"
    # A few rows by a long K are bound by memory however many columns there are.
    narrow = batch == 1 and min(m, n) <= 128 and k >= 4096
    if batch * m * n > (2**22 if narrow else 2**19):
        return f"an output of {batch * m * n} elements fills the GPU anyway"

    # XLA copies both operands to pad a K that its own slices do not divide, and is slow on unaligned ones.
    suits_xla = aligned and k % 256 == 0
    most_reuse = _most_reuse(types, layouts, alignment, highest) if suits_xla else 160
    if m * n > most_reuse * (m + n):
        return f"an output of {m} x {n} is limited by arithmetic, at which XLA's kernels are faster"
    return None


def _most_reuse(types: tuple[np.dtype, ...], layouts: tuple[str, ...], alignment: int, highest: bool) -> int:
    """The multiply-adds per operand element up to which the kernels keep ahead, on operands that suit XLA."""
    sizes = [dtype.itemsize for dtype in types]
    if 8 in sizes:
        return 40
    if highest and 4 in sizes:
        return 64
    if 1 in sizes:
        on_wgmma = any(
            _planner.wgmma_takes(types[i].name, types[1 - i].name, layouts[1 - i] == "outer") for i in (0, 1)
        )
        # cuBLAS multiplies fp8 only with K innermost, and XLA's own kernel for other layouts is very slow.
        slow_in_xla = "outer" in layouts and all(dtype.name.startswith("float8") for dtype in types)
        return 150 if on_wgmma or slow_in_xla else 32
    # 16-bit tiles are limited by L2, which is slower with lines that straddle its own.
    return 150 if sizes == [4, 4] or (sizes == [2, 2] and alignment == 128) else 100

"""The rule that leaves a product to XLA's dot when XLA does it better."""

import numpy as np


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
) -> str | None:
    """Why XLA should run a product that a kernel could run, or None if the kernel should.

    Args:
        platform: "cpu" or "cuda".
        batch, m, n, k: The sizes that the custom call would see.
        types: Of the two operands, as the kernel would read them.
        layouts: For each operand, "k" if K is innermost, "outer" if M or N is, "strided" if a batch axis is, "copied"
            if it would be transposed first, and "widened" if it is the larger operand and would first be written to
            memory in a wider type than it is stored in.
        highest: Whether f32 operands keep their accuracy.
        symmetric: Whether both operands are one array.
        reads: How often the kernels would read the average element. It is over 1 when an operand is shared along a
            batch axis that does not fold into M or N.
    """
    if "strided" in layouts:
        return "a batch axis is innermost, so the kernels would read with a stride"
    if reads > 3:
        return "the kernels would read a shared operand again for each batch entry"
    if platform == "cpu":
        return _cpu_reason(m, n, k, layouts, symmetric)
    if "widened" in layouts:
        return "XLA widens the larger operand as it reads it, where the kernels would need a copy"
    return _gpu_reason(batch, m, n, k, types, layouts, highest)


def _cpu_reason(m: int, n: int, k: int, layouts: tuple[str, ...], symmetric: bool) -> str | None:
    if k < 4096:
        return f"K = {k} is too short to split"
    if max(m, n) > 256:
        return f"an output of {m} x {n} keeps every core busy"
    if min(m, n) >= 2 and (layouts == ("outer", "outer") or (symmetric and m >= 8)):
        return None
    return "XLA's dot is as fast on a CPU unless K is outermost in both operands, or they are one array"


def _gpu_reason(
    batch: int, m: int, n: int, k: int, types: tuple[np.dtype, ...], layouts: tuple[str, ...], highest: bool
) -> str | None:
    sizes = [dtype.itemsize for dtype in types]
    lines = [rows if layout == "outer" and rows > 1 else k for rows, layout in zip((m, n), layouts, strict=True)]
    aligned = all(line * size % 16 == 0 for line, size in zip(lines, sizes, strict=True))
    if aligned and batch >= 1024 and min(m, n) == 1 and max(m, n) <= 256 <= k and sizes[0] == sizes[1] > 1:
        return None  # Many matrix-vector products, which have a kernel of their own.

    # The kernel for aligned 16-bit operands has the least fixed cost, and the highest rate of arithmetic.
    quickest = aligned and sizes == [2, 2]
    # On less than this, the cost of a custom call itself is more than a short K can win back.
    sizeable = batch * k * (m * sizes[0] + n * sizes[1]) >= 1.5e6
    if k < (1024 if sizeable and highest else 2048 if sizeable and quickest else 4096):
        return f"K = {k} is too short to split"
    if batch * m * n > 2**19:
        return f"an output of {batch * m * n} elements fills the GPU anyway"

    # XLA copies both operands to pad a K that its own slices do not divide, and is slow on unaligned ones.
    suits_xla = aligned and k % 256 == 0
    most_reuse = 160 if not suits_xla else 128 if quickest else 64 if highest or len(set(sizes)) > 1 else 40
    if m * n > most_reuse * (m + n):
        return f"an output of {m} x {n} is limited by arithmetic, at which XLA's kernels are faster"
    return None

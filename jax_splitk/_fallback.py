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
    """
    if "strided" in layouts:
        return "a batch axis is innermost, so the kernels would read with a stride"
    if platform == "cpu":
        if k < 4096:
            return f"K = {k} is too short to split"
        return None if m * n <= 256 * 256 else f"an output of {m} x {n} keeps every core busy"

    if "widened" in layouts:
        return "XLA widens the larger operand as it reads it, where the kernels would need a copy"
    if k >= 256 and min(m, n) == 1 and max(m, n) <= 256:
        return None
    if k < 1024:
        return f"K = {k} is too short to split"
    return None if batch * m * n <= 2**20 else f"an output of {batch * m * n} elements fills the GPU anyway"

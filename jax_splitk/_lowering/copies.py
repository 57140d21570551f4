"""The rule that leaves a product to XLA when a custom call would need a copy of an operand that XLA does without.

XLA computes an operand inside its own dot, and has to write it out for a custom call. The rule weighs those bytes
against the bytes that the product reads, and against the copies that XLA would have made for itself.
"""

import dataclasses
from collections.abc import Sequence

import jax

from jax_splitk._product.history import Making

# The kernels gain about a sixteenth where XLA's dot is at its best, so that much more traffic is the most they can pay.
_READS_PER_COPIED_BYTE = 16
_STAYS_IN_CACHE = 4 * 2**20  # A copy up to this size is read back for nothing.
_LARGEST_COPY = 32 * 2**20
# Later, XLA's dot pads K and computes in f64 without a copy, and no copy of its own is counted on.
XLA_MAKES_COPIES = jax.__version_info__ < (0, 12)


@dataclasses.dataclass(frozen=True)
class Factor:
    """An array that the kernel reads. One that is both operands counts once."""

    size: int
    itemsize: int
    making: Making

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize


def copy_reason(*, platform: str, batch: int, m: int, n: int, k: int, factors: Sequence[Factor]) -> str | None:
    """Why the operands are better left to XLA's dot, or None if they are not."""
    if platform == "cpu":
        # There XLA fuses nothing into a product of two matrices, but reads them in either layout.
        copied = sum(x.bytes for x in factors if x.making == Making.TRANSPOSED)
    else:
        # A product with a vector may become a plain sum, which takes in any history and is never padded.
        matrices = min(m, n) > 1
        xla_copies = matrices and XLA_MAKES_COPIES
        padded = matrices and xla_pads(batch, m, n, k, max(x.itemsize for x in factors))
        in_memory = (Making.STORED, Making.AFTER_A_SUM) if matrices else (Making.STORED,)
        made = [x for x in factors if x.making not in in_memory]
        copied = sum(x.bytes for x in made if padded or not xla_copies or not _xla_writes(x))
        # The padded copy of an operand that the kernels need written is no saving: a second product of that operand
        # may stay with XLA, and then there are two.
        if padded and copied <= sum(x.bytes for x in factors if x.making in in_memory):
            return None

    traffic = copied if copied <= _STAYS_IN_CACHE else 2 * copied
    if copied <= _LARGEST_COPY and traffic * _READS_PER_COPIED_BYTE <= sum(x.bytes for x in factors):
        return None
    return f"the kernels would need {copied:,} bytes of operands written out, which XLA can fuse into its own dot"


def _xla_writes(factor: Factor) -> bool:
    """Whether XLA makes the same copy for its product of two matrices, which has no lookups and no f64 arithmetic."""
    computed_f64 = factor.itemsize == 8 and Making.COMPUTED in factor.making
    return Making.TRANSPOSED not in factor.making and (computed_f64 or factor.making == Making.GATHERED)


def xla_pads(batch: int, m: int, n: int, k: int, itemsize: int) -> bool:
    """Whether XLA is sure to copy both operands, to cut K into slices of a multiple of 16 bytes.

    It takes a power of two of slices, and at least this many on an H100.
    """
    tiles = batch * -(-m // 64) * -(-n // 64)
    least = min(128, 256 // tiles, k // 1024) if k >= 16384 else 0
    return XLA_MAKES_COPIES and least > 1 and k * itemsize % (16 << least.bit_length() - 1) != 0

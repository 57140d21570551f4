"""How many bytes XLA sets aside for a call's partial sums.

Lowering cannot know the GPU, so this is a bound, and the handler picks the best plan that fits it. Sizes may be
symbolic, and are then computed in 32 bits: no intermediate value here is much larger than an array.
"""

from jax.core import max_dim, min_dim

from jax_splitk import _planner
from jax_splitk._config import Config
from jax_splitk._product.labels import Size

_MOST_SLICES = 528  # Four blocks on each multiprocessor of an H100.
_SMALLEST_CAP = 8 * 2**20 - 4096
_LARGEST_CAP = 32 * 2**20
_FILLS_THE_GPU = 2**19  # Elements of a result: 64 tiles of 64 x 128.


def workspace_bytes(
    *, batch: Size, m: Size, n: Size, k: Size, accumulator_bytes: int, operand_bytes: Size, config: Config
) -> Size:
    """The bound for a result that is not empty. `operand_bytes` counts an array that is both operands once."""
    if config.reduction == "cluster":
        return 0
    one_slice = batch * _round_up(m, 16) * _round_up(n, 16) * accumulator_bytes
    units = (k + _planner.UNIT - 1) // _planner.UNIT
    forced = config.reduction == "workspace"
    if config.slices is not None:
        slices = max_dim(1, min_dim(config.slices, units))
        return 0 if slices == 1 and not forced else slices * one_slice

    cap = min_dim(_LARGEST_CAP, max_dim(_SMALLEST_CAP, operand_bytes // 11))
    if config.batch_invariant and not forced:
        # The choice is one slice or one for each run, so a result too small to fill the GPU has room for them all.
        runs, small = _most_invariant_runs(units), _FILLS_THE_GPU * accumulator_bytes
        if not isinstance(one_slice * runs, int):
            return min_dim(one_slice, small) * runs
        if one_slice <= small:
            return one_slice * runs
    bound = min_dim(cap, one_slice * min_dim(min_dim(units, _MOST_SLICES), cap // one_slice + 1))
    if forced:
        return max_dim(bound, one_slice * max_dim(1, min_dim(2, units)))
    return 0 if isinstance(bound, int) and bound < 2 * one_slice else bound


def rows_in_groups(rows: Size, groups: int) -> Size:
    """What a ragged M or N counts as: each group's rows, and the rest, are rounded up to whole fragments."""
    return rows + 15 * min_dim(groups + 1, rows)


def _most_invariant_runs(units: Size) -> Size:
    """At least `InvariantRuns` of ffi/layout/partition.h. JAX is very slow on nested symbolic extrema."""
    return min_dim(units // 16 + 4, units // _planner.MAX_RUN_UNITS + 128)


def _round_up(size: Size, multiple: int) -> Size:
    return (size + multiple - 1) // multiple * multiple

"""Both back ends' planners, and the classes that describe a call. See docs/custom-calls.md and ffi/layout/plan.h.

Whatever is malformed or cannot be honoured raises ValueError.
"""

from collections.abc import Sequence
from typing import Any

JAXLIB_VERSION: str  # Whose headers the handlers were built with.
TYPE_PAIRS: tuple[tuple[str, str, str, str], ...]  # Two operand types, in either order, their accumulator and math.
UNIT: int
MAX_RUN_UNITS: int
MAX_SLICES: int
MAX_CLUSTER: int
MAX_BATCH_AXES: int
MAX_BLOCKS: int
MAX_STACK: int
STACK_ROWS: int
MAX_EXTENT: int
CALL_AND_PLAN_BYTES: int  # With address_of, for tests/emulator.

class Array:
    """A dense row-major array. `dtype` is NumPy's name, and `data` an address, which planning does not need."""

    def __init__(self, dtype: str, shape: Sequence[int], axes: Sequence[int], data: int = 0) -> None: ...

class Load:
    """What version 2 adds to an operand: the type it is multiplied as, and its blocks after the first."""

    def __init__(
        self,
        type: str,
        blocks: Sequence[Array] = ...,
        shift: Array | None = None,
        weights: Array | None = None,
        scales: Array | None = None,
        zeros: Array | None = None,
        block: Sequence[int] | None = None,
    ) -> None: ...

class Groups:
    """What makes a call ragged: the label of the axis that is cut, and the arrays that say where."""

    def __init__(self, label: int, sizes: Array, offset: Array | None = None) -> None: ...

class Call:
    """`kind` is "gemm", "partials" or "reduce". The call is checked when it is planned or launched."""

    def __init__(
        self,
        kind: str,
        *,
        a: Array,
        out: Array,
        b: Array | None = None,
        alpha: Array | None = None,
        beta: Array | None = None,
        c: Array | None = None,
        bias: Array | None = None,
        alpha_value: float = 1.0,
        beta_value: float = 1.0,
        activation: int = 0,
        highest: bool = False,
        symmetric: bool = False,
        slices: int = 0,
        reduction: int = 0,
        swizzle: int = 0,
        batch_invariant: bool = False,
        a_load: Load | None = None,
        b_load: Load | None = None,
        groups: Groups | None = None,
    ) -> None: ...

def stack(products: Sequence[Call], gated: bool = False) -> Call:
    """One call for all of them."""

class Device:
    def __init__(
        self, gpu: bool, multiprocessors: int, shared_bytes: int, hopper: bool, memory_rate: int, largest_cluster: int
    ) -> None: ...
    @property
    def gpu(self) -> bool: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def hopper(self) -> bool: ...
    @property
    def memory_rate(self) -> int: ...
    @property
    def largest_cluster(self) -> int: ...

class Plan:
    kernel: str
    swap: bool
    tile_rows: int
    tile_cols: int
    mirror: bool
    swizzle: str
    slices: int
    runs: int
    cluster: int
    workspace: bool
    workspace_bytes: int
    apart: bool
    warp_rows: int
    warp_cols: int
    k_warps: int
    stage_k: int
    stages: int
    multicast: bool
    tma: bool
    variant: int
    microseconds: float

    def __copy__(self) -> Plan: ...
    def __deepcopy__(self, memo: Any, /) -> Plan: ...

def device_named(name: str) -> Device: ...
def wgmma_takes(a: str, b: str, b_mn_major: bool) -> bool:
    """Whether the wgmma kernel multiplies aligned operands of these types, with `a` on its rows."""

def gpu_reads(blocks: Sequence[str], accumulator: str) -> bool:
    """Whether the GPU's fused kernel reads an operand from blocks of these types."""

def plan(call: Call, device: Device, workspace_bytes: int) -> Plan:
    """The plan that a handler picks. A reduce or an empty result has none."""

def candidates(call: Call, device: Device, workspace_bytes: int) -> list[Plan]: ...
def address_of(value: Call | Plan, /) -> int: ...
def tiles(ragged: bool = False) -> list[tuple[str, str, int, int]]: ...
def scaled_loops() -> list[str]: ...

class Geometry:
    """How a GPU plan lays its work out. Pairs are for the kernel's rows and columns."""

    tiles: list[int]
    copies: list[str]
    swizzled: list[bool]
    exit: str
    loop: int  # In the kernel's table of main loops, or negative for its general one.
    blocks: int
    stage_bytes: int
    shared_bytes: int

def geometry(call: Call, plan: Plan) -> Geometry: ...

class Estimator:
    """The microseconds of each plan, with any values for the constants of ffi/planner/costs.inc."""

    def __init__(self, call: Call, device: Device, plans: Sequence[Plan]) -> None: ...
    def __call__(self, costs: Sequence[float]) -> list[float]: ...

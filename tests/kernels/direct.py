"""Runs a back end on NumPy arrays without XLA, with any of the planner's candidates.

The back ends are "cpu", "cuda", and "emulator" and "emulator_sm80", which run the CUDA kernels' source on the CPU
(tests/emulator). Every GPU array is an allocation of exactly its own size, and results and workspaces start out as
NaN.
"""

import dataclasses
import functools
import importlib
import itertools
import math

import emulator
import ml_dtypes
import numpy as np
import pytest

from jax_splitk import _cpu, _planner

F16, BF16, F32, F64 = "float16", "bfloat16", "float32", "float64"
I8, I32, E4M3, E5M2 = "int8", "int32", "float8_e4m3fn", "float8_e5m2"
LAYOUTS = ("NN", "NT", "TN", "TT")
REDUCTIONS = {"auto": 0, "cluster": 1, "workspace": 2}
SWIZZLES = {"auto": 0, "identity": 1, "horizontal": 2}
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
# Operand types, and whether f32 is at highest precision.
TYPES = [
    (a, b, highest)
    for x, y, _, math in _planner.TYPE_PAIRS
    for a, b in dict.fromkeys([(x, y), (y, x)])
    for highest in (False, True)[: 1 + (math == "tf32")]
]
M, N, K, SLICE, FIRST_BATCH = range(5)
GROUP = 10
WORKSPACE_LIMIT = 1 << 27


@functools.cache
def cuda():
    """The CUDA module, or None without a GPU."""
    try:
        module = importlib.import_module("jax_splitk._cuda")
        module.device(0)
    except (ImportError, RuntimeError):
        return None
    return module


needs_gpu = pytest.mark.skipif(cuda() is None, reason="needs a GPU")
GPU = pytest.param("cuda", marks=needs_gpu)
BACK_ENDS = ["cpu", GPU]
needs_emulator = pytest.mark.skipif(not emulator.AVAILABLE, reason="needs x86-64 Linux, g++ and make")
EMULATED = {"emulator": emulator.H100, "emulator_sm80": emulator.A100}
EMULATOR, EMULATOR_SM80 = EMULATORS = [
    pytest.param(name, marks=[needs_emulator, pytest.mark.slow]) for name in EMULATED
]


def device_of(back_end):
    return module_of(back_end).device(0) if back_end in ("cuda", *EMULATED) else _planner.device_named(back_end)


def module_of(back_end):
    return cuda() if back_end == "cuda" else EMULATED.get(back_end, _cpu)


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def accumulator_of(a, b):
    return next(accumulator for x, y, accumulator, _ in _planner.TYPE_PAIRS if {x, y} == {a, b})


class Memory:
    """A copy of an array where a back end can reach it."""

    def __init__(self, back_end, array):
        self.host = np.array(array, order="C")
        self.buffer = module_of(back_end).Buffer(self.host.nbytes) if back_end in ("cuda", *EMULATED) else None
        self.address = self.buffer.address if self.buffer else self.host.ctypes.data
        if self.buffer:
            self.buffer.upload(self.host.ctypes.data)

    def poison(self):
        self.buffer.fill(0xFF) if self.buffer else self.host.reshape(-1).view(np.uint8).fill(0xFF)

    def read(self):
        if self.buffer:
            self.buffer.download(self.host.ctypes.data)
        return self.host.copy()


@dataclasses.dataclass
class Product:
    """`a` is [..., m, k] and `b` is [..., k, n], however `layout` stores them; `b=None` is a's own transpose.

    Leading axes of size 1 are shared. Epilogue operands broadcast against [..., m, n]. With `partials`, the result is
    [..., slices, m, n].
    """

    back_end: str
    a: np.ndarray
    b: np.ndarray | None
    layout: str = "NN"
    out: str | None = None
    highest: bool = False
    trans_out: bool = False
    batch_inside: bool = False  # Stores the batch axes between an operand's other two.
    partials: bool = False
    slices: int = 0
    reduction: str = "auto"
    swizzle: str = "auto"
    batch_invariant: bool = False
    alpha: float | np.ndarray = 1.0
    beta: float | np.ndarray = 1.0
    c: np.ndarray | None = None
    bias: np.ndarray | None = None
    activation: str | None = None
    poison: bool = True
    memory_of_a: Memory | None = None  # Another product's.

    def __post_init__(self):
        self.symmetric = self.b is None
        if self.symmetric:
            self.b = self.a.mT
            self.layout = "TN" if self.layout[0] == "T" else "NT"
        self.batch = self._batch_shape()
        self.out = self.out or accumulator_of(self.a.dtype.name, self.b.dtype.name)
        self.memory = {}
        arrays = {
            "a": self._place("a", self.a, (M, K), self.layout[0] == "T"),
            "b": self._place("b", self.b, (K, N), self.layout[1] == "T"),
        }
        for name in ("alpha", "beta", "c", "bias"):
            if isinstance(value := getattr(self, name), np.ndarray):
                arrays[name] = self._place_broadcast(name, value)
        m, n = self.a.shape[-2], self.b.shape[-1]
        shape = [*self.batch, *[self.slices] * self.partials, *((n, m) if self.trans_out else (m, n))]
        axes = [*self._batch_axes(self.batch), *[SLICE] * self.partials, *((N, M) if self.trans_out else (M, N))]
        shape, axes = self._of_result(shape, axes)
        self.memory["out"] = Memory(self.back_end, np.zeros(shape, dtype_of(self.out)))
        if self.back_end == "cuda" and not self.poison:
            self.memory["out"].buffer = cuda().Buffer(self.memory["out"].host.nbytes)
            self.memory["out"].address = self.memory["out"].buffer.address
        self.call = _planner.Call(
            "partials" if self.partials else "gemm",
            out=_planner.Array(self.out, shape, axes, self.memory["out"].address),
            **arrays,
            alpha_value=1.0 if "alpha" in arrays else self.alpha,
            beta_value=1.0 if "beta" in arrays else self.beta,
            activation=list(ACTIVATIONS).index(self.activation),
            highest=self.highest,
            symmetric=self.symmetric,
            slices=0 if self.partials else self.slices,
            reduction=REDUCTIONS[self.reduction],
            swizzle=SWIZZLES[self.swizzle],
            batch_invariant=self.batch_invariant,
            **self._further_arguments(),
        )

    def _batch_shape(self):
        return np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])

    def _of_result(self, shape, axes):
        return shape, axes

    def _further_arguments(self):
        return {}

    def _batch_axes(self, sizes):
        return range(FIRST_BATCH + len(self.batch) - len(sizes), FIRST_BATCH + len(self.batch))

    def _place(self, name, array, labels, transposed):
        axes = [*self._batch_axes(array.shape[:-2]), *labels]
        batch = [i for i, size in enumerate(array.shape[:-2]) if size > 1 or axes[i] == GROUP]
        outer, inner = (array.ndim - 1, array.ndim - 2) if transposed else (array.ndim - 2, array.ndim - 1)
        order = [outer, *batch, inner] if self.batch_inside and array.shape[inner] > 1 else [*batch, outer, inner]
        stored = array.transpose(*order, *(i for i in range(array.ndim) if i not in order))
        shared = self.memory_of_a if name == "a" else self.symmetric and self.memory["a"]
        self.memory[name] = shared or Memory(self.back_end, stored)
        shape = [array.shape[i] for i in order]
        return _planner.Array(array.dtype.name, shape, [axes[i] for i in order], self.memory[name].address)

    def _place_broadcast(self, name, array):
        axes = [*self._batch_axes(self.batch), M, N][len(self.batch) + 2 - array.ndim :]
        kept = [i for i, size in enumerate(array.shape) if size != 1]
        self.memory[name] = Memory(self.back_end, array)
        shape = [array.shape[i] for i in kept]
        return _planner.Array(array.dtype.name, shape, [axes[i] for i in kept], self.memory[name].address)

    def candidates(self):
        plans = _planner.candidates(self.call, device_of(self.back_end), WORKSPACE_LIMIT)
        return list(filter(emulator.runs, plans)) if self.back_end in EMULATED else plans

    def geometry(self, plan):
        return _planner.geometry(self.call, plan)

    def run(self, plan=None):
        if plan is None and self.back_end in EMULATED:
            plan = self.candidates()[0]
        plan = plan or _planner.plan(self.call, device_of(self.back_end), WORKSPACE_LIMIT)
        size = plan.workspace_bytes
        module = module_of(self.back_end)
        if module is not _cpu:
            workspace = module.Buffer(size)
            if self.poison:
                workspace.fill(0xFF)
        else:
            workspace = Memory("cpu", np.full(size, 0xFF, np.uint8))
        if self.poison:
            self.memory["out"].poison()
        module.launch(self.call, plan, workspace.address, size)
        result = self.memory["out"].read()
        return result.mT if self.trans_out else result

    @functools.cached_property
    def exact(self):
        """The result in float64."""
        a, b = self.a.astype(np.float64), self.b.astype(np.float64)
        if self.partials:
            units = -(-a.shape[-1] // 64)
            cuts = [s * units // self.slices * 64 for s in range(self.slices + 1)]
            return np.stack([a[..., i:j] @ b[..., i:j, :] for i, j in itertools.pairwise(cuts)], -3)
        return self._epilogue(a @ b)

    def _epilogue(self, sums):
        result = np.asarray(self.alpha, np.float64) * sums
        if self.c is not None:
            beta = np.asarray(self.beta, np.float64)
            result = result + np.where(beta == 0, 0, beta * self.c.astype(np.float64))
        if self.bias is not None:
            result = result + self.bias.astype(np.float64)
        return ACTIVATIONS[self.activation](result)

    def check(self, plan=None):
        """For small integers, whose sums are exact in any order."""
        result, expected = self.run(plan).astype(np.float64), self.exact.astype(dtype_of(self.out)).astype(np.float64)
        if self.activation in ("gelu", "silu"):
            tolerance = 2 * float(ml_dtypes.finfo(dtype_of(self.out)).eps)
            np.testing.assert_allclose(result, expected, rtol=4 * tolerance, atol=4 * tolerance, err_msg=repr(plan))
        elif not np.array_equal(result, expected):
            np.testing.assert_array_equal(result, expected, err_msg=f"{self.describe()} {plan}")

    def describe(self):
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {k: f"{v.dtype}{list(v.shape)}" if isinstance(v, np.ndarray) else v for k, v in fields.items()}


def integers(rng, shape, dtype):
    """Values that every type holds exactly."""
    return np.arange(-4, 5).astype(np.float32).astype(dtype_of(dtype))[rng.integers(0, 9, shape, np.uint8)]


def normal(rng, shape, dtype):
    values = rng.standard_normal(shape, np.float64 if dtype == F64 else np.float32)
    return (values * 30 if dtype == I8 else values).astype(dtype_of(dtype))


def reduction_of(plan):
    if plan.workspace:
        return "both" if plan.cluster > 1 else "workspace"
    return "cluster" if plan.cluster > 1 else "none"


def one_of_each(plans, key=lambda plan: (plan.kernel, plan.multicast, reduction_of(plan))):
    """The planner's favourite among the plans of each kind."""
    return list({key(plan): plan for plan in reversed(plans)}.values())

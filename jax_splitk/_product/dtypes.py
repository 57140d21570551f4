"""Which types the kernels take, and how a product's types map onto them."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_splitk import _planner
from jax_splitk._product.labels import Product, Shaped

F16, BF16, F32, F64 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))
I8, I32, E4M3, E5M2 = map(np.dtype, (jnp.int8, jnp.int32, jnp.float8_e4m3fn, jnp.float8_e5m2))
C64, C128 = map(np.dtype, (jnp.complex64, jnp.complex128))
E8M0 = np.dtype(jnp.float8_e8m0fnu)
EIGHT_BIT = (I8, E4M3, E5M2)
WIDE_TYPES = (F16, BF16, F32, F64)

# The accumulator of each pair of operand types that has a kernel.
ACCUMULATORS = {
    (np.dtype(a), np.dtype(b)): np.dtype(accumulator)
    for x, y, accumulator, _ in _planner.TYPE_PAIRS
    for a, b in ((x, y), (y, x))
}

# The types that hold every value of each type, narrowest first.
_HOLDERS = {
    **{dtype: (dtype, BF16, F16, F32, F64) for dtype in EIGHT_BIT},
    **{dtype: (dtype, F32, F64) for dtype in (F16, BF16)},
    F32: (F32, F64),
    F64: (F64,),
}

# The presets that a kernel computes as named: the type that they round operands to, and whether a CPU has them.
_PRESETS = {
    lax.DotAlgorithmPreset.F16_F16_F32: (F16, False),
    lax.DotAlgorithmPreset.BF16_BF16_F32: (BF16, True),
    lax.DotAlgorithmPreset.TF32_TF32_F32: (F32, False),
    lax.DotAlgorithmPreset.F32_F32_F32: (F32, True),
    lax.DotAlgorithmPreset.F64_F64_F64: (F64, True),
}

_SAFE_INT8_TERMS = 2**17 - 1  # So many products of two int8 cannot overflow an int32.


class NoKernel(Exception):
    """No custom call can compute a product. The message completes the sentence "It cannot, because ..."."""


@dataclasses.dataclass(frozen=True)
class KernelTypes:
    """The types that a custom call sees. Anything else is converted around it.

    They are real. `complex` says whether M, and whether N, counts the two parts of complex numbers.
    """

    factors: tuple[np.dtype, ...]
    accumulator: np.dtype
    highest: bool = False
    complex: tuple[bool, bool] = (False, False)

    @property
    def total(self) -> np.dtype:
        """The type of a finished sum."""
        return complex_type(self.accumulator) if any(self.complex) else self.accumulator

    def for_epilogue(self, dtype: np.dtype) -> np.dtype:
        """What an epilogue operand, or its result, of this type is passed as."""
        if self.accumulator == F64:
            return F64
        return dtype if dtype in (F16, BF16) else F32

    def for_result(self, product: Product) -> np.dtype:
        if is_complex(product.preferred):
            return self.for_epilogue(F32)
        if self.accumulator == I32 and not product.has_epilogue and product.dtype not in (F16, BF16, F32):
            return I32
        return self.for_epilogue(product.dtype)


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def is_inexact(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_complex(dtype: np.dtype) -> bool:
    return dtype in (C64, C128)


def real_type(dtype: np.dtype) -> np.dtype:
    return {C64: F32, C128: F64}.get(dtype, dtype)


def complex_type(real: np.dtype) -> np.dtype:
    return C128 if real == F64 else C64


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    return wide in _HOLDERS.get(narrow, ())


def narrowest_holder(a: np.dtype, b: np.dtype) -> np.dtype | None:
    return next((dtype for dtype in _HOLDERS.get(a, ()) if holds(dtype, b)), None)


def allowing_64_bits(*dtypes: np.dtype) -> contextlib.AbstractContextManager[object]:
    """For rules that run after the `jax.enable_x64` that a product was traced under has ended."""
    narrowed = any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes)
    return jax.enable_x64(True) if narrowed else contextlib.nullcontext()


def epilogue_type(preferred: np.dtype) -> np.dtype:
    """The type that the epilogue is computed in."""
    return preferred if is_inexact(preferred) and preferred.itemsize >= 4 else F32


def kernel_types(product: Product, operands: Mapping[str, Shaped], platform: str | None) -> KernelTypes:
    """Raises NoKernel. A pair of types with no kernel of its own is widened, exactly, to the cheapest that has one."""
    made = {x.factor: x.dtype for x in (*product.loads, product.scaling) if x}
    dtypes = [made.get(role, operands[role].dtype) for role in product.factors]
    if not is_complex(product.preferred):
        return _real_types(product, dtypes, operands, platform)
    if names_algorithm(product):
        raise NoKernel(f"no kernel computes precision={product.precision} in {product.preferred}")
    real = product.replace(preferred=real_type(product.preferred))
    types = _real_types(real, list(map(real_type, dtypes)), operands, platform)
    *a, b = (is_complex(operands[role].dtype) for role in product.factors)
    return dataclasses.replace(types, complex=(any(a), b))


def _real_types(
    product: Product, dtypes: Sequence[np.dtype], operands: Mapping[str, Shaped], platform: str | None
) -> KernelTypes:
    if product.kind == "reduce":
        (dtype,) = dtypes
        read_as_is = product.preferred == F32 and dtype in (F16, BF16)
        return KernelTypes((dtype if read_as_is else product.preferred,), product.preferred)

    a, b = dtypes
    missing = NoKernel(f"no kernel multiplies {a} by {b} to give {product.preferred}")
    if a not in _HOLDERS or b not in _HOLDERS:
        raise missing
    algorithm = product.precision if names_algorithm(product) else None
    if not is_float(product.preferred):
        fits_int32 = jnp.issubdtype(product.preferred, jnp.integer) and product.preferred.itemsize <= 4
        if a == b == I8 and fits_int32 and algorithm is None:
            return KernelTypes((I8, I8), I32)
        raise missing
    if algorithm is not None:
        return _types_of_algorithm(algorithm, a, b, platform)

    allowed = {F64} if F64 in (a, b, product.preferred) else {F32} if int8_may_wrap(product, operands) else {F32, I32}
    pairs = [pair for pair in itertools.product(_HOLDERS[a], _HOLDERS[b]) if ACCUMULATORS.get(pair) in allowed]
    pair = min(pairs, key=lambda pair: pair[0].itemsize + pair[1].itemsize)
    highest = isinstance(product.precision, tuple) and lax.Precision.HIGHEST in product.precision
    return KernelTypes(pair, ACCUMULATORS[pair], highest and F32 in pair)


def int8_may_wrap(product: Product, operands: Mapping[str, Shaped]) -> bool:
    """Whether the sum could overflow an int32 if both factors were int8. A symbolic K may turn out to be any size."""
    sizes = product.sizes(operands)
    terms = math.prod(sizes[label] for label in product.summed)
    return not isinstance(terms, int) or terms > _SAFE_INT8_TERMS


def names_algorithm(product: Product) -> bool:
    named = isinstance(product.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return named and product.precision is not lax.DotAlgorithmPreset.DEFAULT


def _types_of_algorithm(
    algorithm: lax.DotAlgorithm | lax.DotAlgorithmPreset, a: np.dtype, b: np.dtype, platform: str | None
) -> KernelTypes:
    if algorithm is lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 and {a, b} <= {E4M3, E5M2} and platform != "cpu":
        return KernelTypes((a, b), F32)
    if not isinstance(algorithm, lax.DotAlgorithmPreset) or algorithm not in _PRESETS:
        raise NoKernel(f"no kernel computes precision={algorithm} as named")
    dtype, on_cpu = _PRESETS[algorithm]
    if platform == "cpu" and not on_cpu:
        raise NoKernel(f"no CPU kernel computes precision={algorithm} as named")
    accumulator = ACCUMULATORS[dtype, dtype]
    unchanged = holds(dtype, a) and holds(dtype, b) and ACCUMULATORS.get((a, b)) == accumulator
    pair = (a, b) if unchanged else (dtype, dtype)
    return KernelTypes(pair, accumulator, algorithm is lax.DotAlgorithmPreset.F32_F32_F32 and F32 in pair)

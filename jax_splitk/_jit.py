"""A `jax.jit` for the public functions that leaves no trace in an enclosing one.

It caches their checks and makes eager calls fast. An ordinary inner jit would hide how an operand was made, and
`matmul(x.T, x)` would then copy `x`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.typing import ArrayLike

from jax_splitk._codes import call_with_codes
from jax_splitk._quantized import Quantized
from jax_splitk._rules.experimental import register_sparse_rules

source_info_util.register_exclusion(__file__.removesuffix("_jit.py"))  # Errors and reports point at the caller's line.

# Before jax 0.11 there is no choice of when to inline, and True means while tracing.
_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def check_arrays(**arguments: Any) -> tuple[Any, ...]:
    for name, x in arguments.items():
        if not isinstance(x, ArrayLike) and not hasattr(x, "__jax_array__"):
            raise TypeError(f"{name} must be an array or a scalar, got {type(x).__name__}")
    return tuple(arguments.values())


def call_inlined(
    function: Callable[..., jax.Array], operands: tuple[Any, ...], options: Mapping[str, Any]
) -> jax.Array:
    """`function(*operands, **options)`. The options are static, with lists turned into tuples."""
    register_sparse_rules()
    # An array that is given twice is passed once, so that even an eager call can tell.
    distinct = {id(x): x.__jax_array__() if _is_wrapper(x) else x for x in operands}
    order = tuple(map(list(distinct).index, map(id, operands)))
    static = tuple([(name, value if value is None else _hashable(name, value)) for name, value in options.items()])
    result: jax.Array = jax_splitk(function, static, order, *distinct.values())
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=_WHILE_TRACING)
def jax_splitk(function: Callable[..., jax.Array], options: Any, order: tuple[int, ...], *distinct: Any) -> jax.Array:
    """Its name is that of an eager call in a profile."""
    arrays = list(map(_as_array, distinct))
    operands, function = [arrays[index] for index in order], functools.partial(function, **dict(options))
    return (
        call_with_codes(function, *operands) if any(isinstance(x, Quantized) for x in arrays) else function(*operands)
    )


def _as_array(x: Any) -> Any:
    # With jit disabled, operands arrive as they were given.
    return jnp.asarray(x) if isinstance(x, np.ndarray | np.generic | int | float | complex) else x


def _is_wrapper(x: Any) -> bool:
    return getattr(x, "__jax_array__", None) is not None and not isinstance(x, jax.Array)


def _hashable(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple([_hashable(name, item) for item in value])
    if type(value).__hash__ is None:
        raise TypeError(f"{name} must be a static, hashable value, got {value!r}")
    return value

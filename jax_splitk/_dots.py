"""Drop-in versions of JAX's products.

Each traces JAX's own function and replaces the dots in it, so shapes, promotion, weak types and errors are JAX's, in
every version.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_splitk._config import Config, check_config
from jax_splitk._jit import call_inlined
from jax_splitk._product.labels import DimensionNumbers
from jax_splitk._quantized import Quantized
from jax_splitk._rewrite.rewriter import rewriter_for
from jax_splitk._rewrite.tracing import trace

Operand = ArrayLike | Quantized
OutSharding = NamedSharding | PartitionSpec | None


def matmul(
    a: Operand,
    b: Operand,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """`jax.numpy.matmul`, on split-K kernels where they are faster.

    Args:
        a: `[..., m, k]` or `[k]`.
        b: `[..., k, n]` or `[k]`. Leading dimensions broadcast, and a shared operand is not copied. Either operand
            may be a `Quantized`.
        precision: As in JAX. On a GPU, f32 operands are rounded to tf32 unless it is `"highest"`.
        preferred_element_type: The type of the result. Sums are kept in f32 or wider whatever it is.
        out_sharding: The sharding of the result, on a mesh with explicit axes.
        config: See `Config`.
    """
    keywords = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return _call(jnp.matmul, (a, b), keywords, config)


def dot_general(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, on split-K kernels where they are faster.

    Takes any dimension numbers, and copies no operand that a view can express. Flax layers accept it as their
    `dot_general`. The other arguments are those of `matmul`.
    """
    keywords = {
        "dimension_numbers": tuple(tuple(map(_as_axes, pair)) for pair in dimension_numbers),
        "precision": precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    return _call(lax.dot_general, (lhs, rhs), keywords, config)


def einsum(subscripts: Any, /, *operands: Any, config: Config | None = None, **keywords: Any) -> jax.Array:
    """`jax.numpy.einsum`, with each contraction on split-K kernels where they are faster.

    Takes all the keywords of `jax.numpy.einsum`, and its other form too, in which each operand is followed by a list of
    its axes. With `batch_invariant`, three or more operands are contracted in a fixed order, unless `optimize` gives
    a path.
    """
    if check_config(config).batch_invariant and isinstance(keywords.get("optimize", True), bool | str):
        keywords["optimize"] = False  # The best order depends on the sizes.
    if isinstance(subscripts, str):
        return _call(_einsum, operands, {"subscripts": subscripts, **keywords}, config)
    arguments = (subscripts, *operands)
    paired = len(arguments) // 2 * 2
    axes = (*arguments[1:paired:2], *arguments[paired:])
    return _call(_einsum, arguments[:paired:2], {"subscripts": tuple(map(tuple, axes)), **keywords}, config)


def _einsum(*operands: Any, subscripts: str | tuple[Any, ...], **keywords: Any) -> jax.Array:
    if isinstance(keywords.get("optimize"), tuple):
        keywords["optimize"] = list(keywords["optimize"])
    if isinstance(subscripts, str):
        return jnp.einsum(subscripts, *operands, **keywords)
    pairs = [item for pair in zip(operands, subscripts, strict=False) for item in pair]
    return jnp.einsum(*pairs, *subscripts[len(operands) :], **keywords)


def _as_axes(axes: Any) -> tuple[int, ...]:
    try:
        return (operator.index(axes),)
    except TypeError:
        return tuple(map(operator.index, axes))


def _call(
    function: Callable[..., jax.Array], operands: tuple[Any, ...], keywords: dict[str, Any], config: Config | None
) -> jax.Array:
    return call_inlined(_replaced, operands, {**keywords, "function": function, "config": check_config(config)})


def _replaced(*operands: Any, function: Callable[..., jax.Array], config: Config, **keywords: Any) -> jax.Array:
    result: jax.Array = rewriter_for(config).evaluate(trace(functools.partial(function, **keywords), *operands))
    return result

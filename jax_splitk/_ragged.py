"""Products with one axis cut into groups: experts, adapters, and a sum for each class."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_splitk._config import Config, check_config
from jax_splitk._dots import Operand, OutSharding
from jax_splitk._jit import call_inlined, check_arrays
from jax_splitk._product.dtypes import is_float, is_integer
from jax_splitk._product.equations import product_of_ragged_dot
from jax_splitk._product.labels import GROUP_OFFSET, GROUP_SIZES
from jax_splitk._quantized import Quantized
from jax_splitk._rules.primitive import bind

_ROWS_BY_EXPERTS = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])


def ragged_dot(
    lhs: ArrayLike,
    rhs: Operand,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    bias: ArrayLike | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: each group of consecutive rows by a matrix of its own.

    Args:
        lhs: `[m, k]`. Rows past the last group give zeros.
        rhs: `[g, k, n]`, which may be a `Quantized`. The matrix of an empty group is not read.
        group_sizes: `[g]` integers, which stay on the device. A negative one counts as 0, and groups stop at row `m`.
        precision, preferred_element_type, out_sharding: As in `matmul`.
        group_offset: One integer, which may be traced. `rhs` then holds some of the groups, from this one on, and the
            rows of the others are zero.
        bias: `[g, n]`, with the groups of `rhs`. It is added to a group's rows before they are rounded.
        config: See `Config`.
    """
    options = _ROWS_BY_EXPERTS, precision, preferred_element_type, out_sharding, config
    return _call(lhs, rhs, group_sizes, group_offset, bias, *options)


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: Operand,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    config: Config | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot_general`: the ragged axis may be any of `lhs`.

    If it is summed over, each group has a result of its own, and with `group_offset` the first is that group's. If it
    is a batch axis, the sizes change nothing, as in JAX. The other arguments are those of `ragged_dot`.
    """
    if not isinstance(ragged_dot_dimension_numbers, lax.RaggedDotDimensionNumbers):
        given = type(ragged_dot_dimension_numbers).__name__
        raise TypeError(f"ragged_dot_dimension_numbers must be a jax.lax.RaggedDotDimensionNumbers, got {given}")
    options = ragged_dot_dimension_numbers, precision, preferred_element_type, out_sharding, config
    return _call(lhs, rhs, group_sizes, group_offset, None, *options)


def _call(lhs: Any, rhs: Any, sizes: Any, offset: Any, bias: Any, *options: Any) -> jax.Array:
    sizes, offset = (jnp.asarray(x) if isinstance(x, list | tuple) else x for x in (sizes, offset))
    check_arrays(lhs=lhs, rhs=rhs.values if isinstance(rhs, Quantized) else rhs, group_sizes=sizes)
    check_arrays(**{name: x for name, x in (("group_offset", offset), ("bias", bias)) if x is not None})
    named = dict(zip(("numbers", "precision", "dtype", "out_sharding", "config"), options, strict=True))
    return call_inlined(_ragged, (lhs, rhs, sizes, offset, bias), named | {"config": check_config(named["config"])})


def _ragged(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    bias: jax.Array | None,
    *,
    numbers: lax.RaggedDotDimensionNumbers,
    precision: Any,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    config: Config,
) -> jax.Array:
    held = [rhs.shape[axis] for axis in numbers.rhs_group_dimensions if 0 <= axis < rhs.ndim]

    def in_jax(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        if offset is not None and held and sizes.ndim:  # JAX takes no offset, and wants a size for each group of `rhs`.
            sizes = jnp.zeros((*sizes.shape[:-1], held[0]), sizes.dtype)
        return lax.ragged_dot_general(lhs, rhs, sizes, numbers, precision, dtype, out_sharding=out_sharding)

    product = product_of_ragged_dot(jax.make_jaxpr(in_jax)(lhs, rhs, sizes).eqns[-1], config)
    operands = {"a": lhs, "b": rhs, GROUP_SIZES: sizes}

    if offset is not None:
        if offset.size != 1 or not is_integer(offset.dtype):
            raise TypeError(f"group_offset must be one integer, got {offset.dtype} of shape {offset.shape}")
        if product.ragged is None:
            raise ValueError("group_offset has no meaning where the ragged axis is a batch axis")
        product, operands[GROUP_OFFSET] = product.with_input(GROUP_OFFSET, ""), offset.reshape(())
    if bias is not None:
        if bias.shape != rhs.shape[::2]:
            raise ValueError(f"bias must have shape {rhs.shape[::2]}, a row for each group of rhs, got {bias.shape}")
        if not is_float(bias.dtype) or not is_float(product.dtype):
            raise TypeError(f"bias and the result must have real floating types, got {bias.dtype} and {product.dtype}")
        product, operands["bias"] = product.with_input("bias", product.labels["b"][::2]), bias
    return bind(product.replace(bounds_sizes=True), operands)

"""The BLAS-style interface: a product with a fused epilogue, and its two kernels one at a time."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_splitk._config import ACTIVATIONS, DEFAULT, Config, check_choice, check_config, check_flag, check_positive
from jax_splitk._dots import Operand, OutSharding
from jax_splitk._jit import call_inlined, check_arrays
from jax_splitk._lowering import route
from jax_splitk._product import xla
from jax_splitk._product.dtypes import (
    BF16,
    C64,
    C128,
    F16,
    F32,
    F64,
    I8,
    I32,
    complex_type,
    int8_may_wrap,
    is_complex,
    is_float,
    is_inexact,
    real_type,
)
from jax_splitk._product.labels import SLICE, Product, Size, explicit_sharding, fresh_labels, relabel
from jax_splitk._quantized import Quantized
from jax_splitk._rewrite.substitute import is_unreduced
from jax_splitk._rules.primitive import bind

Activation = Literal["relu", "gelu", "silu"] | None


def gemm(
    a: Operand,
    b: Operand,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_out: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """`activation(alpha * op(a) @ op(b) + beta * c + bias)`, computed in f32 (f64 for f64) and rounded once.

    Args:
        a: `[..., m, k]`, or `[..., k, m]` with `trans_a`.
        b: `[..., k, n]`, or `[..., n, k]` with `trans_b`. Leading dimensions broadcast as in `matmul`. Either
            operand may be a `Quantized`.
        c: Broadcasts to the result. Where `beta` is 0, an Inf or NaN in it does not show.
        alpha: A scalar, `[n]`, `[1, n]` or `[m, 1]`: the scales of quantised operands go here. It may be traced.
        beta: A scalar, which may be traced.
        bias: `[n]`.
        activation: `"relu"`, `"gelu"` (the tanh form, as in `jax.nn.gelu`), `"silu"` or `None`.
        trans_a, trans_b: The operand is stored transposed. Nothing is copied.
        trans_out: Return `[..., n, m]`, written directly, and take `c` transposed too.
        precision: As in `matmul`.
        preferred_element_type: The type of the result. By default it is the operands' common type, where int8 and fp8
            yield to the other operand. Two fp8 give f32. Two int8 give an exact int32, or f32 with an epilogue.
        out_sharding: The sharding of the result, on a mesh with explicit axes.
        config: See `Config`.
    """
    check_choice("activation", activation, ACTIVATIONS)
    options = {
        "activation": activation,
        "trans_a": check_flag("trans_a", trans_a),
        "trans_b": check_flag("trans_b", trans_b),
        "trans_out": check_flag("trans_out", trans_out),
        "precision": precision,
        "dtype": preferred_element_type,
        "out_sharding": out_sharding,
        "config": check_config(config),
    }
    check_arrays(**{name: x for name, x in (("a", a), ("b", b)) if not isinstance(x, Quantized)})
    return call_inlined(_gemm, (a, b, *_epilogue_operands(alpha, beta, c, bias)), options)


def partials(
    a: ArrayLike,
    b: ArrayLike,
    *,
    slices: int,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The first kernel alone: the product of each slice of K, as `[..., slices, m, n]` in the accumulator type.

    K is counted in `T = ceil(K / 64)` units, and slice `s` of `S` covers units `s * T // S` up to `(s + 1) * T // S`.
    An empty slice is zeros. The accumulator is f32, f64 for f64, complex for complex, or int32 for two int8. There is
    no fallback. The other arguments are those of `gemm`.
    """
    options = {
        "slices": check_positive("slices", slices),
        "trans_a": check_flag("trans_a", trans_a),
        "trans_b": check_flag("trans_b", trans_b),
        "precision": precision,
    }
    return call_inlined(_partials, check_arrays(a=a, b=b), options)


def reduce(
    partials: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """The second kernel alone: adds `[..., slices, m, n]` over its slices and applies the epilogue of `gemm`.

    It takes floats, complex numbers or int32. The sum has a fixed order and is in f32 or wider. The result has the
    type of `partials` unless `preferred_element_type` is given, except that int32 with an epilogue gives f32.
    """
    check_choice("activation", activation, ACTIVATIONS)
    operands = (*check_arrays(partials=partials), *_epilogue_operands(alpha, beta, c, bias))
    return call_inlined(_reduce, operands, {"activation": activation, "dtype": preferred_element_type})


def _gemm(
    a: jax.Array,
    b: jax.Array,
    *epilogue: jax.Array | None,
    activation: Activation,
    trans_a: bool,
    trans_b: bool,
    trans_out: bool,
    precision: Any,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    config: Config,
) -> jax.Array:
    product, operands, shape = _matrix_product(a, b, trans_a, trans_b)
    if trans_out:
        product, shape = product.replace(out=product.out[:-2] + "nm"), (*shape[:-2], shape[-1], shape[-2])
    product, operands = _add_epilogue(product, operands, shape, epilogue, activation)
    preferred, result = _gemm_types(a, b, _as_dtype(dtype), product.has_epilogue)
    if preferred == I32 and is_float(result) and int8_may_wrap(product, operands):
        preferred = F32
    product = product.replace(preferred=preferred, dtype=result, config=config)
    _check_real(product, operands)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        sharding = _reorder(out_sharding, product.out, product.natural)
        return lax.dot_general(a, b, product.dimension_numbers, precision, product.preferred, out_sharding=sharding)

    traced = jax.make_jaxpr(dot)(operands["a"], operands["b"])
    if is_unreduced(*traced.in_avals, *traced.out_avals):
        route.check_unreduced(product)
        return xla.finish(product, dot(operands["a"], operands["b"]), product.natural, operands)
    return bind(_like_dot(product, traced), operands)


def _partials(a: jax.Array, b: jax.Array, *, slices: int, trans_a: bool, trans_b: bool, precision: Any) -> jax.Array:
    product, operands, _ = _matrix_product(a, b, trans_a, trans_b)
    accumulator = I32 if a.dtype == b.dtype == I8 else _sum_type(a.dtype, b.dtype)
    dot = jax.make_jaxpr(lambda a, b: lax.dot_general(a, b, product.dimension_numbers, precision, accumulator))
    sliced = _like_dot(product, dot(*operands.values())).with_result(product.out[:-2] + SLICE + "mn")
    return bind(sliced.replace(kind="partials", slices=slices, preferred=accumulator, dtype=accumulator), operands)


def _reduce(
    partials: jax.Array, *epilogue: jax.Array | None, activation: Activation, dtype: DTypeLike | None
) -> jax.Array:
    if partials.ndim < 3:
        raise ValueError(f"partials must have shape [..., slices, m, n], got {partials.shape}")
    if partials.dtype not in (F16, BF16, F32, F64, I32, C64, C128):
        raise TypeError(f"partials must be float16, bfloat16, float32, float64, int32 or complex, got {partials.dtype}")
    batch, asked = _batch_labels(partials.ndim - 3), _as_dtype(dtype)
    labels, out = batch + SLICE + "mn", batch + "mn"
    product = Product(
        kind="reduce",
        inputs=(("a", labels),),
        out=out,
        summed=SLICE,
        preferred=I32 if partials.dtype == I32 else _sum_type(partials.dtype, real_type(asked or F32)),
        dtype=partials.dtype,
        config=DEFAULT,
        sharding=relabel(explicit_sharding(jax.typeof(partials)), labels, out),
    )
    shape = partials.shape[:-3] + partials.shape[-2:]
    product, operands = _add_epilogue(product, {"a": partials}, shape, epilogue, activation)
    _check_real(product, operands)
    default = F32 if partials.dtype == I32 and product.has_epilogue else partials.dtype
    return bind(product.replace(dtype=default if asked is None else asked), operands)


def _sum_type(*dtypes: np.dtype) -> np.dtype:
    real = F64 if F64 in map(real_type, dtypes) else F32
    return complex_type(real) if any(map(is_complex, dtypes)) else real


def _epilogue_operands(alpha: Any, beta: Any, c: Any, bias: Any) -> tuple[Any, ...]:
    """In the primitive's order, with None for what does nothing."""
    check_arrays(alpha=alpha, beta=beta, **{name: x for name, x in (("c", c), ("bias", bias)) if x is not None})
    scales = [float(x) if isinstance(x, int | float) else x for x in (alpha, beta)]
    return *(None if isinstance(x, float) and x == 1 else x for x in scales), c, bias


def _batch_labels(count: int) -> str:
    return "".join(itertools.islice(fresh_labels("mnk"), count))


def _matrix_product(
    a: jax.Array, b: jax.Array, trans_a: bool, trans_b: bool
) -> tuple[Product, dict[str, jax.Array], tuple[Size, ...]]:
    """`op(a) @ op(b)` with its types still to be chosen, its operands, and its shape."""
    for name, x in (("a", a), ("b", b)):
        if x.ndim < 2:
            raise ValueError(f"{name} must have at least 2 dimensions, got shape {x.shape}")
    tails = {"a": "km" if trans_a else "mk", "b": "nk" if trans_b else "kn"}
    a_sizes, b_sizes = (
        dict(zip(tails["a"], a.shape[-2:], strict=True)),
        dict(zip(tails["b"], b.shape[-2:], strict=True)),
    )
    shapes = f"a has shape {a.shape} with {trans_a=} and b has shape {b.shape} with {trans_b=}"
    if a_sizes["k"] != b_sizes["k"]:
        raise ValueError(f"K is {a_sizes['k']} in a but {b_sizes['k']} in b: {shapes}")
    try:
        batch_shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the leading dimensions do not broadcast: {shapes}") from None

    batch = _batch_labels(len(batch_shape))
    inputs, operands = {}, {}
    for role, x in (("a", a), ("b", b)):
        operands[role], inputs[role] = _without_broadcast_axes(x, batch + tails[role], (*batch_shape, *x.shape[-2:]))
    product = Product(
        inputs=tuple(inputs.items()), out=batch + "mn", summed="k", preferred=F32, dtype=F32, config=DEFAULT
    )
    return product, operands, (*batch_shape, a_sizes["m"], b_sizes["n"])


def _without_broadcast_axes(x: jax.Array, labels: str, shape: tuple[Size, ...]) -> tuple[jax.Array, str]:
    """An array that broadcasts to `shape`, less the axes that it is broadcast along, and its labels."""
    skipped = len(shape) - x.ndim
    kept = [axis for axis in range(x.ndim) if x.shape[axis] == shape[skipped + axis]]
    squeezed = lax.squeeze(x, [axis for axis in range(x.ndim) if axis not in kept])
    return squeezed, "".join(labels[skipped + axis] for axis in kept)


def _add_epilogue(
    product: Product,
    factors: Mapping[str, jax.Array],
    shape: tuple[Size, ...],
    epilogue: tuple[jax.Array | None, ...],
    activation: Activation,
) -> tuple[Product, dict[str, jax.Array]]:
    alpha, beta, c, bias = epilogue
    m, n = (shape[product.out.index(label)] for label in "mn")
    given: dict[str, tuple[jax.Array, str]] = {}
    if alpha is not None:
        if alpha.shape not in ((), (n,), (1, n), (m, 1)):
            raise ValueError(f"alpha must be a scalar or have shape {(n,)} or {(m, 1)}, got shape {alpha.shape}")
        given["alpha"] = _without_broadcast_axes(alpha, "mn", (m, n))
    if beta is not None and beta.ndim:
        raise ValueError(f"beta must be a scalar, got shape {beta.shape}")
    if c is not None:
        if c.ndim > len(shape) or any(
            size not in (1, full) for size, full in zip(c.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(f"c must broadcast to the result's shape {shape}, got shape {c.shape}")
        if beta is not None:
            given["beta"] = beta, ""
        given["c"] = _without_broadcast_axes(c, product.out, shape)
    if bias is not None:
        if bias.shape != (n,):
            raise ValueError(f"bias must have shape {(n,)}, got shape {bias.shape}")
        given["bias"] = bias, "n"
    inputs = (*product.inputs, *((role, labels) for role, (_, labels) in given.items()))
    operands = {**factors, **{role: x for role, (x, _) in given.items()}}
    return product.replace(inputs=inputs, activation=activation), operands


def _check_real(product: Product, operands: Mapping[str, jax.Array]) -> None:
    if not is_complex(product.preferred):
        for role, x in operands.items():
            if jnp.iscomplexobj(x):
                raise TypeError(f"{role} must be real where the product is, got {x.dtype}")


def _as_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    return None if dtype is None else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _gemm_types(a: jax.Array, b: jax.Array, asked: np.dtype | None, has_epilogue: bool) -> tuple[np.dtype, np.dtype]:
    """The type of the sum, and that of the result."""
    wide = [x for x in (a, b) if x.dtype.itemsize > 1]
    with jax.numpy_dtype_promotion("standard"):
        if a.dtype == b.dtype == I8:
            common = I32
        elif wide and is_inexact(jnp.result_type(*wide)):
            common = jnp.result_type(*wide)
        else:
            common = F32 if is_float(a.dtype) or is_float(b.dtype) else jnp.result_type(a, b)
        result = asked if asked is not None else F32 if has_epilogue and not is_inexact(common) else common

        if result == common and not has_epilogue:
            return common, result
        if a.dtype == b.dtype == I8 and (is_float(result) or result.itemsize <= 4):
            return I32, result
        if not is_inexact(common) and not is_inexact(result):
            return jnp.promote_types(common, result), result
        inexact = [dtype for dtype in (common, result) if is_inexact(dtype) and dtype.itemsize > 4]
        return jnp.result_type(F32, *inexact), result


def _reorder(sharding: OutSharding, old: str, new: str) -> OutSharding:
    """A user's sharding of axes `old`, for axes `new`."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_reorder(sharding.spec, old, new))
    if not isinstance(sharding, PartitionSpec):
        return sharding
    if len(sharding.partitions) > len(old):
        raise ValueError(f"out_sharding must have at most {len(old)} entries, got {sharding}")
    return sharding.update(partitions=tuple(map(dict(zip(old, sharding.partitions, strict=False)).get, new)))


def _like_dot(product: Product, traced: Any) -> Product:
    """Takes the precision and the sharding that JAX settled on, and checked, for the same `dot_general`."""
    (dot,) = (eqn for eqn in traced.eqns if eqn.primitive is lax.dot_general_p)
    sharding = relabel(explicit_sharding(dot.outvars[0].aval), product.natural, product.out)
    return product.replace(precision=dot.params["precision"], sharding=sharding)

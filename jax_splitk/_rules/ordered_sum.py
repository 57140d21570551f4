"""`reduce_sum` in an order that depends only on the sizes of the summed axes.

It runs as a batch-invariant product with a vector of ones or, if it is short and on a GPU, as `reduce`. But it stays a
sum until it is lowered. So its transpose is an exact broadcast, and a checkpoint policy does not take it for a dot.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_splitk._config import DEFAULT, Config
from jax_splitk._lowering.route import PLATFORMS
from jax_splitk._lowering.views import nominal_size
from jax_splitk._product.dtypes import BF16, F16, F32, F64, allowing_64_bits
from jax_splitk._product.labels import SLICE, Product, drop, explicit_sharding, fresh_labels, relabel
from jax_splitk._rules.planning import is_offloaded
from jax_splitk._rules.primitive import bind
from jax_splitk._rules.scalar_bodies import enclosing_body

# Its parameters are those of `reduce_sum`, with `out_sharding=None`, so that it can borrow that primitive's rules.
ordered_sum_p = Primitive("jax_splitk_sum")

# A GPU's `reduce` has one block for a sum, in an order that depends only on its length. A product has a warp for each
# run, and so takes ten times as long over a row of 4096, but it has many blocks for a long one.
_LONGEST_REDUCE = 16384


def as_products(x: jax.Array, axes: Sequence[int], *, on_gpu: bool = False) -> jax.Array:
    """One product for each axis, the longest first: the ones stay few, and nothing is transposed."""
    if jnp.iscomplexobj(x):
        return lax.complex(*(as_products(part(x), axes, on_gpu=on_gpu) for part in (lax.real, lax.imag)))
    labels = "".join(label for label, _ in zip(fresh_labels(), x.shape, strict=False))
    sizes = dict(zip(labels, x.shape, strict=True))
    total = x if x.dtype in (F16, BF16, F32, F64) else x.astype(F32)
    for label in sorted((labels[axis] for axis in sorted(axes)), key=lambda label: -nominal_size((sizes[label],))):
        total, labels = _sum_one_axis(total, labels, label, on_gpu), drop(labels, label)
    return total.astype(x.dtype)


def _sum_one_axis(x: jax.Array, labels: str, summed: str, on_gpu: bool) -> jax.Array:
    size = x.shape[labels.index(summed)]
    if size == 1:
        return lax.squeeze(x, [labels.index(summed)])
    out, accumulator = drop(labels, summed), F64 if x.dtype == F64 else F32
    product = Product(
        inputs=(("a", labels), ("b", summed)),
        out=out,
        summed=summed,
        preferred=accumulator,
        dtype=accumulator,
        precision=(lax.Precision.HIGHEST, lax.Precision.HIGHEST),
        config=Config(batch_invariant=True),
        sharding=relabel(explicit_sharding(jax.typeof(x)), labels, out),
    )
    if on_gpu and isinstance(size, int) and size <= _LONGEST_REDUCE:
        inputs = (("a", labels.replace(summed, SLICE)),)
        return bind(
            product.replace(kind="reduce", inputs=inputs, summed=SLICE, precision=None, config=DEFAULT), {"a": x}
        )
    return bind(product, {"a": x, "b": jnp.ones(size, x.dtype)})


def _result_type(x: ShapedArray, **params: Any) -> ShapedArray:
    result: ShapedArray = lax.reduce_sum_p.abstract_eval(x, **params)[0]
    return result


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, axes: tuple[int, ...], **params: Any
) -> tuple[jax.Array, int | None]:
    (dim,) = dims
    if dim is not None:
        axes, dim = tuple(a + (a >= dim) for a in axes), dim - sum(a < dim for a in axes)
    return ordered_sum_p.bind(*arrays, axes=axes, **params), dim


def _lower(ctx: mlir.LoweringRuleContext, x: Any, *, on_gpu: bool, axes: tuple[int, ...], **params: Any) -> Any:
    # Unlike a product, a sum is never refused: where no custom call can go, it is XLA's.
    has_kernels = set(ctx.platforms or ctx.module_context.platforms) <= set(PLATFORMS)
    possible = has_kernels and enclosing_body() is None and not is_offloaded(ctx.jaxpr_eqn_ctx)
    function: Any = functools.partial(as_products, on_gpu=on_gpu) if possible else lax.reduce_sum
    given: Sequence[Any] = ctx.avals_in
    with allowing_64_bits(given[0].dtype):
        return mlir.lower_fun(lambda x: function(x, axes), multiple_results=False)(ctx, x)


ordered_sum_p.def_impl(functools.partial(xla.apply_primitive, ordered_sum_p))
ordered_sum_p.def_abstract_eval(_result_type)
ad.primitive_jvps[ordered_sum_p] = lambda primals, tangents, **params: (
    ordered_sum_p.bind(*primals, **params),
    ordered_sum_p.bind(*tangents, **params),
)
ad.primitive_transposes[ordered_sum_p] = ad.primitive_transposes[lax.reduce_sum_p]
batching.fancy_primitive_batchers[ordered_sum_p] = _batch
mlir.register_lowering(ordered_sum_p, functools.partial(_lower, on_gpu=False), cacheable=False)
mlir.register_lowering(ordered_sum_p, functools.partial(_lower, on_gpu=True), "cuda", cacheable=False)

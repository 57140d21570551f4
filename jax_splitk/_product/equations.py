"""The products that JAX's own equations compute."""

from jax.extend.core import JaxprEqn

from jax_splitk._config import Config
from jax_splitk._product.labels import (
    GROUP_SIZES,
    DimensionNumbers,
    Product,
    Ragged,
    avals_of,
    drop,
    explicit_sharding,
    fresh_labels,
    keep,
)


def product_of_dot(eqn: JaxprEqn, config: Config) -> Product:
    return _product_of(eqn, eqn.params["dimension_numbers"], config)


def product_of_ragged_dot(eqn: JaxprEqn, config: Config) -> Product:
    """Its operands are the equation's. Sizes along a batch axis change nothing, so that product has only two."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    dot, (sizes,) = _product_of(eqn, numbers.dot_dimension_numbers, config), avals_of(eqn.invars[2])
    a, b = dot.labels["a"], dot.labels["b"]
    cut, batch = a[numbers.lhs_ragged_dimensions[0]], keep(dot.out, keep(a, b))
    if cut in batch:
        return dot
    if cut in dot.summed:
        group = dot.fresh_label()
        out, beside = group + dot.out, dot.summed
    else:
        group = b[numbers.rhs_group_dimensions[0]]
        out, beside = drop(dot.out, group), drop(a, b)
    outer = batch + beside[: beside.index(cut)] if sizes.ndim > 1 else ""
    return dot.with_input(GROUP_SIZES, outer + group).replace(out=out, ragged=Ragged(cut, group, sizes.shape[-1]))


def _product_of(eqn: JaxprEqn, numbers: DimensionNumbers, config: Config) -> Product:
    (a_summed, b_summed), (a_batch, b_batch) = numbers
    lhs, rhs, result = avals_of(*eqn.invars[:2], *eqn.outvars)
    labels = fresh_labels()
    a = "".join(next(labels) for _ in range(lhs.ndim))
    shared = {j: a[i] for i, j in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True)}
    b = "".join(shared.get(j) or next(labels) for j in range(rhs.ndim))
    return Product(
        inputs=(("a", a), ("b", b)),
        out="".join(a[i] for i in a_batch) + drop(a, b) + drop(b, a),
        summed="".join(a[i] for i in a_summed),
        preferred=result.dtype,
        dtype=result.dtype,
        weak_type=result.weak_type,
        precision=eqn.params["precision"],
        config=config,
        sharding=explicit_sharding(result),
    )

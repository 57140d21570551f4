"""Forward-mode and transposition rules, in terms of the primitive itself. JAX derives every other mode from them."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_splitk import _planner
from jax_splitk._config import for_derivatives
from jax_splitk._product import xla
from jax_splitk._product.dtypes import allowing_64_bits, epilogue_type, holds, is_inexact
from jax_splitk._product.history import Making
from jax_splitk._product.labels import (
    GATE,
    GROUP_ROLES,
    SLICE,
    Product,
    Size,
    drop,
    explicit_sharding,
    keep,
    positions,
    relabel,
)
from jax_splitk._product.ragged import bias_as_product
from jax_splitk._product.scaling import without_scaling
from jax_splitk._rules.primitive import bind, bind_as_written, product_p

Arrays = Mapping[str, jax.Array]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, product: Product) -> tuple[jax.Array, Any]:
    # Derivatives are new users of the values around a product, so what was free to write out may no longer be.
    free = Making.STORED, Making.AFTER_A_SUM
    product = product.replace(makings=tuple(entry for entry in product.makings if entry[1] not in free))
    operands = product.by_role(map(_as_array, primals))
    dots = {
        role: _as_array(tangent)
        for role, tangent in product.by_role(tangents).items()
        if type(tangent) is not ad.Zero and is_inexact(operands[role].dtype)
    }
    if not dots or not is_inexact(product.dtype):
        result = bind(product, operands)
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return _jvp_in(product, operands, dots)


def _jvp_in(product: Product, operands: dict[str, jax.Array], dots: Arrays) -> tuple[jax.Array, jax.Array]:
    if product.written:
        varying = {role: operands[role] for role in dots}
        return jax.jvp(lambda varying: bind_as_written(product, operands | varying), (varying,), (dots,))
    of_codes = {role: dot for role, dot in dots.items() if role in product.coded}
    if 0 < len(of_codes) < len(dots):  # Only their own term needs the weights widened.
        parts = of_codes, {role: dot for role, dot in dots.items() if role not in of_codes}
        (result, first), (_, second) = (_jvp_in(product, operands, part) for part in parts)
        return result, first + second
    if steps := _in_steps(product, dots):
        varying, derived = (
            {role: operands[role] for role in dots},
            product.replace(config=for_derivatives(product.config)),
        )
        _, tangent = jax.jvp(lambda varying: steps(derived, operands | varying), (varying,), (dots,))
        return bind(product, operands), tangent
    if product.has_epilogue:
        return _jvp_with_epilogue(product, operands, dots)
    derived = product.replace(config=for_derivatives(product.config))
    if len(dots) > 1 and holds(product.preferred, product.dtype):
        derived = derived.replace(dtype=product.preferred)  # The terms may cancel, so they are rounded after adding.
    terms = [bind(derived, {**operands, role: dot}) for role, dot in dots.items()]
    return bind(product, operands), xla.convert(functools.reduce(lax.add, terms), product.dtype)


def _in_steps(product: Product, varying: Collection[str]) -> Callable[[Product, Arrays], jax.Array] | None:
    """An equal function of simpler products, where the derivatives in these operands are best taken from one."""
    if product.written:
        return bind_as_written
    if any(role in varying for role in product.coded):
        return lambda product, operands: bind(*without_scaling(product, operands))
    return _with_bias_apart if product.ragged and product.has_epilogue else None


def _with_bias_apart(product: Product, operands: Arrays) -> jax.Array:
    bare = product.bare(product.dtype)
    return xla.align(product, bind(bare, operands), bare.out) + bind(*bias_as_product(product, operands))


def _jvp_with_epilogue(product: Product, operands: Arrays, dots: Arrays) -> tuple[jax.Array, jax.Array]:
    real = epilogue_type(product.preferred)
    derived = product.replace(config=for_derivatives(product.config))
    values = xla.epilogue_terms(product, operands)

    # Only a term that is the whole tangent can be rounded at once.
    alone = len(dots) == 1 and product.activation is None and holds(real, product.dtype)
    scaled = derived.bare(product.dtype if alone else real, keeping=("alpha",))
    terms = [
        xla.align(product, xla.convert(bind(scaled, {**operands, role: dots[role]}), real), scaled.out)
        for role in product.factors
        if role in dots
    ]
    for role, dot in xla.epilogue_terms(product, dots).items():
        weight = _weight(derived, role, operands, values)
        terms.append(dot if weight is None else dot * weight)

    if product.activation is None:
        result = bind(product, operands)
        tangent = xla.broadcast(product, functools.reduce(operator.add, terms), result.shape)
    else:
        before = bind(product.replace(activation=None, dtype=real), operands)
        tangent = xla.broadcast(product, functools.reduce(operator.add, terms), before.shape)
        result, tangent = jax.jvp(xla.ACTIVATE[product.activation], (before,), (tangent,))
        if product.config.batch_invariant:
            result = _activate_in_kernel(derived, before)
    return xla.convert(result, product.dtype), xla.convert(tangent, product.dtype)


def _weight(product: Product, role: str, operands: Arrays, values: Arrays) -> jax.Array | None:
    """What the epilogue multiplies one of its operands by, aligned with the result. None is 1."""
    if role == "alpha":
        total = product.bare(epilogue_type(product.preferred))
        return xla.align(product, bind(total, operands), total.out)
    return values.get({"beta": "c", "c": "beta"}.get(role, ""))


def _activate_in_kernel(product: Product, x: jax.Array) -> jax.Array:
    """Gives the bits that the fused epilogue does, which XLA's activations do not."""
    inputs = (("a", SLICE + product.out),)
    activation = product.replace(kind="reduce", inputs=inputs, summed=SLICE, preferred=x.dtype, precision=None)
    return bind(activation, {"a": x[None]})


def _transpose(cotangent: Any, *arguments: Any, product: Product) -> list[Any]:
    everything = product.by_role(arguments)
    linear = {role: x.aval.to_ct_aval() for role, x in everything.items() if ad.is_undefined_primal(x)}
    known = {role: _as_array(x) for role, x in everything.items() if role not in linear}
    activated = product.activation and linear.keys() != {GATE}
    if activated or len(linear.keys() & {"a", "b", "alpha"}) > 1 or {"beta", "c"} <= linear.keys():
        raise TypeError(f"{product} is not linear in {' and '.join(linear)}, so it cannot be transposed")
    if type(cotangent) is ad.Zero:
        return [None] * len(arguments)

    product, cotangent = product.replace(config=for_derivatives(product.config)), _as_array(cotangent)
    if steps := _in_steps(product, linear):
        (found,) = jax.linear_transpose(lambda varying: steps(product, known | varying), linear)(cotangent)
        return [found.get(role) for role in everything]
    values = xla.epilogue_terms(product, known)
    wide = xla.convert(cotangent, epilogue_type(product.preferred))
    results = {}
    for role, aval in linear.items():
        if product.kind == "partials":
            results[role] = _transpose_partials(product, role, aval, cotangent, known)
        elif product.kind == "reduce" and role == "a":
            scaled = wide * values["alpha"] if "alpha" in values else wide
            results[role] = _spread_over_slices(product, scaled, aval)
        elif role in product.factors:
            results[role] = _transpose_factor(product, role, aval, cotangent, known)
        else:
            weight = _weight(product, role, known, values)
            term = wide if weight is None else wide * weight
            results[role] = _as_type(_sum_to(term, product.out, product.labels[role]), aval)
    return [results.get(role) for role in everything]


def _transpose_factor(product: Product, role: str, aval: ShapedArray, cotangent: jax.Array, known: Arrays) -> jax.Array:
    """Another product, with the cotangent in the factor's place. It is written straight in the factor's layout."""
    labels = product.labels
    target, other = labels[role], labels["b" if role == "a" else "a"]
    # Alpha stays in the epilogue unless it varies along an axis that is now summed.
    fused = "alpha" in known and not drop(labels["alpha"], target)
    group = product.ragged.group if product.ragged else ""
    held = keep(product.out, target + other + group)
    if held != product.out or ("alpha" in known and not fused):
        term = xla.convert(cotangent, epilogue_type(product.preferred))
        if "alpha" in known and not fused:
            term *= xla.epilogue_terms(product, known)["alpha"]
        cotangent = _sum_to(term, product.out, held)
    inputs = {"a": labels["a"], "b": labels["b"], role: held} | ({"alpha": labels["alpha"]} if fused else {})
    inputs |= {x: labels[x] for x in (*product.tables, *GROUP_ROLES) if x in labels}
    # As in JAX, the result is weak if both factors are, or if it is converted to a weak type.
    weak = all(jax.typeof(x).weak_type for x in (cotangent, known["b" if role == "a" else "a"]))
    backward = product.replace(
        inputs=tuple(inputs.items()),
        out=target,
        summed=drop(held, target + group),
        dtype=aval.dtype,
        weak_type=weak if aval.dtype == product.preferred else aval.weak_type,
        sharding=explicit_sharding(aval),
        makings=tuple(entry for entry in product.makings if entry[0] != role),
        written=(),
    )
    return bind(backward, {**known, role: cotangent})


def _transpose_partials(
    product: Product, role: str, aval: ShapedArray, cotangent: jax.Array, known: Arrays
) -> jax.Array:
    """Each slice of K has its own cotangent: cut the other factor into slices, multiply, and join the results."""
    labels, k, other = product.labels, product.summed, "b" if role == "a" else "a"
    size = aval.shape[labels[role].index(k)]
    if size == 0:
        return ad.zeros_like_aval(aval)
    starts, longest = _slice_starts(size, product.slices)
    index = product.fresh_label()
    cut = {factor: labels[factor].replace(k, index + k) for factor in product.factors}

    # Positions past a slice's end hold the next slice's values or zeros, and what they produce is never picked.
    pieces = _take(known[other], labels[other], k, cut[other], starts[:, None] + jnp.arange(longest, dtype=jnp.int32))
    batched = product.replace(
        kind="gemm",
        slices=0,
        inputs=tuple((cut | {role: product.out.replace(SLICE, index)}).items()),
        out=cut[role],
        summed=drop(product.out, labels[role] + SLICE),
        dtype=aval.dtype,
        sharding=relabel(explicit_sharding(aval), labels[role].replace(k, SLICE), cut[role]),
    )
    results = bind(batched, {other: pieces, role: cotangent})

    position = jnp.arange(size, dtype=jnp.int32)
    owner = jnp.searchsorted(starts, position, side="right").astype(jnp.int32) - 1
    return _as_type(_take(results, cut[role], index, labels[role], owner, position - starts[owner]), aval)


def _slice_starts(k: Size, slices: int) -> tuple[jax.Array, Size]:
    """Where each slice of K begins, and a bound on their lengths. No intermediate value overflows 32 bits."""
    units = (k + _planner.UNIT - 1) // _planner.UNIT
    quotient, remainder = (jnp.asarray(x).astype(jnp.uint32) for x in divmod(units, slices))
    index = jnp.arange(slices, dtype=jnp.uint32)
    starts = (index * quotient + index * remainder // slices).astype(jnp.int32) * _planner.UNIT
    return starts, (units + slices - 1) // slices * _planner.UNIT


def _take(x: jax.Array, labels: str, first: str, result: str, *indices: jax.Array) -> jax.Array:
    """Indexes consecutive axes of `x`, from the one labelled `first`, to give an array labelled `result`."""
    where = (slice(None),) * labels.index(first) + indices
    sharding = relabel(explicit_sharding(jax.typeof(x)), labels.replace(first, SLICE), result)
    return x.at[where].get(mode="fill", fill_value=0, out_sharding=sharding)


def _spread_over_slices(product: Product, x: jax.Array, aval: ShapedArray) -> jax.Array:
    labels = product.labels["a"]
    kept = drop(labels, SLICE)
    x = xla.convert(_sum_to(x, product.out, kept), aval.dtype)
    return lax.broadcast_in_dim(x, aval.shape, positions(labels, kept), out_sharding=explicit_sharding(aval))


def _sum_to(x: jax.Array, labels: str, wanted: str) -> jax.Array:
    """The transpose of a broadcast from axes `wanted` to axes `labels`."""
    total = jnp.sum(x, positions(labels, drop(labels, wanted)))
    return lax.transpose(total, positions(keep(labels, wanted), wanted))


def _as_type(x: jax.Array, aval: ShapedArray) -> jax.Array:
    sharding = explicit_sharding(aval)
    x = xla.convert(x, aval.dtype)
    return x if sharding is None else jax.reshard(x, sharding)


def _as_array(x: Any) -> jax.Array:
    """A rule is handed Python scalars as they are."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def _in_its_own_types(rule: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, product: Product) -> Any:
        with allowing_64_bits(product.preferred, product.dtype):
            return rule(*arguments, product=product)

    return run


ad.primitive_jvps[product_p] = _in_its_own_types(_jvp)
ad.primitive_transposes[product_p] = _in_its_own_types(_transpose)

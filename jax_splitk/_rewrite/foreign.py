"""Reaches the products that a primitive makes only when it is lowered, differentiated or batched.

lineax's solver, `lax.scaled_dot` and the derivative of `cholesky` are examples: no jaxpr shows their dots. Such a
primitive is put inside `foreign_p`, which borrows each of its rules and runs it through a rewriter. Its parameters are
not touched, since a library may compare them by identity.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import AbstractMesh, Mesh

from jax_splitk._product.labels import avals_of
from jax_splitk._rules.primitive import product_p

Through = Callable[[Callable[..., Any]], Callable[..., Any]]


def _primitives_of(*modules: Any) -> frozenset[Primitive]:
    return frozenset(x for module in modules for x in vars(module).values() if isinstance(x, Primitive))


_FACTORISATIONS = _primitives_of(lax.linalg)  # Their derivatives are made of dots.
_PLAIN = _primitives_of(lax, primitives) - _FACTORISATIONS


def is_plain(primitive: Primitive) -> bool:
    """Whether it is one of JAX's whose rules make no product, but for those of its jaxprs."""
    return primitive in _PLAIN


def holds_functions(eqn: JaxprEqn) -> bool:
    """Whether its rules may run code that no jaxpr among its parameters shows."""
    hidden = [value for value in eqn.params.values() if not is_jaxprs(value)]
    keys = any(jnp.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key) for x in avals_of(*eqn.outvars))
    # The functions of a primitive that makes keys are those of their generator.
    return eqn.primitive in _FACTORISATIONS or (not keys and any(map(_is_function, _contents(hidden))))


def is_jaxprs(value: Any) -> bool:
    """Whether a parameter is a jaxpr or a tuple of them, which is how a primitive declares what it runs."""
    items = [item for item in value if item is not None] if isinstance(value, tuple) else [value]
    return bool(items) and all(isinstance(item, Jaxpr | ClosedJaxpr) for item in items)


def can_enclose(eqn: JaxprEqn) -> bool:
    """`foreign_p` has no rules for effects, references or partial evaluation."""
    arrays = all(type(aval) is ShapedArray for aval in avals_of(*eqn.invars, *eqn.outvars))
    return arrays and not eqn.effects and eqn.primitive not in partial_eval.custom_partial_eval_rules


def enclose(eqn: JaxprEqn, through: Through) -> JaxprEqn:
    return eqn.replace(primitive=foreign_p, params={"call": _Call.of(eqn), "through": through})


@dataclasses.dataclass(frozen=True)
class Probe:
    """What an equation's lowering holds.

    Attributes:
        products: A jaxpr for each product that `enclose` reaches.
        unreached: Whether it also writes a dot straight into the program.
        failed: Whether it could not be lowered alone, so that nothing is known.
    """

    products: tuple[ClosedJaxpr, ...] = ()
    unreached: bool = False
    failed: bool = False


def probe(eqn: JaxprEqn) -> Probe:
    """Lowers the equation alone, and compiles nothing."""
    avals = avals_of(*eqn.invars)
    if not all(type(aval) is ShapedArray for aval in avals):
        return Probe(failed=True)
    types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals)
    with source_info_util.user_context(eqn.source_info.traceback):
        return _probe(_Call.of(eqn), types, source_info_util.summarize(eqn.source_info))


@functools.lru_cache(maxsize=512)
def _probe(call: "_Call", types: tuple[jax.ShapeDtypeStruct, ...], source: str) -> Probe:
    """The products that it finds remember their source, so that is part of the cache's key."""
    products = []

    def record(product: Callable[..., Any], *operands: jax.Array) -> jax.Array:
        jaxpr, result = jax.make_jaxpr(product, return_shape=True)(*operands)
        products.append(jaxpr)
        return jnp.zeros_like(result)

    bind = functools.partial(foreign_p.bind, call=call, through=lambda product: functools.partial(record, product))
    try:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            text = jax.jit(bind).trace(*types).lower().as_text()
    except Exception:  # A rule may need its context, such as a mesh or symbolic sizes, and raises what it likes.
        return Probe(failed=True)
    return Probe(tuple(products), bool(re.search(r"stablehlo\.dot(_general)?\b|chlo\.ragged_dot", text)))


def _contents(value: Any) -> Iterator[Any]:
    """The value, and all that its containers hold."""
    yield value
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list | frozenset):
        for item in value:
            yield from _contents(item)


def _is_function(x: Any) -> bool:
    return isinstance(x, Jaxpr | ClosedJaxpr | linear_util.WrappedFun) or (
        callable(x) and not isinstance(x, type | Mesh)
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    primitive: Primitive
    items: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "_Call":
        return cls(eqn.primitive, tuple(eqn.params.items()))

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    def __call__(self, *args: Any) -> list[Any]:
        return self.listed(self.primitive.bind(*args, **self.primitive.get_bind_params(self.params)))

    def __str__(self) -> str:
        return self.primitive.name

    def listed(self, results: Any) -> list[Any]:
        return list(results) if self.primitive.multiple_results else [results]

    def rule(self, rules: Mapping[Primitive, Any], kind: str) -> Callable[..., Any]:
        if self.primitive not in rules:
            raise NotImplementedError(f"rewrite finds no {kind} rule for {self}")
        return functools.partial(rules[self.primitive], **self.params)


def _result_types(*avals: ShapedArray, call: _Call, through: Through) -> list[ShapedArray]:
    return call.listed(call.primitive.abstract_eval(*avals, **call.params)[0])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call, through: Through) -> tuple[Any, ...]:
    return tuple(map(call.listed, through(call.rule(ad.primitive_jvps, "differentiation"))(primals, tangents)))


def _transpose(cotangents: Sequence[Any], *args: Any, call: _Call, through: Through) -> Any:
    rule = through(call.rule(ad.primitive_transposes, "transposition"))
    return rule(cotangents if call.primitive.multiple_results else cotangents[0], *args)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, call: _Call, through: Through) -> tuple[Any, ...]:
    if all(dim is None for dim in dims) and call.primitive not in batching.fancy_primitive_batchers:
        results = foreign_p.bind(*args, call=call, through=through)
        return results, [None] * len(results)
    return tuple(map(call.listed, through(call.rule(batching.fancy_primitive_batchers, "batching"))(axis, args, dims)))


class _NoCache(dict[Any, Any]):
    """Makes JAX lower each of several equal dots, so that each is counted."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: _Call, through: Through) -> Any:
    """Lowers the primitive with JAX's rule for a dot overridden. What JAX has cached was lowered without that."""
    outer: Any = ctx.module_context
    names = ("lowering_parameters", "lowering_cache", "cached_primitive_lowerings")

    def product(ctx: Any, *values: Any, **params: Any) -> Any:
        module = ctx.module_context.replace(**{name: getattr(outer, name) for name in names})
        rule = mlir.lower_fun(through(functools.partial(ctx.primitive.bind, **params)), multiple_results=False)
        return rule(ctx.replace(module_context=module), *values)

    # XLA may put its own product in a composite's place, so the decomposition is inlined.
    rules = ((lax.dot_general_p, product), (product_p, product), (_composite(), mlir.lower_fun(_composite().impl)))
    others = outer.lowering_parameters.override_lowering_rules or ()
    parameters = dataclasses.replace(outer.lowering_parameters, override_lowering_rules=(*rules, *others))
    module = outer.replace(**dict(zip(names, (parameters, _NoCache(), {}), strict=True)))
    return mlir.lower_fun(call)(ctx.replace(module_context=module), *values)


@functools.cache
def _composite() -> Primitive:
    """JAX does not export it."""
    return jax.make_jaxpr(lax.composite(lambda: (), name="empty"))().eqns[0].primitive


foreign_p = Primitive("jax_splitk_foreign")
foreign_p.multiple_results = True
foreign_p.def_impl(functools.partial(xla.apply_primitive, foreign_p))
foreign_p.def_abstract_eval(_result_types)
ad.primitive_jvps[foreign_p] = _jvp
ad.primitive_transposes[foreign_p] = _transpose
batching.fancy_primitive_batchers[foreign_p] = _batch
mlir.register_lowering(foreign_p, _lower, cacheable=False)  # `where` may tell equal calls apart by their source.

"""Moves a whole function's dots onto jax_splitk, or says what that would do."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_splitk._config import Config, check_config
from jax_splitk._lowering.route import UNREDUCED
from jax_splitk._product.labels import avals_of
from jax_splitk._rewrite import substitute
from jax_splitk._rewrite.makings import record_makings
from jax_splitk._rewrite.tracing import trace_call
from jax_splitk._rules.planning import Plan, makers_in, plan_equation
from jax_splitk._rules.primitive import product_p

P = ParamSpec("P")
R = TypeVar("R")


def rewrite(fun: Callable[P, R], *, config: Config | None = None) -> Callable[P, R]:
    """`fun`, with jax_splitk in place of each `dot_general`, so that the fallback rule decides every product.

    It reaches inside `jit`, control flow, `checkpoint`, `shard_map` and custom derivatives, and covers the backward
    products whether `grad` is applied before or after it. Checkpoint policies keep their meaning.

    `fun` is traced on each call, with its array arguments abstract and everything else as given, so put `jax.jit`
    around the result for speed. Updates to the variables of Flax NNX arguments are applied; any other change to an
    argument raises.

    Args:
        fun: A function, a bound method, or a callable module.
        config: For every dot that is replaced. Calls to jax_splitk inside `fun` keep their own.
    """
    config = _check(fun, config)

    @functools.wraps(fun, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = substitute.evaluate(trace_call(fun, args, kwargs), config)
        return result

    return rewritten


@dataclasses.dataclass(frozen=True)
class ReportEntry:
    """One dot.

    Attributes:
        source: The file, line and function that it comes from.
        product: Its operands and result, such as `f32[100000,64] x f32[100000,8] -> f32[64,8]`.
        plan: How it runs on the default device.
    """

    source: str
    product: str
    plan: Plan

    @property
    def reason(self) -> str:
        """Why it runs here or in XLA."""
        return self.plan.reason

    def __str__(self) -> str:
        why = "" if self.plan.kernel == "xla" else f"\n  because {self.reason}"
        return f"{self.source}\n  {self.product}\n  {self.plan}{why}"


class Report(tuple[ReportEntry, ...]):
    """A function's dots in program order: a tuple of `ReportEntry` that prints readably."""

    __slots__ = ()

    def __repr__(self) -> str:
        ours = sum(entry.plan.kernel != "xla" for entry in self)
        return "\n".join([*map(str, self), f"{ours} of {len(self)} dots run on jax_splitk's kernels"])


def report(fun: Callable[..., Any], *, config: Config | None = None) -> Callable[..., Report]:
    """A function that takes `fun`'s arguments and lists its dots, as `rewrite(fun, config=config)` would run them.

    Nothing is computed or updated, and arrays may be `jax.ShapeDtypeStruct`s. To see the backward products too, report
    on `jax.grad(fun)`.
    """
    config = _check(fun, config)

    def describe(*args: Any, **kwargs: Any) -> Report:
        closed = substitute.substitute(trace_call(fun, args, kwargs).jaxpr, config)
        return Report(_entries(record_makings(closed).jaxpr))

    return describe


def _check(fun: Any, config: Config | None) -> Config:
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {fun!r}")
    return check_config(config)


def _entries(jaxpr: Jaxpr, caller: str = "unknown source", inside: str | None = None) -> Iterator[ReportEntry]:
    """A dot in one of JAX's own jitted functions has no line of the user's, and takes its caller's."""
    makers = makers_in(jaxpr)
    for eqn in jaxpr.eqns:
        name, source = eqn.primitive.name, source_info_util.summarize(eqn.source_info) or caller
        if eqn.primitive is product_p and eqn.params["product"].kind != "reduce":
            yield ReportEntry(source, _signature(eqn), plan_equation(eqn, makers, None))
        elif eqn.primitive is lax.dot_general_p:
            yield ReportEntry(source, _signature(eqn), Plan(reason=f"it is inside {inside}" if inside else UNREDUCED))
        # A linear solve also carries the jaxprs for its derivatives, which do not run.
        params = {"solve": eqn.params["jaxprs"].solve} if eqn.primitive is lax.linear_solve_p else eqn.params
        for inner in jaxprs_in_params(params):
            yield from _entries(inner, source, name if name in substitute.OPAQUE else inside)


def _signature(eqn: JaxprEqn) -> str:
    a, b, result = (aval.str_short(short_dtypes=True) for aval in avals_of(*eqn.invars[:2], *eqn.outvars))
    return f"{a} x {b} -> {result}"

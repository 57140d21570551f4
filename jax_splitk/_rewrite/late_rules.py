"""Rewrites the rules that JAX traces only when it needs them, which may be long after `rewrite` has returned."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from jax.extend import linear_util

from jax_splitk._rewrite.tracing import Traced, trace

Rule = Callable[..., Any]


class Rewrites(Protocol):
    def walk(self, jaxpr: Any) -> Any: ...
    def evaluate(self, traced: Traced) -> Any: ...


def _giving_jaxpr(rule: Rule, rewriter: Rewrites, *arguments: Any) -> Any:
    jaxpr, *rest = rule(*arguments)
    return rewriter.walk(jaxpr), *rest


def _giving_arrays(rule: Rule, rewriter: Rewrites, *arguments: Any) -> Any:
    return rewriter.evaluate(trace(lambda: rule(*arguments)))


def _giving_partition(rule: Rule, rewriter: Rewrites, *arguments: Any) -> Any:
    mesh, per_device, *shardings = rule(*arguments)
    return mesh, _wrap(_giving_arrays, per_device, rewriter), *shardings


def _wrap(run: Callable[..., Any], rule: Any, rewriter: Rewrites) -> Any:
    if isinstance(rule, linear_util.WrappedFun):
        return linear_util.transformation2(run)(rule, rewriter)
    return functools.update_wrapper(functools.partial(run, rule, rewriter), rule, updated=())


_jaxpr, _arrays = functools.partial(_wrap, _giving_jaxpr), functools.partial(_wrap, _giving_arrays)

# For each primitive, the parameters that hold such a rule, and a function from the rule to its rewritten form.
LATE_RULES: dict[str, dict[str, Callable[[Any, Rewrites], Any]]] = {
    "custom_jvp_call": {"jvp_jaxpr_fun": _jaxpr},
    "custom_vjp_call": {"fwd_jaxpr_thunk": _jaxpr, "bwd": _arrays},
    "custom_lin": {"bwd": _arrays},
    "remat_opt": {"fun_jaxpr_thunk": _jaxpr},
    "linear_call": {"transpose_thunk": _jaxpr},
    "custom_vmap_call": {"rule": _arrays},
    "custom_partitioning": {"partition": functools.partial(_wrap, _giving_partition)},
}

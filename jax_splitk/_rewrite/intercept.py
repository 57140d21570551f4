"""Rewrites a function one operation at a time, as it runs.

This is for code that cannot be traced to a jaxpr first, because it keeps what it computes where tracing cannot see it:
the rules of a hijax primitive add to accumulators, and a NumPyro model hands its values to handlers. No tracer is made
here, so none can leak.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import Primitive, set_current_trace, take_current_trace

Bind = Callable[[Primitive, Sequence[Any], dict[str, Any]], Any]

# The methods of a hijax primitive that compute. Which of them exist depends on the version of JAX.
_RULES = (
    *("expand", "batch", "jvp", "lin", "linearized", "transpose"),
    *("vjp_fwd", "vjp_bwd", "vjp_bwd_retval", "vjp_bwd_retval_logs"),
)


def intercepted(function: Callable[..., Any], bind: Bind) -> Callable[..., Any]:
    """`function`, with `bind` called in place of each primitive that it applies."""
    return functools.partial(_run, function, bind)


def intercepted_hijax(prim: Any, bind: Bind, tag: Hashable) -> Any:
    """A copy of a hijax primitive whose rules are intercepted. Copies are equal if their originals and tags are."""
    tags = prim.params.get("jax_splitk", ())
    if tag in tags:
        return prim
    result = with_hijax_params(prim, jax_splitk=(*tags, tag))
    for name in _RULES:
        if hasattr(prim, name):
            setattr(result, name, intercepted(getattr(prim, name), bind))

    # The last result of each of these is applied later.
    def remat(*arguments: Any) -> tuple[Any, ...]:
        *rest, recompute = _run(prim.remat, bind, *arguments)
        return *rest, intercepted(recompute, bind)

    def dce(*arguments: Any) -> tuple[Any, ...]:
        *rest, pruned = prim.dce(*arguments)
        return *rest, None if pruned is None else intercepted_hijax(pruned, bind, tag)

    result.remat, result.dce = remat, dce
    return result


def with_hijax_params(prim: Any, **changes: Any) -> Any:
    result = copy.copy(prim)
    vars(result).update(changes, params=prim.params | changes)
    return result


def _run(function: Callable[..., Any], bind: Bind, /, *args: Any, **kwargs: Any) -> Any:
    with take_current_trace() as parent, set_current_trace(_Interceptor(parent, bind)):
        return function(*args, **kwargs)


def _delegated(method: str) -> Callable[..., Any]:
    """For primitives that take functions: the parent handles them, and runs the functions intercepted."""

    def process(self: "_Interceptor", *args: Any, **kwargs: Any) -> Any:
        def wrap(x: Any) -> Any:
            if isinstance(x, linear_util.WrappedFun):
                return linear_util.transformation2(_run)(x, self.bind)
            return intercepted(x, self.bind) if callable(x) else x

        return getattr(self.parent, method)(*map(wrap, args), **kwargs)

    return process


class _Interceptor(jax.core.Trace):
    def __init__(self, parent: Any, bind: Bind) -> None:
        super().__init__()
        self.parent, self.bind, self.requires_low = parent, bind, parent.requires_low

    def stage_value(self, value: Any) -> Any:
        return self.parent.stage_value(value)

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any], /) -> Any:
        with set_current_trace(self.parent):
            return self.bind(primitive, args, params)

    process_call = _delegated("process_call")
    process_custom_jvp_call = _delegated("process_custom_jvp_call")
    process_custom_vjp_call = _delegated("process_custom_vjp_call")
    process_shard_map = _delegated("process_shard_map")

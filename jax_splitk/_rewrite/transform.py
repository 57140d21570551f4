"""Moves a whole function's products onto jax_splitk, or says what that would do."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jax_splitk._config import DEFAULT, Config, check_config
from jax_splitk._rewrite.entries import Report, ReportEntry
from jax_splitk._rewrite.rewriter import Rewriter, Where, rewriter_for
from jax_splitk._rewrite.tracing import has_handlers, trace_call
from jax_splitk._rules.experimental import register_sparse_rules

P = ParamSpec("P")
R = TypeVar("R")


def rewrite(fun: Callable[P, R], config: Config | None = None, *, where: Where | None = None) -> Callable[P, R]:
    """`fun`, with jax_splitk in place of each dot, ragged or not, so that the fallback rule decides every product.

    It reaches inside `jit`, control flow, `checkpoint`, `shard_map` and custom rules, and covers the backward products
    whether `grad` is applied before or after it. Checkpoint policies keep their meaning. A scale, bias, residual,
    activation or cast that follows a product becomes its epilogue, and weights that `fun` widens from codes and
    scales are read as codes.

    With `Config(batch_invariant=True)` it also fixes the order of floating-point sums, and so of means, norms, softmax
    and logsumexp. An operation whose order it cannot fix, such as a convolution, stays as it is, and `report` names it.

    `fun` is traced on each call, with its array arguments abstract and everything else as given, so put `jax.jit`
    around the result for speed. Updates to the variables of Flax NNX arguments are applied, which takes `nnx.jit` in
    place of `jax.jit`; any other change to an argument raises.

    Args:
        fun: A function, a bound method, or a callable module.
        config: For every product that moves. With any but the default, a product that cannot move raises a
            `ValueError` that says where it is. Calls to jax_splitk inside `fun` keep their own.
        where: Takes a product's `ReportEntry`, as `report` lists it, and returns whether it may move. One that it holds
            back stays with XLA, whatever the config.
    """
    config = _check(fun, config, where)
    rewriter = rewriter_for(config) if where is None else Rewriter(config, where)

    @functools.wraps(fun, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> R:
        register_sparse_rules()
        result: R
        if has_handlers(fun):
            result = rewriter.intercept(fun)(*args, **kwargs)
        else:
            result = rewriter.evaluate(trace_call(fun, args, kwargs))
        return result

    return rewritten


def report(
    fun: Callable[..., Any],
    config: Config | None = None,
    *,
    where: Where | None = None,
    device: jax.Device | str | None = None,
) -> Callable[..., Report]:
    """A function that takes `fun`'s arguments and lists its products, as `rewrite` would run them.

    Nothing is computed or updated, and arrays may be `jax.ShapeDtypeStruct`s. A product that `rewrite` would refuse is
    listed with the error as its reason. To see the backward products too, report on `jax.grad(fun)`.

    Args:
        fun, config, where: As for `rewrite`.
        device: As for `plan`: a `jax.Device`, or a name such as `"H100"`, which needs no GPU. By default, JAX's own.
    """
    config = _check(fun, config, where)
    if device is not None:  # A wrong one must raise here, and not become the reason of every entry.
        vector = jax.ShapeDtypeStruct((1,), jnp.float32)
        Rewriter(DEFAULT, None, device, []).walk(jax.make_jaxpr(jnp.dot)(vector, vector))

    def describe(*args: Any, **kwargs: Any) -> Report:
        entries: list[ReportEntry] = []
        Rewriter(config, where, device, entries).walk(trace_call(fun, args, kwargs).jaxpr)
        return Report(entries)

    return describe


def _check(fun: Any, config: Config | None, where: Any) -> Config:
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {fun!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be callable or None, got {where!r}")
    return check_config(config)

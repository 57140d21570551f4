"""Traces a call as its caller wrote it: with arguments and results that are not arrays, and with Flax NNX state."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_splitk._rewrite.trees import Snapshot, flatten


@dataclasses.dataclass(frozen=True)
class Traced:
    """A jaxpr, the arrays to run it on, and a function from its results to those of the call."""

    jaxpr: ClosedJaxpr
    arrays: list[Any]
    finish: Callable[[Sequence[Any]], Any]


def trace(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Traces the arrays among the arguments and results, and passes everything else through as it is."""
    arrays, rebuild_arguments = _extract_arrays(arguments)
    rebuild_result = None

    def on_arrays(*tracers: jax.Array) -> list[Any]:
        nonlocal rebuild_result
        results, rebuild_result = _extract_arrays(function(*rebuild_arguments(tracers)), kinds=jax.Array)
        return results

    def finish(results: Sequence[Any]) -> Any:
        assert rebuild_result is not None
        # A jaxpr gives its constants back as NumPy values.
        return rebuild_result([x if isinstance(x, jax.Array) else _as_array(x) for x in results])

    return Traced(jax.make_jaxpr(on_arrays)(*arrays), arrays, finish)


def trace_call(fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """Traces `fun(*args, **kwargs)` on copies. Finishing it applies to the originals what it did to NNX variables."""
    name = getattr(fun, "__name__", type(fun).__name__)
    if inspect.ismethod(fun):
        args = (fun.__self__, *args)
        fun = fun.__func__
    leaves, rebuild = flatten((fun, args, kwargs), _is_nnx)
    nodes = {index: leaf for index, leaf in enumerate(leaves) if _is_nnx(leaf)}
    nnx: Any = sys.modules.get("flax.nnx")
    graph, state = nnx.split(nodes) if nodes else (None, None)

    def call(plain: list[Any], state: Any) -> tuple[Any, Any]:
        copies = nnx.merge(graph, state) if nodes else {}
        fun, args, kwargs = given = rebuild(copies.get(i, leaf) for i, leaf in enumerate(plain))
        before = Snapshot(given, _guards_itself)
        values = {path: Snapshot(jax.tree.leaves(variable)) for path, variable in _variables(copies).items()}
        result = fun(*args, **kwargs)

        if not before.matches(given):
            raise TypeError(f"{name} changes one of its arguments in place, which would be lost. Return the change")
        if nodes and nnx.graphdef(copies) != graph:
            raise TypeError(
                f"{name} adds or changes an attribute of an NNX object, which would be lost. Only the values of its "
                "existing variables can be updated"
            )
        return result, {
            path: x for path, x in _variables(copies).items() if not values[path].matches(jax.tree.leaves(x))
        }

    traced = trace(call, [None if index in nodes else leaf for index, leaf in enumerate(leaves)], state)

    def finish(results: Sequence[Any]) -> Any:
        result, updates = traced.finish(results)
        if updates:
            nnx.update(nodes, nnx.from_flat_state(updates))
        return result

    return dataclasses.replace(traced, finish=finish)


def _extract_arrays(
    tree: Any, kinds: Any = jax.Array | np.ndarray | jax.ShapeDtypeStruct
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in a pytree, and a function that puts others in their places."""
    leaves, unflatten = flatten(tree)
    found = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds) and _is_numeric(leaf)}
    places, rest = list(found), [None if index in found else leaf for index, leaf in enumerate(leaves)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return unflatten(new.get(index, leaf) for index, leaf in enumerate(rest))

    return list(found.values()), rebuild


def has_handlers(fun: Callable[..., Any]) -> bool:
    """Whether NumPyro's effect handlers would record what `fun` computes, and so keep its tracers."""
    numpyro = sys.modules.get("numpyro.primitives")
    return numpyro is not None and (isinstance(fun, numpyro.Messenger) or bool(getattr(numpyro, "_PYRO_STACK", True)))


def _is_numeric(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUMm"


def _as_array(x: Any) -> Any:
    return x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)


def _is_nnx(x: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # If nobody has imported it, nothing is one of its objects.
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def _guards_itself(x: Any) -> bool:
    """NNX objects are checked separately. Equinox's State cannot be looked at once its update has been returned."""
    equinox = sys.modules.get("equinox.nn")
    return _is_nnx(x) or (equinox is not None and isinstance(x, equinox.State))


def _variables(nodes: dict[int, Any]) -> dict[Any, Any]:
    """The variables of NNX objects, by path."""
    nnx: Any = sys.modules.get("flax.nnx")
    return dict(nnx.to_flat_state(nnx.state(nodes))) if nodes else {}

"""Pytrees as their owner sees them: dictionaries keep their order, and a change in place can be told."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import jax

IsLeaf = Callable[[Any], bool]


def flatten(tree: Any, is_leaf: IsLeaf = lambda _: False) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves, and a function that puts others in their places. JAX's own would sort each dictionary's keys."""
    leaves: list[Any] = []
    build = _describe(tree, is_leaf, leaves)
    return leaves, lambda new: build(iter(new))


def _describe(node: Any, is_leaf: IsLeaf, leaves: list[Any]) -> Callable[[Iterator[Any]], Any]:
    """Adds the node's leaves to `leaves`. The function that builds it again holds none of them."""
    if _is_dictionary(node):
        keys, values, empty = list(node), _describe(list(node.values()), is_leaf, leaves), copy.copy(node)
        empty.clear()
        return lambda new: empty | dict(zip(keys, values(new), strict=True))
    children, structure = jax.tree.flatten(node, is_leaf=lambda x: _is_dictionary(x) or is_leaf(x))
    parts: list[Callable[[Iterator[Any]], Any]] = []
    for child in children:
        if _is_dictionary(child):
            parts.append(_describe(child, is_leaf, leaves))
        else:
            leaves.append(child)
            parts.append(next)
    return lambda new: jax.tree.unflatten(structure, [part(new) for part in parts])


class Snapshot:
    """A pytree's structure and the identities of its leaves, to tell later whether it was changed in place."""

    def __init__(self, tree: Any, is_leaf: IsLeaf = lambda _: False) -> None:
        self._is_leaf = is_leaf
        self._leaves: list[Any] = []  # Kept alive, so that no other object takes their identities.
        self._key: list[Any] = []
        self._record(tree)

    def matches(self, tree: Any) -> bool:
        return self._key == Snapshot(tree, self._is_leaf)._key

    def _record(self, node: Any) -> None:
        if _is_dictionary(node):
            self._key.append(list(node))
            node = list(node.values())
        if self._is_leaf(node) or jax.tree_util.all_leaves([node]):
            self._leaves.append(node)
            self._key.append(id(node))
            return
        (children, structure), (again, structure_again) = _children(node), _children(node)
        if structure != structure_again or not all(map(self._has_same_leaves, children, again)):
            # This node makes new leaves each time that it is flattened. What it makes them from stays the same.
            children, structure = _children(_attributes(node))
        self._key.append(structure)
        for child in children:
            self._record(child)

    def _has_same_leaves(self, x: Any, y: Any) -> bool:
        return x is y or Snapshot(x, self._is_leaf).matches(y)


def _is_dictionary(x: Any) -> bool:
    return type(x) in (dict, collections.defaultdict)


def _children(node: Any) -> tuple[list[Any], Any]:
    visits = itertools.count()  # The node itself comes first.
    return jax.tree.flatten(node, is_leaf=lambda _: next(visits) > 0)


def _attributes(node: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(node)  # None, its `__dict__`, or that and its slots.
    parts = state if isinstance(state, tuple) else (state,)
    cached = [name for name in dir(type(node)) if isinstance(getattr(type(node), name, None), cached_property)]
    return {name: value for part in parts if part for name, value in part.items() if name not in cached}

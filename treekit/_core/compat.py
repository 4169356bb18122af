"""Everything that differs between the supported versions of JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import tree_util

_registry: Any = tree_util.default_registry
_LEAF = tree_util.tree_structure(0)
_make_treedef: Any = getattr(tree_util.PyTreeDef, "from_node_data_and_children", None) or getattr(
    tree_util.PyTreeDef, "make_from_node_data_and_children", None
)

flatten_one_level: Callable[[Any], Any] = _registry.flatten_one_level
"""`(children, data)` of a JAX node; None for a leaf."""


def flatten_one_level_with_keys(node: Any) -> tuple[Sequence[Any], Sequence[Any], Any]:
    """`(key entries, children, data)` of a registered class. Not for JAX's built-in containers."""
    if hasattr(_registry, "flatten_one_level_with_keys"):
        keyed, data = _registry.flatten_one_level_with_keys(node)
        keyed = list(keyed)
        return [entry for entry, _ in keyed], [child for _, child in keyed], data
    children, data = flatten_one_level(node)
    children = list(children)
    # A node that is its own child would send JAX round for ever.
    if not any(child is node for child in children):
        keyed, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda value: value is not node)
        if len(keyed) == len(children):
            return [path[0] for path, _ in keyed], children, data
    return [tree_util.FlattenedIndexKey(i) for i in range(len(children))], children, data


def one_level_treedef(node_type: type, data: Any, arity: int) -> Any:
    return _make_treedef(_registry, (node_type, data), [_LEAF] * arity)


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)

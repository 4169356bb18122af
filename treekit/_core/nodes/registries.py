"""Which library opens which class."""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core import compat
from treekit._core.errors import nearest, tree_error
from treekit._core.leaves import PLAIN_TYPES
from treekit._core.nodes import nodedefs, registered, unregistered
from treekit._core.nodes.nodedefs import BUILTIN_FLATTENERS, Flattened, Flattener
from treekit._core.paths import show_value


class UnsortableKeysError(Exception):
    """JAX and dm-tree refuse such a dict. Whoever knows the path makes this a `TreeError`."""


class Registry(NamedTuple):
    """The `registry=` that a user named, and a feature's exceptions to it."""

    name: str
    leaf_classes: tuple[type, ...] = ()
    """Classes that are leaves, whoever could open them."""


def as_registry(registry: str | Registry) -> Registry:
    return registry if isinstance(registry, Registry) else Registry(registry)


class Flatteners:
    """One registry's way of opening nodes, for the length of one call.

    It remembers what it learns of each class, and no longer, since a class can be registered at
    any time. A hot loop reads `known[type(node)]` and calls `learn(node)` on a KeyError; None
    means a leaf.
    """

    __slots__ = ("known", "library", "namespace", "registry")

    def __init__(self, registry: str | Registry) -> None:
        self.registry = _AUTO if registry == "auto" else as_registry(registry)
        name = self.registry.name
        self.library, _, self.namespace = str(name).partition(":")
        if self.library not in ("auto", "optree") and name not in ("jax", "dm-tree"):
            cause = f"there is no registry {show_value(name)}.{nearest(str(name), _KNOWN)}"
            names = '"auto", "auto:<namespace>", "jax", "optree", "optree:<namespace>" or "dm-tree"'
            raise tree_error(None, cause, f"Use {names}.")
        self.known = _KNOWN[self.library].copy()
        if self.library == "auto":
            self.known[dict] = nodedefs.dict_flattener()

    def flattener(self, node: object) -> Flattener | None:
        try:
            return self.known[type(node)]
        except KeyError:
            return self.learn(node)

    def flatten(self, node: object) -> Flattened | None:
        """`(nodedef, children)`, or None for a leaf."""
        flattener = self.flattener(node)
        return None if flattener is None else flattener(node)

    def learn(self, node: object) -> Flattener | None:
        flattener = self.known[type(node)] = self._find(node)
        return flattener

    def _find(self, node: object) -> Flattener | None:
        if isinstance(node, self.registry.leaf_classes):
            return None
        if type(node) in registered.TEMPLATES and self.library in ("auto", "jax"):
            return registered.jax_flattener(type(node))
        if isinstance(node, (jax.Array, np.generic)):
            return None
        if self.library == "jax":
            return _jax_flattener(node)
        if self.library == "optree":
            return _optree_flattener(node, self.namespace)
        if self.library == "dm-tree":
            return _dm_tree_flattener(node)
        return (
            _jax_flattener(node)
            or _optree_flattener(node, self.namespace)
            or _python_flattener(node)
        )


def _flatten_sorted(flattener: Flattener, node: Any) -> Flattened:
    if not nodedefs.are_sortable(node):
        raise UnsortableKeysError
    return flattener(node)


_AUTO = Registry("auto")
_LEAVES: dict[type, Flattener | None] = dict.fromkeys(PLAIN_TYPES)
_SORTED = {
    cls: functools.partial(_flatten_sorted, BUILTIN_FLATTENERS[cls])
    for cls in (dict, collections.defaultdict)
}
_KNOWN = {
    "auto": _LEAVES | BUILTIN_FLATTENERS,
    "jax": _LEAVES | BUILTIN_FLATTENERS | _SORTED,
    "optree": _LEAVES,
    "dm-tree": _LEAVES,
}


def _jax_flattener(node: object) -> Flattener | None:
    level = compat.flatten_one_level(node)
    if level is None:
        return None
    if nodedefs.is_namedtuple(node) and level[1] is type(node):
        return nodedefs.NamedTupleDef(type(node), "jax").reflatten
    return registered.jax_flattener(type(node))


def _optree_flattener(node: Any, namespace: str) -> Flattener | None:
    import optree

    if optree.tree_is_leaf(node, namespace=namespace):
        return None
    return functools.partial(registered.flatten_optree_node, namespace)


def _python_flattener(node: object) -> Flattener | None:
    cls = type(node)
    fields = unregistered.record_fields(cls)
    is_array_like = all(hasattr(cls, name) or name in (fields or ()) for name in ("shape", "dtype"))
    if is_array_like or isinstance(node, (jax.sharding.PartitionSpec, enum.Enum, str, bytes)):
        return None
    if isinstance(node, dict):
        return functools.partial(unregistered.flatten_mapping, "python")
    if isinstance(node, (list, tuple)):
        return functools.partial(unregistered.flatten_sequence, "python")
    if fields is not None:
        return unregistered.record_flattener(cls, fields)
    if isinstance(node, Mapping):
        return functools.partial(unregistered.flatten_mapping, "python")
    return None


def _dm_tree_flattener(node: object) -> Flattener | None:
    import tree

    if not tree.is_nested(node):
        return None
    if isinstance(node, Mapping):
        flatten = functools.partial(unregistered.flatten_mapping, "dm-tree")
        return functools.partial(_flatten_sorted, flatten)
    if hasattr(type(node), "__attrs_attrs__"):
        fields = unregistered.record_fields(type(node))
        return functools.partial(unregistered.flatten_record, fields or (), "dm-tree")
    if nodedefs.is_namedtuple(node):
        return nodedefs.NamedTupleDef(type(node), "dm-tree").reflatten
    return functools.partial(unregistered.flatten_sequence, "dm-tree")

"""Shells of the classes that are registered with JAX or with optree."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from jax import tree_util

from treekit._core import compat
from treekit._core.nodes.shells import Kind, Opened, Opener, Shell, is_namedtuple
from treekit._core.nodes.statics import same_static, static_fields
from treekit._core.paths import Key

_KEY_ATTRIBUTES: dict[type, str] = {
    tree_util.GetAttrKey: "name",
    tree_util.DictKey: "key",
    tree_util.SequenceKey: "idx",
    tree_util.FlattenedIndexKey: "key",
}


def _plain_key(entry: Key) -> Key:
    attribute = _KEY_ATTRIBUTES.get(type(entry))
    return entry if attribute is None else getattr(entry, attribute)


def _classify(node: Any, entries: Sequence[Key]) -> tuple[Kind, tuple[Key, ...]]:
    """A registered node's kind and plain keys, from the keys that its author gave it."""
    keys = tuple(map(_plain_key, entries))
    entry_types = set(map(type, entries))
    positions = tuple(range(len(keys)))
    if len(set(keys)) < len(keys) or tree_util.FlattenedIndexKey in entry_types:
        return "custom", positions
    if is_namedtuple(node) and keys == node._fields:
        return "namedtuple", keys
    if tree_util.GetAttrKey in entry_types or (not keys and dataclasses.is_dataclass(node)):
        return "record", keys
    if tree_util.DictKey in entry_types or (isinstance(node, Mapping) and not keys):
        return "mapping", keys
    if keys == positions:
        is_sequence = tree_util.SequenceKey in entry_types or isinstance(node, Sequence)
        return "sequence" if is_sequence else "custom", positions
    if not isinstance(node, Mapping) and all(type(k) is str and hasattr(node, k) for k in keys):
        return "record", keys
    return "mapping", keys


class _RegisteredShell(Shell):
    __slots__ = ("data", "keys", "kind", "type")
    may_drop_attributes = True

    def static(self, node: object) -> dict[str, object]:
        if self.kind == "record" or (self.kind == "custom" and isinstance(self.data, Mapping)):
            return static_fields(node, self.keys, self.data)
        return {}


class JaxShell(_RegisteredShell):
    __slots__ = ("_unflatten", "entries", "is_dict_like", "restores_fields")
    registry = "jax"
    is_dict_like: bool

    def __init__(self, node: Any, entries: Sequence[Key], children: Any, data: Any) -> None:
        self.type, self.data = type(node), data
        self.entries: Sequence[Key] | None = entries
        self.kind, self.keys = _classify(node, entries)
        self.is_dict_like = super().is_dict_like
        # A `__post_init__` that scales a field has done so once already.
        self.restores_fields = hasattr(self.type, "__post_init__") and all(
            key in getattr(self.type, "__dataclass_fields__", ())
            and getattr(node, key, self) is child
            for key, child in zip(self.keys, children)
        )
        self._unflatten: Any = None

    def close(self, children: Sequence[object]) -> object:
        node = (self._unflatten or self.construct)(children)
        if self.restores_fields:
            for name, child in zip(self.keys, children):
                object.__setattr__(node, name, child)
        return node

    def construct(self, children: Sequence[object]) -> object:
        if self._unflatten is None:
            treedef = compat.one_level_treedef(self.type, self.data, len(self.keys))
            self._unflatten = treedef.unflatten
        return self._unflatten(children)

    def reopen(self, node: object) -> Opened:
        return open_jax_node(node)

    def split(self, node: Any) -> Sequence[object] | None:
        if type(node) is not self.type:
            return None
        children, data = compat.flatten_one_level(node)
        children = tuple(children)
        if len(children) == len(self.keys) and (data is self.data or same_static(data, self.data)):
            return children
        return None

    def key_entry(self, index: int) -> Key:
        return super().key_entry(index) if self.entries is None else self.entries[index]

    def __copy__(self) -> JaxShell:
        twin = object.__new__(JaxShell)
        twin.type, twin.kind, twin.keys, twin.data = self.type, self.kind, self.keys, self.data
        twin.entries, twin.is_dict_like, twin._unflatten = self.entries, self.is_dict_like, None
        twin.restores_fields = self.restores_fields
        return twin


def open_jax_node(node: object) -> Opened:
    entries, children, data = compat.flatten_one_level_with_keys(node)
    return JaxShell(node, entries, children, data), children


def jax_dataclass_opener(cls: type) -> Opener:
    """Opens instances of one registered dataclass, sharing a shell while their data is the same.

    Asking JAX for the keys costs several times as much as asking for the children.
    """
    fields = {field.name for field in dataclasses.fields(cls)}
    flatten, is_ = compat.flatten_one_level, operator.is_
    last: Any = None
    known: Any = object()
    arity, size = 0, -1

    def open_dataclass(node: Any) -> Opened:
        nonlocal last, known, arity, size
        if last is not None:
            children, data = flatten(node)
            if type(children) is not list:
                children = list(children)
            if len(children) == arity and (
                data is known
                or (
                    type(data) is tuple
                    and len(data) == size
                    and (data[0] is known[0] if size == 1 else all(map(is_, data, known)))
                )
            ):
                return last, children
        shell, children = open_jax_node(node)
        if fields.issuperset(shell.keys):
            last, known, arity = shell, shell.data, len(shell.keys)
            size = len(known) if type(known) is tuple else -1
        return shell, children

    return open_dataclass


class OptreeShell(_RegisteredShell):
    __slots__ = ("namespace",)
    registry = "optree"

    def close(self, children: Sequence[object]) -> object:
        import optree

        register: Any = optree.register_pytree_node
        entry = register.get(self.type, namespace=self.namespace)  # type: ignore[attr-defined]
        return entry.unflatten_func(self.data, children)

    def reopen(self, node: object) -> Opened:
        return open_optree_node(self.namespace, node)  # type: ignore[attr-defined]


def open_optree_node(namespace: str, node: Any) -> Opened:
    import optree

    level: Any = optree.tree_flatten_one_level(node, namespace=namespace)
    shell: Any = OptreeShell()
    shell.type, shell.data, shell.namespace = type(node), level.metadata, namespace
    if node is None:
        shell.kind, shell.keys = "none", ()
    elif level.kind == optree.PyTreeKind.NAMEDTUPLE:
        shell.kind, shell.keys = "namedtuple", node._fields
    elif level.kind != optree.PyTreeKind.CUSTOM and isinstance(node, Mapping):
        shell.kind, shell.keys = "mapping", level.entries
    else:
        shell.kind, shell.keys = _classify(node, level.entries)
    return shell, level.children

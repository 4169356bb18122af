"""Nodedefs of the classes that are registered with JAX or with optree."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jax import tree_util

from treekit._core import compat, libraries
from treekit._core.libraries import cached_by_class
from treekit._core.nodes.nodedefs import (
    Flattened,
    Flattener,
    Kind,
    NodeDef,
    are_sortable,
    is_namedtuple,
)
from treekit._core.nodes.statics import ABSENT, same_static, static_contents, static_fields
from treekit._core.objects import ATOMS, attributes, has_plain_attributes, set_attributes
from treekit._core.paths import Key

_KEY_READERS: dict[type, Callable[[Any], Key]] = {
    tree_util.GetAttrKey: operator.attrgetter("name"),
    tree_util.DictKey: operator.attrgetter("key"),
    tree_util.SequenceKey: operator.attrgetter("idx"),
}


def _classify(node: Any, entries: Sequence[Key]) -> tuple[Kind, tuple[Key, ...]]:
    """A registered node's kind and plain keys, from the keys that its author gave it."""
    entry_types = set(map(type, entries))
    keys = tuple([_KEY_READERS[type(x)](x) if type(x) in _KEY_READERS else x for x in entries])
    if tree_util.FlattenedIndexKey in entry_types or len(set(keys)) < len(keys):
        return "custom", tuple(range(len(keys)))
    if is_namedtuple(node) and keys == node._fields:
        return "namedtuple", keys
    if tree_util.GetAttrKey in entry_types or (not keys and dataclasses.is_dataclass(node)):
        return "record", keys
    if tree_util.DictKey in entry_types or (isinstance(node, Mapping) and not keys):
        return "mapping", keys
    if keys == (positions := tuple(range(len(keys)))):
        is_sequence = tree_util.SequenceKey in entry_types or isinstance(node, Sequence)
        return "sequence" if is_sequence else "custom", positions
    if not isinstance(node, Mapping) and all(type(k) is str and hasattr(node, k) for k in keys):
        return "record", keys
    return "mapping", keys


class _RegisteredDef(NodeDef):
    __slots__ = ("data", "keys", "kind", "type")
    may_drop_attributes = True

    def static(self, node: object) -> dict[str, object]:
        if self.kind == "record" or (self.kind == "custom" and isinstance(self.data, Mapping)):
            return static_fields(node, self.keys, self.data)
        return {}


class JaxDef(_RegisteredDef):
    __slots__ = ("_unflatten", "attribute_count", "entries", "is_dict_like", "restores_fields")
    registry = "jax"
    is_dict_like: bool
    restores_fields: bool
    attribute_count: int | None

    def __init__(self, node: Any, entries: Sequence[Key], children: Any, data: Any) -> None:
        self.type, self.data = type(node), data
        self.entries: Sequence[Key] | None = entries
        self.kind, self.keys = _classify(node, entries)
        self.is_dict_like = self.kind in ("mapping", "record") and are_sortable(self.keys)
        # A `__post_init__` that scales a field has done so once already.
        self.restores_fields = hasattr(self.type, "__post_init__") and all(
            (key in getattr(self.type, "__dataclass_fields__", ()) or key in attributes(node))
            and getattr(node, key, self) is child
            for key, child in zip(self.keys, children)
        )
        self._unflatten: Any = None
        self.attribute_count = None
        """Where `capture` has set it, `split` passes on no node that has gained an attribute."""

    def unflatten(self, children: Sequence[object]) -> object:
        node = (self._unflatten or self.construct)(children)
        if self.restores_fields:
            set_attributes(node, zip(self.keys, children))
        return node

    def construct(self, children: Sequence[object]) -> object:
        if self._unflatten is None:
            self._unflatten = self._unflattener()
        return self._unflatten(children)

    def _unflattener(self) -> Callable[[Sequence[object]], object]:
        return compat.unflattener(self.type, self.data, len(self.keys))

    def reflatten(self, node: object) -> Flattened:
        return flatten_jax_node(node)

    def split(self, node: Any) -> Sequence[object] | None:
        if type(node) is not self.type:
            return None
        if self.attribute_count is not None and len(node.__dict__) != self.attribute_count:
            return None
        children, data = compat.flatten_one_level(node)
        children = tuple(children)
        if len(children) == len(self.keys) and (data is self.data or same_static(data, self.data)):
            return children
        return None

    def key_entry(self, index: int) -> Key:
        return super().key_entry(index) if self.entries is None else self.entries[index]

    def with_data(self, data: Any) -> Self:
        twin = object.__new__(type(self))  # `copy.copy` takes ten times as long
        twin.type, twin.kind, twin.keys = self.type, self.kind, self.keys
        twin.entries, twin.attribute_count = self.entries, self.attribute_count
        twin.is_dict_like, twin.restores_fields = self.is_dict_like, self.restores_fields
        twin.data, twin._unflatten = data, None
        return twin


class NamedByAttributeDef(JaxDef):
    """A class that is registered without keys, and whose children are its attributes."""

    __slots__ = ("has_fixed_order", "order", "static_attributes")

    def __init__(self, node: Any, names: Sequence[str], children: Any, data: Any) -> None:
        self.has_fixed_order = libraries.unordered_fields(type(node)) is None or len(names) == 1
        self.order = tuple(names)
        """The names in the order in which the class flattens, in this process."""
        keys = self.order if self.has_fixed_order else tuple(sorted(names))
        by_name = dict(zip(names, children))
        super().__init__(node, [*map(tree_util.GetAttrKey, keys)], map(by_name.get, keys), data)
        self.kind, self.is_dict_like = "record", True
        held = set(map(id, static_contents(data)))
        self.static_attributes = tuple(
            item
            for item in attributes(node).items()
            if item[0] not in by_name and id(item[1]) in held
        )

    def _unflattener(self) -> Callable[[Sequence[object]], object]:
        unflatten, places = super()._unflattener(), list(map(self.keys.index, self.order))
        if self.keys == self.order:
            return unflatten
        return lambda children: unflatten([children[place] for place in places])

    @property
    def split(self) -> Callable[[Any], Sequence[object] | None]:
        return super().split if self.keys == self.order else self._split_and_sort

    def _split_and_sort(self, node: Any) -> Sequence[object] | None:
        children = super().split(node)
        return children and [children[self.order.index(key)] for key in self.keys]

    def key_entry(self, index: int) -> Key:
        return tree_util.FlattenedIndexKey(self.order.index(self.keys[index]))

    def with_data(self, data: Any) -> Self:
        twin = NodeDef.with_data(self, data)
        twin._unflatten = None
        return twin

    def by_position(self) -> NodeDef:
        if not self.has_fixed_order or self.keys != self.order:
            return self
        twin = object.__new__(JaxDef)
        twin.type, twin.data, twin.keys = self.type, self.data, tuple(range(len(self.keys)))
        twin.kind, twin.is_dict_like, twin.restores_fields = "custom", False, False
        twin.entries = twin._unflatten = twin.attribute_count = None
        return twin

    def follow_this_process(self) -> None:
        """After unpickling: the class may now have its children and data in another order."""
        with contextlib.suppress(Exception):  # if it can't flatten markers, it keeps the old order
            names, data = _flatten_markers(self.type, self.static_attributes, self.keys, {})
            parts = [
                sorted(repr(x) for x in static_contents(each) if not isinstance(x, (tuple, list)))
                for each in (data, self.data)
            ]
            if sorted(names) == sorted(self.keys) and parts[0] == parts[1]:
                self.order, self.data = tuple(names), data


class _Marker:
    """Stands for an attribute's value, to show where flattening puts it."""

    def __init__(self, value: object) -> None:
        self.__value = value

    def __getattr__(self, name: str) -> object:
        return getattr(self.__value, name)


def _flatten_markers(
    cls: type, others: Iterable[tuple[str, object]], names: Iterable[str], values: Mapping[str, Any]
) -> tuple[list[str], object]:
    """The name that each child has, and the data. A child that is no marker is a KeyError.

    A bare object is what JAX itself puts in a child's place. One of `values` answers for its shape.
    """
    markers = {name: _Marker(values[name]) if name in values else object() for name in names}
    found = dict(others) | markers
    if issubclass(cls, tuple):
        node = tuple.__new__(cls, [found.pop(name) for name in cls._fields])  # type: ignore[attr-defined]
    else:
        node = compat.blank_instance(cls)
    children, data = compat.flatten_one_level(set_attributes(node, found.items()))
    by_id = {id(marker): name for name, marker in markers.items()}
    return [by_id[id(child)] for child in children], data


def _attribute_names(node: Any, children: Sequence[object]) -> Sequence[str] | None:
    """The attribute that each child is. Identity alone can't tell, as two may hold one value."""
    found = attributes(node, caches=True)
    found |= dict(zip(node._fields, node)) if is_namedtuple(node) else {}
    names = libraries.unordered_fields(type(node)) or ()
    if len(names) == len(children):
        return names if all(map(operator.is_, map(vars(node).get, names), children)) else None
    ids = set(map(id, children))
    marked = [name for name, value in found.items() if id(value) in ids]
    for values in ({}, found) if len(marked) >= len(children) else ():
        with contextlib.suppress(Exception):  # it looks at its children, or they aren't attributes
            names = _flatten_markers(type(node), found.items(), marked, values)[0]
            return names if len(set(names)) == len(names) == len(children) else None
    return None


class BorrowingDef(JaxDef):
    """A distrax object, whose methods must follow its new children."""

    __slots__ = ()
    split = NodeDef.split

    def _unflattener(self) -> Callable[[Sequence[object]], object]:
        unflatten = super()._unflattener()
        return lambda children: libraries.bind_methods(unflatten(children))


def flatten_jax_node(node: object) -> Flattened:
    entries, children, data = compat.flatten_one_level_with_keys(node)
    if not children or type(entries[0]) is not tree_util.FlattenedIndexKey:
        return JaxDef(node, entries, children, data), children
    is_container = isinstance(node, (Mapping, Sequence)) and not is_namedtuple(node)
    if names := None if is_container else _attribute_names(node, children):
        nodedef = NamedByAttributeDef(node, names, children, data)
        return nodedef, [children[names.index(key)] for key in nodedef.keys]
    if libraries.borrows_methods(type(node)):
        unbound = libraries.unbind_methods(node)
        return BorrowingDef(node, entries, children, compat.flatten_one_level(unbound)[1]), children
    return JaxDef(node, entries, children, data), children


TEMPLATES: dict[type, JaxDef] = {}
"""A nodedef for each class whose keys never vary. JAX never forgets a registration, so these
outlast a call. Their data is at most numbers and strings."""


def jax_flattener(cls: type) -> Flattener:
    """Opens instances of one class, sharing a nodedef while their fields and data are the same.

    Asking for the keys costs several times as much as asking for the children.
    """
    last = TEMPLATES.get(cls)
    keys_are_fixed = last is not None

    def flatten_node(node: Any) -> Flattened:
        nonlocal last, keys_are_fixed
        if last is not None:
            children, data = compat.flatten_one_level(node)
            if type(children) is not list and type(children) is not tuple:
                children = list(children)
            if len(children) == len(last.keys):
                if data is last.data or _are_identical(data, last.data):
                    return last, children
                if keys_are_fixed:
                    last = last.with_data(data)
                    return last, children
        nodedef: Any
        nodedef, children = flatten_jax_node(node)
        if keys_are_fixed := _has_fixed_keys(nodedef):
            TEMPLATES[cls] = nodedef if _is_atomic(nodedef.data) else nodedef.with_data(ABSENT)
        last = nodedef if keys_are_fixed or _has_attributes_as_keys(nodedef) else None
        return nodedef, children

    return flatten_node


class Fields(NamedTuple):
    names: frozenset[str]
    keys: tuple[str, ...]
    static: tuple[str, ...]


def plain_fields(cls: type) -> Fields | None:
    """For a class that `register_dataclass` registered and that was opened before, its fields.

    A node whose `__dict__` has just these can be read from that, and holds nothing else.
    """
    return _plain_fields(cls) if cls in TEMPLATES else None


@cached_by_class
def _plain_fields(cls: Any) -> Fields | None:
    if not (has_plain_attributes(cls) and compat.is_registered_dataclass(cls)):
        return None
    names = [field.name for field in dataclasses.fields(cls)]
    blank = set_attributes(compat.blank_instance(cls), zip(names, names))
    try:
        keys, static = map(tuple, compat.flatten_one_level(blank))
    except AttributeError:  # it was registered with a name that is no field
        return None
    return Fields(frozenset(names), keys, static) if {*keys, *static} == {*names} else None


def _has_fixed_keys(nodedef: JaxDef) -> bool:
    """Whether every node of its class that has as many children has these keys."""
    cls, keys = nodedef.type, nodedef.keys
    if type(nodedef) is not JaxDef:
        return False
    if not keys or keys == libraries.fixed_keys(cls):
        return True
    return hasattr(cls, "__dataclass_fields__") and compat.is_registered_dataclass(cls)


def _has_attributes_as_keys(nodedef: JaxDef) -> bool:
    if isinstance(nodedef, NamedByAttributeDef):
        return nodedef.keys == nodedef.order
    fields = getattr(nodedef.type, "__dataclass_fields__", None)
    return fields is not None and type(nodedef) is JaxDef and fields.keys() >= set(nodedef.keys)


def _are_identical(left: Any, right: Any) -> bool:
    """Whether they are tuples, nested alike, of the very same objects."""
    if type(left) is not tuple or type(right) is not tuple or len(left) != len(right):
        return False
    index = 0
    for item in left:  # a counter takes half the time of `zip`
        if item is not right[index] and not _are_identical(item, right[index]):
            return False
        index += 1  # noqa: SIM113
    return True


def _is_atomic(data: object) -> bool:
    return all(map(_is_atomic, data)) if type(data) is tuple else type(data) in ATOMS


class OptreeDef(_RegisteredDef):
    __slots__ = ("namespace",)
    registry = "optree"

    def unflatten(self, children: Sequence[object]) -> object:
        import optree

        register: Any = optree.register_pytree_node
        entry = register.get(self.type, namespace=self.namespace)  # type: ignore[attr-defined]
        return entry.unflatten_func(self.data, children)

    def reflatten(self, node: object) -> Flattened:
        return flatten_optree_node(self.namespace, node)  # type: ignore[attr-defined]


def flatten_optree_node(namespace: str, node: Any) -> Flattened:
    import optree

    level: Any = optree.tree_flatten_one_level(node, namespace=namespace)
    nodedef: Any = OptreeDef()
    nodedef.type, nodedef.data, nodedef.namespace = type(node), level.metadata, namespace
    if node is None:
        nodedef.kind, nodedef.keys = "none", ()
    elif level.kind == optree.PyTreeKind.NAMEDTUPLE:
        nodedef.kind, nodedef.keys = "namedtuple", node._fields
    elif level.kind != optree.PyTreeKind.CUSTOM and isinstance(node, Mapping):
        nodedef.kind, nodedef.keys = "mapping", level.entries
    else:
        nodedef.kind, nodedef.keys = _classify(node, level.entries)
    return nodedef, level.children

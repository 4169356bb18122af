"""Nodedefs of Python's own containers and records, which no one has registered.

They close without running `__init__`, which has run once already and might change the values
again. Attributes that aren't children are the node's static data; see `attributes.py`.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treekit._core import libraries
from treekit._core.bytecode import only_computes
from treekit._core.errors import tree_error
from treekit._core.libraries import cached_by_class
from treekit._core.nodes.nodedefs import Flattened, Flattener, NodeDef
from treekit._core.objects import lazy_properties, set_attributes
from treekit._core.paths import Key

Attributes = tuple[tuple[str, object], ...]


def record_fields(cls: type) -> tuple[str, ...] | None:
    """The field names of a dataclass or an attrs class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(attribute.name for attribute in cls.__attrs_attrs__)
    return None


def _other_attributes(node: Any, leave: Iterable[str] = ()) -> Attributes:
    state: Any = object.__getstate__(node)
    if type(state) is tuple:  # the slots of an attrs class hold only its fields and caches
        state = (state[0] or {}) | ({} if hasattr(node, "__attrs_attrs__") else state[1])
    if not state or getattr(node, "__dict__", None) is node:
        return ()
    # What a lazy property has computed would be stale around other children.
    cls: type = type(node)
    names = state.keys() - leave - {"__orig_class__"} - lazy_properties(cls)
    return tuple((name, state[name]) for name in sorted(names))


class _PythonDef(NodeDef):
    __slots__ = ("data", "keys", "registry", "type")

    def __init__(self, cls: type, keys: tuple[Key, ...], data: Attributes, registry: str) -> None:
        self.type, self.keys, self.data, self.registry = cls, keys, data or None, registry

    def static(self, node: object) -> dict[str, object]:
        return dict(self.data or ())

    def own_attributes(self) -> dict[str, Any]:
        return dict(self.data or ())

    def _restore_attributes(self, node: Any) -> Any:
        return set_attributes(node, self.data) if self.data else node


class RecordDef(_PythonDef):
    __slots__ = ()
    kind, restores_fields = "record", True

    def unflatten(self, children: Sequence[object]) -> object:
        node = set_attributes(object.__new__(self.type), zip(self.keys, children))
        if hasattr(self.type, "__attrs_attrs__"):
            set_attributes(node, libraries.blank_attrs_hash(self.type).items())
        return self._restore_attributes(node)

    def split(self, node: Any) -> Sequence[object] | None:
        is_plain = type(node) is self.type and self.data is None and not hasattr(node, "__slots__")
        if is_plain and tuple(own := node.__dict__) == self.keys:  # its fields, and nothing else
            return [*own.values()]
        return super().split(node)

    def construct(self, children: Sequence[object]) -> object:
        wanted = _parameters(self.type)
        named = zip(self._argument_names(), children)
        return self.type(**{name: child for name, child in named if name in wanted})

    def can_construct(self) -> bool:
        """Whether the fields are enough to call the class, and calling it again does no harm."""
        required = {n for n, p in _parameters(self.type).items() if p.default is p.empty}
        return required <= set(self._argument_names()) and only_computes(self.type)

    def takes_more_than_fields(self) -> bool:
        return not _parameters(self.type).keys() <= set(self._argument_names())

    def _argument_names(self) -> list[str]:
        is_attrs = hasattr(self.type, "__attrs_attrs__")
        return [key.lstrip("_") if is_attrs else key for key in self.keys]

    def reflatten(self, node: object) -> Flattened:
        return flatten_record(record_fields(self.type) or (), self.registry, node)


@cached_by_class
def _parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(cls.__init__).parameters.items())[1:])  # type: ignore[misc]


def flatten_record(fields: tuple[str, ...], registry: str, node: Any) -> Flattened:
    try:
        children = [getattr(node, name) for name in fields]
    except AttributeError:  # a field with init=False that nothing has set
        fields = tuple(name for name in fields if hasattr(node, name))
        children = [getattr(node, name) for name in fields]
    return RecordDef(type(node), fields, _other_attributes(node, fields), registry), children


def record_flattener(cls: type, fields: tuple[str, ...]) -> Flattener:
    """`flatten_record`, sharing one nodedef among the records that have only their fields."""
    plain, has_slots = RecordDef(cls, fields, (), "python"), hasattr(cls, "__slots__")

    def flatten_node(node: Any) -> Flattened:
        if has_slots or tuple(node.__dict__) != fields:
            return flatten_record(fields, "python", node)
        return plain, [getattr(node, name) for name in fields]

    return flatten_node


class SequenceSubclassDef(_PythonDef):
    __slots__ = ()
    kind = "sequence"

    def unflatten(self, children: Sequence[object]) -> object:
        cls: Any = self.type
        if issubclass(cls, list):
            node: Any = list.__new__(cls)
            list.extend(node, children)
        else:
            try:
                node = tuple.__new__(cls, children)
            except TypeError:  # not a tuple, or one written in C
                node = cls(children)
        return self._restore_attributes(node)

    def reflatten(self, node: object) -> Flattened:
        return flatten_sequence(self.registry, node)


def flatten_sequence(registry: str, node: Any) -> Flattened:
    children = list(node)
    attributes = _other_attributes(node) if isinstance(node, (list, tuple)) else ()
    keys = tuple(range(len(children)))
    return SequenceSubclassDef(type(node), keys, attributes, registry), children


class MappingDef(_PythonDef):
    """Any Mapping. Attribute dicts, which show their items as attributes, keep doing so."""

    __slots__ = ("is_own_namespace", "mirrored", "order", "stores")
    kind = "mapping"

    is_own_namespace: bool
    mirrored: tuple[str, ...]
    order: tuple[Key, ...]
    stores: tuple[tuple[str, type], ...]

    @property
    def may_drop_attributes(self) -> bool:  # type: ignore[override]
        return not (issubclass(self.type, dict) or self.stores or self.mirrored)

    def unflatten(self, children: Sequence[object]) -> object:
        items = dict.fromkeys(self.order)
        items.update(zip(self.keys, children))
        cls: Any = self.type
        if issubclass(cls, dict):
            base: Any = (
                collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
            )
            node = base.__new__(cls)
            for key, child in items.items():
                base.__setitem__(node, key, child)
        elif self.stores or self.mirrored:
            node = object.__new__(cls)
        else:
            node = self._construct(items)
        if self.is_own_namespace:
            object.__setattr__(node, "__dict__", node)
        for name in self.mirrored:
            vars(node)[name] = items[name]
        for name, store in self.stores:
            vars(node)[name] = store(items)
        return self._restore_attributes(node)

    def _construct(self, items: dict[Key, object]) -> Any:
        cause = f"{self.type.__name__}(a_dict) doesn't give a mapping of that dict's items."
        remedy = "Register the class with jax.tree_util.register_pytree_with_keys."
        try:
            node = self.type(items)
        except TypeError as error:
            raise tree_error(None, cause, remedy) from error
        if not _holds(node, items):
            raise tree_error(None, cause, remedy)
        return node

    def reflatten(self, node: object) -> Flattened:
        return flatten_mapping(self.registry, node)


def _holds(mapping: Mapping[Key, object], items: dict[Key, object]) -> bool:
    return len(mapping) == len(items) and all(
        key in mapping and mapping[key] is child for key, child in items.items()
    )


def _may_store(held: Any, items: dict[Key, object]) -> bool:
    if not isinstance(held, (list, tuple)):
        return isinstance(held, Mapping)
    ours = set(map(id, [*items, *items.values()]))
    return any(id(item) in ours or isinstance(item, (Mapping, tuple)) for item in held)


def flatten_mapping(registry: str, node: Any) -> Flattened:
    items = {key: node[key] for key in node}
    keys = tuple(sorted(items) if registry == "dm-tree" else items)
    state = getattr(node, "__dict__", {})
    is_own_namespace = state is node
    state = {} if is_own_namespace else state
    mirrored = tuple(name for name in state if name in items and state[name] is items[name])
    stores = tuple(
        (name, type(store))
        for name, store in state.items()
        if type(store) in (dict, collections.OrderedDict) and _holds(store, items)
    )
    if isinstance(node, dict) or stores or mirrored:
        attributes = _other_attributes(node, [*mirrored, *dict(stores)])
    else:  # the constructor lays out the items, so its storage must not be carried over
        containers = [name for name, held in state.items() if _may_store(held, items)]
        attributes = _other_attributes(node, containers)
    if isinstance(node, collections.defaultdict):
        attributes += (("default_factory", node.default_factory),)
    nodedef = MappingDef(type(node), keys, attributes, registry)
    nodedef.order, nodedef.is_own_namespace = tuple(items), is_own_namespace
    nodedef.mirrored, nodedef.stores = mirrored, stores
    return nodedef, [items[key] for key in keys]

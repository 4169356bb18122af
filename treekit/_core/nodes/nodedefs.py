"""A `NodeDef` is a node with its children taken out: all that it takes to put others back in.

This module has the base class, the containers that JAX has built in, and the nodes of a treedef.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from jax import tree_util

from treekit._core import libraries
from treekit._core.libraries import VARIABLE_KEY
from treekit._core.nodes.statics import same_static
from treekit._core.paths import Key

Kind = Literal["leaf", "none", "sequence", "mapping", "namedtuple", "record", "custom"]
Flattened = tuple["NodeDef", Sequence[Any]]
Flattener = Callable[[Any], Flattened]
BUILTIN_TYPES = frozenset({type(None), tuple, list, dict})

_KEY_ENTRIES: dict[str, Any] = {
    "sequence": tree_util.SequenceKey,
    "mapping": tree_util.DictKey,
    "namedtuple": tree_util.GetAttrKey,
    "record": tree_util.GetAttrKey,
    "custom": tree_util.FlattenedIndexKey,
}


class NodeDef:
    """Nodedefs never change, and hold none of their node's children."""

    __slots__ = ()

    type: type
    kind: Kind
    registry: str
    keys: tuple[Key, ...]
    data: Any
    may_drop_attributes = False
    """Whether the node's class decides what is kept of it, and so may leave something out."""
    restores_fields = False
    """Whether `unflatten` gives the node its children as they are, whatever `construct` does."""

    def unflatten(self, children: Sequence[object]) -> object:
        """A node like the one that was opened, around `children`."""
        raise NotImplementedError

    def outline(self, children: Sequence[object]) -> object:
        """`unflatten`, around children that are no values, so that nothing follows from them."""
        return self.unflatten(children)

    def construct(self, children: Sequence[object]) -> object:
        """The node as JAX would rebuild it, with whatever its constructor does to `children`."""
        return self.type(*children) if self.kind == "namedtuple" else self.unflatten(children)

    def reflatten(self, node: Any) -> Flattened:
        """Open another node of the same type, the same way."""
        raise NotImplementedError

    def split(self, node: Any) -> Sequence[object] | None:
        """The children of `node` if it has exactly this nodedef; else None."""
        if type(node) is not self.type:
            return None
        other, children = self.reflatten(node)
        return children if self.equals(other) else None

    def equals(self, other: NodeDef) -> bool:
        return self is other or (
            self.type is other.type
            and same_static(self.keys, other.keys)
            and same_static(self.data, other.data)
        )

    def static(self, node: object) -> dict[str, Any]:
        """The static data by name. `node` is the one that was opened."""
        return {}

    def own_attributes(self) -> dict[str, Any] | None:
        """For a class that no one registered, the attributes that `data` carries over."""
        return None

    def by_position(self) -> NodeDef:
        """This nodedef with the keys that 0.2.0 gave it, which stored data still has."""
        return self

    def key_entry(self, index: int) -> Key:
        """JAX's own key for a child."""
        return _KEY_ENTRIES[self.kind](self.keys[index])

    def with_data(self, data: Any) -> Self:
        twin = copy.copy(self)
        twin.data = data
        return twin

    @property
    def is_dict_like(self) -> bool:
        """Whether its children have names, which sort together."""
        return self.kind in ("mapping", "record") and are_sortable(self.keys)

    @property
    def wraps_value(self) -> bool:
        """Whether it only wraps a value, as an NNX variable does."""
        return self.kind == "record" and self.keys == (VARIABLE_KEY,)


class NoneDef(NodeDef):
    __slots__ = ()
    type, kind, registry, keys, data = type(None), "none", "jax", (), None

    def unflatten(self, children: Sequence[object]) -> None:
        return None

    def split(self, node: Any) -> Sequence[object] | None:
        return () if node is None else None


class SequenceDef(NodeDef):
    """A list or a tuple, and no subclass."""

    __slots__ = ("keys", "type")
    kind, registry, data, is_dict_like = "sequence", "jax", None, False

    def __init__(self, cls: Any, length: int) -> None:
        self.type = cls
        self.keys = tuple(range(length))

    def unflatten(self, children: Sequence[object]) -> object:
        return self.type(children)

    def split(self, node: Any) -> Sequence[object] | None:
        cls: Any = self.type
        return node if type(node) is cls and len(node) == len(self.keys) else None


def sequence_flattener(cls: type) -> Flattener:
    short = [SequenceDef(cls, length) for length in range(32)]

    def flatten_sequence(node: Any) -> Flattened:
        return short[len(node)] if len(node) < 32 else SequenceDef(cls, len(node)), node

    return flatten_sequence


class NamedTupleDef(NodeDef):
    __slots__ = ("data", "keys", "registry", "type")
    kind = "namedtuple"

    def __init__(self, cls: Any, registry: str, attributes: Any = None) -> None:
        self.type, self.keys, self.registry, self.data = cls, cls._fields, registry, attributes

    def unflatten(self, children: Sequence[object]) -> object:
        # A subclass's constructor has run once already, and might change the values again.
        node: Any = tuple.__new__(self.type, children)
        if self.data:
            vars(node).update(self.data)
        return node

    def reflatten(self, node: Any) -> Flattened:
        attributes = tuple(vars(node).items()) if self.type.__dictoffset__ else ()
        if attributes or self.data:
            return NamedTupleDef(self.type, self.registry, attributes or None), node
        return self, node

    def static(self, node: object) -> dict[str, object]:
        return dict(self.data or ())

    def own_attributes(self) -> dict[str, Any]:
        return dict(self.data or ())


class DictDef(NodeDef):
    """A dict, whose children are in sorted order. It closes in the order that it had."""

    __slots__ = ("keys", "order")
    type, kind, registry, is_dict_like = dict, "mapping", "jax", True

    def __init__(self, keys: tuple[Key, ...], order: tuple[Key, ...]) -> None:
        self.keys = keys
        self.order = order

    @property
    def data(self) -> Any:
        return list(self.keys)

    def unflatten(self, children: Sequence[object]) -> object:
        if self.order == self.keys:
            return dict(zip(self.keys, children))
        node = dict.fromkeys(self.order)
        node.update(zip(self.keys, children))
        return node

    def split(self, node: Any) -> Sequence[object] | None:
        keys = self.keys
        if type(node) is not dict or len(node) != len(keys):
            return None
        for key in node:
            if type(key) is not str:  # 1, 1.0 and True find one another, but have other names
                return super().split(node)
        try:
            return [node[key] for key in keys]
        except KeyError:
            return None

    @staticmethod
    def reflatten(node: Any) -> Flattened:
        try:
            nodedef = DictDef(tuple(sorted(node)), tuple(node))
        except TypeError:
            from optree.utils import total_order_sorted

            nodedef = MixedDictDef(tuple(total_order_sorted(node)), tuple(node))
        except ValueError:  # NumPy compares its number with each item of a tuple
            nodedef = MixedDictDef(tuple(sorted(node, key=repr)), tuple(node))
        return nodedef, [node[key] for key in nodedef.keys]


class MixedDictDef(DictDef):
    """A dict whose keys can't be sorted together, in optree's order."""

    __slots__ = ()
    registry, is_dict_like = "optree", False


def dict_flattener() -> Flattener:
    """`DictDef.reflatten`, sharing one nodedef among small dicts that have the very same keys.

    A model's layers mostly do, and fewer objects give the garbage collector less to scan.
    """
    met: dict[tuple[Key, ...], tuple[Any, Any]] = {}

    def flatten_dict(node: dict[Key, object]) -> Flattened:
        if not 1 < len(node) < 32:
            return DictDef.reflatten(node)
        order = tuple(node)
        known = met.get(order)
        if known is not None and all(map(operator.is_, order, known[0].order)):
            return known[0], known[1](node)
        nodedef, children = DictDef.reflatten(node)
        if known is None and len(met) < 256:
            met[order] = nodedef, operator.itemgetter(*nodedef.keys)
        return nodedef, children

    return flatten_dict


class OrderedDictDef(NodeDef):
    __slots__ = ("keys",)
    type, kind, registry = collections.OrderedDict, "mapping", "jax"
    may_drop_attributes = True  # unlike the other built-in containers, it can have some

    def __init__(self, keys: tuple[Key, ...]) -> None:
        self.keys = keys

    @property
    def data(self) -> Any:
        return self.keys

    def unflatten(self, children: Sequence[object]) -> object:
        return collections.OrderedDict(zip(self.keys, children))

    def split(self, node: Any) -> Sequence[object] | None:
        return None if getattr(node, "__dict__", None) else super().split(node)

    @staticmethod
    def reflatten(node: Any) -> Flattened:
        return OrderedDictDef(tuple(node)), list(node.values())


class DefaultDictDef(NodeDef):
    __slots__ = ("data", "items", "keys", "registry")
    type, kind = collections.defaultdict, "mapping"

    def __init__(self, factory: Any, items: NodeDef) -> None:
        self.items, self.keys, self.registry = items, items.keys, items.registry
        self.data = (factory, items.keys)

    def unflatten(self, children: Sequence[object]) -> object:
        items: Any = self.items.unflatten(children)
        return collections.defaultdict(self.data[0], items)

    @staticmethod
    def reflatten(node: Any) -> Flattened:
        items, children = DictDef.reflatten(node)
        return DefaultDictDef(node.default_factory, items), children

    def static(self, node: object) -> dict[str, object]:
        return {"default_factory": self.data[0]}


_NONE: Flattened = (NoneDef(), ())
BUILTIN_FLATTENERS: dict[type, Flattener] = {
    type(None): lambda _: _NONE,
    tuple: sequence_flattener(tuple),
    list: sequence_flattener(list),
    dict: DictDef.reflatten,
    collections.OrderedDict: OrderedDictDef.reflatten,
    collections.defaultdict: DefaultDictDef.reflatten,
}


def are_sortable(keys: Sequence[Key]) -> bool:
    try:
        sorted(keys)
    except (TypeError, ValueError):
        return False
    return True


def is_namedtuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(type(node), "_fields")


def is_treedef(value: object) -> bool:
    optree = sys.modules.get("optree")
    return isinstance(value, tree_util.PyTreeDef) or (
        optree is not None and isinstance(value, optree.PyTreeSpec)
    )


class TreedefNodeDef(NodeDef):
    """A node of a `PyTreeDef` or a `PyTreeSpec`, which has only its class and data to go by."""

    __slots__ = ("data", "keys", "kind", "named", "registry", "type")

    def __init__(self, cls: Any, data: Any, keys: Iterable[Key], registry: str) -> None:
        self.type, self.data, self.keys, self.registry = cls, data, tuple(keys), registry
        self.named: dict[str, Any] = {}
        fields = getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
        if cls in (dict, collections.OrderedDict, collections.defaultdict):
            self.kind = "mapping"
            if registry == "jax" and cls is collections.defaultdict:
                self.named, self.keys = {"default_factory": data[0]}, tuple(data[1])
            elif registry == "jax":
                self.keys = tuple(data)
        elif cls in (type(None), tuple, list, collections.deque):
            self.kind = "none" if cls is type(None) else "sequence"
        elif fields is not None and len(fields) == len(self.keys):
            self.kind, self.keys = "namedtuple", fields
        elif self.keys == tuple(range(len(self.keys))):
            self.kind = "custom"
        else:
            self.kind = "mapping" if issubclass(cls, Mapping) else "record"
        if registry == "jax" and libraries.has_pytree_order(cls):
            self._name_fields()

    def _name_fields(self) -> None:
        """Flax and Equinox flatten in the order of the fields. Others may not, so stay unnamed."""
        dynamic = libraries.fixed_keys(self.type) or ()
        static = [each.name for each in dataclasses.fields(self.type) if each.name not in dynamic]
        values = libraries.static_values(self.data)
        if len(dynamic) == len(self.keys) and type(values) is tuple and len(values) >= len(static):
            self.kind, self.keys = "record", dynamic
            self.named = dict(zip(static, values[len(values) - len(static) :]))

    def static(self, node: object) -> dict[str, object]:
        return dict(self.named)


def flatten_treedef(treedef: Any) -> Flattened | None:
    """A nodedef and the children's treedefs, or None for a leaf."""
    children = treedef.children()
    if isinstance(treedef, tree_util.PyTreeDef):
        level = treedef.node_data()
        return level and (TreedefNodeDef(level[0], level[1], range(len(children)), "jax"), children)
    if treedef.is_leaf():
        return None
    return TreedefNodeDef(treedef.type, None, treedef.entries(), "optree"), children

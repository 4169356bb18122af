"""The conversions in one recursive pass, for trees that need no care.

A pass keeps no paths and words no faults. It raises at anything unusual, such as a missing name,
a tie or an attribute, and `builtins.py` then does the job by the tree's structure.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treekit._core.dtypes import PyTree
from treekit._core.leaves import PLAIN_TYPES
from treekit._core.nodes.attributes import (
    AttributeScreen,
    counter_names,
    exported_statics,
    may_export_statics,
)
from treekit._core.nodes.nodedefs import Flattened, NamedTupleDef, NodeDef
from treekit._core.nodes.registered import plain_fields
from treekit._core.nodes.registries import Flatteners
from treekit._core.nodes.ties import can_be_tied
from treekit._core.nodes.unregistered import RecordDef
from treekit._core.nodes.walker import MAX_DEPTH
from treekit._core.objects import ATOMS, has_plain_attributes

_SHALLOW = 24
_EMPTY = id(None), id(())
_FIELDS: dict[type, tuple[int, Sequence[str], Sequence[str]]] = {}
"""`plain_fields` of the classes that have no static counter: their number, keys and statics."""


class NeedsCareError(Exception):
    pass


class _OnePass:
    """Dicts, lists and tuples need none of its state, so that is made on first use."""

    leaves = PLAIN_TYPES
    _flatteners: Flatteners | None = None
    _deep: set[int] | None = None

    def open(self, node: object) -> Flattened | None:
        """`Flatteners.flatten`, of a node that holds nothing beyond its children and its data."""
        if self._flatteners is None:
            self._flatteners, self._screen = Flatteners("auto"), AttributeScreen()
            self._met: set[object] = set()
        flattener = self._flatteners.flattener(node)
        if flattener is None:
            self.leaves |= {type(node)}
            return None
        nodedef, children = opened = flattener(node)
        screen = self._screen
        if nodedef not in screen.cleared and screen.may_have_any(nodedef, node, children):
            raise NeedsCareError
        return opened

    def check_depth(self, node: object, depth: int) -> None:
        """Every cycle leads deep, so only there is it worth looking for one."""
        self._deep = self._deep or set()
        if depth >= MAX_DEPTH or (id(node) in self._deep and id(node) not in _EMPTY):
            raise NeedsCareError
        self._deep.add(id(node))


class _Export(_OnePass):
    fields = _FIELDS

    def open_to_export(self, node: object) -> Flattened | None:
        opened = self.open(node)
        if opened is None or (nodedef := opened[0]) in self._met or not may_export_statics(nodedef):
            return opened
        if exported_statics(nodedef, node):
            raise NeedsCareError
        self._met.add(nodedef)
        cls = nodedef.type
        if (fields := plain_fields(cls)) and counter_names(cls).isdisjoint(fields.static):
            self.fields[cls] = _FIELDS[cls] = len(fields.names), fields.keys, fields.static
        elif type(nodedef) is RecordDef and has_plain_attributes(cls):
            # For this call only, since the class may yet be registered.
            self.fields = self.fields | {cls: (len(nodedef.keys), nodedef.keys, ())}
        return opened

    def field_names(self, node: object) -> Sequence[str] | None:
        """A dataclass's keys, if its `__dict__` has just those and some static atoms."""
        size, keys, statics = self.fields[type(node)]
        own = node.__dict__
        for name in statics:
            if type(own[name]) not in ATOMS:
                return None
        return keys if len(own) == size else None


class ToBuiltins(_Export):
    build: Callable[[NodeDef, Sequence[Any]], PyTree]
    records_are_dicts: bool

    def convert(self, node: Any, depth: int) -> PyTree:
        if depth > _SHALLOW:
            self.check_depth(node, depth)
        cls, leaves = type(node), self.leaves
        keys: Any
        if cls is dict:
            keys = sorted(node)
        elif cls in self.fields and self.records_are_dicts and (keys := self.field_names(node)):
            node = node.__dict__
        elif cls is tuple or cls is list:
            for child in node:
                if type(child) not in leaves:
                    return tuple(self._convert_each(node, depth + 1))
            return tuple(node)
        elif node is None or (opened := self.open_to_export(node)) is None:
            return node
        else:
            return self.build(opened[0], self._convert_each(opened[1], depth + 1))
        named = {}
        for key in keys:
            child = node[key]
            named[key] = child if type(child) in leaves else self.convert(child, depth + 1)
        return named

    def _convert_each(self, children: Sequence[object], depth: int) -> list[PyTree]:
        converted, convert = [], self.convert
        for child in children:  # here and below, a loop is quicker than a short comprehension
            converted.append(child if type(child) in self.leaves else convert(child, depth))
        return converted


class ToFlat(_Export):
    def run(self, tree: PyTree, sep: str) -> dict[str, Any]:
        self._flat: dict[str, Any] = {}
        self._sep = sep
        if self._add(tree, "", 0) != len(self._flat):  # two leaves have one name
            raise NeedsCareError
        return self._flat

    def _add(self, node: Any, prefix: str, depth: int) -> int:
        """Gives the number of leaves."""
        if depth > _SHALLOW:
            self.check_depth(node, depth)
        cls, leaves, flat = type(node), self.leaves, self._flat
        keys: Any
        if cls is dict:
            keys = sorted(node)
        elif cls is tuple or cls is list:
            keys = range(len(node))
        elif node is None:
            return 0
        elif cls in self.fields and (keys := self.field_names(node)):
            node = node.__dict__
        elif opened := self.open_to_export(node):
            keys = opened[0].keys
            node = dict(zip(keys, opened[1]))
        else:
            flat[prefix.removesuffix(self._sep)] = node
            return 1
        count = 0
        for key in keys:
            if type(child := node[key]) in leaves:
                flat[f"{prefix}{key!s}"] = child
                count += 1
            else:
                count += self._add(child, f"{prefix}{key!s}{self._sep}", depth + 1)
        return count


class _Import(_OnePass):
    def open_to_rebuild(self, node: object) -> Flattened | None:
        opened = self.open(node)
        if opened is not None and can_be_tied(opened[0], node):
            if id(node) in self._met:
                raise NeedsCareError
            self._met.add(id(node))
        return opened


class FromFlat(_Import):
    def run(self, flat: dict[Any, object], like: PyTree, sep: str) -> PyTree:
        left = flat.copy()
        self._take, self._sep = left.pop, sep
        tree = self._fill(like, "", 0)
        if left:
            raise NeedsCareError
        return tree

    def _fill(self, node: Any, prefix: str, depth: int) -> PyTree:
        if depth > _SHALLOW:
            self.check_depth(node, depth)
        cls, leaves, take = type(node), self.leaves, self._take
        if cls is dict:
            named = {}
            for key, child in node.items():
                if type(child) in leaves:
                    named[key] = take(f"{prefix}{key!s}")
                else:
                    named[key] = self._fill(child, f"{prefix}{key!s}{self._sep}", depth + 1)
            return named
        if cls is tuple or cls is list:
            close, pairs = cls, enumerate(node)
        elif node is None:
            return None
        elif opened := self.open_to_rebuild(node):
            close, pairs = opened[0].unflatten, zip(opened[0].keys, opened[1])  # type: ignore[assignment]
        else:
            return take(prefix.removesuffix(self._sep))
        filled = []
        for key, child in pairs:
            if type(child) in leaves:
                filled.append(take(f"{prefix}{key!s}"))
            else:
                filled.append(self._fill(child, f"{prefix}{key!s}{self._sep}", depth + 1))
        return close(filled)


class FromBuiltins(_Import):
    def fill(self, node: Any, data: Any, depth: int) -> PyTree:
        if depth > _SHALLOW:
            self.check_depth(node, depth)
        cls, leaves = type(node), self.leaves
        if cls is dict and type(data) is dict and len(data) == len(node):
            named = {}
            for key, child in node.items():
                value = named[key] = data[key]
                if type(child) not in leaves or type(value) not in leaves:
                    named[key] = self.fill(child, value, depth + 1)
            return named
        close: Any = cls
        if node is None and data is None:
            return None
        if (cls is tuple or cls is list) and (type(data) is tuple or type(data) is list):
            children, keys = node, range(len(data))
        elif opened := self.open_to_rebuild(node):
            nodedef, children = opened
            close, keys = nodedef.unflatten, self._keys_in(data, nodedef)
        elif self.open(data) is None:
            return data
        else:
            raise NeedsCareError
        if len(data) != len(children):
            raise NeedsCareError
        filled: list[PyTree] = []
        for key in keys:
            child, value = children[len(filled)], data[key]
            if type(child) not in leaves or type(value) not in leaves:
                value = self.fill(child, value, depth + 1)
            filled.append(value)
        return close(filled)

    @staticmethod
    def _keys_in(data: Any, nodedef: NodeDef) -> Any:
        if type(data) is dict:
            return nodedef.keys
        if type(data) is tuple or type(data) is list:
            has_them = nodedef.kind in ("sequence", "custom")
        else:
            has_them = type(data) is nodedef.type and type(nodedef) is NamedTupleDef
        if not has_them:
            raise NeedsCareError
        return range(len(data))

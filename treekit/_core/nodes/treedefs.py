"""Opening a `PyTreeDef` or an optree `PyTreeSpec`, which has a tree's nodes but no values."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from jax import tree_util

from treekit._core import peers
from treekit._core.nodes.shells import Kind, Opened, Shell
from treekit._core.paths import Key


def is_treedef(value: object) -> bool:
    optree = sys.modules.get("optree")
    return isinstance(value, tree_util.PyTreeDef) or (
        optree is not None and isinstance(value, optree.PyTreeSpec)
    )


class TreedefShell(Shell):
    __slots__ = ("data", "keys", "kind", "named", "registry", "type")

    def __init__(self, cls: Any, data: object, keys: Sequence[Key], registry: str) -> None:
        self.type, self.data, self.keys, self.registry = cls, data, tuple(keys), registry
        self.named: dict[str, Any] = {}
        self.kind = _kind(cls, self.keys)
        if self.kind == "namedtuple":
            self.keys = cls._fields

    def static(self, node: object) -> dict[str, object]:
        return dict(self.named)


def _kind(cls: Any, keys: tuple[Key, ...]) -> Kind:
    if cls is type(None):
        return "none"
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return "mapping"
    if cls in (tuple, list, collections.deque):
        return "sequence"
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and len(cls._fields) == len(keys):
        return "namedtuple"
    if keys == tuple(range(len(keys))):
        return "custom"
    return "mapping" if issubclass(cls, collections.abc.Mapping) else "record"


def open_treedef(treedef: Any) -> Opened | None:
    """A shell and the children's treedefs, or None for a leaf."""
    if not isinstance(treedef, tree_util.PyTreeDef):
        if treedef.is_leaf():
            return None
        return TreedefShell(treedef.type, None, treedef.entries(), "optree"), treedef.children()
    node_data = treedef.node_data()
    if node_data is None:
        return None
    (cls, data), children = node_data, treedef.children()
    keys: Any = range(len(children))
    if cls in (dict, collections.OrderedDict):
        keys = data
    elif cls is collections.defaultdict:
        keys = data[1]
    shell = TreedefShell(cls, data, keys, "jax")
    if cls is collections.defaultdict:
        shell.named = {"default_factory": data[0]}
    _name_fields(shell)
    return shell, children


def _name_fields(shell: TreedefShell) -> None:
    """Flax and Equinox flatten in the order of the fields. Others may not, so stay unnamed."""
    cls = shell.type
    if not peers.has_pytree_order(cls):
        return
    dynamic: list[str] = []
    static: list[str] = []
    for field in dataclasses.fields(cls):
        (static if peers.is_static_field(field) else dynamic).append(field.name)
    values = peers.static_values(shell.data)
    if len(dynamic) == len(shell.keys) and type(values) is tuple and len(values) >= len(static):
        shell.kind, shell.keys = "record", tuple(dynamic)
        shell.named = dict(zip(static, values[len(values) - len(static) :]))

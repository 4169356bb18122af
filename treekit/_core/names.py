"""Dotted names: which node one means.

Flax NNX wraps each array in a variable, so its full name ends in `.value`. That ending is optional
on either side: a name finds a variable's array without it, and a bare array with it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence

from treekit._core.dtypes import PyTree
from treekit._core.errors import MOST_HINTS, Fault, nearest
from treekit._core.leaves import show_leaf
from treekit._core.libraries import VARIABLE_KEY
from treekit._core.nodes.registries import Flatteners, UnsortableKeysError
from treekit._core.nodes.structure import Structure
from treekit._core.nodes.walker import Node, make_node, unsortable_error
from treekit._core.paths import Key, Path, show_path, show_value

PathLike = str | int | tuple[Key, ...]


def short_names(names: Iterable[str], sep: str = ".") -> dict[str, str]:
    """`linear.kernel.value` -> `linear.kernel`, for each name whose `value` is an only child."""
    names, ending = list(names), sep + VARIABLE_KEY
    short = {name: name.removesuffix(ending) for name in names if name.endswith(ending)}
    if not short or not sep:
        return short
    beneath = collections.Counter(
        sep.join(parts[:stop])
        for parts in (name.split(sep) for name in names)
        for stop in range(1, len(parts) + 1)
    )
    return {name: parent for name, parent in short.items() if beneath[parent] == 1}


def pair_names(structure: Structure, given: Collection[str], sep: str = ".") -> list[str | None]:
    """For each of the structure's leaves, the one of `given`, a set or a dict, that means it."""
    names = structure.names(sep)
    paired = [name if name in given else None for name in names]
    if None in paired:
        taken = set(paired)
        long_names = {short: name for name, short in short_names(given, sep).items()}
        for index, (name, path) in enumerate(zip(names, structure.short_paths)):
            if paired[index] is None:
                short = sep.join(map(str, path))
                other = short if short in given else long_names.get(name)
                if other not in taken:
                    paired[index] = other
                    taken.add(other)
        if None in paired and (former := structure.by_position()) is not None:
            for index, other in enumerate(pair_names(former, given, sep)):
                paired[index] = paired[index] or (None if other in taken else other)
    return paired


class Finder:
    """Looks up paths, opening only the nodes on the way, and each of those once."""

    def __init__(self, tree: PyTree, registry: str) -> None:
        self._flatteners = Flatteners(registry)
        self._children: dict[tuple[Node, int], Node] = {}
        self._indices: dict[Node, dict[str, list[int]]] = {}
        self._root = self._open(tree, None, 0)
        self.faults: list[Fault] = []

    def find(self, path: PathLike) -> Node | None:
        """The node at `path`; or None, and a fault."""
        is_name = isinstance(path, str)
        if isinstance(path, str):
            parts: Sequence[Key] = path.split(".") if path or "" in self._root.keys else []
        else:
            parts = path if isinstance(path, (tuple, list)) else (path,)
        found = []
        furthest = (self._root, 0)
        pending = [furthest]
        while pending:
            node, used = pending.pop()
            if used == len(parts):
                found.append(node)
                continue
            if used > furthest[1]:
                furthest = (node, used)
            # In a name, one key may span several segments.
            for stop in range(used + 1, len(parts) + 1 if is_name else used + 2):
                key = ".".join(parts[used:stop]) if is_name else parts[used]
                indices = self._indices_named(node).get(str(key), [])
                if not is_name:
                    indices = [i for i in indices if node.keys[i] == key] or indices
                pending += [(self._child(node, index), stop) for index in indices]
        node, used = furthest
        if node.is_leaf and tuple(parts[used:]) == (VARIABLE_KEY,) and not isinstance(path, Path):
            found = found or [node]
        if len(found) == 1:
            return found[0]
        if found:
            self.faults.append(_ambiguous(parts, found))
        else:
            names = self._indices_named(node)
            self.faults.append(_absent(parts, node, used, names, len(self.faults) < MOST_HINTS))
        return None

    def unwrap(self, node: Node, path: PathLike) -> Node:
        """The array in an NNX variable. A `Path` is exact, so it means the variable itself."""
        wraps = node._nodedef is not None and node._nodedef.wraps_value and node._parent is not None
        if wraps and not isinstance(path, Path) and self._child(node, 0).is_leaf:
            return self._child(node, 0)
        return node

    def _open(self, value: object, parent: Node | None, index: int) -> Node:
        try:
            return make_node(value, parent, index, self._flatteners.flatten(value))
        except UnsortableKeysError:
            raise unsortable_error(
                make_node(value, parent, index, None), self._flatteners
            ) from None

    def _child(self, node: Node, index: int) -> Node:
        if (node, index) not in self._children:
            self._children[node, index] = self._open(node._children[index], node, index)
        return self._children[node, index]

    def _indices_named(self, node: Node) -> dict[str, list[int]]:
        if node not in self._indices:
            names = self._indices[node] = {}
            for index, key in enumerate(node.keys):
                names.setdefault(str(key), []).append(index)
        return self._indices[node]


def _ambiguous(parts: Sequence[Key], found: list[Node]) -> Fault:
    paths = " and ".join(sorted(show_value(tuple(node.path), 200) for node in found))
    return Fault(parts, f"this name fits {paths}.", "Give the path as a tuple.")


def _absent(
    parts: Sequence[Key], node: Node, used: int, names: Collection[str], hint: bool
) -> Fault:
    key, where = str(parts[used]), show_path(node.path)
    if key in node.static:
        return Fault(
            parts,
            f"{key!r} is a static field of {where}, not a child.",
            "Read it from node.static, or change it with the class's own constructor.",
        )
    if node.is_leaf:
        cause = f"{where} is a leaf, {show_leaf(node.value)}, with nothing beneath it."
    else:
        listed = ", ".join(itertools.islice(names, 12)) + (", …" if len(names) > 12 else "")
        cause = f"{where} has no child {key!r}; it has {listed or 'none'}."
        cause += nearest(key, names) if hint else ""
    if "*" in key:
        return Fault(parts, cause, "A name is no pattern. For patterns, use select or update.")
    return Fault(parts, cause, "List the tree's names with to_flat(tree).")

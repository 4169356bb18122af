"""Dotted names: which node one means.

Flax NNX wraps each array in a variable, so its full name ends in `.value`. That ending is optional
on either side: a name finds a variable's array without it, and a bare array with it.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from treekit._core.dtypes import PyTree
from treekit._core.errors import MOST_HINTS, Fault, nearest
from treekit._core.leaves import show_leaf
from treekit._core.libraries import VARIABLE_KEY
from treekit._core.nodes.nodedefs import BUILTIN_TYPES, Flattened
from treekit._core.nodes.registries import Flatteners, UnsortableKeysError
from treekit._core.nodes.structure import Structure
from treekit._core.nodes.walker import unsortable_error
from treekit._core.paths import Key, Path, show_path, show_value

PathLike = str | int | tuple[Key, ...]
_Step = tuple[Key, object, int]  # a key, its child, and how many parts of the path are then used
_POSITION = re.compile(r"0|[1-9][0-9]{0,17}")
_WIDE = 64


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


class Place(NamedTuple):
    """A node that a lookup has reached."""

    value: Any
    parent: Place | None = None
    key: Key = None

    @property
    def path(self) -> Path:
        keys, place = [], self
        while place.parent is not None:
            keys.append(place.key)
            place = place.parent
        return Path(reversed(keys))


class Finder:
    """Looks up paths, opening only the nodes on the way, and each of those once."""

    def __init__(self, tree: PyTree, registry: str) -> None:
        self.flatteners, self._root = Flatteners(registry), Place(tree)
        self.faults: list[Fault] = []
        # These are by a node's id. Each node that it has reached is held by its parent.
        self._opened: dict[int, Flattened | None] = {}
        self._names: dict[int, tuple[dict[str, list[int]], int]] = {}
        self._key_types: dict[int, type | None] = {}

    def find(self, path: PathLike) -> Place | None:
        """The node at `path`; or None, and a fault."""
        if isinstance(path, str):
            is_root = not path and "" not in self._names_in(self._root)[0]
            parts: Sequence[Key] = [] if is_root else path.split(".")
        else:
            parts = path if isinstance(path, (tuple, list)) else (path,)
        for may_index in (True, False) if self.flatteners.library == "auto" else (False,):
            found, place, used = self._search(parts, isinstance(path, str), may_index)
            is_value = len(parts) == used + 1 and parts[used] == VARIABLE_KEY
            if not found and is_value and not isinstance(path, Path) and not self.open(place):
                found = [place]
            if len(found) == 1:
                return found[0]
        self.faults.append(_ambiguous(parts, found) if found else self._absent(parts, place, used))
        return None

    def unwrap(self, place: Place, path: PathLike) -> Place:
        """The array in an NNX variable. A `Path` is exact, so it means the variable itself."""
        if isinstance(path, Path) or place.parent is None or type(place.value) in BUILTIN_TYPES:
            return place
        opened = self.open(place)
        if opened and opened[0].wraps_value and not self.flatteners.flattener(opened[1][0]):
            return Place(opened[1][0], place, VARIABLE_KEY)
        return place

    def open(self, place: Place) -> Flattened | None:
        if id(place.value) not in self._opened:
            try:
                self._opened[id(place.value)] = self.flatteners.flatten(place.value)
            except UnsortableKeysError:
                raise unsortable_error(place.path, place.value, self.flatteners) from None
        return self._opened[id(place.value)]

    def _search(
        self, parts: Sequence[Key], is_name: bool, may_index: bool
    ) -> tuple[list[Place], Place, int]:
        """The places that `parts` fit; and the furthest one on the way, with the parts it took."""
        found, furthest = [], (self._root, 0)
        pending = [furthest]
        while pending:
            place, used = pending.pop()
            if used == len(parts):
                found.append(place)
                continue
            if used > furthest[1]:
                furthest = place, used
            steps = self._index(place.value, parts, used, is_name) if may_index else None
            if steps is None:
                steps = self._scan(place, parts, used, is_name)
            for key, child, stop in steps:
                pending.append((Place(child, place, key), stop))
        return found, *furthest

    def _index(
        self, node: Any, parts: Sequence[Key], used: int, is_name: bool
    ) -> list[_Step] | None:
        """The steps from a list, a tuple or a dict, unless that means naming each key."""
        cls, part = type(node), parts[used]
        if type(part) is not str and type(part) is not int:
            return None
        if cls is list or cls is tuple:
            index = int(part) if _POSITION.fullmatch(str(part)) else -1
            return [(index, node[index], used + 1)] if 0 <= index < len(node) else []
        if cls is not dict and cls is not collections.OrderedDict:
            return None
        if type(part) is str and not is_name:
            return [(part, node[part], used + 1)] if part in node else None
        if is_name and len(node) <= _WIDE:
            try:
                if "." not in "".join(node):
                    return [(part, node[part], used + 1)] if part in node else []
            except TypeError:  # not all are strings
                return None
        if id(node) not in self._key_types:
            self._key_types[id(node)] = _key_type(node)
        if self._key_types[id(node)] is int and _POSITION.fullmatch(str(part)):
            return [(int(part), node[int(part)], used + 1)] if int(part) in node else []
        if self._key_types[id(node)] is not str or not is_name:
            return None
        names = enumerate(itertools.accumulate(parts[used:], "{}.{}".format), used + 1)
        return [(name, node[name], stop) for stop, name in names if name in node]

    def _scan(self, place: Place, parts: Sequence[Key], used: int, is_name: bool) -> list[_Step]:
        if (opened := self.open(place)) is None:
            return []
        (nodedef, children), (names, longest) = opened, self._names_in(place)
        if not is_name:
            indices = names.get(str(parts[used]), [])
            indices = [index for index in indices if nodedef.keys[index] == parts[used]] or indices
            return [(nodedef.keys[index], children[index], used + 1) for index in indices]
        return [
            (nodedef.keys[index], children[index], stop)
            for stop in range(used + 1, min(used + longest, len(parts)) + 1)
            for index in names.get(".".join(parts[used:stop]), ())
        ]

    def _names_in(self, place: Place) -> tuple[dict[str, list[int]], int]:
        """Its children's indices by name, and the most segments that one of those names spans."""
        if id(place.value) not in self._names:
            names: dict[str, list[int]] = {}
            opened, longest = self.open(place), 1
            for index, name in enumerate(map(str, opened[0].keys if opened else ())):
                names.setdefault(name, []).append(index)
                if "." in name:
                    longest = max(longest, name.count(".") + 1)
            self._names[id(place.value)] = names, longest
        return self._names[id(place.value)]

    def _absent(self, parts: Sequence[Key], place: Place, used: int) -> Fault:
        key, where, opened = str(parts[used]), show_path(place.path), self.open(place)
        if opened is None:
            cause = f"{where} is a leaf, {show_leaf(place.value)}, with nothing beneath it."
        elif key in opened[0].static(place.value):
            cause = f"{key!r} is a static field of {where}, not a child."
            remedy = "Read it from node.static, or change it with the class's own constructor."
            return Fault(parts, cause, remedy)
        else:
            names = self._names_in(place)[0]
            listed = ", ".join(itertools.islice(names, 12)) + (", …" if len(names) > 12 else "")
            cause = f"{where} has no child {key!r}; it has {listed or 'none'}."
            cause += nearest(key, names) if len(self.faults) < MOST_HINTS else ""
        if "*" in key:
            return Fault(parts, cause, "A name is no pattern. For patterns, use select or update.")
        return Fault(parts, cause, "List the tree's names with to_flat(tree).")


def _key_type(node: dict[Key, object]) -> type | None:
    """`str` or `int`, if all its keys are. Only those can be looked up by their names."""
    try:  # A dict notes whether it has only strings, which CPython alone can ask in constant time.
        ctypes.pythonapi.PyArg_ValidateKeywordArguments(ctypes.py_object(node))
    except TypeError:
        return int if set(map(type, node)) == {int} else None
    return str


def _ambiguous(parts: Sequence[Key], found: list[Place]) -> Fault:
    paths = " and ".join(sorted(show_value(tuple(place.path), 200) for place in found))
    return Fault(parts, f"this name fits {paths}.", "Give the path as a tuple.")

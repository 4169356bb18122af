"""A tree opened all the way down, which is what every report starts from."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.nodes.shells import Shell
from treekit._core.nodes.statics import is_mutable
from treekit._core.nodes.treedefs import is_treedef
from treekit._core.nodes.walker import Node, Repeat, traverse
from treekit._core.paths import Path


@dataclasses.dataclass(frozen=True)
class Word:
    """Stands where there is no value, and prints as its text."""

    text: str

    def __repr__(self) -> str:
        return self.text


UNKNOWN = Word("*")
"""A treedef's leaf, which could be anything."""


@dataclasses.dataclass(frozen=True)
class Cycle:
    """Stands where a tree holds one of its own ancestors."""

    ancestor: Path


class Part:
    """A node and all beneath it. A leaf has no shell.

    A part doesn't know its parent: a cycle of references would keep the user's arrays alive until
    the next garbage collection.
    """

    __slots__ = ("children", "shell", "value")

    def __init__(self, value: Any, shell: Shell | None, children: Sequence[Part]) -> None:
        self.value, self.shell, self.children = value, shell, children

    @property
    def type(self) -> type:
        return type(self.value) if self.shell is None else self.shell.type

    @property
    def static(self) -> dict[str, Any]:
        return {} if self.shell is None else self.shell.static(self.value)

    def descend(self) -> Iterator[Part]:
        """This part and those beneath it, parents first."""
        pending = [self]
        while pending:
            part = pending.pop()
            yield part
            pending += reversed(part.children)

    def descend_with_paths(self) -> Iterator[tuple[tuple[Any, ...], Part]]:
        pending: list[tuple[tuple[Any, ...], Part]] = [((), self)]
        while pending:
            path, part = pending.pop()
            yield path, part
            if part.shell is not None:
                paths = [(*path, key) for key in part.shell.keys]
                pending += zip(reversed(paths), reversed(part.children))

    def leaf_count(self) -> int:
        return sum(part.shell is None for part in self.descend())


def take_apart(tree: Any, registry: str) -> Part:
    return assemble(traverse(tree, registry, allow_cycles=True), not is_treedef(tree))


def assemble(nodes: Iterable[Node], has_values: bool = True) -> Part:
    root: list[Part] = []
    children_of: dict[Any, list[Part]] = {None: root}
    for node in nodes:
        if node._shell is not None:
            children = children_of[node] = []
            part = Part(node.value, node._shell, children)
        elif type(node) is Repeat:
            part = Part(Cycle(node.ancestor.path), None, ())
        else:
            part = Part(node.value if has_values else UNKNOWN, None, ())
        children_of[node._parent].append(part)
    return root[0]


def is_ragged(value: object) -> bool:
    ragged = getattr(sys.modules.get("treekit.ragged"), "Ragged", None)
    return ragged is not None and isinstance(value, ragged)


def shared_records(root: Part) -> dict[Part, Path]:
    """Each mutable record that was met before, and where. JAX would make two of it."""
    first: dict[int, tuple[Any, ...]] = {}
    repeats: dict[Part, Path] = {}
    pending: list[tuple[tuple[Any, ...], Part]] = [((), root)]
    while pending:
        path, part = pending.pop()
        if part.shell is None:
            continue
        if part.shell.kind == "record" and part.value is not None:
            seen = first.setdefault(id(part.value), path)
            if seen is not path and is_mutable(part.value) and part.leaf_count():
                repeats[part] = Path(seen)
                continue
        below = zip(reversed(part.shell.keys), reversed(part.children))
        pending += [((*path, key), child) for key, child in below if child.children]
    return repeats


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own attributes. Functions, classes and modules count as having none."""
    if issubclass(type(value), (type, types.ModuleType, types.FunctionType)):
        return {}
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return state if type(state) is dict else {}


def own_state(value: Any) -> dict[str, Any]:
    """An instance's attributes and slots, less those that say that they are caches."""
    state: Any = object.__getstate__(value)
    slots = state[1] if type(state) is tuple else {}
    return {
        name: item
        for name, item in (attributes(value) | slots).items()
        if not _is_cache(type(value), name)
    }


def _is_cache(cls: type, name: str) -> bool:
    if name.startswith("_") and ("cache" in name or name == "_hash" or name.endswith("__")):
        return True
    return isinstance(getattr(cls, name, None), functools.cached_property)


def hides_arrays(value: Any) -> bool:
    """Whether a look a little way into an object's attributes finds an array."""
    pending = list(attributes(value).values())
    for item in pending:
        if issubclass(type(item), (np.ndarray, jax.Array)):
            return True
        if len(pending) < 200:
            inside = item if type(item) is dict else attributes(item)
            pending += item[:20] if type(item) in (list, tuple) else list(inside.values())[:20]
    return False


def has_unsortable_keys(part: Part) -> bool:
    """Whether it is a dict that JAX would sort, and can't."""
    if part.type not in (dict, collections.defaultdict):
        return False
    try:
        sorted(part.value)
    except TypeError:
        return True
    return False

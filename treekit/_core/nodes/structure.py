"""A tree taken apart once, so that trees like it can be taken apart and rebuilt many times."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from treekit._core.errors import name_clash, raise_faults
from treekit._core.nodes.pickling import ByName
from treekit._core.nodes.registries import Openers, UnsortableKeysError
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.shortcuts import Shortcut, has_shortcut
from treekit._core.nodes.statics import snapshot
from treekit._core.nodes.walker import MAX_DEPTH, walk_values
from treekit._core.paths import Path


class Structure:
    """treekit's treedef: every registry's nodes, with their keys and no leaf.

    Each node has a numbered slot; the root's is 0. `branches` lists the inner nodes, parents
    first, as `(shell, slot, start, stop)`, where `start:stop` are the children's slots.
    `leaf_slots` lists the leaves, in the registry's order.
    """

    def __init__(
        self, branches: list[tuple[Shell, int, int, int]], leaf_slots: list[int], registry: str
    ) -> None:
        self.branches = branches
        self.leaf_slots = leaf_slots
        self.registry = registry
        self.slot_count = len(branches) + len(leaf_slots)
        self.statics: dict[int, dict[str, Any]] = {}
        """Static fields by name, for each slot that has some. Only `plan` fills it."""
        self.mutable_slots: set[int] = set()
        """Slots whose static data is copied for each new tree, so that none can change ours."""
        self._uses = 0
        self._shortcut: Shortcut | None = None

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if len(leaves) != len(self.leaf_slots):
            raise ValueError(f"Expected {len(self.leaf_slots)} leaves, got {len(leaves)}.")
        if self._shortcut is not None:
            return self._shortcut.unflatten(leaves)
        self._count_use()
        return self._close_all(leaves)

    def _count_use(self) -> None:
        """A shortcut takes a few calls' time to make, so a structure used once has none."""
        self._uses += 1
        if self._uses == 8 and has_shortcut(shell for shell, _, _, _ in self.branches):
            shortcut = Shortcut(self._close_all(range(len(self.leaf_slots))))
            self._shortcut = shortcut if shortcut.is_in_order else None

    def _close_all(self, leaves: Sequence[Any]) -> Any:
        values = self.by_slot(leaves)
        mutable = self.mutable_slots
        for shell, slot, start, stop in reversed(self.branches):
            if slot in mutable:
                shell = shell.with_data(snapshot(shell.data))
            values[slot] = shell.close(values[start:stop])
        return values[0]

    def by_slot(self, leaves: Sequence[Any]) -> list[Any]:
        """A value for each slot: the leaves in theirs, and None in the others."""
        values: list[Any] = [None] * self.slot_count
        for slot, leaf in zip(self.leaf_slots, leaves):
            values[slot] = leaf
        return values

    def split(self, tree: Any) -> Sequence[Any] | None:
        """What `tree` has in the leaves' places, if all its inner nodes are exactly these."""
        if self._shortcut is None:
            self._count_use()
        elif (leaves := self._shortcut.split(tree)) is not None:
            return leaves
        values = [tree]
        for shell, slot, _, _ in self.branches:
            children = shell.split(values[slot])
            if children is None:
                return None
            values += children
        return self.pick_leaves(values)

    @functools.cached_property
    def pick_leaves(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        return picker(self.leaf_slots)

    @functools.cached_property
    def slot_paths(self) -> list[Path]:
        paths = [Path()]
        for shell, slot, _, _ in self.branches:
            parent = paths[slot]
            paths += [Path((*parent, key)) for key in shell.keys]
        return paths

    @functools.cached_property
    def paths(self) -> Sequence[Path]:
        """Each leaf's path."""
        return self.pick_leaves(self.slot_paths)

    @functools.cached_property
    def short_paths(self) -> Sequence[Path]:
        """Each leaf's path, less the `value` that an NNX variable or its like adds."""
        paths = list(self.slot_paths)
        for shell, slot, start, _ in self.branches:
            if slot and shell.wraps_value:
                paths[start] = self.slot_paths[slot]
        return self.pick_leaves(paths)

    def names(self, sep: str = ".") -> Sequence[str]:
        """Each leaf's name. Two leaves with one name are an error."""
        slot_names = [""]
        for shell, slot, _, _ in self.branches:
            prefix = slot_names[slot] + sep if slot else ""
            slot_names += [prefix + str(key) for key in shell.keys]
        names = self.pick_leaves(slot_names)
        if len(set(names)) < len(names):
            first: dict[str, Path] = {}
            raise_faults(
                [
                    name_clash(path, tuple(first[name]), tuple(path), name)
                    for name, path in zip(names, self.paths)
                    if first.setdefault(name, path) is not path
                ]
            )
        return names

    def equals(self, other: Structure) -> bool:
        return self is other or (
            self.leaf_slots == other.leaf_slots
            and len(self.branches) == len(other.branches)
            and all(
                a[1] == b[1] and a[0].equals(b[0]) for a, b in zip(self.branches, other.branches)
            )
        )

    def digest(self) -> int:
        """A hash that agrees with `equals`."""
        return hash(tuple((shell.type, shell.keys) for shell, _, _, _ in self.branches))

    def __getstate__(self) -> dict[str, Any]:
        cached = ("pick_leaves", "slot_paths", "paths", "short_paths")
        state = {name: value for name, value in vars(self).items() if name not in cached}
        state["statics"] = {
            slot: {name: ByName.wrap(value) for name, value in fields.items()}
            for slot, fields in self.statics.items()
        }
        return state | {"_uses": 0, "_shortcut": None}


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, except that it gives a sequence for one index or none."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def flatten(tree: Any, registry: str = "auto") -> tuple[list[Any], Structure]:
    """The leaves, and a structure for use within this call. To keep one, use `plan`."""
    values, structure = _take_apart(tree, registry)
    return [values[slot] for slot in structure.leaf_slots], structure


def plan(tree: Any, registry: str = "auto") -> tuple[list[Any], Structure]:
    """`flatten`, with a structure that knows its static fields and outlasts their mutation."""
    values, structure = _take_apart(tree, registry)
    planned: dict[Shell, tuple[Shell, dict[str, Any]]] = {}
    for index, (shell, slot, start, stop) in enumerate(structure.branches):
        if shell.type is dict or shell.data is None:
            continue
        if shell not in planned:
            data = snapshot(shell.data)
            kept = shell if data is shell.data else shell.with_data(data)
            planned[shell] = kept, snapshot(shell.static(values[slot]))
        kept, static = planned[shell]
        if static:
            structure.statics[slot] = static
        if kept is not shell:
            structure.branches[index] = (kept, slot, start, stop)
            structure.mutable_slots.add(slot)
    return [values[slot] for slot in structure.leaf_slots], structure


def _take_apart(tree: Any, registry: str) -> tuple[list[Any], Structure]:
    openers = Openers(registry)
    known = openers.known
    values = [tree]
    branches = []
    leaf_slots = []
    ancestors: dict[int, Any] = {}  # id -> the slots that follow that ancestor
    slots = iter((0,))
    while True:
        for slot in slots:
            value = values[slot]
            try:
                opener = known[type(value)]
            except KeyError:
                opener = openers.learn(value)
            if opener is None:
                leaf_slots.append(slot)
                continue
            try:
                shell, children = opener(value)
            except UnsortableKeysError:
                _explain(tree, openers)
            start = len(values)
            values += children
            branches.append((shell, slot, start, len(values)))
            if children:
                if id(value) in ancestors or len(ancestors) >= MAX_DEPTH:
                    _explain(tree, openers)
                ancestors[id(value)] = slots
                slots = iter(range(start, len(values)))
                break
        else:
            if not ancestors:
                return values, Structure(branches, leaf_slots, registry)
            _, slots = ancestors.popitem()


def _explain(tree: Any, openers: Openers) -> NoReturn:
    """The fast loops keep no paths. The walker meets the same fault, and names it."""
    for _ in walk_values(tree, openers):
        pass
    raise RuntimeError("The tree changed while treekit was reading it.")

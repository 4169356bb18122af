"""A tree taken apart once, so that trees like it can be taken apart and rebuilt many times."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from treekit._core import libraries
from treekit._core.compat import is_tracer
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, LossNotice, name_clash, raise_faults
from treekit._core.nodes.registries import Openers, Registry, UnsortableKeysError, as_registry
from treekit._core.nodes.shells import BUILTIN_TYPES, Shell
from treekit._core.nodes.statics import is_mutable, same_static, snapshot, static_contents
from treekit._core.nodes.unrolled import Branch, unrolled_split, unrolled_unflatten
from treekit._core.nodes.walker import MAX_DEPTH, walk_values
from treekit._core.objects import attributes, holds_arrays
from treekit._core.paths import Keys, Path, show_path

Purpose = Literal["rebuild", "export"]
"""A tree that is rebuilt keeps its static data, but not its ties. An export has only its leaves."""


def spare_attributes(shell: Shell, node: object, children: Sequence[object]) -> dict[str, Any]:
    """The attributes of a node that are neither its children nor its static data."""
    if not shell.may_drop_attributes or libraries.has_library_state(shell.type):
        return {}
    if not (found := attributes(node)):
        return {}
    kept = {*map(id, children), *map(id, static_contents(shell.data))}
    names = set(map(str, shell.keys))
    return {
        name: value
        for name, value in found.items()
        if name not in names and id(value) not in kept and not _only_lists(value, kept)
    }


def _only_lists(value: object, kept: set[int]) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, (dict, list, tuple)) and kept.issuperset(map(id, items))  # type: ignore[call-overload]


def dropped_attributes(shell: Shell, node: object, children: Sequence[object]) -> dict[str, Any]:
    """The attributes that the node would lack, or have otherwise, once it was rebuilt."""
    spare = spare_attributes(shell, node, children)
    if shell.registry == "python":  # a mapping lays its items out anew, and may shadow some
        own = set(map(id, children))
        return {name: item for name, item in spare.items() if holds_arrays(item, besides=own)}
    spare = {
        name: value
        for name, value in spare.items()
        if not is_tracer(value) and (not name.startswith("_") or holds_arrays(value))
    }
    if not spare:
        return spare
    try:
        twin = attributes(shell.close(children))
    except Exception:  # an export never rebuilds, so a class that can't be is not yet a fault
        return {name: value for name, value in spare.items() if holds_arrays(value)}
    return {
        name: value
        for name, value in spare.items()
        if name not in twin or not (is_tracer(twin[name]) or same_static(value, twin[name]))
    }


def dropped_notices(
    path: Keys, shell: Shell, node: object, children: Sequence[object]
) -> Iterator[LossNotice]:
    for name in dropped_attributes(shell, node, children):
        cause = f"this {shell.type.__name__} doesn't flatten this attribute, so it is dropped."
        yield LossNotice((*path, name), cause, "Make it a field, or a child of its class.")


def static_notices(path: Keys, shell: Shell, node: object) -> Iterator[LossNotice]:
    if has_static_arrays(shell):
        fields = shell.static(node).items()
        names = [name for name, value in fields if holds_arrays(value, in_functions=False)]
        for where in [(*path, name) for name in names] or [tuple(path)]:
            cause = "this holds an array, but is static data and not a leaf, so it is left out."
            yield LossNotice(where, cause, "Make it an ordinary field.")


def has_static_arrays(shell: Shell) -> bool:
    return shell.type is not dict and holds_arrays(shell.data, in_functions=False)


def can_be_tied(shell: Shell, node: object) -> bool:
    """Whether two of this node would behave otherwise than one, as two `nnx.Param`s do."""
    return shell.kind == "record" and is_mutable(node)


def tie_notice(path: Keys, first: Keys) -> LossNotice:
    cause = f"{show_path(first)} and {show_path(path)} are one object, and come back untied."
    return LossNotice(path, cause, "Tie them again afterwards. With NNX, pass nnx.state(model).")


class Screen:
    """Passes over the nodes that surely lose nothing, at little cost, for the length of a call."""

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose
        self.cleared: set[Shell] = set()
        """Shells whose every node loses nothing."""
        self._attribute_counts: dict[type, int] = {}

    def may_lose(self, shell: Shell, node: object, children: Sequence[object]) -> bool:
        """Whether the node has spare attributes or, in an export, static arrays."""
        if self._purpose == "export" and has_static_arrays(shell):
            return True
        count = len(getattr(node, "__dict__", ()))
        if shell.kind != "record" or self._attribute_counts.get(shell.type) != count:
            if spare_attributes(shell, node, children):
                return True
            self._attribute_counts[shell.type] = count
        if not shell.may_drop_attributes or (
            dataclasses.is_dataclass(node) and not is_mutable(node)
        ):
            self.cleared.add(shell)
        return False


T = TypeVar("T")
_USES_BEFORE_UNROLLING = 32  # about what unrolling costs
_MOST_SLOTS_TO_UNROLL = 20_000


class Structure:
    """treekit's treedef: every registry's nodes, with their keys and no leaf.

    Each node has a numbered slot; the root's is 0. `branches` lists the inner nodes, parents
    first, and `leaf_slots` the leaves, in the registry's order. Slots mean nothing outside this
    folder: features use `paths`, `nodes` and `fold`.
    """

    def __init__(
        self, branches: list[Branch], leaf_slots: list[int], registry: str | Registry
    ) -> None:
        self.branches, self.leaf_slots, self.registry = branches, leaf_slots, registry
        self.leaf_count = len(leaf_slots)
        self.slot_count = len(branches) + len(leaf_slots)
        self.statics: dict[int, dict[str, Any]] = {}
        """Static fields by name, for each slot that has some. Only `capture` fills it."""
        self.mutable_slots: set[int] = set()
        """Slots whose static data is copied for each new tree, so that none can change ours."""
        self.watched_slots: set[int] = set()
        """Slots whose nodes have attributes that a later tree might lose."""
        self._splits = self._unflattens = 0
        self._split: Callable[[PyTree], Sequence[Any] | None] | None = None
        self._unflatten: Callable[[Sequence[object]], PyTree] | None = None

    def unflatten(self, leaves: Sequence[object]) -> PyTree:
        if self._unflatten is not None:
            return self._unflatten(leaves)
        self._unflattens += 1
        if self._should_unroll(self._unflattens):
            self._unflatten = unrolled_unflatten(self.branches, self.leaf_slots, self._closer)
        values, mutable = self._by_slot(leaves), self.mutable_slots
        for shell, slot, start, stop in reversed(self.branches):
            close = self._closer(shell, slot) if slot in mutable else shell.close
            values[slot] = close(values[start:stop])
        return values[0]

    def split(self, tree: PyTree) -> Sequence[Any] | None:
        """What `tree` has in the leaves' places, if all its inner nodes are exactly these."""
        if self._split is not None:
            try:
                return self._split(tree)
            except KeyError:
                return None
        self._splits += 1
        if self._should_unroll(self._splits) and not self.watched_slots:
            self._split = unrolled_split(self.branches, self.leaf_slots)
        values = [tree]
        for shell, slot, _, _ in self.branches:
            children = shell.split(values[slot])
            if children is None:
                return None
            values += children
            if slot in self.watched_slots:
                path = self.slot_paths[slot]
                raise_faults(list(dropped_notices(path, shell, values[slot], children)))
        return self.pick_leaves(values)

    def fold(self, leaves: Sequence[T], build: Callable[[Path, Shell, list[T]], T]) -> T:
        """Build something of the tree's shape from the bottom up, given a value for each leaf."""
        values = self._by_slot(leaves)
        for shell, slot, start, stop in reversed(self.branches):
            values[slot] = build(self.slot_paths[slot], shell, values[start:stop])
        return values[0]  # type: ignore[no-any-return]

    def nodes(self) -> Iterator[tuple[Path, Shell]]:
        """The inner nodes, parents first."""
        return ((self.slot_paths[slot], shell) for shell, slot, _, _ in self.branches)

    def _should_unroll(self, uses: int) -> bool:
        return uses >= _USES_BEFORE_UNROLLING and self.slot_count <= _MOST_SLOTS_TO_UNROLL

    def _closer(self, shell: Shell, slot: int) -> Callable[[Sequence[object]], PyTree]:
        if slot not in self.mutable_slots:
            return shell.close
        return lambda children: shell.with_data(snapshot(shell.data)).close(children)

    def _by_slot(self, leaves: Sequence[object]) -> list[Any]:
        values: list[Any] = [None] * self.slot_count
        for slot, leaf in zip(self.leaf_slots, leaves, strict=True):
            values[slot] = leaf
        return values

    @functools.cached_property
    def pick_leaves(self) -> Callable[[Sequence[T]], Sequence[T]]:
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

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Version 1 of a pickled `Layout` or `Codec` holds a structure as it then was."""
        registry = as_registry(state["registry"])._replace(sees_originals=False)
        Structure.__init__(self, state["branches"], state["leaf_slots"], registry)
        self.statics, self.mutable_slots = state["statics"], state["mutable_slots"]
        self.watched_slots = state.get("watched_slots", set())


def picker(indices: Sequence[int]) -> Callable[[Sequence[T]], Sequence[T]]:
    """`itemgetter`, except that it gives a sequence for one index or none."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def flatten(
    tree: PyTree, registry: str | Registry = "auto", purpose: Purpose | None = None
) -> tuple[list[Any], Structure]:
    """The leaves, and a structure for use within this call. To keep one, use `capture`.

    Given the `purpose`, it warns of what that would lose beyond the leaves.
    """
    values, structure = _take_apart(tree, registry)
    if purpose is not None:
        _warn_of_losses(structure, values, purpose)
    return [values[slot] for slot in structure.leaf_slots], structure


def capture(tree: PyTree, registry: str | Registry = "auto") -> tuple[list[Any], Structure]:
    """`flatten`, with a structure that knows its static fields and outlasts their mutation.

    It warns of what a rebuilt tree would lose. It takes a `StandIn` as JAX does.
    """
    values, structure = _take_apart(tree, as_registry(registry)._replace(sees_originals=False))
    _warn_of_losses(structure, values, "rebuild")
    captured: dict[Shell, tuple[Shell, dict[str, Any]]] = {}
    for index, (shell, slot, start, stop) in enumerate(structure.branches):
        if shell.type is dict or shell.data is None:
            continue
        if shell not in captured:
            data = snapshot(shell.data)
            kept = shell if data is shell.data else shell.with_data(data)
            captured[shell] = kept, snapshot(shell.static(values[slot]))
        kept, static = captured[shell]
        if static:
            structure.statics[slot] = static
        if kept is not shell:
            structure.branches[index] = (kept, slot, start, stop)
            structure.mutable_slots.add(slot)
    return [values[slot] for slot in structure.leaf_slots], structure


def _warn_of_losses(structure: Structure, values: list[Any], purpose: Purpose) -> None:
    screen = Screen(purpose)
    notices: list[Fault] = []
    tieable: dict[type, bool] = {}
    first_slots: dict[int, int] = {}
    repeated: set[int] = set()  # the slots beneath a tie, which need no word of their own
    for shell, slot, start, stop in structure.branches:
        if slot in repeated:
            repeated.update(range(start, stop))
            continue
        if shell.type in BUILTIN_TYPES:
            continue
        node = values[slot]
        if shell not in screen.cleared and screen.may_lose(shell, node, values[start:stop]):
            path = structure.slot_paths[slot]
            structure.watched_slots.add(slot)
            notices += dropped_notices(path, shell, node, values[start:stop])
            notices += static_notices(path, shell, node) if purpose == "export" else ()
        if shell.type not in tieable:
            tieable[shell.type] = purpose == "rebuild" and can_be_tied(shell, node)
        if tieable[shell.type]:
            first = first_slots.setdefault(id(node), slot)
            if first != slot and holds_arrays(
                values[start:stop], in_functions=False, or_specs=True
            ):
                paths = structure.slot_paths
                notices.append(tie_notice(paths[slot], paths[first]))
                repeated.update(range(start, stop))
    raise_faults(notices)


def _take_apart(tree: PyTree, registry: str | Registry) -> tuple[list[Any], Structure]:
    openers = Openers(registry)
    known = openers.known
    values = [tree]
    branches = []
    leaf_slots = []
    ancestors: dict[int, Iterator[int]] = {}  # id -> the slots that follow that ancestor
    slots: Iterator[int] = iter((0,))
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


def _explain(tree: PyTree, openers: Openers) -> NoReturn:
    """The fast loops keep no paths. The walker meets the same fault, and names it."""
    for _ in walk_values(tree, openers):
        pass
    raise RuntimeError("The tree changed while treekit was reading it.")

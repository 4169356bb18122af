"""A tree taken apart once, so that trees like it can be taken apart and rebuilt many times."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from treekit._core import libraries
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, name_clash, raise_faults
from treekit._core.nodes import ties
from treekit._core.nodes.attributes import (
    Attributes,
    AttributeScreen,
    arrays_and_counters,
    exported_statics,
    left_behind,
    may_export_statics,
    with_attributes,
)
from treekit._core.nodes.nodedefs import BUILTIN_TYPES, NodeDef
from treekit._core.nodes.registered import JaxDef
from treekit._core.nodes.registries import Flatteners, Registry, UnsortableKeysError
from treekit._core.nodes.statics import ABSENT, is_mutable, snapshot
from treekit._core.nodes.unrolled import (
    MOST_SLOTS,
    Branch,
    Split,
    unrolled_split,
    unrolled_unflatten,
)
from treekit._core.nodes.walker import MAX_DEPTH, walk_values
from treekit._core.objects import holds_arrays
from treekit._core.paths import Key, Path

Purpose = Literal["rebuild", "export"]
"""A tree that is rebuilt keeps its attributes and ties. An export has only its leaves."""

T = TypeVar("T")
_USES_BEFORE_UNROLLING = 32  # about what unrolling costs


class Structure:
    """treekit's treedef: every registry's nodes, with their keys and no leaf.

    Each node has a numbered slot; the root's is 0. `branches` lists the inner nodes, parents
    first, and `leaf_slots` the leaves, in the registry's order. Slots mean nothing outside
    `_core`: features use `paths`, `nodes` and `fold`.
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
        self.ties: ties.Ties | None = None
        # `capture` leaves these two empty, so as to hold none of the user's arrays.
        self.values: list[Any] = []
        self._attributes: dict[int, Attributes] = {}
        self._splits = self._unflattens = 0
        self._split: Split | None = None
        self._unflatten: Callable[[Sequence[object]], PyTree] | None = None

    def unflatten(self, leaves: Sequence[object]) -> PyTree:
        if self._unflatten is not None:
            return self._unflatten(leaves)
        if self.ties is not None:
            return self.graft(leaves, {})
        self._unflattens += 1
        if self._should_unroll(self._unflattens):
            self._unflatten = unrolled_unflatten(
                self.branches, self.leaf_slots, self.mutable_slots, self._unflattener
            )
        values, mutable = self._by_slot(leaves), self.mutable_slots
        for nodedef, slot, start, stop in reversed(self.branches):
            close = self._unflattener(nodedef, slot) if slot in mutable else nodedef.unflatten
            values[slot] = close(values[start:stop])
        return values[0]

    def graft(self, leaves: Sequence[object], subtrees: Mapping[Path, PyTree]) -> PyTree:
        """`unflatten`, with `subtrees` in the place of some inner nodes."""
        if not subtrees and self.ties is None:
            return self.unflatten(leaves)
        leaves, paths = self.join_ties(leaves), self.slot_paths
        shared: dict[int, int] = {}
        if self.ties is not None:
            subtrees, shared = ties.share(self.ties, leaves, subtrees, paths)
        values, built = self._by_slot(leaves), dict[int, PyTree]()
        for nodedef, slot, start, stop in reversed(self.branches):
            group = shared.get(slot, slot)
            if subtrees and paths[slot] in subtrees:
                built[group] = subtrees[paths[slot]]
            elif group not in built:
                built[group] = self._unflattener(nodedef, slot)(values[start:stop])
            values[slot] = built[group]
        return values[0]

    def split(self, tree: PyTree) -> Sequence[Any] | None:
        """What `tree` has in the leaves' places, if all its inner nodes are exactly these."""
        if self._split is not None:
            return self._split(tree)
        self._splits += 1
        if self._should_unroll(self._splits) and not self.repeats:
            self._split = unrolled_split(self.branches, self.leaf_slots)
        values = [tree]
        for nodedef, slot, _, _ in self.branches:
            children = nodedef.split(values[slot])
            if children is None:
                return None
            values += children
        return self.join_ties(self.pick_leaves(values))

    def split_all(self, trees: Sequence[PyTree]) -> list[Sequence[Any] | None]:
        self._splits += len(trees)
        return [*map(self.split, trees[:1]), *map(self._split or self.split, trees[1:])]

    def unflatten_all(self, rows: Iterable[Sequence[object]], count: int) -> list[PyTree]:
        if self._unflatten is not None:
            return list(map(self._unflatten, rows))
        self._unflattens += count
        return list(map(self.unflatten, rows))

    @property
    def repeats(self) -> Mapping[int, int]:
        """For each leaf of a tied variable, past its first place, the index of the leaf there."""
        return {} if self.ties is None else self.ties.repeats

    def join_ties(self, leaves: Sequence[T]) -> Sequence[T]:
        """`leaves` with one value for each tied variable. `ABSENT` and None take the other's."""
        return ties.join(leaves, self.repeats, self.paths) if self.repeats else leaves

    def with_ties(self, indices: Iterable[int]) -> set[int]:
        """These leaves' indices, and those of the leaves that they are tied to."""
        firsts = {self.repeats.get(index, index) for index in indices}
        return firsts | {index for index, first in self.repeats.items() if first in firsts}

    def updated(self, leaves: Sequence[object], new: Mapping[int, object]) -> list[object]:
        """`leaves` for `unflatten`, with `new` ones by index. A tied leaf follows its like."""
        updated = list(leaves)
        for index in self.with_ties(new) if self.repeats else new:
            updated[index] = new.get(index, ABSENT)
        return updated

    def by_position(self) -> Structure | None:
        """The structure with the names that 0.2.0 gave it, if any of those differ."""
        branches = [(nodedef.by_position(), *slots) for nodedef, *slots in self.branches]
        if all(old[0] is new[0] for old, new in zip(branches, self.branches)):
            return None
        return Structure(branches, self.leaf_slots, self.registry)  # type: ignore[arg-type]

    def fold(self, leaves: Sequence[T], build: Callable[[Path, NodeDef, list[T]], T]) -> T:
        """Build something of the tree's shape from the bottom up, given a value for each leaf."""
        values = self._by_slot(leaves)
        for nodedef, slot, start, stop in reversed(self.branches):
            values[slot] = build(self.slot_paths[slot], nodedef, values[start:stop])
        return values[0]  # type: ignore[no-any-return]

    def fold_without_paths(self, leaves: Sequence[T], build: Callable[[NodeDef, list[T]], T]) -> T:
        """Making the paths takes longer than most folds do."""
        values = self._by_slot(leaves)
        for nodedef, slot, start, stop in reversed(self.branches):
            values[slot] = build(nodedef, values[start:stop])
        return values[0]  # type: ignore[no-any-return]

    def nodes(self) -> Iterator[tuple[Path, NodeDef]]:
        """The inner nodes, parents first."""
        return ((self.slot_paths[slot], nodedef) for nodedef, slot, _, _ in self.branches)

    def custom_nodes(self) -> Iterator[tuple[Path, NodeDef, object, Attributes | None]]:
        """After `flatten`, each node that is no builtin container, with its other attributes."""
        for nodedef, slot, _, _ in self.branches:
            if nodedef.type not in BUILTIN_TYPES:
                yield self.slot_paths[slot], nodedef, self.values[slot], self._attributes.get(slot)

    @functools.cached_property
    def exported_statics(self) -> dict[Path, dict[str, Any]]:
        """The nodes' static arrays and counters. An export has these beside the leaves."""
        found, by_nodedef = {}, {}
        for nodedef, slot, _, _ in self.branches:
            if not may_export_statics(nodedef):
                continue
            if nodedef not in by_nodedef:
                by_nodedef[nodedef] = (
                    exported_statics(nodedef, self.values[slot])
                    if self.values
                    else arrays_and_counters(nodedef, self.statics.get(slot, {}))
                )
            if by_nodedef[nodedef]:
                found[self.slot_paths[slot]] = by_nodedef[nodedef]
        return found

    def _should_unroll(self, uses: int) -> bool:
        return uses >= _USES_BEFORE_UNROLLING and self.slot_count <= MOST_SLOTS

    def _unflattener(self, nodedef: NodeDef, slot: int) -> Callable[[Sequence[object]], PyTree]:
        if slot not in self.mutable_slots:
            return nodedef.unflatten
        return lambda children: nodedef.with_data(snapshot(nodedef.data)).unflatten(children)

    def _by_slot(self, leaves: Sequence[object]) -> list[Any]:
        values: list[Any] = [None] * self.slot_count
        for slot, leaf in zip(self.leaf_slots, leaves, strict=True):
            values[slot] = leaf
        return values

    def nodedefs(self) -> Iterator[NodeDef]:
        """`nodes` without the paths."""
        return map(operator.itemgetter(0), self.branches)

    @functools.cached_property
    def classes(self) -> set[type]:
        """Of the inner nodes."""
        return {nodedef.type for nodedef, _, _, _ in self.branches}

    @functools.cached_property
    def pick_leaves(self) -> Callable[[Sequence[T]], Sequence[T]]:
        return picker(self.leaf_slots)

    def key_tuples(self) -> list[tuple[Key, ...]]:
        """Each slot's path as a plain tuple, which is far cheaper to make and to keep."""
        paths: list[tuple[Key, ...]] = [()]
        for nodedef, slot, _, _ in self.branches:
            parent = paths[slot]
            for key in nodedef.keys:
                paths.append(parent + (key,))  # noqa: RUF005 - twice as quick
        return paths

    def leaf_indices(self, paths: Iterable[Path]) -> Iterator[int | None]:
        """The index of the leaf at each of these paths, or None where an inner node is."""
        branches = {branch[1]: branch for branch in self.branches}
        indices = dict(zip(self.leaf_slots, itertools.count()))
        below: dict[int, dict[Key, int]] = {}
        for path in paths:
            slot = 0
            for key in path:
                if slot not in below:
                    nodedef, _, start, stop = branches[slot]
                    below[slot] = dict(zip(nodedef.keys, range(start, stop)))
                slot = below[slot][key]
            yield indices.get(slot)

    @functools.cached_property
    def slot_paths(self) -> list[Path]:
        return list(map(Path, self.key_tuples()))

    @functools.cached_property
    def paths(self) -> Sequence[Path]:
        """Each leaf's path."""
        return tuple(map(Path, map(self.key_tuples().__getitem__, self.leaf_slots)))

    @functools.cached_property
    def short_paths(self) -> Sequence[Path]:
        """Each leaf's path, less the `value` that an NNX variable or its like adds."""
        paths = list(self.slot_paths)
        for nodedef, slot, start, _ in self.branches:
            if slot and nodedef.wraps_value:
                paths[start] = self.slot_paths[slot]
        return self.pick_leaves(paths)

    def names(self, sep: str = ".") -> Sequence[str]:
        """Each leaf's name. Two leaves with one name are an error."""
        slot_names = [""]
        for nodedef, slot, _, _ in self.branches:
            prefix = slot_names[slot] + sep if slot else ""
            for key in nodedef.keys:
                slot_names.append(prefix + str(key))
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
            and self.ties == other.ties
            and len(self.branches) == len(other.branches)
            and all(
                a[1] == b[1] and a[0].equals(b[0]) for a, b in zip(self.branches, other.branches)
            )
        )

    def digest(self) -> int:
        """A hash that agrees with `equals`."""
        return hash(tuple((nodedef.type, nodedef.keys) for nodedef, _, _, _ in self.branches))


def picker(indices: Sequence[int]) -> Callable[[Sequence[T]], Sequence[T]]:
    """`itemgetter`, except that it gives a sequence for one index or none."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def flatten(
    tree: PyTree, registry: str | Registry = "auto", purpose: Purpose | None = None
) -> tuple[list[Any], Structure]:
    """The leaves, and a structure for use within this call. To keep one, use `capture`.

    Given the `purpose`, it sees to what the nodes have beyond their children.
    """
    values, structure = _take_apart(tree, registry)
    structure.values = values
    if purpose is not None:
        survey(structure)
    if purpose == "export":
        raise_faults(list(_left_behind(structure)))
    return [values[slot] for slot in structure.leaf_slots], structure


def capture(tree: PyTree, registry: str | Registry = "auto") -> tuple[list[Any], Structure]:
    """`flatten`, with a structure that knows its static fields and outlasts their mutation."""
    leaves, structure = flatten(tree, registry, "rebuild")
    values, structure.values, structure._attributes = structure.values, [], {}
    captured: dict[NodeDef, tuple[NodeDef, dict[str, Any], bool]] = {}
    for index, (nodedef, slot, start, stop) in enumerate(structure.branches):
        if nodedef.type in BUILTIN_TYPES:
            continue
        if nodedef not in captured:
            data = snapshot(own := nodedef.data)
            kept = nodedef if data is own else nodedef.with_data(data)
            if isinstance(nodedef, JaxDef) and _can_gain(values[slot]):
                kept = nodedef.with_data(data)  # other calls share the first
                kept.attribute_count = len(vars(values[slot]))
            static = {} if data is None else snapshot(nodedef.static(values[slot]))
            captured[nodedef] = kept, static, data is not own
        kept, static, is_copied = captured[nodedef]
        structure.branches[index] = (kept, slot, start, stop)
        if static:
            structure.statics[slot] = static
        if is_copied:
            structure.mutable_slots.add(slot)
    return leaves, structure


def _can_gain(node: object) -> bool:
    """Whether a later node of its class may have an attribute that this one lacks."""
    is_ours = not libraries.has_library_state(type(node))
    return is_ours and hasattr(node, "__dict__") and is_mutable(node)


def survey(structure: Structure) -> None:
    """After `flatten`, give it its ties, and nodedefs that see to their nodes' other attributes."""
    values, branches, screen = structure.values, structure.branches, AttributeScreen()
    can_be_tied: dict[type, bool] = {}
    mutables = []
    for index, (nodedef, slot, start, stop) in enumerate(branches):
        if (cls := nodedef.type) in BUILTIN_TYPES:
            continue
        node = values[slot]
        if cls not in can_be_tied:
            can_be_tied[cls] = ties.can_be_tied(nodedef, node)
        if can_be_tied[cls]:
            mutables.append(id(node))
        if nodedef not in screen.cleared and screen.may_have_any(nodedef, node, values[start:stop]):
            path = structure.slot_paths[slot]
            whole, attributes = with_attributes(nodedef, node, values[start:stop], path)
            branches[index] = (whole, slot, start, stop)
            if attributes is not None:
                structure._attributes[slot] = attributes
    if len(set(mutables)) < len(mutables):
        structure.ties = ties.find(branches, structure.leaf_slots, values)


def _left_behind(structure: Structure) -> Iterator[Fault]:
    """State; and arrays that may be state, where the node has no place for their names."""
    for path, nodedef, node, found in structure.custom_nodes() if structure._attributes else ():
        for name, value in found.carried.items() if found else ():
            is_unnamed = nodedef.kind != "record" and holds_arrays(value, in_functions=False)
            if is_unnamed or name in found.state:  # type: ignore[union-attr]
                yield left_behind((*path, name), node)


def _take_apart(tree: PyTree, registry: str | Registry) -> tuple[list[Any], Structure]:
    flatteners = Flatteners(registry)
    known = flatteners.known
    values = [tree]
    branches = []
    leaf_slots = []
    ancestors: dict[int, Iterator[int]] = {}  # id -> the slots that follow that ancestor
    slots: Iterator[int] = iter((0,))
    while True:
        for slot in slots:
            value = values[slot]
            try:
                flattener = known[type(value)]
            except KeyError:
                flattener = flatteners.learn(value)
            if flattener is None:
                leaf_slots.append(slot)
                continue
            try:
                nodedef, children = flattener(value)
            except UnsortableKeysError:
                _explain(tree, flatteners)
            start = len(values)
            values += children
            branches.append((nodedef, slot, start, len(values)))
            if children:
                if id(value) in ancestors or len(ancestors) >= MAX_DEPTH:
                    _explain(tree, flatteners)
                ancestors[id(value)] = slots
                slots = iter(range(start, len(values)))
                break
        else:
            if not ancestors:
                return values, Structure(branches, leaf_slots, registry)
            _, slots = ancestors.popitem()


def _explain(tree: PyTree, flatteners: Flatteners) -> NoReturn:
    """The fast loops keep no paths. The walker meets the same fault, and names it."""
    for _ in walk_values(tree, flatteners):
        pass
    raise RuntimeError("The tree changed while treekit was reading it.")

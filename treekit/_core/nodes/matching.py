"""Finding a structure's leaves in another tree by name, and saying all that doesn't fit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from treekit._core.dtypes import Array, PyTree, Shape
from treekit._core.errors import Fault, name_clash
from treekit._core.leaves import show_leaf
from treekit._core.libraries import VARIABLE_KEY
from treekit._core.nodes.attributes import WithAttributes, agree, left_behind, with_attributes
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import Flatteners
from treekit._core.nodes.statics import ABSENT as ABSENT
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure
from treekit._core.nodes.walker import walk_values
from treekit._core.paths import Key, Keys, Path, show_value

_POSITIONAL = ("sequence", "custom")
Strictness = Literal["names", "statics", "classes"]


def match(
    structure: Structure,
    tree: PyTree,
    strictness: Strictness = "names",
    reference: str = "`like`",
    *,
    subtrees: bool = False,
) -> tuple[Sequence[Any], list[Fault]]:
    """What `tree` has under each of the structure's leaf names, and the faults.

    A leaf that `tree` lacks is `ABSENT`, and no fault: see `missing_leaves`. With "statics", nodes
    of one class must have the same static data; with "classes" they must be of one class too.
    Both need a structure from `capture`. Messages call the structure's own tree `reference`.
    With `subtrees`, a node in a leaf's place is taken as it is.
    """
    return _Matcher(structure, strictness, reference).run(tree, subtrees)


def missing_leaves(
    paths: Iterable[Keys], leaves: Iterable[object], reference: str = "`like`"
) -> list[Fault]:
    """A fault for each leaf that `match` didn't find."""
    return [missing(path, reference) for path, leaf in zip(paths, leaves) if leaf is ABSENT]


def missing(path: Keys, reference: str = "`like`") -> Fault:
    return Fault(path, "missing.", f"Supply it, or take it out of {reference}.")


def unexpected(path: Keys, reference: str = "`like`") -> Fault:
    return Fault(
        path, f"unexpected: {reference} has no such leaf.", f"Remove it, or add it to {reference}."
    )


def changed(path: Keys, what: str, value: object, known: object, reference: str) -> Fault:
    now, before = ("unset" if item is ABSENT else show_value(item) for item in (value, known))
    return Fault(
        path,
        f"{what} is {now}, but {reference} has {before}.",
        "Only the leaves travel, so this would be lost. Keep it the same, or make it an array.",
    )


def other_constant(path: Keys, value: object, known: object) -> list[Fault]:
    """A fault, unless an array that was exported from a static field is the one that `like` has."""
    cause = "this is static data, and `like` has other values here."
    return [] if agree(value, known) else [Fault(path, cause, "Give `like` these, or remove it.")]


class _Matcher:
    def __init__(self, structure: Structure, strictness: Strictness, reference: str) -> None:
        self.structure, self.strictness, self.reference = structure, strictness, reference
        self.flatteners = Flatteners(structure.registry)
        # Other tools hand back containers that a stricter registry would take for leaves.
        self.any_container = Flatteners(
            self.flatteners.registry._replace(name=f"auto:{self.flatteners.namespace}")
        )
        self.values = [ABSENT] * structure.slot_count
        self.faults: list[Fault] = []

    def run(self, tree: PyTree, subtrees: bool) -> tuple[Sequence[Any], list[Fault]]:
        values = self.values
        values[0] = tree
        for nodedef, slot, start, _ in self.structure.branches:
            if values[slot] is not ABSENT:
                self._match_node(nodedef, slot, start, values[slot])
        leaves = self.structure.pick_leaves(values)
        one_of_each_type = dict(zip(map(type, leaves), leaves))
        if not subtrees and any(
            self.flatteners.flattener(leaf) for leaf in one_of_each_type.values()
        ):
            leaves = [self._as_leaf(*pair) for pair in zip(self.structure.leaf_slots, leaves)]
        return self.structure.join_ties(leaves), self.faults

    def _as_leaf(self, slot: int, value: object) -> object:
        opened = self.flatteners.flatten(value)
        if opened is None:
            return value
        is_variable = self.strictness == "names" and opened[0].keys == (VARIABLE_KEY,)
        if is_variable and self.flatteners.flattener(opened[1][0]) is None:
            return opened[1][0]
        if value is not None:
            self._unexpected(self._path(slot), value)
        return ABSENT

    def _match_node(self, nodedef: NodeDef, slot: int, start: int, node: object) -> None:
        same_class = type(node) is nodedef.type
        opened = (self.flatteners if same_class else self.any_container).flatten(node)
        if self.strictness == "classes" and not same_class:
            self.faults.append(
                Fault(
                    self._path(slot),
                    f"this is {show_leaf(node)}, but {self.reference} has "
                    + ("None." if nodedef.kind == "none" else f"a {nodedef.type.__name__}."),
                    "None is an empty container. Use an array throughout, with zeros for None."
                    if node is None or nodedef.kind == "none"
                    else "It would come back as that class. Use the same classes throughout.",
                )
            )
            if opened is None:
                return
        if opened is None:
            if nodedef.wraps_value:
                self.values[start] = node
            else:
                self._unexpected(self._path(slot), node)
            return
        other, children = opened
        if nodedef.kind in _POSITIONAL:
            other = other.by_position()
        elif other.kind in _POSITIONAL:
            nodedef = nodedef.by_position()
        if same_class and self.strictness != "names":
            if not (other.own_attributes() and same_static(nodedef.data, other.data)):
                other = with_attributes(other, node, children, self._path(slot))[0]
            self._compare_statics(nodedef, slot, other, node)
        if same_static(nodedef.keys, other.keys):
            self.values[start : start + len(children)] = children
            return
        if self.strictness == "names" and type(node) is dict and node.keys() == {*nodedef.keys}:
            # JSON gives a string enum's value, which equals it but is another name.
            self.values[start : start + len(children)] = [node[key] for key in nodedef.keys]
            return
        by_name = self._by_name(slot, other.keys)
        for name, index in self._by_name(slot, nodedef.keys).items():
            if name in by_name:
                self.values[start + index] = children[by_name.pop(name)]
        for name, index in by_name.items():
            path = self._path(slot)
            if name in (arrays := self.structure.exported_statics.get(path, {})):
                self.faults += other_constant((*path, name), children[index], arrays[name])
            else:
                self._unexpected((*path, other.keys[index]), children[index])

    def _by_name(self, slot: int, keys: Sequence[Key]) -> dict[str, int]:
        indices: dict[str, int] = {}
        for index, key in enumerate(keys):
            name = str(key)
            if indices.setdefault(name, index) != index:
                self.faults.append(name_clash(self._path(slot), keys[indices[name]], key, name))
        return indices

    def _compare_statics(self, nodedef: NodeDef, slot: int, other: NodeDef, node: object) -> None:
        if same_static(nodedef.data, other.data):
            return
        known, found = self.structure.statics.get(slot, {}), other.static(node)
        # A field that is a child on one side is reported as a leaf, not here.
        names = [name for name in known | found if name not in nodedef.keys + other.keys]
        pairs = {name: (found.get(name, ABSENT), known.get(name, ABSENT)) for name in names}
        state = dict(other.carried).keys() - known if isinstance(other, WithAttributes) else ()
        faults = [left_behind((*self._path(slot), name), node) for name in sorted(state)] or [
            changed((*self._path(slot), name), "this static field", *pair, self.reference)
            for name, pair in pairs.items()
            if not same_static(*pair)
        ]
        # With other keys the data differs anyway, since it often holds them.
        if not faults and same_static(nodedef.keys, other.keys):
            what = f"the static data of this {nodedef.type.__name__}"
            faults = [changed(self._path(slot), what, other.data, nodedef.data, self.reference)]
        self.faults += faults

    def _unexpected(self, path: Sequence[Key], subtree: PyTree) -> None:
        for node in walk_values(subtree, self.any_container):
            if node.is_leaf:
                self.faults.append(unexpected((*path, *node.path), self.reference))

    def _path(self, slot: int) -> Path:
        return self.structure.slot_paths[slot]


def shared_leading_axes(
    arrays: Sequence[Array | None], shapes: Sequence[Shape]
) -> tuple[Shape, list[int]]:
    """The axes that most `arrays` have before their `shapes`, and the indices of those that differ.

    A None among the arrays is passed over.
    """
    users: dict[Shape | None, list[int]] = {}
    for index, (array, shape) in enumerate(zip(arrays, shapes)):
        if array is not None:
            found = array.shape
            extra = len(found) - len(shape)
            fits = extra >= 0 and found[extra:] == shape
            users.setdefault(found[:extra] if fits else None, []).append(index)
    candidates = [axes for axes in users if axes is not None]
    leading = max(candidates, key=lambda axes: (len(users[axes]), -len(axes)), default=())
    users.pop(leading, None)
    return leading, sorted(index for indices in users.values() for index in indices)


def shape_fault(path: Keys, shape: Shape, known: Shape, leading: Shape, reference: str) -> Fault:
    others = f", and the other leaves lead with {leading}" if leading else ""
    return Fault(
        path,
        f"the shape is {shape}, but {reference} has {known}{others}.",
        "Give it that shape. Only leading axes that all leaves share may be added.",
    )

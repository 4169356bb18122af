"""Between a list of trees that differ in length and one tree of `Ragged` arrays."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.leaves import is_array, is_python_number, show_leaf
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure, plan
from treekit._core.paths import show_value
from treekit._core.stacking import leaf_columns
from treekit.ragged import _rows
from treekit.ragged._array import Ragged, Sizes, assemble
from treekit.ragged._values import adopt, numeric

T = TypeVar("T")


def pack(trees: Iterable[T], capacity: Sizes = None, *, registry: str = "auto") -> T:
    """One tree of `Ragged` arrays, with a row for each of `trees`.

    >>> episodes = [{"reward": np.ones(3), "won": True}, {"reward": np.ones(1), "won": False}]
    >>> batch = tk.ragged.pack(episodes)
    >>> batch["reward"], batch["won"].tolist()
    (Ragged(float32[2, None], lengths=[3, 1], capacity=8), [True, False])

    An array's first axis is its length, and each leaf has lengths of its own. Scalars are stacked
    into a dense vector. Classes, static fields, functions and strings must agree. `capacity` is as
    in `Ragged.from_rows`.
    """
    iterable = isinstance(trees, Iterable) or hasattr(trees, "__getitem__")
    if not iterable or isinstance(trees, Mapping | str | bytes) or hasattr(trees, "_fields"):
        raise tree_error(
            None,
            f"pack takes a list of trees, not one {type(trees).__name__}.",
            "For a single tree, write pack([tree]). For a dict of trees, pass trees.values().",
        )
    structure, columns = leaf_columns(trees, registry)
    view = _RaggedAsLeaves(structure)
    columns = list(zip(*map(view.leaves, zip(*columns))))
    packed, faults = [], []
    for path, column in zip(view.paths, columns):
        try:
            packed.append(_pack_column(column, capacity))
        except TreeError as error:
            cause, _, remedy = str(error).partition("\n  ")
            faults.append(Fault(path, cause, remedy))
    raise_faults(faults)
    return view.unflatten(packed)  # type: ignore[no-any-return]


def _pack_column(column: Sequence[Any], capacity: Sizes) -> Any:
    first = column[0]
    for number, leaf in enumerate(column):
        if _kind(leaf) != _kind(first) or (
            _kind(leaf) == "static" and not same_static(leaf, first)
        ):
            show = show_value if "static" in (_kind(leaf), _kind(first)) else show_leaf
            raise tree_error(
                None,
                f"tree 0 has {show(first)} here, and tree {number} has {show(leaf)}.",
                "Make it an array in every tree, a scalar in every tree, or the same in all.",
            )
    if _kind(first) == "row":
        return Ragged.from_rows(column, capacity)
    if _kind(first) == "scalar":
        scalars = [leaf if isinstance(leaf, jax.Array) else numeric(leaf) for leaf in column]
        return _rows.concatenate([_rows.readable(leaf)[None] for leaf in scalars], len(column))
    return first


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Ragged) or (is_array(leaf) and leaf.ndim):
        return "row"
    return "scalar" if is_array(leaf) or is_python_number(leaf) else "static"


def unpack(tree: T, *, registry: str = "auto") -> list[T]:
    """The inverse of `pack`: a tree for each row.

    >>> batch = tk.ragged.pack([{"reward": np.ones(3)}, {"reward": np.ones(1)}])
    >>> [episode["reward"].shape for episode in tk.ragged.unpack(batch)]
    [(3,), (1,)]

    A dense array gives each tree one entry of its first axis. Any other leaf goes into them all.
    """
    leaves, structure = plan(tree, registry)
    view = _RaggedAsLeaves(structure)
    leaves = view.leaves(leaves)
    counts = [len(leaf) for leaf in leaves if isinstance(leaf, Ragged)]
    counts = counts or [len(leaf) for leaf in leaves if _kind(leaf) == "row"]
    if not counts:
        raise tree_error(None, "the tree has no array with rows.", "Pass a tree that pack made.")
    raise_faults(
        [
            Fault(
                path,
                f"{show_leaf(leaf)} does not have the {counts[0]} rows of the first array.",
                "Give every array one row for each tree, or take it out before unpacking.",
            )
            for path, leaf in zip(view.paths, leaves)
            if (isinstance(leaf, Ragged) or is_array(leaf)) and leaf.shape[:1] != (counts[0],)
        ]
    )
    columns = [_unpack_leaf(leaf, counts[0]) for leaf in leaves]
    return [view.unflatten(row) for row in zip(*columns)]


def _unpack_leaf(leaf: Any, count: int) -> list[Any]:
    if isinstance(leaf, jax.Array):
        return [adopt(entry) for entry in _rows.readable(leaf)]
    return list(leaf) if _kind(leaf) == "row" else [leaf] * count


class _RaggedAsLeaves:
    """A structure in which each `Ragged` is one leaf, where JAX sees its values and offsets."""

    def __init__(self, structure: Structure) -> None:
        self._leaf_slots = structure.leaf_slots
        self._children = {
            slot: range(start, stop)
            for shell, slot, start, stop in structure.branches
            if shell.type is Ragged
        }
        inside = {slot for slots in self._children.values() for slot in slots}
        self._slots = [s for s in (*structure.leaf_slots, *self._children) if s not in inside]
        self.paths = [structure.slot_paths[slot] for slot in self._slots]
        outer = copy.copy(structure)
        outer.branches = [each for each in structure.branches if each[1] not in self._children]
        outer.leaf_slots = self._slots
        self.unflatten = outer.unflatten

    def leaves(self, all_leaves: Sequence[Any]) -> list[Any]:
        by_slot = dict(zip(self._leaf_slots, all_leaves))

        def at(slot: int) -> Any:
            return by_slot[slot] if slot in by_slot else assemble(map(at, self._children[slot]))

        return [at(slot) for slot in self._slots]

"""Trees that have a row for each episode: `pack`, `unpack` and `split`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax

from treekit._core.errors import Fault, TreeError, raise_faults, tree_error
from treekit._core.leaves import LeafType, classify, is_python_number, reading_fault, show_leaf
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.paths import Keys, show_value
from treekit._core.stacking import leaf_columns
from treekit.ragged import _rows, _split
from treekit.ragged._array import Ragged, close_array, close_ragged, open_array, open_row
from treekit.ragged._host import adopt
from treekit.ragged._offsets import Packed, Sizes
from treekit.ragged._values import read, readable, to_operand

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
        cause = f"pack takes a list of trees, not one {type(trees).__name__}."
        remedy = "For a single tree, write pack([tree]). For a dict of trees, pass trees.values()."
        raise tree_error(None, cause, remedy)
    structure, columns = leaf_columns(trees, Registry(registry, leaf_classes=(Ragged,)))
    packed, faults = [], []
    for path, column in zip(structure.paths, columns):
        try:
            packed.append(_pack_column(column, capacity, path))
        except TreeError as error:
            faults += [fault._replace(path=path) for fault in error.faults]
    raise_faults(faults)
    tree: T = structure.unflatten(packed)
    return tree


def _pack_column(column: Sequence[Any], capacity: Sizes, path: Keys) -> object:
    first = column[0]
    (role,) = _roles([first])
    # Leaves of one class that differ in rank are refused as they are joined.
    if len(set(map(id if role == "static" else type, column))) > 1:
        for number, (leaf, own) in enumerate(zip(column, _roles(column))):
            if own != role or (role == "static" and not same_static(leaf, first)):
                show = show_value if "static" in (role, own) else show_leaf
                raise tree_error(
                    None,
                    f"tree 0 has {show(first)} here, and tree {number} has {show(leaf)}.",
                    "Make it an array in every tree, a scalar in every tree, or the same in all.",
                )
    if role == "static":
        return first
    if role == "row":
        return close_ragged(_rows.from_rows(column, capacity, open_row, path))
    vector = _rows.numbers(column, path)
    pieces = [readable(read(leaf, path))[None] for leaf in column] if vector is None else [vector]
    return adopt(_rows.concatenate(pieces, len(column), len(column), path))


def _roles(leaves: Sequence[object]) -> list[Literal["row", "scalar", "static"]]:
    def role(leaf: object, found: LeafType) -> Literal["row", "scalar", "static"]:
        if isinstance(leaf, Ragged):
            return "row"
        if found.is_array or found.kind in ("number", "torch", "foreign"):
            return "row" if found.shape else "scalar"
        return "static"

    return [*map(role, leaves, classify(leaves))]


def unpack(tree: T, *, registry: str = "auto") -> list[T]:
    """The inverse of `pack`: a tree for each row.

    >>> batch = tk.ragged.pack([{"reward": np.ones(3)}, {"reward": np.ones(1)}])
    >>> [episode["reward"].shape for episode in tk.ragged.unpack(batch)]
    [(3,), (1,)]

    A dense array gives each tree one entry of its first axis. Any other leaf goes into them all.
    """
    leaves, structure, has_rows, count = _batch(tree, registry)
    columns = [_entries(x) if rows else [x] * count for x, rows in zip(leaves, has_rows)]
    return structure.unflatten_all(zip(*columns), count)


def split(
    tree: T, n: int, capacity: Sizes = None, *, return_index: bool = False, registry: str = "auto"
) -> T | tuple[T, jax.Array]:
    """A packed tree's rows in `n` parts of one shape, stacked: shard the first axis.

    >>> batch = tk.ragged.pack([{"reward": np.ones(n), "id": n} for n in (5, 1, 2, 3)])
    >>> parts, index = tk.ragged.split(batch, 2, return_index=True)
    >>> parts["id"].tolist(), parts["id"].reshape(-1)[index].tolist()
    ([[5, 1], [2, 3]], [5, 1, 2, 3])

    Two parts differ by at most one row's elements. If `n` does not divide the rows, some parts end
    in one more, which is empty, and zero in a dense array. `index` has each row's place among the
    rows of all parts. `capacity` is a part's. By default it is chosen as in `Ragged.from_rows`, and
    under `jit` it is the whole's.
    """
    leaves, structure, has_rows, _ = _batch(tree, registry)
    arrays = [
        open_array(leaf) if isinstance(leaf, Ragged) else Packed((), to_operand(leaf, path))
        for path, leaf in itertools.compress(zip(structure.paths, leaves), has_rows)
    ]
    stacked, index = _split.split(arrays, n, capacity)
    closed = map(close_array, stacked)
    parts: T = structure.unflatten([next(closed) if r else x for x, r in zip(leaves, has_rows)])
    return (parts, adopt(index)) if return_index else parts


def _batch(tree: object, registry: str) -> tuple[Sequence[Any], Structure, list[bool], int]:
    """The leaves and structure of a packed tree, which leaves have rows, and how many."""
    leaves, structure = flatten(tree, Registry(registry, leaf_classes=(Ragged,)), "rebuild")
    roles = _roles(leaves)
    counts = [len(leaf) for leaf in leaves if isinstance(leaf, Ragged)]
    counts = counts or [leaf.shape[0] for leaf, role in zip(leaves, roles) if role == "row"]
    if not counts:
        raise tree_error(None, "the tree has no array with rows.", "Pass a tree that pack made.")
    faults = []
    for path, leaf, role in zip(structure.paths, leaves, roles):
        if isinstance(leaf, jax.Array) and (fault := reading_fault(leaf, path)):
            faults.append(fault)
        elif role != "static" and not is_python_number(leaf) and leaf.shape[:1] != (counts[0],):
            cause = f"{show_leaf(leaf)} does not have the {counts[0]} rows of the first array."
            remedy = "Give every array one row for each tree, or take it out first."
            faults.append(Fault(path, cause, remedy))
    raise_faults(faults)
    return leaves, structure, [role == "row" for role in roles], counts[0]


def _entries(leaf: Any) -> list[Any]:
    if isinstance(leaf, jax.Array):
        return list(adopt(list(readable(leaf))))
    return leaf.to_rows() if isinstance(leaf, Ragged) else list(leaf)

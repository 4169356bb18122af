"""Reading and changing a tree's leaves, by path or by pattern."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, check_argument, error_of, raise_faults
from treekit._core.leaves import PLAIN_TYPES
from treekit._core.names import Finder, PathLike
from treekit._core.nodes.statics import ABSENT
from treekit._core.nodes.structure import Structure, flatten, survey
from treekit._core.objects import revealed
from treekit._core.paths import Path
from treekit._core.selection import Picked, Selector, first_to_pick, pick_in

T = TypeVar("T")


def get(tree: PyTree, path: PathLike, *, registry: str = "auto") -> Any:
    """The leaf or subtree at `path`, which is a dotted name or a tuple of keys.

    >>> tk.get({"layers": [{"w": 1.0}]}, "layers.0.w")
    1.0
    """
    finder = Finder(tree, registry)
    if (place := finder.find(path)) is None:
        raise error_of(finder.faults)
    value = finder.unwrap(place, path).value
    while type(value) not in PLAIN_TYPES and (place := place.parent):
        if hasattr(type(place.value), "unfuse"):
            return revealed(value)
    return value


def select(tree: PyTree, where: Selector, *, registry: str = "auto") -> dict[Path, Any]:
    """The leaves that `where` picks, by path.

    >>> tk.select({"a": {"w": 1, "b": 2}, "c": {"w": 3}}, "**.w")
    {Path(('a', 'w')): 1, Path(('c', 'w')): 3}

    `where` is a pattern, a path, a class, a function of a `Node`, or a list of those. Each picks
    every leaf beneath the nodes that it matches. A pattern that picks nothing is an error.
    """
    leaves, structure = flatten(tree, registry)
    picked = pick_in(structure, where)
    if leaves:
        raise_faults(picked.unmatched_faults("where", of_predicates=False))
    pairs = zip(structure.pick_leaves(structure.key_tuples()), leaves)
    return {Path(keys): leaf for keys, leaf in itertools.compress(pairs, picked.marks)}


def replace(tree: T, values: Mapping[Any, object], *, registry: str = "auto") -> T:
    """A new tree of the same classes, with `values[path]` at each path.

    >>> tk.replace({"layers": [1, 2]}, {"layers.1": 5})
    {'layers': [1, 5]}
    """
    check_argument("values", values, Mapping, "a dict from each path to its new value")
    finder = Finder(tree, registry)
    new: dict[Path, object] = {}
    for name, value in values.items():
        if (place := finder.find(name)) is None:
            continue
        if (inner := finder.unwrap(place, name)) is not place:
            opened = finder.flatteners.flatten(value)
            place = place if opened and opened[0].wraps_value else inner
        if (path := place.path) in new:
            finder.faults.append(Fault(path, "given twice.", "Give it one value."))
        new[path] = value
    lengths = set(map(len, new))
    inside = [path for path in new if any(path[:n] in new for n in lengths if n < len(path))]
    cause, remedy = "lies inside a subtree that is replaced too.", "Replace one or the other."
    raise_faults(finder.faults + [Fault(path, cause, remedy) for path in inside])
    leaves, structure = flatten(tree, registry, "rebuild")
    given, subtrees = {}, {}
    for (path, value), index in zip(new.items(), structure.leaf_indices(new)):
        if index is None:
            subtrees[path] = value
        else:
            given[index] = value
    return structure.graft(structure.updated(leaves, given), subtrees)  # type: ignore[no-any-return]


def update(tree: T, where: Selector, fn: Callable[[Any], object], *, registry: str = "auto") -> T:
    """A new tree with `fn(leaf)` in the place of each leaf that `where` picks.

    >>> tk.update({"dense": {"kernel": 2.0, "bias": 1.0}}, "**.kernel", lambda leaf: leaf * 10)
    {'dense': {'kernel': 20.0, 'bias': 1.0}}

    `where` is as in `select`, and it is an error if it picks nothing.
    """
    check_argument("fn", fn, Callable, "a function of a leaf, as in update(tree, where, fn)")
    leaves, structure = flatten(tree, registry)
    picked = _pick(structure, where).indices
    survey(structure)
    if repeats := structure.repeats:
        picked = sorted({repeats.get(index, index) for index in picked})
    new = {index: fn(leaves[index]) for index in picked}
    return structure.unflatten(structure.updated(leaves, new))  # type: ignore[no-any-return]


def mask(tree: PyTree, where: Selector, *, registry: str = "auto") -> PyTree:
    """A tree like `tree`, with True for each leaf that `where` picks, as `optax.masked` takes.

    >>> tk.mask({"dense": {"kernel": np.ones(2), "bias": np.ones(2)}}, "**.kernel")
    {'dense': {'kernel': True, 'bias': False}}

    `where` is as in `select`, and it is an error if it picks nothing.
    """
    structure = flatten(tree, registry)[1]
    return structure.unflatten(_pick(structure, where).marks)


def label(
    tree: PyTree,
    labels: Mapping[Any, Selector],
    default: object = ABSENT,
    *,
    registry: str = "auto",
) -> PyTree:
    """A tree like `tree`, with a label for each leaf, as `optax.multi_transform` takes.

    >>> params = {"dense": {"kernel": np.ones(2), "bias": np.ones(2)}}
    >>> tk.label(params, {"decay": "**.kernel"}, default="rest")
    {'dense': {'kernel': 'decay', 'bias': 'rest'}}

    A leaf gets the first label that picks it, or else `default`. A label that no leaf gets is an
    error, and so is a leaf without a label if there is no `default`.
    """
    check_argument("labels", labels, Mapping, 'a dict such as {"decay": "**.kernel"}')
    structure = flatten(tree, registry)[1]
    indices = range(structure.leaf_count)
    chosen = first_to_pick(structure, labels, indices, "label", default is not ABSENT)
    return structure.unflatten([chosen.get(index, default) for index in indices])


def _pick(structure: Structure, where: Selector) -> Picked:
    picked = pick_in(structure, where)
    raise_faults(picked.unmatched_faults("where"))
    return picked

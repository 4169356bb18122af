"""`stack` and `unstack`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import (
    fit_number,
    is_array,
    is_numpy,
    is_python_number,
    is_shaped,
    native_dtype,
    number_dtype,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import ABSENT, changed, match, missing
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure, flatten, plan
from treekit._core.paths import Path, show_value

T = TypeVar("T")
_FIRST = "the first tree"


def stack(trees: Iterable[T], axis: int = 0, *, registry: str = "auto") -> T:
    """One tree whose arrays and numbers have a new axis, along which they are each tree's.

    >>> tk.stack([{"x": np.zeros(2), "name": "a"}, {"x": np.ones(2), "name": "a"}])
    {'x': array([[0., 0.], [1., 1.]]), 'name': 'a'}

    Classes, static fields, shapes, dtypes, functions and strings must agree.
    """
    structure, columns = leaf_columns(trees, registry)
    leaves = [leaf for column in columns for leaf in column]
    numpy_tree = any(map(is_numpy, leaves)) and not any(isinstance(x, jax.Array) for x in leaves)
    faults: list[Fault] = []
    stacked = [
        _stack_column(path, column, axis, numpy_tree, faults)
        for path, column in zip(structure.paths, columns)
    ]
    raise_faults(faults)
    return structure.unflatten(stacked)  # type: ignore[no-any-return]


def leaf_columns(trees: Iterable[Any], registry: str) -> tuple[Structure, list[Sequence[Any]]]:
    """The structure that all `trees` share, and for each leaf what every tree has there."""
    trees = list(trees)
    if not trees:
        raise tree_error(None, "there are no trees, so no structure.", "Pass at least one tree.")
    first, structure = plan(trees[0], registry)
    leaf_types = set(map(type, first))
    rows: list[Sequence[Any]] = [first]
    for number, tree in enumerate(trees[1:], 1):
        row = structure.split(tree)
        if row is None or not leaf_types.issuperset(map(type, row)):
            row, faults = match(structure, tree, "classes", _FIRST)
            faults += [missing(p, _FIRST) for p, x in zip(structure.paths, row) if x is ABSENT]
            raise_faults([_in_tree(number, fault) for fault in faults])
        rows.append(row)
    return structure, list(zip(*rows))


def _in_tree(number: int, fault: Fault) -> Fault:
    return fault._replace(cause=f"in tree {number}, {fault.cause}")


def _stack_column(
    path: Path, column: Sequence[Any], axis: int, numpy_tree: bool, faults: list[Fault]
) -> Any:
    first = column[0]
    if not is_array(first) and not is_python_number(first):
        for number, leaf in enumerate(column):
            if not same_static(leaf, first):
                faults.append(_in_tree(number, changed(path, "this", leaf, first, _FIRST)))
                break
        return first

    example = next(filter(is_array, column), None)
    if example is None:
        widest = max(filter(is_python_number, column), key=_number_rank)
        shape, dtype = (), number_dtype(widest, wide=numpy_tree)
    else:
        shape, dtype = example.shape, native_dtype(example.dtype)
    if not -len(shape) - 1 <= axis <= len(shape):
        faults.append(_no_axis(path, first, axis))
        return None
    arrays: list[Any] = [
        fit_number(leaf, dtype) if is_python_number(leaf) else leaf for leaf in column
    ]
    for number, array in enumerate(arrays):
        if not is_array(array) or (array.shape, native_dtype(array.dtype)) != (shape, dtype):
            leaf = column[number]
            found = show_value(leaf) if is_python_number(leaf) else show_leaf(leaf)
            cause = f"{found} can't be stacked as {show_array(shape, dtype)}."
            remedy = (
                "Give it one shape and dtype in every tree. For varying lengths, see ragged.pack."
            )
            faults.append(_in_tree(number, Fault(path, cause, remedy)))
            return None
    if any(isinstance(leaf, jax.Array) for leaf in column):
        return jnp.stack(arrays, axis)
    if any(isinstance(leaf, np.ma.MaskedArray) for leaf in column):
        return np.ma.stack(arrays, axis)
    stacked = np.stack(arrays, axis)
    return jnp.asarray(stacked) if example is None and not numpy_tree else stacked


def _number_rank(number: complex) -> int:
    return "bifc".index(number_dtype(number).kind)


def unstack(tree: T, axis: int = 0, *, registry: str = "auto") -> list[T]:
    """The trees along `axis` of every array. Other leaves are the same in each.

    >>> tk.unstack({"x": np.arange(4).reshape(2, 2), "name": "a"})
    [{'x': array([0, 1]), 'name': 'a'}, {'x': array([2, 3]), 'name': 'a'}]
    """
    leaves, structure = flatten(tree, registry)
    arrays = [(path, leaf) for path, leaf in zip(structure.paths, leaves) if is_array(leaf)]
    raise_faults(
        [
            Fault(path, f"{show_leaf(leaf)} can't be sliced.", "Make it a NumPy or JAX array.")
            for path, leaf in zip(structure.paths, leaves)
            if is_shaped(leaf) and not is_array(leaf)
        ]
    )
    if not arrays:
        raise tree_error((), "the tree has no array to unstack.", "Pass a tree that stack made.")
    raise_faults([_no_axis(path, x, axis) for path, x in arrays if not -x.ndim <= axis < x.ndim])
    first_path, first = arrays[0]
    length = first.shape[axis]
    raise_faults(
        [
            Fault(
                path,
                f"axis {axis} has length {array.shape[axis]}, but {first_path}'s has {length}.",
                "Give every array the same length along that axis.",
            )
            for path, array in arrays
            if array.shape[axis] != length
        ]
    )
    columns = [_slices(leaf, axis) if is_array(leaf) else [leaf] * length for leaf in leaves]
    return [structure.unflatten(row) for row in zip(*columns)]


def _slices(array: Any, axis: int) -> list[Any]:
    if isinstance(array, jax.Array):
        return list(jnp.moveaxis(array, axis, 0))
    moved = np.moveaxis(array, axis, 0)
    return [moved[index, ...] for index in range(len(moved))]


def _no_axis(path: Path, leaf: Any, axis: int) -> Fault:
    return Fault(
        path, f"{show_leaf(leaf)} has no axis {axis}.", "Pick an axis that all leaves have."
    )

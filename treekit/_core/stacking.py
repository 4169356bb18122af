"""`stack` and `unstack`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.compat import is_tracer
from treekit._core.dtypes import (
    Array,
    DType,
    PyTree,
    bit_width,
    canonical,
    dtype_kind,
    from_plain,
    to_plain,
)
from treekit._core.errors import Fault, check_argument, raise_faults, tree_error
from treekit._core.leaves import (
    LeafType,
    classify,
    fit,
    leaf_type,
    reading_fault,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import changed, match, missing_leaves
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure, capture, flatten
from treekit._core.objects import attributes
from treekit._core.paths import Path, show_path, show_value

T = TypeVar("T")
_FIRST = "the first tree"
_REMEDIES = {
    "torch": "Convert it, as np.asarray does.",
    "foreign": "Convert it, as np.asarray does.",
    "struct": "For the stacked shapes, use jax.eval_shape(tk.stack, trees).",
}


def stack(trees: Iterable[T], axis: int = 0, *, registry: str = "auto") -> T:
    """One tree whose arrays and numbers have a new axis, along which they are each tree's.

    >>> tk.stack([{"x": np.zeros(2), "name": "a"}, {"x": np.ones(2), "name": "a"}])
    {'x': array([[0., 0.], [1., 1.]]), 'name': 'a'}

    Python numbers and `IntEnum`s are stacked as `jit` would take them. Classes, static fields,
    shapes, dtypes, functions and strings must agree.
    """
    check_argument("axis", axis, SupportsIndex, "an integer")
    structure, columns = leaf_columns(trees, registry)
    types = [classify(column) for column in columns]
    kinds = {leaf.kind for column in types for leaf in column}
    is_numpy_tree = bool(kinds & {"numpy", "numpy scalar"}) and not kinds & {"jax", "tracer"}
    faults: list[Fault] = []
    stacked = [
        _stack_column(*column, axis, is_numpy_tree, faults)
        for column in zip(structure.paths, columns, types)
    ]
    raise_faults(faults)
    return structure.unflatten(stacked)  # type: ignore[no-any-return]


def leaf_columns(
    trees: Iterable[PyTree], registry: str | Registry
) -> tuple[Structure, list[Sequence[Any]]]:
    """The structure that all `trees` share, and for each leaf what every tree has there."""
    if isinstance(trees, Mapping) or not np.iterable(trees):
        raise tree_error(None, f"trees is {show_leaf(trees)}.", "Pass a list of trees.")
    trees = list(trees)
    if not trees:
        raise tree_error(None, "there are no trees, so no structure.", "Pass at least one tree.")
    first, structure = capture(trees[0], registry)
    leaf_types = set(map(type, first))
    rows: list[Sequence[Any]] = [first]
    for number, tree in enumerate(trees[1:], 1):
        row = structure.split(tree)
        if row is None or not leaf_types.issuperset(map(type, row)):
            row, faults = match(structure, tree, "classes", _FIRST)
            faults += missing_leaves(structure.paths, row, _FIRST)
            raise_faults([_in_tree(number, fault) for fault in faults])
        rows.append(row)
    return structure, list(zip(*rows))


def _in_tree(number: int, fault: Fault) -> Fault:
    return fault._replace(cause=f"in tree {number}, {fault.cause}")


def _is_number(leaf: LeafType) -> bool:
    return leaf.kind == "number" or (leaf.kind == "enum" and leaf.dtype.kind == "i")


def _stack_column(
    path: Path,
    column: Sequence[Any],
    types: Sequence[LeafType],
    axis: int,
    is_numpy_tree: bool,
    faults: list[Fault],
) -> object:
    first = column[0]
    for leaf, found in zip(column, types):
        if found.kind in _REMEDIES:
            cause = f"stack takes NumPy and JAX arrays, and this is a {type(leaf).__name__}."
            faults.append(Fault(path, cause, _REMEDIES[found.kind]))
            return None
    if not types[0].is_array and not _is_number(types[0]):
        for number, leaf in enumerate(column):
            if not same_static(leaf, first):
                fault = (
                    reading_fault(leaf, path)
                    if types[number].kind == "opaque_with_arrays"
                    else None
                )
                faults.append(_in_tree(number, fault or changed(path, "this", leaf, first, _FIRST)))
                break
        return first

    example = next((leaf for leaf in types if leaf.is_array), None)
    wanted = example or max(filter(_is_number, types), key=lambda x: "bifc".index(x.dtype.kind))
    is_jax = any(leaf.kind in ("jax", "tracer") for leaf in types)
    dtype = wanted.dtype if example or is_numpy_tree else canonical(wanted.dtype)
    wanted = LeafType("jax" if is_jax else "numpy", wanted.shape, dtype)
    if not -len(wanted.shape) - 1 <= axis <= len(wanted.shape):
        faults.append(_no_axis(path, first, axis))
        return None
    arrays = []
    told: list[Fault] = []
    for number, (leaf, found) in enumerate(zip(column, types)):
        arrays.append(_row_to_stack(path, leaf, found, wanted, told))
        if arrays[-1] is None:
            faults.append(_in_tree(number, told[-1]))
            return None
    shardings = {leaf.sharding for leaf in types if leaf.kind == "jax"}
    if len({frozenset(sharding.device_set) for sharding in shardings if sharding}) > 1:
        cause = "the trees have this array on different devices."
        faults.append(Fault(path, cause, "Put them on the same ones with jax.device_put."))
        return None
    if is_jax and _moves_as_bits(dtype):
        return from_plain(jnp.stack(list(map(to_plain, arrays)), axis), dtype)
    if is_jax:
        return jnp.stack(arrays, axis)
    if any(isinstance(leaf, np.ma.MaskedArray) for leaf in column):
        return np.ma.stack(arrays, axis)
    stacked = np.stack(arrays, axis)
    return stacked if example or is_numpy_tree else jnp.asarray(stacked)


def _moves_as_bits(dtype: DType) -> bool:
    """Older versions of XLA can't reshape int4."""
    return dtype_kind(dtype) == "integer" and bit_width(dtype) < 8


def _row_to_stack(
    path: Path, leaf: object, found: LeafType, wanted: LeafType, faults: list[Fault]
) -> Any:
    """`leaf` as an array of the wanted type; or None, and a fault."""
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if found.is_array and is_alike:
        is_ready = type(leaf) is np.ndarray or (wanted.kind == "numpy" and _stacks_itself(leaf))
        return leaf if is_ready and leaf.dtype.isnative else fit(leaf, wanted, path, faults, _FIRST)  # type: ignore[attr-defined]
    if _is_number(found) and not wanted.shape:
        array = fit(leaf, wanted, path, faults, _FIRST)
        is_float = isinstance(leaf, float) and dtype_kind(wanted.dtype) == "float"
        if array is not None or is_float or reading_fault(leaf, path):
            return array
    shown = show_value(leaf) if _is_number(found) else show_leaf(leaf)
    cause = f"{shown} can't be stacked as {show_array(wanted.shape, wanted.dtype)}."
    remedy = "Give it one shape and dtype in every tree. For varying lengths, see ragged.pack."
    faults.append(Fault(path, cause, remedy))
    return None


def _stacks_itself(leaf: object) -> bool:
    """Whether it is a subclass that keeps its mask or its unit through `np.stack`."""
    return isinstance(leaf, np.ma.MaskedArray) or (
        isinstance(leaf, np.ndarray)
        and type(leaf).__array_function__ is not np.ndarray.__array_function__
    )


def unstack(tree: T, axis: int = 0, *, registry: str = "auto") -> list[T]:
    """The trees along `axis` of every array. Other leaves are the same in each.

    >>> tk.unstack({"x": np.arange(4).reshape(2, 2), "name": "a"})
    [{'x': array([0, 1]), 'name': 'a'}, {'x': array([2, 3]), 'name': 'a'}]
    """
    check_argument("axis", axis, SupportsIndex, "an integer")
    leaves, structure = flatten(tree, registry, "rebuild")
    types = classify(leaves)
    arrays: list[tuple[Path, Array]] = []
    faults: list[Fault] = []
    for path, leaf, found in zip(structure.paths, leaves, types):
        if found.is_array:
            arrays.append((path, leaf))
            faults += filter(None, [_slicing_fault(path, leaf, axis)])
        elif found.is_shaped:
            cause = f"{show_leaf(leaf)} can't be sliced."
            faults.append(Fault(path, cause, "Make it a NumPy or JAX array."))
    raise_faults(_ragged_faults(structure, arrays) or faults)
    if not arrays:
        raise tree_error((), "the tree has no array to unstack.", "Pass a tree that stack made.")
    first, length = show_path(arrays[0][0]), arrays[0][1].shape[axis]
    raise_faults(
        [
            Fault(
                path,
                f"axis {axis} has length {array.shape[axis]}, but {first}'s has {length}.",
                "Give every array the same length along that axis.",
            )
            for path, array in arrays
            if array.shape[axis] != length
        ]
    )
    columns = [_slices(x, axis) if t.is_array else [x] * length for x, t in zip(leaves, types)]
    return [structure.unflatten(row) for row in zip(*columns)]


def _ragged_faults(structure: Structure, arrays: list[tuple[Path, Array]]) -> list[Fault]:
    """A `Ragged`'s rows aren't slices of its values and offsets, unless it was stacked."""
    ragged = getattr(sys.modules.get("treekit.ragged"), "Ragged", None)
    if ragged is None:
        return []
    paths = {path for path, nodedef in structure.nodes() if nodedef.type is ragged}
    return [
        Fault(path[:-1], "this Ragged has rows, but no stacked axis.", "Use ragged.unpack.")
        for path, array in arrays
        if array.ndim == 1 and path[-1:] == ("offsets",) and path[:-1] in paths
    ]


def _slicing_fault(path: Path, array: Array, axis: int) -> Fault | None:
    if not -array.ndim <= axis < array.ndim:
        return _no_axis(path, array, axis)
    # A subclass can hand its attributes on to its slices.
    is_kept = isinstance(array, np.ndarray) and (
        _stacks_itself(array) or same_static(attributes(array[...]), attributes(array))
    )
    return None if is_kept else reading_fault(array, path)


def _slices(array: Array, axis: int) -> list[Any]:
    if not isinstance(array, jax.Array):
        moved = np.moveaxis(array, axis, 0)
        return [moved[index, ...] for index in range(len(moved))]
    if _moves_as_bits(array.dtype):
        return [from_plain(row, array.dtype) for row in _slices(to_plain(array), axis)]
    sharding = leaf_type(array).sharding
    if is_tracer(array) or (sharding is not None and len(sharding.device_set) > 1):
        return list(jnp.moveaxis(array, axis, 0))
    # Iterating would compile a kernel for each row.
    return [_row(array, index, axis % array.ndim) for index in range(array.shape[axis])]


@functools.partial(jax.jit, static_argnums=2)
def _row(array: jax.Array, index: int, axis: int) -> jax.Array:
    return jnp.squeeze(jax.lax.dynamic_slice_in_dim(array, index, 1, axis), axis)


def _no_axis(path: Path, leaf: object, axis: int) -> Fault:
    return Fault(
        path, f"{show_leaf(leaf)} has no axis {axis}.", "Pick an axis that all leaves have."
    )

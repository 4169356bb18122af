"""`stack` and `unstack`."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.casts import cast_numbers
from treekit._core.columns import SMALL, column_types, end_to_end, is_host_memory, uploader
from treekit._core.compat import CONCRETE_ARRAY_TYPES, is_tracer, keeping_bits
from treekit._core.dtypes import (
    Array,
    DType,
    HostArray,
    PyTree,
    Shape,
    aligned_empty,
    bit_width,
    canonical,
    dtype_kind,
    from_plain,
    needs_x64,
    plain_dtype,
    to_plain,
)
from treekit._core.errors import Fault, check_argument, raise_faults, tree_error
from treekit._core.leaves import (
    NUMPY_SCALARS,
    PLAIN_TYPES,
    LeafType,
    classify,
    fit,
    is_deleted,
    leaf_type,
    reading_fault,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import changed, match, missing_leaves
from treekit._core.nodes.recent import are_leaves, recall
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure
from treekit._core.objects import attributes, ragged_class
from treekit._core.paths import Path, show_path, show_value

T = TypeVar("T")
_FIRST = "the first tree"
_NUMPY, _NUMBERS = ("numpy", "numpy scalar"), (bool, int, float)
_MOST_ROWS = 32
_LARGE_ROW = 1 << 18  # elements, which XLA slices sooner than it would take them from NumPy
_ndarray = np.ndarray
_stack = jax.jit(jnp.stack, static_argnums=1, inline=True)  # or it promotes each row in Python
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
    axis, trees = _index(axis), _as_list(trees)
    structure, columns = leaf_columns(trees, registry, trusting=True)
    stacked = [_stack_numpy(column, axis) for column in columns]
    others = {index: columns[index] for index, array in enumerate(stacked) if array is None}
    if others and (faults := _stack_others(stacked, others, structure, axis)):
        leaf_columns(trees, registry)  # it says more of a node in a leaf's place
        raise_faults(faults)
    return structure.unflatten(stacked)  # type: ignore[no-any-return]


def _index(axis: int) -> int:
    if type(axis) is not int:
        check_argument("axis", axis, SupportsIndex, "an integer")
    return operator.index(axis)


def _as_list(trees: Iterable[T]) -> list[T]:
    if type(trees) is not list and (isinstance(trees, Mapping) or not np.iterable(trees)):
        raise tree_error(None, f"trees is {show_leaf(trees)}.", "Pass a list of trees.")
    return list(trees)


def leaf_columns(
    trees: Iterable[PyTree], registry: str | Registry, *, trusting: bool = False
) -> tuple[Structure, list[Sequence[Any]]]:
    """The structure that all `trees` share, and for each leaf what every tree has there.

    A caller that is `trusting` must itself refuse a node where the first tree has a leaf.
    """
    if not (trees := _as_list(trees)):
        raise tree_error(None, "there are no trees, so no structure.", "Pass at least one tree.")
    first, structure = recall(trees[0], registry)
    rows: list[Any] = [first, *structure.split_all(trees[1:])]
    if None in rows or not (trusting or are_leaves(list(itertools.chain(*rows)), registry)):
        for number, (tree, row) in enumerate(zip(trees, rows)):
            if row is None or not are_leaves(row, registry):
                rows[number], faults = match(structure, tree, "classes", _FIRST)
                faults += missing_leaves(structure.paths, rows[number], _FIRST)
                raise_faults([_in_tree(number, fault) for fault in faults])
    return structure, list(zip(*rows))


def _in_tree(number: int, fault: Fault) -> Fault:
    return fault._replace(cause=f"in tree {number}, {fault.cause}")


def _is_number(leaf: LeafType) -> bool:
    return leaf.kind == "number" or (leaf.kind == "enum" and leaf.dtype.kind == "i")


def _stack_numpy(column: Sequence[Any], axis: int) -> Any:
    """The stack of plain NumPy data, all of one type; else None."""
    cls = type(column[0])
    if cls is not _ndarray and cls not in NUMPY_SCALARS:
        return None
    dtype = column[0].dtype
    for leaf in column:
        if type(leaf) is not cls or (leaf.dtype is not dtype and leaf.dtype != dtype):
            return None
    if dtype.hasobject or not dtype.isnative:
        return None
    try:
        return np.stack(column, axis) if axis else np.array(column, dtype)
    except ValueError:  # the shapes differ, or have no such axis
        return None


def _stack_others(
    stacked: list[Any], columns: dict[int, Sequence[Any]], structure: Structure, axis: int
) -> list[Fault]:
    """Fill in `stacked` at the indices of `columns`."""
    types = list(map(column_types, columns.values()))
    kinds = {leaf.kind for found in types for leaf in found}
    has_numpy = len(columns) < len(stacked) or not kinds.isdisjoint(_NUMPY)
    is_numpy_tree = has_numpy and kinds.isdisjoint(("jax", "tracer"))
    faults: list[Fault] = []
    for_jax: dict[int, LeafType] = {}
    for (index, column), found in zip(columns.items(), types):
        stacked[index], path = column[0], structure.paths[index]
        if wanted := _row_type(path, column, found, axis, is_numpy_tree, faults):
            stacked[index] = array = _stack_column(path, column, found, wanted, axis, faults)
            if wanted.kind == "jax" and type(array) is _ndarray:
                for_jax[index] = LeafType("jax", array.shape, *wanted[2:])
    if for_jax and not faults:
        arrays = uploader(tuple(for_jax.values()))([stacked[index] for index in for_jax])
        for index, array in zip(for_jax, arrays):
            stacked[index] = array
    return faults


def _row_type(
    path: Path,
    column: Sequence[Any],
    types: Sequence[LeafType],
    axis: int,
    is_numpy_tree: bool,
    faults: list[Fault],
) -> LeafType | None:
    """What each row of the stack is. It is None for a fault, and for a leaf that is passed on."""
    for found in types:
        if found.kind in _REMEDIES:
            name = next(type(x).__name__ for x in column if leaf_type(x).kind == found.kind)
            cause = f"stack takes NumPy and JAX arrays, and this is a {name}."
            faults.append(Fault(path, cause, _REMEDIES[found.kind]))
            return None
    if not types[0].is_array and not _is_number(types[0]):
        faults += _unequal(path, column)
        return None
    wanted = types[0] if len(types) == 1 else _common_type(types)
    placed = [leaf.sharding for leaf in types if leaf.sharding and leaf.kind == "jax"]
    if placed[1:] and len({frozenset(sharding.device_set) for sharding in placed}) > 1:
        cause = "the trees have this array on different devices."
        faults.append(Fault(path, cause, "Put them on the same ones with jax.device_put."))
    elif not -len(wanted.shape) - 1 <= axis <= len(wanted.shape):
        faults.append(_no_axis(path, column[0], axis))
    elif wanted.is_array:
        return wanted
    elif is_numpy_tree:
        return LeafType("numpy", (), wanted.dtype)
    else:
        return LeafType("jax", (), canonical(wanted.dtype))
    return None


def _common_type(types: Sequence[LeafType]) -> LeafType:
    """The first array's type, as JAX's if any is; or else the widest number's."""
    arrays = [leaf for leaf in types if leaf.is_array]
    if not arrays:
        return max(filter(_is_number, types), key=lambda leaf: "bifc".index(leaf.dtype.kind))
    kind = next((kind for kind in ("tracer", "jax") if kind in {x.kind for x in arrays}), "numpy")
    is_weak = all(leaf.weak and leaf.is_array for leaf in types)
    sharding = next((leaf.sharding for leaf in arrays if leaf.sharding), None)
    return LeafType(kind, *arrays[0][1:3], is_weak, sharding)  # type: ignore[arg-type]


def _unequal(path: Path, column: Sequence[Any]) -> list[Fault]:
    for number, leaf in enumerate(column):
        if not same_static(leaf, column[0]):
            is_opaque = leaf_type(leaf).kind == "opaque_with_arrays"
            fault = reading_fault(leaf, path) if is_opaque else None
            return [_in_tree(number, fault or changed(path, "this", leaf, column[0], _FIRST))]
    return []


def _stack_column(
    path: Path,
    column: Sequence[Any],
    types: Sequence[LeafType],
    wanted: LeafType,
    axis: int,
    faults: list[Fault],
) -> Array | None:
    if len(types) == 1 and type(column[0]) in CONCRETE_ARRAY_TYPES:
        try:
            return _join(column, wanted, axis)
        except (RuntimeError, ValueError):
            if not any(map(is_deleted, column)):
                raise
    numbers = column
    if not all(map(_is_number, types)):
        numbers = [x for x in column if type(x) in _NUMBERS or isinstance(x, enum.IntEnum)]
    vector = cast_numbers(numbers, wanted.dtype) if numbers and not wanted.shape else None
    if vector is not None and len(vector) == len(column):
        return vector
    cast = {} if vector is None else dict(zip(map(id, numbers), vector))
    rows, told = [], list[Fault]()
    for number, leaf in enumerate(column):
        rows.append(cast[id(leaf)] if id(leaf) in cast else _row_to_stack(path, leaf, wanted, told))
        if rows[-1] is None:
            faults.append(_in_tree(number, told[-1]))
            return None
    return _join(rows, wanted, axis)


def _join(rows: Sequence[Any], wanted: LeafType, axis: int) -> Array:
    """NumPy joins what is in the host's memory, since XLA would compile anew for each length."""
    if wanted.kind in _NUMPY:
        classes = set(map(type, rows))
        if classes <= PLAIN_TYPES and not wanted.shape and not wanted.dtype.hasobject:
            return np.array(rows, wanted.dtype)
        is_masked = any(issubclass(cls, np.ma.MaskedArray) for cls in classes)
        return np.ma.stack(rows, axis) if is_masked else np.stack(rows, axis)
    shardings = (wanted.sharding or _sharding(row) for row in rows if isinstance(row, jax.Array))
    if wanted.kind == "tracer" or not all(map(is_host_memory, itertools.islice(shardings, 1))):
        with keeping_bits(needs_x64(wanted.dtype)):
            return _join_on_device(rows, wanted.dtype, axis)
    axis %= len(wanted.shape) + 1
    if not isinstance(wanted.dtype, np.dtype):
        rows = list(map(to_plain, rows))
    shape, dtype = rows[0].shape, rows[0].dtype
    if not axis and math.prod(shape) * len(rows) < SMALL * 8:
        return end_to_end(rows, dtype).reshape(len(rows), *shape)
    joined = aligned_empty((*shape[:axis], len(rows), *shape[axis:]), dtype)
    return np.stack(list(map(np.asarray, rows)), axis, out=joined)


def _sharding(array: jax.Array) -> Any:
    return getattr(array, "sharding", None)  # in older JAX, keys may wrap a NumPy array


def _join_on_device(rows: Sequence[Array], dtype: DType, axis: int) -> jax.Array:
    if _moves_as_bits(dtype):
        bits = _join_on_device(list(map(to_plain, rows)), plain_dtype(dtype), axis)
        return from_plain(bits, dtype)  # type: ignore[no-any-return]
    # XLA's time to compile a concatenation grows faster than its operands.
    parts = [_stack(rows[i : i + _MOST_ROWS], axis) for i in range(0, len(rows), _MOST_ROWS)]
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis)


def _moves_as_bits(dtype: DType) -> bool:
    """Older versions of XLA can't reshape int4."""
    return dtype_kind(dtype) == "integer" and bit_width(dtype) < 8


def _row_to_stack(path: Path, leaf: Any, wanted: LeafType, faults: list[Fault]) -> Any:
    """`leaf` as an array of the wanted type; or None, and a fault."""
    is_plain = type(leaf) is _ndarray or type(leaf) in NUMPY_SCALARS
    if is_plain and leaf.shape == wanted.shape and leaf.dtype == wanted.dtype:
        return leaf
    found = leaf_type(leaf)
    if found.is_array and (found.shape, found.dtype) == (wanted.shape, wanted.dtype):
        is_ready = wanted.kind in _NUMPY and _stacks_itself(leaf) and leaf.dtype.isnative
        return leaf if is_ready else fit(leaf, wanted, path, faults, _FIRST)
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
    axis = _index(axis)
    leaves, structure = recall(tree, registry)
    is_numpy = set(map(type, leaves)) == {_ndarray} and ragged_class() not in structure.classes
    if is_numpy and (length := _shared_length(leaves, axis)) is not None:
        columns = [leaf if leaf.ndim > 1 and not axis else _views(leaf, axis) for leaf in leaves]
    else:
        types = classify(leaves)
        length = _checked_length(leaves, types, structure, axis)
        columns = _columns(leaves, types, axis, length)
    return structure.unflatten_all(zip(*columns), length)


def _views(array: HostArray, axis: int) -> Iterable[Any]:
    """Arrays, even for a vector, whose items would be NumPy's scalars."""
    moved = np.moveaxis(array, axis, 0) if axis else array
    if type(moved) is _ndarray and moved.ndim > 1:
        return moved
    if type(moved) is not _ndarray or len(moved) < 16:
        return [moved[index, ...] for index in range(len(moved))]
    access: Any = [["readwrite" if moved.flags.writeable else "readonly"]]
    return np.nditer(moved, ["refs_ok"], access, order="C")  # twice as quick, once it is made


def _shared_length(arrays: Sequence[HostArray], axis: int) -> int | None:
    try:
        lengths = {array.shape[axis] for array in arrays} if axis else set(map(len, arrays))
    except (IndexError, TypeError):
        return None
    return lengths.pop() if len(lengths) == 1 else None


def _checked_length(
    leaves: Sequence[Any], types: Sequence[LeafType], structure: Structure, axis: int
) -> int:
    shapes: dict[Path, Shape] = {}
    faults: list[Fault] = []
    for path, leaf, found in zip(structure.paths, leaves, types):
        if found.is_array:
            shapes[path] = found.shape
            if not -len(found.shape) <= axis < len(found.shape):
                faults.append(_no_axis(path, leaf, axis))
            elif (fault := reading_fault(leaf, path)) and not _slices_itself(leaf):
                faults.append(fault)
        elif found.is_shaped:
            cause = f"{show_leaf(leaf)} can't be sliced."
            faults.append(Fault(path, cause, "Make it a NumPy or JAX array."))
    raise_faults(_ragged_faults(structure, shapes) or faults)
    if not shapes:
        raise tree_error((), "the tree has no array to unstack.", "Pass a tree that stack made.")
    length = shapes[first := next(iter(shapes))][axis]
    for path, shape in shapes.items():
        if shape[axis] != length:
            cause = f"axis {axis} has length {shape[axis]}, but {show_path(first)}'s has {length}."
            faults.append(Fault(path, cause, "Give every array the same length along that axis."))
    raise_faults(faults)
    return length


def _ragged_faults(structure: Structure, shapes: Mapping[Path, Shape]) -> list[Fault]:
    """A `Ragged`'s rows aren't slices of its values and offsets, unless it was stacked."""
    ragged = ragged_class()
    return [
        Fault(path, "this Ragged has rows, but no stacked axis.", "Use ragged.unpack.")
        for path, nodedef in (structure.nodes() if ragged in structure.classes else ())
        if nodedef.type is ragged and len(shapes.get(Path((*path, "offsets")), ())) == 1
    ]


def _slices_itself(leaf: object) -> bool:
    """Whether it is a subclass that hands its attributes on to its slices."""
    return isinstance(leaf, np.ndarray) and (
        _stacks_itself(leaf) or same_static(attributes(leaf[...]), attributes(leaf))
    )


def _columns(leaves: Sequence[Any], types: Sequence[LeafType], axis: int, length: int) -> list[Any]:
    """For each leaf, what every tree has there."""
    columns: list[Any] = []
    on_host: dict[int, LeafType] = {}
    for index, (leaf, found) in enumerate(zip(leaves, types)):
        is_small = found.kind == "jax" and math.prod(found.shape) <= length * _LARGE_ROW
        if is_small and is_host_memory(_sharding(leaf)):
            at = axis % len(found.shape)
            on_host[index] = LeafType("jax", found.shape[:at] + found.shape[at + 1 :], *found[2:])
            is_key = not isinstance(found.dtype, np.dtype)
            columns.append(_views(np.asarray(to_plain(leaf) if is_key else leaf), at))
        elif found.kind == "numpy":
            columns.append(_views(leaf, axis))
        elif found.is_array:
            with keeping_bits(needs_x64(found.dtype)), jax.transfer_guard_host_to_device("allow"):
                columns.append(_slices(leaf, axis))
        else:
            columns.append([leaf] * length)
    if on_host:
        rows = uploader(tuple(on_host.values())).copy(zip(*[columns[i] for i in on_host]))
        for index, column in zip(on_host, zip(*rows)):
            columns[index] = column
    return columns


def _slices(array: jax.Array, axis: int) -> list[Any]:
    if _moves_as_bits(array.dtype):
        return [from_plain(row, array.dtype) for row in _slices(to_plain(array), axis)]
    if is_tracer(array) or not is_host_memory(array.sharding):
        return list(jnp.moveaxis(array, axis, 0))
    # On a CPU, iterating would compile a kernel for each row.
    return [_row(array, index, axis % array.ndim) for index in range(array.shape[axis])]


@functools.partial(jax.jit, static_argnums=2)
def _row(array: jax.Array, index: int, axis: int) -> jax.Array:
    return jnp.squeeze(jax.lax.dynamic_slice_in_dim(array, index, 1, axis), axis)


def _no_axis(path: Path, leaf: object, axis: int) -> Fault:
    cause = f"{show_leaf(leaf)} has no axis {axis}."
    return Fault(path, cause, "Pick an axis that all leaves have.")

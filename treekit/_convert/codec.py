"""`Codec`: the conversion to NumPy arrays in builtins, planned once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
from typing_extensions import TypeVar

from treekit._convert.builtins import key_clashes
from treekit._core.bits import from_plain, plain_dtype, plain_shape, to_plain
from treekit._core.compat import CONCRETE_ARRAY_TYPES, is_tracer
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import (
    dtype_kind,
    fit_number,
    is_python_number,
    is_shaped,
    native_dtype,
    number_dtype,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import (
    ABSENT,
    changed,
    match,
    missing,
    shape_fault,
    shared_leading_axes,
)
from treekit._core.nodes.statics import is_constant, same_static, snapshot
from treekit._core.nodes.structure import Structure, flatten, picker, plan
from treekit._core.paths import Path, show_path, show_value
from treekit._core.patterns import Selector, mark_leaves, selectors

T = TypeVar("T", default=Any)
_LIKE = "the codec's `like`"
_ndarray, _asarray = np.ndarray, np.asarray
_ARRAY_TYPES = frozenset({*CONCRETE_ARRAY_TYPES, *(np.dtype(c).type for c in "?bhilqBHILQefdFD")})


class Column(NamedTuple):
    """A leaf that travels: as it is in the tree, and as it is on the wire."""

    path: Path
    shape: tuple[int, ...]
    dtype: Any
    wire_shape: tuple[int, ...]
    wire_dtype: np.dtype[Any]


class Codec(Generic[T]):
    """Turns trees like `like` into string-keyed dicts and tuples of NumPy arrays, and back.

    >>> codec = tk.Codec({"x": jnp.zeros(2, jnp.bfloat16), "reward": 0.0, "task": "reach"})
    >>> wire = codec.encode({"x": jnp.ones(2, jnp.bfloat16), "reward": 0.5, "task": "reach"})
    >>> wire
    {'reward': array(0.5, dtype=float32), 'x': array([16256, 16256], dtype=uint16)}
    >>> print(*codec.decode(wire).values())
    [1 1] 0.5 reach

    `like` is an example, the output of `jax.eval_shape`, or dm_env specs. None, static fields,
    functions, strings and the leaves that `static` picks stay in the codec.
    """

    def __init__(self, like: T, static: Selector = (), *, registry: str = "auto") -> None:
        leaves, self._structure = plan(like, registry)
        faults = key_clashes(self._structure)
        stays = _picked_static(like, static, registry, len(leaves), faults)
        self._constants: dict[int, Any] = {}
        columns: dict[int, Column] = {}
        for index, (path, leaf) in enumerate(zip(self._structure.paths, leaves)):
            if stays[index] or not (is_python_number(leaf) or is_shaped(leaf)):
                self._constants[index] = snapshot(leaf)
                if not stays[index] and not is_constant(leaf):
                    faults.append(_opaque(path, leaf))
            elif column := _plan_column(path, leaf, faults):
                columns[index] = column
        raise_faults(faults)

        layout = _wire_layout(self._structure, columns)
        order, self._wire = flatten(layout)
        self._wire_treedef: Any = jax.tree.structure(layout)  # rebuilds builtins at C++'s speed
        self._columns = [columns[index] for index in order]
        """In the wire's order, which is dm-tree's."""
        self._pick_columns = picker(order)
        sources = {index: position for position, index in enumerate([*order, *self._constants])}
        self._pick_leaves = picker([sources[index] for index in range(len(leaves))])
        # Only an array with this shape and dtype is ready for the wire as it is.
        self._ready = [
            (column.shape, column.dtype if column.dtype == column.wire_dtype else None)
            for column in self._columns
        ]

    @property
    def spec(self) -> Any:
        """What `encode` gives, with a `jax.ShapeDtypeStruct` for each array."""
        return self._wire.unflatten(
            [jax.ShapeDtypeStruct(column.wire_shape, column.wire_dtype) for column in self._columns]
        )

    def encode(self, tree: T) -> Any:
        """The wire form of `tree`. An array that needs no change is not copied."""
        return self._wire_treedef.unflatten(self._encode_columns(tree)[0])

    def decode(self, wire: Any) -> T:
        """The tree that `wire` holds, with any leading axes that its arrays share."""
        arrays = self._wire.split(wire)
        if arrays is None or any(type(array) in (dict, tuple, list) for array in arrays):
            arrays, faults = match(self._wire, wire, reference="the codec")
            absent = [c.path for c, array in zip(self._columns, arrays) if array is ABSENT]
            raise_faults([missing(path, _LIKE) for path in absent] + faults)
        return self._decode_columns(arrays)

    def _encode_columns(self, tree: Any) -> tuple[list[Any], tuple[int, ...]]:
        """An array for each column, and the leading axes that they share."""
        leaves = self._structure.split(tree)
        faults: list[Fault] = []
        if leaves is None:
            leaves, faults = match(self._structure, tree, "classes", _LIKE)
            absent = [p for p, leaf in zip(self._structure.paths, leaves) if leaf is ABSENT]
            faults += [missing(path, _LIKE) for path in absent]
        for index, constant in self._constants.items():
            leaf = leaves[index]
            if not same_static(leaf, constant) and leaf is not ABSENT:
                faults.append(changed(self._structure.paths[index], "this", leaf, constant, _LIKE))

        arrays: list[Any] = []
        unbatched = True
        for leaf, (shape, dtype) in zip(self._pick_columns(leaves), self._ready):
            array = leaf
            if type(leaf) is not _ndarray:
                array = _asarray(leaf) if type(leaf) in _ARRAY_TYPES else None
            if array is None or array.dtype is not dtype or array.shape != shape:
                column = self._columns[len(arrays)]
                array = _encode_leaf(column, leaf, faults)
                unbatched = unbatched and array is not None and array.shape == column.wire_shape
            arrays.append(array)
        leading = () if unbatched else _shared_axes(self._columns, arrays, faults)
        if faults:
            raise_faults(faults)
        return arrays, leading

    def _decode_columns(self, arrays: Sequence[Any]) -> T:
        faults: list[Fault] = []
        arrays = [_received(column, array, faults) for column, array in zip(self._columns, arrays)]
        _shared_axes(self._columns, arrays, faults)
        raise_faults(faults)
        leaves = [
            array if dtype is not None else from_plain(array, column.dtype)
            for array, column, (_, dtype) in zip(arrays, self._columns, self._ready)
        ]
        leaves += map(snapshot, self._constants.values())
        return self._structure.unflatten(self._pick_leaves(leaves))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        shown = [f"{show_path(c.path)}: {show_array(c.shape, c.dtype)}" for c in self._columns[:8]]
        return f"Codec({', '.join(shown)}{', …' if len(self._columns) > 8 else ''})"


def _picked_static(
    like: Any, static: Selector, registry: str, count: int, faults: list[Fault]
) -> list[bool]:
    stays = [False] * count
    for selector in selectors(static, like, registry):
        marks = [picked for _, picked in mark_leaves(like, selector, registry)]
        if not any(marks) and not callable(selector):
            cause = f"static={show_value(selector)} picks no leaf."
            faults.append(Fault(None, cause, "List the leaves' names with to_flat(like)."))
        stays = [before or picked for before, picked in zip(stays, marks)]
    return stays


def _opaque(path: Path, leaf: Any) -> Fault:
    return Fault(
        path,
        f"no registry opens {show_leaf(leaf)}, so what it holds can't travel.",
        "Make it a dataclass, register it with JAX or, if it never changes, name it in static=.",
    )


def _plan_column(path: Path, leaf: Any, faults: list[Fault]) -> Column | None:
    if is_python_number(leaf):
        return Column(path, (), number_dtype(leaf), (), number_dtype(leaf))
    if dtype_kind(leaf.dtype) == "other":
        cause = f"the dtype {leaf.dtype} doesn't hold numbers that JAX knows."
        remedy = "Convert it to a numeric array or, if it never changes, name it in static=."
        faults.append(Fault(path, cause, remedy))
        return None
    if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in leaf.shape):
        faults.append(Fault(path, f"the shape {leaf.shape} isn't fixed.", "Pad it to one size."))
        return None
    shape, dtype = tuple(map(int, leaf.shape)), native_dtype(leaf.dtype)
    return Column(path, shape, dtype, plain_shape(shape, dtype), plain_dtype(dtype))


def _wire_layout(structure: Structure, columns: dict[int, Column]) -> Any:
    """The wire's containers, around each column's leaf index. Stored data depends on this.

    Named children go in a dict, and are left out if nothing in them travels. Others go in a
    tuple, where `()` keeps the place of such a child.
    """
    nothing = ()
    values: list[Any] = [nothing] * structure.slot_count
    for index in columns:
        values[structure.leaf_slots[index]] = index
    for shell, slot, start, stop in reversed(structure.branches):
        children = values[start:stop]
        if all(child is nothing for child in children):
            continue
        if shell.kind in ("sequence", "custom"):
            values[slot] = tuple(children)
        else:
            named = dict(zip(map(str, shell.keys), children))
            values[slot] = {key: named[key] for key in sorted(named) if named[key] is not nothing}
    return values[0]


def _encode_leaf(column: Column, leaf: Any, faults: list[Fault]) -> Any:
    """The leaf's wire array; or None, and a fault."""
    remedy = "Cast it, or build the codec from an example that has its dtype."
    if leaf is ABSENT:
        return None
    if isinstance(leaf, (int, float, complex)) and not isinstance(leaf, np.generic):
        array = fit_number(leaf, column.dtype)
        if array is not None:
            return to_plain(array)
        cause = f"{column.dtype} can't hold {show_value(leaf)}."
        remedy = "Build the codec from an example with a dtype that can: 0.0, not 0, for a float."
    elif is_tracer(leaf):
        cause, remedy = "a traced value has no data to encode.", "Call encode outside jit."
    elif isinstance(leaf, np.ma.MaskedArray):
        cause, remedy = "this array's mask would be lost.", "Make the mask a leaf of its own."
    elif not is_shaped(leaf) or not (isinstance(leaf, jax.Array) or hasattr(leaf, "__array__")):
        expected = show_array(column.shape, column.dtype)
        cause = f"this is a {type(leaf).__name__}, but {_LIKE} has {expected}."
        remedy = "Pass an array."
    else:
        is_key = dtype_kind(leaf.dtype) == "key"
        array = leaf if is_key else np.asarray(leaf)
        if array.dtype == column.dtype:
            return np.asarray(to_plain(array))
        if not is_key and native_dtype(array.dtype) == column.dtype:
            return to_plain(array.astype(column.dtype))
        cause = f"the dtype is {native_dtype(array.dtype)}, but {_LIKE} has {column.dtype}."
    faults.append(Fault(column.path, cause, remedy))
    return None


def _received(column: Column, value: Any, faults: list[Fault]) -> Any:
    """`value` as an array of the wire's dtype; or None, and a fault."""
    wanted = column.wire_dtype
    if isinstance(value, jax.Array):
        # Without x64, JAX has narrowed the 64-bit arguments of jit before they get here.
        if value.dtype == wanted or value.dtype == jax.dtypes.canonicalize_dtype(wanted):
            return value
    elif is_python_number(value):
        if (array := fit_number(value, wanted)) is not None:
            return array
    elif hasattr(value, "__array__"):
        value = np.asarray(value)
        if native_dtype(value.dtype) == wanted:
            return value.astype(wanted, copy=False)
    cause = (
        f"this is {show_leaf(value)}, but the codec sends {show_array(column.wire_shape, wanted)}."
    )
    faults.append(Fault(column.path, cause, "Decode with a codec like the one that encoded it."))
    return None


def _shared_axes(
    columns: Sequence[Column], arrays: Sequence[Any], faults: list[Fault]
) -> tuple[int, ...]:
    """The leading axes of all `arrays`, and a fault for each array whose shape doesn't fit."""
    leading, misfits = shared_leading_axes(arrays, [column.wire_shape for column in columns])
    for index in misfits:
        column, array = columns[index], arrays[index]
        shape = array.shape[: array.ndim - len(column.wire_shape) + len(column.shape)]
        faults.append(shape_fault(column.path, shape, column.shape, leading, _LIKE))
    return leading

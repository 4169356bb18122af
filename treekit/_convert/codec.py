"""`Codec` and its wire format: a NumPy array for each column, in dicts and tuples."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
from typing_extensions import TypeVar

from treekit import _pickles
from treekit._convert.builtins import key_clashes
from treekit._core import libraries
from treekit._core.casts import cast_number
from treekit._core.compat import CONCRETE_ARRAY_TYPES, is_tracer
from treekit._core.dtypes import (
    Array,
    DType,
    HostArray,
    PyTree,
    Shape,
    canonical,
    dtype_kind,
    fetch,
    from_plain,
    plain_dtype,
    plain_shape,
    to_plain,
)
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import (
    NUMPY_SCALARS,
    LeafType,
    classify,
    fit,
    is_array,
    is_python_number,
    reading_fault,
    show_array,
    show_leaf,
    to_numpy,
)
from treekit._core.nodes import stored
from treekit._core.nodes.matching import (
    ABSENT,
    changed,
    match,
    missing_leaves,
    shape_fault,
    shared_leading_axes,
)
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.recent import recall
from treekit._core.nodes.statics import is_constant, same_static, snapshot
from treekit._core.nodes.structure import Structure, flatten, picker
from treekit._core.paths import Path, show_path
from treekit._core.selection import Selector, pick

T = TypeVar("T", default=Any)
_LIKE = "the codec's `like`"
_ndarray, _asarray = np.ndarray, np.asarray
_ARRAY_TYPES = CONCRETE_ARRAY_TYPES | NUMPY_SCALARS
_NUMBERS, _CONTAINERS = frozenset({bool, int, float}), frozenset({dict, tuple, list})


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

    __module__ = "treekit"

    def __init__(self, like: T, static: Selector = (), *, registry: str = "auto") -> None:
        leaves, structure = recall(like, registry)
        faults, stays = key_clashes(structure), set[int]()
        if type(static) is not tuple or static:
            picked = pick(like, static, structure.registry)
            faults += picked.unmatched_faults("static", of_predicates=False)
            stays = set(picked.indices)
        constants: dict[int, object] = {}
        columns: dict[int, Column] = {}
        for index, (path, leaf, found) in enumerate(zip(structure.paths, leaves, classify(leaves))):
            if index in stays or not (found.kind == "number" or found.is_shaped):
                constants[index] = snapshot(leaf)
                if index not in stays and not is_constant(leaf):
                    faults.append(_opaque(path, leaf))
            elif column := _column(path, found, faults):
                columns[index] = column
        raise_faults(faults)
        self._own_wire = Wire(structure, columns, constants)

    @property
    def spec(self) -> PyTree:
        """What `encode` gives, with a `jax.ShapeDtypeStruct` for each array."""
        wire = self._own_wire
        return wire.nest([jax.ShapeDtypeStruct(c.wire_shape, c.wire_dtype) for c in wire.columns])

    def encode(self, tree: T) -> PyTree:
        """`tree` as dicts and tuples of NumPy arrays. One that needs no change is not copied."""
        wire = self._own_wire
        return wire.nest(wire.encode(tree)[0])

    def decode(self, wire: PyTree) -> T:
        """The tree that `encode` was given, with any leading axes that all the arrays share."""
        return self._own_wire.decode(self._own_wire.unnest(wire))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        columns = self._own_wire.columns
        shown = [f"{show_path(c.path)}: {show_array(c.shape, c.dtype)}" for c in columns[:8]]
        return f"Codec({', '.join(shown)}{', …' if len(columns) > 8 else ''})"

    def __getstate__(self) -> dict[str, object]:
        wire = self._own_wire
        return {
            "version": stored.VERSION,
            "structure": stored.store(wire.structure, wire.constants),
            "columns": {
                i: stored.store_dtypes(c[1:]) for i, c in zip(wire.leaf_indices, wire.columns)
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if stored.pickled_version(state, stored.VERSION, "Codec") == 1:
            state = _pickles.codec_state(state)
        structure, constants = stored.restore(state["structure"])
        columns = {
            index: Column(structure.paths[index], *stored.restore_dtypes(fields))
            for index, fields in state["columns"].items()
        }
        self._own_wire = Wire(structure, columns, constants)

    def __deepcopy__(self, memo: object = None) -> Codec[T]:
        return self  # it never changes

    __copy__ = __deepcopy__


def wire_of(codec: Codec[Any]) -> Wire:
    """For the parts of treekit that handle a codec's columns one by one."""
    return codec._own_wire


def _opaque(path: Path, leaf: object) -> Fault:
    remedy = libraries.arrays_remedy(leaf)
    return Fault(
        path,
        f"no registry opens {show_leaf(leaf)}, so what it holds can't travel.",
        f"{remedy} If it never changes, name it in static=.",
    )


def _column(path: Path, leaf: LeafType, faults: list[Fault]) -> Column | None:
    if not leaf.is_numeric or leaf.kind == "torch":
        what = "a PyTorch tensor" if leaf.kind == "torch" else f"the dtype {leaf.dtype}"
        cause = f"{what} doesn't hold numbers that JAX knows."
        remedy = "Convert it to a numeric array or, if it never changes, name it in static=."
        faults.append(Fault(path, cause, remedy))
        return None
    if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in leaf.shape):
        faults.append(Fault(path, f"the shape {leaf.shape} isn't fixed.", "Pad it to one size."))
        return None
    shape = tuple(map(int, leaf.shape))
    dtype = canonical(leaf.dtype) if leaf.kind == "number" else leaf.dtype
    return Column(path, shape, dtype, plain_shape(shape, dtype), plain_dtype(dtype), leaf.weak)


class Column(NamedTuple):
    """A leaf that travels: as it is in the tree, and as it is on the wire."""

    path: Path
    shape: Shape
    dtype: DType
    wire_shape: Shape
    wire_dtype: DType
    weak: bool = False


class Wire:
    """Every leaf of `structure` is one of `columns` or of `constants`, which are by leaf index."""

    def __init__(
        self, structure: Structure, columns: Mapping[int, Column], constants: Mapping[int, object]
    ) -> None:
        self.structure, self.constants = structure, constants
        order, self._containers = flatten(_wire_layout(structure, columns))
        self.columns = [columns[index] for index in order]
        """In the wire's order, which is dm-tree's."""
        self.leaf_indices: list[int] = order
        self.nest = self._containers.unflatten
        """Puts a value for each column in the wire's dicts and tuples."""
        self._pick_columns = picker(order)
        sources = {index: position for position, index in enumerate([*order, *constants])}
        self._pick_leaves = picker([sources[index] for index in range(structure.leaf_count)])
        # Only an array with this shape and dtype is ready for the wire as it is.
        self._ready = [
            (column.shape, column.dtype if column.dtype == column.wire_dtype else None)
            for column in self.columns
        ]
        self._sent = [(column.wire_shape, column.wire_dtype) for column in self.columns]
        self._sent_as_bits = [
            (index, c.dtype) for index, c in enumerate(self.columns) if c.dtype != c.wire_dtype
        ]

    def encode(self, tree: PyTree) -> tuple[list[Any], Shape]:
        """A NumPy array for each column, and the leading axes that they share."""
        leaves = self.structure.split(tree)
        faults: list[Fault] = []
        if leaves is None:
            leaves, faults = match(self.structure, tree, "classes", _LIKE)
            faults += missing_leaves(self.structure.paths, leaves, _LIKE)
        for index, constant in self.constants.items():
            leaf = leaves[index]
            if not same_static(leaf, constant) and leaf is not ABSENT:
                faults.append(_changed_constant(self.structure.paths[index], leaf, constant))

        arrays: list[Any] = []
        unbatched = True
        for leaf, (shape, dtype) in zip(self._pick_columns(leaves), self._ready):
            array, loss = leaf, None
            if (cls := type(leaf)) in _NUMBERS and dtype is not None:
                array, loss = cast_number(leaf, dtype)
            elif cls is not _ndarray:
                try:
                    array = _asarray(leaf) if cls in _ARRAY_TYPES else None
                except RuntimeError:  # deleted, as `fit` will say, or partly in other processes
                    array = None
            if array is None or loss or array.dtype is not dtype:
                column = self.columns[len(arrays)]
                array = _encode_leaf(column, leaf, faults)
                unbatched = unbatched and array is not None and array.shape == column.wire_shape
            elif array.shape != shape:
                unbatched = False
            arrays.append(array)
        leading = () if unbatched else _shared_axes(self.columns, arrays, faults)
        raise_faults(faults)
        return arrays, leading

    @functools.cached_property
    def by_position(self) -> Wire | None:
        """The wire as 0.2.0 laid it out, which named no child by its attribute, if that differs."""
        structure = self.structure.by_position()
        if structure is None:
            return None
        columns = zip(self.leaf_indices, self.columns)
        renamed = {i: column._replace(path=structure.paths[i]) for i, column in columns}
        return Wire(structure, renamed, self.constants)

    def unnest(self, nested: PyTree) -> Sequence[Any]:
        """Undo `nest`, by name."""
        arrays = self._containers.split(nested)
        if arrays is None or not _CONTAINERS.isdisjoint(map(type, arrays)):
            arrays, faults = match(self._containers, nested, reference="the codec")
            if faults and (former := self.by_position) is not None:
                found, others = match(former._containers, nested, reference="the codec")
                if len(others) < len(faults):
                    by_index = dict(zip(former.leaf_indices, found))
                    arrays, faults = [by_index[index] for index in self.leaf_indices], others
            raise_faults(missing_leaves((c.path for c in self.columns), arrays, _LIKE) + faults)
        return arrays

    def decode(
        self, arrays: Sequence[object], wrap: Callable[[Column, Any], object] | None = None
    ) -> PyTree:
        """The tree of an array for each column. `wrap` may change each leaf before it goes in."""
        leaves = list(arrays)
        if not self._are_as_sent(leaves):
            faults: list[Fault] = []
            leaves = [_received(*pair, faults) for pair in zip(self.columns, leaves)]
            _shared_axes(self.columns, leaves, faults)
            raise_faults(faults)
        for index, dtype in self._sent_as_bits:
            leaves[index] = from_plain(leaves[index], dtype)
        if wrap is not None:
            leaves = list(map(wrap, self.columns, leaves))
        leaves += map(snapshot, self.constants.values())
        return self.structure.unflatten(self._pick_leaves(leaves))

    def _are_as_sent(self, arrays: Sequence[Any]) -> bool:
        """Whether they are NumPy's, of the wire's types, and share their leading axes."""
        leading = None
        for array, (shape, dtype) in zip(arrays, self._sent):
            if type(array) is not _ndarray or array.dtype != dtype:
                return False
            if leading is None:
                leading = array.shape[: array.ndim - len(shape)]
            if array.shape != leading + shape:
                return False
        return True

    def match(self, tree: PyTree, reference: str) -> tuple[dict[Path, Any], list[Fault]]:
        """What `tree` has at each leaf's path, or `ABSENT`, whatever its classes."""
        found, faults = match(self.structure, tree, reference=reference)
        return dict(zip(self.structure.paths, found)), faults

    def from_builtins(self, value: PyTree, reference: str) -> PyTree:
        """The user's classes, from one step as `Codec.encode` or `to_builtins` gives it."""
        found, faults = match(self.structure, value, "statics", reference)
        leaves: list[Any] = [
            self.constants.get(i, x) if x is ABSENT else x for i, x in enumerate(found)
        ]
        raise_faults(faults + missing_leaves(self.structure.paths, leaves, reference))
        for index, column, sent in zip(self.leaf_indices, self.columns, self._sent):
            if is_array(leaf := leaves[index]) and (leaf.shape, leaf.dtype) == sent:
                leaves[index] = from_plain(leaf, column.dtype)
        return self.structure.unflatten(leaves)


def _wire_layout(structure: Structure, columns: Mapping[int, Column]) -> PyTree:
    """The wire's containers, around each column's leaf index. Stored data depends on this.

    Named children go in a dict, and are left out if nothing in them travels. Others go in a
    tuple, where `()` keeps the place of such a child.
    """
    nothing = ()

    def contain(nodedef: NodeDef, children: list[object]) -> object:
        if all(child is nothing for child in children):
            return nothing
        if nodedef.kind in ("sequence", "custom"):
            return tuple(children)
        named = dict(zip(map(str, nodedef.keys), children))
        return {key: named[key] for key in sorted(named) if named[key] is not nothing}

    indices: list[object] = [i if i in columns else nothing for i in range(structure.leaf_count)]
    return structure.fold_without_paths(indices, contain)


def _changed_constant(path: Path, leaf: object, constant: object) -> Fault:
    fault = changed(path, "this", leaf, constant, _LIKE)
    if not (isinstance(constant, enum.Enum) and isinstance(constant, int)):
        return fault
    remedy = "An IntEnum in `like` stays in the codec. To send one, give `like` an integer there."
    return fault._replace(remedy=remedy)


def _encode_leaf(column: Column, leaf: object, faults: list[Fault]) -> HostArray | None:
    """The leaf's wire array; or None, and a fault."""
    if leaf is ABSENT:
        return None
    if is_tracer(leaf):
        cause = "a traced value has no data to encode."
        faults.append(Fault(column.path, cause, "Call encode outside jit."))
        return None
    wanted = LeafType("numpy", column.shape, column.dtype, column.weak)
    if (array := fit(leaf, wanted, column.path, faults, _LIKE)) is None:
        return None
    is_key = dtype_kind(array.dtype) == "key"
    return fetch(to_plain(array if is_key else fetch(array)))


def _received(column: Column, value: Any, faults: list[Fault]) -> Array | None:
    """`value` as an array of the wire's dtype; or None, and a fault."""
    wanted = column.wire_dtype
    if is_python_number(value):
        return fit(value, LeafType("numpy", (), wanted), column.path, faults, "the wire")
    if fault := reading_fault(value, column.path):
        faults.append(fault)
        return None
    if isinstance(value, jax.Array):
        # Without x64, JAX has narrowed the 64-bit arguments of jit before they get here.
        if value.dtype in (wanted, canonical(wanted)):
            return value
    elif hasattr(value, "__array__") and (value := to_numpy(value)).dtype == wanted:
        return value  # type: ignore[no-any-return]
    sent = show_array(column.wire_shape, wanted)
    cause = f"this is {show_leaf(value)}, but the codec sends {sent}."
    faults.append(Fault(column.path, cause, "Decode with a codec like the one that encoded it."))
    return None


def _shared_axes(columns: Sequence[Column], arrays: Sequence[Any], faults: list[Fault]) -> Shape:
    """The leading axes of all `arrays`, and a fault for each array whose shape doesn't fit."""
    leading, misfits = shared_leading_axes(arrays, [column.wire_shape for column in columns])
    for index in misfits:
        column, array = columns[index], arrays[index]
        shape = array.shape[: array.ndim - len(column.wire_shape) + len(column.shape)]
        faults.append(shape_fault(column.path, shape, column.shape, leading, _LIKE))
    return leading

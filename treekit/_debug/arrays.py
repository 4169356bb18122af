"""Any library's arrays, as a report needs them: where they are now, and what is in them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from treekit._core.compat import CONCRETE_ARRAY_TYPES, enable_x64, is_ref
from treekit._core.dtypes import HostArray, dtype_kind, fetch, key_format, needs_x64, number_dtype
from treekit._core.errors import TreeError
from treekit._core.leaves import LeafType, is_deleted, is_shaped, leaf_type, to_numpy
from treekit._core.objects import attributes, is_python_object, ragged_class

T = TypeVar("T")
Shaped: TypeAlias = Any
"""An array of any library, or what stands for one."""
_TYPE_FIELDS = frozenset({"shape", "dtype", "ndim", "size", "weak_type", "sharding", "name"})


def array_type(value: Shaped) -> LeafType | None:
    """The type of an array, with its sharding even if JAX may move it. None for other leaves."""
    if type(value) in CONCRETE_ARRAY_TYPES:
        aval = value.aval
        return LeafType("jax", aval.shape, aval.dtype, aval.weak_type, value.sharding)
    if isinstance(value, jax.core.ShapedArray):
        return LeafType("struct", value.shape, value.dtype, value.weak_type)
    if not (type(value) is np.ndarray or is_shaped(value)):
        return None
    found = leaf_type(value)
    if found.kind == "jax":  # PRNG keys
        return found._replace(sharding=getattr(value, "sharding", None))
    return found._replace(kind="foreign") if found.kind == "spec" and is_ref(value) else found


def number_type(number: complex) -> LeafType:
    """A Python number, as JAX takes it."""
    return LeafType("number", (), number_dtype(number), not isinstance(number, bool))


def size_of(array: LeafType) -> int:
    """The number of elements, or 0 if an axis has no fixed length."""
    is_fixed = all(isinstance(n, (int, np.integer)) and n >= 0 for n in array.shape)
    return math.prod(map(int, array.shape)) if is_fixed else 0


def item_bytes(array: LeafType) -> int:
    if dtype_kind(array.dtype) == "key":
        return 4 * math.prod(key_format(array.dtype).shape)
    return int(getattr(array.dtype, "itemsize", 0))


def is_readable(array: LeafType) -> bool:
    """Whether `read` takes it. A tracer has no values, and a sparse matrix none for NumPy."""
    return array.kind not in ("tracer", "struct", "spec")


def is_valueless(value: Shaped, array: LeafType) -> bool:
    """Whether it has nothing but a shape and a dtype. A spec with bounds has more."""
    if array.kind == "spec":
        return not hasattr(type(value), "__getitem__") and other_state(value) == {}
    return not is_readable(array)


def other_state(value: object) -> dict[str, object] | None:
    """What a spec holds besides its type and its name. None if Python can't see all of it."""
    if not is_python_object(value):
        return None
    state = attributes(value)
    return {name: item for name, item in state.items() if name.lstrip("_") not in _TYPE_FIELDS}


def call_outside_trace(function: Callable[..., T], array: Shaped, *more: object) -> T:
    """Call JAX on a concrete array, outside whatever trace or mesh the caller is in.

    Both belong to a thread, and a new thread is the one way out of them that JAX allows.
    """

    def call() -> T:
        with enable_x64(needs_x64(array.dtype)):
            return function(array, *more)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def read(array: Shaped) -> HostArray:
    """The elements, on the host. A PRNG key gives its data, which has one more axis."""
    if type(array) is np.ndarray and array.dtype.isnative:
        return array
    if type(array) in CONCRETE_ARRAY_TYPES:
        return np.asarray(array) if array.is_fully_addressable else call_outside_trace(fetch, array)
    if is_ref(array):
        array = call_outside_trace(operator.getitem, array, ...)
    if isinstance(array, jax.Array) and dtype_kind(array.dtype) == "key":
        return read(call_outside_trace(jax.random.key_data, array))
    return array if isinstance(array, np.ma.MaskedArray) else to_numpy(array)


def blocks(array: HostArray, most: int) -> Iterator[HostArray]:
    """The elements in row-major order, as vectors whose lengths follow from the shape alone."""
    if array.size <= most:
        yield array.ravel()
    elif rows := most * len(array) // array.size:
        yield from (array[start : start + rows].ravel() for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from blocks(row, most)


def as_floats(block: HostArray, is_wide: bool) -> HostArray:
    """In float64, or else in float32, which takes half of the time to work on."""
    if block.dtype == jax.dtypes.bfloat16:  # half of a float32, and three times as quick as a cast
        block = np.left_shift(block.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return block.astype(np.float64 if is_wide else np.float32, copy=False)


class Rows(NamedTuple):
    """A `Ragged`'s arrays. Stacked ones have `batch` leading axes before their own."""

    offsets: list[Shaped]
    values: Shaped
    values_type: LeafType
    batch: int
    is_concrete: bool

    def used_offsets(self) -> list[HostArray]:
        """Each level's offsets, less those of the rows that lie in spare capacity."""
        levels = [read(self.offsets[0])]
        for offsets in map(read, self.offsets[1:]):
            rows = levels[-1][..., -1:]
            index = np.minimum(np.arange(rows.max(initial=0) + 1), rows)
            levels.append(np.take_along_axis(offsets, index.clip(0, offsets.shape[-1] - 1), -1))
        return levels

    def used_mask(self) -> HostArray:
        """Which of the values belong to a row. It has the values' axes, up to the packed one."""
        capacity = self.values.shape[self.batch]
        return np.asarray(np.arange(capacity) < self.used_offsets()[-1][..., -1:])


def rows_of(value: Shaped) -> Rows | None:
    """None unless `value` is a `Ragged` of arrays: `jax.tree.map` can put anything in one."""
    ragged = ragged_class() or ()
    offsets = []
    while isinstance(value, ragged):
        try:
            offsets.append(value.offsets)
        except TreeError:  # They have been changed, and stand for no rows.
            return None
        value = value.values
    if not offsets:
        return None
    arrays = *offsets, value
    found = [array for array in map(array_type, arrays) if array and array.shape]
    if len(found) < len(arrays):
        return None
    *levels, values = found
    rank = len(levels[0].shape)
    if len(values.shape) < rank or any(len(level.shape) != rank for level in levels):
        return None
    if any(dtype_kind(level.dtype) != "integer" or not level.shape[-1] for level in levels):
        return None
    is_concrete = all(map(is_readable, found)) and not any(map(is_deleted, arrays))
    return Rows(offsets, value, values, rank - 1, is_concrete)

"""Reads and writes pyarrow's list arrays."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

from treekit._core.dtypes import Array, aligned_empty
from treekit._core.errors import import_extra, tree_error
from treekit.ragged import _offsets
from treekit.ragged._known import is_traced
from treekit.ragged._offsets import Packed
from treekit.ragged._values import cast

Arrow: TypeAlias = Any
"""A pyarrow array. pyarrow is optional, and has no type stubs."""


def from_arrow(array: Arrow, dtype: DTypeLike | None) -> Packed:
    pa = import_extra("pyarrow", "pyarrow", "Ragged.from_arrow")
    if not isinstance(array, pa.Array | pa.ChunkedArray):
        cause = f"a {type(array).__name__} is not a pyarrow Array or ChunkedArray."
        raise tree_error(None, cause, 'Pass one column, such as table["tokens"].')
    # Not combine_chunks: it copies even one chunk, and overflows on many.
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    chunks = [chunk for chunk in chunks if len(chunk)] or [pa.array([], array.type)]
    lists = pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType
    # Each level's offsets, or its one length if it is a fixed-size list; and its number of rows.
    levels: list[tuple[Array | int, int]] = []
    while True:
        _refuse_nulls(chunks, len(levels))
        kind, rows = chunks[0].type, sum(map(len, chunks))
        if isinstance(kind, pa.FixedSizeListType):
            levels.append((kind.list_size, rows))
        elif isinstance(kind, lists):
            levels.append((_read_offsets(pa, chunks), rows))
        else:
            break
        chunks = [chunk.flatten() for chunk in chunks]  # Unlike `values`, this heeds a slice.
    if not levels:
        cause = f"the Arrow type {kind} is not a list."
        remedy = "Pass an array of lists. For an extension type, pass its storage."
        raise tree_error(None, cause, remedy)
    shape = [rows]
    while len(levels) > 1 and isinstance(size := levels[-1][0], int):
        shape[:1] = levels.pop()[1], size
    offsets = [
        _offsets.uniform(rows, level) if isinstance(level, int) else level for level, rows in levels
    ]
    return Packed(tuple(offsets), _read_values(pa, chunks, dtype).reshape(shape))


def _refuse_nulls(chunks: list[Arrow], axis: int) -> None:
    if nulls := sum(chunk.null_count for chunk in chunks):
        cause = f"the Arrow array has {nulls} null(s) along axis {axis}, and a Ragged has no nulls."
        remedy = "Fill them in or drop them first, with pyarrow.compute's fill_null or drop_null."
        raise tree_error(None, cause, remedy)


def _read_offsets(pa: ModuleType, chunks: list[Arrow]) -> Array:
    first = chunks[0]
    if len(chunks) == 1 and len(first) and isinstance(first, pa.ListArray):
        offsets: Array = first.offsets.to_numpy()
        if offsets[0] == 0:
            _offsets.valid_offsets(offsets, len(first.values))
            return offsets
    lengths = np.concatenate([chunk.value_lengths().to_numpy() for chunk in chunks])
    return _offsets.from_lengths(lengths, int(lengths.sum(dtype=np.int64)))


def _read_values(pa: ModuleType, chunks: list[Arrow], dtype: DTypeLike | None) -> Array:
    kind = chunks[0].type
    if pa.types.is_null(kind):  # Arrow's type for lists that are all empty.
        pieces = [np.zeros(0, jax.dtypes.canonicalize_dtype(float))]
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        pieces = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
    else:
        cause = f"JAX has no dtype for the Arrow type {kind}."
        remedy = "Cast the values to integers, floats or bools, or pick one field of a struct."
        raise tree_error(None, cause, remedy)
    dtype = pieces[0].dtype if dtype is None else np.dtype(dtype)
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        cause = f"JAX would narrow {dtype} values to {narrow}."
        remedy = f"Ask for that with dtype=jnp.{narrow}, or turn on jax_enable_x64."
        raise tree_error(None, cause, remedy)
    parts = [cast(piece, dtype, asked=True) for piece in pieces]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts, out=aligned_empty((sum(map(len, pieces)),), dtype))


def to_arrow(packed: Packed) -> Arrow:
    pa = import_extra("pyarrow", "pyarrow", "Ragged.to_arrow")
    if is_traced(packed.values, *packed.levels):
        raise tree_error(None, "a traced Ragged has no data to export.", "Export it outside jit.")
    dtype = packed.values.dtype
    if not (isinstance(dtype, np.dtype) and dtype.isbuiltin == 1 and dtype.kind in "biuf"):
        cause = f"Arrow has no type for {dtype}."
        raise tree_error(None, cause, "Convert the values first, as in r.astype(jnp.float32).")
    levels, count = [], packed.rows
    for offsets in packed.levels:
        levels.append(offsets[: count + 1])
        count = int(levels[-1][-1])
    values = np.asarray(packed.values)[:count]
    array = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        kind = pa.list_(array.type, values.shape[axis])
        array = pa.Array.from_buffers(
            kind, math.prod(values.shape[:axis]), [None], children=[array]
        )
    for offsets in reversed(levels):
        array = pa.ListArray.from_arrays(pa.array(offsets), array)
    return array

"""Between packed values and separate rows.

Concrete rows are copied on the host, since XLA would compile anew for every set of lengths.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.columns import end_to_end
from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import Array, HostArray, canonical, fetch, jax_can_hold
from treekit._core.errors import tree_error
from treekit._core.paths import Keys, show_value
from treekit.ragged import _offsets
from treekit.ragged._host import adopt, blank, bucket, check_count, extended
from treekit.ragged._known import is_traced
from treekit.ragged._offsets import Packed
from treekit.ragged._values import (
    cast,
    common_dtype,
    is_key,
    joined,
    read,
    readable,
    resized,
    to_operand,
)

_MAX_DEPTH = 32
_SMALL_ROW = 4096  # bytes, of which a second copy costs less than a NumPy view of a JAX array
_ARRAYS = CONCRETE_ARRAY_TYPES | {np.ndarray}


def from_rows(
    rows: Sequence[Any],
    capacity: _offsets.Sizes,
    open_row: Callable[[object], object] = lambda row: row,
    path: Keys | None = None,
) -> Packed:
    """Pack arrays, and lists of numbers or of rows. A `Packed` stands for each of its rows.

    `open_row` may turn a row into a `Packed`. `path` is where they are in the user's trees.
    """
    lengths: list[Any] = []
    pieces: Sequence[Any] = []
    outer: set[int] = set()
    while rows or not lengths:
        sizes, inner, pieces = _alike_level(rows, path) or _any_level(rows, open_row, path)
        lengths.append(sizes)
        if inner and pieces:
            raise tree_error(
                None,
                f"some rows nest {len(lengths)} level(s) deep, and others deeper.",
                "Nest them alike: each list is a ragged level, and so is an array's first axis.",
            )
        outer.update(id(row) for row in (rows if inner else ()) if isinstance(row, list) and row)
        if not outer.isdisjoint(map(id, rows := inner)) or len(lengths) > _MAX_DEPTH:
            cause = f"a list is at two levels, or the rows nest over {_MAX_DEPTH} levels deep."
            raise tree_error(None, cause, "Does a list hold itself?")

    levels, size = [], len(lengths[0])
    for sizes, wanted in zip(lengths, _offsets.per_level(capacity, len(lengths), "capacity")):
        offsets = _offsets.with_rows(_offsets.running(np.asarray(sizes, np.int64)), size)
        count = check_count(int(offsets[-1]))
        size = bucket(count) if wanted is None else check_count(wanted)
        levels.append((_offsets.fitting(offsets, size) if size < count else offsets).astype("i4"))
    return Packed(tuple(levels), concatenate(pieces, count, size, path))


_Level = tuple[Any, Sequence[Any], Sequence[Any]]
"""The lengths of a level's rows; then the next level's rows, or the pieces of the values."""


def _alike_level(rows: Sequence[Any], path: Keys | None) -> _Level | None:
    """`_any_level` with no Python for each row, if all are plain arrays or all plain lists."""
    classes = set(map(type, rows))
    if classes and all(map(libraries.is_tensor_class, classes)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # One needs more care.
            return _alike_level([row.numpy() for row in rows], path)
    if not (classes <= _ARRAYS or classes <= {list, tuple}):
        return None
    try:
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
    except TypeError:  # a scalar
        return None
    if classes <= _ARRAYS:
        return sizes, [], rows
    items: list[Any] = functools.reduce(operator.iadd, rows, [])
    if items and (values := numbers(items, path)) is not None:
        return sizes, [], [values]
    classes = set(map(type, items))
    are_rows = classes <= {list, tuple} or (classes <= _ARRAYS and all(x.ndim for x in items))
    return (sizes, items, []) if are_rows else None


def _any_level(rows: Sequence[Any], open_row: Callable[[object], Any], path: Keys | None) -> _Level:
    sizes: list[int] = []
    inner, pieces = list[Any](), list[Any]()
    for row in map(open_row, rows):
        if isinstance(row, Packed):
            used = cut(row, 0, row.rows)
            sizes += np.diff(used.levels[0]).tolist()
            if used.depth > 1:
                inner.append(Packed(used.levels[1:], used.values))
            else:
                pieces.append(used.values)
        elif not _is_row(row):
            raise tree_error(
                None,
                f"{show_value(row)} stands where a row should, and has no length.",
                "Make every row an array of one or more axes, or a list, all nested equally deep.",
            )
        elif isinstance(row, list | tuple) and (not row or any(map(_is_row, row))):
            sizes.append(len(row))
            inner += row
        else:
            needs_jax = isinstance(row, list | tuple) and (is_traced(*row) or is_key(row[0]))
            pieces.append(to_operand(row, path) if needs_jax else read(row, path))
            sizes.append(len(pieces[-1]))
    return sizes, inner, pieces


def _is_row(item: object) -> bool:
    if isinstance(item, list | tuple | range):
        return True
    return bool(
        libraries.tensor_shape(item) if libraries.is_tensor(item) else getattr(item, "shape", ())
    )


def numbers(items: Sequence[Any], path: Keys | None) -> Array | None:
    """`items` as a vector, if they are Python's numbers or NumPy's of one dtype."""
    cls, count = type(items[0]), len(items)
    # `struct` is the quickest reader. For an integer dtype it takes only integers that fit.
    if cls is int or (cls is float and operator.countOf(map(type, items), float) == count):
        dtype = canonical(np.dtype(int)) if cls is int else np.dtype(float)
        with contextlib.suppress(struct.error, TypeError):
            return np.frombuffer(struct.pack(f"{count}{dtype.char}", *items), dtype)
    classes = set(map(type, items))
    is_numpy = len(classes) == 1 and isinstance(items[0], np.number | np.bool_)
    return read(items, path) if is_numpy or classes <= {bool, int, float, complex} else None


def concatenate(pieces: Sequence[Any], count: int, size: int, path: Keys | None = None) -> Any:
    """`pieces`, which are `count` elements in all, end to end. Zeros follow, up to `size`."""
    # An empty row has no say in the dtype, nor in the shape if it is a bare `np.array([])`.
    for alike in pieces, (x for x in pieces if x.shape != (0,)):
        if (values := _concatenate_alike(list(alike), count, size, path)) is not None:
            return values
    pieces = [read(piece, path) for piece in pieces]
    typical = [piece for piece in pieces if len(piece)]
    shaped = typical + [piece for piece in pieces if not len(piece) and piece.ndim > 1]
    shapes = list(dict.fromkeys(piece.shape[1:] for piece in shaped)) or [()]
    if len(shapes) > 1:
        raise tree_error(
            None,
            f"the rows' elements have different shapes, {shapes[0]} and {shapes[1]}.",
            "Rows may differ along their first axis only. For another ragged level, nest lists.",
        )
    dtypes = {piece.dtype for piece in typical or shaped or pieces} or {np.dtype(float)}
    if keys := [piece for piece in pieces if is_key(piece)]:
        if len(dtypes) > 1:
            cause = f"the rows mix {sorted(map(str, dtypes))}."
            raise tree_error(None, cause, "Give them one kind of key.")
        data = concatenate([jax.random.key_data(piece) for piece in keys], count, size)
        return jax.random.wrap_key_data(adopt(data), impl=jax.random.key_impl(keys[0]))
    dtype = common_dtype([*map(canonical, dtypes)])
    if is_traced(*typical):
        return resized(joined([cast(readable(piece), dtype, path) for piece in typical]), size)
    values, start = blank(size, count, np.empty((0, *shapes[0]), dtype)), 0
    # Rows are checked in runs, since checking many short ones costs more than one more copy.
    for _, run in itertools.groupby(typical, lambda piece: piece.dtype):
        part = cast(np.concatenate([*map(fetch, run)]), dtype, path)
        values[start : (start := start + len(part))] = part
    return values


def _concatenate_alike(
    pieces: Sequence[Any], count: int, size: int, path: Keys | None
) -> HostArray | None:
    """None unless `pieces` have one dtype and shape of element, which NumPy checks as it copies."""
    first: Any = next(iter(pieces), None)
    if type(first) not in _ARRAYS or not (first.dtype.isnative and jax_can_hold(first.dtype)):
        return None
    dtype = canonical(first.dtype)
    values = blank(size if dtype == first.dtype else count, count, first)
    try:
        is_small = type(first) is not np.ndarray and values.nbytes < _SMALL_ROW * len(pieces)
        if is_small and _are_alike(pieces):
            pieces = [end_to_end(pieces, first.dtype).reshape(values[:count].shape)]
        np.concatenate(pieces, out=values[:count], casting="no")
    except (TypeError, ValueError, RuntimeError):  # They differ, or one can't be read as it is.
        return None
    return values if dtype == first.dtype else extended(np.asarray(cast(values, dtype, path)), size)


def _are_alike(arrays: Sequence[Array]) -> bool:
    dtypes, shapes = (set(map(operator.attrgetter(name), arrays)) for name in ("dtype", "shape"))
    return len(dtypes) == len({shape[1:] for shape in shapes}) == 1


def to_rows(packed: Packed) -> list[Any]:
    """Each row as an array, which is a NumPy view if it can be, or as a `Packed`."""
    outer, *inner = _concrete_levels(packed)
    values, bounds = readable(packed.values), itertools.pairwise(outer.tolist())
    if not inner:
        return [values[start:stop] for start, stop in bounds]
    return [cut(Packed(tuple(inner), values), *bound) for bound in bounds]


def cut(packed: Packed, start: int, stop: int) -> Packed:
    """The rows from `start` up to `stop`, with no spare capacity."""
    rebased = []
    for offsets in _concrete_levels(packed):
        rebased.append(offsets[start : stop + 1] - offsets[start])
        start, stop = int(offsets[start]), int(offsets[stop])
    return Packed(tuple(rebased), readable(packed.values)[start:stop])


def _concrete_levels(packed: Packed) -> Sequence[Array]:
    if is_traced(*packed.levels):
        raise tree_error(
            None,
            "the offsets are traced, so a row has no static shape.",
            "Take rows apart outside jit and vmap. Inside, r[i : i + 1] gives a Ragged of one row.",
        )
    return packed.levels


def row(packed: Packed, number: int) -> Packed:
    rows = packed.rows
    if not -rows <= number < rows:
        raise IndexError(f"row {number} is out of range for {rows} rows")
    one = cut(packed, number % rows, number % rows + 1)
    return Packed(one.levels[1:], one.values)

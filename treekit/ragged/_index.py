"""`r[key]`: picks rows, and positions and slices within them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known, _offsets, _rows
from treekit.ragged._gather import Choice, gather
from treekit.ragged._host import MAX_ELEMENTS, moved
from treekit.ragged._known import is_traced, namespace, unless
from treekit.ragged._offsets import Packed, Sizes

_ALL = slice(None)


class _BadKeyError(Exception):
    pass


def index(packed: Packed, key: object) -> Packed:
    """`packed[key]`, for the keys that `Ragged.__getitem__` takes."""
    if type(key) is int:
        return _rows.row(packed, key)
    try:
        return _index(packed, key if isinstance(key, tuple) else (key,))
    except _BadKeyError:
        raise tree_error(
            None,
            f"the shape {packed.shape} can't be indexed by {show_value(key)}.",
            "Index the rows with an int, a slice or a vector, and later axes with ints and slices. "
            "For a traced row, write r[jnp.array([i])]. For a Ragged of bools, r.filter(mask).",
        ) from None


def _index(packed: Packed, key: tuple[object, ...]) -> Packed:
    parts = _one_for_each_axis(key, packed.ndim)
    (rows, *ragged), element = parts[: packed.depth + 1], parts[packed.depth + 1 :]
    if any(part is None for part in (rows, *ragged)):
        raise _BadKeyError
    if not all(map(_is_everything, element)):
        packed = packed._replace(values=_index_elements(packed.values, (_ALL, *element)))
    axis = 1
    if isinstance(rows, slice):
        # A bare r[:] gives the smallest capacity, like any other range of rows.
        packed = packed if _is_everything(rows) and len(key) != 1 else _slice_rows(packed, rows)
    else:
        is_vector = isinstance(rows, list | range | tuple) or getattr(rows, "ndim", 0) == 1
        if not isinstance(ragged[0], slice) and (is_vector or packed.depth == 1):
            packed = _pick_pairs(packed, _row_numbers(rows, packed), _integers(ragged.pop(0)))
        elif is_vector:
            packed = _entries(packed, _row_numbers(rows, packed), [None] * packed.depth)
        else:
            return _in_row(_rows.row(packed, _static(rows)), ragged)
    for part in ragged:
        if not isinstance(part, slice):
            packed = _pick(packed, axis, _integers(part, shapes=[()]))
        else:
            packed = packed if _is_everything(part) else slice_along(packed, axis, part)
            axis += 1
    return packed


def _in_row(row: Packed, key: Sequence[object]) -> Packed:
    if all(map(_is_everything, key)):
        return row
    if row.depth:
        return _index(row, tuple(key))
    return row._replace(values=_index_elements(row.values, tuple(key)))


def _one_for_each_axis(key: tuple[object, ...], ndim: int) -> list[object]:
    dots = [at for at, part in enumerate(key) if part is ...]
    missing = ndim - sum(part is not None and part is not ... for part in key)
    if len(dots) > 1 or missing < 0:
        raise _BadKeyError
    at = dots[0] if dots else len(key)
    return [*key[:at], *[_ALL] * missing, *key[at + 1 :]]


def _is_everything(part: object) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _static(number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:  # It is no integer, or is traced.
        raise _BadKeyError from None


def _static_slice(part: slice) -> slice:
    bounds = [None if n is None else _static(n) for n in (part.start, part.stop, part.step)]
    if bounds[2] == 0:
        raise _BadKeyError
    return slice(*bounds)


def _integers(index: object, shapes: Sequence[tuple[int, ...]] | None = None) -> Array:
    """An int or a vector of them as int32. What that can't hold is still out of any range."""
    if isinstance(index, int) and not isinstance(index, bool):
        index = min(max(index, -MAX_ELEMENTS), MAX_ELEMENTS)
    xp = namespace(*jax.tree.leaves(index))
    try:
        array = xp.asarray(index)
    except (TypeError, ValueError):
        raise _BadKeyError from None
    has_shape = array.ndim <= 1 if shapes is None else array.shape in shapes
    if not has_shape or (array.size and array.dtype.kind not in "iu"):
        raise _BadKeyError
    if array.size and not np.can_cast(array.dtype, np.int32):
        array = xp.clip(array, -MAX_ELEMENTS if array.dtype.kind == "i" else 0, MAX_ELEMENTS)
    narrow: Array = array if array.dtype == np.int32 else array.astype(np.int32)
    return narrow


def _index_elements(values: Array, key: tuple[object, ...]) -> Any:
    basic = tuple(
        part if part is None else _static_slice(part) if isinstance(part, slice) else _static(part)
        for part in key
    )
    np.broadcast_to(0, values.shape)[basic]  # JAX would clamp an index out of range.
    return moved(lambda x: x[basic], values)


def _slice_rows(packed: Packed, part: slice) -> Packed:
    rows = range(packed.rows)[_static_slice(part)]
    if rows.step == 1 and not is_traced(*packed.levels):
        return _rows.from_rows([_rows.cut(packed, rows.start, max(rows.start, rows.stop))], None)
    return take(packed, rows, None)


def take(packed: Packed, rows: object, capacity: Sizes) -> Packed:
    try:
        source = _row_numbers(rows, packed)
        if not source.ndim:
            raise _BadKeyError
    except _BadKeyError:
        cause = f"{show_value(rows)} does not pick from {packed.rows} rows."
        remedy = "Pass a vector of integers, or a concrete one that has a bool for each row."
        raise tree_error(None, cause, remedy) from None
    return _entries(packed, source, _offsets.per_level(capacity, packed.depth, "capacity"))


def _entries(packed: Packed, source: Array, capacities: Sequence[int | None]) -> Packed:
    keeps_room = is_traced(*packed.levels[:1]) and set(capacities) == {None}
    is_safe = keeps_room and not is_traced(source) and len(np.unique(source)) == len(source)
    choice = Choice(source, len(source))
    return gather([packed], choice, ["take", source], None if is_safe else capacities)


def _row_numbers(rows: object, packed: Packed) -> Array:
    """`rows` as numbers from 0, checked to be in range."""
    count = packed.rows
    is_mask = isinstance(rows, jax.Array | np.ndarray) and rows.dtype == bool
    if is_mask or (isinstance(rows, list) and {*map(type, rows)} in ({bool}, {np.bool_})):
        if is_traced(rows) or np.asarray(rows).shape != (count,):
            raise _BadKeyError
        rows = np.flatnonzero(np.asarray(rows))
    given = _integers(rows)
    numbers = namespace(given).where(given < 0, given + count, given)
    _known.derived(numbers, "rows", given, count)
    cause = f"row {{given}} is out of range for {count} rows."
    remedy = "Give row numbers that are less than len(r)."
    return unless(numbers, (given < -count) | (given >= count), cause, remedy, given=given)


def _pick(packed: Packed, axis: int, position: Array) -> Packed:
    """The entry at `position` in every row along `axis`, which goes."""
    outer, offsets, inner = packed.split(axis)
    rows = np.arange(len(offsets) - 1, dtype=np.int32)
    count = outer.used() if outer.depth else len(rows)
    source = _located(offsets, rows, position, count, axis)
    result = gather([inner], Choice(source, count), ["pick", position, offsets, *outer.levels])
    return Packed(outer.levels + result.levels, result.values)


def _pick_pairs(packed: Packed, rows: Array, positions: Array) -> Packed:
    """The entry at each of `positions` in its one of `rows`, as NumPy pairs two index arrays."""
    if len({rows.size, positions.size} - {1}) > 1:
        raise _BadKeyError
    xp = namespace(rows, positions)
    rows, positions = xp.broadcast_arrays(rows, positions)
    _, offsets, inner = packed.split(1)
    source = _located(offsets, rows.reshape(-1), positions.reshape(-1), rows.size, 1)
    result = _entries(inner, source, [None] * inner.depth)
    return result if rows.ndim else result._replace(values=result.values[0])


def _located(offsets: Array, rows: Array, position: Array, count: Array | int, axis: int) -> Array:
    """Where `position` is in each of `rows`. The first `count` are checked to be long enough."""
    xp = namespace(offsets, rows, position, count)
    starts, ends = _offsets.take(offsets, rows), _offsets.take(offsets, rows + 1)
    source: Array = xp.where(position < 0, ends, starts) + position
    needed = xp.where(position < 0, -position, xp.minimum(position, MAX_ELEMENTS - 1) + 1)
    if is_traced(offsets) and not is_traced(position):
        reach = np.where(position < 0, -1 - position, position).max(initial=-1)
        if reach < _known.lengths(offsets).low:
            return source
    lengths = ends - starts
    short = ((lengths < needed) | (needed < 0)) & (xp.arange(len(rows), dtype=np.int32) < count)
    cause = f"row {{number}} has {{length}} element(s) along axis {axis}, "
    cause += "so it is too short and can't be indexed by {index}."
    remedy = "r.first(fill) and r.last(fill) give a value for an empty row, "
    remedy += "and a slice suits any row."
    index = xp.broadcast_to(position, rows.shape)
    return unless(source, short, cause, remedy, number=rows, length=lengths, index=index)


def slice_along(packed: Packed, axis: int, part: slice) -> Packed:
    """Python's slice of every row along `axis`. A bound may be traced, or differ by row."""
    outer, offsets, inner = packed.split(axis)
    step = _static_slice(slice(None, None, part.step)).step or 1
    step = min(max(step, -MAX_ELEMENTS), MAX_ELEMENTS)
    shapes: list[tuple[int, ...]] = [(), (packed.rows,)] if axis == 1 else [()]
    given = [None if n is None else _integers(n, shapes) for n in (part.start, part.stop)]
    xp = namespace(offsets, *given)
    lengths = _offsets.lengths_of(offsets)
    low, high = (0, lengths) if step > 0 else (-1, lengths - 1)
    start, stop = (
        default if n is None else xp.minimum(xp.maximum(xp.where(n < 0, n + lengths, n), low), high)
        for n, default in zip(given, (low, high) if step > 0 else (high, low))
    )
    if given[0] is given[1] is None and abs(step) == 1:  # The lengths stay, and so may the leaf.
        new, runs = packed.levels[axis - 1], offsets
    else:
        span = stop - start if step > 0 else start - stop
        new = runs = _offsets.running(xp.where(span > 0, (span - 1) // abs(step) + 1, 0))
        _known.note_slice(new, offsets, given[0], given[1], step)
    choice = Choice.of_runs(offsets[:-1] + start, runs, inner.rows, step, concrete=inner.depth > 0)
    result = gather([inner], choice, ["slice", offsets, *given, step])
    return Packed((*outer.levels, new, *result.levels), result.values)

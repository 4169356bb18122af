"""Picks rows, and elements within rows. Indexing, filtering and joining all end in `gather`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, HostArray, bit_width, dtype_kind
from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known, _offsets, _rows
from treekit.ragged._known import checked, is_traced, jit, namespace
from treekit.ragged._mesh import sharded_alike
from treekit.ragged._offsets import MAX_ELEMENTS, Sizes
from treekit.ragged._packed import Packed, matched
from treekit.ragged._segments import Segments, indices, lookup, segment_ids
from treekit.ragged._values import fill_value, joined, where

# Each element is looked up in every source, so more than these are joined first.
_MOST_SOURCES = 3


class Choice(NamedTuple):
    """The index of each entry to copy. Those from `used` on are spare, and come out empty."""

    source: Array
    used: Array | int

    @classmethod
    def of_runs(
        cls, starts: Array, offsets: Array, capacity: int, step: int = 1, concrete: bool = False
    ) -> Choice:
        """For each row of `offsets`, as many entries as it is long, from its one of `starts` on.

        Ask for a `concrete` choice where more offsets will be worked out from it.
        """
        count = _offsets.end_of(offsets)
        if not concrete or is_traced(starts, offsets):
            return cls(_expand(starts, offsets, capacity, step), count)
        offsets = np.asarray(offsets, np.int64)
        first = np.repeat(np.asarray(starts) - step * offsets[:-1], np.diff(offsets))
        source = (first + step * np.arange(len(first))).astype(np.int32)
        return cls(np.pad(source, (0, capacity - len(source))), count)


def gather(
    arrays: Sequence[Packed],
    choice: Choice,
    recipe: Sequence[object],
    capacities: Sequence[int | None] | None = None,
) -> Packed:
    """The chosen entries along the first axis of `arrays`, which count as one, end to end.

    `recipe` names the choice, for `_known`. Without `capacities` no entry is chosen twice, so the
    result fits in the room that `arrays` have. With them, each level is checked to fit. None then
    stands for a bucket that is large enough, or for the room that `arrays` have if that is unknown.
    """
    levels, depth = [], arrays[0].depth
    for level in range(depth):
        room = [array.capacities[level + 1] for array in arrays]
        parts = [array.levels[level] for array in arrays]
        xp, pieces = namespace(*choice, *parts), sharded_alike(parts, parts)
        bases = itertools.accumulate(room, initial=0)
        starts = xp.concatenate([xp.asarray(part)[:-1] + base for part, base in zip(pieces, bases)])
        lengths = xp.concatenate([_offsets.lengths_of(part) for part in pieces])
        starts, lengths = (_offsets.take(each, choice.source) for each in (starts, lengths))
        lengths = xp.where(xp.arange(len(lengths), dtype=np.int32) < choice.used, lengths, 0)
        if capacities is None:
            offsets, capacity = _offsets.running(lengths), _offsets.check_count(sum(room))
        else:
            offsets, capacity = _offsets.within(lengths, capacities[level], sum(room))
        recipe = [*recipe, *parts, len(offsets)]
        levels.append(_known.derived(offsets, *recipe))
        choice = Choice.of_runs(starts, offsets, capacity, concrete=level + 1 < depth)
    values = sharded_alike([array.values for array in arrays], [choice.source])
    return Packed(tuple(levels), _copy(values, *choice))


@jit(2, 3)
def _expand(starts: Array, offsets: Array, capacity: int, step: int) -> jax.Array:
    first = jnp.asarray(starts) - step * jnp.asarray(offsets)[:-1]
    return lookup(first, segment_ids(offsets, capacity)) + step * indices(capacity)


@jit()
def _copy(arrays: Sequence[jax.Array], source: Array, count: Array | int) -> jax.Array:
    dtype = arrays[0].dtype
    if dtype_kind(dtype) == "integer" and bit_width(dtype) < 8:  # Older XLA can't gather these.
        return _copy([values.astype(np.int8) for values in arrays], source, count).astype(dtype)
    if len(arrays) > _MOST_SOURCES:
        arrays = [joined(arrays)]
    source = jnp.where(indices(len(source)) < count, source, -1)
    result = jnp.zeros_like(arrays[0], shape=(len(source), *arrays[0].shape[1:]))
    for values in arrays:
        result = where((source >= 0) & (source < len(values)), lookup(values, source), result)
        source = source - len(values)
    return result


_ALL = slice(None)


class _BadKeyError(Exception):
    pass


def index(packed: Packed, key: object) -> Packed:
    """`packed[key]`, for the keys that `Ragged.__getitem__` takes."""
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


def _static(number: object) -> int:
    if not isinstance(number, SupportsIndex) or is_traced(number):
        raise _BadKeyError
    try:
        return operator.index(number)
    except TypeError:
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
    if not isinstance(index, int | list | tuple | range | np.generic | np.ndarray | jax.Array):
        raise _BadKeyError
    xp = namespace(*jax.tree.leaves(index))
    try:
        array = xp.asarray(index)
    except (TypeError, ValueError):
        raise _BadKeyError from None
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise _BadKeyError
    if shapes is not None and array.shape not in shapes:
        raise _BadKeyError
    if array.size and not np.can_cast(array.dtype, np.int32):
        array = xp.clip(array, -MAX_ELEMENTS if array.dtype.kind == "i" else 0, MAX_ELEMENTS)
    narrow: Array = array if array.dtype == np.int32 else array.astype(np.int32)
    return narrow


def _index_elements(values: jax.Array, key: tuple[object, ...]) -> jax.Array:
    basic = tuple(
        part if part is None else _static_slice(part) if isinstance(part, slice) else _static(part)
        for part in key
    )
    np.broadcast_to(0, values.shape)[basic]  # JAX would clamp an index out of range.
    return values[basic]


def _slice_rows(packed: Packed, part: slice) -> Packed:
    rows = range(packed.rows)[_static_slice(part)]
    if rows.step == 1 and not is_traced(*packed.levels):
        return _rows.row_range(packed, rows.start, max(rows.start, rows.stop))
    return take(packed, rows, None)


def take(packed: Packed, rows: object, capacity: Sizes) -> Packed:
    try:
        source = _row_numbers(rows, packed)
        if not source.ndim:
            raise _BadKeyError
    except _BadKeyError:
        raise tree_error(
            None,
            f"{show_value(rows)} does not pick from {packed.rows} rows.",
            "Pass a vector of integers, or a concrete one that has a bool for each row.",
        ) from None
    return _entries(packed, source, _offsets.per_level(capacity, packed.depth, "capacity"))


def _entries(packed: Packed, source: Array, capacities: Sequence[int | None]) -> Packed:
    once_each = not is_traced(source) and len(np.unique(source)) == len(source)
    is_safe = once_each and is_traced(*packed.levels[:1]) and set(capacities) == {None}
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
    outside = (given < -count) | (given >= count)
    numbers = namespace(given).where(given < 0, given + count, given)
    numbers = checked(numbers, outside.any(), _explain_row, outside, given, count)
    return _known.derived(numbers, "rows", given, count)


def _explain_row(outside: HostArray, rows: HostArray, count: HostArray) -> TreeError:
    return tree_error(
        None,
        f"row {rows[outside][0]} is out of range for {count} rows.",
        "Give row numbers that are less than len(r).",
    )


def _pick(packed: Packed, axis: int, position: Array) -> Packed:
    """The entry at `position` in every row along `axis`, which goes."""
    outer, offsets, inner = packed.split(axis)
    rows = np.arange(len(offsets) - 1, dtype=np.int32)
    count = _offsets.end_of(outer.tight()[-1]) if outer.depth else len(rows)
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
    short = ((ends - starts < needed) | (needed < 0)) & (
        xp.arange(len(rows), dtype=np.int32) < count
    )
    evidence = short, rows, ends - starts, xp.broadcast_to(position, rows.shape), axis
    return checked(source, short.any(), _explain_short, *evidence)


def _explain_short(
    short: HostArray, rows: HostArray, lengths: HostArray, index: HostArray, axis: HostArray
) -> TreeError:
    at = short.argmax()
    return tree_error(
        None,
        f"row {rows[at]} has {lengths[at]} element(s) along axis {axis}, so it is too short and "
        f"can't be indexed by {index[at]}.",
        "r.first(fill) and r.last(fill) give a value for an empty row, and a slice suits any row.",
    )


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
        default if n is None else xp.clip(xp.where(n < 0, n + lengths, n), low, high)
        for n, default in zip(given, (low, high) if step > 0 else (high, low))
    )
    span = stop - start if step > 0 else start - stop
    new = _offsets.running(xp.where(span > 0, (span - 1) // abs(step) + 1, 0))
    recipe = ["slice", offsets, *given, step]
    if given[0] is given[1] is None and abs(step) == 1:
        new = packed.levels[axis - 1]
    elif is_traced(new):
        _known.noted(
            new,
            _sliced(_known.lengths(offsets), given[0], given[1], step) or _known.result_of(*recipe),
        )
    starts = _offsets.take(offsets, np.arange(len(lengths), dtype=np.int32)) + start
    runs = offsets if new is packed.levels[axis - 1] else new
    choice = Choice.of_runs(starts, runs, inner.rows, step, concrete=inner.depth > 0)
    result = gather([inner], choice, recipe)
    return Packed((*outer.levels, new, *result.levels), result.values)


def _sliced(
    lengths: _known.Lengths, start: Array | None, stop: Array | None, step: int
) -> _known.Lengths | None:
    """What a slice makes of `lengths`, if it drops a fixed number and keeps at most another."""
    if step != 1 or any(n is not None and (is_traced(n) or n.ndim) for n in (start, stop)):
        return None
    first, last = 0 if start is None else int(start), math.inf if stop is None else int(stop)
    if first >= 0:
        if last < 0:
            return lengths.changed(int(last) - first)
        return lengths.changed(-first, max(last - first, 0))
    if stop is None:
        return lengths.changed(0, -first)
    return lengths.changed(int(last), max(last - first, 0)) if last < 0 else None


def filter_by(packed: Packed, mask: Packed) -> Packed:
    if not 0 < mask.depth <= packed.depth or mask.values.ndim != 1 or mask.values.dtype != bool:
        raise tree_error(
            None,
            f"a {mask.values.dtype} mask of the shape {mask.shape} can't filter the shape "
            f"{packed.shape}.",
            "Pass a Ragged with one bool for each element, such as r > 0, r.map(predicate) or "
            "r.with_values(bools). To pick whole rows, write r[mask].",
        )
    packed, keep = matched(packed, mask)
    outer, offsets, inner = packed.split(mask.depth)
    xp = namespace(offsets, keep)
    wanted = xp.asarray(keep) & (xp.arange(len(keep), dtype=np.int32) < _offsets.end_of(offsets))
    before = _offsets.running(wanted.astype(np.int32))
    recipe = ["filter", offsets, mask.values]
    new = _known.derived(before[xp.asarray(offsets)], *recipe)
    if xp is np:
        source: Array = np.argsort(~wanted, kind="stable").astype(np.int32)
    else:
        target = jnp.where(wanted, before[:-1], len(keep))
        source = jnp.zeros_like(target).at[target].set(indices(len(keep)), mode="drop")
    result = gather([inner], Choice(source, _offsets.end_of(new)), recipe)
    return Packed((*outer.levels, new, *result.levels), result.values)


def edge(packed: Packed, fill: object, last: bool) -> Packed:
    """The first or last element of each innermost row, and `fill` for an empty one."""
    outer, offsets, inner = packed.split(packed.depth)
    shape = (len(offsets) - 1, *inner.values.shape[1:])
    filling = fill_value(fill, packed.values.dtype, shape[1:] if outer.depth else shape, "fill")
    return Packed(outer.levels, _edge(inner.values, offsets, filling, last))


@jit(3)
def _edge(values: jax.Array, offsets: Array, fill: jax.Array, last: bool) -> jax.Array:
    starts, ends = offsets[:-1], offsets[1:]
    return where(starts < ends, lookup(values, jnp.asarray(ends - 1 if last else starts)), fill)


def positions(packed: Packed) -> Packed:
    return packed._replace(values=_positions(packed.tight()[-1], len(packed.values)))


@jit(1)
def _positions(offsets: Array, capacity: int) -> jax.Array:
    segments = Segments.of(offsets, capacity)
    return where(segments.in_use, segments.positions)

"""Picks rows and elements. Indexing, filtering, joining and splitting all end in `gather`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, bit_width, dtype_kind
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _host, _known, _offsets, _rows
from treekit.ragged._host import MAX_ELEMENTS, like, moved, on_host, reshaped
from treekit.ragged._known import is_traced, jit, namespace, unless
from treekit.ragged._mesh import sharded_alike
from treekit.ragged._offsets import Packed, Sizes, lined_up, matched, with_lengths_of
from treekit.ragged._segments import indices, lookup, segment_ids
from treekit.ragged._values import (
    cast,
    common_dtype,
    fill_value,
    joined,
    readable,
    to_operand,
    where,
)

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
        if is_traced(starts, offsets) or not (concrete or on_host()):
            return cls(_expand(starts, offsets, capacity, step), offsets[-1])
        source, stride = np.zeros(capacity, np.int32), np.int32(step)
        first = (starts - stride * offsets[:-1]).repeat(_offsets.lengths_of(offsets))
        np.add(first, stride * np.arange(len(first), dtype=np.int32), out=source[: len(first)])
        return cls(source, len(first))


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
        starts = xp.concatenate([part[:-1] + base for part, base in zip(pieces, bases)])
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
    if not on_host(*values, *choice):
        return Packed(tuple(levels), _copy(values, *choice))
    whole = np.concatenate(values) if len(values) > 1 else np.asarray(values[0])
    result, used = _host.blank(len(choice.source), int(choice.used), whole), slice(choice.used)
    whole.take(choice.source[used], 0, result[used], "clip")
    return Packed(tuple(levels), like(result, *values))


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
        raise tree_error(
            None,
            f"{show_value(rows)} does not pick from {packed.rows} rows.",
            "Pass a vector of integers, or a concrete one that has a bool for each row.",
        ) from None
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
    runs = offsets if new is packed.levels[axis - 1] else new
    choice = Choice.of_runs(offsets[:-1] + start, runs, inner.rows, step, concrete=inner.depth > 0)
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
    recipe = ["filter", offsets, mask.values]
    if is_traced(offsets, keep):
        wanted = jnp.asarray(keep) & (indices(len(keep)) < offsets[-1])
        before = jnp.asarray(_offsets.running(wanted.astype(np.int32)))
        new: Array = _known.derived(before[offsets], *recipe)
        target = jnp.where(wanted, before[:-1], len(keep))
        source: Array = jnp.zeros_like(target).at[target].set(indices(len(keep)), mode="drop")
    else:
        kept = np.flatnonzero(np.asarray(keep)[: offsets[-1]]).astype(np.int32)
        new, source = kept.searchsorted(offsets).astype(np.int32), _host.extended(kept, len(keep))
    result = gather([inner], Choice(source, new[-1]), recipe)
    return Packed((*outer.levels, new, *result.levels), result.values)


def edge(packed: Packed, fill: object, last: bool) -> Packed:
    """The first or last element of each innermost row, and `fill` for an empty one."""
    outer, offsets, inner = packed.split(packed.depth)
    shape = (len(offsets) - 1, *inner.values.shape[1:])
    filling = fill_value(fill, packed.values.dtype, shape[1:] if outer.depth else shape, "fill")
    if not on_host(inner.values, filling):
        return Packed(outer.levels, _edge(inner.values, offsets, filling, last))
    result, real = np.full(shape, filling), offsets[:-1] < offsets[1:]
    source = offsets[1:] - 1 if last else offsets[:-1]
    result[real] = np.asarray(inner.values).take(source[real], 0)
    return Packed(outer.levels, like(result, inner.values))


@jit(3)
def _edge(values: jax.Array, offsets: Array, fill: jax.Array, last: bool) -> jax.Array:
    starts, ends = offsets[:-1], offsets[1:]
    return where(starts < ends, lookup(values, jnp.asarray(ends - 1 if last else starts)), fill)


def positions(packed: Packed) -> Packed:
    offsets, capacity = packed.tight()[-1], len(packed.values)
    places = Choice.of_runs(0 * offsets[1:], offsets, capacity).source
    return packed._replace(values=packed._replace(values=places).zeroed(capacity))


def from_padded(padded: object, lengths: object) -> Packed:
    given = lengths if isinstance(lengths, tuple) and lengths and np.ndim(lengths[0]) else [lengths]
    values = to_operand(padded)
    outer = _offsets.integer_vector(given[0], "lengths")
    inner = [to_operand(level) for level in given[1:]]
    shapes = [level.shape for level in (outer, *inner)]
    if values.ndim <= len(shapes) or any(
        shape != values.shape[:axes] for axes, shape in enumerate(shapes, 1)
    ):
        raise tree_error(
            None,
            f"lengths of shape {', '.join(map(str, shapes))} do not suit a padded array of shape "
            f"{values.shape}.",
            "Pass [rows, longest, ...] with lengths [rows]. For two levels, pass "
            "[rows, outer, inner, ...] with a tuple of lengths, [rows] and [rows, outer].",
        )
    levels = []
    while True:
        rows, length = values.shape[:2]
        offsets = _offsets.from_lengths(outer, MAX_ELEMENTS)
        levels.append(_offsets.no_longer_than(offsets, length))
        starts = _offsets.uniform(rows, length)[:-1]
        choice = Choice.of_runs(starts, levels[-1], rows * length)
        merged = [reshaped(x, (rows * length, *x.shape[2:])) for x in (values, *inner)]
        values, *inner = (gather([Packed((), x)], choice, []).values for x in merged)
        if not inner:
            return Packed(tuple(levels), values)
        outer, *inner = inner


def concatenate(parts: Sequence[Packed], axis: int) -> Packed:
    if not any(part.depth for part in parts):
        raise tree_error(
            None, "concatenate was given no Ragged.", "For dense arrays, use jnp.concatenate."
        )
    ndim, depth = parts[0].ndim, max(part.depth for part in parts)
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise tree_error(
            None,
            f"axis={show_value(axis)} does not suit the shape {parts[0].shape}.",
            f"Give one axis from {-ndim} to {ndim - 1}.",
        )
    axis = int(axis) % ndim
    for part in parts:
        if part.ndim != ndim or _fixed(part, axis, depth) != _fixed(parts[0], axis, depth):
            raise tree_error(
                None,
                f"the shapes {parts[0].shape} and {part.shape} can't be joined along axis {axis}.",
                "Make all other axes agree. To add one element to each row, pass [rows, 1, ...], "
                "as from x[:, None] or jnp.broadcast_to.",
            )
    dtype = common_dtype([part.values for part in parts])
    parts = [_with_depth(part, depth) for part in parts]
    parts = [x if x.values.dtype == dtype else x.converted(lambda v: cast(v, dtype)) for x in parts]
    if axis > depth:
        first, columns = lined_up(parts)
        xp = np if on_host(*columns) else jnp
        return first._replace(values=moved(lambda *xs: xp.concatenate(xs, axis - depth), *columns))
    if axis:
        return _join_rows(parts, axis)
    if on_host(*(values := [part.values for part in parts])):
        _, *room = map(sum, zip(*(part.capacities for part in parts)))
        whole = _rows.from_rows(parts, tuple(room))
        return whole._replace(values=like(whole.values, *values))
    return _join_rows([part.as_one_row() for part in parts], 1).split(1)[2]


def _fixed(part: Packed, axis: int, depth: int) -> list[int | None]:
    return [size for at, size in enumerate(part.shape) if at != axis and not 0 < at <= depth]


def _with_depth(packed: Packed, depth: int) -> Packed:
    """`packed` with its first dense axes as ragged ones, up to `depth` levels."""
    while packed.depth < depth:
        rows, length, *element = packed.values.shape
        levels = (*packed.levels, _offsets.uniform(rows, length))
        packed = Packed(levels, reshaped(packed.values, (rows * length, *element)))
    return packed


def _join_rows(parts: Sequence[Packed], axis: int) -> Packed:
    first = parts[0]
    for part in parts[1:]:
        first = with_lengths_of(first, part, axis - 1)
    outer = first.split(axis)[0]
    rows = first.capacities[axis - 1]
    inner = [part.split(axis)[2] for part in parts]
    levels = [_offsets.with_rows(part.split(axis)[1], rows) for part in (first, *parts[1:])]
    capacity = _offsets.check_count(sum(part.rows for part in inner))

    # Row i of the result is one run from each part, in turn.
    xp, pieces = namespace(*levels), sharded_alike(levels, levels)
    bases = itertools.accumulate((part.rows for part in inner), initial=0)
    starts = xp.stack([level[:-1] + base for level, base in zip(pieces, bases)], 1)
    lengths = xp.stack([_offsets.lengths_of(level) for level in pieces], 1)
    runs = _offsets.running(lengths.reshape(-1))
    offsets = runs[:: len(parts)]
    if is_traced(offsets):
        _known.note_total(offsets, levels)
    choice = Choice.of_runs(starts.reshape(-1), runs, capacity, concrete=inner[0].depth > 0)
    result = gather(inner, choice, ["join", *levels])
    return Packed((*outer.levels, offsets, *result.levels), result.values)


class Deal(NamedTuple):
    """The `rows` of each part, in order. Those past the part's number `used` are made-up."""

    rows: Array
    used: Array


def deal(arrays: Sequence[Packed], n: int) -> Deal:
    """Longest first, to and fro, so that two parts differ by at most the longest row."""
    if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
        raise tree_error(
            None,
            f"n={show_value(n)} is not a number of parts.",
            "Give an int of 1 or more that is not traced, such as jax.device_count().",
        )
    count = arrays[0].rows
    sizes = [_offsets.lengths_of(array.spans(0)) for array in arrays if array.depth]
    xp = namespace(*sizes)
    longest_first = xp.lexsort([-sum(sizes, np.zeros(count, np.int32))])  # It is stable.
    turns = np.arange(count + -count % n).reshape(-1, n)
    turns[1::2] = turns[1::2, ::-1].copy()
    padded = xp.pad(longest_first, (0, turns.size - count), constant_values=count)
    rows = xp.sort(padded[turns.T], axis=1).astype(np.int32)
    return Deal(rows, (turns < count).sum(0, dtype=np.int32))


def dealt_places(deal: Deal, count: int) -> jax.Array:
    """Where each row went, counting through the rows of all parts."""
    places = namespace(deal.rows).argsort(deal.rows.reshape(-1))
    return _host.adopt(places[:count].astype(np.int32))


def dealt_parts(packed: Packed, deal: Deal, capacity: _offsets.Sizes) -> Packed:
    """The parts, stacked. By default their capacity is a bucket, or the whole's if traced."""
    capacities = _offsets.per_level(capacity, packed.depth, "capacity") if packed.depth else []
    if is_traced(deal.rows, *packed.levels):
        checked = capacities if set(capacities) - {None} else None
        stacked: Packed = jax.vmap(
            lambda *part: gather([packed], Choice(*part), ["split", part[0]], checked)
        )(*deal)
        return stacked
    spans: Array = np.arange(packed.rows + 1)
    for level, offsets in enumerate(packed.tight()):
        spans = offsets[spans]
        largest = np.append(np.diff(spans), 0)[deal.rows].sum(1).max(keepdims=True)
        if (wanted := capacities[level]) is None:
            capacities[level] = _host.bucket(largest.item())
        else:
            _offsets.fitting(largest, wanted)
    each = [gather([packed], Choice(*part), [], capacities) for part in zip(*deal)]
    levels = tuple(map(np.stack, zip(*(part.levels for part in each))))
    values = [readable(part.values)[None] for part in each]
    return Packed(levels, _rows.concatenate(values, len(each), len(each)))

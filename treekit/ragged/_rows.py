"""Between packed values and the other forms of rows: separate ones, and a padded array.

Concrete rows are copied on the host, since XLA would compile anew for every set of lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core import libraries
from treekit._core.dtypes import Array, HostArray, aligned_empty, canonical, fetch
from treekit._core.errors import tree_error
from treekit._core.paths import Keys, show_value
from treekit.ragged import _offsets
from treekit.ragged._known import is_traced, jit
from treekit.ragged._packed import Packed
from treekit.ragged._segments import Segments
from treekit.ragged._values import (
    adopt,
    cast,
    common_dtype,
    fill_value,
    is_key,
    is_too_wide,
    joined,
    read,
    resized,
    to_jax,
    where,
)

_MAX_DEPTH = 32


def from_rows(
    rows: Sequence[object],
    capacity: _offsets.Sizes,
    open_row: Callable[[object], object],
    path: Keys | None = None,
) -> Packed:
    """Pack arrays, lists of numbers or of rows, and what `open_row` turns into a `Packed`.

    `path` is where they are in the user's trees, for errors.
    """
    lengths: list[list[int]] = [[] for _ in range(_MAX_DEPTH)]
    pieces: list[Array] = []
    depths: set[int] = set()

    def visit(row: object, level: int) -> None:
        if level >= _MAX_DEPTH:
            raise tree_error(
                None, f"the rows nest over {_MAX_DEPTH} levels deep.", "Does a list hold itself?"
            )
        if isinstance(row := open_row(row), Packed):
            count = row.rows
            lengths[level].append(count)
            for inner_level, offsets in enumerate(_concrete_levels(row), level + 1):
                lengths[inner_level] += np.diff(offsets[: count + 1]).tolist()
                count = int(offsets[count])
            pieces.append(readable(row.values)[:count])
            depths.add(level + row.depth + 1)
            return
        if not _is_row(row):
            raise tree_error(
                None,
                f"{show_value(row)} stands where a row should, and has no length.",
                "Make every row an array of one or more axes, or a list, all nested equally deep.",
            )
        if isinstance(row, list | tuple) and (not row or any(map(_is_row, row))):
            lengths[level].append(len(row))
            for inner in row:
                visit(inner, level + 1)
        else:
            pieces.append(_piece(row, path))
            lengths[level].append(len(pieces[-1]))
            depths.add(level + 1)

    for row in rows:
        visit(row, 0)
    depth = max(1, sum(map(bool, lengths)), *depths)
    if depths - {depth}:
        raise tree_error(
            None,
            f"some rows nest {min(depths)} level(s) deep, and others {depth}.",
            "Nest them alike: each list is a ragged level, and so is an array's first axis.",
        )

    levels, size = [], len(rows)
    for level, wanted in zip(lengths, _offsets.per_level(capacity, depth, "capacity")):
        count = _offsets.check_count(sum(level))
        if wanted is not None and wanted < count:
            raise _offsets.explain_capacity(count, wanted)
        offsets = _offsets.with_rows(_offsets.from_lengths(np.array(level), count), size)
        levels.append(offsets)
        size = _offsets.bucket(count) if wanted is None else _offsets.check_count(wanted)
    return Packed(tuple(levels), concatenate(pieces, size, path))


def _is_row(item: object) -> bool:
    if isinstance(item, list | tuple | range):
        return True
    return bool(
        libraries.tensor_shape(item) if libraries.is_tensor(item) else getattr(item, "shape", ())
    )


def _piece(row: object, path: Keys | None) -> Array:
    if isinstance(row, list | tuple) and (is_traced(*row) or is_key(row[0])):
        return to_jax(row, path)
    return read(row, path)


def concatenate(pieces: Sequence[Array], size: int, path: Keys | None = None) -> jax.Array:
    """JAX or NumPy `pieces` end to end, then zeros up to `size` elements."""
    # An empty row has no say in the dtype, nor in the shape if it is a bare `np.array([])`.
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
            raise tree_error(
                None, f"the rows mix {sorted(map(str, dtypes))}.", "Give them one kind of key."
            )
        data = concatenate([jax.random.key_data(piece) for piece in keys], size)
        wrapped: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys[0]))
        return wrapped
    dtype = common_dtype([*map(canonical, dtypes)])
    if is_traced(*typical):
        return resized(joined([cast(readable(piece), dtype, path) for piece in typical]), size)
    values, start = aligned_empty((size, *shapes[0]), dtype), 0
    # Rows are checked in runs, since checking many short ones costs more than one more copy.
    for source, run in itertools.groupby(typical, lambda piece: piece.dtype):
        parts = [*map(fetch, run)]
        for part in parts if source == dtype else [cast(np.concatenate(parts), dtype, path)]:
            values[start : start + len(part)] = part
            start += len(part)
    values[start:].view(np.uint8)[...] = 0
    return adopt(values)


def to_rows(packed: Packed, start: int, stop: int) -> list[Packed]:
    """The rows from `start` up to `stop`, with no spare capacity."""
    outer, *inner = _concrete_levels(packed)
    values = readable(packed.values)
    bounds = itertools.pairwise(outer[start : stop + 1].tolist())
    return [_cut(inner, values, *bound) for bound in bounds]


def row_range(packed: Packed, start: int, stop: int) -> Packed:
    """The rows from `start` up to `stop` as one array, with its capacity in a bucket."""
    part = _cut(_concrete_levels(packed), readable(packed.values), start, stop)
    levels, size = [], stop - start
    for offsets in part.levels:
        levels.append(_offsets.with_rows(offsets, size))
        size = _offsets.bucket(int(offsets[-1]))
    return Packed(tuple(levels), concatenate([part.values], size))


def _cut(levels: Sequence[HostArray], values: Array, start: int, stop: int) -> Packed:
    rebased = []
    for offsets in levels:
        rebased.append(offsets[start : stop + 1] - offsets[start])
        start, stop = int(offsets[start]), int(offsets[stop])
    row = values[start:stop]
    return Packed(tuple(rebased), row if is_too_wide(row) else adopt(row))  # type: ignore[arg-type]


def readable(values: Array) -> Array:
    return values if is_traced(values) or is_key(values) else fetch(values)


def _concrete_levels(packed: Packed) -> list[HostArray]:
    if is_traced(*packed.levels):
        raise tree_error(
            None,
            "the offsets are traced, so a row has no static shape.",
            "Take rows apart outside jit and vmap. Inside, r[i : i + 1] gives a Ragged of one row.",
        )
    return [np.asarray(offsets) for offsets in packed.levels]


def row(packed: Packed, number: int) -> Packed:
    rows = packed.rows
    if not -rows <= number < rows:
        raise IndexError(f"row {number} is out of range for {rows} rows")
    return to_rows(packed, number % rows, number % rows + 1)[0]


def from_padded(padded: object, lengths: object) -> Packed:
    given = lengths if isinstance(lengths, tuple) and lengths and np.ndim(lengths[0]) else [lengths]
    values = to_jax(padded)
    outer = _offsets.integer_vector(given[0], "lengths")
    inner = [to_jax(level) for level in given[1:]]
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
        offsets = _offsets.from_lengths(outer, _offsets.MAX_ELEMENTS)
        levels.append(_offsets.no_longer_than(offsets, length))
        _offsets.check_count(rows * length)
        values, *inner = _squeeze([values, *inner], levels[-1])
        if not inner:
            return Packed(tuple(levels), values)
        outer, *inner = inner


@jit()
def _squeeze(arrays: list[jax.Array], offsets: Array) -> list[jax.Array]:
    """Merge the first two axes of each array, with the padding gone and zeros at the end."""
    rows, length = arrays[0].shape[:2]
    segments = Segments.of(offsets, rows * length)
    padding_before = jnp.arange(rows, dtype=jnp.int32) * length - offsets[:-1]
    source = jnp.arange(rows * length, dtype=jnp.int32) + segments.spread(padding_before)
    merged = [array.reshape(rows * length, *array.shape[2:]) for array in arrays]
    return [where(segments.in_use, array[source] if len(array) else array) for array in merged]


def to_padded(packed: Packed, length: _offsets.Sizes, fill: ArrayLike) -> jax.Array:
    values = packed.values
    if is_key(values):
        data = to_padded(packed._replace(values=jax.random.key_data(values)), length, fill)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(values))  # type: ignore[no-any-return]
    levels, lengths = [], []
    for offsets, wanted in zip(packed.tight(), _offsets.per_level(length, packed.depth, "length")):
        if wanted is None and is_traced(offsets):
            raise tree_error(
                None,
                "the offsets are traced, so the longest row's length is not known.",
                "Call to_padded(length), with a tuple of lengths if there are several levels.",
            )
        if wanted is None:
            wanted = int(_offsets.lengths_of(offsets).max(initial=0))
        levels.append(adopt(_offsets.no_longer_than(offsets, wanted)))
        lengths.append(wanted)
    return _pad(values, levels, fill_value(fill, values.dtype, (), "fill"), tuple(lengths))


@jit(3)
def _pad(
    values: jax.Array, levels: list[jax.Array], fill: jax.Array, lengths: tuple[int, ...]
) -> jax.Array:
    source = jnp.arange(len(levels[0]) - 1, dtype=jnp.int32)
    real = jnp.ones(source.shape, bool)
    for offsets, length in zip(levels, lengths):
        start, end = (offsets.at[source + side].get(mode="clip")[..., None] for side in (0, 1))
        source = start + jax.lax.broadcasted_iota(jnp.int32, (*source.shape, length), source.ndim)
        real = real[..., None] & (source < end)
    if not len(values):
        return jnp.full((*source.shape, *values.shape[1:]), fill)
    return where(real, values.at[source].get(mode="clip"), fill)

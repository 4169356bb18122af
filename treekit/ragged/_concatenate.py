"""Joins arrays along any axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known, _offsets, _rows
from treekit.ragged._array import Ragged, close_ragged, open_array
from treekit.ragged._gather import Choice, gather
from treekit.ragged._host import check_count, like, moved, on_host, reshaped
from treekit.ragged._known import is_traced, namespace
from treekit.ragged._merged import Merged, shifted, through
from treekit.ragged._mesh import on_its_mesh, sharded_alike
from treekit.ragged._offsets import Packed, lined_up, with_lengths_of
from treekit.ragged._values import cast, common_dtype, to_operand


@on_its_mesh
def concatenate(arrays: Iterable[Ragged | ArrayLike], axis: int = 1) -> Ragged:
    """Join each row with the same row of the other arrays, or with `axis=0`, join the batches.

    >>> r = tk.ragged.Ragged.from_rows([[1, 2], [], [3]])
    >>> start = jnp.full((3, 1), 9)
    >>> [row.tolist() for row in tk.ragged.concatenate([start, r])]
    [[9, 1, 2], [9], [9, 3]]

    A dense array stands for rows that all have one length. The axes before `axis` must agree.
    The result's capacity is the sum of the arrays' capacities.
    """
    if isinstance(arrays, Ragged | jax.Array | np.ndarray) or not isinstance(arrays, Iterable):
        cause = f"concatenate takes a list of arrays, not one {type(arrays).__name__}."
        raise tree_error(None, cause, "Write concatenate([a, b], axis=1).")
    given: list[Any] = list(arrays)
    if merged := [array for array in given if isinstance(array, Merged)]:
        given = [x if isinstance(x, Merged) else to_operand(x)[None] for x in given]
        joined: Ragged = through(concatenate, given, shifted(axis, merged[0].ndim))
        return joined
    return close_ragged(_joined([*map(open_array, given)], axis))


def _joined(parts: Sequence[Packed], axis: int) -> Packed:
    if not any(part.depth for part in parts):
        cause = "concatenate was given no Ragged."
        raise tree_error(None, cause, "For dense arrays, use jnp.concatenate.")
    ndim, depth = parts[0].ndim, max(part.depth for part in parts)
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        cause = f"axis={show_value(axis)} does not suit the shape {parts[0].shape}."
        raise tree_error(None, cause, f"Give one axis from {-ndim} to {ndim - 1}.")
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
    capacity = check_count(sum(part.rows for part in inner))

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

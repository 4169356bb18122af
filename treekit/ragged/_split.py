"""Shares rows out among parts of one shape, with about as many elements in each."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _offsets, _rows
from treekit.ragged._gather import Choice, gather
from treekit.ragged._host import bucket
from treekit.ragged._known import is_traced, namespace
from treekit.ragged._offsets import Packed, Sizes
from treekit.ragged._values import readable


def split(arrays: Sequence[Packed], n: int, capacity: Sizes) -> tuple[list[Packed], Array]:
    """The stacked parts of each array, and each row's place among the rows of all parts.

    Rows are dealt longest first, to and fro, so that two parts differ by at most the longest row.
    """
    if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
        cause = f"n={show_value(n)} is not a number of parts."
        remedy = "Give an int of 1 or more that is not traced, such as jax.device_count()."
        raise tree_error(None, cause, remedy)
    count = arrays[0].rows
    sizes = [_offsets.lengths_of(array.spans(0)) for array in arrays if array.depth]
    xp = namespace(*sizes)
    longest_first = xp.lexsort([-sum(sizes, np.zeros(count, np.int32))])  # It is stable.
    turns = np.arange(count + -count % n).reshape(-1, n)
    turns[1::2] = turns[1::2, ::-1].copy()
    padded = xp.pad(longest_first, (0, turns.size - count), constant_values=count)
    rows = xp.sort(padded[turns.T], axis=1).astype(np.int32)
    used = (turns < count).sum(0, dtype=np.int32)
    places = xp.argsort(rows.reshape(-1))[:count].astype(np.int32)
    return [_parts(array, rows, used, capacity) for array in arrays], places


def _parts(packed: Packed, rows: Array, used: Array, capacity: Sizes) -> Packed:
    """Each part's `rows`, of which `used` are real. The capacity is a bucket, or the whole's."""
    capacities = _offsets.per_level(capacity, packed.depth, "capacity") if packed.depth else []

    def part(rows: Array, used: Array) -> Packed:
        checked = capacities if set(capacities) - {None} else None
        return gather([packed], Choice(rows, used), ["split", rows], checked)

    if is_traced(rows, *packed.levels):
        return jax.vmap(part)(rows, used)
    spans: Array = np.arange(packed.rows + 1)
    for level, offsets in enumerate(packed.tight()):
        spans = offsets[spans]
        largest = np.append(np.diff(spans), 0)[rows].sum(1).max(keepdims=True)
        if (wanted := capacities[level]) is None:
            capacities[level] = bucket(largest.item())
        else:
            _offsets.fitting(largest, wanted)
    levels, values = zip(*map(part, rows, used))
    stacked = _rows.concatenate([readable(x)[None] for x in values], len(rows), len(rows))
    return Packed(tuple(map(np.stack, zip(*levels))), stacked)

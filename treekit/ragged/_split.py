"""Deals rows into parts of one shape, which hold about as many elements each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _offsets
from treekit.ragged._host import adopt, bucket
from treekit.ragged._index import Choice, gather
from treekit.ragged._known import is_traced, namespace
from treekit.ragged._offsets import Packed
from treekit.ragged._rows import concatenate
from treekit.ragged._values import readable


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


def index(deal: Deal, count: int) -> jax.Array:
    """Where each row went, counting through the rows of all parts."""
    places = namespace(deal.rows).argsort(deal.rows.reshape(-1))
    return adopt(places[:count].astype(np.int32))


def parts(packed: Packed, deal: Deal, capacity: _offsets.Sizes) -> Packed:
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
            capacities[level] = bucket(largest.item())
        else:
            _offsets.fitting(largest, wanted)
    each = [gather([packed], Choice(*part), [], capacities) for part in zip(*deal)]
    levels = tuple(map(np.stack, zip(*(part.levels for part in each))))
    values = [readable(part.values)[None] for part in each]
    return Packed(levels, concatenate(values, len(each), len(each)))

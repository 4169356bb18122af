"""Copies entries of ragged arrays into a new one. Indexing, filtering and joining all end here."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, bit_width, dtype_kind
from treekit.ragged import _known, _offsets
from treekit.ragged._checks import is_traced, jit, namespace
from treekit.ragged._packed import Packed
from treekit.ragged._segments import indices, lookup, segment_ids
from treekit.ragged._values import joined, where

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
        xp = namespace(*choice, *parts)
        bases = itertools.accumulate(room, initial=0)
        starts = xp.concatenate([xp.asarray(part)[:-1] + base for part, base in zip(parts, bases)])
        lengths = xp.concatenate([_offsets.lengths_of(part) for part in parts])
        starts, lengths = (_offsets.take(each, choice.source) for each in (starts, lengths))
        lengths = xp.where(xp.arange(len(lengths), dtype=np.int32) < choice.used, lengths, 0)
        if capacities is None:
            offsets, capacity = _offsets.running(lengths), _offsets.check_count(sum(room))
        else:
            offsets, capacity = _offsets.within(lengths, capacities[level], sum(room))
        recipe = [*recipe, *parts, len(offsets)]
        levels.append(_known.derived(offsets, *recipe))
        choice = Choice.of_runs(starts, offsets, capacity, concrete=level + 1 < depth)
    return Packed(tuple(levels), _copy([array.values for array in arrays], *choice))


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

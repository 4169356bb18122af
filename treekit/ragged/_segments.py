"""Kernels over the rows of one level.

The spare capacity is treated as one more row, with the id `rows`. No row affects another, so
whatever it holds stays there.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treekit.ragged._values import resized, where

# Up to this capacity, taking a row's elements one by one is fast enough.
_SMALL_CAPACITY = 4096
# This many float32 terms, added one by one, keep about four digits at worst.
_MOST_TERMS = 2**14
_BLOCK = 8
# A running total takes this many terms one by one before it starts afresh.
_RUN = 256


def on_cpu() -> bool:
    """Whether to pick the kernels that go step by step. Each kernel is right on any platform."""
    return jax.default_backend() == "cpu"


def accumulator(dtype: Any) -> Any:
    """The dtype in which to add up values of `dtype`: in bfloat16, 256 + 1 is 256."""
    if dtype == jnp.bool_:
        return jnp.int32
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def segment_ids(offsets: Any, capacity: int) -> jax.Array:
    return _segment_ids(offsets, capacity, on_cpu())  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _segment_ids(offsets: Any, capacity: int, stepwise: bool) -> jax.Array:
    ends = jnp.zeros(capacity, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    if not stepwise:
        return jnp.cumsum(ends, dtype=jnp.int32)
    zero = jnp.zeros_like(ends, shape=())
    return jax.lax.scan(lambda count, more: (count + more,) * 2, zero, ends, unroll=8)[1]


class Segments(NamedTuple):
    offsets: jax.Array
    ids: jax.Array

    @classmethod
    def of(cls, offsets: Any, capacity: int) -> Segments:
        return cls(jnp.asarray(offsets), segment_ids(offsets, capacity))

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def in_use(self) -> jax.Array:
        return self.ids < self.rows

    def spread(self, per_row: jax.Array) -> jax.Array:
        """Each element's entry of `per_row`, and zero in the spare capacity."""
        table = resized(per_row, self.rows + 1)
        return table.at[self.ids].get(mode="promise_in_bounds", indices_are_sorted=True)

    def sum(self, values: jax.Array) -> jax.Array:
        return (
            _sum_by_blocks(self, values)
            if self._suits_blocks(values)
            else self._sum_in_parts(values)
        )

    def extreme(self, name: str, values: jax.Array, identity: Any) -> jax.Array:
        """Each row's "max" or "min". Nothing is differentiated through it."""
        values = jax.lax.stop_gradient(values)
        if not self._suits_blocks(values):
            return self._scatter(name, values, identity)
        combine = jnp.maximum if name == "max" else jnp.minimum
        heads, blocks, segments = self._blocks(combine, values, identity)
        return segments._scatter(name, blocks, heads)

    def _suits_blocks(self, values: jax.Array) -> bool:
        large = len(values) > max(_SMALL_CAPACITY, 2 * _BLOCK * self.rows)
        return large and jnp.issubdtype(values.dtype, jnp.floating)

    def _blocks(self, combine: Any, values: jax.Array, identity: Any) -> tuple[Any, Any, Segments]:
        """Reduce aligned blocks densely, which is faster than scattering every element.

        A block counts for the row that it starts in, up to that row's end. That leaves each row's
        head, the elements before its first block. Returns the heads, the blocks, and their rows.
        """
        count = -(-len(values) // _BLOCK)
        segments = Segments.of(-(-self.offsets // _BLOCK), count)
        starts, ends = self.offsets[:-1], self.offsets[1:]
        head_length = jnp.minimum(-starts % _BLOCK, ends - starts)
        block_length = segments.spread(ends) - jnp.arange(count, dtype=jnp.int32) * _BLOCK
        padding = [(0, count * _BLOCK - len(values))] + [(0, 0)] * (values.ndim - 1)
        grid = jnp.pad(values, padding).reshape(count, _BLOCK, *values.shape[1:])
        # Spelled out, these fuse into one pass. XLA's own reduction would first store the masks.
        heads = (
            where(head_length > i, values.at[starts + i].get(mode="clip"), identity)
            for i in range(_BLOCK - 1)
        )
        blocks = (where(block_length > i, grid[:, i], identity) for i in range(_BLOCK))
        return functools.reduce(combine, heads), functools.reduce(combine, blocks), segments

    def _sum_in_parts(self, values: jax.Array, initial: Any = 0) -> jax.Array:
        """Rounding error grows with the number of terms, so a long row is added up in parts."""
        capacity = len(values)
        if capacity <= _MOST_TERMS or not jnp.issubdtype(values.dtype, jnp.inexact):
            return self._scatter("add", values, initial)
        # A new part starts at each row, and at each multiple of 2 ** shift.
        shift = max(10, capacity.bit_length() // 2)
        part_ids = self.ids + (jnp.arange(capacity, dtype=jnp.int32) >> shift)
        part_count = self.rows + (capacity >> shift) + 1
        parts = jax.ops.segment_sum(
            values, part_ids, part_count, indices_are_sorted=True, mode="promise_in_bounds"
        )
        part_offsets = jnp.arange(self.rows + 1, dtype=jnp.int32) + (self.offsets >> shift)
        return Segments.of(part_offsets, part_count)._scatter("add", parts, initial)

    def _scatter(self, name: str, values: jax.Array, initial: Any) -> jax.Array:
        # The heads go in here. Combined afterwards, XLA would redo them for each use of a result.
        result = jnp.full_like(values, initial, shape=(self.rows, *values.shape[1:]))
        result = resized(result, self.rows + 1)
        update = getattr(result.at[self.ids], name)
        result = update(values, mode="promise_in_bounds", indices_are_sorted=True)
        return result[:-1]  # type: ignore[no-any-return]

    def cumsum(self, values: jax.Array, stepwise: bool) -> jax.Array:
        """Restarts in each row: subtracting from one long sum would cost digits and spread NaNs."""
        if stepwise:
            return _cumsum_by_runs(self.ids, values)

        def join(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
            return left[0] & right[0], where(right[0], left[1]) + right[1]

        return jax.lax.associative_scan(join, (_continues(self.ids), values))[1]  # type: ignore[no-any-return]


def _continues(ids: jax.Array) -> jax.Array:
    """Whether each element is in the same row as the one before it."""
    return jnp.zeros_like(ids, bool).at[1:].set(ids[1:] == ids[:-1])


def _cumsum_by_runs(ids: jax.Array, values: jax.Array) -> jax.Array:
    """Totals within short runs, plus what earlier runs carry over. One long run would drift."""

    def step(total: jax.Array, element: Any) -> tuple[jax.Array, jax.Array]:
        total = where(element[0], total) + element[1]
        return total, total

    position = jnp.arange(len(values), dtype=jnp.int32)
    zero = jnp.zeros_like(values, shape=values.shape[1:])
    totals = jax.lax.scan(step, zero, (_continues(ids) & (position % _RUN != 0), values))[1]
    if len(values) <= _RUN:
        return totals
    last_ids = ids[_RUN - 1 :: _RUN]
    carried = _cumsum_by_runs(last_ids, totals[_RUN - 1 :: _RUN])
    previous = position // _RUN - 1
    return totals + where((previous >= 0) & (last_ids[previous] == ids), carried[previous])


@jax.custom_jvp
def _sum_by_blocks(segments: Segments, values: jax.Array) -> jax.Array:
    heads, blocks, block_segments = segments._blocks(jnp.add, values, 0)
    return block_segments._sum_in_parts(blocks, heads)


# A scatter transposes to one gather, where the blocks would take many scatters.
@_sum_by_blocks.defjvp
def _sum_by_blocks_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _sum_by_blocks(*primals), primals[0]._sum_in_parts(tangents[1])

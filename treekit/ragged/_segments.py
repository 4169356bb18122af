"""Kernels over the rows of one level.

The spare capacity is treated as one more row, with the id `rows`. No row affects another, so
whatever it holds stays there. A single row, as for `axis=None`, is just a mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import Array, DType, is_inexact
from treekit.ragged._host import on_host
from treekit.ragged._known import jit
from treekit.ragged._values import resized, where

Combine = Callable[[jax.Array, jax.Array], jax.Array]

# Up to this capacity, taking a row's elements one by one is fast enough.
_SMALL_CAPACITY = 4096
# Rounding error grows with the number of terms that are added one by one. So sums are taken over
# blocks of this size, then over blocks of those sums, and so on.
_BLOCK = 16
_MOST_TERMS = 24
# Comparing every element with every offset is one small kernel, where a loop takes six to compile.
_MOST_COMPARISONS = 2**19


def on_cpu() -> bool:
    """Whether to pick the kernels that go step by step. Each kernel is right on any platform."""
    return jax.default_backend() == "cpu"


def accumulator(dtype: DType) -> DType:
    """The dtype in which to add up values of `dtype`: in bfloat16, 256 + 1 is 256."""
    if dtype == jnp.bool_:
        return np.dtype(np.int32)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def indices(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def lookup(table: jax.Array, index: Array) -> jax.Array:
    """`table[index]`, where an index out of range gives some entry, or zero if there are none."""
    if not len(table):
        return jnp.zeros_like(table, shape=index.shape + table.shape[1:])
    return jnp.take(table, index, axis=0, mode="clip")


def segment_ids(offsets: Array, capacity: int) -> Any:
    if on_host(offsets):
        lengths = np.append(offsets[1:], capacity) - offsets
        return np.arange(len(offsets), dtype=np.int32).repeat(lengths)
    return _segment_ids(offsets, capacity, on_cpu())


@jit(1, 2)
def _segment_ids(offsets: Array, capacity: int, stepwise: bool) -> jax.Array:
    if len(offsets) == 2 or len(offsets) * capacity <= _MOST_COMPARISONS:
        return (indices(capacity)[None] >= offsets[1:, None]).sum(0, np.int32)
    ends = jnp.zeros(capacity, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    if not stepwise:
        return jnp.cumsum(ends, dtype=jnp.int32)
    # Loops start from a zero that is data, as vmap over an explicit mesh axis needs.
    return jax.lax.scan(lambda count, more: (count + more,) * 2, offsets[0], ends, unroll=8)[1]


class Segments(NamedTuple):
    offsets: jax.Array
    ids: jax.Array

    @classmethod
    def of(cls, offsets: Array, capacity: int) -> Segments:
        return cls(jnp.asarray(offsets), segment_ids(offsets, capacity))

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def in_use(self) -> jax.Array:
        return self.ids < self.rows

    @property
    def positions(self) -> jax.Array:
        """Each element's index in its row."""
        return indices(len(self.ids)) - lookup(self.offsets, self.ids)

    def spread(self, per_row: jax.Array) -> jax.Array:
        """Each element's entry of `per_row`, and zero in the spare capacity."""
        if self.rows == 1:
            return where(
                self.in_use, jnp.broadcast_to(per_row, (len(self.ids), *per_row.shape[1:]))
            )
        if is_inexact(per_row.dtype) and len(self.ids) > _MOST_TERMS:
            return _spread(self, per_row)
        return lookup(resized(per_row, self.rows + 1), self.ids)

    def sum(self, values: jax.Array) -> jax.Array:
        return _sum_by_blocks(self, values) if self._suits_blocks(values) else self.scatter(values)

    def scatter(self, values: jax.Array) -> jax.Array:
        """`sum` for tangents. It transposes to one gather, where blocks take many scatters."""
        if self.rows == 1:
            return where(self.in_use, values).sum(0, values.dtype, keepdims=True)
        return _add_up(self.ids, values, self._filled(values, 0))

    def unscatter(self, per_row: jax.Array) -> jax.Array:
        """`spread` for tangents. It transposes to `scatter`, which keeps a long row's digits."""
        zeros = jnp.zeros_like(per_row, shape=(len(self.ids), *per_row.shape[1:]))
        spread: jax.Array = jax.vjp(self.scatter, zeros)[1](per_row)[0]
        return spread

    def extreme(
        self, name: Literal["max", "min"], values: jax.Array, identity: ArrayLike
    ) -> jax.Array:
        """Each row's largest or smallest value. It is not to be differentiated."""
        if self.rows == 1:
            reduction = jnp.max if name == "max" else jnp.min
            real = where(self.in_use, values, identity)
            return reduction(real, 0, keepdims=True, initial=identity)
        if self._suits_blocks(values):
            combine = jnp.maximum if name == "max" else jnp.minimum
            ids, values, result = self._blocks(combine, values, identity)
        else:
            ids, result = self.ids, self._filled(values, identity)
        update = result.at[ids].max if name == "max" else result.at[ids].min
        return update(values, mode="drop", indices_are_sorted=True)

    def _filled(self, values: jax.Array, initial: ArrayLike) -> jax.Array:
        return jnp.full_like(values, initial, shape=(self.rows, *values.shape[1:]))

    def _suits_blocks(self, values: jax.Array) -> bool:
        large = len(values) > max(_SMALL_CAPACITY, 2 * _BLOCK * self.rows)
        return large and self.rows != 1 and jnp.issubdtype(values.dtype, jnp.floating)

    def _blocks(
        self, combine: Combine, values: jax.Array, identity: ArrayLike
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Reduce aligned blocks densely, which is faster than scattering every element.

        A block counts for the row that it starts in, up to that row's end. That leaves each row's
        head, the elements before its first block. Returns the blocks' rows, the blocks, the heads.
        """
        count = -(-len(values) // _BLOCK)
        gap = -self.offsets & (_BLOCK - 1)
        ids = segment_ids(jax.lax.div(self.offsets + gap, np.int32(_BLOCK)), count)
        first, starts = indices(count) * _BLOCK, self.offsets[:-1]
        if len(values) % _BLOCK:  # Padding would copy the values.
            columns = [lookup(values, first + i) for i in range(_BLOCK)]
        else:
            columns = [jax.lax.slice_in_dim(values, i, None, _BLOCK) for i in range(_BLOCK)]
        # Spelled out, these fuse into one pass. XLA's own reduction would first store the terms.
        length = lookup(self.offsets, ids + 1) - first
        blocks = (where(length > i, column, identity) for i, column in enumerate(columns))
        # What is masked reads element 0, which stays in the cache.
        head = jnp.minimum(gap[:-1], jnp.diff(self.offsets))
        heads = (
            where(head > i, lookup(values, where(head > i, starts + i)), identity)
            for i in range(_BLOCK - 1)
        )
        return ids, _pairwise(combine, blocks), _pairwise(combine, heads)

    def cumsum(self, values: jax.Array, stepwise: bool) -> jax.Array:
        """Restarts in each row: subtracting from one long sum would cost digits and spread NaNs."""
        if stepwise:
            return _cumsum_by_blocks(self.ids, values)

        def join(
            left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]
        ) -> tuple[jax.Array, ...]:
            return left[0] & right[0], where(right[0], left[1]) + right[1]

        totals: jax.Array = jax.lax.associative_scan(join, (_continues(self.ids), values))[1]
        return totals


_Arguments = tuple[Segments, jax.Array]


def _pairwise(combine: Combine, terms: Iterable[jax.Array]) -> jax.Array:
    parts = list(terms)
    while len(parts) > 1:
        parts = [functools.reduce(combine, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]


def _add_up(ids: jax.Array, values: jax.Array, initial: jax.Array) -> jax.Array:
    """`initial` plus `jax.ops.segment_sum` for sorted `ids`, adding up a tree of blocks.

    A value goes to its block if the block starts in its row, and else straight to the row's total.
    The blocks are the values of the next round, and lie after the totals in one buffer.
    """
    sizes = [len(values)]
    while sizes[-1] > _MOST_TERMS and is_inexact(values.dtype):
        sizes.append(-(-sizes[-1] // _BLOCK))
    start = len(initial) + 1
    totals = jnp.zeros_like(values, shape=(start + sum(sizes[1:]), *values.shape[1:]))
    for size in sizes[1:]:
        block = jax.lax.div(indices(len(ids)), np.int32(_BLOCK))
        target = jnp.where(ids == lookup(ids, block * _BLOCK), start + block, ids)
        totals = totals.at[target].add(values, mode="promise_in_bounds")
        ids, values, start = ids[::_BLOCK], totals[start : start + size], start + size
    # A scatter comes last: XLA would redo a plain addition for each use of its result.
    return (initial + totals[: len(initial)]).at[ids].add(values, mode="drop")


@jax.custom_jvp
def _sum_by_blocks(segments: Segments, values: jax.Array) -> jax.Array:
    return _add_up(*segments._blocks(jnp.add, values, 0))


@_sum_by_blocks.defjvp
def _sum_by_blocks_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[jax.Array, jax.Array]:
    return _sum_by_blocks(*primals), primals[0].scatter(tangents[1])


@jax.custom_jvp
def _spread(segments: Segments, per_row: jax.Array) -> jax.Array:
    return lookup(resized(per_row, segments.rows + 1), segments.ids)


@_spread.defjvp
def _spread_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[jax.Array, jax.Array]:
    return _spread(*primals), primals[0].unscatter(tangents[1])


def _continues(ids: jax.Array) -> jax.Array:
    """Whether each element is in the same row as the one before it."""
    return jnp.zeros_like(ids, bool).at[1:].set(ids[1:] == ids[:-1])


def _cumsum_by_blocks(ids: jax.Array, values: jax.Array) -> jax.Array:
    """Running totals within blocks, plus what earlier blocks carry over."""

    def step(total: jax.Array, element: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        total = where(element[0], total) + element[1]
        return total, total

    position = indices(len(values))
    zero = where(ids[:1] < 0, values[:1]).sum(0, values.dtype)
    totals = jax.lax.scan(step, zero, (_continues(ids) & (position % _BLOCK != 0), values))[1]
    if len(values) <= _BLOCK:
        return totals
    last_ids = ids[_BLOCK - 1 :: _BLOCK]
    carried = _cumsum_by_blocks(last_ids, totals[_BLOCK - 1 :: _BLOCK])
    previous = position // _BLOCK - 1
    return totals + where((previous >= 0) & (last_ids[previous] == ids), carried[previous])

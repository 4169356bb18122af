"""The form in which every operation takes and returns ragged data."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit.ragged import _known, _offsets
from treekit.ragged._known import jit
from treekit.ragged._values import is_too_wide, resized, where


class Packed(NamedTuple):
    """The offsets of each ragged level, outermost first, and the innermost values.

    With no levels it is a dense array. The spare rows of an inner level may hold anything,
    offsets too: `tight` empties them.
    """

    levels: tuple[Array, ...]
    values: jax.Array

    @property
    def depth(self) -> int:
        return len(self.levels)

    @property
    def shape(self) -> tuple[int | None, ...]:
        if not self.levels:
            return self.values.shape
        return (len(self.levels[0]) - 1, *[None] * self.depth, *self.values.shape[1:])

    @property
    def rows(self) -> int:
        """The length of the first axis."""
        return len(self.levels[0]) - 1 if self.levels else len(self.values)

    @property
    def ndim(self) -> int:
        return self.depth + self.values.ndim

    @property
    def capacities(self) -> list[int]:
        """The number of rows, then each level's capacity."""
        return [*(len(offsets) - 1 for offsets in self.levels), len(self.values)]

    def tight(self) -> list[Array]:
        """The levels, with every spare row empty."""
        levels = list(self.levels[:1])
        for offsets in self.levels[1:]:
            levels.append(_offsets.tightened(offsets, levels[-1]))
        return levels

    def split(self, axis: int) -> tuple[Packed, Array, Packed]:
        """The levels outside the ragged `axis`, its own tight offsets, and the entries along it."""
        outer = Packed(self.levels[: axis - 1], self.values)
        return outer, self.tight()[axis - 1], Packed(self.levels[axis:], self.values)

    def spans(self, axis: int) -> Array:
        """The offsets, into `values`, of the entries along `axis`."""
        offsets, *inner = self.tight()[axis:]
        for level in inner:
            offsets = _offsets.take(level, offsets)
        return offsets

    def in_use(self) -> jax.Array:
        """A mask over `values` that is false in the spare capacity."""
        end = _offsets.end_of(self.tight()[-1])
        return _below(end, len(self.values))

    def zeroed(self) -> jax.Array:
        """`values` with zeros in the spare capacity."""
        if is_too_wide(values := self.values):
            values = values.copy()
            values[int(_offsets.end_of(self.tight()[-1])) :] = 0
            return values
        return where(self.in_use(), values)

    def with_capacity(self, capacity: _offsets.Sizes) -> Packed:
        wanted = _offsets.per_level(capacity, self.depth, "capacity")
        levels, rows = [], self.rows
        for offsets, old, new in zip(self.tight(), self.capacities[1:], wanted):
            new = old if new is None else _offsets.check_count(new)
            offsets = _offsets.with_rows(offsets, rows)
            levels.append(_offsets.fitting(offsets, new) if new < old else offsets)
            rows = new
        result = Packed(tuple(levels), resized(self.values, rows))
        return result._replace(values=result.zeroed())


@jit(1)
def _below(end: Array, capacity: int) -> jax.Array:
    return jnp.arange(capacity, dtype=jnp.int32) < end


def with_lengths_of(reference: Packed, other: Packed, depth: int) -> Packed:
    """`reference`, checked to have the lengths of `other` in its first `depth` levels."""
    if reference.rows != other.rows:
        raise tree_error(
            None,
            f"the shapes {reference.shape} and {other.shape} have different numbers of rows.",
            "Ragged arrays combine only where every row has the same length in both.",
        )
    levels = list(reference.levels)
    if not all(map(_known.equal, levels[:depth], other.levels)):
        for index, ours, theirs in zip(range(depth), reference.tight(), other.tight()):
            theirs = _offsets.with_rows(theirs, len(ours) - 1)
            levels[index] = _offsets.if_equal(levels[index], ours, theirs, index + 1)
    return reference._replace(levels=tuple(levels))


def matched(reference: Packed, other: Packed) -> tuple[Packed, jax.Array]:
    """`reference` checked against `other`'s levels, and `other`'s values at its capacity."""
    reference = with_lengths_of(reference, other, other.depth)
    return reference, resized(other.values, reference.capacities[other.depth])

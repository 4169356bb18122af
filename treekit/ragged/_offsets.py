"""Arithmetic and checks on offsets, and `Packed`. Concrete offsets are always NumPy's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, HostArray, fetch
from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known
from treekit.ragged._host import adopt, check_count, extended, moved, on_host
from treekit.ragged._known import checked, is_traced, jit, namespace, unless
from treekit.ragged._values import is_too_wide, read, resized, where

Sizes = int | tuple[int | None, ...] | None
SAME_LENGTHS = "Ragged arrays combine only where every row has the same length in both."


def per_level(sizes: Sizes, depth: int, name: str) -> list[int | None]:
    """The argument `name`, a size or a tuple of them, as one size or None for each level."""
    given = list(sizes) if isinstance(sizes, tuple | list) else [sizes] + [None] * (depth - 1)
    try:
        static = [None if size is None else operator.index(size) for size in given]
    except TypeError:
        static = []
    if len(static) != depth or any(size is not None and size < 0 for size in static):
        raise tree_error(
            None,
            f"{name}={show_value(sizes)} does not suit {depth} ragged level(s).",
            "Give an int that is neither traced nor negative, or a tuple with one for each level.",
        )
    return static


def integer_vector(vector: object, name: str) -> Array:
    """`vector` in a type that is safe to compute with: int64 in NumPy, or int32 if traced."""
    xp = namespace(*{type(leaf): leaf for leaf in jax.tree.leaves(vector)}.values())
    array: Array = fetch(read(vector)) if xp is np else xp.asarray(vector)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        cause = f"{name} must be a vector of integers, not {array.dtype}{list(array.shape)}."
        remedy = "Pass one axis of integers. For a batch of Ragged arrays, use jax.vmap."
        raise tree_error(None, cause, remedy)
    if xp is np:
        return array.astype(np.int64)
    narrow = array.astype(np.int32)
    if array.dtype.itemsize <= 4:
        return narrow
    return jnp.where(narrow.astype(array.dtype) == array, narrow, -1)  # No check accepts -1.


def valid_offsets(offsets: object, capacity: int) -> Array:
    """A user's offsets as int32, checked."""
    check_count(capacity)
    vector = integer_vector(offsets, "offsets")
    if not len(vector):
        raise tree_error(None, "offsets is empty.", "It has rows + 1 entries: [0] for no rows.")
    bad = (vector[0] != 0) | (vector[1:] < vector[:-1]).any() | (vector[-1] > capacity)
    vector = checked(vector, bad, _explain_offsets, vector, capacity).astype(np.int32)
    return _known.like(vector, offsets) if isinstance(offsets, jax.Array) else vector


def _explain_offsets(offsets: HostArray, capacity: int) -> TreeError:
    remedy = "Offsets start at 0, never fall, and end at or before len(values)."
    if offsets[0] != 0:
        return tree_error(None, f"offsets start at {offsets[0]}, not at 0.", remedy)
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        row = falls[0]
        cause = f"offsets fall from {offsets[row]} to {offsets[row + 1]} in row {row}."
        return tree_error(None, cause, remedy)
    cause = f"offsets end at {offsets[-1]}, which overruns the {capacity} values."
    return tree_error(None, cause, remedy)


def from_lengths(given: object, capacity: int) -> Array:
    """The checked offsets of rows of these lengths."""
    lengths = integer_vector(given, "lengths")
    offsets = within(lengths, capacity, _explain_lengths)
    return _known.derived(offsets, "lengths", given if isinstance(given, jax.Array) else lengths)


def within(lengths: Array, capacity: int, explain: _known.Explain) -> Array:
    """The offsets of rows of these lengths, unless `capacity` can't hold them."""
    check_count(capacity)
    offsets = running(lengths if is_traced(lengths) else lengths.astype(np.int64, copy=False))
    # A sum that overflows is negative on the way.
    bad = ((lengths < 0) | (offsets[1:] < 0) | (offsets[1:] > capacity)).any()
    return checked(offsets, bad, explain, lengths, capacity).astype(np.int32)


def running(lengths: Array) -> Array:
    """The offsets of rows of these lengths, unchecked."""
    if is_traced(lengths):
        return jnp.pad(jnp.cumsum(lengths, dtype=lengths.dtype), (1, 0))
    offsets = np.zeros(len(lengths) + 1, lengths.dtype)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def _explain_lengths(lengths: HostArray, capacity: int) -> TreeError:
    if len(negative := np.flatnonzero(lengths < 0)):
        row = negative[0]
        cause = f"row {row} has the negative length {lengths[row]}."
        return tree_error(None, cause, "Lengths are 0 or more.")
    return tree_error(
        None,
        f"the lengths add up to {sum(lengths.tolist()):,}, which overruns the {capacity} values.",
        "Pass values that hold every row.",
    )


def uniform(rows: int, length: int) -> Array:
    check_count(rows * length)
    return np.arange(rows + 1, dtype=np.int32) * np.int32(length)


def lengths_of(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def take(offsets: Array, rows: Array) -> Array:
    """Where `rows` start. With outer offsets as `rows`, this merges two levels into one."""
    xp = namespace(offsets, rows)
    if not len(offsets):
        return np.zeros(np.shape(rows), np.int32)
    taken: Array = xp.asarray(offsets).take(rows, mode="clip")
    return _known.derived(taken, "take", offsets, rows)


def tightened(offsets: Array, outer: Array) -> Array:
    """`offsets` with every row that `outer` leaves as spare made empty."""
    xp = namespace(offsets, outer)
    tight: Array = xp.minimum(offsets, take(offsets, outer[-1]))
    return tight if xp is np else _known.noted_tight(tight, offsets, outer)


def with_rows(offsets: Array, rows: int) -> Array:
    """`offsets` cut to `rows` rows, or extended with empty ones."""
    if len(offsets) == rows + 1:
        return offsets
    if not is_traced(offsets):
        return offsets.take(np.arange(rows + 1), mode="clip")
    kept = offsets[: rows + 1]
    longer = jnp.pad(kept, (0, rows + 1 - len(kept)), mode="edge")
    return _known.derived(longer, "with rows", offsets, rows)


def if_equal(offsets: Array, left: Array, right: Array, axis: int) -> Array:
    """`offsets`, once `left` and `right`, two arrays' offsets along `axis`, are seen to agree."""
    if _known.equal(left, right):
        return offsets
    ours, theirs = lengths_of(left), lengths_of(right)
    cause = f"the lengths along axis {axis} differ: "
    cause += "row {row} has {ours} elements in one array and {theirs} in the other."
    return unless(offsets, ours != theirs, cause, SAME_LENGTHS, ours=ours, theirs=theirs)


def fitting(offsets: Array, capacity: int) -> Array:
    """`offsets`, checked to end within `capacity`."""
    cause = f"a capacity of {capacity} is too small for {{count}} elements."
    remedy = "Give a capacity of {count} or more."
    return unless(offsets, offsets[-1] > capacity, cause, remedy, count=offsets[-1])


def no_longer_than(offsets: Array, length: int) -> Array:
    """`offsets`, checked to have no row longer than `length`."""
    if is_traced(offsets) and _known.lengths(offsets).high <= length:
        return offsets
    lengths = lengths_of(offsets)
    longest = lengths.max(initial=0)
    cause = f"row {{row}} has {{longest}} elements, more than the padded length of {length}."
    remedy = "Pad to a length of {longest} or more: rows are never truncated."
    bad = (lengths > length) & (lengths == longest)
    return unless(offsets, bad, cause, remedy, longest=longest)


class Packed(NamedTuple):
    """The form in which every operation takes and returns ragged data.

    It has the offsets of each ragged level, outermost first, and the innermost values, which are
    JAX's or NumPy's. With no levels it is a dense array. The spare rows of an inner level may hold
    anything, offsets too: `tight` empties them.
    """

    levels: tuple[Array, ...]
    values: Any

    @property
    def depth(self) -> int:
        return len(self.levels)

    @property
    def shape(self) -> tuple[int | None, ...]:
        if not self.levels:
            return tuple(self.values.shape)
        return (len(self.levels[0]) - 1, *[None] * self.depth, *self.values.shape[1:])

    @property
    def rows(self) -> int:
        """The length of the first axis."""
        return len(self.levels[0]) - 1 if self.levels else len(self.values)

    @property
    def ndim(self) -> int:
        return self.depth + len(self.values.shape)

    @property
    def capacities(self) -> list[int]:
        """The number of rows, then each level's capacity."""
        return [*(len(offsets) - 1 for offsets in self.levels), len(self.values)]

    def tight(self) -> list[Array]:
        """The levels, with every spare row empty."""
        levels = list(self.levels[:1])
        for offsets in self.levels[1:]:
            levels.append(tightened(offsets, levels[-1]))
        return levels

    def split(self, axis: int) -> tuple[Packed, Array, Packed]:
        """The levels outside the ragged `axis`, its own tight offsets, and the entries along it."""
        outer = Packed(self.levels[: axis - 1], self.values)
        return outer, self.tight()[axis - 1], Packed(self.levels[axis:], self.values)

    def as_one_row(self) -> Packed:
        return Packed((uniform(1, self.rows), *self.levels), self.values)

    def spans(self, axis: int) -> Array:
        """The offsets, into `values`, of the entries along `axis`."""
        offsets, *inner = self.tight()[axis:]
        for level in inner:
            offsets = take(level, offsets)
        return offsets

    def used(self) -> Any:
        """The number of `values` that are in a row."""
        return self.tight()[-1][-1]

    def zeroed(self, size: int) -> Any:
        """`values` at the capacity `size`, with zeros in what is spare."""
        if on_host(self.values):
            return moved(lambda values: extended(values[: self.used()], size), self.values)
        return where(below(self.used(), size), resized(self.values, size))

    def converted(self, convert: Callable[[Any], Array]) -> Packed:
        """With its values in another dtype. `convert` sees nothing of the spare capacity."""
        values, size = self.values, len(self.values)
        if not (is_too_wide(values) or on_host(values)):
            return self._replace(values=convert(self.zeroed(size)))
        used = np.asarray(convert(np.asarray(values)[: self.used()]))
        return self._replace(values=adopt(extended(used, size), values))

    def with_capacity(self, capacity: Sizes) -> Packed:
        wanted = per_level(capacity, self.depth, "capacity")
        levels, rows = [], self.rows
        for offsets, old, new in zip(self.tight(), self.capacities[1:], wanted):
            new = old if new is None else check_count(new)
            offsets = with_rows(offsets, rows)
            levels.append(fitting(offsets, new) if new < old else offsets)
            rows = new
        return Packed(tuple(levels), Packed(tuple(levels), self.values).zeroed(rows))


@jit(1)
def below(end: Array | int, capacity: int) -> jax.Array:
    """A mask that is false from `end` on."""
    return jnp.arange(capacity, dtype=jnp.int32) < end


def with_lengths_of(reference: Packed, other: Packed, depth: int) -> Packed:
    """`reference`, checked to have the lengths of `other` in its first `depth` levels."""
    if reference.rows != other.rows:
        cause = f"the shapes {reference.shape} and {other.shape} have different numbers of rows."
        raise tree_error(None, cause, SAME_LENGTHS)
    levels = list(reference.levels)
    if not all(map(_known.equal, levels[:depth], other.levels)):
        for index, ours, theirs in zip(range(depth), reference.tight(), other.tight()):
            theirs = with_rows(theirs, len(ours) - 1)
            levels[index] = if_equal(levels[index], ours, theirs, index + 1)
    return reference._replace(levels=tuple(levels))


def matched(reference: Packed, other: Packed) -> tuple[Packed, Any]:
    """`reference` checked against `other`'s levels, and `other`'s values at its capacity."""
    reference = with_lengths_of(reference, other, other.depth)
    return reference, resized(other.values, reference.capacities[other.depth])


def lined_up(arrays: Sequence[Packed]) -> tuple[Packed, list[Any]]:
    """The first array, checked against the others, and all their values at its capacity."""
    result, columns = arrays[0], []
    for array in arrays:
        if array.depth != result.depth:
            cause = f"the shapes {result.shape} and {array.shape} have different ragged axes."
            remedy = "Pass Ragged arrays of the same lengths, and close over anything else."
            raise tree_error(None, cause, remedy)
        result, values = matched(result, array)
        columns.append(values)
    return result, columns

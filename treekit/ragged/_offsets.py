"""Arithmetic and checks on offsets. Concrete ones are worked on in NumPy."""

from __future__ import annotations

import operator

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, HostArray, fetch
from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known
from treekit.ragged._known import checked, is_traced, namespace
from treekit.ragged._values import read

Sizes = int | tuple[int | None, ...] | None
MAX_ELEMENTS = 2**31 - 1
_SMALLEST_BUCKET = 8


def bucket(count: int) -> int:
    """The first of 8, 12, 16, 24, 32, 48, ... that holds `count`."""
    power = max(_SMALLEST_BUCKET, 1 << max(count - 1, 0).bit_length())
    smaller = power * 3 // 4
    return smaller if max(count, _SMALLEST_BUCKET) <= smaller else min(power, MAX_ELEMENTS)


def check_count(count: int) -> int:
    if count > MAX_ELEMENTS:
        raise tree_error(
            None,
            f"{count:,} elements are more than the {MAX_ELEMENTS:,} that int32 offsets hold.",
            "Split the rows into several batches.",
        )
    return count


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
    xp = namespace(*jax.tree.leaves(vector))
    array: Array = fetch(read(vector)) if xp is np else xp.asarray(vector)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise tree_error(
            None,
            f"{name} must be a vector of integers, not {array.dtype}{list(array.shape)}.",
            "Pass one axis of integers. For a batch of Ragged arrays, use jax.vmap.",
        )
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
    check_count(capacity)
    lengths = integer_vector(given, "lengths")
    offsets = running(lengths)
    # A sum that overflows is negative on the way.
    bad = (lengths < 0).any() | ((offsets < 0) | (offsets > capacity)).any()
    offsets = checked(offsets, bad, _explain_lengths, lengths, capacity).astype(np.int32)
    return _known.derived(offsets, "lengths", given if isinstance(given, jax.Array) else lengths)


def running(lengths: Array) -> Array:
    """The offsets of rows of these lengths, unchecked."""
    xp = namespace(lengths)
    offsets: Array = xp.pad(xp.cumsum(xp.asarray(lengths), dtype=lengths.dtype), (1, 0))
    return offsets


def within(lengths: Array, capacity: int | None, otherwise: int) -> tuple[Array, int]:
    """The offsets of rows of these lengths, and a capacity that is checked to hold them.

    With no `capacity` it is a bucket, or `otherwise` if the lengths are traced.
    """
    if capacity is None:
        known = not is_traced(lengths)
        capacity = bucket(check_count(int(np.sum(lengths, dtype=np.int64)))) if known else otherwise
    check_count(capacity)
    offsets = running(lengths if is_traced(lengths) else lengths.astype(np.int64))
    bad = ((offsets < 0) | (offsets > capacity)).any()
    return checked(offsets, bad, _explain_total, lengths, capacity).astype(np.int32), capacity


def _explain_total(lengths: HostArray, capacity: HostArray) -> TreeError:
    count = sum(lengths.tolist())
    return tree_error(
        None,
        f"a capacity of {capacity} is too small for the {count} elements of these rows.",
        f"Use r.take(rows, capacity={count}), or a larger capacity.",
    )


def _explain_lengths(lengths: HostArray, capacity: int) -> TreeError:
    if len(negative := np.flatnonzero(lengths < 0)):
        row = negative[0]
        return tree_error(
            None, f"row {row} has the negative length {lengths[row]}.", "Lengths are 0 or more."
        )
    return tree_error(
        None,
        f"the lengths add up to {sum(lengths.tolist()):,}, which overruns the {capacity} values.",
        "Pass values that hold every row.",
    )


def uniform(rows: int, length: int) -> Array:
    check_count(rows * length)
    return np.arange(rows + 1, dtype=np.int32) * np.int32(length)


def as_array(offsets: Array) -> Array:
    return offsets if is_traced(offsets) else np.asarray(offsets)


def lengths_of(offsets: Array) -> Array:
    offsets = as_array(offsets)
    return offsets[1:] - offsets[:-1]


def end_of(offsets: Array) -> Array:
    return as_array(offsets)[-1]


def take(offsets: Array, rows: Array) -> Array:
    """Where `rows` start. With outer offsets as `rows`, this merges two levels into one."""
    xp = namespace(offsets, rows)
    if not len(offsets):
        return np.zeros(np.shape(rows), np.int32)
    taken: Array = xp.take(xp.asarray(offsets), xp.asarray(rows), mode="clip")
    return _known.derived(taken, "take", offsets, rows)


def tightened(offsets: Array, outer: Array) -> Array:
    """`offsets` with every row that `outer` leaves as spare made empty."""
    xp = namespace(offsets, outer)
    tight: Array = xp.minimum(xp.asarray(offsets), take(offsets, end_of(outer)))
    return tight if xp is np else _known.noted_tight(tight, offsets, outer)


def with_rows(offsets: Array, rows: int) -> Array:
    """`offsets` cut to `rows` rows, or extended with empty ones."""
    if len(offsets) == rows + 1:
        return offsets
    xp = namespace(offsets)
    kept = xp.asarray(offsets)[: rows + 1]
    resized: Array = xp.pad(kept, (0, rows + 1 - len(kept)), mode="edge")
    return _known.derived(resized, "with rows", offsets, rows)


def if_equal(offsets: Array, left: Array, right: Array, axis: int) -> Array:
    """`offsets`, once `left` and `right`, two arrays' offsets along `axis`, are seen to agree."""
    if _known.equal(left, right):
        return offsets
    xp = namespace(left, right)
    bad = (xp.asarray(left) != xp.asarray(right)).any()
    return _known.like(checked(offsets, bad, _explain_unequal, left, right, axis), offsets)


def _explain_unequal(offsets: HostArray, other: HostArray, axis: int) -> TreeError:
    left, right = np.diff(offsets), np.diff(other)
    row = np.argmax(left != right)
    return tree_error(
        None,
        f"the lengths along axis {axis} differ: row {row} has {left[row]} elements in one array "
        f"and {right[row]} in the other.",
        "Ragged arrays combine only where every row has the same length in both.",
    )


def no_longer(offsets: Array, other: Array, axis: int) -> Array:
    """`offsets`, the queries', checked to have no row that is longer than it is in `other`."""
    if is_traced(offsets, other) and _known.never_longer(offsets, other):
        return offsets
    lengths, limits = lengths_of(offsets), lengths_of(other)
    bad = (lengths > limits).any()
    return _known.like(checked(offsets, bad, _explain_longer, lengths, limits, axis), offsets)


def _explain_longer(lengths: HostArray, limits: HostArray, axis: HostArray) -> TreeError:
    row = np.argmax(lengths > limits)
    return tree_error(
        None,
        f"the lengths along axis {axis} differ: row {row} has {lengths[row]} queries, and only "
        f"{limits[row]} keys.",
        "With causal=True or a window, the queries are the last positions of the keys' row. "
        "Add the new keys and values to the cache first.",
    )


def fitting(offsets: Array, capacity: int) -> Array:
    """`offsets`, checked to end within `capacity`."""
    end = end_of(offsets)
    return _known.like(checked(offsets, end > capacity, explain_capacity, end, capacity), offsets)


def explain_capacity(count: int, capacity: int) -> TreeError:
    return tree_error(
        None,
        f"a capacity of {capacity} is too small for {count} elements.",
        f"Give a capacity of {count} or more.",
    )


def no_longer_than(offsets: Array, length: int) -> Array:
    """`offsets`, checked to have no row longer than `length`."""
    if is_traced(offsets) and _known.lengths(offsets).high <= length:
        return offsets
    lengths = lengths_of(offsets)
    bad = (lengths > length).any()
    return _known.like(checked(offsets, bad, _explain_long_row, lengths, length), offsets)


def _explain_long_row(lengths: HostArray, length: int) -> TreeError:
    row = np.argmax(lengths)
    return tree_error(
        None,
        f"row {row} has {lengths[row]} elements, more than the padded length of {length}.",
        f"Pad to a length of {lengths[row]} or more: rows are never truncated.",
    )

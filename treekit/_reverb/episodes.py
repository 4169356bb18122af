"""Items of different lengths, as one tree of `Ragged` arrays."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from treekit._convert.codec import Column, Wire
from treekit._core.dtypes import Array, HostArray, PyTree, aligned_empty, canonical
from treekit._core.errors import LossNotice, raise_faults
from treekit.ragged import Ragged

_SMALLEST_CAPACITY = 16


def pack_items(wire: Wire, items: Sequence[Sequence[HostArray]], most_steps: int | None) -> PyTree:
    """The user's classes, with a row for each of `items`: an array of steps for each column."""
    offsets = np.cumsum([0, *(len(item[0]) for item in items)], dtype=np.int32)
    steps = int(offsets[-1])
    capacity = _capacity(steps, most_steps)
    arrays = [aligned_empty((capacity, *c.wire_shape), c.wire_dtype) for c in wire.columns]
    for array, rows in zip(arrays, zip(*items)):
        np.concatenate(rows, out=array[:steps])
        array[steps:] = 0
    shared = jax.device_put(offsets)

    def as_ragged(column: Column, values: Array) -> object:
        if not _is_too_wide(column):
            return Ragged(jax.device_put(values), shared)
        # The constructor would narrow the values.
        like = Ragged(np.zeros(capacity, np.bool_), shared)
        return jax.tree.map(lambda leaf: values if leaf is like.values else leaf, like)

    return wire.decode(arrays, as_ragged)


def _capacity(steps: int, most_steps: int | None) -> int:
    """Each capacity costs the learner a compilation, so there are few of them."""
    if most_steps is not None and steps <= most_steps:
        return most_steps
    return max(_SMALLEST_CAPACITY, 1 << (steps - 1).bit_length())


def warn_of_wide_leaves(columns: Sequence[Column]) -> None:
    cause = "a Ragged's .values will hold this {} exactly, but its methods and jit narrow it to {}."
    remedy = "Write 32-bit steps, or set jax_enable_x64."
    wide = filter(_is_too_wide, columns)
    raise_faults(
        [LossNotice(c.path, cause.format(c.dtype, canonical(c.dtype)), remedy) for c in wide]
    )


def _is_too_wide(column: Column) -> bool:
    return canonical(column.dtype) != column.dtype

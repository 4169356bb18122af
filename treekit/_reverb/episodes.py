"""Items of different lengths, as one tree of `Ragged` arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from treekit._convert.codec import Column
from treekit._core.errors import warn
from treekit._core.leaves import dtype_kind
from treekit._core.paths import show_path
from treekit._reverb.arguments import Wire
from treekit.ragged import Ragged
from treekit.ragged._values import aligned_zeros

T = TypeVar("T")
_SMALLEST_CAPACITY = 16


def capacity_for(steps: int, full: int | None) -> int:
    """Room for a batch of `steps` steps. `full` is the most that it could have, if that's known.

    Each capacity costs the learner a compilation, so there are few of them.
    """
    if full is not None and steps <= full:
        return full
    return max(_SMALLEST_CAPACITY, 1 << (steps - 1).bit_length())


def pack_items(wire: Wire, items: Sequence[Sequence[np.ndarray]], full: int | None) -> T:
    """The user's classes, with a row for each of `items`: an array of steps for each column."""
    offsets = np.cumsum([0, *(len(item[0]) for item in items)], dtype=np.int32)
    steps = int(offsets[-1])
    capacity = capacity_for(steps, full)
    arrays = []
    for column, rows in zip(wire.columns, zip(*items)):
        arrays.append(aligned_zeros((capacity, *column.wire_shape), column.wire_dtype))
        np.concatenate(rows, out=arrays[-1][:steps])
    shared = jax.device_put(offsets)

    def as_ragged(column: Column, values: np.ndarray | jax.Array) -> object:
        if not _is_too_wide(column):
            return Ragged(jax.device_put(values), shared)
        # The constructor would narrow the values.
        like = Ragged(np.zeros(capacity, np.bool_), shared)
        return jax.tree.map(lambda leaf: values if leaf is like.values else leaf, like)

    return wire.decode(arrays, as_ragged)


def warn_of_wide_leaves(columns: Sequence[Column]) -> None:
    if wide := [f"{show_path(c.path)} ({c.dtype})" for c in columns if _is_too_wide(c)]:
        warn(
            f"{', '.join(wide)}: without jax_enable_x64, a Ragged computes in 32 bits. Its .values "
            "will be an exact NumPy array, but its methods and jit narrow the numbers.\n"
            "  Write 32-bit steps, or enable x64."
        )


def _is_too_wide(column: Column) -> bool:
    is_key = dtype_kind(column.dtype) == "key"
    return not is_key and jax.dtypes.canonicalize_dtype(column.dtype) != column.dtype

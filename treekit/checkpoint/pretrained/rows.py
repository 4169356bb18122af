"""What merging and dequantising share: a weight that is worked out a few rows at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from treekit._core.dtypes import DType
from treekit._core.errors import tree_error
from treekit.checkpoint.model import casts
from treekit.checkpoint.model.entry import name_path
from treekit.checkpoint.model.lazy import Array, Lazy

_RUN = 1 << 16  # Elements at a time, so that each step finds them in the CPU's cache.


class WorkedOut(Lazy):
    """A subclass gives the rows in float32 or wider. They are rounded once, to `dtype`."""

    def __init__(self, name: str, weight: Lazy, dtype: DType, *others: Lazy) -> None:
        super().__init__(weight.shape, dtype, *others, weight)
        self.name, self.weight, self.is_named = name, weight, False

    def rows(self) -> Iterator[Array]:
        raise NotImplementedError

    @property
    def work(self) -> DType:
        is_wide = any(each.dtype == np.float64 for each in (self, *self.inputs))
        return np.dtype(np.float64 if is_wide else np.float32)

    def to(self, dtype: DType) -> Self:
        other = copy.copy(self)
        other.dtype, other.is_named = dtype, True
        return other

    def like(self, whole: WorkedOut) -> Self:
        """This window of `whole`, rounded as that is."""
        self.dtype, self.is_named = whole.dtype, whole.is_named
        return self

    def computed(self) -> Lazy:
        return casts.Computed(self, self.to)

    def blocks(self) -> Iterator[Array]:
        return casts.rounded(self._checked(), self.dtype, self.name, "", self.is_named)

    def _checked(self) -> Iterator[Array]:
        rows = self.rows()
        while self.size:
            try:
                with np.errstate(all="raise", under="ignore"):
                    block = next(rows, None)
            except FloatingPointError as error:
                remedy = "Check the files: no trained model has such values."
                raise tree_error(name_path(self.name), f"{error}.", remedy) from None
            if block is None:
                return
            yield block.reshape(-1)


def runs_of_rows(data: Lazy, leading_axes: int) -> Iterator[tuple[slice, Array]]:
    """`data` as a matrix whose rows are its leading axes: some rows' numbers, and those rows."""
    width = math.prod(data.shape[leading_axes:])
    step, start = max(1, _RUN // width), 0
    held: list[Array] = []
    for block in data.blocks():
        held.append(block)
        if (size := sum(each.size for each in held)) >= width:
            flat, count = np.concatenate(held) if held[1:] else block, size // width
            matrix, rest = flat[: count * width].reshape(count, width), flat[count * width :]
            for first in range(0, count, step):
                run = matrix[first : first + step]
                yield slice(start + first, start + first + len(run)), run
            held, start = [rest] if rest.size else [], start + count

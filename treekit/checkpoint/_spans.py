"""Arrays that lie in a file as plain bytes, so that any window of them can be read alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from treekit.checkpoint._lazy import (
    BLOCK_BYTES,
    Array,
    DType,
    Lazy,
    Need,
    Shape,
    Window,
    allocate,
    as_bytes,
    from_blocks,
    lengths,
)
from treekit.checkpoint.storage.sources import SMALL_BYTES, Source


class Span(Lazy):
    """In C order, from `offset` on. It has methods for closures, since a file may have many."""

    __slots__ = ("offset", "source", "stop")
    has_cheap_rows = True

    def __init__(self, source: Source, offset: int, shape: Shape, dtype: DType) -> None:
        self.source, self.offset, self.shape, self.dtype = source, offset, shape, dtype
        self.stop = offset + math.prod(shape) * dtype.itemsize

    @property
    def needs(self) -> tuple[Need, ...]:  # type: ignore[override]
        return self.source.needs([(self.offset, self.stop)]) if self.source.is_remote else ()

    def read(self) -> Array:
        if self.stop - self.offset <= SMALL_BYTES and (page := self.source.page(self.offset)):
            return np.ndarray(self.shape, self.dtype, *page).copy()
        result = allocate(self.shape, self.dtype)
        with self.source.ranges([(self.offset, self.stop)]) as fill:
            fill(self.offset, as_bytes(result))
        return result

    def blocks(self) -> Iterator[Array]:
        if 0 < self.stop - self.offset <= SMALL_BYTES:
            return iter([self.read().reshape(-1)])
        return _read_runs(self.source, [(self.offset, self.stop)], self.dtype, 1)

    def narrow(self, window: Window) -> Lazy:
        shape = lengths(window)
        strides = [math.prod(self.shape[n + 1 :]) * self.dtype.itemsize for n in range(len(shape))]
        skips = [(full - own) * step for full, own, step in zip(self.shape, shape, strides)]
        # A run of bytes for each index before `axis`. Later axes are read whole, and cut here.
        axis = max(n for n, skip in enumerate(skips) if not n or skip >= self.source.cheap_gap)
        first_cut = next((n for n in range(axis + 1, len(shape)) if skips[n]), len(shape))
        starts = [self.offset + window[axis].start * strides[axis]]
        for part, step in zip(window[:axis], strides):
            starts = [at + index * step for at in starts for index in range(part.start, part.stop)]
        if len(starts) == 1 and first_cut == len(shape):
            return Span(self.source, starts[0], shape, self.dtype)
        runs = [(start, start + shape[axis] * strides[axis]) for start in starts]
        row = self.shape[first_cut:]

        def blocks() -> Iterator[Array]:
            for block in _read_runs(self.source, runs, self.dtype, math.prod(row)):
                yield block.reshape(-1, *row)[:, *window[first_cut:]].ravel()

        def narrow(inner: Window) -> Lazy:
            return self.narrow(
                tuple(slice(w.start + i.start, w.start + i.stop) for w, i in zip(window, inner))
            )

        return from_blocks(shape, self.dtype, blocks, narrow, self.source.needs(runs))


def _read_runs(
    source: Source, runs: Sequence[tuple[int, int]], dtype: DType, row: int
) -> Iterator[Array]:
    """These ranges of a file, end to end, in blocks of whole rows of `row` elements."""
    row_bytes = max(row * dtype.itemsize, 1)
    step = (BLOCK_BYTES // row_bytes or 1) * row_bytes
    left, free = sum(stop - start for start, stop in runs), memoryview(b"")
    with source.ranges(runs) as fill:
        for start, stop in runs:
            while start < stop:
                if not free:
                    block = np.empty(min(step, left) // dtype.itemsize, dtype)
                    free, left = as_bytes(block), left - block.nbytes
                count = min(len(free), stop - start)
                fill(start, free[:count])
                free, start = free[count:], start + count
                if not free:
                    yield block

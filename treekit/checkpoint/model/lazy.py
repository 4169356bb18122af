"""Arrays that are not read yet. Readers make them, rules combine them, writers drain them."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, BinaryIO, TypeAlias

import numpy as np

from treekit._core.dtypes import DType as DType
from treekit._core.dtypes import HostArray, aligned_empty, native_dtype
from treekit._core.dtypes import Shape as Shape
from treekit.checkpoint.storage.limits import Need as Need
from treekit.checkpoint.storage.limits import Reader
from treekit.checkpoint.storage.source import SMALL_BYTES, Source, keeping_pages

Array: TypeAlias = HostArray
Window = tuple[slice, ...]  # One slice an axis, each with its start and stop, and no step.

BLOCK_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between the read and the write.


class Lazy:
    """`read` gives a new array, which the caller owns. `blocks` gives its elements in C order,
    as short contiguous vectors that must not be written to.

    `narrow` gives a window without reading the whole, if that is possible. `needs` is only a hint.
    """

    __slots__ = ("blocks", "dtype", "narrow", "needs", "read", "shape")
    has_cheap_rows = False  # Whether a window of the leading axis surely costs only its own bytes.

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        read: Callable[[], Array],
        blocks: Callable[[], Iterator[Array]],
        narrow: Callable[[Window], Lazy] | None = None,
        needs: tuple[Need, ...] = (),
    ) -> None:
        self.shape, self.dtype, self.read, self.blocks = shape, dtype, read, blocks
        self.narrow, self.needs = narrow, needs

    def window(self, index: Sequence[slice]) -> Lazy:
        """The part that `index` picks. Its slices have no step, and may leave out later axes."""
        padded = itertools.chain(index, itertools.repeat(slice(None)))
        bounds = [range(size)[part] for size, part in zip(self.shape, padded)]
        shape = tuple(map(len, bounds))
        if shape == self.shape:
            return self
        if not math.prod(shape):
            return in_memory(np.empty(shape, self.dtype))
        window = tuple(slice(part.start, part.stop) for part in bounds)
        if self.narrow:
            return self.narrow(window)
        return borrowed(shape, self.dtype, lambda: self.read()[window], needs=self.needs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def lengths(window: Sequence[slice]) -> Shape:
    return tuple(part.stop - part.start for part in window)


def needs_of(parts: Iterable[Lazy]) -> tuple[Need, ...]:
    return tuple(need for part in parts for need in part.needs)


@contextlib.contextmanager
def reading_ahead(parts: Iterable[Lazy], keeps: bool = True) -> Iterator[None]:
    """The block will read `parts`, in this order. One that `keeps` them has room for more."""
    requests: dict[Reader, list[object]] = {}
    for reader, request in needs_of(parts):
        requests.setdefault(reader, []).append(request)
    with keeping_pages(), contextlib.ExitStack() as stack:
        for reader, own in requests.items():
            stack.enter_context(reader.expecting(own, keeps))
        yield


def allocate(shape: Shape, dtype: DType) -> Array:
    """JAX can adopt a large one without a copy."""
    is_small = math.prod(shape) * dtype.itemsize < 4096
    return np.empty(shape, dtype) if is_small else aligned_empty(shape, dtype)


def as_bytes(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data if contiguous.nbytes else memoryview(b"")


def slabs(array: Array) -> Iterator[Array]:
    """The blocks of an array of any strides, without a copy of the whole."""
    if array.nbytes <= BLOCK_BYTES or array.size == 1:
        if array.size:
            yield np.ascontiguousarray(array).reshape(-1)
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = BLOCK_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from slabs(array[start : start + rows] if rows else array[start, ...])


def borrowed(
    shape: Shape,
    dtype: DType,
    get: Callable[[], Array],
    narrow: Callable[[Window], Lazy] | None = None,
    needs: tuple[Need, ...] = (),
) -> Lazy:
    """From a function whose result may be strided, or somebody else's."""

    def read() -> Array:
        result = allocate(shape, dtype)
        result[...] = get()
        return result

    return Lazy(
        shape, dtype, read, lambda: (np.asarray(b, dtype) for b in slabs(get())), narrow, needs
    )


def in_memory(array: Array) -> Lazy:
    return borrowed(
        array.shape, native_dtype(array.dtype), lambda: array, lambda w: in_memory(array[w])
    )


def from_blocks(
    shape: Shape,
    dtype: DType,
    blocks: Callable[[], Iterator[Array]],
    narrow: Callable[[Window], Lazy] | None = None,
    needs: tuple[Need, ...] = (),
) -> Lazy:
    def read() -> Array:
        result = allocate(shape, dtype)
        flat, start = result.reshape(-1), 0
        for block in blocks():
            flat[start : start + block.size] = block
            start += block.size
        return result

    return Lazy(shape, dtype, read, blocks, narrow, needs)


def from_stream(
    shape: Shape,
    dtype: DType,
    open_stream: Callable[[], contextlib.AbstractContextManager[io.BufferedIOBase]],
    needs: tuple[Need, ...] = (),
) -> Lazy:
    """From the raw bytes that `open_stream` is positioned at."""

    def fill(stream: io.BufferedIOBase, array: Array) -> Array:
        if array.nbytes and stream.readinto(as_bytes(array)) != array.nbytes:
            raise EOFError("the data ends inside an array")
        return array

    def read() -> Array:
        with open_stream() as stream:
            return fill(stream, allocate(shape, dtype))

    def blocks() -> Iterator[Array]:
        size, step = math.prod(shape), BLOCK_BYTES // max(dtype.itemsize, 1) or 1
        with open_stream() as stream:
            for start in range(0, size, step):
                yield fill(stream, np.empty(min(step, size - start), dtype))

    return Lazy(shape, dtype, read, blocks, None, needs)


def reinterpret(lazy: Lazy, shape: Shape, dtype: DType) -> Lazy:
    """The same bytes under another shape and dtype."""
    if math.prod(shape) * dtype.itemsize != lazy.nbytes:
        raise ValueError(f"{lazy.nbytes} bytes can't hold {dtype}{list(shape)}")
    if not lazy.nbytes:
        return in_memory(np.zeros(shape, dtype))

    def read() -> Array:
        return lazy.read().reshape(-1).view(dtype).reshape(shape)

    def narrow(window: Window) -> Lazy:
        return reinterpret(lazy.window(window), lengths(window), dtype)

    def blocks() -> Iterator[Array]:
        if lazy.dtype.itemsize % dtype.itemsize:  # An element could straddle two blocks.
            return slabs(read())
        return (block.view(dtype) for block in lazy.blocks())

    keeps_axes = lazy.narrow and shape == lazy.shape[: len(shape)]
    return Lazy(shape, dtype, read, blocks, narrow if keeps_axes else None, lazy.needs)


def join(parts: Sequence[Lazy], shape: Shape) -> Lazy:
    """Along the leading axis, which in C order is one part after another."""
    is_stack = shape[:1] == (len(parts),) and {part.shape for part in parts} == {shape[1:]}

    def narrow(window: Window) -> Lazy:
        rows, *rest = window
        if is_stack:
            picked = [part.window(rest) for part in parts[rows]]
        else:
            starts = itertools.accumulate((part.shape[0] for part in parts), initial=0)
            picked = [
                part.window([slice(max(rows.start - start, 0), rows.stop - start), *rest])
                for part, start in zip(parts, starts)
                if start < rows.stop
            ]
        return join(picked, lengths(window))

    def blocks() -> Iterator[Array]:
        return (block for part in parts for block in part.blocks())

    has_rows = is_stack or all(part.shape and part.shape[1:] == shape[1:] for part in parts)
    return from_blocks(shape, parts[0].dtype, blocks, narrow if has_rows else None, needs_of(parts))


def cut(lazy: Lazy, indices: Sequence[int | slice]) -> list[Lazy]:
    """Parts of the leading axis.

    Unless rows are cheap, the whole is read once, and held until each part has been.
    """
    held: list[Array] = []
    waiting: set[int] = set()
    lock = threading.Lock()

    def take(position: int) -> Array:
        with lock:
            if not held:
                held.append(lazy.read())
                waiting.update(range(len(indices)))
            waiting.discard(position)
            whole = held[0] if waiting else held.pop()
        return whole[indices[position], ...]

    def narrow(index: int | slice, window: Sequence[slice]) -> Lazy:
        if isinstance(index, int):
            row = lazy.window([slice(index, index + 1), *window])
            return _without_leading_axis(row)
        rows = range(index.start, index.stop)[window[0] if window else slice(None)]
        return lazy.window([slice(rows.start, rows.stop), *window[1:]])

    def part(position: int, index: int | slice) -> Lazy:
        if lazy.has_cheap_rows:
            return narrow(index, ())
        rows = (index.stop - index.start,) if isinstance(index, slice) else ()
        get, own = functools.partial(take, position), functools.partial(narrow, index)
        return borrowed((*rows, *lazy.shape[1:]), lazy.dtype, get, lazy.narrow and own, lazy.needs)

    return [part(position, index) for position, index in enumerate(indices)]


def _without_leading_axis(row: Lazy) -> Lazy:
    def narrow(window: Window) -> Lazy:
        return _without_leading_axis(row.window([slice(None), *window]))

    return Lazy(row.shape[1:], row.dtype, lambda: row.read()[0, ...], row.blocks, narrow, row.needs)


def watched(lazy: Lazy, advance: Callable[[int], None]) -> Lazy:
    """Tells `advance` how many bytes go by."""

    def read() -> Array:
        result = lazy.read()
        advance(result.nbytes)
        return result

    def blocks() -> Iterator[Array]:
        for block in lazy.blocks():
            yield block
            advance(block.nbytes)

    def narrow(window: Window) -> Lazy:
        return watched(lazy.window(window), advance)

    return Lazy(lazy.shape, lazy.dtype, read, blocks, narrow if lazy.narrow else None, lazy.needs)


def paired_blocks(left: Lazy, right: Lazy) -> Iterator[tuple[Array, Array]]:
    """The blocks of two arrays of one size, cut to equal lengths."""
    others = right.blocks()
    other: Array = np.empty(0)
    for block in left.blocks():
        while block.size:
            other = other if other.size else next(others)
            size = min(block.size, other.size)
            yield block[:size], other[:size]
            block, other = block[size:], other[size:]
    next(others, None)  # A reader checks its checksum at the end.


def same_bits(left: Array, right: Array) -> bool:
    if left.dtype.name in ("int2", "uint2", "int4", "uint4"):  # Their spare bits are arbitrary.
        left, right = left.astype(np.int8), right.astype(np.int8)
    return np.array_equal(left.view(np.uint8), right.view(np.uint8))


def pour(lazy: Lazy, file: IO[bytes]) -> None:
    for block in lazy.blocks():
        file.write(as_bytes(block))


class ByteStream:
    """An array's bytes, for a format that stores them in several stretches."""

    def __init__(self, lazy: Lazy) -> None:
        self._blocks, self._left, self._rest = lazy.blocks(), lazy.nbytes, memoryview(b"")

    def pour(self, file: BinaryIO, nbytes: int) -> None:
        self._left -= nbytes
        while nbytes:
            rest = self._rest or as_bytes(next(self._blocks))
            count = file.write(rest[:nbytes])
            self._rest, nbytes = rest[count:] or memoryview(b""), nbytes - count
        if not self._left:
            next(self._blocks, None)  # A reader makes its last checks at the end.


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

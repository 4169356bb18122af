"""Arrays that are not read yet. Formats make them, steps combine them, and writers drain them.

Each kind is a small subclass of `Lazy` that names its `inputs`. A window of one reads only the part
of those that it needs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TypeAlias

import numpy as np

from treekit._core.dtypes import DType as DType
from treekit._core.dtypes import HostArray, aligned_empty, dtype_kind, native_dtype
from treekit._core.dtypes import Shape as Shape
from treekit.checkpoint.storage.prefetch import Request as Request
from treekit.checkpoint.storage.source import Source, expecting

Array: TypeAlias = HostArray
Window = tuple[slice, ...]  # One slice an axis, each with its start and stop, and no step.

BLOCK_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between the read and the write.
_LEAST_TO_ALIGN = 1 << 16  # JAX copies fewer bytes sooner than they are aligned.


class Lazy:
    """A subclass defines `read` or `blocks`, or both, and `narrow` if a window can cost less."""

    __slots__ = ("dtype", "inputs", "shape")
    has_cheap_rows = False  # Whether a window of the leading axis surely costs only its own bytes.

    def __init__(self, shape: Shape, dtype: DType, *inputs: Lazy) -> None:
        self.shape, self.dtype, self.inputs = shape, dtype, inputs

    def read(self) -> Array:
        """A new array, which the caller owns."""
        result = allocate(self.shape, self.dtype)
        flat, start = result.reshape(-1), 0
        for block in self.blocks():
            flat[start : start + block.size] = block
            start += block.size
        return result

    def view(self) -> Array:
        """The same values, in an array that may be strided, or somebody else's."""
        return self.read()

    def blocks(self) -> Iterator[Array]:
        """The elements in C order, as short contiguous vectors that must not be written to."""
        return iter_blocks(self.read())

    def window(self, index: Sequence[slice]) -> Lazy:
        """The part that `index` picks. Its slices have no step, and may leave out later axes."""
        padded = itertools.chain(index, itertools.repeat(slice(None)))
        bounds = [range(size)[part] for size, part in zip(self.shape, padded)]
        shape = tuple(map(len, bounds))
        if shape == self.shape:
            return self
        if not math.prod(shape):
            return InMemory(np.empty(shape, self.dtype))
        return self.narrow(tuple(slice(part.start, part.stop) for part in bounds))

    def narrow(self, window: Window) -> Lazy:
        """A window that is neither empty nor the whole."""
        return Derived(lengths(window), self.dtype, lambda whole: whole[window], self)

    @property
    def can_narrow(self) -> bool:
        """Whether a window can be read without the whole."""
        return type(self).narrow is not Lazy.narrow and all(x.can_narrow for x in self.inputs)

    @property
    def needs(self) -> tuple[Request, ...]:
        """What reading will ask of the storage, as a hint for reading ahead."""
        return tuple([need for part in self.inputs for need in part.needs])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def lengths(window: Sequence[slice]) -> Shape:
    return tuple(part.stop - part.start for part in window)


def within(outer: Window, inner: Window) -> Window:
    """A window of a window, as a window of the whole."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner))


def reading_ahead(
    parts: Iterable[Lazy], keeps: bool = True
) -> contextlib.AbstractContextManager[None]:
    """The block will read `parts`, in this order. One that `keeps` them has room for more.

    Whatever else it reads, its local files stay open.
    """
    return expecting((request for part in parts for request in part.needs), keeps)


def allocate(shape: Shape, dtype: DType) -> Array:
    """JAX can adopt a large one without a copy."""
    is_small = math.prod(shape) * dtype.itemsize < _LEAST_TO_ALIGN
    return np.empty(shape, dtype) if is_small else aligned_empty(shape, dtype)


def as_bytes(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data if contiguous.nbytes else memoryview(b"")


def iter_blocks(array: Array) -> Iterator[Array]:
    """The blocks of an array of any strides, without a copy of the whole."""
    if array.nbytes <= BLOCK_BYTES or array.size == 1:
        if not array.flags.c_contiguous:
            array = _fill(np.empty_like(array, order="C"), array)
        yield from (array.ravel(),) if array.size else ()
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = BLOCK_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from iter_blocks(array[start : start + rows] if rows else array[start, ...])


def _fill(result: Array, array: Array) -> Array:
    """A transpose is copied some columns at a time, whose cache lines then serve every row."""
    if array.ndim < 2 or array.nbytes < 1 << 18 or abs(array.strides[-1]) < 64:
        result[...] = array
        return result
    step = max(128, 4096 * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], step):
        result[..., start : start + step] = array[..., start : start + step]
    return result


def aligned_blocks(parts: Sequence[Lazy]) -> Iterator[list[Array]]:
    """The blocks of arrays of one size, cut to equal lengths."""
    streams = [part.blocks() for part in parts]
    rests: list[Array] = [np.empty(0)] * len(parts)
    left = parts[0].size
    while left:
        rests = [rest if rest.size else next(stream) for rest, stream in zip(rests, streams)]
        size = min(rest.size for rest in rests)
        yield [rest[:size] for rest in rests]
        rests, left = [rest[size:] for rest in rests], left - size
    for stream in streams:
        next(stream, None)  # A reader checks its checksum at the end.


def write_to(data: Lazy, file: IO[bytes]) -> None:
    for block in data.blocks():
        file.write(block.view(np.uint8).data)


class Derived(Lazy):
    """What `function` gives of its inputs, read whole. That is its `view`."""

    __slots__ = ("_function",)

    def __init__(
        self, shape: Shape, dtype: DType, function: Callable[..., Array], *inputs: Lazy
    ) -> None:
        super().__init__(shape, dtype, *inputs)
        self._function = function

    def view(self) -> Array:
        return self._function(*(part.read() for part in self.inputs))

    def read(self) -> Array:
        return _fill(allocate(self.shape, self.dtype), self.view())

    def blocks(self) -> Iterator[Array]:
        blocks = iter_blocks(array := self.view())
        return blocks if array.dtype == self.dtype else (x.astype(self.dtype) for x in blocks)


class InMemory(Derived):
    __slots__ = ("_array",)
    needs = ()

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype, self.inputs = array.shape, native_dtype(array.dtype), ()
        self._array = array

    def view(self) -> Array:
        return self._array

    def narrow(self, window: Window) -> Lazy:
        return InMemory(self._array[window])


class Span(Lazy):
    """An array that lies in a file as plain bytes, in C order from `offset` on."""

    __slots__ = ("offset", "source", "stop")
    has_cheap_rows = True

    def __init__(self, source: Source, offset: int, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.inputs = shape, dtype, ()  # No call: a file may have many.
        self.source, self.offset = source, offset
        self.stop = offset + math.prod(shape) * dtype.itemsize

    @property
    def needs(self) -> tuple[Request, ...]:
        return self.source.needs([(self.offset, self.stop)]) if self.source.is_remote else ()

    def read(self) -> Array:
        is_small = self.stop - self.offset < _LEAST_TO_ALIGN
        result = (np.empty if is_small else aligned_empty)(self.shape, self.dtype)
        self.source.read_into(self.offset, result)
        return result

    def blocks(self) -> Iterator[Array]:
        if self.stop - self.offset <= BLOCK_BYTES:
            return iter_blocks(self.read())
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
        return _SpanWindow(self, window, runs, first_cut)


class _SpanWindow(Lazy):
    """A window that lies in several runs of bytes. Axes from `first_cut` on are cut in memory."""

    def __init__(
        self, whole: Span, window: Window, runs: list[tuple[int, int]], first_cut: int
    ) -> None:
        super().__init__(lengths(window), whole.dtype)
        self._whole, self._window, self._runs, self._first_cut = whole, window, runs, first_cut

    @property
    def needs(self) -> tuple[Request, ...]:
        return self._whole.source.needs(self._runs)

    def blocks(self) -> Iterator[Array]:
        row = self._whole.shape[self._first_cut :]
        for block in _read_runs(self._whole.source, self._runs, self.dtype, math.prod(row)):
            yield block.reshape(-1, *row)[:, *self._window[self._first_cut :]].ravel()

    def narrow(self, window: Window) -> Lazy:
        return self._whole.narrow(within(self._window, window))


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


class Mapped(Lazy):
    """Element by element: `function` turns the stream of the input's blocks into another."""

    def __init__(
        self, data: Lazy, dtype: DType, function: Callable[[Iterator[Array]], Iterator[Array]]
    ) -> None:
        super().__init__(data.shape, dtype, data)
        self._function = function

    def blocks(self) -> Iterator[Array]:
        return self._function(self.inputs[0].blocks())

    def narrow(self, window: Window) -> Lazy:
        return Mapped(self.inputs[0].window(window), self.dtype, self._function)


class Compared(Lazy):
    """The first of several arrays. Reading it shows `check` the blocks of them all."""

    def __init__(self, parts: Sequence[Lazy], check: Callable[..., None]) -> None:
        super().__init__(parts[0].shape, parts[0].dtype, *parts)
        self._check = check

    def blocks(self) -> Iterator[Array]:
        for together in aligned_blocks(self.inputs):
            self._check(*together)
            yield together[0]

    def narrow(self, window: Window) -> Lazy:
        return Compared([part.window(window) for part in self.inputs], self._check)


class Expanded(Lazy):
    """Each element of `stored` holds `length` values of the last axis, which `decode` gives."""

    def __init__(
        self, stored: Lazy, length: int, dtype: DType, decode: Callable[[Array], Array]
    ) -> None:
        super().__init__((*stored.shape[:-1], stored.shape[-1] * length), dtype, stored)
        self._length, self._decode = length, decode
        self.has_cheap_rows = len(self.shape) > 1 and stored.has_cheap_rows

    def blocks(self) -> Iterator[Array]:
        step = BLOCK_BYTES // self.dtype.itemsize // self._length or 1
        for block in self.inputs[0].blocks():
            yield from (self._decode(block[k : k + step]) for k in range(0, len(block), step))

    def narrow(self, window: Window) -> Lazy:
        *rows, columns = window
        first, last = columns.start // self._length, math.ceil(columns.stop / self._length)
        stored = self.inputs[0].window([*rows, slice(first, last)])
        wider = Expanded(stored, self._length, self.dtype, self._decode)
        if wider.shape == lengths(window):
            return wider
        cut = slice(columns.start - first * self._length, columns.stop - first * self._length)
        return Derived(lengths(window), self.dtype, lambda x: x[..., cut], wider)


def nibbles(packed: Lazy, dtype: DType) -> Lazy:
    """The two four-bit values of each byte along the last axis, the low one first."""

    def unpack(block: Array) -> Array:
        pairs = block.view(np.uint8).astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(dtype)

    return Expanded(packed, 2, dtype, unpack)


def watched(data: Lazy, advance: Callable[[int], None]) -> Lazy:
    """`advance` hears how many bytes go by."""

    def counted(blocks: Iterator[Array]) -> Iterator[Array]:
        for block in blocks:
            yield block
            advance(block.nbytes)

    return data if data.dtype.hasobject else Mapped(data, data.dtype, counted)


def reinterpreted(data: Lazy, shape: Shape, dtype: DType) -> Lazy:
    """The same bytes under another shape and dtype."""
    if math.prod(shape) * dtype.itemsize != data.nbytes:
        raise ValueError(f"{data.nbytes} bytes can't hold {dtype}{list(shape)}")
    return _Reinterpreted(shape, dtype, data) if data.nbytes else InMemory(np.zeros(shape, dtype))


class _Reinterpreted(Lazy):
    def read(self) -> Array:
        return self.inputs[0].read().reshape(-1).view(self.dtype).reshape(self.shape)

    def blocks(self) -> Iterator[Array]:
        [data] = self.inputs
        if data.dtype.itemsize % self.dtype.itemsize:  # An element could straddle two blocks.
            return super().blocks()
        return (block.view(self.dtype) for block in data.blocks())

    def narrow(self, window: Window) -> Lazy:
        [data] = self.inputs
        if self.shape != data.shape[: len(self.shape)]:
            return super().narrow(window)
        return reinterpreted(data.window(window), lengths(window), self.dtype)


def transposed(data: Lazy, order: Sequence[int]) -> Lazy:
    if list(order) == sorted(order):
        return data
    return Transposed(data, order, tuple(data.shape[axis] for axis in order))


class Transposed(Derived):
    """A rule may make one for every tensor of a large model, so it is one object and no more."""

    __slots__ = ("_data", "_order")

    def __init__(self, data: Lazy, order: Sequence[int], shape: Shape) -> None:
        self.shape, self.dtype, self._data, self._order = shape, data.dtype, data, order

    @property
    def inputs(self) -> tuple[Lazy, ...]:  # type: ignore[override]
        return (self._data,)

    def view(self) -> Array:
        return self._data.view().transpose(self._order)

    def narrow(self, window: Window) -> Lazy:
        inner = [window[self._order.index(axis)] for axis in range(len(window))]
        return Transposed(self._data.window(inner), self._order, lengths(window))


def reshaped(data: Lazy, shape: Shape) -> Lazy:
    return data if shape == data.shape else Reshaped(shape, data.dtype, data)


class Reshaped(Lazy):
    __slots__ = ()

    def read(self) -> Array:
        return self.inputs[0].read().reshape(self.shape)

    def blocks(self) -> Iterator[Array]:
        return self.inputs[0].blocks()

    def narrow(self, window: Window) -> Lazy:
        # Within each run of axes that the reshape mixes, read one unbroken stretch.
        [data], shape = self.inputs, self.shape
        inner: list[slice] = []
        outer: list[slice] = []
        sizes, stretches = [], []
        for old, new in _mixed_axes(data.shape, shape):
            wanted, start, stop = _unbroken(shape[new], *_ends(shape[new], window[new]))
            read, first, last = _unbroken(data.shape[old], start, stop - 1)
            inner, outer = inner + read, outer + wanted
            sizes.append(last - first)
            stretches.append(slice(start - first, stop - first))
        part = data.window(inner)
        if part.size == math.prod(lengths(window)):
            return reshaped(part, lengths(window))

        def cut_out(array: Array) -> Array:
            stretched = array.reshape(sizes)[tuple(stretches)].reshape(lengths(outer))
            return stretched[_relative_to(outer, window)]

        return Derived(lengths(window), self.dtype, cut_out, part)


def _relative_to(outer: Sequence[slice], window: Window) -> Window:
    return tuple(slice(w.start - o.start, w.stop - o.start) for w, o in zip(window, outer))


def _mixed_axes(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of the two shapes' axes that have as many elements as each other."""
    old_ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    new_ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    old_start = new_start = 0
    for size in sorted(old_ends.keys() & new_ends):
        yield slice(old_start, old_ends[size]), slice(new_start, new_ends[size])
        old_start, new_start = old_ends[size], new_ends[size]


def _ends(shape: Shape, window: Sequence[slice]) -> tuple[int, int]:
    """The flat positions of a window's first and last elements."""
    first = last = 0
    for size, part in zip(shape, window):
        first, last = first * size + part.start, last * size + part.stop - 1
    return first, last


def _unbroken(shape: Shape, first: int, last: int) -> tuple[list[slice], int, int]:
    """The least window that holds two flat positions and has no gaps, and its flat bounds."""
    window, stride = [], math.prod(shape)
    for size in shape:
        is_whole = first // stride != last // stride
        stride //= size
        low, high = first // stride % size, last // stride % size
        window.append(slice(0, size) if is_whole else slice(low, high + 1))
    start, end = _ends(shape, window)
    return window, start, end + 1


def taken(data: Lazy, picks: Sequence[range]) -> Lazy:
    """The positions in `picks`, which has a range for each axis. None of them is empty."""
    part = data.window([slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in picks])
    return part if all(r.step == 1 for r in picks) else _Strided(part, [r.step for r in picks])


class _Strided(Derived):
    def __init__(self, data: Lazy, steps: Sequence[int]) -> None:
        self._picks = [range(size)[::step] for size, step in zip(data.shape, steps)]
        index = tuple(slice(None, None, step) for step in steps)
        super().__init__(tuple(map(len, self._picks)), data.dtype, lambda x: x[index], data)

    def narrow(self, window: Window) -> Lazy:
        return taken(self.inputs[0], [pick[part] for pick, part in zip(self._picks, window)])


def padded(data: Lazy, shape: Shape, fill: Array | None) -> Lazy:
    """Without a `fill`, each axis in turn grows by its mean."""
    return data if shape == data.shape else _Padded(data, shape, fill)


class _Padded(Lazy):
    def __init__(self, data: Lazy, shape: Shape, fill: Array | None) -> None:
        super().__init__(shape, data.dtype, data)
        self._fill = fill

    def read(self) -> Array:
        [data], fill, result = self.inputs, self._fill, allocate(self.shape, self.dtype)
        known = [slice(0, size) for size in data.shape]
        result[tuple(known)] = data.read()
        for axis, size in enumerate(data.shape):
            if size < self.shape[axis]:
                added = (*known[:axis], slice(size, None), *known[axis + 1 :])
                result[added] = _mean(result[tuple(known)], axis) if fill is None else fill
                known[axis] = slice(None)
        return result

    def narrow(self, window: Window) -> Lazy:
        [data], fill = self.inputs, self._fill
        wanted = [
            slice(0, new) if fill is None and part.stop > old else part  # A mean needs its axis.
            for part, old, new in zip(window, data.shape, self.shape)
        ]
        grown = padded(data.window(wanted), lengths(wanted), fill)
        if grown.shape == lengths(window):
            return grown
        return Lazy.narrow(grown, _relative_to(wanted, window))


def _mean(array: Array, axis: int) -> Array:
    wide = np.complex128 if dtype_kind(array.dtype) == "complex" else np.float64
    with np.errstate(invalid="ignore"):  # Infinities of both signs.
        return np.asarray(array.mean(axis, wide, keepdims=True)).astype(array.dtype)


class Joined(Lazy):
    """Along the leading axis, which in C order is one part after another."""

    def __init__(self, parts: Sequence[Lazy], shape: Shape) -> None:
        super().__init__(shape, parts[0].dtype, *parts)

    def blocks(self) -> Iterator[Array]:
        return (block for part in self.inputs for block in part.blocks())

    def narrow(self, window: Window) -> Lazy:
        parts, (rows, *rest), row = self.inputs, window, self.shape[1:]
        if self.shape[0] == len(parts) and all(part.shape == row for part in parts):
            return Joined([part.window(rest) for part in parts[rows]], lengths(window))
        if not all(part.shape and part.shape[1:] == row for part in parts):
            return super().narrow(window)
        starts = itertools.accumulate((part.shape[0] for part in parts), initial=0)
        picked = [
            part.window([slice(max(rows.start - start, 0), rows.stop - start), *rest])
            for part, start in zip(parts, starts)
            if start < rows.stop
        ]
        return Joined(picked, lengths(window))


def cut(data: Lazy, indices: Sequence[int | slice]) -> list[Lazy]:
    """Parts of the leading axis.

    Unless rows are cheap, the whole is read once, and held until each part has been.
    """
    if data.has_cheap_rows:
        return [_rows(data, index, ()) for index in indices]
    held = _Held(indices)
    return [_HeldRows(data, held, position) for position in range(len(indices))]


def _rows(data: Lazy, index: int | slice, window: Window) -> Lazy:
    if isinstance(index, int):
        row = data.window([slice(index, index + 1), *window])
        return reshaped(row, row.shape[1:])
    return data.window([*within((index,), window), *window[1:]] if window else [index])


@dataclasses.dataclass
class _Held:
    indices: Sequence[int | slice]
    whole: Array | None = None
    waiting: set[int] = dataclasses.field(default_factory=set)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class _HeldRows(Derived):
    def __init__(self, data: Lazy, held: _Held, position: int) -> None:
        self._held, self._position, self._index = held, position, held.indices[position]
        rows = lengths([self._index]) if isinstance(self._index, slice) else ()
        Lazy.__init__(self, (*rows, *data.shape[1:]), data.dtype, data)

    def view(self) -> Array:
        held = self._held
        with held.lock:
            if (whole := held.whole) is None:
                whole, held.waiting = self.inputs[0].read(), set(range(len(held.indices)))
            held.waiting.discard(self._position)
            held.whole = whole if held.waiting else None
        return whole[self._index, ...]

    def narrow(self, window: Window) -> Lazy:
        if not self.can_narrow:
            return super().narrow(window)
        return _rows(self.inputs[0], self._index, window)

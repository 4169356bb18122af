"""Steps as reverb stores them, both ways.

A chunk holds some steps in a row, as a snappy-compressed tensor for each column. An item lists,
for each column, the slices of chunks that it is made of.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np

from treekit._convert.codec import Column
from treekit._core.dtypes import HostArray, Shape, aligned_empty
from treekit._reverb.messages import DTYPE_NUMBERS, proto

# Snappy can hold this many bytes as they are, behind a short header. Compressing gains less than
# the call costs.
_LITERAL_BYTES = 256
# Tensors up to this size are joined, and then decompressed in one call.
_JOINED_BYTES = 4096


class Chunk(NamedTuple):
    key: int
    steps: int
    request: bytes
    """An `InsertRequest` of this alone. Joined requests are a request too."""


class Item(NamedTuple):
    key: int
    chunks: Sequence[Chunk]
    request: bytes


class Packer:
    """Makes the chunks and the items of one writer. `columns` are in the table's order."""

    def __init__(self, table: str, columns: Sequence[Column], *, squeeze: bool) -> None:
        self._sizes = [math.prod(c.wire_shape) * c.wire_dtype.itemsize for c in columns]
        self.step_bytes = sum(self._sizes)
        # Seeded by the OS, so that a user's seed can't give two writers the same keys.
        self._random_bits = random.Random().getrandbits
        # Filling in a message is several times as fast as building one.
        cache = functools.lru_cache(64)
        self._blank_chunk = cache(functools.partial(_blank_chunk, columns, self._sizes))
        self._blank_item = cache(functools.partial(_blank_item, table, len(columns), squeeze))

    def new_key(self) -> int:
        return self._random_bits(62) | 1 << 62

    def chunk(self, steps: Sequence[Sequence[bytes]], episode: int, first: int) -> Chunk:
        """`steps` have bytes for each column, and begin at the episode's step `first`."""
        count = len(steps)
        blank, headers = self._blank_chunk(count)
        request = proto.InsertRequest.FromString(blank)
        chunk = request.chunks[0]
        chunk.key = key = self.new_key()
        span, first = chunk.range, first % 2**30  # It has 32 bits, and an episode may never end.
        span.episode, span.first, span.last = episode, first, first + count - 1
        columns = steps[0] if count == 1 else map(b"".join, zip(*steps))
        for tensor, header, data in zip(chunk.data.tensors, headers, columns):
            tensor.content = header + data if header else bytes(cramjam.snappy.compress_raw(data))
        return Chunk(key, count, request.SerializeToString())

    def item(self, chunks: Sequence[Chunk], skipped: int, priority: float) -> Item:
        """All the steps of `chunks`, but the first `skipped`."""
        request, item, slices = self._blank_item(skipped, *[chunk.steps for chunk in chunks])
        item.key = key = self.new_key()
        item.priority = priority
        for chunk, of_chunk in zip(chunks, slices):
            chunk_key = chunk.key
            for part in of_chunk:
                part.chunk = chunk_key
        return Item(key, chunks, request.SerializeToString())


def _blank_chunk(
    columns: Sequence[Column], sizes: Sequence[int], steps: int
) -> tuple[bytes, list[bytes]]:
    request = proto.InsertRequest()
    chunk = request.chunks.add(tensor_count=len(columns), size=steps * sum(sizes))
    for column in columns:
        shape = proto.Shape(dim=[{"size": size} for size in (steps, *column.wire_shape)])
        chunk.data.tensors.add(dtype=DTYPE_NUMBERS[column.wire_dtype.name], shape=shape)
    return request.SerializeToString(), [_literal_header(steps * size) for size in sizes]


def _blank_item(
    table: str, width: int, squeeze: bool, skipped: int, *lengths: int
) -> tuple[Any, Any, list[tuple[Any, ...]]]:
    """A request, its item, and the slices of each chunk."""
    request = proto.InsertRequest()
    item = request.items.add(table=table)
    spans = [(skipped, lengths[0] - skipped), *((0, length) for length in lengths[1:])]
    slices = []
    for index in range(width):
        add = item.trajectory.columns.add(squeeze=squeeze).slices.add
        slices.append([add(offset=offset, length=length, index=index) for offset, length in spans])
    return request, item, list(zip(*slices))


def _literal_header(size: int) -> bytes:
    """What makes `size` bytes valid snappy as they are; nothing if they should be compressed."""
    return _varint(size) + bytes([60 << 2, size - 1]) if 0 < size <= _LITERAL_BYTES else b""


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


class MisfitError(Exception):
    """Sampled items don't have the dtypes or the shapes of their table's signature."""


class SampleInfo(NamedTuple):
    """For each item of a batch, what reverb's own `SampleInfo` has."""

    key: HostArray
    probability: HostArray
    table_size: HostArray
    priority: HostArray
    times_sampled: HostArray


_INFO_DTYPES = (np.uint64, np.float64, np.int64, np.float64, np.int32)
SampledItem = Sequence[Any]
"""The `Entry` messages that one item arrived in."""
_Form = tuple[int, bytes, bool]  # A tensor's dtype, its shape, and whether it is delta-encoded.
_Slice = tuple[tuple[_Form, bytes], int, int]  # A tensor's form and content, an offset, a length.


def unpack(
    items: Sequence[SampledItem], columns: Sequence[Column], capacity: Callable[[int], int]
) -> tuple[SampleInfo, list[int], list[HostArray]]:
    """The items' info, their lengths, and all their steps in an array for each of `columns`.

    The arrays are filled up with zeros to the `capacity` of that many steps.
    """
    infos, trajectories, tensors = [], [], {}
    for entries in items:
        info = entries[0].info
        item = info.item
        infos.append(
            (item.key, info.probability, info.table_size, item.priority, item.times_sampled)
        )
        trajectories.append(item.trajectory)
        for entry in entries:
            for chunk in entry.chunks[:]:
                merged, delta = chunk.data.tensors, itertools.repeat(chunk.delta_encoded)
                forms = zip(merged.dtypes[:], merged.shapes[:], delta)
                tensors[chunk.key] = list(zip(forms, merged.contents[:]))

    joined, width = b"".join(trajectories), len(columns)
    parts = proto.MergedTrajectory.FromString(joined).columns.slices[:]
    raw_columns = proto.RawTrajectory.FromString(joined).columns
    if len(raw_columns) != len(items) * width:
        raise MisfitError
    try:
        slices = [(tensors[part.chunk][part.index], part.offset, part.length) for part in parts]
    except LookupError:
        raise MisfitError from None

    if len(slices) == len(raw_columns):
        read = [_read(slices[i::width], column, capacity) for i, column in enumerate(columns)]
    else:
        counts = [len(proto.Column.FromString(raw).slices) for raw in raw_columns]
        rest = iter(slices)
        groups = [list(itertools.islice(rest, count)) for count in counts]
        read = []
        for i, column in enumerate(columns):
            lengths, array = _read([*itertools.chain(*groups[i::width])], column, capacity)
            each = iter(lengths)
            read.append(([sum(itertools.islice(each, n)) for n in counts[i::width]], array))
    if any(lengths != read[0][0] for lengths, _ in read):
        raise MisfitError
    info = SampleInfo(*map(np.array, zip(*infos), _INFO_DTYPES))
    return info, read[0][0], [array for _, array in read]


def _read(
    slices: Sequence[_Slice], column: Column, capacity: Callable[[int], int]
) -> tuple[list[int], HostArray]:
    """The number of steps in each slice, and an array of them all."""
    tensors, offsets, lengths = zip(*slices)
    forms, contents = zip(*tensors)
    shapes = {form: _checked_shape(form, column) for form in set(forms)}
    rank = len(column.wire_shape)
    counts = list(lengths)
    if any(len(shape) > rank + 1 for shape in shapes.values()):
        # reverb's own writer can store a whole sequence as one step.
        counts = [n * math.prod(shapes[f][1 : -rank or None]) for f, n in zip(forms, lengths)]
    total = sum(counts)
    array = aligned_empty((capacity(total), *column.wire_shape), column.wire_dtype)
    array[total:] = 0
    if not array.size:
        return counts, array

    (*_, delta), shape = next(iter(shapes.items()))
    size = math.prod(shape) * array.itemsize
    is_whole = not any(offsets) and set(lengths) == {shape[0]}
    if len(shapes) == 1 and is_whole and not delta and size <= _JOINED_BYTES:
        start = len(_varint(size))
        bodies = [_varint(size * len(contents)), *[content[start:] for content in contents]]
        _decompress(b"".join(bodies), array[:total])
        return counts, array

    start = 0
    for form, content, offset, length, count in zip(forms, contents, offsets, lengths, counts):
        shape, target = shapes[form], array[start : start + count]
        start += count
        if offset + length > shape[0]:
            raise MisfitError
        if length == shape[0] and not form[2]:
            _decompress(content, target)
            continue
        whole = np.empty(shape, array.dtype)
        _decompress(content, whole)
        if form[2] and whole.ndim > 1 and whole.dtype.kind in "iu":
            # The differences run along the first axis, and wrap around.
            whole = whole.cumsum(0, whole.dtype)
        target[...] = whole[offset : offset + length].reshape(target.shape)
    return counts, array


def _checked_shape(form: _Form, column: Column) -> Shape:
    shape = _parse_shape(form[1])
    extra = len(shape) - len(column.wire_shape)
    is_like = extra in (1, 2) and shape[extra:] == column.wire_shape
    if not is_like or form[0] != DTYPE_NUMBERS[column.wire_dtype.name]:
        raise MisfitError
    return shape


@functools.lru_cache(1024)
def _parse_shape(message: bytes) -> Shape:
    return tuple(dim.size for dim in proto.Shape.FromString(message).dim)


def _decompress(content: bytes, target: HostArray) -> None:
    try:
        size = cramjam.snappy.decompress_raw_into(content, target.reshape(-1).view(np.uint8))
    except cramjam.DecompressionError:
        raise MisfitError from None
    if size != target.nbytes:
        raise MisfitError

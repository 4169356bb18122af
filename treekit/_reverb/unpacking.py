"""Sampled items out of their chunks, into an array for each column.

A batch has thousands of slices and tensors, so no Python object is made of any message.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np

from treekit._convert.codec import Column
from treekit._core.dtypes import HostArray, Shape, aligned_empty
from treekit._core.nodes.structure import picker
from treekit._reverb.messages import DTYPE_NUMBERS, field, proto, varint

# Tensors up to this size are joined, and then decompressed in one call.
_JOINED_BYTES = 4096


class MisfitError(Exception):
    """Sampled items don't have the dtypes or the shapes of their table's signature."""


class SampleInfo(NamedTuple):
    """For each item of a batch, what reverb's own `SampleInfo` has."""

    key: HostArray
    probability: HostArray
    table_size: HostArray
    priority: HostArray
    times_sampled: HostArray


class Response:
    """One message of a sample stream. A large item begins in one, and ends in a later one."""

    def __init__(self, message: bytes) -> None:
        entries = proto.SampleResponse.FromString(message).entries
        self.infos: list[bytes] = entries.infos[:]
        self.ended = len(entries.ends)
        """How many items end here."""
        chunks = entries.chunks
        self.keys, self.tensors = chunks.keys[:], chunks.data.tensors
        self.widths, self.deltas = chunks.widths[:], [False] * len(self.keys)
        if chunks.deltas or len(self.widths) != len(self.keys):
            raw = proto.RawSampleResponse.FromString(message).entries.chunks
            each = list(map(proto.Chunks.FromString, raw))
            self.widths = [len(chunk.data.tensors.dtypes) for chunk in each]
            self.deltas = [bool(chunk.deltas) for chunk in each]


class _Slices(NamedTuple):
    """Of each slice: its tensor's dtype, shape, content and delta-encoding, and its own span."""

    dtypes: Sequence[int]
    shapes: Sequence[bytes]
    contents: Sequence[bytes]
    deltas: HostArray
    offsets: HostArray
    lengths: HostArray


def count_items(responses: Iterable[Response]) -> int:
    return sum(response.ended for response in responses)


def unpack(
    responses: Sequence[Response], columns: Sequence[Column], capacity: Callable[[int], int]
) -> tuple[SampleInfo, list[int], list[HostArray]]:
    """The whole items' info, their lengths, and all their steps in an array for each of `columns`.

    The arrays are filled up with zeros to the `capacity` of that many steps.
    """
    count = count_items(responses)
    info, trajectories = _read_infos(_join(r.infos for r in responses)[:count])
    raw_columns = proto.RawTrajectory.FromString(trajectories).columns
    if len(raw_columns) != count * len(columns):
        raise MisfitError
    keys, indices, offsets, lengths = _read_slices(trajectories)

    widths = np.array(_join(r.widths for r in responses), int)
    chunk_of = dict(zip(_join(r.keys for r in responses), itertools.count()))
    chunks = np.fromiter(map(chunk_of.__getitem__, keys), int, len(keys))
    tensors = (widths.cumsum() - widths)[chunks] + indices
    dtypes = _join(r.tensors.dtypes[:] for r in responses)
    shapes = _join(r.tensors.shapes[:] for r in responses)
    contents = _join(r.tensors.contents[:] for r in responses)
    deltas = np.repeat(_join(r.deltas for r in responses), widths)
    is_complete = len(dtypes) == len(shapes) == len(contents) == len(deltas)
    if not is_complete or (indices >= widths[chunks]).any():
        raise MisfitError

    sizes = np.ones(len(raw_columns), int)  # The slices in each column of each item.
    if len(keys) != len(raw_columns):
        sizes[:] = [len(proto.RawColumn.FromString(raw).slices) for raw in raw_columns[:]]
    items, positions = np.divmod(np.arange(len(sizes)).repeat(sizes), len(columns))
    arrays, item_lengths = [], []
    for position, column in enumerate(columns):
        (own,) = (positions == position).nonzero()
        pick: Callable[[Sequence[Any]], Sequence[Any]] = picker(tensors[own].tolist())
        spans = deltas[tensors[own]], offsets[own], lengths[own]
        slices = _Slices(pick(dtypes), pick(shapes), pick(contents), *spans)
        steps, array = _read(slices, column, capacity)
        arrays.append(array)
        item_lengths.append(np.bincount(items[own], steps, count))
    if (np.diff(item_lengths, axis=0) != 0).any():
        raise MisfitError
    return info, item_lengths[0].astype(int).tolist(), arrays


def _join(lists: Iterable[list[Any]]) -> list[Any]:
    return functools.reduce(list.__iadd__, lists, [])


def _with_zeros(marked: Any, dtype: type) -> HostArray:
    """One field of many messages. Protobuf leaves a zero out, so each was begun with one."""
    values: HostArray = np.fromiter(marked[:], dtype, len(marked))
    is_given = values.view(f"u{values.itemsize}") != 0
    return values.compress(~np.append(is_given[1:], False))


def _read_infos(raw: list[bytes]) -> tuple[SampleInfo, bytes]:
    zeros = field(1, b"\x29" + bytes(8)) + b"\x11" + bytes(8)  # The priority and the probability.
    infos = proto.Infos.FromString(zeros.join([b"", *raw]))
    items = infos.items
    info = SampleInfo(
        np.array(items.keys[:], np.uint64),
        _with_zeros(infos.probabilities, np.float64),
        np.array(infos.table_sizes[:], np.int64),
        _with_zeros(items.priorities, np.float64),
        np.array(items.times_sampled[:], np.int32),
    )
    if set(map(len, info)) != {len(raw)}:
        raise MisfitError
    return info, b"".join(items.trajectories[:])


def _read_slices(trajectories: bytes) -> tuple[list[int], HostArray, HostArray, HostArray]:
    """Each slice's chunk, the index of its tensor there, its offset and its length."""
    raw = proto.RawSlices.FromString(trajectories).columns.slices[:]
    slices = proto.Slices.FromString(b"\x10\x00\x20\x00".join([b"", *raw]))
    keys, lengths = slices.chunks[:], np.fromiter(slices.lengths[:], int, len(slices.lengths))
    indices, offsets = (
        _with_zeros(marked, np.int64) if len(marked) > len(raw) else np.zeros(len(raw), int)
        for marked in (slices.indices, slices.offsets)
    )
    if not len(keys) == len(lengths) == len(indices) > 0:
        raise MisfitError
    return keys, indices, offsets, lengths


def _read(
    slices: _Slices, column: Column, capacity: Callable[[int], int]
) -> tuple[HostArray, HostArray]:
    """The number of steps in each slice, and an array of them all."""
    shapes = {message: _checked_shape(message, column) for message in set(slices.shapes)}
    if set(slices.dtypes) != {DTYPE_NUMBERS[column.wire_dtype.name]}:
        raise MisfitError
    rank, steps = len(column.wire_shape), slices.lengths
    if any(len(shape) > rank + 1 for shape in shapes.values()):
        # reverb's own writer can store a whole sequence as one step.
        steps = steps * [math.prod(shapes[each][1 : -rank or None]) for each in slices.shapes]
    total = int(steps.sum())
    array = aligned_empty((capacity(total), *column.wire_shape), column.wire_dtype)
    array[total:] = 0
    if not array.size:
        return steps, array

    target = _bytes_of(array[:total])
    shape, *others = shapes.values()
    size = math.prod(shape) * array.itemsize
    are_whole = not (others or slices.deltas.any()) and (slices.lengths == shape[0]).all()
    if are_whole and size <= _JOINED_BYTES:
        bodies = map(operator.itemgetter(slice(len(varint(size)), None)), slices.contents)
        _decompress(b"".join([varint(len(target)), *bodies]), target)
        return steps, array

    ends = (steps.cumsum() * (len(target) // total)).tolist()
    spans = zip(slices.offsets.tolist(), slices.lengths.tolist(), [0, *ends], ends)
    for message, content, is_delta, (offset, length, start, end) in zip(*slices[1:4], spans):
        shape = shapes[message]
        if offset + length > shape[0]:
            raise MisfitError
        if length == shape[0] and not is_delta:
            _decompress(content, target[start:end])
            continue
        whole = np.empty(shape, array.dtype)
        _decompress(content, _bytes_of(whole))
        if is_delta and whole.ndim > 1 and whole.dtype.kind in "iu":
            # The differences run along the first axis, and wrap around.
            whole = whole.cumsum(0, whole.dtype)
        target[start:end] = _bytes_of(whole[offset : offset + length])
    return steps, array


def _checked_shape(message: bytes, column: Column) -> Shape:
    shape = _parse_shape(message)
    extra = len(shape) - len(column.wire_shape)
    if extra not in (1, 2) or shape[extra:] != column.wire_shape:
        raise MisfitError
    return shape


@functools.lru_cache(1024)
def _parse_shape(message: bytes) -> Shape:
    return tuple(dim.size for dim in proto.Shape.FromString(message).dim)


def _bytes_of(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _decompress(content: bytes, target: memoryview) -> None:
    try:
        size = cramjam.snappy.decompress_raw_into(content, target)
    except cramjam.DecompressionError:
        raise MisfitError from None
    if size != len(target):
        raise MisfitError

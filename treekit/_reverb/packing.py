"""Steps into the chunks and items that reverb stores.

A chunk holds some steps in a row, as a snappy-compressed tensor for each column. An item lists,
for each column, the slices of chunks that it is made of. Little of either changes from step to
step, so they are joined from bytes that were encoded once: building messages takes twice as long.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import random
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import cramjam

from treekit._convert.codec import Column
from treekit._reverb.messages import DTYPE_NUMBERS, field, proto, varint

# Snappy can hold this many bytes as they are, behind a short header. Compressing them would gain
# less than the call costs.
_LITERAL_BYTES = 256

Key = bytes
"""A random number from 2**62 to 2**63, as the varint that it is on the wire."""
_KEY_BYTES = 9
_KEY_ONES = int.from_bytes(b"\x80" * 8 + b"\x40", "little")
_pack_double = struct.Struct("<d").pack


@dataclasses.dataclass(slots=True)
class Chunk:
    key: Key
    steps: int
    request: bytes
    """An `InsertStreamRequest` of this alone. Joined requests are a request too."""


@dataclasses.dataclass(slots=True)
class Item:
    key: Key
    chunks: Sequence[Chunk]
    request: bytes


class Packer:
    """Makes the chunks and the items of one writer. `columns` are in the table's order."""

    def __init__(self, table: str, columns: Sequence[Column], *, squeeze: bool) -> None:
        self.step_bytes, self._width = sum(map(_step_bytes, columns)), len(columns)
        # Seeded by the OS, so that a user's seed can't give two writers the same keys.
        self._random_bits = random.Random().getrandbits
        cache = functools.lru_cache(64)
        self._chunk_form = cache(functools.partial(_chunk_form, columns))
        self._item_form = cache(functools.partial(_item_form, table, len(columns), squeeze))

    def new_key(self) -> Key:
        return (self._random_bits(70) | _KEY_ONES).to_bytes(_KEY_BYTES, "little")

    def chunk(self, steps: Sequence[Sequence[bytes]], episode: Key, first: int) -> Chunk:
        """`steps` have bytes for each column, and begin at the episode's step `first`."""
        count, key = len(steps), self.new_key()
        form, compressed, totals, size = self._chunk_form(count)
        parts = form.copy()
        parts[1::2] = steps[0] if count == 1 else map(b"".join, zip(*steps))
        for at in compressed:
            parts[at + 1] = content = cramjam.snappy.compress_raw(parts[at + 1])
            start = parts[at] + varint(len(content))
            parts[at] = b"\x0a" + varint(len(start) + len(content)) + start
            size += len(parts[at]) + len(content)
        first %= 2**30  # It has 32 bits, and an episode may never end.
        begin = varint(first)
        end = begin if count == 1 else varint(first + count - 1)
        span = b"\x08%b\x10%b\x18%b" % (episode, begin, end)
        # ChunkData: 1 chunk_key, 2 sequence_range, 5 data.
        head = b"\x08%b\x12%c%b%b\x2a%b" % (key, len(span), span, totals, varint(size))
        return Chunk(key, count, b"".join([b"\x0a", varint(len(head) + size), head, *parts]))

    def item(self, chunks: Sequence[Chunk], skipped: int, priority: float) -> Item:
        """All the steps of `chunks`, but the first `skipped`."""
        key = self.new_key()
        if len(chunks) == 1:
            start, pieces = self._item_form(skipped, chunks[0].steps)
            rest = chunks[0].key.join(pieces)
        else:
            start, pieces = self._item_form(skipped, *[chunk.steps for chunk in chunks])
            parts = [b""] * (2 * len(pieces) - 1)
            parts[::2], parts[1::2] = pieces, [chunk.key for chunk in chunks] * self._width
            rest = b"".join(parts)
        return Item(key, chunks, b"".join([start, key, b"\x29", _pack_double(priority), rest]))


def keep_request(keys: Iterable[Key]) -> bytes:
    """Lists the chunks that the server should keep for the stream's later items."""
    return field(3, b"".join(keys))


def confirmed_keys(response: bytes) -> list[Key]:
    packed = b"".join(proto.InsertResponse.FromString(response).packed_keys)
    return [packed[start : start + _KEY_BYTES] for start in range(0, len(packed), _KEY_BYTES)]


def _step_bytes(column: Column) -> int:
    return int(math.prod(column.wire_shape) * column.wire_dtype.itemsize)


def _chunk_form(columns: Sequence[Column], steps: int) -> tuple[list[Any], list[int], bytes, int]:
    """What goes before each column's bytes, with a gap after it; and which are compressed.

    Before those, the lengths are still missing. Last come the chunk's totals, and the size of the
    other columns.
    """
    form, compressed, known = [], [], 0
    for column in columns:
        shape = proto.Shape(dim=[{"size": size} for size in (steps, *column.wire_shape)])
        # TensorProto: 1 dtype, 2 tensor_shape, 4 tensor_content.
        start = b"\x08%c" % DTYPE_NUMBERS[column.wire_dtype.name]
        start += field(2, shape.SerializeToString())
        size = steps * _step_bytes(column)
        if 0 < size <= _LITERAL_BYTES:
            literal = varint(size) + bytes([60 << 2, size - 1, *[0] * size])
            form += [field(1, start + field(4, literal))[:-size], b""]
            known += len(form[-2]) + size
        else:
            compressed.append(len(form))
            form += [start + b"\x22", b""]
    # ChunkData: 6 data_tensors_len, 7 data_uncompressed_size.
    size = steps * sum(map(_step_bytes, columns))
    return form, compressed, b"\x30%b\x38%b" % (varint(len(columns)), varint(size)), known


def _item_form(
    table: str, width: int, squeeze: bool, skipped: int, *lengths: int
) -> tuple[bytes, list[bytes]]:
    """What goes before an item's key; and after its priority, around each chunk's key."""
    gap = b"\xff" * _KEY_BYTES  # No number here is that long, and UTF-8 has no such byte.
    spans = [(skipped, lengths[0] - skipped), *((0, length) for length in lengths[1:])]
    columns = []
    for index in range(width):
        # ChunkSlice: 1 chunk_key, 2 offset, 3 length, 4 index. Column: 1 chunk_slices, 2 squeeze.
        slices = [b"\x08%b\x10%b\x18%b\x20%b" % (gap, *map(varint, (*s, index))) for s in spans]
        columns.append(field(1, b"".join(field(1, s) for s in slices) + b"\x10\x01" * squeeze))
    # PrioritizedItem: 1 key, 5 priority, 2 table, 8 flat_trajectory.
    rest = field(2, table.encode()) + field(8, b"".join(columns))
    return b"\x12%b\x08" % varint(1 + _KEY_BYTES + 1 + 8 + len(rest)), rest.split(gap)

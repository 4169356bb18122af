"""npz: a zip of npy records. treekit's metadata follows the first member's array."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from treekit._core.errors import tree_error
from treekit.checkpoint.formats import Writer, npy
from treekit.checkpoint.model import lazy, metadata
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path, unreadable
from treekit.checkpoint.model.lazy import Lazy
from treekit.checkpoint.storage.commit import create
from treekit.checkpoint.storage.limits import check_count, check_header, read_header, unique
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_ENCRYPTED, _UTF8 = 0x41, 0x800  # A member's flags.
_MAX_COMMENT_BYTES = 0xFFFF
_MAX_DEFLATE_RATIO = 1032
_LEAST_READ = 128  # So that reading an array's header fetches little else.


def recognises(path: Location, head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


def directory(source: Source, file: BinaryIO) -> tuple[list[zipfile.ZipInfo], bytes]:
    """A zip's members in the order of their data, and its comment.

    The limits come first, since zipfile would list them all before anyone could refuse.
    """
    for comment_bytes in (0, _MAX_COMMENT_BYTES):
        file.seek(max(0, source.size - comment_bytes - 98))
        tail = file.read()
        if tail[-22:].startswith(b"PK\5\6"):
            break
    end = tail.rfind(b"PK\5\6")
    if end < 0 or len(tail) < end + 22:
        raise EOFError("the zip directory at its end is missing")
    count, size = struct.unpack_from("<HL", tail, end + 10)
    if end >= 76 and tail.startswith(b"PK\6\6", end - 76):
        count, size = struct.unpack_from("<QQ", tail, end - 44)
    check_count(count)
    check_header(size)
    file.seek(max(0, source.size - len(tail) + end - 76 - size))
    check_count(file.read(size + 76).count(b"PK\1\2"))
    with zipfile.ZipFile(file) as archive:
        if len(members := archive.infolist()) != count:
            raise ValueError(f"its directory lists {len(members)} of {count} members")
        return sorted(members, key=lambda member: member.header_offset), archive.comment


def read(path: Location) -> Checkpoint:
    source = Source(path)
    with source.open() as file:
        members, trailer = directory(source, file)
    members = [member for member in members if not member.is_dir()]
    names = unique([(member.filename.removesuffix(".npy"), member) for member in members])
    entries, reached = {}, 0
    with source.open(ranges=[_head_of(member, source) for member in members]) as file:
        for name, member in names.items():
            if member.header_offset < reached:
                raise ValueError(f"the offsets of {name!r} and the member before it overlap")
            entries[name], reached, rest = _member(source, file, name, member)
            trailer = rest or trailer
    if not trailer.startswith(metadata.MAGIC):
        return Checkpoint(entries)
    return metadata.decode(entries, metadata.loads(trailer[len(metadata.MAGIC) :], path))


def _head_of(member: zipfile.ZipInfo, source: Source) -> tuple[int, int]:
    """The bytes that are likely to hold a member's own header and its array's."""
    array_header = 128 if member.compress_type == zipfile.ZIP_STORED else 3 * _LEAST_READ
    end = member.header_offset + 64 + len(member.filename.encode()) + array_header
    return min(max(member.header_offset, 0), source.size), min(max(end, 0), source.size)


def _member(
    source: Source, file: BinaryIO, name: str, member: zipfile.ZipInfo
) -> tuple[Entry, int, bytes]:
    """A member's entry, where the member ends, and the bytes after its array."""
    if member.flag_bits & _ENCRYPTED:
        raise ValueError(f"{name!r} is encrypted")
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if not is_stored and member.compress_type != zipfile.ZIP_DEFLATED:
        raise ValueError(f"{name!r} is compressed in a way that NumPy never uses")
    if member.file_size > member.compress_size * (1 if is_stored else _MAX_DEFLATE_RATIO):
        raise ValueError(f"{name!r} claims more bytes than it can hold")
    start = _seek_data(source, file, member)
    end = start + member.compress_size
    is_array = member.filename.endswith(".npy") or first_bytes(source, file, member, 6) == npy.MAGIC
    if not is_array:
        return unreadable(f"in {source.path}, this member is not an array."), end, b""
    file.seek(start)
    stream = _Member(file, member)
    header = npy.read_header(cast(BinaryIO, stream), name)
    if header.obstacle:
        return unreadable(f"in {source.path}, {header.obstacle}."), end, b""
    if (spare := stream.left - header.data_bytes) < 0:
        raise EOFError(f"the shape of {name!r} needs more bytes than its member has")
    rest = b""
    if spare:
        if is_stored:
            file.seek(end - spare)
        else:  # Someone has compressed it again.
            stream.skip(header.data_bytes)
        rest = read_header(file if is_stored else cast(BinaryIO, stream), spare)
        if not rest.startswith(metadata.MAGIC):
            raise ValueError(f"{name!r} has more bytes than its shape needs")
    return npy.entry(header, _MemberArray(source, start, member, header)), end, rest


def _seek_data(source: Source, file: BinaryIO, member: zipfile.ZipInfo) -> int:
    name = member.filename.removesuffix(".npy")
    source.require(member.header_offset + 30, repr(name))
    file.seek(member.header_offset)
    magic, flags, name_size, extra_size = struct.unpack("<4s2xH18xHH", file.read(30))
    own_name = file.read(name_size).decode("utf-8" if flags & _UTF8 else "cp437")
    if magic != b"PK\3\4" or own_name != member.orig_filename:
        raise ValueError(f"{name!r} is not where its directory says")
    start = file.seek(extra_size, 1)
    source.require(start + member.compress_size, repr(name))
    return start


def first_bytes(source: Source, file: BinaryIO, member: zipfile.ZipInfo, size: int) -> bytes:
    _seek_data(source, file, member)
    return _Member(file, member).read(size) or b""


class _Member(io.RawIOBase):
    """A member's bytes, from a file that is at their start. The last read checks the checksum.

    zipfile would list the whole directory again for each array, and copy each one twice.
    """

    def __init__(self, file: BinaryIO, member: zipfile.ZipInfo) -> None:
        self._file, self._member, self._checksum = cast(io.BufferedIOBase, file), member, 0
        self.left, self._packed_left = member.file_size, member.compress_size
        is_stored = member.compress_type == zipfile.ZIP_STORED
        self._inflater = None if is_stored else zlib.decompressobj(-zlib.MAX_WBITS)

    def readinto(self, buffer: WriteableBuffer) -> int:
        rest = memoryview(buffer)[: self.left]
        size = len(rest)
        while rest:
            if not (count := self._fill(rest[: lazy.BLOCK_BYTES])):
                raise EOFError(f"the data ends inside {self._member.filename!r}")
            self._checksum, rest = zlib.crc32(rest[:count], self._checksum), rest[count:]
        self.left -= size
        if not self.left and self._checksum != self._member.CRC:
            raise ValueError(f"{self._member.filename!r} fails its CRC-32 check")
        return size

    def _fill(self, buffer: memoryview) -> int:
        if self._inflater is None:
            return self._file.readinto(buffer)
        while not self._inflater.eof:
            if not (packed := self._inflater.unconsumed_tail):
                packed = self._file.read(min(self._packed_left, max(len(buffer), _LEAST_READ)))
                self._packed_left -= len(packed)
            if (data := self._inflater.decompress(packed, len(buffer))) or not packed:
                buffer[: len(data)] = data
                return len(data)
        return 0

    def skip(self, size: int) -> None:
        for start in range(0, size, lazy.BLOCK_BYTES):
            self.read(min(lazy.BLOCK_BYTES, size - start))


class _MemberArray(Lazy):
    def __init__(
        self, source: Source, start: int, member: zipfile.ZipInfo, header: npy.Header
    ) -> None:
        super().__init__(header.stored_shape, header.dtype)
        self._source, self._member, self._header_bytes = source, member, len(header.text)
        self._range = start, start + member.compress_size

    @property
    def needs(self) -> tuple[lazy.Request, ...]:
        return self._source.needs([self._range])

    def read(self) -> lazy.Array:
        [result] = self._filled([lazy.allocate(self.shape, self.dtype)])
        return result

    def blocks(self) -> Iterator[lazy.Array]:
        size, step = self.size, lazy.BLOCK_BYTES // max(self.dtype.itemsize, 1) or 1
        starts = range(0, size, step)
        return self._filled(np.empty(min(step, size - start), self.dtype) for start in starts)

    def _filled(self, arrays: Iterable[lazy.Array]) -> Iterator[lazy.Array]:
        with self._source.open(self._range[0], [self._range]) as file:
            stream = _Member(file, self._member)
            stream.skip(self._header_bytes)
            for array in arrays:
                stream.readinto(lazy.as_bytes(array))
                yield array
            stream.skip(stream.left)


def _store(name: str, entry: Entry) -> Lazy:
    if "\0" in name or zipfile.ZipInfo(name).filename != name:
        raise tree_error(name_path(name), "a zip member can't have this name.", "Rename it.")
    return npy.store(name, entry)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = metadata.encode(checkpoint, _store)
    trailer = metadata.MAGIC + metadata.dumps(record)
    for name in stored:
        if f"{name}.npy" in stored:
            cause = f"np.load would return {name!r} for this name."
            raise tree_error(name_path(f"{name}.npy"), cause, "Rename it.")
    if not stored and len(trailer) > _MAX_COMMENT_BYTES:
        cause = "without any array, an npz file has room for only 64 KB of strings and containers."
        raise tree_error(None, cause, "Choose another format.")

    def write(path: Location) -> None:
        with create(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"" if stored else trailer
            for position, (name, data) in enumerate(stored.items()):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    member.write(npy.header_bytes(data))
                    lazy.write_to(data, member)
                    member.write(b"" if position else trailer)

    return write

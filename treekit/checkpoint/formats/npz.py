"""npz: a zip of npy records. treekit's metadata follows the first member's array."""

from __future__ import annotations

import contextlib
import functools
import struct
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from treekit._core.errors import tree_error
from treekit.checkpoint import _lazy, _metadata
from treekit.checkpoint._entry import Checkpoint, Entry, name_path, unreadable
from treekit.checkpoint._lazy import Lazy
from treekit.checkpoint.formats import Writer, npy
from treekit.checkpoint.storage.files import (
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    check_limit,
    read_header,
    unique,
)
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source
from treekit.checkpoint.storage.targets import create

_MAX_COMMENT_BYTES = 0xFFFF
_MAX_DEFLATE_RATIO = 1032


def check_directory(source: Source) -> int:
    """How many members a zip has. zipfile would list them all before anyone could refuse."""
    with source.open(max(0, source.size - _MAX_COMMENT_BYTES - 98)) as file:
        tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0 or len(tail) < end + 22:
        raise EOFError("the zip directory at its end is missing")
    count, size = struct.unpack_from("<HL", tail, end + 10)
    if end >= 76 and tail.startswith(b"PK\6\6", end - 76):
        count, size = struct.unpack_from("<QQ", tail, end - 44)
    check_limit(count, MAX_ENTRIES, "its number of entries")
    check_limit(size, MAX_HEADER_BYTES, "its header's size in bytes")
    with source.open(max(0, source.size - len(tail) + end - 76 - size)) as file:
        check_limit(file.read(size + 76).count(b"PK\1\2"), MAX_ENTRIES, "its number of entries")
    return int(count)


def read(path: Location) -> Checkpoint:
    source = Source(path)
    count = check_directory(source)
    with source.open() as file, zipfile.ZipFile(file) as archive:
        members, trailer = archive.infolist(), archive.comment
        if len(members) != count:
            raise ValueError(f"its directory lists {len(members)} of {count} members")
        members = [member for member in members if not member.is_dir()]
        names = unique([(member.filename.removesuffix(".npy"), member) for member in members])
        entries, reached = {}, 0
        for name, member in sorted(names.items(), key=lambda item: item[1].header_offset):
            if member.header_offset < reached:
                raise ValueError(f"the offsets of {name!r} and the member before it overlap")
            entries[name], reached, rest = _member(source, file, archive, name, member)
            trailer = rest or trailer
    if not trailer.startswith(_metadata.MAGIC):
        return Checkpoint(entries)
    return _metadata.decode(entries, _metadata.loads(trailer[len(_metadata.MAGIC) :], path))


def _member(
    source: Source, file: BinaryIO, archive: zipfile.ZipFile, name: str, member: zipfile.ZipInfo
) -> tuple[Entry, int, bytes]:
    """A member's entry, where the member ends, and the bytes after its array."""
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if not is_stored and member.compress_type != zipfile.ZIP_DEFLATED:
        raise ValueError(f"{name!r} is compressed in a way that NumPy never uses")
    if member.file_size > member.compress_size * (1 if is_stored else _MAX_DEFLATE_RATIO):
        raise ValueError(f"{name!r} claims more bytes than it can hold")
    source.require(member.header_offset + 30, repr(name))
    file.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    end = start + member.compress_size
    source.require(end, repr(name))
    with archive.open(member) as stream:
        if not member.filename.endswith(".npy") and not stream.peek(6).startswith(npy.MAGIC):  # type: ignore[attr-defined]
            return unreadable(f"in {source.path}, this member is not an array."), end, b""
        header = npy.read_header(stream, name)
        if header.obstacle:
            return unreadable(f"in {source.path}, {header.obstacle}."), end, b""
        used = len(header.text) + header.data_bytes
        if used > member.file_size:
            raise EOFError(f"the shape of {name!r} needs more bytes than its member has")
        rest = b""
        if used < member.file_size:
            # zipfile seeks by reading, which is needed only if someone has recompressed it.
            holder: Any = file if is_stored else stream
            holder.seek(start + used if is_stored else used)
            rest = read_header(holder, member.file_size - used)
            if not rest.startswith(_metadata.MAGIC):
                raise ValueError(f"{name!r} has more bytes than its shape needs")
    open_data = functools.partial(_open_data, source, start, member, len(header.text))
    return npy.entry(header, open_data), end, rest


@contextlib.contextmanager
def _open_data(source: Source, start: int, member: zipfile.ZipInfo, skip: int) -> Iterator[Any]:
    # Not through a ZipFile, which would list the whole directory again for each array.
    with source.open(start) as file, _Member(file, "r", member) as stream:
        stream.read(skip)
        yield stream
        stream.read()  # The checksum is checked at the member's end.


class _Member(zipfile.ZipExtFile):
    def readinto(self, buffer: Any) -> int:
        """In blocks: the inherited method makes a second copy of the whole."""
        done = 0
        while block := self.read(min(len(buffer) - done, _lazy.BLOCK_BYTES)):
            buffer[done : done + len(block)] = block
            done += len(block)
        return done


def _store(name: str, entry: Entry) -> Lazy:
    if "\0" in name or zipfile.ZipInfo(name).filename != name:
        raise tree_error(name_path(name), "a zip member can't have this name.", "Rename it.")
    return npy.store(name, entry)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = _metadata.encode(checkpoint, _store)
    trailer = _metadata.MAGIC + _metadata.dumps(record)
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
                    _lazy.pour(data, member)
                    member.write(b"" if position else trailer)

    return write

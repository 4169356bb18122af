"""Flax's msgpack: nested maps, whose arrays are extensions holding (shape, dtype, bytes).

The msgpack library decodes and encodes the small values. It can't step over an array or stream
one, so the framing is done here. treekit's metadata is the value of the root's first key, which
comes again with its real value: Flax keeps only the later one.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from treekit._core.errors import import_extra, tree_error
from treekit.checkpoint.formats import Writer, named_by
from treekit.checkpoint.model import lazy, metadata
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import (
    Checkpoint,
    Entry,
    dtype_name,
    name_path,
    named_dtype,
    python_entry,
    unreadable,
)
from treekit.checkpoint.model.lazy import Lazy, Span
from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.commit import create
from treekit.checkpoint.storage.limits import MAX_HEADER_BYTES, check_limit, check_shape, unique
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # Flax's extension codes, and one of old Orbax's.
# Old Orbax and Flax leave such a string where an array is stored in other files.
_PLACEHOLDERS = ("PLACEHOLDER://", "//GDAPlaceholder:")
_CHUNKED = "__msgpack_chunked_array__"
CHUNK_BYTES = 1 << 30  # Flax stores a larger array in pieces.

# A first byte -> what follows, the width of its length field, and its length if that is 0.
_TAGS: dict[int, tuple[str, int, int]] = {
    **dict.fromkeys((*range(128), *range(224, 256), 192, 194, 195), ("plain", 0, 0)),
    **{0x80 + n: ("map", 0, n) for n in range(16)},
    **{0x90 + n: ("list", 0, n) for n in range(16)},
    **{0xA0 + n: ("plain", 0, n) for n in range(32)},
    **{base + n: ("plain", 1 << n, 0) for base in (0xC4, 0xD9) for n in range(3)},
    **{0xC7 + n: ("extension", 1 << n, 0) for n in range(3)},
    **{0xCA + n: ("plain", 0, 4 << n) for n in range(2)},
    **{base + n: ("plain", 0, 1 << n) for base in (0xCC, 0xD0) for n in range(4)},
    **{0xD4 + n: ("extension", 0, 1 << n) for n in range(5)},
    **{0xDC + n: ("list", 2 << n, 0) for n in range(2)},
    **{0xDE + n: ("map", 2 << n, 0) for n in range(2)},
}


_NAMED_MAP = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]", re.DOTALL)
_BARE_ARRAY = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|[\xd7\xd8])[\x01\x03]\x93", re.DOTALL)


def recognises(path: Location, head: bytes) -> bool:
    """A map's first bytes say little, so they count only if the name claims nothing else."""
    is_likely = metadata.MAGIC in head or named_by(path) in (None, "torch", "msgpack")
    return bool(_BARE_ARRAY.match(head) or (is_likely and _NAMED_MAP.match(head)))


def _library() -> ModuleType:
    return import_extra("msgpack", "msgpack", "Flax's msgpack format")


@dataclasses.dataclass(slots=True)
class _Extension:
    start: int  # Of its code, which the payload follows.
    size: int


class _Scanner:
    """Reads the containers, and notes where the arrays are."""

    def __init__(self, source: Source, file: BinaryIO) -> None:
        self.source, self.file, self.library = source, file, _library()
        self.count = self.nbytes = 0
        self.metadata = b""
        self.last_headers: dict[int, tuple[bytes, lazy.Shape, lazy.DType]] = {}  # By their size.

    def take(self, size: int) -> bytes:
        data = self.file.read(size)
        if len(data) < size:
            raise EOFError(f"it ends inside a value, at byte {self.source.size:,}")
        return data

    def value(self, depth: int) -> object:
        head = self.take(1)
        if 0xA0 <= head[0] < 0xC0:  # A short string, as nearly every key is.
            return self.take(head[0] - 0xA0).decode()
        if head[0] not in _TAGS:
            raise ValueError(f"byte {self.file.tell() - 1:,} is not msgpack")
        kind, width, size = _TAGS[head[0]]
        if width:
            head += self.take(width)
            size = int.from_bytes(head[1:], "big")
        if kind == "plain":
            self.nbytes += size
            check_limit(self.nbytes, MAX_HEADER_BYTES, "the size in bytes of its names and strings")
            return self.library.unpackb(head + self.take(size))
        if kind == "extension":
            end = self.file.seek(size + 1, 1)
            self.source.require(end, "an array")
            return _Extension(end - size - 1, size)
        self.count += size
        limits.check_count(self.count - 1)  # The metadata's key is no entry.
        check_limit(depth - 2, limits.MAX_DEPTH, "its nesting")  # A chunked array adds two levels.
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        pairs = [(self.value(depth + 1), self.value(depth + 1)) for _ in range(size)]
        if not depth and size > 1 and pairs[0][0] == pairs[1][0]:
            shadowed = pairs[0][1]
            if isinstance(shadowed, bytes) and shadowed.startswith(metadata.MAGIC):
                self.metadata, pairs = shadowed[len(metadata.MAGIC) :], pairs[1:]
        return unique(pairs)

    def resolve(self, node: object) -> Any:
        """Turn extensions into entries. It comes second so that a refusal comes quickly."""
        if isinstance(node, _Extension):
            return self.extension(node)
        if isinstance(node, list):
            return [self.resolve(child) for child in node]
        if not isinstance(node, dict):
            return node
        node = {key: self.resolve(child) for key, child in node.items()}
        return _unchunk(node) if _CHUNKED in node else node

    def extension(self, extension: _Extension) -> object:
        self.file.seek(extension.start)
        code = self.take(1)[0]
        if code == _TUPLE:
            return tuple(self.resolve(self.value(1)))
        head = self.take(min(extension.size, 512))
        if code == _COMPLEX:
            return complex(*self.library.unpackb(head))
        if code not in (_ARRAY, _SCALAR):
            return unreadable(f"{self.source.path} has a msgpack extension that is not Flax's.")
        if (last := self.last_headers.get(extension.size)) and head.startswith(last[0]):
            return Entry(Span(self.source, extension.start + 1 + len(last[0]), last[1], last[2]))
        where = f"the array at byte {extension.start:,}"
        unpacker = self.library.Unpacker(max_buffer_size=512)
        unpacker.feed(head)
        length, shape, name = unpacker.read_array_header(), unpacker.unpack(), unpacker.unpack()
        tag = unpacker.tell()
        if length != 3 or head[tag] not in (0xC4, 0xC5, 0xC6):
            raise ValueError(f"{where} is not laid out as Flax's are")
        if not isinstance(name, str) or name not in np.sctypeDict:
            return unreadable(f"{self.source.path} stores it as {name}, an unknown dtype.")
        dtype, offset = named_dtype(name), tag + 1 + _TAGS[head[tag]][1]
        shape = check_shape(shape, dtype, where)
        data = Span(self.source, extension.start + 1 + offset, shape, dtype)
        claimed = int.from_bytes(head[tag + 1 : offset], "big")
        if not data.nbytes == claimed == extension.size - offset:
            raise ValueError(f"the shape of {where} does not fit its bytes")
        self.last_headers[extension.size] = head[:offset], shape, dtype
        return Entry(data)


def _unchunk(node: dict[str, Any]) -> Entry:
    def values(indexed: dict[str, Any]) -> list[Any]:
        return [indexed[str(index)] for index in range(len(indexed))]

    parts = [chunk.data for chunk in values(node["chunks"])]
    dtype = parts[0].dtype
    data = lazy.Joined(parts, check_shape(values(node["shape"]), dtype, "a chunked array"))
    if sum(part.size for part in parts) != data.size or any(p.dtype != dtype for p in parts):
        raise ValueError("the chunks of an array do not add up to its shape")
    return Entry(data)


def read(path: Location) -> Checkpoint:
    source = Source(path)
    with source.open() as file:
        scanner = _Scanner(source, file)
        root = scanner.value(0)
        if file.tell() < source.size:
            raise ValueError(f"{source.size - file.tell():,} bytes trail its msgpack data")
        nesting, leaves = _nesting.separate(scanner.resolve(root))
    entries = {name: python_entry(leaf, path) for name, leaf in leaves.items()}
    if scanner.metadata:
        return metadata.decode(entries, metadata.loads(scanner.metadata, path))
    for name, leaf in leaves.items():
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDERS):
            cause = f"{path} has only a placeholder: the array is in other files."
            entries[name] = unreadable(cause)
    return Checkpoint(entries, _nesting.as_written(nesting))


def _store(name: str, entry: Entry) -> Lazy:
    if _CHUNKED in name.split("."):
        raise tree_error(name_path(name), "Flax reserves this name.", "Rename it.")
    # Flax stores a dtype by a name, which must lead back to it.
    is_named = dtype_name(entry.data.dtype) in np.sctypeDict
    return entry.data if is_named else metadata.as_unsigned(entry.data)


_Piece = bytes | tuple[str, int]  # Framing; or room for so many bytes of the array of this name.


class _ByteStream:
    """An array's bytes, for a format that stores them in several stretches."""

    def __init__(self, data: Lazy) -> None:
        self._blocks, self._left, self._rest = data.blocks(), data.nbytes, memoryview(b"")

    def write_to(self, file: BinaryIO, nbytes: int) -> None:
        self._left -= nbytes
        while nbytes:
            rest = self._rest or lazy.as_bytes(next(self._blocks))
            count = file.write(rest[:nbytes])
            self._rest, nbytes = rest[count:] or memoryview(b""), nbytes - count
        if not self._left:
            next(self._blocks, None)  # A reader makes its last checks at the end.


def prepare(checkpoint: Checkpoint) -> Writer:
    library = _library()
    stored, record = metadata.encode(checkpoint, _store)
    packer = library.Packer()

    def array(name: str, shape: tuple[int, ...], nbytes: int) -> list[_Piece]:
        inner = b"\x93" + packer.pack(shape) + packer.pack(dtype_name(stored[name].dtype))
        inner += b"\xc6" + nbytes.to_bytes(4, "big")
        outer = b"\xc9" + (len(inner) + nbytes).to_bytes(4, "big") + bytes([_ARRAY])
        return [outer + inner, (name, nbytes)]

    def leaf(name: str, entry: Entry) -> object:
        if entry.form == "constant":
            if isinstance(entry.detail, str):
                return entry.detail if metadata.is_text(entry.detail) else None
            is_wide = isinstance(entry.detail, int) and not 0 <= entry.detail < 2**64
            return None if is_wide else entry.detail
        # Flax reads its chunked form as an array even at the root, where the metadata needs a map.
        is_root = checkpoint.nesting is _nesting.LEAF
        if entry.form == "number" and not is_root:
            number = entry.read()
            if isinstance(number, complex):
                return library.ExtType(_COMPLEX, packer.pack([number.real, number.imag]))
            return number
        data = stored[name]
        if data.nbytes <= CHUNK_BYTES and not is_root:
            return array(name, data.shape, data.nbytes)
        width = data.dtype.itemsize
        step = CHUNK_BYTES // width
        sizes = [min(step, data.size - start) for start in range(0, data.size, step)] or [0]
        return {
            _CHUNKED: True,
            "shape": {str(axis): size for axis, size in enumerate(data.shape)},
            "chunks": {str(n): array(name, (size,), size * width) for n, size in enumerate(sizes)},
        }

    def add_items(node: dict[str, object], pieces: list[_Piece]) -> None:
        for key, child in node.items():
            pieces.append(packer.pack(key))
            if isinstance(child, dict):
                pieces.append(packer.pack_map_header(len(child)))
                add_items(child, pieces)
            else:
                pieces += child if isinstance(child, list) else [packer.pack(child)]

    def write(path: Location) -> None:
        leaves = {name: leaf(name, entry) for name, entry in checkpoint.entries.items()}
        root: _nesting.Json = leaves.get("")
        if checkpoint.nesting is not _nesting.LEAF or "" not in stored:
            root = _nesting.for_library(checkpoint.nesting, leaves, lists=False)
        pieces = [packer.pack_map_header(len(root) + 1), packer.pack(next(iter(root)))]
        pieces.append(packer.pack(metadata.MAGIC + metadata.dumps(record)))
        add_items(root, pieces)
        with create(path) as file:
            _write(pieces, stored, file)

    return write


def _write(pieces: list[_Piece], stored: dict[str, Lazy], file: BinaryIO) -> None:
    """The arrays are read in their own order, which is the cheapest, unless the file can't seek."""
    sizes = (len(piece) if isinstance(piece, bytes) else piece[1] for piece in pieces)
    placed = list(zip(itertools.accumulate(sizes, initial=0), pieces))
    turns = dict(zip(stored, itertools.count()))
    rooms = [turns[piece[0]] for piece in pieces if isinstance(piece, tuple)]
    if must_seek := rooms != sorted(rooms) and file.seekable():
        placed.sort(key=lambda each: -1 if isinstance(each[1], bytes) else turns[each[1][0]])
    current = None
    for offset, piece in placed:
        if must_seek and offset != file.tell():
            file.seek(offset)
        if isinstance(piece, bytes):
            file.write(piece)
            continue
        name, nbytes = piece
        if name != current:
            current, stream = name, _ByteStream(stored[name])
        stream.write_to(file, nbytes)

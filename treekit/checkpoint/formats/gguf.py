"""llama.cpp's GGUF: typed keys and values, a table of tensors, then their data.

The gguf package knows the quantisations. Its reader needs a local file, and takes seconds over a
vocabulary, so the header is parsed here.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import struct
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from treekit._core.errors import import_extra
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, named_dtype, unreadable
from treekit.checkpoint.model.lazy import Shape, Span
from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.limits import check_limit, check_shape, file_error, unique
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd"))  # `struct`'s code for a value's type.
_STRING, _ARRAY = 8, 9
_MAX_VALUES = 24 * limits.MAX_ENTRIES
_PLAIN = {"BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind, widths in {"float": (16, 32, 64), "int": (8, 16, 32, 64)}.items()
    for bits in widths
}
_PART_NAME = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_FLOAT32 = np.dtype(np.float32)


def recognises(path: Location, head: bytes) -> bool:
    return head.startswith(b"GGUF") and b"\0\0" in head[4:8]


def read(path: Location) -> Checkpoint:
    """Any part of a split model opens the whole."""
    entries, fields = _read_file(path)
    paths, count = [path], fields.get("split.count", 0)
    if count > 1:
        name = _PART_NAME.fullmatch(path.name)
        if not name or int(name[2]) != count:
            cause = f"this is one of {count} parts, and its name doesn't say what the others are."
            raise file_error(path, cause, f"Name them as in model-00001-of-{count:05}.gguf.")
        paths = [
            path.with_name(f"{name[1]}-{n + 1:05}-of-{name[2]}{name[3]}") for n in range(count)
        ]
        if absent := next((part for part in paths if not part.is_file()), None):
            raise file_error(path, f"its part {absent.name} is missing.", "Put them all together.")
        parts = [(entries, fields) if part == path else _read_file(part) for part in paths]
        entries = unique([pair for found, _ in parts for pair in found.items()])
        for number, (part, (_, own)) in enumerate(zip(paths, parts)):
            said = own.get("split.no"), own.get("split.count"), own.get("split.tensors.count")
            if said != (number, count, len(entries)):
                raise file_error(part, "this is a part of another model.", "Download all again.")
        fields = parts[0][1]
    extra = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in fields.items()
        if not key.startswith("split.")
    }
    return Checkpoint(entries, extra=extra, paths=tuple(paths))


def _library() -> ModuleType:
    return import_extra("gguf", "gguf", "Reading a GGUF file")


def _read_file(path: Location) -> tuple[dict[str, Entry], dict[str, Any]]:
    source = Source(path)
    with source.open() as file:
        header = _HeaderReader(source, file)
        magic, version, tensor_count, field_count = header.numbers("4sIQQ")
        if magic != b"GGUF":
            raise ValueError("it doesn't start as a GGUF file does")
        if version not in (2, 3):
            kind = f"of version {version}" if version & 0xFFFF else "big-endian"
            remedy = "treekit reads little-endian files of versions 2 and 3. Convert it again."
            raise file_error(path, f"this GGUF file is {kind}.", remedy)
        limits.check_count(max(tensor_count, field_count))
        fields = unique([header.field() for _ in range(field_count)])
        tensors = unique([header.tensor() for _ in range(tensor_count)])
        alignment = fields.get("general.alignment", 32)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 1:
            raise ValueError("its alignment is no power of two")
        start = file.tell() + -file.tell() % alignment
        entries, extents = {}, []
        for name, (shape, code, offset) in tensors.items():
            entries[name], nbytes = _entry(source, name, shape, code, start + offset)
            source.require(start + offset + nbytes, repr(name))
            extents.append((offset, offset + nbytes, name))
        for (_, stop, first), (begin, _, second) in itertools.pairwise(sorted(extents)):
            if begin < stop:
                raise ValueError(f"the offsets of {first!r} and {second!r} overlap")
    return entries, fields


class _HeaderReader:
    def __init__(self, source: Source, file: BinaryIO) -> None:
        self._source, self._file, self._end, self._values = source, file, 0, 0

    def _take(self, size: int) -> bytes:
        self._end += size
        if self._end > min(self._source.size, limits.MAX_HEADER_BYTES):
            self._source.require(self._end, "its header")
            limits.check_header(self._end)
        return self._file.read(size)

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="backslashreplace")

    def _values_of(self, kind: int, count: int, depth: int = 0) -> list[object]:
        self._values += count
        check_limit(self._values, _MAX_VALUES, "its number of values")
        check_limit(depth, limits.MAX_DEPTH, "its nesting")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            heads = (self.numbers("IQ") for _ in range(count))
            return [self._values_of(inner, size, depth + 1) for inner, size in heads]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def field(self) -> tuple[str, object]:
        return self._string(), self._values_of(self.numbers("I")[0], 1)[0]

    def tensor(self) -> tuple[str, tuple[Shape, int, int]]:
        """Its name; and its shape, type and offset. GGUF lists the innermost axis first."""
        name, [rank] = self._string(), self.numbers("I")
        check_limit(rank, limits.MAX_AXES, "an array's number of axes")
        *axes, code, offset = self.numbers(f"{rank}QIQ")
        return name, (check_shape(axes[::-1], _FLOAT32, name), code, offset)


def _entry(source: Source, name: str, shape: Shape, code: int, offset: int) -> tuple[Entry, int]:
    """And how many bytes it has in the file."""
    library = _library()
    if code not in library.GGML_QUANT_SIZES:
        cause = f"{source.path} has a quantisation, number {code}, that your gguf package lacks."
        return unreadable(cause), 0
    kind = library.GGMLQuantizationType(code)
    if kind.name in _PLAIN:
        plain = Span(source, offset, shape, named_dtype(_PLAIN[kind.name]))
        return Entry(plain), plain.nbytes
    length, nbytes = library.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % length:
        raise ValueError(f"the rows of {name!r} are not whole blocks of {kind.name}")
    stored = Span(source, offset, (*shape[:-1], shape[-1] // length), np.dtype(f"V{nbytes}"))
    if not _can_dequantize(kind):
        cause = f"{source.path} stores it as {kind.name}, which the gguf package can't read."
        return unreadable(cause), stored.nbytes
    data = Dequantized(stored, length, _FLOAT32, lambda x: library.dequantize(x.view("u1"), kind))
    return Entry(data), stored.nbytes


@functools.cache
def _can_dequantize(kind: int) -> bool:
    library = _library()
    try:
        library.dequantize(np.zeros(library.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


class Dequantized(lazy.Expanded):
    """Each stored element is one of the quantisation's blocks."""

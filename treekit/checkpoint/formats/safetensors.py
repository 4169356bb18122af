"""safetensors: the length of a JSON header, the header, then raw arrays.

The library can neither stream a write nor give NumPy a float8, and it overlooks duplicate names.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from treekit._core.errors import tree_error
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.model import lazy, metadata
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path, unreadable
from treekit.checkpoint.model.lazy import Lazy, Shape, Span
from treekit.checkpoint.storage.limits import (
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    check_limit,
    check_shape,
    file_error,
    parse_json,
    unique,
)
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.targets import create
from treekit.checkpoint.storage.url import Location

_RESERVED = "__metadata__"
# transformers 4 takes a file with no metadata for PyTorch's, but refuses metadata without a format.
_ASSUMED_FORMAT = "pt"
_ASSUMED = "format_is_assumed"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_NUMPY_DTYPES = {code: np.dtype(name) for code, name in _DTYPES.items() if name in np.sctypeDict}
_CODES = {name: code for code, name in _DTYPES.items()}


def recognises(path: Location, head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def read(path: Location) -> Checkpoint:
    source = Source(path)
    with source.open() as file:
        source.require(8, "its header's length")
        start = 8 + int.from_bytes(file.read(8), "little")
        if start >> 32 and file.read(1) not in b"{ ":
            cause = "this is not a safetensors file, despite its name."
            raise file_error(path, cause, "Download or copy it again.")
        check_limit(start - 8, MAX_HEADER_BYTES, "its header's size in bytes")
        source.require(start, "its header")
        text = file.read(start - 8)
    check_limit(text.count(b'"data_offsets"'), MAX_ENTRIES, "its number of entries")
    tensors = _Tensors(source, start)
    header = parse_json(text, tensors.make_object)
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    extra = {key: str(value) for key, value in (header.pop(_RESERVED, None) or {}).items()}
    entries = tensors.entries(header)
    if metadata.KEY not in extra:
        return Checkpoint(entries, extra=extra)
    record = metadata.loads(extra.pop(metadata.KEY).encode(), path)
    if record.get(_ASSUMED) and extra.get("format") == _ASSUMED_FORMAT:
        del extra["format"]
    # Scripts often edit the tensors and pass the metadata on.
    return metadata.decode(entries, {**record, "extra": extra}, edited=True)


class _Tensors:
    """Turns a header's fields into arrays that are not read yet."""

    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start = source, start
        self._checked_shapes: dict[tuple[object, ...], Shape] = {}

    def make_object(self, pairs: list[tuple[str, Any]]) -> object:
        """As the JSON is parsed, since keeping every tensor's dict and lists would cost most of
        the time. Fields that are wrong stay as they are, until there is a name to blame."""
        fields = dict(pairs)
        if len(fields) == len(pairs):
            try:
                return self._span("", fields)
            except (LookupError, TypeError, ValueError):
                pass
        return unique(pairs)

    def entries(self, header: dict[str, Any]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        reached, is_in_order = self._start, True
        for name, found in header.items():
            if type(found) is Span:
                entries[name] = Entry(found)
                reached, is_in_order = found.stop, is_in_order and found.offset == reached
            elif (code := found["dtype"]) in _NUMPY_DTYPES:
                entries[name], is_in_order = Entry(self._span(name, found)), False
            else:
                reason = f"{self._source.path} stores it as {code}, for which NumPy has no dtype."
                entries[name], is_in_order = unreadable(reason), False
        if not is_in_order or reached != self._source.size:
            self._check_coverage(header)
        return entries

    def _span(self, name: str, fields: dict[str, Any]) -> Span:
        (begin, end), dtype = self._bounds(name, fields), _NUMPY_DTYPES[fields["dtype"]]
        axes = fields["shape"]
        try:
            shape = self._checked_shapes[type(axes), *axes]
        except (KeyError, TypeError):
            shape = check_shape(axes, dtype, name)
            self._checked_shapes[type(axes), *axes] = shape
        data = Span(self._source, begin, shape, dtype)
        if data.stop != end:
            spanned = f"its offsets span {end - begin:,}"
            raise ValueError(f"the shape of {name!r} needs {data.nbytes:,} bytes, but {spanned}")
        return data

    def _bounds(self, name: str, fields: dict[str, Any]) -> tuple[int, int]:
        begin, end = fields["data_offsets"]
        if type(begin) is not int or type(end) is not int or not 0 <= begin <= end:
            raise ValueError(f"{name!r} has impossible offsets")
        return self._start + begin, self._start + end

    def _check_coverage(self, header: dict[str, Any]) -> None:
        bounds = {
            name: (found.offset, found.stop) if type(found) is Span else self._bounds(name, found)
            for name, found in header.items()
        }
        reached, previous = self._start, ""
        for name in sorted(bounds, key=bounds.__getitem__):
            begin, end = bounds[name]
            if begin < reached:
                raise ValueError(f"the offsets of {previous!r} and {name!r} overlap")
            if begin > reached:
                raise ValueError(f"a gap of {begin - reached:,} bytes lies before {name!r}")
            self._source.require(end, repr(name))
            reached, previous = end, name
        if reached < self._source.size:
            raise ValueError(f"{self._source.size - reached:,} trailing bytes belong to no tensor")


def _store(name: str, entry: Entry) -> Lazy:
    if name == _RESERVED:
        raise tree_error(name_path(name), "safetensors reserves this name.", "Rename it.")
    return entry.data if entry.data.dtype.name in _CODES else metadata.as_unsigned(entry.data)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = metadata.encode(checkpoint, _store)
    # The file is written from start to end, as an upload must be. Arrays that would leave the next
    # one unaligned go last, widest first.
    order = sorted(stored, key=lambda n: stored[n].nbytes % 8 and 16 - stored[n].dtype.itemsize)
    offsets, end = {}, 0
    for name in order:
        offsets[name], end = end, end + stored[name].nbytes
    record["extra"] = {}
    if "format" not in checkpoint.extra:
        record[_ASSUMED] = True
    own = metadata.dumps(record).decode()
    header: dict[str, object] = {
        _RESERVED: {"format": _ASSUMED_FORMAT, **checkpoint.extra, metadata.KEY: own}
    }
    for name, data in stored.items():
        header[name] = {
            "dtype": _CODES[data.dtype.name],
            "shape": data.shape,
            "data_offsets": (offsets[name], offsets[name] + data.nbytes),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_limit(len(text), MAX_HEADER_BYTES, "its header's size in bytes")

    def write(path: Location) -> None:
        with create(path) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in order:
                lazy.write_to(stored[name], file)

    return write

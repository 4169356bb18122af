"""safetensors: the length of a JSON header, the header, then raw arrays.

The library can neither stream a write nor give NumPy a float8, and it overlooks duplicate names.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from treekit._core.errors import tree_error
from treekit.checkpoint import _lazy, _metadata
from treekit.checkpoint._entry import Checkpoint, Entry, name_path, unreadable
from treekit.checkpoint._lazy import Lazy
from treekit.checkpoint._spans import Span
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.storage.files import (
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    check_limit,
    check_shape,
    parse_json,
    unique,
)
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import Source
from treekit.checkpoint.storage.targets import create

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


def read(path: Location) -> Checkpoint:
    source = Source(path)
    with source.open() as file:
        source.require(8, "its header's length")
        start = 8 + int.from_bytes(file.read(8), "little")
        check_limit(start - 8, MAX_HEADER_BYTES, "its header's size in bytes")
        source.require(start, "its header")
        text = file.read(start - 8)
    check_limit(text.count(b'"data_offsets"'), MAX_ENTRIES, "its number of entries")
    header = parse_json(text, _make_object)
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    extra = {key: str(value) for key, value in (header.pop(_RESERVED, None) or {}).items()}
    entries = _entries(source, start, header)
    if _metadata.KEY not in extra:
        return Checkpoint(entries, extra=extra)
    record = _metadata.loads(extra.pop(_metadata.KEY).encode(), path)
    if record.get(_ASSUMED) and extra.get("format") == _ASSUMED_FORMAT:
        del extra["format"]
    # Scripts often edit the tensors and pass the metadata on.
    return _metadata.decode(entries, {**record, "extra": extra}, edited=True)


def _make_object(pairs: list[tuple[str, Any]]) -> object:
    """A tensor's fields become a tuple, which the garbage collector soon learns to pass over."""
    fields = dict(pairs)
    if len(fields) < len(pairs) or type(offsets := fields.get("data_offsets")) is not list:
        return unique(pairs)
    begin, end = offsets
    shape = fields["shape"]
    return begin, end, fields["dtype"], tuple(shape) if type(shape) is list else shape


def _entries(source: Source, start: int, header: dict[str, Any]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    checked_shapes: dict[object, _lazy.Shape] = {}
    reached, is_in_order = 0, True
    for name, fields in header.items():
        if type(fields) is not tuple:
            raise ValueError(f"'data_offsets' is missing from {name!r}")
        begin, end, code, shape = fields
        if type(begin) is not int or type(end) is not int or not 0 <= begin <= end:
            raise ValueError(f"{name!r} has impossible offsets")
        reached, is_in_order = end, is_in_order and begin == reached
        if (dtype := _NUMPY_DTYPES.get(code)) is None:
            reason = f"{source.path} stores it as {code}, for which NumPy has no dtype."
            entries[name] = unreadable(reason)
            continue
        try:
            shape = checked_shapes[shape]
        except (KeyError, TypeError):
            shape = checked_shapes[shape] = check_shape(shape, dtype, name)
        data = Span(source, start + begin, shape, dtype)
        if data.stop != start + end:
            spanned = f"its offsets span {end - begin:,}"
            raise ValueError(f"the shape of {name!r} needs {data.nbytes:,} bytes, but {spanned}")
        entries[name] = Entry(data)
    if not is_in_order or start + reached != source.size:
        _check_coverage(source, start, header)
    return entries


def _check_coverage(source: Source, start: int, header: dict[str, Any]) -> None:
    reached, previous = 0, ""
    for (begin, end), name in sorted((fields[:2], name) for name, fields in header.items()):
        if begin < reached:
            raise ValueError(f"the offsets of {previous!r} and {name!r} overlap")
        if begin > reached:
            raise ValueError(f"a gap of {begin - reached:,} bytes lies before {name!r}")
        source.require(start + end, repr(name))
        reached, previous = end, name
    if start + reached < source.size:
        raise ValueError(f"{source.size - start - reached:,} trailing bytes belong to no tensor")


def _store(name: str, entry: Entry) -> Lazy:
    if name == _RESERVED:
        raise tree_error(name_path(name), "safetensors reserves this name.", "Rename it.")
    return entry.data if entry.data.dtype.name in _CODES else _metadata.as_unsigned(entry.data)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = _metadata.encode(checkpoint, _store)
    # The file is written from start to end, as an upload must be. Arrays that would leave the next
    # one unaligned go last, widest first.
    order = sorted(stored, key=lambda n: stored[n].nbytes % 8 and 16 - stored[n].dtype.itemsize)
    offsets, end = {}, 0
    for name in order:
        offsets[name], end = end, end + stored[name].nbytes
    record["extra"] = {}
    if "format" not in checkpoint.extra:
        record[_ASSUMED] = True
    own = _metadata.dumps(record).decode()
    header: dict[str, object] = {
        _RESERVED: {"format": _ASSUMED_FORMAT, **checkpoint.extra, _metadata.KEY: own}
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
                _lazy.pour(stored[name], file)

    return write

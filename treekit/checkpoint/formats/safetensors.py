"""safetensors: the length of a JSON header, the header, then raw arrays.

The library can neither stream a write nor give NumPy a float8, and it overlooks duplicate names.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from treekit._core.errors import Fault, tree_error
from treekit._core.names import pair_names
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.model import lazy, metadata
from treekit.checkpoint.model.entry import Checkpoint, Entry, Like, OwnEntry, name_path, unreadable
from treekit.checkpoint.model.lazy import Array, DType, Lazy, Shape, Span
from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.commit import create
from treekit.checkpoint.storage.limits import check_shape, file_error, parse_json, unique
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

_RESERVED = "__metadata__"
# transformers 4 takes a file with no metadata for PyTorch's, but refuses metadata without a format.
_ASSUMED_FORMAT = "pt"
_ASSUMED = "format_is_assumed"
_FIELDS = ("dtype", "shape", "data_offsets")  # In the order that the library writes them.
_PACKED = "F4"  # Two to a byte.
_BYTE = np.dtype(np.uint8)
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
    _PACKED: "float4_e2m1fn",
}
_NUMPY_DTYPES = {code: np.dtype(name) for code, name in _DTYPES.items() if name in np.sctypeDict}
_CODES = {dtype: code for code, dtype in _NUMPY_DTYPES.items()}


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
        limits.check_header(start - 8)
        source.require(start, "its header")
        text = file.read(start - 8)
    limits.check_count(text.count(b'"data_offsets"'))
    tensors = _HeaderFields(source, start)
    header = parse_json(text, tensors.make_object)
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    extra = {key: str(value) for key, value in (header.pop(_RESERVED, None) or {}).items()}
    entries = tensors.entries(header)
    if metadata.KEY not in extra:
        ties = {name: kept for name, kept in extra.items() if _is_tie(name, kept, entries)}
        entries |= {name: entries[kept].replace() for name, kept in ties.items()}
        extra = {key: value for key, value in extra.items() if key not in ties}
        state = {entries[name]: entries[kept] for name, kept in ties.items()}
        return Checkpoint(entries, extra=extra, format_state=state or None)
    record = metadata.loads(extra.pop(metadata.KEY).encode(), path)
    if record.get(_ASSUMED) and extra.get("format") == _ASSUMED_FORMAT:
        del extra["format"]
    # Scripts often edit the tensors and pass the metadata on.
    return metadata.decode(entries, {**record, "extra": extra}, edited=True)


def _is_tie(name: str, kept: str, entries: Mapping[str, Entry]) -> bool:
    """`save_model` stores tied tensors under the first name, and notes the others as metadata."""
    is_likely = name != "format" and not kept.isdecimal() and ("." in name or kept < name)
    return is_likely and kept in entries and name not in entries


def align(checkpoint: Checkpoint, like: Like | None, faults: list[Fault]) -> Checkpoint:
    """A model that ties its weights in code needs just one of their names."""
    if like is None:
        return checkpoint
    ties = cast(dict[Entry, Entry], checkpoint.format_state)  # From each copy to the stored one.
    wanted = set(pair_names(like.structure, checkpoint.entries))
    used = {entry for name, entry in checkpoint.items() if name in wanted}
    spare = {*ties, *(stored for copy, stored in ties.items() if copy in used)}
    entries = {n: entry for n, entry in checkpoint.items() if n in wanted or entry not in spare}
    return dataclasses.replace(checkpoint, entries=entries)


class _StoredTensor(Span, OwnEntry):
    pass


class _HeaderFields:
    """Turns a header's fields into arrays that are not read yet."""

    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start = source, start
        # Each pair of a dtype and a shape is checked once.
        self._types: dict[tuple[object, ...], tuple[Shape, DType]] = {}

    def make_object(self, pairs: list[tuple[str, Any]]) -> object:
        """As the JSON is parsed: keeping every tensor's dict and lists takes three times as long.

        Fields that are wrong or unusual stay as they are, until there is a name to blame.
        """
        try:
            (first, code), (second, axes), (third, (begin, end)) = pairs
            if (first, second, third) == _FIELDS and type(begin) is type(end) is int and begin >= 0:
                if (known := self._types.get(key := (code, type(axes), *axes))) is None:
                    dtype = _NUMPY_DTYPES[code]
                    known = self._types[key] = check_shape(axes, dtype, ""), dtype
                data = _StoredTensor(self._source, self._start + begin, *known)
                if data.stop == self._start + end and code != _PACKED:
                    return data
        except (LookupError, TypeError, ValueError):
            pass
        return unique(pairs)

    def entries(self, header: dict[str, Any]) -> dict[str, Entry]:
        reached = self._start
        for found in header.values():
            reached = found.stop if type(found) is _StoredTensor and found.offset == reached else -1
        if reached == self._source.size:
            return header
        entries, extents = {}, []
        for name, found in header.items():
            is_usual = type(found) is _StoredTensor
            begin, end = (found.offset, found.stop) if is_usual else self._bounds(name, found)
            entries[name] = found if is_usual else self._unusual(name, found, begin, end)
            extents.append((begin, end, name))
        reached, previous = self._start, ""
        for begin, end, name in sorted(extents):
            if begin < reached:
                raise ValueError(f"the offsets of {previous!r} and {name!r} overlap")
            if begin > reached:
                raise ValueError(f"a gap of {begin - reached:,} bytes lies before {name!r}")
            self._source.require(end, repr(name))
            reached, previous = end, name
        if reached < self._source.size:
            raise ValueError(f"{self._source.size - reached:,} trailing bytes belong to no tensor")
        return entries

    def _bounds(self, name: str, fields: dict[str, Any]) -> tuple[int, int]:
        begin, end = fields["data_offsets"]
        if type(begin) is not int or type(end) is not int or not 0 <= begin <= end:
            raise ValueError(f"{name!r} has impossible offsets")
        return self._start + begin, self._start + end

    def _unusual(self, name: str, fields: dict[str, Any], begin: int, end: int) -> Entry:
        source, code = self._source, fields["dtype"]
        if (dtype := _NUMPY_DTYPES.get(code)) is None:
            return unreadable(f"{source.path} stores it as {code}, which NumPy has no dtype for.")
        shape = check_shape(fields["shape"], dtype, name)
        data: Lazy = Span(source, begin, shape, dtype)
        if code == _PACKED and data.size % 2:
            raise ValueError(f"{name!r} has an odd number of {code} values")
        if (needed := data.size // 2 if code == _PACKED else data.nbytes) != end - begin:
            spanned = f"its offsets span {end - begin:,}"
            raise ValueError(f"the shape of {name!r} needs {needed:,} bytes, but {spanned}")
        if code == _PACKED:
            rows = (needed,) if shape[-1] % 2 else (*shape[:-1], shape[-1] // 2)
            data = lazy.nibbles(Span(source, begin, rows, _BYTE), dtype)
        return Entry(lazy.reshaped(data, shape))


class _PackedFloat4(Lazy):
    def __init__(self, data: Lazy) -> None:
        super().__init__((data.size // 2,), _BYTE, data)

    def blocks(self) -> Iterator[Array]:
        left = np.empty(0, _BYTE)  # A block may end in the middle of a byte.
        for block in self.inputs[0].blocks():
            halves = np.concatenate([left, block.view(_BYTE) & 0x0F])
            pairs, left = np.split(halves, [len(halves) // 2 * 2])
            yield pairs[::2] | pairs[1::2] << 4


def _store(name: str, entry: Entry) -> Lazy:
    if name == _RESERVED:
        raise tree_error(name_path(name), "safetensors reserves this name.", "Rename it.")
    data, code = entry.data, _CODES.get(entry.data.dtype)
    is_ragged = code == _PACKED and (not data.shape or data.shape[-1] % 2)  # Rows are whole bytes.
    return data if code and not is_ragged else metadata.as_unsigned(data)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = metadata.encode(checkpoint, _store)
    raw = {
        name: _PackedFloat4(x) if _CODES[x.dtype] == _PACKED else x for name, x in stored.items()
    }
    sizes = {name: data.nbytes for name, data in raw.items()}
    # The file is written from start to end, as an upload must be. Arrays that would leave the next
    # one unaligned go last, widest first.
    order = sorted(raw, key=lambda name: sizes[name] % 8 and 16 - raw[name].dtype.itemsize)
    ends = dict(zip(order, itertools.accumulate(map(sizes.__getitem__, order))))
    record["extra"] = {}
    if "format" not in checkpoint.extra:
        record[_ASSUMED] = True
    own = metadata.dumps(record).decode()
    header: dict[str, object] = {
        _RESERVED: {"format": _ASSUMED_FORMAT, **checkpoint.extra, metadata.KEY: own}
    }
    for name, data in stored.items():
        offsets = ends[name] - sizes[name], ends[name]
        header[name] = {"dtype": _CODES[data.dtype], "shape": data.shape, "data_offsets": offsets}
    text = metadata.dumps(header)
    text += b" " * (-len(text) % 8)
    limits.check_header(len(text))

    def write(path: Location) -> None:
        with create(path) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in order:
                lazy.write_to(raw[name], file)

    return write

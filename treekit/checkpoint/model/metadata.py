"""treekit's own record in a checkpoint, of all that the format can't hold.

Version 1 is a JSON object:

    version   1
    nesting   the containers (`nesting.to_json`)
    notes     by name, how a stored array differs from the value: its `dtype` and `shape`, a PRNG
              implementation under `key`, or `number` for a Python number; and under `layer`, the
              entry's own `note`
    inline    by name, the values that are not stored as arrays: a `str`, `bytes` or `int`, the
              last two in hexadecimal, or a note for an array of no elements
    extra     other tools' metadata
    records   in an .eqx file, the name of each record
    marks     under `WholeKey`, the names in the nesting that are one. Other marks mean nothing now
    unnamed   in Orbax, what the entry with the empty name is stored as
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from treekit._core.dtypes import DType
from treekit._core.errors import Fault, raise_faults
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import (
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    dtype_name,
    key_entry,
    name_path,
    named_dtype,
    python_entry,
)
from treekit.checkpoint.model.lazy import Lazy
from treekit.checkpoint.storage.limits import check_shape, file_error, parse_json
from treekit.checkpoint.storage.url import Location

VERSION = 1
KEY = "treekit"
MAGIC = b"treekit metadata\n"  # Where the record sits among raw bytes.
_BYTE, _VOID2 = np.dtype(np.uint8), np.dtype("V2")
_SURROGATE = re.compile("[\ud800-\udfff]")

Record = dict[str, Any]  # Parsed JSON, laid out as above.


def is_text(text: str) -> bool:
    """Whether UTF-8 can hold it. The record can hold any string, since JSON escapes them."""
    return text.isascii() or not _SURROGATE.search(text)


def as_unsigned(data: Lazy) -> Lazy:
    """An array's bytes, for a format that lacks its dtype."""
    return lazy.reinterpreted(data, _bytes_shape(data.shape, data.dtype), _BYTE)


def _bytes_shape(shape: lazy.Shape, dtype: DType) -> lazy.Shape:
    return shape if dtype.itemsize == 1 else (*shape, dtype.itemsize)


def encode(
    checkpoint: Checkpoint, store: Callable[[str, Entry], Lazy | None]
) -> tuple[dict[str, Lazy], Record]:
    """The arrays to write, and the record. `store` gives what the format holds of an entry."""
    stored, notes, inline, faults = {}, Record(), Record(), []
    keys = _nesting.keys_in(checkpoint.nesting)
    if not is_text("".join([*checkpoint, *map(str, keys)])):
        empty = (name for name, _, node in _nesting.nodes(checkpoint.nesting) if not node)
        cause = "this name has a lone surrogate, which no file can hold."
        names = itertools.filterfalse(is_text, [*checkpoint, *empty])
        faults += [Fault(name_path(name), cause, "Rename it.") for name in names]
    for name, entry in checkpoint.entries.items():
        own = entry.data
        if entry.form == "constant":
            inline[name] = _constant_to_json(entry.detail)
            continue
        if own.dtype.names is not None:
            remedy = "Store its fields as separate arrays, or leave it out."
            faults.append(Fault(name_path(name), "a structured dtype can't be stored.", remedy))
            continue
        data = store(name, entry)
        note: Record = {}
        if data is None or (data is not own and (data.dtype, data.shape) != (own.dtype, own.shape)):
            note = {"dtype": dtype_name(own.dtype), "shape": list(own.shape)}
        elif data.dtype.kind == "V" and data.dtype == _VOID2:  # Would be taken for bfloat16.
            note = {"dtype": _VOID2.str, "shape": list(data.shape)}
        if entry.form != "array":
            note[entry.form] = entry.detail or True
        if entry.note:
            note["layer"] = entry.note
        if data is None:
            inline[name] = note
            continue
        stored[name] = data
        if note:
            notes[name] = note
    raise_faults(faults)
    record = {
        "version": VERSION,
        "nesting": _nesting.to_json(checkpoint.nesting),
        "notes": notes,
        "inline": inline,
        "extra": checkpoint.extra,
    }
    if _nesting.WholeKey in map(type, keys):
        record["marks"] = {"WholeKey": _nesting.whole_keys(checkpoint.nesting)}
    return stored, record


def dumps(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":"), check_circular=False).encode()


def loads(text: bytes, path: Location) -> Record:
    record: Record = parse_json(text, _nesting.json_object)
    version = record["version"]
    if type(version) is not int or version < 1:
        raise ValueError("treekit's metadata has no valid version")
    if version > VERSION:
        cause = f"its metadata is of version {version}, newer than this treekit reads ({VERSION})."
        raise file_error(path, cause, "Upgrade treekit.")
    return record


def decode(entries: dict[str, Entry], record: Record, *, edited: bool = False) -> Checkpoint:
    """Undo `encode`. `edited` allows that another tool has since added or removed arrays."""
    notes, inline = record["notes"], record["inline"]
    if edited:  # What another tool has stored under a name replaces what the record says of it.
        notes = {n: x for n, x in notes.items() if n in entries and _describes(x, entries[n].data)}
        inline = {name: note for name, note in inline.items() if name not in entries}
    entries = dict(entries) if notes or inline else entries
    for name, note in notes.items():
        entries[name] = _annotate(name, entries[name].data, note)
    for name, note in inline.items():
        if "shape" in note:
            entries[name] = _annotate(name, lazy.InMemory(np.empty(0, _BYTE)), note)
        else:
            entries[name] = python_entry(_constant_from_json(note), "the metadata")
    extra = {str(key): str(value) for key, value in record["extra"].items()}
    nesting, names = _nesting.from_json(record["nesting"])
    if whole := record.get("marks", {}).get("WholeKey"):
        nesting = _nesting.as_written(nesting, set(whole))
    if nesting is _nesting.FLAT or list(names) == list(entries):
        return Checkpoint(entries, nesting, extra)
    if not (odd := entries.keys() ^ names):
        return Checkpoint({name: entries[name] for name in names}, nesting, extra)
    if not edited:
        raise ValueError(f"its arrays and treekit's metadata disagree about {min(odd)!r}")
    return Checkpoint(entries, _nesting.nest(entries, nesting), extra)


def _describes(note: Record, data: Lazy) -> bool:
    """Whether `data` could be what was stored along with `note`."""
    if "dtype" in note:
        stored = _bytes_shape(tuple(note["shape"]), named_dtype(note["dtype"]))
        return data.dtype == _BYTE and data.shape == stored
    return "key" not in note or (data.dtype == np.uint32 and bool(data.shape))


def _annotate(name: str, data: Lazy, note: Record) -> Entry:
    if "dtype" in note:
        dtype = named_dtype(note["dtype"])
        data = lazy.reinterpreted(data, check_shape(note["shape"], dtype, name), dtype)
    layer = str(note.get("layer", ""))
    if "key" in note:
        return key_entry(data, str(note["key"])).replace(note=layer)
    is_number = "number" in note and not data.shape and data.dtype in NUMBER_DTYPES.values()
    return Entry(data, "number" if is_number else "array", note=layer)


def _constant_to_json(value: str | bytes | int) -> dict[str, str]:
    if isinstance(value, str):
        return {"str": value}
    return {"bytes": value.hex()} if isinstance(value, bytes) else {"int": hex(value)}


def _constant_from_json(note: dict[str, str]) -> str | bytes | int:
    if "str" in note:
        return str(note["str"])
    return bytes.fromhex(note["bytes"]) if "bytes" in note else int(note["int"], 16)

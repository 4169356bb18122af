"""Equinox's format: npy records in leaf order, with no names. treekit's metadata follows them."""

from __future__ import annotations

import dataclasses
from typing import BinaryIO

import jax
import numpy as np

from treekit._core.errors import TreeError
from treekit._core.nodes.structure import flatten
from treekit.checkpoint.formats import Writer, npy
from treekit.checkpoint.model import lazy, metadata, nesting
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.storage.limits import (
    MAX_HEADER_BYTES,
    check_limit,
    file_error,
    read_header,
    unique,
)
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.targets import create
from treekit.checkpoint.storage.url import Location

# A comment in the first header. Without it, a file cut between two records would look whole.
_PROMISE = b" # treekit"
_MAX_RECORDS = 25_000  # They can be counted only by visiting each.


def read(path: Location) -> Checkpoint:
    source = Source(path)
    places: list[tuple[npy.Header, int]] = []
    extra, trailer, promised = {}, b"", False
    with source.open() as file:
        if file.read(1) == b"{":  # Equinox's docs put a line of hyperparameters first.
            extra["hyperparameters"] = "{" + _rest_of_json(file)
        else:
            file.seek(0)
        while (position := file.tell()) < source.size:
            is_trailer = file.read(len(metadata.MAGIC)) == metadata.MAGIC
            if is_trailer:
                trailer = read_header(file, source.size - file.tell())
                break
            check_limit(len(places) + 1, _MAX_RECORDS, "its number of entries")
            file.seek(position)
            name = f"record {len(places)}"
            header = npy.read_header(file, name)
            if header.obstacle:
                cause = f"{name} can't be read: {header.obstacle}."
                raise file_error(path, cause, "Save plain arrays only.")
            promised |= _PROMISE in header.text
            start = file.tell()
            source.require(start + header.data_bytes, name)
            places.append((header, start))
            file.seek(start + header.data_bytes)
    records = [npy.entry_at(header, source, at) for header, at in places]
    if trailer:
        record = metadata.loads(trailer, path)
        names = map(str, record["records"])
        return metadata.decode(unique(list(zip(names, records, strict=True))), record)
    if extra and not records:
        cause = "this file holds JSON, and no arrays after it."
        raise file_error(
            path, cause, "Save the model again, or name the file that has its weights."
        )
    if promised:
        raise EOFError("treekit wrote it, and the names at its end are missing")
    entries = {str(position): entry for position, entry in enumerate(records)}
    return Checkpoint(entries, extra=extra, nameless=True)


def _rest_of_json(file: BinaryIO) -> str:
    """Up to the line on which the arrays start. Their first byte starts no line of text."""
    text = bytearray()
    while (line := file.readline(1 << 16)) and not line.startswith(npy.MAGIC):
        text += line
        check_limit(len(text), MAX_HEADER_BYTES, "its header's size in bytes")
    file.seek(-len(line), 1)
    return text.decode().strip()


def recorded_names(tree: object) -> set[str]:
    """The leaves that Equinox has a record for: the arrays and numbers that JAX can see.

    It can't see into a plain dataclass, for one, as treekit can.
    """
    try:
        leaves, structure = flatten(tree, "jax")
        names = structure.names()
    except TreeError:  # Then Equinox can't open the tree at all.
        return set()
    kinds = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, int, float, complex)
    return {name for name, leaf in zip(names, leaves) if isinstance(leaf, kinds)}


def in_record_order(checkpoint: Checkpoint, tree: object) -> Checkpoint:
    """Equinox reads its records in order and stops, so all other entries go after them."""
    recorded = recorded_names(tree)
    names = sorted(nesting.separate(checkpoint.nesting)[1], key=lambda name: name not in recorded)
    return dataclasses.replace(
        checkpoint, entries={name: checkpoint.entries[name] for name in names}
    )


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = metadata.encode(checkpoint, npy.store)

    def write(path: Location) -> None:
        with create(path) as file:
            for position, data in enumerate(stored.values()):
                file.write(npy.header_bytes(data, b"" if position else _PROMISE))
                lazy.write_to(data, file)
            file.write(metadata.MAGIC + metadata.dumps({**record, "records": list(stored)}))

    return write

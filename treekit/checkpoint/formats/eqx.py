"""Equinox's format: npy records in leaf order, with no names. treekit's metadata follows them."""

from __future__ import annotations

import dataclasses
from typing import BinaryIO

import jax
import numpy as np

from treekit._core.errors import Fault, TreeError, tree_error
from treekit._core.leaves import is_python_number, is_shaped, leaf_type
from treekit._core.nodes.structure import flatten
from treekit.checkpoint.formats import Writer, named_by, npy
from treekit.checkpoint.model import lazy, metadata, nesting
from treekit.checkpoint.model.entry import Checkpoint, Like
from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.commit import create
from treekit.checkpoint.storage.limits import file_error, unique
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location

# A comment in the first header. Without it, a file cut between two records would look whole.
_PROMISE = b" # treekit"
_MAX_RECORDS = 25_000  # They can be counted only by visiting each.
_MAX_FIRST_LINE = 1 << 20
NAMELESS = "no names: these are positions"  # The `format_state` of a file that Equinox wrote.


def recognises(path: Location, head: bytes) -> bool:
    if head.startswith((npy.MAGIC, metadata.MAGIC)):
        return True
    if named_by(path) == "eqx":  # Equinox writes nothing for a tree with no arrays.
        return head[:1] in b"{"
    if not head.startswith(b"{") or path.suffix.lower() == ".json":
        return False
    with Source(path).open() as file:
        file.readline(_MAX_FIRST_LINE)
        return file.read(len(npy.MAGIC)) == npy.MAGIC


def read(path: Location) -> Checkpoint:
    source = Source(path)
    places: list[tuple[npy.Header, lazy.Span]] = []
    extra, trailer, promised = {}, b"", False
    with source.open() as file:
        if file.read(1) == b"{":  # Equinox's docs put a line of hyperparameters first.
            extra["hyperparameters"] = "{" + _rest_of_json(file)
        else:
            file.seek(0)
        while (position := file.tell()) < source.size:
            if file.read(len(metadata.MAGIC)) == metadata.MAGIC:
                trailer = limits.read_header(file, source.size - file.tell())
                break
            limits.check_limit(len(places) + 1, _MAX_RECORDS, "its number of entries")
            file.seek(position)
            name = f"record {len(places)}"
            header = npy.read_header(file, name)
            if header.obstacle:
                cause = f"{name} can't be read: {header.obstacle}."
                raise file_error(path, cause, "Save plain arrays only.")
            promised |= _PROMISE in header.text
            data = lazy.Span(source, file.tell(), header.stored_shape, header.dtype)
            source.require(data.stop, name)
            places.append((header, data))
            file.seek(data.stop)
    records = [npy.entry(header, data) for header, data in places]
    if trailer:
        record = metadata.loads(trailer, path)
        names = map(str, record["records"])
        return metadata.decode(unique(list(zip(names, records, strict=True))), record)
    if extra and not records:
        cause = "this file holds JSON, and no arrays after it."
        remedy = "Save the model again, or name the file that has its weights."
        raise file_error(path, cause, remedy)
    if promised:
        raise EOFError("treekit wrote it, and the names at its end are missing")
    entries = {str(position): entry for position, entry in enumerate(records)}
    return Checkpoint(entries, extra=extra, format_state=NAMELESS)


def _rest_of_json(file: BinaryIO) -> str:
    """Up to the line on which the arrays start. Their first byte starts no line of text."""
    text = bytearray()
    while (line := file.readline(1 << 16)) and not line.startswith(npy.MAGIC):
        text += line
        limits.check_header(len(text))
    file.seek(-len(line), 1)
    return text.decode().strip()


def _recorded_names(tree: object) -> set[str]:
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


def align(checkpoint: Checkpoint, like: Like | None, faults: list[Fault]) -> Checkpoint:
    """A file with no names loads by position, unless rules have given it some."""
    unnamed = [name for name in checkpoint if name.isdecimal()]
    if like and not faults and len(unnamed) == len(checkpoint):
        names = [like.names[index] for index in _recorded_leaves(checkpoint, like, faults)]
        entries = {name: checkpoint[old] for name, old in zip(names, sorted(unnamed, key=int))}
        return dataclasses.replace(checkpoint, entries=entries, nesting=nesting.FLAT)
    if faults or (like and not set(like.names).issuperset(unnamed)):
        cause = f"{checkpoint.origin} has no names, so rules see only positions: 0, 1, 2 and so on."
        remedy = (
            "Give every position its name with a rule; or load it without rules, like the model "
            "that it was saved from, and save that to give it names."
        )
        faults.insert(0, Fault(None, cause, remedy))
    return checkpoint


def _recorded_leaves(checkpoint: Checkpoint, like: Like, faults: list[Fault]) -> list[int]:
    """The leaf of each record. Kept leaves may have theirs or not."""
    every = [i for i, leaf in enumerate(like.leaves) if is_shaped(leaf) or is_python_number(leaf)]
    recorded = _recorded_names(like.tree)
    seen = [index for index, name in enumerate(like.names) if name in recorded] or every
    unkept = [[index for index in indices if index not in like.kept] for indices in (seen, every)]
    indices = next((each for each in (seen, every, *unkept) if len(each) == len(checkpoint)), None)
    if indices is None:
        cause = (
            f"{checkpoint.origin} has {len(checkpoint)} records, but `like` has {len(seen)} "
            "arrays and numbers."
        )
        remedy = "It has no names, so it loads by position: pass the model that it was saved from."
        raise tree_error(None, cause, remedy)
    cause = "Equinox can't see this array, so the file doesn't have it."
    remedy = "Take it from `like` with keep=. To store it in future, register its class with JAX."
    for index in sorted(set(range(len(like.leaves))) - {*indices, *like.kept}):
        if (found := leaf_type(like.leaves[index])).is_shaped:
            faults.append(Fault(like.structure.paths[index], cause, remedy))
        if found.kind != "opaque_with_arrays":  # Equinox takes whatever else it can't see for code.
            like.kept.add(index)
    return indices


def order(checkpoint: Checkpoint, tree: object) -> Checkpoint:
    """Equinox reads its records in order and stops, so all other entries go after them."""
    if tree is None and checkpoint:
        cause = "an .eqx file follows the order of a model's leaves, which only the model knows."
        raise tree_error(None, cause, "In Python, convert it with like=model.")
    recorded = _recorded_names(tree)
    names = sorted(nesting.separate(checkpoint.nesting)[1], key=lambda name: name not in recorded)
    return dataclasses.replace(checkpoint, entries={name: checkpoint[name] for name in names})


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = metadata.encode(checkpoint, npy.store)

    def write(path: Location) -> None:
        with create(path) as file:
            for position, data in enumerate(stored.values()):
                file.write(npy.header_bytes(data, b"" if position else _PROMISE))
                lazy.write_to(data, file)
            file.write(metadata.MAGIC + metadata.dumps({**record, "records": list(stored)}))

    return write

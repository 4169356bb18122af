"""A model in several files, with a JSON index whose `weight_map` says which file has each name.

The names and the index are those of transformers. treekit's metadata for the whole is in the
index's. Each shard has a mark, so that shards from two saves are never taken for one.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import pathlib
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from treekit._core.errors import Fault, TreeError, raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.model import metadata
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.storage.limits import (
    MAX_ENTRIES,
    check_limit,
    file_error,
    parse_json,
    read_header,
)
from treekit.checkpoint.storage.prefetch import THREADS
from treekit.checkpoint.storage.source import Source, read_json
from treekit.checkpoint.storage.targets import create
from treekit.checkpoint.storage.url import Location, Url, children

MARK = f"{metadata.KEY}.save"
_ONE_SAVE = "The index and the shards must come from one save."


def index_of(path: Location) -> Location:
    return path.with_name(f"{path.name}.index.json")


def read(path: Location, read_shard: Callable[[Location], Checkpoint]) -> Checkpoint:
    source = Source(path)
    with source.open() as stream:
        index = parse_json(read_header(stream, source.size))
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not homes:
        cause = "this JSON file is not a shard index: it lists nothing under weight_map."
        raise file_error(path, cause, "Name the weights' file, their index or the model's folder.")
    check_limit(len(homes), MAX_ENTRIES, "its number of entries")
    if not all(isinstance(home, str) for home in homes.values()):
        raise ValueError("weight_map must give a file name for each tensor")
    inside = {home: _inside(path, home) for home in set(homes.values())}
    files = sorted(set(inside.values()))
    folder = _folder(path, files)

    def read_if_there(file: pathlib.Path) -> Checkpoint | None:
        shard = folder / file
        is_there = shard.is_file() if isinstance(shard, Url) else os.path.isfile(shard)
        return read_shard(shard) if is_there else None

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        each = pool.map if isinstance(path, Url) and path.store.is_concurrent else map
        found = dict(zip(files, each(read_if_there, files)))
    source.check()  # A writer removes the index before it replaces a shard.
    shards = {file: shard for file, shard in found.items() if shard is not None}
    remedy = "Put every shard by the index."
    missing = [file for file in files if file not in shards]
    raise_faults([Fault(None, f"{path}: the shard {f} is missing.", remedy) for f in missing])

    causes = [
        f"the index puts {name!r} in {home}, which lacks it."
        for name, home in homes.items()
        if name not in shards[inside[home]].entries
    ]
    for file, shard in shards.items():
        for name in shard:
            if name not in homes:
                causes.append(f"{file} has {name!r}, which the index does not list.")
            elif inside[homes[name]] != file and name in shards[inside[homes[name]]].entries:
                causes.append(f"the duplicate name {name!r} is in both {homes[name]} and {file}.")
    about = index.get("metadata") if isinstance(index.get("metadata"), dict) else {}
    marks = {file: shard.extra[MARK] for file, shard in shards.items() if MARK in shard.extra}
    mark = about.get(MARK) or next(iter(marks.values()), None)
    causes += [f"{file} is from another save." for file in marks if marks[file] != mark]
    raise_faults([Fault(None, f"{path}: {cause}", _ONE_SAVE) for cause in causes])

    whole = Checkpoint({name: shards[inside[home]].entries[name] for name, home in homes.items()})
    if metadata.KEY in about:
        record = metadata.loads(about[metadata.KEY].encode(), path)
        whole = metadata.decode(whole.entries, record, edited=True)
    return dataclasses.replace(
        whole,
        extra={k: v for shard in shards.values() for k, v in shard.extra.items() if k != MARK},
        format=shards[files[0]].format,
        paths=(path, *(folder / file for file in files)),
    )


def _inside(index: Location, name: str) -> pathlib.Path:
    # Judged by the name alone: a hub's cache makes every shard a link to a file elsewhere.
    file = pathlib.PureWindowsPath(name)
    if file.anchor or ".." in file.parts or not file.parts:
        cause = f"the index names {show_value(name, 300)}, which is outside its folder."
        raise file_error(index, cause, "Shards must lie in the index's folder.")
    return pathlib.Path(*file.parts)


def _folder(index: Location, files: list[pathlib.Path]) -> Location:
    """Where the shards are: beside the index, or beside what a link to it points at."""
    if not isinstance(index, pathlib.Path):
        return index.parent
    place = index
    while not any(os.path.lexists(place.parent / file) for file in files):
        if not place.is_symlink():
            return index.parent
        place = place.parent / place.readlink()
    return place.parent


def existing(path: Location, is_sharding: bool) -> list[Location]:
    """The files that writing `path` replaces: itself, its index, and then its shards.

    Another tool's shards are left alone by a write of one file, which readers then prefer.
    """
    index = index_of(path)
    if not (is_sharding or _is_ours(index)):
        return [path] if path.exists() else []
    pattern = re.compile(rf"{re.escape(path.stem)}-\d{{5,}}-of-\d{{5,}}{re.escape(path.suffix)}")
    beside = children(path.parent) if path.parent.is_dir() else []
    heads = [head for head in (path, index) if head.exists()]
    return heads + [file for file in beside if pattern.fullmatch(file.name)]


def _is_ours(index: Location) -> bool:
    with contextlib.suppress(TreeError, OSError, LookupError, TypeError):
        return index.is_file() and MARK in read_json(index)["metadata"]
    return False


class Split(NamedTuple):
    shards: dict[Location, Checkpoint]
    write_index: Writer


def split(checkpoint: Checkpoint, path: Location, max_bytes: int) -> Split | None:
    """None if it fits one file. The order is kept, and a larger array gets a shard to itself."""
    groups: list[dict[str, Entry]] = []
    constants, free = {}, -1
    for name, entry in checkpoint.entries.items():
        if entry.form == "constant":
            constants[name] = entry
            continue
        if entry.nbytes > free:
            groups.append({})
            free = max_bytes
        groups[-1][name], free = entry, free - entry.nbytes
    if len(groups) < 2:
        return None
    count, mark = len(groups), secrets.token_hex(8)
    names = [f"{path.stem}-{n:05}-of-{count:05}{path.suffix}" for n in range(1, count + 1)]
    _, record = metadata.encode(Checkpoint(constants, checkpoint.nesting), lambda *_: None)
    index = {
        "metadata": {
            "total_size": sum(entry.nbytes for group in groups for entry in group.values()),
            MARK: mark,
            metadata.KEY: metadata.dumps(record).decode(),
        },
        "weight_map": {name: file for file, group in zip(names, groups) for name in group},
    }

    def write_index(place: Location) -> None:
        with create(place) as file:
            file.write(json.dumps(index, indent=2).encode() + b"\n")

    extra = {**checkpoint.extra, MARK: mark}
    shards = {path.parent / n: Checkpoint(group, extra=extra) for n, group in zip(names, groups)}
    return Split(shards, write_index)

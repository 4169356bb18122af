"""A model in several files, with a JSON index whose `weight_map` says which file has each name.

The names and the index are those of transformers. treekit's metadata for the whole is in the
index's. Each shard has its save's mark, so that shards from two saves are never taken for one.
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
from collections.abc import Callable, Sequence

from treekit._core.errors import Fault, raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint.model import metadata
from treekit.checkpoint.model.entry import Checkpoint, Entry, unreadable
from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.commit import Existing, Shards
from treekit.checkpoint.storage.limits import RefusedError, file_error, parse_json
from treekit.checkpoint.storage.prefetch import THREADS
from treekit.checkpoint.storage.source import Source, check_copy, read_json
from treekit.checkpoint.storage.url import Location, Url, is_there

MARK = f"{metadata.KEY}.save"
# A variant, such as fp16, may go before the last suffix.
_SHARD_NAME = re.compile(r"(?P<model>.*)-(?P<at>\d+)-of-(?P<of>\d+)(?P<suffix>(\.[^.]+){0,2})")
_ONE_SAVE = "The index and the shards must come from one save."


def index_of(path: Location) -> Location:
    """transformers has another name for that of a variant, such as `model.fp16.safetensors`."""
    model, _, variant = path.stem.rpartition(".")
    usual = path.with_name(f"{path.name}.index.json")
    other = path.with_name(f"{model}{path.suffix}.index.{variant}.json")
    return other if model and is_there(other) and not is_there(usual) else usual


def read(path: Location, read_shard: Callable[[Location], Checkpoint]) -> Checkpoint:
    source = Source(path)
    index = parse_json(source.read_whole())
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not homes:
        cause = "this JSON file is not a shard index: it lists nothing under weight_map."
        raise file_error(path, cause, "Name the weights' file, their index or the model's folder.")
    limits.check_count(len(homes))
    if not all(isinstance(home, str) for home in homes.values()):
        raise ValueError("weight_map must give a file name for each tensor")
    inside = {home: _inside(path, home) for home in set(homes.values())}
    files = sorted(set(inside.values()))
    folder = _folder(path, files)

    def read_if_there(file: pathlib.Path) -> Checkpoint | None:
        shard = folder / file
        is_file = shard.is_file() if isinstance(shard, Url) else os.path.isfile(shard)
        return read_shard(shard) if is_file else None

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        each = pool.map if isinstance(path, Url) and path.store.is_concurrent else map
        found = dict(zip(files, each(read_if_there, files)))
    source.check()  # A writer replaces the index before it touches a shard that is listed there.
    shards = {file: shard for file, shard in found.items() if shard is not None}
    remedy = "Put every shard by the index."
    missing = [file for file in files if file not in shards]
    raise_faults([Fault(None, f"{path}: the shard {f} is missing.", remedy) for f in missing])

    # Of a name that several shards have, the index picks one, as it does to apply a patch.
    causes = [
        f"{file} has {name!r}, which the index does not list."
        for file, shard in shards.items()
        for name in shard
        if name not in homes
    ]
    about = index.get("metadata") if isinstance(index.get("metadata"), dict) else {}
    marks = {file: shard.extra[MARK] for file, shard in shards.items() if MARK in shard.extra}
    mark = about.get(MARK) or next(iter(marks.values()), None)
    causes += [f"{file} is from another save." for file in marks if marks[file] != mark]
    raise_faults([Fault(None, f"{path}: {cause}", _ONE_SAVE) for cause in causes])
    if len(marks) < len(shards):  # Only their being unchanged can show that they belong together.
        for place in (*(folder / file for file in files), path):
            check_copy(place)

    def entry(name: str, home: str) -> Entry:
        found = shards[inside[home]].entries.get(name)
        return found or unreadable(f"{path}: the index puts {name!r} in {home}, which lacks it.")

    whole = Checkpoint({name: entry(name, home) for name, home in homes.items()})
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


def is_shard_of(path: Location, name: str) -> bool:
    """Whether `name` is one that treekit or transformers gives to a shard of the file `path`."""
    found = _SHARD_NAME.fullmatch(name)
    if not found or found["suffix"] != path.suffix or min(map(len, found.group("at", "of"))) < 5:
        return False
    models = {found["model"], re.sub("-[0-9a-f]{16}$", "", found["model"])}
    return not models.isdisjoint((path.stem, path.name))


def model_of(name: str) -> str | None:
    """What the names of a model's shards start with, if this is one of several, by any tool."""
    found = _SHARD_NAME.fullmatch(name)
    return found["model"] if found and int(found["of"]) > 1 else None


def existing(path: Location, is_sharding: bool) -> Existing[Location]:
    """The files that writing `path` replaces, whichever tool wrote them."""
    index = index_of(path)
    heads = [head for head in (path, index) if is_there(head)]
    listed: set[str] = set()
    if index in heads:  # One that can't be read, or is no index, lists nothing.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            listed = set(map(str, read_json(index)["weight_map"].values()))
    names = listed
    if is_sharding or index in heads or not isinstance(path, Url):  # A listing may be long.
        with contextlib.suppress(RefusedError, FileNotFoundError):
            names = {child.name for child in path.parent.iterdir()}
    # What the index lists may be numbered in any way, as in `model-1-of-61.safetensors`.
    numbered = {name for name in listed if re.sub(r"-\d+-of-\d+", "", name) == path.name}
    ours = [n for n in sorted(names) if "-of-" in n and (n in numbered or is_shard_of(path, n))]
    # What looks like one save's code may be part of another model's name.
    others = names - {index.name}
    strays = [n for n in ours if f"{model_of(n)}{path.suffix}.index.json" not in others]
    shards = [path.with_name(name) for name in ours if name in listed]
    return Existing(heads, shards, [path.with_name(name) for name in strays if name not in listed])


def split(
    checkpoint: Checkpoint, path: Location, max_bytes: int
) -> tuple[list[Checkpoint], Shards | None]:
    """No `Shards` if it fits one file. The order is kept, and a larger array gets its own shard."""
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
        return [checkpoint], None
    count, mark = len(groups), secrets.token_hex(8)
    _, record = metadata.encode(Checkpoint(constants, checkpoint.nesting), lambda *_: None)
    about = {
        "total_size": sum(entry.nbytes for group in groups for entry in group.values()),
        MARK: mark,
        metadata.KEY: metadata.dumps(record).decode(),
    }

    def names(stem: str) -> list[str]:
        return [f"{stem}-{n:05}-of-{count:05}{path.suffix}" for n in range(1, count + 1)]

    def index(files: Sequence[str]) -> bytes:
        homes = {name: file for file, group in zip(files, groups) for name in group}
        return json.dumps({"metadata": about, "weight_map": homes}, indent=2).encode() + b"\n"

    parts = [Checkpoint(group, extra={**checkpoint.extra, MARK: mark}) for group in groups]
    return parts, Shards(index_of(path).name, names(path.stem), names(f"{path.stem}-{mark}"), index)

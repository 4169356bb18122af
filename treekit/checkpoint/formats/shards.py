"""A model in several files, with a JSON index whose `weight_map` says which file has each name."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable

from treekit._core.errors import Fault, raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint._entry import Checkpoint
from treekit.checkpoint.storage.files import MAX_ENTRIES, check_limit, file_error
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.sources import read_json


def read(path: Location, read_shard: Callable[[Location], Checkpoint]) -> Checkpoint:
    index = read_json(path)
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
    raise_faults(
        [
            Fault(None, f"{path}: the shard {file} is missing.", "Put every shard by the index.")
            for file in files
            if not _is_file(folder / file)
        ]
    )
    shards = {file: read_shard(folder / file) for file in files}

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
    remedy = "The index and the shards must come from one save."
    raise_faults([Fault(None, f"{path}: {cause}", remedy) for cause in causes])
    return Checkpoint(
        {name: shards[inside[home]].entries[name] for name, home in homes.items()},
        extra={key: value for shard in shards.values() for key, value in shard.extra.items()},
        format=shards[files[0]].format,
        paths=(path, *(folder / file for file in files)),
    )


def _is_file(path: Location) -> bool:
    return os.path.isfile(path) if isinstance(path, pathlib.Path) else path.is_file()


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

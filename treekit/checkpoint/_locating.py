"""From a path as a user gives it to the file or folder that it means."""

from __future__ import annotations

import os
import pathlib
import re

from treekit._core.errors import nearest
from treekit.checkpoint.formats import SUFFIXES, orbax_layout
from treekit.checkpoint.storage.atomic import SET_ASIDE_SUFFIX
from treekit.checkpoint.storage.files import (
    MissingFileError,
    file_error,
)
from treekit.checkpoint.storage.locations import Location

_INDEX = ".index.json"
# A hub's model folder has one model in several formats, under these names. The best is first.
_HUB_NAMES = [
    name + suffix
    for name in ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
    for suffix in ("", _INDEX)
]
_SHARD_NAME = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)\.\w+")


def locate(path: Location) -> Location:
    if path.is_file():
        return path
    if not path.exists():
        raise _missing(path)
    if not path.is_dir():
        raise file_error(path, "this is neither a regular file nor a folder.", "Save it to a file.")
    if any(orbax_layout.UNFINISHED in part for part in path.resolve().parts[-2:]):
        raise file_error(path, "Orbax never finished writing this.", "Use an earlier step.")
    if orbax_layout.is_checkpoint(path):
        return path
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    steps = _steps(children)
    is_run = any(map(_holds_checkpoint, steps.values()))
    found = None if is_run else _model_file(path, children)
    if found is None and steps:
        found = _latest_step(path, steps)
    if found is None:
        inside = [c.name for c in children if c.is_dir() and orbax_layout.is_checkpoint(c)]
        remedy = f"Name one inside it: {_some(inside)}." if inside else "Name a checkpoint's path."
        raise file_error(path, "this folder holds no model file and no numbered step.", remedy)
    return locate(found)


def _missing(path: Location) -> Exception:
    remedy, hint = "Check the path.", ""
    if not isinstance(path, pathlib.Path):
        pass
    elif os.path.lexists(aside := f"{os.path.realpath(path)}{SET_ASIDE_SUFFIX}"):
        remedy = f"An overwrite was interrupted. The old checkpoint is whole, at {aside}."
    elif path.is_symlink():
        hint = f" It is a link to {path.readlink()}."
    elif path.parent.is_dir():
        hint = nearest(path.name, os.listdir(path.parent)[:2000])
    return file_error(path, f"no such file or folder.{hint}", remedy, MissingFileError)


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", …" if names[8:] else "")


def _model_file(folder: Location, children: list[Location]) -> Location | None:
    files = {child.name: child for child in children if not child.is_dir()}
    for name in _HUB_NAMES:
        if name in files:
            return files[name]
    names = [n for n in files if n.lower().endswith((_INDEX, *SUFFIXES))]
    whole = [name for name in names if not _SHARD_NAME.fullmatch(name)]
    if len(whole) < len(names) and not any(name.lower().endswith(_INDEX) for name in whole):
        cause = "this folder has shards, but their index (*.index.json) is missing."
        raise file_error(folder, cause, "Put the index beside them, or name a single shard.")
    indexes = [name for name in whole if name.lower().endswith(_INDEX)]
    whole = indexes or [name for name in whole if name != "training_args.bin"]
    if len(whole) > 1:
        raise file_error(
            folder, "this folder holds several checkpoints.", f"Name one: {_some(whole)}."
        )
    return files[whole[0]] if whole else None


def _steps(children: list[Location]) -> dict[tuple[str, int], Location]:
    steps = {}
    for child in children:
        step = orbax_layout.step_number(child)
        # Flax's older API saves a step as one msgpack file, with no suffix.
        if step and (_has_content(child) if child.is_dir() else step[0].startswith("checkpoint")):
            steps[step] = child
    return steps


def _has_content(folder: Location) -> bool:
    """A trainer makes a step's folder before it has finished anything in it."""
    names = [child.name for child in folder.iterdir()]
    return any(not n.startswith(".") and orbax_layout.UNFINISHED not in n for n in names)


def _holds_checkpoint(step: Location) -> bool:
    """Tells a step from another numbered folder, such as a logger's `version_0`."""
    if not step.is_dir() or orbax_layout.is_checkpoint(step):
        return True
    return any(
        orbax_layout.is_tree(child) if child.is_dir() else child.suffix.lower() in SUFFIXES
        for child in step.iterdir()
    )


def _latest_step(run: Location, steps: dict[tuple[str, int], Location]) -> Location:
    # Where there are several series, those that are surely checkpoints come first.
    for is_sure in (_holds_checkpoint, lambda s: s.is_file() or orbax_layout.is_checkpoint(s)):
        if len({prefix for prefix, _ in steps}) > 1:
            steps = {step: child for step, child in steps.items() if is_sure(child)} or steps
    if len({prefix for prefix, _ in steps}) > 1:
        names = _some([child.name for child in steps.values()])
        raise file_error(run, "this folder holds several series of steps.", f"Name one: {names}.")
    prefix, number = latest = max(steps)
    for file in sorted(child for child in run.iterdir() if not child.is_dir()):
        step = file.suffix.lower() in SUFFIXES and orbax_layout.step_number(file.with_suffix(""))
        if file.name in _HUB_NAMES or (step and step[0] == prefix and step[1] > number):
            cause = "this folder holds both a model file and numbered steps."
            raise file_error(run, cause, f"Name one: {file}, or the latest step, {steps[latest]}.")
    return steps[latest]

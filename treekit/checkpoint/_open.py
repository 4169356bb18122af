"""From a path as a user gives it to the checkpoint that it means."""

from __future__ import annotations

import dataclasses
import importlib
import os
import pathlib
import re
from typing import Any

from treekit._core.errors import nearest
from treekit.checkpoint import _metadata, _nesting
from treekit.checkpoint._entry import Checkpoint
from treekit.checkpoint.formats import npy, orbax_layout, shards
from treekit.checkpoint.storage.atomic import SET_ASIDE_SUFFIX
from treekit.checkpoint.storage.files import (
    MAX_ENTRIES,
    MissingFileError,
    StrPath,
    check_limit,
    file_error,
    reading,
    user_path,
)

SUFFIXES = {
    ".safetensors": "safetensors",
    ".msgpack": "msgpack",
    ".npz": "npz",
    ".eqx": "eqx",
    **dict.fromkeys((".pt", ".pth", ".bin"), "torch"),
}
_INDEX = ".index.json"
# A hub's model folder has one model in several formats, under these names. The best is first.
_HUB_NAMES = [
    name + suffix
    for name in ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
    for suffix in ("", _INDEX)
]
_SHARD_NAME = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)\.\w+")
_LEGACY_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def format_module(name: str) -> Any:
    return importlib.import_module(f"treekit.checkpoint.formats.{name}")


def open(path: StrPath) -> Checkpoint:
    """A checkpoint's names, each with a `shape`, a `dtype` and `read()`. It reads no data.

    >>> tk.checkpoint.save("opened.npz", {"dense": {"w": np.ones((2, 3), np.float32)}})
    >>> entry = tk.checkpoint.open("opened.npz")["dense.w"]
    >>> entry.shape, entry.dtype, float(entry.read().sum())
    ((2, 3), dtype('float32'), 6.0)

    `path` is a file, a shard index, a model's folder, or an Orbax run, step or item.
    """
    found = user_path(path)
    with reading(found):
        found = _locate(found)
    return read(found)


def read(path: pathlib.Path, format: str | None = None, *, is_shard: bool = False) -> Checkpoint:
    with reading(path):
        format = format or ("orbax" if path.is_dir() else _recognise(path))
        if format == "index" and is_shard:
            raise ValueError("it is named as a shard, but holds JSON")
        if format == "index":
            return shards.read(path, lambda shard: read(shard, is_shard=True))
        checkpoint: Checkpoint = format_module(format).read(path)
        check_limit(len(checkpoint), MAX_ENTRIES, "its number of entries")
        for name in checkpoint:
            _nesting.check_name(name)
        return dataclasses.replace(checkpoint, format=format, paths=(path,))


def _locate(path: pathlib.Path) -> pathlib.Path:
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
    return _locate(found)


def _missing(path: pathlib.Path) -> Exception:
    remedy, hint = "Check the path.", ""
    if os.path.lexists(aside := f"{os.path.realpath(path)}{SET_ASIDE_SUFFIX}"):
        remedy = f"An overwrite was interrupted. The old checkpoint is whole, at {aside}."
    elif path.is_symlink():
        hint = f" It is a link to {path.readlink()}."
    elif path.parent.is_dir():
        hint = nearest(path.name, os.listdir(path.parent)[:2000])
    return file_error(path, f"no such file or folder.{hint}", remedy, MissingFileError)


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", …" if names[8:] else "")


def _model_file(folder: pathlib.Path, children: list[pathlib.Path]) -> pathlib.Path | None:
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


def _steps(children: list[pathlib.Path]) -> dict[tuple[str, int], pathlib.Path]:
    steps = {}
    for child in children:
        step = orbax_layout.step_number(child)
        # Flax's older API saves a step as one msgpack file, with no suffix.
        if step and (_has_content(child) if child.is_dir() else step[0].startswith("checkpoint")):
            steps[step] = child
    return steps


def _has_content(folder: pathlib.Path) -> bool:
    """A trainer makes a step's folder before it has finished anything in it."""
    names = os.listdir(folder)
    return any(not n.startswith(".") and orbax_layout.UNFINISHED not in n for n in names)


def _holds_checkpoint(step: pathlib.Path) -> bool:
    """Tells a step from another numbered folder, such as a logger's `version_0`."""
    if not step.is_dir() or orbax_layout.is_checkpoint(step):
        return True
    return any(
        orbax_layout.is_tree(child) if child.is_dir() else child.suffix.lower() in SUFFIXES
        for child in step.iterdir()
    )


def _latest_step(run: pathlib.Path, steps: dict[tuple[str, int], pathlib.Path]) -> pathlib.Path:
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


def _recognise(path: pathlib.Path) -> str:
    """A file's format. Its first bytes decide, since a hub's cache stores files with no suffix."""
    with path.open("rb") as file:
        head = file.read(512)
    by_suffix = SUFFIXES.get(path.suffix.lower())
    again = "Download or copy it again."
    if not head:
        if by_suffix == "eqx":  # Equinox writes nothing for a tree with no arrays.
            return "eqx"
        raise file_error(path, "the file is empty.", again)
    if head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the weights."
        raise file_error(path, cause, "Fetch them with `git lfs pull`.")
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        is_torch = first_member.endswith(b"/data.pkl") or by_suffix == "torch"
        return "torch" if is_torch and not first_member.endswith(b".npy") else "npz"
    if head.startswith((npy.MAGIC, _metadata.MAGIC)):
        return "eqx"
    if _LEGACY_TORCH_MAGIC in head[:32]:
        return "torch"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise file_error(path, "this is a web page, not the weights.", "Download the raw file.")
    if path.suffix.lower() == ".json":
        return "index"
    is_map = head[0] in (*range(0x81, 0x90), 0xDE, 0xDF)
    if is_map and (_metadata.MAGIC in head or by_suffix in (None, "torch")):
        return "msgpack"
    if by_suffix or head.startswith(b"{"):
        return by_suffix or "index"
    formats = "safetensors, Orbax, Flax msgpack, npz, .eqx and PyTorch files"
    raise file_error(
        path, "this is not a checkpoint of a known format.", f"treekit reads {formats}."
    )

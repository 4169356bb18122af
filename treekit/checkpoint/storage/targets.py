"""A place to write to, wherever it is."""

from __future__ import annotations

import contextlib
import os
import pathlib
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, cast

from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.storage import atomic, uploading
from treekit.checkpoint.storage.limits import (
    ExistingFileError,
    FileSet,
    exists_error,
    file_error,
    reading,
)
from treekit.checkpoint.storage.url import Location, Url, children, real

_ELSEWHERE = "Choose another path."
ORBAX_MARKS = ("manifest.ocdbt", "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt")


def check_target(path: Location, overwrite: bool, is_folder: bool, is_step: bool = False) -> None:
    """Refuse a target that must not be replaced, or can't be written."""
    with reading(path):
        target = real(path)
        if isinstance(target, Url):
            _check_url(target, is_folder)
        else:
            _check_path(path, target)
        if target.is_dir():
            if is_folder and not children(target):
                return
            _check_folder(path, target, is_step)
        if target.exists() and not overwrite:
            raise exists_error(path)


def _check_url(url: Url, is_folder: bool) -> None:
    if url.protocol == "http":
        raise file_error(url, "a web address can only be read.", "Write to a bucket or a disk.")
    if url.is_dir() and not is_folder:
        raise file_error(url, "this is a folder.", "Name a file inside it.", ExistingFileError)


def _check_path(path: Location, target: pathlib.Path) -> None:
    if pathlib.Path.cwd().is_relative_to(target):
        raise file_error(path, "this is the working folder, or holds it.", _ELSEWHERE)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        # One look, since another writer may move the file between two.
        if stat.S_IFMT(target.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise file_error(path, "this is neither a regular file nor a folder.", _ELSEWHERE)
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise file_error(path, f"{parent} is not a folder that can be written to.", _ELSEWHERE)


def _check_folder(path: Location, target: Location, is_step: bool) -> None:
    if isinstance(target, Url) and (target / uploading.UNFINISHED).exists():
        return
    if not is_step and (items := layout.step_items(target)):
        cause = "this step is made of items, and Orbax could not restore it without them."
        remedy = f'Overwrite one item, such as {path / items[0].name}, or use format="orbax-step".'
        raise file_error(path, cause, remedy, ExistingFileError)
    if reason := layout.foreign_content(target):
        cause = f"this folder is not one checkpoint ({reason}), so it is never overwritten."
        raise file_error(path, cause, "Name a new path inside it.", ExistingFileError)


def create(path: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    """A new file, at a place that `replacing` gave. An upload can't seek."""
    return uploading.create(path) if isinstance(path, Url) else atomic.create(path)


@contextlib.contextmanager
def replacing(
    path: Location, overwrite: bool, is_folder: bool, try_first: bool = False, is_step: bool = False
) -> Iterator[Location]:
    """A place to write to, which becomes `path` if the block ends well. A folder's is local.

    An upload replaces `path` as it ends, unless the block wants to `try_first` what it wrote.
    """

    def check() -> None:
        check_target(path, overwrite, is_folder, is_step)

    check()
    if not isinstance(path, Url):
        with atomic.replacing(path, overwrite, check) as place:
            yield place
    elif is_folder:
        with uploading.replacing_folder(path, ORBAX_MARKS) as place:
            yield place
            path.forget()
            check()
    else:
        files = FileSet([path], [path] if path.exists() else [])
        with uploading.replacing(files, overwrite, try_first) as [url]:
            yield url


def replacing_set(
    files: FileSet[Location],
    overwrite: bool,
    try_first: bool,
    find_old: Callable[[], list[Location]],
) -> contextlib.AbstractContextManager[Sequence[Location]]:
    """As `replacing`, with a place for each of `files.new`. Write them in that order."""
    if isinstance(files.new[0], Url):
        return uploading.replacing(cast(FileSet[Url], files), overwrite, try_first)
    new = cast(list[pathlib.Path], files.new)
    return atomic.replacing_set(new, overwrite, cast(Callable[[], list[pathlib.Path]], find_old))

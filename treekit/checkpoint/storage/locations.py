"""Where a checkpoint is: a local path, or a URL that behaves like one."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Mapping

from treekit._core.errors import tree_error
from treekit.checkpoint.storage.files import file_error
from treekit.checkpoint.storage.urls import Url

Location = pathlib.Path | Url
StorageOptions = Mapping[str, object] | None


def location(
    path: str | os.PathLike[str] | Url, storage_options: StorageOptions = None
) -> Location:
    """What a user's path means. A local path ignores `storage_options`."""
    if isinstance(path, Url):
        return path
    try:
        text = os.fsdecode(path)
    except TypeError:
        remedy = (
            "Pass a str or a Path. It comes first, as in save(path, tree) and load(path, like)."
        )
        raise tree_error(None, f"expected a path, got {type(path).__name__}.", remedy) from None
    if not text or "\0" in text:
        raise tree_error(None, f"{text!r} is not a path.", "Name a file or a folder.")
    if "://" in text:
        return Url.parse(text, storage_options or {})
    return pathlib.Path(os.path.expanduser(text))


def local_path(path: str | os.PathLike[str]) -> pathlib.Path:
    found = location(path)
    if isinstance(found, Url):
        raise file_error(found, "this must be a local path.", "Copy it to a local disk.")
    return found


def children(folder: Location) -> list[Location]:
    """Sorted by name."""
    found: list[Location] = list(folder.iterdir())
    return sorted(found, key=lambda child: child.name)


def real(path: Location) -> Location:
    """With every link followed, so that two names of one file are equal."""
    return path if isinstance(path, Url) else pathlib.Path(os.path.realpath(path))


def is_within(path: Location, folder: Location) -> bool:
    inner, outer = real(path), real(folder)
    if isinstance(inner, Url) and isinstance(outer, Url):
        return f"{inner}/".startswith(f"{outer}/")
    return not isinstance(inner, Url) and not isinstance(outer, Url) and inner.is_relative_to(outer)

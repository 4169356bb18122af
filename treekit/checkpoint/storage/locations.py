"""Where a checkpoint is: a local path, or a URL that behaves like one."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Mapping

from treekit._core.errors import tree_error
from treekit.checkpoint.storage.files import file_error
from treekit.checkpoint.storage.secrets import without_credentials
from treekit.checkpoint.storage.urls import Url

Location = pathlib.Path | Url
StorageOptions = Mapping[str, object] | None
_COLLAPSED_URL = re.compile(r"(s3a?|gc?s|hf|https?|az|abfss?):/")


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
        raise tree_error(
            None, f"{without_credentials(text)!r} is not a path.", "Name a file or a folder."
        )
    if not isinstance(storage_options, Mapping | None):
        cause = f"storage_options is {type(storage_options).__name__}, not a dict."
        raise tree_error(None, cause, 'Give a dict, as in storage_options={"anon": True}.')
    if text.startswith(("file://", "local://")):
        text = text.partition("://")[2]
    elif "://" in text:
        return Url.parse(text, storage_options or {})
    elif (collapsed := _COLLAPSED_URL.match(text)) and not os.path.exists(collapsed[0]):
        cause = f"this path starts with {collapsed[0]!r}, as a URL does once pathlib has had it."
        raise tree_error(None, cause, "Give a URL as a str.")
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
        return inner.protocol == outer.protocol and f"{inner.path}/".startswith(f"{outer.path}/")
    return not isinstance(inner, Url) and not isinstance(outer, Url) and inner.is_relative_to(outer)

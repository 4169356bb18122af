"""A place to write to, wherever it is."""

from __future__ import annotations

import contextlib
import pathlib
from typing import BinaryIO

from treekit.checkpoint.storage import atomic
from treekit.checkpoint.storage.files import file_error
from treekit.checkpoint.storage.locations import Location


def _local(path: Location) -> pathlib.Path:
    if not isinstance(path, pathlib.Path):
        raise file_error(path, "only local paths can be written.", "Write to a local disk.")
    return path


def check_target(path: Location, overwrite: bool, is_folder: bool) -> None:
    atomic.check_target(_local(path), overwrite, is_folder)


def replacing(
    path: Location, overwrite: bool, is_folder: bool
) -> contextlib.AbstractContextManager[Location]:
    return atomic.replacing(_local(path), overwrite, is_folder)


def create(path: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    return atomic.create(_local(path))

"""A file to read from, wherever it is."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from treekit.checkpoint.storage.files import file_error, parse_json, read_header, reading
from treekit.checkpoint.storage.locations import Location


class Source:
    """A file that is opened anew for each read, so that nothing needs closing."""

    def __init__(self, path: Location) -> None:
        assert isinstance(path, pathlib.Path)
        self.path = path
        self._absolute = path.resolve()
        status = self._absolute.stat()
        self.size = status.st_size
        self._stamp = (status.st_ino, status.st_size, status.st_mtime_ns)

    @contextlib.contextmanager
    def open(self, offset: int = 0) -> Iterator[BinaryIO]:
        with reading(self.path), self._absolute.open("rb") as file:
            self._check(os.fstat(file.fileno()))
            file.seek(offset)
            yield file
            self._check(os.fstat(file.fileno()))

    def check(self) -> None:
        with reading(self.path):
            self._check(self._absolute.stat())

    def _check(self, status: os.stat_result) -> None:
        if (status.st_ino, status.st_size, status.st_mtime_ns) != self._stamp:
            raise file_error(self.path, "the file changed after it was opened.", "Open it again.")

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise EOFError(f"{what} ends at byte {end:,}, but the file has {self.size:,} bytes")


def read_json(path: Location) -> Any:
    source = Source(path)
    with source.open() as file:
        return parse_json(read_header(file, source.size))

"""A file to read from, wherever it is."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from treekit.checkpoint.storage.downloading import Fill, Range, RemoteFile
from treekit.checkpoint.storage.files import Need, changed_error, parse_json, read_header, reading
from treekit.checkpoint.storage.locations import Location
from treekit.checkpoint.storage.urls import Url

SMALL_BYTES = 1 << 10
_PAGE_BYTES = 8 << 10
_MOST_PAGES = 1 << 10
_pages = contextvars.ContextVar[dict[tuple["Source", int], bytes] | None]("pages", default=None)


@contextlib.contextmanager
def keeping_pages() -> Iterator[None]:
    """For a run of reads, since opening a file for each small array would take most of the time."""
    token = _pages.set({})
    try:
        yield
    finally:
        _pages.reset(token)


class Source:
    """A file that is opened anew for each read, so that nothing needs closing.

    A read fails if the file has changed since this was made.
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        self._file = RemoteFile(path) if isinstance(path, Url) else _LocalFile(path)
        self.is_remote = isinstance(path, Url)
        self.size = self._file.size
        # Fewer bytes than this are quicker to read than to step over.
        self.cheap_gap = self._file.cheap_gap

    @contextlib.contextmanager
    def open(self, offset: int = 0, ranges: Sequence[Range] = ()) -> Iterator[BinaryIO]:
        """A file to parse. `ranges` are the parts that will be read, if they are known."""
        with reading(self.path), self._file.open(offset, ranges) as file:
            yield file

    @contextlib.contextmanager
    def ranges(self, ranges: Sequence[Range]) -> Iterator[Fill]:
        """A function that reads from these ranges, straight into a buffer."""
        with reading(self.path), self._file.ranges(ranges) as fill:
            yield fill

    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes if the file ends."""
        buffer = bytearray(max(0, min(size, self.size - offset)))
        with self.ranges([(offset, offset + len(buffer))]) as fill:
            fill(offset, memoryview(buffer))
        return bytes(buffer)

    def page(self, offset: int) -> tuple[bytes, int] | None:
        """Bytes that hold the `SMALL_BYTES` at `offset`, and where; if pages are being kept."""
        if self.is_remote or (pages := _pages.get()) is None:
            return None
        within = offset % _PAGE_BYTES
        if (page := pages.get((self, offset - within))) is None:
            if len(pages) >= _MOST_PAGES:
                pages.clear()
            page = self.read(offset - within, _PAGE_BYTES + SMALL_BYTES)
            pages[self, offset - within] = page
        return page, within

    def needs(self, ranges: Sequence[Range]) -> tuple[Need, ...]:
        """For `Lazy.needs`, so that these ranges can be fetched ahead."""
        return self._file.needs(ranges)

    def check(self) -> None:
        with reading(self.path):
            self._file.check()

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise EOFError(f"{what} ends at byte {end:,}, but the file has {self.size:,} bytes")


class _LocalFile:
    cheap_gap = 128

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._absolute = path, path.resolve()
        status = self._absolute.stat()
        self.size, self._stamp = status.st_size, _stamp(status)

    def check(self, descriptor: int | None = None) -> None:
        if _stamp(os.stat(self._absolute if descriptor is None else descriptor)) != self._stamp:
            raise changed_error(self._path)

    def needs(self, ranges: Sequence[Range]) -> tuple[Need, ...]:
        return ()  # The system reads ahead.

    @contextlib.contextmanager
    def ranges(self, ranges: Sequence[Range]) -> Iterator[Fill]:
        with self._unbuffered() as file:
            yield functools.partial(self._fill, file)

    @contextlib.contextmanager
    def open(self, offset: int, ranges: Sequence[Range]) -> Iterator[BinaryIO]:
        with self._unbuffered() as raw, open(raw.fileno(), "rb", closefd=False) as file:
            file.seek(offset)
            yield file

    @contextlib.contextmanager
    def _unbuffered(self) -> Iterator[io.FileIO]:
        with io.FileIO(self._absolute) as file:
            self.check(file.fileno())
            yield file
            self.check(file.fileno())

    def _fill(self, file: io.FileIO, offset: int, buffer: memoryview) -> None:
        file.seek(offset)
        while buffer:
            if not (count := file.readinto(buffer)):
                self.check(file.fileno())
                raise EOFError("the data ends inside an array")
            buffer = buffer[count:]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_json(path: Location) -> Any:
    source = Source(path)
    with source.open() as file:
        return parse_json(read_header(file, source.size))

"""A file to read from, wherever it is. A read fails if it has changed since it was opened."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import filecmp
import functools
import io
import math
import os
import pathlib
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

from treekit._core.dtypes import HostArray
from treekit.checkpoint.storage.limits import (
    DiskError,
    MissingFileError,
    changed_error,
    file_error,
    parse_json,
    read_header,
    reading,
)
from treekit.checkpoint.storage.prefetch import Prefetcher, Reader, Request, Wanted
from treekit.checkpoint.storage.stores import ignores_ranges
from treekit.checkpoint.storage.url import Location, Url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Range = tuple[int, int]
Fill = Callable[[int, memoryview], None]  # Fills a buffer with the bytes at an offset.

_LEAST_FETCH = 1 << 10
_MOST_FETCH = 1 << 20
_KEPT_BYTES = 16 << 20
_MOST_OPEN = 32


class _RemoteFile:
    """Asks the store whether the file is still the same after each read, or after a run of them."""

    cheap_gap = 64 << 10

    def __init__(self, url: Url) -> None:
        self.url, self._stamp = url, url.first_stamp()
        self.is_concurrent = url.store.is_concurrent
        # The hub redirects each request, and limits how many a user makes.
        self.has_costly_requests = url.protocol in ("http", "hf")
        if self._stamp is None:
            raise file_error(url, "no such file.", "Check the URL.", MissingFileError)
        self.size: int = url.info["size"]

    def check(self) -> None:
        if not self.url.store.repository and self.url.current_stamp() != self._stamp:
            raise changed_error(self.url)

    def fetch(self, start: int, stop: int) -> bytes:
        data = self.url.ask(functools.partial(self._request, start, stop))
        if len(data) > stop - start:
            raise ignores_ranges(self.url)
        if len(data) < stop - start:
            cause = f"the server sent {len(data):,} of the {stop - start:,} bytes asked for."
            raise file_error(self.url, cause, "Check the connection, and try again.", DiskError)
        return data

    def _request(self, start: int, stop: int) -> bytes:
        fs, key = self.url.fs, self.url.key
        if self.url.protocol not in ("http", "hf"):
            return bytes(fs.cat_file(key, start=start, end=stop))
        # Their `cat_file` reads far ahead, or takes the whole of a file whose range is ignored.
        options: dict[str, object] = {"cache_type": "none", "size": self.size}
        if self.url.protocol == "http":  # A server that compresses a reply ignores its range.
            options["headers"] = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        with fs.open(key, "rb", **options) as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    @contextlib.contextmanager
    def ranges(self, ranges: Sequence[Range]) -> Iterator[Fill]:
        run = _run.get()
        if run and run.prefetcher and ranges and run.prefetcher.has(self, ranges[0][0]):
            run.unchecked.add(self)
            yield functools.partial(run.prefetcher.fill, self)
            return
        own = Prefetcher(Wanted(self, *part) for part in ranges)
        with _checking({self}), contextlib.closing(own):
            yield functools.partial(own.fill, self)

    @contextlib.contextmanager
    def open(self, offset: int, ranges: Sequence[Range]) -> Iterator[BinaryIO]:
        with self.ranges(ranges) as fill, _RemoteStream(self, fill, ranges) as stream:
            stream.seek(offset)
            yield stream  # type: ignore[misc]


class _ReadRun:
    """What a run of reads shares.

    Its local files stay open, since opening one for each small array would take most of the time.
    Its remote files have one read-ahead, so that a model's shards share one order and one bound.
    """

    def __init__(self, wanted: Sequence[Wanted], keeps: bool) -> None:
        self.prefetcher = Prefetcher(wanted, keeps) if wanted else None
        self.unchecked: set[_RemoteFile] = set()
        self.thread, self._stack = threading.get_ident(), contextlib.ExitStack()
        self.files: dict[object, BinaryIO] = {}

    def open(self, file: _LocalFile | _RemoteFile) -> BinaryIO:
        if len(self.files) >= _MOST_OPEN:
            self.close_files()
        return self.files.setdefault(file, self._stack.enter_context(file.open(0, ())))

    def close_files(self) -> None:
        """That checks that none has changed."""
        self.files.clear()
        self._stack.close()


_run = contextvars.ContextVar[_ReadRun | None]("run", default=None)


@contextlib.contextmanager
def expecting(requests: Iterable[Request], keeps: bool) -> Iterator[None]:
    """A run of reads that will probably make these requests."""
    wanted, by_reader = list[Wanted](), dict[Reader, list[object]]()
    for each in requests:
        if isinstance(each, Wanted):
            wanted.append(each)
        else:
            by_reader.setdefault(each.reader, []).append(each.request)
    with contextlib.ExitStack() as stack:
        stack.callback(_run.reset, _run.set(run := _ReadRun(wanted, keeps)))
        stack.callback(run.close_files)
        if run.prefetcher:
            stack.enter_context(_checking(run.unchecked))
            stack.callback(run.prefetcher.close)
        for reader, own in by_reader.items():
            stack.enter_context(reader.expecting(own, keeps))
        yield


def check_what_was_read() -> None:
    """For a writer that is about to commit, before its run of reads has ended."""
    if run := _run.get():
        _check(run.unchecked)
        run.close_files()


def _check(files: set[_RemoteFile]) -> None:
    while files:
        files.pop().check()


@contextlib.contextmanager
def _checking(files: set[_RemoteFile]) -> Iterator[None]:
    try:
        yield
    except Exception:
        # Whatever went wrong, a file that was replaced is the likelier cause.
        with contextlib.suppress(OSError):
            _check(files)
        raise
    _check(files)


class _RemoteStream(io.BufferedIOBase):
    """For parsers, which read a few bytes at a time. It fetches little at first, more as the
    reading goes straight on, and keeps what it has fetched, since parsers go back."""

    def __init__(self, file: _RemoteFile, fill: Fill, ranges: Sequence[Range]) -> None:
        self._file, self._fill, self._ranges = file, fill, sorted(ranges)
        self._kept: list[tuple[int, bytearray]] = []
        self._position = self._reached = self._kept_bytes = 0
        self._step = _LEAST_FETCH // 2

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (0, self._position, self._file.size)[whence] + offset
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: WriteableBuffer) -> int:
        rest = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        count = len(rest)
        while rest:
            part = self._kept_here()[: len(rest)]
            if part:
                rest[: len(part)] = part
                rest, self._position = rest[len(part) :], self._position + len(part)
            elif len(rest) >= _MOST_FETCH:
                self._read_long(rest)
                break
            else:
                self._fetch(len(rest))
        return count

    def _kept_here(self) -> memoryview:
        place = bisect.bisect_right(self._kept, self._position, key=lambda kept: kept[0])
        start, data = self._kept[place - 1] if place else (0, bytearray())
        return memoryview(data)[self._position - start :]

    def _expected_stop(self) -> int | None:
        """The end of the range that the caller said it would read, if this is in one."""
        place = bisect.bisect_right(self._ranges, self._position, key=lambda part: part[0])
        stop = self._ranges[place - 1][1] if place else 0
        return stop if self._position < stop else None

    def _read_long(self, buffer: memoryview) -> None:
        start, stop = self._position, self._position + len(buffer)
        if self._expected_stop():
            self._fill(start, buffer)
        else:
            with contextlib.closing(Prefetcher([Wanted(self._file, start, stop)])) as own:
                own.fill(self._file, start, buffer)
        self._position = stop

    def _fetch(self, size: int) -> None:
        start = self._position
        goes_on = 0 <= start - self._reached <= _LEAST_FETCH
        self._step = min(2 * self._step, _MOST_FETCH) if goes_on else _LEAST_FETCH
        stop = self._expected_stop() or start + max(size, self._step)
        self._reached = min(stop, start + _MOST_FETCH, self._file.size)
        data = bytearray(self._reached - start)
        self._fill(start, memoryview(data))
        self._kept_bytes += len(data)
        if self._kept_bytes > _KEPT_BYTES:
            self._kept, self._kept_bytes = [], len(data)
        bisect.insort(self._kept, (start, data), key=lambda kept: kept[0])


class Source:
    """A file that is opened anew for each read, so that nothing needs closing.

    A read fails if the file has changed since this was made.
    """

    def __init__(self, path: Location) -> None:
        self.path = path
        file = _url_or_copy(path) if isinstance(path, Url) else path
        self._file = _RemoteFile(file) if isinstance(file, Url) else _LocalFile(file)
        self.is_remote = isinstance(file, Url)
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

    def read(self, offset: int = 0, size: int = sys.maxsize) -> bytes:
        """Fewer than `size` bytes if the file ends."""
        buffer = bytearray(max(0, min(size, self.size - offset)))
        with self.ranges([(offset, offset + len(buffer))]) as fill:
            fill(offset, memoryview(buffer))
        return bytes(buffer)

    def read_whole(self) -> bytes:
        """A small file, such as a config or an index."""
        with self.open() as file:
            return read_header(file, self.size)

    def read_into(self, offset: int, array: HostArray) -> None:
        """Fills a contiguous array with the bytes at `offset`."""
        run = _run.get()
        if self.is_remote or run is None or run.thread != threading.get_ident():
            if array.nbytes:
                with self.ranges([(offset, offset + array.nbytes)]) as fill:
                    fill(offset, array.reshape(-1).view("u1").data)
            return
        try:
            file = run.files.get(self._file) or run.open(self._file)
            file.seek(offset)
            if file.readinto(array) < array.nbytes:  # type: ignore[attr-defined]
                self._file.check()
                raise EOFError("the data ends inside an array")
        except Exception:
            with reading(self.path):
                raise

    def needs(self, ranges: Sequence[Range]) -> tuple[Wanted, ...]:
        """For `Lazy.needs`, so that these ranges can be fetched ahead."""
        if isinstance(self._file, _LocalFile):  # The system reads ahead.
            return ()
        return tuple(Wanted(self._file, *part) for part in ranges)

    def check(self) -> None:
        with reading(self.path):
            self._file.check()

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise EOFError(f"{what} ends at byte {end:,}, but the file has {self.size:,} bytes")


def _url_or_copy(url: Url) -> Location:
    """Ranges of a file are safe to put together only if the server would tell of a change."""
    info, copies = url.info, url.store.copies
    # A time is in whole seconds, and by the server's clock, so a recent one proves nothing.
    is_settled = (url.modified or math.inf) < time.time() - 60
    tells = url.protocol != "http" or is_settled or info.keys() & {"ETag", "Content-MD5", "Digest"}
    if not info or (tells and isinstance(info.get("size"), int)):
        return url
    if url.path not in copies:
        copies[url.path] = _download(url)
    return copies[url.path]


def _download(url: Url) -> pathlib.Path:
    """In one request, to a file that lasts as long as the URL's store."""
    descriptor, name = tempfile.mkstemp(prefix="treekit-")
    weakref.finalize(url.store, pathlib.Path(name).unlink, missing_ok=True)
    os.close(descriptor)
    url.ask(lambda: url.fs.get_file(url.key, name))
    return pathlib.Path(name)


def check_copy(path: Location) -> None:
    """If this had to be downloaded whole, check by another download that it is still the same."""
    if isinstance(path, Url) and (copy := path.store.copies.get(path.path)):
        is_same = filecmp.cmp(copy, again := _download(path), shallow=False)
        again.unlink()
        if not is_same:
            raise changed_error(path)


class _LocalFile:
    cheap_gap = 128

    def __init__(self, path: pathlib.Path) -> None:
        self._path, self._absolute = path, os.path.realpath(path)
        status = os.stat(self._absolute)
        self.size, self._stamp = status.st_size, _stamp(status)

    def check(self, descriptor: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _stamp(os.stat(self._absolute if descriptor is None else descriptor)) == self._stamp:
                return
        raise changed_error(self._path)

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
        try:
            file = io.FileIO(self._absolute)
        except FileNotFoundError:  # A caller would take that for there being no checkpoint yet.
            raise changed_error(self._path) from None
        with file:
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
    with reading(path):
        return parse_json(Source(path).read_whole())

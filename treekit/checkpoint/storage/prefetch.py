"""Starts reads before they are asked for, so that they overlap."""

from __future__ import annotations

import bisect
import collections
import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

_CHUNK_BYTES = 4 << 20
_AHEAD_BYTES = 16 << 20  # With the chunk in use, and each reply held twice over, about 50 MB.
_MOST_STARTED = 64
_SMALL_GAP = 512  # A request's own headers are longer than this.
THREADS = 16


class Reader(Protocol):
    def expecting(self, requests: Sequence[Any], keeps: bool) -> AbstractContextManager[None]:
        """The block will probably ask for these, in this order, so they can be fetched ahead."""


class ReadRequest(NamedTuple):
    """What reading an array asks of a library that has its own way to read ahead."""

    reader: Reader
    request: object


class _Costed(Protocol):
    @property
    def nbytes(self) -> int: ...


R = TypeVar("R", bound=_Costed)
T = TypeVar("T")


class ReadAhead(Generic[R, T]):
    """Starts the requests that are expected, in order, while those not yet taken fit a budget.

    A wrong guess at what is wanted costs only time.
    """

    def __init__(self, start: Callable[[R], T]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._expected: collections.OrderedDict[R, None] = collections.OrderedDict()
        self._started: dict[R, T] = {}
        self.budget = 0

    @property
    def is_idle(self) -> bool:
        return not (self._expected or self._started)

    def expect(self, requests: Iterable[R], budget: int) -> None:
        with self._lock:
            self._expected.update(dict.fromkeys(requests))
            self.budget = budget

    def forget(self, requests: Iterable[R]) -> None:
        with self._lock:
            for request in requests:
                self._expected.pop(request, None)
                self._started.pop(request, None)

    def take(self, request: R, then: R | None = None) -> T:
        """What `start` gave for it. `then` starts too, even if wrong guesses fill the budget."""
        with self._lock:
            self._begin(request)
            started = self._started.pop(request)
            if then is not None and then in self._expected:
                self._begin(then)
            free = self.budget - sum(ahead.nbytes for ahead in self._started)
            while self._expected and len(self._started) < _MOST_STARTED:
                ahead = next(iter(self._expected))
                if (free := free - ahead.nbytes) < 0:
                    break
                self._begin(ahead)
        return started

    def _begin(self, request: R) -> None:
        self._expected.pop(request, None)
        if request not in self._started:
            self._started[request] = self._start(request)


class File(Protocol):
    is_concurrent: bool
    has_costly_requests: bool

    def fetch(self, start: int, stop: int) -> bytes: ...


class Wanted(NamedTuple):
    file: File
    start: int
    stop: int


Request = Wanted | ReadRequest


@dataclasses.dataclass(eq=False, slots=True)
class _Download:
    """One request. It is let go once the bytes that were wanted of it have been read."""

    file: File
    start: int
    stop: int
    unread: int
    turn: int
    continues: _Download | None = None  # The next piece of the same range.
    data: bytes | None = None

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class Prefetcher:
    """Ranges of remote files. A reader that `keeps` what it reads has room for more of them."""

    def __init__(self, wanted: Iterable[Wanted], keeps: bool = False) -> None:
        ranges = dict.fromkeys(wanted)
        is_costly = any(part.file.has_costly_requests for part in ranges)
        self._chunk_bytes = _CHUNK_BYTES * (4 if is_costly else 2 if keeps else 1)
        chunks = list(_chunks(ranges, self._chunk_bytes))
        self._by_file: dict[File, list[_Download]] = {}
        for chunk in sorted(chunks, key=lambda chunk: chunk.start):
            self._by_file.setdefault(chunk.file, []).append(chunk)
        pool = self._pool = concurrent.futures.ThreadPoolExecutor(THREADS, "treekit-fetch")
        self._ahead = ReadAhead[_Download, concurrent.futures.Future[bytes]](
            lambda chunk: pool.submit(chunk.file.fetch, chunk.start, chunk.stop)
        )
        budget = _AHEAD_BYTES * (5 if is_costly or keeps else 1)
        self._ahead.expect((chunk for chunk in chunks if chunk.file.is_concurrent), budget)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def has(self, file: File, offset: int) -> bool:
        return self._find(file, offset) is not None

    def fill(self, file: File, offset: int, buffer: memoryview) -> None:
        while buffer:
            if chunk := self._find(file, offset):
                part = self._take(chunk, offset, len(buffer))
            else:
                part = memoryview(file.fetch(offset, offset + min(len(buffer), self._chunk_bytes)))
            # NumPy lets go of the GIL, so the requests go on meanwhile.
            np.frombuffer(buffer, np.uint8, len(part))[...] = np.frombuffer(part, np.uint8)
            buffer, offset = buffer[len(part) :], offset + len(part)

    def _find(self, file: File, offset: int) -> _Download | None:
        chunks = self._by_file.get(file, [])
        place = bisect.bisect_right(chunks, offset, key=lambda chunk: chunk.start)
        chunk = chunks[place - 1] if place else None
        return chunk if chunk and offset < chunk.stop and chunk.unread > 0 else None

    def _take(self, chunk: _Download, offset: int, size: int) -> memoryview:
        if chunk.data is None:
            chunk.data = self._ahead.take(chunk, chunk.continues).result()
        part = memoryview(chunk.data)[offset - chunk.start :][:size]
        chunk.unread -= len(part)
        if chunk.unread <= 0:
            chunk.data = None
        return part


def _chunks(wanted: Iterable[Wanted], limit: int) -> Iterator[_Download]:
    """Long ranges are cut, and short ones that are wanted at about the same time are joined."""
    batch: list[_Download] = []
    room = limit
    for turn, (file, start, stop) in enumerate(wanted):
        previous = None
        for begin in range(start, stop, limit):
            size = min(stop - begin, limit)
            if size > room:
                yield from _joined(batch)
                batch, room = [], limit
            chunk = _Download(file, begin, begin + size, size, turn)
            if previous:
                previous.continues = chunk
            batch.append(previous := chunk)
            room -= size
    yield from _joined(batch)


def _joined(batch: list[_Download]) -> list[_Download]:
    joined: list[_Download] = []
    for chunk in sorted(batch, key=lambda chunk: (id(chunk.file), chunk.start)):
        last = joined[-1] if joined else None
        if last and last.file is chunk.file and chunk.start <= last.stop + _SMALL_GAP:
            last.unread += max(0, chunk.stop - max(chunk.start, last.stop))
            last.stop, last.turn = max(last.stop, chunk.stop), min(last.turn, chunk.turn)
            chunk.unread = 0
        else:
            joined.append(chunk)
    return sorted(joined, key=lambda chunk: chunk.turn)

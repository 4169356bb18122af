"""Fetches ranges of remote files before they are asked for, so that the requests overlap."""

from __future__ import annotations

import bisect
import collections
import concurrent.futures
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

_CHUNK_BYTES = 4 << 20
_AHEAD_BYTES = 20 << 20  # A client holds a reply twice over, so this costs about 50 MB.
_SMALL_GAP = 512  # A request's own headers are longer than this.
THREADS = 16


class File(Protocol):
    is_concurrent: bool
    has_costly_requests: bool

    def fetch(self, start: int, stop: int) -> bytes: ...


class Wanted(NamedTuple):
    file: File
    start: int
    stop: int


@dataclasses.dataclass(eq=False, slots=True)
class _Chunk:
    """One request. It is let go once the bytes that were wanted of it have been read."""

    file: File
    start: int
    stop: int
    unread: int
    turn: int
    continues: _Chunk | None = None  # The next piece of the same range.
    data: concurrent.futures.Future[bytes] | None = None


class Prefetcher:
    """Holds a bounded number of bytes, and more for a reader that `keeps` what it reads.

    A wrong guess at what is wanted costs only time.
    """

    def __init__(self, wanted: Iterable[Wanted], keeps: bool = False) -> None:
        ranges = dict.fromkeys(wanted)
        is_costly = any(part.file.has_costly_requests for part in ranges)
        self._chunk_bytes = _CHUNK_BYTES * (4 if is_costly else 2 if keeps else 1)
        self._ahead_bytes = _AHEAD_BYTES * (4 if is_costly or keeps else 1)
        self._waiting = collections.deque(_chunks(ranges, self._chunk_bytes))
        self._by_file: dict[File, list[_Chunk]] = {}
        for chunk in sorted(self._waiting, key=lambda chunk: chunk.start):
            self._by_file.setdefault(chunk.file, []).append(chunk)
        self._held = 0
        self._pool = concurrent.futures.ThreadPoolExecutor(THREADS, "treekit-fetch")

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

    def _find(self, file: File, offset: int) -> _Chunk | None:
        chunks = self._by_file.get(file, [])
        place = bisect.bisect_right(chunks, offset, key=lambda chunk: chunk.start)
        chunk = chunks[place - 1] if place else None
        return chunk if chunk and offset < chunk.stop and chunk.unread > 0 else None

    def _take(self, chunk: _Chunk, offset: int, size: int) -> memoryview:
        data = self._start(chunk)
        if chunk.file.is_concurrent:
            # Even past the bound, which a wrong guess may have used up.
            if chunk.continues and chunk.continues.unread > 0:
                self._start(chunk.continues)
            while self._waiting and self._held < self._ahead_bytes:
                if (ahead := self._waiting.popleft()).unread > 0 and ahead.file.is_concurrent:
                    self._start(ahead)
        part = memoryview(data.result())[offset - chunk.start :][:size]
        chunk.unread -= len(part)
        if chunk.unread <= 0:
            chunk.data = None
            self._held -= chunk.stop - chunk.start
        return part

    def _start(self, chunk: _Chunk) -> concurrent.futures.Future[bytes]:
        if chunk.data is None:
            chunk.data = self._pool.submit(chunk.file.fetch, chunk.start, chunk.stop)
            self._held += chunk.stop - chunk.start
        return chunk.data


def _chunks(wanted: Iterable[Wanted], limit: int) -> Iterator[_Chunk]:
    """Long ranges are cut, and short ones that are wanted at about the same time are joined."""
    batch: list[_Chunk] = []
    room = limit
    for turn, (file, start, stop) in enumerate(wanted):
        previous = None
        for begin in range(start, stop, limit):
            size = min(stop - begin, limit)
            if size > room:
                yield from _joined(batch)
                batch, room = [], limit
            chunk = _Chunk(file, begin, begin + size, size, turn)
            if previous:
                previous.continues = chunk
            batch.append(previous := chunk)
            room -= size
    yield from _joined(batch)


def _joined(batch: list[_Chunk]) -> list[_Chunk]:
    joined: list[_Chunk] = []
    for chunk in sorted(batch, key=lambda chunk: (id(chunk.file), chunk.start)):
        last = joined[-1] if joined else None
        if last and last.file is chunk.file and chunk.start <= last.stop + _SMALL_GAP:
            last.unread += max(0, chunk.stop - max(chunk.start, last.stop))
            last.stop, last.turn = max(last.stop, chunk.stop), min(last.turn, chunk.turn)
            chunk.unread = 0
        else:
            joined.append(chunk)
    return sorted(joined, key=lambda chunk: chunk.turn)

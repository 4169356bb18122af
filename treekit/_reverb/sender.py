"""Getting a writer's items to their table: in order, and to a queue at most once."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Iterator

from treekit._reverb.client import RETRY_SECONDS, Stream
from treekit._reverb.packing import Item, Key, confirmed_keys, keep_request
from treekit._reverb.tables import PROMPT, RemoteTable

_REQUEST_BYTES = 2**21
# A request costs as much as twenty items, so an item waits this long for company.
_LINGER_SECONDS = 0.01


class Sender:
    """Sends items in the background, and opens a new stream when one is lost.

    Items that were sent but not confirmed may or may not have arrived. A table that keeps its
    items knows them by their keys, so they are sent again. A queue may have given them to a learner
    and forgotten them, so there they are only counted.
    """

    def __init__(self, table: RemoteTable) -> None:
        self._table = table
        self._lock = lock = threading.RLock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._unsent: collections.deque[Item] = collections.deque()
        self._unconfirmed: dict[Key, Item] = {}
        self._closed = self._hurry = False
        self.pending = 0
        """The items that are on their way."""
        self.in_doubt = 0
        """The items that a lost connection cut off from a queue, and nobody was told of."""
        self.failure: Exception | None = None
        """Why no more items can be sent."""
        self._stream = table.open("InsertStream", table.timeout)
        threading.Thread(target=self._run, name="treekit.reverb", daemon=True).start()

    def send(self, item: Item) -> None:
        with self._lock:
            self._unsent.append(item)
            self.pending += 1
            if len(self._unsent) == 1:
                self._work.notify_all()

    def wait(self, pending: int, timeout: float, *, heed_doubts: bool) -> bool:
        """Whether at most `pending` items were on their way in time, or something went wrong."""
        with self._progress:
            self._hurry = bool(self._unsent)
            self._work.notify_all()
            return self._progress.wait_for(
                lambda: bool(
                    self.pending <= pending or self.failure or (heed_doubts and self.in_doubt)
                ),
                timeout if timeout < math.inf else None,
            )

    def take_doubts(self) -> int:
        """The count of items in doubt, for a caller who will tell of them."""
        with self._progress:
            count, self.in_doubt = self.in_doubt, 0
            return count

    def close(self) -> None:
        with self._work:
            self._closed = True
            self._work.notify_all()
        self._stream.close()

    def _run(self) -> None:
        try:
            while True:
                self._deliver(self._stream)
                if not self._reconnect():
                    return
        except Exception as error:
            with self._progress:
                self.failure = error
                self._progress.notify_all()
        finally:
            self._stream.close()

    def _deliver(self, stream: Stream) -> None:
        stream.send(self._requests(stream))
        try:
            for response in stream.responses():
                keys = confirmed_keys(response)
                with self._progress:
                    for key in keys:
                        del self._unconfirmed[key]
                    self.pending -= len(keys)
                    self._progress.notify_all()
        finally:
            with self._work:
                cut, self._unconfirmed = list(self._unconfirmed.values()), {}
                if self._table.is_queue:
                    self.in_doubt += len(cut)
                    self.pending -= len(cut)
                else:
                    self._unsent.extendleft(reversed(cut))
                self._work.notify_all()
                self._progress.notify_all()

    def _reconnect(self) -> bool:
        """Open a new stream, once there is something to send. False if the writer closes first."""
        with self._work:
            self._work.wait_for(lambda: self._unsent or self._closed)
        while not self._closed:
            time.sleep(RETRY_SECONDS)
            try:
                self._stream = self._table.open("InsertStream", PROMPT)
            except TimeoutError:
                continue
            return not self._closed
        return False

    def _requests(self, stream: Stream) -> Iterator[bytes]:
        """All that is waiting goes in one request, unless that would be large."""
        held: set[Key] = set()  # The chunks that the server keeps for this stream.
        while items := self._next_items(stream):
            parts: list[bytes] = []
            size = 0
            for item in items:
                for chunk in item.chunks:
                    if chunk.key in held:
                        continue
                    if size > _REQUEST_BYTES:  # A long episode's chunks go ahead of it.
                        yield b"".join(parts)
                        parts, size = [], 0
                    held.add(chunk.key)
                    parts.append(chunk.request)
                    size += len(chunk.request)
            parts += [item.request for item in items]
            # A request with items drops every chunk that it doesn't list.
            held = {chunk.key for chunk in items[-1].chunks}
            yield b"".join([*parts, keep_request(held)])

    def _next_items(self, stream: Stream) -> list[Item]:
        items: list[Item] = []
        size = 0
        with self._work:
            while not self._unsent and stream.is_open:
                self._work.wait()
            if not self._hurry:
                self._work.wait(_LINGER_SECONDS)
            if stream.is_open:
                while self._unsent and size < _REQUEST_BYTES:
                    items.append(item := self._unsent.popleft())
                    self._unconfirmed[item.key] = item
                    size += len(item.request)
                    for chunk in item.chunks:
                        size += len(chunk.request)
                self._hurry = bool(self._unsent)
        return items

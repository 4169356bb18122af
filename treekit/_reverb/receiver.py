"""Getting a batch's items from their table, across timeouts, Ctrl-C and lost connections."""

from __future__ import annotations

import itertools
import math
import threading
import time
import warnings

from treekit._core.errors import TreeError
from treekit._reverb.arguments import counted
from treekit._reverb.client import RETRY_SECONDS, no_answer
from treekit._reverb.messages import proto
from treekit._reverb.tables import PROMPT, RemoteTable, ready_items
from treekit._reverb.unpacking import Response, count_items

# A request that waits in a queue can't be withdrawn: it takes items even if its stream is gone.
# So it expires, after this long if the queue was empty,
_EMPTY_WAIT = 0.25
# and after this long if another reader was quicker.
_RACED_WAIT = 2.0


class _Inbox:
    """A stream of samples, whose thread adds to `responses` up to the end of an item."""

    def __init__(self, table: RemoteTable, responses: list[Response], timeout: float) -> None:
        self.stream, self._name = table.open("SampleStream", timeout), table.name
        self.responses = responses
        self.owed = 0
        """The items that were asked for, and haven't arrived."""
        self.unfinished, self.ended = 0, False
        self.failure: Exception | None = None
        self.last_heard = self.end_time = -math.inf
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="treekit.reverb", daemon=True).start()

    def ask(self, count: int, expiry: float | None = None) -> None:
        milliseconds = -1 if expiry is None else math.ceil(1000 * expiry)
        request = proto.SampleRequest(
            table=self._name, count=count, timeout={"milliseconds": milliseconds}
        )
        with self._changed:
            self.owed += count
            self.stream.send([request.SerializeToString()])

    def wait(self, timeout: float) -> bool:
        """Whether all that is owed arrived in time, or the stream ended."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.ended or not self.owed, timeout if timeout < math.inf else None
            )

    def _run(self) -> None:
        arrived: list[Response] = []
        try:
            for response in map(Response, self.stream.responses()):
                self.last_heard = time.monotonic()
                arrived.append(response)
                self.unfinished += len(response.infos) - response.ended
                if not self.unfinished:
                    self._hand_over(arrived, is_last=False)
                    arrived = []
        except Exception as error:
            self.failure = error
        self.end_time = time.monotonic()
        self._hand_over(arrived, is_last=True)

    def _hand_over(self, arrived: list[Response], *, is_last: bool) -> None:
        with self._changed:
            if count := count_items(arrived):
                self.responses += arrived
            self.owed, self.ended = self.owed - count, is_last
            if self.ended or not self.owed:
                self._changed.notify_all()


class ReplayReceiver:
    """For a table that keeps its items: it asks a batch ahead, and asks again after a loss."""

    def __init__(self, table: RemoteTable, size: int) -> None:
        self._table, self._size = table, size
        self._inbox: _Inbox | None = None

    def take(self) -> list[Response]:
        deadline = time.monotonic() + self._table.timeout
        while True:
            inbox = self._inbox
            if inbox is None or inbox.ended:
                inbox = self._inbox = _Inbox(self._table, [], deadline - time.monotonic())
            if not inbox.responses and not inbox.owed:
                inbox.ask(self._size)
            if inbox.wait(max(deadline - time.monotonic(), RETRY_SECONDS)) and not inbox.owed:
                responses, inbox.responses = inbox.responses, []
                inbox.ask(self._size)
                return responses
            if inbox.failure:
                raise inbox.failure
            if time.monotonic() >= deadline:
                raise self._table.too_slow("give")
            time.sleep(RETRY_SECONDS)

    def release(self, count: int) -> None:
        """The table still has them."""

    def close(self) -> None:
        if self._inbox:
            self._inbox.stream.close()


class QueueReceiver:
    """For a table that gives each item away: it asks only for what the caller is waiting for.

    When a request expires, the server drops the items that it has taken but not yet sent. So a
    request is for items that the table has, or else for one.
    """

    def __init__(self, table: RemoteTable, size: int) -> None:
        self._table, self._size = table, size
        self._inbox: _Inbox | None = None
        self._responses: list[Response] = []
        self._error: Exception | None = None

    def take(self) -> list[Response]:
        """The next batch, which is kept until `release`. If an error cut it short, that is next."""
        if self._error is None:
            try:
                self._fill()
            except (TimeoutError, TreeError) as error:
                if not self._responses:
                    raise
                self._error = error.with_traceback(None)  # That would keep the iterator alive.
        if self._responses:
            return self._responses[:]
        try:
            raise self._error  # type: ignore[misc]
        finally:
            self._error = None

    def release(self, count: int) -> None:
        del self._responses[:count]

    def close(self) -> None:
        """Own up to the items that go with a dropped iterator."""
        if inbox := self._inbox:
            inbox.wait(_EMPTY_WAIT + PROMPT)
            inbox.stream.close()
        owed = inbox.owed if inbox and not inbox.stream.timed_out else 0
        if count := count_items(self._responses) + owed:
            lost = f"{'up to ' if owed else ''}{counted(count, 'item')} of {self._table.name!r}"
            warnings.warn(f"An iterator was dropped mid-batch, losing {lost}.", RuntimeWarning, 1)

    def _fill(self) -> None:
        timeout = self._table.timeout
        deadline, lacking, seen = time.monotonic() + timeout, self._size, 0
        for attempt in itertools.count():
            self._await_answer()
            if count := count_items(self._responses[seen:]):
                deadline, lacking = time.monotonic() + timeout, lacking - count
            seen = len(self._responses)
            if not lacking:
                return
            if attempt and time.monotonic() >= deadline:
                raise self._table.too_slow("give")
            self._ask(lacking, deadline - time.monotonic())

    def _ask(self, lacking: int, timeout: float) -> None:
        if self._inbox is not None:
            self._table.refresh(timeout)
        if self._inbox is None or not self._inbox.stream.is_open:
            self._inbox = _Inbox(self._table, self._responses, timeout)
        if ready := ready_items(self._table.info):
            self._inbox.ask(min(ready, lacking), _RACED_WAIT)
        else:
            self._inbox.ask(1, max(min(timeout, _EMPTY_WAIT), 0.001))

    def _await_answer(self) -> None:
        inbox, table = self._inbox, self._table
        if inbox is None:
            return
        while not inbox.wait(table.timeout + _RACED_WAIT):
            if time.monotonic() - inbox.last_heard > table.timeout + _RACED_WAIT:
                # The request stands, and a later call collects its answer.
                raise table.too_slow(
                    "give", f" Up to {counted(inbox.owed, 'item')} may be on the way."
                )
        if not inbox.owed:
            return
        if inbox.failure or self._may_have_lost(inbox):
            consequence = f"Up to {counted(inbox.owed, 'item')} of {table.name!r} may be lost."
            error = inbox.failure or table.dropped(consequence, "Call next again to go on.")
            self._inbox = None
            raise error
        self._inbox = None

    def _may_have_lost(self, inbox: _Inbox) -> bool:
        """Whether the table may have given up items to a request that ended without them."""
        table, before, server_id = self._table, self._table.info, self._table.server_id
        was_empty = not ready_items(before)
        if inbox.unfinished:
            return True
        if inbox.stream.timed_out:
            # An expiry right behind an item means that the server was still sending.
            return not was_empty and inbox.end_time - inbox.last_heard < _RACED_WAIT / 2
        if not was_empty:
            return True
        time.sleep(2 * _EMPTY_WAIT)
        try:
            after = table.refresh(table.timeout)
        except TimeoutError:
            self._inbox = None
            raise no_answer(table.client, " Up to 1 item may be lost.") from None
        except TreeError:
            return False  # It is another server, as the next request will say.
        samples = [info.rate_limiter_info.sample_stats.completed for info in (before, after)]
        return table.server_id == server_id and samples[0] != samples[1]

"""reverb's own writer, fed with flat columns, and the rule that cuts steps into items."""

from __future__ import annotations

import bisect
import collections
import math
import time
from collections.abc import Sequence

import reverb

from treekit._core.dtypes import HostArray

# reverb queues items without limit, and floods the log once 50 are waiting. So after each burst of
# this size a writer waits until only that burst is on its way. Asking at every step is slower.
_BURST_ITEMS = 24
_BURST_BYTES = 16 * 2**20
# An episode is compressed as it grows, in chunks of at most this size.
_CHUNK_STEPS = 256
_CHUNK_BYTES = 2**20
# reverb's waits don't hear Ctrl-C, so a long one is made of short ones.
SHORT_WAIT = 0.25


class Sender:
    """Makes an item of the last `length` steps every `period` steps.

    With no `period`, only the end of an episode makes an item. With `partial`, so does the end of
    an episode whose last steps are in no item yet. `column_bytes` is in the table's order.
    """

    def __init__(
        self,
        client: reverb.Client,
        table: str,
        column_bytes: Sequence[int],
        length: int,
        period: int | None,
        *,
        partial: bool,
        squeeze: bool,
    ) -> None:
        self.table, self._length, self._period, self._partial = table, length, period, partial
        self._writer = client.trajectory_writer(length, validate_items=False)
        # reverb's Python writer spends most of a step on flattening it and on a nested history.
        # The columns are flat already, so they go to the C++ writer inside it.
        self._columns = self._writer._writer
        for position, size in enumerate(column_bytes):
            # Every full item ends where a chunk does, so it is sent at once, with no spare step.
            steps = math.gcd(length, period) if period else _episode_chunk(size, length)
            self._columns.ConfigureChunker(
                position, reverb.pybind.ConstantChunkerOptions(steps, length)
            )
        item_bytes = sum(column_bytes) * (period or length)
        self.burst = max(1, min(_BURST_ITEMS, _BURST_BYTES // (item_bytes + 1)))
        self.items_since_flush = 0
        self.steps = 0
        """The length of the episode so far."""
        self._squeeze = [squeeze] * len(column_bytes)
        self._recent: collections.deque[list[object]] = collections.deque(maxlen=length)
        self._priority = 1.0
        self._items = self._steps_in_items = self._last_item_end = self._next_item_start = 0

    def append(self, arrays: Sequence[HostArray], priority: float) -> None:
        self._recent.append(self._columns.Append(arrays))
        self._priority = priority
        self.steps += 1
        if self._period and self.steps == self._next_item_start + self._length:
            self._make_item(self._recent)
            self._next_item_start += self._period

    def end_episode(self) -> int:
        """Make any last item, and return how many of the episode's steps are in none."""
        rest = self.steps - self._next_item_start
        if self._partial and rest > 0 and self.steps > self._last_item_end:
            self._make_item(list(self._recent)[-rest:])
        left_out = self.steps - self._steps_in_items
        self.steps = self._steps_in_items = self._last_item_end = self._next_item_start = 0
        self._recent.clear()
        return left_out

    def _make_item(self, steps: Sequence[list[object]]) -> None:
        self._columns.CreateItem(self.table, self._priority, [*zip(*steps)], self._squeeze)
        self._items += 1
        self.items_since_flush += 1
        self._steps_in_items += min(len(steps), self.steps - self._last_item_end)
        self._last_item_end = self.steps

    def flush(self, pending: int, timeout: float) -> bool:
        """Whether the server confirmed all but `pending` items in time."""
        deadline = time.monotonic() + timeout
        while timeout > 0:
            try:
                # To reverb, 0 ms means for ever.
                self._writer.flush(pending, math.ceil(1000 * min(timeout, SHORT_WAIT)))
            except reverb.DeadlineExceededError:
                timeout = deadline - time.monotonic()
            else:
                self.items_since_flush = 0
                return True
        return False

    def release_episode(self) -> None:
        """Free the data of an episode that has ended and been flushed."""
        self._writer.end_episode()

    def show_unconfirmed(self) -> str:
        """What becomes of the items that are on their way, if the writer closes now."""
        # reverb has no count of them, but says at once whether there are more than a number.
        count = bisect.bisect(range(self._items), False, key=lambda n: self.flush(n, 0.001))
        return (
            f"{count} {'item is' if count == 1 else 'items are'} unconfirmed. A live server keeps "
            "those that reached it, and inserts them when the table has room, so sending them "
            "again may double them."
        )

    def close(self) -> None:
        self._writer.close()


def _episode_chunk(step_bytes: int, longest: int) -> int:
    return max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // (step_bytes + 1), longest))

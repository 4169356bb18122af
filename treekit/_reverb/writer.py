"""`Writer`: steps in the user's classes into a reverb table."""

from __future__ import annotations

import collections
import math
import time
import warnings
import weakref
from types import TracebackType
from typing import Any, Generic, Self

import reverb
from typing_extensions import TypeVar

from treekit._convert.codec import Codec
from treekit._core.errors import TreeError, tree_error
from treekit._core.nodes.structure import picker
from treekit._core.paths import show_value
from treekit._reverb.arguments import check_codec, check_count, check_timeout, encode_step
from treekit._reverb.signatures import column_order
from treekit._reverb.tables import Watch, blocked, find_table, no_answer

T = TypeVar("T", default=Any)

# reverb queues items without limit, and floods the log once 50 are waiting. So after each burst of
# this size a writer waits until only that burst is on its way. Asking at every step is slower.
_BURST_ITEMS = 24
_BURST_BYTES = 16 * 2**20
# reverb's waits don't hear Ctrl-C, so a long one is made of short ones.
_SHORT_WAIT = 0.25
_ABANDONED_WAIT = 5.0


class Writer(Generic[T]):
    """Writes steps to a table, whose signature must agree with `codec`.

    >>> import reverb
    >>> codec = tk.Codec({"reward": 0.0})
    >>> table = reverb.Table.queue("steps", 100, signature=tk.reverb.signature(codec, length=2))
    >>> server = reverb.Server([table])
    >>> with tk.reverb.Writer(server.localhost_client(), "steps", codec, length=2) as writer:
    ...     for reward in range(5):
    ...         writer.append({"reward": reward})
    ...     writer.end_episode()
    1
    >>> table.info.current_size
    2
    >>> server.stop()

    An item is one step, or `length` steps of one episode, with a new one every `period` (by
    default `length`). A call that has waited `timeout` seconds for the server raises
    `reverb.DeadlineExceededError`. Give each thread a writer of its own.
    """

    def __init__(
        self,
        client: Any,
        table: str,
        codec: Codec[T],
        length: int | None = None,
        period: int | None = None,
        timeout: float | None = None,
    ) -> None:
        check_codec(codec)
        if length is None and period is not None:
            cause = "period is given without length."
            raise tree_error(None, cause, "Pass length= for sequences, or neither for steps.")
        self._length = 1 if length is None else check_count("length", length)
        self._period = self._length if period is None else check_count("period", period)
        self._timeout = check_timeout(timeout)
        self._client, self._table, self._codec = client, table, codec

        info = find_table(client, table, self._timeout)
        positions = column_order(codec, info, () if length is None else (self._length,))
        self._in_table_order = picker(sorted(range(len(positions)), key=positions.__getitem__))
        misfiled = "This writer is closed. Items sent since then may be in the wrong columns."
        self._watch = Watch(client, info, misfiled)
        self._weighted = any(
            options.HasField("prioritized")
            for options in (info.sampler_options, info.remover_options)
        )
        step_bytes = sum(math.prod(c.wire_shape) * c.wire_dtype.itemsize for c in codec._columns)
        self._burst = max(1, min(_BURST_ITEMS, _BURST_BYTES // (step_bytes * self._period + 1)))
        self._items_in_burst = 0

        self._writer = client.trajectory_writer(self._length, validate_items=False)
        # reverb's Python writer spends most of a step on flattening it and on a nested history.
        # The columns are flat already, so they go to the C++ writer inside it.
        self._columns = self._writer._writer
        # Every item ends where a chunk does, so it is sent at once and holds no spare step.
        chunks = reverb.pybind.ConstantChunkerOptions(
            max_chunk_length=math.gcd(self._length, self._period), num_keep_alive_refs=self._length
        )
        for position in positions:
            self._columns.ConfigureChunker(position, chunks)
        self._squeeze = [length is None] * len(positions)
        self._recent: collections.deque[Any] = collections.deque(maxlen=self._length)
        self._steps = 0
        self._steps_in_items = 0
        self._left_out = 0
        self._stalled = self._closed = False
        self._finalizer = weakref.finalize(self, _abandon, self._writer, table, self._timeout)

    def append(self, step: T, priority: float = 1.0) -> None:
        """Add one step. An item gets the priority of the step that completes it.

        The step's arrays are copied. If this raises, no part of the step was taken.
        """
        arrays = encode_step(self._codec, step)
        if type(priority) is not float or not 0 <= priority < math.inf:
            priority = self._checked_priority(priority)
        # Waiting comes first, so that a step can be tried again after a timeout.
        if self._items_in_burst >= self._burst or self._closed:
            self._wait(self._burst, " This step wasn't taken; earlier items are on their way.")
        self._recent.append(self._columns.Append(self._in_table_order(arrays)))
        self._steps += 1
        beyond = self._steps - self._length
        if beyond >= 0 and beyond % self._period == 0:
            self._columns.CreateItem(self._table, priority, [*zip(*self._recent)], self._squeeze)
            self._items_in_burst += 1
            self._steps_in_items += min(self._length, self._period) if beyond else self._length

    def end_episode(self) -> int:
        """Flush, and begin a new episode. Returns how many of the old one's steps are in no item.

        After a timeout the episode has ended all the same, and the next call has its count.
        """
        self._left_out += self._steps - self._steps_in_items
        self._steps = self._steps_in_items = 0
        self.flush()
        self._writer.end_episode()
        left_out, self._left_out = self._left_out, 0
        return left_out

    def flush(self) -> None:
        """Wait until the table has every complete item. The episode goes on."""
        self._wait(0, " Items that it lacks are still on their way.")

    def close(self) -> None:
        """Flush and disconnect, as leaving the `with` block does."""
        if not self._closed:
            try:
                self._wait(0, " The writer is closed, and items that the table lacks are lost.")
                self._watch.check()
            finally:
                self._disconnect()

    def _disconnect(self) -> None:
        if not self._closed:
            self._closed = True
            self._finalizer.detach()
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._stalled and error is not None:
            # The caller has had the whole wait already.
            self._timeout = min(self._timeout, _SHORT_WAIT)
        try:
            self.close()
        except (reverb.ReverbError, RuntimeError, TreeError) as failure:
            if error is None:
                raise
            error.add_note(f"Flushing the reverb writer then failed. {failure}")

    def _wait(self, pending: int, consequence: str) -> None:
        """Wait until at most `pending` items are on their way."""
        if self._closed:
            raise tree_error(None, "This writer is closed.", "Make a new one.")
        self._stalled = True
        try:
            if not _flushed(self._writer, pending, self._timeout):
                info = self._watch.check()
                if info is None:
                    raise no_answer(self._client, consequence)
                raise blocked(info, "take", self._timeout, consequence, "Sample from it")
            self._watch.check_if_due()
        except RuntimeError:
            # The server refuses items that don't fit its signature, or name no table.
            self._watch.check()
            raise
        finally:
            if self._watch.changed:
                self._disconnect()
        self._stalled = False
        self._items_in_burst = 0

    def _checked_priority(self, priority: Any) -> float:
        is_scalar = hasattr(priority, "__float__") and not getattr(priority, "shape", ())
        number = float(priority) if is_scalar else math.nan
        if math.isnan(number) or (self._weighted and not 0 <= number < math.inf):
            wanted = "a finite number of 0 or more" if self._weighted else "one number, not NaN"
            raise tree_error(None, f"priority is {show_value(priority)}.", f"Pass {wanted}.")
        return number


def _flushed(writer: Any, pending: int, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while timeout > 0:
        try:
            # To reverb, 0 ms means for ever.
            writer.flush(pending, math.ceil(1000 * min(timeout, _SHORT_WAIT)))
        except reverb.DeadlineExceededError:
            timeout = deadline - time.monotonic()
        else:
            return True
    return False


def _abandon(writer: Any, table: str, timeout: float) -> None:
    """Close a writer that its owner never did. reverb alone would drop its items unsaid."""
    try:
        if not _flushed(writer, 0, min(timeout, _ABANDONED_WAIT)):
            message = f"A Writer was never closed, and items on their way to {table!r} are lost."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        writer.close()

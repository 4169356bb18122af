"""`Writer`: steps in the user's classes into a reverb table."""

from __future__ import annotations

import collections
import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, SupportsFloat

import numpy as np
from typing_extensions import TypeVar

from treekit._convert.codec import Codec
from treekit._core.errors import TreeError, check_argument, tree_error
from treekit._core.nodes.structure import picker
from treekit._reverb.arguments import (
    Length,
    check_count,
    check_priority,
    check_timeout,
    checked_wire,
    counted,
    encode_step,
    item_axes,
)
from treekit._reverb.client import TableInfo
from treekit._reverb.packing import Chunk, Item, Packer
from treekit._reverb.sender import Sender
from treekit._reverb.signatures import match_table
from treekit._reverb.tables import RemoteTable

T = TypeVar("T", default=Any)

_LONGEST_EPISODE = 100_000
_MOST_STEPS = 2**31 - 1  # reverb counts an item's steps in 32 bits.
_CHUNK_STEPS, _CHUNK_BYTES = 1024, 2**20
# How far a writer may run ahead of its table.
_FEWEST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 48, 512, 32 * 2**20
_ABANDONED_WAIT, _LAST_WAIT = 5.0, 0.25


class Writer(Generic[T]):
    """Writes steps in your own classes to a reverb table.

    `client` is a `Client` or a `reverb.Client`. The table must agree with `codec`, `length` and
    `partial`. An item is:

    - one step, by default;
    - `length` steps of one episode, with a new item every `period` steps (by default `length`).
      One more item ends at the episode's last step. With `partial=True` that item is shorter,
      instead of starting earlier;
    - a whole episode, with `length="episode"`. It may have up to `max_length` steps, by default
      100,000.

    An episode shorter than `length`, or unfinished when a writer of whole episodes closes, is a
    `TreeError` that counts its steps. `drop_remainder=True` drops those, and each episode's tail.

    A call that has waited `timeout` seconds for the server raises a `TimeoutError`. Threads may
    share a writer, but it has one episode at a time, so give each actor its own.
    """

    __module__ = "treekit.reverb"

    def __init__(
        self,
        client: object,
        table: str,
        codec: Codec[T],
        length: Length = None,
        period: int | None = None,
        timeout: float | None = None,
        partial: bool = False,
        max_length: int | None = None,
        *,
        drop_remainder: bool = False,
    ) -> None:
        self._wire = checked_wire(codec)
        axes = item_axes(length, partial)
        longest, period = _longest_and_period(length, period, max_length)
        check_argument("drop_remainder", drop_remainder, bool, "True or False")
        if drop_remainder and partial:
            cause = "partial=True writes an episode's tail, and drop_remainder=True drops it."
            raise tree_error(None, cause, "Pass one of them.")
        self._max_length = longest if period is None else math.inf

        self._table = RemoteTable(client, table, check_timeout(timeout))
        positions, _ = match_table(self._wire, table, self._table.info.signature, axes)
        self._in_table_order = picker(sorted(range(len(positions)), key=positions.__getitem__))
        packer = Packer(table, self._in_table_order(self._wire.columns), squeeze=not axes)
        self._ahead = _items_ahead(self._table.info, packer.step_bytes * min(period or 1, longest))
        self._sender = Sender(self._table)
        self._cutter = _Cutter(packer, self._sender.send, longest, period, partial, drop_remainder)
        self._left_out, self._lock = 0, threading.RLock()
        self._stalled = self._closed = False
        abandon = functools.partial(_abandon, self._cutter, self._sender, self._table)
        self._finalizer = self._table.when_dropped(self, abandon)

    def append(self, step: T, priority: SupportsFloat = 1.0) -> None:
        """Add one step. An item gets the priority of its last step.

        The step's arrays are copied. If this raises, no part of the step was taken.
        """
        arrays = self._in_table_order(encode_step(self._wire, step))
        priority = check_priority(priority, self._is_weighted)
        with self._lock:
            self._make_room(1)
            self._cutter.add([array.tobytes() for array in arrays], priority)

    def extend(self, rollout: T, priorities: Any = None) -> None:
        """Add steps that are stacked along a leading axis, as `scan` and `vmap` give them.

        `priorities` has a number for each step, or one for all. The episode goes on, as after
        `append`. If this raises, none of the steps was taken.
        """
        arrays, leading = self._wire.encode(rollout)
        if len(leading) != 1:
            cause = f"The rollout has the leading axes {leading}, not one axis of steps."
            remedy = "Extend by one environment's steps at a time, or reshape the axes into one."
            raise tree_error(None, cause, remedy if leading else "Use append for one step.")
        given = np.asarray(1.0 if priorities is None else priorities)
        if given.shape not in ((), leading):
            cause = f"priorities has the shape {given.shape}, for {counted(leading[0], 'step')}."
            raise tree_error(None, cause, "Pass a number for each step, or one for all.")
        each = np.broadcast_to(given, leading).tolist()
        checked = [check_priority(priority, self._is_weighted) for priority in each]
        # With an axis of one, each step of a column is an array, which keeps a NaN's bits.
        steps = zip(*[array[:, None] for array in self._in_table_order(arrays)])
        with self._lock:
            self._make_room(len(checked))
            for step, priority in zip(steps, checked):
                self._cutter.add([array.tobytes() for array in step], priority)

    def end_episode(self) -> int:
        """Write the episode's last item, flush, and begin a new episode.

        Returns how many of its steps `drop_remainder`, or a `period` above `length`, left out.
        The episode has ended even if this raises, and the next call then includes its count.
        """
        with self._lock:
            self._check_open()
            self._left_out += self._cutter.end_episode()
            self.flush()
            left_out, self._left_out = self._left_out, 0
        return left_out

    def flush(self) -> None:
        """Wait until the table has every complete item. The episode goes on."""
        self._wait(0, " Items that it lacks are still on their way.")

    def close(self) -> None:
        """Write the last item, flush and disconnect, as leaving the `with` block does.

        With `length="episode"`, an episode that hasn't ended is not written.
        """
        errors: list[Exception] = []
        with self._lock:
            if self._closed:
                return
            self._table.check_process()
            try:
                for finish in (self._cutter.close, lambda: self._wait(0, None)):
                    try:
                        finish()
                    except (TreeError, TimeoutError) as error:
                        errors.append(error)
            finally:
                self._disconnect()
        if errors:
            for earlier in errors[:-1]:
                errors[-1].add_note(str(earlier))
            raise errors.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._stalled and error is not None:
            # The caller has had the whole wait already.
            self._table.timeout = min(self._table.timeout, _LAST_WAIT)
        try:
            self.close()
        except (TreeError, TimeoutError) as failure:
            if error is None:
                raise
            for note in (str(failure), *getattr(failure, "__notes__", ())):
                error.add_note(f"Closing the reverb writer then failed. {note}")

    def __reduce__(self) -> NoReturn:
        cause = "A writer holds a connection and unsent steps, so it can't be pickled or copied."
        raise tree_error(None, cause, "Pass the client and the codec, and make a writer there.")

    def _is_weighted(self) -> bool:
        return self._table.info.is_weighted

    def _make_room(self, steps: int) -> None:
        """Waiting comes before any step is taken, so that a call can be repeated after an error."""
        self._check_open()
        sender = self._sender
        if sender.pending >= self._ahead or sender.in_doubt or sender.failure:
            what = "This step" if steps == 1 else "This rollout"
            self._wait(self._ahead - 1, f" {what} wasn't taken; earlier items are on their way.")
        if self._cutter.steps + steps > self._max_length:
            raise tree_error(
                None,
                f"This episode has {self._cutter.steps:,} steps already, and {steps:,} more would "
                f"pass the writer's max_length of {self._max_length:,}. None was taken.",
                "Call end_episode() after each episode's last step. For longer episodes, raise "
                "max_length=, or cut them up with a number as length= and partial=True.",
            )

    def _wait(self, pending: int, consequence: str | None) -> None:
        """Wait until at most `pending` items are on their way. Closing gives no `consequence`."""
        self._check_open()
        sender, table, is_closing = self._sender, self._table, consequence is None
        self._stalled = True
        in_time = sender.wait(pending, table.timeout, heed_doubts=not is_closing)
        in_doubt = sender.take_doubts()
        if consequence is None or sender.failure:
            consequence = f" The writer is closed, and {_unconfirmed(in_doubt + sender.pending)}"
        if sender.failure:
            self._disconnect()
            raise TreeError(f"{sender.failure}\n{consequence.strip()}") from sender.failure
        if in_doubt and (in_time or not is_closing):
            goes_on = "The writer goes on with the items after them. This call took no step."
            cause = f"On the way to {table.name!r}, {_unconfirmed(in_doubt)}"
            raise table.dropped(cause, "The writer is closed." if is_closing else goes_on)
        if not in_time:
            raise table.too_slow("take", consequence)
        self._stalled = False

    def _check_open(self) -> None:
        self._table.check_process()
        if self._closed:
            raise tree_error(None, "This writer is closed.", "Make a new one.")

    def _disconnect(self) -> None:
        self._closed = True
        self._finalizer.detach()
        self._sender.close()


class _Cutter:
    """Cuts steps into items of `length`, one every `period`. With no `period`, into episodes.

    A chunk ends wherever an item begins or ends. So items share the chunks in which they overlap,
    and a sample carries no spare step.
    """

    def __init__(
        self,
        packer: Packer,
        send: Callable[[Item], None],
        length: int,
        period: int | None,
        partial: bool,
        drop_remainder: bool,
    ) -> None:
        self._packer, self._send, self._length, self._period = packer, send, length, period
        self._partial, self._drop_remainder = partial, drop_remainder
        self._chunk_steps = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // (packer.step_bytes + 1)))
        self._begin_episode()

    def _begin_episode(self) -> None:
        self.steps = self._in_items = self._last_end = self._next_start = self._in_chunks = 0
        self._episode, self._priority = self._packer.new_key(), 1.0
        self._loose: list[Sequence[bytes]] = []
        self._chunks: collections.deque[Chunk] = collections.deque()

    def add(self, step: Sequence[bytes], priority: float) -> None:
        if self._length == self._period == 1:
            chunk = self._packer.chunk([step], self._episode, self.steps)
            self.steps = self._in_items = self._last_end = self.steps + 1
            self._send(self._packer.item([chunk], 0, priority))
            return
        self._loose.append(step)
        self._priority = priority
        self.steps += 1
        if self._period and self.steps == self._next_start + self._length:
            self._write_last(self._length)
            self._next_start += self._period
        elif len(self._loose) == self._chunk_steps or not self.steps % (self._period or math.inf):
            self._seal()

    def end_episode(self) -> int:
        """Write any last item, and return how many of the episode's steps are in none."""
        steps, rest = self.steps, self.steps - self._next_start
        try:
            if steps == self._last_end or (self._drop_remainder and self._period):
                pass
            elif self._partial or not self._period:
                if rest > 0:
                    self._write_last(rest)
            elif steps >= self._length:
                self._write_last(self._length)
            else:
                raise tree_error(
                    None,
                    f"An episode of {counted(steps, 'step')} is shorter than "
                    f"length={self._length}, so it is in no item, and is not written.",
                    "To keep such episodes, pass partial=True to the table and the writer. To drop "
                    "them, pass drop_remainder=True.",
                )
            return steps - self._in_items
        finally:
            self._begin_episode()

    def close(self) -> None:
        if self._period:
            self.end_episode()
        elif self.steps and not self._drop_remainder:
            # A learner would take it for a whole episode, and compute wrong returns.
            raise tree_error(
                None,
                f"The writer closed {counted(self.steps, 'step')} into an episode, which is not "
                "written.",
                "To keep an episode, call end_episode() after its last step. To drop an "
                "unfinished one, pass drop_remainder=True.",
            )

    def _seal(self) -> None:
        """Make a chunk of the loose steps, and drop those that no later item can reach."""
        loose, self._loose = self._loose, []
        self._chunks.append(self._packer.chunk(loose, self._episode, self.steps - len(loose)))
        self._in_chunks += len(loose)
        self._keep_last(self._length)

    def _keep_last(self, steps: int) -> None:
        while self._in_chunks - self._chunks[0].steps >= steps:
            self._in_chunks -= self._chunks.popleft().steps

    def _write_last(self, steps: int) -> None:
        if self._loose:
            self._seal()
        if steps < self._length:
            self._keep_last(steps)
        self._send(self._packer.item([*self._chunks], self._in_chunks - steps, self._priority))
        self._in_items += min(steps, self.steps - self._last_end)
        self._last_end = self.steps


def _longest_and_period(
    length: Length, period: int | None, max_length: int | None
) -> tuple[int, int | None]:
    """The most steps in an item, and the steps from one item to the next: None for episodes."""
    if length is None and period is not None:
        cause = "period is given without length."
        raise tree_error(None, cause, "Pass length= for sequences, or neither for steps.")
    if length == "episode":
        if period is not None:
            cause = 'period is given with length="episode", where each episode is one item.'
            raise tree_error(None, cause, "Drop period=, or pass a number of steps as length=.")
        longest = _LONGEST_EPISODE if max_length is None else max_length
        return check_count("max_length", longest, _MOST_STEPS), None
    if max_length is not None:
        cause = f"max_length is given with length={length}, but it limits only whole episodes."
        raise tree_error(None, cause, 'Drop max_length=, or pass length="episode".')
    longest = 1 if length is None else check_count("length", length, _MOST_STEPS)
    return longest, longest if period is None else check_count("period", period)


def _items_ahead(info: TableInfo, item_bytes: int) -> int:
    """Many items in a request are cheaper, but a tight rate limiter should hold an actor back."""
    limiter = info.rate_limiter_info
    slack = (limiter.max_diff - limiter.min_diff) / limiter.samples_per_insert
    return int(min(max(_FEWEST_AHEAD, slack), _MOST_AHEAD, 2 + _BYTES_AHEAD // (item_bytes + 1)))


def _unconfirmed(count: int) -> str:
    return (
        f"{counted(count, 'item')} {'is' if count == 1 else 'are'} unconfirmed. A live server "
        "keeps those that reached it, and inserts them when the table has room, so sending them "
        "again may double them."
    )


def _abandon(cutter: _Cutter, sender: Sender, table: RemoteTable) -> None:
    """Close a writer that its owner never did. Nobody is there to catch an error."""
    losses = []
    try:
        cutter.close()
    except TreeError as error:
        losses.append(str(error))
    patience = min(table.timeout, _ABANDONED_WAIT)  # for the next item, as a learner may be slow
    while (left := sender.pending) and not sender.failure:
        if not sender.wait(left - 1, patience, heed_doubts=False):
            break
    sender.close()
    if count := sender.pending + sender.in_doubt:
        losses.append(f"On the way to {table.name!r}, {_unconfirmed(count)}")
    if losses:
        warnings.warn(f"A Writer was never closed. {' '.join(losses)}", RuntimeWarning, 1)

"""`Writer`: steps in the user's classes into a reverb table."""

from __future__ import annotations

import math
import warnings
import weakref
from types import TracebackType
from typing import Any, Generic, Self, SupportsFloat

import reverb
from typing_extensions import TypeVar

from treekit._convert.codec import Codec
from treekit._core.errors import LossWarning, TreeError, tree_error, warn
from treekit._core.nodes.structure import picker
from treekit._core.paths import show_value
from treekit._reverb.arguments import check_count, check_timeout, checked_wire, encode_step
from treekit._reverb.items import Length, item_axes
from treekit._reverb.sender import SHORT_WAIT, Sender
from treekit._reverb.signatures import match_table
from treekit._reverb.tables import Watch, blocked, find_table, no_answer

T = TypeVar("T", default=Any)

_LONGEST_EPISODE = 100_000
_MOST_STEPS = 2**31 - 1  # reverb counts an item's steps in 32 bits.
_ABANDONED_WAIT = 5.0


class Writer(Generic[T]):
    """Writes steps in your own classes to a reverb table.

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

    The table's signature must agree with `codec`, `length` and `partial`. An item is:

    - one step, by default;
    - `length` steps of one episode, with a new item every `period` steps (by default `length`).
      With `partial=True`, the episode's last steps are written too, as one shorter item;
    - a whole episode, with `length="episode"`. It may have up to `max_length` steps, by default
      100,000.

    A call that has waited `timeout` seconds for the server raises `reverb.DeadlineExceededError`.
    Give each thread a writer of its own.
    """

    def __init__(
        self,
        client: reverb.Client,
        table: str,
        codec: Codec[T],
        length: Length = None,
        period: int | None = None,
        timeout: float | None = None,
        partial: bool = False,
        max_length: int | None = None,
    ) -> None:
        self._wire = checked_wire(codec)
        axes = item_axes(length, partial)
        longest, period = _longest_and_period(length, period, max_length)
        self._episodes = period is None
        self._max_length = longest if self._episodes else math.inf
        self._client, self._timeout = client, check_timeout(timeout)

        info = find_table(client, table, self._timeout)
        positions, _ = match_table(self._wire.columns, info, axes)
        self._in_table_order = picker(sorted(range(len(positions)), key=positions.__getitem__))
        misfiled = "This writer is closed. Items sent since then may be in the wrong columns."
        self._watch = Watch(client, info, misfiled)
        self._weighted = any(
            options.HasField("prioritized")
            for options in (info.sampler_options, info.remover_options)
        )
        sizes = [math.prod(c.wire_shape) * c.wire_dtype.itemsize for c in self._wire.columns]
        self._sender = Sender(
            client,
            table,
            self._in_table_order(sizes),
            longest,
            period,
            partial=partial or self._episodes,
            squeeze=not axes,
        )
        self._left_out = 0
        self._stalled = self._closed = False
        self._finalizer = weakref.finalize(
            self, _abandon, self._sender, self._episodes, self._timeout
        )

    def append(self, step: T, priority: SupportsFloat = 1.0) -> None:
        """Add one step. An item gets the priority of its last step.

        The step's arrays are copied. If this raises, no part of the step was taken.
        """
        arrays = encode_step(self._wire, step)
        if type(priority) is not float or not 0 <= priority < math.inf:
            priority = self._checked_priority(priority)
        sender = self._sender
        # Waiting comes first, so that a step can be tried again after a timeout.
        if sender.items_since_flush >= sender.burst or self._closed:
            self._wait(sender.burst, " This step wasn't taken; earlier items are on their way.")
        if sender.steps >= self._max_length:
            raise tree_error(
                None,
                f"This episode has {sender.steps:,} steps already, which is the writer's "
                "max_length. This step wasn't taken.",
                "Call end_episode() after each episode's last step. For longer episodes, raise "
                "max_length=, or cut them up with a number as length= and partial=True.",
            )
        sender.append(self._in_table_order(arrays), priority)

    def end_episode(self) -> int:
        """Write the episode's last item, if it has one, flush, and begin a new episode.

        Returns how many of the old episode's steps are in no item. After a timeout the episode
        has ended all the same, and the next call includes its count.
        """
        if not self._closed:
            self._left_out += self._sender.end_episode()
        self.flush()
        self._sender.release_episode()
        left_out, self._left_out = self._left_out, 0
        return left_out

    def flush(self) -> None:
        """Wait until the table has every complete item. The episode goes on."""
        self._wait(0, " Items that it lacks are still on their way.")

    def close(self) -> None:
        """Flush and disconnect, as leaving the `with` block does.

        With `partial=True`, this writes the short last item. With `length="episode"`, an episode
        that hasn't ended is not written, and you get a `LossWarning`.
        """
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._stalled and error is not None:
            # The caller has had the whole wait already.
            self._timeout = min(self._timeout, SHORT_WAIT)
        try:
            self._close(error)
        except (reverb.ReverbError, RuntimeError, TreeError) as failure:
            if error is None:
                raise
            error.add_note(f"Flushing the reverb writer then failed. {failure}")

    def _close(self, error: BaseException | None) -> None:
        """`error` is on its way to the caller, and a warning must not take its place."""
        if self._closed:
            return
        unfinished = ""
        try:
            unfinished = _finish(self._sender, self._episodes)
            self._wait(0, None)
            self._watch.check()
        except BaseException as failure:
            error = error or failure
            raise
        finally:
            self._disconnect()
            if unfinished and error is not None:
                error.add_note(unfinished)
        if unfinished and error is None:
            warn(LossWarning(unfinished))

    def _disconnect(self) -> None:
        if not self._closed:
            self._closed = True
            self._finalizer.detach()
            self._sender.close()

    def _wait(self, pending: int, consequence: str | None) -> None:
        """Wait until at most `pending` items are on their way. Closing gives no `consequence`."""
        if self._closed:
            raise tree_error(None, "This writer is closed.", "Make a new one.")
        self._stalled = True
        try:
            if not self._sender.flush(pending, self._timeout):
                info = self._watch.check()
                if consequence is None:
                    consequence = f" The writer is closed, and {self._sender.show_unconfirmed()}"
                if info is None:
                    raise no_answer(self._client, consequence)
                raise blocked(info, "take", self._timeout, consequence)
            self._watch.check_if_due()
        except RuntimeError:
            # The server refuses items that don't fit its signature, or name no table.
            self._watch.check()
            raise
        finally:
            if self._watch.changed:
                self._disconnect()
        self._stalled = False

    def _checked_priority(self, priority: SupportsFloat) -> float:
        is_scalar = hasattr(priority, "__float__") and not getattr(priority, "shape", ())
        number = float(priority) if is_scalar else math.nan
        if math.isnan(number) or (self._weighted and not 0 <= number < math.inf):
            wanted = "a finite number of 0 or more" if self._weighted else "one number, not NaN"
            raise tree_error(None, f"priority is {show_value(priority)}.", f"Pass {wanted}.")
        return number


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


def _finish(sender: Sender, episodes: bool) -> str:
    """Make a closing writer's last item. Returns what to tell the user, if anything."""
    if not episodes:
        sender.end_episode()
    elif sender.steps:
        # A learner would take it for a whole episode, and compute wrong returns.
        steps = "1 step" if sender.steps == 1 else f"{sender.steps:,} steps"
        return (
            f"The writer closed {steps} into an episode, which is not written to "
            f"{sender.table!r}. To keep an episode, call end_episode() after its last step."
        )
    return ""


def _abandon(sender: Sender, episodes: bool, timeout: float) -> None:
    """Close a writer that its owner never did. reverb alone would drop its items unsaid."""
    try:
        losses = _finish(sender, episodes)
        if not sender.flush(0, min(timeout, _ABANDONED_WAIT)):
            losses += f" On the way to {sender.table!r}, {sender.show_unconfirmed()}"
        if losses:
            message = f"A Writer was never closed. {losses.strip()}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    finally:
        sender.close()

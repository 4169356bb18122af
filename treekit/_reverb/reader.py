"""`batches`: samples from a reverb table, in the user's classes."""

from __future__ import annotations

import functools
import math
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import reverb
import tensorflow as tf
from reverb.reverb_types import TableInfo

from treekit._convert.codec import Codec, Wire
from treekit._core.dtypes import HostArray
from treekit._core.errors import TreeError, tree_error
from treekit._core.nodes.structure import picker
from treekit._reverb.arguments import check_count, check_timeout, checked_wire
from treekit._reverb.episodes import pack_items, warn_of_wide_leaves
from treekit._reverb.items import varying
from treekit._reverb.signatures import match_table
from treekit._reverb.stream import Piece, Stream, count_items
from treekit._reverb.tables import RECHECK_SECONDS, Watch, blocked, find_table, no_answer, would

T = TypeVar("T")

# reverb hands over an unfinished batch only when its own wait ends, and loses it with the server.
# So a queue is read in waits this long, and the pieces are kept here.
_PAUSE = 0.25


def batches(
    client: reverb.Client,
    table: str,
    codec: Codec[T],
    batch_size: int = 256,
    timeout: float | None = None,
) -> Iterator[reverb.ReplaySample]:
    """An endless iterator of `reverb.ReplaySample`s, whose `data` is in your own classes.

    >>> import reverb
    >>> codec = tk.Codec({"reward": 0.0})
    >>> table = reverb.Table.queue("steps", 100, signature=tk.reverb.signature(codec))
    >>> server = reverb.Server([table])
    >>> client = server.localhost_client()
    >>> with tk.reverb.Writer(client, "steps", codec) as writer:
    ...     for reward in range(3):
    ...         writer.append({"reward": reward})
    >>> next(tk.reverb.batches(client, "steps", codec, batch_size=3)).data
    {'reward': array([0., 1., 2.], dtype=float32)}
    >>> server.stop()

    Each leaf is a NumPy array with a leading batch axis. If the table's signature was made with
    `length="episode"` or `partial=True`, each leaf is a `Ragged` with a row for each item.
    `info.key` has 64 bits, so keep it out of `jit`.

    After `timeout` seconds, `next` raises `reverb.DeadlineExceededError`, and may be called again.
    Where sampling uses items up, as in a queue, none is fetched ahead, and those taken before a
    timeout come first, as a short batch. After Ctrl-C the iterator keeps what it took for the next
    call, and warns if it is dropped instead.
    """
    wire = checked_wire(codec)
    size = check_count("batch_size", batch_size)
    return _Batches(client, table, wire, size, check_timeout(timeout))


class _Batches(Iterator[reverb.ReplaySample]):
    """Not a generator, which would end without a word if asked again after an error."""

    def __init__(
        self, client: reverb.Client, table: str, wire: Wire, size: int, timeout: float
    ) -> None:
        info = find_table(client, table, timeout)
        positions, axes = match_table(wire.columns, info)
        self._table, self._wire, self._size = table, wire, size
        self._in_codec_order = picker(positions)
        self._varying = varying(axes)
        if self._varying:
            warn_of_wide_leaves(wire.columns)
        self._taker = _Taker(client, info, size, timeout, self._varying is not None)
        weakref.finalize(self, self._taker.abandon)

    def __next__(self) -> reverb.ReplaySample:
        pieces = self._taker.take()
        try:
            return self._join(pieces)
        except Exception:
            pieces.clear()  # They would fail again. Only Ctrl-C keeps them.
            raise

    def _join(self, pieces: list[Piece]) -> reverb.ReplaySample:
        infos, parts = zip(*pieces)
        if self._varying:
            items = [[array[0] for array in self._in_codec_order(part)] for part in parts]
            if any(len(set(map(len, item))) > 1 for item in items):
                raise _uneven(self._table)
            longest = self._varying.longest
            data = pack_items(self._wire, items, longest and longest * self._size)
        else:
            if len({tuple(array.shape[1:] for array in part) for part in parts}) > 1:
                raise _uneven(self._table)
            data = self._wire.decode(self._in_codec_order([*map(_concatenate, zip(*parts))]))
        sample = reverb.ReplaySample(reverb.SampleInfo(*map(_concatenate, zip(*infos))), data)
        pieces.clear()
        return sample


def _concatenate(arrays: tuple[HostArray, ...]) -> HostArray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _Taker:
    """Gathers a batch's items across timeouts, Ctrl-C and restarts of the server."""

    def __init__(
        self,
        client: reverb.Client,
        table: TableInfo,
        size: int,
        timeout: float,
        ragged: bool,
    ) -> None:
        self._client, self._table, self._size, self._timeout = client, table.name, size, timeout
        self._uses_up = table.max_times_sampled > 0
        self._watch = Watch(client, table, "This iterator gives no more batches.")
        self._pause = timeout / math.ceil(timeout / _PAUSE) if timeout < math.inf else _PAUSE
        self._connect = functools.partial(
            Stream, client.server_address, table, size, self._pause, ragged
        )
        self._stream = self._connect()
        self._pieces: list[Piece] = []
        self._failure: Exception | None = None
        self._interrupted = False

    def take(self) -> list[Piece]:
        """The next batch, which the caller clears. If an error cut it short, that comes next."""
        if self._failure is not None:
            if self._pieces:
                return self._pieces
            try:
                raise self._failure
            finally:
                self._failure = None
        self._interrupted = False
        try:
            self._fill()
        except KeyboardInterrupt:
            self._interrupted = True
            raise
        except (reverb.DeadlineExceededError, TreeError) as error:
            if not self._pieces:
                raise
            # A copy, since the traceback would keep the iterator alive.
            self._failure = type(error)(*error.args)
        return self._pieces

    def _fill(self) -> None:
        deadline = time.monotonic() + self._timeout
        while lacking := self._size - count_items(self._pieces):
            size = 2 ** (lacking.bit_length() - 1) if self._pieces else lacking
            resumed = self._stream.pending
            count = self._fetch(size)
            if count is None or count == lacking:
                continue
            if count:
                has_waited = not resumed and count < size
                deadline = time.monotonic() + self._timeout - self._pause * has_waited
            if not resumed and time.monotonic() >= deadline:
                raise self._too_slow(self._watch.check())

    def _fetch(self, size: int) -> int | None:
        """Add up to `size` items, and return how many. None asks for another try."""
        self._watch.check_if_due()
        if self._watch.restarted and not (self._uses_up and self._stream.pending):
            self._reconnect()
        stream = self._stream
        stream.request(size)
        if not self._wait():
            self._reconnect()
            return None
        try:
            # The wait may have outlasted the server.
            self._watch.check() if stream.error else self._watch.check_if_due()
        except TreeError:
            stream.clear()
            raise
        pieces, error = stream.pieces, stream.error
        if self._uses_up or error is None:
            self._pieces += pieces
        stream.clear()
        if error is None:
            return count_items(pieces)
        if self._watch.restarted:
            return None
        if isinstance(error, tf.errors.InvalidArgumentError):
            raise _uneven(self._table) from error
        if isinstance(error, _BROKEN_CONNECTION):
            raise no_answer(self._client) from error
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame, and the cycle would hold the iterator.

    def _wait(self) -> bool:
        """Wait for the fetch to end. False if it never will, as it waits on a stopped server.

        That happens with a server in this process, whose table reverb reads directly.
        """
        deadline = time.monotonic() + self._timeout
        was_ignored = False
        while not self._stream.wait(min(deadline - time.monotonic(), RECHECK_SECONDS)):
            info = self._watch.check()
            restarted = self._watch.restarted
            # Giving up a queue's fetch would drop what it took, so make sure that it is stuck.
            ignored = restarted and info is not None and would(info, "give")
            if (restarted and not self._uses_up) or (ignored and was_ignored):
                return False
            was_ignored = ignored
            if ignored:
                deadline = time.monotonic() + max(self._timeout, RECHECK_SECONDS)
            elif time.monotonic() >= deadline and not self._stream.wait(0):
                if info is None or restarted or not self._uses_up:
                    raise self._too_slow(info)
                deadline = time.monotonic() + self._timeout  # Items are trickling in.
        return True

    def _reconnect(self) -> None:
        old, self._stream = self._stream, self._connect()
        self._watch.restarted = False
        old.close()
        if self._uses_up and old.pending:
            self._pieces += old.pieces if old.wait(4 * _PAUSE) else []
            message = (
                f"The server stopped during a fetch from {self._table!r}, which may have lost "
                "less than one batch of items. Reading goes on from the new server."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _too_slow(self, info: TableInfo | None) -> reverb.DeadlineExceededError:
        if info is None:
            return no_answer(self._client)
        return blocked(info, "give", self._timeout)

    def abandon(self) -> None:
        """Close a dropped iterator's stream, and own up to the items that go with it."""
        stream = self._stream
        busy = self._uses_up and stream.pending and not stream.wait(4 * _PAUSE)
        count = count_items(self._pieces + stream.pieces)
        stream.close()
        # After a timeout instead, the caller has heard already that the server doesn't answer.
        if self._uses_up and (count or (busy and self._interrupted)):
            lost = f"{count}{' or more' if busy else ''} items taken from {self._table!r}"
            message = f"An iterator was dropped mid-batch, losing {lost}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


_BROKEN_CONNECTION = (tf.errors.CancelledError, tf.errors.UnavailableError, tf.errors.InternalError)


def _uneven(table: str) -> TreeError:
    return tree_error(
        None,
        f"The items of the table {table!r} differ from its signature, or in length, so they make "
        "no batch.",
        "Write items of one shape, or read them with batch_size=1. For items of any length, make "
        'the signature with treekit.reverb.signature(codec, length="episode").',
    )

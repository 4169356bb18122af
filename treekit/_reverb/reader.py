"""`batches`: samples from a reverb table, in the user's classes."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
import tree

from treekit._convert.codec import Codec
from treekit._core.errors import TreeError, tree_error
from treekit._core.nodes.structure import picker
from treekit._reverb.arguments import check_codec, check_count, check_timeout
from treekit._reverb.signatures import column_order, columns_by_name
from treekit._reverb.stream import Stream
from treekit._reverb.tables import Watch, blocked, find_table, no_answer

# reverb hands over an unfinished batch only when its own wait ends, and loses it with the server.
# So a queue is read in waits this long, and the parts are kept here.
_SHORT_WAIT = 0.25


def batches(
    client: Any, table: str, codec: Codec[Any], batch_size: int = 256, timeout: float | None = None
) -> Iterator[Any]:
    """An endless iterator of `reverb.ReplaySample`s, whose `data` is in the codec's classes.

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

    After `timeout` seconds, `next` raises `reverb.DeadlineExceededError`, and may be called again.
    Where sampling uses items up, as in a queue, none is fetched ahead, and those taken before a
    timeout come first, as a short batch. After Ctrl-C the iterator keeps what it took for the next
    call, and warns if it is dropped instead. `info.key` has 64 bits: keep it out of `jit`.
    """
    check_codec(codec)
    size = check_count("batch_size", batch_size)
    return _Batches(client, table, codec, size, check_timeout(timeout))


class _Batches(Iterator[Any]):
    """Not a generator, which would end without a word if asked again after an error."""

    def __init__(
        self, client: Any, table: str, codec: Codec[Any], size: int, timeout: float
    ) -> None:
        self._client, self._codec, self._size, self._timeout = client, codec, size, timeout
        self._info = find_table(client, table, timeout)
        self._in_codec_order = picker(column_order(codec, self._info, None))
        self._uses_up = self._info.max_times_sampled > 0
        self._watch = Watch(client, self._info, "This iterator gives no more batches.")
        waits = math.ceil(timeout / _SHORT_WAIT) if timeout < math.inf else None
        self._short_wait = timeout / waits if waits else _SHORT_WAIT
        self._parts: list[Any] = []
        self._failure: Exception | None = None
        # A dataset's size is fixed, so the rest of a batch is asked for in powers of two.
        rests = [2**n for n in range((size - 1).bit_length())] if self._uses_up else []
        self._stream = Stream(self._dataset, [size, *rests])
        weakref.finalize(self, _abandon, self._stream, self._parts, table, self._uses_up)

    def _dataset(self, size: int) -> Any:
        specs = tuple(columns_by_name(self._info.signature).values())
        # A queue's items must all reach the caller, so each fetch asks for exactly its own.
        dataset = reverb.TrajectoryDataset(
            self._client.server_address,
            self._info.name,
            dtypes=tuple(spec.dtype for spec in specs),
            shapes=tuple(spec.shape for spec in specs),
            max_in_flight_samples_per_worker=size * (1 if self._uses_up else 2),
            num_workers_per_iterator=1,
            rate_limiter_timeout_ms=math.ceil(1000 * self._short_wait) if self._uses_up else -1,
            max_samples=size if self._uses_up else -1,
        ).batch(size)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        return (dataset.repeat() if self._uses_up else dataset.prefetch(1)).with_options(options)

    def __next__(self) -> Any:
        info, columns = self._gather() if self._uses_up else self._fetch(self._size)
        return reverb.ReplaySample(info, self._codec._decode_columns(self._in_codec_order(columns)))

    def _gather(self) -> Any:
        """A queue's next batch. If an error cuts it short, the next call raises that."""
        if self._failure is not None:
            try:
                raise self._failure
            finally:
                self._failure = None
        try:
            self._fill()
        except (reverb.DeadlineExceededError, TreeError) as error:
            if not self._parts:
                raise
            # A copy, since the traceback would keep this iterator alive.
            self._failure = type(error)(*error.args)
        try:
            if len(self._parts) == 1:
                return self._parts[0]
            return tree.map_structure(lambda *parts: np.concatenate(parts), *self._parts)
        except ValueError as error:
            raise self._uneven() from error
        finally:
            self._parts.clear()

    def _fill(self) -> None:
        deadline = time.monotonic() + self._timeout
        while lacking := self._size - _count(self._parts):
            size = 2 ** (lacking.bit_length() - 1) if self._parts else lacking
            resumed = self._stream.pending
            part = self._fetch(size)
            if part is not None:
                self._parts.append(part)
                has_waited = not resumed and _count([part]) < size
                deadline = time.monotonic() + self._timeout - self._short_wait * has_waited
            if not resumed and time.monotonic() >= deadline:
                raise self._too_slow(self._watch.check())

    def _fetch(self, size: int) -> Any:
        """Up to `size` items; None if a queue had none during a short wait."""
        self._watch.check_if_due()
        while not self._stream.wait(size, self._timeout):
            info = self._watch.check()
            if info is None or not self._uses_up:
                raise self._too_slow(info)
        try:
            part = self._stream.take()
        except tf.errors.OpError as error:
            if self._uses_up and isinstance(error, tf.errors.OutOfRangeError):
                return None
            self._watch.check()
            if isinstance(error, (tf.errors.CancelledError, tf.errors.UnavailableError)):
                raise no_answer(self._client) from error
            if isinstance(error, tf.errors.InvalidArgumentError):
                raise self._uneven() from error
            raise
        # The wait may have outlasted the server. Ctrl-C during the check must not drop the part.
        self._parts.append(part)
        try:
            self._watch.check_if_due()
        except TreeError:
            self._parts.pop()
            raise
        return self._parts.pop()

    def _uneven(self) -> Exception:
        return tree_error(
            None,
            f"The items of the table {self._info.name!r} differ from its signature, or in "
            "length, so they make no batch.",
            "Write items of one shape, or read sequences of any length with batch_size=1.",
        )

    def _too_slow(self, info: Any) -> Exception:
        if info is None:
            return no_answer(self._client)
        return blocked(info, "give", self._timeout, "", "Write to it")


def _count(parts: list[Any]) -> int:
    return sum(len(info.key) for info, _ in parts)


def _abandon(stream: Stream, parts: list[Any], table: str, uses_up: bool) -> None:
    """Close a dropped iterator's stream, and own up to the items that go with it."""
    interrupted = stream.interrupted
    if uses_up and stream.pending and stream.wait(1, 4 * _SHORT_WAIT):
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            parts.append(stream.take())
    stream.close()
    # After a timeout instead, the caller has heard already that the server doesn't answer.
    if uses_up and (parts or (interrupted and stream.pending)):
        count = f"{_count(parts)}{' or more' if stream.pending else ''}"
        message = f"An iterator was dropped mid-batch, losing {count} items taken from {table!r}."
        warnings.warn(message, RuntimeWarning, stacklevel=1)

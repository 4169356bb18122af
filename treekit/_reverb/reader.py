"""`batches`: samples from a reverb table, in the user's classes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any

import reverb
import tensorflow as tf

from treekit._convert.codec import Codec
from treekit._core.errors import tree_error
from treekit._core.structure import picker
from treekit._reverb.arguments import check_codec, check_count, check_timeout
from treekit._reverb.signatures import column_order, columns_by_name
from treekit._reverb.stream import Stream
from treekit._reverb.tables import blocked, find_table, no_answer, probe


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
    timeout come first, as a short batch. `info.key` has 64 bits: keep it out of `jit`.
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
        self._ran_dry = False
        self._stream = Stream(self._dataset)
        weakref.finalize(self, self._stream.close)

    def _dataset(self) -> Any:
        specs = tuple(columns_by_name(self._info.signature).values())
        # Such a table's items must all reach the caller, so each batch asks for exactly its own,
        # and reverb itself ends the wait: only then does it hand over an unfinished batch.
        ends_wait = self._uses_up and self._timeout < math.inf
        dataset = reverb.TrajectoryDataset(
            self._client.server_address,
            self._info.name,
            dtypes=tuple(spec.dtype for spec in specs),
            shapes=tuple(spec.shape for spec in specs),
            max_in_flight_samples_per_worker=self._size * (1 if self._uses_up else 2),
            num_workers_per_iterator=1,
            rate_limiter_timeout_ms=math.ceil(1000 * self._timeout) if ends_wait else -1,
            max_samples=self._size if self._uses_up else -1,
        ).batch(self._size)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        return (dataset.repeat() if self._uses_up else dataset.prefetch(1)).with_options(options)

    def __next__(self) -> Any:
        if self._ran_dry:
            self._ran_dry = False
            raise self._too_slow(probe(self._client, self._info.name))
        while not self._stream.wait(self._timeout):
            info = probe(self._client, self._info.name)
            if info is None or not self._uses_up:
                raise self._too_slow(info)
        try:
            info, columns = self._stream.take()
        except tf.errors.OutOfRangeError:
            raise self._too_slow(probe(self._client, self._info.name)) from None
        except (tf.errors.CancelledError, tf.errors.UnavailableError) as error:
            raise no_answer(self._client) from error
        except tf.errors.InvalidArgumentError as error:
            raise tree_error(
                None,
                f"The items of the table {self._info.name!r} differ from its signature, or in "
                "length, so they make no batch.",
                "Write items of one shape, or read sequences of any length with batch_size=1.",
            ) from error
        self._ran_dry = len(info.key) < self._size
        return reverb.ReplaySample(info, self._codec._decode_columns(self._in_codec_order(columns)))

    def _too_slow(self, info: Any) -> Exception:
        if info is None:
            return no_answer(self._client)
        return blocked(info, "give", self._timeout, "", "Write to it")

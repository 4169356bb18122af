"""`batches`: samples from a reverb table, in the user's classes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from treekit._convert.codec import Codec, Column, Wire
from treekit._core.dtypes import Array, HostArray, PyTree, canonical
from treekit._core.errors import tree_error
from treekit._core.nodes.structure import picker
from treekit._reverb.arguments import check_count, check_timeout, checked_wire, counted, varying
from treekit._reverb.client import Client
from treekit._reverb.receiver import QueueReceiver, ReplayReceiver
from treekit._reverb.signatures import match_table
from treekit._reverb.tables import RemoteTable
from treekit._reverb.unpacking import MisfitError, Response, SampleInfo, count_items, unpack
from treekit.ragged import Ragged

T = TypeVar("T")

_SMALLEST_CAPACITY = 16


class ReplaySample(NamedTuple, Generic[T]):
    info: SampleInfo
    data: T


def batches(
    client: object,
    table: str,
    codec: Codec[T],
    batch_size: int = 256,
    timeout: float | None = None,
) -> Iterator[ReplaySample[T]]:
    """An endless iterator of samples, each with an `info`, and with `data` in your own classes.

    `client` is a `Client`, or a `reverb.Client`, with which each is a `reverb.ReplaySample`.

    Each leaf is a NumPy array with a leading batch axis. If the table was made with
    `length="episode"` or `partial=True`, each leaf is a `Ragged` with a row for each item.
    `info` has each item's `key`, `probability`, `table_size`, `priority` and `times_sampled`.

    After `timeout` seconds, `next` raises a `TimeoutError`, and may be called again. Where
    sampling uses items up, as in a queue, none is fetched ahead, and those taken before an error
    come first, as a short batch. After Ctrl-C the iterator keeps what it took for the next call.
    """
    wire = checked_wire(codec)
    size = check_count("batch_size", batch_size, 2**31 - 1)
    remote = RemoteTable(client, table, check_timeout(timeout))
    return _Batches(remote, wire, size, is_native=not isinstance(client, Client))


class _Batches(Iterator[Any]):
    """Not a generator, which would end without a word if asked again after an error."""

    def __init__(self, table: RemoteTable, wire: Wire, size: int, *, is_native: bool) -> None:
        positions, self._axes = match_table(wire, table.name, table.info.signature)
        self._table, self._wire, self._size, self._is_native = table, wire, size, is_native
        self._columns = [column for _, column in sorted(zip(positions, wire.columns))]
        self._in_codec_order = picker(positions)
        self._varying = varying(self._axes)
        self._receiver = (QueueReceiver if table.is_queue else ReplayReceiver)(table, size)
        self._lock = threading.Lock()
        table.when_dropped(self, self._receiver.close)

    def __next__(self) -> Any:
        self._table.check_process()
        with self._lock:
            responses = self._receiver.take()
            try:
                sample = self._decode(responses)
            except Exception:  # They would fail again. Only Ctrl-C keeps them.
                self._receiver.release(len(responses))
                raise
            self._receiver.release(len(responses))
        return sample

    def _decode(self, responses: Sequence[Response]) -> Any:
        try:
            info, lengths, columns = unpack(responses, self._columns, self._capacity)
            arrays = self._in_codec_order(columns)
            data = self._ragged(arrays, lengths) if self._varying else self._dense(arrays, lengths)
        except MisfitError:
            items = counted(count_items(responses), "item")
            used_up = f" The queue gave up {items}." if self._table.is_queue else ""
            raise tree_error(
                None,
                f"The items of the table {self._table.name!r} differ from its signature, or in "
                f"length, so they make no batch.{used_up}",
                "Write items of one shape, or read them with batch_size=1. For items of any "
                'length, make the table with length="episode".',
            ) from None
        if self._is_native:
            reverb = sys.modules["reverb"]
            return reverb.ReplaySample(reverb.SampleInfo(*info), data)
        return ReplaySample(info, data)

    def _dense(self, arrays: Sequence[HostArray], lengths: list[int]) -> PyTree:
        length = (self._axes[0] or lengths[0]) if self._axes else 1
        if set(lengths) != {length}:
            raise MisfitError
        if self._axes:
            arrays = [array.reshape(len(lengths), lengths[0], *array.shape[1:]) for array in arrays]
        return self._wire.decode(arrays)

    def _ragged(self, arrays: Sequence[HostArray], lengths: list[int]) -> PyTree:
        # Every field shares these offsets, which are checked once.
        rows = Ragged(np.zeros(len(arrays[0]), np.bool_), np.cumsum([0, *lengths], dtype=np.int32))

        def as_ragged(column: Column, values: Array) -> object:
            if canonical(column.dtype) == column.dtype:
                return rows.with_values(jax.device_put(values))
            # `with_values` would narrow these.
            return jax.tree.map(lambda leaf: values if leaf.dtype == np.bool_ else leaf, rows)

        return self._wire.decode(arrays, as_ragged)

    def _capacity(self, steps: int) -> int:
        """Each capacity of a `Ragged` costs the learner a compilation, so there are few of them."""
        if not self._varying:
            return steps
        if self._varying.longest and steps <= self._varying.longest * self._size:
            return self._varying.longest * self._size
        return max(_SMALLEST_CAPACITY, 1 << (steps - 1).bit_length())

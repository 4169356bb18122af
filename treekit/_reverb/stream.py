"""Items from a table, fetched so that the wait for them can be given up and resumed."""

from __future__ import annotations

import atexit
import math
import queue
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import reverb
import tensorflow as tf
import tree
from reverb.reverb_types import TableInfo

from treekit._core.dtypes import HostArray
from treekit._reverb.signatures import columns_by_name

_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


class Piece(NamedTuple):
    """Some items, stacked along the first axis of each array."""

    info: reverb.SampleInfo
    columns: Sequence[HostArray]


def count_items(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.info.key) for piece in pieces)


class Stream:
    """Fetches items on request, in a thread of its own.

    reverb retries a dead server for ever, deaf to its own timeout and to Ctrl-C. Closing a
    session is the one public way to cancel that. A session also leaves the GPUs to JAX.

    Where sampling uses items up, a fetch takes no more than it is asked for, and ends early after
    `pause` seconds without an item. With `ragged`, each item is a piece of its own.
    """

    def __init__(
        self,
        address: str,
        table: TableInfo,
        size: int,
        pause: float,
        ragged: bool,
    ) -> None:
        self._address, self._table, self._pause, self._ragged = address, table, pause, ragged
        self._specs = tuple(columns_by_name(table.signature).values())
        self._uses_up = table.max_times_sampled > 0
        # A dataset's size is fixed, so the rest of a batch is asked for in powers of two.
        rests = [2**n for n in range((size - 1).bit_length())] if self._uses_up else []
        with tf.Graph().as_default() as graph:
            make_iterator = tf.compat.v1.data.make_initializable_iterator
            iterators = {n: make_iterator(self._dataset(n)) for n in (size, *rests)}
            elements = {n: iterator.get_next() for n, iterator in iterators.items()}
        self._restart = {n: iterator.initializer for n, iterator in iterators.items()}
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._next = {n: self._session.make_callable(element) for n, element in elements.items()}

        self.pieces: list[Piece] = []
        """What the last fetch got, even if it then failed."""
        self.error: Exception | None = None
        self.pending = False
        """Whether a fetch has been asked for, and its outcome not yet cleared."""
        self._requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="treekit.reverb", daemon=True)
        self._thread.start()
        _streams.add(self)

    def request(self, size: int) -> None:
        """Begin to fetch `size` items, unless an earlier fetch is pending."""
        if not self.pending:
            self._done.clear()
            self.pending = True
            self._requests.put(size)

    def wait(self, timeout: float) -> bool:
        """Whether the pending fetch ended in time."""
        return self._done.wait(timeout)

    def clear(self) -> None:
        self.pieces, self.error, self.pending = [], None, False

    def close(self) -> None:
        self._requests.put(0)
        self._session.close()

    def _dataset(self, size: int) -> tf.data.Dataset:
        dataset = reverb.TrajectoryDataset(
            self._address,
            self._table.name,
            dtypes=tuple(spec.dtype for spec in self._specs),
            shapes=tuple(spec.shape for spec in self._specs),
            max_in_flight_samples_per_worker=size * (1 if self._uses_up else 2),
            num_workers_per_iterator=1,
            rate_limiter_timeout_ms=math.ceil(1000 * self._pause) if self._uses_up else -1,
            max_samples=size if self._uses_up else -1,
        ).batch(1 if self._ragged else size)
        if self._uses_up:
            # Each repeat takes up to `size` more items, so an empty piece shows where to stop.
            empty = tree.map_structure(lambda spec: tf.zeros(0, spec.dtype), dataset.element_spec)
            dataset = dataset.concatenate(tf.data.Dataset.from_tensors(empty)).repeat()
        else:
            dataset = dataset.prefetch(size if self._ragged else 1)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        return dataset.with_options(options)

    def _serve(self) -> None:
        running: set[int] = set()
        while size := self._requests.get():
            try:
                if size not in running:
                    self._session.run(self._restart[size])
                    running.add(size)
                self._fetch(size)
            except Exception as error:
                running.discard(size)
                self.error = error
            self._done.set()

    def _fetch(self, size: int) -> None:
        count = 0
        while self._uses_up or count < size:
            piece = Piece(*self._next[size]())
            if not len(piece.info.key):
                return
            count += len(piece.info.key)
            self.pieces.append(piece)


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from TensorFlow while Python shuts down aborts the process."""
    streams = list(_streams)
    for stream in streams:
        stream.close()
    for stream in streams:
        stream._thread.join(5)

"""A TensorFlow dataset, read so that the wait for an element can be given up and resumed."""

from __future__ import annotations

import atexit
import math
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


class Stream:
    """Fetches one element at a time, on request, in a thread of its own.

    reverb retries a dead server for ever, deaf to its own timeout and to Ctrl-C. Closing a
    session is the one public way to cancel that. A session also leaves the GPUs to JAX.
    """

    def __init__(self, make_dataset: Callable[[int], Any], sizes: Iterable[int]) -> None:
        """`make_dataset` makes a dataset of batches for each of `sizes`."""
        with tf.Graph().as_default() as graph:
            make_iterator = tf.compat.v1.data.make_initializable_iterator
            iterators = {size: make_iterator(make_dataset(size)) for size in sizes}
            elements = {size: iterator.get_next() for size, iterator in iterators.items()}
        self._restart = {size: iterator.initializer for size, iterator in iterators.items()}
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._fetch = {size: self._session.make_callable(e) for size, e in elements.items()}
        self._requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requested = False
        self.interrupted = False
        """Whether Ctrl-C ended the last wait."""
        self._result: Any = None
        self._thread = threading.Thread(target=self._serve, name="treekit.reverb", daemon=True)
        self._thread.start()
        _streams.add(self)

    @property
    def pending(self) -> bool:
        """Whether a wait was given up, and its element is still to be taken."""
        return self._requested

    def wait(self, size: int, timeout: float) -> bool:
        """Whether the next element came in time. If not, it is on its way, at the same `size`."""
        if not self._requested:
            self._requested = True
            self._requests.put(size)
        self.interrupted = True
        try:
            self._result = self._results.get(timeout=timeout if timeout < math.inf else None)
        except queue.Empty:
            self.interrupted = False
            return False
        self._requested = self.interrupted = False
        return True

    def take(self) -> Any:
        """The element that `wait` got. After an error, the dataset starts again."""
        result, self._result = self._result, None
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result  # Its traceback holds this frame, and the cycle would hold the stream.
        return result

    def close(self) -> None:
        self._requests.put(0)
        self._session.close()

    def _serve(self) -> None:
        running: set[int] = set()
        while size := self._requests.get():
            try:
                if size not in running:
                    self._session.run(self._restart[size])
                    running.add(size)
                self._results.put(self._fetch[size]())
            except Exception as error:
                running.discard(size)
                self._results.put(error)


@atexit.register
def _stop_all() -> None:
    """A thread that comes back from TensorFlow while Python shuts down aborts the process."""
    streams = list(_streams)
    for stream in streams:
        stream.close()
    for stream in streams:
        stream._thread.join(5)

"""Reads the arrays of one Orbax pytree, or windows of them, a few at a time.

Orbax says where each array is, and TensorStore decodes it. Nothing here waits in an event loop:
when one read fails, those still running would report to a loop that has closed.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from treekit._core.dtypes import DType
from treekit.checkpoint.formats.orbax.library import release_buffers, ts
from treekit.checkpoint.model import lazy as _lazy
from treekit.checkpoint.model.lazy import Array, Lazy, Need, Window
from treekit.checkpoint.storage.limits import check_shape, reading
from treekit.checkpoint.storage.url import Location

Store = Any  # An open TensorStore.
Spec = dict[str, Any]  # TensorStore's description of one.

_AHEAD_BYTES = 32 << 20
_MOST_AHEAD_BYTES = 2 << 30
_AHEAD_COUNT = 64


class Running(Protocol):
    def result(self) -> object: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A window of a stored array."""

    name: str
    store: Store
    window: Window

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self.window)

    @property
    def dtype(self) -> DType:
        return np.dtype(str(self.store.dtype.name))

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def copy(store: Store, window: Window, out: Array) -> Running:
    """Start to decode a window straight into `out`."""
    into = ts.array(out.view(store.dtype.numpy_dtype), copy=False, write=True)
    running: Running = into.write(store[window].translate_to[0] if window else store)
    return running


def _allocate(part: Part) -> Array:
    """NumPy asks for huge pages from 4 MB on, and in a virtual machine those can stall a decode."""
    if part.nbytes < 4 << 20:
        return _lazy.allocate(part.shape, part.dtype)
    return np.ndarray(part.shape, part.dtype, mmap.mmap(-1, part.nbytes, access=mmap.ACCESS_COPY))


class _Stored(Lazy):
    def __init__(self, arrays: Arrays, part: Part) -> None:
        super().__init__(part.shape, part.dtype)
        self._arrays, self._part = arrays, part

    @property
    def needs(self) -> tuple[Need, ...]:
        return (Need(self._arrays, self._part),)

    def read(self) -> Array:
        return self._arrays.read(self._part)

    def narrow(self, window: Window) -> Lazy:
        inner = _lazy.within(self._part.window, window)
        return _Stored(self._arrays, dataclasses.replace(self._part, window=inner))


class Arrays:
    """`start` begins to read a part. `check` raises if the folder has been saved again."""

    def __init__(
        self, path: Location, start: Callable[[Part, Array], Running], check: Callable[[], None]
    ) -> None:
        self._path, self._start, self._check = path, start, check
        self._lock = threading.Lock()
        self._expected: collections.OrderedDict[Part, None] = collections.OrderedDict()
        self._started: dict[Part, tuple[Array, Running]] = {}
        self._room, self._untrimmed = _AHEAD_BYTES, 0

    def lazy(self, name: str, store: Store) -> Lazy:
        shape = check_shape(list(store.shape), np.dtype(store.dtype.name), name)
        return _Stored(self, Part(name, store, tuple(slice(0, size) for size in shape)))

    @contextlib.contextmanager
    def expecting(self, requests: Sequence[Part], keeps: bool) -> Iterator[None]:
        with self._lock:
            self._expected.update(dict.fromkeys(requests))
            self._room = _AHEAD_BYTES
            if keeps:
                # A chunk is decoded by one thread, and Orbax makes a whole array one chunk. So
                # the largest starts first, and there is room for several to run beside it.
                largest = max(requests, key=lambda part: part.nbytes)
                self._expected.move_to_end(largest, last=False)
                quarter = sum(part.nbytes for part in requests) // 4
                self._room += largest.nbytes + min(quarter, _MOST_AHEAD_BYTES)
        try:
            yield
        finally:
            with self._lock:
                for part in requests:
                    self._expected.pop(part, None)
                    self._started.pop(part, None)

    def _begin(self, part: Part) -> tuple[Array, Running]:
        out = _allocate(part)
        return out, self._start(part, out)

    def read(self, part: Part) -> Array:
        with reading(self._path):
            try:
                with self._lock:
                    self._expected.pop(part, None)
                    is_started = part in self._started
                    out, running = self._started.pop(part) if is_started else self._begin(part)
                    self._read_ahead()
                self._release(out.nbytes)  # While this thread would only wait.
                running.result()
            finally:  # Without OCDBT, a new save's chunks have the same names as the old one's.
                self._check()
        return out

    def _release(self, nbytes: int) -> None:
        self._untrimmed += nbytes
        if self._untrimmed >= 2 * self._room or not (self._expected or self._started):
            release_buffers(self._untrimmed)
            self._untrimmed = 0

    def _read_ahead(self) -> None:
        free = self._room - sum(part.nbytes for part in self._started)
        while self._expected and len(self._started) < _AHEAD_COUNT:
            part = next(iter(self._expected))
            if part.nbytes > free:
                break
            del self._expected[part]
            self._started[part], free = self._begin(part), free - part.nbytes

"""Reads the arrays of one Orbax pytree, or windows of them, a few at a time.

Orbax says where each array is, and TensorStore decodes it. Nothing here waits in an event loop:
when one read fails, those still running would report to a loop that has closed.
"""

from __future__ import annotations

import contextlib
import mmap
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.formats.orbax.library import release_buffers, ts
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.lazy import Array, Lazy, Window
from treekit.checkpoint.storage.limits import check_shape, reading
from treekit.checkpoint.storage.prefetch import ReadAhead, ReadRequest
from treekit.checkpoint.storage.url import Location

Store = Any  # An open TensorStore.
Running = Any  # A future, of TensorStore's or of Python's.
Spec = dict[str, Any]  # TensorStore's description of one.
Check = Callable[[], None]  # It raises if the folder has been saved again.

_AHEAD_BYTES = 32 << 20
_MOST_AHEAD_BYTES = 2 << 30


class ArrayWindow(Lazy):
    """A window of a stored array."""

    def __init__(self, arrays: Arrays, name: str, store: Store, window: Window) -> None:
        super().__init__(lazy.lengths(window), np.dtype(store.dtype.name))
        self._arrays, self.name, self.store, self.index = arrays, name, store, window

    @property
    def needs(self) -> tuple[ReadRequest, ...]:
        return (ReadRequest(self._arrays, self),)

    def read(self) -> Array:
        return self._arrays.read(self)

    def narrow(self, window: Window) -> Lazy:
        return ArrayWindow(self._arrays, self.name, self.store, lazy.within(self.index, window))


def zarr_spec(is_zarr3: bool, has_every_chunk: bool) -> Spec:
    """But for where the array is. Old versions of Orbax leave out a chunk of zeros."""
    return {
        "driver": "zarr3" if is_zarr3 else "zarr",
        "fill_missing_data_reads": not has_every_chunk,
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
    }


def open_on_disk(folder: pathlib.Path, specs: Mapping[str, Spec]) -> dict[str, Store]:
    files: Spec = {"driver": "file", "path": f"{folder.resolve()}/"}
    if (folder / layout.MANIFEST).exists():
        files = {"driver": "ocdbt", "base": files, "path": "", "cache_pool": "cache_pool#index"}
    context = ts.Context(
        {"cache_pool#index": {"total_bytes_limit": 10**8}, "file_io_concurrency": {"limit": 128}}
    )
    opening = {
        name: ts.open(spec | {"kvstore": files | {"path": files["path"] + name}}, context=context)
        for name, spec in specs.items()
    }
    return {name: future.result() for name, future in opening.items()}


def copy(store: Store, window: Window, out: Array) -> Running:
    """Start to decode a window straight into `out`."""
    into = ts.array(out.view(store.dtype.numpy_dtype), copy=False, write=True)
    return into.write(store[window].translate_to[0] if window else store)


def _allocate(part: ArrayWindow) -> Array:
    """NumPy asks for huge pages from 4 MB on, and in a virtual machine those can stall a decode."""
    if part.nbytes < 4 << 20:
        return lazy.allocate(part.shape, part.dtype)
    return np.ndarray(part.shape, part.dtype, mmap.mmap(-1, part.nbytes, access=mmap.ACCESS_COPY))


class Arrays:
    """`start` begins to read a part into an array."""

    def __init__(
        self, path: Location, start: Callable[[ArrayWindow, Array], Running], check: Check
    ) -> None:
        def begin(part: ArrayWindow) -> tuple[Array, Running]:
            out = _allocate(part)
            return out, start(part, out)

        self._path, self._check, self._ahead, self._untrimmed = path, check, ReadAhead(begin), 0

    def lazy(self, name: str, store: Store) -> Lazy:
        shape = check_shape(list(store.shape), np.dtype(store.dtype.name), name)
        return ArrayWindow(self, name, store, tuple(slice(0, size) for size in shape))

    @contextlib.contextmanager
    def expecting(self, requests: Sequence[ArrayWindow], keeps: bool) -> Iterator[None]:
        budget = _AHEAD_BYTES
        if keeps:
            # A chunk is decoded by one thread, and Orbax makes a whole array one chunk. So the
            # largest starts first, and there is room for several to run beside it.
            largest = max(requests, key=lambda part: part.nbytes)
            quarter = sum(part.nbytes for part in requests) // 4
            requests = [largest, *requests]
            budget += largest.nbytes + min(quarter, _MOST_AHEAD_BYTES)
        self._ahead.expect(requests, budget)
        try:
            yield
        finally:
            self._ahead.forget(requests)

    def read(self, part: ArrayWindow) -> Array:
        with reading(self._path):
            try:
                out, running = self._ahead.take(part)
                self._untrimmed += out.nbytes
                if self._untrimmed >= 2 * self._ahead.budget or self._ahead.is_idle:
                    release_buffers(self._untrimmed)  # While this thread would only wait.
                    self._untrimmed = 0
                running.result()
            finally:  # Without OCDBT, a new save's chunks have the same names as the old one's.
                self._check()
        return out

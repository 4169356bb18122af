"""Lazy arrays made from others. A window of one reads only the part of its input that it needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from treekit._core.dtypes import dtype_kind
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.lazy import Array, Lazy, Shape, Window


class _Transposed(Lazy):
    """It has methods for closures, since a rule may transpose every tensor of a large model."""

    __slots__ = ("_data", "_order")

    def __init__(self, data: Lazy, order: Sequence[int]) -> None:
        self._data, self._order, self.dtype, self.needs = data, order, data.dtype, data.needs
        self.shape = tuple(map(data.shape.__getitem__, order))

    def read(self) -> Array:
        result = lazy.allocate(self.shape, self.dtype)
        result[...] = self._data.read().transpose(self._order)
        return result

    def blocks(self) -> Iterator[Array]:
        return lazy.slabs(self._data.read().transpose(self._order))

    def narrow(self, window: Window) -> Lazy:
        inner = [window[self._order.index(axis)] for axis in range(len(window))]
        return _Transposed(self._data.window(inner), self._order)


def transposed(data: Lazy, order: Sequence[int]) -> Lazy:
    return data if list(order) == sorted(order) else _Transposed(data, order)


def reshaped(data: Lazy, shape: Shape) -> Lazy:
    if shape == data.shape:
        return data

    def narrow(window: Window) -> Lazy:
        # Within each run of axes that the reshape mixes, read one unbroken stretch.
        inner: list[slice] = []
        outer: list[slice] = []
        lengths, stretches = [], []
        for old, new in _mixed_axes(data.shape, shape):
            wanted, start, stop = _unbroken(shape[new], *_ends(shape[new], window[new]))
            read, first, last = _unbroken(data.shape[old], start, stop - 1)
            inner, outer = inner + read, outer + wanted
            lengths.append(last - first)
            stretches.append(slice(start - first, stop - first))
        part = data.window(inner)
        if part.size == math.prod(lazy.lengths(window)):
            return reshaped(part, lazy.lengths(window))
        within = tuple(slice(w.start - o.start, w.stop - o.start) for w, o in zip(window, outer))

        def get() -> Array:
            return (
                part.read().reshape(lengths)[tuple(stretches)].reshape(lazy.lengths(outer))[within]
            )

        return lazy.borrowed(lazy.lengths(window), data.dtype, get, needs=part.needs)

    return Lazy(
        shape, data.dtype, lambda: data.read().reshape(shape), data.blocks, narrow, data.needs
    )


def _mixed_axes(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of the two shapes' axes that have as many elements as each other."""
    old_ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    new_ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    old_start = new_start = 0
    for size in sorted(old_ends.keys() & new_ends):
        yield slice(old_start, old_ends[size]), slice(new_start, new_ends[size])
        old_start, new_start = old_ends[size], new_ends[size]


def _ends(shape: Shape, window: Sequence[slice]) -> tuple[int, int]:
    """The flat positions of a window's first and last elements."""
    first = last = 0
    for size, part in zip(shape, window):
        first, last = first * size + part.start, last * size + part.stop - 1
    return first, last


def _unbroken(shape: Shape, first: int, last: int) -> tuple[list[slice], int, int]:
    """The least window that holds two flat positions and has no gaps, and its flat bounds."""
    window, stride = [], math.prod(shape)
    for size in shape:
        is_whole = first // stride != last // stride
        stride //= size
        low, high = first // stride % size, last // stride % size
        window.append(slice(0, size) if is_whole else slice(low, high + 1))
    start, end = _ends(shape, window)
    return window, start, end + 1


def taken(data: Lazy, picks: Sequence[range]) -> Lazy:
    """The positions in `picks`, which has a range for each axis. None of them is empty."""
    part = data.window([slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in picks])
    if all(pick.step == 1 for pick in picks):
        return part
    steps = tuple(slice(None, None, pick.step) for pick in picks)
    return lazy.borrowed(
        tuple(map(len, picks)),
        data.dtype,
        lambda: part.read()[steps],
        lambda window: taken(data, [pick[cut] for pick, cut in zip(picks, window)]),
        part.needs,
    )


def padded(data: Lazy, shape: Shape, fill: Array | None) -> Lazy:
    """Without a `fill`, each axis in turn grows by its mean."""
    if shape == data.shape:
        return data

    def read() -> Array:
        result = lazy.allocate(shape, data.dtype)
        known = [slice(0, size) for size in data.shape]
        result[tuple(known)] = data.read()
        for axis, size in enumerate(data.shape):
            if size < shape[axis]:
                added = (*known[:axis], slice(size, None), *known[axis + 1 :])
                result[added] = _mean(result[tuple(known)], axis) if fill is None else fill
                known[axis] = slice(None)
        return result

    def narrow(window: Window) -> Lazy:
        wanted = [
            slice(0, new) if fill is None and part.stop > old else part  # A mean needs its axis.
            for part, old, new in zip(window, data.shape, shape)
        ]
        grown = padded(data.window(wanted), lazy.lengths(wanted), fill)
        within = tuple(slice(w.start - g.start, w.stop - g.start) for w, g in zip(window, wanted))
        if grown.shape == lazy.lengths(window):
            return grown
        return lazy.borrowed(
            lazy.lengths(window), data.dtype, lambda: grown.read()[within], needs=grown.needs
        )

    return Lazy(shape, data.dtype, read, lambda: lazy.slabs(read()), narrow, data.needs)


def _mean(array: Array, axis: int) -> Array:
    wide = np.complex128 if dtype_kind(array.dtype) == "complex" else np.float64
    with np.errstate(invalid="ignore"):  # Infinities of both signs.
        return np.asarray(array.mean(axis, wide, keepdims=True)).astype(array.dtype)


def blocks_together(parts: Sequence[Lazy]) -> Iterator[list[Array]]:
    """The blocks of arrays of one size, cut to equal lengths."""
    streams = [part.blocks() for part in parts]
    rests: list[Array] = [np.empty(0)] * len(parts)
    left = parts[0].size
    while left:
        rests = [rest if rest.size else next(stream) for rest, stream in zip(rests, streams)]
        size = min(rest.size for rest in rests)
        yield [rest[:size] for rest in rests]
        rests, left = [rest[size:] for rest in rests], left - size
    for stream in streams:
        next(stream, None)  # A reader checks its checksum at the end.

"""An array's range, mean and norm, and its NaNs and infinities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import libraries
from treekit._core.columns import is_cheap_to_read
from treekit._core.dtypes import HostArray, dtype_kind, in_device_memory
from treekit._core.leaves import is_deleted
from treekit._debug import arrays
from treekit._debug.arrays import Shaped, array_type, call_outside_trace, is_readable, read

_ROW = 4096  # BLAS adds up this many with little rounding, and without starting threads
_BLOCK = 2**19  # with so few temporaries, fewer calls gain more than the nearest cache would
_ONES = {dtype: np.ones(_ROW, dtype) for dtype in (np.float32, np.float64)}


class Stats(NamedTuple):
    """The range, the mean and the norm are those of the `finite` elements."""

    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    norm: float = 0.0
    nans: int = 0
    infinities: int = 0
    first_nan: int | None = None
    """Its position in row-major order."""

    @property
    def scale(self) -> float:
        """The root mean square."""
        return self.norm / math.sqrt(self.finite or 1)


def merge(pieces: Iterable[Stats | None]) -> Stats | None:
    """The stats of arrays laid end to end."""
    present = [piece for piece in pieces if piece is not None]
    if len(present) < 2:
        return present[0] if present else None
    counts, lows, highs, means, norms, nans, infinities, _ = zip(*present)
    finite, start, first_nan = sum(counts), 0, None
    mean = sum(mean * (count / finite) for mean, count in zip(means, counts) if count)
    for piece in present if any(nans) else ():
        if piece.first_nan is not None:
            first_nan = start + piece.first_nan
            break
        start += piece.finite + piece.nans + piece.infinities
    norm = math.hypot(*norms)
    return Stats(finite, min(lows), max(highs), mean, norm, sum(nans), sum(infinities), first_nan)


def measure(array: Shaped, mask: HostArray | None = None) -> Callable[[], Stats | None]:
    """Start on an array's stats, and give a function that waits for them.

    `mask` picks elements along the leading axes. A complex number counts as its magnitude.
    """
    found = array_type(array)
    if not found or not is_readable(found) or dtype_kind(found.dtype) in ("key", "other"):
        return lambda: None
    if 0 in found.shape or (found.kind == "torch" and libraries.tensor_obstacle(array)):
        return lambda: None
    if found.kind == "jax":
        if is_deleted(array):
            return lambda: None
        if not is_cheap_to_read(array):
            results = call_outside_trace(_reduce, array, mask)
            return functools.partial(_collect, array, mask, results)
    elements = read(array)
    if isinstance(elements, np.ma.MaskedArray):
        elements, mask = elements.data, ~np.ma.getmaskarray(elements)
    stats = _on_host(elements if mask is None else elements[mask])
    if stats and stats.first_nan is not None and mask is not None:
        row, offset = divmod(stats.first_nan, row_size := elements.size // mask.size)
        stats = stats._replace(first_nan=int(np.flatnonzero(mask)[row]) * row_size + offset)
    return lambda: stats


def _on_host(array: HostArray) -> Stats | None:
    if array.flags.fnc and (stats := _on_host(array.T)) and not stats.nans:
        return stats  # only a NaN's position needs row-major order
    with np.errstate(all="ignore"):
        stats = merge(map(_of_block, arrays.blocks(array, _BLOCK))) if array.size else None
    if stats and abs(stats.mean) < 1e-5 * stats.scale < 1e34:  # float32 lost the mean's digits
        finite = array if stats.finite == array.size else array[np.isfinite(array)]
        return stats._replace(mean=float(finite.mean(dtype=np.float64)))
    return stats


def _of_block(given: HostArray) -> Stats:
    if (kind := dtype_kind(given.dtype)) == "complex":
        given = np.abs(given.astype(np.complex128))
    x, nans, first_nan = arrays.as_floats(given, given.size <= _ROW or given.itemsize > 4), 0, None
    exact = given if given.dtype.kind in "iu" else x  # a float would round a large integer
    if x.size > _ROW:
        low, high = exact.min().item(), exact.max().item()
    else:  # these cost a quarter as much to call
        low, high = exact.item(exact.argmin()), exact.item(exact.argmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        is_nan, x = np.isnan(x), x[np.isfinite(x)]
        nans = int(np.count_nonzero(is_nan))
        first_nan = int(is_nan.argmax()) if nans else None
        low, high = float(x.min(initial=np.inf)), float(x.max(initial=-np.inf))
    elif kind in ("bool", "integer"):
        low, high = int(low), int(high)
    peak, unit = max(high, -low, 0), 1.0
    if peak and not 1e-15 < peak < 1e15:  # a power of two brings the squares into range
        unit = 2.0 ** (math.frexp(peak)[1] - 1)
        x = x.astype(np.float64) / unit
    total, squares = _sums(x)
    mean = min(max(total / x.size * unit, low), high) if x.size else 0
    norm = math.sqrt(squares) * unit
    return Stats(x.size, low, high, float(mean), norm, nans, given.size - x.size - nans, first_nan)


def _sums(x: HostArray) -> tuple[float, float]:
    """Of the elements and of their squares. A dot product is several times as quick as `sum`."""
    ones, rest = _ONES[x.dtype.type], x[: x.size % _ROW]
    total, squares = float(rest.dot(ones[: rest.size])), float(rest.dot(rest))
    if x.size >= _ROW:
        rows = x[rest.size :].reshape(-1, 1, _ROW)
        total += sum((rows @ ones).ravel().tolist())
        squares += sum((rows @ rows.swapaxes(1, 2)).ravel().tolist())
    return total, squares


def _widened(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array | bool]:
    """Real values of 32 bits or more, and which of them count."""
    kind, x = dtype_kind(x.dtype), in_device_memory(x)
    if kind == "complex":
        x = jnp.abs(x)
    elif x.dtype.itemsize < 4:
        x = x.astype(np.float32 if kind == "float" else np.int32)
    return x, True if mask is None else mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


@jax.jit
def _reduce(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, ...]:
    x, used = _widened(x, mask)
    good, is_exact = jnp.isfinite(x) & used, x.dtype.kind != "f"
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if is_exact else (-np.inf, np.inf)
    low = jnp.where(good, x, x.dtype.type(most)).min()
    high = jnp.where(good, x, x.dtype.type(least)).max()
    terms = jnp.where(good, x, x.dtype.type(0)).astype(np.float32 if is_exact else x.dtype)
    # A power of two brings huge or tiny values to where their sum and their squares are in range.
    limit = terms.dtype.type(2.0 ** (np.finfo(terms.dtype).maxexp * 5 // 16))
    peak, one = jnp.abs(terms).max(), terms.dtype.type(1)
    factor = jnp.where(peak > limit, limit**-2, jnp.where(peak < 1 / limit, limit**2, one))
    terms = terms * factor.astype(terms.dtype)
    counter = np.uint32 if x.size < 2**32 else np.float32
    counts = (m.sum(dtype=counter) for m in (good, jnp.isnan(x) & used, jnp.isinf(x) & used))
    return low, high, factor, terms.sum(), jnp.square(terms).sum(), *counts


@jax.jit
def _first_nan(x: jax.Array, mask: jax.Array | None) -> list[jax.Array]:
    """An axis at a time, since flattening a sharded array would move it."""
    x, used = _widened(x, mask)
    hits, index = jnp.isnan(x) & used, []
    for axis, length in enumerate(x.shape):
        positions = jnp.arange(length).reshape([-1 if i == axis else 1 for i in range(x.ndim)])
        index.append(jnp.where(hits, positions, length).min())
        hits &= positions == index[-1]
    return index


def _collect(array: jax.Array, mask: HostArray | None, results: tuple[jax.Array, ...]) -> Stats:
    low, high, factor, total, squares, *counts = (x.item() for x in jax.device_get(results))
    finite, nans, infinities = map(int, counts)
    stats = Stats(nans=nans, infinities=infinities)
    if finite:
        mean, norm = total / finite / factor, math.sqrt(squares) / factor
        stats = Stats(finite, low, high, mean, norm, nans, infinities)
    if nans:
        index = tuple(map(int, call_outside_trace(_first_nan, array, mask)))
        stats = stats._replace(first_nan=int(np.ravel_multi_index(index, array.shape)))
    return stats

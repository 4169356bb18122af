"""An array's range and mean, and its counts of NaN and infinity."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.leaves import dtype_kind
from treekit._debug.arrays import Array, call_apart, is_abstract, is_deleted, is_dense, read

# Below this size, NumPy has read a CPU array in place before XLA could compile anything for it.
_COMPILE_FROM = 2**20
_CHUNK = 2**16
_SHRINK = 2.0**-40  # keeps a sum of huge values finite


class Stats(NamedTuple):
    """The range and the mean are those of the `finite` elements."""

    finite: int = 0
    low: Any = math.inf
    high: Any = -math.inf
    mean: float = 0.0
    nans: int = 0
    infinities: int = 0


def merge(parts: Iterable[Stats | None]) -> Stats | None:
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    counts, lows, highs, means, nans, infinities = zip(*present)
    finite = sum(counts)
    mean = sum(mean * (count / finite) for mean, count in zip(means, counts) if count)
    return Stats(finite, min(lows), max(highs), mean, sum(nans), sum(infinities))


def measure(array: Any, mask: Array | None = None) -> Callable[[], Stats | None]:
    """Start on an array's stats, and give a function that waits for them.

    `mask` picks elements along the leading axes. A complex number counts as its magnitude.
    """
    if is_abstract(array) or is_deleted(array) or not is_dense(array) or 0 in array.shape:
        return _nothing
    if dtype_kind(array.dtype) == "key":
        return _nothing
    if isinstance(array, jax.Array) and not _is_small_cpu_array(array):
        return functools.partial(_collect, call_apart(_device_kernel(), array, mask))
    elements = read(array)
    if isinstance(elements, np.ma.MaskedArray):
        elements = elements.compressed()
    stats = _on_host(elements if mask is None else elements[mask])
    return lambda: stats


def _nothing() -> None:
    return None


def _is_small_cpu_array(array: jax.Array) -> bool:
    devices: list[Any] = list(array.sharding.device_set)
    return array.size < _COMPILE_FROM and len(devices) == 1 and devices[0].platform == "cpu"


def _on_host(array: Array) -> Stats | None:
    kind = dtype_kind(array.dtype)
    if kind == "other":
        return None
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    with np.errstate(all="ignore"):
        return merge(_chunk(flat[i : i + _CHUNK], kind) for i in range(0, array.size, _CHUNK))


def _chunk(x: Array, kind: str) -> Stats:
    if kind in ("bool", "integer"):
        x = x if x.dtype.kind in "iu" else x.astype(np.int8)
        return Stats(x.size, int(x.min()), int(x.max()), float(x.mean()))
    x = np.abs(x.astype(np.complex128)) if kind == "complex" else x.astype(np.float64)
    total = float(x.sum())
    if math.isfinite(total):
        return Stats(x.size, float(x.min()), float(x.max()), total / x.size)
    nans, good = int(np.isnan(x).sum()), x[np.isfinite(x)]
    low, high = float(good.min(initial=np.inf)), float(good.max(initial=-np.inf))
    mean = float((good / max(good.size, 1)).sum())
    return Stats(good.size, low, high, mean, nans, x.size - good.size - nans)


@functools.cache
def _device_kernel() -> Any:
    return jax.jit(_reduce)


def _reduce(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, ...]:
    kind = dtype_kind(x.dtype)
    if kind == "complex":
        x = jnp.abs(x)
    elif x.dtype.itemsize < 4:
        x = x.astype(np.float32 if kind == "float" else np.int32)
    used = True if mask is None else mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
    good = jnp.isfinite(x) & used
    exact = kind in ("bool", "integer")
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if exact else (-np.inf, np.inf)
    terms = jnp.where(good, x, x.dtype.type(0)).astype(np.float32 if exact else x.dtype)
    counter = np.uint32 if x.size < 2**32 else np.float32
    return (
        good.sum(dtype=counter),
        jnp.where(good, x, x.dtype.type(most)).min(),
        jnp.where(good, x, x.dtype.type(least)).max(),
        terms.sum(),
        (terms * _SHRINK).sum(),
        (jnp.isnan(x) & used).sum(dtype=counter),
        (jnp.isinf(x) & used).sum(dtype=counter),
    )


def _collect(results: tuple[jax.Array, ...]) -> Stats:
    finite, low, high, total, shrunk, nans, infinities = (x.item() for x in jax.device_get(results))
    if not finite:
        return Stats(nans=int(nans), infinities=int(infinities))
    mean = total / finite if math.isfinite(total) else shrunk / finite / _SHRINK
    return Stats(int(finite), low, high, mean, int(nans), int(infinities))

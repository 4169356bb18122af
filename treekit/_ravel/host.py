"""Ravel and unravel with NumPy. It compiles nothing, and copies at the speed of memory."""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from treekit._core.bits import bit_width, from_plain, plain_dtype, plain_shape, to_plain
from treekit._core.leaves import dtype_kind, value_range
from treekit._ravel.packing import Packing
from treekit._ravel.specs import LeafSpec

_ALIGNMENT = 64  # On a CPU, JAX adopts memory that is aligned so, and copies any other.
SMALL_BYTES = 1 << 20
_THREADED_BYTES = 1 << 25


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def private_copies(arrays: Sequence[Any]) -> list[Any]:
    """Copies that JAX may adopt, since no one else can write to them.

    They share one allocation, which the system maps three times as quickly as many small ones.
    """
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
    arena = aligned_empty((sum(sizes),), np.dtype(np.uint8))
    twins = [
        arena[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        for start, array in zip(itertools.accumulate(sizes, initial=0), arrays)
    ]
    _copy_each(twins, arrays, arena.nbytes)
    return twins


def _copy_each(targets: Sequence[Any], sources: Sequence[Any], nbytes: int) -> None:
    if len(targets) < 2 or nbytes < max(_THREADED_BYTES, len(targets) * SMALL_BYTES // 4):
        for target, source in zip(targets, sources):
            np.copyto(target, source)
        return
    with concurrent.futures.ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(np.copyto, targets, map(np.asarray, sources)))


def cast(array: Any, dtype: Any) -> Any:
    """`astype`, with XLA's answers where NumPy has none: integers saturate, and NaN is 0."""
    if array.dtype == dtype:
        return array
    source, target = dtype_kind(array.dtype), dtype_kind(dtype)
    with np.errstate(all="ignore"):
        if array.dtype.type.__module__ != "numpy":
            array = array.astype(np.float32 if source == "float" else np.int8)
        if source == "complex" and target in ("integer", "float"):
            array = array.real
        if target == "integer" and source in ("float", "complex"):
            return _saturate(array.astype(np.float64), dtype)
        return np.asarray(array.astype(dtype))


def _saturate(floats: Any, dtype: Any) -> Any:
    low, high = value_range(dtype)
    wide = np.dtype(dtype if bit_width(dtype) >= 8 else np.int8)
    too_high = floats >= float(high + 1)
    inside = np.where(too_high | np.isnan(floats), 0, np.maximum(floats, low)).astype(wide)
    return np.where(too_high, wide.type(high), inside).astype(dtype)


def encode(leaf: Any, leading: tuple[int, ...], packing: Packing) -> Any:
    """A leaf as its part of the vector, `[*leading, count]`."""
    if dtype_kind(leaf.dtype) == "key":
        leaf = to_plain(leaf)
    array = np.asarray(leaf)
    shape = (*leading, math.prod(array.shape[len(leading) :]))
    if packing.as_bytes:
        return np.ascontiguousarray(to_plain(array).reshape(shape)).view(np.uint8)
    return cast(array, packing.dtype).reshape(shape)


def ravel(packing: Packing, leaves: Sequence[Any], leading: tuple[int, ...], planned: bool) -> Any:
    """A new vector. `planned` says that the leaves have exactly the specs' shapes and dtypes."""
    if planned and packing.is_uniform and packing.size * packing.dtype.itemsize < SMALL_BYTES:
        # The buffer protocol is three times as quick as np.asarray on small JAX arrays.
        try:
            joined = bytearray().join(leaves)
        except (TypeError, BufferError):  # a leaf with strides, or a dtype that buffers lack
            pass
        else:
            joined += bytes(packing.padding * packing.dtype.itemsize)
            return np.frombuffer(joined, packing.dtype)
    vector = aligned_empty((*leading, packing.size), packing.dtype)
    if planned and packing.is_uniform:
        _copy_each(views(packing, vector, range(len(leaves))), leaves, vector.nbytes)
    else:
        for leaf, (cut, _) in zip(leaves, packing.cuts):
            vector[..., cut] = encode(leaf, leading, packing)
    vector[..., packing.offsets[-1] :] = 0
    return vector


def views(packing: Packing, vector: Any, indices: Sequence[int]) -> list[Any]:
    """The leaves at `indices`, in the vector's own dtype and memory."""
    cuts = packing.cuts if len(indices) == len(packing.cuts) else [packing.cuts[i] for i in indices]
    if vector.ndim == 1:
        return [vector[cut].reshape(shape) for cut, shape in cuts]
    leading = vector.shape[:-1]
    return [vector[..., cut].reshape(leading + shape) for cut, shape in cuts]


def from_bytes(part: Any, spec: LeafSpec) -> Any:
    """A leaf from its bytes, `[*leading, count]`. A PRNG key stays as its data."""
    shape = part.shape[:-1] + plain_shape(spec.shape, spec.dtype)
    kind = dtype_kind(spec.dtype)
    if kind == "bool":
        return (part != 0).reshape(shape)
    bits = np.require(np.ascontiguousarray(part).view(plain_dtype(spec.dtype)), requirements="A")
    return bits.reshape(shape) if kind == "key" else from_plain(bits.reshape(shape), spec.dtype)

"""The executor for data in the host's memory: NumPy, which compiles nothing."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core.casts import cast
from treekit._core.columns import SMALL, Uploader, end_to_end
from treekit._core.dtypes import (
    ALIGNMENT,
    Array,
    DType,
    HostArray,
    Shape,
    aligned_empty,
    bit_width,
    dtype_kind,
    float_format,
    from_plain,
    is_extension,
    plain_dtype,
    plain_shape,
    to_plain,
)
from treekit._core.leaves import LeafType
from treekit._ravel import placement
from treekit._ravel.segments import SegmentTable, cached_on_segments, is_paired

SMALL_BYTES = 1 << 20
_THREADED_BYTES = 1 << 25


def joiner(
    segments: SegmentTable, dtypes: set[DType], leading: Shape
) -> Callable[[Sequence[Array]], HostArray]:
    """The quickest way to make a new vector of checked leaves that have these dtypes."""
    dtype, encoding = segments.dtype, segments.encoding
    is_small = segments.size * dtype.itemsize < max(SMALL_BYTES, len(segments.types) * SMALL)
    if is_small and dtypes and not leading and "key" not in map(dtype_kind, dtypes):
        is_raw = min(map(bit_width, dtypes)) >= 8
        source = dtype if encoding == "bytes" else next(iter(dtypes))
        padding = [np.zeros(segments.padding, source)]
        if dtypes == {dtype} or (encoding == "bytes" and is_raw):
            return lambda leaves: end_to_end([*leaves, *padding], dtype)
        if encoding == "numbers" and len(dtypes) == 1:
            return lambda leaves: cast(end_to_end([*leaves, *padding], source), dtype)
        if encoding == "numbers" and all(_is_plain_cast(source, dtype) for source in dtypes):
            return lambda leaves: _promoted([*leaves, *padding], dtype)
    return functools.partial(join, segments, leading, dtypes == {dtype})


def _promoted(arrays: Sequence[Array], dtype: DType) -> HostArray:
    with np.errstate(all="ignore"):
        return np.concatenate(arrays, axis=None, dtype=dtype)


def _is_plain_cast(source: DType, dtype: DType) -> bool:
    are_builtin = not (is_extension(source) or is_extension(dtype))
    return are_builtin and np.can_cast(source, dtype, "same_kind")


def join(
    segments: SegmentTable, leading: Shape, is_uniform: bool, leaves: Sequence[Array]
) -> HostArray:
    vector = aligned_empty((*leading, segments.size), segments.dtype)
    if is_uniform:
        _copy_each(views(segments, vector, range(len(leaves))), leaves, vector.nbytes)
    else:
        for leaf, cut in zip(leaves, segments.cuts):
            vector[..., cut] = encode(segments, leaf, leading)
    vector[..., segments.offsets[-1] :] = 0
    return vector


def encode(segments: SegmentTable, leaf: Array, leading: Shape) -> HostArray:
    """A leaf as its segment of the vector, `[*leading, count]`."""
    array = np.asarray(to_plain(leaf) if dtype_kind(leaf.dtype) == "key" else leaf)
    shape = (*leading, math.prod(array.shape[len(leading) :]))
    if segments.encoding == "bytes":
        return np.ascontiguousarray(to_plain(array).reshape(shape)).view(np.uint8)
    array = array.reshape(shape)
    if is_paired(array.dtype, segments.encoding):
        array = np.ascontiguousarray(array).view(float_format(array.dtype).dtype)
    return array if array.dtype == segments.dtype else cast(array, segments.dtype)


def views(segments: SegmentTable, vector: HostArray, indices: Sequence[int]) -> list[HostArray]:
    """The leaves at `indices` as the vector holds them, in its own dtype and memory."""
    places = segments.places
    if len(indices) < len(places):
        places = [places[index] for index in indices]
    if vector.ndim == 1:
        return [vector[cut].reshape(shape) for cut, shape in places]
    return [vector[..., cut].reshape(vector.shape[:-1] + shape) for cut, shape in places]


def cut(
    segments: SegmentTable, vector: HostArray, indices: Sequence[int], restore: bool
) -> list[HostArray]:
    """The leaves at `indices`, as views where they can be. A PRNG key stays as its data."""
    parts = views(segments, vector, indices)
    if not restore or (segments.is_uniform and vector.dtype == segments.dtype):
        return parts
    return [_restore(segments, part, segments.types[i]) for part, i in zip(parts, indices)]


def _restore(segments: SegmentTable, part: HostArray, leaf: LeafType) -> HostArray:
    if is_paired(leaf.dtype, segments.encoding):
        part = cast(part, float_format(leaf.dtype).dtype)
        return np.ascontiguousarray(part).view(leaf.dtype)[..., 0]
    if segments.encoding != "bytes" or leaf.dtype == np.uint8:
        return cast(part, leaf.dtype)
    shape, kind = plain_shape(part.shape[:-1], leaf.dtype), dtype_kind(leaf.dtype)
    if kind == "bool":
        return np.reshape(part != 0, shape)
    bits = np.require(np.ascontiguousarray(part).view(plain_dtype(leaf.dtype)), requirements="A")
    return bits.reshape(shape) if kind == "key" else from_plain(bits.reshape(shape), leaf.dtype)


def cut_for_jax(
    segments: SegmentTable, vector: HostArray, restore: bool, sharding: Sharding | None
) -> list[jax.Array]:
    """The JAX leaves. They are copies, so that no later write to `vector` reaches them."""
    indices = segments.jax_indices
    if vector.nbytes < SMALL_BYTES:
        parts = cut(segments, vector.copy(), indices, restore)
    else:
        parts = cut(segments, vector, indices, restore)
        shared = [i for i, part in enumerate(parts) if np.may_share_memory(part, vector)]
        for position, twin in zip(shared, private_copies([parts[i] for i in shared])):
            parts[position] = twin
    return _uploader(segments, vector.shape[:-1], restore, sharding)(parts)


@cached_on_segments
def _uploader(
    segments: SegmentTable, leading: Shape, restore: bool, sharding: Sharding | None
) -> Uploader:
    made = {}
    for leaf, target in dict(zip(segments.types, segments.leaf_shardings(leading))).items():
        target = placement.concrete(target) if segments.shardings else sharding
        shape, weak = leading + leaf.shape, restore and leaf.weak
        made[leaf] = LeafType("jax", shape, leaf.dtype, weak, target)
    return Uploader(tuple([made[leaf] for leaf in segments.types if leaf.kind == "jax"]))


def private_copies(arrays: Sequence[HostArray]) -> list[HostArray]:
    """Copies that JAX may adopt, since no one else can write to them.

    They share one allocation, which the system maps three times as quickly as many small ones.
    """
    sizes = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays]
    arena = aligned_empty((sum(sizes),), np.dtype(np.uint8))
    twins = [
        arena[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        for start, array in zip(itertools.accumulate(sizes, initial=0), arrays)
    ]
    _copy_each(twins, arrays, arena.nbytes)
    return twins


def _copy_each(targets: Sequence[HostArray], sources: Sequence[Array], nbytes: int) -> None:
    if len(targets) < 2 or nbytes < max(_THREADED_BYTES, len(targets) * SMALL_BYTES // 4):
        for target, source in zip(targets, sources):
            np.copyto(target, source)
        return
    with concurrent.futures.ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(np.copyto, targets, map(np.asarray, sources)))

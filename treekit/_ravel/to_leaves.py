"""A vector to leaves: check it against the layout, then hand it to an executor."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.casts import cast
from treekit._core.dtypes import Array, DType, HostArray, Shape, canonical, dtype_kind
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import is_shaped, reading_fault, show_leaf, to_numpy
from treekit._ravel import device, host, losses, placement, traced, warmup
from treekit._ravel.segments import PathOf, Segments, kept


def to_leaves(segments: Segments, given: object, force: bool | None, path_of: PathOf) -> list[Any]:
    """`force` is `unravel`'s `cast`."""
    segments.require_x64_if_wide(path_of)
    vector = _checked_vector(segments, given, force)
    is_same_kind = dtype_kind(vector.dtype) == dtype_kind(segments.dtype)
    restore = is_same_kind if force is None else bool(force)
    if isinstance(vector, jax.core.Tracer):
        if segments.encoding == "bytes":
            _refuse_wide_leaves(segments, path_of)
        return traced.cutter(segments, restore)(vector)

    if not force and segments.encoding != "bytes":
        losses.check_vector(segments, vector, restore, path_of)
    if not segments.numpy_indices:
        return _jax_leaves(segments, vector, restore) if segments.jax_indices else []
    leaves: list[Any] = _numpy_leaves(segments, vector, restore)
    if segments.jax_indices:
        by_index = dict(zip(segments.numpy_indices, leaves))
        by_index.update(zip(segments.jax_indices, _jax_leaves(segments, vector, restore)))
        leaves = [by_index[index] for index in range(len(by_index))]
    for index in segments.scalar_indices:
        leaves[index] = leaves[index][()]
    return leaves


def read_numbers(given: Any, noun: str) -> Array:
    """What a caller passed as a vector or a matrix, as a NumPy or JAX array."""
    if type(given) in compat.CONCRETE_ARRAY_TYPES and not given.is_deleted():
        return given  # type: ignore[no-any-return]
    if is_shaped(given) and (fault := reading_fault(given, None)):
        raise_faults([fault._replace(cause=f"the {noun}: {fault.cause}")])
    try:
        array = given if isinstance(given, jax.Array) else to_numpy(given)
    except (TypeError, ValueError):  # rows of unequal lengths, or tracers in a list
        array = np.array(None)
    if dtype_kind(array.dtype) in ("key", "other"):
        cause = f"the {noun} is {show_leaf(given)}, not an array of numbers."
        raise tree_error(None, cause, "Pass a NumPy or JAX array.")
    return array


def _checked_vector(segments: Segments, given: object, force: bool | None) -> Array:
    is_bytes = segments.encoding == "bytes"
    if is_bytes and isinstance(given, (bytes, bytearray, memoryview)):
        given = np.frombuffer(given, np.uint8)
    vector = read_numbers(given, "vector")
    if vector.shape[-1:] != (segments.size,):
        raise tree_error(
            None,
            f"the vector has shape {vector.shape}, but the layout's size is {segments.size}.",
            f"Pass a vector of shape ({segments.size},), or a batch [..., {segments.size}].",
        )
    if is_bytes and (vector.dtype != np.uint8 or (force is not None and not force)):
        raise tree_error(
            None,
            "a byte layout always restores the leaves' dtypes, and takes only uint8; "
            f"this is {show_leaf(vector)} with cast={force}.",
            "Pass the buffer that ravel_bytes gave. To compute on the numbers, use ravel.",
        )
    return vector


def _refuse_wide_leaves(segments: Segments, path_of: PathOf) -> None:
    remedy = "Unravel outside the trace, or turn on jax_enable_x64."
    raise_faults(
        [
            Fault(path_of(index), f"a traced array can't be {dtype}, since x64 is off.", remedy)
            for index, dtype in enumerate(segments.leaf_dtypes)
            if canonical(dtype) != dtype
        ]
    )


def _numpy_leaves(segments: Segments, vector: Array, restore: bool) -> list[HostArray]:
    indices = segments.numpy_indices
    if isinstance(vector, np.ndarray):
        return host.cut(segments, vector, indices, restore)
    if not segments.jax_indices or warmup.host_serves(vector.sharding):
        fetched = device.fetch(vector)
    else:  # only these leaves' segments leave the device
        fetched = np.empty(vector.shape, vector.dtype)
        for index, part in zip(indices, device.raw_parts(segments, vector, indices)):
            fetched[..., segments.cuts[index]] = device.fetch(part)
    # Copies, since a view of JAX's memory is read-only.
    return [leaf.copy() for leaf in host.cut(segments, fetched, indices, restore)]


def _jax_leaves(segments: Segments, vector: Array, restore: bool) -> list[jax.Array]:
    home = None
    if isinstance(vector, np.ndarray):
        dtype = segments.dtype if restore and segments.is_uniform else canonical(vector.dtype)
        if restore and not segments.is_uniform and dtype != vector.dtype:
            # Narrowing the whole vector first might change an integer.
            return host.cut_for_jax(segments, vector, restore, None)
        vector = cast(vector, dtype)
    elif compat.is_committed(vector):
        home = vector.sharding
    loop = long_loop(segments, vector.shape[:-1], vector.dtype, restore, home)
    if not loop.is_due() and not segments.is_spread and warmup.host_serves(home):
        return host.cut_for_jax(segments, np.asarray(vector), restore, home)
    if isinstance(vector, np.ndarray):
        vector = device.put(host.private_copies([vector])[0], loop.home)
    elif loop.home != home:
        vector = device.put(vector, loop.home)
    return loop.cutter(vector)


class _LongLoop(warmup.Countdown):
    """Counts the unravels of one kind of vector, and holds its programs once it has them."""

    def __init__(
        self, segments: Segments, leading: Shape, dtype: DType, restore: bool, home: Sharding | None
    ) -> None:
        known = placement.concrete(segments.vector_sharding(leading)) or home
        self.home = home if placement.same_devices(home, known) else known
        self._arguments = segments, leading, restore, self.home
        leaves = len(segments.jax_indices)
        _, to_compile = device.deal(segments.types, segments.jax_indices, device.LONG_LOOP_CHUNK)
        # Compiling a leaf takes about as long as 300 uncompiled unravels of it.
        super().__init__(300 * to_compile // leaves)
        # NumPy copies large leaves as fast as XLA does, so they would never repay compiling.
        nbytes = math.prod(leading) * segments.size * dtype.itemsize
        self._is_large = nbytes >= leaves * host.SMALL_BYTES

    def is_due(self) -> bool:
        return super().is_due() and not (self._is_large and warmup.current() == "auto")

    @functools.cached_property
    def cutter(self) -> device.Cutter:
        return device.Cutter(*self._arguments)


long_loop = kept(_LongLoop)

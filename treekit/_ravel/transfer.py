"""Leaves to a vector and back: check them against the layout, then hand them to an executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.casts import cast
from treekit._core.columns import Uploader
from treekit._core.dtypes import Array, HostArray, Shape, canonical, dtype_kind, fetch, native_dtype
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import (
    LeafType,
    TypeKey,
    fit,
    is_array,
    is_deleted,
    is_numpy,
    is_plain_array,
    is_shaped,
    key_type,
    reading_fault,
    show_array,
    show_dtype,
    show_leaf,
    subclass_attributes,
    to_numpy,
    type_keys,
)
from treekit._core.nodes.matching import shape_fault, shared_leading_axes
from treekit._core.paths import Path
from treekit._ravel import device, host, losses, placement, traced
from treekit._ravel.segments import PathOf, SegmentTable, cached_on_segments

REFERENCE = "the layout"


def to_vector(
    segments: SegmentTable, leaves: Sequence[Any], path_of: PathOf, asked: bool = False
) -> Array:
    """`asked` says that the caller named the vector's dtype."""
    segments.require_x64_if_wide(path_of)
    try:
        return _check_and_join(segments, leaves, path_of, asked)
    except (RuntimeError, ValueError):
        # Asking each leaf beforehand whether it was deleted would slow every call.
        deleted = [reading_fault(x, path_of(i)) for i, x in enumerate(leaves) if is_deleted(x)]
        raise_faults(list(filter(None, deleted)))
        raise


def _check_and_join(
    segments: SegmentTable, leaves: Sequence[Any], path_of: PathOf, asked: bool
) -> Array:
    has_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    route = _route(segments, tuple(type_keys(leaves)), asked, has_x64)
    if route.to_fit or route.misfits:
        leaves, faults = list(leaves), list[Fault]()
        for index in route.to_fit:
            leaf, wanted = leaves[index], route.wanted[index]
            leaves[index] = _fit(leaf, wanted, path_of(index), segments, asked, faults)
        route = _route(segments, tuple(type_keys(leaves)), asked, has_x64)
        for index in route.misfits:
            shapes = leaves[index].shape, route.wanted[index].shape
            faults.append(shape_fault(path_of(index), *shapes, route.leading, REFERENCE))
        raise_faults(faults)
    leading = route.leading
    if route.checks:
        leaves = losses.checked_leaves(segments, leaves, path_of, route.checks)
    if route.on_host is not None:
        vector = route.on_host(leaves)
        return vector if route.upload is None else route.upload([vector])[0]
    # NumPy leaves are cast on the host, where they still have all 64 bits.
    leaves = [
        leaf if isinstance(leaf, jax.Array) else host.encode(segments, leaf, leading).copy()
        for leaf in leaves
    ]
    if route.is_traced:
        return traced.joiner(segments, leading)(*leaves)
    return device.join(segments, leaves, leading, route.sharding)


class _Route:
    """How leaves of these types get into the vector, so that each call needn't work it out."""

    def __init__(
        self, segments: SegmentTable, keys: Sequence[TypeKey], asked: bool, has_x64: bool
    ) -> None:
        found, self.wanted = list(map(key_type, keys)), list(segments.types)
        distinct = set(found)
        dtypes, is_bytes = {leaf.dtype for leaf in distinct}, segments.encoding == "bytes"
        # A tree from `unravel(cast=False)` has the vector's dtype throughout.
        is_uncast = dtypes == {segments.dtype} and all(leaf.is_array for leaf in distinct)
        if is_uncast and not (is_bytes or segments.is_uniform):
            self.wanted = [leaf._replace(dtype=segments.dtype) for leaf in segments.held]
        self.to_fit = [
            index
            for index, (key, leaf, wanted) in enumerate(zip(keys, found, self.wanted))
            if leaf.dtype != wanted.dtype or not is_plain_array(key)
        ]
        shapes, self.leading, self.misfits = [t.shape for t in self.wanted], Shape(), list[int]()
        if [leaf.shape for leaf in found] != shapes:
            shaped: list[Any] = [t if t.is_array or t.kind == "number" else None for t in found]
            self.leading, self.misfits = shared_leading_axes(shaped, shapes)
        self.is_traced = any(leaf.kind == "tracer" for leaf in distinct)
        self.sharding, self.on_host, self.upload = None, None, None
        self.checks: losses.Checks = {}
        if self.misfits or not all(leaf.is_array and leaf.is_numeric for leaf in distinct):
            return  # there is a fault to raise, or another route once the leaves are fitted
        if not (self.is_traced or segments.is_numpy):
            self.sharding = _vector_sharding(segments, found, self.leading)
        if not self.is_traced and (segments.is_numpy or placement.host_serves(self.sharding)):
            self.on_host = host.joiner(segments, dtypes, self.leading)
        if self.on_host and not segments.is_numpy:
            self.upload = vector_uploader(segments, self.leading, self.sharding)
        if self.is_traced or not is_uncast:
            self.checks = losses.leaf_checks(segments, found, asked)


_route = cached_on_segments(_Route)


@cached_on_segments
def vector_uploader(segments: SegmentTable, leading: Shape, sharding: Sharding | None) -> Uploader:
    vector = LeafType("jax", (*leading, segments.size), segments.dtype, False, sharding)
    return Uploader((vector,), device.MOST_UNCOMPILED_CALLS)


def _vector_sharding(
    segments: SegmentTable, leaves: Sequence[LeafType], leading: Shape
) -> Sharding | None:
    known = placement.concrete(segments.vector_sharding(leading))
    found = dict.fromkeys(leaf.sharding for leaf in leaves if leaf.sharding is not None)
    if placement.is_spread(known) or not found:
        return known
    return placement.vector_sharding(found, leading, segments.size)


def _fit(
    leaf: Any,
    wanted: LeafType,
    path: Path,
    segments: SegmentTable,
    asked: bool,
    faults: list[Fault],
) -> Array | None:
    is_bytes = segments.encoding == "bytes"
    if not hasattr(leaf, "dtype") and hasattr(type(leaf), "__array__"):
        leaf = np.asarray(leaf)
    is_cast = wanted.weak and is_numpy(leaf)
    if is_cast or not is_array(leaf) or native_dtype(leaf.dtype) == wanted.dtype:
        way_to_ask = "" if is_bytes else f"dtype=jnp.{show_dtype(segments.dtype)}"
        return fit(leaf, wanted, path, faults, REFERENCE, asked=asked, way_to_ask=way_to_ask)
    if not is_bytes and leaf.dtype == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(leaf.shape, wanted.dtype)
    if not is_bytes and isinstance(leaf, jax.Array) and leaf.dtype == canonical(wanted.dtype):
        return leaf  # a traced unravel gives JAX's 32 bits for NumPy's 64
    cause = f"this is {show_leaf(leaf)}, but the layout has {show_array(*wanted[1:3])}."
    faults.append(Fault(path, cause, "Cast it, or make a layout for this tree with ravel(tree)."))
    return None


def to_leaves(
    segments: SegmentTable, given: object, force: bool | None, path_of: PathOf
) -> list[Any]:
    """`force` is `unravel`'s `cast`."""
    segments.require_x64_if_wide(path_of)
    vector = _checked_vector(segments, given, force)
    is_same_kind = dtype_kind(vector.dtype) == dtype_kind(segments.dtype)
    restore = is_same_kind if force is None else bool(force)
    if segments.encoding != "bytes":
        vector = losses.checked_vector(segments, vector, path_of, restore, bool(force))
    elif compat.is_tracer(vector):
        cause = "a traced array can't be {}, since x64 is off."
        remedy = "Unravel outside the trace, or turn on jax_enable_x64."
        wide = [(i, t.dtype) for i, t in enumerate(segments.types) if canonical(t.dtype) != t.dtype]
        raise_faults([Fault(path_of(i), cause.format(dtype), remedy) for i, dtype in wide])
    if isinstance(vector, jax.core.Tracer):
        return traced.cutter(segments, restore)(vector)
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
    if isinstance(given, np.ndarray) and not (np.ma.isMA(given) or subclass_attributes(given)):
        given = np.asarray(given)  # such as SciPy's matrix, whose class no one wants back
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


def _checked_vector(segments: SegmentTable, given: object, force: bool | None) -> Array:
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


def _numpy_leaves(segments: SegmentTable, vector: Array, restore: bool) -> list[HostArray]:
    indices = segments.numpy_indices
    if isinstance(vector, np.ndarray):
        return host.cut(segments, vector, indices, restore)
    if not segments.jax_indices or placement.host_serves(vector.sharding):
        fetched = fetch(vector)
    else:  # only these leaves' segments leave the device
        fetched = np.empty(vector.shape, vector.dtype)
        for index, part in zip(indices, device.raw_parts(segments, vector, indices)):
            fetched[..., segments.cuts[index]] = fetch(part)
    # Copies, since a view of JAX's memory is read-only.
    return [leaf.copy() for leaf in host.cut(segments, fetched, indices, restore)]


def _jax_leaves(segments: SegmentTable, vector: Array, restore: bool) -> list[jax.Array]:
    sharding = None
    if isinstance(vector, np.ndarray):
        dtype = segments.dtype if restore and segments.is_uniform else canonical(vector.dtype)
        if restore and not segments.is_uniform and dtype != vector.dtype:
            # Narrowing the whole vector first might change an integer.
            return host.cut_for_jax(segments, vector, restore, None)
        vector = cast(vector, dtype)
    elif compat.is_committed(vector):
        sharding = vector.sharding
    loop = device.hot_cut(segments, vector.shape[:-1], vector.dtype, restore, sharding)
    if not loop.is_due() and not segments.is_spread and placement.host_serves(sharding):
        return host.cut_for_jax(segments, np.asarray(vector), restore, sharding)
    if isinstance(vector, np.ndarray):
        vector = device.put(host.private_copies([vector])[0], loop.sharding)
    elif loop.sharding != sharding:
        vector = device.put(vector, loop.sharding)
    return loop.cutter(vector)

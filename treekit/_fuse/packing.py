"""Which of a tree's leaves share which buffer. Ravel's executors join and cut the buffers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from treekit._core import compat
from treekit._core.dtypes import DType, Shape, is_extension
from treekit._core.leaves import LeafKind, LeafType, classify, is_deleted, leaf_type
from treekit._core.paths import Path
from treekit._ravel import placement
from treekit._ravel.segments import SegmentTable
from treekit._ravel.transfer import to_leaves, to_vector

LARGEST_FUSED = 1 << 14
"""In elements, not bytes, so that a tree and its bfloat16 copy fuse alike."""


def is_small(shape: Shape, dtype: DType) -> bool:
    """Whether such an array gains from a buffer. Keys, int4 and float8 get no arithmetic."""
    if not isinstance(dtype, np.dtype) or not all(isinstance(length, int) for length in shape):
        return False
    is_ordinary = dtype == jnp.bfloat16 or (dtype.kind in "biufc" and not is_extension(dtype))
    return is_ordinary and 0 < math.prod(shape) <= LARGEST_FUSED


def buffer_order(shape: Shape) -> tuple[int, Shape]:
    """A sort key. Leaves of one shape lie together, so that a reshape stacks them."""
    return len(shape), shape


class Buffer(NamedTuple):
    """The leaves in one array. A lone leaf is the array, and has no `shapes`."""

    indices: tuple[int, ...]
    shapes: tuple[Shape, ...] = ()


class Packing:
    """It leaves dtypes and shardings to the buffers, so that like trees give equal packings."""

    def __init__(self, treedef: Any, buffers: Sequence[Buffer]) -> None:
        self.treedef, self.buffers = treedef, tuple(buffers)
        self.has_buffers = any(buffer.shapes for buffer in buffers)
        self._hash = hash(self.buffers)
        self._segments: dict[Hashable, SegmentTable] = {}
        self._twins = object()  # shared by packings found equal: JAX compares at every call

    @classmethod
    def of(cls, treedef: Any, leaves: Sequence[Any], may_fuse: Sequence[bool]) -> Packing:
        types = classify(leaves)
        keys = {leaf: _buffer_key(leaf) for leaf in set(types)}
        groups: dict[Hashable, list[int]] = {}
        for index, (leaf, found, may) in enumerate(zip(leaves, types, may_fuse)):
            # A buffer would lose a subclass, or a byte order.
            is_plain = found.kind != "numpy" or (type(leaf) is np.ndarray and leaf.dtype.isnative)
            key = keys[found] if may and is_plain and not is_deleted(leaf) else None
            groups.setdefault(index if key is None else key, []).append(index)
        ordered = [sorted(g, key=lambda i: buffer_order(types[i].shape)) for g in groups.values()]
        return cls(
            treedef,
            [
                Buffer(tuple(group), tuple(types[i].shape for i in group) if len(group) > 1 else ())
                for group in ordered
            ],
        )

    def join(self, leaves: Sequence[Any]) -> list[Any]:
        """The arrays that hold `leaves`."""
        return [
            self._join(number, [leaves[index] for index in buffer.indices])
            if buffer.shapes
            else leaves[buffer.indices[0]]
            for number, buffer in enumerate(self.buffers)
        ]

    def cut(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves that `arrays` hold."""
        leaves: dict[int, Any] = {}
        for number, (buffer, array) in enumerate(zip(self.buffers, arrays)):
            parts = self._cut(number, array) if buffer.shapes else [array]
            leaves.update(zip(buffer.indices, parts))
        return [leaves[index] for index in range(len(leaves))]

    def _join(self, number: int, leaves: Sequence[Any]) -> Any:
        first = leaf_type(leaves[0])
        segments = self._segments_of(number, first)
        if first.kind == "struct":
            return _struct((segments.size,), first)
        with jax.ensure_compile_time_eval():
            vector = to_vector(segments, leaves, _no_path)
            return compat.as_weak(vector) if first.weak else vector

    def _cut(self, number: int, array: Any) -> Sequence[Any]:
        found, shapes = leaf_type(array), self.buffers[number].shapes
        if found.kind == "struct":
            return [_struct(shape, found) for shape in shapes]
        if found.kind == "tracer":
            return to_leaves(self._segments_of(number, found), array, True, _no_path)
        with jax.ensure_compile_time_eval():  # the leaves outlive any trace that asks for them
            if not is_deleted(array):
                return to_leaves(self._segments_of(number, found), array, True, _no_path)
            donated = {shape: jax.device_put(np.zeros(shape, found.dtype)) for shape in set(shapes)}
        for leaf in donated.values():
            leaf.delete()
        return [donated[shape] for shape in shapes]

    def _segments_of(self, number: int, like: LeafType) -> SegmentTable:
        kind: LeafKind = "numpy" if like.kind == "numpy" else "jax"
        key = number, kind, like.dtype, like.weak
        if key not in self._segments:
            shapes = self.buffers[number].shapes
            types = {shape: LeafType(kind, shape, like.dtype, like.weak) for shape in set(shapes)}
            in_order = tuple(map(types.__getitem__, shapes))
            self._segments[key] = SegmentTable.of(in_order, like.dtype, is_numpy=kind == "numpy")
        return self._segments[key]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Packing):
            return False
        if self._twins is not other._twins:
            if self.buffers != other.buffers or self.treedef != other.treedef:
                return False
            self._twins = other._twins = min(self._twins, other._twins, key=id)
        return True


class Buffers(NamedTuple):
    """A tree's leaves, as one array for each of the packing's buffers."""

    packing: Packing
    arrays: Sequence[Any]

    @property
    def is_donated(self) -> bool:
        return any(b.shapes and is_deleted(x) for b, x in zip(self.packing.buffers, self.arrays))


def _buffer_key(leaf: LeafType) -> Hashable | None:
    """What the leaves in one buffer have in common. None for a leaf that stays as it is."""
    if leaf.kind not in ("jax", "numpy", "struct") or not is_small(leaf.shape, leaf.dtype):
        return None
    kind, sharding = (leaf.kind, leaf.dtype, leaf.weak), leaf.sharding
    if sharding is None:
        return kind, None
    if placement.is_split(sharding) or sharding.memory_kind == "pinned_host":
        return None
    if isinstance(sharding, NamedSharding):
        return kind, sharding.mesh
    devices = frozenset(sharding.device_set)
    return kind, None if devices == {jax.local_devices()[0]} else devices


def _struct(shape: Shape, like: LeafType) -> jax.ShapeDtypeStruct:
    sharding = placement.replicated(like.sharding)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding, weak_type=like.weak)


def _no_path(position: int) -> Path:
    """Nothing is cast on the way into a buffer or out of it, so no leaf is ever at fault."""
    return Path()

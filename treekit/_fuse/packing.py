"""Which of a tree's leaves share which buffer. Ravel's executors join and cut the buffers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from treekit._core import compat
from treekit._core.columns import end_to_end
from treekit._core.dtypes import DType, Shape, is_extension
from treekit._core.leaves import LeafType, TypeKey, is_deleted, is_plain_array, key_type, leaf_type
from treekit._core.paths import Path
from treekit._fuse.form import Form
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

    def __init__(self, treedef: Any, types: Sequence[TypeKey | None]) -> None:
        """`types` has None for each leaf that must stay as it is."""
        self.treedef, self.buffers = treedef, _buffers(tuple(types))
        self.has_buffers = len(self.buffers) < len(types)
        self._twins = object()  # shared by packings found equal: JAX compares at every call

    def join(self, leaves: Sequence[Any]) -> list[Any]:
        """The arrays that hold `leaves`."""
        return [
            _join([leaves[index] for index in indices], shapes) if shapes else leaves[indices[0]]
            for indices, shapes in self.buffers
        ]

    def __hash__(self) -> int:
        return len(self.buffers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Packing):
            return False
        if self._twins is not other._twins:
            if self.buffers != other.buffers or self.treedef != other.treedef:
                return False
            self._twins = other._twins = min(self._twins, other._twins, key=id)
        return True


@dataclasses.dataclass(slots=True)
class Buffers:
    """A tree's leaves, as one array for each of the packing's buffers."""

    statics: tuple[Form, Packing]
    arrays: Sequence[Any]

    @property
    def packing(self) -> Packing:
        return self.statics[1]

    def cut(self) -> list[Any]:
        """The leaves."""
        leaves: dict[int, Any] = {}
        for (indices, shapes), array in zip(self.packing.buffers, self.arrays):
            leaves.update(zip(indices, _cut(array, shapes) if shapes else [array]))
        return [leaves[index] for index in range(len(leaves))]

    @property
    def is_donated(self) -> bool:
        return any(b.shapes and is_deleted(x) for b, x in zip(self.packing.buffers, self.arrays))


@functools.lru_cache(maxsize=32)
def _buffers(types: tuple[TypeKey | None, ...]) -> tuple[Buffer, ...]:
    keys = {each: each and _buffer_key(each) for each in set(types)}
    shapes = [key_type(each).shape if each else () for each in types]
    groups: dict[Hashable, list[int]] = {}
    for index, each in enumerate(types):
        groups.setdefault(keys[each] or index, []).append(index)
    ordered = [sorted(group, key=lambda i: buffer_order(shapes[i])) for group in groups.values()]
    return tuple(Buffer(tuple(g), tuple(shapes[i] for i in g) if g[1:] else ()) for g in ordered)


def _buffer_key(key: TypeKey) -> Hashable | None:
    """What the leaves in one buffer have in common. None for a leaf that stays as it is."""
    leaf = key_type(key)
    # A buffer would lose a subclass, or a byte order.
    is_plain = leaf.kind in ("jax", "struct") or (leaf.kind == "numpy" and is_plain_array(key))
    if not is_plain or not is_small(leaf.shape, leaf.dtype):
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


def _join(leaves: Sequence[Any], shapes: tuple[Shape, ...]) -> Any:
    first = leaf_type(leaves[0])
    if first.kind == "numpy":
        return end_to_end(leaves, leaves[0].dtype)
    if first.kind == "struct":
        return _struct((sum(map(math.prod, shapes)),), first)
    with jax.ensure_compile_time_eval():
        vector = to_vector(_segments(shapes, False, first.dtype, first.weak), leaves, _no_path)
        return compat.as_weak(vector) if first.weak else vector


def _cut(array: Any, shapes: tuple[Shape, ...]) -> Sequence[Any]:
    found = leaf_type(array)
    if found.kind == "struct":
        return [_struct(shape, found) for shape in shapes]
    segments = _segments(shapes, found.kind == "numpy", found.dtype, found.weak)
    if found.kind == "tracer":
        return to_leaves(segments, array, True, _no_path)
    with jax.ensure_compile_time_eval():  # the leaves outlive any trace that asks for them
        if not is_deleted(array):
            return to_leaves(segments, array, True, _no_path)
        donated = {shape: jax.device_put(np.zeros(shape, found.dtype)) for shape in set(shapes)}
    for leaf in donated.values():
        leaf.delete()
    return [donated[shape] for shape in shapes]


@functools.lru_cache(maxsize=128)
def _segments(shapes: tuple[Shape, ...], is_numpy: bool, dtype: DType, weak: bool) -> SegmentTable:
    leaf = LeafType("numpy" if is_numpy else "jax", (), dtype, weak)
    types = {shape: leaf._replace(shape=shape) for shape in set(shapes)}
    return SegmentTable.of(tuple(map(types.__getitem__, shapes)), dtype, is_numpy=is_numpy)


def _struct(shape: Shape, like: LeafType) -> jax.ShapeDtypeStruct:
    sharding = placement.replicated(like.sharding)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding, weak_type=like.weak)


def _no_path(position: int) -> Path:
    """Nothing is cast on the way into a buffer or out of it, so no leaf is ever at fault."""
    return Path()

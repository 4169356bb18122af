"""Which of a tree's leaves share which buffer: the static half of a `Fused`."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from treekit._core import compat
from treekit._core.dtypes import Shape
from treekit._core.leaves import LeafType
from treekit._core.nodes import stored
from treekit._core.nodes.matching import match
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.structure import Structure
from treekit._core.paths import Path, show_path, show_value
from treekit._ravel import placement
from treekit._ravel.segments import Segments

LARGEST_FUSED = 1 << 14
"""In elements, not bytes, so that a tree and its bfloat16 copy fuse alike."""

_PICKLE_VERSION = 1
_last_unequal = threading.local()


class Buffer(NamedTuple):
    """The leaves in one array of a `Fused`. A lone leaf is the array, and has no `shapes`."""

    indices: tuple[int, ...]
    shapes: tuple[Shape, ...]


class Fusion:
    """It leaves dtypes and shardings to the buffers, so that like trees give equal fusions."""

    def __init__(
        self,
        structure: Structure,
        buffers: tuple[Buffer, ...],
        constants: dict[int, object],
        scalars: frozenset[int],
    ) -> None:
        self.structure, self.buffers, self.constants = structure, buffers, constants
        self.scalars = scalars
        """The leaves that were NumPy scalars, which a NumPy buffer gives back as such."""
        self.segments: dict[Hashable, Segments] = {}
        self._twins = object()  # shared by fusions found equal: JAX compares at every call

    @classmethod
    def of(
        cls,
        structure: Structure,
        leaves: Sequence[object],
        types: Sequence[LeafType],
        may_fuse: Sequence[bool],
    ) -> Fusion:
        keys = {leaf: _buffer_key(leaf) for leaf in set(types)}
        groups: dict[Hashable, list[int]] = {}
        constants = {}
        for index, (leaf, found, may) in enumerate(zip(leaves, types, may_fuse)):
            key = keys[found] if may else None
            if found.kind in ("text", "function"):
                constants[index] = leaf
            elif key is None or _must_stay(leaf, found):
                groups[index] = [index]
            else:
                groups.setdefault(key, []).append(index)
        buffers = tuple(
            Buffer(tuple(group), tuple(types[i].shape for i in group) if len(group) > 1 else ())
            for group in groups.values()
        )
        scalars = frozenset(i for i, leaf in enumerate(types) if leaf.kind == "numpy scalar")
        return cls(structure, buffers, constants, scalars)

    def store(self) -> dict[str, object]:
        return {
            "version": _PICKLE_VERSION,
            "structure": stored.store(self.structure, self.constants),
            "buffers": list(map(tuple, self.buffers)),
            "scalars": self.scalars,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Fusion:
        stored.pickled_version(state, _PICKLE_VERSION, "Fused")
        structure, constants = stored.restore(state["structure"])
        return cls(
            structure, tuple(map(Buffer._make, state["buffers"])), constants, state["scalars"]
        )

    @functools.cached_property
    def names(self) -> list[str]:
        """What JAX calls each array: a lone leaf's name, or a buffer's number."""
        names = [
            f"buffer_{number}" if buffer.shapes else str(self.structure.paths[buffer.indices[0]])
            for number, buffer in enumerate(self.buffers)
        ]
        if "" in names or len(set(names)) < len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names)]
        return names

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.buffers, self.structure.digest()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return False
        if self._twins is other._twins or (
            self.buffers == other.buffers
            and self.structure.equals(other.structure)
            and same_static(self.constants, other.constants)
        ):
            self._twins = other._twins = min(self._twins, other._twins, key=id)
            return True
        _last_unequal.pair = weakref.ref(self), weakref.ref(other)
        return False

    def __repr__(self) -> str:
        """JAX reports unlike nodes by their `repr`s, so this names what it just found to differ.

        `__eq__` can't raise that itself: `jit` compares unlike arguments as a matter of course.
        """
        text = f"fusion of {len(self.structure.paths)} leaves"
        left, right = (held() for held in getattr(_last_unequal, "pair", (type(None),) * 2))
        other = right if left is self else left if right is self else None
        return f"<{text}>" if other is None else f"<{text}, where {self._difference(other)}>"

    def _difference(self, other: Fusion) -> str:
        ours, theirs = self._places(), other._places()
        for path in ours | theirs:
            if path not in ours or path not in theirs:
                return f"{show_path(path)} is {'present' if path in ours else 'missing'}"
        for index, constant in self.constants.items():
            if not same_static(constant, other.constants.get(index)):
                return f"{show_path(self.structure.paths[index])} is {show_value(constant)}"
        for path, (shape, _) in ours.items():
            if None not in (shape, theirs[path][0]) and shape != theirs[path][0]:
                return f"{show_path(path)} has the shape {shape}"
        if moved := [path for path in ours if ours[path] != theirs[path]]:
            # A leaf that changes buffers changes its neighbours' company too, but less.
            path = min(moved, key=lambda path: _overlap(ours[path][1], theirs[path][1]))
            others = len(ours[path][1]) - 1
            place = f"is fused with {others} more" if others else "is not fused"
            return f"{show_path(path)} {place} (its size, dtype, weak type or sharding decides)"
        twin = other.structure.unflatten([jax.ShapeDtypeStruct((), np.float32)] * len(theirs))
        for at, cause, _ in match(self.structure, twin, "classes", "this one")[1]:
            return f"{show_path(at or ())} differs: in the other, {cause.rstrip('.')}"
        return "the nodes differ"

    def _places(self) -> dict[Path, tuple[Shape | None, frozenset[int]]]:
        """Each leaf's shape if it is fused, and the leaves in its buffer."""
        paths = self.structure.paths
        places: dict[Path, tuple[Shape | None, frozenset[int]]]
        places = {path: (None, frozenset({index})) for index, path in enumerate(paths)}
        for buffer in self.buffers:
            members = frozenset(buffer.indices)
            places |= {paths[i]: (s, members) for i, s in zip(buffer.indices, buffer.shapes)}
        return places


@functools.lru_cache(maxsize=16)
def _overlap(left: frozenset[int], right: frozenset[int]) -> float:
    return len(left & right) / len(left | right)


def _buffer_key(leaf: LeafType) -> Hashable | None:
    """What the leaves in one buffer have in common. None for a leaf that stays as it is."""
    is_array = leaf.is_array or leaf.kind == "struct"
    if not (is_array and leaf.is_numeric) or math.prod(leaf.shape) > LARGEST_FUSED:
        return None
    if leaf.kind in ("numpy", "numpy scalar"):
        return leaf.dtype
    sharding = leaf.sharding
    if sharding is None:
        return leaf.dtype, leaf.weak, None
    if placement.is_split(sharding) or sharding.memory_kind == "pinned_host":
        return None
    if isinstance(sharding, NamedSharding):
        return leaf.dtype, leaf.weak, sharding.mesh
    devices = frozenset(sharding.device_set)
    return leaf.dtype, leaf.weak, None if devices == {jax.local_devices()[0]} else devices


def _must_stay(leaf: Any, found: LeafType) -> bool:
    if found.kind == "numpy":  # a buffer would lose a subclass, or a byte order
        return type(leaf) is not np.ndarray or not leaf.dtype.isnative
    return found.kind == "tracer" and compat.may_be_split(leaf)

"""Reads loaded leaves, and puts each on the devices that `like` has it on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from treekit._core.bits import from_plain
from treekit._core.compat import as_weak, current_mesh
from treekit._core.dtypes import HostArray, Shape, canonical, number_dtype
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import LeafType, leaf_type, show_array
from treekit._core.paths import Path
from treekit.checkpoint import _casts
from treekit.checkpoint._entry import Entry
from treekit.checkpoint._lazy import Lazy, reading_ahead

K = TypeVar("K")
Box = tuple[range, ...]  # The indices of a window, along each axis.


class Pending(NamedTuple):
    """A leaf that is not read yet: `make` reads `parts`, and nothing else."""

    make: Callable[[], object]
    parts: tuple[Lazy, ...] = ()


def pending_entry(entry: Entry, then: Callable[[Any], object] = lambda value: value) -> Pending:
    """The value as it was saved, passed through `then`."""
    return Pending(lambda: then(entry.read()), (entry.data,))


def pending_array(data: Lazy, like: object) -> Pending:
    """`data`, which has the shape and dtype of `like`, as that kind of leaf."""
    wanted = _type_of(like)
    if wanted.kind == "number":
        return Pending(lambda: data.read().item(), (data,))
    if wanted.kind == "numpy scalar":
        return Pending(lambda: data.read()[()], (data,))
    # JAX would narrow 64 bits without a word, so a struct that asks for them gets NumPy.
    if wanted.kind not in ("jax", "tracer", "struct") or canonical(data.dtype) != data.dtype:
        return Pending(data.read, (data,))
    sharding = _sharding(wanted)
    if not isinstance(sharding, Sharding) or sharding.is_fully_addressable:
        return Pending(lambda: _weak_as(wanted, jax.device_put(data.read(), sharding)), (data,))
    parts = _own_parts(data, sharding)
    return Pending(
        lambda: _weak_as(wanted, _from_own_parts(parts, data.shape, sharding)),
        tuple(parts.values()),
    )


def pending_key(data: Lazy, like: object) -> Pending:
    """`data` is the words of PRNG keys like `like`."""
    wanted = _type_of(like)
    sharding = _sharding(wanted)

    def make() -> object:
        words = data.read()
        if not isinstance(sharding, NamedSharding) or sharding.is_fully_addressable:
            return jax.device_put(from_plain(words, wanted.dtype), sharding)
        placed = jax.make_array_from_callback(words.shape, sharding, words.__getitem__)
        return from_plain(placed, wanted.dtype)

    return Pending(make, (data,))


def read_leaves(pending: Mapping[K, Pending]) -> dict[K, object]:
    """Read in this order. Every value that a cast refuses is named in one error."""
    leaves, faults = {}, []
    with reading_ahead(part for leaf in pending.values() for part in leaf.parts):
        for key, leaf in pending.items():
            try:
                leaves[key] = leaf.make()
            except _casts.CastError as error:
                faults.append(error.fault)
    raise_faults(faults)
    return leaves


def read_entries(entries: Mapping[str, Entry]) -> dict[str, object]:
    """Each value as it was saved."""
    with reading_ahead(entry.data for entry in entries.values()):
        return {name: entry.read() for name, entry in entries.items()}


def sharding_fault(like: object, path: Path) -> Fault | None:
    wanted = _type_of(like)
    if isinstance(sharding := _sharding(wanted), Sharding):
        try:
            sharding.shard_shape(wanted.shape)
        except (ValueError, IndexError):
            shown = show_array(wanted.shape, wanted.dtype)
            cause = f"the sharding in `like` does not divide {shown}."
            return Fault(path, cause, "Give it a sharding that does.")
    return None


def spans_processes(wanted: LeafType) -> bool:
    sharding = _sharding(wanted)
    return isinstance(sharding, Sharding) and not sharding.is_fully_addressable


def _type_of(like: object) -> LeafType:
    return like if isinstance(like, LeafType) else leaf_type(like)


def _sharding(wanted: LeafType) -> Sharding | PartitionSpec | None:
    """Where a leaf must go; None if it is free, as an array that nobody has placed is."""
    sharding = None if wanted.kind == "tracer" else wanted.sharding
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    # eval_shape gives an abstract mesh, which stands for the one that is set.
    if not sharding.mesh.axis_names:
        return None
    mesh = current_mesh()
    return sharding.spec if mesh is None else NamedSharding(mesh, sharding.spec)


def _weak_as(wanted: LeafType, array: jax.Array) -> jax.Array:
    """A strongly typed counter in place of a weak one would recompile the training step."""
    if not wanted.weak or number_dtype(array.dtype.type(0).item()) != array.dtype:
        return array
    weak: jax.Array = jax.device_put(as_weak(array), _sharding(wanted))
    return weak


def _own_parts(data: Lazy, sharding: Sharding) -> dict[Box, Lazy]:
    """The windows that this process's devices hold: as one, if together they are a box."""
    indices = sharding.addressable_devices_indices_map(data.shape).values()
    boxes = list({_box(index or (), data.shape): None for index in indices})
    hull = tuple(
        range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes)
    )
    if boxes and (not data.narrow or _size(hull) == sum(map(_size, boxes))):
        boxes = [hull]
    return {box: data.window([slice(axis.start, axis.stop) for axis in box]) for box in boxes}


def _from_own_parts(parts: dict[Box, Lazy], shape: Shape, sharding: Sharding) -> jax.Array:
    arrays = {box: part.read() for box, part in parts.items()}

    def shard(index: tuple[slice, ...] | None) -> HostArray:
        wanted = _box(index or (), shape)
        box = wanted if wanted in arrays else next(iter(arrays))
        within = tuple(slice(w.start - b.start, w.stop - b.start) for w, b in zip(wanted, box))
        return np.asarray(arrays[box][within])

    return jax.make_array_from_callback(shape, sharding, shard)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(size)[part] for size, part in zip(shape, index))


def _size(box: Box) -> int:
    return math.prod(map(len, box))

"""Reads loaded leaves, and puts each on the devices that `like` has it on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.bits import from_plain
from treekit._core.compat import is_committed, is_tracer
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import (
    is_python_number,
    show_leaf,
)
from treekit._core.paths import Path
from treekit.checkpoint import _casts
from treekit.checkpoint._entry import Entry
from treekit.checkpoint._lazy import Array, DType, Lazy, Shape, reading_ahead

K = TypeVar("K")
Box = tuple[range, ...]  # The indices of a window, along each axis.


class Pending(NamedTuple):
    """A leaf that is not read yet: `make` reads `parts`, and nothing else."""

    make: Callable[[], object]
    parts: tuple[Lazy, ...] = ()


def pending_entry(entry: Entry, then: Callable[[Any], object] = lambda value: value) -> Pending:
    """The value as it was saved, passed through `then`."""
    return Pending(lambda: then(entry.read()), (entry.data,))


def pending_array(data: Lazy, like: Any) -> Pending:
    """`data`, which has the shape and dtype of `like`, as that kind of leaf."""
    sharding = _sharding(like)
    if not _spans_processes(sharding) or _is_too_wide(data.dtype):
        return Pending(lambda: _as_kind(data.read(), like), (data,))
    parts = _own_parts(data, sharding)
    return Pending(
        lambda: _as_strong_as(like, _from_own_parts(parts, data.shape, sharding)),
        tuple(parts.values()),
    )


def _own_parts(data: Lazy, sharding: jax.sharding.Sharding) -> dict[Box, Lazy]:
    """The windows that this process's devices hold: as one, if together they are a box."""
    indices = sharding.addressable_devices_indices_map(data.shape).values()
    boxes = list({_box(index or (), data.shape): None for index in indices})
    hull = tuple(
        range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*boxes)
    )
    if boxes and (not data.narrow or _size(hull) == sum(map(_size, boxes))):
        boxes = [hull]
    return {box: data.window([slice(axis.start, axis.stop) for axis in box]) for box in boxes}


def _from_own_parts(
    parts: dict[Box, Lazy], shape: Shape, sharding: jax.sharding.Sharding
) -> jax.Array:
    arrays = {box: part.read() for box, part in parts.items()}

    def shard(index: tuple[slice, ...] | None) -> Array:
        wanted = _box(index or (), shape)
        box = wanted if wanted in arrays else next(iter(arrays))
        within = (slice(w.start - b.start, w.stop - b.start) for w, b in zip(wanted, box))
        return arrays[box][*within, ...]

    return jax.make_array_from_callback(shape, sharding, shard)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(size)[part] for size, part in zip(shape, index))


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _spans_processes(sharding: object) -> TypeGuard[jax.sharding.Sharding]:
    return isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_addressable


def _is_too_wide(dtype: DType) -> bool:
    """JAX would narrow 64 bits without a word, so a struct that asks for them gets NumPy."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def pending_key(data: Lazy, like: Any) -> Pending:
    """`data` is the words of PRNG keys like `like`."""
    return Pending(lambda: _place(from_plain(data.read(), like.dtype), like), (data,))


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


def _as_kind(array: Array, like: Any) -> Any:
    if is_python_number(like):
        return array.item()
    if isinstance(like, np.generic):
        return array[()]
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    if not is_jax or _is_too_wide(array.dtype):
        return array
    return _as_strong_as(like, _place(array, like))


def _sharding(like: Any) -> Any:
    """Where a leaf must go; None if it is free, as an array that nobody has placed is."""
    if is_tracer(like) or not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return None
    sharding: Any = getattr(like, "sharding", None)  # A key that wraps a NumPy array has none.
    if sharding is None or (isinstance(like, jax.Array) and not is_committed(like)):
        return None
    mesh = getattr(sharding, "mesh", None)
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        # eval_shape gives an abstract mesh, which stands for the one that is set.
        return sharding.spec if mesh.axis_names else None
    return sharding


def sharding_fault(like: Any, path: Path) -> Fault | None:
    sharding = _sharding(like)
    if isinstance(sharding, jax.sharding.Sharding):
        try:
            sharding.shard_shape(tuple(like.shape))
        except (ValueError, IndexError):
            cause = f"the sharding in `like` does not divide {show_leaf(like)}."
            return Fault(path, cause, "Give it a sharding that does.")
    return None


def _place(array: Array | jax.Array, like: Any) -> jax.Array:
    placed: jax.Array = jax.device_put(array, _sharding(like))
    return placed


def _as_strong_as(like: Any, array: jax.Array) -> jax.Array:
    """A strongly typed counter in place of a weak one would recompile the training step."""
    if not getattr(like, "weak_type", False):
        return array
    weak = jnp.asarray(array.dtype.type(0).item())
    if weak.dtype != array.dtype:
        return array
    return _place(jnp.vectorize(lambda value: jax.lax.full_like(weak, value))(array), like)

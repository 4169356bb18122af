"""Where the vector and the leaves go: their shardings, with any leading axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treekit._core.compat import spec_axes

_spec: Any = PartitionSpec


def is_spread(sharding: Any) -> bool:
    """Whether a sharding has a mesh or several devices, so that the host can't stand in."""
    return sharding is not None and (
        isinstance(sharding, NamedSharding) or len(sharding.device_set) > 1
    )


def is_abstract(sharding: Any) -> bool:
    """Whether it came from a trace, where a mesh has no devices."""
    return isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)


def replicated(sharding: Any) -> Any:
    """A sharding of any shape of array, whole on each of `sharding`'s devices."""
    return NamedSharding(_mesh(sharding), _spec()) if is_spread(sharding) else sharding


def _mesh(sharding: Any) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding.mesh
    return Mesh(np.array(sorted(sharding.device_set, key=lambda device: device.id)), ("devices",))


def same_devices(left: Any, right: Any) -> bool:
    """Whether one compiled program can have both shardings."""
    if isinstance(left, NamedSharding) and isinstance(right, NamedSharding):
        return bool(left.mesh == right.mesh and left.memory_kind == right.memory_kind)
    return not is_spread(left) and not is_spread(right) and left.device_set == right.device_set


def with_leading_axes(sharding: Any, planned: int, leading: tuple[int, ...]) -> Any:
    """A leaf's sharding, which was seen with `planned` leading axes, for these instead."""
    if not isinstance(sharding, NamedSharding):
        return sharding if len(leading) == planned else replicated(sharding)
    entries = tuple(sharding.spec)
    if len(leading) == planned and _divides(sharding.mesh, entries[:planned], leading):
        return sharding
    inner = entries[planned:]
    spec = _spec(*[None] * len(leading), *inner) if inner else _spec()
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _divides(mesh: Any, entries: Sequence[Any], shape: Sequence[int]) -> bool:
    return all(
        size % math.prod(mesh.shape[name] for name in spec_axes(entry)) == 0
        for entry, size in zip(entries, shape)
    )


def vector_sharding(shardings: Iterable[Any], leading: tuple[int, ...], size: int) -> Any:
    """The sharding of a vector `[*leading, size]` whose leaves, with those axes, have these."""
    placed = [sharding for sharding in shardings if sharding is not None]
    spread = list(filter(is_spread, placed))
    if not spread:
        return placed[0] if placed else None
    mesh = max(map(_mesh, spread), key=lambda mesh: mesh.size)
    split = [s for s in spread if _is_split(s) and _mesh(s) == mesh]
    if not split:
        return NamedSharding(mesh, _spec())
    outer = [None] * len(leading)
    for sharding in split:
        entries = list(getattr(sharding, "spec", ()))[: len(leading)]
        if any(entries):
            outer[: len(entries)] = entries
            break
    taken = {name for entry in outer for name in spec_axes(entry)}
    free = tuple(name for name in mesh.axis_names if name not in taken)
    if free and _divides(mesh, [free], [size]):
        return NamedSharding(mesh, _spec(*outer, free if len(free) > 1 else free[0]))
    return NamedSharding(mesh, _spec(*outer) if taken else _spec())


def _is_split(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return any(sharding.spec)
    return not sharding.is_fully_replicated


def only_leading(sharding: Any, count: int) -> Any:
    """A `NamedSharding` that splits only its first `count` axes."""
    return NamedSharding(sharding.mesh, _spec(*tuple(sharding.spec)[:count]))

"""Where the vector and the leaves go: their shardings, with any leading axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from treekit._core.compat import is_tracer, spec_axes
from treekit._core.dtypes import Array, Shape


def is_spread(sharding: Sharding | None) -> TypeGuard[Sharding]:
    """Whether a sharding has a mesh or several devices, so that the host can't stand in."""
    return sharding is not None and (
        isinstance(sharding, NamedSharding) or len(sharding.device_set) > 1
    )


def host_serves(sharding: Sharding | None) -> bool:
    """Whether data with this sharding is in the host's memory already, and in one piece."""
    return jax.default_backend() == "cpu" and not is_spread(sharding)


def is_on_host(array: Array) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return not is_tracer(array) and host_serves(array.sharding)


def concrete(sharding: Sharding | None) -> Sharding | None:
    """None in place of a sharding that came from a trace, where a mesh has no devices."""
    is_abstract = isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)
    return None if is_abstract else sharding


def replicated(sharding: Sharding | None) -> Sharding | None:
    """A sharding of any shape of array, whole on each of `sharding`'s devices."""
    return NamedSharding(_mesh(sharding), PartitionSpec()) if is_spread(sharding) else sharding


def _mesh(sharding: Sharding) -> Mesh | AbstractMesh:
    if isinstance(sharding, NamedSharding):
        return sharding.mesh
    return Mesh(np.array(sorted(sharding.device_set, key=operator.attrgetter("id"))), ("devices",))


def same_devices(left: Sharding | None, right: Sharding | None) -> bool:
    """Whether one compiled program can have both shardings."""
    if left is None or right is None or left.memory_kind != right.memory_kind:
        return False
    if isinstance(left, NamedSharding) and isinstance(right, NamedSharding):
        return bool(left.mesh == right.mesh)
    return not is_spread(left) and not is_spread(right) and left.device_set == right.device_set


def with_leading_axes(sharding: Sharding, seen: int, leading: Shape) -> Sharding:
    """A leaf's sharding, which was seen with `seen` leading axes, for these instead."""
    if not isinstance(sharding, NamedSharding):
        return sharding if len(leading) == seen else replicated(sharding) or sharding
    entries = tuple(sharding.spec)
    if len(leading) == seen and _divides(sharding.mesh, entries[:seen], leading):
        return sharding
    inner = entries[seen:]
    spec = PartitionSpec(*[None] * len(leading), *inner) if inner else PartitionSpec()
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _divides(mesh: Mesh | AbstractMesh, entries: Sequence[object], shape: Sequence[int]) -> bool:
    return all(
        size % math.prod(mesh.shape[name] for name in spec_axes(entry)) == 0
        for entry, size in zip(entries, shape)
    )


def vector_sharding(shardings: Iterable[Sharding], leading: Shape, size: int) -> Sharding | None:
    """The sharding of a vector `[*leading, size]` whose leaves, with those axes, have these."""
    placed = list(shardings)
    spread = list(filter(is_spread, placed))
    if not spread:
        return _with_device_memory(placed[0]) if placed else None
    mesh = max(map(_mesh, spread), key=lambda mesh: mesh.size)
    split = [s for s in spread if is_split(s) and _mesh(s) == mesh]
    if not split:
        return NamedSharding(mesh, PartitionSpec())
    outer = [None] * len(leading)
    for sharding in split:
        entries = list(getattr(sharding, "spec", ()))[: len(leading)]
        if any(entries):
            outer[: len(entries)] = entries
            break
    taken = {name for entry in outer for name in spec_axes(entry)}
    free = tuple(name for name in mesh.axis_names if name not in taken)
    if free and _divides(mesh, [free], [size]):
        return NamedSharding(mesh, PartitionSpec(*outer, free if len(free) > 1 else free[0]))
    return NamedSharding(mesh, PartitionSpec(*outer) if taken else PartitionSpec())


def _with_device_memory(sharding: Sharding) -> Sharding:
    if sharding.memory_kind in (None, "device"):
        return sharding
    device: Any = next(iter(sharding.device_set))
    return sharding.with_memory_kind(device.default_memory().kind)


def is_split(sharding: Sharding) -> bool:
    if isinstance(sharding, NamedSharding):
        return any(sharding.spec)
    return not sharding.is_fully_replicated

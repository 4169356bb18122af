"""An argument or a result of `tk.jit` as `jax.jit` sees it: with `Buffers` for each `Fused`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from treekit._core.dtypes import PyTree
from treekit._fuse.fused import Fused, assemble, pack
from treekit._fuse.packing import Buffers

# JAX asks these of every node, so they are in C.
_is_fused = type.__instancecheck__.__get__(Fused)
is_buffers = type.__instancecheck__.__get__(Buffers)


@dataclasses.dataclass(slots=True)
class Crossing:
    """A tree taken apart, so that none of its nodes is ever built around `Buffers`."""

    items: list[Any]
    treedef: Any


jax.tree_util.register_dataclass(Crossing, ["items"], ["treedef"])
jax.tree_util.register_dataclass(Buffers, ["arrays"], ["form", "packing"])


def cross(tree: PyTree, take: Callable[[Fused[Any]], Buffers] = pack) -> PyTree:
    """`tree` itself if it holds no `Fused`, so that a static argument stays what it is."""
    if _is_fused(tree):
        return take(tree)
    items, treedef = jax.tree_util.tree_flatten(tree, _is_fused)
    if not any(map(_is_fused, items)):
        return tree
    return Crossing([take(item) if _is_fused(item) else item for item in items], treedef)


def _fused(buffers: Buffers) -> object:
    if buffers.packing.has_buffers:
        return assemble(buffers.form, None, buffers)
    return assemble(buffers.form, buffers.packing.treedef.unflatten(buffers.arrays))


def arrive(crossed: PyTree, make: Callable[[Buffers], object] = _fused) -> PyTree:
    """The inverse of `cross`."""
    if type(crossed) is Crossing:
        return crossed.treedef.unflatten([make(x) if is_buffers(x) else x for x in crossed.items])
    return make(crossed) if is_buffers(crossed) else crossed


def arrive_each(entries: tuple[PyTree, ...] | list[PyTree]) -> PyTree:
    return type(entries)(map(arrive, entries))

"""An argument or a result of `tk.jit` as `jax.jit` sees it: with `Buffers` for each `Fused`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from treekit._core.dtypes import PyTree
from treekit._fuse.fused import Fused, from_buffers, pack
from treekit._fuse.packing import Buffers

# JAX asks these of every node, so they are in C.
_is_fused = type.__instancecheck__.__get__(Fused)
is_buffers = type.__instancecheck__.__get__(Buffers)


@dataclasses.dataclass(slots=True)
class Crossing:
    """A tree taken apart, so that none of its nodes is ever built around `Buffers`."""

    treedef: Any
    items: Sequence[Any]


# This is quicker than `register_dataclass`, which builds its nodes by keyword.
jax.tree_util.register_pytree_node(Crossing, operator.attrgetter("items", "treedef"), Crossing)
jax.tree_util.register_pytree_node(Buffers, operator.attrgetter("arrays", "statics"), Buffers)


def cross(trees: Iterable[PyTree], take: Callable[[Fused[Any]], Buffers] = pack) -> list[PyTree]:
    """A tree that holds no `Fused` stays what it is, as a static argument must."""
    crossed: list[PyTree] = []
    for tree in trees:
        if _is_fused(tree):
            tree = take(tree)
        else:
            items, treedef = jax.tree_util.tree_flatten(tree, _is_fused)
            if any(map(_is_fused, items)):
                tree = Crossing(treedef, [take(x) if _is_fused(x) else x for x in items])
        crossed.append(tree)
    return crossed


def arrive(crossed: PyTree) -> PyTree:
    """The tree that crossed."""
    if type(crossed) is Crossing:
        items = [from_buffers(x) if type(x) is Buffers else x for x in crossed.items]
        return crossed.treedef.unflatten(items)
    return from_buffers(crossed) if type(crossed) is Buffers else crossed


def arrive_each(entries: tuple[PyTree, ...] | list[PyTree]) -> PyTree:
    return type(entries)(map(arrive, entries))

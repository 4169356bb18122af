"""An argument or a result of `tk.jit` as `jax.jit` sees it: with buffers for each `Fused`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from treekit._core.dtypes import PyTree
from treekit._fuse.form import Form
from treekit._fuse.fused import Fused, assemble
from treekit._fuse.packing import Buffers, Packing

Take = Callable[[Fused[Any]], tuple[Form, Buffers]]
_is_fused = type.__instancecheck__.__get__(Fused)  # JAX asks this of every node, so it is in C


@jax.tree_util.register_pytree_node_class
class Crossing:
    """`treedef` has each `Fused` as a leaf, and `items` has its arrays there.

    `layouts` has the form and the packing of each, by its position.
    """

    def __init__(
        self, treedef: Any, layouts: tuple[tuple[int, Form, Packing], ...], items: Sequence[Any]
    ) -> None:
        self.treedef, self.layouts, self.items = treedef, layouts, items

    @classmethod
    def of(cls, tree: PyTree, take: Take) -> Crossing:
        items, treedef = jax.tree.flatten(tree, _is_fused)
        layouts = []
        for index in itertools.compress(itertools.count(), map(_is_fused, items)):
            form, (packing, arrays) = take(items[index])
            items[index] = tuple(arrays)
            layouts.append((index, form, packing))
        return cls(treedef, tuple(layouts), items)

    @classmethod
    def if_fused(cls, tree: PyTree, take: Take) -> PyTree:
        """`tree` itself if it holds no `Fused`, so that a static argument stays what it is."""
        crossing = cls.of(tree, take)
        return crossing if crossing.layouts else tree

    def packed(self) -> Iterator[Buffers]:
        return (Buffers(packing, self.items[index]) for index, _, packing in self.layouts)

    def rebuild(self, make: Callable[[Form, Buffers], object]) -> PyTree:
        items = list(self.items)
        for index, form, packing in self.layouts:
            items[index] = make(form, Buffers(packing, items[index]))
        return self.treedef.unflatten(items)

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[Any, Any]]:
        return self.items, (self.treedef, self.layouts)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, Any], items: Sequence[Any]) -> Crossing:
        return cls(*static, items)


def arrive(result: Any) -> PyTree:
    """A function's own result, from a `Crossing` or a tuple or list with some in it."""
    if type(result) is Crossing:
        return result.rebuild(_fused)
    return type(result)(map(arrive, result)) if type(result) in (tuple, list) else result


def _fused(form: Form, packed: Buffers) -> object:
    packing, arrays = packed
    if packing.has_buffers:
        return assemble(form, None, packed)
    return assemble(form, packing.treedef.unflatten(packing.cut(arrays)))

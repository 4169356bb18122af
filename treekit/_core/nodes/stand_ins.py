"""Nodes that stand for another tree, as a `Fused` does, and go by that tree's names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError
from treekit._core.nodes.shells import Opened, Shell
from treekit._core.paths import Key


class StandIn(Protocol):
    """A JAX node whose children are only storage. What goes by names opens the original instead."""

    def __treekit_view__(self) -> tuple[PyTree, Callable[[PyTree], StandIn]]:
        """The tree that it stands for, and the function that makes a stand-in for one like it."""


class StandInShell(Shell):
    """The original's root, under the stand-in's class."""

    __slots__ = ("_rebuild", "_static", "data", "keys", "kind", "registry", "root", "type")

    def __init__(
        self, cls: type, root: Shell, original: PyTree, rebuild: Callable[[PyTree], StandIn]
    ) -> None:
        self.type, self.root, self._rebuild = cls, root, rebuild
        self.kind, self.keys, self.data, self.registry = root.kind, root.keys, root.data, "jax"
        self._static = root.static(original)

    def close(self, children: Sequence[object]) -> StandIn:
        return self._rebuild(self.root.close(children))

    def static(self, node: object) -> dict[str, object]:
        return dict(self._static)

    def key_entry(self, index: int) -> Key:
        return self.root.key_entry(index)


def open_stand_in(
    open_node: Callable[[object], Opened | None], as_jax: Callable[[object], Opened], node: StandIn
) -> Opened:
    try:
        original, rebuild = node.__treekit_view__()
    except TreeError:  # `jax.tree.map` has put other things in it
        return as_jax(node)
    opened = open_node(original)
    if opened is None:  # a bare array has no names to go by
        return as_jax(node)
    return StandInShell(type(node), opened[0], original, rebuild), opened[1]

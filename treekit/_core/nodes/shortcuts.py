"""Trees of nothing but dicts, lists, tuples and None, opened and closed at C++'s speed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from treekit._core.nodes.shells import DictShell, NoneShell, SequenceShell, Shell


def has_shortcut(shells: Iterable[Shell]) -> bool:
    """optree takes 1, 1.0 and True for one key, so only string keys will do."""
    return all(
        type(shell) in (SequenceShell, NoneShell)
        or (type(shell) is DictShell and all(type(key) is str for key in shell.keys))
        for shell in shells
    )


class Shortcut:
    """optree's, since JAX's would sort each dict, and on a cycle uses up the recursion limit."""

    def __init__(self, numbered: Any) -> None:
        """`numbered` is such a tree, whose leaves are their own positions."""
        import optree

        self._flatten = optree.tree_flatten
        order, self._treespec = optree.tree_flatten(numbered)
        self.unflatten = self._treespec.unflatten
        self.is_in_order = order == sorted(order)  # not under `optree.dict_insertion_ordered`

    def split(self, tree: Any) -> Sequence[Any] | None:
        try:
            leaves, treespec = self._flatten(tree)
        except RecursionError:  # the long way names the cycle
            return None
        return leaves if treespec == self._treespec else None

"""Trees of nothing but dicts, lists, tuples and None, opened and closed at C++'s speed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from treekit._core.shells import DictShell, NoneShell, SequenceShell, Shell


def has_shortcut(shells: Iterable[Shell]) -> bool:
    """JAX's treedefs take 1, 1.0 and True for one key, so only string keys will do."""
    return all(
        type(shell) in (SequenceShell, NoneShell)
        or (type(shell) is DictShell and all(type(key) is str for key in shell.keys))
        for shell in shells
    )


class Shortcut:
    def __init__(self, numbered: Any) -> None:
        """`numbered` is such a tree, whose leaves are their own positions."""
        import optree

        self._treedef: Any = jax.tree.structure(numbered)
        # optree's, since JAX's would sort each dict.
        order, treespec = optree.tree_flatten(numbered)
        self.unflatten = treespec.unflatten
        self.is_in_order = order == sorted(order)  # not under `optree.dict_insertion_ordered`

    def split(self, tree: Any) -> Sequence[Any] | None:
        try:
            leaves, treedef = jax.tree_util.default_registry.flatten(tree)
            return leaves if treedef == self._treedef else None
        except Exception:  # such as a cycle; the long way names it
            return None

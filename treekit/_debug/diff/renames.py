"""Pairing the keys of two nodes: those that are the same, and those that look renamed."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from treekit._core.nodes.statics import same_static
from treekit._core.nodes.walker import Node
from treekit._core.paths import Key, key_text
from treekit._debug.arrays import array_type
from treekit._debug.tree import Tree

Orphans = dict[int, tuple[Key, Node]]
"""The children that only one side has: for each one's index, its key and its node."""
_MOST_PAIRS = 400  # past this, trying every pair of names would take quadratic time


def match_keys(left: Sequence[Key], right: Sequence[Key]) -> list[int | None]:
    """For each left key, its index on the right. `1`, `1.0` and `True` are three keys."""
    buckets: dict[int, list[int]] = {}
    for index, key in enumerate(right):
        buckets.setdefault(hash(key), []).append(index)
    return [
        next((i for i in buckets.get(hash(key), ()) if _same_key(key, right[i])), None)
        for key in left
    ]


def _same_key(left: Key, right: Key) -> bool:
    if isinstance(left, str) and isinstance(right, str):
        return str.__eq__(left, right)  # NumPy's strings and string enums are the same names
    return same_static(left, right)


class _Orphan(NamedTuple):
    position: int
    name: str
    node: Node


def find_renames(
    trees: tuple[Tree, Tree],
    left: Orphans,
    right: Orphans,
    same_content: Callable[[Node, Node], bool],
) -> dict[int, int]:
    """Which children that only the left has look like which that only the right has."""
    sides = [
        [_Orphan(index, key_text(key)[-80:].lower(), node) for index, (key, node) in side.items()]
        for side in (left, right)
    ]
    groups: dict[Hashable, tuple[list[_Orphan], list[_Orphan]]] = {}
    for side, orphans in enumerate(sides):
        for orphan in orphans:
            groups.setdefault(_leaf_shapes(trees[side], orphan.node), ([], []))[side].append(orphan)
    renames: dict[int, int] = {}
    for olds, news in groups.values():
        renames |= _pair_names(olds, news, cutoff=0.6)
        olds, news = _unpaired(olds, news, renames)
        if len(olds) == len(news) == 1 and same_content(olds[0].node, news[0].node):
            renames[olds[0].position] = news[0].position
    return renames | _pair_names(*_unpaired(sides[0], sides[1], renames), cutoff=0.8)


def _leaf_shapes(tree: Tree, node: Node) -> tuple[object, ...]:
    """What a subtree keeps when it is renamed, even if it is trained too."""
    leaves = (leaf.value for leaf in tree.leaves(node))
    return tuple(array.shape if (array := array_type(leaf)) else type(leaf) for leaf in leaves)


def _unpaired(
    olds: list[_Orphan], news: list[_Orphan], renames: dict[int, int]
) -> tuple[list[_Orphan], list[_Orphan]]:
    taken = {renames[old.position] for old in olds if old.position in renames}
    return (
        [old for old in olds if old.position not in renames],
        [new for new in news if new.position not in taken],
    )


def _pair_names(olds: list[_Orphan], news: list[_Orphan], cutoff: float) -> dict[int, int]:
    if len(olds) * len(news) <= _MOST_PAIRS:
        pairs = list(itertools.product(olds, news))
    else:  # many keys renamed at once, as by a new prefix, keep their order
        pairs = list(zip(olds, news)) if len(olds) == len(news) else []
    scored = [(_likeness(old.name, new.name), old.position, new.position) for old, new in pairs]
    renames: dict[int, int] = {}
    taken = set()
    for likeness, old, new in sorted(scored, key=lambda item: -item[0]):
        if likeness >= cutoff and old not in renames and new not in taken:
            renames[old] = new
            taken.add(new)
    return renames


def _likeness(old: str, new: str) -> float:
    short, long = sorted((old, new), key=len)
    if len(short) > 2 and short in long:
        return 0.8 + 0.2 * len(short) / len(long)
    return difflib.SequenceMatcher(None, old, new).ratio()

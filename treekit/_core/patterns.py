"""Picking leaves by pattern or by predicate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from treekit._core.errors import tree_error
from treekit._core.leaves import dtype_kind, is_shaped
from treekit._core.nodes.registries import Openers
from treekit._core.nodes.walker import Node, walk_values
from treekit._core.paths import Path, show_value

Selector: TypeAlias = "str | Path | Callable[[Node], Any] | Iterable[Selector]"


def is_inexact_array(node: Any) -> bool:
    """Whether a `Node`, or a bare value, is a float or complex array.

    >>> tk.select({"w": np.ones(1), "step": np.int32(3), "rate": 0.1}, tk.is_inexact_array)
    {Path(('w',)): array([1.])}
    """
    if isinstance(node, Node):
        if not node.is_leaf:
            return False
        node = node.value
    return is_shaped(node) and dtype_kind(node.dtype) in ("float", "complex")


class Pattern:
    """Dot-separated segments, where `*` is a segment or part of one and `**` any number.

    It reads a name a segment at a time. A state is the set of positions in the pattern that
    the segments so far can lead to, so no input makes it backtrack.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._segments = text.split(".") if text else []
        self._pieces = [segment.split("*") for segment in self._segments]
        self.start = self._past_empty_runs({0})

    def _past_empty_runs(self, positions: set[int]) -> frozenset[int]:
        for position, segment in enumerate(self._segments):
            if segment == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def matched(self, state: frozenset[int]) -> bool:
        return len(self._segments) in state

    def advance(self, state: frozenset[int], name: str) -> frozenset[int]:
        """Read `name`, and stop as soon as the pattern matches."""
        for segment in name.split("."):
            if not state or self.matched(state):
                break
            reached = set()
            for position in state:
                if self._segments[position] == "**":
                    reached.add(position)
                elif _fits(self._pieces[position], segment):
                    reached.add(position + 1)
            state = self._past_empty_runs(reached)
        return state

    def picks(self, name: str) -> bool:
        """Whether the pattern matches the leaf `name`, or a node above it."""
        return self.matched(self.advance(self.start, name))


def _fits(pieces: list[str], segment: str) -> bool:
    """Whether `segment` is `pieces` with anything between them."""
    if len(pieces) == 1:
        return segment == pieces[0]
    first, *middle, last = pieces
    position, end = len(first), len(segment) - len(last)
    if position > end or not segment.startswith(first) or not segment.endswith(last):
        return False
    for piece in middle:
        position = segment.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


def selectors(selector: Any, tree: Any = None, registry: str = "auto") -> list[Any]:
    """A selector's alternatives: patterns, paths and predicates."""
    if isinstance(selector, (str, Path)) or callable(selector):
        return [selector]
    if isinstance(selector, tuple) and _is_path(tree, selector, registry):
        return [Path(selector)]
    if isinstance(selector, (list, tuple, set, frozenset)):
        return [part for item in selector for part in selectors(item, tree, registry)]
    raise tree_error(
        None,
        f"{show_value(selector)} is not a pattern, a path or a predicate.",
        'Pass a pattern such as "**.kernel", a function of a Node, or a list of those.',
    )


def _is_path(tree: Any, items: tuple[Any, ...], registry: str) -> bool:
    """A tuple of strings may be one path's keys or several patterns. The tree tells which."""

    def picks(selector: Any) -> bool:
        return any(picked for _, picked in mark_leaves(tree, selector, registry))

    if any(isinstance(item, int) for item in items):
        return True
    if len(items) < 2 or not all(isinstance(item, str) for item in items) or not picks(Path(items)):
        return False
    if all(map(picks, items)):
        raise tree_error(
            items,
            f"{show_value(items)} fits both as one path and as {len(items)} patterns.",
            "Write the path as a dotted name, or the patterns as a list.",
        )
    return True


def mark_leaves(tree: Any, selector: Selector, registry: str) -> Iterator[tuple[Node, bool]]:
    """Each leaf, in order, and whether `selector` picks it."""
    parts = selectors(selector, tree, registry)
    patterns = [Pattern(part) for part in parts if isinstance(part, str)]
    paths = {part for part in parts if isinstance(part, Path)}
    predicates = [part for part in parts if callable(part)]
    ancestors: list[tuple[Node, bool, list[frozenset[int]]]] = []
    for node in walk_values(tree, Openers(registry)):
        while ancestors and ancestors[-1][0] is not node._parent:
            ancestors.pop()
        if ancestors:
            parent, picked, states = ancestors[-1]
            if patterns and not picked:
                name = str(parent.keys[node._index])
                states = [pattern.advance(state, name) for pattern, state in zip(patterns, states)]
        else:
            picked, states = False, [pattern.start for pattern in patterns]
        picked = (
            picked
            or any(map(Pattern.matched, patterns, states))
            or (bool(paths) and node.path in paths)
            or any(predicate(node) for predicate in predicates)
        )
        if node.is_leaf:
            yield node, picked
        else:
            ancestors.append((node, picked, states))

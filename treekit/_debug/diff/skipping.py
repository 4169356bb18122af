"""Which places `diff` leaves out."""

from __future__ import annotations

from collections.abc import Sequence

from treekit._core.paths import Key, Path, key_text
from treekit._core.patterns import Patterns
from treekit._core.selection import Choice, Picked, Selector, ask, choices_in, is_instance
from treekit._debug.tree import Tree

Place = tuple[Key, ...]


class Skips:
    """It goes by paths and not by leaves, since a static field or a missing node can be skipped."""

    def __init__(self, choices: Sequence[Choice], trees: Sequence[Tree]) -> None:
        self._patterns = Patterns(choices)
        self._paths = {choice for choice in choices if isinstance(choice, Path)}
        for choice in filter(callable, choices):
            self._paths.update(
                node.path
                for tree in trees
                for node in tree.nodes
                if (
                    is_instance(node.value, choice)
                    if isinstance(choice, type)
                    else ask(choice, node)
                )
            )

    @classmethod
    def of(cls, skip: Selector | None, trees: Sequence[Tree]) -> Skips | None:
        def picker(choices: list[Choice]) -> Picked:
            paths = {node.path for tree in trees for node in tree.nodes}
            patterns = cls(choices, ())._patterns
            used = {choices[i] for path in paths for i in patterns.matches(str(path))} | paths
            return Picked([], [choice for choice in choices if choice not in used])

        choices = [] if skip is None else choices_in(skip, picker)
        return cls(choices, trees) if choices else None

    def covers(self, path: Place, is_leaf: bool = False) -> bool:
        if self._paths and any(path[:stop] in self._paths for stop in range(len(path) + 1)):
            return True
        state = self._patterns.start
        for key in path:
            state = state[key_text(key)]
        return bool(state.leaf_matches if is_leaf else state.matches)

"""Patterns of dotted names, many at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from treekit._core.libraries import VARIABLE_KEY

Matches: TypeAlias = frozenset[int]
"""The numbers of the patterns, or other choices, that pick a node."""
_MOST_NAMES_KEPT = 1024


class Patterns:
    """Dot-separated segments, where `*` is a segment or part of one and `**` any number.

    It reads a name a segment at a time, from one `State` to the next. So no input makes it
    backtrack, and a thousand literal names cost no more to try than one.
    """

    def __init__(self, texts: Iterable[object]) -> None:
        """Matches are positions in `texts`, of which all but the strings are passed over."""
        root = _Prefix(is_literal=True)
        for number, text in enumerate(texts):
            if isinstance(text, str):
                step = root
                for segment in text.split(".") if text else ():
                    step = step.extend(segment)
                step.ends.append(number)
        self.start = _state([root], frozenset(), {})
        self.start.leaf_matches = self.start.matches

    def matches(self, name: str) -> Matches:
        """The patterns that match the leaf `name`, or a node above it."""
        return self.start[name].leaf_matches


class _Prefix:
    """A place that some patterns have reached. Those that begin alike share their steps."""

    __slots__ = ("after_literal", "after_wildcard", "any_depth", "ends", "is_literal", "repeats")

    def __init__(self, is_literal: bool, repeats: bool = False) -> None:
        self.after_literal: dict[str, _Prefix] = {}
        self.after_wildcard: dict[tuple[str, ...], _Prefix] = {}
        self.any_depth: _Prefix | None = None
        self.ends: list[int] = []
        self.is_literal, self.repeats = is_literal, repeats

    def extend(self, segment: str) -> _Prefix:
        if segment == "**":
            self.any_depth = self.any_depth or _Prefix(False, repeats=True)
            return self.any_depth
        if "*" in segment:
            return self.after_wildcard.setdefault(tuple(segment.split("*")), _Prefix(False))
        return self.after_literal.setdefault(segment, _Prefix(self.is_literal))


class State(dict[str, "State"]):
    """The steps that a name has led to. `state[key]` reads on, and remembers where that leads."""

    __slots__ = ("_all", "_next", "_steps", "leaf_matches", "matches")

    def __init__(self, steps: list[_Prefix], matches: Matches, states: dict[object, State]) -> None:
        self._steps, self._all = steps, states
        self._next: dict[tuple[_Prefix, ...], State] = {}
        self.matches = matches.union(*[step.ends for step in steps])
        """The patterns that match the name so far, or a part from its start."""
        values = [step.after_literal.get(VARIABLE_KEY) for step in steps if step.is_literal]
        self.leaf_matches = self.matches.union(*[step.ends for step in values if step])
        """Those, if it is a leaf's: an NNX variable's name finds a bare leaf too."""

    def __missing__(self, name: str) -> State:
        if "." in name:
            state = self
            for segment in name.split("."):
                state = state[segment]
            return state
        reached = []
        for step in self._steps:
            if name in step.after_literal:
                reached.append(step.after_literal[name])
            for pieces in step.after_wildcard:
                if _fits(pieces, name):
                    reached.append(step.after_wildcard[pieces])
        if (known := self._next.get(key := tuple(reached))) is None:
            reached += [step for step in self._steps if step.repeats]
            known = self._next[key] = _state(reached, self.matches, self._all)
        if len(self) < _MOST_NAMES_KEPT:
            self[name] = known
        return known


def _state(steps: list[_Prefix], matches: Matches, states: dict[object, State]) -> State:
    for step in steps:
        if step.any_depth is not None:  # `**` may stand for no segment
            steps.append(step.any_depth)
    if (key := (frozenset(steps), matches)) not in states:
        states[key] = State(list(key[0]), matches, states)
    return states[key]


def _fits(pieces: tuple[str, ...], segment: str) -> bool:
    """Whether `segment` is `pieces` with anything between them."""
    position, end = len(pieces[0]), len(segment) - len(pieces[-1])
    if position > end or not segment.startswith(pieces[0]) or not segment.endswith(pieces[-1]):
        return False
    for piece in pieces[1:-1]:
        position = segment.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True

"""Patterns of dotted names, many at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from treekit._core.peers import VARIABLE_KEY


class _Step:
    """A place that some patterns have reached. Those that begin alike share their steps."""

    __slots__ = ("after_literal", "after_wildcard", "any_depth", "ends", "is_literal", "repeats")

    def __init__(self, is_literal: bool, repeats: bool = False) -> None:
        self.after_literal: dict[str, _Step] = {}
        self.after_wildcard: dict[tuple[str, ...], _Step] = {}
        self.any_depth: _Step | None = None
        self.ends: list[int] = []
        self.is_literal, self.repeats = is_literal, repeats

    def extend(self, segment: str) -> _Step:
        if segment == "**":
            self.any_depth = self.any_depth or _Step(False, repeats=True)
            return self.any_depth
        if "*" in segment:
            return self.after_wildcard.setdefault(tuple(segment.split("*")), _Step(False))
        return self.after_literal.setdefault(segment, _Step(self.is_literal))


State: TypeAlias = frozenset[_Step]
Matches: TypeAlias = frozenset[int]


class Patterns:
    """Dot-separated segments, where `*` is a segment or part of one and `**` any number.

    It reads a name a segment at a time, and a state is the steps that it may be at. So no input
    makes it backtrack, and a thousand literal names cost no more to try than one.
    """

    def __init__(self, texts: Mapping[int, str]) -> None:
        """Matches are reported by the numbers that `texts` has the patterns under."""
        root = _Step(is_literal=True)
        for number, text in texts.items():
            step = root
            for segment in text.split(".") if text else ():
                step = step.extend(segment)
            step.ends.append(number)
        self.start = _past_empty_runs([root] if texts else [])
        self.matches_root = _ends(self.start)

    def advance(self, state: State, name: str, is_leaf: bool) -> tuple[State, Matches]:
        """Read a key's `name`. Also gives the patterns that match it, or a part from its start."""
        matches: Matches = frozenset()
        for segment in name.split("."):
            if not state:
                break
            reached = [step for step in state if step.repeats]
            for step in state:
                if segment in step.after_literal:
                    reached.append(step.after_literal[segment])
                wildcards = step.after_wildcard.items()
                reached += [after for pieces, after in wildcards if _fits(pieces, segment)]
            state = _past_empty_runs(reached)
            matches |= _ends(state)
        if is_leaf:  # an NNX variable's name finds a bare leaf too
            values = (step.after_literal.get(VARIABLE_KEY) for step in state if step.is_literal)
            matches |= _ends(filter(None, values))
        return state, matches

    def matches(self, name: str) -> Matches:
        """The patterns that match the leaf `name`, or a node above it."""
        return self.matches_root | self.advance(self.start, name, True)[1]


def _past_empty_runs(steps: list[_Step]) -> State:
    for step in steps:
        if step.any_depth is not None:
            steps.append(step.any_depth)
    return frozenset(steps)


def _ends(steps: Iterable[_Step]) -> Matches:
    return frozenset(number for step in steps for number in step.ends)


def _fits(pieces: tuple[str, ...], segment: str) -> bool:
    """Whether `segment` is `pieces` with anything between them."""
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

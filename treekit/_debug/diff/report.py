"""Differences as lines to read: structure first, and like differences folded into one line."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from treekit._core.numbered import fold_names, reading_order
from treekit._core.paths import printable, show_path

if TYPE_CHECKING:
    from treekit._debug.diff.differences import Difference

_ONE_SIDED = ("only_left", "only_right")
_WHOLESALE = ("dtype", "weak_type", "sharding")  # these tend to change for a whole model at once
_STAGES = ((*_ONE_SIDED, "type", "static"), ("shape",), _WHOLESALE, ("value",))
_SHORTEST_RUN = 3
_FEW_NAMES = 4  # up to this many unrelated names are easier to read on lines of their own
_FEW_VALUES = 20  # up to this many errors are each shown, so that their growth can be seen
_LONGEST_LABEL = 120


def report_lines(differences: Sequence[Difference]) -> list[str]:
    lines: list[str] = []
    for kinds in _STAGES:
        stage = [difference for difference in differences if difference.kind in kinds]
        names = [show_path(difference.path) for difference in stage]
        order = reading_order(names)
        stage, names = [stage[i] for i in order], [names[i] for i in order]
        groups: dict[Hashable, list[int]] = {}
        for index, difference in enumerate(stage):
            groups.setdefault(_likeness(difference, len(stage)), []).append(index)
        placed = [
            (group[position], line)
            for group in groups.values()
            for position, line in _fold([stage[i] for i in group], [names[i] for i in group])
        ]
        lines += [line for _, line in sorted(placed)]
    return lines


def _likeness(difference: Difference, count: int) -> Hashable:
    """Differences may share a line if this is the same."""
    kind, path, words = difference.kind, difference.path, difference._words
    if kind in _ONE_SIDED and path and type(path[-1]) is int and not words.endswith("?)"):
        return kind  # the end of a longer list, whatever its items are
    if difference.error is not None and count > _FEW_VALUES:
        return kind, difference.error == math.inf  # a NaN must not hide among small errors
    return kind, words


def _fold(group: list[Difference], names: list[str]) -> Iterator[tuple[int, str]]:
    """The lines for like differences, each with the position of its first."""
    if len(group) > _FEW_NAMES and len({difference._words for difference in group}) == 1:
        folds = fold_names(names, only_numbers=False)
        label = ", ".join(fold.label for fold in folds)
        if len(label) > _LONGEST_LABEL and group[0].kind in _WHOLESALE:
            short = [fold for fold in folds if len(fold.label) <= _LONGEST_LABEL]
            most = max(short or fold_names(names), key=lambda fold: len(fold.indices))
            rest = len(group) - len(most.indices)
            label = printable(most.label, _LONGEST_LABEL) + f" and {rest:,} more" * bool(rest)
        if len(label) <= _LONGEST_LABEL or group[0].kind in _WHOLESALE:
            yield 0, f"{label}: {_summary(group)}"
            return
    for label, indices in fold_names(names):
        if len(indices) < _SHORTEST_RUN:
            yield from ((index, str(group[index])) for index in indices)
        else:
            yield min(indices), f"{printable(label, 300)}: {_summary([group[i] for i in indices])}"


def _summary(run: list[Difference]) -> str:
    words = run[0]._words or run[0].kind
    are_alike = all(difference._words == run[0]._words for difference in run)
    if run[0].kind in _ONE_SIDED:
        side, _, what = words.partition(": ")
        return f"{side}: {len(run):,} × {what}" if are_alike else f"{side}: {len(run):,} items"
    if are_alike:
        return f"{words} ({len(run):,} times)"
    worst = max(run, key=lambda difference: difference.error or 0)
    details = worst._words.removeprefix("values: ").removeprefix("value ")
    return f"values differ in {len(run):,} leaves, most in {show_path(worst.path)}: {details}"

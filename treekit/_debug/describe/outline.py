"""The rows of a description: like children folded into one, and every figure put into words."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from treekit._core.paths import show_value
from treekit._debug.describe.profiles import Profile
from treekit._debug.describe.runs import find_runs
from treekit._debug.describe.stats import Stats, merge
from treekit._debug.wording import show_bytes, show_count, show_scaled, show_shape

Role = Literal["key", "class", "leaf", "note", "stats", "alarm", "plain"]


class Span(NamedTuple):
    text: str
    role: Role


@dataclasses.dataclass(slots=True)
class Row:
    """`label: title`, then notes that wrap, and two columns of totals."""

    depth: int
    is_last: bool
    label: str
    title: Span
    notes: list[Span]
    size: str
    nbytes: str
    has_children: bool


class _Group(NamedTuple):
    """Siblings that share a row. Inside a folded run, `members` has every copy of each."""

    label: str
    members: list[Profile]
    siblings: int


def outline(root: Profile, depth: int | None, shows_places: bool) -> list[Row]:
    """The rows, parents first."""
    rows = []
    pending = [(_Group("", [root], 1), 0, True)]
    while pending:
        group, level, is_last = pending.pop()
        first = group.members[0]
        is_cut = level == depth and bool(first.children)
        below = [] if is_cut else list(_fold(group.members))
        title = _times(group.siblings) + first.title
        if _is_only_a_run(group, below) and (depth is None or level + 1 < depth):
            # The container and its one run make one row: `layers.0 … 47`.
            run = below[0]
            group = run._replace(label=f"{group.label}.{run.label}")
            first = run.members[0]
            title = f"{title} of {_times(run.siblings)}{first.title}"
            below = list(_fold(group.members))
        label = group.label if level == 0 or group.label else "''"
        role: Role = "class" if first.is_node else "leaf"
        notes = _notes(group, is_cut, shows_places)
        size = show_scaled(first.size * group.siblings) if first.arrays else ""
        nbytes = show_bytes(first.nbytes * group.siblings) if first.arrays else ""
        rows.append(Row(level, is_last, label, Span(title, role), notes, size, nbytes, bool(below)))
        pending += [(child, level + 1, not i) for i, child in enumerate(reversed(below))]
    return rows


def _times(count: int) -> str:
    return f"{count:,} × " if count > 1 else ""


def _is_only_a_run(group: _Group, below: list[_Group]) -> bool:
    first = group.members[0]
    return (
        len(below) == 1
        and below[0].siblings > 1
        and below[0].label[0].isdigit()
        and group.siblings == 1
        and bool(group.label)
        and not (first.notes or first.marks)
    )


def _fold(parents: list[Profile]) -> Iterator[_Group]:
    """The children of `parents`, which are all alike, in groups that are alike too."""
    first = parents[0]
    for label, indices in find_runs(first.keys, first.children):
        members = [parent.children[index] for parent in parents for index in indices]
        yield _Group(label, members, len(indices))


def _notes(group: _Group, is_cut: bool, shows_places: bool) -> list[Span]:
    first = group.members[0]
    notes = [Span(note, "note") for note in first.notes]
    if first.scalar is not None:
        notes.append(Span(_show_scalars([member.scalar for member in group.members]), "plain"))
    if shows_places and first.place is not None:
        notes.append(Span(first.place if " " in first.place else f"on {first.place}", "note"))
    if is_cut:
        notes.append(Span(f"… {show_count(len(first.children), 'child', 'children')}", "note"))
    if stats := merge(member.stats for member in group.members):
        if stats.finite and (is_cut or not first.is_node):
            notes += [Span(text, "stats") for text in _show_finite(stats, len(group.members))]
        if stats.nans:
            notes.append(Span(f"{stats.nans:,} NaN{_show_first_nan(group, stats)}", "alarm"))
        if stats.infinities:
            notes.append(Span(f"{stats.infinities:,} inf", "alarm"))
    return notes + [Span(f"({mark})", "alarm") for mark in first.marks]


def _show_scalars(values: list[object]) -> str:
    distinct = list(dict.fromkeys(values))
    numbers = [x for x in distinct if isinstance(x, (int, float)) and x == x]
    if len(numbers) == len(distinct) > 3:
        return f"{show_value(min(numbers), 24)} to {show_value(max(numbers), 24)}"
    shown = [show_value(value, 40 if len(distinct) == 1 else 16) for value in distinct[:3]]
    return ", ".join(shown + ["…"] * (len(distinct) > 3))


def _show_finite(stats: Stats, members: int) -> list[str]:
    """The norm is a typical member's, so that it compares with that of a layer outside the run."""
    low, high = (str(x) if isinstance(x, int) else f"{x:.3g}" for x in (stats.low, stats.high))
    if stats.finite == 1:
        return [f"= {low}"]
    spread = f"all {low}" if stats.low == stats.high else f"[{low}, {high}] mean {stats.mean:.3g}"
    return [spread, f"norm {stats.norm / members**0.5:.3g}"] if stats.norm else [spread]


def _show_first_nan(group: _Group, pooled: Stats) -> str:
    """In a run every member has a NaN, and this is the first member's."""
    first = group.members[0]
    if not first.shape or not first.stats or first.stats.first_nan is None:
        return ""
    index = show_shape(map(int, np.unravel_index(first.stats.first_nan, first.shape)))
    return f" at {index}" if pooled.nans == 1 else f", first at {index}"

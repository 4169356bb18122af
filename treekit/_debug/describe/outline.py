"""The picture's rows: like children folded into one, and every figure put into words."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from treekit._core.paths import printable, show_value
from treekit._debug.describe.profiles import Profile
from treekit._debug.describe.stats import Stats, merge
from treekit._debug.wording import show_count

Role = Literal["key", "class", "leaf", "note", "stats", "alarm", "plain"]
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)
_LONGEST_KEY = 48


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
        size = (
            _scaled(first.size * group.siblings, ("", "K", "M", "G", "T")) if first.arrays else ""
        )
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
    for label, indices in _runs(first.keys, first.children):
        members = [parent.children[index] for parent in parents for index in indices]
        yield _Group(label, members, len(indices))


def _runs(keys: Sequence[str], children: Sequence[Profile]) -> Iterator[tuple[str, list[int]]]:
    # Keys that differ only in their last number are a family. JAX sorts "10" before "2"; we don't.
    families: dict[Any, list[tuple[int, int]]] = {}
    for index, key in enumerate(keys):
        if len(key) <= 200 and (match := _NUMBERED.fullmatch(key)):
            families.setdefault((match[1], match[3]), []).append((int(match[2]), index))
        else:
            families[index] = [(0, index)]
    for family in families.values():
        for run in _family_runs(sorted(family), children) if len(family) > 1 else [family]:
            indices = [index for _, index in run]
            names = [printable(keys[index], _LONGEST_KEY) for index in indices[:2] + indices[-1:]]
            if len(run) == 1:
                yield names[0], indices
            elif run[1][0] - run[0][0] == 1:
                yield printable(f"{names[0]} … {names[-1]}", _LONGEST_KEY), indices
            else:
                yield printable(f"{names[0]}, {names[1]} … {names[-1]}", _LONGEST_KEY), indices


def _family_runs(
    family: list[tuple[int, int]], children: Sequence[Profile]
) -> list[list[tuple[int, int]]]:
    """Split `(number, index)` pairs into runs: neighbours first, then every second or third."""
    runs = []
    loners: dict[int, list[tuple[int, int]]] = {}
    neighbours = itertools.groupby(
        enumerate(family), lambda item: (item[1][0] - item[0], children[item[1][1]].likeness)
    )
    for (_, likeness), items in neighbours:
        run = [pair for _, pair in items]
        child = children[run[0][1]]
        shortest = 2 if child.children else 4 if child.scalar is None else 8
        if len(run) >= shortest:
            runs.append(run)
        else:
            loners.setdefault(likeness, []).extend(run)
    for alike in loners.values():
        steps = {after[0] - before[0] for before, after in itertools.pairwise(alike)}
        is_periodic = len(alike) >= 4 and len(steps) == 1 and min(steps) > 1
        runs += [alike] if is_periodic else [[pair] for pair in alike]
    return sorted(runs, key=lambda run: run[0])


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
            notes.append(Span(_show_range(stats), "stats"))
        counts = (stats.nans, "NaN"), (stats.infinities, "inf")
        notes += [Span(f"{count:,} {name}", "alarm") for count, name in counts if count]
    return notes + [Span(f"({mark})", "alarm") for mark in first.marks]


def _show_scalars(values: list[Any]) -> str:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 3 and type(values[0]) in (int, float) and all(v == v for v in distinct):
        return f"{show_value(min(distinct), 24)} to {show_value(max(distinct), 24)}"
    shown = [show_value(value, 40 if len(distinct) == 1 else 16) for value in distinct[:3]]
    return ", ".join(shown + ["…"] * (len(distinct) > 3))


def _show_range(stats: Stats) -> str:
    low, high = (str(x) if isinstance(x, int) else f"{x:.3g}" for x in (stats.low, stats.high))
    if stats.low == stats.high:
        return f"all {low}" if stats.finite > 1 else f"= {low}"
    return f"[{low}, {high}] mean {stats.mean:.3g}"


def _scaled(number: int, units: Sequence[str]) -> str:
    value, power = float(number), 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}{units[power]}"


def show_bytes(nbytes: int) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB"))

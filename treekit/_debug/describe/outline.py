"""The rows of a description: like children folded into one, and every figure put into words."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from treekit._core.leaves import show_shape
from treekit._core.numbered import families_of, reading_order, show_run
from treekit._core.paths import printable, show_value
from treekit._debug.describe.profiles import Profile
from treekit._debug.describe.stats import Stats, merge
from treekit._debug.wording import show_bytes, show_count, show_scaled

_LONGEST_KEY = 48
_DIGIT = re.compile("[0-9]")
_FAR = 100  # times larger or smaller than its siblings' median
Role = Literal["key", "class", "leaf", "note", "stats", "alarm", "plain"]


class Phrase(NamedTuple):
    text: str
    role: Role


Span = Phrase  # its name in a pickled `Description` of 0.2.0


@dataclasses.dataclass(slots=True)
class Row:
    """`label: title`, then notes that wrap, and two columns of totals."""

    depth: int
    is_last: bool
    label: str
    title: Phrase
    notes: list[Phrase]
    size: str
    nbytes: str
    has_children: bool


class _Siblings(NamedTuple):
    """Siblings that share a row. Inside a folded run, `members` has every copy of each."""

    label: str
    members: list[Profile]
    siblings: int


def outline(root: Profile, depth: int | None, shows_places: bool) -> list[Row]:
    """The rows, parents first."""
    rows = []
    pending = [(_Siblings("", [root], 1), 0, True)]
    while pending:
        group, level, is_last = pending.pop()
        first = group.members[0]
        is_cut = level == depth and bool(first.children)
        below = _fold(group.members) if first.children and not is_cut else []
        title = _times(group.siblings) + first.title
        if len(below) == 1 and level + 1 != depth and _is_only_a_run(group, below[0]):
            # The container and its one run make one row: `layers.0 … 47`.
            run = below[0]
            group = run._replace(label=f"{group.label}.{run.label}")
            first = run.members[0]
            title = f"{title} of {_times(run.siblings)}{first.title}"
            below = _fold(group.members)
        label = group.label if level == 0 or group.label else "''"
        role: Role = "class" if first.is_node else "leaf"
        notes = _notes(group, is_cut, shows_places)
        size = show_scaled(first.size * group.siblings) if first.arrays else ""
        nbytes = show_bytes(first.nbytes * group.siblings) if first.arrays else ""
        rows.append(
            Row(level, is_last, label, Phrase(title, role), notes, size, nbytes, bool(below))
        )
        pending += [(child, level + 1, not i) for i, child in enumerate(reversed(below))]
    return rows


def _times(count: int) -> str:
    return f"{count:,} × " if count > 1 else ""


def _is_only_a_run(group: _Siblings, only: _Siblings) -> bool:
    first = group.members[0]
    is_plain = group.siblings == 1 and bool(group.label) and not (first.notes or first.marks)
    return is_plain and only.siblings > 1 and only.label[0].isdigit()


def _fold(parents: list[Profile]) -> list[_Siblings]:
    """The children of `parents`, which are all alike, in groups that are alike too."""
    parents = list(dict.fromkeys(parents))
    return [
        _Siblings(label, [parent.children[i] for parent in parents for i in indices], len(indices))
        for label, indices in _find_runs(parents[0].keys, parents[0].children)
    ]


def _find_runs(keys: Sequence[str], children: Sequence[Profile]) -> Iterator[tuple[str, list[int]]]:
    """Each row's label, and the indices of the children in it."""
    if not _DIGIT.search("".join(keys)):
        yield from ((printable(key, _LONGEST_KEY), [index]) for index, key in enumerate(keys))
        return
    families: dict[Hashable, list[tuple[int, int]]] = {}
    numbered = families_of(keys)
    for index in reading_order(keys):
        family, number = numbered[keys[index]]
        families.setdefault(family if len(family) > 1 else index, []).append((number, index))
    for members in families.values():
        for run in _split(sorted(members), children) if len(members) > 1 else [members]:
            if len(run) == 1:
                yield printable(keys[run[0][1]], _LONGEST_KEY), [run[0][1]]
                continue
            names = [printable(keys[index], _LONGEST_KEY) for _, index in (*run[:2], run[-1])]
            label = show_run(names, run[1][0] - run[0][0])
            yield printable(label, _LONGEST_KEY), [index for _, index in run]


def _split(
    family: list[tuple[int, int]], children: Sequence[Profile]
) -> list[list[tuple[int, int]]]:
    """Split `(number, index)` pairs into runs: neighbours first, then every second or third."""
    runs = []
    classes = _classes([children[index] for _, index in family])
    loners: dict[Hashable, list[tuple[int, int]]] = {}
    neighbours = itertools.groupby(range(len(family)), lambda i: (family[i][0] - i, classes[i]))
    for (_, likeness), positions in neighbours:
        run = [family[position] for position in positions]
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


def _classes(siblings: list[Profile]) -> list[Hashable]:
    """Siblings share a class if they are alike, and their arrays are of much the same scale."""
    alike: dict[int, list[Profile]] = {}
    for sibling in siblings:
        if sibling.stats:
            alike.setdefault(sibling.likeness, []).append(sibling)
    distances: dict[Profile, tuple[float, ...]] = {}
    for members in alike.values():
        if len(members) > 1:
            # Array by array, since a healthy bias would hide a kernel that has vanished.
            columns = map(_distances, zip(*map(_array_stats, members)))
            distances.update(zip(members, zip(*columns)))
    return [(sibling.likeness, distances.get(sibling)) for sibling in siblings]


def _array_stats(profile: Profile) -> Iterator[Stats]:
    pending = [profile]
    while pending:
        profile = pending.pop()
        pending += profile.children
        if profile.stats and not profile.is_node:
            yield profile.stats


def _distances(column: Sequence[Stats]) -> list[float]:
    """How many whole factors of `_FAR` lie between each one's scale and the median."""
    scales = [min(stats.scale, 1e308) for stats in column]
    median = statistics.median_low(scales)

    def distance(scale: float) -> float:
        if scale and median:
            return math.trunc((math.log(scale) - math.log(median)) / math.log(_FAR))
        # One or two elements may well be zero by chance.
        return 0 if scale == median or (not scale and column[0].finite < 3) else math.inf

    return list(map(distance, scales))


def _notes(group: _Siblings, is_cut: bool, shows_places: bool) -> list[Phrase]:
    first = group.members[0]
    notes = [Phrase(note, "note") for note in first.notes]
    if first.scalar is not None:
        notes.append(Phrase(_show_scalars([member.scalar for member in group.members]), "plain"))
    if shows_places and first.place is not None:
        notes.append(Phrase(first.place if " " in first.place else f"on {first.place}", "note"))
    if is_cut:
        notes.append(Phrase(f"… {show_count(len(first.children), 'child', 'children')}", "note"))
    if first.stats and (stats := merge([member.stats for member in group.members])):
        if stats.finite and (is_cut or not first.is_node):
            notes += [Phrase(text, "stats") for text in _show_finite(stats, len(group.members))]
        if stats.nans:
            notes.append(Phrase(f"{stats.nans:,} NaN{_show_first_nan(group, stats)}", "alarm"))
        if stats.infinities:
            notes.append(Phrase(f"{stats.infinities:,} inf", "alarm"))
    return notes + [Phrase(f"({mark})", "alarm") for mark in first.marks]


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


def _show_first_nan(group: _Siblings, pooled: Stats) -> str:
    """In a run every member has a NaN, and this is the first member's."""
    first = group.members[0]
    if not first.shape or not first.stats or first.stats.first_nan is None:
        return ""
    index = show_shape(map(int, np.unravel_index(first.stats.first_nan, first.shape)))
    return f" at {index}" if pooled.nans == 1 else f", first at {index}"

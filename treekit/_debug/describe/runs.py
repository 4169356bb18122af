"""Which numbered siblings share a row."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence

from treekit._core.numbered import families_of, reading_order, show_run
from treekit._core.paths import printable
from treekit._debug.describe.profiles import Profile
from treekit._debug.describe.stats import Stats

_LONGEST_KEY = 48
_FAR = 100  # times larger or smaller than its siblings' median


def find_runs(keys: Sequence[str], children: Sequence[Profile]) -> Iterator[tuple[str, list[int]]]:
    """Each row's label, and the indices of the children in it."""
    families: dict[Hashable, list[tuple[int, int]]] = {}
    numbered = families_of(keys)
    has_numbers = any(len(family) > 1 for family, _ in numbered.values())
    for index in reading_order(keys) if has_numbers else range(len(keys)):
        family, number = numbered[keys[index]]
        families.setdefault(family if len(family) > 1 else index, []).append((number, index))
    for members in families.values():
        for run in _split(sorted(members), children) if len(members) > 1 else [members]:
            names = [printable(keys[index], _LONGEST_KEY) for _, index in run]
            step = run[1][0] - run[0][0] if len(run) > 1 else 0
            label = show_run(names, step)
            yield printable(label, _LONGEST_KEY) if step else label, [index for _, index in run]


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

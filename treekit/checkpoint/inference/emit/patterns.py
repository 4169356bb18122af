"""Proposes rules: first with placeholders for numbers, then for whole runs of segments."""

from __future__ import annotations

import collections
import difflib
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import HostArray
from treekit.checkpoint.inference.emit.moves import Steps, TensorMove, joined, slot, split_numbers
from treekit.checkpoint.inference.layers import columns, grouped
from treekit.checkpoint.rules.rule import Settings

Ranges = tuple[tuple[str, tuple[int, int]], ...]
Row = tuple[int, ...]  # The numbers in a move's source, then those in its targets.
Arounds = tuple[tuple[str, ...], ...]  # For each of those names, the texts around its numbers.
_PLACEHOLDER = re.compile(r"\{(?:\d+\*)?(\w+?)(?:[-+]\d+)?\}")
_VARIABLES = "nkmjlabcdiotuvwxyz"


class Pattern(NamedTuple):
    source: str
    targets: tuple[str, ...]
    steps: Steps
    ranges: Ranges = ()

    def settings(self) -> Settings:
        """The keys of the rule."""
        found: dict[str, object] = {"source": self.source, **self.steps.settings()}
        if not self.targets:
            found["drop"] = True
        elif self.targets != (self.source,):
            found["target"] = self.targets if self.targets[1:] else self.targets[0]
        return found | ({"range": dict(self.ranges)} if self.ranges else {})


class Proposal(NamedTuple):
    """Patterns that each cover these moves, the plainest first. The last covers the least else."""

    patterns: list[Pattern]
    moves: list[TensorMove]


def exact(move: TensorMove) -> Pattern:
    return Pattern(*move[:3], _stacked_ranges(move.steps))


def _stacked_ranges(steps: Steps) -> Ranges:
    lengths = steps.lengths if steps.joins_layers else ()
    return tuple((name, (0, length)) for name, length in zip(steps.indices, lengths))


def propose(moves: Sequence[TensorMove]) -> Iterator[Proposal]:
    groups: dict[tuple[Arounds, Steps], dict[Row, TensorMove]] = collections.defaultdict(dict)
    for move in moves:
        arounds, numbers = zip(*map(split_numbers, (move.source, *move.targets)))
        groups[arounds, move.steps][tuple(map(int, sum(numbers, ())))] = move
    # The numbers of all the sources that are spelled alike, whatever becomes of them.
    alike: dict[tuple[str, ...], list[Row]] = collections.defaultdict(list)
    for ((source, *_), _), rows in groups.items():
        alike[source] += [row[: len(source) - 1] for row in rows]
    tables = {source: np.array(numbers, np.int64) for source, numbers in alike.items()}
    for (arounds, steps), rows in groups.items():
        yield from _covers(rows, arounds, steps, tables[arounds[0]])


def _covers(
    moves: Mapping[Row, TensorMove], arounds: Arounds, steps: Steps, others: HostArray
) -> list[Proposal]:
    """The widest proposals, and those that match none of the `others` that isn't their own."""
    fitted = functools.cache(lambda rows: _fit(columns(rows), arounds, steps))

    @functools.cache  # Fixing numbers in any order leads to the same rows.
    def cover(rows: tuple[Row, ...], is_narrow: bool) -> list[Proposal]:
        """One proposal if arithmetic covers all the rows. If not, some number stays in the text."""
        if len(rows) == 1:
            own = exact(move := moves[rows[0]])
            return [Proposal(list({own._replace(ranges=()): 0, own: 0}), [move])]
        numbers = columns(rows)
        if (not is_narrow or _count_among(others, numbers) == len(rows)) and fitted(rows):
            return [Proposal(fitted(rows), [moves[row] for row in rows])]
        counts = sorted((len(set(column)), place) for place, column in enumerate(numbers))
        best: list[Proposal] = []
        for count, place in [each for each in counts if each[0] > 1][: 3 if len(rows) < 500 else 1]:
            if best and count >= len(best):
                break
            cells = grouped(rows, operator.itemgetter(place)).values()
            found = [each for cell in cells for each in cover(tuple(cell), is_narrow)]
            best = min(best or found, found, key=len)
        return best

    widest = cover(tuple(moves), False)
    narrowest = cover(tuple(moves), True) if len(widest) < len(moves) else []
    return widest + [each for each in narrowest if each not in widest]


def _count_among(table: HostArray, columns: Sequence[Sequence[int]]) -> int:
    """How many of the table's rows lie within the ranges of these columns, in their steps."""
    is_within = np.ones(len(table), bool)
    for numbers, column in zip(table.T, columns):
        least = min(column)
        step = math.gcd(*(number - least for number in column)) or 1
        is_within &= (least <= numbers) & (numbers <= max(column)) & ((numbers - least) % step == 0)
    return int(is_within.sum())


def _fit(columns: Sequence[Sequence[int]], arounds: Arounds, steps: Steps) -> list[Pattern]:
    in_source = len(arounds[0]) - 1
    # Columns that rise together are arithmetic on one index.
    together: dict[tuple[int, ...], list[tuple[int, int, int]]] = collections.defaultdict(list)
    for place, column in enumerate(columns):
        least = min(column)
        if step := math.gcd(*(number - least for number in column)):
            together[tuple((n - least) // step for n in column)].append((place, step, least))
    if any(members[0][0] >= in_source for members in together.values()):
        return []
    for index, members in together.items():
        scales = {step for _, step, _ in members}
        if max(index) == 1 and len(scales) > 1 and max(scales) > 2:
            return []  # Any two points lie on a line.

    used = _PLACEHOLDER.findall("".join(itertools.chain(*arounds)))
    patterns = []
    for is_tight in (False, True):
        slots, ranges = [str(column[0]) for column in columns], list(_stacked_ranges(steps))
        names = (name for name in _VARIABLES if name not in used)
        for name, (index, members) in zip(names, together.items()):
            _, step, least = members[0]
            is_shift = step == 1 or (not is_tight and all(each[1] == step for each in members))
            start, unit = (least, step) if is_shift else (least // step, 1)
            for place, scale, first in members:
                slots[place] = slot(name, scale // unit, first - scale // unit * start)
            ranges.append((name, (start, start + max(index) * unit + 1)))
        remaining = iter(slots)
        source, *targets = (joined(x, itertools.islice(remaining, len(x) - 1)) for x in arounds)
        patterns += [Pattern(source, tuple(targets), steps, r) for r in ((), tuple(ranges))]
    return list(dict.fromkeys(patterns))


def generalise(pattern: Pattern) -> Iterator[Pattern]:
    """With `{**p}` or `{p}` for segments that the source and the target share."""
    if not pattern.targets:
        segments = pattern.source.split(".")
        for count in range(1, min(4, len(segments))):
            for kept in (["{**p}", *segments[-count:]], [*segments[:count], "{**p}"]):
                yield _tidied(Pattern(".".join(kept), (), Steps()))
    if len(pattern.targets) != 1:
        return
    # Haiku's names have slashes. Words and what is between them take turns in these lists.
    old, new = (re.split("([./])", text) for text in (pattern.source, *pattern.targets))
    needed = {"s", *pattern.steps.indices, *dict(pattern.ranges)}
    counts = collections.Counter(_PLACEHOLDER.findall("".join(old + new)))

    def spans(i: int, j: int, size: int) -> Iterator[tuple[slice, slice, str]]:
        """Parts of a shared run that may become a placeholder, and its stars."""
        ends = {(0, size), (0, size - 1), (0, size - 2), (1, size), (1, size - 1), (size - 1, size)}
        for start, stop in sorted(ends | {(size - 2, size), (size - 2, size - 1)}):
            here, there = (slice(2 * (k + start), 2 * (k + stop) - 1) for k in (i, j))
            inside = _PLACEHOLDER.findall("".join(old[here]))
            is_free = all(counts[name] == 2 and name not in needed for name in inside)
            if 0 <= start < stop and is_free and old[here] == new[there]:
                edges = [
                    x[s.start - 1 : s.start] + x[s.stop :][:1]
                    for x, s in ((old, here), (new, there))
                ]
                yield from [(here, there, "**")] if "/" not in edges[0] + edges[1] else []
                yield from [(here, there, "")] if "." not in old[here] else []

    runs = difflib.SequenceMatcher(None, old[::2], new[::2], False).get_matching_blocks()
    choices = [list(spans(*run)) for run in runs[:-1]]
    singles = [(span,) for run in choices for span in run]
    doubles = [x for a, b in itertools.combinations(choices, 2) for x in itertools.product(a, b)]
    for chosen in [*singles, *doubles]:
        source, target = list(old), list(new)
        for name, (here, there, stars) in reversed(list(zip("pq", chosen))):
            source[here] = target[there] = [f"{{{stars}{name}}}"]
        yield _tidied(pattern._replace(source="".join(source), targets=("".join(target),)))


@functools.lru_cache(maxsize=8192)
def _tidied(pattern: Pattern) -> Pattern:
    """Its indices get their names in order, so that equal patterns are spelled alike."""
    free = [name for name in _VARIABLES if name not in pattern.steps.indices]
    old = [name for name in dict.fromkeys(_PLACEHOLDER.findall(pattern.source)) if name in free]
    new = dict(zip(old, free))

    def renamed(text: str) -> str:
        return _PLACEHOLDER.sub(lambda m: m[0].replace(m[1], new.get(m[1], m[1])), text)

    ranges = tuple((new.get(name, name), limits) for name, limits in pattern.ranges)
    targets = tuple(map(renamed, pattern.targets))
    return Pattern(renamed(pattern.source), targets, pattern.steps, ranges)

"""From the values that failed to pair, to the first that matters and the lines behind it."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treekit._core.paths import Path
from treekit._debug.runs.values import Run, Value, ancestors, elementwise_error, since_settled

MOST_LINES = 5
_CONVINCING = 256  # Fewer elements may agree though what they were made from doesn't.
_NEAR = 0.1
_SAME_SIZE = 1.3
_LOOK_AHEAD = 300


class Blame(NamedTuple):
    theirs: Value | None
    ours: Value
    error: float | None
    lines: tuple[str, ...]
    parameters: tuple[Path, ...]


def blame(reference: Run, port: Run, theirs: Sequence[Value], ours: Sequence[Value]) -> Blame:
    """`theirs` and `ours` are the values at which the runs are known to differ."""
    their_lost, our_lost = _lost(reference, theirs), _lost(port, ours)
    telling = [value for value in their_lost if _is_telling(value)] or their_lost
    first = next(iter(telling), None)
    candidates = [v for v in our_lost if not v.is_move][:_LOOK_AHEAD] or our_lost or list(ours)
    likeness = [_likeness(value, first) for value in candidates]
    position = next(n for n, score in enumerate(likeness) if score >= 0.8 * max(likeness))
    suspect = candidates[position]
    cone, frontier = _cone(suspect)
    their_cone, their_frontier = _cone(first) if first else ([], [])
    expected = _sources(first) if first else set()

    # How likely each of the port's operations is to be the wrong one. The first that applies holds.
    weights = {suspect: 1.0}
    for n, value in enumerate(reversed(cone)):
        weights.setdefault(value, 0.8 * 0.999**n)
    for value in frontier:
        bonus = 0.2 * (_fingerprint(value) not in expected)
        for n, earlier in enumerate(_trail(value)):
            weights.setdefault(earlier, ((0.65 if earlier.is_move else 0.5) + bonus) * 0.98**n)
    # The reference may have a value that a right port lacks too, so the fault can lie just after.
    is_direct = all(value.is_move for value in their_cone[1:])
    first_weight = 0.55 if is_direct and likeness[position] >= _SAME_SIZE else 0.75
    later, seen = {suspect}, set(suspect.place.lines()[:1])
    for value in our_lost[:_LOOK_AHEAD]:
        if later.intersection(value.inputs):
            later.add(value)
            seen.update(value.place.lines()[:1])
            weights.setdefault(value, first_weight * 0.8 ** max(len(seen) - 2, 0))
    for value in candidates[:position]:
        weights.setdefault(value, 0.55)
    # What the reference's operation reads, the port should have read just here.
    twins = {each.root.twin for each in their_frontier if each.root.twin and each.root.magnitude}
    for value in port.values:
        if value in twins or any(each.root in twins for each in value.inputs):
            weights[value] = max(weights.get(value, 0), 0.6)
    if twins and expected - _sources(suspect):  # a term may be missing, as a bias or a residual
        last = next(value for value in reversed(port.values) if value in twins)
        weights[last] = max(weights[last], 0.85)

    paths = (each.path for value in frontier for each in _trail(value) if each.is_given)
    named, error = _near_miss(telling, candidates) or (first, _gap(candidates, first))
    lines = rank_lines(port, weights)
    return Blame(named, suspect, error, lines, tuple(dict.fromkeys(filter(None, paths))))


def _likeness(ours: Value, theirs: Value | None) -> float:
    """The share of their settled inputs that two values have in common, and more if one size."""
    if theirs is None:
        return 0
    found, expected = _sources(ours), _sources(theirs)
    overlap = len(found & expected) / (len(found | expected) or 1)
    return overlap * (_SAME_SIZE if ours.size == theirs.size else 1) if overlap > 0.3 else 0


def rank_lines(port: Run, weights: dict[Value, float]) -> tuple[str, ...]:
    """A helper's line that was right for another caller passes the suspicion to its own."""
    right: dict[tuple[str, ...], set[tuple[str, ...]]] = collections.defaultdict(set)
    # A value that paired proves nothing if all that was made of it failed: a step may be missing.
    # Nor do zeros, such as a gate times a first state.
    agreed = (v for v in port.values if v.twin and v.magnitude and not v.is_move)
    useful = {each.root for value in agreed for each in since_settled(value)[1:]}
    proven = (v for v in port.values if v.twin and v in useful and not v.is_move)
    paired = {tuple(map(id, value.place.equations)): value for value in proven}
    for value in paired.values():
        stack = tuple(value.place.lines())
        right[value.operation, *stack[:1]].add(stack)
    scores: dict[str, float] = {}
    for value, weight in weights.items():
        stack = tuple(value.place.lines())
        others = right[value.operation, *stack[:1]] - {stack}
        shared = max((_shared_depth(stack, other) for other in others), default=0)
        for depth, line in enumerate(stack):
            factor = 0.6 if depth < shared else 0.6 ** (depth - shared)
            scores[line] = max(scores.get(line, 0), weight * factor)
    return tuple(sorted(scores, key=lambda line: -scores[line])[:MOST_LINES])


def _shared_depth(left: Sequence[str], right: Sequence[str]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, left, right))))


def _lost(run: Run, failing: Iterable[Value]) -> list[Value]:
    """The unpaired values that lead to a failure, and to nothing that paired."""
    leads, evidence = set(failing), collections.defaultdict[Value, int](int)
    lost = []
    for value in reversed(run.values):
        if value.twin:
            agreed = value.in_order if value.array is not None else value.twin.in_order
            evidence[value] = max(evidence[value], int((agreed[1:] != agreed[:-1]).sum()))
        for earlier in value.inputs:
            evidence[earlier] = max(evidence[earlier], evidence[value])
        if value in leads:
            leads.update(value.inputs)
            needed = min(_CONVINCING, max(value.size / 4, 8)) if value.root.magnitude else 1
            is_cleared = evidence[value] >= needed
            if value.size and not (value.is_settled or is_cleared):
                lost.append(value)
    return lost[::-1]


def _is_telling(value: Value) -> bool:
    """Whether a port is likely to have it too. It may well move and scale at other points."""
    is_scaling = value.operation in ("mul", "div", "neg") and (
        sum(each.size > 1 for each in value.inputs) < 2
    )
    is_filled = value.operation.endswith(("_like", "fill"))
    return value.is_active and not (value.is_move or is_scaling or is_filled)


def _cone(last: Value) -> tuple[list[Value], list[Value]]:
    """The unsettled values that it is made from, and the settled ones that they start from."""
    found = since_settled(last)
    frontier = [value for value in found if value.is_settled]
    return [value for value in found if not value.is_settled], frontier


def _trail(settled: Value) -> list[Value]:
    """Pairing is blind to layout, so the moves that led to a settled value may be wrong."""
    return ancestors(settled, lambda v: v.is_move or not v.size or len(v.inputs) == 1)


def _fingerprint(value: Value) -> tuple[int, str]:
    root = value.root
    # Of two twins, the reference's has kept its elements.
    root = root.twin if root.twin and root.array is None else root
    return root.size, f"{root.magnitude:.6e}"


def _sources(value: Value) -> set[tuple[int, str]]:
    return {_fingerprint(each) for each in _cone(value)[1] if each.size > 1}


def _near_miss(theirs: list[Value], ours: list[Value]) -> tuple[Value, float] | None:
    """The first value of the first module that the port has too, a little off."""
    same_module = itertools.takewhile(lambda value: value.module == theirs[0].module, theirs[:12])
    gaps = ((value, _gap(ours, value)) for value in same_module)
    return next(((value, gap) for value, gap in gaps if gap is not None and gap < _NEAR), None)


def _gap(ours: list[Value], theirs: Value | None) -> float | None:
    """How far off the port's nearest value is."""
    if theirs is None or theirs.array is None:
        return None
    alike = [v.array for v in ours[:20] if v.array is not None and v.size == theirs.size]
    return min((elementwise_error(array, theirs.array, True) for array in alike), default=None)

"""Settles questions by the caller's score, trying the likeliest answers first."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference.draft import Question
from treekit.checkpoint.inference.trials import Trials

BUDGET = 200  # Calls of the score,
_CHECKS = 20  # of which this many are kept for scrambled ports.
_CLEARLY = 10  # A wrong port must score this many times worse to count as worse.

Answers = tuple[int, ...]  # The option taken for each question.


class Outcome(NamedTuple):
    answers: Answers
    score: float | None
    is_high: bool  # Scrambling a matrix makes the score little worse.
    settled: set[int]


def search(questions: Sequence[Question], trials: Trials) -> Outcome:
    counts = [len(question.options) for question in questions]
    scores = _explore(questions, trials)
    best = _best(scores)
    low = scores[best]
    scrambled = {family: trials.score(best, family) for family in trials.probes()}
    worse = [score for score in scrambled.values() if score != low]
    if not (worse and all(_is_clearly_below(low, score) for score in worse)):
        return Outcome(best, low, True, set())

    def is_seen(question: Question) -> bool:
        """Whether a fault in each of its layers would show. If so, the low score proves them."""
        families = trials.families(question.names)
        if len(scores) + len(scrambled.keys() | families) > BUDGET:
            return False
        for family in families:
            if family not in scrambled:
                scrambled[family] = trials.score(best, family)
            if not _is_clearly_below(low, scrambled[family]):
                return False
        return bool(families)

    def is_settled(number: int) -> bool:
        others = [each for each in _neighbours(best, counts, number) if each != best]
        are_worse = all(_is_clearly_below(low, scores.get(each, math.nan)) for each in others)
        return (bool(others) and are_worse) or is_seen(questions[number])

    settled = set(filter(is_settled, range(len(questions))))
    # Some answers compute the same function. Rounding must not choose among those.
    equals = [each for each, score in scores.items() if score <= 3 * low]
    answers = min(equals, key=_unlikelihood) if len(settled) == len(questions) else best
    return Outcome(answers, scores[answers], False, settled)


def _explore(questions: Sequence[Question], trials: Trials) -> dict[Answers, float]:
    """Takes turns between the likeliest ports and those near the best so far.

    The second follows a graded score downhill. The first isn't misled by a score that is noise.
    """
    counts = [len(question.options) for question in questions]
    kinds = collections.defaultdict(list)
    for number, question in enumerate(questions):
        kinds[question.kind or number, counts[number]].append(number)
    # An encoder's attention and a decoder's are one class, so their answers change together first.
    together = [each for each in kinds.values() if each[1:]] + [[k] for k in range(len(counts))]
    best: Answers = (0,) * len(counts)
    scores = {best: trials.score(best)}
    likeliest, nearest = _likeliest_first(best, counts), _likeliest_first(best, counts)
    while len(scores) < BUDGET - _CHECKS:
        changes = (_neighbours(best, counts, *numbers) for numbers in together)
        around = [x for row in itertools.zip_longest(*changes) for x in row if x and x != best]
        worst = max((score for score in scores.values() if score < math.inf), default=0)
        # Once the score has collapsed, all that is left is to check each answer.
        has_collapsed = 0 <= scores[best] <= 1e-4 * worst and len(set(scores.values())) > 1
        is_alone = all(_is_clearly_below(scores[best], scores.get(x, math.nan)) for x in around)
        order: Iterable[Answers] = around
        if not (has_collapsed or is_alone):
            order = likeliest if len(scores) % 2 else itertools.chain(around, nearest)
        if (answers := next((each for each in order if each not in scores), None)) is None:
            break
        scores[answers] = trials.score(answers)
        if _best(scores) != best:
            best, nearest = answers, _likeliest_first(answers, counts)
    return scores


def _best(scores: dict[Answers, float]) -> Answers:
    """Of those that score about the same, the one that was tried first."""
    best = next(iter(scores))
    for answers, score in scores.items():
        if score < scores[best] - 1e-3 * min(abs(scores[best]), 1e300):
            best = answers
    return best


def _is_clearly_below(low: float, high: float) -> bool:
    return 0 <= _CLEARLY * low < high


def _neighbours(answers: Answers, counts: Sequence[int], *numbers: int) -> list[Answers]:
    """With each option in turn for these questions."""
    return [
        tuple(k if number in numbers else old for number, old in enumerate(answers))
        for k in range(counts[numbers[0]])
    ]


def _unlikelihood(ranks: Answers) -> float:
    return sum(2 + math.log2(rank) for rank in ranks if rank)


def _likeliest_first(centre: Answers, counts: Sequence[int]) -> Iterator[Answers]:
    """Every combination, by how many answers differ from `centre` and how unlikely each is."""
    ranked = [[at, *(k for k in range(count) if k != at)] for at, count in zip(centre, counts)]
    heap = [(0.0, (0,) * len(counts), 0)]
    while heap:
        _, ranks, last = heapq.heappop(heap)
        yield tuple(options[rank] for options, rank in zip(ranked, ranks))
        for number in range(last, len(counts)):
            if ranks[number] + 1 < counts[number]:
                after = (*ranks[:number], ranks[number] + 1, *ranks[number + 1 :])
                heapq.heappush(heap, (_unlikelihood(after), after, number))

"""Settles questions by the caller's score, trying the likeliest answers first."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

BUDGET = 200  # Calls of the score.
_CLEARLY = 10  # A wrong answer must score this many times worse for a question to be settled.

Answers = tuple[int, ...]  # The option taken for each question.


class Outcome(NamedTuple):
    answers: Answers
    score: float
    is_low: bool  # Whether the score is far below that of a port with a scrambled tensor.
    settled: set[int]


def search(
    counts: Sequence[int],
    score: Callable[[Answers], float],
    scrambled: Callable[[Answers], Iterator[float]],
    probes: int,
) -> Outcome:
    """`counts` has each question's number of options. `scrambled` gives up to `probes` scores."""
    best: Answers = (0,) * len(counts)
    scores = {best: score(best)}

    def settled() -> set[int]:
        return {
            question
            for question, count in enumerate(counts)
            if all(
                _is_clearly_below(scores[best], scores.get(_with(best, question, option), math.nan))
                for option in range(count)
                if option != best[question]
            )
        }

    def neighbours() -> Iterator[Answers]:
        for question, count in enumerate(counts):
            yield from (_with(best, question, option) for option in range(count))

    pending = _likeliest_first(best, counts)
    while len(scores) < BUDGET - probes:
        # Once the score has collapsed, all that is left is to check each answer.
        is_found = 0 <= scores[best] <= 1e-4 * max(x for x in [0, *scores.values()] if x < math.inf)
        is_found = (is_found and len(set(scores.values())) > 1) or len(settled()) == len(counts)
        answers = next(
            (x for x in (neighbours() if is_found else pending) if x not in scores), None
        )
        if answers is None:
            break
        scores[answers] = score(answers)
        # Rounding alone must not displace a likelier answer.
        if scores[answers] < scores[best] - 1e-3 * min(abs(scores[best]), 1e300):
            best, pending = answers, _likeliest_first(answers, counts)

    worse = [each for each in scrambled(best) if each != scores[best]]
    is_low = all(_is_clearly_below(scores[best], each) for each in worse) and bool(worse)
    return Outcome(best, scores[best], is_low, settled() if is_low else set())


def _is_clearly_below(low: float, high: float) -> bool:
    return 0 <= _CLEARLY * low < high


def _with(answers: Answers, question: int, option: int) -> Answers:
    return (*answers[:question], option, *answers[question + 1 :])


def _likeliest_first(centre: Answers, counts: Sequence[int]) -> Iterator[Answers]:
    """Every combination, by how many answers differ from `centre` and how unlikely each is."""
    ranked = [[at, *(k for k in range(count) if k != at)] for at, count in zip(centre, counts)]
    heap = [(0.0, (0,) * len(counts), 0)]
    while heap:
        _, ranks, last = heapq.heappop(heap)
        yield tuple(options[rank] for options, rank in zip(ranked, ranks))
        for question in range(last, len(counts)):
            if ranks[question] + 1 < counts[question]:
                after = _with(ranks, question, ranks[question] + 1)
                cost = sum(2 + math.log2(rank) for rank in after if rank)
                heapq.heappush(heap, (cost, after, question))

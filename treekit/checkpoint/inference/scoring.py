"""Settles questions by the caller's score, trying the likeliest answers first."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import HostArray
from treekit._core.errors import tree_error
from treekit._core.leaves import is_deleted
from treekit._core.nodes.structure import flatten
from treekit._core.paths import show_value
from treekit._core.progress import Advance
from treekit.checkpoint._api import load
from treekit.checkpoint.inference.draft import Draft, Question, SlicePair, tensor_names
from treekit.checkpoint.inference.layers import Segments, grouped
from treekit.checkpoint.inference.layouts import TARGET
from treekit.checkpoint.model.entry import Entry

_PROBES = 4
Score = Callable[[Any], Any]
BUDGET = 200  # Calls of the score,
_CHECKS = 20  # of which this many are kept for scrambled ports.
_CLEARLY = 10  # A wrong port must score this many times worse to count as worse.

Answers = tuple[int, ...]  # The option taken for each question.


class Outcome(NamedTuple):
    answers: Answers
    score: float | None = None
    is_high: bool = False  # Scrambling a matrix makes the score little worse.
    settled: Collection[int] = ()


def search(questions: Sequence[Question], trials: Trials) -> Outcome:
    counts = [len(question.options) for question in questions]
    scores = _explore(questions, trials)
    best = _best(scores)
    low = scores[best]
    scrambled = {group: trials.score(best, group) for group in trials.probes()}
    worse = [score for score in scrambled.values() if score != low]
    if not (worse and all(_is_clearly_below(low, score) for score in worse)):
        return Outcome(best, low, True)

    def is_seen(question: Question) -> bool:
        """Whether a fault in each of its layers would show. If so, the low score proves them."""
        groups = trials.repeat_groups(question.names)
        if len(scores) + len(scrambled.keys() | groups) > BUDGET:
            return False
        for group in groups:
            if group not in scrambled:
                scrambled[group] = trials.score(best, group)
            if not _is_clearly_below(low, scrambled[group]):
                return False
        return bool(groups)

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
    kinds = grouped(range(len(counts)), lambda k: (questions[k].kind or k, counts[k]))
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


class Trials:
    """Builds and scores each port. It holds the source's tensors, and the target's latest."""

    def __init__(
        self,
        draft: Draft,
        links: Callable[[Answers], list[SlicePair]],
        source: Mapping[str, Entry],
        placed: Mapping[str, Entry],
        like: object,
        score: Score,
        advance: Advance | None,
    ) -> None:
        self._draft, self._links = draft, links
        self._source, self._like, self._score, self._advance = source, like, score, advance
        leaves, structure = flatten(like, "auto")
        wanted = draft.tensors[TARGET].keys() | placed.keys()
        self._own = {name: leaf for name, leaf in zip(structure.names(), leaves) if name in wanted}
        self._placed = {name: entry.read() for name, entry in placed.items()}
        self._arrays: dict[str, HostArray] = {}
        self._latest: dict[str, tuple[list[SlicePair], object]] = {}
        weights = (pair for pair in draft.pairs if pair[1].rank and not pair[1].buffer)
        self._repeat_groups = grouped(weights, lambda pair: pair[1].repeat_group)

    def repeat_groups(self, names: Iterable[str]) -> list[Segments]:
        """Those of the target's repeat groups that have one of these tensors."""
        wanted = set(names)
        return [
            group
            for group, pairs in self._repeat_groups.items()
            if not wanted.isdisjoint(tensor_names(target for _, target in pairs))
        ]

    def probes(self) -> list[Segments]:
        """Layers to scramble, to see what a fault scores. A query's faults show the least."""

        def place(group: Segments) -> tuple[bool, bool]:
            source, target = self._repeat_groups[group][0]
            return target.rank < 2, not (source.words | target.words) & {"q", "qkv"}

        return sorted(self._repeat_groups, key=place)[:_PROBES]

    def score(self, answers: Answers, scrambled: Segments | None = None) -> float:
        leaves = self._leaves(answers)
        pieces = [] if scrambled is None else [t.main for _, t in self._repeat_groups[scrambled]]
        pieces = [x for x in pieces if x.name in self._latest or x.name in self._placed]
        changed = {name: np.array(leaves[name]) for name in {piece.name for piece in pieces}}
        for piece in pieces:
            view = piece.view(changed[piece.name])
            view[...] = np.flip(view).copy()
        return self._scored(leaves | changed)

    def _leaves(self, answers: Answers) -> dict[str, object]:
        by_target = grouped(self._links(answers), lambda link: link.target.name)
        for name, links in by_target.items():
            before, leaf = self._latest.get(name, ([], None))
            if before != links or is_deleted(leaf):  # The score may have donated it.
                self._latest[name] = (links, self._built(name, links))
        made = self._placed | {name: self._latest[name][1] for name in by_target}
        return {n: made[n] if n in made else _stand_in(leaf) for n, leaf in self._own.items()}

    def _built(self, name: str, links: Sequence[SlicePair]) -> object:
        first = self._source[links[0].source.name]
        if first.form != "array":
            return first
        result = np.empty(self._draft.tensors[TARGET][name].shape, first.data.dtype)
        for source, target, layout in links:
            if source.name not in self._arrays:
                self._arrays[source.name] = self._source[source.name].data.read()
            view = target.view(result)
            view[...] = layout.view(source.view(self._arrays[source.name])).reshape(view.shape)
        if not isinstance(own := self._own.get(name), jax.Array | jax.ShapeDtypeStruct):
            return result
        return load({name: result}, {name: own}, cast=True)[name]  # Once, not for each trial.

    def _scored(self, leaves: dict[str, object]) -> float:
        value = self._score(load(leaves, self._like, cast=True))
        if self._advance:
            self._advance(1)
        try:
            number = float(value)
        except (TypeError, ValueError):
            cause = f"score returned {show_value(value)}, which is not one number."
            raise tree_error(None, cause, "Return a distance, such as abs(a - b).max().") from None
        return math.inf if math.isnan(number) else number


def _stand_in(leaf: object) -> object:
    """What the score sees where the source has nothing: the target's own leaf, or zeros."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

"""Chooses the fewest rules that make a list of moves."""

from __future__ import annotations

import collections
import functools
import heapq
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treekit._core.names import short_names
from treekit.checkpoint.inference.draft import SlicePair
from treekit.checkpoint.inference.emit.moves import NO_STEPS, Bindings, TensorMove, passes, rename
from treekit.checkpoint.inference.emit.patterns import Pattern, Proposal, exact, generalise, propose
from treekit.checkpoint.inference.layers import unnumbered_firsts, with_zeros
from treekit.checkpoint.rules.rule import Rule, templates
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.rules.templates import BelowZero, Template, TemplateIndex

_READABLE = 24  # With more rules than this, modules and their tensors are renamed apart.
_MAX_PROPOSALS = 400  # Past this the names have no pattern worth looking for.
# A name as its collection, its module and its tensor.
_PARTS = re.compile(
    r"((?:params|batch_stats|state|[01])\.|)(.*?)((?:/~/\w+_ema)?\.[^.]+(?:\.value)?)", re.DOTALL
)


class _Case(NamedTuple):
    name: str
    short: str  # Without NNX's `.value`. A rule is tried on this too.
    bindings: Bindings
    move: TensorMove
    results: list[str]  # What it must become, given the bindings.


class _Candidate:
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        [self.source], targets = templates(pattern.settings())
        self._targets = targets if pattern.targets else []

    def verdict(self, case: _Case) -> bool | None:
        """Whether the rule does right by this name; None if it doesn't match it."""
        values = self.source.match(case.name)
        if values is None:
            return False if case.short and self.source.match(case.short) is not None else None
        if self.pattern.steps != case.move.steps or self.source.other_match(case.name, values):
            return False
        if any(values.setdefault(name, value) != value for name, value in case.bindings):
            return False
        try:
            return [target.fill(values) for target in self._targets] == case.results
        except BelowZero:
            return False


# The ways to write one port share most of their patterns, and each compiles a regular expression.
_candidate = functools.lru_cache(maxsize=2048)(_Candidate)


def write_rules(links: Sequence[SlicePair], sources: Sequence[str]) -> Rules:
    """Rules that make these links, and drop the other sources."""
    best = _written(passes(links, sources))
    if _READABLE < _length(best) < _MAX_PROPOSALS:
        best = min([best, *map(_written, _renumbered_first(links, sources))], key=_length)
    rules = [Rules(Rule(**each.settings()) for each in patterns) for patterns in best]
    return functools.reduce(Rules.then, rules) if rules else Rules()


def _length(written: Sequence[list[Pattern]]) -> int:
    """A further pass is as hard to read as a few rules."""
    return sum(map(len, written)) + 2 * len(written[1:])


def _renumbered_first(
    links: Sequence[SlicePair], sources: Sequence[str]
) -> Iterator[list[list[TensorMove]]]:
    """The same port, with passes around it that make the two models' numbers agree."""

    def renamed(first: Mapping[str, str], last: Mapping[str, str]) -> list[SlicePair]:
        return [
            SlicePair(s._replace(name=first[s.name]), t._replace(name=last[t.name]), layout)
            for s, t, layout in links
        ]

    first, last = _numbered(sources), _numbered({link.target.name: 0 for link in links})
    before = [rename(old, new) for old, new in first.items()]
    after = [rename(new, old) for old, new in last.items()]
    numbered = renamed(first, last)
    plain = passes(numbered, first.values())
    if not all(map(_stays, before + after)):
        yield [before, *plain, after]
    moved = _in_their_blocks(numbered, first.values())
    if len(set(moved.values())) == len(moved):
        middle = passes(renamed({k: moved[v] for k, v in first.items()}, last), moved.values())
        counts = [sum(len(list(propose(moves))) for moves in each) for each in (middle, plain)]
        if 3 * counts[0] < 2 * counts[1]:  # Choosing rules is slow, so only where it promises much.
            yield [before, [rename(old, new) for old, new in moved.items()], *middle, after]


def _in_their_blocks(links: Sequence[SlicePair], sources: Iterable[str]) -> dict[str, str]:
    """Each source with its block named as in the target: `layer2.1` may become `blocks.4`."""

    def blocks(name: str) -> list[str]:
        """The numbered modules that a tensor's layer is in, the outermost first."""
        module = parts[2] if (parts := _PARTS.fullmatch(name)) else ""
        return [module[: found.end()] for found in re.finditer("[0-9](?=[./])", module)]

    of_source: dict[str, list[int]] = collections.defaultdict(list)
    of_target: dict[str, list[int]] = collections.defaultdict(list)
    for number, (source, target, _) in enumerate(links):
        for found, end in ((of_source, source), (of_target, target)):
            for block in blocks(end.name):
                found[block].append(number)
    # Two blocks are partners if they have the same links. Of nested ones, the innermost stands.
    partners = {tuple(inside): block for block, inside in of_target.items()}
    innermost = {tuple(inside): block for block, inside in of_source.items()}
    new = {block: partners[inside] for inside, block in innermost.items() if inside in partners}
    moved = {}
    for name in sources:
        block = next(filter(new.get, blocks(name)), "")
        moved[name] = name.replace(block, new.get(block, ""), 1)
    return moved


def _numbered(names: Collection[str]) -> dict[str, str]:
    """Each name with its `_0`s, which Haiku leaves out, so that the first block is no exception."""
    paths = {name: tuple(re.split("([./])", name)) for name in names}
    firsts = unnumbered_firsts(paths.values())
    return {name: "".join(with_zeros(path, firsts)) for name, path in paths.items()}


def _written(steps: Sequence[list[TensorMove]]) -> list[list[Pattern]]:
    written: list[list[Pattern]] = []
    for moves in steps:
        ways = [[_choose(moves)]]
        if _READABLE < _length(ways[0]) < _MAX_PROPOSALS:
            ways += [[_choose(half) for half in halves] for halves in _in_two(moves)]
        written += filter(None, min(ways, key=_length))
    return written


def _in_two(moves: Sequence[TensorMove]) -> Iterator[tuple[list[TensorMove], list[TensorMove]]]:
    """The same moves in two passes: the modules' names and then the tensors', or the reverse."""
    for modules_first in (True, False):
        first, second = [], []
        for move in moves:
            is_plain = len(move.targets) == 1 and "{" not in move.source + move.targets[0]
            old = is_plain and _PARTS.fullmatch(move.source)
            new = old and _PARTS.fullmatch(move.targets[0])
            if not (old and new):
                first.append(move)
                second += [rename(name, name) for name in move.results]
            elif modules_first:
                first.append(rename(move.source, between := new[2] + old[3]))
                second.append(rename(between, *move.targets)._replace(steps=move.steps))
            else:
                first.append(move._replace(targets=(between := new[1] + old[2] + new[3],)))
                second.append(rename(between, *move.targets))
        if len({move.source for move in second}) == len(second):
            yield first, second


def _cases(moves: Iterable[TensorMove], short: Mapping[str, str]) -> Iterator[_Case]:
    for move in moves:
        scatters = [Template(text, {}) for text in move.targets if "{" in text]
        for name, bindings in move.names:
            results = [target.fill(dict(bindings)) for target in scatters] or list(move.targets)
            yield _Case(name, short.get(name, ""), bindings, move, results)


def _stays(move: TensorMove) -> bool:
    return move.targets == (move.source,) and move.steps == NO_STEPS


def _patterns(proposals: Sequence[Proposal]) -> Iterable[Pattern]:
    """The proposals' own, and the general ones that serve more than one of them."""
    counts: collections.Counter[Pattern] = collections.Counter()
    for patterns, _ in proposals if len(proposals) < _MAX_PROPOSALS else ():
        general = (each for end in {patterns[0]: 0, patterns[-1]: 0} for each in generalise(end))
        counts.update(list(dict.fromkeys(general)))
    own = [pattern for patterns, moves in proposals if len(moves) > 1 for pattern in patterns]
    return dict.fromkeys(own + [pattern for pattern, count in counts.items() if count > 1])


def _choose(moves: Sequence[TensorMove]) -> list[Pattern]:
    """Chooses on a sample of the names, and adds to it any name that the result gets wrong."""
    if all(map(_stays, moves)):
        return []
    proposals = list(propose(moves))
    candidates = list(map(_candidate, _patterns(proposals)))
    short = short_names(name for move in moves for name, _ in move.names)
    sampled = set()
    for _, covered in proposals:
        names = [name for move in covered[:2] + covered[2:][-1:] for name, _ in move.names]
        sampled.update(names[:2] + names[-1:])
    while True:
        touched = (move for move in moves if any(name in sampled for name, _ in move.names))
        sample = [case for case in _cases(touched, short) if case.name in sampled]
        chosen = _in_reading_order(_greedily(candidates, sample), sample)
        wrong = [
            case.name
            for case, verdicts in _verdicts(chosen, _cases(moves, short))
            if not next(verdicts, (0, _stays(case.move)))[1]
        ]
        if not wrong:
            return [candidate.pattern for candidate in chosen]
        assert not sampled.issuperset(wrong)
        sampled.update(wrong[:: 1 + len(wrong) // 200])


def _verdicts(
    rules: Sequence[_Candidate], cases: Iterable[_Case]
) -> Iterator[tuple[_Case, Iterator[tuple[int, bool]]]]:
    """For each case, the rules that match it, in order, and whether each is right."""
    index = TemplateIndex(enumerate(rule.source for rule in rules))

    def matches(case: _Case) -> Iterator[tuple[int, bool]]:
        for number in index.candidates(case.name, case.short or case.name):
            if (verdict := rules[number].verdict(case)) is not None:
                yield number, verdict

    return ((case, matches(case)) for case in cases)


def _greedily(candidates: Sequence[_Candidate], cases: Sequence[_Case]) -> list[_Candidate]:
    """Each rule goes before those chosen so far, so exceptions come before what they except."""
    # For each candidate, the cases that it matches and those that it gets right, as sets of bits.
    matched, correct = [0] * len(candidates), [0] * len(candidates)
    is_worthwhile = len(cases) < 20 * _MAX_PROPOSALS
    for place, (_, verdicts) in enumerate(_verdicts(candidates, cases) if is_worthwhile else ()):
        for number, verdict in verdicts:
            matched[number] |= 1 << place
            correct[number] |= verdict << place
    right = int("".join(str(int(_stays(case.move))) for case in reversed(cases)) or "0", 2)

    # Of two that do as well, the one that oversteps less is better, and then the plainer.
    ranked = sorted(
        (number for number, right in enumerate(correct) if right.bit_count() > 1),
        key=lambda k: ((matched[k] ^ correct[k]).bit_count(), len(candidates[k].pattern.ranges)),
    )
    chosen: list[int] = []

    def with_rule(number: int) -> int:
        return right & ~matched[number] | correct[number]

    while ranked:
        best = max(ranked, key=lambda number: with_rule(number).bit_count())
        if with_rule(best).bit_count() <= right.bit_count():
            break
        chosen, right = [best, *chosen], with_rule(best)
    digits = f"{right:0{len(cases)}b}"[::-1]
    alone = {exact(case.move): 0 for case, digit in zip(cases, digits) if digit == "0"}
    return [*map(_Candidate, alone), *(candidates[number] for number in chosen)]


def _in_reading_order(rules: list[_Candidate], cases: Sequence[_Case]) -> list[_Candidate]:
    """As the names come, but each rule before those that it overrides. An idle rule goes."""
    firsts: dict[int, int] = {}
    overridden = collections.defaultdict(set)
    for place, (_, verdicts) in enumerate(_verdicts(rules, cases)):
        if numbers := [number for number, _ in verdicts]:
            firsts.setdefault(numbers[0], place)
            overridden[numbers[0]].update(numbers[1:])
    waiting = collections.Counter(number for later in overridden.values() for number in later)
    ready = sorted((place, number) for number, place in firsts.items() if not waiting[number])
    ordered = []
    while ready:
        _, number = heapq.heappop(ready)
        ordered.append(rules[number])
        for later in overridden[number] & firsts.keys():
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (firsts[later], later))
    return ordered

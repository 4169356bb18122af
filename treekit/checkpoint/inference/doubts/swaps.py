"""Asks about pairs of layers that could as well have been paired another way.

The assignment weighs every hint. Here only evidence that can be trusted settles a pair.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treekit.checkpoint.inference.draft import Choices, Draft, Option, Question, tensor_names
from treekit.checkpoint.inference.layers import Layer, Segments, grouped
from treekit.checkpoint.inference.layouts import SOURCE, TARGET, Order
from treekit.checkpoint.inference.pairing import IMPOSSIBLE, Pair, evidence, shape_cost

_MAX_CANDIDATES = 100  # Of one size. Past this they are all in doubt, with no options.
_MAX_OPTIONS = 36


class RepeatedPair(NamedTuple):
    """One pair of layers, and its repeats in other blocks. Either side may be empty."""

    sources: list[Layer]
    targets: list[Layer]
    is_whole: bool  # No other layer of this size is in its repeat groups.
    is_renumbered: bool = False

    @property
    def length(self) -> int:
        return max(len(self.sources), len(self.targets))

    @property
    def is_pair(self) -> bool:
        return bool(self.sources and self.targets)

    @property
    def has_same_path(self) -> bool:
        is_plain = self.is_pair and self.is_whole and not self.is_renumbered
        return is_plain and all(map(have_same_path, self.sources, self.targets))

    def first_with(self, other: RepeatedPair) -> Iterator[Pair]:
        """Its first source with the other's first target, if both are there."""
        return zip(self.sources[:1], other.targets[:1])


def _series(repeated: RepeatedPair) -> tuple[Segments, Segments] | None:
    """What a pair has in common with those that differ from it only by their last numbers."""
    if repeated.is_pair and repeated.is_whole:
        source, target = repeated.sources[0], repeated.targets[0]
        is_numbered = source.repeat_group != source.path_pattern
        if is_numbered and source.path_pattern[-1:] == target.path_pattern[-1:]:
            return source.path_pattern, target.path_pattern
    return None


def have_same_path(source: Layer, target: Layer) -> bool:
    """Whether the paths are the same, but for a prefix such as `transformer.`."""
    short, long = sorted((source.path, target.path), key=len)
    is_suffix = long[len(long) - len(short) :] == short and source.numbers == target.numbers
    return is_suffix and (len(short) == len(long) or len(short) > 1)


def _candidates(draft: Draft) -> Iterator[list[RepeatedPair]]:
    """The repeated pairs of each size."""
    pairs = [pair for pair in draft.pairs if pair[1] not in draft.ties]
    taken = {layer for pair in pairs for layer in pair} | draft.ties.keys()
    taken |= {draft.loose[layer][0] for layer in taken if layer in draft.loose}
    sure = draft.proven | draft.given
    rows: list[tuple[Layer | None, Layer | None]] = [p for p in pairs if p[1] not in sure]
    rows += [(x, None) for x in draft.layers[SOURCE] if x not in taken and x not in draft.proven]
    rows += [(None, x) for x in draft.layers[TARGET] if x not in taken]
    for same_size in grouped(rows, _size).values():
        repeats = grouped(same_size, lambda row: tuple([x and x.repeat_key for x in row]))
        uses = collections.Counter(use for keys in repeats for use in enumerate(keys))
        found = [
            RepeatedPair(
                [source for source, _ in alike if source],
                [target for _, target in alike if target],
                all(uses[side, key] == 1 for side, key in enumerate(keys) if key),
            )
            for keys, alike in repeats.items()
        ]
        # `w1` is not the same path where its fellow is `w3` in one model and `w2` in the other.
        renumbered = {_series(each) for each in found if not each.has_same_path} - {None}
        found = [s._replace(is_renumbered=_series(s) in renumbered) for s in found]
        if all(repeated.is_pair for repeated in found) or len(found) > _MAX_CANDIDATES:
            found = [repeated for repeated in found if not repeated.has_same_path]
        yield sorted(found, key=lambda s: (not s.targets, (s.targets or s.sources)[0].position))


def _size(row: Iterable[Layer | None]) -> tuple[int, str]:
    layer = next(filter(None, row))
    return layer.main.size, layer.buffer


def is_monotonic(pairs: Sequence[Pair]) -> bool:
    numbers = [target for _, target in sorted((s.numbers, t.numbers) for s, t in pairs)]
    return numbers == sorted(numbers)


class _SwapTest:
    def __init__(self, pairs: Sequence[Pair], distrusts_shapes: bool) -> None:
        self._runs = grouped(pairs, lambda pair: (pair[0].path_pattern, pair[1].path_pattern))
        self._is_in_order = functools.cache(lambda key: is_monotonic(self._runs[key]))
        self._distrusts_shapes = distrusts_shapes

    def may_swap(self, one: RepeatedPair, other: RepeatedPair) -> bool:
        pairs = [repeated for repeated in (one, other) if repeated.is_pair]
        if not pairs or (len(pairs) == 2 and any(repeated.has_same_path for repeated in pairs)):
            return False
        if pairs[0].has_same_path and not _has_the_same_claim(one, other):
            return False
        now = [*one.first_with(one), *other.first_with(other)]
        swapped = [*one.first_with(other), *other.first_with(one)]
        before, after = (sum(shape_cost(s.shapes, t.shapes) for s, t in x) for x in (now, swapped))
        if after >= IMPOSSIBLE:
            return False
        if after < before - 1:
            return True
        layers = [layer for pair in now + swapped for layer in pair]
        are_shapes_sure = not self._distrusts_shapes and all(x.is_orientation_sure for x in layers)
        if (are_shapes_sure and after > before + 1) or (before == 0 and 0 < after < 1.4):
            return False
        if _repeats_decide(one, other):
            return False
        return not (_names_decide(one, other) or (len(now) == 2 and self._numbers_decide(*now)))

    def _numbers_decide(self, one: Pair, other: Pair) -> bool:
        """`ln_1` and `ln_2` are `norm1` and `norm2`. `w1` and `w3` may not be `w1` and `w2`."""
        source, target = one
        key = (source.path_pattern, target.path_pattern)
        if key != (other[0].path_pattern, other[1].path_pattern) or not self._is_in_order(key):
            return False
        run = self._runs[key]
        if _differ_somewhere(run, one, other):
            return True
        if any(x.path and x.is_numbered_as_made(-1) for x in one):
            # In `Conv()(relu(Conv()(x)))`, linen's `Conv_0` runs last.
            return all(s.path[-2:] == t.path[-2:] for s, t in (one, other))
        if source.rank <= 1 and len({s.repeat_group for s, _ in run}) <= 2:
            return True
        if source.path_pattern[-1:] != target.path_pattern[-1:]:
            return False
        steps = {t.numbers[-1] - s.numbers[-1] for s, t in (one, other) if s.numbers and t.numbers}
        is_named = source.repeat_group != source.path_pattern and source.path_pattern[-1] != "#"
        return len(steps) < 2 or not is_named


def _differ_somewhere(run: Sequence[Pair], one: Pair, other: Pair) -> bool:
    """Whether some block has these two layers in different sizes, which shows their order."""
    side = int(not one[0].block)
    repeats = grouped(run, lambda pair: (pair[0].repeat_group, pair[1].repeat_group))
    both = (repeats[source.repeat_group, target.repeat_group] for source, target in (one, other))
    own, foreign = ({x[side].path[:-1]: x[0].main.size for x in pairs} for pairs in both)
    return any(foreign.get(block, size) != size for block, size in own.items())


def _has_the_same_claim(one: RepeatedPair, other: RepeatedPair) -> bool:
    """Whether a spare layer has the same path too, as in `model.fc` and `ema.fc`."""
    paired, spare = (one, other) if one.is_pair else (other, one)
    source, target = (spare.sources + paired.sources)[0], (spare.targets + paired.targets)[0]
    return have_same_path(source, target) and paired.sources[0].path != paired.targets[0].path


def _repeats_decide(one: RepeatedPair, other: RepeatedPair) -> bool:
    """A layer that every block has is not one that only some have, unless numbers name them."""
    if one.length == other.length or not (one.is_whole and other.is_whole):
        return False
    both = [(a[0], b[0]) for a, b in zip(one[:2], other[:2]) if a and b]
    repeats = any(repeated.is_pair and repeated.length > 1 for repeated in (one, other))
    return repeats and all(a.path_pattern != b.path_pattern for a, b in both)


def _names_decide(one: RepeatedPair, other: RepeatedPair) -> bool:
    """Whether words that tell the sources apart tell the targets apart too, and none dissents."""
    (s1, t1), (s2, t2) = (
        [evidence(layers[0]) if layers else frozenset() for layers in repeated[:2]]
        for repeated in (one, other)
    )
    agree = len((s1 - s2) & (t1 - t2)) + len((s2 - s1) & (t2 - t1))
    dissent = len((s1 - s2) & (t2 - t1)) + len((s2 - s1) & (t1 - t2))
    return agree > 2 * dissent


def questions(draft: Draft, distrusts_shapes: bool) -> list[Question]:
    test = _SwapTest(draft.pairs, distrusts_shapes)
    # The same layers in another stage have another size, and the same answer.
    found: dict[object, Question] = {}
    for candidates in _candidates(draft):
        for group, edges in _groups(candidates, test):
            question = _question(group, edges)
            paths = [[xs[0].repeat_group for xs in repeated[:2] if xs] for repeated in group]
            first = found.setdefault((repr(paths), len(question.options)), question)
            if first is not question:
                first.names.extend(question.names)
                for option, more in zip(first.options, question.options):
                    option.choices.update(more.choices)
    return list(found.values())


def _groups(
    candidates: list[RepeatedPair], test: _SwapTest
) -> Iterator[tuple[list[RepeatedPair], set[tuple[int, int]]]]:
    from scipy.sparse import csgraph  # Slow to import.

    if len(candidates) > _MAX_CANDIDATES:
        yield from [(candidates, set())] if any(repeated.is_pair for repeated in candidates) else []
        return
    edges = np.zeros((len(candidates),) * 2, bool)
    for (i, one), (j, other) in itertools.combinations(enumerate(candidates), 2):
        edges[i, j] = edges[j, i] = test.may_swap(one, other)
    if edges.any():
        count, labels = csgraph.connected_components(edges)
        for members in (np.flatnonzero(labels == label) for label in range(count)):
            if len(members) > 1:
                among = {(int(i), int(j)) for i, j in np.argwhere(edges[np.ix_(members, members)])}
                yield [candidates[k] for k in members], among


def _question(group: list[RepeatedPair], edges: set[tuple[int, int]]) -> Question:
    def spelled(order: Sequence[int], places: Sequence[int]) -> str:
        pairs = [(group[order[k]].sources, group[k].targets) for k in places if group[k].targets]
        texts = [f"{s[0] if s else 'nothing'} -> {t[0]}" for s, t in pairs[:6]]
        return ", ".join(texts) + ", …" * bool(pairs[6:])

    places = range(len(group))
    options = [Option(spelled(places, places), Choices())]
    options += _rotations(group)
    for i, j in sorted(edges):
        if i < j and group[i].length != group[j].length:
            options += _swap_where_both_are(group[i], group[j])
    edges = {(i, j) for i, j in edges if group[i].length == group[j].length}
    for order in _orders(group, edges):
        moved = [k for k in places if order[k] != k]
        partners = {
            target: source
            for k in moved
            for target, source in itertools.zip_longest(group[k].targets, group[order[k]].sources)
            if target
        }
        options.append(Option(spelled(order, moved), Choices(partners)))
    text = "Which layer is which? Their shapes are alike, and their names don't settle it."
    names = tensor_names(x for repeated in group for x in repeated.targets)
    kind = tuple(xs[0].repeat_group[-1:] for repeated in group for xs in repeated[:2] if xs)
    return Question(text, names, options, kind)


def _swap_where_both_are(one: RepeatedPair, other: RepeatedPair) -> Iterator[Option]:
    """Swaps two layers in the blocks that have both."""
    if not (one.is_pair and other.is_pair):
        return
    side = int(bool(one.targets[0].block))
    fellows = {pair[side].repeat: pair for pair in zip(*other[:2])}
    partners: dict[Layer, Layer | None] = {}
    for pair in zip(*one[:2]):
        if fellow := fellows.get(pair[side].repeat):
            partners |= {pair[1]: fellow[0], fellow[1]: pair[0]}
    if partners:
        first, second = list(partners)[:2]
        yield Option(f"{first} and {second} change places", Choices(partners))


def _orders(group: list[RepeatedPair], edges: set[tuple[int, int]]) -> list[Order]:
    """Other orders: those that treat like modules alike, then those that move the least."""

    def likeliest(orders: Iterable[Order]) -> list[Order]:
        fitting = [x for x in orders if all(i == j or (i, j) in edges for i, j in enumerate(x))]
        fitting.sort(key=lambda order: (sum(abs(i - j) for i, j in enumerate(order)), order[::-1]))
        return fitting[:_MAX_OPTIONS]

    places = range(len(group))
    if len(group) <= 6:
        orders = list(itertools.permutations(places))[1:]
    else:
        orders = [tuple({i: j, j: i}.get(k, k) for k in places) for i, j in edges if i < j]
    in_step = {tuple(moves.get(k, k) for k in places) for moves in _in_step(group)}
    return list(dict.fromkeys(likeliest(in_step) + likeliest(orders)))


def _in_step(group: list[RepeatedPair]) -> Iterator[dict[int, int]]:
    """Modules of one class have their layers in one order, and change places whole."""
    for side in (SOURCE, TARGET):
        modules: dict[Segments, dict[Segments, int]] = collections.defaultdict(dict)
        for k, repeated in enumerate(group):
            if repeated.is_pair:
                path = repeated[:2][side][0].path
                modules[path[:-1]][path[-1:]] = k
        for same_class in grouped(modules.values(), frozenset).values():
            alike = [[module[name] for name in sorted(module)] for module in same_class]
            if alike[1:] and 1 < len(alike[0]) <= 4:
                for order in list(itertools.permutations(range(len(alike[0]))))[1:]:
                    yield {k: each[place] for each in alike for k, place in zip(each, order)}
                for one, other in itertools.combinations(alike, 2):
                    yield dict(zip(one + other, other + one))


def _rotations(group: list[RepeatedPair]) -> Iterator[Option]:
    """Where one model numbers its layers straight through, an odd one may come first or last."""
    pairs = [repeated for repeated in group if repeated.is_pair]
    longest = max(repeated.length for repeated in pairs)
    for side, odd in itertools.product((0, 1), [s for s in pairs if s.length < longest]):
        own, foreign = (
            sorted((x for repeated in pairs for x in repeated[:2][k]), key=lambda x: x.position)
            for k in (side, 1 - side)
        )
        if len({layer.repeat_group for layer in foreign}) == 1:
            moved = odd[:2][side]
            others = [layer for layer in own if layer not in moved]
            for place, order in (("first", moved + others), ("last", others + moved)):
                if order != own:
                    partners = dict(zip(order, foreign) if side else zip(foreign, order))
                    yield Option(f"{moved[0]} comes {place}", Choices({**partners}))

"""Asks about repeats of one layer, which only the order of their numbers pairs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference.doubts.axes import is_convolution
from treekit.checkpoint.inference.doubts.swaps import have_same_path, is_monotonic
from treekit.checkpoint.inference.draft import Choices, Option, Question, tensor_names
from treekit.checkpoint.inference.layers import Layer, Segments, columns, grouped
from treekit.checkpoint.inference.pairing import Pair
from treekit.checkpoint.inference.words import counts_repeats, words

_MAX_PERMUTED = 4  # A longer run is only reversed, or has two neighbours swapped.
_MAX_SPELLED_OUT = 8  # More like layers than this were made by a loop.

Unit = dict[Segments, Pair]  # A numbered layer or module: its pairs, by the rest of their paths.


class _Labels(NamedTuple):
    """The segments of one model's path whose numbers needn't mean what the other model's do."""

    side: int
    places: list[int]
    distinct: int  # How many values they take.


def questions(pairs: Sequence[Pair]) -> Iterator[Question]:
    groups = grouped(pairs, lambda pair: (pair[0].repeat_group, pair[1].repeat_group))
    in_order = []
    for group in groups.values():
        if _is_in_order(group):
            in_order.append(group)
            continue
        alike = grouped(group, lambda pair: (pair[0].shapes, pair[1].shapes))
        text = "In what order do these come? The two models number their layers differently."
        yield from _maybe_reversed(text, alike.values())
    yield from _by_numbers_alone(in_order)
    yield from _unet_decoder_order(pairs)


def _is_in_order(group: Sequence[Pair]) -> bool:
    """Whether both models' numbers rise together, and nest in the same way."""
    of_source, of_target = (
        [count for column in columns(numbers) if (count := len(set(column))) > 1]
        for numbers in ([layer.numbers for layer in side] for side in columns(group))
    )
    return (of_source != of_target[::-1] or of_source == of_target) and is_monotonic(group)


def _maybe_reversed(text: str, runs: Iterable[list[Pair]]) -> Iterator[Question]:
    backwards = {t: s for run in runs if run[1:] for (s, _), (_, t) in zip(run[::-1], run)}
    if backwards:
        options = [Option("in order", Choices()), Option("in reverse", Choices({**backwards}))]
        yield Question(text, tensor_names(backwards), options)


def _unet_decoder_order(pairs: Sequence[Pair]) -> Iterator[Question]:
    """A U-Net's way up is numbered as it runs, or by level. Only unlike widths show which."""
    if not any(is_convolution(*pair) for pair in pairs):
        return
    runs = collections.defaultdict(list)
    for source, target in sorted(pairs, key=lambda pair: pair[0].numbers):
        goes_up = words(*source.block, *target.block) & {"up", "decoder"}
        if goes_up and source.block and target.block and not have_same_path(source, target):
            runs[source.path_pattern, source.path[len(source.block) :]].append((source, target))
    even = [run for run in runs.values() if len({source.shapes for source, _ in run}) == 1]
    if any(is_convolution(*run[0]) for run in even):
        text = "In what order do these come? A way up may be numbered from either end."
        yield from _maybe_reversed(text, even)


def _labels(group: Sequence[Pair]) -> _Labels | None:
    """`layers.N` and `Block_N` count in the same way. `fc1` and `Dense_0` may not."""
    if len(group) < 2 or all(itertools.starmap(have_same_path, group)):
        return None
    first = group[0]
    segments = [columns([layer.path for layer in side]) for side in columns(group)]
    varying = [[k for k, column in enumerate(side) if len(set(column)) > 1] for side in segments]
    found = []
    for side, layer in enumerate(first):
        other = first[1 - side]
        named = {
            other.path_pattern[k] for k in varying[1 - side] if not other.is_numbered_as_made(k)
        }
        places = [k for k in varying[side] if not counts_repeats(layer.path_pattern[k])]
        places = [k for k in places if layer.path_pattern[k] not in named]
        # Where the other model has a list of blocks or a long list of layers, one loop made both.
        outermost = next(iter(varying[1 - side]), None)
        if outermost is not None and counts_repeats(other.path_pattern[outermost]):
            sizes = collections.Counter(pair[0].main.size for pair in group)
            if outermost < len(other.path) - 1 or max(sizes.values()) > _MAX_SPELLED_OUT:
                places = [k for k in places if k != varying[side][0]]
        if places:
            found.append(_Labels(side, places, len({*zip(*(segments[side][k] for k in places))})))
    return min(reversed(found), key=lambda labels: labels.distinct, default=None)


def _by_numbers_alone(groups: Sequence[list[Pair]]) -> Iterator[Question]:
    """One question for each run of like layers or modules, and its repeats in other blocks."""
    # By the run's place in the model, then the block that it is in, then each member's label.
    found: dict[object, dict[Segments, dict[Segments, Unit]]] = collections.defaultdict(dict)
    for group in groups:
        if labels := _labels(group):
            side, places, _ = labels
            for pair in group:
                path, end = pair[side].path, places[-1] + 1
                block = tuple(segment for k, segment in enumerate(path[:end]) if k not in places)
                units = found[side, pair[side].path_pattern[:end]].setdefault(block, {})
                units.setdefault(tuple(path[k] for k in places), {})[path[end:]] = pair
    for blocks in found.values():
        runs: dict[tuple[Segments, ...], list[list[Unit]]] = collections.defaultdict(list)
        for units in blocks.values():
            alike = collections.defaultdict(list)
            for label, unit in units.items():
                alike[frozenset((rest, s.shapes) for rest, (s, _) in unit.items())].append(label)
            for run in alike.values():
                run.sort(key=lambda label: next(iter(units[label].values()))[0].position)
                runs[tuple(run)].append([units[label] for label in run])
        # Members that differ in shape in some block are told apart in all of them.
        known = {run[0] for run in runs if len(run) == 1}
        for members, repeats in runs.items():
            if len(set(members) - known) > 1:
                yield _permuted(repeats)


def _permuted(repeats: list[list[Unit]]) -> Question:
    places = tuple(range(len(repeats[0])))
    orders = [places, places[::-1]]
    if len(places) <= _MAX_PERMUTED:
        orders += itertools.permutations(places)
    else:
        orders += [(*places[:k], k + 1, k, *places[k + 2 :]) for k in places[:-1][:16]]
    firsts = [next(iter(unit.values())) for unit in repeats[0]]
    options = []
    for order in dict.fromkeys(orders):
        partners: dict[Layer, Layer | None] = {
            target: run[k][rest][0]
            for run in repeats
            for place, k in enumerate(order)
            for rest, (_, target) in (run[place].items() if k != place else ())
        }
        moved = [place for place in places if order[place] != place] or places
        texts = [f"{firsts[order[k]][0]} -> {firsts[k][1]}" for k in moved[:4]]
        options.append(Option(", ".join(texts) + ", …" * bool(moved[4:]), Choices(partners)))
    targets = (target for run in repeats for unit in run for _, target in unit.values())
    text = "Are these numbered in the same order? Their shapes are alike, so nothing else shows it."
    return Question(text, tensor_names(targets), options)

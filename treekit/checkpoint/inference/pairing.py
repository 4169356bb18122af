"""Pairs the layers of two models, as an assignment problem among the layers of each size."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from treekit._core.dtypes import HostArray
from treekit.checkpoint.inference import layouts
from treekit.checkpoint.inference.layers import Key, Layer, LayerShape, Segments, grouped
from treekit.checkpoint.inference.layouts import AxisOrders
from treekit.checkpoint.inference.words import PLACES, Words, words

Pair = tuple[Layer, Layer]
PairsByModule = tuple[dict[Segments, set[int]], dict[Segments, set[int]]]
IMPOSSIBLE = 1e6
_MAX_ONE_BY_ONE = 1200  # Past this, whole repeat groups are paired first.
_UNUSUAL = 1.5


@functools.lru_cache(maxsize=8192)
def usual_orders(source: LayerShape, target: LayerShape) -> AxisOrders:
    if source.is_bare and target.is_bare and source.shape == target.shape:
        return layouts.in_place(source.shape, target.shape)
    first, second = (layouts.usual_order(len(x.shape), x.outputs_first) for x in (source, target))
    return AxisOrders(first, second)


@functools.lru_cache(maxsize=8192)
def shape_cost(source: LayerShape, target: LayerShape) -> float:
    """0 for layers that fit as their frameworks' conventions say, with the same tensors."""
    usual = usual_orders(source, target)
    is_same_role = source.sizes[0][0] == target.sizes[0][0]
    if not (is_same_role or source.is_bare or target.is_bare):
        return IMPOSSIBLE
    of_source, of_target = dict(source.sizes), dict(target.sizes)
    cost = 0.3 * len(of_source.keys() ^ of_target.keys())
    cost += 2 * any(size != of_target.get(role, size) for role, size in of_source.items())
    if layouts.between(source.shape, target.shape, usual) is None:
        others = layouts.fitting_orders(source.shape, target.shape, usual)
        cost += _UNUSUAL if others else IMPOSSIBLE
    is_vector = [sum(length > 1 for length in x.shape) <= 1 for x in (source, target)]
    return cost + 2 * _UNUSUAL * (is_vector[0] != is_vector[1])


def evidence(layer: Layer) -> Words:
    """The words that can be trusted to mean the same in another model."""
    group, found, is_vector = layer.repeat_group, layer.words, layer.rank <= 1
    tail = ".".join(group[-2:]).lower()
    # Numbers may count from 0 or 1, so an ending that has one says nothing.
    ending = set() if any(char.isdigit() for char in tail) else {f"…{tail}"}
    ending |= {f"={group[-1]}"} if is_vector and ending and words(*group[-1:]) else set()
    return (found - PLACES if is_vector else found - {"in"}) | ending


def _hints(layer: Layer) -> Words:
    own = {f"own {word}" for word in layer.own_words | layer.guessed}
    place = "repeated" if layer.is_in_block else "single"
    return (layer.words & PLACES) | layer.guessed | own | {place, f"table: {layer.is_table}"}


def pair(
    source: Sequence[Layer],
    target: Sequence[Layer],
    key: Callable[[int, Layer], Hashable] = lambda side, layer: None,
    certain: Sequence[Pair] = (),
) -> list[Pair]:
    """The likeliest pairs, among layers that have one size and one `key`."""
    classes: dict[Hashable, tuple[list[Layer], list[Layer]]] = {}
    for side, layers in enumerate((source, target)):
        for layer in sorted(layers, key=lambda layer: layer.position):
            alike = (layer.main.size, layer.buffer, key(side, layer))
            classes.setdefault(alike, ([], []))[side].append(layer)
    groups = list(filter(all, classes.values()))
    near = _certain_pairs_by_module([*certain, *(x for group in groups for x in _certain(*group))])
    return [found for group in groups for found in _pair_class(*group, near)]


def _certain(source: list[Layer], target: list[Layer]) -> list[Pair]:
    """The layers that fit each other and nothing else."""
    if len(source) + len(target) > _MAX_ONE_BY_ONE:
        return []
    fits = _table([[x.shapes for x in layers] for layers in (source, target)], shape_cost) < 1
    fits &= np.outer(fits.sum(1) == 1, fits.sum(0) == 1)
    return [(source[row], target[column]) for row, column in np.argwhere(fits)]


def _certain_pairs_by_module(certain: Sequence[Pair]) -> PairsByModule:
    """Which of these pairs each module of each model has a layer of."""
    found: PairsByModule = ({}, {})
    for number, both in enumerate(certain):
        for modules, layer in zip(found, both):
            for end in range(1, len(layer.path)):
                modules.setdefault(layer.path[:end], set()).add(number)
    return found


def _are_neighbours(layers: list[list[Layer]], certain: PairsByModule) -> HostArray:
    """Whether each two layers' nearest certain pairs have one in common."""
    nearest = [
        [next((x.path[:k] for k in range(len(x.path), 0, -1) if x.path[:k] in on), ()) for x in xs]
        for xs, on in zip(layers, certain)
    ]
    of_source, of_target = certain
    return _table(nearest, lambda a, b: bool(a and b) and not of_source[a].isdisjoint(of_target[b]))


def _pair_class(source: list[Layer], target: list[Layer], certain: PairsByModule) -> list[Pair]:
    pairs: list[Pair] = []
    if max(len(source), len(target)) > _MAX_ONE_BY_ONE:
        units = [list(grouped(xs, lambda x: x.repeat_key).values()) for xs in (source, target)]
        if max(map(len, units)) <= _MAX_ONE_BY_ONE:
            pairs += _assign(units[0], units[1], certain)
        source, target = unpaired((source, target), pairs)
        of_source, of_target = (
            grouped(xs, lambda x: (x.path, x.shapes)) for xs in (source, target)
        )
        pairs += [(of_source[k][0], of_target[k][0]) for k in of_source if k in of_target]
        source, target = unpaired((source, target), pairs)
    if source and target and max(len(source), len(target)) <= _MAX_ONE_BY_ONE:
        return pairs + _assign([[x] for x in source], [[x] for x in target], certain)
    rest = zip(source, target)
    return pairs + [(s, t) for s, t in rest if shape_cost(s.shapes, t.shapes) < IMPOSSIBLE]


def unpaired(models: Iterable[Iterable[Layer]], pairs: Iterable[Pair]) -> list[list[Layer]]:
    taken = {layer for found in pairs for layer in found}
    return [[layer for layer in layers if layer not in taken] for layers in models]


def _assign(
    source: list[list[Layer]], target: list[list[Layer]], certain: PairsByModule
) -> list[Pair]:
    """Each unit is a layer, or a repeat group whose members are paired in order."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    firsts = [[unit[0] for unit in units] for units in (source, target)]
    cost = _table([[layer.shapes for layer in layers] for layers in firsts], shape_cost)
    cost -= _overlap(firsts, evidence) + 0.15 * _overlap(firsts, _hints)
    cost -= 0.4 * _are_neighbours(firsts, certain)

    # Layers that are in as many blocks as each other are likelier to be partners.
    cost -= 0.8 * np.equal.outer(*map(_repeats, firsts))
    # A convex cost keeps layers in order wherever nothing else tells them apart.
    apart = np.subtract.outer(np.arange(len(source)), np.arange(len(target)))
    cost += 0.5 * (apart / max(cost.shape)) ** 2
    cost += IMPOSSIBLE * np.not_equal.outer(list(map(len, source)), list(map(len, target)))
    return [
        found
        for row, column in zip(*linear_sum_assignment(cost))
        if cost[row, column] < IMPOSSIBLE / 2
        for found in zip(source[row], target[column])
    ]


def _repeats(layers: Sequence[Layer]) -> list[int]:
    parents = {(layer.path_pattern, layer.path[:-1]) for layer in layers}
    blocks = collections.Counter(path_pattern for path_pattern, _ in parents)
    members = collections.Counter(layer.path_pattern for layer in layers)
    # A run of numbered layers is another thing than a layer in each of as many blocks.
    runs = {path_pattern: -count if count > 1 else 1 for path_pattern, count in members.items()}
    return [(blocks if x.is_in_block else runs)[x.path_pattern] for x in layers]


def _table(sides: list[list[Key]], value: Callable[[Key, Key], float]) -> HostArray:
    """`value` for each two, worked out once for those that are equal."""
    keys: list[dict[Key, int]] = [{}, {}]
    places = [[seen.setdefault(x, len(seen)) for x in xs] for seen, xs in zip(keys, sides)]
    table = np.array([[value(a, b) for b in keys[1]] for a in keys[0]], float)
    return table[np.ix_(*places)]


def _overlap(layers: list[list[Layer]], tokens: Callable[[Layer], Words]) -> HostArray:
    """The words that each two layers share, less a little for those that they don't."""
    sets = [[tokens(layer) for layer in side] for side in layers]
    return _table(sets, lambda a, b: len(a & b) - 0.05 * (len(a) + len(b)))

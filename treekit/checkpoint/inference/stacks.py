"""Finds layers that are stacked along an axis, as by `scan` or `vmap`, and takes them apart."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from treekit.checkpoint.inference.layers import Layer, Segments, grouped
from treekit.checkpoint.inference.words import fused_parts

_MAX_LENGTH = 4096
_MAX_ITEMS = 16
Sizes = collections.Counter[int]
Stacks = dict[Layer, int]  # The axis along which each is stacked.


def _sizes(layers: Iterable[Layer]) -> Sizes:
    """Of each tensor. One that is named as fused counts as its parts."""
    found = Sizes()
    weights = (layer for layer in layers if not layer.buffer)
    shapes = collections.Counter(
        (p.shape, x.own_words) for x in weights for p in x.tensors.values()
    )
    for (shape, words), repeats in shapes.items():
        size, parts = math.prod(shape), len(fused_parts(words)) or 1
        count = 1 if size % parts else parts
        found[size // count] += count * repeats
    return found


def unstack(source: list[Layer], target: list[Layer]) -> None:
    models = (source, target)
    # Where both are stacked, the sizes agree already, but an axis would pass for a window.
    plain = [_plainly_stacked(layers) for layers in models]
    for layers, stacks in zip(models, plain) if all(plain) else ():
        take_apart(layers, stacks)
    for _ in ("layers", "experts"):
        counts = list(map(len, models))
        for layers, other in (models, models[::-1]):
            take_apart(layers, _stacked(layers, _sizes(other)))
        if counts == list(map(len, models)):
            break


def take_apart(layers: list[Layer], stacks: Stacks) -> None:
    # The layers of one stack are all stacks themselves, or none is.
    whole = {layer.main.name for layer in layers if layer not in stacks} if stacks else set()
    stacks = {layer: axis for layer, axis in stacks.items() if layer.main.name not in whole}
    # The index goes where a list of blocks would have it: after the modules that hold only stacks.
    below: dict[Segments, list[int]] = collections.defaultdict(lambda: [0, 0])
    for layer in layers if stacks else ():
        for end in range(len(layer.path) + 1 if not layer.buffer else 0):
            below[layer.path[:end]][layer in stacks] += 1

    def parts(layer: Layer) -> Iterator[Layer]:
        above = [below[layer.path[:end]] for end in range(len(layer.path))]
        if outermost := next((counts for counts in above if not counts[0]), None):
            depth = max(end for end, counts in enumerate(above) if counts == outermost)
        else:  # It lies among other layers. Stacks that are siblings share an index.
            depth = len(above) - bool(above and above[-1][1] > 1)
        for index in range(layer.main.shape[stacks[layer]]):
            path = (*layer.path[:depth], str(index), *layer.path[depth:])
            tensors = {role: p.layer(stacks[layer], index) for role, p in layer.tensors.items()}
            yield Layer(path, tensors, layer.leaf, layer.buffer)

    layers[:] = [part for x in layers for part in (parts(x) if x in stacks else [x])]


def length(layers: Iterable[Layer], axis: int) -> int:
    """The length that every tensor has along `axis`, or 0."""
    found = set()
    for layer in layers:
        found |= {p.shape[axis] if len(p.shape) > 1 else 0 for p in layer.tensors.values()}
        if len(found) > 1:
            return 0
    count = found.pop()
    return count if 1 < count <= _MAX_LENGTH else 0


def _subtrees(layers: Sequence[Layer], taken: Stacks) -> Iterator[list[Layer]]:
    """From the root down, with every repeat of a subtree together. Skips what is `taken`."""
    for depth in range(max((len(layer.path) for layer in layers), default=0) + 1):
        layers = [x for x in layers if len(x.path) >= depth and x not in taken and not x.buffer]
        yield from _subtrees_at(layers, depth, taken)


def _subtrees_at(layers: Sequence[Layer], depth: int, taken: Stacks) -> Iterator[list[Layer]]:
    def pattern(layer: Layer) -> Segments:
        return layer.repeat_group if len(layer.path) == depth else layer.path_pattern[:depth]

    for group in grouped(layers, pattern).values():
        yield group
        # In a short list, such as a `Sequential`, only some of the items may be stacks.
        if group[0] not in taken and 1 < len({x.path[:depth] for x in group}) <= _MAX_ITEMS:
            items = grouped(group, lambda layer: layer.path[:depth]).values()
            yield from (item for item in items if len({x.repeat_group for x in item}) > 1)


def _plainly_stacked(layers: Sequence[Layer]) -> Stacks:
    def is_telling(layer: Layer) -> bool:
        return layer.rank == 2 if layer.is_norm else layer.rank == 3 and "expert" in layer.words

    stacks: Stacks = {}
    for group in _subtrees(layers, stacks) if any(map(is_telling, layers)) else ():
        axis = next((axis for axis in (0, 1) if length(group, axis)), None)
        if axis is not None and any(map(is_telling, group)) and max(x.rank for x in group) > 2:
            stacks |= dict.fromkeys(group, axis)
    return stacks


def _stacked(layers: Sequence[Layer], foreign: Sizes) -> Stacks:
    """The subtrees whose layers, once apart, have more partners of their size."""
    stacks: Stacks = {}
    own = _sizes(layers)
    for group in _subtrees(layers, stacks) if foreign - own else ():
        for axis in (0, 1):
            if count := length(group, axis):
                whole = _sizes(group)
                apart = Sizes({size // count: n * count for size, n in whole.items()})
                gain = ((own - whole + apart) & foreign).total() - (own & foreign).total()
                # Layers that share an axis are a hint already. One alone needs every partner.
                is_alone = len({layer.repeat_group for layer in group}) == 1
                spare = foreign - (own - whole)
                is_better = gain > 0 and (apart <= spare if is_alone else 4 * gain >= apart.total())
                # A norm with two axes is a stack, even if whole it has a partner by chance.
                has_norm = not is_alone and any(x.is_norm and x.rank == 2 for x in group)
                if is_better or (has_norm and 2 * (apart & foreign).total() > apart.total()):
                    own = own - whole + apart
                    stacks |= dict.fromkeys(group, axis)
                    break
    # A fused layer has no partner of its size either way, so it follows its siblings.
    beside = {x.path_pattern[:-1]: (axis, x.main.shape[axis]) for x, axis in stacks.items()}
    for layer in layers if stacks else ():
        axis, count = beside.get(layer.path_pattern[:-1], (0, -1))
        is_spare = layer not in stacks and own[layer.main.size] > foreign[layer.main.size]
        if is_spare and layer.rank > 2 and length([layer], axis) == count:
            stacks[layer] = axis
    return stacks

"""Finds layers that are several of the other model's in one, such as `qkv`, and cuts them up."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference.layers import Layer, grouped
from treekit.checkpoint.inference.layouts import SOURCE, TARGET, Cut, TensorSlice
from treekit.checkpoint.inference.stacks import Sizes
from treekit.checkpoint.inference.words import RECURRENT

_MAX_SIZES = 40  # Models with more sizes unaccounted for have little to do with each other.


class SplitOption(NamedTuple):
    cut: Cut
    places: tuple[int, ...]  # Where each part lies.


@dataclasses.dataclass(eq=False)
class FusedLayer:
    """A repeat group of fused layers."""

    parts: dict[Layer, list[Layer]]
    labels: tuple[str, ...]
    splits: list[SplitOption]  # The likeliest first.
    same_size_layers: list[Layer]  # Layers of the same size, which might be the fused ones instead.

    def pieces(self, split: SplitOption) -> Iterator[tuple[Layer, dict[str, TensorSlice]]]:
        for whole, parts in self.parts.items():
            for part, place in zip(parts, split.places):
                yield part, _cut(whole, split.cut, place)


def _cut(whole: Layer, cut: Cut, place: int) -> dict[str, TensorSlice]:
    found = {}
    for role, piece in whole.tensors.items():
        axis = cut.axis if piece is whole.main else _bias_axis(whole, piece, cut.axis)
        if axis is not None:
            found[role] = piece.cut_out(cut._replace(axis=axis), place)
    return found


def _bias_axis(whole: Layer, bias: TensorSlice, axis: int) -> int | None:
    shape = whole.main.shape
    trailing = axis - len(shape) + len(bias.shape)
    if trailing >= 0 and bias.shape == shape[-len(bias.shape) :]:
        return trailing
    if axis == 0 and len(bias.shape) > 1 and bias.shape == (shape[0], *shape[2:]):
        return 0
    return bias.shape.index(bias.size) if bias.size == shape[axis] > 1 else None


def _sizes(layers: Iterable[Layer]) -> Sizes:
    return collections.Counter(layer.main.size for layer in layers if not layer.buffer)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def head_counts(width: int, known: Sequence[int]) -> list[int]:
    """Numbers of heads that `width` may have, the likeliest first."""
    counts = [count for count in divisors(width) if count > 1 and width // count > 1]
    usual = math.log2(min(64, max(4, width / 4)))
    return sorted(counts, key=lambda n: (n not in known, abs(math.log2(width / n) - usual)))


def known_heads(layers: Sequence[Layer]) -> list[int]:
    shapes = (layer.main.shape for layer in layers if not layer.words.isdisjoint({"q", "k"}))
    return list({shape[1] for shape in shapes if len(shape) == 3})


def split_fused(
    models: Sequence[list[Layer]], is_found: Callable[[int, TensorSlice], bool] | None = None
) -> list[FusedLayer]:
    """Replaces fused layers by their parts. `is_found` says if a piece's values have a partner."""
    fused_layers: list[FusedLayer] = []
    heads = known_heads(models[SOURCE] + models[TARGET])
    counts = [_sizes(layers) for layers in models]
    groups = [_repeat_groups(layers, is_found is not None) for layers in models]
    while True:
        offers = [
            (side, key, offer)
            for side in (SOURCE, TARGET)
            for key, group in groups[side].items()
            if (offer := _best_shares(group, counts[side], counts[1 - side]))
        ]
        if not offers:
            return fused_layers
        side, key, (_, shares) = max(offers, key=lambda found: found[2][0])
        group = groups[side].pop(key)
        whole = group[0]
        splits = list(_split_options(whole, shares, heads))
        if is_found is not None:
            parts = range(len(shares))
            fitting = (
                each
                for each in splits
                if all(is_found(side, whole.main.cut_out(each.cut, part)) for part in parts)
            )
            splits = list(itertools.islice(fitting, 1))
        if not splits:
            continue
        same_size_layers = [
            layer
            for other in groups[side].values()
            if other[0].main.shape == whole.main.shape and not whole.named_parts
            for layer in other
        ]
        fused_layers.append(_fused_layer(group, shares, splits, same_size_layers))
        put_parts(models, fused_layers[-1:])
        counts[side] = _sizes(models[side])


def put_parts(models: Iterable[list[Layer]], fused_layers: Iterable[FusedLayer]) -> None:
    """Replaces each of the fused layers by its parts."""
    parts = {whole: x for fused in fused_layers for whole, x in fused.parts.items()}
    for layers in models:
        layers[:] = [part for layer in layers for part in parts.get(layer, [layer])]


def _repeat_groups(layers: Sequence[Layer], has_values: bool) -> dict[object, list[Layer]]:
    def may_be_fused(layer: Layer) -> bool:
        is_likely = has_values or layer.named_parts or (layer.rank > 1 and not layer.is_table)
        return bool(is_likely and layer.rank and not (layer.buffer or layer.main.cut))

    return grouped(
        filter(may_be_fused, layers),
        lambda x: (x.repeat_group, *x.tensors, *[piece.shape for piece in x.tensors.values()]),
    )


def _best_shares(
    group: Sequence[Layer], own: Sizes, foreign: Sizes
) -> tuple[tuple[object, ...], tuple[int, ...]] | None:
    """The sizes of the parts that would leave the fewest layers without a partner."""
    whole, count = group[0], len(group)
    total, named = whole.main.size, whole.named_parts
    if own[total] <= foreign[total] and not named:
        return None
    wanted = foreign - own
    if len(wanted) > _MAX_SIZES and not named:
        return None
    splits = [(total // n,) * n for n in (3, 2, 4) if total % n == 0]
    splits += [(total - 2 * b, b, b) for b in wanted if total > 3 * b]
    splits += [(total - b, b) for b in wanted if total > b and 2 * b != total]
    offers = []
    for shares in splits:
        needed = collections.Counter(shares * count)
        is_wanted = all(2 * wanted[size] > n for size, n in needed.items())
        if is_wanted and next(_split_options(whole, shares, ()), None):
            gain = (needed & wanted).total() - max(0, count - own[total] + foreign[total])
            fits_name = len(shares) == len(named)
            merit = (fits_name, gain, "attn" in whole.words, -whole.position)
            offers.append((merit, shares))
    return max(offers, key=lambda offer: offer[0], default=None)


def _split_options(
    whole: Layer, shares: tuple[int, ...], heads: Sequence[int]
) -> Iterator[SplitOption]:
    shape, total, count = whole.main.shape, whole.main.size, len(shares)
    usual = 0 if whole.outputs_first else len(shape) - 1
    # The inputs are never fused, where it is known which they are.
    inputs = int(whole.outputs_first) if whole.is_orientation_sure and len(shape) > 1 else -1
    axes = [
        axis
        for axis, length in enumerate(shape)
        if (axis != inputs or (length == count and len(shape) > 2))
        and all(share * length % total == 0 for share in shares)
        and len(_cut(whole, Cut(axis, (1,)), 0)) == len(whole.tensors)
    ]
    axes.sort(
        key=lambda axis: (shape[axis] != count, -shape[axis] * (len(shape) == 2), axis != usual)
    )
    cuts = [Cut(axis, tuple(share * shape[axis] // total for share in shares)) for axis in axes]
    first, *others = itertools.permutations(range(count))
    if count == 3 or "attn" in whole.words or "k" in whole.named_parts:
        mixed = [c._replace(groups=n) for c in cuts for n in head_counts(math.gcd(*c.sizes), heads)]
    else:  # A gate's features may alternate with those that it gates.
        mixed = [cut._replace(groups=cut.sizes[0]) for cut in cuts if len(set(cut.sizes)) == 1]
    yield from (SplitOption(cut, first) for cut in cuts + mixed[: 3 * (count == 3)])
    for cut, places in itertools.product(cuts, others):
        lying = tuple(cut.sizes[places.index(place)] for place in first)
        yield SplitOption(cut._replace(sizes=lying), places)
    yield from (SplitOption(cut, first) for cut in mixed[3 * (count == 3) :])


def _fused_layer(
    group: Sequence[Layer], shares: tuple[int, ...], splits: list[SplitOption], alike: list[Layer]
) -> FusedLayer:
    first = group[0]
    labels = first.named_parts
    if not (is_named := len(labels) == len(shares)):
        pair = ("k", "v") if "attn" in first.words else ("gate", "up")
        three = ("gate_r", "gate_z", "gate_n") if first.words & RECURRENT else ("q", "k", "v")
        labels = {2: pair, 3: three}.get(len(shares), ("gate_i", "gate_f", "gate_g", "gate_o"))
    fused = FusedLayer({}, labels, splits, alike)
    for whole in group:
        fused.parts[whole] = [
            dataclasses.replace(
                whole,
                path=(*whole.path[:-1], label) if is_named else (*whole.path, "_" * (place + 1)),
                guessed=frozenset([label]),
                position=whole.position + place / len(labels),
            )
            for place, label in enumerate(labels)
        ]
    for part, tensors in fused.pieces(splits[0]):
        part.hold(tensors)
    return fused

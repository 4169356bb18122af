"""Asks about orders within one axis. No shape shows them, but they are known to differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from treekit.checkpoint.inference.doubts.axes import is_convolution, is_transposed_convolution
from treekit.checkpoint.inference.doubts.swaps import have_same_path
from treekit.checkpoint.inference.draft import Choices, Draft, Option, Question, tensor_names
from treekit.checkpoint.inference.fused import head_counts, known_heads
from treekit.checkpoint.inference.layers import Layer, fan_in, grouped, outputs
from treekit.checkpoint.inference.layouts import SOURCE, Interleave
from treekit.checkpoint.inference.pairing import Pair
from treekit.checkpoint.inference.words import RECURRENT, words

_MAX_GUESSES = 4  # At a number of heads or of channels.
_MAX_SIBLINGS = 32
_ROTARY = "Do the models' rotary embeddings pair features alike? Some pair neighbours, some halves."


def questions(draft: Draft, groups: list[list[Pair]]) -> Iterator[Question]:
    heads = known_heads([layer for group in groups for layer in group[0]])
    yield from _feature_maps(draft, groups)
    yield from _interleaved(groups, heads)
    yield from _rotary(draft, groups, heads)
    yield from _gates(draft)


def _width(pair: Pair) -> int:
    return outputs(min(pair, key=lambda layer: layer.rank))


def _position(pair: Pair) -> float:
    return pair[0].position


def _feature_maps(draft: Draft, groups: list[list[Pair]]) -> Iterator[Question]:
    """A matrix that reads or writes a flattened map has the map's order: channels first or last."""
    convolutions = [max(f, key=_position) for f in groups if is_convolution(*f[0])]
    convolutions = [(s, t) for s, t in convolutions if s.outputs_first != t.outputs_first]
    if not convolutions:
        return
    maps = _FeatureMaps(draft.layers[SOURCE], sorted(convolutions, key=_position, reverse=True))
    for group in groups:
        source = group[0][0]
        modules = source.path_pattern[:-1]
        is_in_mlp = "mlp" in words(*modules[-1:]) and "#" in "".join(modules[:-1])
        if _is_matrix(source) and not is_in_mlp and len({s.path[:-1] for s, _ in group}) == 1:
            for end in maps.open_ends(source):
                yield from maps.question(group, end)


def _is_matrix(layer: Layer) -> bool:
    return len(layer.main.shape) == 2 and not (layer.is_table or layer.buffer)


class _FeatureMaps:
    """The widths in the source that show which end of a matrix may be a flattened map."""

    def __init__(self, layers: Sequence[Layer], last_first: Sequence[Pair]) -> None:
        self._last = last = last_first[0][0]
        self._channels = [(s if last.outputs_first else t).main.shape[:2] for s, t in last_first]
        self._has_decoder = any(is_transposed_convolution(*pair) for pair in last_first)
        # Widths that a plain vector has: a convolution's, a norm's, or a table's.
        shapes = [x.main.shape for x in layers if not (x.buffer or _is_matrix(x))]
        self._plain = {length for shape in self._channels + shapes for length in shape}
        # A square passes a width on, so it is neither where that width starts nor where it ends.
        matrices = grouped(filter(_is_matrix, layers), lambda x: fan_in(x) == outputs(x))
        self._squares = matrices[True]
        self._written = collections.Counter(map(outputs, matrices[False]))
        self._read = collections.Counter(map(fan_in, matrices[False]))

    def open_ends(self, matrix: Layer) -> Iterator[str]:
        """Its inputs, if no other matrix writes them; its outputs, if none reads them."""
        rows, columns, read, written = fan_in(matrix), outputs(matrix), self._read, self._written
        if read[rows] > written[rows] or (rows == columns and not written[rows]):
            yield "inputs"
        is_unread_square = rows == columns and self._has_decoder and not read[columns]
        if written[columns] > read[columns] or is_unread_square:
            yield "outputs"

    def _channel_counts(self, matrix: Layer, end: str, length: int) -> list[int]:
        """The numbers of channels that a map at this end may have, the likeliest first."""
        last, rank = self._last, len(self._last.main.shape) - 2
        if end == "inputs":
            counts = [written for written, _ in self._channels]
        else:
            counts = sorted({c for both in self._channels for c in both if c > 3}, reverse=True)
        counts = [c for c in counts if 1 < c < length and length % c == 0]
        even = [c for c in counts if round((length // c) ** (1 / rank)) ** rank == length // c]
        if length in self._plain:  # That may be chance, if the last convolution has another width.
            is_last = end == "inputs" and not matrix.block and matrix.position > last.position
            return [c for c in even[:1] if is_last and c == self._channels[0][0]]
        return list(dict.fromkeys(even + counts if end == "inputs" else even))

    def question(self, group: list[Pair], end: str) -> Iterator[Question]:
        matrix, reads = group[0][0], end == "inputs"
        length, inner = (fan_in(matrix), outputs(matrix)) if reads else (outputs(matrix), 1)
        # Of the squares that pass this width on, only the one beside the map is reordered.
        nearest = min if reads else max
        beside = [nearest(group, key=_position)] if fan_in(matrix) == outputs(matrix) else group
        options = []
        for count in self._channel_counts(matrix, end, length)[:_MAX_GUESSES]:
            a, b = (count, length // count)[:: 1 if self._last.outputs_first else -1]
            text = f"its {end} are reordered, as a map of {count} channels"
            options.append(_interleaving(text, (t for _, t in beside), Interleave(a, b, inner)))
        if options:
            is_likely = not matrix.is_in_block if reads else self._has_decoder
            chain = [layer.position for layer in self._squares if outputs(layer) == length]
            is_beside = not chain or nearest(chain) == _position(beside[0])
            place = int(is_likely and is_beside and length not in self._plain)
            options.insert(place, Option(f"its {end} stay in order", Choices()))
            text = f"Are its {end} a flattened map? The channels are first in only one model."
            targets = [target for _, target in group]
            names = [target.main.name for target in targets] if reads else tensor_names(targets)
            yield Question(text, names, options)


def _interleaving(text: str, layers: Iterable[Layer], interleave: Interleave) -> Option:
    return Option(text, Choices(interleaves=dict.fromkeys(layers, interleave)))


def _unnamed_parts(source: Layer, siblings: list[Layer]) -> tuple[str, ...]:
    """What a matrix's shape says is fused in it."""
    if len(source.main.shape) != 2 or source.rank != 2 or source.is_table:
        return ()
    rows, columns = fan_in(source), outputs(source)
    shapes = {(fan_in(x), outputs(x)) for x in siblings if x.rank == 2}
    if any(columns == inputs for inputs, _ in shapes):
        return ()
    if columns == 3 * rows and (rows, rows) in shapes:
        return ("q", "k", "v")
    return ("gate", "up") if columns > 2 * rows and (columns / 2, rows) in shapes else ()


def _interleaved(repeat_groups: list[list[Pair]], heads: Sequence[int]) -> Iterator[Question]:
    """Two layers may both be fused, and yet not in the same way."""
    groups: dict[tuple[tuple[str, ...], int], list[Pair]] = collections.defaultdict(list)
    siblings = grouped((group[0][0] for group in repeat_groups), lambda x: x.path_pattern[:-1])
    for repeat_group in repeat_groups:
        source, target = repeat_group[0]
        near = siblings[source.path_pattern[:-1]][:_MAX_SIBLINGS]
        parts = source.named_parts or target.named_parts or _unnamed_parts(source, near)
        is_whole = not (source.main.cut or target.main.cut) and min(source.rank, target.rank) > 1
        is_alike = have_same_path(source, target) and source.rank == target.rank
        if parts and is_whole and not is_alike:
            groups[parts, _width(repeat_group[0])] += repeat_group
    for (parts, width), pairs in groups.items():
        targets = [target for _, target in pairs]
        options = [Option("in the same order", Choices())]
        counts = [width // 2] if "gate" in parts else head_counts(width // len(parts), heads)
        for count in counts[:_MAX_GUESSES] if width % len(parts) == 0 else ():
            for whose, a, b in (("source", count, len(parts)), ("target", len(parts), count)):
                text = f"only the {whose} has them within each of {count} groups"
                options.append(_interleaving(text, targets, Interleave(a, b, width // (a * b))))
        # A shape of inputs, heads and the rest shows that its parts are within each head.
        for side, layer in enumerate(pairs[0]):
            _, count, *last = (*layer.main.shape, 0)
            is_headed = len(last) == 2 and count != len(parts) and last[0] % len(parts) == 0
            is_headed = is_headed and width % (count * len(parts)) == 0
            if is_headed and pairs[0][1 - side].rank == 2:
                a, b = (count, len(parts))[:: -1 if side else 1]
                text = "head by head, as one shape suggests"
                options.insert(0, _interleaving(text, targets, Interleave(a, b, width // (a * b))))
        text = f"Do both models fuse {', '.join(parts)} alike?"
        yield Question(text, tensor_names(targets), options)


def _gates(draft: Draft) -> Iterator[Question]:
    """PyTorch's GRU has its reset gate first, and Haiku's has it second."""
    targets = [
        target
        for source, target in draft.pairs
        if not (RECURRENT.isdisjoint(source.words) and RECURRENT.isdisjoint(target.words))
        and not (target in draft.proven or target.buffer or source.main.cut or target.main.cut)
        and not (have_same_path(source, target) and source.leaf == target.leaf)
    ]
    if targets:
        text = "Do both models' recurrent cells have their gates in the same order?"
        yield Question(text, tensor_names(targets), [Option("in the same order", Choices())])


def _has_positions(layers: Sequence[Layer]) -> bool:
    weights = [layer for layer in layers if not layer.buffer]
    tables = {layer.main.shape for layer in weights if layer.is_table}
    return len(tables) > 1 or any(layer.words & {"pos", "relative"} for layer in weights)


def _rotary(draft: Draft, groups: list[list[Pair]], heads: Sequence[int]) -> Iterator[Question]:
    """Rotary embeddings pair a head's features as neighbours or as halves, and have no weights."""

    def is_rotated(layer: Layer) -> bool:
        own = layer.own_words | layer.guessed
        return layer.rank > 1 and bool(own & {"q", "k", "qkv", "qk", "kv"})

    def is_same_code(source: Layer, target: Layer) -> bool:
        return source.path[-2:] == target.path[-2:] and not (source.main.cut or target.main.cut)

    rotated = [group for group in groups if any(map(is_rotated, group[0]))]
    if all(is_same_code(*group[0]) for group in rotated) or any(map(_has_positions, draft.layers)):
        return
    apart = [group for group in rotated if not any(x.named_parts for x in group[0])]
    # The interleave goes with the layer that is named, whatever its partner turns out to be.
    layers = [next(filter(is_rotated, pair)) for group in apart for pair in group]
    widths = {_width(group[0]) for group in apart} or {1}
    sizes = [max(widths) // count for count in [*head_counts(max(widths), heads), 1]]
    sizes = [size for size in sizes if size > 2 and size % 2 == math.gcd(*widths) % size == 0]
    options = [Option("they pair them alike, or have none", Choices())]
    for size in sizes[:_MAX_GUESSES]:
        for whose, a, b in (("source", 2, size // 2), ("target", size // 2, 2)):
            text = f"only the {whose} pairs halves, in heads of {size}"
            options.append(_interleaving(text, layers, Interleave(a, b)))
    names = tensor_names(target for group in rotated for _, target in group)
    yield Question(_ROTARY, names, options)

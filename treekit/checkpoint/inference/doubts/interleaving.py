"""Asks about orders within one axis. No shape shows them, but they are known to differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from treekit.checkpoint.inference.doubts.axes import is_convolution, is_transposed_convolution
from treekit.checkpoint.inference.doubts.swaps import have_same_path
from treekit.checkpoint.inference.draft import Choices, Draft, Option, Question, tensor_names
from treekit.checkpoint.inference.fused import head_counts, known_heads
from treekit.checkpoint.inference.layers import Layer, fan_in, named_parts, outputs
from treekit.checkpoint.inference.layouts import SOURCE, Interleave
from treekit.checkpoint.inference.pairing import Pair
from treekit.checkpoint.inference.words import RECURRENT, words

_MAX_GUESSES = 4  # At a number of heads or of channels.
_MAX_SIBLINGS = 32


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
    convolutions.sort(key=_position, reverse=True)
    last = convolutions[0][0]
    is_source_first, rank = last.outputs_first, len(last.main.shape) - 2
    channels = [(s if is_source_first else t).main.shape[:2] for s, t in convolutions]
    has_decoder = any(is_transposed_convolution(*pair) for pair in convolutions)
    # Widths that a plain vector has: a convolution's, a norm's, or a table's.
    plain = {length for both in channels for length in both}
    matrices = []
    for layer in draft.layers[SOURCE]:
        if len(layer.main.shape) == 2 and not (layer.is_table or layer.buffer):
            matrices.append(layer)
        elif not layer.buffer:
            plain.update(layer.main.shape)
    # A square matrix passes a width on, so it is neither where that width starts nor where it ends.
    squares = [layer for layer in matrices if fan_in(layer) == outputs(layer)]
    others = [layer for layer in matrices if fan_in(layer) != outputs(layer)]
    written = collections.Counter(map(outputs, others))
    read = collections.Counter(map(fan_in, others))

    for group in groups:
        source = group[0][0]
        is_repeated = len({s.path[:-1] for s, _ in group}) > 1
        modules = source.path_pattern[:-1]
        is_in_mlp = "mlp" in words(*modules[-1:]) and "#" in "".join(modules[:-1])
        if source not in matrices or is_repeated or is_in_mlp:
            continue
        rows, columns = fan_in(source), outputs(source)
        is_square, ends = rows == columns, []
        if read[rows] > written[rows] or (is_square and not written[rows]):
            ends.append(("inputs", rows, columns))
        if written[columns] > read[columns] or (is_square and has_decoder and not read[columns]):
            ends.append(("outputs", columns, 1))
        for end, length, inner in ends:
            counts = (
                [both[0] for both in channels]
                if inner > 1 or end == "inputs"
                else sorted(plain, reverse=True)
            )
            counts = [c for c in dict.fromkeys(counts) if 1 < c < length and length % c == 0]
            even = [c for c in counts if round((length // c) ** (1 / rank)) ** rank == length // c]
            if end == "outputs":
                counts = even = [c for c in even if c > 3 and any(c in both for both in channels)]
            if length in plain:  # That may be chance, if the last convolution has another width.
                is_last = end == "inputs" and not source.block and source.position > last.position
                counts = even = [c for c in even if is_last and c == channels[0][0]]
            # Of the squares that pass this width on, only the one beside the map is reordered.
            nearest = min if end == "inputs" else max
            beside = [nearest(group, key=_position)] if is_square else group
            options = []
            for count in list(dict.fromkeys(even + counts))[:_MAX_GUESSES]:
                a, b = (count, length // count)[:: 1 if is_source_first else -1]
                interleaves = {target: Interleave(a, b, inner) for _, target in beside}
                text = f"its {end} are reordered, as a map of {count} channels"
                options.append(Option(text, Choices(interleaves=interleaves)))
            if options:
                is_likely = has_decoder if end == "outputs" else not source.is_in_block
                chain = [layer.position for layer in squares if outputs(layer) == length]
                is_beside = not chain or nearest(chain) == _position(beside[0])
                place = int(is_likely and is_beside and length not in plain)
                options.insert(place, Option(f"its {end} stay in order", Choices()))
                text = f"Are its {end} a flattened map? The channels are first in only one model."
                names = (
                    [t.main.name for _, t in group]
                    if end == "inputs"
                    else tensor_names(t for _, t in group)
                )
                yield Question(text, names, options)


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
    groups: dict[tuple[tuple[str, ...], int], list[Layer]] = collections.defaultdict(list)
    firsts: dict[tuple[tuple[str, ...], int], Pair] = {}
    siblings = collections.defaultdict(list)
    for (source, _), *_ in repeat_groups:
        siblings[source.path_pattern[:-1]].append(source)
    for repeat_group in repeat_groups:
        source, target = repeat_group[0]
        near = siblings[source.path_pattern[:-1]][:_MAX_SIBLINGS]
        parts = named_parts(source) or named_parts(target) or _unnamed_parts(source, near)
        is_whole = not (source.main.cut or target.main.cut) and min(source.rank, target.rank) > 1
        is_alike = have_same_path(source, target) and source.rank == target.rank
        if parts and is_whole and not is_alike:
            firsts.setdefault((parts, _width(repeat_group[0])), repeat_group[0])
            groups[parts, _width(repeat_group[0])] += [target for _, target in repeat_group]
    for (parts, width), targets in groups.items():
        options = [Option("in the same order", Choices())]
        counts = [width // 2] if "gate" in parts else head_counts(width // len(parts), heads)
        for count in counts[:_MAX_GUESSES] if width % len(parts) == 0 else ():
            for whose, a, b in (("source", count, len(parts)), ("target", len(parts), count)):
                interleaves = dict.fromkeys(targets, Interleave(a, b, width // (a * b)))
                text = f"only the {whose} has them within each of {count} groups"
                options.append(Option(text, Choices(interleaves=interleaves)))
        # A shape of inputs, heads and the rest shows that its parts are within each head.
        for side, layer in enumerate(firsts[parts, width]):
            _, count, *last = (*layer.main.shape, 0)
            is_headed = len(last) == 2 and count != len(parts) and last[0] % len(parts) == 0
            is_headed = is_headed and width % (count * len(parts)) == 0
            if is_headed and firsts[parts, width][1 - side].rank == 2:
                a, b = (count, len(parts))[:: -1 if side else 1]
                interleaves = dict.fromkeys(targets, Interleave(a, b, width // (a * b)))
                text = "head by head, as one shape suggests"
                options.insert(0, Option(text, Choices(interleaves=interleaves)))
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
    apart = [group for group in rotated if not any(map(named_parts, group[0]))]
    # The interleave goes with the layer that is named, whatever its partner turns out to be.
    layers = [next(filter(is_rotated, pair)) for group in apart for pair in group]
    widths = {_width(group[0]) for group in apart} or {1}
    sizes = [max(widths) // count for count in [*head_counts(max(widths), heads), 1]]
    sizes = [size for size in sizes if size > 2 and size % 2 == math.gcd(*widths) % size == 0]
    options = [Option("they pair them alike, or have none", Choices())]
    for size in sizes[:_MAX_GUESSES]:
        for whose, a, b in (("source", 2, size // 2), ("target", size // 2, 2)):
            text = f"only the {whose} pairs halves, in heads of {size}"
            interleaves = dict.fromkeys(layers, Interleave(a, b))
            options.append(Option(text, Choices(interleaves=interleaves)))
    text = (
        "Do the models' rotary embeddings pair features alike? Some pair neighbours, some halves."
    )
    yield Question(text, tensor_names(t for group in rotated for _, t in group), options)

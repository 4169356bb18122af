"""Everything about a draft that its evidence leaves open."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from treekit._core.numbered import fold_names
from treekit.checkpoint.inference.doubts import axes, interleaving, order, swaps
from treekit.checkpoint.inference.draft import Choices, Draft, Option, Question, tensor_names
from treekit.checkpoint.inference.fused import FusedLayer, SplitOption
from treekit.checkpoint.inference.layers import Layer, grouped
from treekit.checkpoint.inference.layouts import SOURCE, TensorSlice
from treekit.checkpoint.inference.models import Hints
from treekit.checkpoint.inference.pairing import Pair, evidence

_UNRELATED = 0.2  # The share of both models' layers that may go without a partner.


def _listed(names: Sequence[str], most: int = 4) -> str:
    labels = [fold.label for fold in fold_names(list(names))] if names[most:] else names
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if labels[most:] else "")


def ask(draft: Draft, hints: Hints) -> list[Question]:
    pairs = [pair for pair in draft.pairs if pair[1] not in draft.proven and not pair[1].buffer]
    groups = axes.repeat_groups(pairs)
    guessed = [pair for pair in pairs if pair[1] not in draft.given]
    found = [
        *swaps.questions(draft, axes.has_unusual_layout([each[0] for each in groups])),
        *_fused_layers(draft),
        *axes.questions(groups),
        *interleaving.questions(draft, groups),
        *_ties(draft),
        *order.questions(guessed),
        *_keep_or_not("Along which axis are these stacked? Two fit.", _stacked_either_way(pairs)),
        *_keep_or_not(
            "Do these belong here? They come from another block.", _cross_block_pairs(guessed)
        ),
    ]
    if draft.proven - draft.given:
        differing = [(s, t) for s, t in pairs if t in draft.loose and t not in draft.ties]
        found += _keep_or_not("These are paired by name alone. Are they the same?", differing)
    else:
        text = "Are these the same layers? Only their shapes suggest it."
        found += _keep_or_not(text, _paired_by_shape_only(draft, guessed))
    reordered = [(s, t) for s, t in draft.pairs if t.main.name in hints.reordered]
    text = "The given rules reorder or compute these layers' weights. Do the rest need the same?"
    found += _keep_or_not(text, reordered)
    return [
        question._replace(names=names)
        for question in found
        if (names := [n for n in question.names if n not in hints.placed]) or not question.names
    ]


def _keep_or_not(text: str, pairs: Sequence[Pair]) -> Iterator[Question]:
    if pairs:
        source, target = pairs[0]
        guess = f"{source.main.name} -> {target.main.name}" + (", and so on" if pairs[1:] else "")
        yield Question(text, tensor_names(t for _, t in pairs), [Option(guess, Choices())])


def _paired_by_shape_only(draft: Draft, pairs: Sequence[Pair]) -> list[Pair]:
    """Pairs that are only all that was left."""
    paired = {layer for pair in draft.pairs for layer in pair}
    paired |= {draft.loose[layer][0] for layer in paired if layer in draft.loose}
    weights = [[layer for layer in layers if not layer.buffer] for layers in draft.layers]
    if all(sum(x not in paired for x in layers) > _UNRELATED * len(layers) for layers in weights):
        return [pair for pair in pairs if not swaps.have_same_path(*pair)]

    def everywhere(layers: Sequence[Layer]) -> set[str]:
        counts = collections.Counter(word for layer in layers for word in layer.words)
        return {word for word, count in counts.items() if 2 * count > len(layers)}

    ignored = everywhere(weights[0]) | everywhere(weights[1])
    repeats = collections.Counter(target.repeat_group for _, target in pairs)

    def is_by_shape_only(source: Layer, target: Layer) -> bool:
        if swaps.have_same_path(source, target) or target in draft.ties:
            return False
        if target in draft.loose or (source.rank <= 1) != (target.rank <= 1):
            return True
        if source.is_norm != target.is_norm and source.shapes.sizes != target.shapes.sizes:
            return source.rank <= 1 and evidence(source).isdisjoint(evidence(target))
        is_commonplace = source.rank <= 1 or len(set(source.main.shape)) == 1
        if not is_commonplace or repeats[target.repeat_group] > 1:
            return False
        of_source, of_target = (evidence(x) & x.words - ignored for x in (source, target))
        return bool(of_source and of_target) and of_source.isdisjoint(of_target)

    return [pair for pair in pairs if is_by_shape_only(*pair)]


def _stacked_either_way(pairs: Sequence[Pair]) -> list[Pair]:
    """The stacked layers, if all of their tensors have first and second axes of one length."""
    stacked = [pair for pair in pairs if pair[0].main.axes != pair[1].main.axes]
    pieces = (p for pair in stacked for x in pair for p in x.tensors.values() if p.axes)
    return stacked if all(p.shape[:1] == p.lengths for p in pieces) else []


def _cross_block_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs of blocks that are mixed up. One block may be several of the other model's."""
    in_blocks = (pair for pair in pairs if pair[0].block and pair[1].block)
    blocks = grouped(in_blocks, lambda pair: (pair[0].block, pair[1].block))
    of_source, of_target = (collections.Counter(both[side] for both in blocks) for side in (0, 1))
    mixed = [both for both in blocks if of_source[both[0]] > 1 and of_target[both[1]] > 1]
    return [pair for both in mixed for pair in blocks[both]]


def _targets(draft: Draft, layers: Iterable[Layer]) -> list[Layer]:
    """The target's layers that are these, or are paired with them."""
    chosen = set(layers)
    chosen |= {layer for layer, (owner, _) in draft.loose.items() if owner in chosen}
    return [target for source, target in draft.pairs if source in chosen or target in chosen]


def _fused_layers(draft: Draft) -> Iterator[Question]:
    """One question for the fused layers that have the same parts and options."""

    def is_open(fused: FusedLayer) -> bool:
        """PyTorch documents how its `in_proj_weight` lies."""
        name = next(iter(fused.parts)).main.name
        return not (name.endswith("in_proj_weight") and len(fused.labels) == 3)

    unsure = filter(is_open, draft.fused_layers)
    alike = grouped(unsure, lambda fused: tuple(_spelled(fused, each) for each in fused.splits))
    for fused_layers in alike.values():
        first = fused_layers[0]
        options = [
            Option(_spelled(first, splits[0]), Choices(splits=dict(zip(fused_layers, splits))))
            for splits in zip(*(fused.splits for fused in fused_layers))
        ]
        parts = [part for fused in fused_layers for parts in fused.parts.values() for part in parts]
        others = [layer for fused in fused_layers for layer in fused.same_size_layers]
        names = tensor_names(_targets(draft, parts + others))
        text = f"How do the parts of {next(iter(first.parts))} lie in it?"
        yield from [Question(text, names, options)] if names else []


def _spelled(fused: FusedLayer, split: SplitOption) -> str:
    order = ", ".join(label for _, label in sorted(zip(split.places, fused.labels)))
    axis, _, groups = split.cut
    has_choice = len({each.cut.axis for each in fused.splits}) > 1
    where = f" along axis {axis}" if has_choice else ""
    return order + (f" within each of {groups} groups" if groups > 1 else " end to end") + where


def _ties(draft: Draft) -> Iterator[Question]:
    for count in sorted({len(sources) for sources in draft.ties.values()}):
        ties = {target: sources for target, sources in draft.ties.items() if len(sources) == count}
        options = [
            Option(f"a copy of {_listed(tensor_names(sources))}", Choices(dict(zip(ties, sources))))
            for sources in zip(*ties.values())
        ]
        text = "Are these tied weights? The source has no tensor of their own."
        yield Question(text, tensor_names(ties), options)


def about_dropped(
    draft: Draft, taken: Iterable[TensorSlice], ties: Iterable[list[str]], hints: Hints
) -> list[Question]:
    """Asks about the weights that go unused, wholly or in part. `ties` are known to be copies."""
    used: collections.Counter[str] = collections.Counter()
    for piece in set(taken):
        used[piece.name] += piece.size
    copies = {layer.main.name for layer in draft.proven if layer in draft.loose}
    copies.update(hints.given)
    kept = used.keys() | hints.given.keys()
    copies.update(name for names in ties if not kept.isdisjoint(names) for name in names)
    owners = {p.name: x for x in draft.layers[SOURCE] if not x.buffer for p in x.tensors.values()}
    shapes = draft.tensors[SOURCE]
    dropped = [n for n in owners if used[n] < math.prod(shapes[n].shape) and n not in copies]
    if not dropped:
        return []
    # A spare bias may have to be added to another, as in an LSTM.
    blocks = {owners[name].path[:-1] for name in dropped if len(shapes[name].shape) == 1}
    near = [x for x in draft.layers[SOURCE] if x.path[:-1] in blocks and x.rank > 1]
    names = [t.tensors["bias"].name for t in _targets(draft, near) if "bias" in t.tensors]
    text = f"Can the target do without {_listed(dropped, 8)}? They look like weights."
    return [Question(text, names, [Option("drop them", Choices())])]

"""Asks in what order a tensor's axes are, where more than one order fits its shape."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from treekit.checkpoint.inference import layouts
from treekit.checkpoint.inference.doubts.swaps import have_same_path
from treekit.checkpoint.inference.draft import Choices, Option, Question
from treekit.checkpoint.inference.layers import Layer, fan_in, grouped, outputs
from treekit.checkpoint.inference.layouts import AxisOrders
from treekit.checkpoint.inference.pairing import Pair, usual_orders

_MAX_OPTIONS = 12


def _usual(source: Layer, target: Layer) -> AxisOrders:
    return usual_orders(source.shapes, target.shapes)


def _fits(source: Layer, target: Layer, orders: AxisOrders | None = None) -> bool:
    """In these orders, or else in the usual ones."""
    orders = orders or _usual(source, target)
    return layouts.between(source.main.shape, target.main.shape, orders) is not None


def _is_matrix(source: Layer, target: Layer) -> bool:
    has_two_axes = 2 in (len(source.main.shape), len(target.main.shape))
    return has_two_axes and min(source.rank, target.rank) > 1


def _transposed(source: Layer, target: Layer) -> AxisOrders:
    usual = _usual(source, target)
    if len(usual.source) == 2:
        return usual._replace(source=usual.source[::-1])
    return usual._replace(target=usual.target[::-1])


def has_unusual_layout(pairs: Sequence[Pair]) -> bool:
    is_unusual = any(_is_matrix(*pair) and not _fits(*pair) for pair in pairs)
    return is_unusual or bool(_crossed(pairs))


def _crossed(pairs: Sequence[Pair]) -> list[Pair]:
    """Two matrices with mirrored shapes that fit by convention, but only in the opposite order."""
    matrices = (pair for pair in pairs if _is_matrix(*pair) and not pair[0].is_table)
    sizes = grouped(matrices, lambda pair: (pair[0].main.size, pair[0].path_pattern[:-1]))
    return [
        (s1, t1)
        for (s1, t1), (s2, t2) in (twins for twins in sizes.values() if len(twins) == 2)
        if s1.main.shape == s2.main.shape[::-1] != s2.main.shape
        and (s1.position < s2.position) != (t1.position < t2.position)
        and "bias" not in s1.tensors
    ]


def repeat_groups(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """The pairs that have more than one axis, with the repeats of each together."""
    found = (pair for pair in pairs if pair[0].rank > 1 or pair[1].rank > 1)
    return list(grouped(found, lambda pair: (pair[0].repeat_key, pair[1].repeat_key)).values())


def questions(groups: list[list[Pair]]) -> Iterator[Question]:
    yield from _squares([group for group in groups if not _by_heads(*group[0])])
    yield from _axes(groups)


def _kind(source: Layer, target: Layer) -> object:
    """Tensors of one kind come from one class of layer. `mix_weight` is its author's own."""
    names = [
        (x.leaf, bool(x.main.cut) or f".{x.leaf}." in f".{x.main.name.replace('/', '.')}.".lower())
        for x in (source, target)
    ]
    return *names, source.is_table or target.is_table


def _squares(groups: list[list[Pair]]) -> Iterator[Question]:
    """A matrix that fits both ways follows those of its kind that fit only one."""
    votes: dict[object, list[bool]] = collections.defaultdict(list)
    squares: dict[object, list[list[Pair]]] = collections.defaultdict(list)
    for group in groups:
        if _is_matrix(*(pair := group[0])):
            as_usual, transposed = _fits(*pair), _fits(*pair, _transposed(*pair))
            if as_usual and transposed:
                squares[_kind(*pair)].append(group)
            elif as_usual or transposed:
                votes[_kind(*pair)].append(as_usual)
    for pair in _crossed([group[0] for group in groups]):
        votes[_kind(*pair)].append(False)
    for kind, alike in squares.items():
        if unsure := [group for group in alike if not _is_sure(*group[0], votes[kind])]:
            yield _transposed_or_not(unsure, 2 * sum(votes[kind]) >= len(votes[kind]))


def _transposed_or_not(groups: list[list[Pair]], is_usual: bool) -> Question:
    def turned(chosen: list[list[Pair]]) -> Choices:
        ways = [(_usual if is_usual != (f in chosen) else _transposed, f) for f in groups]
        return Choices(orders={t: way(s, t) for way, group in ways for s, t in group})

    options = [Option("as the rules have it", turned([]))]
    options.append(Option("the other way round", turned(groups)))
    for group in groups[: _MAX_OPTIONS if groups[1:] else 0]:
        options.append(Option(f"only {group[0][1]} the other way", turned([group])))
    names = [target.main.name for group in groups for _, target in group]
    return Question("Are these transposed? They fit either way.", names, options)


def _is_sure(source: Layer, target: Layer, votes: list[bool]) -> bool:
    if not all(votes):
        return False
    is_alike = source.leaf == target.leaf and source.shapes == target.shapes
    # One author's `weight` is used as `x @ weight`, and another's as `weight @ x`.
    is_known = bool(source.leaf) and (bool(votes) or source.is_table)
    if is_alike and (is_known or have_same_path(source, target)):
        return source.is_orientation_sure == target.is_orientation_sure
    if source.is_table or target.is_table:
        # Haiku's `embed.w` is a linear layer, whatever it is called.
        return all(x.is_table and x.leaf != "w" for x in (source, target))
    return bool(votes) and source.is_orientation_sure and target.is_orientation_sure


def _by_heads(source: Layer, target: Layer) -> AxisOrders | None:
    """Heads split a query's outputs, and the last projection's inputs. None if that is as usual."""
    matrix, split = sorted((source, target), key=lambda layer: len(layer.main.shape))
    if (len(matrix.main.shape), matrix.rank, len(split.main.shape), split.rank) != (2, 2, 3, 3):
        return None
    own = (source.own_words | target.own_words) & {"q", "k", "v", "out"}
    whole = outputs(matrix) if own == {"out"} else fan_in(matrix)
    if len(own) != 1 or split.main.shape.count(whole) != 1:
        return None
    order = tuple(sorted(range(3), key=lambda k: (split.main.shape[k] == whole) == ("out" in own)))
    usual = _usual(source, target)
    orders = AxisOrders(order, usual.target) if split is source else AxisOrders(usual.source, order)
    return orders if orders != usual and _fits(source, target, orders) else None


def _axes(groups: list[list[Pair]]) -> Iterator[Question]:
    """Tensors of more than two axes that no convention covers."""
    found: dict[object, Question] = {}
    # One that shows nothing, since it is square, is taken to be like others of its name.
    shown_to_be = [group[0] for group in groups if is_transposed_convolution(*group[0])]
    likely = {(source.repeat_group, target.repeat_group) for source, target in shown_to_be}
    convolutions = [group[0] for group in groups if is_convolution(*group[0])]
    squares = {pair for pair in convolutions if _is_square(*pair)}
    plain = {_kind(*p) for p in convolutions if p not in squares and _fits(*p)}
    for group in groups:
        source, target = pair = group[0]
        is_like_one = pair in squares and (source.repeat_group, target.repeat_group) in likely
        is_likely = is_like_one or pair in shown_to_be
        is_copy = have_same_path(*pair) and source.leaf == target.leaf
        is_unprecedented = pair in squares and _kind(*pair) not in plain and not is_copy
        by_heads = _by_heads(source, target)
        fitting = layouts.fitting_orders(source.main.shape, target.main.shape, _usual(*pair))
        if ways := _as_transposed_convolution(source, target, is_likely):
            text = "Are these transposed convolutions? Frameworks lay those out differently."
        elif fitting[1:] and (by_heads or is_unprecedented or not _is_conventional(*pair)):
            text = "In what order are the axes of these? Several fit."
            ways = list(dict.fromkeys(filter(None, (by_heads, *fitting))))[:_MAX_OPTIONS]
        else:
            continue
        laid = [layouts.between(source.main.shape, target.main.shape, way) for way in ways]
        spelled = map(layouts.pattern, filter(None, laid))
        texts = [(how or "as it is") + ", window reversed" * bool(take) for how, _, take in spelled]
        question = Question(text, [], [Option(each, Choices()) for each in texts])
        question = found.setdefault((text, *texts), question)
        question.names.extend(target.main.name for _, target in group)
        for option, way in zip(question.options, ways):
            option.choices.orders.update({target: way for _, target in group})
    yield from found.values()


def _is_conventional(source: Layer, target: Layer) -> bool:
    ranks = [len(x.main.shape) for x in (source, target)]
    if max(source.rank, target.rank) == 2 and 2 in ranks:
        return True  # Only a transposition is in question.
    if not _fits(source, target):
        return False
    if source.main.shape == target.main.shape and source.leaf == target.leaf:
        return True
    if source.rank == target.rank:
        return source.rank == 2 or all(x.is_orientation_sure for x in (source, target))
    finer = max(source, target, key=lambda layer: layer.rank)
    return finer.leaf == "kernel" and (finer.rank == 3 or bool(finer.main.cut))


def is_convolution(source: Layer, target: Layer) -> bool:
    if not (len(source.main.shape) == len(target.main.shape) > 2 and source.leaf and target.leaf):
        return False
    # With three axes, it may be a projection that is split into heads.
    is_headed = (source.words | target.words) & {"q", "k", "v", "qkv", "attn"}
    is_turned = source.outputs_first != target.outputs_first
    return len(source.main.shape) > 3 or not is_headed or is_turned


def _swapped(source: Layer, target: Layer) -> AxisOrders:
    """With a convolution's inputs and outputs changing places."""
    usual = _usual(source, target)
    *window, inputs, outputs = usual.target
    return usual._replace(target=(*window, outputs, inputs))


def _is_square(source: Layer, target: Layer) -> bool:
    """Whether a convolution has as many inputs as outputs."""
    *_, inputs, outputs = (target.main.shape[axis] for axis in _usual(source, target).target)
    return inputs == outputs and _fits(source, target)


def is_transposed_convolution(source: Layer, target: Layer) -> bool:
    """PyTorch's and Haiku's have their inputs where a convolution has its outputs."""
    if not is_convolution(source, target):
        return False
    biases = [(x.tensors["bias"].size, outputs(x)) for x in (source, target) if "bias" in x.tensors]
    if any(size != length for size, length in biases):
        return True
    if not _fits(source, target):
        return _fits(source, target, _swapped(source, target))
    return "transpose" in source.words | target.words


def _as_transposed_convolution(source: Layer, target: Layer, is_likely: bool) -> list[AxisOrders]:
    """The ways, likeliest first, if it may be one. Only PyTorch reverses the window."""
    kinds = [(x.leaf, [piece.shape for piece in x.tensors.values()]) for x in (source, target)]
    is_alike = kinds[0] == kinds[1]
    if not is_convolution(source, target) or (is_alike and have_same_path(source, target)):
        return []
    usual, swapped = _usual(source, target), _swapped(source, target)
    fitting = [way for way in (swapped, usual) if _fits(source, target, way)]
    window = [target.main.shape[axis] for axis in usual.target[:-2]]
    named = source.words | target.words
    is_even = all(length % 2 == 0 for length in window) and not named & {"shortcut", "down"}
    is_hinted = (is_even and len(fitting) == 2) or bool(named & {"up", "decoder", "generator"})
    if not (is_likely or (is_hinted and math.prod(window) > 1 and len(fitting) == 2)):
        return []
    leaves = {source.leaf, target.leaf}
    if is_alike or not is_likely or leaves == {"w", "weight"}:
        fitting.reverse()
    flips = is_likely and not is_alike and "weight" in leaves
    choices = (flips, not flips) if math.prod(window) > 1 else (False,)
    return [way._replace(flips=each) for each in choices for way in fitting]

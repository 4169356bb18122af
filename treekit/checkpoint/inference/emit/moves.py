"""Turns links between pieces into moves of whole tensors, each of which one rule can make.

What one rule can't do at once, such as cutting unequal parts and transposing them, is staged: a
pass before gives each piece of the source a name, and a pass after assembles the target's.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference import layouts
from treekit.checkpoint.inference.draft import SlicePair
from treekit.checkpoint.inference.layers import columns, grouped
from treekit.checkpoint.inference.layouts import SOURCE, TARGET, Cut, Rearrangement, TensorSlice
from treekit.checkpoint.rules.rule import Settings
from treekit.checkpoint.rules.templates import Template

Bindings = tuple[tuple[str, str], ...]
INDICES = "nefg"  # The placeholders of stacked axes. That of fused parts is `s`.
_PART_NAMES = string.ascii_lowercase
# Those that a placeholder can stand for: not inside one already, and with no leading zero.
_NUMBERS = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,14})(?![0-9]|[^{}]*\})")


class Steps(NamedTuple):
    """A rule's keys, in a form that can be hashed. What cuts the source joins the target."""

    rearrange: str = ""
    axes: tuple[tuple[str, int], ...] = ()
    take: str = ""
    parts: tuple[tuple[str, int], ...] = ()  # Their sizes are 0 if they make an axis of their own.
    joins_parts: bool = False
    stacked: tuple[int, ...] = ()  # The axes of a stack,
    lengths: tuple[int, ...] = ()  # and their lengths.
    joins_layers: bool = False

    @property
    def indices(self) -> str:
        return INDICES[: len(self.stacked)]

    def settings(self) -> Settings:
        found: dict[str, object] = {"rearrange": self.rearrange, "take": self.take}
        found["axes"] = dict(self.axes)
        if parts := dict(self.parts):
            spec = {"s": parts if all(parts.values()) else list(parts)}
            found["concat" if self.joins_parts else "split"] = spec
        if self.stacked:
            is_one = len(self.stacked) == 1
            key = "stack" if self.joins_layers else "unstack"
            found[key] = self.indices if is_one else list(self.indices)
            if self.stacked != tuple(range(len(self.stacked))):
                found["axis"] = self.stacked[0] if is_one else self.stacked
        return {key: value for key, value in found.items() if value}


NO_STEPS = Steps()


@functools.lru_cache(maxsize=8192)
def _laid_out(steps: Steps, layout: Rearrangement) -> Steps:
    rearrange, axes, take = layouts.pattern(layout)
    return steps._replace(rearrange=rearrange, axes=axes, take=take)


class TensorMove(NamedTuple):
    """Its texts have placeholders only for what the steps gather or scatter."""

    source: str
    targets: tuple[str, ...]  # A drop has none.
    steps: Steps
    names: tuple[tuple[str, Bindings], ...]  # What it takes, and one value for each placeholder.

    @property
    def results(self) -> list[str]:
        """The names that it makes."""
        if not (self.targets and "{" in self.targets[0]):
            return list(self.targets)
        template = Template(self.targets[0], {})
        return [template.fill(dict(values)) for values in bindings(self.steps)]


def rename(source: str, *targets: str) -> TensorMove:
    return TensorMove(source, targets, NO_STEPS, ((source, ()),))


def bindings(steps: Steps, gathered: bool = False) -> list[Bindings]:
    """Every value of the placeholders that the steps scatter, or that they gather."""
    values = []
    if steps.joins_layers == gathered:
        values += [[(name, str(k)) for k in range(n)] for name, n in zip(INDICES, steps.lengths)]
    if steps.parts and steps.joins_parts == gathered:
        values.append([("s", part) for part, _ in steps.parts])
    return list(itertools.product(*values))


def split_numbers(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The numbers in a text that aren't in a placeholder, and what is around them."""
    pieces = _NUMBERS.split(text)
    return tuple(pieces[::2]), tuple(pieces[1::2])


def slot(name: str, scale: int, offset: int) -> str:
    times, plus = f"{scale}*" if scale != 1 else "", f"{offset:+}" if offset else ""
    return "{" + times + name + plus + "}"


def joined(around: Sequence[str], slots: Iterable[str]) -> str:
    return "".join(text + each for text, each in zip(around, [*slots, ""]))


class _Transfer(NamedTuple):
    ends: tuple[TensorSlice, TensorSlice]  # Their names may have placeholders.
    layout: Rearrangement
    steps: Steps
    names: tuple[tuple[str, Bindings], ...]

    def names_at(self, side: int) -> list[str]:
        """The tensors at one end, which are several once it has `{s}` in its name."""
        name = self.ends[side].name
        return [name.replace("{s}", part) for part, _ in self.steps.parts] or [name]

    def with_end(self, side: int, end: TensorSlice) -> _Transfer:
        return self._replace(ends=(self.ends[0], end) if side else (end, self.ends[1]))


class _NeedsExtraPass(NamedTuple):
    """One rule can't both move these tensors of this side, and cut or stack them."""

    side: int
    names: set[str]


def passes(links: Sequence[SlicePair], sources: Iterable[str]) -> list[list[TensorMove]]:
    """Every name that enters a pass has a move in it."""
    transfers = [_transfer(*link) for link in _keep_stacked(links)]
    transfers, copies = _copies(transfers)
    stages: tuple[list[TensorMove], list[TensorMove]] = ([], [])
    while isinstance(middle := _moves(transfers), _NeedsExtraPass):
        transfers, staging = _staged(transfers, *middle)
        assert staging
        stages[middle.side].extend(staging)

    names, result = list(sources), []
    places = {name: place for place, name in enumerate(names)}
    middle.sort(key=lambda move: places.get(move.names[0][0], len(places)))
    for moves in (copies + stages[0], middle, stages[1]):
        taken = {name for move in moves for name, _ in move.names}
        rest = [rename(n) if moves is middle else rename(n, n) for n in names if n not in taken]
        result += [moves + rest] if moves or moves is middle else []
        names = [name for move in moves + rest for name in move.results]
    return result


def _transfer(source: TensorSlice, target: TensorSlice, layout: Rearrangement) -> _Transfer:
    return _Transfer((source, target), layout, NO_STEPS, ((source.name, ()),))


def _keep_stacked(links: Sequence[SlicePair]) -> Iterator[SlicePair]:
    """Where a stack goes to a stack layer by layer, the stacked axes are only rearranged."""
    groups = collections.defaultdict(list)
    for link in links:
        source, target, layout = link
        if source.axes and source.place == target.place and source.lengths == target.lengths:
            groups[source._replace(place=()), target._replace(place=()), layout].append(link)
        else:
            yield link
    sizes = collections.Counter(
        end.name for key, group in groups.items() for end in key[:2] for _ in group
    )
    for (*ends, layout), group in groups.items():
        parts = [len(end.cut.sizes) if end.cut else 1 for end in ends]
        count = math.prod(ends[0].lengths)
        if len(group) < count or any(sizes[e.name] < count * n for e, n in zip(ends, parts)):
            yield from group
            continue
        factors = []
        for name, length in zip(INDICES, ends[0].lengths):
            layout, factor = layout.with_factor(length, name)
            factors.append(factor)
        for side, end in enumerate(ends):
            axes, cut = list(layout.sides[side]), end.cut
            for axis, factor in sorted(zip(end.axes, factors)):
                axes.insert(axis, (factor,))
                cut = cut and cut._replace(axis=cut.axis + (axis <= cut.axis))
            layout = layout.with_side(side, tuple(axes))
            ends[side] = TensorSlice(end.name, layout.shape(side), cut=cut, part=end.part)
        yield SlicePair(ends[0], ends[1], layout)


def _copies(transfers: list[_Transfer]) -> tuple[list[_Transfer], list[TensorMove]]:
    """A rule's copies share a layout. Others are made in the pass before."""
    if len({transfer.ends[0] for transfer in transfers}) == len(transfers):
        return transfers, []
    kept, copies = [], []
    for source, group in grouped(transfers, lambda transfer: transfer.ends[0]).items():
        is_plain = not any(t.ends[1].cut or t.ends[1].axes for t in group)
        if len(group) == 1 or (is_plain and len({layouts.pattern(t.layout) for t in group}) == 1):
            kept += group
            continue
        names = tuple(source.name + "_copy" * count for count in range(len(group)))
        copies.append(rename(source.name, *names))
        kept += [
            _transfer(source._replace(name=n), t.ends[1], t.layout) for n, t in zip(names, group)
        ]
    return kept, copies


def _moves(transfers: list[_Transfer]) -> list[TensorMove] | _NeedsExtraPass:
    for gather in (_gather_parts, _gather_layers):
        for side in (SOURCE, TARGET):
            groups, rest = collections.defaultdict(list), []
            for transfer in transfers:
                end = transfer.ends[side]
                if end.cut if gather is _gather_parts else end.axes:
                    place = end.place if gather is _gather_parts else ()
                    groups[end.name, transfer.steps.parts, place].append(transfer)
                else:
                    rest.append(transfer)
            gathered = {key: gather(group, side) for key, group in groups.items()}
            hard = [t for key, group in groups.items() if gathered[key] is None for t in group]
            if hard:
                return _NeedsExtraPass(side, {name for t in hard for name in t.names_at(side)})
            transfers = rest + [transfer for transfer in gathered.values() if transfer]
    moves: dict[object, TensorMove] = {}
    for (source, target), layout, steps, names in transfers:
        targets = (*(moves[names].targets if names in moves else ()), target.name)
        moves[names] = TensorMove(source.name, targets, _laid_out(steps, layout), names)
    return list(moves.values())


def _bound(
    transfers: Sequence[_Transfer], side: int, values: Sequence[Bindings]
) -> tuple[tuple[str, Bindings], ...]:
    """The names that these take together. One scattered result stands for the others."""
    chosen = zip(transfers, values) if side else [(transfers[-1], values[-1])]
    return tuple((name, old + new) for transfer, new in chosen for name, old in transfer.names)


def _gather_parts(group: list[_Transfer], side: int) -> _Transfer | None:
    group = sorted(group, key=lambda transfer: transfer.ends[side].part)
    first, others = group[0], [transfer.ends[1 - side] for transfer in group]
    end, cut = first.ends[side], first.ends[side].cut
    assert cut is not None
    is_alike = len({(x.axes, x.place, x.cut) for x in others}) == 1 and others[0].cut is None
    if len(group) != len(cut.sizes) or not is_alike or any(t.steps.parts for t in group):
        return None
    text, parts = _with_placeholder([other.name for other in others])
    if not all(parts) or len(set(parts)) < len(parts):
        return None
    is_numbered = all(re.search("[0-9]", each) for each in (end.name, "".join(parts)))
    if is_numbered and not re.search("[0-9]", text) and not others[0].axes:
        return None  # They are numbered straight through, so each block would need its own rule.
    layout, sizes = first.layout, [0] * len(parts)
    if len({transfer.layout for transfer in group}) == 1:
        if (found := layout.divided(layout.sides[side][cut.axis], cut.groups)) is None:
            return None
        layout, groups, rest = found
        layout, factor = layout.with_factor(len(parts), "s")
        axes = list(layout.sides[side])
        axes[cut.axis] = (*groups, factor, *rest)
        layout = layout.with_side(side, tuple(axes))
        layout = layout.with_side(1 - side, ((factor,), *layout.sides[1 - side]))
    elif (cut.axis, cut.groups) == (0, 1) and not any(
        any(layouts.pattern(t.layout)) for t in group
    ):
        sizes = list(cut.sizes)
    else:
        return None
    steps = Steps(parts=tuple(zip(parts, sizes)), joins_parts=bool(side))
    names = _bound(group, side, [(("s", part),) for part in parts])
    transfer = _Transfer(first.ends, layout, steps, names)
    transfer = transfer.with_end(side, end._replace(cut=None, part=0))
    return transfer.with_end(1 - side, others[0]._replace(name=text))


def _with_placeholder(names: Sequence[str]) -> tuple[str, list[str]]:
    """`{s}` in place of the words in which the names differ, and those words."""
    tokens = [re.findall(r"[^\W_]+|.", name, re.DOTALL) for name in names]
    start = "".join(_common_start(tokens))
    rests = [re.findall(r"[^\W_]+|.", name[len(start) :], re.DOTALL)[::-1] for name in names]
    end = "".join(_common_start(rests)[::-1])
    return f"{start}{{s}}{end}", [name[len(start) : len(name) - len(end)] for name in names]


def _common_start(lists: Sequence[list[str]]) -> list[str]:
    return [each[0] for each in itertools.takewhile(lambda x: len(set(x)) == 1, zip(*lists))]


def _gather_layers(group: list[_Transfer], side: int) -> _Transfer | None:
    first, others = group[0], [transfer.ends[1 - side] for transfer in group]
    end = first.ends[side]
    if len(group) != math.prod(end.lengths) or any(other.axes for other in others):
        return None
    spellings = [split_numbers(other.name) for other in others]
    around, *unlike = {around for around, _ in spellings}
    if unlike or len({(layouts.pattern(t.layout), t.steps) for t in group}) > 1:
        return None
    indices = columns([transfer.ends[side].place for transfer in group])
    numbers = columns([found for _, found in spellings])
    slots = [_slot_for(list(map(int, column)), indices) for column in numbers]
    names = INDICES[: len(indices)]
    if None in slots or not all(any(name in str(each) for each in slots) for name in names):
        return None
    steps = _stacking(first.steps, end, side)
    values = [tuple(zip(names, map(str, transfer.ends[side].place))) for transfer in group]
    transfer = _Transfer(first.ends, first.layout, steps, _bound(group, side, values))
    transfer = transfer.with_end(side, TensorSlice(end.name, end.shape))
    return transfer.with_end(1 - side, TensorSlice(joined(around, map(str, slots)), ()))


def _stacking(steps: Steps, end: TensorSlice, side: int) -> Steps:
    joins = bool(side and end.axes)
    return steps._replace(stacked=end.axes, lengths=end.lengths, joins_layers=joins)


def _slot_for(column: Sequence[int], indices: Sequence[Sequence[int]]) -> str | None:
    """A number in a name, as a constant or as arithmetic on one index."""
    if len(set(column)) == 1:
        return str(column[0])
    for name, index in zip(INDICES, indices):
        offset = column[index.index(0)]
        scale = column[index.index(1)] - offset
        if scale > 0 and all(number == scale * k + offset for number, k in zip(column, index)):
            return slot(name, scale, offset)
    return None


def _staged(
    transfers: list[_Transfer], side: int, names: set[str]
) -> tuple[list[_Transfer], list[TensorMove]]:
    """Gives each piece of these tensors a name, and makes the moves that cut or assemble them."""
    result, moves = [], {}
    for transfer in transfers:
        end, layout = transfer.ends[side], transfer.layout
        if end.name not in names:
            result.append(transfer)
            continue
        if end.cut:
            layout = _cut_axis_first(layout, side, end.cut)
        if end.name not in moves:
            moves[end.name] = _staging(end, side)
        name = _staged_name(end, map(str, end.place), _PART_NAMES[end.part])
        own = TensorSlice(name, layout.shape(side))
        result.append(_transfer(*transfer.with_end(side, own).ends, layout))
    return result, list(moves.values())


def _staged_name(end: TensorSlice, index: Iterable[str], part: str) -> str:
    return "_".join([end.name, *index, *([part] if end.cut else [])])


def _cut_axis_first(layout: Rearrangement, side: int, cut: Cut) -> Rearrangement:
    found = layout.divided(layout.sides[side][cut.axis], cut.groups)
    assert found is not None
    layout, groups, rest = found
    others = layout.sides[side][: cut.axis] + layout.sides[side][cut.axis + 1 :]
    return layout.with_side(side, (rest, *([groups] if cut.groups > 1 else []), *others))


def _staging(end: TensorSlice, side: int) -> TensorMove:
    steps = _stacking(NO_STEPS, end, side)
    if (cut := end.cut) is not None:
        shape = (*end.shape[: cut.axis], sum(cut.sizes), *end.shape[cut.axis + 1 :])
        parts = tuple((_PART_NAMES[k], size // cut.groups) for k, size in enumerate(cut.sizes))
        steps = _laid_out(steps, _cut_axis_first(layouts.unchanged(shape), 1 - side, cut))
        steps = steps._replace(parts=parts, joins_parts=bool(side))
    text = _staged_name(end, (f"{{{name}}}" for name in steps.indices), "{s}")
    values = bindings(steps, gathered=bool(side))
    if not side:
        return TensorMove(end.name, (text,), steps, ((end.name, values[-1]),))
    return TensorMove(text, (end.name,), steps, tuple((text.format(**dict(v)), v) for v in values))

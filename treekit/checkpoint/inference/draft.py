"""The best guess at a port, the choices that could change it, and the tensors that it moves."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference import layouts, pairing, stacks
from treekit.checkpoint.inference.fused import FusedLayer, SplitOption, put_parts, split_fused
from treekit.checkpoint.inference.layers import (
    Layer,
    Tensor,
    attach_buffers,
    attach_norms,
    grouped,
    orient,
    put_in_order,
    read_layers,
)
from treekit.checkpoint.inference.layouts import SOURCE, TARGET, Rearrangement, TensorSlice
from treekit.checkpoint.inference.pairing import Pair

Roles = tuple[str, ...]


class SlicePair(NamedTuple):
    source: TensorSlice
    target: TensorSlice
    layout: Rearrangement


@dataclasses.dataclass
class Choices:
    # The source of each target layer.
    partners: dict[Layer, Layer | None] = dataclasses.field(default_factory=dict)
    orders: dict[Layer, layouts.AxisOrders] = dataclasses.field(default_factory=dict)
    interleaves: dict[Layer, layouts.Interleave] = dataclasses.field(default_factory=dict)
    splits: dict[FusedLayer, SplitOption] = dataclasses.field(default_factory=dict)

    def update(self, *others: Choices) -> Choices:
        for other in others:
            for key, changes in vars(other).items():
                vars(self)[key].update(changes)
        return self


class Option(NamedTuple):
    text: str
    choices: Choices


class Question(NamedTuple):
    text: str
    names: list[str]  # The target's tensors that depend on the answer.
    options: list[Option]  # The likeliest first.
    kind: Hashable = None  # Questions that share one probably have the same answer.


def tensor_names(layers: Iterable[Layer]) -> list[str]:
    return list({p.name: 0 for x in layers for p in (*x.tensors.values(), *x.buffers.values())})


class Draft:
    """Both models as layers. `SOURCE` and `TARGET` index its pairs of things."""

    def __init__(
        self,
        source: Mapping[str, Tensor],
        target: Mapping[str, Tensor],
        unstack: Callable[[list[Layer], list[Layer]], None] = stacks.unstack,
        given: Mapping[str, str] | None = None,
        renamed: Collection[str] = (),
    ) -> None:
        """The caller's own rules have `given` some sources their targets, and `renamed` others."""
        self.tensors = (source, target)
        models = [read_layers(source), read_layers(target)]
        unstack(*models)
        for layers in models:
            orient(layers)
            attach_buffers(layers)
        known, named = _hinted_pairs(models, given or {}, renamed) if given or renamed else ([], [])
        if all(layer.rank > 1 for layer, _ in known + named):
            attach_norms(*models)
        self.layers = (put_in_order(models[SOURCE]), put_in_order(models[TARGET]))
        self.pairs: list[Pair] = []
        self.choices = Choices()
        self.fused_layers: list[FusedLayer] = []
        # Tensors that are paired on their own, and the layer and role that each came from.
        self.loose: dict[Layer, tuple[Layer, str]] = {}
        # Targets that copy a source which has a partner already, and what else they might copy.
        self.ties: dict[Layer, list[Layer]] = {}
        self.given = {layer for pair in known + named for layer in pair}  # Their partners are sure.
        # Their layouts are sure too: by a rule, or by their values.
        self.proven = {layer for pair in known for layer in pair}
        self.add(known + named)

    def add(self, pairs: Sequence[Pair]) -> None:
        """Their targets have no source yet."""
        self.pairs += pairs
        self.choices.partners |= {target: source for source, target in pairs}

    def pair_by_names(self) -> None:
        rest = [[layer for layer in layers if layer not in self.given] for layers in self.layers]
        self.fused_layers += split_fused(rest)
        put_parts(self.layers, self.fused_layers)
        self.add(pairing.pair(rest[SOURCE], rest[TARGET], certain=self.pairs))
        self.pair_the_rest(*self.unpaired_tensors())

    def pair_the_rest(self, source: Sequence[Layer], target: Sequence[Layer]) -> None:
        self.add(pairing.pair(source, target))
        self._tie([layer for layer in target if layer not in self.choices.partners])

    def unpaired_tensors(self) -> tuple[list[Layer], list[Layer]]:
        """A layer for each tensor that has no partner yet."""
        taken = {x: roles for pair in self.pairs for x, roles in zip(pair, shared_roles(*pair))}
        found: tuple[list[Layer], list[Layer]] = ([], [])
        for layers, alone in zip(self.layers, found):
            for layer in layers:
                for role, piece in layer.tensors.items():
                    if role not in taken.get(layer, ()):
                        own = {role.removeprefix("norm "): piece}
                        alone.append(dataclasses.replace(layer, tensors=own, buffers={}))
                        self.loose[alone[-1]] = (layer, role)
        return found

    def _tie(self, unpaired: Sequence[Layer]) -> None:
        """A head or a second table that the source lacks is probably tied to a table."""
        if not unpaired:
            return
        tables = {layer for layer in self.layers[SOURCE] if layer.is_table and layer.rank == 2}
        rows = {max(layer.main.shape) for layer in tables}
        used = {piece.name for pair in self.pairs for piece in pair[0].tensors.values()}

        def may_be_tied(layer: Layer) -> bool:
            is_head_bias = layer.tensors.keys() == {"bias"} and layer.main.size in rows
            is_whole = not (layer.main.cut or layer.main.axes)
            return (is_head_bias or layer in tables) and is_whole and layer.main.name in used

        offers = grouped(filter(may_be_tied, self.layers[SOURCE]), lambda layer: layer.main.size)
        for layer in unpaired:
            is_likely = layer.is_table or not layer.is_in_block
            sources = [
                source
                for source in (offers[layer.main.size] if is_likely and not layer.buffer else ())
                if sorted(source.main.shape) == sorted(layer.main.shape)
                and source.tensors.keys() >= layer.tensors.keys()
            ]
            if sources:
                self.ties[layer] = sorted(sources, key=lambda x: -len(x.words & layer.words))
                self.add([(self.ties[layer][0], layer)])

    def answered(self, questions: Sequence[Question], answers: Sequence[int]) -> Choices:
        taken = (question.options[k].choices for question, k in zip(questions, answers))
        return Choices().update(self.choices, *taken)

    def links(self, choices: Choices) -> list[SlicePair]:
        """What `choices` move. A target with a piece missing gets nothing."""
        recut = {x: parts for f, cut in choices.splits.items() for x, parts in f.pieces(cut)}

        def piece(layer: Layer, role: str) -> TensorSlice:
            owner, role = self.loose.get(layer, (layer, role))
            return recut[owner][role] if owner in recut else owner.tensors[role]

        found: dict[TensorSlice, SlicePair] = {}
        for target, source in choices.partners.items():
            if source is None:
                continue
            roles = zip(*shared_roles(source, target))
            moved = [(piece(source, a), piece(target, b)) for a, b in roles]
            buffers = target.buffers
            moved += [(p, buffers[name]) for name, p in source.buffers.items() if name in buffers]
            for place, pieces in enumerate(moved):
                if layout := layout_of((source, target), pieces, choices, is_main=place == 0):
                    found.setdefault(pieces[1], SlicePair(*pieces, layout))
        filled: collections.Counter[str] = collections.Counter()
        for each in found:
            filled[each.name] += each.size
        sizes = {name: math.prod(self.tensors[TARGET][name].shape) for name in filled}
        return [x for x in found.values() if filled[x.target.name] == sizes[x.target.name]]


def _hinted_pairs(
    models: Sequence[list[Layer]], given: Mapping[str, str], renamed: Iterable[str]
) -> tuple[list[Pair], list[Pair]]:
    """The layers that the caller's rules finish, and those that they give a target's path."""
    sources, targets = ({x.main.name: x for x in xs if not x.main.axes} for xs in models)
    known = [(sources[a], targets[b]) for a, b in given.items() if a in sources and b in targets]
    [rest] = pairing.unpaired([targets.values()], known)
    free = {(x.path, x.main.size, x.buffer): x for x in rest}
    keys = ((x, (x.path, x.main.size, x.buffer)) for x in map(sources.get, renamed) if x)
    return known, [(layer, free.pop(key)) for layer, key in keys if key in free]


def shared_roles(source: Layer, target: Layer) -> tuple[Roles, Roles]:
    """In each, the main tensor's role, and those of the others that have one role and one size."""
    of_source, of_target = source.shapes.sizes, target.shapes.sizes
    mains = of_source[0][0], of_target[0][0]
    others = [role for role, size in of_source if role not in mains and (role, size) in of_target]
    return (mains[0], *others), (mains[1], *others)


def layout_of(
    pair: Pair, pieces: tuple[TensorSlice, TensorSlice], choices: Choices, is_main: bool
) -> Rearrangement | None:
    (source, target), shapes = pair, (pieces[0].shape, pieces[1].shape)
    interleave = choices.interleaves.get(target) or choices.interleaves.get(source)
    if is_main and shapes == (source.main.shape, target.main.shape):
        usual = pairing.usual_orders(source.shapes, target.shapes)
    elif is_main:
        resized = (x.shapes._replace(shape=shape) for x, shape in zip(pair, shapes))
        usual = pairing.usual_orders(*resized)
    else:
        usual = layouts.in_place(*shapes)
    chosen = choices.orders.get(target, usual) if is_main else usual
    for attempt in ((chosen, interleave), (chosen, None), (usual, None)):
        if layout := layouts.between(*shapes, *attempt):
            return layout
    others = layouts.fitting_orders(*shapes, usual)
    return layouts.between(*shapes, others[0]) if others else None

"""Pairs tensors by their values, where the target holds the source's own weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from treekit._core.casts import cast
from treekit._core.dtypes import HostArray
from treekit.checkpoint.inference import layouts, pairing, stacks
from treekit.checkpoint.inference.draft import Choices, Draft, layout_of, shared_roles
from treekit.checkpoint.inference.fused import divisors, put_parts, split_fused
from treekit.checkpoint.inference.layers import Layer
from treekit.checkpoint.inference.layouts import SOURCE, TARGET, AxisOrders, Interleave, TensorSlice
from treekit.checkpoint.inference.models import Model
from treekit.checkpoint.model.entry import Entry

_LEAST_SHARE = 0.2  # If fewer of the target's tensors are found, it holds other weights.
_SAMPLES = 16
_Way = tuple[AxisOrders, Interleave | None]


class Fingerprint(NamedTuple):
    """The same for the same numbers in any order."""

    size: int
    total: int
    squares: int
    is_varied: bool


def _fingerprint(bits: HostArray) -> Fingerprint:
    total = squares = 0
    for each in np.nditer(
        bits, ["external_loop", "buffered", "zerosize_ok"], op_dtypes=[np.uint64], buffersize=2**16
    ):
        block = np.asarray(each)
        total, squares = total + int(block.sum()), squares + int(block @ block)
    is_varied = bool(bits.size and bits.min() != bits.max())
    return Fingerprint(bits.size, total, squares % 2**64, is_varied)


class Values:
    """Reads both models in the narrowest float that either has, and keeps two tensors of each."""

    def __init__(self, source: Mapping[str, Entry], target: Mapping[str, Entry]) -> None:
        present = {entry.data.dtype for model in (source, target) for entry in model.values()}
        narrow = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
        self._dtype = next((dtype for dtype in narrow if dtype in present), np.dtype(np.float32))
        self._models = (source, target)
        self._read = [functools.lru_cache(2)(functools.partial(self._bits, k)) for k in (0, 1)]
        self._fingerprints: dict[tuple[int, TensorSlice], Fingerprint] = {}

    def _bits(self, side: int, name: str) -> HostArray:
        array = self._models[side][name].data.read()
        rounded = np.asarray(cast(array, self._dtype), order="C")
        return rounded.view(f"u{self._dtype.itemsize}")

    def has(self, side: int, layer: Layer) -> bool:
        names = [piece.name for piece in layer.tensors.values()]
        return not layer.buffer and all(name in self._models[side] for name in names)

    def fingerprint(self, side: int, piece: TensorSlice) -> Fingerprint:
        if (side, piece) not in self._fingerprints:
            self._fingerprints[side, piece] = _fingerprint(piece.view(self._read[side](piece.name)))
        return self._fingerprints[side, piece]

    def varied(self, side: int, layers: Sequence[Layer]) -> dict[Fingerprint, str]:
        """The tensors that aren't one number throughout, and their names."""
        pieces = [p for layer in layers if self.has(side, layer) for p in layer.tensors.values()]
        pieces.sort(key=lambda piece: piece.name)  # So that a stack is read once.
        return {found: p.name for p in pieces if (found := self.fingerprint(side, p)).is_varied}

    def key(self, side: int, layer: Layer) -> Fingerprint | None:
        if not self.has(side, layer):
            return None
        pieces = [layer.main, *(layer.tensors[role] for role in sorted(layer.tensors))]
        found = [self.fingerprint(side, piece) for piece in pieces]
        return next((each for each in found if each.is_varied), found[0])

    def agree(
        self, source: TensorSlice, target: TensorSlice, layout: layouts.Rearrangement | None
    ) -> bool:
        if layout is None or self.fingerprint(SOURCE, source) != self.fingerprint(TARGET, target):
            return False
        of_source = layout.view(source.view(self._read[SOURCE](source.name)))
        of_target = target.view(self._read[TARGET](target.name))
        spread = np.linspace(0, of_source.size - 1, min(of_source.size, _SAMPLES)).astype(int)
        is_likely = np.array_equal(of_source.flat[spread], of_target.flat[spread])
        return is_likely and np.array_equal(of_source, of_target.reshape(of_source.shape))


def draft_by_values(source: Model, target: Model) -> Draft | None:
    """Pairs what the values can, and the rest by names. None if they are unrelated."""
    if not (source.weights and target.weights):
        return None
    values = Values(source.weights, target.weights)
    draft = Draft(source.tensors, target.tensors)
    of_target = values.varied(TARGET, draft.layers[TARGET])
    of_source = values.varied(SOURCE, draft.layers[SOURCE]) if of_target else {}
    found = {name for fingerprint, name in of_target.items() if fingerprint in of_source}
    if not found or len(found) < _LEAST_SHARE * len(set(of_target.values())):
        return None
    _fill(draft, values)
    if left := _unproven(draft, values):  # The shapes may have misled it about what is stacked.
        other = Draft(source.tensors, target.tensors, functools.partial(_unstack, values))
        _fill(other, values)
        return other if _unproven(other, values) < left else draft
    return draft


def _unproven(draft: Draft, values: Values) -> int:
    """How many of the target's varied numbers have not been found."""
    proven = {piece for layer in draft.proven for piece in layer.tensors.values()}
    pieces = {p for x in draft.layers[TARGET] if values.has(TARGET, x) for p in x.tensors.values()}
    cut = {piece.name for piece in proven if piece.cut}
    left = (p for p in pieces - proven if p.name not in cut)
    return sum(piece.size for piece in left if values.fingerprint(TARGET, piece).is_varied)


def _unstack(values: Values, *models: list[Layer]) -> None:
    """Takes apart the layers whose first slice is one of the other model's tensors."""
    known = [values.varied(side, layers) for side, layers in enumerate(models)]
    for side, layers in enumerate(models):
        found = {
            layer: axis
            for layer in layers
            if values.has(side, layer)
            and values.fingerprint(side, layer.main) not in known[1 - side]
            for axis in (1, 0)
            if stacks.length([layer], axis)
            and values.fingerprint(side, layer.main.layer(axis, 0)) in known[1 - side]
        }
        stacks.take_apart(layers, found)


def _fill(draft: Draft, values: Values) -> None:
    _pair(draft, values, draft.layers)
    loose = draft.unpaired_tensors()
    _pair(draft, values, loose)

    # What is left is a copy of a tensor that has a partner, or else it differs.
    originals = {values.key(SOURCE, s): s for s, t in draft.pairs if t in draft.proven}
    for layer in _unpaired(draft, loose)[1]:
        source = originals.get(values.key(TARGET, layer))
        if source and not (source.main.cut or source.main.axes):
            _prove(draft, values, source, layer, [])
    draft.proven |= {layer for layer in loose[SOURCE] if values.key(SOURCE, layer) in originals}
    draft.pair_the_rest(*_unpaired(draft, loose))


def _unpaired(draft: Draft, models: Sequence[list[Layer]]) -> list[list[Layer]]:
    unproven = ([x for x in layers if x not in draft.proven] for layers in models)
    return pairing.unpaired(unproven, draft.pairs)


def _pair(draft: Draft, values: Values, models: Sequence[list[Layer]]) -> None:
    known = [values.varied(side, layers) for side, layers in enumerate(models)]

    def is_unmatched(side: int, layer: Layer) -> bool:
        key = values.key(side, layer)
        return key is not None and key.is_varied and key not in known[1 - side]

    def is_found(side: int, piece: TensorSlice) -> bool:
        return values.fingerprint(side, piece) in known[1 - side]

    unmatched = [[x for x in layers if is_unmatched(side, x)] for side, layers in enumerate(models)]
    put_parts(models, split_fused(unmatched, is_found))
    for side, layers in enumerate(models):
        values.varied(side, layers)  # The new parts, in an order that reads each tensor once.

    recent: list[_Way] = []
    pairs = pairing.pair(models[SOURCE], models[TARGET], values.key)
    for source, target in sorted(pairs, key=lambda p: (p[0].main.name, p[1].main.name)):
        if values.key(TARGET, target) is None:
            draft.add([(source, target)] if target.buffer else [])
        else:
            _prove(draft, values, source, target, recent)


def _prove(draft: Draft, values: Values, source: Layer, target: Layer, recent: list[_Way]) -> None:
    """Pairs two layers if some layout gives the target's values. `recent` ones are tried early."""
    roles = [(source.tensors[a], target.tensors[b]) for a, b in zip(*shared_roles(source, target))]
    if any(values.fingerprint(SOURCE, a) != values.fingerprint(TARGET, b) for a, b in roles):
        return
    usual = pairing.usual_orders(source.shapes, target.shapes)
    for orders, interleave in itertools.chain([(usual, None)], recent, _ways(*roles[0], usual)):
        choices = Choices({}, {target: orders}, {target: interleave} if interleave else {})
        laid = (layout_of((source, target), x, choices, x[0] is source.main) for x in roles)
        if all(values.agree(*pieces, layout) for pieces, layout in zip(roles, laid)):
            if (orders, interleave) not in recent:
                recent[:] = [(orders, interleave), *recent[:7]]
            draft.add([(source, target)])
            draft.choices.update(choices)
            if any(values.fingerprint(TARGET, piece).is_varied for _, piece in roles):
                draft.proven |= {source, target}
            return


def _ways(source: TensorSlice, target: TensorSlice, usual: AxisOrders) -> Iterator[_Way]:
    """Every order of the axes; then with a reversed window; then with one axis interleaved."""
    fitting_orders = layouts.fitting_orders(source.shape, target.shape, usual)
    yield from ((orders, None) for orders in fitting_orders)
    yield from ((orders._replace(flips=True), None) for orders in fitting_orders)
    for orders in dict.fromkeys([usual, *fitting_orders[:2]]):
        of_source = [source.shape[axis] for axis in orders.source]
        lengths = min(of_source, [target.shape[axis] for axis in orders.target], key=len)
        for axis in reversed(range(len(lengths))):
            after = math.prod(lengths[axis + 1 :])
            for a in divisors(lengths[axis])[1:]:
                for b in divisors(lengths[axis] // a)[1:]:
                    for inner in divisors(lengths[axis] // (a * b)):
                        yield orders, Interleave(a, b, inner * after)

"""Slices of tensors, the ways in which one shape can become another, and their einops patterns."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import HostArray, Shape

SOURCE, TARGET = 0, 1  # The values of a `side`.
Order = tuple[int, ...]
Side = tuple[tuple[int, ...], ...]  # Axes, each a product of factors.
_MAX_RANK = 5


class Cut(NamedTuple):
    """How parts lie along an axis: end to end, or end to end within each of several groups."""

    axis: int
    sizes: tuple[int, ...]
    groups: int = 1


class TensorSlice(NamedTuple):
    name: str
    shape: Shape
    # The stored tensor's stacked axes, their lengths, and where on them this piece is.
    axes: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    place: tuple[int, ...] = ()
    cut: Cut | None = None
    part: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def layer(self, axis: int, index: int) -> TensorSlice:
        stored = [k for k in range(len(self.shape) + len(self.axes)) if k not in self.axes][axis]
        return TensorSlice(
            self.name,
            self.shape[:axis] + self.shape[axis + 1 :],
            (*self.axes, stored),
            (*self.lengths, self.shape[axis]),
            (*self.place, index),
        )

    def cut_out(self, cut: Cut, part: int) -> TensorSlice:
        shape = (*self.shape[: cut.axis], cut.sizes[part], *self.shape[cut.axis + 1 :])
        return self._replace(shape=shape, cut=cut, part=part)

    def view(self, tensor: HostArray) -> HostArray:
        """This piece of `tensor`, not copied. Its cut axis is two: groups, and the rest."""
        places = dict(zip(self.axes, self.place))
        array = tensor[(*(places.get(axis, slice(None)) for axis in range(tensor.ndim)), ...)]
        if self.cut is None:
            return array
        axis, sizes, groups = self.cut
        start, stop = (sum(sizes[:end]) // groups for end in (self.part, self.part + 1))
        array = array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])
        return array[(slice(None),) * (axis + 1) + (slice(start, stop),)]


@functools.lru_cache(maxsize=4096)
def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


class Interleave(NamedTuple):
    """Turns a flat index (…, a, b, inner) into (…, b, a, inner)."""

    a: int
    b: int
    inner: int = 1


class AxisOrders(NamedTuple):
    """Two tensors have their numbers in one order, once their axes are in these orders."""

    source: Order
    target: Order
    flips: bool = False  # A transposed convolution's window may be reversed.


class Rearrangement(NamedTuple):
    sides: tuple[Side, Side]  # The source's axes and the target's.
    sizes: tuple[int, ...]  # Each factor's length.
    flipped: tuple[int, ...] = ()
    labels: tuple[tuple[int, str], ...] = ()  # Factors that have a name of their own.

    def shape(self, side: int) -> Shape:
        return tuple(math.prod(self.sizes[f] for f in axis) for axis in self.sides[side])

    def view(self, array: HostArray) -> HostArray:
        """`array` in the target's order, with an axis for each factor."""
        left, right = ([factor for axis in side for factor in axis] for side in self.sides)
        array = array.reshape([self.sizes[factor] for factor in left])
        array = np.flip(array, tuple(map(left.index, self.flipped))) if self.flipped else array
        return np.asarray(array).transpose([left.index(factor) for factor in right])

    def with_side(self, side: int, axes: Side) -> Rearrangement:
        return self._replace(sides=(self.sides[0], axes) if side else (axes, self.sides[1]))

    def with_factor(self, size: int, label: str) -> tuple[Rearrangement, int]:
        factor = len(self.sizes)
        labels = (*self.labels, (factor, label))
        return self._replace(sizes=(*self.sizes, size), labels=labels), factor

    def divided(
        self, factors: tuple[int, ...], outer: int
    ) -> tuple[Rearrangement, Order, Order] | None:
        """Parts a run of factors where its outer ones multiply to `outer`, if it can be."""
        for place, factor in enumerate((*factors, -1)):
            if outer == 1:
                return self, factors[:place], factors[place:]
            size = self.sizes[factor]
            if outer % size == 0:
                outer //= size
            elif size % outer:
                break
            else:
                new = len(self.sizes)
                sizes = (*self.sizes[:factor], outer, *self.sizes[factor + 1 :], size // outer)
                left, right = (
                    tuple(_followed(axis, factor, new) for axis in side) for side in self.sides
                )
                layout = self._replace(sides=(left, right), sizes=sizes)
                return layout, factors[: place + 1], (new, *factors[place + 1 :])
        return None


def _followed(axis: Order, factor: int, new: int) -> Order:
    return tuple(each for f in axis for each in ((f, new) if f == factor else (f,)))


def usual_order(rank: int, outputs_first: bool) -> Order:
    """The axes as JAX has them: the window, the inputs, the outputs."""
    return (*range(2, rank), 1, 0) if outputs_first and rank > 1 else tuple(range(rank))


def in_place(source: Shape, target: Shape) -> AxisOrders:
    return AxisOrders(tuple(range(len(source))), tuple(range(len(target))))


def unchanged(shape: Shape) -> Rearrangement:
    axes = tuple((axis,) for axis in range(len(shape)))
    return Rearrangement((axes, axes), shape)


def _ends(lengths: Shape) -> set[int]:
    return {1, *itertools.accumulate(lengths, operator.mul)}


@functools.lru_cache(maxsize=8192)
def between(
    source: Shape, target: Shape, orders: AxisOrders, interleave: Interleave | None = None
) -> Rearrangement | None:
    """None unless one shape's axes are merges of the other's."""
    if (len(orders.source), len(orders.target)) != (len(source), len(target)):
        return None
    before = tuple(source[axis] for axis in orders.source)
    after = tuple(target[axis] for axis in orders.target)
    if before == after and interleave is None:
        left = tuple((orders.source.index(axis),) for axis in range(len(source)))
        right = tuple((orders.target.index(axis),) for axis in range(len(target)))
        window = tuple(range(len(before) - 2))
        return Rearrangement((left, right), before, window if orders.flips else ())
    is_nested = _ends(before) <= _ends(after) or _ends(after) <= _ends(before)
    total = math.prod(before)
    if total != math.prod(after) or not total or orders.flips or not (is_nested or interleave):
        return None

    def in_runs(layout: Rearrangement, lengths: Shape) -> tuple[Rearrangement, list[Order]] | None:
        """Divides the factors of the target's last axis into runs of these lengths."""
        runs, rest = [], layout.sides[1][-1]
        for length in lengths:
            if (found := layout.divided(rest, length)) is None:
                return None
            layout, run, rest = found
            runs.append(run)
        return layout, runs

    axes: Side = tuple((axis,) if length > 1 else () for axis, length in enumerate(source))
    flat = tuple(factor for axis in orders.source for factor in axes[axis])
    layout = Rearrangement((axes, (flat,)), source)
    if interleave is not None:
        outer, remainder = divmod(total, math.prod(interleave))
        if remainder or (divided := in_runs(layout, (outer, *interleave))) is None:
            return None
        layout, (first, a, b, last) = divided
        layout = layout.with_side(1, (first + b + a + last,))
    if (divided := in_runs(layout, after)) is None:
        return None
    layout, runs = divided
    return layout.with_side(1, tuple(runs[orders.target.index(k)] for k in range(len(target))))


@functools.lru_cache(maxsize=8192)
def fitting_orders(source: Shape, target: Shape, usual: AxisOrders) -> tuple[AxisOrders, ...]:
    """Every order that fits and gives a result of its own, the nearest to `usual` first."""

    def permuted(shape: Shape, order: Order) -> list[tuple[int, Order]]:
        if len(shape) > _MAX_RANK:
            return [(0, order)]
        places = itertools.permutations(range(len(shape)))
        return [(_inversions(p), tuple(order[place] for place in p)) for p in places]

    # The shape with more axes is the one to reorder. A matrix may be transposed as well.
    is_finer = sum(n > 1 for n in source) >= sum(n > 1 for n in target)
    before, after = permuted(source, usual.source), permuted(target, usual.target)
    if is_finer and len(target) > 2:
        after = after[:1]
    elif not is_finer and len(source) > 2:
        before = before[:1]
    found: dict[object, AxisOrders] = {}
    for _, orders in sorted((a + b, AxisOrders(s, t)) for a, s in before for b, t in after):
        if layout := between(source, target, orders):
            found.setdefault(_effect(layout), orders)
    return tuple(found.values())


def _inversions(order: Order) -> int:
    return sum(a > b for a, b in itertools.combinations(order, 2))


def _effect(layout: Rearrangement) -> object:
    """The length and the source's stride of each of the target's factors."""
    left, right = (
        [f for axis in side for f in axis if layout.sizes[f] > 1] for side in layout.sides
    )
    return tuple(
        (layout.sizes[f], math.prod(layout.sizes[g] for g in left[left.index(f) + 1 :]))
        for f in right
    )


@functools.lru_cache(maxsize=8192)
def pattern(layout: Rearrangement) -> tuple[str, tuple[tuple[str, int], ...], str]:
    """A rule's `rearrange`, `axes` and `take` for this layout. Each may be empty."""
    left, right = layout.sides
    labels = dict(layout.labels)
    unnamed = sorted({factor for axis in left for factor in axis} - labels.keys())
    is_plain = all(len(axis) == 1 for axis in left + right)
    usual = {2: "io", 3: "wio", 4: "hwio"}.get(len(unnamed), "") if is_plain else ""
    letters = usual or [x for x in string.ascii_lowercase if x not in labels.values()]
    if not usual:
        unnamed = [factor for axis in left for factor in axis if factor not in labels]
    names = {**dict(zip(unnamed, letters)), **labels}

    def spelled(axis: Order) -> str:
        text = " ".join(names[factor] for factor in axis) or "1"
        return f"({text})" if len(axis) > 1 else text

    slices = ["::-1" if set(axis) & set(layout.flipped) else ":" for axis in right]
    take = ", ".join(slices) if layout.flipped else ""
    if left == right:
        return "", (), take
    # The lengths of merged axes are given too, so that the rule has an inverse.
    known = {factor for factor, label in labels.items() if label == "s"}
    for axis in left + right:
        known |= set([factor for factor in axis if factor not in known][:-1])
    axes = tuple((names[f], layout.sizes[f]) for f in sorted(known) if names[f] != "s")
    return " -> ".join(" ".join(map(spelled, side)) for side in layout.sides), axes, take

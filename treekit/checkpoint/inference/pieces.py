"""Tensors, and the pieces of them that a port moves: one layer of a stack, one part of a fusion."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from treekit._core.dtypes import HostArray, Shape


class Cut(NamedTuple):
    """How parts lie along an axis: end to end, or end to end within each of several groups."""

    axis: int
    sizes: tuple[int, ...]
    groups: int = 1


class Piece(NamedTuple):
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

    def layer(self, axis: int, index: int) -> Piece:
        stored = [k for k in range(len(self.shape) + len(self.axes)) if k not in self.axes][axis]
        return Piece(
            self.name,
            self.shape[:axis] + self.shape[axis + 1 :],
            (*self.axes, stored),
            (*self.lengths, self.shape[axis]),
            (*self.place, index),
        )

    def cut_out(self, cut: Cut, part: int) -> Piece:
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

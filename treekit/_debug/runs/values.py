"""The values of a run, and how far two of them are apart."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import DType, HostArray, is_extension
from treekit._core.paths import Path
from treekit._debug.runs.replay import Site

_MASKED = -1e8  # -inf, finfo.min and -1e9 all stand for "not attended to".
_BLOCK = 2**18


@dataclasses.dataclass(eq=False)
class Value:
    """An operation's result, an argument or a weight, with what it was made from."""

    operation: str
    inputs: Sequence[Value] = ()
    array: HostArray | None = None
    """The elements of a computed float. Others have none."""
    size: int = 0
    magnitude: float = 0.0
    """The sum of the elements' absolute values, which no layout changes."""
    is_move: bool = False
    """Its elements are some of its operands' own."""
    is_given: bool = False
    """It is an argument, a weight or a constant, or only moves those."""
    is_active: bool = False
    """It depends on the arguments, as a table of angles doesn't."""
    same: Value | None = None
    """An earlier value that has the same elements, in another layout."""
    twin: Value | None = None
    """The other run's value that agrees with it."""
    number: float | None = None
    """A scalar's one element."""
    path: Path | None = None
    module: str = ""
    place: Site = dataclasses.field(default_factory=Site)

    @property
    def root(self) -> Value:
        return self.same or self

    @property
    def is_settled(self) -> bool:
        """Whether it is known to be right, as far as its elements go."""
        return self.is_given or self.root.twin is not None

    def hold(self, array: HostArray) -> None:
        """Note a float array's size and magnitude, and keep it if it was computed."""
        flat = array.ravel("K")
        blocks = (as_float(flat[n : n + _BLOCK]) for n in range(0, flat.size, _BLOCK))
        self.magnitude = sum(
            float(np.abs(block).sum(dtype=np.float64, where=is_plain(block))) for block in blocks
        )
        self.size, self.array = array.size, None if self.is_given else as_float(array)
        if array.size == 1 and flat.dtype.kind != "c":
            self.number = float(as_float(flat)[0])

    def copy(self, other: Value) -> None:
        self.same, self.size, self.number = other.root, other.size, other.number

    @functools.cached_property
    def in_order(self) -> HostArray:
        assert self.array is not None
        return np.sort(self.array[is_plain(self.array)])

    def distance(self, theirs: Value) -> float:
        """The error between the sorted elements, so that no layout matters."""
        is_sized = self.in_order.size == theirs.in_order.size
        return relative_error(self.in_order, theirs.in_order) if is_sized else math.inf

    def ancestors(self, goes_on: Callable[[Value], bool]) -> list[Value]:
        found, queue = {self}, [self]
        for value in queue:
            for earlier in value.inputs if goes_on(value) else ():
                if earlier not in found:
                    found.add(earlier)
                    queue.append(earlier)
        return queue

    def since_settled(self) -> list[Value]:
        """What it is made from, back to the settled values, nearest first."""
        return self.ancestors(lambda value: value is self or not value.is_settled)


def derive(operation: str, inputs: Sequence[Value], is_move: bool, **fields: object) -> Value:
    is_given = is_move and all(each.is_given or not each.size for each in inputs)
    is_active = any(each.is_active for each in inputs)
    return Value(operation, inputs, None, 0, 0.0, is_move, is_given, is_active, **fields)  # type: ignore[arg-type]


def as_float(array: HostArray) -> HostArray:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    is_narrow = is_extension(array.dtype) or array.dtype == np.float16
    return array.astype(np.float32) if is_narrow else array


def is_plain(array: HostArray) -> HostArray:
    return np.asarray((array > _MASKED) & (array < np.inf))


def relative_error(ours: HostArray, theirs: HostArray) -> float:
    scale = np.abs(theirs).sum(dtype=np.float64)
    gap = np.abs(ours - theirs).sum(dtype=np.float64)
    return 0.0 if not gap else float(gap / scale) if scale and gap < math.inf else math.inf


def elementwise_error(ours: HostArray, theirs: HostArray, may_turn: bool = False) -> float:
    """The error in place, or for the best order of axes if `may_turn` or the shapes differ."""
    if ours.size != theirs.size or (ours.dtype.kind == "c") != (theirs.dtype.kind == "c"):
        return math.inf
    ours, theirs = (
        x.astype(float).squeeze() if x.dtype.kind in "biu" else as_float(x).squeeze()
        for x in (ours, theirs)
    )
    layouts = [ours.reshape(theirs.shape)]
    if (may_turn or ours.shape != theirs.shape) and ours.ndim <= 6:
        turned = map(ours.transpose, itertools.permutations(range(ours.ndim)))
        layouts += [each for each in turned if each.shape == theirs.shape]

    def error(ours: HostArray) -> float:
        # What is masked alike must not set the scale.
        counts = is_plain(theirs) | ~((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        return relative_error(ours[counts], theirs[counts])

    return min(map(error, layouts))


@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """The root that a normalisation takes, of a variance and an epsilon."""

    radicand: HostArray
    epsilon: float
    value: Value


class Output(NamedTuple):
    path: Path
    array: HostArray
    value: Value


@dataclasses.dataclass
class Run:
    values: list[Value] = dataclasses.field(default_factory=list)
    """In the order that they were made."""
    outputs: list[Output] = dataclasses.field(default_factory=list)
    norms: list[Norm] = dataclasses.field(default_factory=list)
    narrow_dtype: DType | None = None
    """A dtype below float32 that it computes in."""
    _sums: dict[Value, Norm] = dataclasses.field(default_factory=dict)

    def add(self, value: Value) -> None:
        """A norm is a square root, and its epsilon a small constant that was added just before."""
        self.values.append(value)
        numbers = [each.number for each in value.inputs if each.number and each.is_given]
        if value.operation == "add" and value.array is not None:
            if len(numbers) == 1 and 0 < numbers[0] < 0.1:
                self._sums[value] = Norm(np.sort(value.array, None), numbers[0], value)
        elif value.array is not None and value.size and (power := _root_power(value)):
            bare = Norm(np.sort(value.array.astype(float) ** (1 / power), None), 0.0, value)
            self.norms.append(self._sums.pop(value.inputs[0].root, bare))

    def note_dtype(self, value: Value, dtype: DType) -> None:
        if dtype.itemsize < 4 and not value.is_given:
            self.narrow_dtype = dtype


def _root_power(value: Value) -> float | None:
    if value.operation == "pow" and value.inputs[-1].number in (0.5, -0.5):
        return value.inputs[-1].number
    return {"sqrt": 0.5, "std": 0.5, "rsqrt": -0.5}.get(value.operation)

"""Checks on offsets, and what is known of traced ones before the program runs.

A check on traced offsets needs a host callback to raise its error, and `jax.export` and the
compilation cache refuse a program that holds one. So operations note how the offsets that they make
follow from their inputs, and a check that these notes settle is left out: `r[:, 1:]` and
`r[:, :-1]` have the same lengths, whatever `r`'s are. A note lives as long as its tracer.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.compat import is_tracer
from treekit._core.dtypes import Array, HostArray
from treekit._core.errors import TreeError, tree_error
from treekit._core.guards import guard

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A", bound=Array)
Explain = Callable[..., TreeError]


def jit(*static: int, inline: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with these static arguments, as a decorator that keeps the function's type."""
    return lambda function: jax.jit(function, static_argnums=static, inline=inline)


def is_traced(*arrays: object) -> bool:
    return any(map(is_tracer, arrays))


def namespace(*arrays: object) -> ModuleType:
    """NumPy where it can serve: it compiles nothing, and its results stay concrete under `jit`."""
    return jnp if is_traced(*arrays) else np


def checked(
    offsets: Array, bad: Array | np.bool_ | bool, explain: Explain, *evidence: ArrayLike
) -> Array:
    """`offsets`, unless `bad`: then raise `explain(*evidence)`, with the evidence as NumPy arrays.

    XLA drops a check that no output depends on, so go on with the offsets that this returns.
    """
    if is_traced(bad):
        return offsets + _zero_or_raise(explain, bad, evidence)
    if bad:
        raise explain(*map(np.asarray, evidence))
    return offsets


def unless(offsets: Array, bad: Any, cause: str, remedy: str, **evidence: ArrayLike) -> Array:
    """`checked`, where `bad` has an entry for each row, and so may each piece of `evidence`.

    `cause` and `remedy` are formatted with the evidence for the first bad `row`.
    """
    explain = _Message(cause, remedy, tuple(evidence))
    return like(checked(offsets, bad.any(), explain, bad, *evidence.values()), offsets)


@dataclasses.dataclass(frozen=True)
class _Message:
    cause: str
    remedy: str
    names: tuple[str, ...]

    def __call__(self, bad: HostArray, *evidence: HostArray) -> TreeError:
        row = bad.argmax()
        fields = {name: x.flat[row if x.ndim else 0] for name, x in zip(self.names, evidence)}
        return tree_error(None, self.cause.format(row=row, **fields), self.remedy.format(**fields))


@jit(0)
def _zero_or_raise(explain: Explain, bad: ArrayLike, evidence: Sequence[ArrayLike]) -> jax.Array:
    def verify(bad: HostArray, *evidence: HostArray) -> None:
        for member in np.argwhere(bad)[:1]:
            raise explain(*(array[tuple(member)] for array in evidence))

    # Under vmap, the evidence must have all the leading axes that `bad` has.
    tied = [jnp.where(bad, array, array) for array in evidence]
    passed = guard([jnp.asarray(bad), *tied], lambda bad, *_: bad.any(), verify)
    return passed[0].astype(np.int32)


class Lengths(NamedTuple):
    """Each row has the length `clip(n + shift, low, high)`, where `n` is its length in `source`.

    Arrays that have equal `Lengths` are equal. Others may be, too.
    """

    source: str
    shift: int = 0
    low: int = 0
    high: float = math.inf

    def changed(self, by: int, at_most: float = math.inf) -> Lengths:
        """These lengths plus `by`, kept between 0 and `at_most`."""
        low, high = (min(max(limit + by, 0), at_most) for limit in (self.low, self.high))
        return Lengths(self.source, self.shift + by, int(low), high)


class Notes(Generic[T]):
    """A weak dictionary by identity, as an array can't be hashed. It keeps the newest `limit`."""

    def __init__(self, limit: int | None = None) -> None:
        self._notes: dict[int, tuple[weakref.ref[object], T]] = {}
        self._limit = limit

    def get(self, array: object) -> T | None:
        return self._notes.get(id(array), (None, None))[1]

    def setdefault(self, array: object, note: T) -> T:
        key, notes = id(array), self._notes
        for old in list(notes)[: 1 - self._limit] if self._limit else ():
            notes.pop(old, None)
        return notes.setdefault(key, (weakref.ref(array, lambda _: notes.pop(key, None)), note))[1]


_lengths = Notes[Lengths]()
_capacities = Notes[int]()
_parts = Notes[list[Lengths]]()
_serial_numbers = itertools.count()


def lengths(offsets: Array) -> Lengths:
    if is_tracer(offsets):
        return _lengths.setdefault(offsets, Lengths(str(next(_serial_numbers))))
    sizes = np.diff(np.asarray(offsets)).tolist() or [0]
    return Lengths(_name(offsets), 0, min(sizes), max(sizes))


def result_of(*recipe: object) -> Lengths:
    """The lengths that an operation gives. `recipe` is its name and all that they depend on."""
    return Lengths(_digest(" ".join(map(_name, recipe)).encode()))


def noted(offsets: A, note: Lengths) -> A:
    if is_tracer(offsets):
        _lengths.setdefault(offsets, note)
    return offsets


def derived(offsets: A, *recipe: object) -> A:
    """`offsets`, noted as the result of `recipe`."""
    return noted(offsets, result_of(*recipe)) if is_tracer(offsets) else offsets


def like(offsets: A, original: Array) -> A:
    """`offsets`, noted to be a copy of `original`."""
    return noted(offsets, lengths(original)) if is_tracer(offsets) else offsets


def note_slice(
    offsets: Array, whole: Array, start: Array | None, stop: Array | None, step: int
) -> None:
    """Note that each row of `offsets` is that slice of the row of `whole`."""
    if not is_tracer(offsets):
        return
    note = result_of("slice", whole, start, stop, step)
    if step == 1 and not any(n is not None and (is_tracer(n) or n.ndim) for n in (start, stop)):
        first, last = 0 if start is None else int(start), math.inf if stop is None else int(stop)
        # These slices drop a fixed number, and keep at most another.
        if last < 0 <= first:
            note = lengths(whole).changed(int(last) - first)
        elif first >= 0 or last < 0:
            note = lengths(whole).changed(-first if first >= 0 else int(last), max(last - first, 0))
        elif stop is None:
            note = lengths(whole).changed(0, -first)
    noted(offsets, note)


def note_total(offsets: Array, parts: Sequence[Array]) -> None:
    """Note that each row of `offsets` is as long as that row of all `parts` together."""
    notes = _parts.setdefault(offsets, [lengths(part) for part in parts])
    varying = sorted(note for note in notes if note.low != note.high)
    total = varying[0] if len(varying) == 1 else result_of("total", len(offsets), *varying)
    if len(varying) != 1:
        total = total._replace(low=sum(note.low for note in varying))
    noted(offsets, total.changed(sum(note.low for note in notes if note.low == note.high)))


def noted_tight(tight: A, offsets: Array, outer: Array) -> A:
    """`tight`, noted to be `offsets` with the rows emptied that `outer` leaves as spare."""
    note, suffix = lengths(offsets), f" within {result_of(outer).source}"
    was_tight = note.low == 0 and note.source.endswith(suffix)
    return noted(tight, note if was_tight else Lengths(result_of(offsets).source + suffix))


def never_longer(left: Array, right: Array) -> bool:
    """Whether no row of `left` can be longer than that row of `right`."""
    a, b = lengths(left), lengths(right)
    by_form = a.source == b.source and a.shift <= b.shift and a.low <= b.low and a.high <= b.high
    return by_form or a.high <= b.low or a in (_parts.get(right) or ())


def equal(left: Array, right: Array) -> bool:
    """Whether two arrays are sure to be equal, without looking at their values."""
    traced = is_tracer(left) or is_tracer(right)
    return left is right or (traced and lengths(left) == lengths(right))


def noted_within(offsets: A, capacity: int) -> A:
    """`offsets`, noted to be a `Ragged`'s, so they are valid and end within `capacity`."""
    if is_tracer(offsets):
        _capacities.setdefault(offsets, capacity)
    return offsets


def fits(offsets: object, capacity: int) -> bool:
    needed = _capacities.get(offsets)
    return needed is not None and needed <= capacity


def _name(part: object) -> str:
    if not isinstance(part, jax.Array | np.ndarray):
        return repr(part)
    if is_tracer(part):
        return repr(lengths(part))
    return _digest(np.asarray(part, np.int64).tobytes()) + str(part.shape)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()

"""What a rule does to arrays. Each step checks shapes now, and reads data only when asked to."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treekit._core.errors import import_extra, tree_error
from treekit.checkpoint import _casts, _lazy
from treekit.checkpoint._entry import Entry, name_path, same_value
from treekit.checkpoint._lazy import Array, Lazy
from treekit.checkpoint.rules.rule import Parts
from treekit.checkpoint.storage.files import MAX_ENTRIES

_CHECK_THE_RULE = "Change the rule, or put a more specific one before it."


class StepError(Exception):
    def __init__(self, cause: str, remedy: str = _CHECK_THE_RULE) -> None:
        self.cause, self.remedy = cause, remedy


def _data(entry: Entry, step: str) -> Lazy:
    if entry.form in ("constant", "unreadable"):
        raise StepError(f"{step} needs an array, and this is {entry}")
    return entry.data


def _with_data(entry: Entry, data: Lazy) -> Entry:
    return Entry(data, "key", entry.detail) if entry.form == "key" else Entry(data)


def _leading(entry: Entry, step: str) -> int:
    if not entry.shape:
        raise StepError(f"{step} needs a leading axis, and this is {entry}")
    return entry.shape[0]


def unstack(entry: Entry) -> list[Entry]:
    count = _leading(entry, "unstack")
    if not 0 < count <= MAX_ENTRIES:
        raise StepError(f"unstack makes 1 to {MAX_ENTRIES:,} names, and this is {entry}")
    return [_with_data(entry, part) for part in _lazy.cut(entry.data, range(count))]


def split(entry: Entry, parts: Parts) -> list[Entry]:
    needed = sum(parts.sizes) if parts.sizes else len(parts.names)
    if _leading(entry, "split") != needed:
        remedy = "Bring the axis to the front with rearrange, or give the parts' sizes."
        raise StepError(f"split needs a leading axis of {needed}, and this is {entry}", remedy)
    ends = [0, *itertools.accumulate(parts.sizes or ())]
    indices = list(map(slice, ends, ends[1:])) or range(needed)
    return [_with_data(entry, part) for part in _lazy.cut(entry.data, indices)]


def join(entries: Mapping[str, Entry], step: str, sizes: Sequence[int] | None = None) -> Entry:
    """On a new leading axis; or, given the parts' `sizes`, on the one they have."""
    parts = [_data(entry, step) for entry in entries.values()]
    for (name, entry), size in zip(entries.items(), sizes or ()):
        if _leading(entry, step) != size:
            raise StepError(f"{step} expects {size} rows in {name}, which is {entry}")
    skip = 1 if sizes else 0
    first_name, first = next(iter(entries.items()))
    for name, entry in entries.items():
        if (entry.shape[skip:], entry.dtype) != (first.shape[skip:], first.dtype):
            raise StepError(f"{step} can't join {first_name}, {first}, and {name}, {entry}")
    shape = (sum(sizes) if sizes else len(parts), *parts[0].shape[skip:])
    return _with_data(first, _lazy.join(parts, shape))


def rearrange(entry: Entry, pattern: str, axes: Mapping[str, int]) -> Entry:
    einops: Any = import_extra("einops", "einops", "A rule with rearrange")
    if entry.form == "key":
        raise StepError("PRNG keys can't be rearranged")
    data = _data(entry, "rearrange")
    try:
        # Elements of no bytes: einops works the shape out, and nothing is allocated.
        shape = einops.rearrange(
            np.broadcast_to(np.empty((), []), data.shape), pattern, **axes
        ).shape
    except (einops.EinopsError, ValueError, TypeError, ZeroDivisionError) as error:
        reason = str(error).strip().splitlines()[-1].strip().rstrip(".")
        raise StepError(f"{pattern!r} does not fit {entry}: {reason}") from None

    def get() -> Array:
        return np.asarray(einops.rearrange(data.read(), pattern, **axes))

    return Entry(_lazy.borrowed(shape, data.dtype, get))


def cast(entry: Entry, dtype: np.dtype[Any], name: str) -> Entry:
    if not _casts.is_castable(entry.dtype, dtype):
        raise StepError(f"{entry} can't be cast to {dtype}")
    return Entry(_casts.cast(entry.data, dtype, name, rounding=True))


def merge_copies(copies: Mapping[str, Entry]) -> Entry:
    """The first of `copies`. Reading it checks that the others are the same, bit for bit."""
    (first_name, first), *others = copies.items()
    if not others:
        return first
    remedy = "They are no longer tied. Give each a rule of its own."
    for name, other in others:
        if str(other) != str(first) or other.detail != first.detail:
            raise StepError(f"{first_name}, {first}, is no copy of {name}, {other}", remedy)

    def check() -> None:
        for name, other in others:
            if not same_value(first, other):
                raise tree_error(name_path(name), f"its values differ from {first_name}.", remedy)

    def read() -> Array:
        check()
        return first.data.read()

    def blocks() -> Iterator[Array]:
        check()
        return first.data.blocks()

    return dataclasses.replace(
        first, data=dataclasses.replace(first.data, read=read, blocks=blocks)
    )

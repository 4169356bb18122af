"""Makes a stored value the kind of leaf that `like` has: its class, its dtype and its devices."""

from __future__ import annotations

import enum
import functools
import string
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core.bits import plain_shape
from treekit._core.compat import is_committed, is_tracer
from treekit._core.errors import Fault, tree_error
from treekit._core.leaves import (
    dtype_kind,
    is_numpy,
    is_python_number,
    is_shaped,
    native_dtype,
    number_dtype,
    show_leaf,
)
from treekit._core.paths import Path, show_value
from treekit.checkpoint import _casts
from treekit.checkpoint._entry import IN_MEMORY, Checkpoint, Entry, unreadable_faults
from treekit.checkpoint._lazy import Shape
from treekit.checkpoint._matching import suggested_rule
from treekit.checkpoint._placing import (
    Pending,
    pending_array,
    pending_entry,
    pending_key,
    sharding_fault,
)
from treekit.checkpoint.rules.steps import resizing


class Fit(NamedTuple):
    pending: Pending
    # What will be wrong, unless the values happen to survive a narrower dtype.
    doubt: Fault | None = None


class Fitter:
    """Works out how to read each entry as a leaf of `like`. It reads no data."""

    def __init__(self, checkpoint: Checkpoint, rounding: bool, has_rules: bool) -> None:
        self._checkpoint, self._rounding, self._has_rules = checkpoint, rounding, has_rules
        self._unchanged = unchanged_leaves(checkpoint)

    def fit(self, name: str, like: Any, path: Path) -> Fit | Fault:
        entry = self._checkpoint.entries[name]
        if entry.form == "unreadable":
            return unreadable_faults({str(path): entry})[0]
        if name in self._unchanged and _serves_as(entry.leaf, like):
            return Fit(Pending(lambda: entry.leaf))
        found = _fit(entry, like, path, self._rounding)
        return self._mismatch(name, like, path) if found is None else found

    def _mismatch(self, name: str, like: Any, path: Path) -> Fault:
        entry = self._checkpoint.entries[name]
        holder = "the source" if self._checkpoint.format == IN_MEMORY else "the file"
        cause = f"{holder} has {entry}, but `like` has {show_leaf(like)}."
        is_array = entry.form == "array" and dtype_kind(entry.dtype) != "other" and is_shaped(like)
        keys = _reshaping(entry.shape, tuple(like.shape)) if is_array and "{" not in name else []
        if not keys:
            return Fault(
                path, cause, "Take it from `like` with keep=, or give `like` what is stored."
            )
        rule = suggested_rule(name, *keys, has_rules=self._has_rules)
        return Fault(
            path, cause, f"Change it with a rule, {rule}, or take it from `like` with keep=."
        )


def unchanged_leaves(checkpoint: Checkpoint) -> dict[str, object]:
    """The arrays in memory that can be given back as they are. Each is, once: twins are copies."""
    if checkpoint.format != IN_MEMORY:
        return {}
    first = {id(entry.leaf): name for name, entry in reversed(checkpoint.entries.items())}
    first.pop(id(None), None)
    return {name: checkpoint.entries[name].leaf for name in first.values()}


def _serves_as(leaf: Any, like: Any) -> bool:
    if isinstance(leaf, jax.Array) and isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        if is_tracer(like) or leaf.weak_type != like.weak_type:
            return False
        is_free = like.sharding is None or (isinstance(like, jax.Array) and not is_committed(like))
        is_placed = not is_committed(leaf) if is_free else leaf.sharding == like.sharding
        return is_placed and (leaf.shape, leaf.dtype) == (like.shape, like.dtype)
    return type(leaf) is type(like) and (leaf.shape, leaf.dtype) == (like.shape, like.dtype)


def _reshaping(have: Shape, want: Shape) -> list[str]:
    """The keys of a rule that would turn one shape into the other, if there is a plain one."""
    if have == want or 0 in have + want:
        return []
    old, new = ([size for size in shape if size != 1] for shape in (have, want))
    if sorted(old) == sorted(new):
        # From the last axis back: so a matrix is transposed, whatever else has the same length.
        unused = list(zip(string.ascii_letters, old))
        left = iter(name for name, _ in unused.copy())
        order = []
        for size in new:
            order.append(next(pair for pair in reversed(unused) if pair[1] == size))
            unused.remove(order[-1])
        right = iter(string.ascii_letters if old == new else (name for name, _ in order))
        sides = [
            ["1" if size == 1 else next(names) for size in shape]
            for shape, names in ((have, left), (want, right))
        ]
        return [f'rearrange="{" ".join(sides[0])} -> {" ".join(sides[1])}"']
    return resizing(have, want) if len(have) == len(want) else []


def _fit(entry: Entry, like: Any, path: Path, rounding: bool) -> Fit | Fault | None:
    """None if the two are too unlike."""
    if isinstance(like, enum.Enum):
        member = functools.partial(_member, type(like), path=path)
        return None if entry.shape else Fit(pending_entry(entry, member))
    if entry.form == "constant":
        is_alike = isinstance(like, type(entry.detail)) and not isinstance(like, bool)
        return Fit(pending_entry(entry)) if is_alike else None
    if isinstance(like, str) and entry.dtype != object and entry.data.dtype.kind == "U":
        return None if entry.shape else Fit(pending_entry(entry, np.ndarray.item))
    if is_python_number(like):
        # A Python int has no width, so it takes any integer as it is.
        is_integer = type(like) is int and dtype_kind(entry.dtype) == "integer"
        shape, dtype = (), entry.dtype if is_integer else number_dtype(like, wide=True)
    elif is_shaped(like) and (is_numpy(like) or _is_dtype(like.dtype)):
        shape, dtype = tuple(like.shape), native_dtype(like.dtype)
    else:
        return None

    data, doubt = entry.data, None
    if dtype_kind(dtype) == "key":
        # Many tools store a key's bare data, and can't say that it was one.
        is_same = entry.dtype == dtype if entry.form == "key" else data.dtype == np.uint32
        if not is_same or data.shape != plain_shape(shape, dtype):
            return None
        return Fit(pending_key(data, like))
    if data.shape != shape or (entry.form == "key" and dtype != np.uint32):
        return None
    if data.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.isbuiltin == 2:
        data = _casts.from_raw(data, dtype, str(path))  # np.save forgets which float8 it was.
    elif _casts.is_castable(data.dtype, dtype):
        if _casts.may_round(data.dtype, dtype) and not rounding:
            cause = f"the file has {data.dtype}, and `like` the narrower {dtype}."
            doubt = Fault(path, cause, _casts.ACCEPT_ROUNDING)
        data = _casts.cast(data, dtype, str(path), rounding=rounding)
    elif data.dtype != dtype and not (data.dtype.kind == dtype.kind and dtype.kind in "SU"):
        return None
    return sharding_fault(like, path) or Fit(pending_array(data, like), doubt)


def _is_dtype(dtype: Any) -> bool:
    return dtype_kind(dtype) != "other"


def _member(cls: type[enum.Enum], value: Any, path: Path) -> enum.Enum:
    try:
        return cls(value)
    except ValueError:
        cause = f"the file has {show_value(value)}, which is no {cls.__name__}."
        raise tree_error(path, cause, "Take it from `like` with keep=.") from None

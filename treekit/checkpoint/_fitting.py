"""Makes a stored value the kind of leaf that `like` has: its class, its dtype and its devices."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import numpy as np

from treekit._core.bits import plain_shape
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
from treekit.checkpoint._entry import Entry, unreadable_faults
from treekit.checkpoint._placing import (
    Pending,
    pending_array,
    pending_entry,
    pending_key,
    sharding_fault,
)

_RESHAPE = "Change it with a rule, or take it from `like` with keep=."


class Fit(NamedTuple):
    pending: Pending
    # What will be wrong, unless the values happen to survive a narrower dtype.
    doubt: Fault | None = None


def fit(entry: Entry, like: Any, path: Path, rounding: bool) -> Fit | Fault:
    """How to read `entry` as a leaf like `like`, or why it can't be. No data is read."""
    if entry.form == "unreadable":
        return unreadable_faults({str(path): entry})[0]
    mismatch = Fault(path, f"the file has {entry}, but `like` has {show_leaf(like)}.", _RESHAPE)
    if isinstance(like, enum.Enum):
        member = functools.partial(_member, type(like), path=path)
        return mismatch if entry.shape else Fit(pending_entry(entry, member))
    if entry.form == "constant":
        is_alike = isinstance(like, type(entry.detail)) and not isinstance(like, bool)
        return Fit(pending_entry(entry)) if is_alike else mismatch
    if isinstance(like, str) and entry.dtype != object and entry.data.dtype.kind == "U":
        return mismatch if entry.shape else Fit(pending_entry(entry, np.ndarray.item))
    if is_python_number(like):
        # A Python int has no width, so it takes any integer as it is.
        is_integer = type(like) is int and dtype_kind(entry.dtype) == "integer"
        shape, dtype = (), entry.dtype if is_integer else number_dtype(like, wide=True)
    elif is_shaped(like) and (is_numpy(like) or _is_dtype(like.dtype)):
        shape, dtype = tuple(like.shape), native_dtype(like.dtype)
    else:
        return mismatch

    data, doubt = entry.data, None
    if dtype_kind(dtype) == "key":
        # Many tools store a key's bare data, and can't say that it was one.
        is_same = entry.dtype == dtype if entry.form == "key" else data.dtype == np.uint32
        if not is_same or data.shape != plain_shape(shape, dtype):
            return mismatch
        return Fit(pending_key(data, like))
    if data.shape != shape or (entry.form == "key" and dtype != np.uint32):
        return mismatch
    if data.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.isbuiltin == 2:
        data = _casts.from_raw(data, dtype, str(path))  # np.save forgets which float8 it was.
    elif _casts.is_castable(data.dtype, dtype):
        if _casts.may_round(data.dtype, dtype) and not rounding:
            cause = f"the file has {data.dtype}, and `like` the narrower {dtype}."
            doubt = Fault(path, cause, _casts.ACCEPT_ROUNDING)
        data = _casts.cast(data, dtype, str(path), rounding=rounding)
    elif data.dtype != dtype and not (data.dtype.kind == dtype.kind and dtype.kind in "SU"):
        return mismatch
    return sharding_fault(like, path) or Fit(pending_array(data, like), doubt)


def _is_dtype(dtype: Any) -> bool:
    return dtype_kind(dtype) != "other"


def _member(cls: type[enum.Enum], value: Any, path: Path) -> enum.Enum:
    try:
        return cls(value)
    except ValueError:
        cause = f"the file has {show_value(value)}, which is no {cls.__name__}."
        raise tree_error(path, cause, "Take it from `like` with keep=.") from None

"""Makes a stored value the kind of leaf that `like` has: its class, its dtype and its devices."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.bits import from_plain, plain_shape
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
from treekit.checkpoint._entry import Entry, unreadable_faults
from treekit.checkpoint._lazy import Array, Lazy

_RESHAPE = "Change it with a rule, or take it from `like` with keep=."


class Fit(NamedTuple):
    read: Callable[[], Any]
    # What will be wrong, unless the values happen to survive a narrower dtype.
    doubt: Fault | None = None


def fit(entry: Entry, like: Any, path: Path, rounding: bool) -> Fit | Fault:
    """How to read `entry` as a leaf like `like`, or why it can't be. No data is read."""
    if entry.form == "unreadable":
        return unreadable_faults({str(path): entry})[0]
    mismatch = Fault(path, f"the file has {entry}, but `like` has {show_leaf(like)}.", _RESHAPE)
    if isinstance(like, enum.Enum):
        return mismatch if entry.shape else Fit(lambda: _member(type(like), entry.read(), path))
    if entry.form == "constant":
        is_alike = isinstance(like, type(entry.detail)) and not isinstance(like, bool)
        return Fit(entry.read) if is_alike else mismatch
    if isinstance(like, str) and entry.dtype != object and entry.data.dtype.kind == "U":
        return mismatch if entry.shape else Fit(lambda: entry.read().item())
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
        return Fit(lambda: _place(from_plain(data.read(), dtype), like))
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
    return _sharding_fault(like, path) or Fit(lambda: _as_kind(data, like), doubt)


def _is_dtype(dtype: Any) -> bool:
    return dtype_kind(dtype) != "other"


def _member(cls: type[enum.Enum], value: Any, path: Path) -> enum.Enum:
    try:
        return cls(value)
    except ValueError:
        cause = f"the file has {show_value(value)}, which is no {cls.__name__}."
        raise tree_error(path, cause, "Take it from `like` with keep=.") from None


def _as_kind(data: Lazy, like: Any) -> Any:
    array = data.read()
    if is_python_number(like):
        return array.item()
    if isinstance(like, np.generic):
        return array[()]
    is_jax = isinstance(like, jax.Array | jax.ShapeDtypeStruct)
    # JAX would narrow 64 bits without a word, so a struct that asks for them gets NumPy.
    if not is_jax or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    placed = _place(array, like)
    return _weaken(placed, like) if getattr(like, "weak_type", False) else placed


def _sharding(like: Any) -> Any:
    """Where a leaf must go; None if it is free, as an array that nobody has placed is."""
    if is_tracer(like) or not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return None
    sharding: Any = getattr(like, "sharding", None)  # A key that wraps a NumPy array has none.
    if sharding is None or (isinstance(like, jax.Array) and not is_committed(like)):
        return None
    mesh = getattr(sharding, "mesh", None)
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        # eval_shape gives an abstract mesh, which stands for the one that is set.
        return sharding.spec if mesh.axis_names else None
    return sharding


def _sharding_fault(like: Any, path: Path) -> Fault | None:
    sharding = _sharding(like)
    if isinstance(sharding, jax.sharding.Sharding):
        try:
            sharding.shard_shape(tuple(like.shape))
        except (ValueError, IndexError):
            cause = f"the sharding in `like` does not divide {show_leaf(like)}."
            return Fault(path, cause, "Give it a sharding that does.")
    return None


def _place(array: Array | jax.Array, like: Any) -> Any:
    sharding = _sharding(like)
    if isinstance(array, np.ndarray) and not getattr(sharding, "is_fully_addressable", True):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return jax.device_put(array, sharding)


def _weaken(array: jax.Array, like: Any) -> Any:
    """A strongly typed counter in place of a weak one would recompile the training step."""
    weak = jnp.asarray(array.dtype.type(0).item())
    if weak.dtype != array.dtype:
        return array
    weakened = jnp.vectorize(lambda value: jax.lax.full_like(weak, value))(array)
    return _place(weakened, like)

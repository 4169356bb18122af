"""Outside `jit`, each batch has new shapes, and XLA would compile for every one.

So NumPy does whatever only moves values. XLA does the arithmetic, on arrays that are padded to one
of a few sizes, and NumPy cuts the results back. On a CPU both share JAX's memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from treekit._core import compat, jaxprs
from treekit._core.columns import is_cheap_to_read
from treekit._core.dtypes import Array, HostArray, Shape, aligned_empty
from treekit._core.errors import tree_error
from treekit.ragged._known import Notes

MAX_ELEMENTS = 2**31 - 1
_SMALLEST_BUCKET = 8
_SMALL_BYTES = 2**18  # Below this, more padding costs less than more programs.
_HUGE_BYTES = 2**27  # Above this, a copy costs about as much as compiling.

_padded = Notes[Array](limit=8)  # so that a run of operations copies nothing


def check_count(count: int) -> int:
    if count > MAX_ELEMENTS:
        cause = f"{count:,} elements are more than the {MAX_ELEMENTS:,} that int32 offsets hold."
        raise tree_error(None, cause, "Split the rows into several batches.")
    return count


def bucket(count: int) -> int:
    """The first of 8, 12, 16, 24, 32, 48, ... that holds `count`."""
    power = max(_SMALLEST_BUCKET, _power_of_two(check_count(count)))
    smaller = power * 3 // 4
    return smaller if max(count, _SMALLEST_BUCKET) <= smaller else min(power, MAX_ELEMENTS)


def is_eager(*arrays: Any) -> bool:
    """Whether nothing is being traced, and no array is spread over devices."""
    return not jaxprs.is_tracing() and not any(
        compat.is_tracer(x) or (compat.is_committed(x) and len(x.sharding.device_set) > 1)
        for x in arrays
    )


def on_host(*arrays: Any) -> bool:
    """Whether NumPy can stand in for JAX on `arrays`, which may be numbers or None too."""
    for x in arrays:
        if type(x) in compat.CONCRETE_ARRAY_TYPES:
            if not is_cheap_to_read(x):
                return False
        elif isinstance(x, jax.Array):  # a tracer, or PRNG keys
            return False
    return not jaxprs.is_tracing()


def is_weak(array: object) -> bool:
    return bool(getattr(array, "weak_type", False))


def adopt(array: Array | list[Any], *sources: Any) -> jax.Array:
    """An array that nobody will write to, or a list of them, as JAX's: concrete even under `jit`.

    It is committed to a device if one of `sources` is.
    """
    sharding = next((x.sharding for x in sources if compat.is_committed(x)), None)
    if sharding is None and isinstance(array, jax.Array):
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, sharding)  # type: ignore[no-any-return]


def like(array: Array, *sources: Any) -> Any:
    """`array`, committed if one of `sources` is, and weakly typed if all are. Else it is as it was.

    Only a program can make a weakly typed array, so that compiles for each shape.
    """
    if all(map(is_weak, sources)):
        return compat.as_weak(adopt(array, *sources))
    return adopt(array, *sources) if any(map(compat.is_committed, sources)) else array


def moved(function: Callable[..., Array], *arrays: Array) -> Any:
    """`function(*arrays)`, for one that only moves values, and takes NumPy's arrays and JAX's."""
    if not on_host(*arrays):
        return function(*arrays)
    return like(function(*map(np.asarray, arrays)), *arrays)


def reshaped(array: Array, shape: Shape) -> Any:
    return array if array.shape == shape else moved(lambda x: x.reshape(shape), array)


def blank(size: int, used: int, model: HostArray) -> HostArray:
    """Room for `size` of `model`'s elements that JAX can adopt. It is zero from `used` on."""
    array = aligned_empty((size, *model.shape[1:]), model.dtype)
    array[used:].view(np.uint8)[...] = 0
    return array


def extended(array: HostArray, size: int) -> HostArray:
    """A copy with zeros up to `size` elements."""
    copy = blank(size, len(array), array)
    copy[: len(array)] = array
    return copy


class Padding(NamedTuple):
    """A first axis of `count` entries, which is given `size` while XLA works on it."""

    count: int  # type: ignore[assignment]
    size: int

    @classmethod
    def of(cls, count: int, arrays: Sequence[Any], each: int = 0, dear: bool = False) -> Padding:
        """For entries as large as the elements of `arrays`, or of `each` bytes.

        Small sizes are 64, 256, 1024, 2048, ... Where an entry may be `dear` to compute, as in a
        user's function, 128 and 512 are sizes too.
        """
        if not on_host(*arrays):
            return cls(count, count)
        each = max(each, *[math.prod(x.shape[1:]) * x.dtype.itemsize for x in arrays])
        coarse = max(64, _power_of_two(count))
        coarse *= 2 if coarse in (128, 512) and not dear else 1
        if coarse * each <= _SMALL_BYTES:
            return cls(count, coarse)
        return cls(count, bucket(count) if count * each <= _HUGE_BYTES else count)

    def extend(self, array: Array) -> Any:
        if self.size == self.count:
            return array
        padded = _padded.get(array)
        if padded is None or len(padded) != self.size:
            padded = like(extended(np.asarray(array), self.size), array)
            if isinstance(array, jax.Array):  # A NumPy array may yet be written to.
                _padded.setdefault(array, padded)
        return padded

    def cut(self, padded: jax.Array) -> jax.Array:
        if self.size == self.count:
            return padded
        array = adopt(moved(lambda x: x[: self.count], padded))
        _padded.setdefault(array, padded)
        return array


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()

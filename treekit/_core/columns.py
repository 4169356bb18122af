"""A column is many leaves that are mostly alike, so is read and moved as one."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.dtypes import Array, DType, HostArray, from_plain, needs_x64
from treekit._core.leaves import PLAIN_TYPES, LeafType, key_type, type_keys

SMALL = 1 << 14
"""Elements, which take less time to copy than to hand to JAX."""
_FETCHED_BYTES = 1 << 23  # A few milliseconds from a GPU and back, where compiling takes hundreds.
_MOST_ARGUMENTS, _CALLS = 256, 16


def column_types(column: Sequence[Any]) -> list[LeafType]:
    """The types in a column, in the order in which they first occur. One may be there twice."""
    is_usual = type(column[0]) in PLAIN_TYPES
    distinct = column if is_usual else dict(zip(map(id, column), column)).values()
    return list(map(key_type, dict.fromkeys(type_keys(distinct))))


def end_to_end(arrays: Sequence[Array], dtype: DType) -> HostArray:
    """The bytes of small arrays on the host, NumPy's or JAX's, as one vector of `dtype`."""
    try:
        # The buffer protocol is twice as quick as np.asarray on JAX's arrays.
        joined = bytearray().join(arrays)  # type: ignore[arg-type]
    except (TypeError, BufferError):  # an array with strides, or a dtype that buffers lack
        joined = bytearray().join([np.asarray(array).tobytes() for array in arrays])
    return np.frombuffer(joined, dtype)


@functools.lru_cache(maxsize=64)
def is_host_memory(sharding: Sharding | None) -> bool:
    """Whether an array with this sharding is whole in a CPU's memory, where NumPy can view it."""
    if type(sharding) is not jax.sharding.SingleDeviceSharding:
        return sharding is None
    device: Any = next(iter(sharding.device_set))
    return device.platform == "cpu" and sharding.memory_kind in (None, device.default_memory().kind)


def is_cheap_to_read(array: jax.Array) -> bool:
    """Whether NumPy gets at it sooner than XLA would compile for its shape."""
    if is_host_memory(sharding := array.sharding):
        return True
    is_whole = type(sharding) is jax.sharding.SingleDeviceSharding
    return is_whole and sharding.memory_kind == "device" and array.nbytes <= _FETCHED_BYTES


class Uploader:
    """Makes JAX arrays of `types` from NumPy's, which no one will write to. A key comes as data.

    `device_put` adopts a large array. For a small one a compiled identity takes a fifth of the
    time, and has no kernel to compile, so it takes over after some `calls`.
    """

    def __init__(self, types: tuple[LeafType, ...], calls: int = _CALLS) -> None:
        self._types, self._shardings = types, [leaf.sharding for leaf in types]
        self._are_together = len(set(self._shardings)) == 1
        self._are_small = sum(math.prod(leaf.shape) for leaf in types) < len(types) * SMALL
        self._are_wide = any(map(needs_x64, {leaf.dtype for leaf in types}))
        self.calls_left = calls

    def __call__(self, arrays: Sequence[HostArray]) -> list[jax.Array]:
        self.calls_left -= 1  # a race between threads only shifts the moment
        is_due = self.calls_left < 0 and self._are_small
        return self.copy([arrays])[0] if is_due else self._put(arrays)

    def copy(self, rows: Iterable[Sequence[HostArray]]) -> list[list[jax.Array]]:
        """Copies of any number of rows, each with an array for each of the types."""
        if not self._are_together or compat.is_under_mesh():  # where a program would put them
            return [self._put(list(map(np.array, row))) for row in rows]
        with jax.transfer_guard_host_to_device("allow"), compat.keeping_bits(self._are_wide):
            if len(self._programs) == 1:
                return list(itertools.starmap(self._programs[0][0], rows))
            return [[x for put, cut in self._programs for x in put(*row[cut])] for row in rows]

    def _put(self, arrays: Sequence[HostArray]) -> list[jax.Array]:
        shardings = self._shardings if any(self._shardings) else None
        with compat.keeping_bits(self._are_wide):
            return _restored(self._types, *jax.device_put(list(arrays), shardings))

    @functools.cached_property
    def _programs(self) -> list[tuple[Callable[..., list[jax.Array]], slice]]:
        sharding, size = self._shardings[0], _MOST_ARGUMENTS
        options: dict[str, Any] = {} if sharding is None else {"out_shardings": sharding}
        cuts = [slice(start, start + size) for start in range(0, len(self._types), size)]
        shared = functools.cache(
            lambda types: jax.jit(functools.partial(_restored, types), **options)
        )
        return [(shared(self._types[cut]), cut) for cut in cuts]


_kept, _latest = functools.lru_cache(maxsize=128)(Uploader), collections.deque[Uploader](maxlen=8)


def uploader(types: tuple[LeafType, ...]) -> Uploader:
    """Only calls that come close together count, or a stream would compile for each length."""
    if (found := _kept(types)) not in _latest and found.calls_left > 0:
        found.calls_left = _CALLS
    _latest.append(found)
    return found


def _restored(types: Sequence[LeafType], *arrays: Any) -> list[jax.Array]:
    """The arrays with what NumPy can't hold: a PRNG key's dtype, or a weak type."""
    restored = []
    for array, leaf in zip(arrays, types):
        if type(array) is np.ndarray:  # under `disable_jit`
            array = jax.device_put(array.copy(), leaf.sharding)
        if not isinstance(leaf.dtype, np.dtype):
            array = from_plain(array, leaf.dtype)
        restored.append(compat.as_weak(array) if leaf.weak else array)
    return restored

"""A column is many leaves that are mostly alike, so is read and moved as one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.dtypes import Array, DType, HostArray, dtype_kind, from_plain
from treekit._core.leaves import LeafType, leaf_type, type_keys

_MOST_ARGUMENTS = 128


def column_types(column: Sequence[Any]) -> list[LeafType]:
    """The types in a column, in the order in which they first occur. One may be there twice."""
    return list(map(leaf_type, dict(zip(type_keys(column), column)).values()))


def end_to_end(arrays: Sequence[Array], dtype: DType) -> HostArray:
    """Small arrays on the host, NumPy's or JAX's and all of `dtype`, flattened and joined."""
    try:
        # The buffer protocol is twice as quick as np.asarray on JAX's arrays.
        return np.frombuffer(bytearray().join(arrays), dtype)  # type: ignore[arg-type]
    except (TypeError, BufferError):  # an array with strides, or a dtype that buffers lack
        return np.concatenate(list(map(np.asarray, arrays)), axis=None)


@functools.lru_cache(maxsize=64)
def is_host_memory(sharding: Sharding) -> bool:
    """Whether an array with this sharding is whole in a CPU's memory, where NumPy can view it."""
    if type(sharding) is not jax.sharding.SingleDeviceSharding:
        return False
    device: Any = next(iter(sharding.device_set))
    return device.platform == "cpu" and sharding.memory_kind in (None, device.default_memory().kind)


def put_columns(
    columns: Sequence[Sequence[HostArray]], types: Sequence[LeafType]
) -> list[Sequence[jax.Array]]:
    """Columns of one length as JAX arrays, each of its column's type. A PRNG key comes as data.

    Each row goes through a compiled identity, which takes a fifth of `device_put`'s time. It has no
    kernel to compile, and serves any number of rows.
    """
    put: list[Sequence[jax.Array]] = [()] * len(columns)
    for sharding in {leaf.sharding for leaf in types}:
        indices = [index for index, leaf in enumerate(types) if leaf.sharding == sharding]
        for start in range(0, len(indices), _MOST_ARGUMENTS):
            chunk = indices[start : start + _MOST_ARGUMENTS]
            identity = _identity(tuple([(types[i].dtype, types[i].weak) for i in chunk]), sharding)
            for index, column in zip(chunk, zip(*map(identity, *[columns[i] for i in chunk]))):
                put[index] = column
    return put


@functools.lru_cache(maxsize=256)
def _identity(
    types: tuple[tuple[DType, bool], ...], sharding: Sharding | None
) -> Callable[..., list[jax.Array]]:
    def put_row(*arrays: jax.Array) -> list[jax.Array]:
        return [restore(array, *leaf) for array, leaf in zip(arrays, types)]

    return jax.jit(put_row) if sharding is None else jax.jit(put_row, out_shardings=sharding)


def restore(array: jax.Array, dtype: DType, weak: bool) -> jax.Array:
    """Give an array back what NumPy can't hold: a PRNG key's dtype, or a weak type."""
    if dtype_kind(dtype) == "key":
        return from_plain(array, dtype)  # type: ignore[no-any-return]
    return compat.as_weak(array) if weak else array

"""Brings a user's numbers into JAX arrays without changing an integer or overflowing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.compat import concatenate, is_tracer
from treekit._core.errors import tree_error
from treekit._core.leaves import dtype_kind, float_info, is_python_number, native_dtype
from treekit._core.paths import show_value
from treekit.ragged._casts import cast, is_inexact
from treekit.ragged._checks import Array

# On a CPU, JAX adopts memory that starts on this boundary, and copies any other.
_ALIGNMENT = 64
# XLA is slow to compile one concatenation of very many arrays.
_MOST_PARTS = 16


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and dtype_kind(array.dtype) == "key"


def numeric(data: Any) -> Any:
    """`data` as a native-endian NumPy array of numbers; a view, if it can be."""
    if np.ma.is_masked(data):
        raise tree_error(
            None, "a Ragged can't hold masked values.", "Fill them in with array.filled(value)."
        )
    array = np.asarray(data)
    if dtype_kind(array.dtype) == "other":
        raise tree_error(
            None,
            f"{show_value(data)} is not made of numbers that JAX can hold.",
            "Pass bools, integers of up to 64 bits, floats or complex numbers.",
        )
    if isinstance(data, list | tuple) and is_inexact(array.dtype):
        _check_integers(data, array)
    return array.astype(native_dtype(array.dtype), copy=False)


def _check_integers(data: Any, floats: Any) -> None:
    """Refuse the integers in the lists `data` that don't survive beside its floats."""
    dtype = jax.dtypes.canonicalize_dtype(native_dtype(floats.dtype))
    if (abs(floats) >= 2.0 ** (float_info(dtype).nmant + 1)).any():
        for leaf in jax.tree.leaves(data):
            if not isinstance(leaf, float):
                cast(numeric(leaf), dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


def adopt(array: Any) -> jax.Array:
    """An array that nobody will write to as a JAX array, concrete even under `jit`."""
    if isinstance(array, jax.Array):
        return array
    with jax.ensure_compile_time_eval():
        adopted: jax.Array = jax.device_put(array)
    return adopted


def to_jax(data: Any) -> jax.Array:
    """As `jnp.asarray`, but a number that doesn't fit is an error."""
    if isinstance(data, jax.Array):
        return data
    leaves = jax.tree.leaves(data)
    if isinstance(data, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in leaves):
        if any(map(is_key, leaves)):
            return jnp.asarray(data)
        typed = [
            x if isinstance(x, jax.Array) or is_python_number(x) else numeric(x) for x in leaves
        ]
        with jax.numpy_dtype_promotion("standard"):
            return _stacked(data, jnp.result_type(*typed))
    array = numeric(data)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = cast(array, dtype)
    return adopt(copy)


def _stacked(data: Any, dtype: Any) -> jax.Array:
    """Nested lists, which hold JAX arrays, as one array."""
    if not isinstance(data, list | tuple) or not data:
        return jnp.asarray(cast(data if isinstance(data, jax.Array) else numeric(data), dtype))
    parts = [_stacked(item, dtype) for item in data]
    if len(shapes := list(dict.fromkeys(part.shape for part in parts))) > 1:
        raise tree_error(
            None,
            f"a list holds items of different shapes, {shapes[0]} and {shapes[1]}.",
            "Give them one shape. For rows of different lengths, use Ragged.from_rows.",
        )
    return joined([part[None] for part in parts])


def joined(parts: Sequence[Any]) -> jax.Array:
    """Arrays of one dtype and one shape of element, end to end."""
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [concatenate(parts[start : start + _MOST_PARTS], 0) for start in starts]
    return jnp.asarray(parts[0])


def scalar(value: Any, dtype: Any, name: str) -> jax.Array:
    """The argument `name` as a scalar of `dtype`, which must hold it."""
    if np.ndim(value):
        raise tree_error(None, f"{name} has the shape {np.shape(value)}.", "Pass one number.")
    if is_tracer(value):
        return jnp.asarray(cast(value, dtype), dtype)
    return adopt(cast(numeric(value), dtype).copy())


def fill_value(value: object, dtype: np.dtype, shape: tuple[int, ...], name: str) -> jax.Array:
    """The argument `name` as an array of `dtype`, which must hold it, that broadcasts to `shape`."""
    given = value if isinstance(value, jax.Array) else numeric(value)
    if given.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(given.shape[::-1], shape[::-1])
    ):
        raise tree_error(
            None,
            f"{name} has the shape {given.shape}, which does not broadcast to {shape}.",
            "Pass one number, or one element.",
        )
    if dtype_kind(dtype) != "key":
        return to_jax(cast(given, dtype))
    if given.dtype != dtype:
        raise tree_error(None, f"{name} is no {dtype}.", "Pass a key of the same kind.")
    return to_jax(given)


def common_dtype(arrays: Sequence[Array]) -> np.dtype:
    """The dtype that `arrays` promote to. A weakly typed one gives way to the others."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1 and any(map(is_key, arrays)):
        raise tree_error(
            None, f"the rows mix {sorted(map(str, dtypes))}.", "Give them one kind of key."
        )
    with jax.numpy_dtype_promotion("standard"):
        return dtypes.pop() if is_key(arrays[0]) else jnp.result_type(*arrays)


def resized(values: jax.Array, size: int) -> jax.Array:
    """`values` cut to `size` elements, or extended with zeros."""
    if len(values) >= size:
        return values if len(values) == size else values[:size]
    spare = jnp.zeros_like(values, shape=(size - len(values), *values.shape[1:]))
    return joined([values, spare])


def where(mask: Any, values: Any, other: Any = None) -> jax.Array:
    """`values` where `mask`, which covers their leading axes, and `other` or zero elsewhere."""
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    if is_key(other):
        other = jnp.broadcast_to(other, values.shape)
    else:
        other = jnp.zeros_like(values) if other is None else jnp.full_like(values, other)
    return jax.lax.select(jnp.broadcast_to(mask, values.shape), values, other)

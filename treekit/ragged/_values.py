"""Brings a user's numbers into JAX arrays without changing an integer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.compat import is_tracer
from treekit._core.errors import tree_error
from treekit._core.leaves import dtype_kind, native_dtype
from treekit._core.paths import show_value

# On a CPU, JAX adopts memory that starts on this boundary, and copies any other.
_ALIGNMENT = 64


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
    return array.astype(native_dtype(array.dtype), copy=False)


def cast(array: Any, dtype: Any) -> Any:
    """The NumPy `array` as `dtype`. Only floats may change, by rounding to other floats."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise tree_error(None, f"complex values do not fit {dtype}.", "Take their real part.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if jnp.issubdtype(array.dtype, jnp.inexact) and jnp.issubdtype(dtype, jnp.inexact):
            return result
        real = result.real if result.dtype.kind == "c" else result
        changed = (real.astype(array.dtype) != array) | ((real < 0) != (array < 0))
    if changed.any():
        raise tree_error(
            None,
            f"the {array.dtype} value {array[changed][0]} does not fit {np.dtype(dtype)}.",
            "Use a dtype that holds it (64 bits need jax_enable_x64), or cast the data yourself.",
        )
    return result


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
    """As `jnp.asarray`, but an integer that doesn't fit is an error."""
    if isinstance(data, jax.Array):
        return data
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data)):
        return jnp.asarray(data)
    array = numeric(data)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = cast(array, dtype)
    return adopt(copy)


def scalar(value: Any, dtype: Any, name: str) -> jax.Array:
    """The argument `name` as a scalar of `dtype`, which must hold it."""
    if np.ndim(value):
        raise tree_error(None, f"{name} has the shape {np.shape(value)}.", "Pass one number.")
    if is_tracer(value):
        return jnp.asarray(value, dtype)
    return adopt(cast(numeric(value), dtype).copy())


def resized(values: jax.Array, size: int) -> jax.Array:
    """`values` cut to `size` elements, or extended with zeros."""
    if len(values) >= size:
        return values if len(values) == size else values[:size]
    spare = jnp.zeros_like(values, shape=(size - len(values), *values.shape[1:]))
    return jnp.concatenate([values, spare])


def where(mask: Any, values: Any, other: Any = None) -> jax.Array:
    """`values` where `mask`, which covers their leading axes, and `other` or zero elsewhere."""
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    other = jnp.zeros_like(values) if other is None else jnp.full_like(values, other)
    return jax.lax.select(jnp.broadcast_to(mask, values.shape), values, other)

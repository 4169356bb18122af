"""Casts in which a float may round, and any other change of a number is an error."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.errors import TreeError, tree_error
from treekit._core.leaves import dtype_kind, fit_number, float_info, value_range
from treekit.ragged._checks import checked, is_traced, namespace


def is_inexact(dtype: Any) -> bool:
    return dtype_kind(dtype) in ("float", "complex")


@functools.lru_cache(maxsize=64)
def has_infinity(dtype: Any) -> bool:
    return fit_number(math.inf, dtype) is not None


def cast(array: Any, dtype: Any) -> Any:
    """A NumPy or JAX `array` as `dtype`. A traced one is checked when the program runs."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise tree_error(None, f"complex values do not fit {dtype}.", "Take their real part.")
    if not array.size or _always_fits(array.dtype, dtype):
        return array.astype(dtype)
    if is_traced(array):
        return _cast_traced(array, dtype)
    host = np.asarray(array)
    with np.errstate(all="ignore"):
        result = host.astype(dtype)
        changed = _changed(host, result)
    if changed.any():
        raise _explainer(dtype)(host[changed][0])
    return array.astype(dtype) if isinstance(array, jax.Array) else result


@functools.partial(jax.jit, static_argnums=1)
def _cast_traced(array: jax.Array, dtype: Any) -> jax.Array:
    flat = jax.lax.stop_gradient(array).ravel()
    with jax.numpy_dtype_promotion("standard"):
        changed = _changed(flat, flat.astype(dtype))
    zero = checked(np.int32(0), changed.any(), _explainer(dtype), flat[changed.argmax()])
    result = array.astype(dtype)
    return jnp.where(zero == 0, result, jnp.zeros_like(result))


@functools.lru_cache(maxsize=256)
def _always_fits(source: Any, target: Any) -> bool:
    if is_inexact(source):
        if not is_inexact(target) or not has_infinity(target):
            return False
        return bool(value_range(source)[1] <= value_range(target)[1])
    low, high = value_range(source)
    return all(fit_number(number, target) is not None for number in (low, high))


def _changed(array: Any, result: Any) -> Any:
    xp = namespace(array)
    if is_inexact(array.dtype) and is_inexact(result.dtype):
        if has_infinity(result.dtype):
            return xp.isfinite(array) & ~xp.isfinite(result)
        # These dtypes turn what they can't hold into NaN or, lacking that too, their largest value.
        limit = value_range(result.dtype)[1] * (1 + float(float_info(result.dtype).eps))
        return (xp.isnan(array) != xp.isnan(result)) | (abs(_widened(array)) >= limit)
    real = result.real if result.dtype.kind == "c" else result
    changed = (real.astype(array.dtype) != array) | ((real < 0) != (array < 0))
    if is_inexact(array.dtype) or is_inexact(real.dtype):
        # A cast to integers saturates, so 2**31 - 1 comes back intact from the float 2**31.
        floats, integers = (array, real) if is_inexact(array.dtype) else (real, array)
        changed |= ~xp.isfinite(floats)
        changed |= _widened(floats) >= float(value_range(integers.dtype)[1] + 1)
    return changed


def _widened(floats: Any) -> Any:
    return floats.astype(np.float32) if floats.dtype.itemsize < 4 else floats


@functools.lru_cache(maxsize=64)  # A traced check is compiled once for each function.
def _explainer(dtype: Any) -> Callable[[Any], TreeError]:
    return lambda value: tree_error(
        None,
        f"the {value.dtype} value {value} does not fit {dtype}.",
        "Use a dtype that holds it (64 bits need jax_enable_x64), or cast the data yourself.",
    )

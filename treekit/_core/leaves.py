"""What kind of thing a leaf is, and which dtypes can hold a Python number."""

from __future__ import annotations

import cmath
import enum
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

DtypeKind = Literal["bool", "integer", "float", "complex", "key", "other"]


def is_numpy(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, (str, bytes))


def is_array(value: object) -> bool:
    """A NumPy or JAX array, a NumPy scalar, a PRNG key or a tracer."""
    return is_numpy(value) or isinstance(value, jax.Array)


def is_shaped(value: object) -> bool:
    """An array, or what stands for one: a `ShapeDtypeStruct`, a dm_env spec."""
    if isinstance(value, (type, str, bytes)):
        return False
    # Some objects answer to any attribute name, so the shape must look like one.
    return hasattr(type(getattr(value, "shape", None)), "__len__") and hasattr(value, "dtype")


def is_python_number(value: object) -> bool:
    return isinstance(value, (int, float, complex)) and not isinstance(
        value, (np.generic, enum.Enum)
    )


def is_function_or_string(value: object) -> bool:
    return isinstance(value, (str, bytes)) or (callable(value) and not is_shaped(value))


@functools.lru_cache(maxsize=256)
def dtype_kind(dtype: Any) -> DtypeKind:
    """The kind of number in `dtype`. "other" is text, objects, dates and what JAX can't hold."""
    try:
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            return "key"
        dtype = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        return "other"
    if dtype.kind in "mM" or dtype.char in "gG":
        return "other"
    kinds: dict[DtypeKind, Any] = {
        "bool": np.bool_,
        "integer": np.integer,
        "float": np.floating,
        "complex": np.complexfloating,
    }
    return next((kind for kind, base in kinds.items() if jnp.issubdtype(dtype, base)), "other")


def native_dtype(dtype: Any) -> Any:
    """`dtype` as an instance, in this machine's byte order."""
    if dtype_kind(dtype) in ("key", "other"):
        return dtype
    dtype = np.dtype(dtype)
    return dtype if dtype.isnative else np.dtype(dtype.name)


def number_dtype(number: complex, *, wide: bool = False) -> np.dtype[Any]:
    """JAX's default dtype for a Python number, or NumPy's if `wide`."""
    dtype = np.dtype(next(cls for cls in (bool, int, float, complex) if isinstance(number, cls)))
    return dtype if wide else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@functools.lru_cache(maxsize=256)
def value_range(dtype: Any) -> tuple[Any, Any]:
    """The least and greatest finite values of a real dtype, as Python numbers."""
    kind = dtype_kind(dtype)
    if kind == "bool":
        return 0, 1
    if kind == "integer":
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    info = float_info(dtype)
    return float(info.min), float(info.max)


def float_info(dtype: Any) -> Any:
    finfo: Any = jnp.finfo
    return finfo(dtype)


def fit_number(number: Any, dtype: Any) -> np.ndarray[Any, Any] | None:
    """A Python number as a 0-d array of `dtype`, or None if that can't hold it.

    Floats round to the dtype's width. Integers must be exact.
    """
    kind = dtype_kind(dtype)
    if kind in ("key", "other"):
        return None
    if isinstance(number, complex) and kind != "complex":
        if number.imag != 0:
            return None
        number = number.real
    low, high = value_range(dtype)
    if kind in ("bool", "integer"):
        fits = low <= number <= high and number == int(number)
        return np.array(int(number), dtype) if fits else None
    if isinstance(number, int):
        if not low <= number <= high:
            return None
        array = np.array(float(number), dtype)
        return array if array.item() == number else None
    if kind == "float" and low <= number <= high:
        return np.array(number, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(number, dtype)
    held = array.item()
    if cmath.isnan(number):
        return array if cmath.isnan(held) else None
    if cmath.isinf(number):
        return array if held == number else None
    # Dtypes with no infinity saturate instead, so a finite result isn't proof enough.
    near = max(abs(number.real), abs(number.imag)) <= high * (1 + float(float_info(dtype).eps))
    return array if near and cmath.isfinite(held) else None


def show_array(shape: Any, dtype: Any) -> str:
    return f"{native_dtype(dtype)}[{','.join(map(str, shape))}]"


def show_leaf(value: Any) -> str:
    """A leaf's type in a few words, for a message."""
    if is_shaped(value):
        return show_array(value.shape, value.dtype)
    return "None" if value is None else f"a {type(value).__name__}"

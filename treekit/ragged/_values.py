"""Brings a user's numbers into JAX arrays, and refuses any that would change on the way."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from treekit._core import casts
from treekit._core.compat import concatenate
from treekit._core.dtypes import (
    Array,
    DType,
    HostArray,
    Shape,
    aligned_empty,
    canonical,
    dtype_kind,
    fetch,
    float_format,
    is_inexact,
    jax_can_hold,
    number_dtype,
)
from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import is_python_number, reading_fault, to_numpy
from treekit._core.paths import Keys, show_value
from treekit.ragged._host import extended, moved, on_host
from treekit.ragged._known import is_traced, jit

# XLA is slow to compile one concatenation of very many arrays.
_MOST_PARTS = 16


def is_key(array: object) -> TypeGuard[jax.Array]:
    return isinstance(array, jax.Array) and dtype_kind(array.dtype) == "key"


def is_too_wide(array: object) -> bool:
    """Whether `array` is a NumPy array that JAX would narrow."""
    return type(array) is np.ndarray and array.ndim > 0 and canonical(array.dtype) != array.dtype


def one_key(key: object) -> jax.Array:
    """The argument `key`, which may be typed or raw."""
    if isinstance(key, jax.Array | np.ndarray):
        is_raw = key.dtype == np.uint32 and key.ndim == 1
        if is_raw or (is_key(key) and not key.ndim):
            return jnp.asarray(key)
    raise tree_error(None, f"key is {show_value(key)}.", "Pass one key, as from jax.random.key(0).")


def read(data: object, path: Keys | None = None) -> Array:
    """A JAX array as it is. Anything else as a NumPy array of numbers; a view, if it can be."""
    if isinstance(data, np.ma.MaskedArray):
        if np.ma.is_masked(data):
            cause = "a Ragged can't hold masked values."
            raise tree_error(path, cause, "Fill them in with array.filled(value).")
        data = data.data
    is_list = isinstance(data, list | tuple | range)
    if not is_list and (fault := reading_fault(data, path)):
        raise_faults([fault])
    if isinstance(data, jax.Array):
        return data
    try:
        array = to_numpy(data)
    except (ValueError, TypeError, RuntimeError):  # Its items differ in shape, or can't be read.
        array = np.empty((), object)
    if not jax_can_hold(array.dtype):
        cause = f"{show_value(data)} is not made of numbers that JAX can hold."
        remedy = "Pass one array of bools, integers of up to 64 bits, floats or complex numbers."
        raise tree_error(path, cause, remedy)
    if is_list and is_inexact(array.dtype):
        _check_integers(data, array, path)
    return array


def _check_integers(data: object, floats: HostArray, path: Keys | None) -> None:
    """Refuse the integers in the lists `data` that don't survive beside its floats."""
    dtype = canonical(floats.dtype)
    if (abs(floats) >= 2.0 ** float_format(dtype).significant_bits).any():
        for leaf in np.array(data, object).flat:
            if not isinstance(leaf, float):
                cast(read(leaf, path), dtype, path)


def readable(values: Array) -> Array:
    """`values` on the host, if they can be there."""
    if on_host(values):
        return np.asarray(values)
    return values if is_traced(values) or is_key(values) else fetch(values)


def cast(array: Array, dtype: DType, path: Keys | None = None, *, asked: bool = False) -> Array:
    """`array` as `dtype`, by the rule for every cast in treekit."""
    if array.dtype == dtype:
        return array
    if "key" in (dtype_kind(array.dtype), dtype_kind(dtype)):
        cause = f"{array.dtype} values do not fit {dtype}."
        raise tree_error(path, cause, "PRNG keys go only with keys of the same kind.")
    if not is_traced(array):
        array = fetch(array)  # A device would compile for each shape.
    remedy = f"If the data does not fit {dtype}, use a wider dtype (64 bits need jax_enable_x64), "
    remedy += "or cast it yourself."
    return casts.checked_cast(array, dtype, path, remedy, asked=asked)  # type: ignore[type-var]


def rounded(constant: Array, dtype: DType) -> Array:
    """`cast`, where the nearest float will always do, as for an operand in JAX."""
    loss = None if is_traced(constant) or is_key(constant) else casts.find_loss(constant, dtype)
    if loss and loss.is_rounding:
        return casts.cast(constant, dtype)  # type: ignore[type-var]
    return cast(constant, dtype)


def check_number(number: complex, dtype: DType, divides: bool) -> None:
    """Refuse a Python operand that JAX would wrap, or turn into an infinity."""
    if dtype_kind(dtype) == "key":
        return
    dtype = _promoted(canonical(dtype), divides, number_dtype(number))
    if isinstance(number, int) and dtype_kind(dtype) != "integer":
        number = float(number)  # It may round.
    if casts.cast_number(number, dtype)[1]:
        rounded(read(number), dtype)


@functools.lru_cache(maxsize=256)
def _promoted(dtype: DType, divides: bool, default: DType) -> DType:
    """The dtype beside a Python number, whose own `default` also says whether x64 is on."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(dtype, 1.0 if divides else 0, default.type(0).item())


def as_dtype(array: Any, given: DTypeLike) -> Any:
    """The cast that a user asks for by name. It may drop fractions, and round."""
    try:
        dtype = None if given is None else canonical(np.dtype(given))
    except TypeError:
        dtype = None
    if dtype is None or not jax_can_hold(dtype) or is_key(array):
        cause = f"{array.dtype} values can't be cast to {show_value(given)}."
        raise tree_error(None, cause, "Cast numbers, to a dtype that JAX has.")
    remedy = "Choose a dtype that holds it, or clip the values."
    return casts.checked_cast(array, dtype, None, remedy, asked=True, astype=True)


def to_operand(data: object, path: Keys | None = None) -> Any:
    """As `jnp.asarray`, but a number that doesn't fit is an error, and a copy stays NumPy's."""
    leaves = jax.tree.leaves(data) if isinstance(data, list | tuple) else []
    if any(isinstance(leaf, jax.Array) for leaf in {type(x): x for x in leaves}.values()):
        typed = [leaf if is_python_number(leaf) else read(leaf, path) for leaf in leaves]
        return _stacked(data, common_dtype(typed), path)
    array = read(data, path)
    if isinstance(array, jax.Array):
        return array
    copy = aligned_empty(array.shape, canonical(array.dtype))
    copy[...] = cast(array, copy.dtype, path)
    return copy


def _stacked(data: object, dtype: DType, path: Keys | None) -> jax.Array:
    """Nested lists, which hold JAX arrays, as one array."""
    if not isinstance(data, list | tuple) or not data:
        return jnp.asarray(cast(read(data, path), dtype, path))
    parts = [_stacked(item, dtype, path) for item in data]
    if len(shapes := list(dict.fromkeys(part.shape for part in parts))) > 1:
        cause = f"a list holds items of different shapes, {shapes[0]} and {shapes[1]}."
        remedy = "Give them one shape. For rows of different lengths, use Ragged.from_rows."
        raise tree_error(path, cause, remedy)
    return joined([part[None] for part in parts])


def common_dtype(arrays: Sequence[Array | DType | complex]) -> DType:
    """The dtype that `arrays` promote to. A weakly typed one gives way to the others."""
    typed = [array for array in arrays if not isinstance(array, int | float | complex)]
    dtypes: list[DType] = [each if isinstance(each, np.dtype) else each.dtype for each in typed]
    if keys := [dtype for dtype in dtypes if dtype_kind(dtype) == "key"]:
        return keys[0]
    try:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*arrays)
    except ValueError:
        cause = f"JAX has no dtype that {' and '.join(sorted({*map(str, dtypes)}))} promote to."
        raise tree_error(None, cause, "Cast them to one dtype.") from None


def fill_value(value: object, dtype: DType, shape: Shape, name: str) -> Any:
    """The argument `name` as `dtype`, which must hold it. It must broadcast to `shape`."""
    given = read(value)
    sizes = zip(reversed(given.shape), reversed(shape))
    if given.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        cause = f"{name} has the shape {given.shape}, which does not broadcast to {shape}."
        remedy = "Pass one number, or one element." if shape else "Pass one number."
        raise tree_error(None, cause, remedy)
    # Half precision is the user's choice, and can hold few of the usual fills exactly.
    return to_operand(rounded(given, dtype) if dtype.itemsize < 4 else cast(given, dtype))


def joined(parts: Sequence[Array]) -> jax.Array:
    """Arrays of one dtype and one shape of element, end to end."""
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [concatenate(parts[start : start + _MOST_PARTS], 0) for start in starts]
    return jnp.asarray(parts[0])


def resized(values: Any, size: int) -> Any:
    """`values` cut to `size` elements, or extended with zeros."""
    if len(values) >= size:
        return values if len(values) == size else moved(lambda x: x[:size], values)
    if on_host(values):
        return moved(lambda x: extended(x, size), values)
    spare = jnp.zeros_like(values, shape=(size - len(values), *values.shape[1:]))
    return joined([values, spare])


@jit(inline=True)  # Outside jit, one program to compile in place of four.
def where(mask: Array, values: jax.Array, other: ArrayLike | None = None) -> jax.Array:
    """`values` where `mask`, which covers their leading axes, and `other` or zero elsewhere."""
    mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    if is_key(other):
        other = jnp.broadcast_to(other, values.shape)
    else:
        other = jnp.zeros_like(values) if other is None else jnp.full_like(values, other)
    return jax.lax.select(jnp.broadcast_to(mask, values.shape), values, other)

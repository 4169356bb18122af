"""Exact casts between any dtype and the plain ones that every tool can carry."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from treekit._core.compat import to_narrow_integer
from treekit._core.dtypes import DType, Shape, bit_width, dtype_kind, is_extension, value_range


class KeyFormat(NamedTuple):
    """How a typed PRNG key is stored: as uint32 of shape `(*key.shape, *shape)`."""

    impl: Any
    shape: Shape


@functools.lru_cache(maxsize=64)
def key_format(dtype: DType) -> KeyFormat:
    impls = []

    def data_of(key: jax.Array) -> jax.Array:
        impls.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    shape = jax.eval_shape(data_of, jax.ShapeDtypeStruct((), dtype)).shape
    return KeyFormat(impls[0], shape)


@functools.lru_cache(maxsize=256)
def plain_dtype(dtype: DType) -> DType:
    """`dtype` if NumPy has it built in, and otherwise the unsigned integer that holds its bits."""
    if dtype_kind(dtype) == "key":
        return np.dtype(np.uint32)
    if not is_extension(np.dtype(dtype)):
        return np.dtype(dtype)
    return np.dtype(f"uint{8 * dtype.itemsize}")


def plain_shape(shape: Shape, dtype: DType) -> Shape:
    return (*shape, *key_format(dtype).shape) if dtype_kind(dtype) == "key" else shape


def to_plain(array: Any) -> Any:
    """The same bits in `plain_dtype`. NumPy stays NumPy, as a view, and JAX stays JAX."""
    dtype = array.dtype
    if dtype_kind(dtype) == "key":
        return jax.random.key_data(array)
    plain = plain_dtype(dtype)
    if plain == dtype:
        return array
    width = bit_width(dtype)
    if not isinstance(array, jax.Array):
        bits = np.asarray(array).view(plain)
        return bits if width >= 8 else np.asarray(bits & np.uint8(2**width - 1))
    if width >= 8:
        return lax.bitcast_convert_type(array, plain)
    if dtype_kind(dtype) == "float":
        array = lax.bitcast_convert_type(array, np.dtype(f"uint{width}"))
    return lax.bitcast_convert_type(array.astype(np.int8), plain) & np.uint8(2**width - 1)


def from_plain(bits: Any, dtype: DType) -> Any:
    """Undo `to_plain`. A PRNG key is always a JAX array."""
    if dtype_kind(dtype) == "key":
        return jax.random.wrap_key_data(bits, impl=key_format(dtype).impl)
    if plain_dtype(dtype) == dtype:
        return bits
    if not isinstance(bits, jax.Array):
        return np.asarray(bits).view(dtype)
    width = bit_width(dtype)
    if width >= 8:
        return lax.bitcast_convert_type(bits, dtype)
    if dtype_kind(dtype) == "float":
        return lax.bitcast_convert_type(bits.astype(np.dtype(f"uint{width}")), dtype)
    if value_range(dtype)[0] < 0:
        spare = np.int8(8 - width)
        bits = (lax.bitcast_convert_type(bits, np.int8) << spare) >> spare
    return to_narrow_integer(bits, dtype)

"""What kind of number a dtype holds, and which ones."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
"""NumPy's dtype, or a PRNG key's."""
HostArray: TypeAlias = np.ndarray[Any, Any]
Array: TypeAlias = HostArray | jax.Array
Shape: TypeAlias = tuple[int, ...]
PyTree: TypeAlias = Any

DtypeKind = Literal["bool", "integer", "float", "complex", "key", "other"]
_NUMPY_KINDS: dict[str, DtypeKind] = {
    "b": "bool",
    "i": "integer",
    "u": "integer",
    "f": "float",
    "c": "complex",
}
# JAX has names for these, but XLA can't compute with them.
_ONLY_NAMED_BY_JAX = frozenset(
    {"int1", "uint1", "float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu", "complex32", "bcomplex32"}
)


@functools.lru_cache(maxsize=256)
def dtype_kind(dtype: Any) -> DtypeKind:
    """The kind of number in `dtype`. "other" is text, objects, dates and long doubles."""
    try:
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            return "key"
        dtype = np.dtype(dtype)
    except TypeError:
        return "other"
    if is_extension(dtype):  # their `kind` and `char` are arbitrary
        name = dtype.type.__name__
        return "complex" if "complex" in name else "float" if "float" in name else "integer"
    is_long = dtype.type in (np.longdouble, np.clongdouble)
    return "other" if is_long else _NUMPY_KINDS.get(dtype.kind, "other")


def is_extension(dtype: DType) -> bool:
    """Whether it is one of ml_dtypes', as bfloat16 and int4 are, which NumPy alone doesn't know."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def is_inexact(dtype: DType | None) -> bool:
    return dtype is not None and dtype_kind(dtype) in ("float", "complex")


def native_dtype(dtype: Any) -> DType:
    """`dtype` as an instance, in this machine's byte order."""
    if isinstance(dtype, np.dtype):
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return dtype if dtype_kind(dtype) in ("key", "other") else native_dtype(np.dtype(dtype))


def canonical(dtype: DType) -> DType:
    """`dtype` as JAX holds it: 32 bits at most, unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def jax_can_hold(dtype: DType) -> bool:
    """ml_dtypes has some dtypes that JAX lacks. Asking starts no backend."""
    if dtype_kind(dtype) in ("key", "other") or not is_extension(dtype):
        return dtype_kind(dtype) != "other"
    return jnp.issubdtype(dtype, np.number) and dtype.name not in _ONLY_NAMED_BY_JAX


def number_dtype(number: complex, *, wide: bool = False) -> DType:
    """JAX's default dtype for a Python number, or NumPy's if `wide`."""
    dtype = np.dtype(next(cls for cls in (bool, int, float, complex) if isinstance(number, cls)))
    return dtype if wide else canonical(dtype)


@functools.lru_cache(maxsize=256)
def bit_width(dtype: DType) -> int:
    """Bits in one element. int4 has 4, though it takes a byte in memory."""
    kind = dtype_kind(dtype)
    if kind == "integer":
        return int(ml_dtypes.iinfo(dtype).bits)
    return int(ml_dtypes.finfo(dtype).bits if kind == "float" else 8 * dtype.itemsize)


class FloatFormat(NamedTuple):
    """A float dtype, or each part of a complex one."""

    dtype: DType
    significant_bits: int
    significant_digits: int
    smallest: float
    """The least value above zero."""
    has_infinity: bool
    has_nan: bool


@functools.lru_cache(maxsize=256)
def float_format(dtype: DType) -> FloatFormat:
    info = ml_dtypes.finfo(native_dtype(dtype))
    with np.errstate(all="ignore"):
        infinity, nan = np.array([np.inf, np.nan], np.float32).astype(info.dtype).tolist()
    smallest = float(info.smallest_subnormal)
    return FloatFormat(
        info.dtype, info.nmant + 1, info.precision, smallest, infinity == np.inf, nan != nan
    )


@functools.lru_cache(maxsize=256)
def value_range(dtype: DType) -> tuple[float, float]:
    """The least and greatest finite values of a dtype. An integer dtype's are integers."""
    kind, dtype = dtype_kind(dtype), native_dtype(dtype)
    if kind == "bool":
        return 0, 1
    if kind == "integer":
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)

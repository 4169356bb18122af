"""Which numbers a dtype holds, and how its bits lie in memory."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from treekit._core.compat import to_narrow_integer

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


def needs_x64(dtype: DType) -> bool:
    return dtype in (np.int64, np.uint64, np.float64, np.complex128)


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


def fetch(array: Array) -> HostArray:
    """An array on the host. If processes hold other parts of it, they must all call this."""
    if not isinstance(array, jax.Array):
        return array
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(jax.device_get(array))
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def in_device_memory(tracer: jax.Array) -> jax.Array:
    """A traced array that was offloaded, as to `pinned_host`, where JAX can compute with it."""
    space: Any = getattr(tracer.aval, "memory_space", None)  # older types don't say
    is_offloaded = space is not None and space.name == "Host"
    return jax.device_put(tracer, type(space).Device) if is_offloaded else tracer


ALIGNMENT = 64  # On a CPU, JAX adopts memory that is aligned so, and copies any other.


def aligned_empty(shape: Shape, dtype: DType) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)

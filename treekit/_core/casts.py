"""Casts, on the host and on a device, and what they lose.

A float may round. Any other change of a value is a `Loss`, and `Loss.fault` is the rule for it. The
host gives every verdict: a device only says which arrays are worth fetching, so the two agree.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treekit._core.compat import is_tracer
from treekit._core.dtypes import (
    Array,
    DType,
    HostArray,
    bit_width,
    dtype_kind,
    fetch,
    float_format,
    in_device_memory,
    is_extension,
    is_inexact,
    native_dtype,
    value_range,
)
from treekit._core.errors import Fault, LossNotice, raise_faults, with_article
from treekit._core.guards import adjust, guard
from treekit._core.paths import Keys, show_value

A = TypeVar("A", HostArray, jax.Array)
LossKind = Literal["overflow", "imaginary", "changed", "underflow", "units", "rounding"]
_BLOCK = 1 << 16  # elements checked at a time, so that the masks stay in cache
_FEW = 32  # elements, which Python looks through in less time than NumPy takes to start
_XLA_ZERO = 2.0**-126  # XLA computes with anything smaller as with zero
_EFFECTS: dict[LossKind, str] = {
    "overflow": "would overflow",
    "imaginary": "would lose its imaginary part in",
    "changed": "does not survive a cast to",
    "underflow": "underflows in",
    "units": "loses whole units in",
    "rounding": "would be rounded in",
}


class Loss(NamedTuple):
    """The first of the worst values that a cast from `source` to `target` would change."""

    kind: LossKind
    value: complex
    source: str
    target: DType

    @property
    def is_rounding(self) -> bool:
        """Whether the result is still the nearest float, so that a program may well go on."""
        return self.kind in ("underflow", "units", "rounding")

    @property
    def cause(self) -> str:
        value = show_value(self.value)
        return f"the {self.source} value {value} {_EFFECTS[self.kind]} {self.target}."

    def fault(self, path: Keys | None, remedy: str, *, asked: bool = False) -> Fault:
        """An error, unless the caller `asked` for the cast and gets the nearest float."""
        if asked and self.is_rounding:
            # It leaves the value out, so that Python shows the warning once in a loop.
            cause = f"{with_article(self.source)} value {_EFFECTS[self.kind]} {self.target}."
            return LossNotice(path, cause, remedy)
        return Fault(path, self.cause, remedy)


class CastCheck(NamedTuple):
    """What a cast to `dtype` may do."""

    dtype: DType
    exact: bool = False
    """Rounding is a loss too."""
    asked: bool = False
    """The caller named the cast, so underflow and lost units are only warned of."""
    astype: bool = False
    """Fractions may be dropped, integers may round to floats, and anything may become a bool."""

    def needs_values(self, source: DType) -> bool:
        """Whether a device must look at the values, since the dtypes can't rule out an error."""
        if is_exact_cast(source, self.dtype):
            return False
        if self.astype and dtype_kind(self.dtype) == "bool":
            return False
        if self.exact or not is_inexact(self.dtype) or not (self.astype or is_inexact(source)):
            return True
        if dtype_kind(source) == "complex" != dtype_kind(self.dtype):
            return True
        # bfloat16 has float32's exponents, and training in both must not stall an accelerator.
        is_narrower = value_range(self.dtype)[1] < value_range(source)[1] * (1 - 2**-7)
        return is_narrower or not float_format(self.dtype).has_infinity

    def may_refuse(self, array: Array) -> jax.Array | bool:
        """A scalar that is true if a compiled program must ask the host about `array`."""
        return self.needs_values(array.dtype) and _is_suspect(array, self, not self.asked)


@functools.lru_cache(maxsize=1024)
def is_exact_cast(source: DType, target: DType) -> bool:
    """Whether `target` holds every value of `source`."""
    have, want = dtype_kind(source), dtype_kind(target)
    if source == target:
        return True
    if {have, want} & {"key", "other"} or (have == "complex" and want != "complex"):
        return False
    (low, high), (least, greatest) = value_range(source), value_range(target)
    if low < least or high > greatest or not is_inexact(target):
        return least <= low and high <= greatest and not is_inexact(source)
    new = float_format(target)
    if not is_inexact(source):
        return bool(max(high, -low) <= 2**new.significant_bits)
    old = float_format(source)
    return (
        old.significant_bits <= new.significant_bits
        and old.smallest >= new.smallest
        and old.has_infinity <= new.has_infinity
        and old.has_nan <= new.has_nan
    )


def cast(array: A, dtype: DType) -> A:
    """`astype`, unchecked, with one answer everywhere: integers saturate, and NaN becomes 0."""
    if array.dtype == dtype and not getattr(array, "weak_type", False):
        return array
    if isinstance(array, jax.Array):
        return _cast_on_device(array, dtype)
    return _cast_on_host(np.asarray(array), dtype)


def _cast_on_host(array: HostArray, dtype: DType) -> HostArray:
    with np.errstate(all="ignore"):
        values = _widened(array)
        if values.dtype.kind == "c" and dtype_kind(dtype) in ("integer", "float"):
            values = values.real
        if dtype_kind(dtype) == "integer" and values.dtype.kind == "f":
            return _saturate(values.astype(np.float64), dtype)
        return np.asarray(values.astype(dtype))


def _cast_on_device(array: jax.Array, dtype: DType) -> jax.Array:
    source, target = dtype_kind(array.dtype), dtype_kind(dtype)
    if target == "bool" and is_inexact(array.dtype):
        parts = [_is_nonzero(_widened(part)) for part in _parts(lax.stop_gradient(array))]
        return jnp.stack(parts).any(axis=0)
    if source == "complex" and target != "complex":
        array = lax.real(array)
    elif source == "integer" and target == "float" and dtype.itemsize < 4:
        array = lax.convert_element_type(array, np.float32)  # round in the host's two steps
    elif is_tracer(array) and array.dtype == np.float32 and dtype == jnp.bfloat16:
        array = adjust(array, _within_bfloat16)
    return lax.convert_element_type(array, dtype)


def _within_bfloat16(array: jax.Array) -> jax.Array:
    """No device checks that cast, so the few values past its largest round down to it."""
    largest = np.float32(value_range(np.dtype(jnp.bfloat16))[1])
    is_past = jnp.isfinite(array) & (abs(array) > largest)  # a clamp would flush subnormals
    return jnp.where(is_past, jnp.copysign(largest, array), array)


def _saturate(floats: HostArray, dtype: DType) -> HostArray:
    low, high = value_range(dtype)
    wide = dtype if bit_width(dtype) >= 8 else np.dtype(np.int8)
    too_high = floats >= float(high + 1)
    inside = np.where(too_high | np.isnan(floats), 0, np.maximum(floats, low)).astype(wide)
    return np.where(too_high, wide.type(high), inside).astype(dtype)


def cast_number(number: complex, dtype: DType) -> tuple[HostArray, Loss | None]:
    """A Python number as a 0-d array of `dtype`, and what that loses."""
    if type(number) is float and dtype_kind(dtype) == "float":
        floor, ceiling = _safe_magnitudes(dtype)
        if floor <= number < ceiling or (
            (number == 0 or floor <= -number < ceiling) and value_range(dtype)[0] < 0
        ):
            return np.array(number, dtype), None
    elif isinstance(number, int) and dtype_kind(dtype) in ("bool", "integer"):
        low, high = value_range(dtype)
        if low <= number <= high:
            return np.array(int(number), dtype), None
    builtin: Any = next(cls for cls in (bool, int, float, complex) if isinstance(number, cls))
    value = builtin(number)
    array = np.array(value)
    if array.dtype.hasobject:  # an integer past 64 bits, which only a float might hold
        fits = abs(value) <= value_range(dtype)[1]
        result = cast(np.array(float(value) if fits else 0.0), dtype)
        loss = Loss("changed" if fits else "overflow", value, "int", dtype)
        return result, None if result.item() == value else loss
    found = find_loss(array, dtype)
    return cast(array, dtype), found and found._replace(source=type(value).__name__)


def cast_numbers(numbers: Sequence[Any], dtype: DType) -> HostArray | None:
    """Python's bools, ints, floats and `IntEnum`s as a vector, if none of them loses anything.

    Otherwise, and for anything else, it is None, and `fit` can say what is wrong.
    """
    classes = set(map(type, numbers))
    if dtype_kind(dtype) in ("key", "other") or (len(classes) > 1 and is_extension(dtype)):
        return None
    for cls in classes:
        if cls not in (bool, int, float) and not issubclass(cls, enum.IntEnum):
            return None
        alike = numbers if len(classes) == 1 else [x for x in numbers if type(x) is cls]
        try:
            values = np.fromiter(alike, cls if cls in (bool, float) else np.int64, len(alike))
        except OverflowError:
            return None
        is_safe = is_exact_cast(values.dtype, dtype) or _are_small_integers(values, dtype)
        if not is_safe and _verdict(values, CastCheck(dtype)):
            return None
    return cast(values, dtype) if len(classes) == 1 else np.array(numbers, dtype)


def checked_cast(
    array: A,
    dtype: DType,
    path: Keys | None,
    remedy: str,
    *,
    asked: bool = False,
    astype: bool = False,
) -> A:
    """`cast`, which raises or warns as `Loss.fault` says. A tracer is checked at run time."""
    check = CastCheck(dtype, asked=asked, astype=astype)

    def verify(values: Array) -> None:
        if loss := find_loss(values, dtype, astype=astype):
            raise_faults([loss.fault(path, remedy, asked=asked)])

    if not is_tracer(array):
        verify(array)
    elif array.size and not is_exact_cast(array.dtype, dtype):
        (array,) = guard([array], check.may_refuse, verify)  # type: ignore[assignment]
    return cast(array, dtype)


def find_loss(
    array: Array, dtype: DType, *, exact: bool = False, astype: bool = False
) -> Loss | None:
    """What casting a concrete array would lose. The options are `CastCheck`'s."""
    return find_losses([array], [CastCheck(dtype, exact, astype=astype)])[0]


def find_losses(arrays: Sequence[Array], checks: Sequence[CastCheck]) -> list[Loss | None]:
    """`find_loss` of each. It waits once for JAX's arrays, and fetches only suspect ones.

    That compiles a program for each shape, so pass NumPy views of what is on the host anyway.
    """
    suspects: list[Any] = [
        array.size > 0
        and not is_exact_cast(array.dtype, check.dtype)
        and (isinstance(array, np.ndarray) or _is_suspect_now(array, check))
        for array, check in zip(arrays, checks)
    ]
    return [
        _verdict(fetch(array), check) if fetch(is_suspect) else None
        for array, check, is_suspect in zip(arrays, checks, suspects)
    ]


def _is_suspect_now(array: Array, check: CastCheck) -> object:
    with jax.ensure_compile_time_eval():
        return not isinstance(array, jax.Array) or _is_suspect(array, check, True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _is_suspect(array: jax.Array, check: CastCheck, counts_digits: bool) -> jax.Array:
    dtype, array = check.dtype, in_device_memory(array)
    suspect = unrepresentable(array, dtype, check.astype)
    if counts_digits and is_inexact(array.dtype) and is_inexact(dtype):
        for part in map(_widened, _parts(array)):
            suspect |= _is_nonzero(part) if check.exact else _may_lose_digits(part, dtype)
    return suspect.any()


def _verdict(array: HostArray, check: CastCheck) -> Loss | None:
    dtype, flat = check.dtype, array.reshape(-1) if array.flags.c_contiguous else array.flat
    mildest = None
    with np.errstate(all="ignore"):
        for start in range(0, array.size, _BLOCK):
            block = _widened(np.asarray(flat[start : start + _BLOCK]))
            for kind, mask in _changes(block, array.dtype, check):
                if mask.any():
                    value = block[mask.argmax()]
                    # Through text, so that a float32 shows the digits that it has and no more.
                    value = type(value.item())(str(value)) if block.dtype.kind != "b" else value
                    source = str(native_dtype(array.dtype))
                    loss = Loss(_refine(kind, value, dtype), value, source, dtype)
                    if not loss.is_rounding:
                        return loss
                    mildest = mildest or loss
    return mildest


def _changes(
    block: HostArray, source: DType, check: CastCheck
) -> Iterator[tuple[LossKind, HostArray]]:
    """Masks of the values that change, the worst kind first."""
    dtype, exact = check.dtype, check.exact
    if not (is_inexact(source) and is_inexact(dtype)):
        if not _are_small_integers(block, dtype):
            yield "changed", unrepresentable(block, dtype, check.astype)
        return
    if block.dtype.kind == "f" and not exact and value_range(dtype)[0] < 0:
        floor, ceiling = _safe_magnitudes(dtype)
        size = np.abs(block)
        if size.max() < ceiling and (size.min() >= floor or not size[size < floor].any()):
            return
    yield "changed", unrepresentable(block, dtype)
    for part in _parts(block):
        result = cast(cast(part, float_format(dtype).dtype), part.dtype)
        size, changed = np.abs(part), (result != part) & (part == part)
        if exact:
            yield "rounding", changed
        else:
            yield "underflow", changed & ((result == 0) | (size < _XLA_ZERO))
            yield "units", changed & _counts_units(size, source, dtype)


def _are_small_integers(block: HostArray, dtype: DType) -> bool:
    """A quick look, which passes most counters and flags."""
    low, high = value_range(dtype)
    if block.dtype.kind == "c":
        return False
    if is_inexact(dtype):
        most = 2 ** float_format(dtype).significant_bits
        low, high = max(low, -most), min(high, most)
    if block.size > _FEW:
        is_whole = block.dtype.kind != "f" or (block == np.floor(block)).all()
        return bool(is_whole and low <= block.min().item() and block.max().item() <= high)
    return all(low <= value <= high and not value % 1 for value in block.tolist())


def _counts_units(size: HostArray, source: DType, dtype: DType) -> HostArray:
    """Which values are counts or timestamps, with more digits than `dtype` keeps.

    Whole numbers are, and any past float32's integers. A round one, such as 1e9, is a scale.
    """
    bits = float_format(source).significant_bits
    is_count = ((size == np.floor(size)) | (size > 2.0**24)) & (
        size < 2.0 ** (64 if bits > 24 else bits)
    )
    wide = size.astype(np.float64)
    step = 10.0 ** (np.floor(np.log10(wide)) + 1 - max(float_format(dtype).significant_digits, 1))
    return np.asarray(is_count & (wide % np.maximum(step, 1) != 0))


def _refine(kind: LossKind, value: complex, dtype: DType) -> LossKind:
    if kind != "changed":
        return kind
    if value.imag != 0 and dtype_kind(dtype) != "complex":
        return "imaginary"
    low, high = value_range(dtype)
    parts = (value.real, value.imag) if isinstance(value, complex) else (value.real,)
    is_outside = any(math.isfinite(part) and not low <= part <= high for part in parts)
    return "overflow" if is_outside else kind


@functools.lru_cache(maxsize=256)
def _safe_magnitudes(dtype: DType) -> tuple[float, float]:
    """Between these, a float is at worst plainly rounded."""
    new = float_format(dtype)
    return max(new.smallest, _XLA_ZERO), min(value_range(dtype)[1], 2.0**new.significant_bits)


def _may_lose_digits(floats: jax.Array, dtype: DType) -> jax.Array:
    floor, ceiling = _safe_magnitudes(dtype)
    return jnp.logical_and(_is_nonzero(floats), (abs(floats) < floor) | (abs(floats) >= ceiling))


def unrepresentable(array: A, dtype: DType, astype: bool = False) -> A:
    """A mask of the values that `dtype` can't hold even by rounding. It works under a trace."""
    xp = _namespace(array)
    if astype and dtype_kind(dtype) == "bool":
        return xp.zeros_like(array, bool)  # type: ignore[no-any-return]
    with np.errstate(all="ignore"):
        first, *rest = map(_widened, _parts(array))
        if astype and is_inexact(dtype) and not is_inexact(first.dtype):
            first = first.astype(np.float32)
        elif astype and not is_inexact(dtype) and is_inexact(first.dtype):
            first = xp.trunc(first)
        if dtype_kind(dtype) == "complex":
            masks = [_reals_outside(part, float_format(dtype).dtype) for part in (first, *rest)]
        else:
            masks = [_reals_outside(first, dtype), *map(_is_nonzero, rest)]
    return functools.reduce(xp.logical_or, masks)  # type: ignore[no-any-return]


def _reals_outside(values: Any, dtype: DType) -> Any:
    xp, (low, high) = _namespace(values), value_range(dtype)
    if values.dtype.kind != "f":
        return _integers_outside(values.astype(np.uint8) if values.dtype == bool else values, dtype)
    size, largest = abs(values), value_range(values.dtype)[1]
    if not is_inexact(dtype):
        is_whole = (values == xp.floor(values)) & ~(_is_nonzero(values) & (size < 1))
        # `high + 1` is a power of two, so a float holds it; `high` itself might round up.
        return ~(is_whole & (values >= float(low)) & (values < float(high + 1)))
    new = float_format(dtype)
    # Some dtypes saturate, so the result can't tell: halfway to the next value is too large.
    limit = high + 2.0 ** (math.frexp(high)[1] - new.significant_bits - 1)
    mask = xp.isfinite(values) & (size >= limit if limit <= largest else False)
    mask |= xp.isinf(values) & (not new.has_infinity)
    mask |= xp.isnan(values) & (not new.has_nan)
    if low >= 0:  # a dtype with no sign, and perhaps no zero
        mask |= xp.where(_is_nonzero(values), xp.signbit(values) & ~xp.isnan(values), low > 0)
    return mask


def _integers_outside(values: Any, dtype: DType) -> Any:
    (low, high), (least, greatest) = value_range(values.dtype), value_range(dtype)
    xp, scalar = _namespace(values), values.dtype.type
    mask = (values < scalar(math.ceil(max(low, least)))) | (values > scalar(min(high, greatest)))
    if is_inexact(dtype) and float_format(dtype).significant_bits < bit_width(values.dtype):
        # In integers, since XLA may drop a cast to a float and back. A float holds a number
        # whose set bits span no more than its precision.
        unsigned = np.dtype(f"uint{bit_width(values.dtype)}")
        size = xp.abs(values).astype(unsigned)
        lowest_bit = size & xp.negative(size)
        shift = unsigned.type(float_format(dtype).significant_bits)
        mask |= ((size >> shift) >= lowest_bit) & (size != 0)
    return mask


def _namespace(array: object) -> ModuleType:
    return jnp if isinstance(array, jax.Array) else np


def _parts(array: A) -> Iterable[A]:
    if dtype_kind(array.dtype) != "complex":
        return (array,)
    wide = _widened(array)
    return wide.real, wide.imag


def _is_nonzero(floats: Any) -> Any:
    if not isinstance(floats, jax.Array):
        return floats != 0
    # XLA takes a subnormal for zero, and turns a plain test of the bits back into that.
    unsigned = np.dtype(f"uint{bit_width(floats.dtype)}").type
    size = lax.bitcast_convert_type(floats, unsigned) & unsigned(np.iinfo(unsigned).max >> 1)
    return (floats != 0) | (size - unsigned(1) < np.array(0.3, floats.dtype).view(unsigned))


def _widened(array: A) -> A:
    """The same values in a dtype that NumPy computes with quickly, and casts to any other."""
    kind, dtype = dtype_kind(array.dtype), array.dtype
    if not dtype.isnative and isinstance(array, np.ndarray):
        return _widened(array.byteswap().view(native_dtype(dtype)))
    if kind == "float" and dtype.itemsize < 4:
        return array.astype(np.float32)
    if is_extension(dtype):
        return array.astype(np.complex64 if kind == "complex" else np.int8)
    return array

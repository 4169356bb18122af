"""Which values a cast would change. `xp` is NumPy or `jax.numpy`, and both get one answer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from treekit._core.bits import bit_width
from treekit._core.leaves import dtype_kind, float_info, value_range


@functools.lru_cache(maxsize=1024)
def is_exact_cast(source: Any, target: Any) -> bool:
    """Whether `target` holds every value of `source`."""
    source_kind, target_kind = dtype_kind(source), dtype_kind(target)
    if source == target or source_kind == "bool":
        return True
    if source_kind == "complex" and target_kind != "complex":
        return False
    (low, high), (least, greatest) = value_range(source), value_range(target)
    if low < least or high > greatest:
        return False
    if target_kind in ("bool", "integer"):
        return source_kind == "integer"
    if source_kind == "integer":
        return bool(high <= 2 ** _precision(target))
    return _precision(source) <= _precision(target)


@functools.lru_cache(maxsize=1024)
def needs_check_to_unravel(vector: Any, leaf: Any) -> bool:
    """Floats may round on the way back to their leaf. Nothing else may change."""
    if dtype_kind(leaf) in ("bool", "integer"):
        return not is_exact_cast(vector, leaf)
    return dtype_kind(vector) == "complex" and dtype_kind(leaf) == "float"


def _precision(dtype: Any) -> int:
    return int(float_info(dtype).nmant) + 1


def changed_by_ravel(xp: Any, values: Any, dtype: Any) -> Any:
    """A mask of the `values` that promotion to `dtype` would change."""
    if dtype_kind(values.dtype) != "integer":
        # Only a 64-bit NumPy leaf in a 32-bit JAX tree narrows, so this is on the host.
        with np.errstate(all="ignore"):
            back = values.astype(dtype).astype(values.dtype)
            return (back != values) & ~(np.isnan(back) & np.isnan(values))
    values = _at_least_a_byte(values)
    changed = _out_of_range(values, dtype)
    if dtype_kind(dtype) in ("float", "complex") and _precision(dtype) < bit_width(values.dtype):
        # In integers, since XLA may drop a cast to a float and back. A float holds a number
        # whose set bits span no more than its precision.
        unsigned = np.dtype(f"uint{bit_width(values.dtype)}")
        size = xp.abs(values).astype(unsigned)
        lowest_bit = size & xp.negative(size)
        changed |= ((size >> unsigned.type(_precision(dtype))) >= lowest_bit) & (size != 0)
    return changed


def changed_by_unravel(xp: Any, values: Any, dtype: Any) -> Any:
    """A mask of the `values` that a leaf of `dtype` can't hold."""
    kind = dtype_kind(values.dtype)
    if kind == "complex":
        changed = values.imag != 0
        is_float = dtype_kind(dtype) == "float"
        return changed if is_float else changed | changed_by_unravel(xp, values.real, dtype)
    if kind == "integer":
        return _out_of_range(_at_least_a_byte(values), dtype)
    if values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    low, high = value_range(dtype)
    # `high + 1` is a power of two, so a float holds it; `high` itself might round up.
    return ~((values == xp.floor(values)) & (values >= float(low)) & (values < float(high + 1)))


def _at_least_a_byte(values: Any) -> Any:
    return values.astype(np.int8) if bit_width(values.dtype) < 8 else values


def _out_of_range(integers: Any, dtype: Any) -> Any:
    (low, high), (least, greatest) = value_range(integers.dtype), value_range(dtype)
    scalar = integers.dtype.type
    return (integers < scalar(int(max(low, least)))) | (integers > scalar(int(min(high, greatest))))

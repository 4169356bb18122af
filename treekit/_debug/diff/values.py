"""Comparing two arrays' elements, or two numbers, and saying where they differ most."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treekit._core.dtypes import HostArray, dtype_kind
from treekit._core.leaves import show_shape
from treekit._core.nodes.statics import same_static
from treekit._core.paths import show_value

_CHUNK = 2**16  # elements at a time: the temporaries stay in cache, however large the array
# Long doubles are "other" to JAX, but NumPy can subtract them.
_LONG: dict[type, str] = {np.longdouble: "float", np.clongdouble: "complex"}


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0


class Gap(NamedTuple):
    """How many elements differ, and the pair that differs most."""

    differing: int
    size: int
    position: tuple[int, ...]
    left: object
    right: object
    error: float | None = None
    """None unless both are numbers."""

    def words(self, joint: str) -> str:
        pair = f"{_show_element(self.left)}{joint}{_show_element(self.right)}"
        error = ""
        if self.error and self.error != math.inf:
            error = show_value(self.error, 40) if type(self.error) is int else f"{self.error:.3g}"
        if not self.position:
            return f"value {pair}, off by {error}" if error else f"value {pair}"
        where = f"largest error {error} at" if error else "such as at"
        count = f"{self.differing:,} of {self.size:,} differ"
        return f"values: {count}, {where} {show_shape(self.position)}: {pair}"


def find_gap(left: HostArray, right: HostArray, tolerance: Tolerance) -> Gap | None:
    """None if two arrays of one shape are the same. Their dtypes may differ."""
    if isinstance(left, np.ma.MaskedArray) or isinstance(right, np.ma.MaskedArray):
        return _masked_gap(left, right, tolerance)
    if left.size <= _CHUNK and left.dtype == right.dtype and left.tobytes() == right.tobytes():
        return None
    differing, largest, worst = 0, -1, 0
    with np.errstate(all="ignore"):
        for start, a, b in _chunks(left, right):
            wrong, errors = _mismatches(a, b, tolerance)
            if wrong.size:
                differing += wrong.size
                top = errors.argmax()
                if errors.item(top) > largest:
                    largest, worst = errors.item(top), start + int(wrong[top])
    if not differing:
        return None
    position = tuple(map(int, np.unravel_index(worst, left.shape)))
    error = None if "other" in (_kind(left), _kind(right)) else largest
    if isinstance(error, np.floating):  # a long double
        error = float(error)
    return Gap(differing, left.size, position, left[position], right[position], error)


def is_cast(left: HostArray, right: HostArray) -> bool:
    """Whether either array is the other, converted to its dtype."""
    for source, target in ((left, right), (right, left)):
        with warnings.catch_warnings(action="ignore"):
            try:
                converted = source.astype(target.dtype)
            except (TypeError, ValueError, OverflowError):
                continue
        if find_gap(converted, target, Tolerance()) is None:
            return True
    return False


def number_gap(left: complex, right: complex, tolerance: Tolerance) -> Gap | None:
    """`find_gap` for Python numbers, whose integers have no limit."""
    if left == right:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return Gap(1, 1, (), left, right, abs(left - right))
    arrays = np.asarray(left), np.asarray(right)
    if any(array.dtype == object for array in arrays):
        try:
            error = abs(left - right)
        except OverflowError:
            error = math.inf
        return Gap(1, 1, (), left, right, math.inf if math.isnan(error) else error)
    return find_gap(*arrays, tolerance)


def _masked_gap(left: HostArray, right: HostArray, tolerance: Tolerance) -> Gap | None:
    masks = np.ma.getmaskarray(left), np.ma.getmaskarray(right)
    if gap := find_gap(*masks, Tolerance()):
        return gap._replace(left=left[gap.position], right=right[gap.position], error=None)
    filled = (np.where(masks[0], np.zeros((), x.dtype), np.asarray(x)) for x in (left, right))
    return find_gap(next(filled), next(filled), tolerance)


def _chunks(left: HostArray, right: HostArray) -> Iterator[tuple[int, HostArray, HostArray]]:
    flat = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in (left, right)]
    for start in range(0, left.size, _CHUNK):
        a, b = flat[0][start : start + _CHUNK], flat[1][start : start + _CHUNK]
        if a.dtype != b.dtype or a.tobytes() != b.tobytes():
            yield start, a, b


def _kind(array: HostArray) -> str:
    return _LONG.get(array.dtype.type) or dtype_kind(array.dtype)


def _mismatches(a: HostArray, b: HostArray, tolerance: Tolerance) -> tuple[HostArray, HostArray]:
    """The indices at which two vectors differ, and the size of each error."""
    kinds = {_kind(a), _kind(b)}
    if "other" in kinds:
        wrong = np.flatnonzero([not _same_element(x, y) for x, y in zip(a, b)])
        return wrong, np.zeros(wrong.size)
    a, b = _widen(a), _widen(b)
    if kinds <= {"bool", "integer"}:
        wrong = np.flatnonzero(a != b)
        x, y = a[wrong].astype(np.uint64), b[wrong].astype(np.uint64)
        return wrong, np.where(a[wrong] > b[wrong], x - y, y - x)
    if "complex" in kinds and "integer" not in kinds:
        a, b = _without_shared_nonfinite_parts(a, b)
    errors = _distances(a, b)
    same = errors == 0 if "integer" in kinds else a == b
    if "complex" not in kinds:
        same |= np.isnan(a) & np.isnan(b)
    if any(tolerance):
        (rtol, atol), sizes = tolerance, np.abs(b.astype(np.result_type(b, 1.0), copy=False))
        is_close = errors <= atol + rtol * sizes
        if (is_huge := np.isinf(errors + sizes)).any():  # a quarter of each can't overflow
            x, y = a[is_huge] / 4, b[is_huge] / 4
            is_finite = np.isfinite(x) & np.isfinite(y)
            is_close[is_huge] = is_finite & (np.abs(x - y) <= atol / 4 + rtol * np.abs(y))
        same |= is_close
    wrong = np.flatnonzero(~same)
    return wrong, np.where(np.isnan(errors[wrong]), np.inf, errors[wrong])


def _distances(a: HostArray, b: HostArray) -> HostArray:
    whole, other = (a, b) if a.dtype.kind in "iu" else (b, a)
    if whole.dtype.kind not in "iu":
        return np.asarray(np.abs(a - b))
    # A float would round a large integer, but holds its high bits and its low bits apart.
    low = np.fmod(whole, 2048)
    return np.asarray(np.abs((whole - low) - other + low))


def _without_shared_nonfinite_parts(a: HostArray, b: HostArray) -> tuple[HostArray, HostArray]:
    """A NaN in both real parts must not hide a difference in the imaginary parts."""
    a, b = a.astype(np.result_type(a, b)), b.astype(np.result_type(a, b))
    for x, y in ((a.real, b.real), (a.imag, b.imag)):
        shared = (np.isnan(x) & np.isnan(y)) | (np.isinf(x) & (x == y))
        x[shared] = y[shared] = 0
    return a, b


def _widen(array: HostArray) -> HostArray:
    if array.dtype.type in _LONG or (array.dtype.kind == "u" and array.itemsize == 8):
        return array
    wide = {"float": np.float64, "complex": np.complex128}.get(_kind(array), np.int64)
    return array.astype(wide, copy=False)


def _same_element(left: object, right: object) -> bool:
    if isinstance(left, np.generic) and isinstance(right, np.generic):
        return same_static(left.item(), right.item())
    return same_static(left, right)


def _show_element(element: object) -> str:
    if not isinstance(element, np.generic):
        return show_value(element, 60)
    if dtype_kind(element.dtype) != "other" or element.dtype.kind in "fcmM":
        return str(element)  # the fewest digits that tell it from its neighbours
    return show_value(element.item(), 60)

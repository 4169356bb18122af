"""Comparing two arrays' elements, or two numbers, and saying where they differ most."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from treekit._core.leaves import dtype_kind
from treekit._core.nodes.statics import same_static
from treekit._core.paths import show_value
from treekit._debug.arrays import Array
from treekit._debug.wording import show_shape

_CHUNK = 2**16  # elements at a time: the temporaries stay in cache, however large the array


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0


class Gap(NamedTuple):
    """How many elements differ, and the pair that differs most."""

    differing: int
    size: int
    position: tuple[int, ...]
    left: Any
    right: Any

    def words(self, joint: str) -> str:
        pair = f"{_show_element(self.left)}{joint}{_show_element(self.right)}"
        error = _show_error(self.left, self.right)
        if not self.position:
            return f"{pair}, off by {error}" if error else pair
        where = f"largest error {error} at" if error else "such as at"
        count = f"{self.differing:,} of {self.size:,} differ"
        return f"{count}, {where} {show_shape(self.position)}: {pair}"


def find_gap(left: Array, right: Array, tolerance: Tolerance) -> Gap | None:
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
    return Gap(differing, left.size, position, left[position], right[position])


def is_cast(left: Array, right: Array) -> bool:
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


def number_gap(left: Any, right: Any, tolerance: Tolerance) -> Gap | None:
    """`find_gap` for Python numbers, whose integers have no limit."""
    if left == right:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return Gap(1, 1, (), left, right)
    arrays = np.asarray(left), np.asarray(right)
    if any(array.dtype == object for array in arrays):
        return Gap(1, 1, (), left, right)
    return find_gap(*arrays, tolerance)


def _masked_gap(left: Array, right: Array, tolerance: Tolerance) -> Gap | None:
    masks = np.ma.getmaskarray(left), np.ma.getmaskarray(right)
    if gap := find_gap(*masks, Tolerance()):
        return gap._replace(left=left[gap.position], right=right[gap.position])
    filled = (np.where(masks[0], np.zeros((), x.dtype), np.asarray(x)) for x in (left, right))
    return find_gap(next(filled), next(filled), tolerance)


def _chunks(left: Array, right: Array) -> Iterator[tuple[int, Array, Array]]:
    flat: Any = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in (left, right)]
    for start in range(0, left.size, _CHUNK):
        a, b = flat[0][start : start + _CHUNK], flat[1][start : start + _CHUNK]
        if a.dtype != b.dtype or a.tobytes() != b.tobytes():
            yield start, a, b


def _kind(array: Array) -> str:
    # Long doubles are "other" to JAX, but NumPy can subtract them.
    return "float" if array.dtype.char in "gG" else dtype_kind(array.dtype)


def _mismatches(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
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
    errors = np.abs(a - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    if any(tolerance):
        finite = np.isfinite(a) & np.isfinite(b)
        same |= finite & (errors <= tolerance.atol + tolerance.rtol * np.abs(b))
    elif "integer" in kinds:  # a large integer is rounded on its way to a float
        whole, inexact = (a, b) if a.dtype.kind in "iu" else (b, a)
        same &= inexact.real.astype(whole.dtype) == whole
    wrong = np.flatnonzero(~same)
    return wrong, np.where(np.isnan(errors[wrong]), np.inf, errors[wrong])


def _widen(array: Array) -> Array:
    if array.dtype.char in "gG" or (array.dtype.kind == "u" and array.itemsize == 8):
        return array
    wide = {"float": np.float64, "complex": np.complex128}.get(_kind(array), np.int64)
    return array.astype(wide, copy=False)


def _same_element(left: Any, right: Any) -> bool:
    if isinstance(left, np.generic) and isinstance(right, np.generic):
        return same_static(left.item(), right.item())
    return same_static(left, right)


def _is_number(element: Any) -> bool:
    return isinstance(element, np.generic) and dtype_kind(element.dtype) != "other"


def _show_element(element: Any) -> str:
    if _is_number(element) or (isinstance(element, np.generic) and element.dtype.kind in "fcmM"):
        return str(element)  # the fewest digits that tell it from its neighbours
    return show_value(element.item() if isinstance(element, np.generic) else element, 60)


def _show_error(left: Any, right: Any) -> str:
    a, b = (x.item() if _is_number(x) else x for x in (left, right))
    if not all(type(x) in (int, float, complex) for x in (a, b)):
        return ""
    if type(a) is type(b) is int:
        return show_value(abs(a - b), 40)
    try:
        error = abs(a - b)
    except OverflowError:
        return ""
    return f"{error:.3g}" if error and cmath.isfinite(error) else ""

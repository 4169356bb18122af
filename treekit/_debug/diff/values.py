"""Comparing two arrays' elements, or two numbers, and saying where they differ most."""

from __future__ import annotations

import collections
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from treekit._core.dtypes import HostArray, dtype_kind
from treekit._core.nodes.statics import same_static
from treekit._core.paths import show_value
from treekit._debug.arrays import as_floats, blocks

AS_BYTES = 2**16  # up to this many bytes, two copies cost less than a call to NumPy
_BLOCK = 2**17  # elements: they and their temporaries stay in cache, however large the array
_MARGIN = 1e-6  # more than float32's rounding can move an error or its limit
# Long doubles are "other" to JAX, but NumPy can subtract them.
_LONG: dict[type, str] = {np.longdouble: "float", np.clongdouble: "complex"}
_Mismatches = tuple[Any, Any, float]
"""How many elements of two vectors differ, the index of the largest error, and that error."""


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
        return f"values: {count}, {where} [{','.join(map(str, self.position))}]: {pair}"


def find_gap(left: HostArray, right: HostArray, tolerance: Tolerance) -> Gap | None:
    """None if two arrays of one shape are the same. Their dtypes may differ."""
    if isinstance(left, np.ma.MaskedArray) or isinstance(right, np.ma.MaskedArray):
        return _masked_gap(left, right, tolerance)
    if left.flags.fnc and right.flags.fnc:  # read them in the order of their memory
        gap = find_gap(left.T, right.T, tolerance)
        return gap and gap._replace(position=gap.position[::-1])
    differing, largest, worst = 0, -1.0, 0
    for start, a, b in _unequal_blocks(left, right, 16 * _BLOCK):
        rows = _screen(a[None], b[None], tolerance)
        with np.errstate(all="ignore"):
            count, index, error = rows[0] if rows else _compare(a, b, tolerance)
        differing += int(count)
        if count and error > largest:
            largest, worst = error, start + int(index)
    gap = _gap(left, right, differing, worst, largest)
    return gap._replace(error=None) if gap and "other" in (_kind(left), _kind(right)) else gap


def find_gaps(
    pairs: Mapping[int, tuple[HostArray, HostArray]], tolerance: Tolerance
) -> dict[int, Gap | None]:
    """`find_gap` for many small pairs, each of one dtype. Like ones are compared as one matrix."""
    gaps, groups = {}, collections.defaultdict(list)
    for number, (left, _) in pairs.items():
        groups[left.size, left.shape, left.dtype].append(number)
    for (size, _, dtype), group in groups.items():
        most = max(_BLOCK // max(size, 1), 1)
        for batch in (group[start : start + most] for start in range(0, len(group), most)):
            rows = None
            if size and dtype_kind(dtype) == "float":
                a, b = (np.array(side) for side in zip(*map(pairs.__getitem__, batch)))
                rows = _screen(a.reshape(-1, size), b.reshape(-1, size), tolerance)
            for n, row in itertools.zip_longest(batch, rows or ()):
                gaps[n] = _gap(*pairs[n], *row) if row else find_gap(*pairs[n], tolerance)
    return gaps


def _gap(left: HostArray, right: HostArray, count: int, index: int, error: float) -> Gap | None:
    if not count:
        return None
    position: tuple[int, ...] = ()
    for length in reversed(left.shape):  # a tenth of the time of `np.unravel_index`
        index, position = index // length, (index % length, *position)
    return Gap(int(count), left.size, position, left[position], right[position], error)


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


def _unequal_blocks(
    left: HostArray, right: HostArray, most: int, start: int = 0
) -> Iterator[tuple[int, HostArray, HostArray]]:
    """Each with its position. What is equal is passed over in strides of `most` elements."""
    for a, b in zip(blocks(left, most), blocks(right, most)):
        if a.size and not (a.dtype == b.dtype and _have_same_bits(a, b)):
            yield from _unequal_blocks(a, b, _BLOCK, start) if a.size > _BLOCK else [(start, a, b)]
        start += a.size


def _have_same_bits(a: HostArray, b: HostArray) -> bool:
    head = a.size if a.nbytes <= AS_BYTES or _kind(a) == "other" else 64 + a.size % 8
    if a[:head].tobytes() != b[:head].tobytes():
        return False
    return head == a.size or bool((a[head:].view(np.uint64) == b[head:].view(np.uint64)).all())


def _kind(array: HostArray) -> str:
    return _LONG.get(array.dtype.type) or dtype_kind(array.dtype)


def _screen(a: HostArray, b: HostArray, tolerance: Tolerance) -> list[_Mismatches] | None:
    """`_compare` for each row, in a few passes, unless a verdict is close or hangs on a NaN."""
    if not (dtype_kind(a.dtype) == dtype_kind(b.dtype) == "float"):
        return None
    is_wide = a.shape[1] <= 4096 or max(a.itemsize, b.itemsize) > 4
    try:
        with np.errstate(all="raise", invalid="ignore"):
            a, b = as_floats(a, is_wide), as_floats(b, is_wide)
            errors = a - b
            np.abs(errors, out=errors)
            if any(tolerance):
                rtol, atol = (np.array(tolerance) * (1 - _MARGIN)).astype(a.dtype)
                limits = np.abs(b)
                limits *= rtol
                limits += atol
                is_close = errors < limits  # which no NaN or infinity is
                if is_close.all() or (is_close := is_close | (a == b) | (a != a) & (b != b)).all():
                    return [(0, 0, 0)] * len(a)
                is_wrong = ~is_close
                if (is_wrong & (errors <= limits * (1 + 2 * _MARGIN))).any():
                    return None
                errors *= is_wrong
            else:
                is_wrong = a != b
            worst = np.arange(len(a)), errors.argmax(axis=1)
            largest = np.abs(a[worst].astype(np.float64) - b[worst]).tolist()
    except FloatingPointError:
        return None
    rows = zip(map(np.count_nonzero, is_wrong), worst[1].tolist(), largest)
    return list(rows) if math.isfinite(sum(largest)) else None


def _compare(a: HostArray, b: HostArray, tolerance: Tolerance) -> _Mismatches:
    kinds = {_kind(a), _kind(b)}
    if "other" in kinds:
        is_wrong = np.array([not _same_element(x, y) for x, y in zip(a, b)])
        return np.count_nonzero(is_wrong), is_wrong.argmax(), 0
    if kinds <= {"bool", "integer"}:
        if a.dtype == b.dtype and a.dtype.kind in "iu":
            errors = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")
        else:
            a, b = _widen(a), _widen(b)
            x, y = a.astype(np.uint64), b.astype(np.uint64)
            errors = np.where(a > b, x - y, y - x)
        return np.count_nonzero(a != b), (index := errors.argmax()), errors.item(index)
    a, b = _widen(a), _widen(b)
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
    errors = np.where(same, -1, np.where(np.isnan(errors), np.inf, errors))
    return same.size - np.count_nonzero(same), errors.argmax(), float(errors.max())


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

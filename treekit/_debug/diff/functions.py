"""`diff` and `assert_same`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

from treekit._core.errors import Fault, nearest, raise_faults
from treekit._core.paths import show_value
from treekit._debug.diff.comparer import Comparer
from treekit._debug.diff.differences import KINDS, Diff
from treekit._debug.diff.values import Tolerance
from treekit._debug.tree import take_apart


def diff(
    a: Any,
    b: Any,
    rtol: float = 0,
    atol: float = 0,
    ignore: str | Iterable[str] = (),
    *,
    registry: str = "auto",
) -> Diff:
    """Every difference between two trees: falsy if there is none, and a report when printed.

    >>> tk.diff({"w": np.ones(3), "step": 1}, {"w": np.array([1, 1.5, 1]), "step": 1, "lr": 0.1})
    2 differences, left vs right:
      lr: only on the right: 0.1
      w: values: 1 of 3 differ, largest error 0.5 at [1]: 1.0 vs 1.5

    Floats are the same if `|a - b| <= atol + rtol * |b|`, and NaN equals NaN. Integers, PRNG keys
    and static fields compare exactly. `ignore` lists kinds of `Difference` to leave out.
    """
    kinds = [ignore] if isinstance(ignore, str) else list(ignore)
    faults = [
        Fault(None, f"{name} is {show_value(value)}.", "Pass a number, 0 or more.")
        for name, value in (("rtol", rtol), ("atol", atol))
        if not _is_tolerance(value)
    ]
    faults += [
        Fault(
            None,
            f"{show_value(kind)} is no kind of difference.{nearest(str(kind), KINDS)}",
            f"ignore takes any of {', '.join(KINDS)}.",
        )
        for kind in kinds
        if kind not in KINDS
    ]
    raise_faults(faults)
    comparer = Comparer(Tolerance(float(rtol), float(atol)), frozenset(kinds))
    return Diff(comparer.run(take_apart(a, registry), take_apart(b, registry)))


def assert_same(
    a: Any,
    b: Any,
    rtol: float = 0,
    atol: float = 0,
    ignore: str | Iterable[str] = (),
    *,
    registry: str = "auto",
) -> None:
    """Raise an `AssertionError` unless `diff` finds nothing.

    >>> tk.assert_same([1.0, "relu"], [1.001, "gelu"], rtol=0.01)
    Traceback (most recent call last):
    AssertionError: 1 difference, left vs right:
      1: value 'relu' vs 'gelu'

    The error's message is the report, and its `diff` attribute has the differences as data.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if differences := diff(a, b, rtol, atol, ignore, registry=registry):
        error = AssertionError(str(differences))
        error.diff = differences  # type: ignore[attr-defined]
        raise error


def _is_tolerance(value: Any) -> bool:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return is_scalar and float(value) >= 0

"""`diff` and `assert_same`: how two trees differ."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

from treekit._core.errors import Fault, nearest, raise_faults
from treekit._core.paths import show_value
from treekit._core.selection import Selector
from treekit._debug.diff.comparer import Comparer, LeafFinder
from treekit._debug.diff.differences import KINDS, Diff, Difference
from treekit._debug.diff.leaves import LeafComparer, Skips
from treekit._debug.diff.values import Tolerance
from treekit._debug.tree import Tree

__all__ = ["Difference", "assert_same", "diff"]


def diff(
    a: object,
    b: object,
    rtol: float = 0,
    atol: float = 0,
    ignore: str | Iterable[str] = (),
    *,
    registry: str = "auto",
    skip: Selector | None = None,
) -> Diff:
    """Find every difference between two trees.

    >>> tk.diff({"w": np.ones(3), "step": 1}, {"w": np.array([1, 1.5, 1]), "step": 1, "lr": 0.1})
    2 differences, left vs right:
      lr: only on the right: 0.1
      w: values: 1 of 3 differ, largest error 0.5 at [1]: 1.0 vs 1.5

    The result is a sequence of `Difference`, so it is falsy if there is none. It prints as a
    report, with changes of structure first and like differences on one line.

    Floats are the same if `|a - b| <= atol + rtol * |b|`, and NaN equals NaN. Integers, PRNG keys
    and static fields compare exactly. `ignore` lists kinds of `Difference` to leave out, such as
    "dtype". `skip` has patterns of paths to leave out, such as `"**.rngs"`.
    """
    wrong = [(name, x) for name, x in (("rtol", rtol), ("atol", atol)) if not _is_tolerance(x)]
    remedy = "Pass a number, 0 or more."
    raise_faults([Fault(None, f"{name} is {show_value(x)}.", remedy) for name, x in wrong])
    kinds = kinds_to_ignore(ignore)
    tolerance = Tolerance(float(rtol), float(atol))
    skips = None
    if skip is not None:
        skips = Skips(skip, lambda: Tree.of(a, registry).nodes + Tree.of(b, registry).nodes)
    finder = LeafFinder(registry, skips)
    if not finder.run(a, b):
        comparer = Comparer(Tree.of(a, registry), Tree.of(b, registry), tolerance, kinds, skips)
        return Diff(comparer.run(), comparer.refused)
    leaves = LeafComparer(tolerance, kinds, skips)
    leaves.compare_all(finder.pairs)
    return Diff(leaves.found)


def assert_same(
    a: object,
    b: object,
    rtol: float = 0,
    atol: float = 0,
    ignore: str | Iterable[str] = (),
    *,
    registry: str = "auto",
    skip: Selector | None = None,
) -> None:
    """Raise an `AssertionError` unless `diff`, given the same arguments, finds nothing.

    >>> tk.assert_same([1.0, "relu"], [1.001, "gelu"], rtol=0.01)
    Traceback (most recent call last):
    AssertionError: 1 difference, left vs right:
      1: value 'relu' vs 'gelu'

    The error's message is the report, and its `diff` attribute has the differences as data.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if differences := diff(a, b, rtol, atol, ignore, registry=registry, skip=skip):
        error = AssertionError(str(differences))
        error.diff = differences  # type: ignore[attr-defined]
        raise error


def kinds_to_ignore(ignore: str | Iterable[str]) -> list[str]:
    kinds = (
        list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    )
    remedy = f"ignore takes any of {', '.join(KINDS)}. To leave out paths, use skip."
    unknown = [
        f"{show_value(x)} is no kind of difference.{nearest(str(x), KINDS)}"
        for x in kinds
        if x not in KINDS
    ]
    raise_faults([Fault(None, cause, remedy) for cause in unknown])
    return kinds


def _is_tolerance(value: float) -> bool:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return is_scalar and float(value) >= 0

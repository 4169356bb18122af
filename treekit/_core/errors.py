"""The one error that treekit raises for bad input, and the one warning of a loss."""

from __future__ import annotations

import difflib
import importlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from treekit._core.paths import Keys, Path, printable, show_path, show_value

MOST_HINTS = 5
"""How many faults of one call get a `nearest` name, which takes a look at every name."""


class Fault(NamedTuple):
    """One thing that is wrong. `path` is None where no node is to blame, as with a cut file."""

    path: Keys | None
    cause: str
    remedy: str


class LossNotice(Fault):
    """A loss that doesn't stop the call: it keeps its result, and warns."""

    __slots__ = ()


class TreeError(ValueError):
    """Bad input. The message has the path, the cause and the remedy of every fault.

    >>> try:
    ...     tk.get({"w": 1.0}, "b")
    ... except tk.TreeError as error:
    ...     print(error.path)  # where the first fault is
    b
    """

    __module__ = "treekit"  # the name that tracebacks and pickles use
    path: Path
    faults: tuple[Fault, ...]

    def __init__(self, message: str, path: Keys = (), faults: Iterable[Fault] = ()) -> None:
        super().__init__(message)
        self.path = Path(path)
        self.faults = tuple(faults) or (Fault(path or None, message, ""),)

    def __reduce__(self) -> tuple[Any, ...]:
        # As plain tuples, so that a pickle names no private class.
        state = vars(self) | {"faults": [tuple(fault) for fault in self.faults]}
        return type(self), self.args, state

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        vars(self).update(state or {})
        self.faults = tuple(Fault(*fault) for fault in self.faults)


class LossWarning(UserWarning):
    """A cast that you asked for lost more than rounding does, such as a timestamp's last digits.

    The message has the path, the cause and the remedy, and `path` is where the first loss is.
    To make every loss an error, call `warnings.simplefilter("error", tk.LossWarning)`.
    """

    __module__ = "treekit"
    path: Path

    def __init__(self, message: str, path: Keys = ()) -> None:
        super().__init__(message)
        self.path = Path(path)


def tree_error(path: Keys | None, cause: str, remedy: str) -> TreeError:
    return error_of([Fault(path, cause, remedy)])


def error_of(faults: Sequence[Fault]) -> TreeError:
    return TreeError(*_combine(faults, "faults"), faults)


def check_argument(name: str, value: object, wanted: Any, example: str) -> None:
    if not isinstance(value, wanted):
        raise tree_error(None, f"{name} is {show_value(value)}.", f"Pass {example}.")


def raise_faults(faults: Sequence[Fault]) -> None:
    """Raise all the errors among `faults` as one. If there are none, warn of the notices."""
    if not faults:
        return
    if errors := errors_among(faults):
        raise error_of(errors)
    warn(LossWarning(*_combine(faults, "losses", most=8)))


def errors_among(faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if not isinstance(fault, LossNotice)]


def _combine(faults: Sequence[Fault], noun: str, most: int | None = None) -> tuple[str, Keys]:
    by_remedy: dict[str, list[str]] = {}
    for path, cause, remedy in faults[:most]:
        where = "" if path is None else f"{show_path(path)}: "
        by_remedy.setdefault(remedy, []).append(where + printable(cause))
    shown = f", of which these are the first {most}" if most and len(faults) > most else ""
    lines = [f"{len(faults)} {noun}{shown}."] if len(faults) > 1 else []
    for remedy, causes in by_remedy.items():
        lines += [*causes, f"  {printable(remedy)}"]
    return "\n".join(lines), faults[0].path or ()


def name_clash(path: Keys, first: object, second: object, name: str) -> Fault:
    return Fault(
        path,
        f"{show_value(first, 200)} and {show_value(second, 200)} would both be named {name!r}.",
        "Rename one of them.",
    )


def with_article(noun: str) -> str:
    return f"{'an' if noun[:1] in 'aeioAEIO' else 'a'} {noun}"


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the closest of `names`; or nothing."""
    close = difflib.get_close_matches(name, list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class Suggester:
    """`nearest` for many faults, at a cost that doesn't grow with faults times names."""

    def __init__(self) -> None:
        self._comparisons_left = 20_000

    def closest(self, name: str, names: Iterable[str]) -> list[str]:
        """One of `names`, or none."""
        candidates = list(itertools.islice(names, self._comparisons_left))
        self._comparisons_left -= len(candidates)
        return difflib.get_close_matches(name, candidates, n=1)

    def __call__(self, name: str, names: Iterable[str]) -> str:
        return nearest(name, self.closest(name, names))


def warn(message: str | Warning) -> None:
    """Warn at the line that called treekit, however deep inside it this is."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    inside = len(list(itertools.takewhile("treekit".__eq__, packages)))
    warnings.warn(message, stacklevel=inside + 1)


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error

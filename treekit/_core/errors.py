"""The one error that treekit raises for bad input."""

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

from treekit._core.paths import Path, printable, show_path, show_value


class Fault(NamedTuple):
    """One thing that is wrong. `path` is None where no node is to blame, as with a cut file."""

    path: Iterable[Any] | None
    cause: str
    remedy: str


class TreeError(ValueError):
    """Bad input. The message has the path, the cause and the remedy of every fault.

    `path` is where the first fault is.
    """

    __module__ = "treekit"  # the name that tracebacks and pickles use
    path: Path

    def __init__(self, message: str, path: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.path = Path(path)


def tree_error(path: Iterable[Any] | None, cause: str, remedy: str) -> TreeError:
    return _combine([Fault(path, cause, remedy)])


def raise_faults(faults: Sequence[Fault]) -> None:
    """Raise all of `faults` as one error, if there are any."""
    if faults:
        raise _combine(faults)


def _combine(faults: Sequence[Fault]) -> TreeError:
    by_remedy: dict[str, list[str]] = {}
    for path, cause, remedy in faults:
        where = "" if path is None else f"{show_path(path)}: "
        by_remedy.setdefault(remedy, []).append(where + printable(cause))
    lines = [f"{len(faults)} faults."] if len(faults) > 1 else []
    for remedy, causes in by_remedy.items():
        lines += [*causes, f"  {printable(remedy)}"]
    return TreeError("\n".join(lines), faults[0].path or ())


def name_clash(path: Iterable[Any], first: Any, second: Any, name: str) -> Fault:
    return Fault(
        path,
        f"{show_value(first, 200)} and {show_value(second, 200)} would both be named {name!r}.",
        "Rename one of them.",
    )


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the closest of `names`; or nothing."""
    close = difflib.get_close_matches(name, list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def warn(message: str) -> None:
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

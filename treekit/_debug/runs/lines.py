"""Which line of the user's code wrote an equation, and how a line is shown."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Sequence

from treekit._core import jaxprs, libraries
from treekit._core.paths import printable


def own_lines(
    equations: Iterable[jaxprs.Equation], packages: Iterable[str] = libraries.FRAMEWORKS
) -> list[str]:
    """The lines of these equations outside JAX and its frameworks, as "file:number"."""
    return _outside((frame for each in equations for frame in jaxprs.frames(each)), packages)


def call_stack(equations: Sequence[jaxprs.Equation]) -> list[str]:
    """The lines of an equation and those around it. A stock layer, called alone, has its own."""
    return own_lines(equations) or own_lines(equations, ("jax", "jaxlib", "treekit"))


def raising_line(error: BaseException) -> list[str]:
    """The user's innermost line in an error's traceback, if there is one."""
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return _outside(frames, (*libraries.FRAMEWORKS, "torch"))[-1:]


def _outside(frames: Iterable[tuple[str, int]], packages: Iterable[str]) -> list[str]:
    modules = [sys.modules[name] for name in packages if name in sys.modules]
    folders = tuple(os.path.join(folder, "") for module in modules for folder in module.__path__)
    standard = os.path.dirname(os.__file__)
    return [
        f"{file}:{number}"
        for file, number in frames
        if not file.startswith((*folders, "<frozen")) and os.path.dirname(file) != standard
    ]


def show_line(line: str) -> str:
    file, _, number = line.rpartition(":")
    code = linecache.getline(file, int(number)).strip()
    return printable(f"  {os.path.basename(file)}:{number}   {code}".rstrip(), 160)


def show_number(number: float) -> str:
    digits, _, power = f"{number:.1e}".partition("e")
    return f"{float(digits):g}e{int(power)}" if 0 < number < 0.01 else f"{number:.2g}"


def show_iterations(iterations: Sequence[int]) -> str:
    return f" in iteration {' of '.join(map(str, reversed(iterations)))}" if iterations else ""

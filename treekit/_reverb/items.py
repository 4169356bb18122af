"""What one item of a table holds: a step, a fixed number of steps, or a varying number."""

from __future__ import annotations

from typing import Literal, NamedTuple

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._reverb.arguments import check_count

Length = int | Literal["episode"] | None


class Varying(NamedTuple):
    """An axis of steps whose size differs from item to item."""

    longest: int | None
    """None for whole episodes."""


Axes = tuple[int | Varying | None, ...]
"""The axes that an item adds to a step's shape. None is a size that another tool left open."""


def item_axes(length: Length, partial: bool) -> Axes:
    """What the arguments of `signature` and `Writer` mean."""
    if not isinstance(partial, bool):
        raise tree_error(None, f"partial is {show_value(partial)}.", "Pass True or False.")
    if isinstance(length, str) and length != "episode":
        remedy = 'Pass a number of steps, or "episode" for whole episodes.'
        raise tree_error(None, f"length is {show_value(length)}.", remedy)
    if length is None or isinstance(length, str):
        if partial:
            cause = f"partial=True is given with length={length!r}, so no item can be short."
            raise tree_error(None, cause, "Pass a number of steps as length=, or drop partial=.")
        return () if length is None else (Varying(None),)
    steps = check_count("length", length)
    return (Varying(steps) if partial else steps,)


def varying(axes: Axes) -> Varying | None:
    return axes[0] if axes and isinstance(axes[0], Varying) else None


def show_item(axes: Axes) -> str:
    if axis := varying(axes):
        return f"a sequence of up to {axis.longest}" if axis.longest else "a whole episode"
    return f"a sequence of {axes[0] or 'any length'}" if axes else "a single step"

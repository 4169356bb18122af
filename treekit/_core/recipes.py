"""Parses the einops recipes that rearrange axes, such as "b (h d) -> h b d"."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import show_value

ELLIPSIS = "..."
_SYNTAX = 'Write a recipe as in einops: "b o i d -> (b o) i d".'


class Axis(NamedTuple):
    """The names that one axis is made of. An axis of size 1 has none."""

    names: tuple[str, ...]
    bracketed: bool = False

    @property
    def is_ellipsis(self) -> bool:
        """Whether this is a bare `...`, which is any number of axes. `(...)` is one axis."""
        return self.names == (ELLIPSIS,) and not self.bracketed


class Recipe(NamedTuple):
    """The axes of the input and of the output. Both sides have the same names, once each."""

    text: str
    left: tuple[Axis, ...]
    right: tuple[Axis, ...]

    @property
    def names(self) -> list[str]:
        """Every name, in the input's order."""
        return _names(self.left)

    def inverse(self) -> Recipe:
        text = " -> ".join(side.strip() for side in reversed(self.text.split("->")))
        return Recipe(text, self.right, self.left)

    def spelled_out(self, ndim: int) -> Recipe:
        """The recipe for an input of `ndim` axes, with a name for each axis that `...` covers."""
        named = sum(not axis.is_ellipsis for axis in self.left)
        if named > ndim or (named < ndim and named == len(self.left)):
            raise refusal(
                self.text,
                f"takes {named} axes, but the array has {ndim}",
                "Name every axis, or stand in for some with '...'.",
            )
        unnamed = [f"{ELLIPSIS}{number}" for number in range(ndim - named)]

        def spell(axis: Axis) -> list[Axis]:
            names = [n for name in axis.names for n in (unnamed if name == ELLIPSIS else [name])]
            if axis.is_ellipsis:
                return [Axis((name,)) for name in names]
            return [axis._replace(names=tuple(names))]

        left, right = (
            tuple(each for axis in side for each in spell(axis)) for side in (self.left, self.right)
        )
        return Recipe(self.text, left, right)


def refusal(text: object, cause: str, remedy: str = _SYNTAX) -> TreeError:
    return tree_error(None, f"the recipe {show_value(text)} {cause}.", remedy)


def parse(text: str) -> Recipe:
    """A `TreeError` unless `text` is a recipe that neither reduces nor repeats values."""
    if not isinstance(text, str) or text.count("->") != 1:
        raise refusal(text, "needs exactly one '->'")
    return _parse(text)


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Recipe:
    left, right = (_axes(text, side) for side in text.split("->"))
    if any(axis.bracketed and ELLIPSIS in axis.names for axis in left):
        raise refusal(text, "has '...' inside parentheses on the left")
    before, after = _names(left), _names(right)
    if len(set(before)) < len(before) or len(set(after)) < len(after):
        raise refusal(text, "names an axis twice on one side")
    if unpaired := sorted(set(before) ^ set(after)):
        raise refusal(
            text,
            f"has {', '.join(unpaired)} on one side only, so it would reduce or repeat values",
            "A recipe only rearranges axes. Give both sides the same names.",
        )
    return Recipe(text, left, right)


def _axes(text: str, side: str) -> tuple[Axis, ...]:
    axes = []
    for group, alone in re.findall(r"(\([^()]*\))|([^\s()]+|\S)", side.replace("…", ELLIPSIS)):
        names = tuple(name for name in (group[1:-1] or alone).split() if name != "1")
        for name in names:
            if name != ELLIPSIS and not name.isidentifier():
                raise refusal(text, f"has {show_value(name)} where an axis's name should be")
        axes.append(Axis(names, bracketed=bool(group)))
    return tuple(axes)


def _names(axes: tuple[Axis, ...]) -> list[str]:
    return [name for axis in axes for name in axis.names]

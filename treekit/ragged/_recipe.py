"""Parses the einops recipes that only regroup axes."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from treekit._core.errors import TreeError, tree_error
from treekit._core.paths import show_value

Groups = tuple[tuple[str, ...], ...]
_SYNTAX = 'Write a recipe as in einops: "b o i d -> (b o) i d".'


class Recipe(NamedTuple):
    """The names in each axis of the input and of the output. An axis of size 1 has none."""

    left: Groups
    right: Groups

    @property
    def names(self) -> list[str]:
        return [name for group in self.left for name in group]


@functools.lru_cache(maxsize=256)
def parse(recipe: str, ndim: int) -> Recipe:
    """`recipe` for an input of `ndim` axes, with `...` spelled out."""

    def refuse(cause: str, remedy: str = _SYNTAX) -> TreeError:
        return tree_error(None, f"the recipe {show_value(recipe)} {cause}.", remedy)

    def read(side: str) -> list[str | list[str]]:
        axes: list[str | list[str]] = []
        for group, name in re.findall(r"(\([^()]*\))|([^\s()]+|\S)", side.replace("…", "...")):
            names = [each for each in (group[1:-1] or name).split() if each != "1"]
            for each in names:
                if each != "..." and not each.isidentifier():
                    raise refuse(f"has {show_value(each)} where an axis's name should be")
            axes.append(name if name == "..." else names)
        return axes

    def spell_out(axes: list[str | list[str]], unnamed: list[str]) -> Groups:
        groups: list[tuple[str, ...]] = []
        for axis in axes:
            if axis == "...":
                groups += [(name,) for name in unnamed]
            else:
                groups.append(
                    tuple(n for name in axis for n in (unnamed if name == "..." else [name]))
                )
        return tuple(groups)

    if recipe.count("->") != 1:
        raise refuse("needs exactly one '->'")
    left, right = map(read, recipe.split("->"))
    if any(axis != "..." and "..." in axis for axis in left):
        raise refuse("has '...' inside parentheses on the left")
    before, after = (
        [name for group in spell_out(side, ["..."]) for name in group] for side in (left, right)
    )
    if len(set(before)) < len(before) or len(set(after)) < len(after):
        raise refuse("names an axis twice on one side")
    if unpaired := sorted(set(before) ^ set(after)):
        raise refuse(
            f"has {', '.join(unpaired)} on one side only, so it would reduce or repeat values",
            "repack only regroups axes. Reduce with a method, and repeat by broadcasting.",
        )
    if before != after:
        first, second = next(pair for pair in zip(before, after) if pair[0] != pair[1])
        raise refuse(
            f"puts {second} before {first}, so it would have to move values",
            "Keep the order. Transpose an element's axes with r.map, others after to_padded.",
        )
    named = len(left) - left.count("...")
    if named > ndim or (named < ndim and "..." not in left):
        raise refuse(
            f"takes {named} axes, but the array has {ndim}",
            "Name every axis, the ragged ones too, or stand in for some with '...'.",
        )
    unnamed = [f"...{number}" for number in range(ndim - named)]
    return Recipe(spell_out(left, unnamed), spell_out(right, unnamed))

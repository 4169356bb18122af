"""A move: what one rule does to one tensor, or to the tensors that it gathers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treekit.checkpoint.inference.layouts import Layout, pattern
from treekit.checkpoint.rules.keys import Settings
from treekit.checkpoint.rules.templates import Template

Bindings = tuple[tuple[str, str], ...]
INDICES = "nefg"  # The placeholders of stacked axes. That of fused parts is `s`.
_NUMBERS = re.compile(r"(\{[^{}]*\})|([0-9]+)")


class Steps(NamedTuple):
    """A rule's keys, in a form that can be hashed. What cuts the source joins the target."""

    rearrange: str = ""
    axes: tuple[tuple[str, int], ...] = ()
    take: str = ""
    parts: tuple[tuple[str, int], ...] = ()  # Their sizes are 0 if they make an axis of their own.
    joins_parts: bool = False
    stacked: tuple[int, ...] = ()  # The axes of a stack,
    lengths: tuple[int, ...] = ()  # and their lengths.
    joins_layers: bool = False

    def laid_out(self, layout: Layout) -> Steps:
        rearrange, axes, take = pattern(layout)
        return self._replace(rearrange=rearrange, axes=axes, take=take)

    @property
    def indices(self) -> str:
        return INDICES[: len(self.stacked)]

    def settings(self) -> Settings:
        found: dict[str, object] = {
            "rearrange": self.rearrange,
            "axes": dict(self.axes),
            "take": self.take,
        }
        if parts := dict(self.parts):
            spec = {"s": parts if all(parts.values()) else list(parts)}
            found["concat" if self.joins_parts else "split"] = spec
        if self.stacked:
            is_one = len(self.stacked) == 1
            key = "stack" if self.joins_layers else "unstack"
            found[key] = self.indices if is_one else list(self.indices)
            if self.stacked != tuple(range(len(self.stacked))):
                found["axis"] = self.stacked[0] if is_one else self.stacked
        return {key: value for key, value in found.items() if value}


class Move(NamedTuple):
    """Its texts have placeholders only for what the steps gather or scatter."""

    source: str
    targets: tuple[str, ...]  # A drop has none.
    steps: Steps
    names: tuple[tuple[str, Bindings], ...]  # What it takes, and one value for each placeholder.

    @property
    def results(self) -> list[str]:
        """The names that it makes."""
        if not (self.targets and "{" in self.targets[0]):
            return list(self.targets)
        template = Template(self.targets[0], {})
        return [template.fill(dict(values)) for values in bindings(self.steps)]


def rename(source: str, *targets: str) -> Move:
    return Move(source, targets, Steps(), ((source, ()),))


def bindings(steps: Steps, gathered: bool = False) -> list[Bindings]:
    """Every value of the placeholders that the steps scatter, or that they gather."""
    values = []
    if steps.joins_layers == gathered:
        values += [[(name, str(k)) for k in range(n)] for name, n in zip(INDICES, steps.lengths)]
    if steps.parts and steps.joins_parts == gathered:
        values.append([("s", part) for part, _ in steps.parts])
    return list(itertools.product(*values))


def split_numbers(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The numbers in a text that aren't in a placeholder, and what is around them."""
    around, numbers, start = [], [], 0
    for found in _NUMBERS.finditer(text):
        if found[2] and (found[2] == "0" or found[2][0] != "0") and len(found[2]) < 16:
            around.append(text[start : found.start()])
            numbers.append(found[2])
            start = found.end()
    return (*around, text[start:]), tuple(numbers)


def slot(name: str, scale: int, offset: int) -> str:
    return (
        "{" + (f"{scale}*" if scale != 1 else "") + name + (f"{offset:+}" if offset else "") + "}"
    )


def joined(around: Sequence[str], slots: Iterable[str]) -> str:
    return "".join(text + each for text, each in zip(around, [*slots, ""]))

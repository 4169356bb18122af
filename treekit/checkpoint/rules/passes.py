"""One pass of rules over a checkpoint, and how messages refer to its rules."""

from __future__ import annotations

from typing import NamedTuple

from treekit._core.paths import show_value
from treekit.checkpoint.rules.rule import Rule


class Pass(NamedTuple):
    rules: tuple[Rule, ...]
    strict: bool = False


def pass_prefix(number: int, count: int) -> str:
    """What goes before "rule 2" in a message about pass `number` of `count`."""
    return f"pass {number}, " if count > 1 else ""


def label(prefix: str, number: int, source: object) -> str:
    return f"{prefix}rule {number}" + ("" if source is None else f" ({show_value(source, 200)})")

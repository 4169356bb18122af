"""What `infer` returns, and its form as a rule file."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from treekit._core.numbered import fold_names
from treekit._core.paths import printable
from treekit.checkpoint.rules.rules import Rules

_MAX_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Doubt:
    """Something about a port that the evidence doesn't settle.

    Attributes:
        names: The target's tensors that may be wrong. It can be empty, where the doubt is about
            tensors that the rules drop.
        question: What is unsure, in a sentence or two.
        options: Possible answers. The rules follow the first.
    """

    names: list[str]
    question: str
    options: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Port:
    """The result of `infer`. Printed, it is a rule file with everything else as comments.

    Attributes:
        rules: The rules for `load` or `convert`.
        doubts: What is unsure. Every tensor that is only a guess is named by one of these.
        missing: The target's names that nothing in the source fills.
        unused: The source's names that the rules drop.
        score: The score of these rules, if `infer` was given a way to score them.
    """

    rules: Rules
    doubts: list[Doubt]
    missing: list[str]
    unused: list[str]
    score: float | None = None

    def __repr__(self) -> str:
        counts = f"doubts: {len(self.doubts)}, missing: {len(self.missing)}"
        return f"<Port with rules: {len(self.rules)}, {counts}, unused: {len(self.unused)}>"

    def __str__(self) -> str:
        comments = ["\n".join(f"# {printable(x)}".rstrip() for x in part) for part in self._notes()]
        return "\n\n".join([*comments, self.rules.to_toml().rstrip()])

    def _notes(self) -> Iterator[list[str]]:
        if self.score is not None:
            yield [f"Score: {self.score:.3g}"]
        for doubt in self.doubts:
            options = [f"{'or' if k else 'taken'}: {text}" for k, text in enumerate(doubt.options)]
            lines = _some(_folded(doubt.names), 2 * _MAX_SHOWN) + _some(options, _MAX_SHOWN)
            question = textwrap.wrap(f"Doubt: {doubt.question}", 98, break_long_words=False)
            yield question + _indented(lines)
        if self.missing:
            yield ["Missing from the source:", *_indented(_folded(self.missing))]
        if self.unused:
            yield ["Unused:", *_indented(_folded(self.unused))]


def _folded(names: Sequence[str]) -> list[str]:
    return [fold.label for fold in fold_names(list(names))]


def _some(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most} more"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]

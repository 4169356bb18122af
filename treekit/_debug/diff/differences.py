"""What `diff` returns, and its report: structure first, and like differences on one line."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, get_args, overload

from treekit._core.nodes.statics import same_static
from treekit._core.numbered import fold_ordered, reading_order
from treekit._core.paths import Path, printable, show_path
from treekit._debug.wording import show_count

DifferenceKind = Literal[
    "only_left", "only_right", "type", "static", "shape", "dtype", "weak_type", "sharding", "value"
]
KINDS: tuple[str, ...] = get_args(DifferenceKind)
_ONE_SIDED = ("only_left", "only_right")
_WHOLESALE = ("dtype", "weak_type", "sharding")  # these tend to change for a whole model at once
_STAGES = ((*_ONE_SIDED, "type", "static"), ("shape",), _WHOLESALE, ("value",))
_SHORTEST_RUN = 3
_FEW_NAMES = 4  # up to this many unrelated names are easier to read on lines of their own
_FEW_VALUES = 20  # up to this many errors are each shown, so that their growth can be seen
_LONGEST_LABEL = 120


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference:
    """One way in which two trees differ, at one path.

    >>> shape, value = tk.diff({"w": np.ones(2), "x": 1.0}, {"w": np.ones(3), "x": 1.5})
    >>> shape.path, shape.kind, shape.left, shape.right
    (Path(('w',)), 'shape', (2,), (3,))
    >>> value.kind, value.error
    ('value', 0.5)
    """

    __module__ = "treekit"
    path: Path
    """Where the trees differ."""
    kind: DifferenceKind
    """What differs: "only_left", "only_right", "type", "static", "shape", "dtype", "weak_type",
    "sharding" or "value"."""
    left: Any
    """The left tree's side of it: a shape for "shape", a class for "type", the leaf for "value".
    For "only_left" it is the subtree, and for "only_right" it is None."""
    right: Any
    """The right tree's side of it, like `left`."""
    _words: str = ""
    error: float | None = None
    """For a "value" difference between numbers, the largest absolute error of the elements that
    differ. It is infinite if one side has a NaN where the other has none. Otherwise it is None."""

    def __str__(self) -> str:
        return f"{show_path(self.path)}: {self._words or self.kind}"

    def __repr__(self) -> str:
        return f"Difference({self})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Difference) and same_static(
            (self.path, self.kind, self.left, self.right),
            (other.path, other.kind, other.left, other.right),
        )

    def __hash__(self) -> int:
        return hash((self.path, self.kind))


class Diff(Sequence[Difference]):
    """What `diff` returns: a sequence of `Difference` that prints as a report."""

    _refused: tuple[Difference, ...] = ()  # older pickles have none

    def __init__(self, found: Sequence[Difference], refused: Sequence[Difference] = ()) -> None:
        """`refused` is static data that is alike on both sides, but which JAX tells apart."""
        self._differences, self._refused = tuple(found), tuple(refused)

    def __len__(self) -> int:
        return len(self._differences)

    @overload
    def __getitem__(self, index: int) -> Difference: ...
    @overload
    def __getitem__(self, index: slice) -> Diff: ...
    def __getitem__(self, index: int | slice) -> Difference | Diff:
        if isinstance(index, slice):
            return Diff(self._differences[index])
        return self._differences[index]

    def __iter__(self) -> Iterator[Difference]:
        return iter(self._differences)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Diff, list, tuple)) and self._differences == tuple(other)

    def __repr__(self) -> str:
        sections = []
        if self:
            heading = f"{show_count(len(self), 'difference')}, left vs right:"
            sections.append([heading, *report_lines(self._differences)])
        if self._refused:
            heading = "JAX will also" if self else "No differences, but JAX will"
            heading += " refuse the pair, because it compares static data with ==:"
            sections.append([heading, *report_lines(self._refused)])
        return "\n".join("\n  ".join(lines) for lines in sections) or "No differences."


def report_lines(differences: Sequence[Difference]) -> list[str]:
    lines: list[str] = []
    for kinds in _STAGES:
        stage = [difference for difference in differences if difference.kind in kinds]
        if not stage:
            continue
        names = [show_path(difference.path) for difference in stage]
        order = reading_order(names)
        stage, names = [stage[i] for i in order], [names[i] for i in order]
        groups: dict[Hashable, list[int]] = {}
        for index, difference in enumerate(stage):
            groups.setdefault(_likeness(difference, len(stage)), []).append(index)
        placed = [
            (group[position], line)
            for group in groups.values()
            for position, line in _fold([stage[i] for i in group], [names[i] for i in group])
        ]
        lines += [line for _, line in sorted(placed)]
    return lines


def _likeness(difference: Difference, count: int) -> Hashable:
    """Differences may share a line if this is the same."""
    kind, path, words = difference.kind, difference.path, difference._words
    if kind in _ONE_SIDED and path and type(path[-1]) is int and not words.endswith("?)"):
        return kind  # the end of a longer list, whatever its items are
    if difference.error is not None and count > _FEW_VALUES:
        return kind, difference.error == math.inf  # a NaN must not hide among small errors
    return kind, words


def _fold(group: list[Difference], names: list[str]) -> Iterator[tuple[int, str]]:
    """The lines for like differences, each with the position of its first."""
    if len(group) > _FEW_NAMES and all(x._words == group[0]._words for x in group):
        folds = fold_ordered(names, only_numbers=False)
        label = ", ".join(fold.label for fold in folds)
        if len(label) > _LONGEST_LABEL and group[0].kind in _WHOLESALE:
            short = [fold for fold in folds if len(fold.label) <= _LONGEST_LABEL]
            most = max(short or fold_ordered(names), key=lambda fold: len(fold.indices))
            rest = len(group) - len(most.indices)
            label = printable(most.label, _LONGEST_LABEL) + f" and {rest:,} more" * bool(rest)
        if len(label) <= _LONGEST_LABEL or group[0].kind in _WHOLESALE:
            yield 0, f"{label}: {_summary(group)}"
            return
    for label, indices in fold_ordered(names):
        if len(indices) < _SHORTEST_RUN:
            yield from ((i, f"{names[i]}: {group[i]._words or group[i].kind}") for i in indices)
        else:
            yield min(indices), f"{printable(label, 300)}: {_summary([group[i] for i in indices])}"


def _summary(run: list[Difference]) -> str:
    words = run[0]._words or run[0].kind
    are_alike = all(difference._words == run[0]._words for difference in run)
    if run[0].kind in _ONE_SIDED:
        side, _, what = words.partition(": ")
        return f"{side}: {len(run):,} × {what}" if are_alike else f"{side}: {len(run):,} items"
    if are_alike:
        return f"{words} ({len(run):,} times)"
    worst = max(run, key=lambda difference: difference.error or 0)
    details = worst._words.removeprefix("values: ").removeprefix("value ")
    return f"values differ in {len(run):,} leaves, most in {show_path(worst.path)}: {details}"

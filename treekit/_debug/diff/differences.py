"""`Difference`, and the report that lists them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

from treekit._core.nodes.statics import same_static
from treekit._core.paths import Path
from treekit._debug.wording import show_count, show_name

DifferenceKind = Literal[
    "only_left", "only_right", "type", "static", "shape", "dtype", "weak_type", "sharding", "value"
]
KINDS: tuple[str, ...] = get_args(DifferenceKind)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference:
    """One way in which two trees differ, at one path.

    >>> (difference,) = tk.diff({"w": np.ones(2)}, {"w": np.ones(3)})
    >>> difference.path, difference.kind, difference.left, difference.right
    (Path(('w',)), 'shape', (2,), (3,))

    `left` and `right` are the things that `kind` names: two shapes, two classes, two leaves for
    "value". For "only_left" and "only_right" they are the subtree and None.
    """

    path: Path
    kind: DifferenceKind
    left: Any
    right: Any
    _words: str = ""

    def __str__(self) -> str:
        return f"{show_name(self.path)}: {self._words or self.kind}"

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

    def __init__(self, differences: Sequence[Difference]) -> None:
        self._differences = tuple(differences)

    def __len__(self) -> int:
        return len(self._differences)

    def __getitem__(self, index: Any) -> Any:
        found = self._differences[index]
        return Diff(found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[Difference]:
        return iter(self._differences)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Diff, list, tuple)) and self._differences == tuple(other)

    def __repr__(self) -> str:
        if not self:
            return "No differences."
        heading = f"{show_count(len(self), 'difference')}, left vs right:"
        return "\n  ".join([heading, *report_lines(self._differences)])


def report_lines(differences: Sequence[Difference]) -> list[str]:
    """A line for each difference, but one for a stretch of a list that only one side has."""
    runs: list[list[Difference]] = []
    for difference in differences:
        if runs and _follows(runs[-1][-1], difference):
            runs[-1].append(difference)
        else:
            runs.append([difference])
    lines: list[str] = []
    for run in runs:
        if len(run) < 3:
            lines += map(str, run)
            continue
        where, _, what = run[0]._words.partition(": ")
        alike = all(difference._words == run[0]._words for difference in run)
        items = f"{len(run):,} × {what}" if alike else f"{len(run):,} items"
        lines.append(f"{show_name(run[0].path)} … {run[-1].path[-1]}: {where}: {items}")
    return lines


def _follows(before: Difference, after: Difference) -> bool:
    return (
        before.kind == after.kind
        and after.kind in ("only_left", "only_right")
        and type(before.path[-1]) is type(after.path[-1]) is int
        and before.path[-1] + 1 == after.path[-1]
        and same_static(before.path[:-1], after.path[:-1])
    )

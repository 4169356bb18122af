"""`Difference`, and the sequence of them that `diff` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, overload

from treekit._core.nodes.statics import same_static
from treekit._core.paths import Path, show_path
from treekit._debug.diff.report import report_lines
from treekit._debug.wording import show_count

DifferenceKind = Literal[
    "only_left", "only_right", "type", "static", "shape", "dtype", "weak_type", "sharding", "value"
]
KINDS: tuple[str, ...] = get_args(DifferenceKind)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference:
    """One way in which two trees differ, at one path.

    >>> shape, value = tk.diff({"w": np.ones(2), "x": 1.0}, {"w": np.ones(3), "x": 1.5})
    >>> shape.path, shape.kind, shape.left, shape.right
    (Path(('w',)), 'shape', (2,), (3,))
    >>> value.kind, value.error
    ('value', 0.5)
    """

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

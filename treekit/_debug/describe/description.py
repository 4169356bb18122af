"""`describe`, and its rows as text for a terminal."""

from __future__ import annotations

import numbers
import os
import shutil
import sys
from collections.abc import Iterator, Sequence

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._debug.describe.notebook import render_html
from treekit._debug.describe.outline import Phrase, Row, outline
from treekit._debug.describe.profiles import Profiler
from treekit._debug.tree import Tree
from treekit._debug.wording import show_bytes, show_count

_WIDTH = 80
_COLUMNS = 16  # the two totals on the right
_DEEPEST = 10  # levels of guides; deeper ones are counted instead
_STYLES = {"key": "1", "class": "34", "leaf": "32", "note": "2", "stats": "36", "alarm": "1;31"}


class Description:
    """What `describe` returns. It holds text only, and none of the tree.

    `str` is in colour, and as wide as the window, if standard output is a terminal. `repr` is
    always plain, in 80 columns. A notebook shows it as HTML.
    """

    def __init__(self, rows: Sequence[Row], footer: str) -> None:
        self._rows, self._footer = rows, footer

    def __str__(self) -> str:
        if not (hasattr(sys.stdout, "isatty") and sys.stdout.isatty()):
            return repr(self)
        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = max(shutil.get_terminal_size().columns, 60)
        return _render_text(self._rows, self._footer, width, colour)

    def __repr__(self) -> str:
        return _render_text(self._rows, self._footer, _WIDTH, colour=False)

    def _repr_html_(self) -> str:
        return render_html(self._rows, self._footer)


def describe(
    tree: object, depth: int | None = None, stats: bool = False, *, registry: str = "auto"
) -> Description:
    """A picture of `tree`, to print or to show in a notebook.

    >>> layer = {"w": jnp.zeros((64, 64)), "b": jnp.zeros(64)}
    >>> print(tk.describe({"layers": [layer] * 48, "step": 0}))
    dict                                  200K   799 kB
    ├─ layers.0 … 47: list of 48 × dict   200K   799 kB
    │  ├─ b: float32[64]                    64    256 B
    │  └─ w: float32[64,64]               4.1K  16.4 kB
    └─ step: int 0
    96 arrays, 199,680 elements, 799 kB, on cpu:0

    Layers that are alike share a row. `depth` is the number of levels to show below the root.
    `stats` adds each array's range, mean and norm, counts its NaNs and infinities, and says where
    the first NaN is. Without `stats` no array is read, so tracers and `jax.eval_shape` work too.
    """
    if depth is not None and (not isinstance(depth, numbers.Integral) or depth < 0):
        remedy = "Pass a number of levels, 0 or more, or None for all of them."
        raise tree_error(None, f"depth is {show_value(depth)}.", remedy)
    profiler = Profiler(Tree.of(tree, registry), bool(stats))
    root = profiler.run()
    totals = []
    if root.arrays:
        counts = show_count(root.arrays, "array"), show_count(root.size, "element")
        totals = [*counts, show_bytes(root.nbytes)]
    # One device for the whole tree is said once. Anything else is said of each array.
    places = list(profiler.places)
    on_one_device = len(places) == 1 and " " not in places[0]
    if on_one_device:
        totals.append(f"on {places[0]}")
    return Description(outline(root, depth, not on_one_device), ", ".join(totals))


def _render_text(rows: Sequence[Row], footer: str, width: int, colour: bool) -> str:
    has_totals = any(row.size for row in rows)
    room = width - _COLUMNS * has_totals
    lines: list[tuple[list[Phrase], int, Row | None]] = []
    guides: list[str] = []
    for row in rows:
        del guides[max(row.depth - 1, 0) :]
        indent = "".join(guides[-_DEEPEST:])
        if len(guides) > _DEEPEST:
            indent = f"{f'+{len(guides) - _DEEPEST + 2}':<6}{indent[6:]}"
        branch = ""
        if row.depth:
            branch = "└─ " if row.is_last else "├─ "
            guides.append("   " if row.is_last else "│  ")
        hanging = indent + "".join(guides[-1:]) + ("│  " if row.has_children else "  ")
        wrapped = _wrap(row, indent + branch, hanging, room, width)
        lines += [(*line, None if i else row) for i, line in enumerate(wrapped)]
    edge = max((used for _, used, row in lines if row and row.size), default=0)
    texts = []
    for spans, used, owner in lines:
        if owner is not None and owner.size:
            totals = f"{owner.size:>7}{owner.nbytes:>9}"
            spans += [Phrase(" " * (edge - used), "plain"), Phrase(totals, "note")]
        texts.append("".join(map(_paint, spans) if colour else [span.text for span in spans]))
    if footer:
        texts.append(_paint(Phrase(footer, "note")) if colour else footer)
    return "\n".join(texts)


def _wrap(
    row: Row, guide: str, hanging: str, room: int, width: int
) -> Iterator[tuple[list[Phrase], int]]:
    """A row's lines, each with its width. Only the first must leave room for the totals."""
    limit = room if row.size else width
    spans, used, gap = [Phrase(guide, "note")], len(guide), ""
    if row.label:
        label = _cut(row.label, limit - used - 1)
        spans += [Phrase(label, "key"), Phrase(":", "plain")]
        used, gap = used + _cells(label) + 1, " "
    for span in (row.title, *row.notes):
        if gap and used + len(gap) + _cells(span.text) > limit:
            yield spans, used
            spans, used, gap, limit = [Phrase(hanging, "note")], len(hanging), "", width
        text = _cut(span.text, limit - used - len(gap))
        spans += [Phrase(gap, "plain"), Phrase(text, span.role)]
        used, gap = used + len(gap) + _cells(text), " "
    yield spans, used


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _cut(text: str, cells: int) -> str:
    if _cells(text) <= cells:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(cells - 1, 1)) + "…"


def _paint(span: Phrase) -> str:
    style = _STYLES.get(span.role)
    return f"\x1b[{style}m{span.text}\x1b[0m" if style and span.text.strip() else span.text

"""`describe`, and its rows as text for a terminal or as folding HTML, with no script."""

from __future__ import annotations

import collections
import html
import itertools
import numbers
import os
import shutil
import sys
from collections.abc import Sequence

from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit._debug.describe.outline import Phrase, Row, outline
from treekit._debug.describe.profiles import Profiler
from treekit._debug.wording import show_bytes, show_count

_WIDTH = 80
_COLUMNS = 16  # the two totals on the right
_DEEPEST = 10  # levels of guides; deeper ones are counted instead
_STYLES = {"key": "1", "class": "34", "leaf": "32", "note": "2", "stats": "36", "alarm": "1;31"}
_OPEN_ROWS = 60

# Every colour is mixed with the page's own text colour, so it suits any theme without asking which.
_CSS = """<style>
.treekit{font:13px/1.55 ui-monospace,Menlo,Consolas,monospace;max-width:62em;text-align:left}
.treekit details{margin:0}
.treekit details>:not(summary){margin-left:.5ch;padding-left:1.5ch;border-left:1px solid #8885}
.treekit summary{display:block;cursor:pointer;list-style:none}
.treekit summary::-webkit-details-marker{display:none}
.treekit .tk-row{display:flex}
.treekit .tk-row:hover{background:#8882}
.treekit .tk-row::before{content:"";flex:0 0 2ch}
.treekit summary>.tk-row::before{content:"\\25B8"}
.treekit details[open]>summary>.tk-row::before{content:"\\25BE"}
.treekit .tk-text{flex:1;min-width:0;overflow-wrap:anywhere;padding-left:2ch;text-indent:-2ch}
.treekit .tk-total{flex:0 0 9ch;text-align:right}
.treekit .tk-key{font-weight:600}
.treekit .tk-class{color:color-mix(in srgb,#2f7bf0 65%,currentColor)}
.treekit .tk-leaf{color:color-mix(in srgb,#149a4c 65%,currentColor)}
.treekit .tk-stats{color:color-mix(in srgb,#a05ce6 65%,currentColor)}
.treekit .tk-alarm{color:color-mix(in srgb,#f0362c 72%,currentColor);font-weight:600}
.treekit .tk-note,.treekit .tk-total{color:color-mix(in srgb,#808080 62%,currentColor)}
</style>"""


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
        return _render_html(self._rows, self._footer)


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
    profiler = Profiler(tree, registry, bool(stats))
    root = profiler.run()
    totals = []
    if root.arrays:
        counts = show_count(root.arrays, "array"), show_count(root.size, "element")
        totals = [*counts, show_bytes(root.nbytes)]
    # One device for the whole tree is said once. Anything else is said of each array.
    places = list(filter(None, profiler.places))
    on_one_device = len(places) == 1 and " " not in places[0]
    if on_one_device:
        totals.append(f"on {places[0]}")
    return Description(outline(root, depth, not on_one_device), ", ".join(totals))


def _render_text(rows: Sequence[Row], footer: str, width: int, colour: bool) -> str:
    paint = _paint if colour else lambda text, role: text
    lines: list[tuple[str, int, str]] = []  # each one's text, its width, and its totals
    guides: list[str] = []
    for row in rows:
        del guides[max(row.depth - 1, 0) :]
        indent = "".join(guides[-_DEEPEST:])
        if len(guides) > _DEEPEST:
            indent = f"{f'+{len(guides) - _DEEPEST + 2}':<6}{indent[6:]}"
        guide = indent
        if row.depth:
            guide += "└─ " if row.is_last else "├─ "
            guides.append("   " if row.is_last else "│  ")
        # Only a row's first line must leave room for the totals.
        totals = f"{row.size:>7}{row.nbytes:>9}" if row.size else ""
        limit = width - _COLUMNS * bool(totals)
        line, used, gap = paint(guide, "note"), len(guide), ""
        if row.label:
            label, cells = _cut(row.label, limit - used - 1)
            line, used, gap = f"{line}{paint(label, 'key')}:", used + cells + 1, " "
        for text, role in (row.title, *row.notes):
            shown, cells = _cut(text, limit - used - len(gap))
            if gap and shown is not text:
                lines.append((line, used, totals))
                guide = indent + "".join(guides[-1:]) + ("│  " if row.has_children else "  ")
                line, used, gap, totals, limit = paint(guide, "note"), len(guide), "", "", width
                shown, cells = _cut(text, limit - used)
            line, used, gap = line + gap + paint(shown, role), used + len(gap) + cells, " "
        lines.append((line, used, totals))
    edge = max((used for _, used, totals in lines if totals), default=0)
    texts = [
        line + " " * (edge - used) + paint(totals, "note") if totals else line
        for line, used, totals in lines
    ]
    return "\n".join([*texts, paint(footer, "note")] if footer else texts)


def _cut(text: str, most: int) -> tuple[str, int]:
    """`text`, or as much of it as fits in `most` of a terminal's cells; and the cells it takes."""
    if len(text) <= most and text.isascii():
        return text, len(text)
    from rich.cells import cell_len, set_cell_size

    if cell_len(text) > most:
        text = set_cell_size(text, max(most - 1, 1)) + "…"
    return text, cell_len(text)


def _paint(text: str, role: str) -> str:
    return f"\x1b[{_STYLES[role]}m{text}\x1b[0m" if role in _STYLES and text.strip() else text


def _render_html(rows: Sequence[Row], footer: str) -> str:
    open_depth = _open_depth(rows)
    # The last two classes keep MathJax from reading a "$" in a key.
    pieces = [_CSS, '<div class="treekit tex2jax_ignore mathjax_ignore">']
    unclosed = 0
    for row in rows:
        pieces.append("</details>" * (unclosed - row.depth))
        unclosed = row.depth + row.has_children
        if row.has_children:
            tag = "<details open>" if row.depth < open_depth else "<details>"
            pieces.append(f"{tag}<summary>{_row(row)}</summary>")
        else:
            pieces.append(f"<div>{_row(row)}</div>")
    pieces.append(f"{'</details>' * unclosed}<div>{_span(Phrase(footer, 'note'))}</div></div>")
    # As ASCII, it reads the same in a file that declares no encoding.
    return "".join(pieces).encode("ascii", "xmlcharrefreplace").decode()


def _open_depth(rows: Sequence[Row]) -> int:
    """The deepest level to show at first: as many levels as fit a screen, and at least one."""
    totals = itertools.accumulate(collections.Counter(row.depth for row in rows).values())
    return max(sum(total <= _OPEN_ROWS for total in totals) - 1, 1)


def _row(row: Row) -> str:
    label = f"{_span(Phrase(row.label, 'key'))}: " if row.label else ""
    text = " ".join(map(_span, (row.title, *row.notes)))
    totals = " ".join(f'<span class="tk-total">{total}</span>' for total in (row.size, row.nbytes))
    return f'<span class="tk-row"><span class="tk-text">{label}{text}</span> {totals}</span>'


def _span(span: Phrase) -> str:
    return f'<span class="tk-{span.role}">{html.escape(span.text)}</span>'

"""A description as folding HTML, with no script and nothing to fetch."""

from __future__ import annotations

import collections
import html
from collections.abc import Sequence

from treekit._debug.describe.outline import Phrase, Row

_OPEN_ROWS = 60

# Every colour is mixed with the page's own text colour, so it suits any theme without asking which.
_STYLE = """<style>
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


def render_html(rows: Sequence[Row], footer: str) -> str:
    open_depth = _open_depth(rows)
    # The last two classes keep MathJax from reading a "$" in a key.
    pieces = [_STYLE, '<div class="treekit tex2jax_ignore mathjax_ignore">']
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
    counts = collections.Counter(row.depth for row in rows)
    depth, shown = 1, counts[0] + counts[1]
    while counts[depth + 1] and shown + counts[depth + 1] <= _OPEN_ROWS:
        depth += 1
        shown += counts[depth]
    return depth


def _row(row: Row) -> str:
    label = f"{_span(Phrase(row.label, 'key'))}: " if row.label else ""
    text = " ".join(map(_span, (row.title, *row.notes)))
    totals = " ".join(f'<span class="tk-total">{total}</span>' for total in (row.size, row.nbytes))
    return f'<span class="tk-row"><span class="tk-text">{label}{text}</span> {totals}</span>'


def _span(span: Phrase) -> str:
    return f'<span class="tk-{span.role}">{html.escape(span.text)}</span>'

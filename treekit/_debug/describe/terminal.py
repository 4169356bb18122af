"""A description as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treekit._debug.describe.outline import Row, Span

_COLUMNS = 16  # the two totals on the right
_DEEPEST = 10  # levels of guides; deeper ones are counted instead
_STYLES = {"key": "1", "class": "34", "leaf": "32", "note": "2", "stats": "36", "alarm": "1;31"}


def render_text(rows: Sequence[Row], footer: str, width: int, colour: bool) -> str:
    has_totals = any(row.size for row in rows)
    room = width - _COLUMNS * has_totals
    lines: list[tuple[list[Span], int, Row | None]] = []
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
            spans += [Span(" " * (edge - used), "plain"), Span(totals, "note")]
        texts.append("".join(map(_paint, spans) if colour else [span.text for span in spans]))
    if footer:
        texts.append(_paint(Span(footer, "note")) if colour else footer)
    return "\n".join(texts)


def _wrap(
    row: Row, guide: str, hanging: str, room: int, width: int
) -> Iterator[tuple[list[Span], int]]:
    """A row's lines, each with its width. Only the first must leave room for the totals."""
    limit = room if row.size else width
    spans, used, gap = [Span(guide, "note")], len(guide), ""
    if row.label:
        label = _cut(row.label, limit - used - 1)
        spans += [Span(label, "key"), Span(":", "plain")]
        used, gap = used + _cells(label) + 1, " "
    for span in (row.title, *row.notes):
        if gap and used + len(gap) + _cells(span.text) > limit:
            yield spans, used
            spans, used, gap, limit = [Span(hanging, "note")], len(hanging), "", width
        text = _cut(span.text, limit - used - len(gap))
        spans += [Span(gap, "plain"), Span(text, span.role)]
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


def _paint(span: Span) -> str:
    style = _STYLES.get(span.role)
    return f"\x1b[{style}m{span.text}\x1b[0m" if style and span.text.strip() else span.text

"""Paths, and the text that stands for them in messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Path(tuple[Any, ...]):
    """The plain keys from a tree's root to one node. `str(path)` is its name.

    >>> path = tk.Path(("layers", 0, "w"))
    >>> str(path), path == ("layers", 0, "w")
    ('layers.0.w', True)
    """

    __slots__ = ()

    def __str__(self) -> str:
        return ".".join(map(str, self))

    def __repr__(self) -> str:
        return f"Path({tuple(self)!r})"


def printable(text: str, limit: int | None = None) -> str:
    """`text` on one line, with control characters spelled out so that no terminal obeys them."""
    if limit is not None and len(text) > limit:
        tail = (limit - 1) // 3
        text = f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show_path(path: Iterable[Any]) -> str:
    keys = Path(path)
    return printable(str(keys), 300) if keys else "<root>"


def show_value(value: object, limit: int = 80) -> str:
    """A short repr that survives a `__repr__` that raises."""
    try:
        text = repr(value)
    except Exception:
        text = f"<{type(value).__name__} whose repr fails>"
    return printable(text, limit)

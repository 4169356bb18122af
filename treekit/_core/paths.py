"""Paths, and the text that stands for them in messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

Key: TypeAlias = Any
"""Whatever a node names a child by: mostly a string or an integer."""
Keys: TypeAlias = Iterable[Key]


class Path(tuple[Key, ...]):
    """The plain keys from a tree's root to one node. `str(path)` is its name.

    >>> path = tk.Path(("layers", 0, "w"))
    >>> str(path), path == ("layers", 0, "w")
    ('layers.0.w', True)
    """

    __module__ = "treekit"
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


def key_text(key: Key) -> str:
    """`str(key)`, even if its `__str__` raises."""
    try:
        return str(key)
    except Exception:
        return f"<{type(key).__name__}>"


def show_path(path: Keys, limit: int | None = 300) -> str:
    names = list(map(key_text, path))
    return printable(".".join(names), limit) if names else "<root>"


def show_value(value: object, limit: int = 80) -> str:
    """A short repr that survives a `__repr__` that raises."""
    try:
        text = repr(value)
    except Exception:
        text = f"<{type(value).__name__} whose repr fails>"
    return printable(text, limit)

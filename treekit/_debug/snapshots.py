"""A static value, remembered well enough to compare it, without keeping it alive."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from treekit._core.nodes.statics import same_static
from treekit._debug import wording
from treekit._debug.tree import attributes

_DEEPEST = 8


class Held:
    """A weak reference wherever Python allows one, and what to go by once the value is gone.

    JAX's cache keeps alive what it compiled for, so the value is mostly there while it matters.
    """

    __slots__ = ("brief", "cls", "digest", "get", "items", "state", "text")

    def __init__(self, value: Any, depth: int = 0) -> None:
        self.cls: Any = type(value)
        self.text = wording.full_text(value)
        self.brief = wording.show_brief(value) if depth == 0 else ""
        self.digest: int | None = None
        self.items: list[Held] | None = None
        self.state: Held | None = None
        self.get: Callable[[], Any] = _gone
        if (items := _items(value)) is not None and depth < _DEEPEST:
            self.items = [Held(item, depth + 1) for item in items]
            return
        try:
            self.get = weakref.ref(value)
        except TypeError:
            self.get = lambda: value
            return
        self.digest = hash_of(value)
        if not self.compares_by_identity and attributes(value) and depth < _DEEPEST:
            self.state = Held(attributes(value), depth + 2)

    def __repr__(self) -> str:
        return self.text

    @property
    def compares_by_identity(self) -> bool:
        return self.cls.__eq__ is object.__eq__

    @property
    def is_gone(self) -> bool:
        return self.get() is None and self.cls is not type(None)

    def equals(self, other: Held) -> bool:
        """As `==` has it, since that is what `jit` asks."""
        if self.items is not None and other.items is not None:
            return (
                (self.cls is other.cls or all(issubclass(x.cls, tuple) for x in (self, other)))
                and len(self.items) == len(other.items)
                and all(a.equals(b) for a, b in zip(self.items, other.items))
            )
        if self.is_gone or other.is_gone:
            if self.cls is not other.cls or self.compares_by_identity:
                return False
            if self.state is not None and other.state is not None:
                return self.state.equals(other.state)
            return self.text == other.text
        left, right = self.get(), other.get()
        if left is right:
            return self.digest == other.digest  # it may have been changed in place
        try:
            return bool(left == right)
        except Exception:
            return False

    def narrow(self, other: Held) -> tuple[Held, Held]:
        """The two values; or, if their texts were cut short, the first parts that differ."""
        if max(len(self.text), len(other.text)) >= wording.LONGEST_REPR:
            if self.state is not None and other.state is not None:
                return self.state.narrow(other.state)
            for a, b in zip(self.items or (), other.items or ()):
                if not a.equals(b):
                    return a.narrow(b)
        return self, other

    @property
    def whole_text(self) -> str:
        is_cut = len(self.text) >= wording.LONGEST_REPR and not self.is_gone
        return wording.full_text(self.get(), 10**7) if is_cut else self.text

    def fresh_twin(self, other: Held) -> Held | None:
        """If all that differs is that something was made again, the first such thing."""
        if self.items is not None and other.items is not None:
            if len(self.items) != len(other.items):
                return None
            twins = [a.fresh_twin(b) for a, b in zip(self.items, other.items) if not a.equals(b)]
            return twins[0] if twins and all(twins) else None
        if self.state is not None and other.state is not None:
            return self.state.fresh_twin(other.state)
        if self.is_gone or other.is_gone or self.get() is other.get():
            return None
        return other if same_static(self.get(), other.get()) else None


def hash_of(value: Any) -> int | None:
    try:
        return hash(value)
    except Exception:
        return None


def _gone() -> None:
    return None


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(value.items(), key=lambda item: wording.key_text(item[0]))
    if isinstance(value, types.MethodType):  # made anew by each attribute access
        return value.__func__, value.__self__
    return value if isinstance(value, (tuple, list)) else None

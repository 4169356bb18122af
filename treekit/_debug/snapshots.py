"""A static value, remembered well enough to say how another differs, but not kept alive."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import inspect
import re
import types
import weakref
from collections.abc import Callable, Iterator

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.leaves import is_array
from treekit._core.nodes.statics import same_static
from treekit._core.objects import attributes, bound_values
from treekit._core.paths import printable, show_value
from treekit._debug import wording

_DEEPEST = 40
_SHORT_TEXT = 60  # a longer repr would be cut, so the name of the part says more
_MOST_PARTS = 2_000  # a closure can lead to a whole data set, so the look into one stops here
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CONTAINERS = (tuple, list, dict, collections.OrderedDict)
_GONE = object()


class Snapshot:
    """A value's text and parts as they were, and a weak reference where Python allows one.

    JAX's cache keeps alive what it compiled for, so the value is mostly there while it matters.
    """

    __slots__ = ("brief", "cls", "code", "digest", "get", "is_container", "parts", "text")

    def __init__(self, value: object) -> None:
        self._take(value, {}, depth=0, is_enclosed=False)
        self.text, self.brief = wording.full_text(value), wording.show_brief(value)

    def _take(
        self, value: object, met: dict[int, tuple[object, Snapshot]], depth: int, is_enclosed: bool
    ) -> None:
        """`is_enclosed` is for what a function closes over, which plays no part in any `==`."""
        self.cls: type = type(value)
        self.code = value.__code__ if type(value) is types.FunctionType else None
        self.digest = None if is_enclosed else hash_of(value)
        self.parts: dict[str, Snapshot] = {}
        self.is_container = any(self.cls.__eq__ is cls.__eq__ for cls in _CONTAINERS)
        self.is_container = (self.is_container or self.cls is types.MethodType) and depth < _DEEPEST
        is_needed = self.is_container and not is_enclosed
        is_cut = False
        for name, part in _parts(value):
            if is_cut := not is_needed and (depth >= _DEEPEST or len(met) > _MOST_PARTS):
                break
            if id(part) not in met:
                met[id(part)] = part, _BEING_TAKEN
                inner = object.__new__(Snapshot)
                inner._take(part, met, depth + 1, is_enclosed or self.code is not None)
                met[id(part)] = part, inner
            self.parts[name] = met[id(part)][1]
        may_hold = not self.is_container and not (is_enclosed and gc.is_tracked(value))
        self.get = refer_to(value, may_hold)
        if (self.parts or is_cut) and not (callable(value) and wording.name_of(value)):
            self.text = wording.show_type(self.cls)
            self.text += f" of {len(value):,}" if isinstance(value, _CONTAINERS) else ""
        else:
            self.text = (wording.show_brief if is_any_array(value) else wording.full_text)(value)

    @property
    def compares_by_identity(self) -> bool:
        return inspect.getattr_static(self.cls, "__eq__") is object.__eq__

    def equals(self, other: Snapshot) -> bool:
        """As `==` has it, since that is what JAX asks."""
        if self.is_container and other.is_container:
            return self._same_container(other) and self._equal_parts(other)
        left, right = self.get(), other.get()
        if left is not _GONE and right is not _GONE:
            # A hash shows whether one object was changed in place.
            return self.digest == other.digest if left is right else are_equal(left, right)
        if self.cls is not other.cls or self.compares_by_identity:
            return False
        return self._equal_parts(other) if self.parts else self.text == other.text

    def _same_container(self, other: Snapshot) -> bool:
        classes = self.cls, other.cls
        if types.MethodType in classes:  # its hash, like its `==`, goes by its owner's identity
            return self.cls is other.cls and self.digest == other.digest
        if all(issubclass(cls, collections.OrderedDict) for cls in classes):
            return list(self.parts) == list(other.parts)
        return any(all(issubclass(cls, base) for cls in classes) for base in _CONTAINERS)

    def _equal_parts(self, other: Snapshot) -> bool:
        return self.parts.keys() == other.parts.keys() and all(
            part.equals(other.parts[name]) for name, part in self.parts.items()
        )

    def change(self, other: Snapshot) -> tuple[str, Snapshot, Snapshot] | None:
        """Words for the first parts that differ, and those. None if alike, though maybe unequal."""
        pending, seen = [("", self, other)], set()
        while pending:
            where, left, right = here = pending.pop()
            values = left.get(), right.get()
            is_alive = values[0] is not _GONE and values[1] is not _GONE
            is_one = is_alive and values[0] is values[1] and left.digest == right.digest
            if is_one or (left, right) in seen:
                continue
            seen.add((left, right))
            if left.cls is not right.cls or not same_static(left.code, right.code):
                return here
            if left.parts and right.parts:
                order = list if issubclass(left.cls, collections.OrderedDict) else sorted
                if order(left.parts) != order(right.parts):
                    return here
                for name in reversed(left.parts):
                    if name[0] != "[":
                        below = name
                    else:  # an index alone would tell a reader nothing
                        below = where + name if where or issubclass(left.cls, dict) else ""
                    pending.append((below, left.parts[name], right.parts[name]))
            elif is_alive and values[0] is not values[1]:
                if not same_static(*values):
                    return here
            elif _plain(left.text) != _plain(right.text) or hasattr(left.cls, "__array__"):
                return here
        values = self.get(), other.get()  # they may differ where the parts don't reach
        is_alive = values[0] is not _GONE and values[1] is not _GONE
        return ("", self, other) if is_alive and not same_static(*values) else None

    def show_change(self, other: Snapshot, joint: str) -> str | None:
        """`change` in words: both values if their texts show it, and if not, the changed part."""
        if (change := self.change(other)) is None:
            return None
        where, left, right = change
        texts = self.text, other.text
        longest = _SHORT_TEXT if where else wording.LONGEST_REPR
        is_clear = all(len(x) < longest and not _ADDRESS.search(x) for x in texts)
        if is_clear and texts[0] != texts[1]:
            where, left, right = "", self, other
        words = left.contrast(right, joint)
        return f"{printable(where, 100)}: {words}" if where else words

    def contrast(self, other: Snapshot, joint: str) -> str:
        texts = _plain(self.text), _plain(other.text)
        if texts[0] != texts[1]:
            return joint.join(wording.contrast(*texts))
        text = printable(texts[0], 60)
        if self.cls is not other.cls:
            return f"{text}, {joint.join(wording.contrast_types(self.cls, other.cls))}"
        return f"{text}{joint}one that prints the same but is not equal"

    def show_inequality(self, other: Snapshot, sameness: str) -> str:
        """Why `other` is alike but not equal, as the rest of a sentence about it."""
        if not self.compares_by_identity and self.cls is not types.MethodType:
            for name, part in self.parts.items():
                if name in other.parts and not part.equals(other.parts[name]):
                    return part.show_inequality(other.parts[name], sameness)
        if issubclass(other.cls, (float, complex, np.inexact)):
            return "holds NaN, which never equals itself"
        if issubclass(other.cls, (np.ndarray, jax.Array)):
            return f"holds an array, {other.text}. Make it an ordinary field, or a tuple."
        name = (
            "functools.partial" if other.cls is functools.partial else wording.show_type(other.cls)
        )
        if other.cls in (types.FunctionType, types.MethodType):
            name = other.text
        is_function = any("__call__" in vars(base) for base in other.cls.__mro__)
        advice = "" if is_function else ", or give it an __eq__ and a __hash__"
        return f"is a fresh {name}: {sameness}, but a new object. Make it once{advice}."


def refer_to(value: object, may_hold: bool) -> Callable[[], object]:
    """A weak reference. Where Python allows none, a strong one if it `may_hold` the value."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        return (lambda: value) if may_hold else lambda: _GONE
    return lambda: _GONE if (alive := reference()) is None else alive


def hash_of(value: object) -> int | None:
    try:
        return hash(value)
    except Exception:
        return None


def are_equal(left: object, right: object) -> bool:
    """JAX's test for static data. An `==` that raises stops JAX too."""
    try:
        return left is right or bool(left == right)
    except Exception:
        return False


def is_any_array(value: object) -> bool:
    return is_array(value) or libraries.is_tensor(value)


def _plain(text: str) -> str:
    return _ADDRESS.sub("", text)


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """What a value is made of, each with words for its place."""
    owner = type(value).__name__
    if isinstance(value, dict):
        for index, (key, item) in enumerate(dict.items(value)):
            name = _ADDRESS.sub(f" {index}", show_value(key, 1000))
            yield f"[{name}]", item
            if not isinstance(key, (str, int)):
                yield f"the key {name}", key
    elif isinstance(value, (tuple, list, collections.deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif type(value) is types.FunctionType:
        yield from _function_parts(value)
    elif (bound := bound_values(value)) is not None:
        yield from ((_BOUND.get(name, f"{owner}.{name}"), item) for name, item in bound.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.compare)
        yield from ((f"{owner}.{name}", getattr(value, name, None)) for name in names)
    elif not is_any_array(value):
        yield from ((f"{owner}.{name}", item) for name, item in attributes(value).items())


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, item in (bound_values(function) or {}).items():
        verb = "closes over" if name in code.co_freevars else "has a default for"
        yield f"{code.co_name} {verb} {name}", item
    for name, item in vars(function).items():
        if is_any_array(item):
            yield f"{code.co_name}.{name}", item
    for name in code.co_names:
        item = function.__globals__.get(name)
        if type(item) in (bool, int, float, complex, str) or is_any_array(item):
            yield f"{code.co_name} reads the global {name}", item


_BOUND = {"__func__": "the method", "__self__": "its owner"}
_BEING_TAKEN = Snapshot("…")  # stands where a value leads back to itself

"""Attributes and arrays inside an object, which flattening doesn't reach."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from treekit._core import compat, libraries

_NEVER_HOLD = (str, bytes, int, float, complex, type(None), type, types.ModuleType, np.dtype)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_MOST_OBJECTS = 20_000  # a logger or a client can lead to most of the process


def attributes(value: object) -> dict[str, Any]:
    """An instance's attributes and slots, less its caches. None of its own code runs."""
    cls: Any = type(value)
    if issubclass(cls, (type, types.ModuleType, types.FunctionType)):
        return {}
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        state = None
    found = dict(state) if type(state) is dict else {}
    for name, slot in _slots(cls):
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue  # never set
    return {name: item for name, item in found.items() if not _is_cache(cls, name)}


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    bases = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [member for base in bases for member in base.items()]
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]


def _is_cache(cls: type, name: str) -> bool:
    if not isinstance(name, str):
        return False
    if name.startswith("_") and ("cache" in name or name == "_hash" or name.endswith("__")):
        return True
    return isinstance(getattr(cls, name, None), functools.cached_property)


def is_python_object(value: object) -> bool:
    """Whether it has no state in C, where `attributes` can't see it."""
    return type(value).__new__ in (object.__new__, types.SimpleNamespace.__new__)


def is_function(value: object) -> bool:
    """A function, or what wraps one as `partial` and `jit` do; not an instance with `__call__`."""
    if isinstance(value, (*_FUNCTIONS, type)):
        return True
    return callable(value) and (hasattr(value, "__name__") or not attributes(value))


def holds_arrays(
    value: object,
    *,
    in_functions: bool = True,
    or_specs: bool = False,
    besides: Collection[int] = (),
) -> bool:
    """Whether `value` is an array of numbers, or leads to one whose id is not in `besides`.

    With `in_functions`, what a function closes over or is bound to counts too. With `or_specs`,
    so does a `ShapeDtypeStruct`.
    """
    pending, seen = [value], {id(value), *besides}
    for item in pending:
        cls = type(item)
        if issubclass(cls, (*_NEVER_HOLD, np.generic)):
            continue
        if isinstance(item, np.ndarray):
            if item.dtype.kind not in "USO":
                return True
        elif isinstance(item, jax.Array) or libraries.is_tensor(item) or compat.is_ref(item):
            return True
        elif isinstance(item, jax.ShapeDtypeStruct):
            if or_specs:
                return True
        elif len(pending) < _MOST_OBJECTS and (in_functions or not is_function(item)):
            for inner in _held_by(item):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)
    return False


def _held_by(value: object) -> Iterable[object]:
    held: Iterable[object] = ()
    if isinstance(value, dict):
        held = dict.values(value)
    elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        held = value
    elif isinstance(value, types.MappingProxyType):
        held = value.values()
    elif isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    elif isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    elif isinstance(value, functools.partial):
        held = value.func, value.args, value.keywords
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # not assigned yet
            held = (value.cell_contents,)
    elif callable(value):
        held = (getattr(value, "__dict__", {}).get("__wrapped__"),)
    return *held, *attributes(value).values()

"""What an object holds, which flattening doesn't reach: its attributes, and arrays at any depth."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.libraries import cached_by_class

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
# A class, a module, a logger or a thread belongs to the process, and leads to most of it.
_NEVER_HOLD = (type, types.ModuleType, logging.Logger, threading.Thread, np.dtype, np.generic)
_ARRAYS = (np.ndarray, jax.Array, jax.core.Tracer, getattr(jax, "Ref", ()))
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial, type)


def attributes(value: object, *, caches: bool = False) -> dict[str, Any]:
    """An instance's attributes and slots. None of its own code runs.

    What a lazy property has computed is left out. Without `caches`, so is a private attribute
    that is named like a cache.
    """
    cls: Any = type(value)
    if issubclass(cls, (type, types.ModuleType, types.FunctionType)):
        return {}
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        state = None
    found = dict(state) if type(state) is dict else {}
    for name, slot in _slots(cls):
        with contextlib.suppress(AttributeError):  # never set
            found[name] = slot.__get__(value)
    lazy = lazy_properties(cls)
    if caches and not lazy:
        return found
    return {
        name: item
        for name, item in found.items()
        if name not in lazy and (caches or not _is_private_cache(name))
    }


@cached_by_class
def _slots(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    bases = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [member for base in bases for member in base.items()]
    return [(name, slot) for name, slot in members if type(slot) is types.MemberDescriptorType]


@cached_by_class
def lazy_properties(cls: type) -> frozenset[str]:
    """The properties that an attribute of their own name overrides, as with `cached_property`."""
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    return frozenset(
        name
        for name, kind in zip(members, map(type, members.values()))
        if hasattr(kind, "__get__") and not hasattr(kind, "__set__")
        if any(word in kind.__name__.lower() for word in ("property", "lazy", "cached"))
    )


@cached_by_class
def has_plain_attributes(cls: Any) -> bool:
    """Whether it is a dataclass whose fields are read straight from an instance's `__dict__`."""
    names = getattr(cls, "__dataclass_fields__", ())
    members = (vars(base).get(name) for base in cls.__mro__ for name in names)
    is_direct = cls.__getattribute__ is object.__getattribute__
    return bool(names) and is_direct and not any(hasattr(member, "__set__") for member in members)


def _is_private_cache(name: object) -> bool:
    is_private = isinstance(name, str) and name.startswith("_")
    return is_private and ("cache" in name or name == "_hash" or name.endswith("__"))  # type: ignore[operator, attr-defined]


def set_attributes(value: Any, items: Iterable[tuple[str, object]]) -> Any:
    """Returns `value`. It may be frozen, and its `__setattr__` doesn't run."""
    for name, item in items:
        object.__setattr__(value, name, item)
    return value


def is_python_object(value: object) -> bool:
    """Whether it has no state in C, where `attributes` can't see it."""
    return type(value).__new__ in (object.__new__, types.SimpleNamespace.__new__)


def ragged_class() -> Any:
    """`Ragged`, without importing it. Until it is imported there is none, and no instance."""
    return getattr(sys.modules.get("treekit.ragged"), "Ragged", None)


class StandIn:
    """What a fused tree shows JAX in the place of something that JAX can't take."""

    __slots__ = ()
    original: Callable[[], Any]


def revealed(tree: Any) -> Any:
    """A copy of `tree` with the original of each `StandIn`."""

    def is_stand_in(value: object) -> bool:
        return isinstance(value, StandIn)

    return jax.tree.map(lambda x: x.original() if is_stand_in(x) else x, tree, is_leaf=is_stand_in)


def is_function(value: object) -> bool:
    """A function, or what wraps one as `partial` and `jit` do; not an instance with `__call__`."""
    if isinstance(value, _FUNCTIONS):
        return True
    return callable(value) and (hasattr(value, "__name__") or not attributes(value, caches=True))


def bound_values(function: object) -> dict[str, Any] | None:
    """What a Python function, a method or a `partial` brings to each call, by name; else None."""
    if isinstance(function, types.MethodType):
        return {"__func__": function.__func__, "__self__": function.__self__}
    if isinstance(function, functools.partial):
        return {"func": function.func, "args": function.args, "keywords": function.keywords}
    if not isinstance(function, types.FunctionType):
        return None
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
    return found | dict(defaults) | (function.__kwdefaults__ or {})


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions in it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> list[str]:
    return sorted({step.argval for step in instructions(code) if step.opname == "LOAD_GLOBAL"})


def _from_globals(function: types.FunctionType) -> list[object]:
    """The arrays that a user's function names, and the functions of its module that it does."""
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in libraries.FRAMEWORKS:
        return []
    return [
        value
        for value in map(scope.get, global_names(function.__code__))
        if _role(type(value)) == "array"
        or (type(value) is types.FunctionType and value.__globals__ is scope)
    ]


def held_by(value: object) -> Iterable[object]:
    """One step into any object: its items, its attributes, or what it is bound to."""
    if type(value) is tuple or type(value) is list:
        return value
    if type(value) is dict:
        return value.values()
    held: Iterable[object] = ()
    if isinstance(value, dict):
        held = dict.values(value)
    elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        held = value
    elif isinstance(value, types.MappingProxyType):
        held = value.values()
    elif isinstance(value, jax.tree_util.PyTreeDef):
        held = value.node_data(), *value.children()
    elif callable(value):
        own = getattr(value, "__dict__", {})
        marks = own.values() if isinstance(value, types.FunctionType) else [own.get("__wrapped__")]
        held = *(bound_values(value) or {}).values(), *marks
    return *held, *attributes(value, caches=True).values()


def arrays_in(
    value: object, *, in_functions: bool = True, besides: Collection[int] = ()
) -> Iterator[Any]:
    """The arrays of numbers that `value` is or leads to, other than by way of the ids `besides`.

    With `in_functions`, so do those that a function closes over, is bound to or has as globals.
    """
    pending, seen = [value], {id(value), *besides}
    for item in pending:
        role = _role(type(item))
        if role == "array":
            if not isinstance(item, np.ndarray) or item.dtype.kind not in "USO":
                yield item
        elif role == "holder" or (
            role == "callable"
            and ((in_functions and not libraries.is_from_optax(item)) or not is_function(item))
        ):
            more = _from_globals(item) if type(item) is types.FunctionType else ()
            for inner in (*held_by(item), *more) if more else held_by(item):
                if type(inner) not in ATOMS and id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


@cached_by_class
def _role(cls: type) -> Literal["array", "holder", "callable", "empty"]:
    if cls in ATOMS or issubclass(cls, _NEVER_HOLD):
        return "empty"
    if issubclass(cls, _ARRAYS) or libraries.is_tensor_class(cls):
        return "array"
    return "callable" if issubclass(cls, Callable) else "holder"  # type: ignore[arg-type]


def holds_arrays(
    value: object, *, in_functions: bool = True, besides: Collection[int] = ()
) -> bool:
    return next(arrays_in(value, in_functions=in_functions, besides=besides), None) is not None

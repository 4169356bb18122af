"""What a class's own code shows without being run: its effects, and what it sets from what."""

from __future__ import annotations

import collections
import dis
import functools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from treekit._core import libraries
from treekit._core.objects import ATOMS, bound_values

_PURE_PACKAGES = {
    *("builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "copy"),
    *("collections", "typing", "enum", "dataclasses", "attr", "attrs", "numpy", "scipy", "jax"),
    *("jaxlib", "einops", "chex", "flax", "equinox", "optax"),
}
_EFFECTS = {
    *("open", "print", "input", "exec", "save", "savez", "savetxt", "tofile", "mkdir", "touch"),
    *("unlink", "write", "write_text", "write_bytes", "rand", "randn", "shuffle"),
}
_MUTATORS = frozenset({"append", "add", "extend", "update", "setdefault", "pop"})
_HOOKS = ("__post_init__", "__attrs_post_init__")
_CONSTRUCTORS = ("__new__", "__init__", *_HOOKS)
_ENDS_OF_STATEMENTS = ("STORE_ATTR", "STORE_FAST", "POP_TOP", "RAISE_VARARGS")


@functools.lru_cache(maxsize=256)
def only_computes(cls: type) -> bool:
    """Whether its constructor is safe to run again: by all the code that it names, it opens no
    file, prints nothing and changes no global."""
    pending: list[tuple[Any, frozenset[str]]] = [(cls, frozenset())]
    seen = set()
    for value, names in pending:
        if type(value) in ATOMS or (id(value), names) in seen:
            continue
        seen.add((id(value), names))
        is_named = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        home = value if is_named else type(value)
        package = value.__name__ if isinstance(value, types.ModuleType) else home.__module__
        if isinstance(value, (list, dict, set)) and names & _MUTATORS:
            return False
        if isinstance(value, (staticmethod, classmethod, property)):
            pending.append((getattr(value, "fget", None) or value.__func__, names))  # type: ignore[union-attr]
        elif str(package or "builtins").partition(".")[0] in _PURE_PACKAGES:
            continue
        elif isinstance(value, types.FunctionType):
            steps = list(instructions(value.__code__))
            used = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
            if used & _EFFECTS or any(step.opname == "STORE_GLOBAL" for step in steps):
                return False
            found = [*(bound_values(value) or {}).values(), cls]
            pending += [(x, used) for x in (*found, *map(value.__globals__.get, used))]
        elif isinstance(value, types.BuiltinFunctionType):
            return False
        else:
            owners = [value] if isinstance(value, types.ModuleType) else home.__mro__
            wanted = (*names, *_CONSTRUCTORS) if isinstance(value, type) else (*names, "__call__")
            pending += [(vars(owner).get(name), names) for owner in owners for name in wanted]
    return True


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions in it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions(inner)


class Hook(NamedTuple):
    """What `__post_init__` does, with the methods that it names."""

    reads: frozenset[str]
    independent: frozenset[str]
    """The attributes that it surely sets without regard to the fields, as in `self.step = 0`."""


@functools.lru_cache(maxsize=256)
def post_init(cls: type) -> Hook:
    pending, independent = list(_HOOKS), set[str]()
    reads, stores = set[str](), collections.Counter[str]()
    methods = _methods(cls)
    for name in pending:
        for code in methods.pop(name, ()):
            independent.update(_independent_stores(code) if name in _HOOKS else ())
            stores.update(s.argval for s in instructions(code) if s.opname == "STORE_ATTR")
            loaded = [s.argval for s in instructions(code) if s.opname.startswith("LOAD_")]
            pending += (value for value in loaded if type(value) is str)
            reads.update(pending)
    return Hook(frozenset(reads), frozenset(name for name in independent if stores[name] == 1))


def _independent_stores(code: types.CodeType) -> Iterator[str]:
    """The targets of statements that always run, and whose only variable is the `self` in front."""
    length, variables, conditional_until = 0, 0, 0.0
    for step in dis.get_instructions(code):
        length += 1
        if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_CLOSURE"):
            variables += len(step.argval) if type(step.argval) is tuple else 1
        if step.opcode in dis.hasjrel or step.opname.startswith("RETURN"):
            end = step.argval if step.opcode in dis.hasjrel else math.inf
            conditional_until = max(conditional_until, end)
        is_whole = length > 2  # the later targets of `a, b = ...` have no value before them
        if step.opname == "STORE_ATTR" and is_whole and variables == 1:
            yield from [step.argval] if step.offset > conditional_until else []
        if step.opname in _ENDS_OF_STATEMENTS:
            length = variables = 0


@functools.lru_cache(maxsize=256)
def updated_attributes(cls: type) -> frozenset[str]:
    """Those that a method sets from their own last value, as in `self.seen += len(batch)`."""
    found = set()
    for code in (c for n, all_ in _methods(cls).items() if n not in _CONSTRUCTORS for c in all_):
        read = set()
        for step in instructions(code):
            if step.opname == "LOAD_ATTR":
                read.add(step.argval)
            elif step.opname == "STORE_ATTR" and step.argval in read:
                found.add(step.argval)
            if step.opname in _ENDS_OF_STATEMENTS or step.opcode in dis.hasjrel:
                read.clear()
    return frozenset(found)


def _methods(cls: type) -> dict[str, list[types.CodeType]]:
    """By name, the code of its methods and properties, other than a framework's."""
    found = collections.defaultdict(list)
    for base in cls.__mro__:
        is_own = base.__module__.partition(".")[0] not in libraries.FRAMEWORKS
        for name, member in vars(base).items() if is_own else ():
            function = member.fget if isinstance(member, property) else member
            function = (
                function.func if isinstance(function, functools.cached_property) else function
            )
            while isinstance(function, types.FunctionType):
                found[name].append(function.__code__)
                function = vars(function).get("__wrapped__")
    return found

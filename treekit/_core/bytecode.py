"""What a class's own code shows without being run: its effects, and what it sets from what."""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from treekit._core import libraries
from treekit._core.libraries import cached_by_class
from treekit._core.objects import ATOMS, bound_values, instructions

_PURE_PACKAGES = {
    *("builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "copy"),
    *("collections", "typing", "enum", "dataclasses", "attr", "attrs", "numpy", "scipy", "jax"),
    *("jaxlib", "einops", "chex", "flax", "equinox", "optax"),
}
_EFFECTS = {
    *("open", "print", "input", "exec", "save", "savez", "savetxt", "tofile", "mkdir", "touch"),
    *("unlink", "write", "write_text", "write_bytes"),
}
_MUTATORS = frozenset({"append", "add", "extend", "update", "setdefault", "pop"})
_HOOKS = ("__post_init__", "__attrs_post_init__")
_CONSTRUCTORS = ("__new__", "__init__", *_HOOKS)
_ENDS_OF_STATEMENTS = ("STORE_ATTR", "STORE_FAST", "POP_TOP", "RAISE_VARARGS")


@cached_by_class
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
        if isinstance(value, (Iterator, np.random.Generator, np.random.RandomState)):
            return False
        if isinstance(value, (staticmethod, classmethod, property)):
            pending.append((getattr(value, "fget", None) or value.__func__, names))  # type: ignore[union-attr]
        elif str(package or "builtins").partition(".")[0] in _PURE_PACKAGES:
            continue
        elif isinstance(value, types.FunctionType):
            steps = list(instructions(value.__code__))
            used = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
            if used & _EFFECTS or _changes_globals(steps, value.__globals__, cls):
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


def _changes_globals(steps: list[dis.Instruction], scope: dict[str, Any], cls: type) -> bool:
    """Whether it sets a global, counts in a class attribute, or draws from `np.random`."""
    fields = getattr(cls, "__dataclass_fields__", ())
    for first, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]]):
        is_count = first.opname == "SWAP" and second.opname == "STORE_ATTR"  # the end of a `+=`
        if is_count and second.argval not in fields and type(vars(cls).get(second.argval)) is int:
            return True
        is_numpy = first.opname == "LOAD_GLOBAL" and scope.get(first.argval) is np
        is_seeded = third.argval == "default_rng" or str(third.argval)[:1].isupper()
        if first.opname == "STORE_GLOBAL" or (
            is_numpy and second.argval == "random" and not is_seeded
        ):
            return True
    return False


class Setup(NamedTuple):
    """What a record's hand-written constructors do, with the methods that they name."""

    reads: frozenset[str]
    independent: frozenset[str]
    """The attributes that they surely set without regard to the fields, as in `self.step = 0`."""


@cached_by_class
def setup_of(cls: type) -> Setup:
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    methods, pending = _methods(cls), [*_HOOKS, "__init__"] if is_record else [*_HOOKS]
    independent, reads, stores = set[str](), set[str](), collections.Counter[str]()
    for name in pending:
        for code in methods.pop(name, ()):
            steps = list(instructions(code))
            independent.update(_independent_stores(code) if name in _CONSTRUCTORS else ())
            stores.update(step.argval for step in steps if step.opname == "STORE_ATTR")
            named = (s.argval for s in steps if s.opname.startswith("LOAD_") and not _variables(s))
            pending += (value for value in named if type(value) is str)
            # `__init__` uses each argument once, to set its field.
            uses = collections.Counter(each for step in steps for each in _variables(step))
            reads.update(each for each, count in uses.items() if count > 1 and name == "__init__")
    once = frozenset(name for name in independent if stores[name] == 1)
    return Setup(frozenset(reads.union(pending)), once)


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    """The local variables that an instruction loads."""
    if "LOAD_FAST" not in step.opname and step.opname not in ("LOAD_DEREF", "LOAD_CLOSURE"):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _independent_stores(code: types.CodeType) -> Iterator[str]:
    """The targets of statements that always run, and whose only variable is the `self` in front."""
    length, variables, conditional_until = 0, 0, 0.0
    for step in dis.get_instructions(code):
        length, variables = length + 1, variables + len(_variables(step))
        if step.opcode in dis.hasjrel or step.opname.startswith("RETURN"):
            end = step.argval if step.opcode in dis.hasjrel else math.inf
            conditional_until = max(conditional_until, end)
        is_whole = length > 2  # the later targets of `a, b = ...` have no value before them
        if step.opname == "STORE_ATTR" and is_whole and variables == 1:
            yield from [step.argval] if step.offset > conditional_until else []
        if step.opname in _ENDS_OF_STATEMENTS:
            length = variables = 0


@cached_by_class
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
    """By name, the code of its methods and properties, unless generated or a framework's."""
    found = collections.defaultdict(list)
    for base in cls.__mro__:
        is_own = base.__module__.partition(".")[0] not in libraries.FRAMEWORKS
        for name, member in vars(base).items() if is_own else ():
            function = member.fget if isinstance(member, property) else member
            function = (
                function.func if isinstance(function, functools.cached_property) else function
            )
            while isinstance(function, types.FunctionType):
                code = function.__code__
                if "__create_fn__" not in code.co_qualname and "<attrs " not in code.co_filename:
                    found[name].append(code)
                function = vars(function).get("__wrapped__")
    return found

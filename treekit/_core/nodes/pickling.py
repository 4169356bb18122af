"""Pickling a structure's classes and static data, and naming the part that won't."""

from __future__ import annotations

import importlib
import pickle
import sys
import traceback
from typing import TYPE_CHECKING, Any

from treekit._core.errors import Fault, raise_faults
from treekit._core.paths import show_value

if TYPE_CHECKING:
    from treekit._core.nodes.structure import Structure


class ByName:
    """Pickles as a module's global, and unpickles as that very object.

    Pickle does so for functions and classes only. Equinox tests a sentinel by identity, and
    `jax.nn.relu` is an object whose copy can't be pickled.
    """

    def __init__(self, module: str, name: str) -> None:
        self._where = module, name

    def __reduce__(self) -> Any:
        return find_global, self._where

    @classmethod
    def wrap(cls, value: Any) -> Any:
        """`value`, with each such global in it or in its tuples replaced."""
        if type(value) is tuple:
            return tuple(map(cls.wrap, value))
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        # cloudpickle sends what `__main__` has by value, since a worker's `__main__` is another.
        if module is None or module.__name__ == "__main__" or isinstance(value, _PICKLED_BY_NAME):
            return value
        name = next((name for name, held in vars(module).items() if held is value), None)
        is_stateless = callable(value) or getattr(value, "__dict__", None) == {}
        return cls(module.__name__, name) if name is not None and is_stateless else value


_PICKLED_BY_NAME = (type, type(lambda: None))


def find_global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def refuse_unpicklable(structure: Structure, constants: dict[int, Any]) -> None:
    """Under the standard pickler, name each node and constant that it would fail on."""
    # `__getstate__` isn't told who is pickling, and these can do what pickle can't.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any("cloudpickle" in name or name.startswith("dill") for name in callers):
        return
    faults = []
    for shell, slot, _, _ in structure.branches:
        if not _pickles(shell):
            path = structure.slot_paths[slot]
            fields = structure.statics.get(slot, {})
            bad = {name: value for name, value in fields.items() if not _pickles(value)}
            faults += [_unpicklable((*path, name), value) for name, value in bad.items()]
            if not bad:
                faults.append(
                    _unpicklable(path, shell.data if _pickles(shell.type) else shell.type)
                )
    faults += [_unpicklable(structure.paths[i], c) for i, c in constants.items() if not _pickles(c)]
    raise_faults(faults)


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(ByName.wrap(value))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _unpicklable(path: Any, value: Any) -> Fault:
    return Fault(
        path,
        f"pickle can't store {show_value(value)}.",
        "Use cloudpickle, or define it at the top level of a module.",
    )

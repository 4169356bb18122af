"""What the pickles of a `Layout` and a `Codec` share: a version, and globals stored by name."""

from __future__ import annotations

import importlib
import pickle
import pkgutil
import sys
import traceback
import types
from typing import Any

import ml_dtypes
import numpy as np

from treekit._core.errors import Fault, tree_error
from treekit._core.paths import Keys, show_value

_EXTENSION_DTYPES = [
    (np.dtype(cls), np.dtype(cls).__reduce__()[2])
    for cls in vars(ml_dtypes).values()
    if isinstance(cls, type) and issubclass(cls, np.generic)
]


def _mend_dtypes() -> None:
    """Unpickling bfloat16 or its like gives this process's dtype the flags of the writer's.

    If those came from another version of ml_dtypes, JAX no longer recognises the dtype.
    """
    for dtype, state in _EXTENSION_DTYPES:
        if dtype.__reduce__()[2] != state:
            dtype.__setstate__(state)  # type: ignore[attr-defined]


def pickled_version(state: dict[str, Any], newest: int, what: str) -> int:
    """The version of a pickle's state, which the first didn't record. Call this before all else."""
    _mend_dtypes()
    version: int = state.get("version", 1)
    if version > newest:
        cause = f"this {what} was pickled in version {version}, and this treekit reads {newest}."
        raise tree_error(None, cause, "Upgrade treekit.")
    return version


class ByName:
    """Pickles as a module's global, and unpickles as that very object.

    Pickle does so for functions and classes only. Equinox tests a sentinel by identity, and
    `jax.nn.relu` is an object whose copy can't be pickled.
    """

    def __init__(self, module: str, name: str) -> None:
        self._where = f"{module}:{name}"

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return pkgutil.resolve_name, (self._where,)

    @classmethod
    def wrap(cls, value: object) -> object:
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


_PICKLED_BY_NAME = (type, types.FunctionType)


def find_global(module: str, name: str) -> object:
    """Version 1's pickles name this function."""
    return getattr(importlib.import_module(module), name)


def is_standard_pickler() -> bool:
    """`__getstate__` isn't told who is pickling, and these can do what pickle can't."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return not any("cloudpickle" in name or name.startswith("dill") for name in callers)


def pickles(value: object) -> bool:
    try:
        pickle.dumps(ByName.wrap(value))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def unpicklable(path: Keys, value: object) -> Fault:
    return Fault(
        path,
        f"pickle can't store {show_value(value)}.",
        "Use cloudpickle, or define it at the top level of a module.",
    )

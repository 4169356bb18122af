"""Keeps importable the private modules that version 1's pickles name, though they have moved."""

from __future__ import annotations

import importlib
import sys
import types

# An old module, and the modules that now have its classes.
_MOVED = {
    "_core.registered": ["_core.nodes.registered"],
    "_core.shells": ["_core.nodes.shells"],
    "_core.structure": ["_core.nodes.structure"],
    "_core.unregistered": ["_core.nodes.unregistered"],
    "_debug.differences": ["_debug.diff.differences"],
    "_debug.outline": ["_debug.describe.outline"],
    "_debug.parts": ["_debug.tree"],
    "_debug.problems": ["_debug.check.problems"],
    "_ravel.packing": ["_ravel.layout"],
    "_ravel.rest": ["_ravel.segments"],
    "_ravel.specs": ["_ravel.layout"],
    "checkpoint._rule": ["checkpoint.rules.rule"],
    "checkpoint._rules": ["checkpoint.rules.rules"],
    "checkpoint._templates": ["checkpoint.rules.templates"],
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        # Tools that inspect every module ask for dunder names, which must import nothing.
        homes = [] if name.startswith("__") else _MOVED[self.__name__.removeprefix("treekit.")]
        for home in homes:
            if hasattr(module := importlib.import_module(f"treekit.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def register_moved_modules() -> None:
    sys.modules.update({f"treekit.{old}": _MovedModule(f"treekit.{old}") for old in _MOVED})

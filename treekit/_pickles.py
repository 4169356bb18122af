"""What old pickles need: the private modules that they name, and version 1's `Layout` and `Codec`.

Version 1 held treekit's private objects. They now unpickle as plain records, which become the
state of version 2.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

State = dict[str, Any]

# An old module, and the one that now has its classes.
_MOVED = {
    "_debug.differences": "_debug.diff.differences",
    "_debug.outline": "_debug.describe.outline",
    "_debug.parts": "_debug.tree",
    "_debug.problems": "_debug.check.problems",
    "_debug.recompiles.history": "_debug.recompiles.calls",
    "checkpoint._rule": "checkpoint.rules.rule",
    "checkpoint._rules": "checkpoint.rules.rules",
    "checkpoint._templates": "checkpoint.rules.templates",
}
_VERSION_1_MODULES = (
    *("_core.pickling", "_core.registered", "_core.shells", "_core.structure"),
    *("_core.unregistered", "_ravel.packing", "_ravel.rest", "_ravel.specs"),
)
_TAGS = {
    "NoneShell": "none",
    "SequenceShell": "sequence",
    "NamedTupleShell": "namedtuple",
    "DictShell": "dict",
    "MixedDictShell": "mixed dict",
    "OrderedDictShell": "ordered dict",
    "DefaultDictShell": "default dict",
    "JaxShell": "jax",
    "OptreeShell": "optree",
    "RecordShell": "record",
    "SequenceSubclassShell": "sequence subclass",
    "MappingShell": "mapping",
}


class _OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        old = self.__name__.removeprefix("treekit.")
        if name.startswith("__"):  # tools that inspect every module ask for these
            raise AttributeError(name)
        if old in _MOVED:
            return getattr(importlib.import_module(f"treekit.{_MOVED[old]}"), name)
        if name == "find_global":
            return lambda module, name: getattr(importlib.import_module(module), name)
        if name not in (*_TAGS, "Structure", "Rest", "Packing", "LeafSpec"):
            raise AttributeError(name)
        return type(name, (_Record,), {})


class _Record:
    """An old private object: what it was made with, and its attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> _Record:
        record = super().__new__(cls)
        if arguments:
            record.arguments = arguments
        return record


def register_moved_modules() -> None:
    names = (f"treekit.{old}" for old in (*_MOVED, *_VERSION_1_MODULES))
    sys.modules.update({name: _OldModule(name) for name in names})


def layout_state(old: State) -> State:
    leaves, dtype, size, as_bytes, is_numpy, _ = old["_packing"].arguments
    return {
        "structure": _structure(old["_structure"], old["_rest"].constants),
        "picked": old["_picked"],
        "leaves": [leaf.arguments[:4] for leaf in leaves],
        "vector": (dtype, size, "bytes" if as_bytes else "numbers", is_numpy),
        "rest_shapes": old["_rest"].shapes,
        "options": (old["_is_whole"], old["_checks_promotion"], old["_planned_leading"]),
    }


def codec_state(old: State) -> State:
    structure = old["_structure"]
    paths: list[tuple[object, ...]] = [()]
    for node, slot, _, _ in structure.branches:
        paths += [(*paths[slot], key) for key in getattr(node, "keys", ())]
    indices = {paths[slot]: index for index, slot in enumerate(structure.leaf_slots)}
    columns = {indices[column.path]: tuple(column)[1:] for column in old["_columns"]}
    return {"structure": _structure(structure, old["_constants"]), "columns": columns}


def _structure(old: Any, constants: dict[int, object]) -> State:
    branches = [(_node(node), *slots) for node, *slots in old.branches]
    return {**vars(old), "branches": branches, "constants": constants}


def _node(old: object) -> tuple[str, State]:
    fields = {name: _node(x) if name == "items" else x for name, x in vars(old).items()}
    return _TAGS[type(old).__name__], fields

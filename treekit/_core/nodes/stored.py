"""A structure as plain data, for a pickle that names none of treekit's private classes.

Stored data depends on these tags, and on the names of the shells' slots.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treekit._core.errors import Fault, raise_faults
from treekit._core.nodes import registered, shells, unregistered
from treekit._core.nodes.registries import as_registry
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.structure import Structure
from treekit._core.pickling import ByName, is_standard_pickler, pickles, unpicklable

_SHELLS: dict[str, type[Shell]] = {
    "none": shells.NoneShell,
    "sequence": shells.SequenceShell,
    "namedtuple": shells.NamedTupleShell,
    "dict": shells.DictShell,
    "mixed dict": shells.MixedDictShell,
    "ordered dict": shells.OrderedDictShell,
    "default dict": shells.DefaultDictShell,
    "jax": registered.JaxShell,
    "optree": registered.OptreeShell,
    "record": unregistered.RecordShell,
    "sequence subclass": unregistered.SequenceSubclassShell,
    "mapping": unregistered.MappingShell,
}
_TAGS = {cls: tag for tag, cls in _SHELLS.items()}
_CACHES = ("entries", "_unflatten")
StoredShell = tuple[str, dict[str, Any]]


def store(structure: Structure, constants: Mapping[int, object]) -> dict[str, Any]:
    """The structure, and the leaves that stay with it. Names what the pickler would fail on."""
    if is_standard_pickler():
        raise_faults(_unpicklable_parts(structure, constants))
    stored = {shell: _store_shell(shell) for shell, _, _, _ in structure.branches}
    return {
        "branches": [(stored[shell], *slots) for shell, *slots in structure.branches],
        "leaf_slots": structure.leaf_slots,
        "registry": as_registry(structure.registry).name,
        "statics": {slot: _by_name(fields) for slot, fields in structure.statics.items()},
        "mutable_slots": structure.mutable_slots,
        "watched_slots": structure.watched_slots,
        "constants": _by_name(constants),
    }


def restore(state: dict[str, Any]) -> tuple[Structure, dict[int, Any]]:
    """Undo `store`."""
    branches = [(_restore_shell(shell), *slots) for shell, *slots in state["branches"]]
    structure = object.__new__(Structure)
    structure.__setstate__(state | {"branches": branches})
    return structure, state["constants"]


def _by_name(values: Mapping[Any, object]) -> dict[Any, object]:
    return {key: ByName.wrap(value) for key, value in values.items()}


def _store_shell(shell: Shell) -> StoredShell:
    names = [name for base in type(shell).__mro__ for name in vars(base).get("__slots__", ())]
    fields = {name: None if name in _CACHES else getattr(shell, name) for name in names}
    if "items" in fields:
        fields["items"] = _store_shell(fields["items"])  # type: ignore[arg-type]
    if "data" in fields:
        fields["data"] = ByName.wrap(fields["data"])
    return _TAGS[type(shell)], fields


def _restore_shell(stored: StoredShell) -> Shell:
    tag, fields = stored
    shell = object.__new__(_SHELLS[tag])
    for name, value in fields.items():
        setattr(shell, name, _restore_shell(value) if name == "items" else value)
    return shell


def _unpicklable_parts(structure: Structure, constants: Mapping[int, object]) -> list[Fault]:
    faults = []
    for shell, slot, _, _ in structure.branches:
        if not pickles(_store_shell(shell)):
            path = structure.slot_paths[slot]
            fields = structure.statics.get(slot, {}).items()
            named = [unpicklable((*path, name), item) for name, item in fields if not pickles(item)]
            faults += named or [
                unpicklable(path, shell.data if pickles(shell.type) else shell.type)
            ]
    paths = structure.paths
    return faults + [
        unpicklable(paths[i], item) for i, item in constants.items() if not pickles(item)
    ]

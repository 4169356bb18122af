"""A structure as plain data, for a pickle that names none of treekit's or JAX's private classes.

Stored data depends on these tags, and on the names of the nodedefs' slots.
"""

from __future__ import annotations

import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np

from treekit._core import libraries
from treekit._core.dtypes import DType, is_extension
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.nodes import nodedefs, registered, unregistered
from treekit._core.nodes.attributes import Attributes, WithAttributes
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import as_registry
from treekit._core.nodes.structure import Structure
from treekit._core.nodes.ties import Ties
from treekit._core.objects import holds_arrays
from treekit._core.paths import Keys, show_value

VERSION = 3
"""Of a pickled `Layout` or `Codec`."""
StoredNodeDef = tuple[str, dict[str, Any]]

_NODEDEFS: dict[str, type[NodeDef]] = {
    "none": nodedefs.NoneDef,
    "sequence": nodedefs.SequenceDef,
    "namedtuple": nodedefs.NamedTupleDef,
    "dict": nodedefs.DictDef,
    "mixed dict": nodedefs.MixedDictDef,
    "ordered dict": nodedefs.OrderedDictDef,
    "default dict": nodedefs.DefaultDictDef,
    "jax": registered.JaxDef,
    "jax by attribute": registered.NamedByAttributeDef,
    "distrax": registered.BorrowingDef,
    "optree": registered.OptreeDef,
    "record": unregistered.RecordDef,
    "sequence subclass": unregistered.SequenceSubclassDef,
    "mapping": unregistered.MappingDef,
    "with attributes": WithAttributes,
}
_TAGS = {cls: tag for tag, cls in _NODEDEFS.items()}
_CACHES = ("entries", "_unflatten")
_NESTED = ("items", "inner")
_EXTENSION_DTYPES = [
    (np.dtype(cls), np.dtype(cls).__reduce__()[2])
    for cls in vars(ml_dtypes).values()
    if isinstance(cls, type) and issubclass(cls, np.generic)
]


def store(structure: Structure, constants: Mapping[int, object]) -> dict[str, Any]:
    """The structure, and the leaves that stay with it. Names what the pickler would fail on."""
    if _is_standard_pickler():
        raise_faults(_unpicklable_parts(structure, constants))
    stored = {nodedef: _store_nodedef(nodedef) for nodedef, _, _, _ in structure.branches}
    return {
        "branches": [(stored[nodedef], *slots) for nodedef, *slots in structure.branches],
        "leaf_slots": structure.leaf_slots,
        "registry": as_registry(structure.registry).name,
        "statics": {slot: _by_name(fields) for slot, fields in structure.statics.items()},
        "mutable_slots": structure.mutable_slots,
        "ties": structure.ties and tuple(structure.ties),
        "constants": _by_name(constants),
    }


def restore(state: dict[str, Any]) -> tuple[Structure, dict[int, Any]]:
    """Undo `store`."""
    branches = [(_restore_nodedef(nodedef), *slots) for nodedef, *slots in state["branches"]]
    registry = state["registry"]
    structure = Structure(branches, state["leaf_slots"], registry)  # type: ignore[arg-type]
    structure.statics, structure.mutable_slots = state["statics"], state["mutable_slots"]
    structure.ties = Ties(*state["ties"]) if state.get("ties") else None
    for index, (nodedef, slot, start, stop) in enumerate(structure.branches):
        if nodedef.kind == "custom" and len(libraries.unordered_fields(nodedef.type) or ()) > 1:
            cause = f"this {nodedef.type.__name__} was pickled by position, in an unknown order."
            raise tree_error(structure.slot_paths[slot], cause, "Make it anew from an example.")
        if slot in state.get("watched_slots", ()):  # version 2's nodes with other attributes
            whole = WithAttributes(nodedef, Attributes((), {}), (), structure.slot_paths[slot])
            structure.branches[index] = whole, slot, start, stop
    return structure, state["constants"]


def pickled_version(state: dict[str, Any], newest: int, what: str) -> int:
    """The version of a pickle's state, which the first didn't record. Call this before all else."""
    # Unpickling bfloat16 or its like gives this process's dtype the flags of the writer's. If
    # those came from another version of ml_dtypes, JAX no longer recognises the dtype.
    for dtype, flags in _EXTENSION_DTYPES:
        if dtype.__reduce__()[2] != flags:
            dtype.__setstate__(flags)  # type: ignore[attr-defined]
    version: int = state.get("version", 1)
    if version > newest:
        cause = f"this {what} was pickled in version {version}, and this treekit reads {newest}."
        raise tree_error(None, cause, "Upgrade treekit.")
    return version


def store_dtypes(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """`fields`, with a PRNG key's dtype as its name. JAX's own pickle suits only its version."""
    is_plain = all(isinstance(field, (np.dtype, tuple, str, int)) for field in fields)
    names = {} if is_plain else {dtype: name for name, dtype in _key_dtypes().items()}
    return tuple(names.get(field, field) for field in fields)


def restore_dtypes(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Undo `store_dtypes`. bfloat16 and its like become this process's own, to hash as those do."""
    own = [np.dtype(x.type) if isinstance(x, np.dtype) and is_extension(x) else x for x in fields]
    return tuple(_key_dtypes()[x] if type(x) is str and x.startswith("key<") else x for x in own)


def _key_dtypes() -> dict[str, DType]:
    impls = ("threefry2x32", "rbg", "unsafe_rbg")
    keys = jax.eval_shape(lambda: [jax.random.key(0, impl=impl) for impl in impls])
    return {str(key.dtype): key.dtype for key in keys}


def _store_nodedef(nodedef: NodeDef) -> StoredNodeDef:
    if type(nodedef) not in _TAGS:
        return "jax", {"data": nodedef}
    names = [name for base in type(nodedef).__mro__ for name in vars(base).get("__slots__", ())]
    fields: dict[str, Any] = {
        name: None if name in _CACHES else getattr(nodedef, name) for name in names
    }
    stored = {n: _store_nodedef(x) if n in _NESTED else _ByName.wrap(x) for n, x in fields.items()}
    return _TAGS[type(nodedef)], stored


def _restore_nodedef(stored: StoredNodeDef) -> NodeDef:
    tag, fields = stored
    if isinstance(own := fields.get("data"), NodeDef):  # a Fused of 0.2.0 brings its own
        return own
    nodedef = object.__new__(_NODEDEFS[tag])
    if isinstance(nodedef, registered.JaxDef):
        nodedef.attribute_count = None  # new in version 3
    for name, value in fields.items():
        setattr(nodedef, name, _restore_nodedef(value) if name in _NESTED else value)
    if isinstance(nodedef, registered.NamedByAttributeDef):
        nodedef.follow_this_process()
    return nodedef


class _ByName:
    """Pickles as a module's global, and unpickles as that very object.

    Pickle does so for functions and classes only. Equinox and lineax test sentinels by identity,
    and `jax.nn.relu` is an object whose copy can't be pickled.
    """

    def __init__(self, module: str, name: str) -> None:
        self._where = f"{module}:{name}"

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return pkgutil.resolve_name, (self._where,)

    @classmethod
    def wrap(cls, value: object) -> object:
        """`value`, with each such global in it, or in its tuples and frozensets, replaced."""
        if type(value) is tuple or type(value) is frozenset:
            return type(value)(map(cls.wrap, value))
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        # cloudpickle sends what `__main__` has by value, since a worker's `__main__` is another.
        is_named = isinstance(value, (type, types.FunctionType))
        if module is None or module.__name__ == "__main__" or is_named:
            return value
        name = next((name for name, held in vars(module).items() if held is value), None)
        is_sentinel = type(value).__eq__ is object.__eq__ or getattr(value, "__dict__", None) == {}
        if name is None or not (callable(value) or (is_sentinel and not holds_arrays(value))):
            return value
        return cls(module.__name__, name)


def _by_name(values: Mapping[Any, object]) -> dict[Any, object]:
    return {key: _ByName.wrap(value) for key, value in values.items()}


def _is_standard_pickler() -> bool:
    """`__getstate__` isn't told who is pickling, and these can do what pickle can't."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return not any("cloudpickle" in name or name.startswith("dill") for name in callers)


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(_ByName.wrap(value))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _unpicklable_parts(structure: Structure, constants: Mapping[int, object]) -> list[Fault]:
    parts: list[tuple[Keys, object]] = []
    for nodedef, slot, _, _ in structure.branches:
        if not _pickles(_store_nodedef(nodedef)):
            path = structure.slot_paths[slot]
            fields = structure.statics.get(slot, {}).items()
            named = [((*path, name), item) for name, item in fields if not _pickles(item)]
            parts += named or [(path, nodedef.data if _pickles(nodedef.type) else nodedef.type)]
    parts += [(structure.paths[i], item) for i, item in constants.items() if not _pickles(item)]
    remedy = "Use cloudpickle, or define it at the top level of a module."
    return [Fault(path, f"pickle can't store {show_value(part)}.", remedy) for path, part in parts]

"""A tree in memory as a checkpoint."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import DType, dtype_kind, key_format, plain_shape
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import LeafType, leaf_type, reading_fault, show_leaf, to_numpy
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.paths import Path
from treekit._core.selection import Selector, pick_in, pick_names
from treekit.checkpoint.model import lazy, nesting
from treekit.checkpoint.model.entry import (
    IN_MEMORY,
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    OwnEntry,
    key_dtype,
    name_path,
    python_entry,
    under,
)
from treekit.checkpoint.model.nesting import FLAT, LEAF, Nesting
from treekit.checkpoint.reading import constants
from treekit.checkpoint.reading.equinox_state import note_layers
from treekit.checkpoint.reading.own_nodes import holds_fused, unfused, with_stored_offsets
from treekit.checkpoint.reading.transform import is_nothing, transform, unmatched_faults
from treekit.checkpoint.storage.limits import PastLimit, check_count, check_names

_ABSENT = object()  # A skipped leaf. A sequence has None there, to keep the others' positions.
_KEY_IMPLS = ("threefry2x32", "rbg", "unsafe_rbg")


def from_tree(tree: object, registry: str, skip: Selector = ()) -> Checkpoint:
    """An opened checkpoint inside `tree` stays unread. What `skip` picks is not even looked at."""
    try:
        return _from_tree(tree, Registry(registry, (Checkpoint, Entry)), skip)
    except PastLimit as error:
        raise tree_error(None, f"the tree is too large: {error}.", "Take it in parts.") from None


def _from_tree(tree: object, registry: Registry, skip: Selector) -> Checkpoint:
    leaves, structure = flatten(tree, registry, "rebuild")
    if holds_fused(structure):
        return _from_tree(unfused(tree, registry), registry, skip)
    leaves = with_stored_offsets(structure, leaves)
    picked = None if is_nothing(skip) else pick_in(structure, skip)
    skipped = set(picked.indices if picked else ())
    outside, skipped_outside = constants.outside_leaves(leaves, structure), set[str]()
    if picked:
        skipped_outside, picked = constants.pick_outside(outside, picked)
    names = structure.names()
    entries: dict[str, Entry] = {}
    faults: list[Fault] = []
    inside: list[Checkpoint] = []
    ends: list[Nesting] = [LEAF] * len(leaves)
    for index, (name, leaf) in enumerate(zip(names, leaves)):
        if index in skipped:
            ends[index] = _ABSENT
        elif entry := _array_entry(leaf, name):
            entries[name] = entry
        elif isinstance(leaf, Checkpoint):
            inside.append(leaf)
            entries.update(leaf.entries if leaf is tree else under(name, leaf))
            ends[index] = dict.fromkeys(leaf, LEAF) if leaf.nesting is FLAT else leaf.nesting
        elif obstacle := _obstacle(leaf, found := leaf_type(leaf)):
            faults.append(Fault(structure.paths[index], *obstacle))
        elif found.kind == "function":
            ends[index] = None
        else:
            entries[name] = _other_entry(leaf, found, name)
    check_names(names)
    containers, has_leafless = nesting_of(structure, ends)
    try:
        if inside or has_leafless:  # The leaves' names don't show these nodes' names or depth.
            nesting.separate(containers)
    except ValueError as error:
        cause = f"with the checkpoints inside this tree, {error}."
        raise tree_error(None, cause, "Put each under a key of its own.") from None
    note_layers(entries, structure)
    extra = {key: text for part in reversed(inside) for key, text in part.extra.items()}
    constants.record(outside, skipped_outside, extra, faults)
    paths = tuple(path for part in inside for path in part.paths)
    whole = Checkpoint(entries, containers, extra, IN_MEMORY, paths)
    if picked and inside:  # A pattern may pick names within them.
        patterns = [choice for choice in picked.choices if isinstance(choice, str | Path)]
        unmatched = pick_names(entries, patterns).unmatched
        if found_inside := [choice for choice in patterns if choice not in unmatched]:
            whole = transform(whole, None, found_inside, None, faults).result
        picked = picked._replace(unmatched=[c for c in picked.unmatched if c not in found_inside])
    raise_faults((unmatched_faults(picked, "skip", names) if picked else []) + faults)
    return whole


def nesting_of(structure: Structure, ends: Sequence[Nesting]) -> tuple[Nesting, bool]:
    """The tree's containers, with one of `ends` in place of each leaf; and whether any is empty."""
    count, has_leafless = 0, False

    def container(nodedef: NodeDef, children: list[Nesting]) -> Nesting:
        nonlocal count, has_leafless
        has_leafless |= not children
        if nodedef.kind == "none":
            return None
        if (has_gaps := _ABSENT in children) and children.count(_ABSENT) == len(children):
            return _ABSENT
        keys, count = nodedef.keys, count + len(children)
        if not nesting.PLAIN_KEYS.issuperset(map(type, keys)):
            keys = tuple(map(nesting.plain_key, keys))
        if nodedef.kind in ("sequence", "custom") and keys == tuple(range(len(keys))):
            children = [None if x is _ABSENT else x for x in children] if has_gaps else children
            return children if issubclass(nodedef.type, list) else tuple(children)
        if len(built := dict(zip(keys, children))) < len(keys):
            path = next(path for path, other in structure.nodes() if other is nodedef)
            raise tree_error(path, "two of its keys have one name.", "Rename one of them.")
        return {key: x for key, x in built.items() if x is not _ABSENT} if has_gaps else built

    root = structure.fold_without_paths(ends, container)
    check_count(count)
    return (root if root is not _ABSENT else {} if structure.classes else None), has_leafless


def _obstacle(leaf: object, found: LeafType) -> tuple[str, str] | None:
    """Why a leaf can't be stored, and the remedy."""
    if fault := reading_fault(leaf, None):
        return fault.cause, fault.remedy
    if found.kind == "tracer":
        return "this is a tracer.", "Call this outside of jit, grad and vmap."
    if dtype_kind(found.dtype) == "key" and key_impl(found.dtype) is None:
        return "its PRNG implementation has no name.", "Use jax.random.key_data of it."
    value = leaf_type(leaf.value) if isinstance(leaf, enum.Enum) else found
    is_data = value.is_numeric or (value.is_array and not value.dtype.hasobject)
    if is_data or value.kind == "text" or found.kind == "function":
        return None
    remedy = "Make it an array, a number, a string or a static field, or register it as a pytree."
    if isinstance(leaf, os.PathLike):
        remedy = "Make it a str or, to use the checkpoint there, tk.checkpoint.open(path)."
    return f"{show_leaf(leaf)} can't be stored.", remedy


def key_impl(dtype: DType) -> str | None:
    impl = key_format(dtype).impl
    names = [impl] if isinstance(impl, str) else _KEY_IMPLS
    return next((name for name in names if key_dtype(name) == dtype), None)


def _array_entry(leaf: Any, name: str) -> Entry | None:
    """For most leaves: the plain arrays, which nothing keeps from being stored."""
    if type(leaf) is np.ndarray and leaf.dtype.isnative and not leaf.dtype.hasobject:
        return _OnHost(leaf)
    if type(leaf) in CONCRETE_ARRAY_TYPES and not leaf.is_deleted():
        return _OnDevices(leaf, name)
    return leaf if isinstance(leaf, Entry) else None


def _other_entry(leaf: Any, found: LeafType, name: str) -> Entry:
    shape, dtype = found.shape, found.dtype
    if found.kind == "jax" and dtype_kind(dtype) == "key":
        words = plain_shape(shape, dtype), np.dtype(np.uint32)
        data = lazy.Derived(*words, lambda: _to_host(jax.random.key_data(leaf), name))
        # Without a sharding it may wrap a NumPy array, which can't say where it is.
        return Entry(data, "key", key_impl(dtype), found.sharding and leaf)
    if found.kind == "jax":
        return _OnDevices(leaf, name)
    if found.kind in ("torch", "foreign"):
        data = lazy.Derived(shape, dtype, lambda: to_numpy(leaf))
        return Entry(data, leaf=leaf if found.kind == "torch" else None)
    if isinstance(leaf, enum.Enum):
        return _other_entry(leaf.value, leaf_type(leaf.value), name)
    if found.kind in ("text", "number"):
        leaf = next(cls for cls in (*NUMBER_DTYPES, str, bytes) if isinstance(leaf, cls))(leaf)
    return python_entry(leaf, "the tree")


class _OnHost(lazy.InMemory, OwnEntry):
    leaf = property(lazy.InMemory.view)


class _OnDevices(lazy.Derived, OwnEntry):
    leaf: jax.Array

    def __init__(self, array: jax.Array, name: str) -> None:
        lazy.Lazy.__init__(self, array.shape, array.dtype)
        self.leaf, self._name = array, name

    def view(self) -> lazy.Array:
        return _to_host(self.leaf, self._name)


def _to_host(array: jax.Array, name: str) -> lazy.Array:
    if not isinstance(array, jax.Array) or array.is_fully_replicated:
        return np.asarray(array)
    if not array.is_fully_addressable:
        remedy = "Save it to Orbax as it is, from every process, or gather it first."
        raise tree_error(name_path(name), "parts of this array are on other hosts.", remedy)
    # np.asarray would leave a gathered copy attached to the array, and so one of the whole model.
    result = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            result[shard.index] = shard.data
    return result

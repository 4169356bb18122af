"""A tree in memory as a checkpoint."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.dtypes import DType, dtype_kind, key_format, plain_shape
from treekit._core.errors import Fault, errors_among, raise_faults, tree_error
from treekit._core.leaves import LeafType, classify, leaf_type, reading_fault, show_leaf, to_numpy
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import Registry
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.paths import Path
from treekit._core.selection import Selector, pick, pick_names
from treekit.checkpoint.model import lazy, nesting
from treekit.checkpoint.model.entry import (
    IN_MEMORY,
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    key_data_type,
    python_entry,
    under,
)
from treekit.checkpoint.model.nesting import FLAT, LEAF, Nesting
from treekit.checkpoint.reading import constants
from treekit.checkpoint.reading.equinox_state import note_layers
from treekit.checkpoint.reading.fused import holds_fused, unfused
from treekit.checkpoint.reading.transform import is_nothing, transform, unmatched_faults
from treekit.checkpoint.storage.limits import PastLimit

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
    picked = None if is_nothing(skip) else pick(tree, skip, registry)
    skipped = set(picked.indices if picked else ())
    outside, skipped_outside = constants.outside_leaves(leaves, structure), set[str]()
    if picked:
        skipped_outside, picked = constants.pick_outside(outside, picked)
    inside = [x for i, x in enumerate(leaves) if isinstance(x, Checkpoint) and i not in skipped]
    types = classify(None if isinstance(leaf, Checkpoint | Entry) else leaf for leaf in leaves)
    entries: dict[str, Entry] = {}
    faults: list[Fault] = []
    ends: list[Nesting] = []
    for name, path, leaf, found in zip(structure.names(), structure.paths, leaves, types):
        nesting.check_name(name)
        if len(ends) in skipped:
            ends.append(_ABSENT)
        elif isinstance(leaf, Checkpoint):
            entries.update(under(name, leaf) if path else leaf.entries)
            ends.append(dict.fromkeys(leaf, LEAF) if leaf.nesting is FLAT else leaf.nesting)
        else:
            own = [] if isinstance(leaf, Entry) else _faults(leaf, found, path)
            faults += own
            is_stored = found.kind != "function" and not errors_among(own)
            if is_stored:
                entries[name] = _leaf_entry(leaf, found, path)
            ends.append(LEAF if is_stored else None)
    containers = nesting_of(structure, ends)
    try:
        nesting.separate(containers)
    except ValueError as error:
        cause = f"with the checkpoints inside this tree, {error}."
        raise tree_error(None, cause, "Put each under a key of its own.") from None
    note_layers(entries, tree, structure)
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
    raise_faults((unmatched_faults(picked, "skip", structure.names()) if picked else []) + faults)
    return whole


def nesting_of(structure: Structure, ends: Sequence[Nesting]) -> Nesting:
    """The tree's containers as builtins, with one of `ends` in place of each leaf."""
    root = structure.fold(ends, _container)
    return None if root is _ABSENT else root


def _container(path: Path, nodedef: NodeDef, children: list[Nesting]) -> Nesting:
    if nodedef.kind == "none":
        return None
    if children and all(child is _ABSENT for child in children):
        return _ABSENT if path else {}
    keys = [nesting.plain_key(key) for key in nodedef.keys]
    if nodedef.kind in ("sequence", "custom") and keys == list(range(len(keys))):
        children = [None if child is _ABSENT else child for child in children]
        return children if issubclass(nodedef.type, list) else tuple(children)
    if len(set(keys)) < len(keys):
        raise tree_error(path, "two of its keys have one name.", "Rename one of them.")
    return {key: child for key, child in zip(keys, children) if child is not _ABSENT}


def _faults(leaf: object, found: LeafType, path: Path) -> list[Fault]:
    if fault := reading_fault(leaf, path):
        return [fault]
    if found.kind == "tracer":
        return [Fault(path, "this is a tracer.", "Call this outside of jit, grad and vmap.")]
    if dtype_kind(found.dtype) == "key" and key_impl(found.dtype) is None:
        cause = "its PRNG implementation has no name."
        return [Fault(path, cause, "Use jax.random.key_data of it.")]
    value = leaf_type(leaf.value) if isinstance(leaf, enum.Enum) else found
    is_data = value.is_numeric or (value.is_array and not value.dtype.hasobject)
    if is_data or value.kind == "text" or found.kind == "function":
        return []
    remedy = "Make it an array, a number, a string or a static field, or register it as a pytree."
    if isinstance(leaf, os.PathLike):
        remedy = "Make it a str or, to use the checkpoint there, tk.checkpoint.open(path)."
    return [Fault(path, f"{show_leaf(leaf)} can't be stored.", remedy)]


def key_impl(dtype: DType) -> str | None:
    impl = key_format(dtype).impl
    names = [impl] if isinstance(impl, str) else _KEY_IMPLS
    return next((name for name in names if key_data_type(name)[0] == dtype), None)


def _leaf_entry(leaf: Any, found: LeafType, path: Path) -> Entry:
    shape, dtype = found.shape, found.dtype
    if found.kind == "jax" and dtype_kind(dtype) == "key":
        words = plain_shape(shape, dtype), np.dtype(np.uint32)
        data = lazy.Derived(*words, lambda: _to_host(jax.random.key_data(leaf), path))
        # Without a sharding it may wrap a NumPy array, which can't say where it is.
        return Entry(data, "key", key_impl(dtype), found.sharding and leaf)
    if found.kind == "jax":
        return Entry(lazy.Derived(shape, dtype, lambda: _to_host(leaf, path)), leaf=leaf)
    if found.kind in ("torch", "foreign"):
        data = lazy.Derived(shape, dtype, lambda: to_numpy(leaf))
        return Entry(data, leaf=leaf if found.kind == "torch" else None)
    if type(leaf) is np.ndarray and leaf.dtype.isnative:
        return Entry(lazy.InMemory(leaf), leaf=leaf)
    if isinstance(leaf, enum.Enum):
        return _leaf_entry(leaf.value, leaf_type(leaf.value), path)
    if found.kind in ("text", "number"):
        leaf = next(cls for cls in (*NUMBER_DTYPES, str, bytes) if isinstance(leaf, cls))(leaf)
    return python_entry(leaf, "the tree")


def _to_host(array: jax.Array, path: Path) -> lazy.Array:
    if not isinstance(array, jax.Array) or array.is_fully_replicated:
        return np.asarray(array)
    if not array.is_fully_addressable:
        remedy = "Save it to Orbax as it is, from every process, or gather it first."
        raise tree_error(path, "parts of this array are on other hosts.", remedy)
    # np.asarray would leave a gathered copy attached to the array, and so one of the whole model.
    result = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            result[shard.index] = shard.data
    return result

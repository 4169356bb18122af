"""A tree in memory as a checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.bits import key_format, plain_shape
from treekit._core.compat import is_tracer
from treekit._core.editing import replace
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, is_numpy, is_python_number, is_shaped, show_leaf
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.nodes.walker import walk
from treekit._core.paths import Path
from treekit.checkpoint import _lazy, _nesting
from treekit.checkpoint._entry import (
    IN_MEMORY,
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    key_data_type,
    python_entry,
)
from treekit.checkpoint._subtrees import nesting_in_a_tree
from treekit.checkpoint.formats.torch import tensor_entry

_KEY_IMPLS = ("threefry2x32", "rbg", "unsafe_rbg")


@dataclasses.dataclass(frozen=True)
class _Opened:
    """An opened checkpoint, as one leaf of a tree."""

    checkpoint: Checkpoint
    shape = dtype = None


def from_tree(tree: object, registry: str) -> Checkpoint:
    leaves, structure = flatten(tree, registry)
    if any(shell.type is Checkpoint for shell, *_ in structure.branches):
        nodes = walk(tree, registry, lambda value: isinstance(value, Checkpoint))
        opened = {n.path: _Opened(n.value) for n in nodes if isinstance(n.value, Checkpoint)}
        leaves, structure = flatten(replace(tree, opened, registry=registry), registry)
    entries: dict[str, Entry] = {}
    faults, ends = [], list[object]()
    for name, path, leaf in zip(structure.names(), structure.paths, leaves):
        _nesting.check_name(name)
        if isinstance(leaf, _Opened):
            for inner, entry in leaf.checkpoint.items():
                entries[f"{name}.{inner}" if name and inner else name or inner] = entry
            ends.append(nesting_in_a_tree(leaf.checkpoint))
        elif callable(leaf) and not is_shaped(leaf):
            ends.append(None)
        elif not isinstance(leaf, Entry) and (refusal := _refusal(leaf)):
            faults.append(Fault(path, *refusal))
        else:
            entries[name] = _leaf_entry(leaf, path)
            ends.append(_nesting.LEAF)
    raise_faults(faults)
    nesting = nesting_of(structure, ends)
    _nesting.separate(nesting)
    inside = [leaf.checkpoint for leaf in leaves if isinstance(leaf, _Opened)]
    extra = {key: text for part in reversed(inside) for key, text in part.extra.items()}
    paths = tuple(path for part in inside for path in part.paths)
    return Checkpoint(entries, nesting, extra, IN_MEMORY, paths)


def nesting_of(structure: Structure, ends: Sequence[object]) -> object:
    """The tree's containers as builtins, with one of `ends` in place of each leaf."""
    nodes: list[object] = [None] * structure.slot_count
    for slot, end in zip(structure.leaf_slots, ends):
        nodes[slot] = end
    for shell, slot, start, stop in reversed(structure.branches):
        nodes[slot] = _container(shell, nodes[start:stop], structure.slot_paths[slot])
    return nodes[0]


def _container(shell: Shell, children: list[Any], path: Any) -> Any:
    if shell.kind == "none":
        return None
    keys = [_nesting.plain_key(key) for key in shell.keys]
    if shell.kind in ("sequence", "custom") and keys == list(range(len(keys))):
        return children if issubclass(shell.type, list) else tuple(children)
    if len(set(keys)) < len(keys):
        raise tree_error(path, "two of its keys have one name.", "Rename one of them.")
    return dict(zip(keys, children))


def _is_tensor(leaf: Any) -> bool:
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def _refusal(leaf: Any) -> tuple[str, str] | None:
    if is_tracer(leaf):
        return "this is a tracer.", "Save outside of jit, grad and vmap."
    if isinstance(leaf, jax.Array):
        with contextlib.suppress(
            AttributeError
        ):  # A key may wrap a NumPy array, which lacks these.
            if leaf.is_deleted():
                return "this array was deleted or donated.", "Save the result that replaced it."
        if dtype_kind(leaf.dtype) == "key" and key_impl(leaf.dtype) is None:
            return "its PRNG implementation has no name.", "Save jax.random.key_data of it."
        return None
    if isinstance(leaf, np.ma.MaskedArray):
        return "its mask would be lost.", "Save its .data and its .mask as two arrays."
    value = leaf.value if isinstance(leaf, enum.Enum) else leaf
    is_plain = is_python_number(value) or isinstance(value, str | bytes)
    if is_plain or _is_tensor(leaf) or (is_numpy(leaf) and not leaf.dtype.hasobject):
        return None
    if is_shaped(leaf) and not is_numpy(leaf):
        return f"this {type(leaf).__name__} has no values.", "Save real arrays."
    return (
        f"{show_leaf(leaf)} can't be stored.",
        "Make it an array, a number, a string or a static field, or register it as a pytree.",
    )


def key_impl(dtype: Any) -> str | None:
    impl = key_format(dtype).impl
    names = [impl] if isinstance(impl, str) else _KEY_IMPLS
    return next((name for name in names if key_data_type(name)[0] == dtype), None)


def _leaf_entry(leaf: Any, path: Path) -> Entry:
    if isinstance(leaf, jax.Array) and dtype_kind(leaf.dtype) == "key":
        shape, words = plain_shape(leaf.shape, leaf.dtype), np.dtype(np.uint32)
        data = _lazy.borrowed(shape, words, lambda: _to_host(jax.random.key_data(leaf), path))
        is_here = getattr(leaf, "is_fully_addressable", True)  # One that wraps NumPy's can't say.
        return Entry(data, "key", key_impl(leaf.dtype), None if is_here else leaf)
    if isinstance(leaf, jax.Array):
        return Entry(
            _lazy.borrowed(leaf.shape, leaf.dtype, lambda: _to_host(leaf, path)), leaf=leaf
        )
    if _is_tensor(leaf):
        return dataclasses.replace(tensor_entry(leaf), leaf=leaf)
    if type(leaf) is np.ndarray and leaf.dtype.isnative:
        return Entry(_lazy.in_memory(leaf), leaf=leaf)
    value = leaf.value if isinstance(leaf, enum.Enum) else leaf
    if isinstance(value, str | bytes) or is_python_number(value):
        value = next(cls for cls in (*NUMBER_DTYPES, str, bytes) if isinstance(value, cls))(value)
    return python_entry(value, "the tree")


def _to_host(array: jax.Array, path: Path) -> _lazy.Array:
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

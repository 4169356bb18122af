"""A tree in memory as a checkpoint."""

from __future__ import annotations

import contextlib
import enum
import sys
from typing import Any

import jax
import numpy as np

from treekit._core.bits import key_format, plain_shape
from treekit._core.compat import is_tracer
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, is_numpy, is_python_number, is_shaped, show_leaf
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.structure import flatten
from treekit.checkpoint import _lazy, _nesting
from treekit.checkpoint._entry import (
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    key_data_type,
    python_entry,
    unreadable_faults,
)
from treekit.checkpoint.formats.torch import tensor_entry

_KEY_IMPLS = ("threefry2x32", "rbg", "unsafe_rbg")


def from_tree(tree: Any, registry: str) -> Checkpoint:
    leaves, structure = flatten(tree, registry)
    entries, faults = {}, []
    nodes: list[Any] = [None] * structure.slot_count
    for name, path, slot, leaf in zip(
        structure.names(), structure.paths, structure.leaf_slots, leaves
    ):
        if callable(leaf) and not is_shaped(leaf):
            continue
        _nesting.check_name(name)
        if refusal := _refusal(leaf):
            faults.append(Fault(path, *refusal))
        else:
            entries[name], nodes[slot] = _leaf_entry(leaf), _nesting.LEAF
    raise_faults(faults + unreadable_faults(entries))
    for shell, slot, start, stop in reversed(structure.branches):
        nodes[slot] = _container(shell, nodes[start:stop], structure.slot_paths[slot])
    _nesting.separate(nodes[0])
    return Checkpoint(entries, nodes[0])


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
            if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
                return "parts of this array are on other hosts.", "Gather it, or use Orbax itself."
        if dtype_kind(leaf.dtype) == "key" and _key_impl(leaf.dtype) is None:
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


def _key_impl(dtype: Any) -> str | None:
    impl = key_format(dtype).impl
    names = [impl] if isinstance(impl, str) else _KEY_IMPLS
    return next((name for name in names if key_data_type(name)[0] == dtype), None)


def _leaf_entry(leaf: Any) -> Entry:
    if isinstance(leaf, jax.Array) and dtype_kind(leaf.dtype) == "key":
        shape, words = plain_shape(leaf.shape, leaf.dtype), np.dtype(np.uint32)
        data = _lazy.borrowed(shape, words, lambda: np.asarray(jax.random.key_data(leaf)))
        return Entry(data, "key", _key_impl(leaf.dtype))
    if isinstance(leaf, jax.Array):
        return Entry(_lazy.borrowed(leaf.shape, leaf.dtype, lambda: _to_host(leaf)))
    if _is_tensor(leaf):
        return tensor_entry(sys.modules["torch"], leaf)
    value = leaf.value if isinstance(leaf, enum.Enum) else leaf
    if isinstance(value, str | bytes) or is_python_number(value):
        value = next(cls for cls in (*NUMBER_DTYPES, str, bytes) if isinstance(value, cls))(value)
    return python_entry(value, "the tree")


def _to_host(array: jax.Array) -> _lazy.Array:
    if array.is_fully_replicated:
        return np.asarray(array)
    # np.asarray would leave a gathered copy attached to the array, and so one of the whole model.
    result = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            result[shard.index] = shard.data
    return result

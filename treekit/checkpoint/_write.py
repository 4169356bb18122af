"""`save` and `convert`: a checkpoint goes to its target whole, or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treekit._core.bits import key_format, plain_shape
from treekit._core.compat import is_tracer
from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, is_numpy, is_python_number, is_shaped, show_leaf
from treekit._core.shells import Shell
from treekit._core.structure import flatten
from treekit.checkpoint import _atomic, _casts, _lazy, _nesting, _open
from treekit.checkpoint._entry import (
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    key_data_type,
    name_path,
    python_entry,
    same_value,
    unreadable_faults,
)
from treekit.checkpoint._files import PastLimit, StrPath, file_error, reading, user_path
from treekit.checkpoint._formats.torch import tensor_entry
from treekit.checkpoint._plan import plan
from treekit.checkpoint._rules import RulesLike, as_rules

WRITABLE = ("safetensors", "orbax", "msgpack", "npz", "eqx")
_KEY_IMPLS = ("threefry2x32", "rbg", "unsafe_rbg")


def save(
    path: StrPath,
    tree: Any,
    format: str | None = None,
    overwrite: bool = False,
    *,
    registry: str = "auto",
) -> None:
    """Write the leaves of any pytree under their names, atomically.

    >>> tk.checkpoint.save("saved.safetensors", {"w": jnp.ones(2), "step": 3, "pair": (1.5, None)})
    >>> tk.checkpoint.load("saved.safetensors")
    {'pair': (1.5, None), 'step': 3, 'w': array([1., 1.], dtype=float32)}

    The suffix picks the format, and none means Orbax. Classes, static fields and functions are
    code, and are not stored: `load` takes them from `like`.
    """
    target = user_path(path)
    format = _target_format(target, format)
    try:
        checkpoint = _from_tree(tree, registry)
    except PastLimit as error:
        raise tree_error(None, f"the tree can't be saved: {error}.", "Save it in parts.") from None
    _write(checkpoint, target, format, overwrite)


def convert(
    source: StrPath,
    target: StrPath,
    rules: RulesLike = None,
    dtype: Any = None,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Stream a checkpoint into another format, through `rules`, casting its floats to `dtype`.

    >>> tk.checkpoint.save("before.npz", {"fc.weight": np.ones((3, 2), np.float32)})
    >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
    >>> tk.checkpoint.convert("before.npz", "after.msgpack", [rule], dtype="bfloat16")
    >>> dict(tk.checkpoint.open("after.msgpack"))
    {'dense.kernel': <bfloat16[2,3]>}

    A rule's own `dtype` wins over this one.
    """
    Conversion(source, target, rules, dtype, format, overwrite).run()


class Conversion:
    """A conversion that has been checked as far as names and shapes allow."""

    def __init__(
        self,
        source: StrPath,
        target: StrPath,
        rules: RulesLike,
        dtype: Any,
        format: str | None,
        overwrite: bool,
    ) -> None:
        self.target, self.overwrite = user_path(target), overwrite
        self.format = _target_format(self.target, format)
        if self.format == "eqx":
            cause = (
                "an .eqx file follows the order of a model's leaves, which only the model knows."
            )
            raise file_error(self.target, cause, "Load it with like=model, then save that.")
        float_dtype = None if dtype is None else _casts.parse_dtype(dtype)
        if float_dtype is not None and dtype_kind(float_dtype) != "float":
            cause = f"dtype casts floats only, and {float_dtype} is no float."
            raise tree_error(None, cause, "To cast particular tensors, give a rule a dtype.")
        rules = as_rules(rules)
        self.source = _open.open(source)
        _check_apart(self.source, self.target)
        self.result, self.moves, faults, _ = plan(self.source, rules)
        raise_faults(faults + unreadable_faults(self.result))
        if float_dtype is not None:
            typed = {n for m in self.moves if m.rule and rules[m.rule - 1].dtype for n in m.targets}
            entries = {
                name: entry if name in typed else _cast(name, entry, float_dtype)
                for name, entry in self.result.items()
            }
            self.result = dataclasses.replace(self.result, entries=entries)

    def check(self) -> None:
        """Raise what `run` would before it reads any data."""
        _prepare(self.result, self.target, self.format, self.overwrite)

    def run(self, verify: bool = False, advance: Callable[[int], None] | None = None) -> None:
        """`advance` hears of each stretch of bytes that is written, and again as it is verified."""
        result = self.result
        if advance:
            entries = {
                name: dataclasses.replace(entry, data=_lazy.watched(entry.data, advance))
                for name, entry in result.items()
            }
            result = dataclasses.replace(result, entries=entries)
        _write(result, self.target, self.format, self.overwrite, verify)


def _cast(name: str, entry: Entry, dtype: np.dtype[Any]) -> Entry:
    if entry.form != "array" or dtype_kind(entry.dtype) != "float":
        return entry
    return Entry(_casts.cast(entry.data, dtype, name, rounding=True))


def _check_apart(source: Checkpoint, target: pathlib.Path) -> None:
    """A target may replace the whole source, but never a part of it or something around it."""
    real, parts = pathlib.Path(os.path.realpath(target)), [p.resolve() for p in source.paths]
    if parts != [real] and any(real.is_relative_to(p) or p.is_relative_to(real) for p in parts):
        cause = f"writing here would harm the source, {source.paths[0]}."
        raise file_error(target, cause, "Choose a path outside it.")


def _target_format(target: pathlib.Path, format: str | None) -> str:
    choices = ", ".join(WRITABLE)
    if format is None:
        format = _open.SUFFIXES.get(target.suffix.lower()) if target.suffix else "orbax"
    if format is None:
        hint = nearest(target.suffix.lower(), _open.SUFFIXES)
        cause = f"the suffix {target.suffix!r} names no format.{hint}"
        raise file_error(target, cause, f"Change it, or give format (--format): {choices}.")
    format = str(format).lower()
    if format == "torch":
        raise file_error(target, "PyTorch files are read only.", "PyTorch can load .safetensors.")
    if format not in WRITABLE:
        cause = f"{format!r} is not a format.{nearest(format, WRITABLE)}"
        raise tree_error(None, cause, f"Choose from {choices}.")
    return format


def _prepare(checkpoint: Checkpoint, target: pathlib.Path, format: str, overwrite: bool) -> Any:
    with reading(target):
        _atomic.check_target(target, overwrite, format == "orbax")
    return _open.format_module(format).prepare(checkpoint)


def _write(
    checkpoint: Checkpoint, target: pathlib.Path, format: str, overwrite: bool, verify: bool = False
) -> None:
    write = _prepare(checkpoint, target, format, overwrite)
    with _atomic.replacing(target, overwrite, format == "orbax") as path:
        write(path)
        # Whatever the reader would refuse later, such as a header past a limit, is refused now.
        written = _open.read(path, format)
        faults = [
            Fault(name_path(name), f"it did not read back from {target} as written.", _UNTOUCHED)
            for name, entry in checkpoint.items()
            if name not in written.entries
            or not (
                same_value(entry, written[name]) if verify else str(entry) == str(written[name])
            )
        ]
        raise_faults(faults)


_UNTOUCHED = "The target is as it was. Check the disk, or choose another format."


def _from_tree(tree: Any, registry: str) -> Checkpoint:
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

"""A path or a tree as `infer` sees it: names, shapes and, if it has them, values."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from treekit._core.dtypes import DType, dtype_kind
from treekit._core.errors import tree_error
from treekit._core.libraries import is_tensor, tensor_dtype
from treekit._core.nodes.structure import flatten
from treekit.checkpoint.inference.layers import Tensor
from treekit.checkpoint.model.entry import Checkpoint, Entry, name_path
from treekit.checkpoint.reading.sources import is_path, open_source
from treekit.checkpoint.storage.url import StorageOptions


class Model(NamedTuple):
    tensors: dict[str, Tensor]
    entries: dict[str, Entry]  # Those that have values.

    @property
    def weights(self) -> dict[str, Entry]:
        return {n: entry for n, entry in self.entries.items() if self.tensors[n].kind == "float"}

    @property
    def ties(self) -> list[list[str]]:
        """The names of each array that is in the tree more than once."""
        names = collections.defaultdict(list)
        for name, entry in self.entries.items():
            if entry.leaf is not None:
                names[_identity(entry.leaf)].append(name)
        return [each for each in names.values() if len(each) > 1]


def _identity(leaf: Any) -> object:
    return (leaf.data_ptr(), leaf.shape, leaf.stride()) if is_tensor(leaf) else id(leaf)


def read_model(model: object, storage_options: StorageOptions) -> Model:
    shapes: dict[str, Tensor] = {}
    order: Sequence[str] = []
    if not (is_path(model) or isinstance(model, Checkpoint)):
        leaves, structure = flatten(model, "auto")
        order = structure.names()
        shapes = {n: found for n, x in zip(order, leaves) if (found := _shape_only(x)) is not None}
        model = {n: x for n, x in zip(order, leaves) if n not in shapes} if shapes else model
    entries = open_source(model, storage_options=storage_options).entries
    tensors = {name: _described(entry) for name, entry in entries.items()} | shapes
    if shapes:
        tensors = {name: tensors[name] for name in order if name in tensors}
    if name := next((name for name in tensors if "{" in name or "}" in name), None):
        raise tree_error(name_path(name), "a rule can't spell a brace.", "Rename this tensor.")
    return Model(tensors, entries)


def _shape_only(leaf: Any) -> Tensor | None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return Tensor(leaf.shape, _kind(leaf.dtype))
    if is_tensor(leaf) and leaf.is_meta:
        return Tensor(tuple(leaf.shape), _kind(tensor_dtype(leaf.dtype)))
    return None


def _described(entry: Entry) -> Tensor:
    if entry.form in ("constant", "unreadable"):
        return Tensor((), "string")
    return Tensor(entry.shape, "number" if entry.form == "number" else _kind(entry.dtype))


@functools.lru_cache(maxsize=64)
def _kind(dtype: DType) -> str:
    kind = dtype_kind(dtype)
    return {"complex": "float", "bool": "integer"}.get(kind, kind)

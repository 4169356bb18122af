"""A `Fused` as 0.2.0 showed it to JAX, and so as it was stored: one dict of buffers."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.errors import tree_error
from treekit._core.leaves import classify, is_array
from treekit._core.nodes.nodedefs import NodeDef
from treekit._fuse.form import Form
from treekit._fuse.packing import LARGEST_FUSED, Buffer
from treekit._ravel.placement import is_split


class Buffered(NodeDef):
    """The node that stands for a `Fused` in a `Layout` or a `Codec` of that version.

    `state` is what that version pickled, whose buffers count constants among the leaves.
    """

    kind, registry, keys = "record", "jax", ("arrays",)

    def __init__(
        self, cls: type, assemble: Callable[..., Any], form: Form, state: dict[str, Any]
    ) -> None:
        self.type, self.data, self._assemble, self._state = cls, form, assemble, state
        self._buffers = list(map(Buffer._make, state["buffers"]))
        names = [
            f"buffer_{number}" if buffer.shapes else str(form.structure.paths[buffer.indices[0]])
            for number, buffer in enumerate(self._buffers)
        ]
        if "" in names or len(set(names)) < len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names)]
        self._names = names
        self.has_buffers = any(buffer.shapes for buffer in self._buffers)

    def unflatten(self, children: Sequence[Any]) -> object:
        arrays = [children[0][name] for name in self._names]
        if not all(is_array(x) for x, buffer in zip(arrays, self._buffers) if buffer.shapes):
            cause = "this was made for a Fused by treekit 0.2.0, and knows only its buffers."
            raise tree_error(None, cause, "Make a new one from the Fused.")
        return self._assemble(self.data, self.data.children(self.cut(arrays)))

    def split(self, node: Any) -> Sequence[object] | None:
        is_fused = isinstance(node, self.type)
        leaves = self.data.structure.split(node.unfuse()) if is_fused else None
        if leaves is None:
            return None
        arrays = [_join([leaves[i] for i in b.indices], b.shapes) for b in self._buffers]
        return None if any(x is None for x in arrays) else [dict(zip(self._names, arrays))]

    def cut(self, arrays: Sequence[Any]) -> list[object]:
        leaves = {}
        for (indices, shapes), array in zip(self._buffers, arrays):
            if not (shapes and is_array(array)):  # a lone leaf, or a mask's bool for them all
                leaves.update(dict.fromkeys(indices, array))
                continue
            starts = itertools.accumulate(map(math.prod, shapes), initial=0)
            for index, shape, (start, stop) in zip(indices, shapes, itertools.pairwise(starts)):
                leaf = array[..., start:stop].reshape(array.shape[:-1] + shape)
                leaves[index] = leaf[()] if index in self._state["scalars"] else leaf
        return [leaves[index] for index in sorted(leaves)]

    def __reduce__(self) -> tuple[object, ...]:
        return operator.attrgetter("_fusion"), (Pickled(self.type, self._state),)


class Pickled:
    """Unpickles as an instance of `cls` with this state."""

    def __init__(self, cls: type, state: object) -> None:
        self._reduced = object.__new__, (cls,), state

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


def _join(leaves: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> object:
    """None if the leaves don't fit."""
    if not shapes:
        return leaves[0]
    first = leaves[0]
    if not all(is_array(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        return None
    leading = first.shape[: len(first.shape) - len(shapes[0])]
    if any((x.shape, x.dtype) != (leading + s, first.dtype) for x, s in zip(leaves, shapes)):
        return None
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return jax.ShapeDtypeStruct((*leading, sum(map(math.prod, shapes))), first.dtype)
    parts = [leaf.reshape(*leading, math.prod(shape)) for leaf, shape in zip(leaves, shapes)]
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    return xp.concatenate(parts, axis=-1)


def buffers_of(form: Form, leaves: Sequence[object]) -> dict[str, Any]:
    """The `state` that a `Fused` of this form had, given its leaves without the constants."""
    indices = [i for i, path in enumerate(form.structure.paths) if path not in form.constants]
    types = dict(zip(indices, classify(leaves)))
    groups: dict[Hashable, list[int]] = {}
    for index, leaf in types.items():
        is_fused = (
            (leaf.is_array or leaf.kind == "struct")
            and leaf.is_numeric
            and math.prod(leaf.shape) <= LARGEST_FUSED
            and not (leaf.sharding and is_split(leaf.sharding))
            and form.structure.paths[index] not in form.unpicked
        )
        key = leaf.kind.startswith("numpy"), leaf.dtype, leaf.weak
        groups.setdefault(key if is_fused else index, []).append(index)
    return {
        "buffers": [
            (tuple(group), tuple(types[i].shape for i in group) if len(group) > 1 else ())
            for group in groups.values()
        ],
        "scalars": {index for index, leaf in types.items() if leaf.kind == "numpy scalar"},
    }

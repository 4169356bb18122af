"""`Codec`: the conversion to NumPy arrays in builtins, worked out once."""

from __future__ import annotations

from typing import Any, Generic

import jax
import numpy as np
from typing_extensions import TypeVar

from treekit._convert.builtins import key_clashes
from treekit._convert.wire import Column, Wire
from treekit._core import peers
from treekit._core.bits import plain_dtype, plain_shape
from treekit._core.dtypes import PyTree, canonical
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import LeafType, classify, show_array, show_leaf
from treekit._core.nodes import stored
from treekit._core.nodes.statics import is_constant, snapshot
from treekit._core.nodes.structure import capture
from treekit._core.paths import Path, show_path
from treekit._core.pickling import pickled_version
from treekit._core.selection import Selector, pick

T = TypeVar("T", default=Any)
_PICKLE_VERSION = 2


class Codec(Generic[T]):
    """Turns trees like `like` into string-keyed dicts and tuples of NumPy arrays, and back.

    >>> codec = tk.Codec({"x": jnp.zeros(2, jnp.bfloat16), "reward": 0.0, "task": "reach"})
    >>> wire = codec.encode({"x": jnp.ones(2, jnp.bfloat16), "reward": 0.5, "task": "reach"})
    >>> wire
    {'reward': array(0.5, dtype=float32), 'x': array([16256, 16256], dtype=uint16)}
    >>> print(*codec.decode(wire).values())
    [1 1] 0.5 reach

    `like` is an example, the output of `jax.eval_shape`, or dm_env specs. None, static fields,
    functions, strings and the leaves that `static` picks stay in the codec.
    """

    def __init__(self, like: T, static: Selector = (), *, registry: str = "auto") -> None:
        leaves, structure = capture(like, registry)
        stays = pick(like, static, structure.registry)
        faults = key_clashes(structure) + stays.idle_faults("static", of_predicates=False)
        constants: dict[int, object] = {}
        columns: dict[int, Column] = {}
        for index, (path, leaf, found) in enumerate(zip(structure.paths, leaves, classify(leaves))):
            if stays.marks[index] or not (found.kind == "number" or found.is_shaped):
                constants[index] = snapshot(leaf)
                if not stays.marks[index] and not is_constant(leaf):
                    faults.append(_opaque(path, leaf))
            elif column := _column(path, found, faults):
                columns[index] = column
        raise_faults(faults)
        self._own_wire = Wire(structure, columns, constants)

    @property
    def spec(self) -> PyTree:
        """What `encode` gives, with a `jax.ShapeDtypeStruct` for each array."""
        wire = self._own_wire
        return wire.nest([jax.ShapeDtypeStruct(c.wire_shape, c.wire_dtype) for c in wire.columns])

    def encode(self, tree: T) -> PyTree:
        """`tree` as dicts and tuples of NumPy arrays. One that needs no change is not copied."""
        wire = self._own_wire
        return wire.nest(wire.encode(tree)[0])

    def decode(self, wire: PyTree) -> T:
        """The tree that `encode` was given, with any leading axes that all the arrays share."""
        return self._own_wire.decode(self._own_wire.unnest(wire))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        columns = self._own_wire.columns
        shown = [f"{show_path(c.path)}: {show_array(c.shape, c.dtype)}" for c in columns[:8]]
        return f"Codec({', '.join(shown)}{', …' if len(columns) > 8 else ''})"

    def __getstate__(self) -> dict[str, object]:
        wire = self._own_wire
        return {
            "version": _PICKLE_VERSION,
            "structure": stored.store(wire.structure, wire.constants),
            "columns": {i: tuple(c)[1:] for i, c in zip(wire.leaf_indices, wire.columns)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if pickled_version(state, _PICKLE_VERSION, "Codec") == 1:
            structure, constants = state["_structure"], state["_constants"]
            indices = {path: index for index, path in enumerate(structure.paths)}
            columns = {indices[column.path]: column for column in state["_columns"]}
        else:
            structure, constants = stored.restore(state["structure"])
            columns = {i: Column(structure.paths[i], *c) for i, c in state["columns"].items()}
        self._own_wire = Wire(structure, columns, constants)

    def __deepcopy__(self, memo: object = None) -> Codec[T]:
        return self  # it never changes

    __copy__ = __deepcopy__


def wire_of(codec: Codec[Any]) -> Wire:
    """For the parts of treekit that handle a codec's columns one by one."""
    return codec._own_wire


def _opaque(path: Path, leaf: object) -> Fault:
    remedy = peers.arrays_remedy(leaf)
    return Fault(
        path,
        f"no registry opens {show_leaf(leaf)}, so what it holds can't travel.",
        f"{remedy} If it never changes, name it in static=.",
    )


def _column(path: Path, leaf: LeafType, faults: list[Fault]) -> Column | None:
    if not leaf.is_numeric or leaf.kind == "torch":
        what = "a PyTorch tensor" if leaf.kind == "torch" else f"the dtype {leaf.dtype}"
        cause = f"{what} doesn't hold numbers that JAX knows."
        remedy = "Convert it to a numeric array or, if it never changes, name it in static=."
        faults.append(Fault(path, cause, remedy))
        return None
    if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in leaf.shape):
        faults.append(Fault(path, f"the shape {leaf.shape} isn't fixed.", "Pad it to one size."))
        return None
    shape = tuple(map(int, leaf.shape))
    dtype = canonical(leaf.dtype) if leaf.kind == "number" else leaf.dtype
    return Column(path, shape, dtype, plain_shape(shape, dtype), plain_dtype(dtype), leaf.weak)

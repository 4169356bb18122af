"""Arrays with a value for each pattern: the work of `Layout.full` and `Fused.full`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from treekit._core import compat
from treekit._core.casts import cast, cast_number, checked_cast, find_loss
from treekit._core.dtypes import Array, DType, PyTree, Shape, canonical, dtype_kind, fetch
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import LeafType, classify, is_python_number, leaf_type
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.paths import Path, show_value
from treekit._core.selection import Selector, first_to_pick
from treekit._ravel import device, placement, traced
from treekit._ravel.segments import PathOf, SegmentTable, requested_dtype
from treekit._ravel.transfer import read_numbers

Value = Array | complex
_KINDS = ["bool", "integer", "float", "complex"]  # each holds the ones before it


def choose(
    opened: Structure,
    indices: Sequence[int],
    values: Mapping[Selector, ArrayLike],
    default: ArrayLike | None,
    repeats: Mapping[int, int] | None = None,
) -> list[Value]:
    """The value for each leaf at `indices`, of a tree that `flatten` has `opened`."""
    if not isinstance(values, Mapping):
        cause = f"{show_value(values)} is not a dict from patterns to values."
        raise tree_error(None, cause, 'Pass one such as {"**.bias": 0.0}, or {} with default=.')
    wheres = {key: key for key in values}
    keys = first_to_pick(opened, wheres, indices, "key", default is not None, repeats)
    given: dict[Any, Any] = {**values, None: 0 if default is None else default}
    read = {k: x if is_python_number(x) else read_numbers(x, "value") for k, x in given.items()}
    return [read[keys.get(index)] for index in indices]


def widest_kind(values: Sequence[Value]) -> str:
    kinds = {dtype_kind(leaf_type(v).dtype) for v in {id(v): v for v in values}.values()}
    return max(kinds, key=_KINDS.index, default="float")


def dtype_for(kind: str, usual: DType, is_numpy: bool) -> DType:
    """`usual`, unless values of this kind are a mask or wouldn't fit."""
    if kind != "bool" and dtype_kind(usual) in _KINDS[_KINDS.index(kind) :]:
        return usual
    dtype = np.dtype((bool, int, float, complex)[_KINDS.index(kind)])
    return dtype if is_numpy else canonical(dtype)


def vector(
    segments: SegmentTable, values: list[Value], dtype: DTypeLike | None, path_of: PathOf
) -> Array:
    imaginary = {
        index: value.imag
        for index, value in enumerate(values)
        if segments.encoding == "real"
        and dtype_kind(segments.leaf_dtypes[index]) == widest_kind([value]) == "complex"
    }
    values = [value.real if index in imaginary else value for index, value in enumerate(values)]
    asked = dtype is not None
    if dtype is None:
        dtype = dtype_for(widest_kind(values), segments.dtype, segments.is_numpy)
    dtype = requested_dtype(dtype, segments.is_numpy)
    paths = list(map(path_of, range(len(values))))
    pairs = zip(_broadcast(values, segments.shapes, dtype, paths, asked), segments.counts)
    parts = [part.reshape(-1).repeat(count // max(part.size, 1)) for part, count in pairs]
    for index, value in imaginary.items():
        (second,) = _broadcast([value], [segments.shapes[index]], dtype, [paths[index]], asked)
        xp = jnp if compat.is_tracer(second) else np
        pair = xp.broadcast_arrays(parts[index][::2], second.reshape(-1))
        parts[index] = xp.stack(pair, axis=-1).reshape(-1)
    xp = jnp if any(map(compat.is_tracer, parts)) else np
    joined: Array = xp.concatenate([*parts, np.zeros(segments.padding, dtype)])
    return joined if segments.is_numpy else _place(joined, segments.vector_sharding(()))


def tree(
    like: PyTree,
    values: Mapping[Selector, ArrayLike],
    default: ArrayLike | None,
    dtype: DTypeLike | None,
) -> PyTree:
    """`like` with its numbers replaced. Each leaf chooses its dtype as a vector does."""
    leaves, structure = flatten(like)
    types = classify(leaves)
    indices = [index for index, leaf in enumerate(types) if leaf.is_numeric]
    chosen = choose(structure, indices, values, default)
    kind, asked = widest_kind(chosen), dtype is not None
    for index, value in zip(indices, chosen):
        leaf = types[index]
        is_numpy = leaf.kind in ("numpy", "numpy scalar")
        usual = dtype_for(kind, leaf.dtype if is_numpy else canonical(leaf.dtype), is_numpy)
        target = requested_dtype(usual if dtype is None else dtype, is_numpy)
        (array,) = _broadcast([value], [leaf.shape], target, [structure.paths[index]], asked)
        leaves[index] = _like(array, leaf, is_numpy)
    return structure.unflatten(leaves)


def _broadcast(
    values: list[Value], shapes: list[Shape], dtype: DType, paths: list[Path], asked: bool
) -> list[Array]:
    """Each value as a scalar, or in its leaf's shape. It is NumPy's, unless it is traced."""
    faults, arrays = [], []
    converted: dict[int, Any] = {}
    remedy = "Pass a dtype= that can hold it."
    for value, shape, path in zip(values, shapes, paths):
        if id(value) not in converted:
            loss = None
            if isinstance(value, jax.core.Tracer):
                converted[id(value)] = checked_cast(value, dtype, path, remedy, asked=asked)
            elif isinstance(value, (np.ndarray, jax.Array)):
                host = fetch(value)
                converted[id(value)], loss = cast(host, dtype), find_loss(host, dtype)
            else:
                converted[id(value)], loss = cast_number(value, dtype)
            faults += [loss.fault(path, remedy, asked=asked)] if loss else []
        array = converted[id(value)]
        if not array.ndim:
            arrays.append(array)
        elif array.ndim > len(shape) or any(
            have not in (1, want) for have, want in zip(array.shape[::-1], shape[::-1])
        ):
            cause = f"the value's shape {array.shape} doesn't broadcast to this leaf's, {shape}."
            faults.append(Fault(path, cause, "Pass a number, or an array of the leaf's shape."))
        else:
            arrays.append((jnp if compat.is_tracer(array) else np).broadcast_to(array, shape))
    raise_faults(faults)
    return arrays


def _place(array: Array, sharding: Sharding | None) -> jax.Array:
    if isinstance(array, jax.core.Tracer):
        return traced.constrained(array, sharding)
    return device.put(array, placement.concrete(sharding))


def _like(array: Array, leaf: LeafType, is_numpy: bool) -> Array:
    """`array`, broadcast to a leaf's shape and put where that leaf is."""
    if compat.is_tracer(array):
        return _place(jnp.broadcast_to(array, leaf.shape), leaf.sharding)
    array = np.broadcast_to(array, leaf.shape)
    if is_numpy:
        return array.copy()
    if leaf.kind == "tracer" and array.size and not any(array.strides):
        # Not as a constant of the leaf's size, which would be compiled into the program.
        return _place(jnp.full(leaf.shape, array.flat[0], array.dtype), leaf.sharding)
    return _place(array.copy(), leaf.sharding)

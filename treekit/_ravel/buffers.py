"""One buffer of a `Fused`: joining its leaves, and cutting them out again.

A buffer is a vector in which nothing is cast, so ravel's executors do the work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import compat
from treekit._core.dtypes import (
    Array,
    DType,
    Shape,
    dtype_kind,
    from_plain,
    is_extension,
    plain_dtype,
    plain_shape,
    to_plain,
)
from treekit._core.errors import raise_faults, tree_error
from treekit._core.leaves import (
    LeafKind,
    LeafType,
    is_python_number,
    leaf_type,
    reading_fault,
    show_leaf,
)
from treekit._core.nodes.matching import shared_leading_axes
from treekit._core.nodes.statics import same_static
from treekit._core.paths import show_path, show_value
from treekit._ravel import placement
from treekit._ravel.fusion import Fusion
from treekit._ravel.segments import PathOf, Segments
from treekit._ravel.transfer import to_leaves, to_vector

_NUMPY_KINDS = ("numpy", "numpy scalar")


def _segments(fusion: Fusion, number: int, dtype: DType, weak: bool, is_numpy: bool) -> Segments:
    key = number, dtype, weak, is_numpy
    if key not in fusion.segments:
        shapes = fusion.buffers[number].shapes
        kind: LeafKind = "numpy" if is_numpy else "jax"
        plain = plain_dtype(dtype) if dtype_kind(dtype) == "key" else dtype
        types = {s: LeafType(kind, plain_shape(s, dtype), plain, weak) for s in set(shapes)}
        found = Segments.of(tuple(map(types.__getitem__, shapes)), plain, is_numpy=is_numpy)
        fusion.segments[key] = found
    return fusion.segments[key]


def _path_of(fusion: Fusion, number: int) -> PathOf:
    return lambda position: fusion.structure.paths[fusion.buffers[number].indices[position]]


def join(
    fusion: Fusion, number: int, all_leaves: Sequence[Any], all_types: Sequence[LeafType]
) -> object:
    """The nth buffer of a tree's leaves."""
    buffer, path_of = fusion.buffers[number], _path_of(fusion, number)
    leaves, types = [all_leaves[i] for i in buffer.indices], [all_types[i] for i in buffer.indices]
    distinct = set(types)
    first = types[0]
    # What stands in for arrays, such as a mask's bools or None, can only be one for the buffer.
    is_array = all(leaf.is_array or leaf.kind == "struct" for leaf in distinct)
    if not is_array and all(same_static(leaf, leaves[0]) for leaf in leaves):
        return leaves[0]
    if not is_array or any(leaf.dtype != first.dtype for leaf in distinct):
        _refuse_unlike(leaves, types, path_of)
    weak = all(leaf.weak for leaf in distinct)
    if any(leaf.kind == "struct" for leaf in distinct):
        leading, _ = shared_leading_axes(leaves, buffer.shapes)
        shape = (*leading, sum(map(math.prod, buffer.shapes)))
        home = placement.replicated(first.sharding)
        return jax.ShapeDtypeStruct(shape, first.dtype, sharding=home, weak_type=weak)
    is_numpy = all(leaf.kind in _NUMPY_KINDS for leaf in distinct)
    segments = _segments(fusion, number, first.dtype, weak, is_numpy)
    is_traced = any(leaf.kind == "tracer" for leaf in distinct)
    if is_traced and dtype_kind(first.dtype) == "float" and is_extension(first.dtype) and not weak:
        return _join_bits(fusion, number, leaves)
    if dtype_kind(first.dtype) != "key":
        vector = to_vector(segments, leaves, path_of)
        return compat.as_weak(vector) if weak else vector
    raise_faults(list(filter(None, map(reading_fault, leaves, map(path_of, range(len(leaves)))))))
    data = to_vector(segments, list(map(to_plain, leaves)), path_of)
    count = sum(map(math.prod, buffer.shapes))
    return from_plain(
        data.reshape(plain_shape((*data.shape[:-1], count), first.dtype)), first.dtype
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _join_bits(fusion: Fusion, number: int, leaves: list[jax.Array]) -> Array:
    """XLA's CPU backend would alter the NaNs of bfloat16 and float8 as it joined them."""
    dtype = leaves[0].dtype
    segments = _segments(fusion, number, plain_dtype(dtype), False, False)
    bits = to_vector(segments, list(map(to_plain, leaves)), _path_of(fusion, number))
    vector: Array = from_plain(bits, dtype)
    return vector


@_join_bits.defjvp
def _(
    fusion: Fusion, number: int, primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[Array, Array]:
    vector = _join_bits(fusion, number, *primals)
    segments = _segments(fusion, number, vector.dtype, False, False)
    return vector, to_vector(segments, tangents[0], _path_of(fusion, number))


def _refuse_unlike(leaves: Sequence[object], types: Sequence[LeafType], path_of: PathOf) -> None:
    def show(position: int) -> str:
        return (show_leaf if types[position].is_shaped else show_value)(leaves[position])

    odd = next(
        position
        for position, leaf in enumerate(types)
        if (leaf.is_shaped, leaf.dtype) != (types[0].is_shaped, types[0].dtype)
        or not (leaf.is_array or leaf.kind == "struct" or same_static(leaves[position], leaves[0]))
    )
    raise tree_error(
        path_of(odd),
        f"this is {show(odd)}, but it shares a buffer with {show_path(path_of(0))}, "
        f"which is {show(0)}.",
        "Work on fused.unfuse(), keep the two apart with fuse(tree, where=), or make a mask of "
        "numbers with fused.full.",
    )


def cut(fusion: Fusion, number: int, array: Any) -> Sequence[object]:
    """The leaves in the nth buffer, which is now `array`."""
    buffer, path_of, found = fusion.buffers[number], _path_of(fusion, number), leaf_type(array)
    shapes = buffer.shapes
    is_measure = type(array) is tuple or (is_python_number(array) and not isinstance(array, bool))
    if not (found.is_shaped or is_measure):
        return [array] * len(shapes)  # None in a filtered gradient, or a mask, label or sharding
    count = sum(map(math.prod, shapes))
    if found.shape[-1:] != (count,):
        raise tree_error(
            path_of(0),
            f"this leaf and {len(shapes) - 1} more share a buffer of {count} elements, which is "
            f"now {show_leaf(array)}.",
            "Only functions that work element by element can be mapped over a Fused. Map others "
            "over fused.unfuse().",
        )
    leading: Shape = found.shape[:-1]
    if found.kind in ("struct", "spec"):
        home = placement.replicated(found.sharding)
        return [
            jax.ShapeDtypeStruct(leading + shape, found.dtype, sharding=home, weak_type=found.weak)
            for shape in shapes
        ]
    if found.dtype == jax.dtypes.float0:  # the gradient of an integer
        return [np.zeros(leading + shape, found.dtype) for shape in shapes]
    if fault := reading_fault(array, path_of(0)):
        raise_faults([fault])
    is_numpy = found.kind not in ("jax", "tracer")
    segments = _segments(fusion, number, found.dtype, found.weak, is_numpy)
    if dtype_kind(found.dtype) == "key":
        data = to_plain(array).reshape(*leading, segments.size)
        return [from_plain(part, found.dtype) for part in to_leaves(segments, data, True, path_of)]
    leaves = to_leaves(segments, array, True, path_of)
    if is_numpy and fusion.scalars:
        return [x[()] if i in fusion.scalars else x for i, x in zip(buffer.indices, leaves)]
    return leaves

"""A `[size, size]` matrix, and its blocks: one for each pair of leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat
from treekit._core.dtypes import Array, HostArray, PyTree, Shape
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import classify, is_array, show_leaf
from treekit._core.nodes.matching import ABSENT, match, missing, shape_fault, shared_leading_axes
from treekit._core.nodes.structure import Structure
from treekit._core.paths import Path
from treekit._ravel import device, host, placement, traced
from treekit._ravel.segments import (
    JAX_KINDS,
    Cache,
    PathOf,
    SegmentTable,
    cached_on_segments,
    read_options,
    segments_for,
)
from treekit._ravel.transfer import REFERENCE, read_numbers, to_vector

A = TypeVar("A", HostArray, jax.Array)
_ends = Cache()
_TREE_OF_TREES = "Pass a tree of trees of arrays, as jax.hessian gives."


def _shapes(segments: SegmentTable) -> list[Shape]:
    if segments.encoding == "bytes":
        raise tree_error(None, "a layout of bytes has no matrix.", "Make the layout with ravel.")
    return [leaf.shape for leaf in segments.held]


def to_blocks(segments: SegmentTable, given: object) -> Sequence[Sequence[Array]]:
    shapes, matrix, size = _shapes(segments), read_numbers(given, "matrix"), segments.size
    if matrix.shape[-2:] != (size, size):
        cause = f"the matrix has shape {matrix.shape}, but the layout's size is {size}."
        raise tree_error(None, cause, f"Pass one of shape ({size}, {size}), or a batch of them.")
    if isinstance(matrix, jax.Array) and not placement.is_on_host(matrix):
        return _blocks_program(segments)(matrix)
    values, leading = np.asarray(matrix), matrix.shape[:-2]
    places = list(zip(segments.cuts, shapes))
    rows = [[values[..., i, j].reshape(leading + a + b) for j, b in places] for i, a in places]
    if not isinstance(matrix, jax.Array):
        return rows
    sharding = matrix.sharding if compat.is_committed(matrix) else None
    return [jax.device_put(host.private_copies(row), sharding) for row in rows]


@cached_on_segments
def _blocks_program(segments: SegmentTable) -> Callable[[jax.Array], list[list[jax.Array]]]:
    shapes, sizes = _shapes(segments), [*segments.counts, segments.padding]

    def blocks(matrix: jax.Array) -> list[list[jax.Array]]:
        leading = matrix.shape[:-2]
        bands = traced.split(jnp.swapaxes(traced.gathered(matrix, len(leading)), -1, -2), sizes)
        rows = [traced.split(jnp.swapaxes(band, -1, -2), sizes) for band in bands[:-1]]
        return [
            [block.reshape(leading + a + b) for block, b in zip(row, shapes)]
            for row, a in zip(rows, shapes)
        ]

    return jax.jit(blocks, inline=True)


def find_blocks(structure: Structure, picked: Sequence[int], trees: PyTree) -> list[Any]:
    """The block for each pair of picked leaves, row by row. They are matched by name."""
    rows, faults = match(structure, trees, "names", REFERENCE, subtrees=True)
    paths, blocks = structure.paths, []
    for i in picked:
        if rows[i] is ABSENT or rows[i] is None:
            faults.append(missing(paths[i], REFERENCE))
            continue
        if is_array(rows[i]) and paths[i]:
            cause = f"this is {show_leaf(rows[i])}, not a tree with a block for each leaf."
            faults.append(Fault(paths[i], cause, _TREE_OF_TREES))
            continue
        row, inner = match(structure, rows[i], "names", REFERENCE)
        inner += [missing(paths[j], REFERENCE) for j in picked if row[j] is ABSENT]
        faults += [fault._replace(path=(*paths[i], *(fault.path or ()))) for fault in inner]
        blocks += [row[j] for j in picked]
    raise_faults(faults)
    return blocks


def from_blocks(segments: SegmentTable, blocks: Sequence[Any], path_of: PathOf) -> Array:
    shapes, count = _shapes(segments), len(segments.types)

    def block_path(index: int) -> Path:
        return Path((*path_of(index // count), *path_of(index % count)))

    types = classify(blocks)
    raise_faults(
        [
            Fault(block_path(i), f"this is {show_leaf(blocks[i])}, not a block.", _TREE_OF_TREES)
            for i, block in enumerate(types)
            if not (block.is_array and block.is_numeric)
        ]
    )
    wanted = [a + b for a in shapes for b in shapes]
    leading, misfits = shared_leading_axes(blocks, wanted)
    raise_faults(
        [shape_fault(block_path(i), types[i].shape, wanted[i], leading, REFERENCE) for i in misfits]
    )
    # Ravel the blocks end to end, which promotes and checks them, and then put each in its place.
    is_numpy = not any(block.kind in JAX_KINDS for block in types)
    key = tuple(types), read_options(None, len(leading), 1, "numbers")
    ends = _ends.get(key) or _ends.add(key, segments_for(*key, is_numpy, block_path))
    flat = to_vector(ends, blocks, block_path)
    if isinstance(flat, np.ndarray):
        return _arrange(segments, flat)
    if not placement.is_on_host(flat):
        return _arranging_program(segments)(flat)
    sharding = flat.sharding if compat.is_committed(flat) else None
    return device.put(_arrange(segments, np.asarray(flat)), sharding)


def _arrange(segments: SegmentTable, flat: A) -> A:
    """The matrix whose blocks lie end to end in `flat`."""
    leading: Shape = flat.shape[:-1]
    counts, used = segments.counts, segments.offsets[-1]
    sizes: list[int] = [a * b for a in counts for b in counts]
    xp: Any = np if isinstance(flat, np.ndarray) else jnp
    parts: Iterator[Array]
    if isinstance(flat, np.ndarray):
        parts = iter(np.split(flat, np.cumsum(sizes, dtype=int), axis=-1))
    else:
        parts = iter(traced.split(traced.gathered(flat, len(leading)), [*sizes, 0]))
    rows = [[next(parts).reshape(*leading, a, b) for b in counts] for a in counts]
    matrix: A = xp.block(rows) if used else xp.zeros((*leading, 0, 0), flat.dtype)
    padding = [(0, 0)] * len(leading) + [(0, segments.padding)] * 2
    return xp.pad(matrix, padding) if segments.padding else matrix


@cached_on_segments
def _arranging_program(segments: SegmentTable) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(functools.partial(_arrange, segments), inline=True)

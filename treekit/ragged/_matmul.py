"""Rows times a shared matrix, or each times its own."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from treekit._core.dtypes import Array, HostArray
from treekit._core.errors import TreeError, tree_error
from treekit.ragged import _elementwise, _offsets, _segments
from treekit.ragged._known import checked, jit, namespace
from treekit.ragged._packed import Packed, matched
from treekit.ragged._tiles import ACCELERATOR_LANES, LEFT, RIGHT, TileSum, tile_size, varying_alike
from treekit.ragged._values import resized, where


def matmul(x: Packed, w: Packed) -> Packed:
    mismatch = tree_error(
        None,
        f"the shapes {x.shape} and {w.shape} can't be multiplied.",
        "For r of shape (rows, None, d), pass w as [d, e] or [rows, d, e], or as a Ragged of "
        "d-long rows. To contract a ragged axis, use (a * b).sum(axis).",
    )
    if x.shape[-1] is None or not w.ndim or w.shape[-1] is None or w.depth > x.depth:
        raise mismatch
    if w.depth and w.shape[-2] is None:
        w = _as_matrices(w, x.shape[-1])
    if w.shape[-min(w.ndim, 2)] != x.shape[-1]:
        raise mismatch
    batch = w.values.shape[:-2]
    if any(size != 1 for size in batch[1:]) or w.ndim > x.ndim:
        raise mismatch
    if not w.depth and math.prod(batch) == 1:
        shared = w.values.reshape(w.shape[-2:])
        return x._replace(values=_times_shared(x.values, shared, x.in_use()))
    if w.depth:
        x, matrices = matched(x, w)
    elif batch[0] == x.rows:
        matrices = w.values
    else:
        raise mismatch
    matrices = matrices.reshape(len(matrices), *matrices.shape[-2:])
    if w.depth == x.depth:
        return x._replace(values=_elementwise.map_elements(jnp.matmul, x, [x.values, matrices]))
    offsets, size = x.spans(w.depth), max(math.prod(matrices.shape[1:]), 1)
    # Each lane has a copy of its matrix. Together they fit a CPU's cache, or the values' size.
    room, most = (2**18, 64) if _segments.on_cpu() else (x.values.size, ACCELERATOR_LANES)
    lanes = max(1, min(most, room // size))
    # A large matrix pays for its copy with a tall tile.
    tallest = max(64, min(1024, math.isqrt(size) // 2))
    tile = tile_size(len(x.values), len(matrices), smallest=4, largest=tallest)
    return x._replace(values=_times_own(x.values, matrices, offsets, tile, lanes))


def _as_matrices(w: Packed, height: int) -> Packed:
    """`w` with its innermost rows, which must each be `height` long, as dense matrices."""
    *outer, offsets = w.tight()
    rows = len(offsets) - 1
    lengths = _offsets.lengths_of(offsets)
    xp = namespace(offsets)
    real = xp.arange(rows, dtype=xp.int32) < (_offsets.end_of(outer[-1]) if outer else rows)
    wrong = real & (lengths != height)
    offsets = checked(offsets, wrong.any(), _explain_height, wrong, lengths, height)
    values = Packed((offsets,), resized(w.values, rows * height)).zeroed()
    return Packed(w.levels[:-1], values.reshape(rows, height, values.shape[-1]))


def _explain_height(wrong: HostArray, lengths: HostArray, height: int) -> TreeError:
    row = wrong.argmax()
    return tree_error(
        None,
        f"matrix {row} has {lengths[row]} rows, but it multiplies vectors of size {height}.",
        f"In r @ w with a Ragged w, give every row of w the length {height}.",
    )


@jit()
def _times_shared(values: jax.Array, matrix: jax.Array, in_use: jax.Array) -> jax.Array:
    return where(in_use, jnp.tensordot(where(in_use, values), matrix, 1))


@jit(3, 4)
def _times_own(
    values: jax.Array, matrices: jax.Array, offsets: Array, tile: int, lanes: int
) -> jax.Array:
    loop = TileSum(_tile_product, (LEFT, RIGHT), (LEFT,), (tile, 1), lanes, one_right_tile=True)
    one_each = jnp.arange(len(matrices) + 1, dtype=jnp.int32)
    return loop(*varying_alike(offsets, one_each, values, matrices))[0]


def _tile_product(mask: jax.Array, values: jax.Array, matrix: jax.Array) -> list[jax.Array]:
    dtype = jnp.result_type(values, matrix)
    wide = _segments.accumulator(dtype)
    return [jnp.tensordot(values.astype(wide), matrix[0].astype(wide), 1).astype(dtype)]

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
        product = _elementwise.map_elements(jnp.matmul, [x, x._replace(values=matrices)])[1]
        return x._replace(values=product)
    lanes = ACCELERATOR_LANES
    if _segments.on_cpu():
        # Each lane has a copy of its matrix, and together they should fit the cache.
        lanes = max(1, min(64, 2**18 // max(math.prod(matrices.shape[1:]), 1)))
    return x._replace(values=_times_own(x.values, matrices, x.spans(w.depth), lanes))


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


@jit(3)
def _times_own(values: jax.Array, matrices: jax.Array, offsets: Array, lanes: int) -> jax.Array:
    dtype = jnp.result_type(values, matrices)
    wide = _segments.accumulator(dtype)
    tile = tile_size(len(values), len(matrices), smallest=4, largest=64)
    loop = TileSum(_tile_product, (LEFT, RIGHT), (LEFT,), (tile, 1), lanes, one_right_tile=True)
    one_each = jnp.arange(len(matrices) + 1, dtype=jnp.int32)
    inputs = varying_alike(offsets, one_each, values.astype(wide), matrices.astype(wide))
    return loop(*inputs)[0].astype(dtype)


def _tile_product(mask: jax.Array, values: jax.Array, matrix: jax.Array) -> list[jax.Array]:
    return [jnp.tensordot(values, matrix[0], 1)]

"""Between packed values and rows that are padded to one length."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import aligned_empty
from treekit._core.errors import tree_error
from treekit.ragged import _offsets, _rows
from treekit.ragged._gather import Choice, gather
from treekit.ragged._host import (
    MAX_ELEMENTS,
    adopt,
    like,
    on_host,
    reshaped,
)
from treekit.ragged._known import is_traced, jit
from treekit.ragged._offsets import Packed
from treekit.ragged._values import fill_value, is_key, to_operand, where


def from_padded(padded: object, lengths: object) -> Packed:
    given = lengths if isinstance(lengths, tuple) and lengths and np.ndim(lengths[0]) else [lengths]
    values = to_operand(padded)
    outer = _offsets.integer_vector(given[0], "lengths")
    inner = [to_operand(level) for level in given[1:]]
    shapes = [level.shape for level in (outer, *inner)]
    if values.ndim <= len(shapes) or any(
        shape != values.shape[:axes] for axes, shape in enumerate(shapes, 1)
    ):
        raise tree_error(
            None,
            f"lengths of shape {', '.join(map(str, shapes))} do not suit a padded array of shape "
            f"{values.shape}.",
            "Pass [rows, longest, ...] with lengths [rows]. For two levels, pass "
            "[rows, outer, inner, ...] with a tuple of lengths, [rows] and [rows, outer].",
        )
    levels = []
    while True:
        rows, length = values.shape[:2]
        offsets = _offsets.from_lengths(outer, MAX_ELEMENTS)
        levels.append(_offsets.no_longer_than(offsets, length))
        starts = _offsets.uniform(rows, length)[:-1]
        choice = Choice.of_runs(starts, levels[-1], rows * length)
        merged = [reshaped(x, (rows * length, *x.shape[2:])) for x in (values, *inner)]
        values, *inner = (gather([Packed((), x)], choice, []).values for x in merged)
        if not inner:
            return Packed(tuple(levels), values)
        outer, *inner = inner


def to_padded(packed: Packed, length: _offsets.Sizes, fill: ArrayLike) -> jax.Array:
    values = packed.values
    if is_key(values):
        data = to_padded(packed._replace(values=jax.random.key_data(values)), length, fill)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(values))  # type: ignore[no-any-return]
    levels, lengths = [], []
    for offsets, wanted in zip(packed.tight(), _offsets.per_level(length, packed.depth, "length")):
        if wanted is None and is_traced(offsets):
            cause = "the offsets are traced, so the longest row's length is not known."
            remedy = "Call to_padded(length), with a tuple of lengths if there are several levels."
            raise tree_error(None, cause, remedy)
        if wanted is None:
            wanted = int(_offsets.lengths_of(offsets).max(initial=0))
        levels.append(_offsets.no_longer_than(offsets, wanted))
        lengths.append(wanted)
    filling = fill_value(fill, values.dtype, (), "fill")
    if not on_host(values, filling):
        return _pad(values, levels, filling, tuple(lengths))
    used = _rows.cut(packed, 0, packed.rows)
    padded = used.values
    for offsets, width in zip(used.levels[::-1], lengths[::-1]):
        real = np.arange(width, dtype=np.int32) < _offsets.lengths_of(offsets)[:, None]
        entries, padded = padded, aligned_empty(real.shape + padded.shape[1:], padded.dtype)
        padded[...] = filling
        padded[real] = entries
    return adopt(like(padded, values))


@jit(3)
def _pad(
    values: jax.Array, levels: list[Any], fill: jax.Array, lengths: tuple[int, ...]
) -> jax.Array:
    source = jnp.arange(len(levels[0]) - 1, dtype=jnp.int32)
    real = jnp.ones(source.shape, bool)
    for offsets, length in zip(levels, lengths):
        start, end = (offsets.at[source + side].get(mode="clip")[..., None] for side in (0, 1))
        source = start + jax.lax.broadcasted_iota(jnp.int32, (*source.shape, length), source.ndim)
        real = real[..., None] & (source < end)
    if not len(values):
        return jnp.full((*source.shape, *values.shape[1:]), fill)
    return where(real, values.at[source].get(mode="clip"), fill)

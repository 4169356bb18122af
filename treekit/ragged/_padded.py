"""Between padded arrays and packed values."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit.ragged import _offsets
from treekit.ragged._checks import is_traced, jit
from treekit.ragged._packed import Packed
from treekit.ragged._segments import Segments
from treekit.ragged._values import adopt, fill_value, is_key, to_jax, where


def from_padded(padded: object, lengths: object) -> Packed:
    given = lengths if isinstance(lengths, tuple) and lengths and np.ndim(lengths[0]) else [lengths]
    values = to_jax(padded)
    outer = _offsets.integer_vector(given[0], "lengths")
    inner = [to_jax(level) for level in given[1:]]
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
        offsets = _offsets.from_lengths(outer, _offsets.MAX_ELEMENTS)
        levels.append(_offsets.no_longer_than(offsets, length))
        _offsets.check_count(rows * length)
        values, *inner = _squeeze([values, *inner], levels[-1])
        if not inner:
            return Packed(tuple(levels), values)
        outer, *inner = inner


@jit()
def _squeeze(arrays: list[jax.Array], offsets: Array) -> list[jax.Array]:
    """Merge the first two axes of each array, with the padding gone and zeros at the end."""
    rows, length = arrays[0].shape[:2]
    segments = Segments.of(offsets, rows * length)
    padding_before = jnp.arange(rows, dtype=jnp.int32) * length - offsets[:-1]
    source = jnp.arange(rows * length, dtype=jnp.int32) + segments.spread(padding_before)
    merged = [array.reshape(rows * length, *array.shape[2:]) for array in arrays]
    return [where(segments.in_use, array[source] if len(array) else array) for array in merged]


def to_padded(packed: Packed, length: _offsets.Sizes, fill: ArrayLike) -> jax.Array:
    values = packed.values
    if is_key(values):
        data = to_padded(packed._replace(values=jax.random.key_data(values)), length, fill)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(values))  # type: ignore[no-any-return]
    levels, lengths = [], []
    for offsets, wanted in zip(packed.tight(), _offsets.per_level(length, packed.depth, "length")):
        if wanted is None and is_traced(offsets):
            raise tree_error(
                None,
                "the offsets are traced, so the longest row's length is not known.",
                "Call to_padded(length), with a tuple of lengths if there are several levels.",
            )
        if wanted is None:
            wanted = int(_offsets.lengths_of(offsets).max(initial=0))
        levels.append(adopt(_offsets.no_longer_than(offsets, wanted)))
        lengths.append(wanted)
    return _pad(values, levels, fill_value(fill, values.dtype, (), "fill"), tuple(lengths))


@jit(3)
def _pad(
    values: jax.Array, levels: list[jax.Array], fill: jax.Array, lengths: tuple[int, ...]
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

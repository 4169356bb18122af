"""The executor under `jit`, `grad` or `vmap`: JAX operations, which `device` compiles too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, Sharding

from treekit._core import compat
from treekit._core.bits import from_plain, plain_dtype, plain_shape, to_plain
from treekit._core.casts import cast
from treekit._core.dtypes import DType, Shape, canonical, dtype_kind, float_format
from treekit._core.leaves import LeafType
from treekit._ravel import placement
from treekit._ravel.segments import Encoding, Segments, is_paired, kept
from treekit._ravel.split import concatenate, split


# Both are jitted so that an eager grad or vmap runs one program, not one for each leaf.
@kept
def joiner(segments: Segments, leading: Shape) -> Callable[..., jax.Array]:
    def ravel(*leaves: jax.Array) -> jax.Array:
        vector = join(segments, leaves, leading, segments.padding, differentiable=True)
        return _constrained(vector, segments.vector_sharding(leading))

    return jax.jit(ravel, inline=True)


@kept
def cutter(segments: Segments, restore: bool) -> Callable[[jax.Array], list[jax.Array]]:
    def unravel(vector: jax.Array) -> list[jax.Array]:
        leading = vector.shape[:-1]
        home, leaves = segments.vector_sharding(leading), []
        bits_of = vector.dtype if dtype_kind(vector.dtype) == "integer" else None  # see `join`
        parts = segments_of(segments, vector if bits_of is None else to_plain(vector))
        for part, leaf, target in zip(parts, segments.types, segments.leaf_shardings(leading)):
            target = target if placement.same_devices(target, home) else None
            array = decode(part, leaf, segments.encoding, restore, bits_of)
            leaves.append(_constrained(array, target))
        return leaves

    return jax.jit(unravel, inline=True)


def _constrained(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    return compat.constrain(array, sharding) if isinstance(sharding, NamedSharding) else array


def gathered(array: jax.Array, keep: int = 0) -> jax.Array:
    """On an explicit mesh, JAX won't slice or merge sharded axes. Keep only the first `keep`."""
    sharding = compat.explicit_sharding(array)
    if sharding is None or not any(tuple(sharding.spec)[keep:]):
        return array
    return _constrained(array, placement.only_leading(sharding, keep))


def join(
    segments: Segments,
    leaves: Sequence[jax.Array],
    leading: Shape,
    padding: int,
    differentiable: bool = False,
) -> jax.Array:
    """`leaves`, which may be only some of the segments', end to end."""
    dtype = canonical(segments.dtype)
    # XLA's CPU backend alters the NaNs of bfloat16 and float8 as it moves them, and in some
    # versions can't join int4. Their bits are safe, but have no derivative.
    as_bits = not differentiable or dtype_kind(dtype) == "integer"
    parts = []
    for leaf in leaves:
        if math.prod(leaf.shape[len(leading) :]):  # empty complex parts can crash XLA
            leaf = gathered(leaf)
            leaf = to_pairs(leaf) if is_paired(leaf.dtype, segments.encoding) else leaf
            leaf = _to_bytes(leaf) if segments.encoding == "bytes" else cast(leaf, dtype)
            shape = (*leading, math.prod(leaf.shape[len(leading) :]))
            parts.append(lax.reshape(to_plain(leaf) if as_bits else leaf, shape))
    if padding or not parts:
        parts.append(lax.full((*leading, padding), 0, plain_dtype(dtype) if as_bits else dtype))
    return from_plain(concatenate(parts), dtype) if as_bits else concatenate(parts)


def segments_of(segments: Segments, vector: jax.Array) -> list[jax.Array]:
    return split(gathered(vector, vector.ndim - 1), [*segments.counts, segments.padding])[:-1]


def decode(
    part: jax.Array, leaf: LeafType, encoding: Encoding, restore: bool, bits_of: DType | None
) -> jax.Array:
    """A leaf from its segment. `restore` gives it back its dtype and weak type.

    `bits_of` is the vector's dtype, if `part` has only its bits.
    """
    shape, dtype = part.shape[:-1] + leaf.shape, canonical(leaf.dtype)
    if encoding == "bytes":
        array = _from_bytes(part, shape, leaf.dtype)
    else:
        is_pairs = is_paired(dtype, encoding)
        array = lax.reshape(part, (*shape, 2) if is_pairs else shape)
        array = array if bits_of is None else from_plain(array, bits_of)
        if restore and is_pairs:
            array = _from_pairs(cast(array, float_format(dtype).dtype))
        elif restore:
            array = cast(array, dtype)
    return compat.as_weak(array) if restore and leaf.weak else array


def to_pairs(array: jax.Array) -> jax.Array:
    return concatenate([jnp.expand_dims(part(array), -1) for part in (lax.real, lax.imag)])


def _from_pairs(pairs: jax.Array) -> jax.Array:
    return lax.complex(*(lax.index_in_dim(pairs, i, -1, keepdims=False) for i in (0, 1)))


def _to_bytes(array: jax.Array) -> jax.Array:
    kind = dtype_kind(array.dtype)
    if kind == "bool":
        return array.astype(np.uint8)
    plain = to_pairs(array) if kind == "complex" else to_plain(array)
    return lax.bitcast_convert_type(plain, np.uint8)


def _from_bytes(part: jax.Array, shape: Shape, dtype: DType) -> jax.Array:
    kind = dtype_kind(dtype)
    if kind == "bool":
        return part.reshape(shape) != np.uint8(0)
    if kind == "complex":
        return _from_pairs(_from_bytes(part, (*shape, 2), float_format(dtype).dtype))
    plain, shape = plain_dtype(dtype), plain_shape(shape, dtype)
    part = part.reshape((*shape, plain.itemsize) if plain.itemsize > 1 else shape)
    array: jax.Array = from_plain(lax.bitcast_convert_type(part, plain), dtype)
    return array

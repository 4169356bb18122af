"""The executor under `jit`, `grad` or `vmap`: JAX operations, which `device` compiles too."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from treekit._core import compat
from treekit._core.casts import cast
from treekit._core.dtypes import (
    DType,
    Shape,
    canonical,
    dtype_kind,
    float_format,
    from_plain,
    in_device_memory,
    plain_dtype,
    plain_shape,
    to_plain,
)
from treekit._core.leaves import LeafType
from treekit._ravel import placement
from treekit._ravel.segments import Encoding, SegmentTable, cached_on_segments, is_paired

_FEWEST_TO_SHARE = 4
_MOST_OPERANDS = 32


# Both are jitted so that an eager grad or vmap runs one program, not one for each leaf.
@cached_on_segments
def joiner(segments: SegmentTable, leading: Shape) -> Callable[..., jax.Array]:
    def ravel(*leaves: jax.Array) -> jax.Array:
        vector = join(segments, leaves, leading, segments.padding, differentiable=True)
        return constrained(vector, segments.vector_sharding(leading))

    return jax.jit(ravel, inline=True)


@cached_on_segments
def cutter(segments: SegmentTable, restore: bool) -> Callable[[jax.Array], list[jax.Array]]:
    def unravel(vector: jax.Array) -> list[jax.Array]:
        leading, vector = vector.shape[:-1], in_device_memory(vector)
        vector_sharding, leaves = segments.vector_sharding(leading), []
        bits_of = vector.dtype if dtype_kind(vector.dtype) == "integer" else None  # see `join`
        parts = segments_of(segments, vector if bits_of is None else to_plain(vector))
        for part, leaf, target in zip(parts, segments.types, segments.leaf_shardings(leading)):
            target = target if placement.same_devices(target, vector_sharding) else None
            array = decode(part, leaf, segments.encoding, restore, bits_of)
            leaves.append(constrained(array, target))
        return leaves

    return jax.jit(unravel, inline=True)


def constrained(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    return compat.constrain(array, sharding) if isinstance(sharding, NamedSharding) else array


def gathered(array: jax.Array, keep: int = 0) -> jax.Array:
    """On an explicit mesh, JAX won't slice or merge sharded axes. Keep only the first `keep`."""
    sharding = compat.explicit_sharding(array)
    if sharding is None or not any(tuple(sharding.spec)[keep:]):
        return array
    spec = PartitionSpec(*tuple(sharding.spec)[:keep])
    return constrained(array, NamedSharding(sharding.mesh, spec))


def join(
    segments: SegmentTable,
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
            leaf = gathered(in_device_memory(leaf))
            leaf = to_pairs(leaf) if is_paired(leaf.dtype, segments.encoding) else leaf
            leaf = _to_bytes(leaf) if segments.encoding == "bytes" else cast(leaf, dtype)
            shape = (*leading, math.prod(leaf.shape[len(leading) :]))
            parts.append(lax.reshape(to_plain(leaf) if as_bits else leaf, shape))
    if padding or not parts:
        parts.append(lax.full((*leading, padding), 0, plain_dtype(dtype) if as_bits else dtype))
    return from_plain(concatenate(parts), dtype) if as_bits else concatenate(parts)


def segments_of(segments: SegmentTable, vector: jax.Array) -> list[jax.Array]:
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


def split(vector: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """Consecutive parts of the last axis, which `sizes` must add up to. It compiles quickly.

    XLA's CPU backend compiles a kernel for each slice at a known offset, at about 12 ms apiece. If
    it can't see the offsets, slices of one size are the same kernel, which it compiles once. Being
    a primitive keeps that out of the derivatives: the transpose of a split is a concatenation.
    """
    return list(_split_p.bind(vector, sizes=tuple(sizes)))


def concatenate(parts: Sequence[jax.Array]) -> jax.Array:
    """Along the last axis, in a tree, since XLA's compile time grows faster than the operands."""
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_OPERANDS)
        parts = [
            compat.concatenate(parts[i : i + _MOST_OPERANDS], parts[0].ndim - 1) for i in starts
        ]
    return parts[0]


def _slices(vector: jax.Array, *, sizes: tuple[int, ...], share: bool = False) -> list[jax.Array]:
    *starts, total = itertools.accumulate(sizes, initial=0)
    hidden = {}
    if share and total < 2**31:
        uses = collections.Counter(sizes)
        shared = [i for i, size in enumerate(sizes) if size and uses[size] >= _FEWEST_TO_SHARE]
        # Unsigned, so that JAX adds no test for a negative index.
        hidden = dict(zip(shared, compat.hide_constants([np.uint32(starts[i]) for i in shared])))
    # XLA's CPU backend alters the NaNs of bfloat16 and float8 as it moves them. Bits are safe.
    bits, axis = to_plain(vector), vector.ndim - 1
    parts = [
        lax.dynamic_slice_in_dim(bits, hidden[index], size, axis)
        if index in hidden
        else lax.slice_in_dim(bits, start, start + size, axis=axis)
        for index, (start, size) in enumerate(zip(starts, sizes))
    ]
    return [from_plain(part, vector.dtype) for part in parts]


def _shapes(vector: jax.core.ShapedArray, *, sizes: tuple[int, ...]) -> list[jax.core.ShapedArray]:
    by_size = {size: vector.update(shape=(*vector.shape[:-1], size)) for size in set(sizes)}
    return [by_size[size] for size in sizes]


def _transpose(
    cotangents: Sequence[jax.Array], vector: object, *, sizes: tuple[int, ...]
) -> list[jax.Array]:
    # Empty complex parts can crash XLA.
    parts = [part for part, size in zip(cotangents, sizes) if size] or cotangents[:1]
    return [concatenate(list(map(ad.instantiate_zeros, parts)))]


def _batch(
    vectors: Sequence[jax.Array], axes: Sequence[int], *, sizes: tuple[int, ...]
) -> tuple[list[jax.Array], list[int]]:
    return split(jax.numpy.moveaxis(vectors[0], axes[0], 0), sizes), [0] * len(sizes)


_split_p = jax.extend.core.Primitive("treekit_split")
_split_p.multiple_results = True
_split_p.def_impl(_slices)
_split_p.def_abstract_eval(_shapes)
ad.primitive_jvps[_split_p] = lambda x, dx, sizes: (split(x[0], sizes), split(dx[0], sizes))
ad.primitive_transposes[_split_p] = _transpose
batching.primitive_batchers[_split_p] = _batch
compat.allow_in_shard_map(_split_p)
mlir.register_lowering(_split_p, mlir.lower_fun(_slices, multiple_results=True))
_shared_slices = functools.partial(_slices, share=compat.SHARES_KERNELS)
mlir.register_lowering(_split_p, mlir.lower_fun(_shared_slices, True), platform="cpu")

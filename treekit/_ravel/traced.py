"""Ravel and unravel as JAX operations: the body of a caller's trace, and of our own jits."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from treekit._core import compat
from treekit._core.bits import from_plain, plain_dtype, plain_shape, to_plain
from treekit._core.leaves import dtype_kind
from treekit._ravel import placement
from treekit._ravel.packing import Packing
from treekit._ravel.specs import LeafSpec, canonical


def concatenate(
    leaves: Sequence[Any],
    leading: tuple[int, ...],
    dtype: Any,
    as_bytes: bool,
    padding: int,
    differentiable: bool,
) -> Any:
    # XLA's CPU backend alters the NaNs of bfloat16 and float8 as it moves them, and in some
    # versions can't join int4. Their bits are safe, but have no derivative.
    as_bits = not differentiable or dtype_kind(dtype) == "integer"
    parts = []
    for leaf in leaves:
        if math.prod(leaf.shape[len(leading) :]):  # empty complex parts can crash XLA
            leaf = _to_bytes(gathered(leaf)) if as_bytes else cast(gathered(leaf), dtype)
            shape = (*leading, math.prod(leaf.shape[len(leading) :]))
            parts.append(lax.reshape(to_plain(leaf) if as_bits else leaf, shape))
    if padding or not parts:
        parts.append(lax.full((*leading, padding), 0, plain_dtype(dtype) if as_bits else dtype))
    # XLA's compile time grows faster than a concatenate's operands, so join them in a tree.
    while len(parts) > 1:
        parts = [
            compat.concatenate(parts[i : i + 32], len(leading)) for i in range(0, len(parts), 32)
        ]
    return from_plain(parts[0], dtype) if as_bits else parts[0]


def gathered(array: Any, keep: int = 0) -> Any:
    """On an explicit mesh, JAX won't slice or merge sharded axes. Keep only the first `keep`."""
    sharding = compat.explicit_sharding(array)
    if sharding is None or not any(tuple(sharding.spec)[keep:]):
        return array
    return compat.constrain(array, placement.only_leading(sharding, keep))


def cast(array: Any, dtype: Any) -> Any:
    if array.dtype == dtype and not array.aval.weak_type:
        return array
    source, target = dtype_kind(array.dtype), dtype_kind(dtype)
    if source == "complex" and target == "bool":
        return array != array.dtype.type(0)
    if source == "complex" and target != "complex":
        array = lax.real(array)
    elif source == "integer" and target == "float" and dtype.itemsize < 4:
        array = lax.convert_element_type(array, np.float32)  # round in the host's two steps
    return lax.convert_element_type(array, dtype)


def _to_bytes(array: Any) -> Any:
    kind = dtype_kind(array.dtype)
    if kind == "bool":
        return array.astype(np.uint8)
    if kind == "complex":
        parts = [_to_bytes(part) for part in (lax.real(array), lax.imag(array))]
        return compat.concatenate(parts, array.ndim)
    return lax.bitcast_convert_type(to_plain(array), np.uint8)


def _from_bytes(part: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    kind = dtype_kind(dtype)
    if kind == "bool":
        return part.reshape(shape) != np.uint8(0)
    if kind == "complex":
        pairs = _from_bytes(part, (*shape, 2), np.dtype(f"float{4 * dtype.itemsize}"))
        return lax.complex(*(lax.index_in_dim(pairs, i, -1, keepdims=False) for i in (0, 1)))
    plain, shape = plain_dtype(dtype), plain_shape(shape, dtype)
    part = part.reshape((*shape, plain.itemsize) if plain.itemsize > 1 else shape)
    return from_plain(lax.bitcast_convert_type(part, plain), dtype)


def decode(part: Any, spec: LeafSpec, as_bytes: bool, restore: bool, bits_of: Any = None) -> Any:
    """A leaf from its part of the vector. `restore` gives it back its dtype and weak type.

    `bits_of` is the vector's dtype, if `part` has only its bits.
    """
    shape = part.shape[:-1] + spec.shape
    if as_bytes:
        leaf = _from_bytes(part, shape, spec.dtype)
    else:
        leaf = lax.reshape(part, shape)
        leaf = leaf if bits_of is None else from_plain(leaf, bits_of)
        leaf = cast(leaf, canonical(spec.dtype)) if restore else leaf
    return compat.as_weak(leaf) if restore and spec.weak else leaf


def _constrained(array: Any, sharding: Any) -> Any:
    is_named = isinstance(sharding, jax.sharding.NamedSharding)
    return compat.constrain(array, sharding) if is_named else array


# Both are jitted so that an eager grad or vmap runs one program, not one for each leaf.
@functools.lru_cache(maxsize=64)
def ravel_function(packing: Packing, leading: tuple[int, ...]) -> Any:
    def ravel(*leaves: Any) -> Any:
        dtype = canonical(packing.dtype)
        vector = concatenate(leaves, leading, dtype, packing.as_bytes, packing.padding, True)
        return _constrained(vector, packing.vector_sharding(leading))

    return jax.jit(ravel, inline=True)


@functools.lru_cache(maxsize=64)
def unravel_function(packing: Packing, restore: bool) -> Any:
    def unravel(vector: Any) -> list[Any]:
        leading = vector.shape[:-1]
        sizes = [*packing.counts, packing.padding] if packing.padding else packing.counts
        parts = compat.split_last_axis(gathered(vector, len(leading)), sizes) if sizes else ()
        home = packing.vector_sharding(leading)
        return [
            _constrained(
                decode(part, spec, packing.as_bytes, restore),
                sharding
                if sharding is not None and placement.same_devices(sharding, home)
                else None,
            )
            for part, spec, sharding in zip(parts, packing.specs, packing.leaf_shardings(leading))
        ]

    return jax.jit(unravel, inline=True)

"""Splitting a vector into many parts, as one linear JAX operation that compiles quickly.

XLA's CPU backend compiles a kernel for each slice at a known offset, at about 12 ms apiece. If it
can't see the offsets, slices of one size are the same kernel, which it compiles once. Being a
primitive keeps that out of the derivatives: the transpose of a split is a concatenation.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.extend
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.interpreters import ad, batching, mlir

from treekit._core import compat
from treekit._core.bits import from_plain, to_plain

_FEWEST_TO_SHARE = 4
_MOST_OPERANDS = 32


def split(vector: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """Consecutive parts of the last axis, which `sizes` must add up to."""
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


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, sizes: tuple[int, ...]
) -> tuple[list[jax.Array], list[jax.Array]]:
    return split(primals[0], sizes), split(tangents[0], sizes)


def _jet(
    primals: Sequence[jax.Array], series: Sequence[Sequence[jax.Array]], *, sizes: tuple[int, ...]
) -> tuple[list[jax.Array], list[list[jax.Array]]]:
    terms = [split(term, sizes) for term in series[0]]
    return split(primals[0], sizes), list(map(list, zip(*terms)))


def _batch(
    vectors: Sequence[jax.Array], axes: Sequence[int], *, sizes: tuple[int, ...]
) -> tuple[list[jax.Array], list[int]]:
    return split(jax.numpy.moveaxis(vectors[0], axes[0], 0), sizes), [0] * len(sizes)


_split_p = jax.extend.core.Primitive("treekit_split")
_split_p.multiple_results = True
_split_p.def_impl(_slices)
_split_p.def_abstract_eval(_shapes)
ad.primitive_jvps[_split_p] = _jvp
ad.primitive_transposes[_split_p] = _transpose
batching.primitive_batchers[_split_p] = _batch
jet.jet_rules[_split_p] = _jet  # type: ignore[assignment]
compat.allow_in_shard_map(_split_p)
mlir.register_lowering(_split_p, mlir.lower_fun(_slices, multiple_results=True))
_shared_slices = functools.partial(_slices, share=compat.SHARES_KERNELS)
mlir.register_lowering(_split_p, mlir.lower_fun(_shared_slices, True), platform="cpu")

"""Leaves to a vector: check them against the layout, then hand them to an executor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.casts import is_exact_cast
from treekit._core.dtypes import Array, DType, Shape, canonical, native_dtype
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import (
    LeafType,
    fit,
    is_array,
    is_deleted,
    is_numpy,
    reading_fault,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import shape_fault, shared_leading_axes
from treekit._core.paths import Path
from treekit._ravel import device, host, losses, placement, traced, warmup
from treekit._ravel.segments import PathOf, Segments, kept

REFERENCE = "the layout"
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
_MOST_TO_COMPILE = 1024


def to_vector(
    segments: Segments,
    leaves: Sequence[Any],
    path_of: PathOf,
    warn_once: Callable[[Fault], None] | None = None,
) -> Array:
    """`warn_once` is as in `losses.check_leaves`."""
    segments.require_x64_if_wide(path_of)
    try:
        vector = long_loop(segments).join(leaves)
        return _check_and_join(segments, leaves, path_of, warn_once) if vector is None else vector
    except (RuntimeError, ValueError):
        # Asking each leaf beforehand whether it was deleted would slow every call.
        deleted = [reading_fault(x, path_of(i)) for i, x in enumerate(leaves) if is_deleted(x)]
        raise_faults(list(filter(None, deleted)))
        raise


def _check_and_join(
    segments: Segments,
    leaves: Sequence[Any],
    path_of: PathOf,
    warn_once: Callable[[Fault], None] | None,
) -> Array:
    examples = dict(zip(map(type, leaves), leaves)).values()
    as_made = (
        all(map(_is_plain_array, examples))
        and list(map(_shape, leaves)) == segments.shapes
        and list(map(_dtype, leaves)) == segments.leaf_dtypes
    )
    leading: Shape = ()
    if not as_made:
        leaves, leading = _fit_all(segments, leaves, path_of)
        examples = dict(zip(map(type, leaves), leaves)).values()
    is_traced = any(map(compat.is_tracer, examples))
    all_jax = all(isinstance(leaf, jax.Array) for leaf in examples)
    sharding = None
    if not (is_traced or segments.is_numpy):
        jax_leaves = leaves if all_jax else [x for x in leaves if isinstance(x, jax.Array)]
        sharding = _vector_sharding(segments, jax_leaves, leading)
    on_host = not is_traced and (segments.is_numpy or warmup.host_serves(sharding))
    dtype = canonical(segments.dtype) if is_traced else segments.dtype
    if segments.encoding != "bytes" and not (segments.is_uniform and dtype == segments.dtype):
        losses.check_leaves(segments, leaves, path_of, dtype, on_host, warn_once)
    if on_host:
        vector = host.join(segments, leaves, leading, as_made)
        return vector if segments.is_numpy else device.put(vector, sharding)
    if not all_jax:  # NumPy leaves are cast on the host, where they still have all 64 bits
        leaves = [
            leaf if isinstance(leaf, jax.Array) else host.encode(segments, leaf, leading).copy()
            for leaf in leaves
        ]
    if is_traced:
        return traced.joiner(segments, leading)(*leaves)
    return device.join(segments, leaves, leading, sharding)


def _is_plain_array(leaf: object) -> bool:
    return type(leaf) is np.ndarray or (is_array(leaf) and not isinstance(leaf, np.ndarray))


def _vector_sharding(
    segments: Segments, leaves: Sequence[jax.Array], leading: Shape
) -> Sharding | None:
    known = placement.concrete(segments.vector_sharding(leading)) if segments.shardings else None
    if placement.is_spread(known):
        return known
    found = dict.fromkeys(leaf.sharding for leaf in filter(compat.is_committed, leaves))
    return placement.vector_sharding(found, leading, segments.size) if found else known


def _fit_all(segments: Segments, leaves: Sequence[Any], path_of: PathOf) -> tuple[list[Any], Shape]:
    """The leaves as arrays that fit their types, and the leading axes that they share."""
    types: Sequence[LeafType] = segments.types
    is_bytes = segments.encoding == "bytes"
    # A tree from `unravel(cast=False)` has the vector's dtype throughout.
    if not (is_bytes or segments.is_uniform) and all(
        is_array(leaf) and leaf.dtype == segments.dtype for leaf in leaves
    ):
        types = [leaf._replace(dtype=segments.dtype) for leaf in segments.held]
    faults: list[Fault] = []
    arrays = [
        leaf
        if _is_plain_array(leaf) and leaf.dtype == wanted.dtype
        else _fit(leaf, wanted, path_of(index), is_bytes, faults)
        for index, (leaf, wanted) in enumerate(zip(leaves, types))
    ]
    shapes = [leaf.shape for leaf in types]
    leading, misfits = shared_leading_axes(arrays, shapes)
    for i in misfits:
        faults.append(shape_fault(path_of(i), _shape(arrays[i]), shapes[i], leading, REFERENCE))
    raise_faults(faults)
    return arrays, leading


def _fit(
    leaf: Any, wanted: LeafType, path: Path, is_bytes: bool, faults: list[Fault]
) -> Array | None:
    if not hasattr(leaf, "dtype") and hasattr(type(leaf), "__array__"):
        leaf = np.asarray(leaf)
    is_cast = wanted.weak and is_numpy(leaf)
    if is_cast or not is_array(leaf) or native_dtype(leaf.dtype) == wanted.dtype:
        return fit(leaf, wanted, path, faults, REFERENCE)
    if not is_bytes and leaf.dtype == jax.dtypes.float0:  # the gradient of an integer
        return np.zeros(leaf.shape, wanted.dtype)
    if not is_bytes and isinstance(leaf, jax.Array) and leaf.dtype == canonical(wanted.dtype):
        return leaf  # a traced unravel gives JAX's 32 bits for NumPy's 64
    cause = f"this is {show_leaf(leaf)}, but the layout has {show_array(*wanted[1:3])}."
    faults.append(Fault(path, cause, "Cast it, or make a layout for this tree with ravel(tree)."))
    return None


class _MisfitError(Exception):
    """A program was traced for other leaves than its own."""


class _LongLoop(warmup.Countdown):
    """Takes over a layout's ravels once they have paid for compiling.

    It serves many small JAX leaves that need no check of their values and no placing. JAX's
    dispatch checks their shapes and dtypes, since any others make it trace the program again.
    """

    def __init__(self, segments: Segments) -> None:
        super().__init__()
        self._segments = segments
        types, size = list(zip(segments.shapes, segments.leaf_dtypes)), device.LONG_LOOP_CHUNK
        self._chunks = [tuple(types[i : i + size]) for i in range(0, len(types), size)]
        self._serves = (
            bool(types)
            and not (segments.numpy_indices or segments.shardings)
            and all(is_exact_cast(d, segments.dtype) for d in set(map(_dtype, segments.held)))
            and segments.size * segments.dtype.itemsize < 8 * host.SMALL_BYTES
            and sum(map(len, set(self._chunks))) <= _MOST_TO_COMPILE
        )

    def join(self, leaves: Sequence[Any]) -> jax.Array | None:
        """The vector, or None if it isn't time yet or these leaves need a closer look."""
        if not (self._serves and self.is_due()) or warmup.current() == "accelerator":
            return None
        if not compat.CONCRETE_ARRAY_TYPES.issuperset(map(type, leaves)):
            return None
        if leaves[0].shape != self._segments.shapes[0]:  # a batch: spare it a failing trace
            return None
        try:
            if len(self._programs) == 1:
                return self._programs[0](*leaves)
            size = device.LONG_LOOP_CHUNK
            parts = [f(*leaves[i * size : (i + 1) * size]) for i, f in enumerate(self._programs)]
            return device.join_program(self._segments, (), self._segments.padding, None)(*parts)
        except _MisfitError:
            return None
        except ValueError:
            if len({leaf.sharding for leaf in filter(compat.is_committed, leaves)}) > 1:
                return None  # one program can't read them all
            raise

    @functools.cached_property
    def _programs(self) -> list[Callable[..., jax.Array]]:
        segments = self._segments
        padding = segments.padding if len(self._chunks) == 1 else 0

        def program(types: tuple[tuple[Shape, DType], ...]) -> Callable[..., jax.Array]:
            def ravel_chunk(*leaves: jax.Array) -> jax.Array:
                if tuple((leaf.shape, leaf.dtype) for leaf in leaves) != types:
                    raise _MisfitError
                return traced.join(segments, leaves, (), padding)

            return jax.jit(ravel_chunk)

        shared = {types: program(types) for types in set(self._chunks)}
        return [shared[types] for types in self._chunks]


long_loop = kept(_LongLoop)

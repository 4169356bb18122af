"""The executor for accelerators, sharded data and long loops: compiled programs.

XLA may compile a kernel for each leaf, at about 15 ms apiece. So leaves go in chunks, and chunks
with the same shapes share one program, which takes their offsets as an argument.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Sharding

from treekit._core import compat
from treekit._core.dtypes import Array, DType, Shape, fetch, from_plain, to_plain
from treekit._core.leaves import LeafType
from treekit._core.nodes.structure import picker
from treekit._ravel import host, placement, traced
from treekit._ravel.segments import SegmentTable, cached_on_segments

MOST_UNCOMPILED_CALLS = 256  # compiling a leaf takes about as long as so many unravels of it
_CHUNK = 128
_LONG_LOOP_CHUNK = 512  # a long loop has paid for its programs, and dispatches count for more
_LARGE_ELEMENTS = 1 << 18
_Cut = Callable[[jax.Array, jax.Array | None], list[jax.Array]]


def join(
    segments: SegmentTable, leaves: Sequence[Array], leading: Shape, sharding: Sharding | None
) -> jax.Array:
    """`leaves` are JAX arrays, which are cast here, or NumPy's, which have been already."""
    fits = functools.cache(functools.partial(placement.same_devices, sharding))
    parts = [
        leaf
        if isinstance(leaf, jax.Array) and (sharding is None or fits(leaf.sharding))
        else put(leaf, placement.replicated(sharding))
        for leaf in leaves
    ]
    while len(parts) > _CHUNK and len(runs := _runs_of_small_leaves(parts)) < len(parts):
        program = _join_program(segments, leading, 0, None)
        parts = [program(*run) if len(run) > 1 else run[0] for run in runs]
    return _join_program(segments, leading, segments.padding, sharding)(*parts)


def _runs_of_small_leaves(leaves: Sequence[jax.Array]) -> list[list[jax.Array]]:
    """A large leaf stays alone: joining it twice would copy it twice."""
    runs: list[list[jax.Array]] = []
    for leaf in leaves:
        last = runs[-1] if runs else []
        if 0 < len(last) < _CHUNK and max(leaf.size, last[0].size) < _LARGE_ELEMENTS:
            last.append(leaf)
        else:
            runs.append([leaf])
    return runs


@cached_on_segments
def _join_program(
    segments: SegmentTable, leading: Shape, padding: int, sharding: Sharding | None
) -> Callable[..., jax.Array]:
    def ravel_chunk(*leaves: jax.Array) -> jax.Array:
        return traced.join(segments, leaves, leading, padding)

    return jax.jit(ravel_chunk, out_shardings=sharding)


def put(array: Array, sharding: Sharding | None) -> jax.Array:
    """`device_put`, which also spreads this process's own array over a mesh of many processes."""
    spans_processes = sharding is not None and not sharding.is_fully_addressable
    if spans_processes and isinstance(array, jax.Array) and array.is_fully_addressable:
        array = np.asarray(array) if compat.is_committed(array) else array
    placed: jax.Array = jax.device_put(array, sharding)
    return placed


def _make_chunks(types: Sequence[LeafType], indices: list[int], limit: int) -> list[list[int]]:
    """Deal leaves into chunks, most of them alike."""
    if len(indices) <= limit:
        return [indices]
    groups = collections.defaultdict(list)
    for index in indices:
        groups[types[index]].append(index)

    def to_compile(hands: int) -> int:
        return sum(sum(divmod(len(group), hands)) for group in groups.values())

    # Each chunk costs a dispatch, so there are at most twice as many as there must be.
    fewest = -(-len(indices) // limit)
    hands = min(range(fewest, 2 * fewest + 1), key=to_compile)
    chunks: list[list[int]] = [[] for _ in range(hands)]
    left_over = []
    for group in groups.values():
        each = len(group) // hands
        for hand in range(hands if each else 0):
            chunks[hand] += group[hand * each : (hand + 1) * each]
        left_over += group[hands * each :]
    chunks += [left_over[i : i + limit] for i in range(0, len(left_over), limit)]
    return [chunk for chunk in chunks if chunk]


class ChunkedCut:
    """Cuts the JAX leaves out of vectors that have one shape and one sharding."""

    def __init__(
        self, segments: SegmentTable, leading: Shape, restore: bool, sharding: Sharding | None
    ) -> None:
        self._segments, self._restore = segments, restore
        targets, indices = segments.leaf_shardings(leading), segments.jax_indices
        fits = [placement.same_devices(target, sharding) for target in targets]
        # A program's results lie on its own devices. Leaves that belong elsewhere move after,
        # but if no leaf was placed, all stay with the vector.
        self._moves = {
            position: targets[index]
            for position, index in enumerate(indices)
            if segments.shardings and not fits[index]
        }
        elsewhere = placement.replicated(sharding) if segments.shardings else None
        self._types = [
            leaf._replace(sharding=target if does_fit else elsewhere)
            for leaf, target, does_fit in zip(segments.types, targets, fits)
        ]
        limit = _CHUNK
        if placement.host_serves(sharding):
            limit = _LONG_LOOP_CHUNK * (4 if compat.SHARES_KERNELS else 1)
        chunks = _make_chunks(self._types, indices, limit)
        # A lone chunk shares nothing, the partitioner needs to see offsets, and they have 32 bits.
        is_static = len(chunks) == 1 or placement.is_spread(sharding) or segments.size >= 2**31
        programs: dict[object, _Cut] = {}
        self._steps: list[tuple[_Cut, jax.Array | None]] = []
        for chunk in chunks:
            key = tuple(chunk if is_static else map(self._types.__getitem__, chunk))
            program = programs.get(key) or programs.setdefault(key, self._program(chunk))
            with jax.ensure_compile_time_eval():
                offsets = [segments.offsets[index] for index in chunk]
                given = None if is_static else put(np.array(offsets, np.uint32), sharding)
            self._steps.append((program, given))
        dealt = [index for chunk in chunks for index in chunk]
        self._in_order = picker(sorted(range(len(dealt)), key=dealt.__getitem__))

    def _program(self, chunk: list[int]) -> _Cut:
        segments, types, restore = self._segments, self._types, self._restore

        def unravel_chunk(vector: jax.Array, offsets: jax.Array | None) -> list[jax.Array]:
            bits, axis = to_plain(vector), vector.ndim - 1  # see `traced.join`
            if offsets is None:
                parts = picker(chunk)(traced.segments_of(segments, bits))
            else:
                counts = enumerate(segments.counts[index] for index in chunk)
                parts = [lax.dynamic_slice_in_dim(bits, offsets[i], n, axis) for i, n in counts]
            return [
                traced.decode(part, types[index], segments.encoding, restore, vector.dtype)
                for part, index in zip(parts, chunk)
            ]

        shardings = [types[index].sharding for index in chunk]
        is_spread = any(map(placement.is_spread, shardings))
        return jax.jit(unravel_chunk, out_shardings=shardings if is_spread else None)

    def __call__(self, vector: jax.Array) -> list[jax.Array]:
        dealt: list[jax.Array] = []
        for program, offsets in self._steps:
            dealt += program(vector, offsets)
        leaves = dealt if len(self._steps) == 1 else list(self._in_order(dealt))
        for position, target in self._moves.items():
            leaves[position] = _move(leaves[position], target)
        return leaves


def _move(leaf: jax.Array, target: Sharding | None) -> jax.Array:
    if target is not None:
        return leaf if placement.concrete(target) is None else put(leaf, target)
    # Only data from the host is uncommitted, and an accelerator's data must not go there.
    # Left as it is, the leaf is whole on every device of the tree, so any program can read it.
    if compat.is_tracer(leaf) or not compat.is_committed(leaf):
        return leaf
    device: Any = next(iter(leaf.sharding.device_set))
    if device.platform != "cpu":
        return leaf
    free: jax.Array = from_plain(put(np.array(fetch(to_plain(leaf))), None), leaf.dtype)
    return compat.as_weak(free) if getattr(leaf, "weak_type", False) else free


def raw_parts(segments: SegmentTable, vector: jax.Array, indices: Sequence[int]) -> list[jax.Array]:
    """The segments at `indices` of a concrete vector, as they are."""
    with jax.ensure_compile_time_eval():
        return _parts_program(segments, tuple(indices))(vector)


@cached_on_segments
def _parts_program(
    segments: SegmentTable, indices: tuple[int, ...]
) -> Callable[[jax.Array], list[jax.Array]]:
    def cut_parts(vector: jax.Array) -> list[jax.Array]:
        whole = traced.gathered(vector, vector.ndim - 1)
        cuts = [segments.cuts[index] for index in indices]
        return [lax.slice_in_dim(whole, cut.start, cut.stop, axis=-1) for cut in cuts]

    return jax.jit(cut_parts)


class HotCut:
    """Counts the unravels of one kind of vector, and holds its programs once it has them."""

    def __init__(
        self,
        segments: SegmentTable,
        leading: Shape,
        dtype: DType,
        restore: bool,
        sharding: Sharding | None,
    ) -> None:
        known = placement.concrete(segments.vector_sharding(leading)) or sharding
        self.sharding = sharding if placement.same_devices(sharding, known) else known
        self._arguments = segments, leading, restore, self.sharding
        self.calls_left = MOST_UNCOMPILED_CALLS
        # NumPy copies large leaves as fast as XLA does, so they would never repay compiling.
        nbytes = math.prod(leading) * segments.size * dtype.itemsize
        self._is_large = nbytes >= len(segments.jax_indices) * host.SMALL_BYTES

    def is_due(self) -> bool:
        self.calls_left -= 1  # a race between threads only shifts the moment
        return self.calls_left < 0 and not self._is_large

    @functools.cached_property
    def cutter(self) -> ChunkedCut:
        return ChunkedCut(*self._arguments)


hot_cut = cached_on_segments(HotCut)

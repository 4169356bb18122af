"""Ravel and unravel as compiled programs, for data that stays on its devices.

XLA compiles a kernel for each leaf, at about 15 ms apiece. So leaves go in chunks, and chunks
with the same shapes share one program, which takes their offsets as an argument.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treekit._core import compat
from treekit._core.bits import from_plain, to_plain
from treekit._core.nodes.structure import picker
from treekit._ravel import placement, strategy, traced
from treekit._ravel.packing import Packing, element_count
from treekit._ravel.specs import LeafSpec

_CHUNK = 128
_LATE_CHUNK = 512  # for programs that a long loop has paid for, where dispatches count for more
_LARGE_BYTES = 1 << 20


def ravel(packing: Packing, leaves: Sequence[Any], leading: tuple[int, ...], sharding: Any) -> Any:
    """`leaves` are JAX arrays, which are cast here, or NumPy's, which have been already."""
    leaves = _together(leaves, sharding)
    join = _join_program(leading, packing.dtype, packing.as_bytes, 0, None)
    while len(leaves) > _CHUNK:
        runs = _runs_of_small_leaves(leaves)
        if len(runs) == len(leaves):
            break
        leaves = [join(*run) if len(run) > 1 else run[0] for run in runs]
    last = _join_program(leading, packing.dtype, packing.as_bytes, packing.padding, sharding)
    return last(*leaves)


def _runs_of_small_leaves(leaves: Sequence[Any]) -> list[list[Any]]:
    """A large leaf stays alone: joining it twice would copy it twice."""
    runs: list[list[Any]] = []
    is_open = False
    for leaf in leaves:
        is_small = leaf.size * 4 < _LARGE_BYTES
        if is_open and is_small and len(runs[-1]) < _CHUNK:
            runs[-1].append(leaf)
        else:
            runs.append([leaf])
        is_open = is_small
    return runs


def _together(leaves: Sequence[Any], sharding: Any) -> Sequence[Any]:
    """`leaves`, all where one program can read them."""
    if sharding is None:
        strays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
    else:
        fits = functools.cache(functools.partial(placement.same_devices, sharding))
        strays = [
            i
            for i, leaf in enumerate(leaves)
            if isinstance(leaf, np.ndarray) or not fits(leaf.sharding)
        ]
    leaves = list(leaves)
    for index in strays:
        leaves[index] = put(leaves[index], placement.replicated(sharding))
    return leaves


def put(array: Any, sharding: Any) -> Any:
    """`device_put`, which also spreads this process's own array over a mesh of many processes."""
    spans_processes = sharding is not None and not sharding.is_fully_addressable
    if spans_processes and isinstance(array, jax.Array) and array.is_fully_addressable:
        array = array if not compat.is_committed(array) else np.asarray(array)
    return jax.device_put(array, sharding)


def fetch(array: Any) -> Any:
    """A JAX array on the host, even if other processes hold parts of it."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        array = _gather_program(placement.replicated(array.sharding))(array)
    return jax.device_get(array)


@functools.lru_cache(maxsize=16)
def _gather_program(sharding: Any) -> Any:
    return jax.jit(lambda array: traced.gathered(array), out_shardings=sharding)


@functools.lru_cache(maxsize=64)
def _join_program(
    leading: tuple[int, ...], dtype: Any, as_bytes: bool, padding: int, sharding: Any
) -> Any:
    def ravel_chunk(*leaves: Any) -> Any:
        return traced.concatenate(leaves, leading, dtype, as_bytes, padding, differentiable=False)

    return jax.jit(ravel_chunk, **({} if sharding is None else {"out_shardings": sharding}))


def deal(specs: Sequence[Any], indices: Sequence[int], late: bool) -> tuple[list[list[int]], int]:
    """Deal leaves into chunks, most of them alike. Also gives how many leaves must be compiled."""
    limit = _LATE_CHUNK if late else _CHUNK
    if len(indices) <= limit:
        return [list(indices)], len(indices)
    groups = collections.defaultdict(list)
    for index in indices:
        groups[specs[index]].append(index)
    sizes = collections.Counter(map(len, groups.values()))

    def to_compile(hands: int) -> int:
        return sum((size // hands + size % hands) * times for size, times in sizes.items())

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
    return [chunk for chunk in chunks if chunk], to_compile(hands)


class Unraveller:
    """Cuts the JAX leaves out of vectors that have one shape and one sharding."""

    def __init__(
        self, packing: Packing, leading: tuple[int, ...], restore: bool, home: Any, follow: bool
    ) -> None:
        """`home` is the vector's sharding. With `follow`, unplaced leaves stay where it is."""
        targets = packing.leaf_shardings(leading)
        # A program's results lie on its own devices. Leaves that belong elsewhere move after.
        self._moves = {
            position: targets[index]
            for position, index in enumerate(packing.jax_indices)
            if (not follow if targets[index] is None else not _together_with(targets[index], home))
        }
        stays = placement.replicated(home) if not follow else None
        specs = [
            spec._replace(sharding=target if _together_with(target, home) else stays)
            for spec, target in zip(packing.specs, targets)
        ]
        chunks, _ = deal(specs, packing.jax_indices, late=strategy.host_serves(home))
        # A lone chunk shares nothing, the partitioner needs to see offsets, and they have 32 bits.
        is_static = len(chunks) == 1 or placement.is_spread(home) or packing.size >= 2**31
        self._steps = []
        for chunk in chunks:
            offsets = tuple(packing.offsets[index] for index in chunk)
            key = tuple(specs[index] for index in chunk), packing.as_bytes, restore
            if is_static:
                self._steps.append((_cut_program(*key, offsets), None))
            else:
                with jax.ensure_compile_time_eval():
                    on_device = jax.device_put(np.array(offsets, np.int32), home)
                self._steps.append((_cut_program(*key, None), on_device))
        dealt = [index for chunk in chunks for index in chunk]
        self._in_order = picker(sorted(range(len(dealt)), key=dealt.__getitem__))

    def __call__(self, vector: Any) -> list[Any]:
        dealt: list[Any] = []
        for program, offsets in self._steps:
            dealt += program(vector, offsets)
        leaves = dealt if len(self._steps) == 1 else list(self._in_order(dealt))
        for position, target in self._moves.items():
            leaves[position] = _move(leaves[position], target)
        return leaves


def _together_with(sharding: Any, home: Any) -> bool:
    return sharding is not None and home is not None and placement.same_devices(sharding, home)


def _move(leaf: Any, target: Any) -> Any:
    if target is not None:
        return leaf if placement.is_abstract(target) else put(leaf, target)
    # Only data from the host is uncommitted, and an accelerator's data must not go there.
    # Left as it is, the leaf is whole on every device of the tree, so any program can read it.
    if jax.default_backend() != "cpu":
        return leaf
    if compat.is_tracer(leaf) or not compat.is_committed(leaf):
        return leaf
    free = from_plain(jax.device_put(np.array(fetch(to_plain(leaf)))), leaf.dtype)
    return compat.as_weak(free) if leaf.aval.weak_type else free


@functools.lru_cache(maxsize=256)
def _cut_program(
    specs: tuple[LeafSpec, ...], as_bytes: bool, restore: bool, static: tuple[int, ...] | None
) -> Any:
    def unravel_chunk(vector: Any, offsets: Any) -> list[Any]:
        dtype = vector.dtype
        vector = to_plain(traced.gathered(vector, vector.ndim - 1))  # see `traced.concatenate`
        leaves = []
        for position, spec in enumerate(specs):
            count = element_count(spec, as_bytes)
            if static is not None:
                part = lax.slice_in_dim(vector, static[position], static[position] + count, axis=-1)
            else:
                # Unsigned, so that JAX adds no test for a negative index.
                start = lax.index_in_dim(offsets, position, keepdims=False).astype(np.uint32)
                part = lax.dynamic_slice_in_dim(vector, start, count, axis=vector.ndim - 1)
            leaves.append(traced.decode(part, spec, as_bytes, restore, dtype))
        return leaves

    shardings = [spec.sharding for spec in specs]
    placed: Any = {"out_shardings": shardings} if any(map(placement.is_spread, shardings)) else {}
    return jax.jit(unravel_chunk, **placed)


def any_changed(
    test: Callable[..., Any], arrays: Sequence[Any], dtypes: Sequence[Any]
) -> list[Any]:
    """For each array, whether `test` finds a value that its dtype changes. It waits once."""
    with jax.ensure_compile_time_eval():
        flags = [_test_program(test, dtype)(array) for array, dtype in zip(arrays, dtypes)]
    return jax.device_get(flags)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _test_program(test: Callable[..., Any], dtype: Any) -> Any:
    return jax.jit(lambda array: test(jnp, array, dtype).any())


@functools.lru_cache(maxsize=64)
def parts_program(packing: Packing, indices: tuple[int, ...]) -> Any:
    """Gives the parts of a vector that the leaves at `indices` take, as they are."""

    def cut_parts(vector: Any) -> list[Any]:
        vector = traced.gathered(vector, vector.ndim - 1)
        cuts = [packing.cuts[index][0] for index in indices]
        return [lax.slice_in_dim(vector, cut.start, cut.stop, axis=-1) for cut in cuts]

    return jax.jit(cut_parts)

"""A vector to leaves: the dtype rule, its checks, and the choice of who cuts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import compat
from treekit._core.bits import from_plain
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, native_dtype, show_leaf
from treekit._ravel import device, host, placement, strategy, traced
from treekit._ravel.exactness import changed_by_unravel, needs_check_to_unravel
from treekit._ravel.packing import Packing, PathOf
from treekit._ravel.specs import canonical


def unravel(packing: Packing, vector: Any, cast: bool | None, path_of: PathOf) -> list[Any]:
    packing.require_x64_if_wide(path_of)
    vector = _checked_vector(packing, vector, cast)
    restore = dtype_kind(vector.dtype) == dtype_kind(packing.dtype) if cast is None else bool(cast)
    if compat.is_tracer(vector):
        if packing.as_bytes:
            _refuse_wide_leaves(packing, path_of)
        return traced.unravel_function(packing, restore)(vector)  # type: ignore[no-any-return]

    if not cast and not packing.as_bytes:
        _check_values(packing, vector, restore, path_of)
    if not packing.numpy_indices:
        return _jax_leaves(packing, vector, restore) if packing.jax_indices else []
    numpy_leaves = _numpy_leaves(packing, vector, restore)
    if packing.jax_indices:
        leaves = dict(zip(packing.numpy_indices, numpy_leaves))
        leaves.update(zip(packing.jax_indices, _jax_leaves(packing, vector, restore)))
        numpy_leaves = [leaves[index] for index in range(len(leaves))]
    for index in packing.scalar_indices:
        numpy_leaves[index] = numpy_leaves[index][()]
    return numpy_leaves


def _checked_vector(packing: Packing, vector: Any, cast: bool | None) -> Any:
    if isinstance(vector, (bytes, bytearray, memoryview)) and packing.as_bytes:
        vector = np.frombuffer(vector, np.uint8)
    elif isinstance(vector, np.ma.MaskedArray):
        raise tree_error(None, "the vector's mask would be lost.", "Unravel the mask on its own.")
    elif not isinstance(vector, jax.Array):
        given, vector = vector, np.asarray(vector)
        if dtype_kind(vector.dtype) == "other":
            cause = f"the vector is {show_leaf(given)}, not an array of numbers."
            raise tree_error(None, cause, "Pass the vector that ravel gave, or one like it.")
        vector = vector.astype(native_dtype(vector.dtype), copy=False)
    if vector.shape[-1:] != (packing.size,):
        raise tree_error(
            None,
            f"the vector has shape {vector.shape}, but the layout's size is {packing.size}.",
            f"Pass a vector of shape ({packing.size},), or a batch [..., {packing.size}].",
        )
    if packing.as_bytes and (vector.dtype != np.uint8 or cast is False):
        raise tree_error(
            None,
            "a byte layout always restores the leaves' dtypes, and takes only uint8; "
            f"this is {show_leaf(vector)} with cast={cast}.",
            "Pass the buffer that ravel_bytes gave. To compute on the numbers, use ravel.",
        )
    return vector


def _refuse_wide_leaves(packing: Packing, path_of: PathOf) -> None:
    raise_faults(
        [
            Fault(
                path_of(index),
                f"a traced array can't be {dtype}, since x64 is off.",
                "Unravel outside the trace, or turn on jax_enable_x64.",
            )
            for index, dtype in enumerate(packing.leaf_dtypes)
            if canonical(dtype) != dtype
        ]
    )


@functools.lru_cache(maxsize=128)
def _leaves_to_check(packing: Packing, dtype: Any, jax_dtype: Any, restore: bool) -> dict[int, Any]:
    """The dtype of each leaf that might not hold its values. JAX holds `dtype` as `jax_dtype`."""
    targets = packing.leaf_dtypes
    if not restore:
        targets = [jax_dtype if spec.home == "jax" else dtype for spec in packing.specs]
    return {
        index: target
        for index, target in enumerate(targets)
        if packing.counts[index] and needs_check_to_unravel(dtype, target)
    }


def _check_values(packing: Packing, vector: Any, restore: bool, path_of: PathOf) -> None:
    dtype = vector.dtype
    targets = _leaves_to_check(packing, dtype, dtype if restore else canonical(dtype), restore)
    if not targets:
        return
    if isinstance(vector, np.ndarray) or strategy.host_serves(vector.sharding):
        parts = dict(zip(targets, host.views(packing, np.asarray(vector), list(targets))))
    else:
        with jax.ensure_compile_time_eval():
            there = device.parts_program(packing, tuple(targets))(vector)
        flags = device.any_changed(changed_by_unravel, there, list(targets.values()))
        parts = {i: device.fetch(part) for i, part, flag in zip(targets, there, flags) if flag}
    faults = []
    for index, part in parts.items():
        values = part.reshape(-1)
        changed = changed_by_unravel(np, values, targets[index])
        if changed.any():
            cause = f"this leaf is {targets[index]}, which can't hold {values[changed.argmax()]!s}."
            remedy = (
                "Leave it out with where=tk.is_inexact_array, keep the vector's dtype with "
                "cast=False, or accept the cast with cast=True."
                if restore
                else "Cast the vector to a dtype that JAX has, or turn on jax_enable_x64."
            )
            faults.append(Fault(path_of(index), cause, remedy))
    raise_faults(faults)


def _on_host(packing: Packing, vector: Any, indices: Sequence[int], restore: bool) -> list[Any]:
    """The leaves at `indices` as NumPy arrays, which are views where they can be."""
    if packing.as_bytes:
        return [host.from_bytes(vector[..., packing.cuts[i][0]], packing.specs[i]) for i in indices]
    leaves = host.views(packing, vector, indices)
    if restore and not packing.dtypes <= {vector.dtype}:
        leaves = [host.cast(leaf, packing.leaf_dtypes[i]) for leaf, i in zip(leaves, indices)]
    return leaves


def _numpy_leaves(packing: Packing, vector: Any, restore: bool) -> list[Any]:
    if isinstance(vector, np.ndarray):
        return _on_host(packing, vector, packing.numpy_indices, restore)
    indices = packing.numpy_indices
    if not packing.jax_indices or strategy.host_serves(vector.sharding):
        fetched = np.asarray(vector) if vector.is_fully_addressable else device.fetch(vector)
    else:  # only these leaves' parts leave the device
        fetched = np.empty(vector.shape, vector.dtype)
        with jax.ensure_compile_time_eval():
            for index, part in zip(indices, device.parts_program(packing, tuple(indices))(vector)):
                fetched[..., packing.cuts[index][0]] = device.fetch(part)
    # Copies, since a view of JAX's memory is read-only.
    return [leaf.copy() for leaf in _on_host(packing, fetched, indices, restore)]


def _jax_leaves(packing: Packing, vector: Any, restore: bool) -> list[Any]:
    if isinstance(vector, np.ndarray):
        dtype = canonical(vector.dtype)
        if restore and packing.is_uniform:
            dtype = packing.dtype
        elif restore and dtype != vector.dtype:  # narrowing first might change an integer
            return _put_each(packing, vector, restore, None)
        vector, home = host.cast(vector, dtype), None
    else:
        home = vector.sharding if compat.is_committed(vector) else None

    leading = vector.shape[:-1]
    usage = _usage(packing, leading, vector.dtype, restore, home)
    if not packing.is_spread and strategy.host_serves(home) and not usage.should_compile():
        return _put_each(packing, np.asarray(vector), restore, home)
    if isinstance(vector, np.ndarray):
        vector = device.put(host.private_copies([vector])[0], usage.home)
    elif usage.home is not home:
        vector = device.put(vector, usage.home)
    return usage.unraveller(vector)


class _Usage:
    """How often one kind of vector has been unravelled, and its programs once it has them."""

    def __init__(
        self, packing: Packing, leading: tuple[int, ...], dtype: Any, restore: bool, home: Any
    ) -> None:
        planned = packing.vector_sharding(leading)
        if planned is None or placement.is_abstract(planned):
            planned = home
        self.home = home if home is not None and placement.same_devices(home, planned) else planned
        self._arguments = packing, leading, restore, self.home, not packing.shardings
        leaves = len(packing.jax_indices)
        # NumPy copies large leaves as fast as XLA does, so they would never repay compiling.
        nbytes = math.prod(leading) * packing.size * dtype.itemsize
        self._is_large = nbytes >= leaves * host.SMALL_BYTES
        to_compile = device.deal(packing.specs, packing.jax_indices, late=True)[1]
        self.calls_left = strategy.calls_that_pay_for_compiling(leaves, to_compile)

    def should_compile(self) -> bool:
        if strategy.current() != "auto":
            return strategy.current() != "host"
        self.calls_left -= 1  # a race between threads only shifts the moment
        return self.calls_left < 0 and not self._is_large

    @functools.cached_property
    def unraveller(self) -> device.Unraveller:
        return device.Unraveller(*self._arguments)


_usage = functools.lru_cache(maxsize=128)(_Usage)


def stop_counting(packing: Packing, vector: Any) -> None:
    """From now on, unravel vectors like this JAX one with compiled programs."""
    home = vector.sharding if compat.is_committed(vector) else None
    _usage(packing, vector.shape[:-1], vector.dtype, True, home).calls_left = 0


def _put_each(packing: Packing, vector: Any, restore: bool, home: Any) -> list[Any]:
    """Cut on the host and hand JAX copies, so that no later write to `vector` reaches them."""
    indices = packing.jax_indices
    if vector.nbytes < host.SMALL_BYTES:
        leaves = _on_host(packing, vector.copy(), indices, restore)
    else:
        leaves = _on_host(packing, vector, indices, restore)
        shared = [i for i, leaf in enumerate(leaves) if np.may_share_memory(leaf, vector)]
        for position, twin in zip(shared, host.private_copies([leaves[i] for i in shared])):
            leaves[position] = twin
    if packing.shardings:
        targets = packing.leaf_shardings(vector.shape[:-1])
        home = [None if placement.is_abstract(targets[i]) else targets[i] for i in indices]
    leaves = list(jax.device_put(leaves, home))
    if restore:
        for position, index in enumerate(indices):
            spec = packing.specs[index]
            if spec.weak:
                leaves[position] = compat.as_weak(leaves[position])
            elif packing.as_bytes and dtype_kind(spec.dtype) == "key":
                leaves[position] = from_plain(leaves[position], spec.dtype)
    return leaves

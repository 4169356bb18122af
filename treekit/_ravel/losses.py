"""Checks of the casts into and out of the vector. Traced values are checked when they exist."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treekit._core import compat
from treekit._core.casts import CastCheck, Loss, find_losses, is_exact_cast
from treekit._core.columns import end_to_end
from treekit._core.dtypes import Array, DType, canonical, dtype_kind, is_inexact
from treekit._core.errors import Fault, raise_faults
from treekit._core.guards import guard
from treekit._core.leaves import LeafType
from treekit._core.paths import Path
from treekit._ravel import device, placement, traced
from treekit._ravel.segments import PathOf, SegmentTable, as_held, cached_on_segments, is_paired

_FEW = 4096  # elements, which cost less to check than the call does
Checks = dict[int, CastCheck]
"""By the position of a leaf in the vector."""


def leaf_checks(segments: SegmentTable, leaves: Sequence[LeafType], asked: bool) -> Checks:
    """For each leaf that might not survive the cast to the vector's dtype.

    Unless the caller `asked` for that dtype, promotion chose it, and no value may change at all.
    """
    is_traced = any(leaf.kind == "tracer" for leaf in leaves)
    dtype = canonical(segments.dtype) if is_traced else segments.dtype
    # Rounding an integer is what the error of a promotion offers `dtype=` for.
    check = CastCheck(dtype, not asked, asked, astype=asked and is_inexact(dtype))

    @functools.cache
    def may_lose(leaf: LeafType) -> bool:
        if 0 in leaf.shape or segments.encoding == "bytes" or dtype_kind(leaf.dtype) == "key":
            return False
        return not is_exact_cast(as_held(leaf, segments.encoding).dtype, dtype)

    return {index: check for index, leaf in enumerate(leaves) if may_lose(leaf)}


def checked_leaves(
    segments: SegmentTable, leaves: Sequence[Array], path_of: PathOf, checks: Checks
) -> Sequence[Array]:
    """`leaves`, if they pass their `leaf_checks`."""

    def as_numbers(leaf: Array) -> Array:
        if not is_paired(leaf.dtype, segments.encoding):
            return leaf
        leaf = np.asarray(leaf) if placement.is_on_host(leaf) else leaf
        parts = [leaf.real, leaf.imag]
        return jnp.stack(parts) if isinstance(leaf, jax.Array) else np.stack(parts)

    def verify(indices: Sequence[int], *arrays: Array) -> None:
        found = _find(dict(zip(indices, map(as_numbers, arrays))), checks)
        raise_faults([_ravel_fault(path_of(i), found[i], checks[i].asked) for i in found])

    seen = [index for index in checks if not compat.is_tracer(leaves[index])]
    verify(seen, *(leaves[index] for index in seen))
    if not (unseen := [index for index in checks if compat.is_tracer(leaves[index])]):
        return leaves

    def is_suspect(*arrays: Array) -> jax.Array | bool:
        return _any([checks[i].may_refuse(as_numbers(x)) for i, x in zip(unseen, arrays)])

    guarded = guard([leaves[i] for i in unseen], is_suspect, functools.partial(verify, unseen))
    return list((dict(enumerate(leaves)) | dict(zip(unseen, guarded))).values())


def _ravel_fault(path: Path, loss: Loss, asked: bool) -> Fault:
    dtype = loss.target
    if asked:
        remedy = "Pass a dtype that holds it, or leave the leaf out with where=."
        remedy = "Keep both parts with real=True." if loss.kind == "imaginary" else remedy
        return loss.fault(path, remedy, asked=True)
    where = "tk.is_inexact_array" if is_inexact(dtype) and isinstance(loss.value, int) else ""
    return Fault(
        path,
        f"the {loss.source} value {loss.value} does not survive promotion to {dtype}.",
        f"Leave it out with where={where}, keep every bit with ravel_bytes(tree), "
        f"or accept the rounding with dtype=jnp.{dtype}.",
    )


def checked_vector(
    segments: SegmentTable, vector: Array, path_of: PathOf, restore: bool, asked: bool
) -> Array:
    """`vector`, if its values survive the casts to the leaves. `asked` is `cast=True`."""
    is_traced = compat.is_tracer(vector)
    widest = canonical(np.dtype(np.float64))
    checks = _vector_checks(segments, vector.dtype, restore, asked, is_traced, widest)
    if not checks or 0 in vector.shape:
        return vector

    def on_device(dtype: DType = vector.dtype) -> Checks:  # a program must not hold the tracer
        return {i: check for i, check in checks.items() if check.needs_values(dtype)}

    def verify(values: Array) -> None:
        due = checks if placement.is_on_host(values) else on_device()
        found = _find_in_vector(segments, values, due) if due else {}
        raise_faults([_unravel_fault(path_of(i), found[i], restore, checks[i]) for i in found])

    def is_suspect(values: jax.Array) -> jax.Array | bool:
        whole = traced.gathered(values, values.ndim - 1)
        parts = collections.defaultdict(list)
        for check, run in itertools.groupby(range(len(segments.cuts)), on_device().get):
            if check is not None:
                cuts = [segments.cuts[index] for index in run]
                parts[check].append(lax.slice_in_dim(whole, cuts[0].start, cuts[-1].stop, axis=-1))
        return _any([check.may_refuse(traced.concatenate(parts[check])) for check in parts])

    if is_traced:
        return guard([vector], is_suspect, verify)[0]
    verify(vector)
    return vector


@cached_on_segments
def _vector_checks(
    segments: SegmentTable, dtype: DType, restore: bool, asked: bool, is_traced: bool, widest: DType
) -> Checks:
    """For each leaf that might not hold its values. `widest` is only a part of the cache's key."""
    checks = {}
    for index, leaf in enumerate(segments.held):
        target = leaf.dtype if restore else dtype
        target = canonical(target) if is_traced or leaf.kind == "jax" else target
        if segments.counts[index] and not is_exact_cast(dtype, target):
            checks[index] = CastCheck(target, asked=asked, astype=asked)
    return checks


def _unravel_fault(path: Path, loss: Loss, restore: bool, check: CastCheck) -> Fault:
    is_float = is_inexact(loss.target)
    remedy = "Widen the leaf" if is_float else "Leave it out with where=tk.is_inexact_array"
    can_be_asked = loss.kind not in ("overflow", "imaginary") and loss.value == loss.value
    if not restore:
        remedy = "Cast the vector to a dtype that JAX has, or turn on jax_enable_x64."
    elif can_be_asked and not check.asked:
        remedy += ", keep the vector's dtype with cast=False, or accept the cast with cast=True."
    else:
        remedy += ", or keep the vector's dtype with cast=False. cast=True accepts only rounding."
    if is_float and loss.kind != "imaginary":
        return loss.fault(path, remedy, asked=check.asked)
    return Fault(path, f"this leaf is {loss.target}, which can't hold {loss.value}.", remedy)


def _find_in_vector(segments: SegmentTable, vector: Array, checks: Checks) -> dict[int, Loss]:
    if isinstance(vector, jax.Array) and not placement.is_on_host(vector):
        return _find(dict(zip(checks, device.raw_parts(segments, vector, list(checks)))), checks)
    values = np.asarray(vector)
    # Floats usually fit, and then one look at the whole vector is the quickest way to know.
    check, *others = set(checks.values())
    is_most = values.size < _FEW or 2 * len(checks) >= len(segments.types)
    is_worth_it = is_most and not others and is_inexact(check.dtype)
    if is_worth_it and not any(find_losses([values], [check])):
        return {}
    return _find({index: values[..., segments.cuts[index]] for index in checks}, checks)


def _find(arrays: dict[int, Array], checks: Checks) -> dict[int, Loss]:
    if all(map(placement.is_on_host, arrays.values())):
        # A check has a fixed cost, so small arrays are first checked all together.
        small, cleared = collections.defaultdict(list), set()
        for index, array in arrays.items():
            if math.prod(array.shape) < _FEW:
                small[array.dtype, checks[index]].append(index)
        for (dtype, check), indices in small.items():
            if not find_losses([end_to_end([arrays[i] for i in indices], dtype)], [check])[0]:
                cleared.update(indices)
        arrays = {i: np.asarray(array) for i, array in arrays.items() if i not in cleared}
    found = find_losses(list(arrays.values()), [checks[index] for index in arrays])
    return {index: loss for index, loss in zip(arrays, found) if loss is not None}


def _any(flags: Sequence[jax.Array | bool]) -> jax.Array | bool:
    return functools.reduce(operator.or_, flags, False)

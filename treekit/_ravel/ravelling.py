"""Leaves to a vector: check them against the plan, then pick who joins them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core import compat
from treekit._core.errors import Fault, raise_faults
from treekit._core.leaves import (
    dtype_kind,
    fit_number,
    is_array,
    is_python_number,
    native_dtype,
    show_array,
    show_leaf,
)
from treekit._core.nodes.matching import shape_fault, shared_leading_axes
from treekit._core.paths import show_path, show_value
from treekit._ravel import device, host, placement, strategy, traced
from treekit._ravel.exactness import changed_by_ravel, is_exact_cast
from treekit._ravel.joining import joiner
from treekit._ravel.packing import Packing, PathOf
from treekit._ravel.specs import LeafSpec, canonical

_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
_WAYS_OUT = (
    "Leave it out with where=tk.is_inexact_array, keep every bit with ravel_bytes(tree), "
    "or accept the rounding with dtype=jnp.{}."
)


def ravel(
    packing: Packing,
    leaves: Sequence[Any],
    path_of: PathOf,
    checked: bool,
    warn: Callable[[str], None],
) -> Any:
    """`checked` refuses values that promotion would change; `warn` hears of those it can't see."""
    packing.require_x64_if_wide(path_of)
    if (vector := joiner(packing)(leaves)) is not None:
        return vector
    examples = dict(zip(map(type, leaves), leaves)).values()
    planned = (
        all(map(_is_plain_array, examples))
        and list(map(_shape, leaves)) == packing.shapes
        and list(map(_dtype, leaves)) == packing.leaf_dtypes
    )
    leading: tuple[int, ...] = ()
    if not planned:
        leaves, leading = _conform(packing, leaves, path_of)
        examples = dict(zip(map(type, leaves), leaves)).values()
    if any(map(compat.is_tracer, examples)):
        if checked:
            _check_promotion(leaves, canonical(packing.dtype), path_of, False, warn)
        leaves = [_for_device(leaf, leading, packing) for leaf in leaves]
        return traced.ravel_function(packing, leading)(*leaves)

    try:
        sharding = _vector_sharding(packing, leaves, leading, examples)
        on_host = packing.is_numpy or strategy.host_serves(sharding)
        if checked and not (planned and packing.is_uniform):
            _check_promotion(leaves, packing.dtype, path_of, on_host, warn)
        if not on_host:
            if not all(isinstance(leaf, jax.Array) for leaf in examples):
                leaves = [_for_device(leaf, leading, packing) for leaf in leaves]
            return device.ravel(packing, leaves, leading, sharding)
        vector = host.ravel(packing, leaves, leading, planned)
        return vector if packing.is_numpy else jax.device_put(vector, sharding)
    except (RuntimeError, ValueError):
        raise_faults(
            [
                Fault(path_of(i), "this array was donated or deleted.", "Ravel it before that.")
                for i, leaf in enumerate(leaves)
                if isinstance(leaf, jax.Array) and leaf.is_deleted()
            ]
        )
        raise


def _is_plain_array(leaf: Any) -> bool:
    return is_array(leaf) and not isinstance(leaf, np.ma.MaskedArray)


def _for_device(leaf: Any, leading: tuple[int, ...], packing: Packing) -> Any:
    """NumPy leaves are cast on the host, where they still have all 64 bits. JAX gets a copy."""
    return leaf if isinstance(leaf, jax.Array) else host.encode(leaf, leading, packing).copy()


def _vector_sharding(
    packing: Packing, leaves: Sequence[Any], leading: tuple[int, ...], examples: Any
) -> Any:
    if packing.is_numpy:
        return None
    planned = packing.vector_sharding(leading) if packing.shardings else None
    if placement.is_spread(planned) and not placement.is_abstract(planned):
        return planned
    if not all(isinstance(leaf, jax.Array) for leaf in examples):
        leaves = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    shardings = dict.fromkeys(leaf.sharding for leaf in filter(compat.is_committed, leaves))
    if shardings:
        return placement.vector_sharding(shardings, leading, packing.size)
    return None if placement.is_abstract(planned) else planned


def _conform(
    packing: Packing, leaves: Sequence[Any], path_of: PathOf
) -> tuple[list[Any], tuple[int, ...]]:
    """The leaves as arrays that fit their specs, and the leading axes that they share."""
    faults = []
    arrays = []
    # A tree from `unravel(cast=False)` has the vector's dtype throughout.
    is_uncast = not (packing.as_bytes or packing.is_uniform) and all(
        is_array(leaf) and leaf.dtype == packing.dtype for leaf in leaves
    )
    for index, (leaf, spec) in enumerate(zip(leaves, packing.specs)):
        spec = spec._replace(dtype=packing.dtype) if is_uncast else spec
        array = _as_array(leaf, spec, packing)
        if isinstance(array, Fault):
            faults.append(array._replace(path=path_of(index)))
            array = None
        arrays.append(array)
    leading, misfits = shared_leading_axes(arrays, packing.shapes)
    faults += [
        shape_fault(
            path_of(index), arrays[index].shape, packing.shapes[index], leading, "the layout"
        )
        for index in misfits
    ]
    raise_faults(faults)
    return arrays, leading


def _as_array(leaf: Any, spec: LeafSpec, packing: Packing) -> Any:
    """`leaf` as an array of a dtype that the layout gives back unchanged; or a fault."""
    if isinstance(leaf, np.generic) and spec.weak:
        leaf = leaf.item()
    if is_python_number(leaf):
        array = fit_number(leaf, spec.dtype)
        if array is not None:
            return array
        remedy = "Make it a NumPy array of a dtype that can, or leave it out with where=."
        return Fault(None, f"{spec.dtype} can't hold {show_value(leaf)}.", remedy)
    if isinstance(leaf, np.ma.MaskedArray):
        return Fault(None, "this array's mask would be lost.", "Make the mask a leaf of its own.")
    if not is_array(leaf):
        if type(leaf) is jax.ShapeDtypeStruct or not hasattr(leaf, "__array__"):
            expected = show_array(spec.shape, spec.dtype)
            cause = f"this is a {type(leaf).__name__}, but the layout has {expected}."
            return Fault(None, cause, "Pass an array, or register the class with JAX.")
        return _as_array(np.asarray(leaf), spec, packing)
    dtype = leaf.dtype
    if dtype == spec.dtype:
        return leaf
    if native_dtype(dtype) == spec.dtype:
        return leaf.astype(spec.dtype)
    if not packing.as_bytes:
        if dtype == jax.dtypes.float0:  # the gradient of an integer
            return np.zeros(leaf.shape, spec.dtype)
        # A traced unravel gives JAX's 32 bits for NumPy's 64.
        if isinstance(leaf, jax.Array) and dtype == canonical(spec.dtype):
            return leaf
    cause = f"this is {show_leaf(leaf)}, but the layout has {show_array(spec.shape, spec.dtype)}."
    return Fault(None, cause, "Cast it, or make a layout for this tree with ravel(tree).")


def _check_promotion(
    leaves: Sequence[Any], dtype: Any, path_of: PathOf, on_host: bool, warn: Callable[[str], None]
) -> None:
    risky = {source for source in set(map(_dtype, leaves)) if not is_exact_cast(source, dtype)}
    if not risky:
        return
    suspects = {i: leaf for i, leaf in enumerate(leaves) if leaf.dtype in risky and leaf.size}
    unseen = [index for index, leaf in suspects.items() if compat.is_tracer(leaf)]
    if unseen:
        first = f"{show_path(path_of(unseen[0]))} ({leaves[unseen[0]].dtype})"
        more = f" and {len(unseen) - 1} more" if len(unseen) > 1 else ""
        warn(
            f"Promotion to {dtype} may change the values of {first}{more}, and under a trace "
            f"they can't be checked. {_WAYS_OUT.format(dtype)}"
        )
    for index in unseen:
        del suspects[index]
    if not on_host:
        there = [index for index, leaf in suspects.items() if isinstance(leaf, jax.Array)]
        flags = device.any_changed(
            changed_by_ravel, [leaves[i] for i in there], [dtype] * len(there)
        )
        for index, flag in zip(there, flags):
            suspects[index] = device.fetch(leaves[index]) if flag else None
    faults = []
    for index, leaf in suspects.items():
        if leaf is not None:
            values = np.asarray(leaf).reshape(-1)
            changed = changed_by_ravel(np, values, dtype)
            if changed.any():
                value = values[changed.argmax()]
                cause = f"the {values.dtype} value {value} does not survive promotion to {dtype}."
                faults.append(Fault(path_of(index), cause, _remedy(values.dtype, dtype)))
    raise_faults(faults)


def _remedy(source: Any, dtype: Any) -> str:
    ways_out = _WAYS_OUT.format(dtype)
    is_integer = dtype_kind(source) == "integer" and dtype_kind(dtype) != "integer"
    return ways_out if is_integer else ways_out.replace("=tk.is_inexact_array", "=")

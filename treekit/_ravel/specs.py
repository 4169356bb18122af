"""What a layout remembers of each leaf, and the dtype that the leaves promote to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat
from treekit._core.leaves import (
    dtype_kind,
    is_python_number,
    is_shaped,
    native_dtype,
    number_dtype,
)

Home = Literal["jax", "numpy", "numpy scalar", "python"]


class LeafSpec(NamedTuple):
    """`sharding` is None for an array that JAX is free to move."""

    home: Home
    shape: tuple[int, ...]
    dtype: Any
    weak: bool
    sharding: Any


Signature = tuple[Any, ...]
"""A `LeafSpec`'s fields in a plain tuple, which is several times quicker to make."""


def signatures(leaves: Iterable[Any]) -> list[Signature | None]:
    """A signature for each leaf that holds numbers or PRNG keys, and None for the others."""
    readers: dict[type, Callable[[Any], Signature | None]] = {}
    found = []
    for leaf in leaves:
        reader = readers.get(type(leaf)) or readers.setdefault(type(leaf), _reader(leaf))
        found.append(reader(leaf))
    return found


def _reader(leaf: Any) -> Callable[[Any], Signature | None]:
    if compat.is_tracer(leaf):
        return _read_tracer
    if isinstance(leaf, jax.Array):
        return _read_key if dtype_kind(leaf.dtype) == "key" else _read_jax
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _read_struct
    return _read_number if is_python_number(leaf) else _read_numpy


def _read_jax(leaf: Any) -> Signature:
    sharding = leaf.sharding if compat.is_committed(leaf) else None
    return "jax", leaf.shape, leaf.dtype, leaf.weak_type, sharding


def _read_key(leaf: Any) -> Signature:
    return (
        "jax",
        leaf.shape,
        leaf.dtype,
        False,
        leaf.sharding if compat.is_committed(leaf) else None,
    )


def _read_tracer(leaf: Any) -> Signature:
    return "jax", leaf.shape, leaf.dtype, leaf.aval.weak_type, compat.explicit_sharding(leaf)


def _read_struct(leaf: Any) -> Signature | None:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    if dtype_kind(dtype) == "other":
        return None
    return "jax", leaf.shape, dtype, leaf.weak_type, leaf.sharding


def _read_number(leaf: Any) -> Signature:
    return "python", (), number_dtype(leaf, wide=True), not isinstance(leaf, bool), None


def _read_numpy(leaf: Any) -> Signature | None:
    if not is_shaped(leaf) or dtype_kind(leaf.dtype) == "other":
        return None
    home = "numpy scalar" if isinstance(leaf, np.generic) else "numpy"
    return home, tuple(leaf.shape), native_dtype(leaf.dtype), False, None


def settle(spec: LeafSpec, in_numpy_tree: bool) -> LeafSpec:
    """Give a Python number the home and the dtype in which it comes back."""
    if spec.home != "python":
        return spec
    if in_numpy_tree:
        return spec._replace(home="numpy", weak=False)
    return spec._replace(home="jax", dtype=canonical(spec.dtype))


def canonical(dtype: Any) -> Any:
    """`dtype` as JAX holds it: 32 bits at most, unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def promote(dtypes: Iterable[Any], in_numpy_tree: bool) -> np.dtype[Any] | None:
    """The vector's dtype, or None if there is no common one, as for float8 and float32."""
    distinct = set(dtypes) if in_numpy_tree else set(map(canonical, dtypes))
    if len(distinct) <= 1:
        return distinct.pop() if distinct else np.dtype(np.float32)
    if in_numpy_tree and all(dtype.type.__module__ == "numpy" for dtype in distinct):
        return np.result_type(*distinct)
    try:
        # Strict promotion guards against casts that lose values, and here those are checked.
        with jax.numpy_dtype_promotion("standard"):
            if in_numpy_tree:
                return np.dtype(functools.reduce(jnp.promote_types, sorted(distinct, key=str)))
            return np.dtype(jnp.result_type(*distinct))
    except ValueError:
        return None

"""From the leaves' types and `ravel`'s options to the vector's dtype and `Segments`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from treekit._core.dtypes import (
    DType,
    canonical,
    dtype_kind,
    is_extension,
    jax_can_hold,
    native_dtype,
)
from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import LeafType, show_array
from treekit._core.paths import show_value
from treekit._ravel.segments import Encoding, PathOf, Segments, as_held, is_paired

JAX_KINDS = frozenset({"jax", "tracer", "struct"})


class Options(NamedTuple):
    dtype: DTypeLike | None
    batch_dims: int
    pad_to: int
    encoding: Encoding


def segments_for(
    types: Sequence[LeafType], options: Options, is_numpy: bool, path_of: PathOf
) -> Segments:
    dtype = None if options.dtype is None else requested_dtype(options.dtype, is_numpy)
    if dtype is not None and is_paired(dtype, options.encoding):
        cause = f"real=True asks for a real vector, but dtype is {dtype}."
        raise tree_error(None, cause, "Pass a float dtype, or leave one of the two out.")
    batch_dims = _count("batch_dims", options.batch_dims, least=0)
    pad_to = _count("pad_to", options.pad_to, least=1)
    widest = canonical(np.dtype(np.float64))
    found = _recent(tuple(types), dtype, batch_dims, pad_to, options.encoding, is_numpy, widest)
    if isinstance(found, dict):
        raise_faults([fault._replace(path=path_of(index)) for index, fault in found.items()])
    assert isinstance(found, Segments)
    return found


def _count(name: str, value: SupportsIndex, least: int) -> int:
    try:
        if (count := operator.index(value)) >= least:
            return count
    except TypeError:
        pass
    raise tree_error(None, f"{name} is {show_value(value)}.", f"Pass an integer ≥ {least}.")


def requested_dtype(requested: DTypeLike, is_numpy: bool) -> DType:
    try:
        dtype = native_dtype(np.dtype(requested))
    except TypeError:
        dtype = np.dtype(object)
    if dtype_kind(dtype) == "other" or not (is_numpy or jax_can_hold(dtype)):
        cause = f"dtype={show_value(requested)} is not a dtype of numbers that the vector can have."
        raise tree_error(None, cause, "Pass one such as jnp.float32.")
    if is_numpy or canonical(dtype) == dtype:
        return dtype
    if any(requested is python_type for python_type in (int, float, complex)):
        return canonical(dtype)
    raise tree_error(
        None,
        f"a JAX vector can't be {dtype}, since x64 is off.",
        "Turn on jax_enable_x64, or ravel jax.device_get(tree), which gives a NumPy vector.",
    )


@functools.lru_cache(maxsize=128)
def _recent(
    found: tuple[LeafType, ...],
    dtype: DType | None,
    batch_dims: int,
    pad_to: int,
    encoding: Encoding,
    is_numpy: bool,
    widest: DType,  # only a part of the key: x64 changes what `canonical` gives
) -> Segments | dict[int, Fault]:
    """The segments, or faults by index. The cache serves a loop that drops each layout it makes."""
    returned = {leaf: _as_returned(leaf, is_numpy) for leaf in set(found)}
    types = [returned[leaf] for leaf in found]
    dtypes = {leaf.dtype for leaf in returned.values()}
    faults = _batch_faults(types, batch_dims) if batch_dims else {}
    if encoding == "bytes":
        dtype = np.dtype(np.uint8)
    elif keys := {dtype for dtype in dtypes if dtype_kind(dtype) == "key"}:
        remedy = "Leave it out with where=tk.is_inexact_array, or keep it with ravel_bytes(tree)."
        fault = Fault(None, "a typed PRNG key is not a number.", remedy)
        faults |= {index: fault for index, leaf in enumerate(types) if leaf.dtype in keys}
    elif not any(is_paired(dtype, encoding) for dtype in dtypes):
        encoding = "numbers"
    if faults:
        return faults
    if dtype is None:
        dtype = _promote({as_held(leaf, encoding).dtype for leaf in returned.values()}, is_numpy)
    if dtype is None:
        return _promotion_fault([as_held(leaf, encoding).dtype for leaf in types], is_numpy)
    if batch_dims:
        types = [leaf._replace(shape=leaf.shape[batch_dims:]) for leaf in types]
    return Segments.of(tuple(types), dtype, pad_to, encoding, is_numpy, batch_dims)


def _as_returned(leaf: LeafType, in_numpy_tree: bool) -> LeafType:
    """The type that `unravel` gives a leaf."""
    if leaf.kind in JAX_KINDS or (leaf.kind == "number" and not in_numpy_tree):
        dtype = leaf.dtype if leaf.kind == "jax" else canonical(leaf.dtype)
        return leaf._replace(kind="jax", dtype=dtype)
    return leaf if leaf.kind == "numpy scalar" else LeafType("numpy", leaf.shape, leaf.dtype)


def _promote(dtypes: Iterable[DType], in_numpy_tree: bool) -> DType | None:
    """The vector's dtype, or None if there is no common one, as for float8 and float32."""
    distinct = set(dtypes)
    if in_numpy_tree and len(distinct) == 1:
        return distinct.pop()
    if not distinct or not all(map(jax_can_hold, distinct)):
        return None if distinct else np.dtype(np.float32)
    if in_numpy_tree and not any(map(is_extension, distinct)):
        return np.result_type(*distinct)
    try:
        # Strict promotion guards against casts that lose values, and here those are checked.
        with jax.numpy_dtype_promotion("standard"):
            if in_numpy_tree:
                return np.dtype(functools.reduce(jnp.promote_types, sorted(distinct, key=str)))
            return np.dtype(jnp.result_type(*map(canonical, distinct)))
    except ValueError:
        return None


def _batch_faults(types: Sequence[LeafType], batch_dims: int) -> dict[int, Fault]:
    leading = next((t.shape[:batch_dims] for t in types if len(t.shape) >= batch_dims), None)
    wanted = f"{batch_dims} leading axes" if leading is None else f"the leading axes {leading}"
    remedy = "Give every leaf the batch's axes, or leave this one out with where=."
    return {
        index: Fault(None, f"{show_array(leaf.shape, leaf.dtype)} lacks {wanted}.", remedy)
        for index, leaf in enumerate(types)
        if leaf.shape[:batch_dims] != leading
    }


def _promotion_fault(dtypes: list[DType], is_numpy: bool) -> dict[int, Fault]:
    """Names the first leaf that has no common dtype with those before it."""
    distinct = list(dict.fromkeys(dtypes))
    last = next(i for i in range(len(distinct)) if _promote(distinct[: i + 1], is_numpy) is None)
    earlier = ", ".join(map(str, distinct[:last])) or "its own arrays"
    cause = f"JAX has no common dtype for {distinct[last]} and {earlier}."
    remedy = "Choose one with dtype=, leave it out with where=, or use ravel_bytes(tree)."
    return {dtypes.index(distinct[last]): Fault(None, cause, remedy)}

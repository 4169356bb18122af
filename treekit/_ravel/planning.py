"""From a tree and `ravel`'s options to a `Packing`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit._core.leaves import dtype_kind, native_dtype, show_array
from treekit._core.paths import show_value
from treekit._ravel.packing import Packing, PathOf
from treekit._ravel.specs import LeafSpec, Signature, canonical, promote, settle


class _UnplannableError(Exception):
    """Faults by the leaf's index, since the cache of packings must not know paths."""

    def __init__(self, faults: dict[int, Fault]) -> None:
        self.faults = faults


def plan_packing(
    signatures: Sequence[Signature],
    path_of: PathOf,
    *,
    dtype: Any,
    batch_dims: int,
    pad_to: int,
    as_bytes: bool,
    is_numpy: bool,
) -> Packing:
    options = (
        None if dtype is None else _requested_dtype(dtype, is_numpy),
        _count("batch_dims", batch_dims, least=0),
        _count("pad_to", pad_to, least=1),
        as_bytes,
        is_numpy,
    )
    try:
        return _packing(tuple(signatures), *options, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    except _UnplannableError as error:
        faults = [fault._replace(path=path_of(index)) for index, fault in error.faults.items()]
    raise_faults(faults)
    raise AssertionError


def _count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise tree_error(None, f"{name} is {show_value(value)}.", f"Pass an integer ≥ {least}.")
    return operator.index(value)


def _requested_dtype(requested: Any, is_numpy: bool) -> Any:
    try:
        dtype: np.dtype[Any] = native_dtype(np.dtype(requested))
    except TypeError:
        dtype = np.dtype(object)
    if dtype_kind(dtype) == "other":
        cause = f"dtype={show_value(requested)} is not a dtype of numbers."
        raise tree_error(None, cause, "Pass one such as jnp.float32.")
    if is_numpy or canonical(dtype) == dtype:
        return dtype
    if any(requested is python_type for python_type in (int, float, complex)):
        return np.dtype(canonical(dtype))
    raise tree_error(
        None,
        f"a JAX vector can't be {dtype}, since x64 is off.",
        "Turn on jax_enable_x64, or ravel jax.device_get(tree), which gives a NumPy vector.",
    )


@functools.lru_cache(maxsize=64)
def _packing(
    signatures: tuple[Signature, ...],
    dtype: np.dtype[Any] | None,
    batch_dims: int,
    pad_to: int,
    as_bytes: bool,
    is_numpy: bool,
    x64: bool,  # only a part of the key: it changes what `canonical` gives
) -> Packing:
    settled = {raw: settle(LeafSpec(*raw), is_numpy) for raw in set(signatures)}
    specs = [settled[raw] for raw in signatures]
    faults = _batch_faults(specs, batch_dims) if batch_dims else {}
    if as_bytes:
        dtype = np.dtype(np.uint8)
    else:
        faults |= {
            index: Fault(
                None,
                "a typed PRNG key is not a number.",
                "Leave it out with where=tk.is_inexact_array, or keep it with ravel_bytes(tree).",
            )
            for index, spec in enumerate(specs)
            if dtype_kind(spec.dtype) == "key"
        }
    if not faults and dtype is None:
        dtype = promote({spec.dtype for spec in specs}, is_numpy)
        faults = {} if dtype is not None else _promotion_fault(specs, is_numpy)
    if faults:
        raise _UnplannableError(faults)
    assert dtype is not None
    if batch_dims:
        specs = [spec._replace(shape=spec.shape[batch_dims:]) for spec in specs]
    return Packing(tuple(specs), dtype, pad_to, as_bytes, is_numpy, batch_dims)


def _batch_faults(specs: Sequence[LeafSpec], batch_dims: int) -> dict[int, Fault]:
    leading = next((s.shape[:batch_dims] for s in specs if len(s.shape) >= batch_dims), None)
    wanted = f"{batch_dims} leading axes" if leading is None else f"the leading axes {leading}"
    return {
        index: Fault(
            None,
            f"{show_array(spec.shape, spec.dtype)} lacks {wanted}.",
            "Give every leaf the batch's axes, or leave this one out with where=.",
        )
        for index, spec in enumerate(specs)
        if spec.shape[:batch_dims] != leading
    }


def _promotion_fault(specs: Sequence[LeafSpec], is_numpy: bool) -> dict[int, Fault]:
    """Names the first leaf that has no common dtype with those before it."""
    earlier: list[Any] = []
    for spec in specs:
        if spec.dtype not in earlier:
            if promote([*earlier, spec.dtype], is_numpy) is None:
                break
            earlier.append(spec.dtype)
    cause = f"JAX has no common dtype for {spec.dtype} and {', '.join(map(str, earlier))}."
    remedy = "Choose one with dtype=, leave it out with where=, or use ravel_bytes(tree)."
    return {specs.index(spec): Fault(None, cause, remedy)}

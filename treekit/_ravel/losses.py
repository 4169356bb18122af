"""What the casts into and out of the vector lose, and what the caller is told of it."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from treekit._core import compat
from treekit._core.casts import Loss, find_loss, find_losses, is_exact_cast
from treekit._core.dtypes import Array, DType, canonical, dtype_kind, is_inexact, value_range
from treekit._core.errors import Fault, LossNotice, raise_faults
from treekit._core.leaves import LeafType
from treekit._ravel import device, host, warmup
from treekit._ravel.segments import PathOf, Segments, as_held, is_paired, kept

_FEW = 4096  # elements, which cost less to check than the call does


def check_leaves(
    segments: Segments,
    leaves: Sequence[Array],
    path_of: PathOf,
    dtype: DType,
    on_host: bool,
    warn_once: Callable[[Fault], None] | None,
) -> None:
    """Check the casts to the vector's `dtype`.

    With `warn_once`, promotion chose the dtype, so no value may change, and it hears of those
    that a trace hides. Without, the caller chose it, so floats may round and worse is a warning.
    """
    is_promoted, encoding = warn_once is not None, segments.encoding
    risky = {
        source
        for source in {leaf.dtype for leaf in leaves}
        if not is_exact_cast(as_held(LeafType("jax", (), source), encoding).dtype, dtype)
    }
    suspects = {
        index: _pairs(leaf, on_host) if is_paired(leaf.dtype, encoding) else leaf
        for index, leaf in enumerate(leaves if risky else ())
        if leaf.dtype in risky and 0 not in leaf.shape
    }
    unseen = [index for index, leaf in suspects.items() if compat.is_tracer(leaf)]
    faults: list[Fault] = []
    if unseen and warn_once is not None:
        source = leaves[unseen[0]].dtype
        more = f" and of {len(unseen) - 1} more leaves" if len(unseen) > 1 else ""
        cause = (
            f"Promotion to {dtype} may change the values of {path_of(unseen[0])} ({source})"
            f"{more}, and under a trace they can't be checked."
        )
        warn_once(LossNotice(None, cause, _ways_out(source, dtype)))
    for index in unseen:
        if dtype_kind(suspects.pop(index).dtype) == "complex" != dtype_kind(dtype):
            cause = f"a cast to {dtype} drops the imaginary part."
            faults.append(LossNotice(path_of(index), cause, "Keep both parts with real=True."))
    found = _find(suspects, dict.fromkeys(suspects, dtype), on_host, exact=is_promoted)
    for index, loss in found.items():
        source = suspects[index].dtype
        if is_promoted:
            cause = f"the {loss.source} value {loss.value} does not survive promotion to {dtype}."
            faults.append(Fault(path_of(index), cause, _ways_out(source, dtype)))
        # Rounding an integer is what the error above offers `dtype=` for.
        elif is_inexact(source) or not is_inexact(dtype) or loss.kind == "overflow":
            remedy = "Pass a dtype that holds it, or leave the leaf out with where=."
            remedy = "Keep both parts with real=True." if loss.kind == "imaginary" else remedy
            faults.append(loss.notice(path_of(index), remedy))
    raise_faults(faults)


def _pairs(leaf: Array, on_host: bool) -> Array:
    leaf = np.asarray(leaf) if on_host else leaf
    stack = jax.numpy.stack if isinstance(leaf, jax.Array) else np.stack
    return stack([leaf.real, leaf.imag])


def _ways_out(source: DType, dtype: DType) -> str:
    where = "tk.is_inexact_array" if is_inexact(dtype) and not is_inexact(source) else ""
    return (
        f"Leave it out with where={where}, keep every bit with ravel_bytes(tree), "
        f"or accept the rounding with dtype=jnp.{dtype}."
    )


def check_vector(segments: Segments, vector: Array, restore: bool, path_of: PathOf) -> None:
    """Check the casts from a concrete vector to its leaves. A float that suffers is a warning."""
    dtype = vector.dtype
    targets = _risky_targets(segments, dtype, dtype if restore else canonical(dtype), restore)
    if not targets:
        return
    on_host = isinstance(vector, np.ndarray) or warmup.host_serves(vector.sharding)
    indices = [i for i in targets if on_host or _is_worth_a_wait(dtype, targets[i])]
    parts: Sequence[Array] = ()
    if isinstance(vector, np.ndarray) or on_host:
        values = np.asarray(vector)
        # Floats usually fit, and then one look at the whole vector is the quickest way to know.
        target, *others = set(targets.values())
        is_most = values.size < _FEW or 2 * len(indices) >= len(segments.types)
        if is_most and not others and is_inexact(target) and find_loss(values, target) is None:
            return
        parts = [values[..., segments.cuts[index]] for index in indices]
    elif indices:
        parts = device.raw_parts(segments, vector, indices)
    faults: list[Fault] = []
    for index, loss in _find(dict(zip(indices, parts)), targets, on_host).items():
        remedy = (
            "Leave it out with where=tk.is_inexact_array, keep the vector's dtype with "
            "cast=False, or accept the cast with cast=True."
            if restore
            else "Cast the vector to a dtype that JAX has, or turn on jax_enable_x64."
        )
        is_made_real = dtype_kind(dtype) == "complex" != dtype_kind(loss.target)
        if is_inexact(loss.target) and (loss.is_rounding or not is_made_real):
            remedy = remedy.replace("Leave it out with where=tk.is_inexact_array", "Widen the leaf")
            faults.append(loss.notice(path_of(index), remedy))
        else:
            cause = f"this leaf is {loss.target}, which can't hold {loss.value}."
            faults.append(Fault(path_of(index), cause, remedy))
    raise_faults(faults)


@kept
def _risky_targets(
    segments: Segments, dtype: DType, jax_dtype: DType, restore: bool
) -> dict[int, DType]:
    """The dtype of each leaf that might not hold its values. JAX holds `dtype` as `jax_dtype`."""
    targets = [
        leaf.dtype if restore else jax_dtype if leaf.kind == "jax" else dtype
        for leaf in segments.held
    ]
    return {
        index: target
        for index, target in enumerate(targets)
        if segments.counts[index] and not is_exact_cast(dtype, target)
    }


def _is_worth_a_wait(source: DType, target: DType) -> bool:
    """bfloat16 has float32's range, and training in both must not stall an accelerator."""
    is_float = dtype_kind(source) == dtype_kind(target) == "float"
    return not is_float or value_range(target)[1] < value_range(source)[1] / 2


def _find(
    arrays: dict[int, Array], targets: dict[int, DType], on_host: bool, exact: bool = False
) -> dict[int, Loss]:
    if on_host:
        # A check has a fixed cost, so small arrays are first checked all together.
        small, cleared = collections.defaultdict(list), set()
        for index, array in arrays.items():
            if math.prod(array.shape) < _FEW:
                small[array.dtype, targets[index]].append(index)
        for (_, target), indices in small.items():
            together = host.end_to_end([arrays[index] for index in indices])
            if find_loss(together, target, exact=exact) is None:
                cleared.update(indices)
        arrays = {i: np.asarray(array) for i, array in arrays.items() if i not in cleared}
    if not arrays:
        return {}
    dtypes = [targets[index] for index in arrays]
    found = find_losses(list(arrays.values()), dtypes, exact=exact, fetch=device.fetch)
    return {index: loss for index, loss in zip(arrays, found) if loss is not None}

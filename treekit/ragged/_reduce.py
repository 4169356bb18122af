"""Reductions, softmax and cumsum, over NumPy's axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import Array, DType, PyTree, float_format, value_range
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _offsets, _segments
from treekit.ragged._host import MAX_ELEMENTS, Padding, on_host
from treekit.ragged._known import jit
from treekit.ragged._offsets import Packed
from treekit.ragged._segments import Segments, accumulator
from treekit.ragged._values import fill_value, where

Axis = int | tuple[int, ...] | None
Extreme = Literal["max", "min"]
_ALONG_ONE_AXIS = "cumsum", "argmax", "argmin"


class _Axes(NamedTuple):
    """The axes from `first` to the last ragged one, if any, and the `dense` axes of the values."""

    first: int | None
    dense: tuple[int, ...]


class _Groups(NamedTuple):
    """The sets of values that are each reduced to one. Results keep the reduced dense axes.

    Without `segments`, every element is a row of its own.
    """

    segments: Segments | None
    dense: tuple[int, ...]
    of_tangents: bool = False

    def sum(self, values: jax.Array) -> jax.Array:
        values = values.sum(self.dense, keepdims=True)
        if self.segments is None:
            return values
        return self.segments.scatter(values) if self.of_tangents else self.segments.sum(values)

    def extreme(self, name: Extreme, values: jax.Array, identity: ArrayLike) -> jax.Array:
        values = jax.lax.stop_gradient(values)
        if self.dense:
            values = getattr(jnp, name)(values, self.dense, keepdims=True, initial=identity)
        return values if self.segments is None else self.segments.extreme(name, values, identity)

    def spread(self, results: jax.Array) -> jax.Array:
        if self.segments is None:
            return results
        return (self.segments.unscatter if self.of_tangents else self.segments.spread)(results)

    def mean(self, values: jax.Array) -> jax.Array:
        count = math.prod(values.shape[axis] for axis in self.dense)
        if self.segments is None:
            return self.sum(values) / max(count, 1)
        lengths = jnp.diff(self.segments.offsets).reshape(-1, *[1] * (values.ndim - 1))
        return self.sum(values) / (jnp.maximum(lengths, 1).astype(values.dtype) * max(count, 1))

    def var(self, values: jax.Array) -> jax.Array:
        centred = values - self.spread(self.mean(values))
        # The mean was rounded, which matters where it is far larger than the deviations.
        centred = centred - self.spread(jax.lax.stop_gradient(self.mean(centred)))
        return self.mean((centred * centred.conj()).real)

    def std(self, values: jax.Array) -> jax.Array:
        # The root has no derivative at 0, which is the variance of every row of one element.
        variance = self.var(values)
        return where(variance != 0, jnp.sqrt(where(variance != 0, variance, 1)))

    def logsumexp(self, values: jax.Array) -> jax.Array:
        peak = self.extreme("max", values.real, -jnp.inf).astype(values.dtype)
        peak = where(jnp.isfinite(peak), peak)
        total = self.sum(jnp.exp(values - self.spread(peak)))
        return where(total != 0, jnp.log(where(total != 0, total, 1)) + peak, -jnp.inf)


def reduce(
    name: str, packed: Packed, axis: Axis, keepdims: bool, initial: ArrayLike | None = None
) -> Packed:
    """The method `name` of a `Ragged`."""
    axes, values = _parse(packed, axis, name), packed.values
    if initial is not None:
        initial = fill_value(initial, values.dtype, (), "initial")
    elements = results = Padding.of(len(values), [values])
    end, offsets, kept = packed.used(), None, packed.depth
    if axes.first == 0:
        offsets, results, kept = end * np.arange(2, dtype=np.int32), Padding(1, 1), 0
    elif axes.first:
        offsets, kept = packed.spans(axes.first - 1), axes.first - 1
        results = Padding.of(len(offsets) - 1, [values])
        offsets = _offsets.with_rows(offsets, results.size)
    if name in ("softmax", "cumsum"):
        results, kept = elements, packed.depth
    added = packed.depth - kept if keepdims else None
    count = results.count if on_host(values) else None
    values = elements.extend(values)
    values = _run(name, axes, added, _segments.on_cpu(), values, offsets, end, initial, count)
    return Packed(packed.levels[:kept], results.cut(values))


def _parse(packed: Packed, axis: Axis, name: str) -> _Axes:
    ndim, depth = packed.ndim, packed.depth
    is_several = isinstance(axis, tuple | list) or (axis is None and name == "cumsum")
    if is_several and name in _ALONG_ONE_AXIS:
        remedy = "Give one axis." if name == "cumsum" else "Give one axis, or None."
        raise tree_error(None, f"{name} can't run along axis={axis}.", remedy)
    listed = range(ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    given = [operator.index(each) for each in listed]
    axes = sorted({each % ndim for each in given if -ndim <= each < ndim})
    if len(axes) != len(given):
        cause = f"axis={show_value(axis)} does not suit the shape {packed.shape}."
        raise tree_error(None, cause, f"Give axes from {-ndim} to {ndim - 1}, each at most once.")
    outer = [each for each in axes if each <= depth]
    if outer and outer != list(range(outer[0], depth + 1)):
        several = f" or axis={tuple(range(outer[0], depth + 1))}"
        together = "" if name in _ALONG_ONE_AXIS else several
        raise tree_error(
            None,
            f"{name} along axis={axis} of the shape {packed.shape} would line up rows of different "
            "lengths.",
            f"Use axis={depth}{together}, or line the rows up with to_padded().",
        )
    return _Axes(outer[0] if outer else None, tuple(each - depth for each in axes[len(outer) :]))


@jit(0, 1, 2, 3)
def _run(
    name: str,
    axes: _Axes,
    added: int | None,
    stepwise: bool,
    values: jax.Array,
    offsets: Array | None,
    end: Array,
    initial: ArrayLike | None,
    count: int | None,
) -> jax.Array:
    """With `keepdims`, a number of axes are `added` in place of ragged ones."""
    groups = _Groups(None if offsets is None else Segments.of(offsets, len(values)), axes.dense)
    in_use = _segments.indices(len(values)) < end
    if name == "softmax":
        return _softmax(groups, values, in_use)
    if name == "cumsum":
        return _cumsum(groups, values, in_use, stepwise)
    if name.startswith("arg"):
        result = _arg_extreme(name.removeprefix("arg"), groups, values, in_use)
    else:
        result = _reduce(name, groups, values, in_use, initial)
    if count is not None:  # Padding's rows are empty, and their -inf would trip `jax.debug_infs`.
        result = where(_segments.indices(len(result)) < count, result)
    if added is None:
        return result.squeeze((0, *axes.dense) if axes.first == 0 else axes.dense)
    return jnp.expand_dims(result, range(1, 1 + added))


def _result_dtype(function: Callable[[jax.Array], jax.Array], dtype: DType) -> DType:
    result: DType = jax.eval_shape(function, jax.ShapeDtypeStruct((1,), dtype)).dtype
    return result


def _reduce(
    name: str, groups: _Groups, values: jax.Array, in_use: jax.Array, initial: ArrayLike | None
) -> jax.Array:
    # Masking costs a pass over the values, and these along rows are safe without it.
    if groups.segments is None or name not in ("sum", "mean", "max", "min"):
        values = where(in_use, values)
    if name == "max" or name == "min":
        return _extreme(name, groups, values, initial)
    dtype = _result_dtype(jnp.sum if name == "sum" else jnp.mean, values.dtype)
    result: jax.Array = getattr(groups, name)(values.astype(accumulator(dtype)))
    if name == "logsumexp" and not float_format(dtype).has_infinity:
        result = jnp.maximum(result, value_range(dtype)[0])
    return result.astype(float_format(dtype).dtype if name in ("var", "std") else dtype)


def _extreme(name: Any, groups: _Groups, values: jax.Array, initial: ArrayLike | None) -> jax.Array:
    dtype = values.dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise tree_error(None, f"complex numbers have no {name}.", "Take abs(r) first.")
    limits = value_range(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        limits = (-jnp.inf, jnp.inf) if float_format(dtype).has_infinity else limits
        values = values.astype(accumulator(dtype))
    identity = np.array(limits[name == "min"], values.dtype)

    @jax.custom_jvp
    def extreme(values: jax.Array, segments: Segments | None) -> jax.Array:
        return _Groups(segments, groups.dense).extreme(name, values, identity)

    # Ties share the derivative, as in jnp.max.
    @extreme.defjvp
    def extreme_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        (values, segments), result = primals, extreme(*primals)
        sets = _Groups(segments, groups.dense)
        wins = values == sets.spread(result)
        winners = jnp.maximum(sets.sum(wins.astype(values.dtype)), 1)
        return result, sets._replace(of_tangents=True).sum(where(wins, tangents[0])) / winners

    if jnp.issubdtype(dtype, jnp.floating):
        result = extreme(values, groups.segments).astype(dtype)
    else:
        result = groups.extreme(name, values, identity)
    if initial is None:
        return result
    return jnp.maximum(result, initial) if name == "max" else jnp.minimum(result, initial)


def _arg_extreme(name: str, groups: _Groups, values: jax.Array, in_use: jax.Array) -> jax.Array:
    best = groups.spread(_extreme(name, groups, jax.lax.stop_gradient(values), None))
    # Each value's index within its group. As in jnp.argmax, the first NaN wins.
    position = jnp.zeros(values.shape, np.int32)
    if groups.segments is not None:
        position += groups.segments.positions.reshape(-1, *[1] * (values.ndim - 1))
    for axis in groups.dense:
        along = jax.lax.broadcasted_iota(np.int32, values.shape, axis)
        position = position * values.shape[axis] + along
    wins = where(in_use, (values == best) | (values != values))
    first = groups.extreme("min", jnp.where(wins, position, MAX_ELEMENTS), MAX_ELEMENTS)
    return jnp.where(first == MAX_ELEMENTS, -1, first).astype(jax.dtypes.canonicalize_dtype(int))


def _softmax(groups: _Groups, values: jax.Array, in_use: jax.Array) -> jax.Array:
    dtype = _result_dtype(jnp.mean, values.dtype)
    values = values.astype(accumulator(dtype))
    return _normalised_exp(groups.dense, values, groups.segments, in_use).astype(dtype)


# With a rule of its own it needs no masked copy of the values, and stores only its result.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalised_exp(
    dense: tuple[int, ...], values: jax.Array, segments: Segments | None, in_use: jax.Array
) -> jax.Array:
    groups = _Groups(segments, dense)
    weights = jnp.exp(values - groups.spread(groups.extreme("max", values, -jnp.inf)))
    total = groups.sum(weights)
    return where(in_use, weights * groups.spread(1 / where(total != 0, total, 1)))


@_normalised_exp.defjvp
def _normalised_exp_jvp(
    dense: tuple[int, ...], primals: PyTree, tangents: PyTree
) -> tuple[jax.Array, jax.Array]:
    _, segments, in_use = primals
    groups, result = _Groups(segments, dense, of_tangents=True), _normalised_exp(dense, *primals)
    change = where(in_use, tangents[0])
    return result, where(in_use, result * (change - groups.spread(groups.sum(result * change))))


def _cumsum(groups: _Groups, values: jax.Array, in_use: jax.Array, stepwise: bool) -> jax.Array:
    dtype = _result_dtype(jnp.cumsum, values.dtype)
    values = where(in_use, values).astype(accumulator(dtype))
    if groups.segments is None:
        return jnp.cumsum(values, groups.dense[0]).astype(dtype)
    return where(in_use, groups.segments.cumsum(values, stepwise)).astype(dtype)

"""Operators and functions that act on each element alone.

The spare capacity is masked on the way in as well as on the way out: a cotangent of zero times a
NaN is still a NaN.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat
from treekit._core.dtypes import Array, DType, PyTree, canonical, dtype_kind, is_inexact
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _dataflow, _offsets
from treekit.ragged._known import is_traced, jit
from treekit.ragged._packed import Packed, matched
from treekit.ragged._segments import Segments, accumulator, indices
from treekit.ragged._values import one_key, read, rounded, where

Number = bool | int | float | complex
Operator = Callable[..., jax.Array]
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_number(function: Operator, dtype: DType, number: complex) -> None:
    """Refuse a Python operand that JAX would wrap, or turn into an infinity."""
    if dtype_kind(dtype) == "key":
        return
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(canonical(dtype), 1.0 if function is jnp.true_divide else 0, number)
    may_round = isinstance(number, int) and dtype_kind(dtype) != "integer"
    rounded(read(float(number.real) if may_round else number), dtype)


def apply(operator: Operator, operands: Sequence[Packed | Number]) -> Packed:
    """`operator` on operands that broadcast together. At least one of them is ragged."""
    arrays = [operand for operand in operands if isinstance(operand, Packed)]
    result = max(arrays, key=lambda array: array.depth)
    for array in arrays:
        _check_broadcast(result, array)
    axes: list[int | None] = []
    values: list[jax.Array | Number] = []
    entries: jax.Array | Number
    for operand in operands:
        if isinstance(operand, Packed):
            result, axis, entries = _aligned(result, operand)
        else:
            axis, entries = None, operand
        axes.append(axis)
        values.append(entries)
    spans = [None if axis is None else result.spans(axis) for axis in axes]
    if operator is jnp.power and type(values[1]) is int:
        # A static exponent keeps the gradient of a negative base finite.
        return result._replace(values=_integer_power(values[0], result.in_use(), values[1]))
    return result._replace(values=_apply(operator, values, spans, result.in_use()))


def _check_broadcast(result: Packed, operand: Packed) -> None:
    shape = (1,) * (result.ndim - operand.ndim) + operand.shape
    rows, ragged = shape[0], shape[1 : result.depth + 1]
    if operand.ndim > result.ndim or (operand.depth and operand.ndim != result.ndim):
        remedy = "Line up their first axes, by adding axes at the end of one: r[..., None]."
    elif any(size not in (None, 1) for size in ragged):
        remedy = (
            "A dense axis must have size 1 where it meets a ragged one. Give a value for each row "
            "as x[:, None] or with keepdims=True, and one for each element as Ragged(x, r.offsets)."
        )
    elif (not operand.depth and rows not in (1, result.shape[0])) or any(
        1 not in sizes and sizes[0] != sizes[1]
        for sizes in zip(shape[result.depth + 1 :], result.values.shape[1:])
    ):
        remedy = "Make the sizes along each axis equal, or 1."
    else:
        return
    raise tree_error(
        None, f"the shapes {result.shape} and {operand.shape} do not broadcast.", remedy
    )


def _aligned(result: Packed, operand: Packed) -> tuple[Packed, int | None, jax.Array]:
    """The checked `result`, the axis to spread `operand` from if any, and its values."""
    values = operand.values
    if operand.depth:
        result, values = matched(result, operand)
    else:
        values = values.reshape((1,) * (result.ndim - values.ndim) + values.shape)
    missing = result.depth - operand.depth
    values = values.reshape(len(values), *values.shape[1 + missing :])
    shared = not operand.depth and len(values) == 1
    return result, operand.depth if missing and not shared else None, values


@jit(0)
def _apply(
    operator: Operator, operands: PyTree, spans: list[Array | None], in_use: jax.Array
) -> jax.Array:
    safe = []
    for operand, offsets in zip(operands, spans):
        if offsets is not None:
            # Spreading's gradient is a sum over each row, which needs the wider dtype.
            wide = operand.astype(accumulator(operand.dtype))
            operand = Segments.of(offsets, len(in_use)).spread(wide).astype(operand.dtype)
        if operand.ndim:
            operand = jnp.broadcast_to(operand, (len(in_use), *operand.shape[1:]))
            if operator not in (jnp.add, jnp.subtract):  # Their derivatives read no operand.
                operand = where(in_use, operand, 1)
        safe.append(operand)
    return where(in_use, operator(*safe))


@jit(2)
def _integer_power(base: jax.Array | Number, in_use: jax.Array, exponent: int) -> jax.Array:
    return where(in_use, where(in_use, jnp.asarray(base), 1) ** exponent)


def lined_up(arrays: Sequence[Packed]) -> tuple[Packed, list[jax.Array]]:
    """The first array, checked against the others, and all their values at its capacity."""
    result, columns = arrays[0], []
    for array in arrays:
        if array.depth != result.depth:
            raise tree_error(
                None,
                f"the shapes {result.shape} and {array.shape} have different ragged axes.",
                "Pass Ragged arrays of the same lengths, and close over anything else.",
            )
        result, values = matched(result, array)
        columns.append(values)
    return result, columns


def parameter(function: Callable[..., PyTree], name: str) -> inspect.Parameter | None:
    if not callable(function):
        raise tree_error(None, f"{show_value(function)} can't be called.", "Pass a function.")
    try:
        return inspect.signature(function).parameters.get(name)
    except ValueError:  # Some built-in callables have no signature.
        return None


def taking_key_last(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Equinox's layers take their key only by name."""
    if (key := parameter(function, "key")) and key.kind is key.KEYWORD_ONLY:
        return lambda *arguments: function(*arguments[:-1], key=arguments[-1])
    return function


def keys_of(key: object, capacity: int) -> jax.Array:
    """A key for each element. It does not depend on the capacity."""
    return _fold_in_indices(one_key(key), capacity)


@jit(1)
def _fold_in_indices(key: jax.Array, count: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices(count))


def map_elements(
    function: Callable[..., PyTree], packed: Packed, columns: Sequence[PyTree]
) -> PyTree:
    """The tree of values that `function` gives for the elements in `columns`."""
    in_use = packed.in_use()
    columns = jax.tree.map(lambda values: with_harmless_spare(values, in_use, 0), columns)
    count = _offsets.end_of(packed.tight()[-1])
    outputs = jax.vmap(lambda *element: call_gated(function, element, count))(*columns)
    return jax.tree.map(lambda values: where(in_use, values), outputs)


def call_gated(function: Callable[..., PyTree], columns: Sequence[PyTree], count: Array) -> PyTree:
    """`function(*columns)`, which is refused if it gives every element the same random numbers.

    If the `count` of real elements is 0, it sees made-up ones, and may give NaN for them. What it
    closes over then gets no gradient.
    """
    wanted = count > 0

    def gated(x: object) -> object:
        if not (is_traced(x) and isinstance(x, jax.Array) and is_inexact(x.dtype)):
            return x
        if not is_traced(wanted):
            return x if wanted else jax.lax.stop_gradient(x)
        own = x * (count >= 0).astype(x.dtype)  # Under vmap, this has the sharding of `wanted`.
        gate = jnp.where(wanted, own, jax.lax.stop_gradient(own))
        # Under shard_map, what all devices share must stay shared.
        return gate if compat.vary_alike(gate, x) else x

    try:
        traced, shapes = _dataflow.trace_elementwise(function, columns)
    except _NEEDS_VALUES:
        if is_traced(wanted):
            raise
        # Outside jit, a function may branch on what it computes from arrays that it closes over.
        outputs = function(*columns)
        return outputs if wanted else jax.lax.stop_gradient(outputs)
    consts = [*map(gated, traced.consts)]
    leaves = jax.core.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves(columns))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


@jit()
def with_harmless_spare(values: jax.Array, in_use: jax.Array, real: Array | int) -> jax.Array:
    """Zeros would not do, as normalising them gives NaN gradients. The element `real` is safe."""
    if not len(values):
        return values
    stand_in = jnp.zeros_like(values[:1])
    if jnp.issubdtype(values.dtype, jnp.inexact):
        # For an array with no elements: these suit log, sqrt, arcsin and any normalisation.
        ramp = np.linspace(0.25, 0.75, math.prod(stand_in.shape))
        stand_in = jnp.asarray(ramp.reshape(stand_in.shape), values.dtype)
    copy = jax.lax.stop_gradient(jax.lax.dynamic_slice_in_dim(values, real, 1))
    return where(in_use, values, where(in_use[:1], copy, stand_in))

"""Operators and functions that act on each element alone.

The spare capacity is masked on the way in as well as on the way out: a cotangent of zero times a
NaN is still a NaN.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat
from treekit._core.dtypes import Array, PyTree, is_inexact
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _dataflow, _offsets
from treekit.ragged._host import Padding, is_eager, is_weak, reshaped
from treekit.ragged._known import is_traced, jit
from treekit.ragged._offsets import Packed, below, with_lengths_of
from treekit.ragged._segments import Segments, accumulator, indices
from treekit.ragged._values import one_key, resized, where

Number = bool | int | float | complex
Operator = Callable[..., jax.Array]
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def apply(operator: Operator, operands: Sequence[Packed | Number]) -> Packed:
    """`operator` on operands that broadcast together. At least one of them is ragged."""
    arrays = [operand for operand in operands if isinstance(operand, Packed)]
    result = max(arrays, key=lambda array: array.depth)
    for array in arrays:
        if array is not result:
            _check_broadcast(result, array)
    for array in arrays:
        if array.depth and array.levels is not result.levels:
            result = with_lengths_of(result, array, array.depth)
    elements = Padding.of(len(result.values), [array.values for array in arrays])
    values, spans = zip(*(_aligned(result, operand, elements) for operand in operands))
    # A static exponent keeps the gradient of a negative base finite.
    exponent = values[1] if operator is jnp.power and type(values[1]) is int else None
    computed = _apply(operator, exponent, elements.size, values, spans, result.used())
    return Packed(result.levels, elements.cut(computed))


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
    cause = f"the shapes {result.shape} and {operand.shape} do not broadcast."
    raise tree_error(None, cause, remedy)


def _aligned(
    result: Packed, operand: Packed | Number, elements: Padding
) -> tuple[Any, Array | None]:
    """The values of `operand`, and the offsets over which to spread them if any."""
    if not isinstance(operand, Packed):
        return operand, None
    depth, values = operand.depth, operand.values
    if depth == result.depth:
        return elements.extend(resized(values, elements.count)), None
    values = resized(values, result.capacities[depth]) if depth else values
    shape = (1,) * (result.ndim - operand.ndim) + values.shape
    values = reshaped(values, (shape[0], *shape[1 + result.depth - depth :]))
    if not depth and len(values) == 1:
        return values, None
    rows = Padding.of(len(values), [values])
    return rows.extend(values), _offsets.with_rows(result.spans(depth), rows.size)


@jit(0, 1, 2)
def _apply(
    operator: Operator,
    exponent: int | None,
    capacity: int,
    operands: PyTree,
    spans: Sequence[Array | None],
    used: Array,
) -> jax.Array:
    in_use, safe = indices(capacity) < used, []
    for operand, offsets in zip(operands, spans):
        if offsets is not None:
            # Spreading's gradient is a sum over each row, which needs the wider dtype.
            wide = operand.astype(accumulator(operand.dtype))
            operand = Segments.of(offsets, capacity).spread(wide).astype(operand.dtype)
        if np.ndim(operand):
            operand = jnp.broadcast_to(operand, (capacity, *operand.shape[1:]))
            if operator not in (jnp.add, jnp.subtract):  # Their derivatives read no operand.
                operand = where(in_use, operand, 1)
        safe.append(operand)
    return where(in_use, operator(*safe) if exponent is None else safe[0] ** exponent)


def parameter(function: Callable[..., PyTree], name: str) -> inspect.Parameter | None:
    if not callable(function):
        raise tree_error(None, f"{show_value(function)} can't be called.", "Pass a function.")
    try:
        return inspect.signature(function).parameters.get(name)
    except ValueError:  # Some built-in callables have no signature.
        return None


def _taking_key_last(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Equinox's layers take their key only by name."""
    if (key := parameter(function, "key")) and key.kind is key.KEYWORD_ONLY:
        return lambda *arguments: function(*arguments[:-1], key=arguments[-1])
    return function


@jit(1)
def keys_of(key: jax.Array, count: int) -> jax.Array:
    """A key for each element. It does not depend on the capacity."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices(count))


def map_elements(
    function: Callable[..., PyTree], packed: Packed, columns: Sequence[PyTree], key: object = None
) -> PyTree:
    """The tree of values that `function` gives for the elements in `columns`."""
    elements = Padding.of(len(packed.values), jax.tree.leaves(columns), dear=True)
    columns = jax.tree.map(elements.extend, columns)
    if key is not None:
        function = _taking_key_last(function)
        columns = (*columns, keys_of(one_key(key), elements.size))
    leaves, used = jax.tree.leaves(columns), packed.used()
    if is_eager(*leaves):
        with contextlib.suppress(*_NEEDS_VALUES):
            traced, shapes = _dataflow.trace_elementwise(function, one_element(columns))
            outputs = _map_program(*_dataflow.Staged.of(traced), leaves, used)
            return jax.tree.unflatten(jax.tree.structure(shapes), map(elements.cut, outputs))
    gated = _map(lambda *element: call_gated(function, element, used), columns, used)
    return jax.tree.map(elements.cut, gated)


def _map(function: Callable[..., PyTree], columns: Sequence[PyTree], used: Array) -> PyTree:
    in_use = below(used, len(jax.tree.leaves(columns)[0]))
    columns = jax.tree.map(lambda values: with_harmless_spare(values, in_use, 0), columns)
    return jax.tree.map(lambda values: where(in_use, values), jax.vmap(function)(*columns))


@jit(0)
def _map_program(
    program: _dataflow.Staged, constants: PyTree, columns: PyTree, used: Array
) -> PyTree:
    return _map(functools.partial(program, constants), columns, used)


def one_element(columns: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=is_weak(x)), columns
    )


def call_gated(
    function: Callable[..., PyTree],
    columns: Sequence[PyTree],
    count: Array,
    trace: Callable[..., PyTree] = _dataflow.trace_elementwise,
) -> PyTree:
    """`function(*columns)`, by way of its `trace`.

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
        traced, shapes = trace(function, columns)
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

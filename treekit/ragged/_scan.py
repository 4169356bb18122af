"""`jax.lax.scan` within each row: one loop over the values, which starts afresh at each row.

Each step would cost an accelerator a launch. So there the values are cut into lanes that go side by
side, once each lane has been given the carry of the row that runs into it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat, jaxprs
from treekit._core.dtypes import Array, PyTree, is_inexact
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _dataflow, _offsets, _segments
from treekit.ragged._elementwise import call_gated, one_element, with_harmless_spare
from treekit.ragged._host import Padding, is_eager, is_weak, on_host
from treekit.ragged._known import jit
from treekit.ragged._offsets import Packed
from treekit.ragged._segments import Segments, indices, lookup
from treekit.ragged._values import common_dtype, resized, to_operand, where

Carry = TypeVar("Carry")
_Arrays = list[Any]


def scan(
    packed: Packed,
    columns: Sequence[PyTree],
    function: Callable[..., tuple[Carry, PyTree]],
    init: Carry,
    reverse: bool,
) -> tuple[Carry, PyTree]:
    """The last carry of each innermost row of `packed`, and what `function` gives for `columns`."""
    element, offsets = one_element(columns), packed.tight()[-1]
    columns, is_now = jax.tree.leaves(columns), is_eager(*jax.tree.leaves((init, columns)))
    if is_now and not any(map(_is_open, jax.tree.leaves(init))):
        init = jax.tree.map(to_operand, init)
    else:
        traced, shapes = _dataflow.trace_elementwise(function, (init, *element))
        init = _settled(init, _pair(shapes)[0])
    starts, given = jax.tree.leaves(init), jax.tree.structure((init, *element))
    results = []

    def step(*leaves: jax.Array) -> _Arrays:
        carry, y = _pair(function(*jax.tree.unflatten(given, leaves)))
        results.append(jax.tree.structure(both := (_like(init, carry), y)))
        return jax.tree.leaves(both)

    if is_now:
        traced = _dataflow.trace_elementwise(step, jax.tree.leaves((init, element)))[0]
        elements = Padding.of(len(packed.values), columns, dear=True)
        rows = Padding.of(len(offsets) - 1, columns, sum(x.size * x.dtype.itemsize for x in starts))
        offsets, columns = _offsets.with_rows(offsets, rows.size), [*map(elements.extend, columns)]
        arguments = starts, columns, offsets, reverse, _is_stepwise(traced)
        finals, ys = _scan_program(*_dataflow.Staged.of(traced), *arguments)
        finals, ys = [*map(rows.cut, finals)], [*map(elements.cut, ys)]
    else:
        gate = functools.partial(call_gated, count=offsets[-1], trace=_dataflow.trace)
        finals, ys = _scan(step, starts, columns, offsets, reverse, _is_stepwise(traced), gate)
    return jax.tree.unflatten(results[-1], finals + ys)  # type: ignore[no-any-return]


def _is_stepwise(traced: Any) -> bool:
    # In shard_map, devices that skip different sweeps would wait for each other's gradients.
    if _segments.on_cpu() or compat.may_be_in_shard_map():
        return True
    return bool(traced.effects) or any(map(_differs_under_vmap, jaxprs.equations(traced)))


def _differs_under_vmap(equation: jaxprs.Equation) -> bool:
    """There `cond` runs every branch, rbg draws all from one key, and a callback needs a method."""
    if equation.primitive.name == "cond":
        return any(inner.primitive.name == "while" for inner in jaxprs.inner_equations(equation))
    is_rbg = any("rbg" in str(getattr(x.aval, "dtype", "")) for x in equation.invars)
    return is_rbg or equation.params.get("vmap_method", "") is None


@jit(0, 5, 6)
def _scan_program(program: _dataflow.Staged, constants: PyTree, *arguments: Any) -> PyTree:
    return _scan(functools.partial(program, constants), *arguments)


def _scan(
    function: Callable[..., _Arrays],
    init: _Arrays,
    columns: Sequence[jax.Array],
    offsets: Array,
    reverse: bool,
    stepwise: bool,
    call: Callable[..., PyTree] = lambda run, columns: run(*columns),
) -> tuple[_Arrays, _Arrays]:
    """`function` takes the leaves of the carry and of `x`, and gives those of the carry and `y`."""
    capacity = len(columns[0])
    lanes = 1 if stepwise else max(math.isqrt(capacity), 1)
    width = -(-capacity // lanes)
    columns = [resized(values, lanes * width) for values in columns]
    segments = Segments.of(offsets, lanes * width)
    # Each spare step repeats a real row's first step, so its derivatives are no worse than those.
    in_use, real = segments.in_use, offsets[-1] - 1 if reverse else 0
    columns = [with_harmless_spare(values, in_use, real) for values in columns]
    starts = (segments.positions == 0) | ~in_use
    ends = jnp.roll(starts, -1)
    restarts, stops = (ends, starts) if reverse else (starts, ends)

    def advance(carry: _Arrays, restart: jax.Array, xs: _Arrays) -> _Arrays:
        return function(*(jax.lax.select(restart, *pair) for pair in zip(init, carry)), *xs)

    def step(state: PyTree, inputs: PyTree) -> PyTree:
        (carry, finals), (row, restart, stop, xs) = state, inputs
        results = (advance if lanes == 1 else jax.vmap(advance))(carry, restart, xs)
        finals = [_kept(table, row, stop, leaf) for table, leaf in zip(finals, results)]
        return (results[: len(init)], finals), results[len(init) :]

    def blank(leaf: jax.Array, *rows: int) -> jax.Array:
        # Under shard_map, a carry must vary over the devices from the start, as the inputs do.
        never = segments.offsets[0] != 0
        for values in columns:
            never &= jnp.zeros_like(values, bool, ())
        leaf = jnp.broadcast_to(leaf, (*rows, *leaf.shape))
        # The zeros are on the mesh, as a constant is not.
        return jax.lax.select(never, jnp.zeros(leaf.shape, leaf.dtype), leaf)

    def run(*columns: jax.Array) -> PyTree:
        carry, inputs = [*map(blank, init)], (segments.ids, restarts, stops, columns)
        if lanes > 1:
            first = lookup(segments.offsets[1:] - 1 if reverse else segments.offsets, segments.ids)
            spans = where(in_use, abs(indices(lanes * width) // width - first // width))
            spans, inputs = jax.tree.map(
                lambda x: x.reshape(lanes, width, *x.shape[1:]).swapaxes(0, 1), (spans, inputs)
            )
            harmless = [jax.lax.stop_gradient(lookup(x, jnp.asarray(real))) for x in columns]
            carry = [blank(x, lanes) for x in init]
            carry = _entering(advance, carry, (spans, inputs[1], inputs[3]), harmless, reverse)
        start = carry, [blank(_nothing(x), len(offsets)) for x in init]
        (_, finals), ys = jax.lax.scan(step, start, inputs, reverse=reverse)
        if lanes > 1:
            ys = [y.swapaxes(0, 1).reshape(lanes * width, *y.shape[2:]) for y in ys]
        return finals, ys

    finals, ys = call(run, columns)
    has_elements = jnp.diff(segments.offsets) > 0
    finals = [where(has_elements, table[:-1], start) for table, start in zip(finals, init)]
    return finals, [resized(where(in_use, y), capacity) for y in ys]


def _entering(
    advance: Callable[..., _Arrays],
    carry: _Arrays,
    inputs: tuple[jax.Array, jax.Array, Sequence[jax.Array]],
    harmless: _Arrays,
    reverse: bool,
) -> _Arrays:
    """The carry that enters each lane. Each sweep takes the rows one lane further.

    `inputs` are by step and lane: how many lanes back the row began, whether it begins here, and
    the elements. Until its row's carry has arrived, an element takes a spare step.
    """

    def sweep(carry: _Arrays, reach: jax.Array) -> _Arrays:
        def step(carry: _Arrays, inputs: PyTree) -> tuple[_Arrays, None]:
            span, restart, xs = inputs
            xs = [where(span <= reach, *pair) for pair in zip(xs, harmless)]
            return jax.vmap(advance)(carry, restart | (span > reach), xs)[: len(carry)], None

        leaving = jax.lax.scan(step, carry, inputs, reverse=reverse)[0]
        return [jnp.roll(x, -1 if reverse else 1, axis=0) for x in leaving]

    @jax.checkpoint  # Or the gradient would keep room for every sweep that might be needed.
    def if_needed(carry: _Arrays, reach: jax.Array) -> tuple[_Arrays, None]:
        return jax.lax.cond(reach < sweeps, sweep, lambda carry, _: carry, carry, reach), None

    sweeps = _most_in_batch(inputs[0].max())
    return jax.lax.scan(if_needed, carry, indices(inputs[0].shape[1] - 1))[0]


@jax.custom_batching.custom_vmap
def _most_in_batch(count: jax.Array) -> jax.Array:
    """One count for all the members of a `vmap`, so that a `cond` on it still skips its work."""
    return count


_most_in_batch.def_vmap(lambda size, is_batched, counts: (_most_in_batch(counts.max()), False))


def _nothing(leaf: jax.Array) -> jax.Array:
    """What changes no float that it is added to, not even a negative zero."""
    return jax.lax.neg(jnp.zeros_like(leaf)) if is_inexact(leaf.dtype) else leaf


def _kept(table: jax.Array, row: jax.Array, is_last: jax.Array, leaf: jax.Array) -> jax.Array:
    """`table`, which in the end has each row's last carry."""
    if not is_inexact(leaf.dtype):
        return table.at[jnp.where(is_last, row, len(table) - 1)].set(leaf, mode="promise_in_bounds")
    # The gradient of overwriting would copy the whole table at each step.
    return table.at[row].add(where(is_last, leaf, _nothing(leaf)), mode="promise_in_bounds")


def _pair(result: object) -> tuple[object, object]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        cause = f"scan's function returned {show_value(result)}."
        raise tree_error(None, cause, "Return a pair, (carry, y). y may be None.")
    return result[0], result[1]


def _is_open(leaf: object) -> bool:
    return isinstance(leaf, int | float | complex) or is_weak(leaf)


def _settled(init: Carry, result: object) -> Carry:
    """`init` as arrays. A Python number takes the shape and dtype of the carry that follows it."""
    _check_structure(init, result)

    def settle(leaf: Any, following: jax.ShapeDtypeStruct) -> Any:
        if not _is_open(leaf):
            return to_operand(leaf)
        xp = np if on_host(leaf) else jnp
        return xp.full(
            np.shape(leaf) or following.shape, leaf, common_dtype([leaf, following.dtype])
        )

    settled: Carry = jax.tree.map(settle, init, result)
    return settled


def _like(init: Carry, carry: Carry) -> Carry:
    _check_structure(init, carry)

    def fit(path: tuple[object, ...], start: jax.Array, leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if leaf.dtype != start.dtype and leaf.weak_type:
            leaf = leaf.astype(common_dtype([start, leaf]))
        if (leaf.shape, leaf.dtype) != (start.shape, start.dtype):
            raise tree_error(
                None,
                f"scan's carry{jax.tree_util.keystr(path)} starts as {start.dtype}"
                f"{list(start.shape)}, but the function returns {leaf.dtype}{list(leaf.shape)}.",
                "Give init the shape and dtype that the function returns. All rows start from it.",
            )
        return leaf

    fitted: Carry = jax.tree_util.tree_map_with_path(fit, init, carry)
    return fitted


def _check_structure(init: object, carry: object) -> None:
    before: object = jax.tree.structure(init)
    if before != (after := jax.tree.structure(carry)):
        cause = f"scan's carry starts as {before}, but the function returns {after}."
        raise tree_error(None, cause, "Return (carry, y), with a carry that has init's structure.")

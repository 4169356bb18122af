"""`jax.lax.scan` within each row: one loop over the values, which starts afresh at each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import PyTree, is_inexact
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _dataflow, _offsets
from treekit.ragged._elementwise import call_gated, with_harmless_spare
from treekit.ragged._packed import Packed
from treekit.ragged._segments import Segments
from treekit.ragged._values import common_dtype, to_jax, where

Carry = TypeVar("Carry")
Y = TypeVar("Y")


def scan(
    packed: Packed,
    columns: Sequence[PyTree],
    function: Callable[..., tuple[Carry, Y]],
    init: Carry,
    reverse: bool,
) -> tuple[Carry, Y]:
    """The last carry of each innermost row of `packed`, and what `function` gives for `columns`."""
    offsets = packed.tight()[-1]
    segments = Segments.of(offsets, len(packed.values))
    elements = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), columns)
    first_step = _dataflow.trace_elementwise(function, (init, *elements))[1]
    init = _settled(init, _pair(first_step)[0])

    # Each spare step repeats a real row's first step, so its derivatives are no worse than those.
    end, in_use = _offsets.end_of(offsets), segments.in_use
    real = end - 1 if reverse else 0
    columns = jax.tree.map(lambda values: with_harmless_spare(values, in_use, real), columns)
    starts = (segments.positions == 0) | ~in_use
    ends = jnp.roll(starts, -1)
    restarts, stops = (ends, starts) if reverse else (starts, ends)

    def step(state: tuple[Carry, Carry], inputs: PyTree) -> tuple[tuple[Carry, Carry], Y]:
        (carry, finals), (row, restart, stop, xs) = state, inputs
        carry = jax.tree.map(lambda start, leaf: jax.lax.select(restart, start, leaf), init, carry)
        carry, y = function(carry, *xs)
        carry = _like(init, carry)
        finals = jax.tree.map(lambda table, leaf: _kept(table, row, stop, leaf), finals, carry)
        return (carry, finals), y

    def blank(leaf: jax.Array, *rows: int) -> jax.Array:
        # Under shard_map, a carry must vary over the devices from the start, as the inputs do.
        never = segments.offsets[0] != 0
        for values in jax.tree.leaves(columns):
            never &= jnp.zeros_like(values, bool, ())
        leaf = jnp.broadcast_to(leaf, (*rows, *leaf.shape))
        return jax.lax.select(never, leaf, leaf)

    def run(*columns: PyTree) -> tuple[Carry, Y]:
        start = (
            jax.tree.map(blank, init),
            jax.tree.map(lambda x: blank(_nothing(x), len(offsets)), init),
        )
        inputs = segments.ids, restarts, stops, columns
        (_, finals), ys = jax.lax.scan(step, start, inputs, reverse=reverse)
        return finals, ys

    finals, ys = call_gated(run, columns, end)
    has_elements = jnp.diff(segments.offsets) > 0
    return (
        jax.tree.map(lambda table, start: where(has_elements, table[:-1], start), finals, init),
        jax.tree.map(lambda y: where(in_use, y), ys),
    )


def _nothing(leaf: jax.Array) -> jax.Array:
    """What changes no float that it is added to, not even a negative zero."""
    return jax.lax.neg(jnp.zeros_like(leaf)) if is_inexact(leaf.dtype) else leaf


def _kept(table: jax.Array, row: jax.Array, is_last: jax.Array, leaf: jax.Array) -> jax.Array:
    """`table`, which in the end has each row's last carry."""
    if not is_inexact(leaf.dtype):
        return jnp.asarray(jax.lax.dynamic_update_index_in_dim(table, leaf, row, 0))
    # The gradient of overwriting would copy the whole table at each step.
    return table.at[row].add(where(is_last, leaf, _nothing(leaf)), mode="promise_in_bounds")


def _pair(result: object) -> tuple[object, object]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise tree_error(
            None,
            f"scan's function returned {show_value(result)}.",
            "Return a pair, (carry, y). y may be None.",
        )
    return result[0], result[1]


def _settled(init: Carry, result: object) -> Carry:
    """`init` as arrays. A Python number takes the shape and dtype of the carry that follows it."""
    _check_structure(init, result)

    def settle(leaf: ArrayLike, following: jax.ShapeDtypeStruct) -> jax.Array:
        if not isinstance(leaf, int | float | complex) and not getattr(leaf, "weak_type", False):
            return to_jax(leaf)
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(leaf, following.dtype)
        return jnp.full(np.shape(leaf) or following.shape, leaf, dtype)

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
        raise tree_error(
            None,
            f"scan's carry starts as {before}, but the function returns {after}.",
            "Return (carry, y), with a carry that has init's structure.",
        )

"""Kernels over the rows of one level.

The spare capacity is treated as one more row, with the id `rows`. No row affects another, so
whatever it holds stays there.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treekit.ragged._values import where

# Up to this capacity, adding a row's elements one by one is accurate enough.
_ONE_PASS_CAPACITY = 4096


def on_cpu() -> bool:
    """Whether to pick the kernels that go step by step. Each kernel is right on any platform."""
    return jax.default_backend() == "cpu"


def accumulator(dtype: Any) -> Any:
    """The dtype in which to add up values of `dtype`: in bfloat16, 256 + 1 is 256."""
    if dtype == bool:
        return jnp.int32
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


@functools.partial(jax.jit, static_argnums=1)
def segment_ids(offsets: Any, capacity: int) -> jax.Array:
    ends = jnp.zeros(capacity, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(ends, dtype=jnp.int32)


class Segments(NamedTuple):
    offsets: jax.Array
    ids: jax.Array

    @classmethod
    def of(cls, offsets: Any, capacity: int) -> Segments:
        return cls(jnp.asarray(offsets), segment_ids(offsets, capacity))

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def in_use(self) -> jax.Array:
        return self.ids < self.rows

    def spread(self, per_row: jax.Array) -> jax.Array:
        """Each element's entry of `per_row`, and zero in the spare capacity."""
        spare = jnp.zeros_like(per_row, shape=(1, *per_row.shape[1:]))
        table = jnp.concatenate([per_row, spare])
        return table.at[self.ids].get(mode="promise_in_bounds", indices_are_sorted=True)

    def sum(self, values: jax.Array) -> jax.Array:
        capacity = len(values)
        if capacity <= _ONE_PASS_CAPACITY or not jnp.issubdtype(values.dtype, jnp.inexact):
            return self._scatter("add", values, 0)
        # Rounding error grows with the number of terms, so add up blocks first, then the blocks.
        # A part is where a row meets a block, and the parts of each row are themselves a row.
        shift = max(10, capacity.bit_length() // 2)
        part_ids = self.ids + (jnp.arange(capacity, dtype=jnp.int32) >> shift)
        part_count = self.rows + (capacity >> shift) + 1
        parts = jax.ops.segment_sum(
            values, part_ids, part_count, indices_are_sorted=True, mode="promise_in_bounds"
        )
        part_offsets = jnp.arange(self.rows + 1, dtype=jnp.int32) + (self.offsets >> shift)
        return Segments.of(part_offsets, part_count)._scatter("add", parts, 0)

    def extreme(self, name: str, values: jax.Array, initial: Any) -> jax.Array:
        """Each row's "max" or "min". Nothing is differentiated through it."""
        return self._scatter(name, jax.lax.stop_gradient(values), jax.lax.stop_gradient(initial))

    def _scatter(self, name: str, values: jax.Array, initial: Any) -> jax.Array:
        result = jnp.full_like(values, initial, shape=(self.rows + 1, *values.shape[1:]))
        update = getattr(result.at[self.ids], name)
        return update(values, mode="promise_in_bounds", indices_are_sorted=True)[:-1]  # type: ignore[no-any-return]

    def cumsum(self, values: jax.Array, stepwise: bool) -> jax.Array:
        """Restarts in each row: subtracting from one long sum would cost digits and spread NaNs."""
        continues = jnp.zeros_like(self.ids, bool).at[1:].set(self.ids[1:] == self.ids[:-1])

        def step(total: jax.Array, element: Any) -> tuple[jax.Array, jax.Array]:
            total = where(element[0], total) + element[1]
            return total, total

        def join(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
            return left[0] & right[0], where(right[0], left[1]) + right[1]

        if stepwise:
            zero = jnp.zeros_like(values, shape=values.shape[1:])
            return jax.lax.scan(step, zero, (continues, values))[1]
        return jax.lax.associative_scan(join, (continues, values))[1]  # type: ignore[no-any-return]

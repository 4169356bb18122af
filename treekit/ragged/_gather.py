"""`gather`, in which all picking of entries ends, and the operations that are little more."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.dtypes import Array, HostArray, bit_width, dtype_kind
from treekit._core.errors import TreeError, tree_error
from treekit.ragged import _host, _known, _offsets
from treekit.ragged._host import check_count, like, on_host
from treekit.ragged._known import is_traced, jit, namespace
from treekit.ragged._mesh import sharded_alike
from treekit.ragged._offsets import Packed, below, matched
from treekit.ragged._segments import indices, lookup, segment_ids
from treekit.ragged._values import fill_value, joined, where


class Choice(NamedTuple):
    """The index of each entry to copy. Those from `used` on are spare, and come out empty."""

    source: Array
    used: Array | int

    @classmethod
    def of_runs(
        cls, starts: Array, offsets: Array, capacity: int, step: int = 1, concrete: bool = False
    ) -> Choice:
        """For each row of `offsets`, as many entries as it is long, from its one of `starts` on.

        Ask for a `concrete` choice where more offsets will be worked out from it.
        """
        if is_traced(starts, offsets) or not (concrete or on_host()):
            return cls(_expand(starts, offsets, capacity, step), offsets[-1])
        source, stride = np.zeros(capacity, np.int32), np.int32(step)
        first = (starts - stride * offsets[:-1]).repeat(_offsets.lengths_of(offsets))
        np.add(first, stride * np.arange(len(first), dtype=np.int32), out=source[: len(first)])
        return cls(source, len(first))


def gather(
    arrays: Sequence[Packed],
    choice: Choice,
    recipe: Sequence[object],
    capacities: Sequence[int | None] | None = None,
) -> Packed:
    """The chosen entries along the first axis of `arrays`, which count as one, end to end.

    `recipe` names the choice, for `_known`. Without `capacities` no entry is chosen twice, so the
    result fits in the room that `arrays` have. With them, each level is checked to fit. None then
    stands for a bucket that is large enough, or for the room that `arrays` have if that is unknown.
    """
    levels, depth = [], arrays[0].depth
    for level in range(depth):
        room = [array.capacities[level + 1] for array in arrays]
        parts = [array.levels[level] for array in arrays]
        xp, (first, *rest) = namespace(*choice, *parts), sharded_alike(parts, parts)
        pieces = [first, *map(operator.add, rest, itertools.accumulate(room))]
        join = xp.concatenate if rest else operator.itemgetter(0)  # A few rows of many cost little.
        starts = _offsets.take(join([part[:-1] for part in pieces]), choice.source)
        ends = _offsets.take(join([part[1:] for part in pieces]), choice.source)
        lengths = xp.where(xp.arange(len(starts), dtype=np.int32) < choice.used, ends - starts, 0)
        if capacities is None:
            offsets, capacity = _offsets.running(lengths), check_count(sum(room))
        else:
            if (wanted := capacities[level]) is None:
                wanted = sum(room) if xp is jnp else _host.bucket(int(lengths.sum(dtype=np.int64)))
            offsets, capacity = _offsets.within(lengths, wanted, _explain_total), wanted
        recipe = [*recipe, *parts, len(offsets)]
        levels.append(_known.derived(offsets, *recipe))
        choice = Choice.of_runs(starts, offsets, capacity, concrete=level + 1 < depth)
    values = sharded_alike([array.values for array in arrays], [choice.source])
    if not on_host(*values, *choice):
        return Packed(tuple(levels), _copy(values, *choice))
    whole = np.concatenate(values) if len(values) > 1 else np.asarray(values[0])
    result, used = _host.blank(len(choice.source), int(choice.used), whole), slice(choice.used)
    whole.take(choice.source[used], 0, result[used], "clip")
    return Packed(tuple(levels), like(result, *values))


def _explain_total(lengths: HostArray, capacity: HostArray) -> TreeError:
    count = sum(lengths.tolist())
    cause = f"a capacity of {capacity} is too small for the {count} elements of these rows."
    return tree_error(None, cause, f"Use r.take(rows, capacity={count}), or a larger capacity.")


@jit(2, 3)
def _expand(starts: Array, offsets: Array, capacity: int, step: int) -> jax.Array:
    first = jnp.asarray(starts) - step * jnp.asarray(offsets)[:-1]
    return lookup(first, segment_ids(offsets, capacity)) + step * indices(capacity)


@jit()
def _copy(arrays: Sequence[jax.Array], source: Array, count: Array | int) -> jax.Array:
    dtype = arrays[0].dtype
    if dtype_kind(dtype) == "integer" and bit_width(dtype) < 8:  # Older XLA can't gather these.
        return _copy([values.astype(np.int8) for values in arrays], source, count).astype(dtype)
    return where(below(count, len(source)), lookup(joined(arrays), source))


def filter_by(packed: Packed, mask: Packed) -> Packed:
    if not 0 < mask.depth <= packed.depth or mask.values.ndim != 1 or mask.values.dtype != bool:
        raise tree_error(
            None,
            f"a {mask.values.dtype} mask of the shape {mask.shape} can't filter the shape "
            f"{packed.shape}.",
            "Pass a Ragged with one bool for each element, such as r > 0, r.map(predicate) or "
            "r.with_values(bools). To pick whole rows, write r[mask].",
        )
    packed, keep = matched(packed, mask)
    outer, offsets, inner = packed.split(mask.depth)
    recipe = ["filter", offsets, mask.values]
    if is_traced(offsets, keep):
        wanted = jnp.asarray(keep) & (indices(len(keep)) < offsets[-1])
        before = jnp.asarray(_offsets.running(wanted.astype(np.int32)))
        new: Array = _known.derived(before[offsets], *recipe)
        target = jnp.where(wanted, before[:-1], len(keep))
        source: Array = jnp.zeros_like(target).at[target].set(indices(len(keep)), mode="drop")
    else:
        kept = np.flatnonzero(np.asarray(keep)[: offsets[-1]]).astype(np.int32)
        new, source = kept.searchsorted(offsets).astype(np.int32), _host.extended(kept, len(keep))
    result = gather([inner], Choice(source, new[-1]), recipe)
    return Packed((*outer.levels, new, *result.levels), result.values)


def edge(packed: Packed, fill: object, last: bool) -> Packed:
    """The first or last element of each innermost row, and `fill` for an empty one."""
    outer, offsets, inner = packed.split(packed.depth)
    shape = (len(offsets) - 1, *inner.values.shape[1:])
    filling = fill_value(fill, packed.values.dtype, shape[1:] if outer.depth else shape, "fill")
    source, real = offsets[1:] - 1 if last else offsets[:-1], offsets[:-1] < offsets[1:]
    if not on_host(inner.values, filling):
        return Packed(outer.levels, where(real, lookup(inner.values, source), filling))
    result = np.full(shape, filling)
    result[real] = np.asarray(inner.values).take(source[real], 0)
    return Packed(outer.levels, like(result, inner.values))


def positions(packed: Packed) -> Packed:
    offsets, capacity = packed.tight()[-1], len(packed.values)
    places = Choice.of_runs(0 * offsets[1:], offsets, capacity).source
    return packed._replace(values=packed._replace(values=places).zeroed(capacity))

"""Regroups the axes of a ragged array, by arithmetic on its offsets.

Every axis, dense or ragged, says how the entries of the axis before it divide. A recipe splits the
input's axes into one for each name, then merges those into the output's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from treekit._core import recipes
from treekit._core.dtypes import Array
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _known, _offsets
from treekit.ragged._array import Data, Ragged, RaggedOrArray, close_array, close_ragged, open_array
from treekit.ragged._host import adopt, check_count, reshaped
from treekit.ragged._known import is_traced, unless
from treekit.ragged._merged import Merged
from treekit.ragged._offsets import Packed
from treekit.ragged._values import readable, resized

_DENSE = np.zeros(0, np.int32)


class _Level(NamedTuple):
    """A dense axis has a `size`. A ragged one has `offsets`, and its `size` is its capacity."""

    size: int
    offsets: Array = _DENSE

    @property
    def dense(self) -> bool:
        return self.offsets is _DENSE

    def entries(self, parents: int) -> int:
        return parents * self.size if self.dense else self.size

    def spelled_out(self, parents: int) -> Array:
        if self.dense:
            return _offsets.uniform(parents, self.size)
        return _offsets.with_rows(self.offsets, parents)


def repack(
    x: Ragged | Data, recipe: str, /, like: Ragged | Data | None = None, **sizes: int
) -> RaggedOrArray:
    """Merge and split axes by an einops recipe, with new offsets over the same values.

    >>> x = tk.ragged.Ragged.from_rows([[[1, 2], [3]], [[4]]])
    >>> tk.ragged.repack(x, "b o i -> b (o i)").lengths.tolist()
    [3, 1]
    >>> totals = tk.ragged.repack(x, "b o i -> (b o) i").sum(axis=1)
    >>> tk.ragged.repack(totals, "(b o) -> b o", like=x).to_padded().tolist()
    [[3, 3], [4, 0]]

    To split an axis, the recipe's nth name takes the lengths of `like`'s nth axis, or a size given
    by keyword. A ragged axis that is merged into the first gives exactly its real entries. Under
    `jit` their number is traced, so the result has a `Ragged`'s methods and is no dense array.
    """
    packed, given = _opened(x)
    parsed = _in_order(recipes.parse(recipe)).spelled_out(len(given))
    names, left = parsed.names, [axis.names for axis in parsed.left]
    for name, size in sizes.items():
        if name not in names or not isinstance(size, int | np.integer) or size < 1:
            cause = f"{name}={show_value(size)} is not a size for the recipe {show_value(recipe)}."
            raise tree_error(None, cause, "Give a positive int for one of the recipe's names.")
    model = {} if like is None else dict(zip(names, _opened(like)[1]))
    named: dict[str, _Level] = {}
    parents = 1
    for index, (group, axis) in enumerate(zip(left, given)):
        if not axis.dense:  # An earlier split may have dropped some spare rows.
            axis = axis._replace(offsets=axis.spelled_out(parents))
        for name, part in zip(group, _split(axis, parents, index, group, sizes, model)):
            named[name] = part
            parents = part.entries(parents)
    merged = []
    parents = 1
    for output in parsed.right:
        merged.append(_merge([named[name] for name in output.names], parents))
        parents = merged[-1].entries(parents)
    return _assemble(merged, packed.values)


def _in_order(recipe: recipes.Recipe) -> recipes.Recipe:
    for first, second in zip(recipe.names, recipe.inverse().names):
        if first != second:
            raise recipes.refusal(
                recipe.text,
                f"puts {second} before {first}, so it would have to move values",
                "Keep the order. Transpose an element's axes with r.map, others after to_padded.",
            )
    return recipe


def _opened(x: object) -> tuple[Packed, list[_Level]]:
    packed = open_array(x.whole if isinstance(x, Merged) else x)
    if not packed.depth:
        return packed, [*map(_Level, packed.values.shape)]
    ragged = map(_Level, packed.capacities[1:], packed.tight())
    axes = [_Level(packed.rows), *ragged, *map(_Level, packed.values.shape[1:])]
    return packed, axes[1:] if isinstance(x, Merged) else axes


def _merge(axes: Sequence[_Level], parents: int) -> _Level:
    """One axis in place of `axes`, the first of which divides `parents` entries."""
    whole = axes[0] if axes else _Level(1)
    for axis in axes[1:]:
        if not axis.dense:
            whole = _Level(axis.size, _offsets.take(axis.offsets, whole.spelled_out(parents)))
        elif whole.dense:
            whole = _Level(whole.size * axis.size)
        else:
            capacity = check_count(whole.size * axis.size)
            whole = _Level(capacity, whole.offsets * axis.size)
    return whole


def _split(
    axis: _Level,
    parents: int,
    index: int,
    group: Sequence[str],
    sizes: Mapping[str, int],
    model: Mapping[str, _Level],
) -> list[_Level]:
    """The input's axis number `index` as one axis for each name in `group`."""
    shown = f"({' '.join(group)})"
    unknown = [name for name in group if name not in sizes]
    may_be_ragged = len(group) > 1 and (index == 0 or not axis.dense)
    like_is_ragged = any(name in model and not model[name].dense for name in unknown)
    if len(unknown) > 1 or (may_be_ragged and like_is_ragged):
        if any(name not in model for name in unknown):
            raise tree_error(
                None,
                f"nothing says how to split {shown}.",
                f"Pass like=, an array whose first axes are the recipe's names up to {group[-1]}, "
                "or give the sizes of all the names but one by keyword.",
            )
        parts = [_Level(sizes[name]) if name in sizes else model[name] for name in group]
    elif unknown:
        return _split_evenly(axis, [sizes.get(name) for name in group])
    else:
        parts = [_Level(sizes[name]) for name in group]
    if all(part.dense for part in parts):
        size = math.prod(part.size for part in parts)
        if not axis.dense or axis.size != size:
            found = axis.size if axis.dense else "ragged"
            cause = f"{shown} has the size {size}, but axis {index} is {found}."
            raise tree_error(None, cause, "Correct the recipe, the sizes or like=.")
        return parts
    return _split_like(axis, parents, index, parts)


def _split_evenly(axis: _Level, sizes: list[int | None]) -> list[_Level]:
    """Split `axis` where all `sizes` but one are known."""
    if len(sizes) == 1:
        return [axis]
    at = sizes.index(None)
    before, after = (math.prod(filter(None, part)) for part in (sizes[:at], sizes[at:]))
    lengths = np.array([axis.size]) if axis.dense else _offsets.lengths_of(axis.offsets)
    size = before * after
    cause = f"a length of {{length}} does not split into parts of {size}."
    remedy = "Give sizes whose product divides the axis, in every row."
    lengths = unless(lengths, lengths % size != 0, cause, remedy, length=lengths) // size
    if axis.dense:
        found = _Level(int(lengths[0]))
    else:
        found = _Level(axis.size // after, _offsets.running(lengths.repeat(before)))
    return [found if size is None else _Level(size) for size in sizes]


def _split_like(axis: _Level, parents: int, index: int, parts: list[_Level]) -> list[_Level]:
    """`parts`, some of them ragged, checked to merge into `axis` and fitted to its capacity."""
    count = parents
    for number, part in enumerate(parts):
        if not part.dense:
            last = number
            if len(part.offsets) != count + 1:
                # Only spare rows, which are empty, may be cut off or added.
                offsets = _offsets.with_rows(part.offsets, count)
                offsets = _with_count(offsets, part.offsets[-1], offsets[-1])
                parts[number] = part._replace(offsets=offsets)
        count = part.entries(count)
    whole = _merge(parts, parents)
    offsets = parts[last].offsets
    if index:
        offsets = _offsets.if_equal(offsets, axis.spelled_out(parents), whole.offsets, index)
    elif axis.dense or not _known.equal(axis.offsets, whole.offsets):
        offsets = _with_count(offsets, whole.spelled_out(1)[-1], axis.spelled_out(1)[-1])
    trailing = math.prod(part.size for part in parts[last + 1 :])
    parts[last] = _Level(axis.entries(parents) // max(trailing, 1), offsets)
    return parts


def _with_count(offsets: Array, expected: Array, found: Array) -> Array:
    cause = "like= has {expected} entries in the axes to split, but the array has {found}."
    remedy = (
        "Pass as like= the array that these axes were merged from. For an array that has spare "
        "capacity, as r.values has, use r.with_values(array)."
    )
    return unless(offsets, expected != found, cause, remedy, expected=expected, found=found)


def _assemble(axes: list[_Level], values: jax.Array) -> RaggedOrArray:
    depth = max((number for number, axis in enumerate(axes) if not axis.dense), default=0)
    levels, count = [], axes[0].size if axes else 1
    for axis in axes[1 : depth + 1]:
        levels.append(axis.spelled_out(count))
        count = axis.entries(count)
    shape = (count, *(axis.size for axis in axes[depth + 1 :])) if axes else ()
    if values.size != math.prod(shape):  # A split has left over some of the spare capacity.
        values = resized(reshaped(values, (values.size,)), math.prod(shape))
    values = reshaped(values, shape)
    if not axes or axes[0].dense:
        return close_array(Packed(tuple(levels), values))
    if is_traced(axes[0].offsets):
        return Merged(close_ragged(Packed((axes[0].offsets, *levels), values)))
    count = int(axes[0].offsets[-1])
    if not levels:
        return adopt(readable(values)[:count])
    return close_array(Packed((_offsets.with_rows(levels[0], count), *levels[1:]), values))

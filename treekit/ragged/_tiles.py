"""A loop over the tiles of each row, as a JAX primitive, and `r @ w` on it.

Matmul and attention both pair every tile of a row on the left with every tile of the same row on
the right, and add up a function of each pair. The number of pairs is data, so the loop is a
`while_loop`, which JAX can't transpose. But the derivative and the transpose of such a sum are
such sums too, of the function's own derivative and transpose. So the primitive differentiates to
any order in either mode, and never stores anything for a pair.

No tile straddles two rows, and what lies past a row's end reads as zero.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from treekit._core.dtypes import Array, PyTree, Shape
from treekit._core.errors import TreeError, tree_error
from treekit.ragged import _elementwise, _offsets, _segments
from treekit.ragged._host import Padding, reshaped
from treekit.ragged._known import jit, namespace, unless
from treekit.ragged._offsets import Packed, below, matched
from treekit.ragged._segments import accumulator, indices, segment_ids
from treekit.ragged._values import where

_Operand: TypeAlias = Any
"""What JAX gives a primitive's rules: an array, its type, a symbolic zero or an unknown."""

LEFT, RIGHT, SHARED = 0, 1, 2
# How many tiles an accelerator works on in one step.
ACCELERATOR_LANES = 256


def matmul_precision() -> Any:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class TileSum:
    """`function(mask, *input_tiles)` gives one tile for each output.

    `mask[i, j]` says whether left element `i` meets right element `j`. `inputs` and `outputs` say
    which side each array is on, and `tile` has each side's tile size. Every pair gets the whole of
    a `SHARED` array. One step works on `lanes` left tiles. With the ends of the two rows lined up,
    a left element meets the right ones from `reach[0]` places before it to `reach[1]` places after
    it. None sets no limit.

    An output is the sum of its tiles, or what `merge` makes of them, starting from zeros. It must
    then be on the left, and can't be differentiated.
    """

    function: Callable[..., Sequence[jax.Array]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    tile: tuple[int, int]
    lanes: int
    reach: tuple[int | None, int | None] = (None, None)
    one_right_tile: bool = False
    merge: Callable[..., Sequence[jax.Array]] | None = None
    batch_axes: int = 0
    # The loop is traced when it is lowered, by which time the caller's setting has ended.
    precision: Any = dataclasses.field(default_factory=matmul_precision)

    def __call__(self, left: Array, right: Array, *arrays: jax.Array) -> list[jax.Array]:
        """The outputs, given the offsets of each side and the inputs."""
        return list(_primitive.bind(left, right, *arrays, loop=self))

    def tile_shape(self, side: int, shape: Shape) -> Shape:
        """The shape of a tile, in an array whose `shape` has no batch axes."""
        return shape if side == SHARED else (self.tile[side], *shape[1:])


def tile_size(capacity: int, rows: int, smallest: int, largest: int) -> int:
    """A power of two near the mean length, so that part-filled tiles waste a bounded share."""
    mean = max(capacity // max(rows, 1), 1)
    return max(1, min(max(1 << (mean.bit_length() - 1), smallest), largest, capacity))


def varying_alike(*arrays: Array) -> list[jax.Array]:
    """The same arrays. Under `shard_map` they now vary over the same mesh axes, as inputs must."""
    one = math.prod(jnp.ones_like(array, jnp.int32, ()) for array in arrays)
    return [jnp.asarray(array) * jnp.asarray(one).astype(array.dtype) for array in arrays]


class _Window:
    """One tile for each lane: the elements from `start`, and before `end`, of `capacity`."""

    def __init__(self, start: jax.Array, end: jax.Array, size: int, capacity: int) -> None:
        # A tile that would overrun the array is moved back, as dynamic_slice would move it.
        self.first = jnp.minimum(start, capacity - size)
        self.size = size
        self.index = self.first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        self.real = (self.index >= start[:, None]) & (self.index < end[:, None])

    def _slice(self, array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, self.first[0], self.size)[None]

    def read(self, array: jax.Array) -> jax.Array:
        return where(self.real, self._slice(array) if len(self.first) == 1 else array[self.index])

    def add(self, array: jax.Array, tiles: jax.Array) -> jax.Array:
        tiles = where(self.real, tiles).astype(array.dtype)
        if len(self.first) > 1:
            return array.at[self.index].add(tiles)
        total = (self._slice(array) + tiles)[0]
        return jax.lax.dynamic_update_slice_in_dim(array, total, self.first[0], 0)


def _schedule(
    loop: TileSum, capacity: int, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A table with an entry for each step and lane, and the number of steps.

    An entry has the start and end on each side, and how far the right row's end is past the left's.
    """
    size = loop.tile[LEFT]
    counts = (jnp.diff(left) + size - 1) // size
    first_tile = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(counts, dtype=jnp.int32)])
    most = min(capacity // size + len(counts), capacity)
    lanes = min(loop.lanes, most)
    most += -most % lanes
    row = segment_ids(first_tile, most)
    following = jnp.minimum(row + 1, len(counts))
    position = (jnp.arange(most, dtype=jnp.int32) - first_tile[row]) * size
    position = where(row < len(counts), position)
    start, end = left[row] + position, left[following]
    right_start, right_end = right[row], right[following]
    shift, (before, after) = right_end - end, loop.reach
    if before is not None:
        right_start = jnp.maximum(right_start, start + shift - before)
    if after is not None:
        right_end -= jnp.maximum(jnp.maximum(end - start - size, 0) - after, 0)
    table = jnp.stack([start, end, right_start, right_end, shift], axis=1)
    if (lanes > 1 or loop.batch_axes) and not loop.one_right_tile:
        # A step lasts as long as its longest lane, so like lengths go together.
        table = table[jnp.argsort(right_start - right_end, stable=True)]
    return table.reshape(-1, lanes, 5), (first_tile[-1] + lanes - 1) // lanes


def _zero_outputs(loop: TileSum, *arrays: jax.Array) -> list[jax.Array]:
    capacity = {side: array.shape[:1] for side, array in zip(loop.inputs, arrays)}
    tiles = [
        jax.ShapeDtypeStruct(loop.tile_shape(side, array.shape), array.dtype)
        for side, array in zip(loop.inputs, arrays)
    ]
    outputs = jax.eval_shape(loop.function, jax.ShapeDtypeStruct(loop.tile, bool), *tiles)
    shapes = [
        tile.shape if side == SHARED else capacity[side] + tile.shape[1:]
        for side, tile in zip(loop.outputs, outputs)
    ]
    return [jnp.zeros_like(arrays[0], tile.dtype, shape) for tile, shape in zip(outputs, shapes)]


def _each_member(function: Callable[..., PyTree], loop: TileSum) -> Callable[..., PyTree]:
    for _ in range(loop.batch_axes):
        function = jax.vmap(function)
    return function


def _run(left: jax.Array, right: jax.Array, *arrays: jax.Array, loop: TileSum) -> list[jax.Array]:
    zeros: list[jax.Array] = _each_member(functools.partial(_zero_outputs, loop), loop)(*arrays)
    capacity = {
        side: array.shape[loop.batch_axes]
        for side, array in zip(loop.inputs, arrays)
        if side != SHARED
    }
    if not all(capacity.values()) or not left[..., 1:].size:
        return zeros
    table, steps = _each_member(functools.partial(_schedule, loop, capacity[LEFT]), loop)(
        left, right
    )
    # A batched `while_loop` would copy its outputs at every step, so all members keep in step.
    widest = (table[..., 3] - table[..., 2]).max((*range(loop.batch_axes), -1))
    pairs = (widest + loop.tile[RIGHT] - 1) // loop.tile[RIGHT]
    member = functools.partial(_run_member, loop, capacity, steps.max(), pairs)
    with jax.default_matmul_precision(loop.precision):
        return list(_each_member(member, loop)(table, arrays, zeros))


def _run_member(
    loop: TileSum,
    capacity: dict[int, int],
    steps: jax.Array,
    pairs: jax.Array,
    table: jax.Array,
    arrays: Sequence[jax.Array],
    zeros: Sequence[jax.Array],
) -> list[jax.Array]:
    def left_tile(step: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
        start, end, right_start, right_end, shift = table[step].T
        ours = _Window(start, end, loop.tile[LEFT], capacity[LEFT])
        given = [ours.read(x) if side == LEFT else x for side, x in zip(loop.inputs, arrays)]

        def pair(number: jax.Array | int) -> tuple[_Window, list[jax.Array]]:
            size = loop.tile[RIGHT]
            theirs = _Window(right_start + number * size, right_end, size, capacity[RIGHT])
            mask = ours.real[:, :, None] & theirs.real[:, None, :]
            ahead = theirs.index[:, None, :] - (ours.index + shift[:, None])[:, :, None]
            for distance, limit in zip((-ahead, ahead), loop.reach):
                mask = mask if limit is None else mask & (distance <= limit)
            tiles = [theirs.read(x) if side == RIGHT else x for side, x in zip(loop.inputs, given)]
            axes = [None if side == SHARED else 0 for side in (LEFT, *loop.inputs)]
            return theirs, list(jax.vmap(loop.function, axes)(mask, *tiles))

        # The totals are this tile of each left output, and the whole of each other output.
        def add_pair(number: jax.Array | int, totals: list[jax.Array]) -> list[jax.Array]:
            theirs, tiles = pair(number)
            if loop.merge:
                return list(jax.vmap(loop.merge)(totals, tiles))
            return [
                theirs.add(total, tile)
                if side == RIGHT
                else total + (tile if side == LEFT else tile.sum(0)).astype(total.dtype)
                for side, total, tile in zip(loop.outputs, totals, tiles)
            ]

        totals = [
            jnp.zeros_like(output, shape=ours.index.shape + output.shape[1:])
            if side == LEFT
            else output
            for side, output in zip(loop.outputs, outputs)
        ]
        if loop.one_right_tile:
            totals = add_pair(0, totals)
        else:
            totals = jax.lax.fori_loop(jnp.int32(0), pairs[step], add_pair, totals)
        return [
            ours.add(output, total) if side == LEFT else total
            for side, output, total in zip(loop.outputs, outputs, totals)
        ]

    wide = [
        x if side == LEFT else x.astype(accumulator(x.dtype))
        for side, x in zip(loop.outputs, zeros)
    ]
    outputs = jax.lax.fori_loop(jnp.int32(0), steps, left_tile, wide)
    return [output.astype(zero.dtype) for output, zero in zip(outputs, zeros)]


def _abstract(left: _Operand, right: _Operand, *arrays: _Operand, loop: TileSum) -> list[_Operand]:
    zeros = _each_member(functools.partial(_zero_outputs, loop), loop)
    return list(jax.make_jaxpr(zeros)(*arrays).out_avals)


def _lower(context: _Operand, *arguments: _Operand, loop: TileSum) -> _Operand:
    """The loop stays on one device, so it drops what `shard_map` adds to its inputs' types."""

    def local(aval: _Operand) -> _Operand:
        placement = {"sharding": aval.sharding} if hasattr(aval, "sharding") else {}
        return jax.core.ShapedArray(aval.shape, aval.dtype, **placement)

    context = context.replace(avals_in=[*map(local, context.avals_in)])
    return mlir.lower_fun(_run, multiple_results=True)(context, *arguments, loop=loop)


def _restricted(
    loop: TileSum, mask: jax.Array, tiles: Sequence[jax.Array | None], free: Sequence[int]
) -> Callable[..., list[jax.Array]]:
    """`loop.function` as a function of the inputs numbered `free`, with the others as `tiles`."""

    def function(*given: jax.Array) -> list[jax.Array]:
        chosen = dict(zip(free, given))
        return list(loop.function(mask, *(chosen.get(i, tile) for i, tile in enumerate(tiles))))

    return function


def _jvp(
    primals: Sequence[_Operand], tangents: Sequence[_Operand], *, loop: TileSum
) -> tuple[_Operand, _Operand]:
    assert loop.merge is None
    tangents, count = tangents[2:], len(loop.inputs)
    free = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def derivative(mask: jax.Array, *tiles: jax.Array) -> PyTree:
        function = _restricted(loop, mask, tiles[:count], free)
        return jax.jvp(function, tuple(tiles[i] for i in free), tiles[count:])[1]

    inputs = loop.inputs + tuple(loop.inputs[i] for i in free)
    linear = dataclasses.replace(loop, function=derivative, inputs=inputs)
    return loop(*primals), linear(*primals, *(tangents[i] for i in free))


def _transpose(
    cotangents: Sequence[_Operand],
    left: _Operand,
    right: _Operand,
    *arrays: _Operand,
    loop: TileSum,
) -> list[_Operand]:
    free = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    known = [i for i in range(len(arrays)) if i not in free]
    avals = [arrays[i].aval for i in free]

    def transposed(mask: jax.Array, *tiles: jax.Array) -> PyTree:
        given = dict(zip(known, tiles))
        function = _restricted(loop, mask, [given.get(i) for i in range(len(loop.inputs))], free)
        zeros = [
            jnp.zeros_like(
                mask, aval.dtype, loop.tile_shape(loop.inputs[i], aval.shape[loop.batch_axes :])
            )
            for i, aval in zip(free, avals)
        ]
        return jax.vjp(function, *zeros)[1](list(tiles[len(known) :]))

    results = dataclasses.replace(
        loop,
        function=transposed,
        inputs=tuple(loop.inputs[i] for i in known) + loop.outputs,
        outputs=tuple(loop.inputs[i] for i in free),
    )(left, right, *(arrays[i] for i in known), *map(ad.instantiate_zeros, cotangents))
    return [None, None, *map(dict(zip(free, results)).get, range(len(arrays)))]


def _batch(
    arguments: Sequence[_Operand], axes: Sequence[int | None], *, loop: TileSum
) -> tuple[_Operand, _Operand]:
    """The members lie along a first axis of every array, so each device keeps those that it has."""
    stacked = jax.vmap(lambda *members: members, tuple(axes))(*arguments)
    results = dataclasses.replace(loop, batch_axes=loop.batch_axes + 1)(*stacked)
    return results, [0] * len(results)


_primitive = jax.extend.core.Primitive("treekit_tile_sum")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch


def matmul(x: Packed, w: Packed) -> Packed:
    """Rows times a shared matrix, or each times its own."""

    def mismatch(shapes: str = f"{x.shape} and {w.shape}") -> TreeError:
        return tree_error(
            None,
            f"the shapes {shapes} can't be multiplied.",
            "For r of shape (rows, None, d), pass w as [d, e] or [rows, d, e], or as a Ragged of "
            "d-long rows. To contract a ragged axis, use (a * b).sum(axis).",
        )

    if x.shape[-1] is None or not w.ndim or w.shape[-1] is None or w.depth > x.depth:
        raise mismatch()
    if w.depth and w.shape[-2] is None:
        w = _as_matrices(w, x.shape[-1])
    if w.shape[-min(w.ndim, 2)] != x.shape[-1]:
        raise mismatch()
    batch = w.values.shape[:-2]
    if any(size != 1 for size in batch[1:]) or w.ndim > x.ndim:
        raise mismatch()
    elements = Padding.of(len(x.values), [x.values])
    values = elements.extend(x.values)
    if not w.depth and math.prod(batch) == 1:
        shared = reshaped(w.values, w.values.shape[-2:])
        return x._replace(values=elements.cut(_times_shared(values, shared, x.used())))
    if w.depth:
        x, matrices = matched(x, w)
    elif batch[0] == x.rows:
        matrices = w.values
    else:
        raise mismatch()
    matrices = reshaped(matrices, (len(matrices), *matrices.shape[-2:]))
    if w.depth == x.depth:
        return x._replace(values=_elementwise.map_elements(jnp.matmul, x, [x.values, matrices]))
    rows = Padding.of(len(matrices), [matrices])
    offsets = _offsets.with_rows(x.spans(w.depth), rows.size)
    size = max(math.prod(matrices.shape[1:]), 1)
    # Each lane has a copy of its matrix. Together they fit a CPU's cache, or the values' size.
    room, most = (2**18, 64) if _segments.on_cpu() else (values.size, ACCELERATOR_LANES)
    lanes = max(1, min(most, room // size))
    # A large matrix pays for its copy with a tall tile.
    tallest = max(64, min(1024, math.isqrt(size) // 2))
    tile = tile_size(elements.size, rows.count, smallest=4, largest=tallest)
    products = _times_own(values, rows.extend(matrices), offsets, tile, lanes)
    return x._replace(values=elements.cut(products))


def _as_matrices(w: Packed, height: int) -> Packed:
    """`w` with its innermost rows, which must each be `height` long, as dense matrices."""
    *outer, offsets = w.tight()
    rows, lengths = len(offsets) - 1, _offsets.lengths_of(offsets)
    real = namespace(offsets).arange(rows, dtype=np.int32) < (outer[-1][-1] if outer else rows)
    cause = f"matrix {{row}} has {{length}} rows, but it multiplies vectors of size {height}."
    remedy = f"In r @ w with a Ragged w, give every row of w the length {height}."
    offsets = unless(offsets, real & (lengths != height), cause, remedy, length=lengths)
    values = Packed((offsets,), w.values).zeroed(rows * height)
    return Packed(w.levels[:-1], reshaped(values, (rows, height, values.shape[-1])))


@jit()
def _times_shared(values: jax.Array, matrix: jax.Array, used: Array) -> jax.Array:
    in_use = below(used, len(values))
    return where(in_use, jnp.tensordot(where(in_use, values), matrix, 1))


@jit(3, 4)
def _times_own(
    values: jax.Array, matrices: jax.Array, offsets: Array, tile: int, lanes: int
) -> jax.Array:
    loop = TileSum(_tile_product, (LEFT, RIGHT), (LEFT,), (tile, 1), lanes, one_right_tile=True)
    return loop(*varying_alike(offsets, indices(len(matrices) + 1), values, matrices))[0]


def _tile_product(mask: jax.Array, values: jax.Array, matrix: jax.Array) -> list[jax.Array]:
    dtype = jnp.result_type(values, matrix)
    wide = accumulator(dtype)
    return [jnp.tensordot(values.astype(wide), matrix[0].astype(wide), 1).astype(dtype)]

"""Attention within rows, a tile of scores at a time."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import Array, PyTree, dtype_kind
from treekit._core.errors import tree_error
from treekit._core.leaves import show_array
from treekit._core.paths import show_value
from treekit.ragged import _dataflow, _known, _offsets, _segments, _tiles
from treekit.ragged._array import Ragged, close_ragged, open_array
from treekit.ragged._elementwise import keys_of
from treekit.ragged._host import MAX_ELEMENTS, Padding
from treekit.ragged._known import is_traced, jit, unless
from treekit.ragged._merged import Merged, through
from treekit.ragged._mesh import on_its_mesh
from treekit.ragged._offsets import Packed, matched, with_lengths_of
from treekit.ragged._tiles import ACCELERATOR_LANES, LEFT, RIGHT, SHARED, TileSum
from treekit.ragged._values import one_key, to_operand, where


@on_its_mesh
def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: int | None = None,
    *,
    bias: Callable[[jax.Array, jax.Array, jax.Array], ArrayLike] | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
) -> Ragged:
    """Scaled dot-product attention in which each row sees only itself.

    >>> x = tk.ragged.Ragged.from_rows([np.ones((3, 2, 4)), np.ones((1, 2, 4))])
    >>> tk.ragged.attention(x, x, x, causal=True).shape
    (2, None, 2, 4)

    The shapes are `(rows, None, heads, d)`; with more ragged levels, the rows are the innermost
    ones. `k` and `v` have the same lengths, and their number of heads divides `q`'s. `q` may have
    other lengths, and a query in a row with no keys gives 0. `scale` multiplies the scores, and is
    `d ** -0.5` by default.

    With `causal`, a query sees no later key. With `window`, it sees the keys that are fewer than
    `window` places away: with both, itself and the `window - 1` before it. Either way, a row may
    have fewer queries than keys. They are then its last positions, as in decoding with a cache.

    `bias(head, query_position, key_position)` is added to the scaled score. It takes three scalars,
    and what it closes over, such as T5's table, gets a gradient. `dropout` is the share of the
    weights to drop, as chosen by the PRNG `key`.
    """
    if isinstance(q, Merged):
        options = {"bias": bias, "dropout": dropout, "key": key}
        return through(attention, q, k, v, causal, scale, window, **options)
    queries, keys, values = map(open_array, (q, k, v))
    _check_shapes(queries, keys, values)
    reach = _reach(bool(causal), window)
    keys, v_values = matched(keys, values)
    queries = with_lengths_of(queries, keys, queries.depth - 1)
    left = queries.tight()[-1]
    right = _offsets.with_rows(keys.tight()[-1], len(left) - 1)
    if reach != (None, None):
        left = _no_longer(left, right, queries.depth)
    arrays = [queries.values, keys.values, v_values]
    ours, theirs, rows = (Padding.of(n, arrays) for n in (*map(len, arrays[:2]), len(left) - 1))
    height, width = (_tiles.tile_size(side.size, rows.count, 16, 64) for side in (ours, theirs))
    left, right = (_offsets.with_rows(offsets, rows.size) for offsets in (left, right))
    padded = ours.extend(queries.values), theirs.extend(keys.values), theirs.extend(v_values)
    lanes = ACCELERATOR_LANES
    if _segments.on_cpu():
        # One large tile keeps a CPU busy. Small ones would leave it waiting on the loop.
        lanes = 1 if min(height, width) == 64 else 32
    else:  # The host launches each step of the loop, so there are half as many.
        width = min(2 * width, max(theirs.size, 1))
    scale = queries.values.shape[-1] ** -0.5 if scale is None else _checked_scale(scale)
    traced, tables = (None, []) if bias is None else _traced_bias(bias)
    rate = _checked_rate(dropout, key)
    plan = _Settings(reach, (height, width), lanes, traced, rate, _tiles.matmul_precision())
    key = one_key(key) if plan.dropout else None
    result = _attend(plan, left, right, *padded, scale, key, tables)
    return close_ragged(queries._replace(values=ours.cut(result)))


def _no_longer(left: Array, right: Array, axis: int) -> Array:
    """The queries' offsets, checked to have no row that is longer than the keys' is."""
    if is_traced(left, right) and _known.never_longer(left, right):
        return left
    queries, keys = _offsets.lengths_of(left), _offsets.lengths_of(right)
    cause = f"the lengths along axis {axis} differ: "
    cause += "row {row} has {queries} queries, and only {keys} keys."
    remedy = (
        "With causal=True or a window, the queries are the last positions of the keys' row. "
        "Add the new keys and values to the cache first."
    )
    return unless(left, queries > keys, cause, remedy, queries=queries, keys=keys)


class _Settings(NamedTuple):
    reach: tuple[int | None, int | None]
    tile: tuple[int, int]
    lanes: int
    bias: _dataflow.Staged | None
    dropout: float
    precision: Any


class _Inputs(NamedTuple):
    """The loop's arrays, or a tile of each. Queries and keys each have positions and seeds."""

    scale: Any
    q: Any
    k: Any
    v: Any
    positions: Any
    seeds: Any
    tables: Any  # what the bias closes over


def _traced_bias(bias: Callable[..., ArrayLike]) -> tuple[_dataflow.Staged, list[jax.Array]]:
    """The program of `bias`, and the arrays that it closes over."""
    remedy = "Pass a function that gives one number: lambda head, q, k: -slopes[head] * abs(q - k)."
    if not callable(bias):
        raise tree_error(None, f"bias is {show_value(bias)}.", remedy)
    traced = _dataflow.trace(bias, [jax.ShapeDtypeStruct((), np.int32)] * 3)[0]
    results = traced.out_avals
    if [(x.shape, dtype_kind(x.dtype) in ("float", "integer")) for x in results] != [((), True)]:
        shown = ", ".join(show_array(x.shape, x.dtype) for x in results)
        raise tree_error(None, f"bias returns {shown or None}.", remedy)
    return _dataflow.Staged.of(traced)


def _checked_rate(dropout: float, key: object) -> float:
    if not isinstance(dropout, numbers.Real) or not 0 <= dropout <= 1:
        cause = f"dropout={show_value(dropout)} is not a share of the weights."
        raise tree_error(None, cause, "Give a number from 0 to 1 that is not traced.")
    if dropout and key is None:
        raise tree_error(None, "dropout needs a PRNG key.", "Pass key=, or dropout=0.0.")
    return float(dropout)


def _reach(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, 0 if causal else None
    if not isinstance(window, int | np.integer) or isinstance(window, bool) or window < 1:
        cause = f"window={show_value(window)} is not a number of keys."
        remedy = "Give an int of 1 or more that is not traced, or None for no limit."
        raise tree_error(None, cause, remedy)
    distance = min(int(window) - 1, MAX_ELEMENTS)
    return distance, 0 if causal else distance


def _checked_scale(scale: ArrayLike) -> Any:
    array = to_operand(scale)
    if array.ndim or dtype_kind(array.dtype) not in ("float", "integer"):
        raise tree_error(None, f"scale is {show_value(scale)}.", "Give one real number.")
    return array


def _check_shapes(q: Packed, k: Packed, v: Packed) -> None:
    if not (
        q.depth == k.depth == v.depth > 0
        and q.values.ndim == k.values.ndim == v.values.ndim == 3
        and q.shape[0] == k.shape[0] == v.shape[0]
        and q.values.shape[2] == k.values.shape[2] > 0
        and k.values.shape[1] == v.values.shape[1] > 0
        and q.values.shape[1] % k.values.shape[1] == 0
    ):
        raise tree_error(
            None,
            f"attention can't take q, k and v of shapes {q.shape}, {k.shape} and {v.shape}.",
            "Pass Ragged arrays of shape (rows, None, heads, d), where k and v have q's heads or a "
            'divisor of them. repack(x, "b t (h d) -> b t h d", h=1) makes an axis of heads.',
        )
    if any(jnp.iscomplexobj(array.values) for array in (q, k, v)):
        raise tree_error(None, "attention can't take complex numbers.", "Pass real ones.")


@jit(0)
def _attend(
    plan: _Settings,
    left: Array,
    right: Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: ArrayLike,
    key: jax.Array | None,
    tables: list[jax.Array],
) -> jax.Array:
    dtype = jnp.result_type(q, k, v)
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
    q, k, v = (array.astype(_segments.accumulator(dtype)) for array in (q, k, v))
    positions = seeds = None
    if plan.bias is not None:
        queries, keys = _segments.Segments.of(left, len(q)), _segments.Segments.of(right, len(k))
        earlier = (jnp.diff(right) - jnp.diff(left)) * int(plan.reach != (None, None))
        positions = queries.positions + queries.spread(earlier), keys.positions
    if key is not None:
        # By each element's index, so that neither capacity changes what is dropped.
        draw: Any = jax.vmap(lambda own: jax.random.bits(own, (2, q.shape[1]), np.uint32))
        bits = draw(keys_of(key, max(len(q), len(k))))
        seeds = bits[: len(q), 0], bits[: len(k), 1]
    # Scaling tile by tile saves a copy of `q`, and keeps the spare capacity out of gradients.
    inputs = _Inputs(jnp.asarray(scale, q.dtype), q, k, v, positions, seeds, tables)
    arrays, structure = jax.tree.flatten(inputs)
    weighted, total, _ = _softmax_sums(plan, structure, *_tiles.varying_alike(left, right, *arrays))
    return (weighted / where(total != 0, total, 1)[..., None]).astype(dtype)


def _loop(plan: _Settings, structure: Any, given_peak: bool) -> TileSum:
    """The loop that finds each query's peak as it goes, or the one that takes it first."""
    inputs = structure.unflatten([SHARED] * structure.num_leaves)
    both = LEFT, RIGHT
    sides = _Inputs(
        SHARED, LEFT, RIGHT, RIGHT, inputs.positions and both, inputs.seeds and both, inputs.tables
    )

    def function(mask: jax.Array, *tiles: jax.Array) -> list[jax.Array]:
        return _sums(plan, mask, structure.unflatten(tiles[given_peak:]), *tiles[:given_peak])

    return TileSum(
        function,
        (LEFT,) * given_peak + tuple(jax.tree.leaves(sides)),
        (LEFT,) * (3 - given_peak),
        plan.tile,
        plan.lanes,
        plan.reach,
        merge=None if given_peak else _merge,
        precision=plan.precision,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _softmax_sums(plan: _Settings, structure: Any, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Each query's sums of `exp(score - peak) * v` and of `exp(score - peak)`, and its `peak`.

    `arrays` are the offsets of each side, then the leaves of the `_Inputs`.
    """
    return tuple(_loop(plan, structure, given_peak=False)(*arrays))


@_softmax_sums.defjvp
def _softmax_sums_jvp(plan: _Settings, structure: Any, primals: PyTree, tangents: PyTree) -> PyTree:
    # The peak cancels from the result, so it counts as a constant. Given it, the sums are plain.
    left, right, *inputs = primals
    weighted, total, peak = _softmax_sums(plan, structure, *primals)
    plain = functools.partial(_loop(plan, structure, given_peak=True), left, right, peak)
    _, changes = jax.jvp(plain, inputs, list(tangents[2:]))
    return (weighted, total, peak), (*changes, jnp.zeros_like(peak))


def _sums(
    plan: _Settings, mask: jax.Array, tiles: _Inputs, *given_peak: jax.Array
) -> list[jax.Array]:
    """Scores have the axes: key head, query, query head within the key head's group, key."""
    q, k, groups = tiles.q, tiles.k, tiles.k.shape[1]

    def by_group(array: jax.Array) -> jax.Array:
        return array.reshape(len(array), groups, -1, *array.shape[2:]).swapaxes(0, 1)

    def by_query(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1).reshape(*q.shape[:2], *array.shape[3:])

    grouped = (q * tiles.scale).reshape(len(q), groups, -1, q.shape[2])
    # einsum picks orders of axes that cost a transposition for each tile.
    scores = jax.lax.dot_general(grouped, k, (((3,), (2,)), ((1,), (1,))))
    if plan.bias is not None:
        scores += by_group(_bias(plan.bias, mask, tiles)).astype(scores.dtype)
    scores = jnp.where(mask[None, :, None, :], scores, -jnp.inf)
    if given_peak:
        peak = by_group(*given_peak)
    else:
        peak = scores.max(-1)
        peak = where(peak != -jnp.inf, peak)
    weights = kept = jnp.exp(scores - peak[..., None])
    if plan.dropout:
        kept = weights * by_group(_dropout(plan.dropout, *tiles.seeds)).astype(weights.dtype)
    weighted = jax.lax.dot_general(kept, tiles.v, (((3,), (0,)), ((0,), (1,))))
    return [*map(by_query, [weighted, weights.sum(-1), peak][: 3 - len(given_peak)])]


def _bias(program: _dataflow.Staged, mask: jax.Array, tiles: _Inputs) -> jax.Array:
    """For each query, head and key. A pair that is masked stands in as the first that is not."""
    pairs = jnp.broadcast_arrays(tiles.positions[0][:, None], tiles.positions[1][None])
    pairs = [jnp.where(mask, each, each.ravel()[mask.argmax()]) for each in pairs]
    tables = [  # With no pair at all, even a derivative that is NaN must count for nothing.
        jnp.where(mask.any(), table, jax.lax.stop_gradient(table)) for table in tiles.tables
    ]
    one: Callable[..., PyTree] = functools.partial(program, tables)
    for axes in (None, 0, 0), (0, None, None), (None, 0, 0):
        one = jax.vmap(one, axes)
    biases: jax.Array = one(_segments.indices(tiles.q.shape[1]), *pairs)[0]
    return biases


def _dropout(rate: float, query_seeds: jax.Array, key_seeds: jax.Array) -> jax.Array:
    """Each weight's factor, by a hash of its two seeds, so the backward pass finds the same."""
    bits = query_seeds[:, :, None] ^ key_seeds.T[None]
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(multiplier)
    is_kept = bits >> np.uint32(8) >= np.uint32(round(rate * 2**24))
    return jnp.where(is_kept, 1 / ((1 - rate) or 1), 0)


def _merge(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> list[jax.Array]:
    # A total of zero means that no key has been seen, and then the peak means nothing.
    peaks = [where(total != 0, peak, -jnp.inf) for _, total, peak in (first, second)]
    peak = jnp.maximum(*peaks)
    peak = where(peak != -jnp.inf, peak)
    a, b = (jnp.exp(each - peak) for each in peaks)
    return [a[..., None] * first[0] + b[..., None] * second[0], a * first[1] + b * second[1], peak]

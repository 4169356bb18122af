"""Attention within rows, a tile of scores at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.dtypes import Array, PyTree, dtype_kind
from treekit._core.errors import tree_error
from treekit._core.paths import show_value
from treekit.ragged import _offsets, _segments
from treekit.ragged._array import Ragged, close_ragged, open_array
from treekit.ragged._known import jit
from treekit.ragged._packed import Packed, matched, with_lengths_of
from treekit.ragged._tiles import ACCELERATOR_LANES, LEFT, RIGHT, TileSum, tile_size, varying_alike
from treekit.ragged._values import to_jax, where


def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: int | None = None,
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
    """
    query, key, value = map(open_array, (q, k, v))
    _check_shapes(query, key, value)
    reach = _reach(bool(causal), window)
    key, values = matched(key, value)
    query = with_lengths_of(query, key, query.depth - 1)
    left = query.tight()[-1]
    right = _offsets.with_rows(key.tight()[-1], len(left) - 1)
    if reach != (None, None):
        left = _offsets.no_longer(left, right, query.depth)
    height, width = (tile_size(len(x.values), len(left) - 1, 16, largest=64) for x in (query, key))
    tile = height, width
    lanes = ACCELERATOR_LANES
    if _segments.on_cpu():
        # One large tile keeps a CPU busy. Small ones would leave it waiting on the loop.
        lanes = 1 if min(tile) == 64 else 32
    scale = query.values.shape[-1] ** -0.5 if scale is None else _checked_scale(scale)
    result = _attend(query.values, key.values, values, left, right, scale, reach, tile, lanes)
    return close_ragged(query._replace(values=result))


def _reach(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, 0 if causal else None
    if not isinstance(window, int | np.integer) or isinstance(window, bool) or window < 1:
        raise tree_error(
            None,
            f"window={show_value(window)} is not a number of keys.",
            "Give an int of 1 or more that is not traced, or None for no limit.",
        )
    distance = min(int(window) - 1, _offsets.MAX_ELEMENTS)
    return distance, 0 if causal else distance


def _checked_scale(scale: ArrayLike) -> jax.Array:
    array = to_jax(scale)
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


@jit(6, 7, 8)
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    left: Array,
    right: Array,
    scale: ArrayLike,
    reach: tuple[int | None, int | None],
    tile: tuple[int, int],
    lanes: int,
) -> jax.Array:
    dtype = jnp.result_type(q, k, v)
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)
    q, k, v = (array.astype(_segments.accumulator(dtype)) for array in (q, k, v))
    # Scaling tile by tile saves a copy of `q`, and keeps the spare capacity out of gradients.
    scales = jnp.full(len(q), scale, q.dtype)
    loop = functools.partial(TileSum, tile=tile, lanes=lanes, reach=reach)
    weighted, total, _ = _softmax_sums(loop, *varying_alike(left, right, scales, q, k, v))
    return (weighted / where(total != 0, total, 1)[..., None]).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax_sums(loop: Callable[..., TileSum], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Each query's sums of `exp(score - peak) * v` and of `exp(score - peak)`, and its `peak`.

    `arrays` are the offsets of each side, then the scales, `q`, `k` and `v`.
    """
    online = loop(_sums_and_peak, (LEFT, LEFT, RIGHT, RIGHT), (LEFT, LEFT, LEFT), merge=_merge)
    return tuple(online(*arrays))


@_softmax_sums.defjvp
def _softmax_sums_jvp(loop: Callable[..., TileSum], primals: PyTree, tangents: PyTree) -> PyTree:
    # The peak cancels from the result, so it counts as a constant. Given it, the sums are plain.
    left, right, *inputs = primals
    weighted, total, peak = _softmax_sums(loop, *primals)
    plain = loop(_sums, (LEFT, LEFT, LEFT, RIGHT, RIGHT), (LEFT, LEFT))
    _, changes = jax.jvp(functools.partial(plain, left, right, peak), inputs, list(tangents[2:]))
    return (weighted, total, peak), (*changes, jnp.zeros_like(peak))


def _scores(mask: jax.Array, scales: jax.Array, q: jax.Array, k: jax.Array) -> jax.Array:
    """Axes are: key head, query, query head within the key head's group, key."""
    grouped = (q * scales[:, None, None]).reshape(len(q), k.shape[1], -1, q.shape[2])
    # einsum picks orders of axes that cost a transposition for each tile.
    scores = jax.lax.dot_general(grouped, k, (((3,), (2,)), ((1,), (1,))))
    return jnp.where(mask[None, :, None, :], scores, -jnp.inf)


def _by_query(array: jax.Array) -> jax.Array:
    """From the first three axes of the scores to those of `q`: query, head."""
    groups, queries, members, *rest = array.shape
    return array.swapaxes(0, 1).reshape(queries, groups * members, *rest)


def _weigh(scores: jax.Array, peak: jax.Array, v: jax.Array) -> list[jax.Array]:
    weights = jnp.exp(scores - peak[..., None])
    weighted = jax.lax.dot_general(weights, v, (((3,), (0,)), ((0,), (1,))))
    return [_by_query(weighted), _by_query(weights.sum(-1))]


def _sums(mask: jax.Array, peak: jax.Array, *tiles: jax.Array) -> list[jax.Array]:
    scales, q, k, v = tiles
    peak = peak.reshape(len(q), k.shape[1], -1).swapaxes(0, 1)
    return _weigh(_scores(mask, scales, q, k), peak, v)


def _sums_and_peak(mask: jax.Array, *tiles: jax.Array) -> list[jax.Array]:
    scales, q, k, v = tiles
    scores = _scores(mask, scales, q, k)
    peak = scores.max(-1)
    peak = where(peak != -jnp.inf, peak)
    return [*_weigh(scores, peak, v), _by_query(peak)]


def _merge(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> list[jax.Array]:
    # A total of zero means that no key has been seen, and then the peak means nothing.
    peaks = [where(total != 0, peak, -jnp.inf) for _, total, peak in (first, second)]
    peak = jnp.maximum(*peaks)
    peak = where(peak != -jnp.inf, peak)
    a, b = (jnp.exp(each - peak) for each in peaks)
    return [a[..., None] * first[0] + b[..., None] * second[0], a * first[1] + b * second[1], peak]

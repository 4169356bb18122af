"""The offsets as a pytree leaf, sealed so that `jax.tree.map` can't turn them into other rows.

In the leaf, a checksum stands where the offsets are 0. Copying, stacking and `where` keep it, and
arithmetic and indexing break it. A broken leaf may still travel, as a template or a buffer that is
yet to be filled, but it can't be read.

Checking a traced leaf takes a host callback, so a leaf that a transformation hands over is trusted:
it was checked on the other side. One that failed there is weakly typed, and `jit` sees that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core import compat, jaxprs
from treekit._core.dtypes import ALIGNMENT, Array, HostArray, aligned_empty, fetch
from treekit._core.errors import TreeError, tree_error
from treekit._core.leaves import is_deleted
from treekit.ragged import _known, _offsets
from treekit.ragged._host import adopt, is_weak
from treekit.ragged._known import Notes, checked, is_traced, jit, namespace

_offsets_of = Notes[Array]()
_leaf_of = Notes["weakref.ref[jax.Array]"]()
_accepted_for = Notes[int]()  # the capacity with which a leaf was let in


class Origin:
    """The trace that flattened a `Ragged`. It is no part of the structure, so it equals None."""

    __slots__ = ("result", "trace")

    def __init__(self, trace: object) -> None:
        self.trace = trace
        self.result: Callable[[], object] = type(None)
        """Gives the last `Ragged` that the trace's program computed, if that is still alive."""

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Origin)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


origin_of = Notes[Origin]()
"""`jit` builds its first result a second time, and flattens that twin outside the trace to get the
structure of all later results. The twin keeps the origin, or each call would wait for a check."""


def origin(ragged: object = None) -> Origin | None:
    return Origin(jaxprs.current_trace()) if jaxprs.is_tracing() else origin_of.get(ragged)


def is_new(leaf: object) -> bool:
    """Whether it is an array that no `Ragged` has held, unlike one that a loop only passes on."""
    return type(leaf) in compat.CONCRETE_ARRAY_TYPES and _accepted_for.get(leaf) is None


def holds_offsets(leaf: object) -> TypeGuard[Array]:
    """Whether `leaf` has the type of offsets, or of a stack of them."""
    return (
        isinstance(leaf, jax.Array | np.ndarray)
        and isinstance(leaf.dtype, np.dtype)
        and leaf.dtype.kind in "iu"
        and leaf.shape[-1:] > (0,)
    )


def seal(offsets: Array, capacity: int) -> jax.Array:
    """The leaf for valid int32 `offsets`."""
    known = _leaf_of.get(offsets)
    if known and (leaf := known()) is not None and not is_deleted(leaf):
        return leaf
    if is_traced(offsets):
        leaf = _known.like(_seal_traced(jnp.asarray(offsets)), offsets)
        _offsets_of.setdefault(leaf, offsets)
    else:
        leaf = adopt(_sealed(np.asarray(offsets)))
        _remember(leaf, np.asarray(offsets))
    _accepted_for.setdefault(leaf, capacity)
    return leaf


def unseal(leaf: Array, capacity: int) -> Array:
    """The int32 offsets that `leaf` stands for, or an error."""
    if not is_traced(leaf):
        known = remembered(leaf, capacity)
        return _remember(leaf, _unseal_concrete(fetch(leaf), capacity)) if known is None else known
    if (offsets := _offsets_of.get(leaf)) is not None:
        return offsets
    if is_weak(leaf):
        return _known.like(_unseal_traced(_checked(leaf, capacity, may_be_blank=False)), leaf)
    offsets = _known.like(_unseal_traced(leaf), leaf)
    _leaf_of.setdefault(offsets, weakref.ref(leaf))  # type: ignore[arg-type]
    return offsets


def remembered(leaf: Any, capacity: int) -> HostArray | None:
    """The offsets of a concrete leaf that was seen to be whole, if they fit."""
    offsets = _offsets_of.get(leaf)
    is_known = type(offsets) is np.ndarray and offsets.ndim == 1 and offsets[-1] <= capacity
    return offsets if is_known and not leaf.is_deleted() else None  # type: ignore[return-value]


def _of_any_leaf(change: Callable[[Any], Array]) -> Callable[[object], object]:
    """`change` for whatever a `Ragged` holds. The leaf stays where it is."""

    def changed(leaf: object) -> object:
        if not holds_offsets(leaf) or is_deleted(leaf):
            return leaf
        if is_traced(leaf) or not getattr(leaf, "is_fully_addressable", True):
            return jit()(change)(leaf)
        host = np.asarray(leaf, np.int32)
        return leaf if ((new := change(host)) == host).all() else _placed_like(leaf, new)

    return changed


@_of_any_leaf
def to_stored(leaf: Array) -> Any:
    """The leaf for a file, where zeros would mean empty rows. So a blank one has -1 instead."""
    return namespace(leaf).where(leaf.any(-1, keepdims=True), leaf, np.int32(-1))


@_of_any_leaf
def from_stored(leaf: Array) -> Any:
    """Undo `to_stored`. Version 0.2 stored plain offsets, which are all zero for empty rows."""
    return namespace(leaf).where((leaf == -1).all(-1, keepdims=True), np.int32(0), _sealed(leaf))


def plain(given: object) -> object:
    """Offsets that a user gives, who may have read a sealed leaf out of a checkpoint."""
    if not holds_offsets(given) or given.dtype != np.int32:
        return given
    if is_traced(given):
        return _known.like(_plain_traced(given), given)
    return _plain(fetch(given))


def accept(leaf: object, capacity: int, flattened_in: Origin | None) -> object:
    """What a `Ragged` keeps when a tree tool rebuilds it around `leaf`."""
    if not holds_offsets(leaf):
        return leaf
    if (accepted := _accepted_for.get(leaf)) is not None and accepted <= capacity:
        return leaf
    here = origin()
    is_handed_over = (here and here.trace) != (flattened_in and flattened_in.trace)
    if not is_traced(leaf) and (is_weak(leaf) or not is_handed_over):
        leaf = leaf if is_deleted(leaf) else _accept_concrete(leaf, capacity)
        if is_weak(leaf) or not isinstance(leaf, jax.Array):
            return leaf
    elif not is_handed_over:
        marked = compat.as_weak(_checked(leaf, capacity, may_be_blank=True))
        leaf = _known.like(marked, leaf)
    _accepted_for.setdefault(leaf, capacity)
    return leaf


def _accept_concrete(leaf: Array, capacity: int) -> Array:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        # Each process vouches for its own members, since gathering them would need all at once.
        blocks = [np.asarray(shard.data) for shard in leaf.addressable_shards]
        if not blocks or blocks[0].shape[-1] != leaf.shape[-1]:
            return leaf
        host = np.concatenate(blocks) if leaf.ndim > 1 else blocks[0]
    else:
        host = np.asarray(leaf)
    host = host.astype(np.int32)
    is_old = _is_unsealed(host)
    with jax.ensure_compile_time_eval():
        if not ((_is_sealed(host) | is_old) & (_plain(host)[..., -1:] <= capacity)).all():
            return leaf if is_weak(leaf) else compat.as_weak(jnp.asarray(leaf))
        if is_old.any() and host.shape == leaf.shape:
            return _placed_like(leaf, _sealed(_plain(host)))
        return jnp.asarray(leaf, np.int32) if is_weak(leaf) else leaf


def _placed_like(leaf: Array, host: Array) -> Array:
    return adopt(host, leaf) if isinstance(leaf, jax.Array) else host


def _unseal_concrete(leaf: HostArray, capacity: int) -> HostArray:
    narrow = leaf.astype(np.int32)
    is_whole = (_is_sealed(narrow) | _is_unsealed(narrow)) & (narrow == leaf)
    if not is_whole.all():
        raise _explain(leaf[~is_whole.all(-1)][0, 0])
    offsets = np.asarray(_plain(narrow))
    for member in offsets.reshape(-1, offsets.shape[-1]):
        _offsets.valid_offsets(member, capacity)
    return offsets


def _remember(leaf: Array, offsets: HostArray) -> HostArray:
    if offsets.ctypes.data % ALIGNMENT or not offsets.flags.c_contiguous:  # JAX would copy them.
        offsets, unaligned = aligned_empty(offsets.shape, offsets.dtype), offsets
        offsets[...] = unaligned
    if isinstance(leaf, jax.Array):  # A NumPy array may yet be written to.
        _offsets_of.setdefault(leaf, offsets)
        _leaf_of.setdefault(offsets, weakref.ref(leaf))
    return offsets


def _checksum(offsets: Array) -> Array:
    """Odd, past the last offset, and small enough to go through float32 with the offsets."""
    xp, word = namespace(offsets), np.uint32
    places = xp.arange(1, 2 * offsets.shape[-1], 2, dtype=word)
    weights = (places * word(0x9E3779B1))[(None,) * (offsets.ndim - 1)]
    mixed = ((offsets.astype(word) + word(1)) * weights).sum(-1, dtype=word, keepdims=True)
    digest = (mixed ^ (mixed >> word(15))) * word(0x85EBCA6B) >> word(13)
    checksum: Array = offsets[..., -1:] + (digest | word(1 << 19)).astype(np.int32)
    return checksum | np.int32(1)


def _sealed(offsets: Array) -> Any:
    return namespace(offsets).where(offsets == 0, _checksum(offsets), offsets)


def _unsealed(leaf: Array) -> Array:
    leaf = leaf.astype(np.int32)
    offsets: Array = namespace(leaf).where(leaf == leaf[..., :1], np.int32(0), leaf)
    return offsets


def _is_sealed(leaf: Array) -> Any:
    return leaf[..., :1] == _checksum(_unsealed(leaf))


def _is_unsealed(leaf: Array) -> Any:
    """Plain offsets, as version 0.2 stored them. All zeros are what `zeros_like` leaves."""
    return (leaf[..., :1] == 0) & (leaf.any(-1, keepdims=True) | (leaf.shape[-1] == 1))


def _plain(leaf: Array) -> Any:
    return namespace(leaf).where(_is_sealed(leaf), _unsealed(leaf), leaf)


_seal_traced: Callable[[jax.Array], jax.Array] = jit()(_sealed)
_unseal_traced, _plain_traced = jit()(_unsealed), jit()(_plain)


@jit(1, 2)
def _checked(leaf: Array, capacity: int, may_be_blank: bool) -> Array:
    narrow = leaf.astype(np.int32)
    is_whole = _is_sealed(narrow) & (_unsealed(narrow)[..., -1:] <= capacity)
    if may_be_blank or leaf.shape[-1] == 1:
        is_whole |= ~narrow.any(-1, keepdims=True)
    # XLA would cancel one term that is added to every offset, and the check with it.
    zero = checked(np.zeros((), np.int32), ~is_whole.all(), _explain)
    return narrow + zero * jax.lax.broadcasted_iota(np.int32, leaf.shape, leaf.ndim - 1)


def _explain(start: int | None = None) -> TreeError:
    cause = "this Ragged's offsets were changed along with its values, as by jax.tree.map"
    remedy = (
        "Use r.map(function), r[rows] or r.with_values(values). Over a tree of them, give "
        "jax.tree.map is_leaf=lambda x: isinstance(x, Ragged)."
    )
    if start:
        cause += f": they start at {start}, not at 0 or at their checksum"
    elif start == 0:
        remedy += " If all rows are meant to be empty, call Ragged(*jax.tree.leaves(r))."
    return tree_error(None, f"{cause}.", remedy)

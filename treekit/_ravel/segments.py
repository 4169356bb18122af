"""Which segment of the vector each leaf takes. It knows nothing of the tree around the leaves."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np
from jax.sharding import Sharding

from treekit._core.bits import plain_dtype, plain_shape
from treekit._core.dtypes import DType, Shape, canonical, dtype_kind, float_format
from treekit._core.errors import tree_error
from treekit._core.leaves import LeafType
from treekit._core.paths import Path
from treekit._ravel import placement

P = ParamSpec("P")
R = TypeVar("R")
PathOf = Callable[[int], Path]
"""The path of the nth leaf in the vector, for a message."""
Encoding = Literal["numbers", "real", "bytes"]
"""What the vector holds. With "real", a complex number takes two places: real, then imaginary."""

_MOST_KEPT = 128
_lock = threading.Lock()
_in_use: weakref.WeakValueDictionary[Hashable, Segments] = weakref.WeakValueDictionary()


class Segments:
    """The leaves' types and offsets, and the programs that have been compiled for them.

    Make one with `Segments.of`. Layouts with like leaves then hold the same object, so what is
    compiled for one serves all, and lasts as long as any of them.
    """

    def __init__(
        self,
        types: tuple[LeafType, ...],
        dtype: DType,
        size: int,
        encoding: Encoding,
        is_numpy: bool,
        batch_dims: int,
    ) -> None:
        self.types, self.dtype, self.size = types, dtype, size
        self.encoding, self.is_numpy = encoding, is_numpy
        self.batch_dims = batch_dims
        """How many leading axes the types' shardings have and their shapes lack."""
        self.shardings = tuple(dict.fromkeys(t.sharding for t in types if t.sharding is not None))
        self.is_spread = any(map(placement.is_spread, self.shardings))
        self.shapes, self.leaf_dtypes = [t.shape for t in types], [t.dtype for t in types]
        held = {t: as_held(t, encoding) for t in set(types)}
        self.held = [held[t] for t in types]
        """Each leaf as the vector holds it, before any cast."""
        self.counts = [math.prod(t.shape) for t in self.held]
        self.offsets = [0, *itertools.accumulate(self.counts)]
        self.padding = size - self.offsets[-1]
        self.cuts = list(map(slice, self.offsets, self.offsets[1:]))
        self.places = [(cut, leaf.shape) for cut, leaf in zip(self.cuts, self.held)]
        self.jax_indices = [i for i, t in enumerate(types) if t.kind == "jax"]
        self.numpy_indices = [i for i, t in enumerate(types) if t.kind != "jax"]
        self.scalar_indices = [i for i, t in enumerate(types) if t.kind == "numpy scalar"]
        self.is_uniform = all(t.dtype == dtype for t in held)
        """Whether every leaf has the vector's dtype, so that nothing is cast."""
        wide = [types.index(t) for t in held if t.kind == "jax" and _is_wide(t.dtype)]
        self._needs_x64 = wide or ([0] if types and not is_numpy and _is_wide(dtype) else [])
        self._kept: dict[Hashable, Any] = {}
        self._pinned: set[Hashable] = set()

    @classmethod
    def of(
        cls,
        types: tuple[LeafType, ...],
        dtype: DType,
        pad_to: int = 1,
        encoding: Encoding = "numbers",
        is_numpy: bool = False,
        batch_dims: int = 0,
    ) -> Segments:
        """Each type's kind is what its leaf comes back as: "jax", "numpy" or "numpy scalar"."""
        counts = {t: math.prod(as_held(t, encoding).shape) for t in set(types)}
        size = -(-sum(map(counts.__getitem__, types)) // pad_to) * pad_to
        is_spread = any(placement.is_spread(t.sharding) for t in counts)
        key = (types, dtype, size, encoding, is_numpy, batch_dims if is_spread else 0)
        with _lock:
            return _in_use.get(key) or _in_use.setdefault(key, cls(*key))

    def pin(self) -> None:
        """Never drop what has been compiled so far."""
        with _lock:
            self._pinned.update(self._kept)

    def require_x64_if_wide(self, path_of: PathOf) -> None:
        """A layout may be made with x64 on and used with it off, as in another process."""
        if self._needs_x64 and canonical(np.dtype(np.float64)) != np.float64:
            cause = "the layout was made for 64-bit JAX arrays, and x64 is now off."
            raise tree_error(path_of(min(self._needs_x64)), cause, "Turn on jax_enable_x64.")

    def leaf_shardings(self, leading: Shape) -> list[Sharding | None]:
        moved = self._moved_shardings(leading)
        return [t.sharding and moved[t.sharding] for t in self.types]

    def vector_sharding(self, leading: Shape) -> Sharding | None:
        shardings = self._moved_shardings(leading).values()
        return placement.vector_sharding(shardings, leading, self.size)

    def _moved_shardings(self, leading: Shape) -> dict[Sharding, Sharding]:
        return {s: placement.with_leading_axes(s, self.batch_dims, leading) for s in self.shardings}


def kept(make: Callable[Concatenate[Segments, P], R]) -> Callable[Concatenate[Segments, P], R]:
    """Like `lru_cache`, but results are kept on the `Segments`, where no other can evict them."""

    def get(segments: Segments, /, *arguments: P.args, **_: P.kwargs) -> R:
        key = (make, arguments)
        found: R | None = segments._kept.get(key)
        if found is None:
            found = make(segments, *arguments, **_)
            with _lock:
                spare = [old for old in segments._kept if old not in segments._pinned]
                if len(spare) >= _MOST_KEPT:
                    del segments._kept[spare[0]]
                found = segments._kept.setdefault(key, found)
        return found

    return get


def as_held(leaf: LeafType, encoding: Encoding) -> LeafType:
    """A leaf with a last axis for its bytes, or for its real and imaginary parts."""
    if encoding == "bytes" and leaf.dtype != np.uint8:
        return leaf._replace(shape=(*leaf.shape, _byte_count(leaf.dtype)), dtype=np.dtype(np.uint8))
    if is_paired(leaf.dtype, encoding):
        return leaf._replace(shape=(*leaf.shape, 2), dtype=float_format(leaf.dtype).dtype)
    return leaf


def is_paired(dtype: DType, encoding: Encoding) -> bool:
    return encoding == "real" and dtype_kind(dtype) == "complex"


@functools.lru_cache(maxsize=256)
def _byte_count(dtype: DType) -> int:
    return math.prod(plain_shape((), dtype)) * plain_dtype(dtype).itemsize


def _is_wide(dtype: DType) -> bool:
    return dtype in (np.int64, np.uint64, np.float64, np.complex128)

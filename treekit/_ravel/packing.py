"""Where each leaf lies in the vector. It knows nothing of the tree around the leaves."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treekit._core.bits import plain_dtype, plain_shape
from treekit._core.errors import tree_error
from treekit._core.paths import Path
from treekit._ravel import placement
from treekit._ravel.specs import LeafSpec, canonical

PathOf = Callable[[int], Path]
"""The path of the packing's nth leaf, for a message."""


class Packing:
    """Trees with the same leaves share one, and so share whatever has been compiled for it."""

    def __init__(
        self,
        specs: tuple[LeafSpec, ...],
        dtype: np.dtype[Any],
        pad_to: int,
        as_bytes: bool,
        is_numpy: bool,
        batch_dims: int,
    ) -> None:
        self.specs, self.dtype, self.as_bytes, self.is_numpy = specs, dtype, as_bytes, is_numpy
        self.shardings = tuple(dict.fromkeys(s.sharding for s in specs if s.sharding is not None))
        self.is_spread = any(map(placement.is_spread, self.shardings))
        self.batch_dims = batch_dims if self.is_spread else 0
        """How many leading axes the specs' shardings have and their shapes lack."""
        self.counts = [element_count(spec, as_bytes) for spec in specs]
        self.offsets = [0, *itertools.accumulate(self.counts)]
        self.padding = -self.offsets[-1] % pad_to
        self.size = self.offsets[-1] + self.padding
        self.dtypes = frozenset(spec.dtype for spec in specs)
        self.shapes = [spec.shape for spec in specs]
        self.leaf_dtypes = [spec.dtype for spec in specs]
        self.jax_indices = [i for i, spec in enumerate(specs) if spec.home == "jax"]
        self.numpy_indices = [i for i, spec in enumerate(specs) if spec.home != "jax"]
        self.scalar_indices = [i for i, spec in enumerate(specs) if spec.home == "numpy scalar"]
        self.cuts = [
            (slice(start, stop), spec.shape)
            for start, stop, spec in zip(self.offsets, self.offsets[1:], specs)
        ]
        self.is_uniform = self.dtypes <= {dtype}
        """Whether every leaf has the vector's dtype, so that nothing is cast."""
        wide = {dtype for dtype in self.dtypes if _is_wide(dtype)}
        held = [i for i in self.jax_indices if specs[i].dtype in wide] if wide else []
        self._needs_x64 = held or ([0] if specs and not is_numpy and _is_wide(dtype) else [])
        self._key = (specs, dtype, self.size, as_bytes, is_numpy, self.batch_dims)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Packing) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> Any:
        specs = tuple(spec._replace(sharding=None) for spec in self.specs)
        return Packing, (specs, self.dtype, self.size or 1, self.as_bytes, self.is_numpy, 0)

    def require_x64_if_wide(self, path_of: PathOf) -> None:
        """A layout may be planned with x64 on and used with it off, as in another process."""
        if self._needs_x64 and canonical(np.float64) != np.float64:
            cause = "the layout was planned with 64-bit JAX arrays, and x64 is now off."
            raise tree_error(path_of(self._needs_x64[0]), cause, "Turn on jax_enable_x64.")

    def leaf_shardings(self, leading: tuple[int, ...]) -> list[Any]:
        moved = self._moved_shardings(leading)
        return [moved.get(spec.sharding) for spec in self.specs]

    def vector_sharding(self, leading: tuple[int, ...]) -> Any:
        return placement.vector_sharding(
            self._moved_shardings(leading).values(), leading, self.size
        )

    def _moved_shardings(self, leading: tuple[int, ...]) -> dict[Any, Any]:
        return {s: placement.with_leading_axes(s, self.batch_dims, leading) for s in self.shardings}


def _is_wide(dtype: Any) -> bool:
    return str(dtype) in ("int64", "uint64", "float64", "complex128")


def element_count(spec: LeafSpec, as_bytes: bool) -> int:
    """How many of the vector's elements a leaf takes."""
    return math.prod(spec.shape) * (bytes_per_element(spec.dtype) if as_bytes else 1)


@functools.lru_cache(maxsize=256)
def bytes_per_element(dtype: Any) -> int:
    return math.prod(plain_shape((), dtype)) * int(plain_dtype(dtype).itemsize)

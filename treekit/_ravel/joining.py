"""The warm path of a ravel: one compiled call, with JAX's dispatch checking the leaves."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax

from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._ravel import host, strategy, traced
from treekit._ravel.exactness import is_exact_cast
from treekit._ravel.packing import Packing

_CHUNK = 512
_MOST_TO_COMPILE = 1024


class _NotAsPlannedError(Exception):
    pass


class Joiner:
    """Counts a packing's ravels and, once they have paid for it, takes them over.

    It serves many small JAX leaves that need no check of their values and no placing.
    """

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        types = list(zip(packing.shapes, packing.leaf_dtypes))
        self._chunks = [tuple(types[i : i + _CHUNK]) for i in range(0, len(types), _CHUNK)]
        self.calls_left = strategy.MOST_UNCOMPILED_CALLS
        self._serves = (
            bool(types)
            and not (packing.numpy_indices or packing.shardings)
            and (packing.as_bytes or all(is_exact_cast(d, packing.dtype) for d in packing.dtypes))
            and packing.size * packing.dtype.itemsize < 8 * host.SMALL_BYTES
            and sum(map(len, set(self._chunks))) <= _MOST_TO_COMPILE
        )

    def __call__(self, leaves: Sequence[Any]) -> Any:
        """The vector, or None if the long way must make it or say why it can't."""
        self.calls_left -= 1  # a race between threads only shifts the moment
        forced = strategy.current()
        is_due = self.calls_left < 0 if forced == "auto" else forced == "compiled"
        if not (is_due and self._serves and CONCRETE_ARRAY_TYPES.issuperset(map(type, leaves))):
            return None
        if leaves[0].shape != self._packing.shapes[0]:  # a batch: spare it a failing trace
            return None
        *chunks, last = self._programs
        try:
            if chunks:
                starts = range(0, len(leaves), _CHUNK)
                leaves = [join(*leaves[i : i + _CHUNK]) for join, i in zip(chunks, starts)]
            return last(*leaves)
        except (_NotAsPlannedError, ValueError, RuntimeError):
            return None

    @functools.cached_property
    def _programs(self) -> list[Any]:
        packing = self._packing

        def program(types: Any, padding: int) -> Any:
            def ravel_chunk(*leaves: Any) -> Any:
                if types is not None and tuple((x.shape, x.dtype) for x in leaves) != types:
                    raise _NotAsPlannedError
                return traced.concatenate(
                    leaves, (), packing.dtype, packing.as_bytes, padding, differentiable=False
                )

            return jax.jit(ravel_chunk)

        if len(self._chunks) == 1:
            return [program(self._chunks[0], packing.padding)]
        shared = {types: program(types, 0) for types in set(self._chunks)}
        return [*map(shared.get, self._chunks), program(None, packing.padding)]


joiner = functools.lru_cache(maxsize=128)(Joiner)

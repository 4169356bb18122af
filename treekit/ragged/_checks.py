"""Checks that raise at once on concrete arrays, and at run time on traced ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treekit._core.compat import is_tracer
from treekit._core.errors import TreeError

P = ParamSpec("P")
T = TypeVar("T")
Array = jax.Array | np.ndarray
"""Offsets and what comes from them stay in NumPy for as long as they are concrete."""


def jit(*static: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with these static arguments, as a decorator that keeps the function's type."""
    return lambda function: jax.jit(function, static_argnums=static)


def is_traced(*arrays: object) -> bool:
    return any(map(is_tracer, arrays))


def namespace(*arrays: object) -> Any:
    """NumPy where it can serve: it compiles nothing, and its results stay concrete under `jit`."""
    return jnp if is_traced(*arrays) else np


def checked(offsets: Any, bad: Any, explain: Callable[..., TreeError], *evidence: Any) -> Any:
    """`offsets`, unless `bad`: then raise `explain(*evidence)`, with the evidence as NumPy arrays.

    XLA drops a check that no output depends on, so go on with the offsets that this returns.
    """
    if is_traced(bad):
        return offsets + _zero_or_raise(explain, bad, evidence)
    if bad:
        raise explain(*map(np.asarray, evidence))
    return offsets


@functools.partial(jax.jit, static_argnums=0)
def _zero_or_raise(explain: Callable[..., TreeError], bad: Any, evidence: Sequence[Any]) -> Any:
    def fail(bad: Any, evidence: Sequence[Any]) -> None:
        first = tuple(np.argwhere(np.asarray(bad))[0])
        raise explain(*(np.asarray(array)[first] for array in evidence))

    @jax.custom_batching.custom_vmap
    def guard(bad: Any, evidence: Sequence[Any]) -> Any:
        zero = jax.ShapeDtypeStruct((), np.int32)
        return jax.lax.cond(
            bad.any(), lambda: jax.pure_callback(fail, zero, bad, evidence), lambda: np.int32(0)
        )

    # A batched `cond` would run both branches, so the whole batch shares one predicate.
    @guard.def_vmap
    def guard_batch(size: int, batched: Any, *arguments: Any) -> tuple[Any, bool]:
        def with_batch_axis(array: Any, has_one: bool) -> Any:
            return array if has_one else jnp.broadcast_to(array, (size, *array.shape))

        return guard(*jax.tree.map(with_batch_axis, list(arguments), list(batched))), False

    return guard(bad, evidence)

"""Checks that raise at once on concrete arrays, and at run time on traced ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treekit._core.compat import is_tracer
from treekit._core.dtypes import Array, PyTree
from treekit._core.errors import TreeError

P = ParamSpec("P")
T = TypeVar("T")
Explain = Callable[..., TreeError]


def jit(*static: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with these static arguments, as a decorator that keeps the function's type."""
    return lambda function: jax.jit(function, static_argnums=static)


def is_traced(*arrays: object) -> bool:
    return any(map(is_tracer, arrays))


def namespace(*arrays: object) -> ModuleType:
    """NumPy where it can serve: it compiles nothing, and its results stay concrete under `jit`."""
    return jnp if is_traced(*arrays) else np


def checked(
    offsets: Array, bad: Array | np.bool_ | bool, explain: Explain, *evidence: ArrayLike
) -> Array:
    """`offsets`, unless `bad`: then raise `explain(*evidence)`, with the evidence as NumPy arrays.

    XLA drops a check that no output depends on, so go on with the offsets that this returns.
    """
    if is_traced(bad):
        return offsets + _zero_or_raise(explain, bad, evidence)
    if bad:
        raise explain(*map(np.asarray, evidence))
    return offsets


@jit(0)
def _zero_or_raise(explain: Explain, bad: ArrayLike, evidence: Sequence[ArrayLike]) -> jax.Array:
    def fail(bad: Array, evidence: Sequence[Array]) -> None:
        first = tuple(np.argwhere(np.asarray(bad))[0])
        raise explain(*(np.asarray(array)[first] for array in evidence))

    @jax.custom_batching.custom_vmap
    def guard(bad: jax.Array, evidence: Sequence[jax.Array]) -> PyTree:
        zero = jax.ShapeDtypeStruct((), np.int32)
        return jax.lax.cond(
            bad.any(), lambda: jax.pure_callback(fail, zero, bad, evidence), lambda: np.int32(0)
        )

    # A batched `cond` would run both branches, so the whole batch shares one predicate.
    @guard.def_vmap
    def guard_batch(size: int, batched: PyTree, *arguments: PyTree) -> tuple[jax.Array, bool]:
        def with_batch_axis(array: jax.Array, has_one: bool) -> jax.Array:
            return array if has_one else jnp.broadcast_to(array, (size, *array.shape))

        return guard(*jax.tree.map(with_batch_axis, list(arguments), list(batched))), False

    return jnp.asarray(guard(jnp.asarray(bad), [*map(jnp.asarray, evidence)]))

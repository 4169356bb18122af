"""What `vmap` over an explicit mesh axis needs of the arrays that an operation makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from treekit._core import compat, jaxprs
from treekit._core.dtypes import Array

P = ParamSpec("P")
T = TypeVar("T")


def _explicit_mesh(array: Any) -> Any:
    sharding = compat.explicit_sharding(array) if compat.is_tracer(array) else None
    return sharding and sharding.mesh


def on_its_mesh(operation: Callable[P, T]) -> Callable[P, T]:
    """Unless the caller has set a mesh, `operation` runs on that of its first argument."""

    @functools.wraps(operation)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        first = arguments[0] if arguments and jaxprs.is_tracing() else ()
        for array in first if isinstance(first, list | tuple) else [first]:
            mesh = _explicit_mesh(getattr(array, "_offsets", None))
            if mesh is not None and jax.sharding.get_abstract_mesh().empty:
                with jax.sharding.use_abstract_mesh(mesh):
                    return operation(*arguments, **options)
        return operation(*arguments, **options)

    return run


def sharded_alike(arrays: Sequence[Any], among: Sequence[Array]) -> Sequence[Any]:
    """`arrays`, each with a copy for every member of a `vmap` over which `among` are sharded."""
    sharded = [array for array in among if _explicit_mesh(array) is not None]
    if len(arrays) < 2 or not sharded:
        return arrays
    either = sum(array[:1].sum() for array in sharded) < 0
    return [jax.lax.select(either, x, x) for x in map(jnp.asarray, arrays)]

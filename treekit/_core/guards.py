"""A check of values that works under `jit`, `grad` and `vmap`, by waiting until they exist."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treekit._core import compat
from treekit._core.dtypes import Array, HostArray, in_device_memory

_Test = Callable[..., jax.Array | bool]


class _Action(NamedTuple):
    """What to do with arrays once they have values. To every derivative it is the identity."""

    now: Callable[..., Sequence[Array]]
    compiled: Callable[..., Sequence[jax.Array]]
    """It is also told the number of `devices` that the program spans."""


def guard(
    arrays: Sequence[Array], is_suspect: _Test, verify: Callable[..., object]
) -> list[jax.Array]:
    """`arrays` as they are, once `verify(*arrays)` has seen their values and not raised.

    A compiled program calls `verify`, with NumPy arrays, only if `is_suspect(*arrays)` is true.
    If that is Python's False, the program has no callback. Both must allow for leading axes, which
    `vmap` adds. XLA drops a check that no output depends on, so go on with the arrays returned.
    """

    def now(*values: Array) -> Sequence[Array]:
        verify(*(x if isinstance(x, jax.Array) else np.asarray(x) for x in values))
        return values

    return _bind(arrays, _Action(now, functools.partial(_verify_when_run, is_suspect, verify)))


def adjust(array: jax.Array, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """An elementwise `function` that changes next to nothing, so that it can count as linear."""
    return _bind([array], _adjustment(function))[0]


@functools.cache  # JAX lowers equal actions once
def _adjustment(function: Callable[[jax.Array], jax.Array]) -> _Action:
    def apply(values: jax.Array, devices: int = 1) -> list[jax.Array]:
        return [function(values)]

    return _Action(apply, apply)


def _bind(arrays: Sequence[Array], action: _Action) -> list[jax.Array]:
    arrays = [in_device_memory(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
    return list(_guard_p.bind(*arrays, action=action))


def _verify_when_run(
    is_suspect: _Test,
    verify: Callable[..., object],
    *arrays: jax.Array,
    devices: int,
) -> list[jax.Array]:
    def on_host(*values: Array) -> HostArray:
        verify(*map(np.asarray, values))
        return np.ones(1, bool)

    def call_host(*values: jax.Array) -> Any:
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((1,), bool), *values)

    def ask_host() -> Any:
        return (call_host(*arrays) if devices == 1 else _on_each(devices, call_host, arrays)).all()

    if (must_ask := is_suspect(*arrays)) is False:
        return list(arrays)
    has_passed = jax.lax.cond(must_ask, ask_host, lambda: np.True_)
    return [jnp.where(has_passed, array, np.zeros((), array.dtype)) for array in arrays]


def _on_each(devices: int, function: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
    """JAX calls back from one device. If only that one raised, the others would wait for ever."""
    meshes = (getattr(getattr(x.aval, "sharding", None), "mesh", None) for x in arrays)
    mesh = next((mesh for mesh in meshes if mesh is not None and mesh.size == devices), None)
    if mesh is None:
        mesh = Mesh(np.array(jax.devices()[:devices]), ("devices",))
    elif compat.has_axes(mesh, "Explicit"):
        arrays = [compat.constrain(x, NamedSharding(mesh, PartitionSpec())) for x in arrays]
    specs = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(mesh.axis_names)}
    home = jax if hasattr(jax, "shard_map") else import_module("jax.experimental.shard_map")
    return home.shard_map(function, mesh=mesh, **specs)(*arrays)


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, action: _Action) -> Any:
    # Inside `shard_map` or `pmap` there is no count, and each device calls back for itself.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    return mlir.lower_fun(action.compiled, multiple_results=True)(context, *arrays, devices=devices)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, action: _Action
) -> tuple[list[jax.Array], list[int | None]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    return _bind(moved, action), [axis and 0 for axis in axes]


# As a primitive it stays out of the derivatives, and a batch shares one `cond`.
_guard_p = jax.extend.core.Primitive("treekit_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(lambda *arrays, action: action.now(*arrays))
_guard_p.def_abstract_eval(lambda *arrays, action: arrays)
ad.primitive_jvps[_guard_p] = lambda primals, tangents, action: (_bind(primals, action), tangents)
ad.primitive_transposes[_guard_p] = lambda cotangents, *_, action: cotangents
batching.primitive_batchers[_guard_p] = _batch
compat.allow_in_shard_map(_guard_p)
mlir.register_lowering(_guard_p, _lower)

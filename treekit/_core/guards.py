"""A check of values that works under `jit`, `grad` and `vmap`, by waiting until they exist."""

from __future__ import annotations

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


class _Check(NamedTuple):
    is_suspect: Callable[..., jax.Array]
    verify: Callable[..., object]


def guard(
    arrays: Sequence[Array], is_suspect: Callable[..., jax.Array], verify: Callable[..., object]
) -> list[jax.Array]:
    """`arrays` as they are, once `verify(*arrays)` has seen their values and not raised.

    A compiled program calls `verify`, with NumPy arrays, only if `is_suspect(*arrays)` is true.
    Both must allow for leading axes, which `vmap` adds. XLA drops a check that no output depends
    on, so go on with the arrays that this returns.
    """
    arrays = [in_device_memory(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
    return list(_guard_p.bind(*arrays, check=_Check(is_suspect, verify)))


def _verify_now(*arrays: Array, check: _Check) -> Sequence[Array]:
    check.verify(
        *(array if isinstance(array, jax.Array) else np.asarray(array) for array in arrays)
    )
    return arrays


def _verify_when_run(*arrays: jax.Array, check: _Check, devices: int) -> list[jax.Array]:
    def verify(*values: Array) -> HostArray:
        check.verify(*map(np.asarray, values))
        return np.ones(1, bool)

    def call_host(*values: jax.Array) -> Any:
        return jax.pure_callback(verify, jax.ShapeDtypeStruct((1,), bool), *values)

    def ask_host() -> Any:
        return (call_host(*arrays) if devices == 1 else _on_each(devices, call_host, arrays)).all()

    has_passed = jax.lax.cond(check.is_suspect(*arrays), ask_host, lambda: np.True_)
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


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, check: _Check) -> Any:
    # Inside `shard_map` or `pmap` there is no count, and each device calls back for itself.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    lower = mlir.lower_fun(_verify_when_run, multiple_results=True)
    return lower(context, *arrays, check=check, devices=devices)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, check: _Check
) -> tuple[list[jax.Array], list[int | None]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    return guard(moved, *check), [axis and 0 for axis in axes]


# As a primitive it is the identity to every derivative, and a batch shares one `cond`.
_guard_p = jax.extend.core.Primitive("treekit_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(_verify_now)
_guard_p.def_abstract_eval(lambda *arrays, check: arrays)
ad.primitive_jvps[_guard_p] = lambda primals, tangents, check: (guard(primals, *check), tangents)
ad.primitive_transposes[_guard_p] = lambda cotangents, *_, check: cotangents
batching.primitive_batchers[_guard_p] = _batch
compat.allow_in_shard_map(_guard_p)
mlir.register_lowering(_guard_p, _lower)

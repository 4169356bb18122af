"""Everything that differs between the supported versions of JAX."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import tree_util
from jax.typing import DTypeLike

_registry: Any = tree_util.default_registry
_LEAF = tree_util.tree_structure(0)

flatten_one_level: Callable[[Any], Any] = _registry.flatten_one_level
"""`(children, data)` of a JAX node; None for a leaf."""


def flatten_one_level_with_keys(node: object) -> tuple[Sequence[object], Sequence[object], object]:
    """`(key entries, children, data)` of a registered class. Not for JAX's built-in containers."""
    if hasattr(_registry, "flatten_one_level_with_keys"):
        keyed, data = _registry.flatten_one_level_with_keys(node)
        keyed = list(keyed)
        return [entry for entry, _ in keyed], [child for _, child in keyed], data
    children, data = flatten_one_level(node)
    children = list(children)
    # A node that is its own child would send JAX round for ever.
    if not any(child is node for child in children):
        keyed, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda value: value is not node)
        if len(keyed) == len(children):
            return [path[0] for path, _ in keyed], children, data
    return [tree_util.FlattenedIndexKey(i) for i in range(len(children))], children, data


def unflattener(cls: type, data: object, arity: int) -> Callable[[Sequence[object]], Any]:
    """What closes a node of a registered class around its children, as JAX does."""
    make = getattr(tree_util.PyTreeDef, "from_node_data_and_children", None)
    if make is not None and not issubclass(cls, tuple):  # it takes any namedtuple for a plain one
        return make(_registry, (cls, data), [_LEAF] * arity).unflatten  # type: ignore[no-any-return]
    # Every version can unpickle a treedef, which is a list of nodes with the root last.
    treedef: Any = tree_util.PyTreeDef.__new__(tree_util.PyTreeDef)
    root = (_registration_kind(cls), arity, data, cls, arity, arity + 1)
    treedef.__setstate__((_registry, [*[_pickled_root(0)] * arity, root]))
    return treedef.unflatten  # type: ignore[no-any-return]


def is_registered_dataclass(cls: type) -> bool:
    """Whether `register_dataclass` registered it, so that its children are its attributes."""
    return _registration_kind(cls) != _registration_kind(tree_util.Partial)


def _pickled_root(tree: object) -> Any:
    treedef: Any = tree_util.tree_structure(tree, is_leaf=lambda value: value is not tree)
    return treedef.__getstate__()[1][-1]


@functools.lru_cache(maxsize=1024)
def _registration_kind(cls: Any) -> int:
    """JAX's number for `register_dataclass`'s classes, or for all others. A blank one tells which.

    The first kind only reads attributes, so flattens once the blank has them all.
    """
    with contextlib.suppress(Exception):
        blank = blank_instance(cls)
        while True:
            try:
                return int(_pickled_root(blank)[0])
            except AttributeError as error:
                if error.obj is not blank or hasattr(blank, str(error.name)):
                    raise
                object.__setattr__(blank, str(error.name), None)
                object.__getattribute__(blank, str(error.name))
    return int(_pickled_root(tree_util.Partial(abs))[0])


def blank_instance(cls: Any) -> Any:
    """An instance with no attributes, made without running any of the class's code."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [None] * len(getattr(cls, "_fields", ())))
    return next(base for base in (dict, list, object) if issubclass(cls, base)).__new__(cls)


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _concrete_array_types() -> frozenset[type]:
    """JAX exports no name for the class of its arrays, and making one would start a backend."""
    extensions = [
        module for name, module in sys.modules.copy().items() if name.startswith("jaxlib")
    ]
    found = {vars(module).get("ArrayImpl") for module in extensions}
    return frozenset(cls for cls in found if isinstance(cls, type))


CONCRETE_ARRAY_TYPES = _concrete_array_types()

COMMITTED = "committed" if hasattr(jax.Array, "committed") else "_committed"


def is_committed(array: object) -> bool:
    """Whether someone chose a concrete array's devices. JAX moves any other as it needs."""
    return getattr(array, COMMITTED, False)  # in older JAX, keys may wrap a NumPy array


def concatenate(parts: Sequence[Any], axis: int) -> jax.Array:
    if jax.__version_info__ >= (0, 10) or jax.device_count() == 1:
        return jax.lax.concatenate(parts, axis)
    # On a mesh of several axes, older partitioners add up the copies of a concatenate's operands.
    *starts, size = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    shape = (*parts[0].shape[:axis], size, *parts[0].shape[axis + 1 :])
    joined = jax.lax.full(shape, 0, parts[0].dtype)
    for start, part in zip(starts, parts):
        joined = jax.lax.dynamic_update_slice_in_dim(joined, part, start, axis)
    return joined


def to_narrow_integer(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    if array.ndim == 0 and jax.__version_info__ < (0, 5):
        # XLA would move an earlier reshape after the cast, and then refuse to reshape an int4.
        barrier: Any = jax.lax.optimization_barrier
        array = barrier(array)
    return array.astype(dtype)


def as_weak(array: Any) -> Any:
    """`array` with a weak type, as a Python number has."""
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=explicit_sharding(array)
    )


def explicit_sharding(array: Any) -> Any:
    """The sharding in an array's type, if it is on a mesh with explicit axes; else None."""
    sharding = getattr(array.aval, "sharding", None)
    return sharding if sharding is not None and has_axes(sharding.mesh, "Explicit") else None


def has_axes(mesh: object, axis_type: str) -> bool:
    return any(kind.name == axis_type for kind in getattr(mesh, "axis_types", None) or ())


_abstract_mesh: Callable[[], Any] = getattr(jax.sharding, "get_abstract_mesh", lambda: None)


def is_under_mesh() -> bool:
    return not getattr(_abstract_mesh(), "empty", True)


def may_be_in_shard_map() -> bool:
    """Older versions can't tell."""
    return _abstract_mesh() is None or has_axes(_abstract_mesh(), "Manual")


def constrain(array: Any, sharding: Any) -> Any:
    """Give a traced array a `NamedSharding`, whatever the types of its mesh's axes."""
    if has_axes(_abstract_mesh(), "Manual"):
        return array  # inside shard_map, each device has its own block
    mesh = sharding.mesh
    if not has_axes(mesh, "Explicit"):
        return jax.lax.with_sharding_constraint(array, sharding)
    typed = {n for n, kind in zip(mesh.axis_names, mesh.axis_types) if kind.name == "Explicit"}
    # A mesh that has both kinds of axis leaves its automatic ones to the compiler.
    return jax.sharding.reshard(array, _only_axes(sharding, typed))


def _only_axes(sharding: jax.sharding.NamedSharding, names: set[str]) -> jax.sharding.NamedSharding:
    partition: Any = jax.sharding.PartitionSpec
    spec = [tuple(n for n in spec_axes(entry) if n in names) or None for entry in sharding.spec]
    return jax.sharding.NamedSharding(sharding.mesh, partition(*spec))


def spec_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def is_ref(value: object) -> bool:
    """A mutable array, whose values are `value[...]`."""
    return hasattr(jax, "Ref") and isinstance(value, jax.Ref)


def enable_x64(enabled: bool) -> Any:
    """A context that sets `jax_enable_x64` for this thread."""
    home: Any = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return home.enable_x64(enabled)


def keeping_bits(is_wide: bool) -> Any:
    """A context for work on a 64-bit array, which outlasts the `enable_x64` block that made it."""
    return enable_x64(True) if is_wide else contextlib.nullcontext()


def jit_converts(value: object) -> bool:
    """Whether `jit` takes a non-array: older versions call `__jax_array__`, newer take a `Ref`."""
    if not (hasattr(type(value), "__jax_array__") or is_ref(value)):
        return False
    try:
        jax.make_jaxpr(lambda leaf: None)(value)
    except (TypeError, ValueError):
        return False
    return True


_TRACE_SETTINGS = (
    "jax_debug_key_reuse",
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_threefry_partitionable",
)


def trace_settings() -> dict[str, str]:
    """The settings in force that are part of `jit`'s cache key, as text."""
    values = jax.config.values
    settings = {name: str(values[name]) for name in _TRACE_SETTINGS if name in values}
    return settings | {"mesh": str(_abstract_mesh())}


def static_arguments(jitted: Any) -> tuple[Sequence[int], Sequence[str]]:
    """The positions and names of a `jax.jit` function's static arguments. Others have none."""
    if type(jitted).__name__ != "PjitFunction":
        return (), ()
    state = jitted.__getstate__()  # the one place that has them in every version
    return state["static_argnums"], state["static_argnames"]


def current_mesh() -> jax.sharding.Mesh | None:
    """The mesh that `jax.set_mesh` has set, where JAX can tell."""
    try:
        mesh: jax.sharding.Mesh = jax.sharding.get_mesh()
    except (AttributeError, ValueError):  # It is new, and refuses to answer inside jit.
        return None
    return None if mesh.empty else mesh


SHARES_KERNELS = jax.__version_info__ >= (0, 10)
"""Whether XLA's CPU backend compiles identical kernels once."""


def hide_constants(scalars: list[Any]) -> list[jax.Array]:
    """Traced scalars whose values XLA won't build into the kernels that use them."""
    hide: Any = jax.lax.optimization_barrier
    if not scalars or jax.__version_info__ >= (0, 12):
        return list(hide(scalars))
    # Older versions see through a barrier by the time that they make kernels, but not a branch.
    zeros = [0 * scalar for scalar in scalars]
    return list(jax.lax.cond(hide(True), lambda: hide(scalars), lambda: hide(zeros)))


def allow_in_shard_map(primitive: Any) -> None:
    """Until types said which mesh axes a value varies over, each primitive needed two rules."""
    if jax.__version_info__ < (0, 6):
        shard_map = importlib.import_module("jax.experimental.shard_map")
        shard_map.register_standard_check(primitive)
        shard_map.register_standard_rewrite(primitive)


def may_be_split(tracer: Any) -> bool:
    """Whether a tracer is on a mesh with automatic axes, along which its type can't say more."""
    mesh: Any = getattr(getattr(tracer.aval, "sharding", None), "mesh", None)
    return has_axes(mesh, "Auto") and mesh.size > 1


def vary_alike(left: Any, right: Any) -> bool:
    """Whether two like arrays vary over the same axes of a `shard_map`. Older types don't say."""
    if not hasattr(jax, "typeof"):
        return True
    return bool(left.aval.update(weak_type=False) == right.aval.update(weak_type=False))

"""All that treekit assumes about other libraries' objects. It imports none of those libraries.

tests/core/test_libraries.py has a test for each assumption, which fails when the library changes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from treekit._core.dtypes import DType, HostArray, Shape, is_extension

_Function = TypeVar("_Function", bound=Callable[..., object])
VARIABLE_KEY = "value"
"""The key of an NNX variable's only child, which a name may leave off."""


def cached_by_class(function: _Function) -> _Function:
    """For what follows from a class's definition, which unlike its registration never changes."""
    return functools.lru_cache(maxsize=4096)(function)  # type: ignore[return-value]


@cached_by_class
def _is_from(cls: type, *packages: str) -> bool:
    modules = (getattr(base, "__module__", "") for base in cls.__mro__)  # a C++ class may lack it
    return any(f"{module}.".startswith(packages) for module in modules)


def _is_instance(value: object, module: str, name: str) -> bool:
    cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return cls is not None and isinstance(value, cls)


def is_meant_to_be_constant(cls: type) -> bool:
    """JAX's and optax's objects, such as `MultiSteps`, and linen modules. No one changes them."""
    is_jax = cls.__module__.partition(".")[0] in ("jax", "jaxlib", "optax")
    return is_jax or _is_from(cls, "flax.linen.module.")


def guards_its_static_data(cls: type) -> bool:
    """A library's own class, which never changes the lists and dicts in its static data."""
    return cls.__module__.startswith(("brax.", "penzai.", "lineax.", "diffrax.", "equinox._"))


def is_from_optax(function: object) -> bool:
    """What such a function closes over are hyperparameters, which a run is free to change."""
    return str(getattr(function, "__module__", "")).startswith("optax.")


@cached_by_class
def has_library_state(cls: type) -> bool:
    """Whether its private attributes are its library's own, which flattening drops on purpose."""
    return _is_from(cls, *_KEEP_THEIR_OWN_BOOKS)


_KEEP_THEIR_OWN_BOOKS = (
    *("flax.nnx.", "flax.core.", "equinox.", "jax.", "treekit."),
    *("distrax.", "numpyro.", "tensorflow_probability."),
)


# attrs


def is_frozen_attrs(cls: Any) -> bool:
    return getattr(cls.__setattr__, "__name__", "") == "_frozen_setattrs"


def blank_attrs_hash(cls: type) -> dict[str, None]:
    """The attribute in which an attrs class caches its hash, which `__init__` would have set."""
    return {"_attrs_cached_hash": None} if hasattr(cls, "_attrs_cached_hash") else {}


# NumPyro and distrax


def unordered_fields(cls: Any) -> Sequence[str] | None:
    """A NumPyro distribution's children, whose order is a set's, so changes with the process."""
    is_distribution = _is_from(cls, "numpyro.") and hasattr(cls, "gather_pytree_data_fields")
    return cls.gather_pytree_data_fields() if is_distribution else None


def borrows_methods(cls: type) -> bool:
    """distrax's objects may set `self.forward = self._inner.forward`.

    They flatten such a method as static data, so it would stay bound to the old values.
    """
    return _is_from(cls, "distrax.")


_BORROWED = "method of "


def unbind_methods(node: Any) -> Any:
    """A copy of a distrax object in which each borrowed method is only its name."""

    def unbind(value: Any) -> Any:
        owner = type(value.__self__) if isinstance(value, types.MethodType) else None
        names = [name for name, held in vars(node).items() if type(held) is owner]
        return f"{_BORROWED}{names[0]}.{value.__name__}" if len(names) == 1 else value

    twin = object.__new__(type(node))
    twin.__dict__ = {name: _below(unbind_methods, unbind(x)) for name, x in vars(node).items()}
    return twin


def bind_methods(node: Any) -> Any:
    """Undo `unbind_methods`, in place."""
    own = vars(node)
    _below(bind_methods, own)
    for name, value in own.items():
        if isinstance(value, str) and value.startswith(_BORROWED):
            own[name] = operator.attrgetter(value.removeprefix(_BORROWED))(node)
    return node


def _below(change: Callable[[Any], Any], value: object) -> Any:
    def is_object(item: object) -> bool:
        return borrows_methods(type(item)) and hasattr(item, "tree_flatten")

    return jax.tree.map(lambda x: change(x) if is_object(x) else x, value, is_leaf=is_object)


# Flax


def is_variable_state_of(value: Any, cls: type) -> bool:
    """Before Flax 0.11, `nnx.state` holds a `VariableState` that names the variable's class."""
    is_state = type(value).__name__ == "VariableState" and is_from_nnx(type(value))
    return is_state and issubclass(value.type, cls)


def is_nnx_object(value: object) -> bool:
    """A module, an optimiser or `Rngs`: what `nnx.split` takes apart, and a call may change."""
    return is_nnx_object_class(type(value))


def is_nnx_object_class(cls: type) -> bool:
    return _is_from(cls, "flax.nnx.pytreelib.", "flax.nnx.object.")


def split_nnx(objects: list[Any]) -> tuple[Callable[[Any], Any], Any]:
    """A function that makes copies of NNX objects, which share what these do, and its argument."""
    if not objects:
        return list, []
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(objects)
    return functools.partial(nnx.merge, graph), state


def flax_copy(value: Any) -> Any:
    """A copy of a Flax object with state, which the current trace may change; else None."""
    if is_nnx_object(value) or _is_instance(value, "flax.nnx", "Variable"):
        return sys.modules["flax.nnx"].clone(value)
    if not _is_instance(value, "flax.linen", "Module") or value.scope is None:
        return None
    module, variables = value.unbind()
    # Every stream of keys falls back on "params".
    return module.bind(variables, rngs={"params": jax.random.key(0)}, mutable=True)


def call_outside_linen(function: Callable[..., None], *arguments: object) -> None:
    """Call `function` such that a linen module that it makes joins no model of the user's."""
    if (linen := sys.modules.get("flax.linen")) is None:
        return function(*arguments)
    methods = {"__call__": linen.compact(lambda _: function(*arguments))}
    type("Apart", (linen.Module,), methods)(parent=None).init(jax.random.key(0))


def is_flax_trace_error(error: Exception) -> bool:
    """Whether a layer tried to change its state under a transformation that Flax didn't lift."""
    names = "TraceContextError", "JaxTransformError"
    return any(_is_instance(error, "flax.errors", name) for name in names)


@contextlib.contextmanager
def guarding_nnx_objects() -> Iterator[None]:
    """Undo what `nnx.jit` does to an object from outside the trace, however it was reached.

    It empties the object before it refuses to update it. Flax 0.10 leaves tracers in it instead.
    """
    objects, variables = [], []
    if nnx := sys.modules.get("flax.nnx"):
        objects = [(vars(x), vars(x).copy()) for x in _alive(vars(nnx).get("Pytree") or nnx.Object)]
        if "raw_value" in getattr(nnx.Variable, "__slots__", ()):
            variables = [(x, x.raw_value) for x in _alive(nnx.Variable)]
    try:
        yield
    finally:
        for attributes, before in objects:
            attributes.update({} if attributes else before)
        leaks = [
            (x, old)
            for x, old in variables
            if x.raw_value is not old and isinstance(x.raw_value, jax.core.Tracer)
        ]
        for variable, old in leaks:
            object.__setattr__(variable, "raw_value", old)
    if leaks:
        raise RuntimeError("it updates an NNX object that it wasn't passed")


def _alive(cls: type) -> list[Any]:
    # `isinstance` would ask each object for its `__class__`, which wakes lazy proxies.
    classes, objects = [cls], gc.get_objects()
    for each in classes:
        classes += type.__subclasses__(each)
    is_wanted = set(map(id, classes)).__contains__
    return list(itertools.compress(objects, map(is_wanted, map(id, map(type, objects)))))


def is_flax_id(value: object) -> bool:
    """Each linen module has its own, which says nothing about what the module computes."""
    return type(value).__module__ == "flax.ids"


def is_from_nnx(cls: type) -> bool:
    return _is_from(cls, "flax.nnx.")


def is_training_code(cls: type, field: str) -> bool:
    """A `TrainState`'s functions are handed the weights, whatever else they are bound to."""
    return field in ("apply_fn", "tx") and _is_from(cls, "flax.training.")


def has_pytree_order(cls: type) -> bool:
    """Whether a dataclass flattens in the order of its fields, static ones last."""
    return dataclasses.is_dataclass(cls) and (is_equinox(cls) or "_flax_dataclass" in vars(cls))


@cached_by_class
def fixed_keys(cls: Any) -> tuple[str, ...] | None:
    """The keys of every NNX variable, and of every `has_pytree_order` class with all fields set."""
    if _is_from(cls, "flax.nnx.variablelib."):
        return (VARIABLE_KEY,)
    if not has_pytree_order(cls):
        return None
    return tuple(field.name for field in dataclasses.fields(cls) if not is_static_field(field))


def is_static_field(field: dataclasses.Field[object]) -> bool:
    return bool(field.metadata.get("static") or not field.metadata.get("pytree_node", True))


# Equinox


def is_equinox(cls: type) -> bool:
    """Whether it is one of Equinox's classes, such as a module or what `filter_jit` gives."""
    return _is_from(cls, "equinox.")


def is_placeholder(leaf: object) -> bool:
    """Whether it is what `eqx.nn.Shared` leaves in the place of a tied weight. It holds nothing."""
    return _is_instance(leaf, "equinox.nn._shared", "SharedNode")


def equinox_statics(data: object) -> dict[str, Any] | None:
    """Equinox 0.11 wraps a module's static fields in an object. What that holds; else None."""
    if type(data).__name__ != "_FlattenedData":
        return None
    return {name: part for name, part in vars(data).items() if not name.startswith("wrapper_")}


def static_values(data: object) -> object:
    """A tuple that ends with the static fields, from the data of a `has_pytree_order` class."""
    return (equinox_statics(data) or {}).get("static_field_values", data)


def state_markers(node: object) -> Sequence[object] | None:
    """For Equinox's `State`, whose children have only positions, the marker of each child."""
    return node.tree_flatten()[1] if _is_instance(node, "equinox.nn", "State") else None  # type: ignore[attr-defined]


def index_marker(node: object) -> object | None:
    """For Equinox's `StateIndex`, the marker by which its layer finds its part of the `State`."""
    return vars(node)["marker"] if _is_instance(node, "equinox.nn", "StateIndex") else None


def marker_name(marker: object) -> str | None:
    """Newer versions mark a layer by its model's class and its path. The path; else None."""
    return marker[len(marker.split(".")[0].split("[")[0]) :] if isinstance(marker, str) else None


# PyTorch


def is_tensor(value: object) -> bool:
    return is_tensor_class(type(value))


@cached_by_class
def is_tensor_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_dtype(dtype: Any) -> DType:
    """NumPy's dtype for a torch dtype. One that NumPy lacks, and any other value, stays."""
    name = str(dtype).removeprefix("torch.")
    is_known = type(dtype).__module__ == "torch" and name in np.sctypeDict
    return np.dtype(name) if is_known else dtype


def tensor_shape(tensor: Any) -> Shape:
    """An axis is -1 if a nested tensor's rows may differ along it, or it has no length yet."""
    if _is_uninitialized(tensor):
        return (-1,)
    if tensor.is_nested and tensor.layout == sys.modules["torch"].strided:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(length if isinstance(length, int) else -1 for length in tensor.shape)


def _is_uninitialized(tensor: object) -> bool:
    return _is_instance(tensor, "torch.nn.parameter", "UninitializedTensorMixin")


def tensor_obstacle(tensor: Any) -> tuple[str, str] | None:
    """Why `tensor_to_numpy` can't read it, and the remedy."""
    if _is_uninitialized(tensor):
        return "this lazy module's tensor has no values yet.", "Call the module once first."
    if tensor.is_meta:
        return "this meta tensor has no values, so no NumPy form.", "Use a tensor on a real device."
    if tensor.is_nested:
        return "this nested tensor has no NumPy form.", "Use its values and offsets, or its rows."
    if tensor.layout != sys.modules["torch"].strided:
        return f"this tensor ({tensor.layout}) has no NumPy form.", "Call .to_dense() on it."
    if not isinstance(tensor_dtype(tensor.dtype), np.dtype):
        return f"this {tensor.dtype} tensor has no NumPy form.", "Dequantize it, or cast it."
    return None


def tensor_to_numpy(tensor: Any) -> HostArray:
    """A view, where the tensor is on the CPU."""
    dtype = tensor_dtype(tensor.dtype)
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    if is_extension(dtype):  # bfloat16 and float8 have no .numpy()
        plain = plain.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return np.asarray(plain.numpy().view(dtype))


def tensor_like(array: HostArray, like: Any) -> Any:
    """`array`, which has the dtype of `like`, as a tensor of its kind on its device."""
    torch = sys.modules["torch"]
    plain = array.view(f"int{8 * array.itemsize}") if is_extension(array.dtype) else array
    tensor = torch.from_numpy(np.require(plain, requirements=["C", "W"])).view(like.dtype)
    tensor = tensor if like.is_meta else tensor.to(like.device)
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, like.requires_grad)
    return tensor.requires_grad_(like.requires_grad)


def is_torch_module(value: object) -> bool:
    return _is_instance(value, "torch.nn", "Module")


def arrays_remedy(
    holder: object, otherwise: str = "Make it a dataclass, or register its class with JAX."
) -> str:
    """How to get at the arrays of an object that is no pytree."""
    if is_torch_module(holder):
        return "Pass its state_dict() instead."
    if _is_from(type(holder), "flax.nnx."):
        return "Pass nnx.state(model) instead."
    return otherwise


def torch_contents(module: Any) -> tuple[dict[str, object], dict[str, type]]:
    """A module's own tensors, in which ties show, and its submodules' classes, by dotted name."""
    inner = module.named_modules(remove_duplicate=False)
    return module.state_dict(keep_vars=True), {name: type(part) for name, part in inner}


# What `describe` leaves out

_VARIABLE_DEFAULTS = {"eager_sharding": True, "hijax": False, "ref": False}


def is_nnx_trace_state(key: object) -> bool:
    """Whether it names the child, with no leaves, in which an NNX module notes its trace."""
    return type(key) is str and key == "_pytree__state"


def is_boilerplate(node: object, name: str, value: object) -> bool:
    """Whether a static field is one that its library puts on every node of its kind."""
    if name == "marker":
        return index_marker(node) is not None
    is_default = name in _VARIABLE_DEFAULTS and value is _VARIABLE_DEFAULTS[name]
    return is_default and _is_from(type(node), "flax.nnx.")


# Their own versions of jit. tests/debug/test_block.py holds these against the real ones.

JIT_PACKAGES = ("equinox", "flax")


def wraps_jit(module: str) -> bool:
    """Whether a module that calls a jitted function may be `eqx.filter_jit`'s or `nnx.jit`'s."""
    return module.startswith(("equinox.", "flax.nnx."))


def inner_jit(jitted: object) -> object:
    """The `jax.jit` function inside an `nnx.jit` one, which knows the static arguments."""
    return getattr(jitted, "jitted_fn", jitted)


# Whose lines aren't a user's own

FRAMEWORKS = (
    *("jax", "jaxlib", "numpy", "flax", "equinox", "haiku", "optax", "chex", "einops"),
    *("jaxtyping", "beartype", "typeguard", "treekit"),
)

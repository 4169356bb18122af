"""Static data: comparing it strictly, keeping it safe from mutation, and naming its fields."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.compat import is_tracer
from treekit._core.dtypes import to_plain
from treekit._core.libraries import cached_by_class
from treekit._core.objects import (
    arrays_in,
    attributes,
    bound_values,
    global_names,
    holds_arrays,
    is_python_object,
)

_ATOMS = frozenset({str, bytes, int, bool, type(None)})


class _Absent:
    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Any = _Absent()


def same_static(left: object, right: object) -> bool:
    """Whether either value could stand for the other. It never raises.

    Stricter than `==`: `1`, `1.0` and `True` differ. Looser too: arrays compare by their bits,
    and functions by their code, what they close over and the globals that they use.
    """
    if left is right:
        return True
    try:
        return _same(left, right, {})
    except Exception:
        return False


def _same(left: Any, right: Any, seen: dict[tuple[int, int], object]) -> bool:
    if left is right:
        return True
    cls = type(left)
    if cls is not type(right):  # a traced Ragged's data is a marker that equals None
        return (left is None or right is None) and (left == right) is True
    if cls in _ATOMS:
        return bool(left == right)
    if cls is tuple:
        if len(left) != len(right):
            return False
        for a, b in zip(left, right):  # noqa: SIM110 - twice as quick as `all`
            if a is not b and not _same(a, b, seen):
                return False
        return True
    if cls is float or cls is complex:
        return repr(left) == repr(right)
    if isinstance(left, (type, enum.Enum, types.ModuleType)) or is_tracer(left):
        return False
    if (id(left), id(right)) in seen or libraries.is_flax_id(left):
        return True
    seen[id(left), id(right)] = (left, right)  # held, so that the ids aren't reused
    if isinstance(left, collections.OrderedDict) and list(left) != list(right):
        return False
    if isinstance(left, Mapping):
        if len(left) != len(right):
            return False
        values = map(left.__getitem__, left), map(right.__getitem__, right)
        if all(map(operator.is_, left, right)) and all(map(operator.is_, *values)):
            return True  # as for the names and flags of two NNX modules
        twins = {key: key for key in right}
        return all(
            key in twins and _same(key, twins[key], seen) and _same(left[key], right[key], seen)
            for key in left
        )
    if isinstance(left, types.FunctionType) and not _same_globals(left, right, seen):
        return False
    parts = _parts(left)
    if parts is not None:
        return _same(parts, _parts(right), seen)
    try:
        if (left == right) is True:
            return True
    except Exception:
        pass  # an `==` that meets an array raises; the attributes below still decide
    if _is_plain_object(left):
        return _same(vars(left), vars(right), seen)
    if not is_python_object(left) and cls.__getstate__ is not object.__getstate__:  # type: ignore[comparison-overlap]
        return _same(left.__getstate__(), right.__getstate__(), seen)  # such as MuJoCo's model
    slots = attributes(left) if is_python_object(left) else {}
    return bool(slots) and _same(slots, attributes(right), seen)


def _same_globals(
    left: types.FunctionType, right: types.FunctionType, seen: dict[tuple[int, int], object]
) -> bool:
    """Whether two functions find the same values under the names that their code uses."""
    if left.__globals__ is right.__globals__:
        return True
    names = global_names(left.__code__)
    return all(_same(left.__globals__.get(n), right.__globals__.get(n), seen) for n in names)


def _parts(value: Any) -> Any:
    """What `value` is made of, where its own `==` is too loose or too strict; else None."""
    if isinstance(value, (tuple, list)):
        return tuple(value)
    if isinstance(value, (set, frozenset)):
        return dict.fromkeys(value)
    if isinstance(value, (np.ndarray, np.generic)):
        more = attributes(value) if type(value) is not np.memmap else {}  # a subclass's unit
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return value.dtype.str, value.shape, value.dtype.name, content, more
    if isinstance(value, jax.Array):
        return str(value.dtype), np.asarray(to_plain(value))
    if libraries.is_tensor(value) and not libraries.tensor_obstacle(value):
        return libraries.tensor_to_numpy(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, types.FunctionType):
        # Its other attributes are the marks that decorators leave.
        arrays = {n: x for n, x in vars(value).items() if holds_arrays(x, in_functions=False)}
        return value.__module__, value.__code__, [*(bound_values(value) or {}).values()], arrays
    if isinstance(value, types.CodeType):
        arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return value.co_code, value.co_consts, value.co_names, arguments
    if (bound := bound_values(value)) is not None:
        return bound
    if (statics := libraries.equinox_statics(value)) is not None:
        return statics
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        # Private attributes are caches and ids: each Flax module has its own `_id`.
        names += [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if callable(value) and hasattr(value, "__wrapped__") and not _is_plain_object(value):
        return value.__wrapped__, getattr(value, "__dict__", None)  # a jit's options, a vjp's rules
    return None


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in `vars(value)`."""
    has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
    return is_python_object(value) and hasattr(value, "__dict__") and not has_slots


def is_constant(leaf: object) -> bool:
    """Whether a leaf is a function or an immutable value, so can't be changed in place."""
    if callable(leaf):
        has_state = _is_plain_object(leaf) or (is_python_object(leaf) and holds_arrays(leaf))
        if hasattr(leaf, "__name__") or not has_state:
            return True
    hasher: Any = type(leaf).__hash__
    is_blank = leaf is None or type(leaf) is object or libraries.is_placeholder(leaf)
    return is_blank or hasher not in (None, object.__hash__)


def is_mutable(record: object) -> bool:
    """Whether it can be updated in place, so that two of it behave otherwise than one."""
    return _is_mutable_class(type(record))


@cached_by_class
def _is_mutable_class(cls: type) -> bool:
    return not (
        issubclass(cls, tuple)
        or getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        or libraries.is_frozen_attrs(cls)
        or libraries.is_equinox(cls)
        or cls.__module__.partition(".")[0] == "treekit"
    )


def snapshot(value: Any, _copies: dict[int, Any] | None = None) -> Any:
    """`value` with its mutable containers copied; `value` itself if it has none."""
    cls = type(value)
    if cls in _ATOMS:
        return value
    copies = {} if _copies is None else _copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple) and (cls is tuple or hasattr(cls, "_make")):
        items = [snapshot(item, copies) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(cls, items)
    if isinstance(value, (np.ndarray, set, bytearray)):
        return copy.copy(value)
    parts: dict[Any, Any]
    if (statics := libraries.equinox_statics(value)) is not None:
        parts = statics
        if all(snapshot(part) is part for part in parts.values()):
            return value
    elif cls in (list, dict):
        parts = dict(enumerate(value)) if cls is list else value
    elif cls.__hash__ is None and _is_plain_object(value):
        parts = vars(value)
    else:
        return value
    twin = copies[id(value)] = copy.copy(value)
    store = twin if cls in (list, dict) else vars(twin)
    for name, part in parts.items():
        store[name] = snapshot(part, copies)
    return twin


def static_fields(node: Any, keys: tuple[Any, ...], data: Any) -> dict[str, Any]:
    """A registered node's static data by name, as far as the node or the data tell the names."""
    if isinstance(data, Mapping) and all(isinstance(name, str) for name in data):
        return dict(data)
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
    elif pairs := _named_pairs(data):
        return pairs
    else:
        names = [name for name in getattr(node, "__dict__", ()) if not name.startswith("_")]
    children = set(map(str, keys))
    held = {id(item) for item in static_contents(data)}
    absent = object()
    values = {name: getattr(node, name, absent) for name in names if name not in children}
    if not held.issuperset(map(id, values.values())):  # MJX wraps each array, to hash it
        held.update(map(id, arrays_in(data, in_functions=False)))
    return {name: value for name, value in values.items() if id(value) in held}


def _named_pairs(data: Any) -> dict[str, Any]:
    """`((name, value), ...)`, as NNX variables keep their metadata."""
    named = type(data) is tuple and all(
        type(pair) is tuple
        and len(pair) == 2
        and isinstance(pair[0], str)
        and not pair[0].startswith("_")
        for pair in data
    )
    return dict(data) if named else {}


def static_contents(data: Any, depth: int = 3) -> Iterator[object]:
    """`data`, and what its tuples and lists hold."""
    yield data
    if (statics := libraries.equinox_statics(data)) is not None:
        data = tuple(statics.values())
    if depth and type(data) in (tuple, list):
        for item in data:
            yield from static_contents(item, depth - 1)

"""A node's attributes that are neither its children nor its declared static data.

Building the node a second time tells them apart. What comes out the same is *derived*, and is
derived again around new children. What comes out otherwise is *state*, which a rebuilt node
carries over and an export refuses to leave behind.
"""

from __future__ import annotations

import collections
import contextlib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from treekit._core import libraries
from treekit._core.bytecode import setup_of, updated_attributes
from treekit._core.compat import is_tracer
from treekit._core.errors import Fault, tree_error
from treekit._core.libraries import cached_by_class
from treekit._core.nodes.nodedefs import BUILTIN_TYPES, Flattened, NodeDef
from treekit._core.nodes.registered import plain_fields
from treekit._core.nodes.statics import ABSENT, same_static, snapshot, static_contents
from treekit._core.nodes.unregistered import RecordDef
from treekit._core.objects import ATOMS, arrays_in, attributes, holds_arrays, set_attributes
from treekit._core.paths import Key, Keys, show_value

_COUNTERS = frozenset({"step", "global_step", "epoch", "iteration", "counter", "calls"})


@cached_by_class
def counter_names(cls: type) -> frozenset[str]:
    """A number of such a name is taken to change, even where a second node can't show it."""
    return _COUNTERS | updated_attributes(cls)


def exported_statics(nodedef: NodeDef, node: object) -> dict[str, Any]:
    """A node's static arrays and counters, which an export has beside its leaves."""
    if nodedef.data is None or not may_export_statics(nodedef):
        return {}
    own = getattr(node, "__dict__", None) or getattr(node, "__dataclass_fields__", ())
    counters = counter_names(nodedef.type).intersection(own).difference(nodedef.keys)
    if not counters and not holds_arrays(nodedef.data, in_functions=False):
        return {}
    return arrays_and_counters(nodedef, nodedef.static(node))


def may_export_statics(nodedef: NodeDef) -> bool:
    if nodedef.kind == "record":
        return True
    is_registered = nodedef.registry != "python" and nodedef.type not in BUILTIN_TYPES
    return is_registered and not libraries.has_library_state(nodedef.type)


def arrays_and_counters(nodedef: NodeDef, static: dict[str, Any]) -> dict[str, Any]:
    """Those in `static`, and the arrays in its data that no field is known to hold."""
    # A float that is only named `step` is more likely a size than a count.
    named = {
        name: value
        for name, value in static.items()
        if (type(value) is int and name in counter_names(nodedef.type))
        or (type(value) is float and name in updated_attributes(nodedef.type))
        or holds_arrays(value, in_functions=False)
    }
    if libraries.has_library_state(nodedef.type):
        return named
    known = {*map(id, arrays_in(named, in_functions=False))}
    others = arrays_in(nodedef.data, in_functions=False, besides=known)
    return named | {f"static_{number}": array for number, array in enumerate(others)}


class Attributes(NamedTuple):
    derived: tuple[str, ...]
    carried: dict[str, Any]
    """The state, and all that the class can't be asked about."""
    state: tuple[str, ...] = ()
    inputs: tuple[Key, ...] = ()
    """The children that something carried may have been computed from."""


def spare_attributes(nodedef: NodeDef, node: object, children: Sequence[object]) -> dict[str, Any]:
    """The attributes that flattening may leave out of a node."""
    if not nodedef.may_drop_attributes or libraries.has_library_state(nodedef.type):
        return {}
    found = attributes(node, caches=True)
    names = found.keys() - set(map(str, nodedef.keys))
    if not names:
        return {}
    statics = [] if nodedef.data is None else list(static_contents(nodedef.data))
    kept = {*map(id, children), *map(id, statics)}
    # Every 0 is one object, so each in the static data accounts for one attribute only.
    wanted = collections.Counter(id(found[name]) for name in names if type(found[name]) in ATOMS)
    short = wanted - collections.Counter(map(id, statics))
    return {
        name: value
        for name, value in found.items()
        if name in names and not str(name).endswith("__")
        if (id(value) in short if type(value) in ATOMS else not _only_lists(value, kept))
    }


def _only_lists(value: Any, kept: set[int]) -> bool:
    """Whether it is one of `kept`, or a container of nothing else."""
    if id(value) in kept:
        return True
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, (dict, list, tuple)) and len(value) > 0
    return is_container and kept.issuperset(map(id, items))


def sort_attributes(
    nodedef: NodeDef, node: object, children: Sequence[object]
) -> Attributes | None:
    """None for a node that has no such attributes."""
    own = nodedef.own_attributes()
    spare = spare_attributes(nodedef, node, children) if own is None else own
    if not spare:
        return None
    twin = _twin(nodedef, children)
    if twin is None:
        if isinstance(nodedef, RecordDef) and nodedef.can_construct() and not _are_values(children):
            return Attributes(tuple(spare), {})
        # With no constructor of its own, a container got them all later.
        is_plain = not hasattr(nodedef.type.__init__, "__code__") and nodedef.kind != "namedtuple"  # type: ignore[misc]
        later = tuple(name for name, value in spare.items() if is_plain and _is_data(value))
        return Attributes((), spare, later or _counters(spare), _inputs(nodedef, spare))
    made = attributes(twin, caches=True)
    odd = [name for name, value in spare.items() if not _is_as_made(value, made.get(name, ABSENT))]
    odd = [name for name in odd if not _is_cache(name, spare[name], children)]
    if own is None:  # each jit resets what is private and starts as None, so that is no state
        odd = [n for n in odd if n[0] != "_" or made.get(n) is not None or _is_numeric(spare[n])]
    if any(_is_blank(made.get(name)) for name in odd):
        filled = _with_properties_read(twin)
        odd = [name for name in odd if not agree(spare[name], filled.get(name, ABSENT))]
    derived, carried = tuple(n for n in spare if n not in odd), {n: spare[n] for n in odd}
    if isinstance(nodedef, RecordDef) and nodedef.takes_more_than_fields():
        return Attributes(derived, carried, _counters(carried), _inputs(nodedef, carried))
    again = attributes(_twin(nodedef, children), caches=True) if odd else made
    # A lock or a connection is new each time, and is no part of the node's value.
    state = [n for n in odd if _is_data(spare[n]) or (n in made and agree(made[n], again.get(n)))]
    has_memo = any("cache" in name and _is_blank(made.get(name)) for name in state)
    return Attributes(derived, carried, tuple(state), nodedef.keys if has_memo else ())


def _counters(found: dict[str, Any]) -> tuple[str, ...]:
    return tuple(n for n, x in found.items() if n.lstrip("_") in _COUNTERS and type(x) is int and x)


def _twin(nodedef: NodeDef, children: Sequence[object]) -> object | None:
    """The node as its class builds it from `children`; None if it can't, or changes them."""
    if isinstance(nodedef, RecordDef):
        if not nodedef.can_construct():
            return None
        given = snapshot(list(children))  # a constructor may work in place
    elif nodedef.own_attributes() is None:
        given = children
    else:
        return None
    try:
        with jax.ensure_compile_time_eval():
            twin = nodedef.construct(given)
    except Exception:  # an export never rebuilds, so a class that can't be is not yet a fault
        return None
    if nodedef.restores_fields:
        fields = (getattr(twin, key, ABSENT) for key in nodedef.keys)
        return twin if all(map(agree, children, fields)) else None
    return twin


def agree(value: Any, other: Any) -> bool:
    """Whether they are the same, as far as can be seen, whichever library holds the numbers."""
    if same_static(value, other):
        return True
    if other is ABSENT:
        return False
    if any(map(is_tracer, arrays_in((value, other)))):
        return other is not None
    kinds: Any = (np.ndarray, np.generic, jax.Array, numbers.Number)
    with contextlib.suppress(Exception):
        return isinstance(value, kinds) and np.array_equal(value, other, equal_nan=True)
    return False


def _is_as_made(value: object, made: object) -> bool:
    """Tracers can't be compared, but what the fields don't make traced, they didn't make."""
    can_be_made = isinstance(made, jax.Array) if is_tracer(value) else not is_tracer(made)
    return can_be_made and agree(value, made)


def _are_values(children: Sequence[object]) -> bool:
    """A constructor can't be expected to compute with a tracer, a shape or a gap."""
    leaves = jax.tree.leaves(children, is_leaf=lambda value: value is None)
    return not any(x is None or is_tracer(x) or type(x) is jax.ShapeDtypeStruct for x in leaves)


def _is_data(value: object) -> bool:
    if isinstance(value, (dict, list, tuple, set, collections.deque)):
        return len(value) > 0
    return isinstance(value, (str, bytes)) or _is_numeric(value)


def _is_numeric(value: object) -> bool:
    return isinstance(value, (numbers.Number, np.generic)) or holds_arrays(value)


def _is_blank(value: object) -> bool:
    return value is None or (type(value) in (dict, list) and not value)


def _is_cache(name: str, value: object, children: Sequence[object]) -> bool:
    """Whether a private attribute that differs from a new node's is only the class's bookkeeping.

    A counter is more than that, and so is an array that the children don't have.
    """
    if not name.startswith("_"):
        return False
    if not holds_arrays(value):
        return "cache" in name or name in ("_hash", "_id")
    return not holds_arrays(value, besides={*map(id, children), *map(id, arrays_in(children))})


def _with_properties_read(twin: object) -> dict[str, Any]:
    """Its attributes, once its properties have filled in whatever they compute on first use."""
    for base in type(twin).__mro__:
        for member in vars(base).values():
            if isinstance(member, property):
                with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
                    member.__get__(twin)
    return attributes(twin, caches=True)


def _inputs(nodedef: NodeDef, carried: dict[str, Any]) -> tuple[Key, ...]:
    """The fields that the constructor reads, if it may have computed one of these from them."""
    reads = setup_of(nodedef.type).reads if _dependents(nodedef.type, carried.items()) else ()
    return tuple(key for key in nodedef.keys if key in reads)


def _dependents(cls: type, found: Iterable[tuple[str, object]]) -> list[str]:
    """The values and functions among these attributes that may follow from the fields."""
    independent = setup_of(cls).independent
    return [n for n, x in found if n not in independent and (_is_data(x) or callable(x))]


class WithAttributes(NodeDef):
    """A node that comes back with the attributes that it should have around its new children."""

    __slots__ = ("carried", "fallback", "inner", "inputs", "path")

    def __init__(
        self, inner: NodeDef, found: Attributes, children: Sequence[object], path: Keys
    ) -> None:
        own = inner.own_attributes()
        self.inner = inner.with_data(None) if own else inner
        self.carried, self.path = tuple(found.carried.items()), tuple(path)
        self.fallback = tuple((name, own[name]) for name in found.derived) if own else ()
        """An unregistered node's derived attributes, for children that aren't values."""
        self.inputs = {key: snapshot(children[inner.keys.index(key)]) for key in found.inputs}

    type = property(lambda self: self.inner.type)
    kind = property(lambda self: self.inner.kind)
    keys = property(lambda self: self.inner.keys)
    registry = property(lambda self: self.inner.registry)

    @property
    def data(self) -> Any:
        return (self.inner.data, self.carried) if self.carried else self.inner.data

    def with_data(self, data: Any) -> Self:
        twin = self.around(self.inner)
        data, twin.carried = data if self.carried else (data, ())
        twin.inner = self.inner if data is self.inner.data else self.inner.with_data(data)
        return twin

    def around(self, inner: NodeDef) -> Self:
        twin = object.__new__(type(self))
        set_attributes(twin, ((name, getattr(self, name)) for name in self.__slots__))
        twin.inner = inner
        return twin

    def by_position(self) -> NodeDef:
        inner = self.inner.by_position()
        return self if inner is self.inner else self.around(inner)

    def reset(self, name: str) -> None:
        """Let the class make this attribute, in place of carrying it over."""
        if isinstance(self.inner, RecordDef):
            self.fallback += tuple(item for item in self.carried if item[0] == name)
        self.carried = tuple(item for item in self.carried if item[0] != name)

    def unflatten(self, children: Sequence[object]) -> object:
        given = dict(zip(self.keys, children))
        for key, child in self.inputs.items() if self.carried else ():
            if not same_static(given[key], child) and not _only_shapes(given[key]):
                name = [*_dependents(self.type, self.carried), self.carried[0][0]][0]
                raise self._stale(name, f"it may follow from {key}, which changes.")
        if not self.fallback:
            return set_attributes(self.inner.unflatten(children), self.carried)
        try:
            node = self.inner.construct(children)
        except Exception as error:
            stale = [n for n, _ in self.fallback if n not in setup_of(self.type).independent]
            if stale and not _only_shapes(children):
                cause = f"on the new values its constructor raises {show_value(error)}."
                raise self._stale(stale[0], cause) from error
            return self.outline(children)
        return set_attributes(node, (*given.items(), *self.carried))

    def outline(self, children: Sequence[object]) -> object:
        kept = (*snapshot(self.fallback), *self.carried)
        return set_attributes(self.inner.unflatten(children), kept)

    def _stale(self, name: str, cause: str) -> Exception:
        return tree_error(
            (*self.path, name),
            f"this attribute of the {self.type.__name__} can't be brought up to date: {cause}",
            "Make it a field or a cached_property. If it is a cache, clear it first.",
        )

    def reflatten(self, node: object) -> Flattened:
        nodedef, children = self.inner.reflatten(node)
        return with_attributes(nodedef, node, children, self.path)[0], children

    def static(self, node: object) -> dict[str, Any]:
        return self.inner.static(node) | dict(self.carried)

    def key_entry(self, index: int) -> Key:
        return self.inner.key_entry(index)


def _only_shapes(child: object) -> bool:
    """Whether it belongs to an outline of a tree, whose attributes no one will compute with."""
    leaves = jax.tree.leaves(child, is_leaf=lambda value: value is None)
    return not holds_arrays(leaves) and not _are_values(leaves)


def with_attributes(
    nodedef: NodeDef, node: object, children: Sequence[object], path: Keys
) -> tuple[NodeDef, Attributes | None]:
    """The nodedef that rebuilds this node whole. Items that a mapping hides are an error."""
    if nodedef.registry == "python" and nodedef.may_drop_attributes:
        own = set(map(id, children))
        for name, item in spare_attributes(nodedef, node, children).items():
            if holds_arrays(item, besides=own):
                cause = f"this {type(node).__name__} holds arrays here that aren't among its items."
                raise tree_error((*path, name), cause, "Copy its items to a dict.")
    found = sort_attributes(nodedef, node, children)
    if found is None or (nodedef.own_attributes() is not None and type(nodedef) is not RecordDef):
        return nodedef, found
    return WithAttributes(nodedef, found, children, path), found


def left_behind(path: Keys, node: object) -> Fault:
    """For an attribute of `node` that an export has no place for."""
    cause = f"this attribute is no leaf, and a new {type(node).__name__} wouldn't have its value."
    return Fault(path, cause, "Make it a field, or a child of its class.")


class AttributeScreen:
    """Passes over the nodes that surely have no such attributes, for the length of a call."""

    __slots__ = ("_counts", "cleared")

    def __init__(self) -> None:
        self.cleared: set[NodeDef] = set()
        """Nodedefs whose every node has none."""
        self._counts: dict[type, int] = {}

    def may_have_any(self, nodedef: NodeDef, node: object, children: Sequence[object]) -> bool:
        cls = nodedef.type
        if cls in self._counts and self._counts[cls] == len(getattr(node, "__dict__", ())):
            return False
        if nodedef.own_attributes():
            return True
        if not nodedef.may_drop_attributes or libraries.has_library_state(cls):
            self.cleared.add(nodedef)
            return False
        own, fields = getattr(node, "__dict__", {}), plain_fields(cls)
        has_only_fields = fields and own.keys() == fields.names
        if not has_only_fields and spare_attributes(nodedef, node, children):
            return True
        if nodedef.kind == "record":
            self._counts[cls] = len(own)
        return False

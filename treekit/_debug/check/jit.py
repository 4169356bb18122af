"""What `jax.jit` refuses, or gets wrong without a word."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from treekit._core import compat, libraries
from treekit._core.casts import cast_number, find_loss
from treekit._core.dtypes import HostArray, canonical, jax_can_hold, number_dtype
from treekit._core.leaves import is_array, is_deleted, is_numpy, is_python_number, leaf_type
from treekit._core.nodes.attributes import sort_attributes
from treekit._core.nodes.nodedefs import BUILTIN_FLATTENERS, NodeDef
from treekit._core.nodes.registries import Flatteners
from treekit._core.nodes.statics import is_mutable, same_static, static_contents
from treekit._core.nodes.walker import Node
from treekit._core.objects import attributes, held_by
from treekit._core.paths import Key, Path, printable, show_path, show_value
from treekit._debug.check.problems import (
    DELETED,
    Checker,
    Problem,
    Verdict,
    lost_extras,
    unsortable,
)
from treekit._debug.diff.comparer import Comparer
from treekit._debug.snapshots import are_equal, hash_of
from treekit._debug.tree import Tree, has_unsortable_keys
from treekit._debug.wording import devices_of, show_brief, show_devices, show_error, show_type

_MAKE_STATIC = "Make it a static field or a static argument, or use eqx.filter_jit."


class JitChecker(Checker):
    def __init__(self, tree: object, registry: str) -> None:
        super().__init__(tree, registry)
        self._jax = Flatteners("jax")
        self._repeats = self.tree.repeated_records()
        self._sound: set[NodeDef | None] = set()
        """The nodedefs whose static data has no problem. Like nodes share one."""
        self._first_placed: tuple[Path, jax.sharding.Sharding] | None = None

    def branch(self, node: Node) -> Iterator[Problem]:
        if node in self._repeats:
            yield Problem(
                node.path,
                f"this is the same {show_type(node.type)} as {show_path(self._repeats[node])}, "
                "and jit makes two of it, so a change to one no longer reaches the other.",
                "Keep it in one place, and read it from there. With NNX, use nnx.jit.",
            )
        if node.value is None:  # None itself, or a treedef's node
            yield from _static_problems(node)
        elif self._jax.flattener(node.value) is None:
            remedy = "Register the class with JAX, or convert the tree with to_builtins."
            if dataclasses.is_dataclass(node.type):
                remedy = "Register the class with jax.tree_util.register_dataclass."
            message = f"JAX won't open this {show_type(node.type)}, so jit refuses it."
            yield Problem(node.path, message, remedy)
        elif node.type in BUILTIN_FLATTENERS:
            if has_unsortable_keys(node):
                yield Problem(node.path, *unsortable("JAX", node))
            elif node._nodedef is not None:  # an OrderedDict can have attributes
                yield from _lost_attributes(node, node._nodedef, node.children)
        else:
            is_new = node._nodedef not in self._sound
            problems = [*_static_problems(node)] if is_new else []
            problems += _round_trip_problems(node, self._jax, is_new)
            self._sound.update([] if problems else [node._nodedef])
            yield from problems

    def leaf(self, node: Node) -> Verdict | None:
        value = node.value
        if isinstance(value, jax.Array):
            return self._jax_array(node, value)
        if is_numpy(value):
            return _numpy_array(value) or lost_extras("jit", value)
        if isinstance(value, (int, float, complex)):
            return _number(value) or lost_extras("jit", value)
        if compat.jit_converts(value):
            return None
        kind, name = leaf_type(value).kind, show_type(node.type)
        if kind in ("struct", "spec") and not hasattr(node.type, "__getitem__"):
            message = f"this {name} has a shape and no data, so jit can't be called with it."
            return message, "Put an array in its place. To compile without data, use .lower()."
        if kind == "spec" or hasattr(node.type, "__array__"):
            return f"jit refuses this {name}.", "Convert it with jnp.asarray."
        if kind == "opaque_with_arrays" or (kind == "object" and attributes(value)):
            remedy = "Register the class with JAX if it holds arrays."
            remedy = libraries.arrays_remedy(value, f"{remedy} If not, make it a static field.")
            return f"JAX won't open this {name}, so jit refuses it.", remedy
        what = f"the function {show_brief(value)}" if callable(value) else show_brief(value)
        return f"jit takes only arrays and numbers, and this is {what}.", _MAKE_STATIC

    def _jax_array(self, node: Node, array: jax.Array) -> Verdict | None:
        if is_deleted(array):
            return DELETED
        if compat.is_tracer(array) or not compat.is_committed(array):
            return None
        self._first_placed = self._first_placed or (node.path, array.sharding)
        first_path, first = self._first_placed
        if array.sharding == first or devices_of(array.sharding) == devices_of(first):
            return None
        return (
            f"jit refuses arrays that are committed to different devices: this has "
            f"{show_devices(array.sharding)}, and {show_path(first_path)} {show_devices(first)}.",
            "Put them on one device or one mesh with jax.device_put.",
        )


def _number(number: complex) -> Verdict | None:
    dtype = number_dtype(number)
    held, loss = cast_number(number, dtype)
    if loss is None:
        return None
    if isinstance(number, int):
        remedy = (
            "Keep it out of the tree, split it into smaller numbers, or turn on jax_enable_x64."
        )
        return f"jit refuses {show_value(number)}, which {dtype} can't hold.", remedy
    if loss.is_rounding:
        return (
            f"jit silently narrows this to {dtype}, so {number} becomes {held.item()}.",
            f"Accept that with np.{dtype}(...), rescale it, or turn on jax_enable_x64.",
        )
    message = f"jit silently makes {show_value(number)} infinite, since {dtype} can't hold it."
    return message, "Rescale it, or turn on jax_enable_x64."


def _numpy_array(array: HostArray) -> Verdict | None:
    dtype = array.dtype
    if isinstance(array, np.ma.MaskedArray):
        return "jit refuses masked arrays.", "Make the mask a leaf of its own."
    if dtype == jax.dtypes.float0:
        return None
    if not jax_can_hold(dtype):
        remedy = "Convert it to numbers that JAX has, or keep it out of the tree."
        return f"jit refuses the dtype {printable(str(dtype), 60)}.", remedy
    if not dtype.isnative:
        remedy = f"Convert it with .astype(np.{dtype.name})."
        return "jit refuses arrays in another machine's byte order.", remedy
    narrow = canonical(dtype)
    if narrow == dtype or not (loss := find_loss(np.asarray(array), narrow, exact=True)):
        return None
    with np.errstate(all="ignore"):
        after = np.array(loss.value, dtype).astype(narrow).item()  # NumPy's cast, as jit uses
    return (
        f"jit silently narrows {dtype} to {narrow}, so {loss.value} becomes {after}.",
        f"Accept that with .astype(np.{narrow}), or turn on jax_enable_x64.",
    )


def _static_problems(node: Node) -> Iterator[Problem]:
    for name, value in node.static.items():
        if is_array(value) and (nodedef := node._nodedef):
            compared = *static_contents(nodedef.data), *_contents(nodedef.data)
            if id(value) not in map(id, compared):  # Its class wraps it in something hashable.
                continue
        if verdict := _static_verdict(value, node.type):
            yield Problem(Path((*node.path, name)), f"this static field {verdict[0]}", verdict[1])


def _static_verdict(value: object, owner: type) -> Verdict | None:
    """The rest of a sentence about a static value, if jit can't rely on it."""
    if type(value) in (int, float, bool, str, type(None)):
        return None
    items = _contents(value)
    for item in items:
        if is_array(item) and not isinstance(item, np.generic):
            return (
                f"holds an array, {show_brief(item)}, which jit can't compare between calls.",
                "Make it an ordinary field, or a tuple of Python numbers.",
            )
    for item in items:
        if _can_change(item) and not libraries.guards_its_static_data(owner):
            return (
                f"holds a mutable {show_type(type(item))}. If that changes, jit doesn't notice, "
                "and runs the old code.",
                "Use a tuple, a frozenset or a frozen dataclass.",
            )
    for item in items:
        try:
            bool(item == item)
        except Exception as error:
            message = f"can't be compared between calls: == raises {show_error(error)}."
            return message, "Give its class an __eq__ that returns a bool."
    return None


def _contents(value: object) -> list[object]:
    """`value`, and what takes part in its `==`. A class with a hash of its own is trusted."""
    found = {id(value): value}
    pending = [value]
    while pending:
        item = pending.pop()
        is_compared = isinstance(item, (tuple, frozenset, dict)) or hash_of(item) is None
        for part in held_by(item) if is_compared else ():
            if id(part) not in found:
                pending.append(found.setdefault(id(part), part))
    return list(found.values())


def _can_change(value: object) -> bool:
    cls = type(value)
    if isinstance(value, (list, dict, set, bytearray)):
        return hash_of(value) is None
    if not attributes(value) or isinstance(value, enum.Enum) or not is_mutable(value):
        return False
    if libraries.is_meant_to_be_constant(cls):
        return False
    if dataclasses.is_dataclass(cls) or cls.__hash__ is None:
        return True
    return cls.__eq__ is object.__eq__ and not callable(value)


def _round_trip_problems(node: Node, flatteners: Flatteners, is_new: bool) -> Iterator[Problem]:
    """Flatten a registered node and unflatten it around its own children, as jit will."""
    name = show_type(node.type)
    try:
        nodedef, children = flatteners.flatten(node.value)  # type: ignore[misc]
        twin = nodedef.construct(children)
        reopened = flatteners.flatten(twin)
    except Exception as error:
        message = f"jit can't rebuild this {name}: unflattening raises {show_error(error)}."
        remedy = "Unflatten without __init__, or make it take the children."
        yield Problem(node.path, message, remedy)
        return
    if is_new and not (nodedef.kind == "namedtuple" or libraries.has_pytree_order(node.type)):
        yield from () if node.static else _unnamed_problems(node, nodedef)
    if reopened is None or type(twin) is not node.type:
        return  # a class may rebuild as another on purpose
    remedy = "Move that work from __init__ or __post_init__ to a function that builds the node."
    for key, before, after in zip(nodedef.keys, children, reopened[1]):
        if before is not after and _differ(before, after):
            message = f"rebuilding the {name} changes this, and jit rebuilds it on every call."
            yield Problem(Path((*node.path, key)), message, remedy)
    for key in _made_concrete(nodedef, children, reopened[1], flatteners):
        message = f"rebuilding the {name} takes this out of JAX, which fails on jit's tracers."
        yield Problem(Path((*node.path, key)), message, remedy)
    yield from _lost_attributes(node, nodedef, children)


def _lost_attributes(node: Node, nodedef: NodeDef, children: Sequence[object]) -> Iterator[Problem]:
    found = sort_attributes(nodedef, node.value, children)
    cause = f"jit silently loses this attribute, which the {show_type(node.type)} doesn't flatten."
    for name in found.carried if found else ():
        if name in found.state or not name.startswith("_"):  # type: ignore[union-attr]
            yield Problem(Path((*node.path, name)), cause, "Make it a child or a static field.")


def _made_concrete(
    nodedef: NodeDef, given: Sequence[object], kept: Sequence[object], flatteners: Flatteners
) -> list[Key]:
    """The keys of children that go in as JAX arrays, and come out as NumPy's or as numbers."""
    if dataclasses.is_dataclass(nodedef.type) and not hasattr(nodedef.type, "__post_init__"):
        return []  # spare the copies
    if any(map(_is_on_host, given)):
        try:
            with jax.ensure_compile_time_eval():  # real values, even inside a trace
                given = [jax.device_put(x) if _is_on_host(x) else x for x in given]
                _, kept = flatteners.flatten(nodedef.construct(given))  # type: ignore[misc]
        except Exception:
            return []  # a child that JAX refuses is reported as a leaf
    return [
        key
        for key, before, after in zip(nodedef.keys, given, kept)
        if isinstance(before, jax.Array) and _is_on_host(after)
    ]


def _is_on_host(value: object) -> bool:
    return is_numpy(value) or is_python_number(value)


def _differ(before: object, after: object) -> bool:
    """In what jit keeps: a constructor may well turn a number into an array."""
    old, new = Tree.of(before), Tree.of(after)
    if (before is None) != (after is None) or len(old.nodes) != len(new.nodes):
        return True
    return bool(Comparer(old, new, ignore=("type", "dtype", "weak_type", "sharding")).run())


def _unnamed_problems(node: Node, nodedef: NodeDef) -> Iterator[Problem]:
    """Of static data without field names. What each flattening makes anew, no one can mutate."""
    path, name = node.path, show_type(node.type)
    data, again = nodedef.data, nodedef.reflatten(node.value)[0].data
    held = {id(item) for item in _contents(again)}
    lasting = [item for item in _contents(data) if id(item) in held or is_array(item)]
    if verdict := _static_verdict(tuple(lasting), nodedef.type):
        yield Problem(path, f"the static data of this {name} {verdict[0]}", verdict[1])
    elif same_static(data, again) and not are_equal(data, again):
        message = f"the static data of this {name} is new each time, so jit compiles on every call."
        yield Problem(path, message, "Flatten to values that compare equal, such as tuples.")

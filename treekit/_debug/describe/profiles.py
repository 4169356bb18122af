"""What `describe` says of each node, before any are folded together."""

from __future__ import annotations

import cmath
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from treekit._core import libraries
from treekit._core.compat import CONCRETE_ARRAY_TYPES
from treekit._core.dtypes import Shape
from treekit._core.leaves import LeafType, is_deleted, leaf_type, show_array
from treekit._core.nodes.nodedefs import NodeDef
from treekit._core.nodes.registries import Flatteners
from treekit._core.nodes.statics import same_static
from treekit._core.nodes.walker import Node
from treekit._core.paths import key_text, printable, show_path
from treekit._debug import wording
from treekit._debug.arrays import Rows, Shaped, array_type, item_bytes, rows_of, size_of
from treekit._debug.describe.stats import Stats, measure, merge
from treekit._debug.tree import UNKNOWN, Cycle, Tree, has_unsortable_keys

_FEW_FIELDS = 6  # of more static fields than this, those at their defaults are only counted
_MANY_NAMES = 8  # this many dotted keys are a model's names, and fewer may be anything
_MOST_SEGMENTS = 32
_SCALARS = (int, float, complex, str, bytes)
_LIKENESS = operator.attrgetter("likeness")
_KIND_NOTES = {"numpy": ("numpy",), "numpy scalar": ("numpy",), "tracer": ("traced",)}


@dataclasses.dataclass(slots=True, eq=False)
class Profile:
    """Profiles with one `likeness` differ only in their values, so one row can stand for all."""

    title: str
    notes: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    place: str | None = None
    shape: Shape = ()
    arrays: int = 0
    size: int = 0
    nbytes: int = 0
    keys: tuple[str, ...] = ()
    children: Sequence[Profile] = ()
    is_node: bool = False
    scalar: complex | str | bytes | None = None
    stats: Stats | None = None
    noted: object = None
    """The values that `notes` put into words."""
    likeness: int = 0


class Profiler:
    def __init__(self, tree: object, registry: str, with_stats: bool) -> None:
        self.tree = Tree.of(tree, registry, is_leaf=lambda value: rows_of(value) is not None)
        self.with_stats = with_stats
        self.places: set[str | None] = set()
        """Every sharding in the tree, in words."""
        self._repeats = self.tree.repeated_records()
        self._jax = Flatteners("jax")
        self._likenesses: dict[Hashable, list[Profile]] = {}

    def run(self) -> Profile:
        """Without stats, all the nodes that would read the same share one profile."""
        nodes = self.tree.nodes
        # Every device gets its work before any is waited for.
        waiting = [_measure(node.value) for node in nodes if self.with_stats and node.is_leaf]
        known: dict[Hashable, Profile] = {}
        done: list[Profile] = []  # the latest subtree last, which is its parent's first child
        key: Hashable
        for node in reversed(nodes):
            value, nodedef = node.value, node._nodedef
            if nodedef is not None:
                start = len(done) - len(nodedef.keys)
                children = done[start:][::-1]
                del done[start:]
                key = node if node in self._repeats else (nodedef, *children)
            elif type(value) is np.ndarray:
                key = value.shape, value.dtype
            elif type(value) in CONCRETE_ARRAY_TYPES:
                key = value.sharding, value.aval, value.is_deleted()
            else:
                key = id(value)
            if self.with_stats or (profile := known.get(key)) is None:
                profile = self._node(node, nodedef, children) if nodedef else self._leaf(value)
                if self.with_stats and not nodedef:
                    profile.stats = waiting.pop()() or profile.stats
                known[key] = self._with_likeness(profile, nodedef.type if nodedef else None)
            done.append(profile)
        return done[0]

    def _with_likeness(self, profile: Profile, cls: type | None = None) -> Profile:
        stats = profile.stats
        # A layer with a NaN in it must stand out from its neighbours.
        non_finite = stats and (bool(stats.nans), bool(stats.infinities))
        words = profile.title, profile.notes, profile.marks, profile.place, profile.keys
        key = cls, words, profile.size, non_finite, *map(_LIKENESS, profile.children)
        known = self._likenesses.setdefault(key, [])
        # Notes are cut short, so two that read alike may still differ.
        for other in known[-8:]:
            if same_static(other.noted, profile.noted):
                profile.likeness = other.likeness
                return profile
        profile.likeness = id(profile)
        known.append(profile)
        return profile

    def _leaf(self, value: Any) -> Profile:
        if type(value) in _SCALARS:
            profile = Profile(type(value).__name__, scalar=value)
            if self.with_stats and type(value) in (float, complex) and not cmath.isfinite(value):
                profile.stats = Stats(nans=1) if cmath.isnan(value) else Stats(infinities=1)
            return profile
        if rows := rows_of(value):
            return self._ragged(rows)
        if array := array_type(value):
            return self._array(value, array)
        if value is UNKNOWN:
            return Profile("*")
        if type(value) is Cycle:
            return Profile("cycle", marks=(f"back to {show_path(value.ancestor)}",))
        title = wording.show_type(type(value))
        if libraries.is_torch_module(value):
            return self._torch_module(value)
        if leaf_type(value).kind == "opaque_with_arrays":
            return Profile(title, marks=("holds arrays, but JAX won't open it",))
        text = wording.show_brief(value)
        if callable(value) and not isinstance(value, type) and text.isidentifier():
            title = "function"
        says_no_more = text in (title, f"<{title}>", f"{title}(…)")
        return Profile(title, () if says_no_more else (text,), noted=value)

    def _array(self, value: Shaped, array: LeafType) -> Profile:
        title, notes, place, size, itemsize = _array_words(array)
        self.places.add(place)
        if array.kind == "torch" and value.is_nested:
            size = value.numel()  # its shape doesn't tell
        marks = ("deleted",) * (array.kind == "jax" and is_deleted(value))
        return Profile(title, notes, marks, place, array.shape, 1, size, size * itemsize)

    def _ragged(self, rows: Rows) -> Profile:
        *batch, edges = rows.offsets[0].shape
        capacity, *element = rows.values_type.shape[rows.batch :]
        shape = (*batch, edges - 1, *[None] * len(rows.offsets), *element)
        profile = self._array(rows.values, rows.values_type)
        profile.title = f"Ragged {show_array(shape, rows.values_type.dtype)}"
        profile.notes = (f"capacity={capacity}", *profile.notes)
        profile.nbytes += sum(size_of(x) * item_bytes(x) for x in map(leaf_type, rows.offsets))
        return profile

    def _node(self, node: Node, nodedef: NodeDef, children: list[Profile]) -> Profile:
        title, static = wording.show_type(nodedef.type), _static_to_show(node)
        notes = _static_notes(nodedef.type, static)
        if nodedef.wraps_value and children[0].arrays == 1 and not children[0].is_node:
            profile = copy.copy(children[0])
            profile.title = f"{title} {profile.title}"
            profile.notes += notes
        elif nodedef.kind == "mapping" and _has_dotted_names(node):
            profile = self._nested(dict(zip(nodedef.keys, children)), {"": title})
            profile.notes = ("(nested at the dots)", *notes)
        else:
            keys = nodedef.keys
            if any(map(libraries.is_nnx_trace_state, keys)):
                shown = [not libraries.is_nnx_trace_state(key) for key in keys]
                keys, children = (*compress(keys, shown),), [*compress(children, shown)]
            profile = self._branch(title, tuple(map(key_text, keys)), children)
            is_empty = not (keys or notes) and nodedef.kind in ("mapping", "sequence")
            profile.notes = ("empty",) if is_empty else notes
        profile.marks += tuple(self._marks(node))
        profile.noted = static or None
        return profile

    def _branch(self, title: str, keys: tuple[str, ...], children: list[Profile]) -> Profile:
        profile = Profile(title, keys=keys, children=children, is_node=True)
        for child in children:
            profile.arrays += child.arrays
            profile.size += child.size
            profile.nbytes += child.nbytes
        profile.stats = merge([child.stats for child in children]) if self.with_stats else None
        return profile

    def _nested(
        self, named: dict[str, Profile], titles: Mapping[str, str], prefix: tuple[str, ...] = ()
    ) -> Profile:
        """Dotted names as levels, so that like layers fold. `titles` has some levels' classes."""
        levels: dict[str, dict[str, Profile] | Profile] = {}
        for name, profile in named.items():
            head, dot, rest = name.partition(".")
            # Where `a` is a name itself, `a.b` stays one key beside it.
            if not dot or head in named or len(prefix) == _MOST_SEGMENTS:
                levels[name] = profile
            elif isinstance(level := levels.setdefault(head, {}), dict):
                level[rest] = profile
        children = [
            self._with_likeness(self._nested(x, titles, (*prefix, key)))
            if isinstance(x, dict)
            else x
            for key, x in levels.items()
        ]
        return self._branch(titles.get(".".join(prefix), "dict"), tuple(levels), children)

    def _torch_module(self, module: object) -> Profile:
        tensors, classes = libraries.torch_contents(module)
        first_names: dict[int, str] = {}
        named = {}
        for name, tensor in tensors.items():
            profile = self._leaf(tensor)
            if (first := first_names.setdefault(id(tensor), name)) != name and profile.arrays:
                profile = Profile(profile.title, marks=(f"same object as {show_path([first])}",))
            elif self.with_stats:
                profile.stats = measure(tensor)()
            named[name] = self._with_likeness(profile)
        return self._nested(named, {name: wording.show_type(cls) for name, cls in classes.items()})

    def _marks(self, node: Node) -> Iterator[str]:
        if node in self._repeats:
            yield f"same object as {show_path(self._repeats[node])}"
        if node.registry != "jax" and node.value is not None:
            if self._jax.flattener(node.value) is None:
                yield "JAX won't open this"
            elif has_unsortable_keys(node):
                yield "JAX can't sort these keys"


def _measure(leaf: object) -> Callable[[], Stats | None]:
    rows = rows_of(leaf)
    if rows is None:
        return measure(leaf)
    return measure(rows.values, rows.used_mask()) if rows.is_concrete else lambda: None


@functools.lru_cache(maxsize=1024)
def _array_words(array: LeafType) -> tuple[str, tuple[str, ...], str | None, int, int]:
    """Its title, notes and place, its number of elements, and the bytes in each."""
    sharding = None if array.kind == "tracer" else array.sharding
    place = None if sharding is None else wording.show_sharding(sharding)
    notes = ("weak",) * array.weak + _KIND_NOTES.get(array.kind, ())
    return show_array(array.shape, array.dtype), notes, place, size_of(array), item_bytes(array)


def _has_dotted_names(node: Node) -> bool:
    if not all(type(key) is str for key in node.keys):
        return False
    dotted = sum("." in key for key in node.keys)
    return dotted >= _MANY_NAMES or (dotted > 0 and any(map(libraries.is_tensor, node.children)))


def _static_to_show(node: Node) -> dict[str, object]:
    static, data = node.static, node.data
    if not static and node.kind == "custom" and not (data is None or same_static(data, ())):
        return {"static": data}
    return {
        name: value
        for name, value in static.items()
        if not libraries.is_boilerplate(node.value, name, value)
    }


def _static_notes(cls: type, static: dict[str, object]) -> tuple[str, ...]:
    shown = static
    if len(static) > _FEW_FIELDS:
        defaults = _constructor_defaults(cls)
        shown = {k: v for k, v in static.items() if not same_static(v, defaults.get(k, UNKNOWN))}
    notes = [f"{printable(k, 30)}={wording.show_brief(v)}" for k, v in shown.items()]
    if len(shown) < len(static):
        notes.append(f"+{len(static) - len(shown)} at default")
    return tuple(notes)


@functools.lru_cache(maxsize=64)
def _constructor_defaults(cls: type[object]) -> dict[str, object]:
    return {x.name: x.default for x in wording.parameters_of(cls.__init__)}

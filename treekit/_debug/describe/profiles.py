"""What `describe` says of each node, before any are folded together."""

from __future__ import annotations

import cmath
import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

from treekit._core import libraries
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
_KIND_NOTES = {"numpy": ("numpy",), "numpy scalar": ("numpy",), "tracer": ("traced",)}


@dataclasses.dataclass(slots=True, eq=False)
class Profile:
    """Profiles with one `likeness` differ only in their values, so one row can stand for all."""

    title: str
    notes: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    keys: Sequence[str] = ()
    children: Sequence[Profile] = ()
    is_node: bool = False
    scalar: complex | str | bytes | None = None
    place: str | None = None
    shape: Shape = ()
    arrays: int = 0
    size: int = 0
    nbytes: int = 0
    stats: Stats | None = None
    noted: object = None
    """The values that `notes` put into words."""
    likeness: int = 0


class Profiler:
    def __init__(self, tree: Tree, with_stats: bool) -> None:
        self.tree, self.with_stats = tree, with_stats
        self.places: set[str] = set()
        """Every sharding in the tree, in words."""
        self._repeats = tree.repeated_records()
        self._jax = Flatteners("jax")
        self._titles: dict[LeafType, tuple[str, str | None, int]] = {}
        self._likenesses: dict[Hashable, collections.deque[tuple[object, int]]] = {}
        self._new_likeness = itertools.count()

    def run(self) -> Profile:
        order: list[tuple[Node, Rows | None]] = []
        waiting: dict[Node, Callable[[], Stats | None]] = {}
        pending = [self.tree.root]
        while pending:
            node = pending.pop()
            children = self.tree.children(node)
            rows = rows_of(node.value) if children else None
            order.append((node, rows))
            if rows is None:
                pending += children
            # Every device gets its work before any is waited for.
            if self.with_stats and rows and rows.is_concrete:
                waiting[node] = measure(rows.values, rows.used_mask())
            elif self.with_stats and node.is_leaf:
                waiting[node] = measure(node.value)
        done: dict[Node, Profile] = {}
        for node, rows in reversed(order):
            if rows is not None:
                profile = self._ragged(rows)
            elif node._nodedef is None:
                profile = self._leaf(node.value)
            else:
                profile = self._node(
                    node, node._nodedef, list(map(done.pop, self.tree.children(node)))
                )
            if node in waiting:
                profile.stats = waiting.pop(node)() or profile.stats
            done[node] = self._with_likeness(profile, None if node.is_leaf else node.type)
        return done[self.tree.root]

    def _with_likeness(self, profile: Profile, cls: type | None = None) -> Profile:
        stats = profile.stats
        # A layer with a NaN in it must stand out from its neighbours.
        non_finite = stats and (bool(stats.nans), bool(stats.infinities))
        below = tuple(profile.keys), tuple(child.likeness for child in profile.children)
        key = cls, profile.title, profile.notes, profile.marks, profile.place, non_finite, below
        # Notes are cut short, so two that read alike may still differ.
        known = self._likenesses.setdefault((key, profile.size), collections.deque(maxlen=8))
        for noted, likeness in known:
            if same_static(noted, profile.noted):
                profile.likeness = likeness
                return profile
        profile.likeness = next(self._new_likeness)
        known.append((profile.noted, profile.likeness))
        return profile

    def _leaf(self, value: object) -> Profile:
        if array := array_type(value):
            return self._array(value, array)
        if value is UNKNOWN:
            return Profile("*")
        if type(value) is Cycle:
            return Profile("cycle", marks=(f"back to {show_path(value.ancestor)}",))
        title = wording.show_type(type(value))
        if isinstance(value, _SCALARS) and type(value) in _SCALARS:
            profile = Profile(title, scalar=value)
            if (
                self.with_stats
                and isinstance(value, (float, complex))
                and not cmath.isfinite(value)
            ):
                profile.stats = Stats(nans=1) if cmath.isnan(value) else Stats(infinities=1)
            return profile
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
        if array not in self._titles:
            place = None if array.sharding is None else wording.show_sharding(array.sharding)
            place = None if array.kind == "tracer" else place
            self._titles[array] = show_array(array.shape, array.dtype), place, size_of(array)
            self.places.update([place] if place else [])
        title, place, size = self._titles[array]
        if array.kind == "torch" and value.is_nested:
            size = value.numel()  # its shape doesn't tell
        notes = ("weak",) * array.weak + _KIND_NOTES.get(array.kind, ())
        profile = Profile(title, notes, ("deleted",) * is_deleted(value), place=place, arrays=1)
        profile.shape, profile.size, profile.nbytes = array.shape, size, size * item_bytes(array)
        return profile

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
        title, marks = wording.show_type(nodedef.type), self._marks(node)
        static = _static_to_show(node)
        notes = _static_notes(nodedef.type, static)
        if nodedef.wraps_value and children[0].arrays == 1 and not children[0].is_node:
            profile = children[0]
            profile.title = f"{title} {profile.title}"
            profile.notes += notes
        elif nodedef.kind == "mapping" and _has_dotted_names(node):
            profile = self._nested(dict(zip(nodedef.keys, children)), {"": title})
            profile.notes = ("(nested at the dots)", *notes)
        else:
            shown = [
                pair
                for pair in zip(nodedef.keys, children)
                if not libraries.is_nnx_trace_state(pair[0])
            ]
            profile = self._branch(
                title, [key_text(key) for key, _ in shown], [c for _, c in shown]
            )
            is_empty = not (shown or notes) and nodedef.kind in ("mapping", "sequence")
            profile.notes = ("empty",) if is_empty else notes
        profile.marks += marks
        profile.noted = static or None
        return profile

    def _branch(self, title: str, keys: list[str], children: list[Profile]) -> Profile:
        return Profile(
            title,
            keys=keys,
            children=children,
            is_node=True,
            arrays=sum(child.arrays for child in children),
            size=sum(child.size for child in children),
            nbytes=sum(child.nbytes for child in children),
            stats=merge(child.stats for child in children) if self.with_stats else None,
        )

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
        return self._branch(titles.get(".".join(prefix), "dict"), list(levels), children)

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

    def _marks(self, node: Node) -> tuple[str, ...]:
        marks: tuple[str, ...] = ()
        if node in self._repeats:
            marks += (f"same object as {show_path(self._repeats[node])}",)
        if node.registry != "jax" and node.value is not None:
            if self._jax.flattener(node.value) is None:
                marks += ("JAX won't open this",)
            elif has_unsortable_keys(node):
                marks += ("JAX can't sort these keys",)
        return marks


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
    try:
        parameters = inspect.signature(cls.__init__).parameters
    except (TypeError, ValueError):
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}

"""What the picture says of each node, before any are folded together."""

from __future__ import annotations

import cmath
import collections
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from treekit._core.compat import is_tracer
from treekit._core.leaves import is_numpy
from treekit._core.nodes.registries import Openers
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.statics import same_static
from treekit._core.paths import Path, printable
from treekit._debug import wording
from treekit._debug.arrays import Facts, Rows, facts_of, is_deleted, rows_of
from treekit._debug.describe.stats import Stats, measure, merge
from treekit._debug.tree import (
    UNKNOWN,
    Cycle,
    Part,
    has_unsortable_keys,
    hides_arrays,
    shared_records,
)

# Flax writes these on every variable, where they would bury what the user set.
_FLAX_DEFAULTS = {"eager_sharding": True, "hijax": False, "ref": False}
_FEW_FIELDS = 6  # of more static fields than this, those at their defaults are only counted
_SCALARS = (int, float, complex, str, bytes)


@dataclasses.dataclass(slots=True, eq=False)
class Profile:
    """Profiles with one `likeness` differ only in their values, so one row can stand for all."""

    title: str
    notes: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    keys: Sequence[str] = ()
    children: Sequence[Profile] = ()
    is_node: bool = False
    scalar: Any = None
    place: str | None = None
    arrays: int = 0
    size: int = 0
    nbytes: int = 0
    stats: Stats | None = None
    noted: Any = None
    """The values that `notes` put into words."""
    likeness: int = 0


class Profiler:
    def __init__(self, root: Part, with_stats: bool) -> None:
        self.root, self.with_stats = root, with_stats
        self.places: set[str] = set()
        """Every sharding in the tree, in words."""
        self._shared: dict[Part, Path] = shared_records(root)
        self._jax = Openers("jax")
        self._titles: dict[Any, tuple[str, str | None, int, int]] = {}
        self._likenesses: dict[Any, collections.deque[tuple[Any, int]]] = {}
        self._defaults: dict[type, dict[str, Any]] = {}
        self._new_likeness = itertools.count()

    def run(self) -> Profile:
        order: list[tuple[Part, Rows | None]] = []
        waiting: dict[Part, Callable[[], Stats | None]] = {}
        pending = [self.root]
        while pending:
            part = pending.pop()
            rows = rows_of(part.value) if part.children else None
            order.append((part, rows))
            if rows is None:
                pending += part.children
            # Every device gets its work before any is waited for.
            if self.with_stats and rows and rows.is_concrete:
                waiting[part] = measure(rows.values, rows.used_mask())
            elif self.with_stats and part.shell is None and facts_of(part.value):
                waiting[part] = measure(part.value)
        done: dict[Part, Profile] = {}
        for part, rows in reversed(order):
            if rows is not None:
                profile = self._ragged(rows)
            elif part.shell is None:
                profile = self._leaf(part.value)
            else:
                profile = self._node(part, part.shell, [done.pop(child) for child in part.children])
            if part in waiting:
                profile.stats = waiting.pop(part)()
            done[part] = self._with_likeness(profile, part)
        return done[self.root]

    def _with_likeness(self, profile: Profile, part: Part) -> Profile:
        stats = profile.stats
        # A layer with a NaN in it must stand out from its neighbours.
        health = stats and (bool(stats.nans), bool(stats.infinities))
        below = tuple(profile.keys), tuple(child.likeness for child in profile.children)
        cls = part.shell and part.shell.type
        key = cls, profile.title, profile.notes, profile.marks, profile.place, health, below
        # Notes are cut short, so two that read alike may still differ.
        known = self._likenesses.setdefault(key, collections.deque(maxlen=8))
        for noted, likeness in known:
            if same_static(noted, profile.noted):
                profile.likeness = likeness
                return profile
        profile.likeness = next(self._new_likeness)
        known.append((profile.noted, profile.likeness))
        return profile

    def _leaf(self, value: Any) -> Profile:
        if facts := facts_of(value):
            return self._array(value, facts)
        if value is UNKNOWN:
            return Profile("*")
        if type(value) is Cycle:
            return Profile("cycle", marks=(f"back to {wording.show_name(value.ancestor)}",))
        title = wording.show_type(type(value))
        if type(value) in _SCALARS:
            profile = Profile(title, scalar=value)
            if self.with_stats and type(value) in (float, complex) and not cmath.isfinite(value):
                profile.stats = Stats(nans=1) if cmath.isnan(value) else Stats(infinities=1)
            return profile
        if hides_arrays(value):
            return Profile(title, marks=("holds arrays, but JAX won't open it",))
        text = wording.show_brief(value)
        if callable(value) and not isinstance(value, type) and text.isidentifier():
            title = "function"
        is_default = wording.has_default_repr(value) and title != "function"
        return Profile(title, () if is_default else (text,), noted=value)

    def _array(self, value: Any, facts: Facts) -> Profile:
        key = facts.shape, facts.dtype, facts.sharding
        if key not in self._titles:
            place = None if facts.sharding is None else wording.show_sharding(facts.sharding)
            self._titles[key] = wording.show_facts(facts), place, facts.size, facts.nbytes
            if place is not None:
                self.places.add(place)
        title, place, size, nbytes = self._titles[key]
        notes: tuple[str, ...] = ("weak",) if facts.weak_type else ()
        if is_numpy(value):
            notes += ("numpy",)
        elif is_tracer(value):
            notes += ("traced",)
        marks = ("deleted",) if is_deleted(value) else ()
        return Profile(title, notes, marks, place=place, arrays=1, size=size, nbytes=nbytes)

    def _ragged(self, rows: Rows) -> Profile:
        facts: Any = facts_of(rows.values)
        *batch, edges = rows.offsets[0].shape
        capacity, *element = facts.shape[rows.batch :]
        shape = (*batch, edges - 1, *[None] * len(rows.offsets), *element)
        profile = self._array(rows.values, facts)
        profile.title = f"Ragged {wording.show_facts(Facts(shape, facts.dtype))}"
        profile.notes = (f"capacity={capacity}", *profile.notes)
        profile.nbytes += sum(Facts(level.shape, level.dtype).nbytes for level in rows.offsets)
        return profile

    def _node(self, part: Part, shell: Shell, children: list[Profile]) -> Profile:
        title, marks = wording.show_type(shell.type), self._marks(part, shell)
        static = _static_to_show(part, shell)
        notes = self._static_notes(shell.type, static)
        if shell.wraps_value and children[0].arrays == 1 and not children[0].is_node:
            profile = children[0]
            profile.title = f"{title} {profile.title}"
            profile.notes += notes
            profile.marks += marks
            profile.noted = static or None
            return profile
        shown = [
            (wording.key_text(key), child)
            for key, child in zip(shell.keys, children)
            if not (type(key) is str and key == "_pytree__state")  # NNX's bookkeeping
        ]
        return Profile(
            title,
            notes if shown or notes or shell.kind not in ("mapping", "sequence") else ("empty",),
            marks,
            [key for key, _ in shown],
            [child for _, child in shown],
            is_node=True,
            noted=static or None,
            arrays=sum(child.arrays for child in children),
            size=sum(child.size for child in children),
            nbytes=sum(child.nbytes for child in children),
            stats=merge(child.stats for child in children) if self.with_stats else None,
        )

    def _static_notes(self, cls: type, static: dict[str, Any]) -> tuple[str, ...]:
        shown = static
        if len(static) > _FEW_FIELDS:
            if cls not in self._defaults:
                self._defaults[cls] = _constructor_defaults(cls)
            defaults = self._defaults[cls]
            shown = {
                k: v for k, v in static.items() if not same_static(v, defaults.get(k, UNKNOWN))
            }
        notes = [f"{printable(k, 30)}={wording.show_brief(v)}" for k, v in shown.items()]
        if len(shown) < len(static):
            notes.append(f"+{len(static) - len(shown)} at default")
        return tuple(notes)

    def _marks(self, part: Part, shell: Shell) -> tuple[str, ...]:
        marks: tuple[str, ...] = ()
        if part in self._shared:
            marks += (f"same object as {wording.show_name(self._shared[part])}",)
        if shell.registry != "jax" and part.value is not None:
            if self._jax.opener(part.value) is None:
                marks += ("JAX won't open this",)
            elif has_unsortable_keys(part):
                marks += ("JAX can't sort these keys",)
        return marks


def _static_to_show(part: Part, shell: Shell) -> dict[str, Any]:
    static = part.static
    if shell.wraps_value:
        return {k: v for k, v in static.items() if _FLAX_DEFAULTS.get(k, UNKNOWN) is not v}
    if shell.type.__name__ == "StateIndex":  # Equinox gives each its own, so none would fold
        static.pop("marker", None)
    data = shell.data
    is_unnamed = not static and shell.kind == "custom"
    has_data = data is not None and not (type(data) is tuple and not data)
    return {"static": data} if is_unnamed and has_data else static


def _constructor_defaults(cls: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(cls.__init__).parameters
    except (TypeError, ValueError):
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}

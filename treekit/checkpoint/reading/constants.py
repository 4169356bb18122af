"""What a tree has outside its leaves, which no checkpoint stores and `like` must supply.

State there is refused by `save`. Of a constant, such as an array in a static field or a closure,
the checkpoint keeps a digest, by which `load` tells whether `like` has the same one.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from treekit._core import compat, libraries
from treekit._core.dtypes import to_plain
from treekit._core.errors import Fault
from treekit._core.leaves import reading_fault, to_numpy
from treekit._core.nodes.attributes import WithAttributes, counter_names, left_behind
from treekit._core.nodes.matching import other_constant
from treekit._core.nodes.structure import Structure
from treekit._core.objects import ATOMS, arrays_in, held_by, holds_arrays, is_function
from treekit._core.paths import Path
from treekit._core.selection import Picked, pick_names
from treekit.checkpoint.model.entry import Checkpoint, Like

KEY = "treekit.constants"
"""In a checkpoint's `extra`: JSON, from each name to its digest, or to "derived" or "skipped"."""
_CONTAINERS = (list, tuple, dict, collections.deque)


class Outside(NamedTuple):
    path: Path
    value: object
    role: Literal["constant", "state", "derived"]
    owner: object = None
    """The node that has it as an attribute."""
    nodedef: object = None


def outside_leaves(
    leaves: Sequence[object], structure: Structure, also: Collection[str] = ()
) -> dict[str, Outside]:
    """By name. A function or a static field counts if it holds arrays or `also` has its name."""
    found = list(_attributes_and_statics(structure, also))
    if functions := {cls for cls in set(map(type, leaves)) if issubclass(cls, Callable)}:  # type: ignore[arg-type]
        found += [
            Outside(path, leaf, "constant")
            for path, leaf in zip(structure.paths, leaves)
            if type(leaf) in functions and (str(path) in also or holds_arrays(leaf))
        ]
    return {str(item.path): item for item in found}


def _attributes_and_statics(structure: Structure, also: Collection[str]) -> Iterator[Outside]:
    has_arrays: dict[object, bool] = {}
    for path, nodedef, node, attributes in structure.custom_nodes():
        if attributes is not None:
            fields = getattr(node, "__dataclass_fields__", ())
            for name in (name for name in attributes.derived if name not in fields):
                yield Outside(Path((*path, name)), getattr(node, name), "derived", node, nodedef)
            for name, value in attributes.carried.items():
                role: Any = "state" if name in attributes.state else "constant"
                is_data = type(value) in ATOMS or isinstance(value, (*_CONTAINERS, np.generic))
                is_computed = callable(value) and attributes.inputs
                if role == "state" or is_data or is_computed or holds_arrays(value):
                    yield Outside(Path((*path, name)), value, role, node, nodedef)
        declared = nodedef.inner if isinstance(nodedef, WithAttributes) else nodedef
        if declared.own_attributes() is not None:
            continue
        if declared not in has_arrays:
            has_arrays[declared] = holds_arrays(declared.data)
        own = getattr(node, "__dict__", {})
        counters = (own.keys() & counter_names(nodedef.type)).difference(nodedef.keys)
        if has_arrays[declared] or counters or also:
            named = declared.static(node)
            for name, value in named.items():
                place = Path((*path, name))
                is_wanted = name in counters or str(place) in also or holds_arrays(value)
                if is_wanted and not libraries.is_training_code(nodedef.type, name):
                    yield Outside(place, value, "constant")
            if unnamed := list(arrays_in(declared.data, besides={*map(id, named.values())})):
                yield Outside(Path((*path, "static")), unnamed, "constant")


def pick_outside(outside: Mapping[str, Outside], picked: Picked) -> tuple[set[str], Picked]:
    """The names that `skip` or `keep` picks, and `picked` less the choices that pick only those."""
    if not outside:
        return set(), picked
    patterns = [choice for choice in picked.choices if isinstance(choice, str | Path)]
    named = pick_names(dict.fromkeys(outside, 0), patterns)
    names = {name for name, mark in zip(outside, named.marks) if mark}
    above: dict[bool, set[tuple[object, ...]]] = {True: set(), False: set()}
    for leaf, mark in zip(picked.leaves, picked.marks):
        above[mark].update(leaf.path[:stop] for stop in range(len(leaf.path) + 1))
    whole = above[True] - above[False]
    names |= {name for name, item in outside.items() if whole & {item.path, item.path[:-1]}}
    used = {str(choice) for choice in patterns} - set(map(str, named.unmatched))
    return names, picked._replace(unmatched=[c for c in picked.unmatched if str(c) not in used])


def record(
    outside: Mapping[str, Outside],
    skipped: Collection[str],
    extra: dict[str, str],
    faults: list[Fault],
) -> None:
    """Add to `extra` what `check` will need, and to `faults` all state that isn't skipped."""
    notes = _notes(extra, "")
    for name, item in outside.items():
        if name in skipped:
            notes[name] = "skipped"
        elif item.role == "state":
            remedy = "Make it a field, or leave it out with save's skip=."
            faults.append(left_behind(item.path, item.owner)._replace(remedy=remedy))
        else:
            notes[name] = "derived" if item.role == "derived" else _digest(item.value)
    if notes:
        extra[KEY] = json.dumps(notes)


def check(like: Like, extra: Mapping[str, str], at: str) -> list[Fault]:
    """A fault for each constant of `like` that the saved tree had otherwise.

    An attribute that was saved as its class makes it will be made anew, whatever `like` has there.
    """
    notes = _notes(extra, at)
    kept = like.kept_outside
    outside = outside_leaves(like.leaves, like.structure, notes) if notes or kept else {}
    renamed: dict[str, set[str]] = {}  # rules may have moved them, so only the last key is known
    for name in notes.keys() - outside.keys():
        renamed.setdefault(name.rpartition(".")[2], set()).add(notes[name])
    faults = []
    for name, item in outside.items():
        saved = {notes[name]} if name in notes else renamed.get(name.rpartition(".")[2], set())
        is_kept = name in kept or "skipped" in saved
        if saved == {"derived"} and not is_kept and isinstance(item.nodedef, WithAttributes):
            item.nodedef.reset(item.path[-1])
        elif is_kept or _digest(item.value) in saved:
            if isinstance(item.nodedef, WithAttributes):
                item.nodedef.inputs = {}
        elif saved and "derived" not in saved:
            cause = f"this is no leaf, so wasn't stored. The saved tree had {_shown(saved)} here."
            remedy = "Give `like` the same, or accept its own with keep=."
            faults.append(Fault(item.path, cause, remedy))
    return faults


def exported_constants(like: Like, source: Checkpoint, faults: list[Fault]) -> set[str]:
    """The entries that `to_flat` or `to_builtins` made of static fields. `like` must agree."""
    found = set()
    for node, arrays in like.structure.exported_statics.items():
        for path, value in ((Path((*node, name)), value) for name, value in arrays.items()):
            if (name := str(path)) in source.entries:
                found.add(name)
                if name not in like.kept_outside:
                    faults += other_constant(path, source.entries[name].read(), value)
    return found


def _notes(extra: Mapping[str, str], at: str) -> dict[str, str]:
    """Those under `at`. An Orbax step has each item's name before the key."""
    notes: dict[str, str] = {}
    for key, text in extra.items():
        try:
            items = json.loads(text).items() if f".{key}".endswith(f".{KEY}") else ()
        except (ValueError, AttributeError, RecursionError):  # another tool's text
            continue
        notes |= {key.removesuffix(KEY) + name: str(note) for name, note in items}
    start = f"{at}." if at else ""
    return {name.removeprefix(start): x for name, x in notes.items() if name.startswith(start)}


def _shown(notes: Collection[str]) -> str:
    first = min(notes)
    return first.removeprefix("number ") if first.startswith("number ") else "other values"


def _digest(value: object) -> str:
    if type(value) in (int, float) and abs(value) < 2**64:  # type: ignore[arg-type]
        return f"number {value!r}"
    parts = list(dict.fromkeys(map(_array_digest, arrays_in(value)))) or _plain_values(value)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _plain_values(value: object) -> list[str]:
    """The numbers and strings that it is, or that its containers and functions hold."""
    found, pending, seen = list[str](), [value], set[int]()
    for item in pending:
        if type(item) in ATOMS or isinstance(item, np.generic):
            found.append(repr(item.item() if isinstance(item, np.generic) else item))
        elif id(item) not in seen and (isinstance(item, _CONTAINERS) or is_function(item)):
            seen.add(id(item))
            pending += held_by(item)
    return found


def _array_digest(array: Any) -> str:
    array = array[...] if compat.is_ref(array) else array
    if not isinstance(array, np.ndarray) and (
        compat.is_tracer(array)
        or reading_fault(array, None)
        or not (getattr(array, "is_fully_addressable", True) or array.is_fully_replicated)
    ):
        return f"unreadable {tuple(array.shape)}"
    values = to_numpy(to_plain(array) if isinstance(array, jax.Array) else array)
    bits = hashlib.sha256(to_plain(values).tobytes()).hexdigest()
    return f"{str(array.dtype).removeprefix('torch.')} {values.shape} {bits}"

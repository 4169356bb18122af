"""An Orbax step's items as one checkpoint, and back.

An item's kind is "tree", "json", "array" or "key". Its name is the first segment of its entries'
names, except in a step of one item, which opens as that item.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint, under
from treekit.checkpoint.model.nesting import Nesting


class Items(NamedTuple):
    """The `format_state` of a step."""

    kinds: Mapping[str, str] = {}
    lone: str = ""  # Its only item, if the names leave that out.


def items_of(checkpoint: Checkpoint) -> Items:
    return checkpoint.format_state if isinstance(checkpoint.format_state, Items) else Items()


def join(items: Mapping[str, Checkpoint]) -> Checkpoint:
    nesting: dict[str, Nesting] = {}
    entries, extra = {}, {}
    for name, item in items.items():
        inner = _nesting.nest(item) if item.nesting is _nesting.FLAT else item.nesting
        nesting[_nesting.WholeKey(name) if "." in name else name] = inner
        entries.update(under(name, item))
        extra.update({f"{name}.{key}": value for key, value in item.extra.items()})
    _nesting.separate(nesting)  # Two items must not spell one name.
    return Checkpoint(entries, nesting, extra)


def split(checkpoint: Checkpoint, nesting: Mapping[str, Nesting]) -> dict[str, Checkpoint]:
    """The inverse of `join`. `nesting` is the checkpoint's, with an item at each key."""
    order = {name: position for position, name in enumerate(checkpoint)}
    items = {}
    for key, inner in nesting.items():
        prefix = f"{key}."
        _, leaves = _nesting.separate(inner)
        names = {key if inner is _nesting.LEAF else prefix + name: name for name in leaves}
        entries = {names[x]: checkpoint.entries[x] for x in sorted(names, key=order.__getitem__)}
        extra = {k[len(prefix) :]: v for k, v in checkpoint.extra.items() if k.startswith(prefix)}
        items[str(key)] = Checkpoint(entries, inner, extra)
    return items


def respell(step: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """A step of one item, with or without the item's name: whichever suits the caller's `names`."""
    kinds, lone = items_of(step)
    if len(kinds) != 1:
        return step
    [item] = kinds

    def are_in_item(some: Iterable[str]) -> set[bool]:
        return {f"{name}.".startswith(f"{item}.") for name in some}

    wanted = are_in_item(names)
    top = step.nesting if isinstance(step.nesting, dict) else {}
    if lone and wanted == {True} and True not in are_in_item(step):
        other, lone = join({item: step}), ""
    elif not lone and wanted == {False} and [*top] == [item]:
        other, lone = split(step, top)[item], item
    else:
        return step
    return dataclasses.replace(
        step, entries=other.entries, nesting=other.nesting, format_state=Items(kinds, lone)
    )


def merged_items(step: Checkpoint, format: str) -> str | None:
    """A note for whoever converts a step of several items to one Orbax pytree."""
    if format != "orbax" or len(items_of(step).kinds) < 2:
        return None
    return (
        f"The items {', '.join(items_of(step).kinds)} are merged into one pytree, which a "
        "CheckpointManager can't restore. To keep them as items, use --format orbax-step."
    )

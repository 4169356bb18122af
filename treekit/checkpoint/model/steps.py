"""An Orbax step's items as one checkpoint, and back.

An item's kind is "tree", "json", "array" or "key". Its name is the first segment of its entries'
names, except in a step of one item, which opens as that item.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.model.nesting import Nesting


def join(items: Mapping[str, Checkpoint]) -> Checkpoint:
    nesting: dict[str, Nesting] = {}
    entries, extra = {}, {}
    for name, item in items.items():
        inner = _nesting.nest(item) if item.nesting is _nesting.FLAT else item.nesting
        nesting[_nesting.WholeKey(name) if "." in name else name] = inner
        for key, entry in item.items():
            entries[name if inner is _nesting.LEAF else f"{name}.{key}"] = entry
        extra.update({f"{name}.{key}": value for key, value in item.extra.items()})
    _nesting.separate(nesting)  # Two items must not spell one name.
    return Checkpoint(entries, nesting, extra)


def split(checkpoint: Checkpoint, nesting: Mapping[str, Nesting]) -> dict[str, Checkpoint]:
    """The inverse of `join`. `nesting` is the checkpoint's, with an item at each key."""
    order = {name: position for position, name in enumerate(checkpoint)}
    items = {}
    for key, inner in nesting.items():
        prefix = f"{key}."
        names = {
            key if inner is _nesting.LEAF else prefix + n: n for n in _nesting.separate(inner)[1]
        }
        entries = {
            names[name]: checkpoint.entries[name] for name in sorted(names, key=order.__getitem__)
        }
        extra = {
            k.removeprefix(prefix): v for k, v in checkpoint.extra.items() if k.startswith(prefix)
        }
        items[str(key)] = Checkpoint(entries, inner, extra)
    return items


def for_names(step: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """A step of one item, with or without the item's name: whichever suits the caller's `names`."""
    if len(step.step_items) != 1:
        return step
    [item] = step.step_items

    def are_in_item(some: Iterable[str]) -> set[bool]:
        return {f"{name}.".startswith(f"{item}.") for name in some}

    wanted = are_in_item(names)
    if step.lone_item and wanted == {True} and True not in are_in_item(step):
        other, lone = join({item: step}), ""
    elif (
        not step.lone_item
        and wanted == {False}
        and isinstance(step.nesting, dict)
        and [*step.nesting] == [item]
    ):
        other, lone = split(step, step.nesting)[item], item
    else:
        return step
    return dataclasses.replace(step, entries=other.entries, nesting=other.nesting, lone_item=lone)


def merged_items(step: Checkpoint, format: str) -> str | None:
    """A note for whoever converts a step of several items to one Orbax pytree."""
    if format != "orbax" or len(step.step_items) < 2:
        return None
    return (
        f"The items {', '.join(step.step_items)} are merged into one pytree, which a "
        "CheckpointManager can't restore. To keep them as items, use --format orbax-step."
    )

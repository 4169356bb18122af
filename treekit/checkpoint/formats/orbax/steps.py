"""A step for Orbax's CheckpointManager: each top-level name is an item, in a folder of its own.

treekit's record in the step's own metadata has, beside `version` and `extra`:

    json    by name, the nesting of each JSON item, since JSON has no tuples and only string keys
    named   whether a step of one item opens with that item's name before its own names
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import jax

from treekit._core.errors import Fault, raise_faults, tree_error
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.formats.orbax.items import items_of, split
from treekit.checkpoint.formats.orbax.library import ocp
from treekit.checkpoint.formats.orbax.read import read as read
from treekit.checkpoint.formats.orbax.write import Item, device_array, holds, save, tree_item
from treekit.checkpoint.model import metadata
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.storage.url import Location

_ITEM_NAME = re.compile(r"[^\W_][\w.+@=, -]{0,199}")
# Orbax, or treekit's reader, would take a folder of one of these names for something else.
_RESERVED = (layout.OLD_TREE_FILE, layout.MANIFEST, layout.COMMIT_FILE, layout.KEY_FOLDER)


def prepare(checkpoint: Checkpoint) -> Writer:
    before = items_of(checkpoint)
    parts = _parts(checkpoint)
    kinds = {name: _kind(name, part, before.kinds.get(name)) for name, part in parts.items()}
    items = {name: _ITEMS[kinds[name]](part) for name, part in parts.items()}
    if kinds.get("metrics") == "json":
        items["metrics"] = _json_item(parts["metrics"], "metrics")
    elif "metrics" in kinds:
        cause = "a CheckpointManager restores an item of this name only as JSON."
        raise tree_error(("metrics",), cause, "Rename it, or make its values Python numbers.")
    record = {
        "version": metadata.VERSION,
        "extra": checkpoint.extra,
        "json": {n: _nesting.to_json(parts[n].nesting) for n in parts if kinds[n] == "json"},
        "named": not before.lone,
    }
    custom: dict[str, object] = {metadata.KEY: metadata.dumps(record).decode()}
    for key, text in checkpoint.extra.items():  # Back to where the reader found them.
        with contextlib.suppress(ValueError):
            if key == "metrics" and key not in items:
                items[key] = _metrics_item(json.loads(text))
            elif key.startswith("step."):
                custom.setdefault(key.removeprefix("step."), json.loads(text))

    def write(path: Location) -> None:
        made = {name: item(path) for name, item in items.items()}
        registry = ocp.DefaultCheckpointHandlerRegistry()
        for name, (handler, arguments) in made.items():
            registry.add(name, type(arguments), handler)
        step = ocp.CompositeCheckpointHandler(handler_registry=registry, **_folder_options())
        composite = ocp.args.Composite(**{name: pair[1] for name, pair in made.items()})
        save(path, step, composite, custom_metadata=custom)

    return write


def _folder_options() -> dict[str, object]:
    """Have the items' folders made at once. In the background, a failure would go unheard."""
    # Not every version exports the class of these options.
    options = inspect.signature(ocp.CompositeCheckpointHandler).parameters["composite_options"]
    if not hasattr(options.default, "async_options"):
        return {}
    now = ocp.AsyncOptions(create_directories_asynchronously=False)
    return {options.name: dataclasses.replace(options.default, async_options=now)}


def _parts(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    if lone := items_of(checkpoint).lone:
        own = {k: v for k, v in checkpoint.extra.items() if not re.match(r"metrics$|step\.", k)}
        return {lone: dataclasses.replace(checkpoint, extra=own)}
    nesting = checkpoint.nesting
    has_dots = any(type(key) is str and "." in key for key, _ in _nesting.children(nesting))
    if nesting is _nesting.FLAT or has_dots:
        nesting = _nesting.nest(checkpoint, nesting)
    if not isinstance(nesting, dict) or not nesting:
        cause = "a step is made of named items, and this tree has no names at its top level."
        raise tree_error(None, cause, 'Name it, as in {"default": tree}, or use format="orbax".')
    remedy = 'Rename it, or put the whole tree in one item, as in {"default": tree}.'
    raise_faults(
        [
            Fault((key,), "this can't be the name of an item, which is a folder.", remedy)
            for key in nesting
            if not (isinstance(key, str) and _ITEM_NAME.fullmatch(key))
            or key in _RESERVED
            or layout.UNFINISHED in key
        ]
    )
    return split(checkpoint, nesting)


def _kind(name: str, part: Checkpoint, before: str | None) -> str:
    """The kind that the item was in the source, if it still can be, or else the plainest."""
    entry = part.entries.get("") if part.nesting is _nesting.LEAF else None
    if entry and entry.data.nbytes and holds(entry.data.dtype):
        is_default = entry.detail == jax.config.values["jax_default_prng_impl"]
        if (entry.form == "key" and is_default) or (entry.form == "array" and before == "key"):
            return "key"
        if entry.form == "array" or (entry.form == "number" and before == "array"):
            return "array"
    if not all(map(_is_json, part.values())) or before == "tree":
        return "tree"
    # A CheckpointManager's unnamed item is a pytree, and so is optax's state with no arrays.
    return "tree" if not before and (name == "default" or (part.nesting and not part)) else "json"


def _is_json(entry: Entry) -> bool:
    return entry.type_name in ("str", "int", "float", "bool") and entry.form != "array"


def _json_item(part: Checkpoint, file: str = "metadata") -> Item:
    def item(path: Location) -> tuple[Any, object]:
        value = _nesting.fill(part.nesting, lambda name: part.entries[name].read())
        keyed = _nesting.with_text_keys(value, lists=True)  # JSON spells True and None its own way.
        return ocp.JsonCheckpointHandler(filename=file), ocp.args.JsonSave(keyed)

    return item


def _metrics_item(metrics: object) -> Item:
    return lambda _: (ocp.JsonCheckpointHandler(filename="metrics"), ocp.args.JsonSave(metrics))


def _array_item(part: Checkpoint) -> Item:
    def item(path: Location) -> tuple[Any, object]:
        array = part[""].read() if part[""].distributed is None else part[""].distributed
        return ocp.ArrayCheckpointHandler(), ocp.args.ArraySave(array)

    return item


def _key_item(part: Checkpoint) -> Item:
    handler, arguments = ocp.JaxRandomKeyCheckpointHandler, ocp.args.JaxRandomKeySave
    return lambda _: (handler(), arguments(device_array(part[""])))


_ITEMS: dict[str, Callable[[Checkpoint], Item]]
_ITEMS = {"tree": tree_item, "json": _json_item, "array": _array_item, "key": _key_item}

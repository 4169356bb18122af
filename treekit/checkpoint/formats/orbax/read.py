"""Orbax: a pytree, or a step made of items. Orbax restores the structure, and no array with it."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treekit.checkpoint.formats import Writer
from treekit.checkpoint.formats.orbax import layout, remote, write
from treekit.checkpoint.formats.orbax.arrays import (
    Arrays,
    Check,
    Spec,
    copy,
    open_on_disk,
    zarr_spec,
)
from treekit.checkpoint.formats.orbax.items import Items, join
from treekit.checkpoint.formats.orbax.items import respell as respell
from treekit.checkpoint.formats.orbax.library import epath, handlers, ocp, outside_loop
from treekit.checkpoint.model import metadata, nesting
from treekit.checkpoint.model.entry import (
    NUMBER_DTYPES,
    Checkpoint,
    Entry,
    key_entry,
    python_entry,
    unreadable,
)
from treekit.checkpoint.storage.limits import MAX_DEPTH, MAX_ENTRIES, changed_error, check_limit
from treekit.checkpoint.storage.source import Source, read_json
from treekit.checkpoint.storage.url import Location, children


def prepare(checkpoint: Checkpoint) -> Writer:
    item = write.tree_item(checkpoint)
    return lambda path: write.save(path, *item(path))


def read(path: Location) -> Checkpoint:
    check = _watch(path)
    try:
        return _read_folder(path, check)
    finally:  # Its items are read one after another, so they could be from two saves.
        check()


def _watch(path: Location) -> Check:
    if step_file := layout.step_file(path):
        return Source(step_file).check  # It has the time of the save.
    if not isinstance(path, pathlib.Path):
        return lambda: None
    folder, status = path.resolve(), path.stat()

    def check() -> None:
        if not os.path.samestat(status, folder.stat()):
            raise changed_error(path)

    return check


def _read_folder(path: Location, check: Check) -> Checkpoint:
    step = read_json(path / layout.STEP_FILE) if (path / layout.STEP_FILE).is_file() else {}
    listed = step.get("item_handlers")
    for item in listed if isinstance(listed, dict) else ():
        if item != layout.DESCRIPTOR and not (path / item).is_dir():
            raise ValueError(f"its item {item!r} is missing")
    custom = dict(step.get("custom_metadata") or step.get("custom") or {})
    record = custom.pop(metadata.KEY, None)
    record = record and metadata.loads(record.encode(), path)
    _, checkpoint = _read_item(path, check, 0, record or {})
    extra = record["extra"] if record else {f"step.{k}": json.dumps(v) for k, v in custom.items()}
    return dataclasses.replace(checkpoint, extra={**extra, **checkpoint.extra})


def _read_item(
    path: Location, check: Check, depth: int, record: metadata.Record
) -> tuple[str, Checkpoint]:
    """The kind of item that a folder is, as `Items` names them, and its contents."""
    check_limit(depth, MAX_DEPTH, "its nesting")
    if layout.is_array(path / layout.OLD_TREE_FILE):
        return "array", _from_builtins(_read_array(path, check), path)
    if layout.is_tree(path):
        return "tree", _read_tree(path, check)
    if file := layout.json_file(path):
        return "json", _from_builtins(read_json(file), path)
    if (path / layout.KEY_FOLDER).is_dir():
        data = _read_array(path / layout.KEY_FOLDER, check).data
        is_typed = read_json(path / "jax_random_key_metadata" / "metadata")["typed"]
        # Orbax records no implementation here, and restores the default one.
        impl = jax.config.values["jax_default_prng_impl"]
        return "key", _from_builtins(key_entry(data, impl) if is_typed else Entry(data), path)
    if depth and not layout.items(path):
        reason = f"{path} is an item that is neither a pytree, an array nor JSON."
        return "tree", _from_builtins(unreadable(reason), path)
    return "tree", _read_step(path, check, depth, record)


def _read_step(path: Location, check: Check, depth: int, record: metadata.Record) -> Checkpoint:
    folders = {
        item.name: item
        for item in layout.items(path)
        if item.name in record.get("json", ()) or not layout.is_bookkeeping(item)
    }
    if not folders:
        raise ValueError(f"it has neither items nor a {layout.TREE_FILE} file")
    kinds, items = {}, {}
    for name, folder in folders.items():
        kinds[name], items[name] = _read_item(folder, check, depth + 1, {})
        if kinds[name] == "json" and name in record.get("json", ()):
            saved, names = nesting.from_json(record["json"][name])
            if set(names) == items[name].entries.keys():
                items[name] = dataclasses.replace(items[name], nesting=saved)
    if len(items) == 1 and not record.get("named"):
        [(name, item)] = items.items()
        step = dataclasses.replace(item, format_state=Items(kinds, name))
    else:
        step = dataclasses.replace(join(items), format_state=Items(kinds))
    if "metrics" not in items and layout.is_bookkeeping(path / "metrics"):
        metrics = json.dumps(read_json(path / "metrics" / "metrics"))
        step = dataclasses.replace(step, extra={"metrics": metrics, **step.extra})
    return step


def _from_builtins(tree: object, path: Location) -> Checkpoint:
    containers, leaves = nesting.separate(tree)
    entries = {name: python_entry(leaf, path) for name, leaf in leaves.items()}
    return Checkpoint(entries, nesting.as_written(containers))


@dataclasses.dataclass
class _ArraySpec:
    """What `_LazyReader` restores in place of an array. Orbax measures it as it would one."""

    name: str
    spec: Spec
    is_scalar: bool = False
    size, nbytes, shape, dtype = 0, 0, (0,), np.dtype(np.uint8)


class _LazyReader(handlers.NumpyHandler):  # type: ignore[misc]
    def __init__(self, stored_type: str) -> None:
        super().__init__()
        self._stored_type = stored_type

    def typestr(self) -> str:
        return self._stored_type

    async def deserialize(self, infos: Sequence[Any], args: object = None) -> list[_ArraySpec]:
        specs = (zarr_spec(info.use_zarr3, info.raise_array_data_missing_error) for info in infos)
        is_scalar = self._stored_type == "scalar"
        return [_ArraySpec(info.name, spec, is_scalar) for info, spec in zip(infos, specs)]


class _Strings(handlers.StringHandler):  # type: ignore[misc]
    """One at a time, so that none is still being read when another has failed."""

    async def deserialize(self, infos: Sequence[object], args: object = None) -> list[str]:
        read = super().deserialize
        return [(await read([info]))[0] for info in infos]


def _marker(path: Location) -> Source:
    old = path / layout.OLD_TREE_FILE
    files = (path / layout.TREE_FILE, old, old / ".zarray", old / "zarr.json")
    if marker := next((file for file in files if file.is_file()), None):
        return Source(marker)
    raise ValueError(f"its {layout.TREE_FILE} file is missing")


def _open_arrays(
    path: Location, marker: Source, check: Check, unread: dict[str, _ArraySpec]
) -> dict[str, Entry]:
    specs = {leaf.name: leaf.spec for leaf in unread.values()}
    if isinstance(path, pathlib.Path):
        arrays = Arrays(path, lambda part, out: copy(part.store, part.index, out), marker.check)
        stores = open_on_disk(path, specs)
    else:  # A remote marker is the same in two saves of one structure.
        chunks = remote.Chunks(path, [marker.check, check], specs)
        arrays, stores = Arrays(path, chunks.start, lambda: None), chunks.open()
    marker.check()
    entries = {}
    for name, leaf in unread.items():
        data = arrays.lazy(leaf.name, stores[leaf.name])
        # Orbax calls a NumPy scalar a scalar too, but a Python number would not keep its dtype.
        is_number = leaf.is_scalar and not data.shape and data.dtype in NUMBER_DTYPES.values()
        entries[name] = Entry(data, "number" if is_number else "array")
    return entries


def _read_array(path: Location, check: Check) -> Entry:
    """An item that is one array. Orbax's handler for these takes no registry, and can't defer."""
    name, marker = layout.OLD_TREE_FILE, _marker(path)
    spec = zarr_spec((path / name / "zarr.json").exists(), (path / layout.TREE_FILE).exists())
    entry = _open_arrays(path, marker, check, {name: _ArraySpec(name, spec)})[name]
    impl = _key_implementations(path).get(name)
    return key_entry(entry.data, impl) if impl else entry


def _read_tree(path: Location, check: Check) -> Checkpoint:
    marker, custom = _marker(path), _custom_metadata(path)
    registry = handlers.create_type_handler_registry(
        # Orbax warns unless it finds its own handler for jax.Array. A later one takes its name.
        (jax.Array, handlers.get_type_handler(jax.Array)),
        (str, _Strings()),
        (_ArraySpec, _LazyReader("jax.Array")),
        (np.ndarray, _LazyReader("np.ndarray")),
        (int, _LazyReader("scalar")),
    )
    is_ocdbt = (path / layout.MANIFEST).exists()
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=is_ocdbt, type_handler_registry=registry)
    with remote.structure_files(path) as folder:
        tree = outside_loop(lambda: handler.restore(epath.Path(folder)))
    containers, leaves = nesting.separate(tree)
    unread = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, _ArraySpec)}
    leaves.update(_open_arrays(path, marker, check, unread))
    entries = {name: python_entry(leaf, path) for name, leaf in leaves.items()}

    if text := custom.pop(metadata.KEY, None):
        record = metadata.loads(text.encode(), path)
        names = {record.get("unnamed"): ""}
        return metadata.decode({names.get(n, n): entry for n, entry in entries.items()}, record)
    for name, impl in _key_implementations(path).items():
        entries[name] = key_entry(entries[name].data, impl)
    return Checkpoint(entries, nesting.as_written(containers), custom)


def _custom_metadata(path: Location) -> dict[str, str]:
    """It also checks the limits, before Orbax builds the tree."""
    if not (path / layout.TREE_FILE).is_file():
        return {}
    stored = read_json(path / layout.TREE_FILE)
    leaves = stored["tree_metadata"].values()
    check_limit(len(leaves), MAX_ENTRIES, "its number of entries")
    depth = max((len(leaf["key_metadata"]) for leaf in leaves), default=0)
    check_limit(depth, MAX_DEPTH, "its nesting")
    custom = stored.get("custom_metadata") or {}
    custom = custom if isinstance(custom, dict) else {"custom_metadata": custom}
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in custom.items()}


def _key_implementations(path: Location) -> dict[str, str]:
    """Which arrays were typed PRNG keys. Reading as NumPy would otherwise forget."""
    found, folder = {}, path / layout.ARRAYS_FOLDER
    files = children(folder) if folder.is_dir() else []
    for file in [file for file in files if file.name.startswith("process_")][:1]:
        for item in read_json(file)["array_metadatas"]:
            array = item["array_metadata"]
            if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
                found[array["param_name"]] = impl
    return found

"""Orbax, through its type handlers: they let it read and write one array at a time.

Importing this module imports Orbax, which takes seconds.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import ctypes
import dataclasses
import functools
import json
import posixpath
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.errors import TreeError, import_extra, tree_error
from treekit.checkpoint import _lazy, _metadata, _nesting
from treekit.checkpoint._entry import (
    Checkpoint,
    Entry,
    key_entry,
    name_path,
    python_entry,
    unreadable,
)
from treekit.checkpoint._lazy import Array, Lazy
from treekit.checkpoint.formats import Writer
from treekit.checkpoint.formats import orbax_layout as layout
from treekit.checkpoint.storage.files import (
    MAX_DEPTH,
    MAX_ENTRIES,
    check_limit,
    check_shape,
    first_line,
    reading,
)
from treekit.checkpoint.storage.locations import Location, children
from treekit.checkpoint.storage.sources import read_json

ocp: Any = import_extra("orbax.checkpoint", "orbax-checkpoint", "The Orbax format")
_handlers: Any = ocp.type_handlers

_BATCH_BYTES = 16 << 20  # Small arrays are written together, since each call has a fixed cost.
_CHUNK_BYTES = 16 << 20
_HOLDS_KEYS = tuple(map(int, ocp.__version__.split(".")[:2])) >= (0, 12)
_TRIM_BYTES = 4 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _release_buffers(moved_bytes: int) -> None:
    """glibc keeps the chunks that TensorStore's threads free, so memory would grow with a file."""
    if _malloc_trim and moved_bytes >= _TRIM_BYTES:
        _malloc_trim(ctypes.c_size_t(0))


def _outside_loop(function: Callable[[], Any]) -> Any:
    """Orbax needs an event loop of its own, and a notebook's thread already runs one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        has_loop = False
    else:
        has_loop = True
    if not has_loop:
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class _Unread:
    """What `_Deferring` restores. Orbax measures it as it would an array."""

    size, nbytes, shape, dtype = 0, 0, (0,), np.dtype(np.uint8)

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class _Deferring(_handlers.NumpyHandler):  # type: ignore[misc]
    """Restores each array as a promise to read it as NumPy, whatever devices saved it."""

    def __init__(self, stored_type: str, path: Location) -> None:
        super().__init__()
        self._stored_type, self._path = stored_type, path

    def typestr(self) -> str:
        return self._stored_type

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[_Unread]:
        return [self._defer(*pair) for pair in zip(infos, await self.metadata(infos))]

    def _defer(self, info: Any, metadata: Any) -> _Unread:
        dtype = np.dtype(metadata.dtype)
        shape = check_shape(list(metadata.shape), dtype, info.name)

        def read() -> Array:
            with reading(self._path):
                reader = _handlers.NumpyHandler()
                [array] = _outside_loop(lambda: asyncio.run(reader.deserialize([info])))
                if array.shape != shape or array.dtype != dtype:
                    raise ValueError(f"{info.name!r} changed after it was opened")
            _release_buffers(array.nbytes)
            return np.asarray(array.view(dtype), order="C")

        is_number = self._stored_type == "scalar" and not shape
        data = Lazy(shape, dtype, read, lambda: _lazy.slabs(read()))
        return _Unread(Entry(data, "number" if is_number else "array"))


def _registry(*own: tuple[type, Any]) -> Any:
    # Orbax warns unless it finds its own handler for jax.Array. A later one takes over its name.
    standard = [
        (jax.Array, _handlers.get_type_handler(jax.Array)),
        (str, _handlers.StringHandler()),
    ]
    return _handlers.create_type_handler_registry(*standard, *own)


def read(path: Location) -> Checkpoint:
    step_file = path / layout.STEP_FILE
    step = read_json(step_file) if step_file.is_file() else {}
    handlers = step.get("item_handlers")
    for item in handlers if isinstance(handlers, dict) else ():
        if not (path / item).is_dir():
            raise ValueError(f"its item {item!r} is missing")
    checkpoint = _read_item(path, 0)
    custom = step.get("custom_metadata") or step.get("custom") or {}
    extra = {f"step.{k}": json.dumps(v) for k, v in custom.items() if k != _metadata.KEY}
    return dataclasses.replace(checkpoint, extra={**extra, **checkpoint.extra})


def _read_item(path: Location, depth: int) -> Checkpoint:
    check_limit(depth, MAX_DEPTH, "its nesting")
    if layout.is_array(path / "checkpoint"):
        return _from_builtins(_read_array(path), path)
    if layout.is_tree(path):
        return _read_tree(path)
    if file := layout.json_file(path):
        return _from_builtins(read_json(file), path)
    if (path / layout.KEY_FOLDER).is_dir():
        data = _read_array(path / layout.KEY_FOLDER).data
        is_typed = read_json(path / "jax_random_key_metadata" / "metadata")["typed"]
        # Orbax records no implementation here, and restores the default one.
        impl = jax.config.values["jax_default_prng_impl"]
        return _from_builtins(key_entry(data, impl) if is_typed else Entry(data), path)
    if depth and not layout.items(path):
        reason = f"{path} is an item that is neither a pytree, an array nor JSON."
        return _from_builtins(unreadable(reason), path)
    return _read_step(path, depth)


def _read_array(path: Location) -> Entry:
    """An item that is one array. Orbax's handler for these takes no registry, and can't defer."""
    folder = _orbax_path(path)
    info = _handlers.ParamInfo(
        name="checkpoint",
        path=folder / "checkpoint",
        parent_dir=folder,
        is_ocdbt_checkpoint=False,
        ts_context=_handlers.get_ts_context(use_ocdbt=False),
        raise_array_data_missing_error=(path / layout.TREE_FILE).exists(),
    )
    [unread] = _outside_loop(
        lambda: asyncio.run(_Deferring("np.ndarray", path).deserialize([info]))
    )
    entry: Entry = unread.entry
    impl = _key_implementations(path).get("checkpoint")
    return key_entry(entry.data, impl) if impl else entry


def _read_step(path: Location, depth: int) -> Checkpoint:
    folders = {item.name: item for item in layout.items(path) if not layout.is_bookkeeping(item)}
    extra = {}
    if layout.is_bookkeeping(path / "metrics"):
        extra["metrics"] = json.dumps(read_json(path / "metrics" / "metrics"))
    if not folders:
        raise ValueError(f"it has neither items nor a {layout.TREE_FILE} file")
    items = {name: _read_item(item, depth + 1) for name, item in folders.items()}
    if len(items) == 1:
        [item] = items.values()
        return dataclasses.replace(item, extra={**extra, **item.extra})
    for name, item in items.items():
        extra.update({f"{name}.{key}": value for key, value in item.extra.items()})
    tree = {name: item.tree() for name, item in items.items()}
    return dataclasses.replace(_from_builtins(tree, path), extra=extra)


def _orbax_path(path: Location) -> Any:
    return import_extra("etils.epath", "etils", "The Orbax format").Path(str(path.resolve()))


def _from_builtins(tree: Any, path: Location) -> Checkpoint:
    nesting, leaves = _nesting.separate(tree)
    entries = {
        name: leaf.entry if isinstance(leaf, _Unread) else python_entry(leaf, path)
        for name, leaf in leaves.items()
    }
    return Checkpoint(entries, nesting)


def _read_tree(path: Location) -> Checkpoint:
    custom: Any = {}
    if (path / layout.TREE_FILE).is_file():
        metadata = read_json(path / layout.TREE_FILE)
        leaves = metadata["tree_metadata"].values()
        check_limit(len(leaves), MAX_ENTRIES, "its number of entries")
        depth = max((len(leaf["key_metadata"]) for leaf in leaves), default=0)
        check_limit(depth, MAX_DEPTH, "its nesting")
        custom = metadata.get("custom_metadata") or {}
    elif not (path / "checkpoint").exists():
        raise ValueError(f"its {layout.TREE_FILE} file is missing")
    custom = custom if isinstance(custom, dict) else {"custom_metadata": custom}
    record = custom.pop(_metadata.KEY, None)
    record = record and _metadata.loads(record.encode(), path)

    registry = _registry(
        (_Unread, _Deferring("jax.Array", path)),
        (np.ndarray, _Deferring("np.ndarray", path)),
        (int, _Deferring("scalar", path)),
    )
    is_ocdbt = (path / "manifest.ocdbt").exists()
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=is_ocdbt, type_handler_registry=registry)
    checkpoint = _from_builtins(_outside_loop(lambda: handler.restore(_orbax_path(path))), path)
    if record:
        names = {record.get("unnamed"): ""}
        return _metadata.decode({names.get(n, n): e for n, e in checkpoint.items()}, record)
    for name, impl in _key_implementations(path).items():
        checkpoint.entries[name] = key_entry(checkpoint.entries[name].data, impl)
    extra = {key: v if isinstance(v, str) else json.dumps(v) for key, v in custom.items()}
    return dataclasses.replace(checkpoint, extra=extra)


def _key_implementations(path: Location) -> dict[str, str]:
    """Which arrays were typed PRNG keys. Reading as NumPy would otherwise forget."""
    found = {}
    folder = path / "array_metadatas"
    files = children(folder) if folder.is_dir() else []
    for file in [file for file in files if file.name.startswith("process_")][:1]:
        for item in read_json(file)["array_metadatas"]:
            array = item["array_metadata"]
            if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
                found[array["param_name"]] = impl
    return found


class _Uncopied(np.ndarray[Any, Any]):
    """Orbax copies each array in case its owner changes it. These have no other owner."""

    def __deepcopy__(self, memo: Any) -> Any:
        return self.view(np.ndarray)


@dataclasses.dataclass(frozen=True)
class _Unwritten:
    position: int
    data: Lazy


class _Draining(_handlers.NumpyHandler):  # type: ignore[misc]
    """Reads each array just before it is written, and waits until it has been."""

    async def serialize(
        self, values: Sequence[_Unwritten], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        batches: list[list[tuple[_Unwritten, Any]]] = []
        free = -1
        for value, info in sorted(zip(values, infos), key=lambda pair: pair[0].position):
            if value.data.nbytes > free:
                batches.append([])
                free = _BATCH_BYTES
            batches[-1].append((value, info))
            free -= value.data.nbytes
        for batch in batches:
            await self._write(batch)
            _release_buffers(sum(value.data.nbytes for value, _ in batch))
        return []

    async def _write(self, batch: list[tuple[_Unwritten, Any]]) -> None:
        arrays = [value.data.read().view(_Uncopied) for value, _ in batch]
        options = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * len(batch)
        for future in await super().serialize(arrays, [info for _, info in batch], options):
            future.result()

    def memory_size(self, values: Sequence[_Unwritten]) -> list[tuple[int, int]]:
        return [(value.data.nbytes, value.data.nbytes) for value in values]


@functools.lru_cache(maxsize=64)
def _holds(dtype: np.dtype[Any]) -> bool:
    tensorstore: Any = import_extra("tensorstore", "tensorstore", "The Orbax format")
    return dtype.kind not in "SUMm" and isinstance(
        getattr(tensorstore, dtype.name, None), tensorstore.dtype
    )


def _store(name: str, entry: Entry) -> Lazy | None:
    if not entry.data.nbytes:  # Orbax refuses empty arrays.
        return None
    return entry.data if _holds(entry.data.dtype) else _metadata.as_unsigned(entry.data)


def prepare(checkpoint: Checkpoint) -> Writer:
    stored, record = _metadata.encode(checkpoint, _store)
    places: dict[str, str] = {}
    for name in stored:
        # Orbax takes a name for a path, and would keep one value for both `a` and `a/`.
        if (other := places.setdefault(name and posixpath.normpath(name), name)) != name:
            cause = f"Orbax would store {other!r} and {name!r} in one place."
            raise tree_error(name_path(name), cause, "Rename one of them.")

    def leaf(position: int, name: str, entry: Entry) -> Any:
        if entry.form == "number" and entry.data.dtype.kind != "c":
            return entry.read()
        if entry.form == "key" and name in stored and _HOLDS_KEYS:
            return entry.read()
        # Orbax files a string under a JSON pointer, in which these characters have meanings.
        if isinstance(entry.detail, str) and entry.form == "constant" and not {*"/~"} & {*name}:
            return entry.detail
        return _Unwritten(position, stored[name]) if name in stored else None

    def write(path: Location) -> None:
        leaves = {name: leaf(n, name, entry) for n, (name, entry) in enumerate(checkpoint.items())}
        if "" in leaves:  # A tree that is one leaf. Old Orbax can't store an array with no name.
            record["unnamed"] = "root" + "_" * max(map(len, leaves))
            leaves[record["unnamed"]] = leaves.pop("")
        tree = _nesting.for_library(checkpoint.nesting, leaves, lists=True)
        scalars = _handlers.ScalarHandler()
        registry = _registry((_Unwritten, _Draining()), (int, scalars), (float, scalars))
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        custom = {**checkpoint.extra, _metadata.KEY: _metadata.dumps(record).decode()}
        try:
            arguments = ocp.args.PyTreeSave(tree, custom_metadata=custom)
            _outside_loop(lambda: ocp.Checkpointer(handler).save(path, args=arguments))
        except ValueError as error:
            if isinstance(error, TreeError):
                raise
            # TensorStore reports a full disk, like all else, as a ValueError.
            raise OSError(f"Orbax could not write it: {first_line(error)}") from error

    return write

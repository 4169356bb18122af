"""Has Orbax write a checkpoint's entries, reading each one only as its turn comes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pathlib
import posixpath
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from treekit._core.dtypes import DType
from treekit._core.errors import TreeError, tree_error
from treekit.checkpoint.formats.orbax import layout, library
from treekit.checkpoint.formats.orbax.library import handlers, ocp, ts
from treekit.checkpoint.model import metadata, nesting
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint, Entry, name_path
from treekit.checkpoint.model.lazy import Lazy
from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.limits import first_line
from treekit.checkpoint.storage.url import Location

# Given the folder that will be written, one of Orbax's handlers and the arguments of its `save`.
Item = Callable[[Location], tuple[Any, object]]

_BATCH_BYTES = 16 << 20  # Small arrays are written together, since each call has a fixed cost.
_TREE_BATCH_BYTES = 256 << 20  # Whoever saves a tree has room for it, and each call syncs.
_CHUNK_BYTES = 16 << 20
_HOLDS_KEYS = tuple(map(int, ocp.__version__.split(".")[:2])) >= (0, 12)
# Orbax ends by merging and comparing what all processes wrote, which it must find in one folder.
# Without OCDBT there is nothing to merge, and their trees have been compared already.
_UNSHARED = {
    "use_ocdbt": False,
    "array_metadata_validator": types.SimpleNamespace(validate_all_array_metadatas=lambda _: None),
}


class _Uncopied(np.ndarray[Any, Any]):
    """Orbax copies each array in case its owner changes it. These have no other owner."""

    def __deepcopy__(self, memo: object) -> Any:
        return self.view(np.ndarray)


@dataclasses.dataclass(frozen=True)
class _Unwritten:
    position: int
    data: Lazy


class _BlockingHandler(handlers.TypeHandler):  # type: ignore[misc]
    """Returns or raises only once all its writes have ended.

    Orbax raises at the first that fails. The others would go on to write into a folder that is
    being removed, and then report to an event loop that has closed.
    """

    _failure: Exception | None = None

    async def serialize(self, values: object, infos: object, args: object = None) -> list[object]:
        for future in await super().serialize(values, infos, args):
            future.result()
        if self._failure:
            raise self._failure
        return []

    # A private method of Orbax's handlers for arrays and scalars. A test fails if it goes.
    async def _open_and_write(self, *arguments: object, **options: object) -> None:
        try:
            await super()._open_and_write(*arguments, **options)
        except ValueError as error:
            self._failure = error


class _Scalars(_BlockingHandler, handlers.ScalarHandler):  # type: ignore[misc]
    pass


class _StringWriter(_BlockingHandler, handlers.StringHandler):  # type: ignore[misc]
    pass


class _LazyWriter(_BlockingHandler, handlers.NumpyHandler):  # type: ignore[misc]
    """Reads each array just before it is written."""

    def __init__(self, batch_bytes: int) -> None:
        super().__init__()
        self._batch_bytes = batch_bytes

    async def serialize(  # type: ignore[override]
        self, values: Sequence[_Unwritten], infos: Sequence[object], args: object = None
    ) -> list[object]:
        if not processes.is_first():  # Orbax has the first process write what all of them hold.
            return []
        batches: list[list[tuple[_Unwritten, object]]] = []
        free = -1
        for value, info in sorted(zip(values, infos), key=lambda pair: pair[0].position):
            if value.data.nbytes > free:
                batches.append([])
                free = self._batch_bytes
            batches[-1].append((value, info))
            free -= value.data.nbytes
        for batch in batches:
            await self._write(batch)
            library.release_buffers(sum(value.data.nbytes for value, _ in batch))
        return []

    async def _write(self, batch: list[tuple[_Unwritten, object]]) -> None:
        arrays = [value.data.read().view(_Uncopied) for value, _ in batch]
        options = [ocp.SaveArgs(chunk_byte_size=_chunk_bytes(value.data)) for value, _ in batch]
        await super().serialize(arrays, [info for _, info in batch], options)

    def memory_size(self, values: Sequence[_Unwritten]) -> list[tuple[int, int]]:
        return [(value.data.nbytes, value.data.nbytes) for value in values]


def _chunk_bytes(data: Lazy) -> int:
    """Orbax cuts the longest axis into equal parts, so a prime length would give one a row."""
    longest, megabytes = max(data.shape, default=1), data.nbytes >> 20
    parts = max(n for n in range(1, megabytes + 2) if longest % n == 0)
    return max(_CHUNK_BYTES, data.nbytes // parts)


def _array_handler() -> object:
    """Orbax's own, which returns only once it has written."""
    standard = handlers.get_type_handler(jax.Array)

    async def serialize(values: object, infos: Sequence[Any], args: object = None) -> object:
        # Else Orbax waits for the first process to make it, and that one may have failed.
        if not processes.is_single_process():
            (infos[0].parent_dir / layout.ARRAYS_FOLDER).mkdir(parents=True, exist_ok=True)
        for future in await standard.serialize(values, infos, args):
            future.result()
        return []

    handler = copy.copy(standard)
    handler.serialize = serialize
    return handler


@functools.lru_cache(maxsize=64)
def holds(dtype: DType) -> bool:
    return dtype.kind not in "SUMm" and isinstance(getattr(ts, dtype.name, None), ts.dtype)


def _store(name: str, entry: Entry) -> Lazy | None:
    if not entry.data.nbytes:  # Orbax refuses empty arrays.
        return None
    return entry.data if holds(entry.data.dtype) else metadata.as_unsigned(entry.data)


def device_array(entry: Entry) -> jax.Array:
    """The entry as a JAX array that Orbax takes: one that every process has its part of."""
    if entry.distributed is not None:
        return entry.distributed
    if entry.form != "key":
        return processes.replicated(entry.read())
    words = processes.replicated(entry.data.read())
    keys: jax.Array = jax.random.wrap_key_data(words, impl=entry.detail)
    return keys


def tree_item(checkpoint: Checkpoint) -> Item:
    stored, record = metadata.encode(checkpoint, _store)
    places: dict[str, str] = {}
    for name in stored:
        # Orbax takes a name for a path, and would keep one value for both `a` and `a/`.
        if (other := places.setdefault(name and posixpath.normpath(name), name)) != name:
            cause = f"Orbax would store {other!r} and {name!r} in one place."
            raise tree_error(name_path(name), cause, "Rename one of them.")

    def leaf(position: int, name: str, entry: Entry) -> object:
        if entry.form == "number" and entry.data.dtype.kind != "c":
            return entry.read()
        # Orbax files a string under a JSON pointer, in which these characters have meanings.
        if entry.type_name == "str" and not {*"/~"} & {*name} and metadata.is_text(entry.detail):
            return entry.detail
        if name not in stored:
            return None
        if entry.form == "key" and _HOLDS_KEYS:
            return device_array(entry)
        if entry.distributed is not None and holds(entry.data.dtype):
            is_key = entry.form == "key"
            return jax.random.key_data(entry.distributed) if is_key else entry.distributed
        return _Unwritten(position, stored[name])

    def item(path: Location) -> tuple[Any, object]:
        leaves = {name: leaf(n, name, entry) for n, (name, entry) in enumerate(checkpoint.items())}
        containers = checkpoint.nesting
        if "" in leaves:  # A lone leaf, or the key "". Old Orbax can't store an array with no name.
            record["unnamed"] = "root" + "_" * max(map(len, leaves))
            leaves[record["unnamed"]], containers = leaves.pop(""), nesting.FLAT
        tree = nesting.for_library(containers, leaves, lists=True)
        scalars, is_tree = _Scalars(), checkpoint.format == IN_MEMORY and not checkpoint.paths
        registry = handlers.create_type_handler_registry(
            (jax.Array, _array_handler()),
            (str, _StringWriter()),
            (_Unwritten, _LazyWriter(_TREE_BATCH_BYTES if is_tree else _BATCH_BYTES)),
            (int, scalars),
            (float, scalars),
        )
        options = _UNSHARED if processes.has_own_folder(path) else {}
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)
        custom = {**checkpoint.extra, metadata.KEY: metadata.dumps(record).decode()}
        return handler, ocp.args.PyTreeSave(tree, custom_metadata=custom)

    return item


def save(path: Location, handler: Any, arguments: object, **options: object) -> None:
    assert isinstance(path, pathlib.Path)  # A remote target is written locally, and then uploaded.
    write_data = handler.save

    def write_together(*given: object, **named: object) -> None:
        # Orbax's next barrier would wait for good for a process that has failed.
        with processes.fail_on_all_hosts(), _disk_errors():
            write_data(*given, **named)

    handler.save = write_together  # Orbax would not know a subclass, and would store its name.
    with _disk_errors():
        library.outside_loop(
            lambda: ocp.Checkpointer(handler).save(path, args=arguments, **options)
        )
    if processes.has_own_folder(path):  # Orbax renames the folders of the first process only.
        for folder in sorted(path.parent.rglob(f"*{layout.UNFINISHED}*"), reverse=True):
            folder.rename(folder.with_name(folder.name.partition(layout.UNFINISHED)[0]))


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except TreeError:
        raise
    except ValueError as error:  # TensorStore reports a full disk, like all else, as one.
        raise OSError(f"Orbax could not write it: {first_line(error)}") from error

"""Orbax at a URL. Orbax can reach only gs://, and not with a caller's `storage_options`.

So Orbax is shown a local copy of the few small files that hold the structure, and TensorStore is
handed the chunks of each array as they are fetched. Both still do all the parsing.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import pathlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treekit.checkpoint.formats.orbax import layout
from treekit.checkpoint.formats.orbax.arrays import ArrayWindow, Check, Running, Spec, Store, copy
from treekit.checkpoint.formats.orbax.library import ts
from treekit.checkpoint.model.lazy import Array
from treekit.checkpoint.storage.limits import MAX_DEPTH, MAX_HEADER_BYTES, check_limit
from treekit.checkpoint.storage.prefetch import THREADS
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import Location


@contextlib.contextmanager
def structure_files(path: Location) -> Iterator[pathlib.Path]:
    """A local folder that has them."""
    if isinstance(path, pathlib.Path):
        yield path.resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in (layout.TREE_FILE, layout.OLD_TREE_FILE, layout.MANIFEST, "_strings.json"):
            if (path / name).is_file():
                pathlib.Path(folder, name).write_bytes(Source(path / name).read())
        yield pathlib.Path(folder)


def _in_memory(files: Mapping[str, bytes]) -> Any:
    """A new key-value store of TensorStore's."""
    store = ts.KvStore.open({"driver": "memory"}, context=ts.Context()).result()
    for key, value in files.items():
        store.write(key, value).result()
    return store


class Chunks:
    """The stored chunks of one pytree's arrays."""

    def __init__(self, path: Location, checks: Sequence[Check], specs: Mapping[str, Spec]) -> None:
        self._path, self._checks, self._specs = path, checks, specs
        self._headers: dict[str, dict[str, bytes]] = {}
        self._source = functools.cache(self._file)
        # A read waits for its fetches, so the two can't share threads.
        self._reads = concurrent.futures.ThreadPoolExecutor(THREADS)
        self._fetches = concurrent.futures.ThreadPoolExecutor(THREADS)
        # In OCDBT, each key's value, or where that is. Otherwise each key is a file.
        self._index: dict[str, bytes | str] | None = None
        if (path / layout.MANIFEST).is_file():
            self._index = {}
            manifest = _in_memory({layout.MANIFEST: Source(path / layout.MANIFEST).read()})
            root = ts.ocdbt.dump(manifest).result()["versions"][-1]["root"]
            if root["statistics"]["num_keys"]:
                self._index = dict(self._list(root["location"], b"", 0))

    def _file(self, name: str) -> Source:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"it names {name!r}, which is outside its folder")
        return Source(self._path / name)

    def _fetch(self, place: str) -> bytes:
        _, base, file, offset, size = place.split(":")
        source = self._source(base + file)
        source.require(int(offset) + int(size), "a chunk")
        return source.read(int(offset), int(size))

    def _list(self, place: str, prefix: bytes, depth: int) -> Iterator[tuple[str, bytes | str]]:
        check_limit(depth, MAX_DEPTH, "its nesting")
        kind, base, _, _, size = place.split(":")
        check_limit(int(size), MAX_HEADER_BYTES, "its header's size in bytes")
        store = _in_memory({f"{base}node": self._fetch(place)})
        for entry in ts.ocdbt.dump(store, f"{kind}:{base}:node:0:{size}").result()["entries"]:
            if "location" in entry:
                inner = prefix + entry["subtree_common_prefix"]
                yield from self._list(entry["location"], inner, depth + 1)
            else:
                value = entry["inline_value" if "inline_value" in entry else "indirect_value"]
                yield (prefix + entry["key"]).decode(), value

    def _values(self, name: str, keys: Sequence[str]) -> dict[str, bytes]:
        """Those of an array's keys that exist. TensorStore knows whether one may be absent."""

        def value(key: str) -> bytes | None:
            key = f"{name.removesuffix('/')}/{key}"
            if self._index is None:
                return Source(file).read() if (file := self._path / key).is_file() else None
            found = self._index.get(key)
            return self._fetch(found) if isinstance(found, str) else found

        values = self._fetches.map(value, keys) if keys[1:] else map(value, keys)
        return {key: found for key, found in zip(keys, values) if found is not None}

    def _store(self, name: str, chunks: Mapping[str, bytes]) -> Store:
        files = _in_memory({**self._headers[name], **chunks})
        return ts.open(self._specs[name], kvstore=files.spec(retain_context=True)).result()

    def open(self) -> dict[str, Store]:
        """Stores that know their shapes and dtypes, and hold no data."""

        def open_one(name: str) -> Store:
            header = "zarr.json" if self._specs[name]["driver"] == "zarr3" else ".zarray"
            self._headers[name] = self._values(name, [header])
            if not self._headers[name]:
                raise ValueError(f"its array {name!r} is missing")
            return self._store(name, {})

        return dict(zip(self._specs, self._reads.map(open_one, self._specs)))

    def start(self, part: ArrayWindow, out: Array) -> Running:
        def read() -> None:
            is_sure = False
            try:
                chunks = self._values(part.name, _chunk_keys(part))
                copy(self._store(part.name, chunks), part.index, out).result()
                # Without OCDBT, a new save's chunks have the same names as the old one's.
                is_sure = self._index is not None
            finally:
                for check in () if is_sure else self._checks:
                    check()

        return self._reads.submit(read)


def _chunk_keys(part: ArrayWindow) -> list[str]:
    """zarr's names for the chunks that a window touches."""
    sizes = part.store.chunk_layout.write_chunk.shape or ()
    axes = [range(w.start // size, -(-w.stop // size)) for w, size in zip(part.index, sizes)]
    cells = [[str(index) for index in cell] for cell in itertools.product(*axes)]
    spec = part.store.spec().to_json()
    if spec["driver"] == "zarr3":
        return ["/".join(["c", *cell]) for cell in cells]
    return [spec["metadata"].get("dimension_separator", ".").join(cell) or "0" for cell in cells]

"""`open`: a checkpoint's names, without its data."""

from __future__ import annotations

import contextlib
import dataclasses

from treekit.checkpoint import _nesting
from treekit.checkpoint._entry import Checkpoint
from treekit.checkpoint._locating import locate
from treekit.checkpoint._recognising import recognise
from treekit.checkpoint._subtrees import At, subtree
from treekit.checkpoint.formats import FORMATS, shards
from treekit.checkpoint.storage.files import (
    MAX_DEPTH,
    MAX_ENTRIES,
    StrPath,
    check_limit,
    reading,
)
from treekit.checkpoint.storage.locations import Location, StorageOptions, location
from treekit.checkpoint.storage.uploading import check_finished
from treekit.checkpoint.storage.urls import Url


def open(path: StrPath, *, at: At = None, storage_options: StorageOptions = None) -> Checkpoint:
    """A checkpoint's names, each with a `shape`, a `dtype` and `read()`. It reads no data.

    >>> tk.checkpoint.save("opened.npz", {"dense": {"w": np.ones((2, 3), np.float32)}})
    >>> entry = tk.checkpoint.open("opened.npz")["dense.w"]
    >>> entry.shape, entry.dtype, float(entry.read().sum())
    ((2, 3), dtype('float32'), 6.0)

    `path` is a file, a shard index, a model's folder, or an Orbax run, step or item. It may be
    a URL such as `hf://openai-community/gpt2`, whose file system is given `storage_options`. `at`
    opens only the part under that name, such as `"state.params"`.
    """
    found = location(path, storage_options)
    with reading(found):
        found = locate(_or_its_index(found))
    return subtree(read(found), at)


def _or_its_index(path: Location) -> Location:
    """A model that was saved in shards opens by the path that it was saved to."""
    is_root = isinstance(path, Url) and path.is_root
    if path.suffix and not is_root and not path.exists():
        with contextlib.suppress(OSError):
            if (index := shards.index_of(path)).is_file():
                return index
    return path


def read(path: Location, format: str | None = None, *, is_shard: bool = False) -> Checkpoint:
    with reading(path):
        format = format or ("orbax" if path.is_dir() else recognise(path))
        if isinstance(path, Url) and path.is_dir():
            check_finished(path)
        if format == "index" and is_shard:
            raise ValueError("it is named as a shard, but holds JSON")
        if format == "index":
            return shards.read(path, lambda shard: read(shard, is_shard=True))
        checkpoint = FORMATS[format].read(path)
        check_names(checkpoint)
        return dataclasses.replace(checkpoint, format=format, paths=(path,))


def check_names(checkpoint: Checkpoint) -> None:
    """Against treekit's limits."""
    check_limit(len(checkpoint), MAX_ENTRIES, "its number of entries")
    for name in checkpoint:
        if len(name) >= MAX_DEPTH:  # A shorter one is within them all.
            _nesting.check_name(name)

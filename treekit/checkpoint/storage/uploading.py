"""Writes to a store that has no rename. One upload is atomic there, and several are ordered."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import pathlib
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from treekit._core.errors import TreeError
from treekit.checkpoint.storage.limits import STAGING_SUFFIX, FileSet, exists_error, file_error
from treekit.checkpoint.storage.source import check_what_was_read
from treekit.checkpoint.storage.url import Url

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# A folder holds this file from the first change to the last, and is refused while it does.
UNFINISHED = "upload" + STAGING_SUFFIX
_LEAST_PART_BYTES = 8 << 20


class _Upload(io.BufferedIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._size = url, 0
        self._file = url.ask(lambda: url.fs.open(url.key, "wb"))
        # s3fs holds a few copies of a part, and its parts are large so that 10,000 of them suffice.
        is_set = url.options.keys() & {"default_block_size", "fixed_upload_size"}
        self._sizes_parts = url.protocol == "s3" and not is_set

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: ReadableBuffer) -> int:
        count = memoryview(data).nbytes
        if self._sizes_parts:
            self._file.blocksize = max(_LEAST_PART_BYTES, self._size // 1000)
        self._url.ask(lambda: self._file.write(data))
        self._size += count
        return count

    def commit(self) -> None:
        self._url.ask(self._file.close)

    def discard(self) -> None:
        if not self._url.store.is_atomic:
            with contextlib.suppress(TreeError):
                self.commit()
            return
        with contextlib.suppress(TreeError):
            self._url.ask(self._file.discard)
        self._file.closed = True  # Or fsspec would commit it, when it is collected.


@contextlib.contextmanager
def create(url: Url) -> Iterator[BinaryIO]:
    if not url.store.is_atomic:  # It may have real folders.
        url.ask(lambda: url.fs.makedirs(url.parent.key, exist_ok=True))
    upload = _Upload(url)
    try:
        yield upload  # type: ignore[misc]
        check_what_was_read()
        if url.must_be_new and url.current_stamp() is not None:
            raise exists_error(url)
        upload.commit()
    except BaseException:
        upload.discard()
        raise
    finally:
        url.forget()


@contextlib.contextmanager
def replacing(files: FileSet[Url], overwrite: bool, try_first: bool) -> Iterator[list[Url]]:
    """Where to write each of `files.new`, in order. The old files stay until all are written."""
    *shards, head = files.new
    overlaps = not set(shards).isdisjoint(files.old)
    is_staged = overlaps or not head.store.is_atomic or (try_first and bool(files.old))
    prefix = f".{head.name[:40]}."
    places = [dataclasses.replace(url, must_be_new=not overwrite) for url in files.new]
    if is_staged:
        token = secrets.token_hex(4)
        places = [
            head.with_name(f"{prefix}{token}.{n}{STAGING_SUFFIX}") for n in range(len(places))
        ]
    try:
        yield places
        if is_staged:
            if not overwrite and head.current_stamp() is not None:
                raise exists_error(head)
            for index in files.outdated_index():  # Moved, so that a refusal to copy does no harm.
                move(index, head.with_name(f"{prefix}{token}.old{STAGING_SUFFIX}"))
            for place, url in zip(places, files.new):
                move(place, url)
    except BaseException as error:
        if is_staged or not isinstance(error, FileExistsError):  # Else they are another writer's.
            with contextlib.suppress(TreeError):
                remove(place for place in reversed(places) if place not in files.old)
        raise
    finally:
        head.forget()
    remove(url for url in files.old if url not in files.new)
    if is_staged:  # What a killed writer left.
        litter = (url for url in head.parent.iterdir() if url.name.startswith(prefix))
        remove([url for url in litter if url.name.endswith(STAGING_SUFFIX)])


@contextlib.contextmanager
def replacing_folder(url: Url, marks: Sequence[str]) -> Iterator[pathlib.Path]:
    """A local path to write a folder at, which is uploaded if the block ends well.

    `marks` are the names of the files that make a folder look like a checkpoint, least first.
    """
    with tempfile.TemporaryDirectory() as temporary:
        local = pathlib.Path(temporary, "new")
        yield local
        check_what_was_read()
        _upload_folder(local, url, marks)


def _upload_folder(local: pathlib.Path, url: Url, marks: Sequence[str]) -> None:
    url.forget()
    new = {url / file.relative_to(local): file for file in local.rglob("*") if file.is_file()}
    old = set(_files_in(url)) if url.is_dir() else set()
    # OCDBT gives data files new names, so they can go up while the old checkpoint still opens.
    early = {file for file in new if old and file not in old and file.parent.name == "d"}
    for file in early:
        upload(new[file], file)
    begin_replacing(url, marks, early)
    for file in marks_last(new.keys() - early, marks):
        upload(new[file], file)
    remove([url / UNFINISHED])


def begin_replacing(folder: Url, marks: Sequence[str], keep: Iterable[Url] = ()) -> None:
    """Mark a folder as unfinished, and empty it."""
    if folder.is_file():
        remove([folder])
    with create(folder / UNFINISHED):
        pass
    remove(reversed(marks_last(set(_files_in(folder)) - {folder / UNFINISHED, *keep}, marks)))


def marks_last(files: Iterable[Url], marks: Sequence[str]) -> list[Url]:
    def rank(file: Url) -> tuple[int, int]:
        return marks.index(file.name) + 1 if file.name in marks else 0, -len(file.parts)

    return sorted(files, key=rank)


def move(old: Url, new: Url) -> None:
    from fsspec import AbstractFileSystem

    fs = new.fs
    if not new.store.is_atomic:  # It may have real folders.
        new.ask(lambda: fs.makedirs(new.parent.key, exist_ok=True))
    if not new.store.is_atomic and type(fs).mv is not AbstractFileSystem.mv:  # It can rename.
        new.ask(lambda: fs.mv(old.key, new.key))
        new.forget()
    else:  # fsspec's own `mv` would take a name such as `lr[1]` for a pattern.
        new.ask(lambda: fs.cp_file(old.key, new.key))
        remove([old])


def upload(file: pathlib.Path, url: Url) -> None:
    with file.open("rb") as data, create(url) as target:
        shutil.copyfileobj(data, target, 1 << 20)


def _files_in(folder: Url) -> Iterator[Url]:
    for child in folder.iterdir():
        yield from _files_in(child) if child.is_dir() else [child]


def remove(urls: Iterable[Url]) -> None:
    for url in urls:
        with contextlib.suppress(FileNotFoundError):
            url.ask(functools.partial(url.fs.rm_file, url.key))
        url.forget()


def check_finished(folder: Url) -> None:
    if (folder / UNFINISHED).exists():
        cause = "an upload to this folder is under way, or was interrupted."
        raise file_error(folder, cause, "Wait for it, or save it again with overwrite=True.")

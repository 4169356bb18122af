"""Commits to a store that has no rename and no lock. Only one upload is atomic there.

Writers can't take turns, so each removes only what it saw before it replaced the head, and only if
that is still the same. Nothing that another writer has committed since is lost.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import math
import os
import pathlib
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, cast

from typing_extensions import Buffer

from treekit._core.errors import TreeError
from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.commit import Commit, create
from treekit.checkpoint.storage.limits import (
    MAX_HEADER_BYTES,
    STAGING_SUFFIX,
    UNFINISHED_UPLOAD,
    ExistingFileError,
    RefusedError,
    file_error,
    lost_race_error,
)
from treekit.checkpoint.storage.source import Source, check_what_was_read
from treekit.checkpoint.storage.stores import Info, stamp
from treekit.checkpoint.storage.url import Location, Url, files_in, is_there

_LEAST_PART_BYTES = 8 << 20
_MOST_PARTS = 5_000  # Half of S3's limit.
_STRAY_SECONDS = 24 * 3600  # A shard that no index lists after this long is a killed writer's.
_CLAIM_SECONDS = 15 * 60  # So is an unfinished folder that has not changed for this long.
_TOKEN_KEY = "treekit-upload"  # In an object's own metadata.
_live_claims: set[str] = set()


def check(commit: Commit[Url]) -> None:
    url = commit.path
    if url.protocol == "http":
        raise file_error(url, "a web address can only be read.", "Write to a bucket or a disk.")
    if not commit.is_folder and is_there(url) and url.is_dir():
        raise file_error(url, "this is a folder.", "Name a file inside it.", ExistingFileError)
    if commit.is_folder:
        _remains(commit)
        return
    heads = commit.existing().heads
    _changes_beside(commit, bool(heads))
    if any(head.info.get("storageClass") == "RAPID" for head in heads):
        raise _not_in_one_step(url, "a file in a zonal bucket", "Save it under a new name.")


def staged(commit: Commit[Url]) -> contextlib.AbstractContextManager[Iterable[Location]]:
    return _staged_folder(commit) if commit.is_folder else _staged_files(commit)


def _not_in_one_step(url: Location, what: str, remedy: str) -> TreeError:
    cause = f"it already exists, and this store can't replace {what} in one step."
    return file_error(url, cause, remedy, ExistingFileError)


def _changes_beside(commit: Commit[Url], has_old: bool) -> dict[Url, bytes]:
    folder = commit.path.parent
    changes = {folder / name: data for name, data in commit.changes_beside().items()}
    for file in changes:
        if has_old or is_there(file):
            raise _not_in_one_step(folder, f"weights and {file.name}", "Use a new folder.")
    return changes


@contextlib.contextmanager
def _staged_files(commit: Commit[Url]) -> Iterator[Iterable[Location]]:
    url = commit.path
    head, shards, index = url.with_name(commit.head_name), [], b""
    if commit.shards:
        # A name that was ever listed is not used again: a slow writer may be about to remove it.
        names = commit.shards.names
        if commit.find(url).files or is_there(url.with_name(names[0])):
            names = commit.shards.unique_names
        shards, index = [url.with_name(name) for name in names], commit.shards.index_of(names)
    old_heads: dict[Url, Info] = {}
    old_shards: list[Url] = []
    is_sent = False

    def get_ready() -> None:
        nonlocal is_sent
        url.forget()
        old = commit.existing(has_begun=True)
        old_heads.update((h, h.info) for h in old.heads)
        long_ago = time.time() - _STRAY_SECONDS
        stale = [x for x in old.strays if x not in shards and (x.modified or math.inf) < long_ago]
        old_shards.extend([*old.shards, *stale])
        if missing := [shard for shard in shards if not shard.exists()]:
            raise file_error(missing[0], "another writer has removed this.", "Save it again.")
        for file, data in _changes_beside(commit, bool(old.heads)).items():
            with _replacing(file, must_be_new=True) as place:
                _put(place, data)
        is_sent = True

    replacing = functools.partial(_replacing, head, not commit.overwrite, get_ready)
    try:
        if commit.shards:
            yield [_uploading(shard, True, nbytes=commit.nbytes) for shard in shards]
            with replacing() as place:
                _put(place, index)
        else:
            with replacing(commit.is_verified, commit.nbytes) as place:
                yield [place]
    except BaseException as error:
        with contextlib.suppress(TreeError):
            # A request whose answer was lost may have been carried out, or may yet be.
            was_refused = isinstance(error, RefusedError | ExistingFileError)
            if shards and (not is_sent or (was_refused and _contents(head) != index)):
                _remove(shard for shard in reversed(shards) if shard.path in url.store.uploaded)
        raise
    # S3's ETag is a hash. If it is unchanged, the other head's writer may yet remove this one.
    replaced = old_heads.pop(head, None)
    if replaced and old_heads and head.current_stamp() in (None, stamp(replaced)):
        return
    if all(_remove_if_same(*pair) for pair in old_heads.items()):
        _tidy(shard for shard in old_shards if shard not in shards)


@contextlib.contextmanager
def _replacing(
    url: Url,
    must_be_new: bool,
    get_ready: Callable[[], None] = lambda: None,
    is_read_first: bool = False,
    nbytes: int = 0,
) -> Iterator[Url]:
    """Where to write one file, so that it appears at `url` whole."""
    if url.store.is_atomic and not is_read_first:
        yield _uploading(url, must_be_new, get_ready, nbytes)
        return
    prefix = f".{url.name[:40]}."
    hidden = url.with_name(f"{prefix}{secrets.token_hex(4)}{STAGING_SUFFIX}")
    try:
        yield _uploading(hidden, False, nbytes=nbytes)
        get_ready()
        if must_be_new and is_there(url):
            raise lost_race_error(url)
        if must_be_new and url.store.has_conditions:  # An upload takes that condition, but no copy.
            place, source = _uploading(url, True, nbytes=nbytes), Source(hidden)
            with create(place) as file:
                for start in range(0, source.size, _LEAST_PART_BYTES):
                    file.write(source.read(start, _LEAST_PART_BYTES))
        else:
            url.ask(lambda: url.store.move(hidden.key, url.key))
    finally:
        _tidy([hidden])
    with contextlib.suppress(TreeError):  # A killed writer's. A live one's move would only fail.
        litter = [file for file in url.parent.iterdir() if file.name.startswith(prefix)]
        _tidy(file for file in litter if file.name.endswith(STAGING_SUFFIX))


@contextlib.contextmanager
def _staged_folder(commit: Commit[Url]) -> Iterator[Iterable[Location]]:
    """Each process writes its part to its own disk, and uploads it once the first has a claim."""
    url = commit.path
    suffix = "" if processes.is_single_process() else processes.OWN_FOLDER_SUFFIX
    with tempfile.TemporaryDirectory(suffix) as temporary:
        yield [folder := pathlib.Path(temporary, "new")]
        files = {url / file.relative_to(folder): file for file in files_in(folder)}
        seal = files.pop(url / commit.marks[-1], None)
        claim = _claim(commit, seal.read_bytes() if seal else b"\n")
        owning = claim if processes.is_first() else contextlib.nullcontext()
        # In this order, so that nobody is still uploading when a failure empties the folder.
        with owning, processes.fail_on_all_hosts():
            for are_marks in (False, True):
                processes.exchange()
                for file, local in files.items():
                    if (file.name in commit.marks) == are_marks:
                        upload_file(local, file)


@contextlib.contextmanager
def _claim(commit: Commit[Url], seal: bytes) -> Iterator[None]:
    """Of several writers, the one who makes the claim file gets the folder. Readers refuse a
    folder that has this file, until it is sealed."""
    folder, token = commit.path, secrets.token_hex(8)
    claim, text = folder / UNFINISHED_UPLOAD, f"{socket.gethostname()} {os.getpid()} {token}"
    folder.forget()
    for file, info in _remains(commit).items():
        if not _remove_if_same(file, info):
            raise lost_race_error(folder)
    _live_claims.add(token)
    is_ours = False
    try:
        _put(_uploading(claim, must_be_new=True), text.encode())
        # Another may have come and gone since the last look.
        if not (is_ours := list(files_in(folder)) == [claim]):
            raise lost_race_error(folder)
        yield
        if _contents(claim) != text.encode():
            raise lost_race_error(folder)
        _put(_uploading(folder / commit.marks[-1], must_be_new=False), seal)
    except BaseException:
        with contextlib.suppress(TreeError):
            if _contents(claim) == text.encode():
                written = files_in(folder) if is_ours else ()
                _remove(_marks_first(commit, {claim, *written}))
        raise
    finally:
        _live_claims.discard(token)
    _tidy([claim])


def _remains(commit: Commit[Url]) -> dict[Url, Info]:
    """What a killed writer left in the folder, in the order to remove it. All else is refused."""
    folder = commit.path
    claim = folder / UNFINISHED_UPLOAD
    # Before the look for a seal, since a writer seals its folder and then ends.
    is_claimed = folder.is_dir() and claim.exists()
    may_be_alive = not is_claimed or _may_be_alive(_contents(claim) or b"")
    folder.forget()
    if not folder.is_dir() or not claim.exists() or (folder / commit.marks[-1]).exists():
        if commit.find(folder).heads:
            remedy = "Save it as a new step or under a new name, and delete the old one afterwards."
            raise _not_in_one_step(folder, "a folder", remedy)
        return {}
    files = _marks_first(commit, files_in(folder))
    remains = {file: file.info for file in files}
    changed = max(file.modified or time.time() for file in files)
    if may_be_alive and changed > time.time() - _CLAIM_SECONDS:
        cause = "another writer is uploading this, or was until a few minutes ago."
        remedy = f"Save it under a new name, or try again in {_CLAIM_SECONDS // 60} minutes."
        raise file_error(folder, cause, remedy, ExistingFileError)
    if not commit.overwrite:
        cause = "an upload to this folder was interrupted."
        remedy = "Replace it with overwrite=True (--overwrite)."
        raise file_error(folder, cause, remedy, ExistingFileError)
    return remains


def _may_be_alive(claim: bytes) -> bool:
    """Only a writer on this machine can be known to have ended."""
    host, process, token, *_ = *claim.decode(errors="replace").split(), "", "", ""
    if host != socket.gethostname() or not process.isdigit() or os.name != "posix":
        return True
    if int(process) == os.getpid():
        return token in _live_claims
    try:
        os.kill(int(process), 0)  # Sends nothing.
    except (OSError, OverflowError) as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _marks_first(commit: Commit[Url], files: Iterable[Url]) -> list[Url]:
    """So that a folder stops looking whole at once, and stays claimed to the end."""
    order = {name: -place for place, name in enumerate(commit.marks, 1)} | {UNFINISHED_UPLOAD: 1}
    return sorted(files, key=lambda file: (order.get(file.name, 0), len(file.parts)))


def _uploading(
    url: Url, must_be_new: bool, get_ready: Callable[[], None] = lambda: None, nbytes: int = 0
) -> Url:
    """`url`, as a place that can be written."""

    @contextlib.contextmanager
    def upload() -> Iterator[BinaryIO]:
        is_exclusive = must_be_new and url.store.has_conditions
        if must_be_new and not is_exclusive and url.current_stamp() is not None:
            raise lost_race_error(url)
        file = _Upload(url, "xb" if is_exclusive else "wb", nbytes)
        try:
            yield cast(BinaryIO, file)
            check_what_was_read()
            get_ready()
            file.commit()
        except BaseException:
            file.discard()
            raise
        finally:
            url.forget()

    return dataclasses.replace(url, upload=upload)


class _Upload(io.BufferedIOBase):
    def __init__(self, url: Url, mode: str, nbytes: int) -> None:
        self._url, self._size, self._token = url, 0, secrets.token_hex(8)
        options: dict[str, object] = {}
        if mode == "xb":
            own = getattr(url.fs, "s3_additional_kwargs", {}).get("Metadata", {})
            name = "Metadata" if url.protocol == "s3" else "metadata"
            options[name] = {**own, _TOKEN_KEY: self._token}
        # s3fs holds a few copies of a part, and by default its parts are 50 MB.
        if url.protocol == "s3" and "default_block_size" not in url.store.options:
            options["block_size"] = max(_LEAST_PART_BYTES, nbytes // _MOST_PARTS)
        if not url.store.is_atomic:  # It may have real folders.
            url.ask(lambda: url.fs.makedirs(url.parent.key, exist_ok=True))
        self._file = url.ask(lambda: url.fs.open(url.key, mode, **options))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Buffer) -> int:
        self._url.ask(lambda: self._file.write(data))
        self._size += (count := memoryview(data).nbytes)
        return count

    def commit(self) -> None:
        try:
            self._url.ask(self._file.close)
        except ExistingFileError:
            # A client that gets no answer sends the request again, and then loses to itself.
            if not self._has_arrived():
                raise
        self._url.store.uploaded.add(self._url.path)

    def _has_arrived(self) -> bool:
        url = self._url
        with contextlib.suppress(TreeError):
            url.fs.invalidate_cache(url.key)
            return bool(url.ask(lambda: url.fs.getxattr(url.key, _TOKEN_KEY)) == self._token)
        return False

    def discard(self) -> None:
        """Where uploads are not atomic, the caller must remove the part that is there."""
        with contextlib.suppress(TreeError):
            if not self._url.store.is_atomic:
                self.commit()
                return
            try:
                self._url.ask(self._file.discard)
            finally:
                self._file.closed = True  # Or fsspec would commit it, when it is collected.


def _put(place: Url, data: bytes) -> None:
    with create(place) as file:
        file.write(data)


def upload_file(local: pathlib.Path, url: Url) -> None:
    place = _uploading(url, must_be_new=False, nbytes=local.stat().st_size)
    with local.open("rb") as data, create(place) as file:
        shutil.copyfileobj(data, file, 1 << 20)


def _contents(url: Url) -> bytes | None:
    url.forget()
    return None if url.current_stamp() is None else Source(url).read(0, MAX_HEADER_BYTES)


def _remove(urls: Iterable[Url]) -> None:
    for url in urls:
        with contextlib.suppress(FileNotFoundError):
            url.ask(functools.partial(url.fs.rm_file, url.key))
        url.forget()


def _tidy(urls: Iterable[Url]) -> None:
    """Remove what no reader looks at. A failure here is no failure to save."""
    for url in list(urls):
        with contextlib.suppress(TreeError):
            _remove([url])


def _remove_if_same(url: Url, info: Info) -> bool:
    """False if another writer has replaced it since `info` was taken."""
    try:
        url.ask(lambda: url.store.remove_version(url.key, info))
    except (ExistingFileError, FileNotFoundError):
        return False
    finally:
        url.forget()
    return True

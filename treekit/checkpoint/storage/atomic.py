"""Replaces a file or a folder all at once, so that no crash leaves half of either."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from treekit._core.errors import TreeError
from treekit.checkpoint.storage.limits import (
    STAGING_SUFFIX,
    FileSet,
    disk_error,
    exists_error,
    file_error,
)

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_LOCK = "locked"
_WRITEBACK_BYTES = 8 << 20
SET_ASIDE_SUFFIX = ".treekit-old"


@contextlib.contextmanager
def replacing(
    path: pathlib.Path, overwrite: bool, check: Callable[[], None]
) -> Iterator[pathlib.Path]:
    """A path to write to, which becomes `path` if the block ends well and `check` still passes."""
    target = pathlib.Path(os.path.realpath(path))
    with writing(path), _staging(target) as folder:
        new = folder / "new"
        yield new
        _sync_tree(new)
        check()  # Writing may have taken minutes.
        _keep_mode(target, new)
        _commit(new, target, overwrite)
        _sync(target.parent)


@contextlib.contextmanager
def replacing_set(
    new: list[pathlib.Path], overwrite: bool, find_old: Callable[[], list[pathlib.Path]]
) -> Iterator[list[pathlib.Path]]:
    """A path for each of `new`. A link among the old files is replaced, not followed."""
    head = new[-1]
    with writing(head), _staging(head) as folder:
        places = [folder / f"new-{number}" for number in range(len(new))]
        yield places
        for place in places:
            _sync(place)
        with _turn_in(head.parent):
            old = find_old()  # Another writer may have replaced them meanwhile.
            for place, path in zip(places, new):
                _keep_mode(old[0] if old else path, place)
            if not overwrite and (taken := list(filter(os.path.lexists, new))):
                raise exists_error(taken[-1])
            _commit_set(places, FileSet(new, old), folder)
        _sync(head.parent)


def _commit_set(
    places: list[pathlib.Path], files: FileSet[pathlib.Path], aside: pathlib.Path
) -> None:
    *shards, head = files.new
    replaced = [*files.outdated_index(), *filter(os.path.lexists, shards)]
    moves = [(path, aside / f"old-{number}") for number, path in enumerate(replaced)]
    moves += zip(places, shards)
    done = []
    try:
        for source, target in moves:
            os.rename(source, target)
            done.append((source, target))
        _sync(head.parent)
        os.replace(places[-1], head)
    except OSError:
        for source, target in reversed(done):
            os.rename(target, source)
        raise
    for path in files.old:
        if path not in files.new:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _turn_in(folder: pathlib.Path) -> Iterator[None]:
    """Keeps two writers from moving their shards into a folder at once, where locks work."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _lock(descriptor, wait=True)
        yield


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    try:
        yield
    except TreeError:
        raise
    except OSError as error:
        remedy = "The target is as it was. Check the path, its permissions and the free space."
        raise disk_error(path, error, remedy) from error


def _keep_mode(old: pathlib.Path, new: pathlib.Path) -> None:
    if old.exists() and old.is_dir() == new.is_dir():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Not every disk has modes.
            shutil.copymode(old, new)


@contextlib.contextmanager
def _staging(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """A hidden folder beside the target. Its lock tells a live writer's from a killed one's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name.removesuffix('.index.json')[:40]}."
    for name in os.listdir(target.parent):
        if name.startswith(prefix) and name.endswith(STAGING_SUFFIX):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(target.parent / name)
    folder, lock = _locked_folder(target.parent, prefix)
    try:
        with lock:
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:  # Some file systems keep a folder until its last file is closed.
        shutil.rmtree(folder, ignore_errors=True)


def _locked_folder(parent: pathlib.Path, prefix: str) -> tuple[pathlib.Path, BinaryIO]:
    while True:  # Until it is locked, another writer may take it for a killed one's.
        folder = pathlib.Path(tempfile.mkdtemp(STAGING_SUFFIX, prefix, parent))
        with contextlib.suppress(FileNotFoundError):
            lock = (folder / _LOCK).open("wb")
            _lock(lock.fileno(), wait=True)
            if _is_lock_of(folder, lock):
                return folder, lock
            lock.close()


def _remove_if_abandoned(folder: pathlib.Path) -> None:
    # A folder with no lock file is from a kill before it was made, or during a clean-up.
    with (folder / _LOCK).open("ab") as lock:
        if _lock(lock.fileno(), wait=False) and _is_lock_of(folder, lock):
            shutil.rmtree(folder)


def _is_lock_of(folder: pathlib.Path, lock: BinaryIO) -> bool:
    """False if a clean-up has removed the file since it was opened."""
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat())
    return False


def _lock(descriptor: int, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _commit(new: pathlib.Path, target: pathlib.Path, overwrite: bool) -> None:
    if new.is_dir() and not target.is_file():
        try:
            os.rename(new, target)  # Fails unless the target is absent or empty.
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    if not os.path.lexists(target) and not overwrite:
        try:
            os.link(new, target)  # Unlike a rename, it loses a race with another writer.
        except FileExistsError:
            raise exists_error(target) from None
        except OSError:  # A file system without hard links.
            os.rename(new, target)
    elif not overwrite:
        raise exists_error(target)
    elif new.is_dir() or target.is_dir():
        _swap(new, target)
    else:
        os.replace(new, target)


def _swap(new: pathlib.Path, target: pathlib.Path) -> None:
    if _exchange(new, target):
        return
    # Without an atomic exchange, a crash between these renames leaves the old one under a name
    # that `open` points to.
    aside = target.with_name(target.name + SET_ASIDE_SUFFIX)
    if os.path.lexists(aside):
        cause = "an interrupted overwrite left this earlier checkpoint."
        raise file_error(aside, cause, "Delete it, or move it away.")
    try:
        os.rename(target, aside)
        os.rename(new, target)
    finally:
        if os.path.lexists(aside):
            os.rename(aside, new if os.path.lexists(target) else target)


def _exchange(first: pathlib.Path, second: pathlib.Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    one, other, swap, here = os.fsencode(first), os.fsencode(second), 2, -100
    if linux := getattr(libc, "renameat2", None):
        return bool(linux(here, one, here, other, swap) == 0)
    if macos := getattr(libc, "renamex_np", None):
        return bool(macos(one, other, swap) == 0)
    return False


def _sync_tree(path: pathlib.Path) -> None:
    for child in path.iterdir() if path.is_dir() else ():
        _sync_tree(child)
    _sync(path)


def _sync(path: pathlib.Path) -> None:
    is_folder = path.is_dir()
    # Not every system can sync a folder.
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _EagerFile(io.FileIO):
    """Has the disk start on each stretch as it is written, so the last sync finds little left."""

    _unsent = 0

    def write(self, data: ReadableBuffer) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            start = max(0, self.tell() - self._unsent)
            os.posix_fadvise(self.fileno(), start, self._unsent, os.POSIX_FADV_DONTNEED)
            self._unsent = 0
        return count


def create(path: pathlib.Path) -> BinaryIO:
    return io.BufferedWriter(_EagerFile(path, "x"))

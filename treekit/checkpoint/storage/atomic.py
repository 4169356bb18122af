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
from collections.abc import Iterator
from typing import Any, BinaryIO

from treekit.checkpoint.formats.orbax_layout import foreign_content, step_items
from treekit.checkpoint.storage.files import ExistingFileError, disk_error, file_error

_STAGING_SUFFIX = ".treekit-partial"
_WRITEBACK_BYTES = 8 << 20
SET_ASIDE_SUFFIX = ".treekit-old"


def check_target(path: pathlib.Path, overwrite: bool, is_folder: bool) -> pathlib.Path:
    """Refuse a target that must not be replaced. Returns its real path, through any links."""
    target = pathlib.Path(os.path.realpath(path))
    elsewhere = "Choose another path."
    if target.is_dir():
        if pathlib.Path.cwd().is_relative_to(target):
            raise file_error(path, "this is the working folder, or holds it.", elsewhere)
        if is_folder and not any(target.iterdir()):
            return target
        if items := step_items(target):
            cause = "this step is made of items, and Orbax could not restore it without them."
            remedy = f"Overwrite one item, such as {path / items[0].name}, or choose another path."
            raise file_error(path, cause, remedy, ExistingFileError)
        if reason := foreign_content(target):
            cause = f"this folder is not one checkpoint ({reason}), so it is never overwritten."
            raise file_error(path, cause, "Name a new path inside it.", ExistingFileError)
    elif os.path.lexists(target) and not target.is_file():
        raise file_error(path, "this is neither a regular file nor a folder.", elsewhere)
    if target.exists() and not overwrite:
        raise _exists(path)
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise file_error(path, f"{parent} is not a folder that can be written to.", elsewhere)
    return target


def _exists(path: pathlib.Path) -> Exception:
    remedy = "Replace it with overwrite=True (--overwrite), or choose another path."
    return file_error(path, "it already exists.", remedy, ExistingFileError)


@contextlib.contextmanager
def replacing(path: pathlib.Path, overwrite: bool, is_folder: bool) -> Iterator[pathlib.Path]:
    """A path to write to, which becomes `path` if the block ends well."""
    try:
        target = check_target(path, overwrite, is_folder)
        with _staging(target) as folder:
            new = folder / "new"
            yield new
            _sync_tree(new)
            check_target(path, overwrite, is_folder)  # Writing may have taken minutes.
            _commit(new, target, overwrite)
            _sync(target.parent)
    except OSError as error:
        if isinstance(error, ValueError):  # Already one of treekit's.
            raise
        remedy = "The target is as it was. Check the path, its permissions and the free space."
        raise disk_error(path, error, remedy) from error


@contextlib.contextmanager
def _staging(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """A hidden folder beside the target. Its lock tells a live writer's from a killed one's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:40]}."
    for name in os.listdir(target.parent):
        if name.startswith(prefix) and name.endswith(_STAGING_SUFFIX):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(target.parent / name)
    folder = pathlib.Path(tempfile.mkdtemp(_STAGING_SUFFIX, prefix, target.parent))
    try:
        with (folder / "unlocked").open("wb") as lock:
            if _try_lock(lock):
                os.rename(folder / "unlocked", folder / "locked")
            try:
                yield folder
            finally:  # While it is locked, so that a kill leaves nothing large unaccounted for.
                shutil.rmtree(folder / "new", ignore_errors=True)
                with contextlib.suppress(OSError):
                    (folder / "new").unlink()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: pathlib.Path) -> None:
    with (folder / "locked").open("r+b") as lock:
        if _try_lock(lock):
            shutil.rmtree(folder)


def _try_lock(file: BinaryIO) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
            raise _exists(target) from None
        except OSError:  # A file system without hard links.
            os.rename(new, target)
    elif not overwrite:
        raise _exists(target)
    elif new.is_dir() or target.is_dir():
        _swap(new, target)
    else:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, new)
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

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            start = max(0, self.tell() - self._unsent)
            os.posix_fadvise(self.fileno(), start, self._unsent, os.POSIX_FADV_DONTNEED)
            self._unsent = 0
        return count


def create(path: pathlib.Path) -> BinaryIO:
    return io.BufferedWriter(_EagerFile(path, "x"))

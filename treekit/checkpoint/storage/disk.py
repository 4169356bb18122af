"""Commits to a disk. Files are written in a hidden folder, and writers take turns to move them."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.commit import Commit, Shards
from treekit.checkpoint.storage.limits import (
    STAGING_SUFFIX,
    disk_error,
    file_error,
    lost_race_error,
)
from treekit.checkpoint.storage.url import Location, real

_LOCK = "locked"
SET_ASIDE_SUFFIX = ".treekit-old"
_ELSEWHERE = "Choose another path."


def check(commit: Commit[Path]) -> None:
    path, target = commit.path, real(commit.path)
    if Path.cwd().is_relative_to(target):
        raise file_error(path, "this is the working folder, or holds it.", _ELSEWHERE)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        # One look, since another writer may move the file between two.
        if stat.S_IFMT(target.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            raise file_error(path, "this is neither a regular file nor a folder.", _ELSEWHERE)
    parent = next(folder for folder in target.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise file_error(path, f"{parent} is not a folder that can be written to.", _ELSEWHERE)
    old = commit.existing()
    if commit.changes_beside() and old.heads:
        folder, cause = real(path.parent), "this folder would be replaced whole, and it"
        if Path.cwd().is_relative_to(folder):
            cause += " is the working folder, or holds it."
            raise file_error(path.parent, cause, "Run this from another folder.")
        if folder.is_mount() or not os.access(folder.parent, os.W_OK):
            raise file_error(path.parent, f"{cause} can't be moved.", "Name a folder inside it.")


@contextlib.contextmanager
def staged(commit: Commit[Path]) -> Iterator[Iterable[Location]]:
    """Many processes write a folder into the one place that the first makes, and then moves."""
    if not commit.is_folder or processes.is_single_process():
        with _staged(commit) as places:
            yield places
        return
    staging = _staged(commit) if processes.is_first() else contextlib.nullcontext([Path()])
    # In this order, so that nobody is still writing when the folder is removed.
    with staging as [own], processes.fail_on_all_hosts():
        place = Path(processes.exchange(str(own))[0])
        if not place.parent.is_dir():
            cause = "this process can't see the folder that process 0 writes to."
            raise file_error(commit.path, cause, "Use a shared file system, or a bucket's URL.")
        processes.exchange()
        yield [place]


def surviving(path: Location) -> Location:
    """`path`; or its old version, if an overwrite of it or its folder stopped half way."""
    if not isinstance(path, Path) or os.path.lexists(path):
        return path
    for moved in (path, path.parent):
        if not moved.exists() and _set_aside(moved).exists():
            return _set_aside(moved) / path.relative_to(moved)
    return path


def _set_aside(path: Path) -> Path:
    """Where a folder's old version is while it is replaced, on a disk that can't exchange two."""
    return Path(f"{real(path)}{SET_ASIDE_SUFFIX}")


@contextlib.contextmanager
def _staged(commit: Commit[Path]) -> Iterator[list[Path]]:
    path = real(commit.path.parent) / commit.path.name
    # A link is followed, unless the checkpoint has other files beside the link.
    if not (commit.shards or commit.beside or set(commit.find(path).files) - {path}):
        path = real(path)
    if surviving(path.parent) != path.parent:
        _restore(path.parent)
    if commit.beside:
        _remove_dead_stages(path.parent)  # One of the whole folder keeps old weights on the disk.
    with _staging(path) as stage:
        places = [stage / name for name in (commit.shards.names if commit.shards else ["new"])]
        yield places
        for place in places:
            for written in (*place.rglob("*"), place):
                _sync(written)
        with _locked(path.parent / f"{_prefix(path)}turn{STAGING_SUFFIX}") as has_turn:
            (stage / _LOCK).stat()  # Orbax would make a stage again that was lost half way.
            _restore(path)
            commit = dataclasses.replace(commit, path=path)
            if commit.changes_beside() and commit.existing().heads:
                _commit_to_a_copy(commit, places, stage)
            else:
                _commit(commit, places, stage, has_turn)


def _commit(commit: Commit[Path], places: list[Path], stage: Path, has_turn: bool) -> None:
    """Where locks fail, nobody `has_turn`, and a stray shard may be one about to be listed."""
    old, folder = commit.existing(has_begun=True), commit.path.parent
    head, files, moves = folder / commit.head_name, old.files, {}
    names: Sequence[str] = ()
    for place in places:
        _keep_mode(files[0] if files else head, place)
    if shards := commit.shards:
        is_taken = any(file.name in shards.names or not has_turn for file in files)
        names = shards.unique_names if is_taken else shards.names
        moves = {place: folder / name for place, name in zip(places, names)}
        places = [_written(stage, shards.index_of(names), places[0])]
    for name, data in commit.changes_beside().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        moves[_written(stage, data, folder / name)] = folder / name
    with _undoing() as moved:
        for place, file in moves.items():
            is_replaced = file.exists() and file.name not in names
            _move(place, file, overwrite=is_replaced or has_turn)
            moved += [] if is_replaced else [file]
        if moves:
            _sync(folder)
        _move(places[0], head, commit.overwrite)
    _sync(folder)
    for other in set(old.heads) - {head}:
        try:
            other.unlink(missing_ok=True)
        except OSError as error:
            raise disk_error(other, error, "The new checkpoint is beside it. Delete it.") from error
    with contextlib.suppress(OSError):  # What follows is only tidying.
        for shard in [*old.shards, *(old.strays if has_turn else ())]:
            shard.unlink(missing_ok=True)
        if shards and is_taken and has_turn:
            _take_plain_names(shards, head, stage)


def _take_plain_names(shards: Shards, index: Path, stage: Path) -> None:
    """A second commit, of links to the same shards, now that the old ones have left these names."""
    with _undoing() as linked:
        for unique, name in zip(shards.unique_names, shards.names):
            os.link(index.with_name(unique), index.with_name(name))
            linked.append(index.with_name(name))
        _sync(index.parent)
        os.replace(_written(stage, shards.index_of(shards.names), index), index)
    _sync(index.parent)
    for unique in shards.unique_names:
        index.with_name(unique).unlink()


def _commit_to_a_copy(commit: Commit[Path], places: list[Path], stage: Path) -> None:
    """Weights and the files beside them change together only if their whole folder does."""
    folder = commit.path.parent

    def files(root: Path) -> set[tuple[Path, int]]:
        names = (path.relative_to(root) for path in root.rglob("*"))
        return {(x, (root / x).lstat().st_ino) for x in names if STAGING_SUFFIX not in str(x)}

    with _staging(folder) as outer:
        copied = files(folder)
        copy, ignore = outer / "new", shutil.ignore_patterns(f"*{STAGING_SUFFIX}")
        shutil.copytree(folder, copy, symlinks=True, ignore=ignore, copy_function=os.link)
        _commit(dataclasses.replace(commit, path=copy / commit.path.name), places, stage, True)
        _restore(folder)
        if files(folder) != copied:  # Only writers of the same name take turns.
            cause = "another writer has changed this folder, and replacing it would undo that."
            raise file_error(folder, cause, "Save it again.")
        _move(copy, folder, overwrite=True)
        # The old folder is now at `copy`, with whatever was saved there since that look.
        for name, _ in sorted(files(copy) - copied):
            if os.path.lexists(copy / name):  # unless it went with its folder
                _move(copy / name, folder / name, overwrite=True)
        _sync(folder.parent)


@contextlib.contextmanager
def _undoing() -> Iterator[list[Path]]:
    """A list for the files that the block makes, which are removed if the disk refuses a step."""
    made: list[Path] = []
    try:
        yield made
    except OSError:
        for file in made:
            file.unlink()
        raise


def _written(stage: Path, data: bytes, like: Path) -> Path:
    file = Path(tempfile.mkdtemp(dir=stage), "new")
    file.write_bytes(data)
    _sync(file)
    _keep_mode(like, file)
    return file


def _keep_mode(old: Path, new: Path) -> None:
    if old.exists() and old.is_dir() == new.is_dir():
        with contextlib.suppress(FileNotFoundError, PermissionError):  # Not every disk has modes.
            shutil.copymode(old, new)


def _prefix(target: Path) -> str:
    return f".{target.name[:40]}."


def _remove_dead_stages(target: Path) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(target.parent):
            if name.startswith(_prefix(target)) and name.endswith(STAGING_SUFFIX):
                stage = target.parent / name
                with contextlib.suppress(OSError), _locked(stage / _LOCK, wait=False) as is_dead:
                    if is_dead:
                        shutil.rmtree(stage)


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A hidden folder beside the target. Its lock tells a live writer's from a killed one's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_dead_stages(target)
    with contextlib.ExitStack() as stack:
        while True:  # Until it is locked, another writer may take it for a killed one's.
            folder = Path(tempfile.mkdtemp(STAGING_SUFFIX, _prefix(target), target.parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_locked(folder / _LOCK))
                break
        try:
            yield folder
        except OSError as error:
            if (folder / _LOCK).exists():
                raise
            cause = "its folder was replaced or removed during the save."
            raise file_error(target, cause, "Save it again.") from error
        finally:  # It is tried again above: some file systems keep a folder until its files close.
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """A lock file that lasts as long as the block. False if it is taken, or locks don't work."""
    while True:
        with path.open("ab") as file:
            if (is_locked := _lock(file, wait)) and not _is_at(path, file):
                continue  # Its last holder has removed it.
            try:
                yield is_locked
            finally:
                with contextlib.suppress(OSError):
                    if (is_locked or wait) and _is_at(path, file):
                        path.unlink()
            return


def _is_at(path: Path, file: BinaryIO) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _lock(file: BinaryIO, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _move(new: Path, target: Path, overwrite: bool) -> None:
    if new.is_dir() and not target.is_file():
        try:
            os.rename(new, target)  # Fails unless the target is absent or empty.
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    if not overwrite:
        with contextlib.suppress(OSError):  # Not every disk has hard links.
            os.link(new, target)  # Unlike a rename, it loses a race with another writer.
            return
        if os.path.lexists(target):
            raise lost_race_error(target)
    if not (new.is_dir() or target.is_dir()):
        os.replace(new, target)
    elif not _exchange(new, target):
        try:  # Between these two, readers open the one that is set aside.
            os.rename(target, _set_aside(target))
            os.rename(new, target)
        finally:
            _restore(target)


def _restore(target: Path) -> None:
    """Put back what an overwrite set aside, or remove it if the new version is there."""
    if not os.path.lexists(aside := _set_aside(target)):
        return
    if not os.path.lexists(target):
        os.rename(aside, target)
        return
    with contextlib.suppress(OSError):  # A later overwrite tries again.
        shutil.rmtree(aside) if aside.is_dir() else aside.unlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the file system can."""
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    one, other, swap, here = os.fsencode(first), os.fsencode(second), 2, -100
    if linux := getattr(libc, "renameat2", None):
        return bool(linux(here, one, here, other, swap) == 0)
    if macos := getattr(libc, "renamex_np", None):
        return bool(macos(one, other, swap) == 0)
    return False


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    # Not every system can sync a folder.
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

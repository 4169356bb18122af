"""What a commit changes, wherever it goes, and how its files are made.

Readers start from a checkpoint's *head*: its one file, its folder, or the index of its shards.
A commit writes all else under names that no head lists, and then replaces the head in one step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Generic, NamedTuple, Protocol

from typing_extensions import Buffer

from treekit.checkpoint.storage.limits import exists_error
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import L, Location, Url, is_there

_WRITEBACK_BYTES = 8 << 20


class Existing(NamedTuple, Generic[L]):
    """The files that a commit replaces."""

    heads: Sequence[L] = ()  # Readers prefer the first.
    shards: Sequence[L] = ()  # Those that the index lists.
    strays: Sequence[L] = ()  # The others: a killed writer's, or a live one's.

    @property
    def files(self) -> list[L]:
        return [*self.heads, *self.shards, *self.strays]


class Shards(NamedTuple):
    index_name: str
    names: Sequence[str]
    unique_names: Sequence[str]  # No other save has these.
    index_of: Callable[[Sequence[str]], bytes]  # The index of the shards under either names.


@dataclasses.dataclass(frozen=True)
class Commit(Generic[L]):
    path: L
    overwrite: bool
    # What is at a path now. It raises if that must never be replaced.
    find: Callable[[L], Existing[L]]
    nbytes: int
    shards: Shards | None = None
    # Small files that belong to the checkpoint, by their paths from its folder.
    beside: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # For a folder: the files that make it look like a checkpoint. The last says that it is whole.
    marks: Sequence[str] = ()
    is_verified: bool = False  # Every value is read back before the head is replaced.

    @property
    def is_folder(self) -> bool:
        return bool(self.marks)

    @property
    def head_name(self) -> str:
        return self.shards.index_name if self.shards else self.path.name

    def existing(self, has_begun: bool = False) -> Existing[L]:
        """Once this writer has begun, the strays may be its own."""
        old = self.find(self.path)
        if not self.overwrite and (taken := old.heads if has_begun else old.files):
            raise exists_error(taken[0])
        return old

    def changes_beside(self) -> dict[str, bytes]:
        """The files of `beside` that are not there yet, or differ."""
        changes = {}
        for name, data in self.beside.items():
            if is_there(file := self.path.parent / name):
                if file.is_file() and Source(file).read(0, len(data) + 1) == data:
                    continue
                if not self.overwrite or file.is_dir():
                    raise exists_error(file)
            changes[name] = data
        return changes


class Procedure(Protocol):
    """The way to commit to one kind of place: the module `disk`, `bucket` or `hub`."""

    def check(self, commit: Commit[Any]) -> None:
        """Refuse, without touching anything, what can't be committed safely."""

    def staged(self, commit: Commit[Any]) -> contextlib.AbstractContextManager[Iterable[Location]]:
        """A place for each shard, or for the one file or folder. Write each before taking the
        next. If the block ends well, they replace the old checkpoint all at once."""


def create(place: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    """A new file, at a place that `staged` gave. An upload can't seek."""
    if not isinstance(place, Url):
        return io.BufferedWriter(_EagerFile(place, "x"))
    assert place.upload
    return place.upload()


class _EagerFile(io.FileIO):
    """Has the disk start on each stretch as it is written, so the last sync finds little left."""

    _unsent = 0

    def write(self, data: Buffer) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            start = max(0, self.tell() - self._unsent)
            os.posix_fadvise(self.fileno(), start, self._unsent, os.POSIX_FADV_DONTNEED)
            self._unsent = 0
        return count

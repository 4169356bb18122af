"""What a commit changes, wherever it goes.

Readers start from a checkpoint's *head*: its one file, its folder, or the index of its shards.
A commit writes all else under names that no head lists, and then replaces the head in one step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

from treekit.checkpoint.storage.limits import exists_error
from treekit.checkpoint.storage.source import Source
from treekit.checkpoint.storage.url import L, is_there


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

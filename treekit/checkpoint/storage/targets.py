"""A place to write to, and the way to commit there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, BinaryIO, Protocol

from treekit.checkpoint.storage import bucket, disk, hub
from treekit.checkpoint.storage.commit import Commit
from treekit.checkpoint.storage.url import Location, Url


class Procedure(Protocol):
    def check(self, commit: Commit[Any]) -> None:
        """Refuse, without touching anything, what can't be committed safely."""

    def staged(self, commit: Commit[Any]) -> contextlib.AbstractContextManager[Iterable[Location]]:
        """A place for each shard, or for the one file or folder. Write each before taking the
        next. If the block ends well, they replace the old checkpoint all at once."""


def procedure_for(path: Location) -> Procedure:
    if not isinstance(path, Url):
        return disk
    return hub if path.store.repository else bucket


def create(place: Location) -> contextlib.AbstractContextManager[BinaryIO]:
    """A new file, at a place that `staged` gave. An upload can't seek."""
    if not isinstance(place, Url):
        return disk.create(place)
    assert place.upload
    return place.upload()

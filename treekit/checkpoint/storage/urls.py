"""A file or folder on any of fsspec's file systems, with the methods of a `pathlib.Path`."""

from __future__ import annotations

import dataclasses
import pathlib
import posixpath
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from treekit._core.errors import import_extra

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


@dataclasses.dataclass(frozen=True, repr=False)
class Url:
    """`str` of it is safe to show. `key` is what `fs` calls it."""

    shown: str
    key: str
    fs: AbstractFileSystem = dataclasses.field(compare=False)
    options: Mapping[str, object] = dataclasses.field(compare=False)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, object]) -> Url:
        fsspec = import_extra("fsspec", "fsspec", "A URL")
        fs, key = fsspec.core.url_to_fs(text, **options)
        return cls(text.rstrip("/"), key.rstrip("/"), fs, options)

    def __str__(self) -> str:
        return self.shown

    def __lt__(self, other: object) -> bool:
        return self.shown < str(other)

    def __truediv__(self, name: str | pathlib.PurePath) -> Url:
        return dataclasses.replace(self, shown=f"{self.shown}/{name}", key=f"{self.key}/{name}")

    @property
    def protocol(self) -> str:
        return self.shown.partition("://")[0]

    @property
    def parent(self) -> Url:
        shown, key = posixpath.dirname(self.shown), posixpath.dirname(self.key)
        return dataclasses.replace(self, shown=shown, key=key)

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.shown.partition("://")[2].split("/"))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return pathlib.PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return pathlib.PurePosixPath(self.name).stem

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Url:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Url:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return bool(self.fs.exists(self.key))

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.key))

    def is_dir(self) -> bool:
        return bool(self.fs.isdir(self.key))

    def iterdir(self) -> Iterator[Url]:
        return (self / posixpath.basename(key) for key in self.fs.ls(self.key, detail=False))

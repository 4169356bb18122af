"""A file or folder on any of fsspec's file systems, with the methods of a `pathlib.Path`."""

from __future__ import annotations

import dataclasses
import pathlib
import posixpath
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from treekit.checkpoint.storage.files import MissingFileError, file_error
from treekit.checkpoint.storage.secrets import without_credentials
from treekit.checkpoint.storage.stores import Info, Store, links

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

# What file systems call the thing that changes with a file's contents. The surest is first.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "Content-MD5"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Url:
    """Its `str` is safe to show. `key` is what the file system calls it, and is not."""

    protocol: str
    path: str
    store: Store = dataclasses.field(compare=False)
    shown: str = dataclasses.field(compare=False)
    # What follows the path: an HTTP query, and the rest of a chain of file systems, as shown.
    query: str = dataclasses.field(default="", compare=False)
    chained: str = ""
    # Writing it is refused if another writer gets there first.
    must_be_new: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, object]) -> Url:
        store = Store(text, options)
        parts = [without_credentials(link) for link in links(text)]
        own = next(number for number, part in enumerate(parts, 1) if "://" in part)
        shown, chained = "::".join(parts[:own]), "".join(f"::{part}" for part in parts[own:])
        has_query = "?versionId=" in store.root or store.root.startswith(("http://", "https://"))
        path, mark, query = store.root.partition("?") if has_query else (store.root, "", "")
        if path.count("?") > shown.count("?"):  # Its suffix would be hidden with the "query".
            cause = "this store would take the URL's query for part of the name."
            raise file_error(shown, cause, "Leave it out, and give any token in storage_options.")
        shown = shown if shown.endswith("://") else shown.rstrip("/")
        return cls(store.protocol, path.rstrip("/"), store, shown, mark + query, chained)

    def __str__(self) -> str:
        return self.shown + self.chained

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: str | pathlib.PurePath) -> Url:
        name = name if isinstance(name, str) else name.as_posix()
        # Escaped, so that a name such as `%2e%2e` stays a name.
        escaped = urllib.parse.quote(name) if self.protocol == "http" else name
        path, shown = posixpath.join(self.path, escaped), posixpath.join(self.shown, name)
        return dataclasses.replace(self, path=path, shown=shown)

    @property
    def key(self) -> str:
        return self.path + self.query

    @property
    def fs(self) -> AbstractFileSystem:
        return self.store.fs

    @property
    def options(self) -> Mapping[str, object]:
        return self.store.options

    @property
    def parent(self) -> Url:
        scheme, _, rest = self.shown.rpartition("://")
        shown = f"{scheme}://{posixpath.dirname(rest)}"
        return dataclasses.replace(self, path=posixpath.dirname(self.path), shown=shown)

    @property
    def is_root(self) -> bool:
        """Whether this is a whole bucket or repository, so that its parent is no folder."""
        if self.protocol != "hf":
            return len(self.parts) == 1
        return len(self.parts) <= (3 if self.parts[0] in ("datasets", "spaces", "buckets") else 2)

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.shown.rpartition("://")[2].split("/"))

    @property
    def name(self) -> str:
        name = self.parts[-1]
        return urllib.parse.unquote(name) if self.protocol == "http" else name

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
        return self._known() is not None

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def is_dir(self) -> bool:
        return (self._known() or {}).get("type") == "directory"

    def iterdir(self) -> Iterator[Url]:
        if self.path not in self.store.listings:
            listing = self._afresh(lambda: self.fs.ls(self.key, detail=True)) or []
            self.store.listings[self.path] = {
                posixpath.basename(path): info
                for info in listing
                if (path := info["name"].rstrip("/")) != self.path  # A folder's own marker.
            }
        return (self / name for name in self.store.listings[self.path])

    @property
    def size(self) -> int | None:
        """None if the server doesn't say."""
        size = (self._known() or {}).get("size")
        return size if isinstance(size, int) else None

    @property
    def stamp(self) -> object:
        """What `current_stamp` first gave."""
        if self.path not in self.store.infos:
            return self.current_stamp()
        return _stamp(self.store.infos[self.path])

    def current_stamp(self) -> object:
        """Something that changes when the file does. None if it is missing."""
        info = self._afresh(lambda: self.fs.info(self.key))
        self.store.infos.setdefault(self.path, info)
        return _stamp(info)

    def ask(self, request: Callable[[], T]) -> T:
        """Run a request about this file, so that a failure names it and shows no secret."""
        return self.store.ask(self, request)

    def forget(self) -> None:
        """Something was written, so what is known of the store no longer holds."""
        self.store.infos.clear()
        self.store.listings.clear()

    def _known(self) -> Info | None:
        folder, name = posixpath.split(self.path)
        if self.path not in self.store.infos:
            if name and (self.store.infos.get(folder) or {}).get("type") == "directory":
                self.parent.iterdir()  # One request, where a folder's files are tried in turn.
            if name and folder in self.store.listings:
                return self.store.listings[folder].get(name)
            self.current_stamp()
        return self.store.infos.get(self.path)

    def _afresh(self, request: Callable[[], T]) -> T | None:
        """fsspec shares a file system, and what it has listed, for as long as a process lives."""
        try:
            self.ask(lambda: self.fs.invalidate_cache(self.key))
            return self.ask(request)
        except MissingFileError as error:
            if "repository not found" in str(error) or "revision not found" in str(error):
                raise  # The hub's reason says more than "no such file" would.
            return None


def _stamp(info: Info | None) -> object:
    if info is None:
        return None
    return info.get("size"), next(filter(None, map(info.get, _VERSION_FIELDS)), None)

"""Where a checkpoint is: a local path, or a URL with the methods of a `pathlib.Path`."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import email.utils
import os
import pathlib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from treekit._core.errors import tree_error
from treekit.checkpoint.storage.limits import MissingFileError, RefusedError, StrPath, file_error
from treekit.checkpoint.storage.stores import Info, Store, links, stamp, without_credentials

T = TypeVar("T")
Upload = Callable[[], contextlib.AbstractContextManager[BinaryIO]]
StorageOptions = Mapping[str, object] | None

_COLLAPSED_URL = re.compile(r"(s3a?|gc?s|hf|https?|az|abfss?):/")
_TIME_FIELDS = ("LastModified", "Last-Modified", "last_modified", "mtime", "created")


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
    # Set on a place that a commit has given out to be written.
    upload: Upload | None = dataclasses.field(default=None, compare=False)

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
    def fs(self) -> Any:
        return self.store.fs

    @property
    def parent(self) -> Url:
        scheme, _, rest = self.shown.rpartition("://")
        shown = f"{scheme}://{posixpath.dirname(rest)}"
        return dataclasses.replace(self, path=posixpath.dirname(self.path), shown=shown)

    @property
    def is_root(self) -> bool:
        """Whether this is a whole bucket or repository, so that its parent is no folder."""
        if self.store.repository:
            return "/" not in self.path.partition("@")[2]
        return len(self.parts) <= (3 if self.protocol == "hf" else 1)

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

    def at_commit(self, sha: str) -> Url:
        """The same file in another commit of a repository on the hub."""
        return dataclasses.replace(self, path=re.sub("@[^/]*", f"@{sha}", self.path, count=1))

    def resolve(self) -> Url:
        return self

    def exists(self) -> bool:
        return self._known() is not None

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def is_dir(self) -> bool:
        return self.info.get("type") == "directory"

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
    def info(self) -> Info:
        """What the store first said of it. Empty if it is missing."""
        return self._known() or {}

    @property
    def modified(self) -> float | None:
        """When it was written, in seconds, if the store says."""
        when = next(filter(None, map(self.info.get, _TIME_FIELDS)), None)
        if isinstance(when, str) and (parsed := email.utils.parsedate_tz(when)):
            return email.utils.mktime_tz(parsed)
        if isinstance(when, datetime.datetime):
            return when.timestamp()
        return when if isinstance(when, int | float) else None

    def first_stamp(self) -> object:
        """What `current_stamp` first gave."""
        infos = self.store.infos
        return stamp(infos[self.path]) if self.path in infos else self.current_stamp()

    def current_stamp(self) -> object:
        """Something that changes when the file does. None if it is missing."""
        info = self._afresh(lambda: self.fs.info(self.key))
        self.store.infos.setdefault(self.path, info)
        return stamp(info)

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
            if not self.store.repository:
                self.ask(lambda: self.fs.invalidate_cache(self.key))
            return self.ask(request)
        except MissingFileError:
            return None


Location = pathlib.Path | Url
L = TypeVar("L", bound=Location)


def location(path: StrPath | Url, storage_options: StorageOptions = None) -> Location:
    """What a user's path means. A local path ignores `storage_options`."""
    if isinstance(path, Url):
        return path
    try:
        text = os.fsdecode(path)
    except TypeError:
        remedy = "Pass a str or a Path first, as in save(path, tree) and load(path, like)."
        raise tree_error(None, f"expected a path, got {type(path).__name__}.", remedy) from None
    if not text or "\0" in text:
        cause = f"{without_credentials(text)!r} is not a path."
        raise tree_error(None, cause, "Name a file or a folder.")
    if not isinstance(storage_options, Mapping | None):
        cause = f"storage_options is {type(storage_options).__name__}, not a dict."
        raise tree_error(None, cause, 'Give a dict, as in storage_options={"anon": True}.')
    if text.startswith(("file://", "local://")):
        text = text.partition("://")[2]
    elif "://" in text:
        return Url.parse(text, storage_options or {})
    elif (collapsed := _COLLAPSED_URL.match(text)) and not os.path.exists(collapsed[0]):
        cause = f"this path starts with {collapsed[0]!r}, as a URL does once pathlib has had it."
        raise tree_error(None, cause, "Give a URL as a str.")
    return pathlib.Path(os.path.expanduser(text))


def local_path(path: StrPath) -> pathlib.Path:
    found = location(path)
    if isinstance(found, Url):
        raise file_error(found, "this must be a local path.", "Copy it to a local disk.")
    return found


def children(folder: Location) -> list[Location]:
    """Sorted by name."""
    found: list[Location] = list(folder.iterdir())
    return sorted(found, key=lambda child: child.name)


def real(path: L) -> L:
    """With every link followed, so that two names of one file are equal."""
    return cast(L, path if isinstance(path, Url) else pathlib.Path(os.path.realpath(path)))


def is_within(path: Location, folder: Location) -> bool:
    inner, outer = real(path), real(folder)
    if isinstance(inner, Url) and isinstance(outer, Url):
        return inner.protocol == outer.protocol and f"{inner.path}/".startswith(f"{outer.path}/")
    return not isinstance(inner, Url) and not isinstance(outer, Url) and inner.is_relative_to(outer)


def files_in(path: L) -> Iterator[L]:
    """Every file at or under `path`."""
    if not path.is_dir():
        yield path
        return
    for child in children(path):
        yield from files_in(cast(L, child))


def is_empty(folder: Location) -> bool:
    """Some stores keep the folders of files that have been removed."""
    return not any(files_in(folder) if isinstance(folder, Url) else folder.iterdir())


def is_there(path: Location) -> bool:
    """For a writer. A bucket that may not be listed answers 403 for a key that is missing."""
    if isinstance(path, Url) and path.store.has_conditions:
        for look in (path.exists, lambda: path in path.parent.iterdir()):
            with contextlib.suppress(RefusedError):
                return look()
        path.store.infos[path.path] = None
    # An index's name may be too long for the disk, where its checkpoint's is not.
    return path.exists() if isinstance(path, Url) else os.path.exists(path)

"""A file or folder on any of fsspec's file systems, with the methods of a `pathlib.Path`."""

from __future__ import annotations

import dataclasses
import errno
import os
import pathlib
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from treekit._core.errors import TreeError, import_extra, tree_error
from treekit.checkpoint.storage import secrets
from treekit.checkpoint.storage.limits import (
    DiskError,
    MissingFileError,
    RefusedError,
    file_error,
    first_line,
)
from treekit.checkpoint.storage.secrets import without_credentials

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
Info = Mapping[str, object]

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "http": "aiohttp"}
_ALIASES = {"s3a": "s3", "gcs": "gs", "https": "http", "az": "abfs"}
# An upload to these appears whole when it ends, or not at all.
_ATOMIC = ("s3", "gs", "hf", "abfs")
_CHECK_OPTIONS = (
    "Check the URL and storage_options. Two kinds of store each need their own, "
    'as in {"s3": {...}, "hf": {...}}.'
)


class Store:
    """It remembers what it has been told about files, so make one for each call of a user's."""

    fs: AbstractFileSystem

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        fsspec = import_extra("fsspec", "fsspec", "A URL")
        self._secrets = secrets.secrets_in(url, options)
        self.infos: dict[str, Info | None] = {}
        self.listings: dict[str, dict[str, Info]] = {}
        scheme = url.partition("://")[0]
        self.protocol = _ALIASES.get(scheme, scheme)
        # In a chain such as `zip://model.npz::s3://bucket/all.zip`, fsspec hands the options out.
        is_chain = len(links(url)) > 1
        protocols = set() if is_chain else set(fsspec.available_protocols())
        self.options = _own_options(options, self.protocol, protocols)
        if package := _PACKAGES.get(self.protocol):
            import_extra(package, package, f"A URL that starts with {scheme}://")
        shown = "::".join(map(secrets.without_credentials, links(url)))
        self.fs, key = self.ask(shown, lambda: fsspec.core.url_to_fs(url, **self.options))
        self.root = str(key)
        self.is_atomic = self.protocol in _ATOMIC
        self.is_concurrent = self.protocol == "hf" or bool(self.fs.async_impl)

    def ask(self, where: object, request: Callable[[], T]) -> T:
        """Every request goes through here."""
        try:
            return request()
        except (TreeError, ImportError, MemoryError):
            raise
        except Exception as error:  # Each client has classes of its own.
            failure = self._explain(where, error)
        # Out here, so that the client's error, which may hold credentials, isn't chained to it.
        raise failure

    def _explain(self, where: object, error: BaseException) -> TreeError:
        # fsspec reports whatever goes wrong with an HTTP server as a missing file.
        if self.protocol == "http" and isinstance(error, FileNotFoundError):
            error = error.__cause__ or error
        detail = first_line(secrets.hide(str(error), self._secrets) or type(error).__name__)
        status = _status(error)
        if isinstance(error, FileNotFoundError) or status == 404:
            cause, remedy = f"it was not found ({detail}).", "Check the URL."
            return file_error(where, cause, remedy, MissingFileError, errno.ENOENT)
        is_refused = status in (401, 403) or "Credentials" in type(error).__name__
        if is_refused or isinstance(error, PermissionError) or detail.startswith("Forbidden"):
            remedy = "Check the credentials in storage_options, or those of the store's own tools."
            cause = f"access was refused ({detail})."
            return file_error(where, cause, remedy, RefusedError, errno.EACCES)
        if detail.startswith("Protocol not known"):
            remedy = "Start it with one that fsspec has, such as s3://, gs://, hf:// or https://."
            return file_error(where, "this URL's protocol is not known.", remedy)
        if "range requests" in detail:
            return ignores_ranges(where)
        if isinstance(error, TypeError | ValueError | LookupError | AttributeError):
            return file_error(where, f"the client can't use this ({detail}).", _CHECK_OPTIONS)
        remedy = "Check the address and the connection, and try again."
        return file_error(where, f"the request failed ({detail}).", remedy, DiskError, errno.EIO)


def links(url: str) -> list[str]:
    """The URLs in a chain of file systems."""
    return re.split(r"::(?=\w+(?:://|::))", url)


def ignores_ranges(where: object) -> TreeError:
    cause = "the server ignores requests for a range of bytes."
    return file_error(where, cause, "Download the file, and open the copy.")


def _status(error: BaseException) -> object:
    """The HTTP status, where aiohttp, gcsfs or huggingface_hub has it."""
    response = getattr(error, "response", None)
    return (
        getattr(error, "status", None)
        or getattr(response, "status_code", None)
        or getattr(error, "code", None)
    )


def _own_options(
    options: Mapping[str, object], protocol: str, protocols: set[str]
) -> dict[str, object]:
    """Options may be filed under protocols, so that one store never sees another's token."""
    filed = {k: v for k, v in options.items() if k in protocols and isinstance(v, Mapping)}
    own = {name: value for name, value in options.items() if name not in filed}
    for name, inner in filed.items():
        if _ALIASES.get(name, name) == protocol:
            own.update(inner)
    return own


if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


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


Location = pathlib.Path | Url
StorageOptions = Mapping[str, object] | None
_COLLAPSED_URL = re.compile(r"(s3a?|gc?s|hf|https?|az|abfss?):/")


def location(
    path: str | os.PathLike[str] | Url, storage_options: StorageOptions = None
) -> Location:
    """What a user's path means. A local path ignores `storage_options`."""
    if isinstance(path, Url):
        return path
    try:
        text = os.fsdecode(path)
    except TypeError:
        remedy = (
            "Pass a str or a Path. It comes first, as in save(path, tree) and load(path, like)."
        )
        raise tree_error(None, f"expected a path, got {type(path).__name__}.", remedy) from None
    if not text or "\0" in text:
        raise tree_error(
            None, f"{without_credentials(text)!r} is not a path.", "Name a file or a folder."
        )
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


def local_path(path: str | os.PathLike[str]) -> pathlib.Path:
    found = location(path)
    if isinstance(found, Url):
        raise file_error(found, "this must be a local path.", "Copy it to a local disk.")
    return found


def children(folder: Location) -> list[Location]:
    """Sorted by name."""
    found: list[Location] = list(folder.iterdir())
    return sorted(found, key=lambda child: child.name)


def real(path: Location) -> Location:
    """With every link followed, so that two names of one file are equal."""
    return path if isinstance(path, Url) else pathlib.Path(os.path.realpath(path))


def is_within(path: Location, folder: Location) -> bool:
    inner, outer = real(path), real(folder)
    if isinstance(inner, Url) and isinstance(outer, Url):
        return inner.protocol == outer.protocol and f"{inner.path}/".startswith(f"{outer.path}/")
    return not isinstance(inner, Url) and not isinstance(outer, Url) and inner.is_relative_to(outer)

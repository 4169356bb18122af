"""One of fsspec's file systems. Its failures become treekit's errors, which show no secret."""

from __future__ import annotations

import errno
import pathlib
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from treekit._core.errors import TreeError, import_extra, tree_error
from treekit.checkpoint.storage.limits import (
    DiskError,
    MissingFileError,
    RefusedError,
    file_error,
    first_line,
    lost_race_error,
)

T = TypeVar("T")
Info = Mapping[str, Any]

_PACKAGES = {
    "s3": ["s3fs"],
    "gs": ["gcsfs"],
    "hf": ["huggingface_hub"],
    "http": ["aiohttp", "aiohttp_retry"],
}
_ALIASES = {"s3a": "s3", "gcs": "gs", "https": "http", "az": "abfs"}
# What file systems call the thing that changes with a file's contents. The surest is first.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "Content-MD5", "Digest"),
    *("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created"),
)
_BY_PROTOCOL = 'as in {"s3": {...}, "hf": {...}}'
_CHECK_OPTIONS = (
    f"Check the URL and storage_options. Two kinds of store each need their own, {_BY_PROTOCOL}."
)
_HIDDEN = "***"
# A user and password. The second form has a password with a `/`, `?` or `#` that nobody escaped.
# In `hf://model@revision`, the `@` means something else.
_LOGIN = re.compile(r"(?:(?<!\bhf)|(?=://[^/@]*:))://([^/?#\s]*|[^/?#:\s]*:(?!\d+[/?#])\S*?)@")
_QUERY = re.compile(r"(://[^?\s]*)\?(\S*)")
_PUBLIC_OPTIONS = ("endpoint_url", "endpoint", "region_name", "host", "project", "revision")
_SHORTEST = 4  # Hiding every "1" would only garble a message.


class Repository(NamedTuple):
    """A branch, a tag or a commit on the hub."""

    api: Any
    arguments: Mapping[str, str]  # Those that name it to `api`.

    def latest(self) -> str:
        return str(self.api.repo_info(**self.arguments).sha)


class Store:
    """It remembers what it has been told about files, so make one for each call of a user's."""

    fs: Any
    repository: Repository | None = None

    def __init__(self, url: str, options: Mapping[str, object]) -> None:
        fsspec = import_extra("fsspec", "fsspec", "A URL")
        self._secrets = _secrets_in(url, options)
        self.infos: dict[str, Info | None] = {}
        self.listings: dict[str, dict[str, Info]] = {}
        self.copies: dict[str, pathlib.Path] = {}  # Of files that can't be read by ranges.
        self.uploaded: set[str] = set()
        self.protocol = protocol_of(url)
        # In a chain such as `zip://model.npz::s3://bucket/all.zip`, fsspec hands the options out.
        is_chain = len(links(url)) > 1
        self.options = dict(options) if is_chain else _own_options(options, self.protocol)
        for package in _PACKAGES.get(self.protocol, ()):
            import_extra(package, package, f"A URL that starts with {url.partition('://')[0]}://")
        if self.protocol == "http" and not is_chain:
            self.options.setdefault("get_client", _retrying_client)
        if self.protocol == "hf" and not is_chain:  # It would remember that a branch was missing.
            self.options["skip_instance_cache"] = True
        shown = "::".join(map(without_credentials, links(url)))
        self.fs, key = self.ask(shown, lambda: fsspec.core.url_to_fs(url, **self.options))
        self.root = str(key)
        if self.protocol == "hf" and not self.root.startswith("buckets/"):
            self.root = self.ask(shown, self._pinned)
        # An upload to these appears whole when it ends, or not at all.
        self.is_atomic = self.protocol in ("s3", "gs", "hf", "abfs")
        # These create a file only if it is absent, or remove it only if it is unchanged, if asked.
        self.has_conditions = self.protocol in ("s3", "gs")
        self.is_concurrent = self.protocol == "hf" or bool(self.fs.async_impl)

    def _pinned(self) -> str:
        """The path in the commit that its revision is at. Nothing there can change."""
        from huggingface_hub import HfApi

        path = self.root.removeprefix("models/")
        found = self.fs.resolve_path(path, self.options.get("revision"))
        names = {"repo_id": found.repo_id, "repo_type": found.repo_type, "revision": found.revision}
        self.repository = Repository(HfApi(self.fs.endpoint, self.fs.token), names)
        prefix = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"{prefix}{found.repo_id}@{self.repository.latest()}/{found.path_in_repo}"

    def move(self, old: str, new: str) -> None:
        """It may leave the old file there."""
        from fsspec import AbstractFileSystem

        # fsspec's own `mv` is a copy too, and takes a name such as `lr[1]` for a pattern.
        can_rename = not self.is_atomic and type(self.fs).mv is not AbstractFileSystem.mv
        (self.fs.mv if can_rename else self.fs.cp_file)(old, new)

    def remove_version(self, key: str, info: Info) -> None:
        """Raises if the file is missing, or is no longer the one that `info` describes."""
        self.fs.invalidate_cache(key)
        if self.protocol == "s3":
            bucket, name, _ = self.fs.split_path(key)
            self.fs.call_s3("delete_object", Bucket=bucket, Key=name, IfMatch=info["ETag"])
        elif self.protocol == "gs":
            bucket, name, _ = self.fs.split_path(key)
            self.fs.call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=info["generation"])
        elif stamp(self.fs.info(key)) == stamp(info):
            self.fs.rm_file(key)
        else:
            raise FileExistsError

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
        # These clients report whatever goes wrong as a missing file.
        if self.protocol in ("http", "hf") and isinstance(error, FileNotFoundError):
            error = error.__cause__ or error
        reason = getattr(error, "server_message", None) or str(error)  # The hub's own words.
        detail = first_line(_hide(reason, self._secrets) or type(error).__name__)
        status = _status(error) or _status(error.__cause__)
        # To a stranger, the hub answers 401 for a private repository and a missing one alike.
        if type(error).__name__ == "RepositoryNotFoundError":
            cause = f"the repository was not found ({detail})."
            remedy = "Check the URL. If the repository is private, log in or give a token."
            return file_error(where, cause, remedy, MissingFileError, errno.ENOENT)
        if isinstance(error, FileNotFoundError) or status == 404:
            cause, remedy = f"it was not found ({detail}).", "Check the URL."
            return file_error(where, cause, remedy, MissingFileError, errno.ENOENT)
        if isinstance(error, FileExistsError) or status == 412:
            return lost_race_error(where)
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
        if not status and isinstance(error, TypeError | ValueError | LookupError | AttributeError):
            return file_error(where, f"the client can't use this ({detail}).", _CHECK_OPTIONS)
        remedy = "Check the address and the connection, and try again."
        return file_error(where, f"the request failed ({detail}).", remedy, DiskError, errno.EIO)


async def _retrying_client(**options: Any) -> Any:
    """The other stores' clients try again after a server's error. aiohttp alone doesn't."""
    import aiohttp
    import aiohttp_retry

    errors: set[type[Exception]] = {aiohttp.ClientConnectionError}
    retries = aiohttp_retry.ExponentialRetry(3, 0.05, statuses={429}, exceptions=errors)
    return aiohttp_retry.RetryClient(aiohttp.ClientSession(**options), retry_options=retries)


def stamp(info: Info | None) -> tuple[object, object] | None:
    """Something that changes when the file does. None if it is missing."""
    if info is None:
        return None
    return info.get("size"), next(filter(None, map(info.get, _VERSION_FIELDS)), None)


def protocol_of(url: str) -> str:
    scheme = url.partition("://")[0]
    return _ALIASES.get(scheme, scheme)


def links(url: str) -> list[str]:
    """The URLs in a chain of file systems."""
    return re.split(r"::(?=\w+(?:://|::))", url)


def ignores_ranges(where: object) -> TreeError:
    cause = "the server ignores requests for a range of bytes."
    return file_error(where, cause, "Download the file, and open the copy.")


def _status(error: BaseException | None) -> object:
    """The HTTP status, where aiohttp, botocore, gcsfs or huggingface_hub has it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status or getattr(error, "code", None)


def check_options(options: Mapping[str, object] | None, *paths: object) -> None:
    """A token is for one kind of store. A call with several paths asks this before it opens any."""
    urls = [path for path in paths if isinstance(path, str) and "://" in path]
    protocols = sorted(set(map(protocol_of, urls)) - {"file", "local", "memory"})
    if protocols[1:] and isinstance(options, Mapping) and (shared := _own_options(options, "")):
        kinds = " and ".join(f"{protocol}://" for protocol in protocols)
        cause = f"storage_options would give {', '.join(map(str, shared))} to both {kinds}."
        raise tree_error(None, cause, f"Put each store's under its protocol, {_BY_PROTOCOL}.")


def _own_options(options: Mapping[str, object], protocol: str) -> dict[str, object]:
    """Options may be filed under protocols, so that one store never sees another's token."""
    protocols = import_extra("fsspec", "fsspec", "A URL").available_protocols()
    filed = {k: v for k, v in options.items() if k in protocols and isinstance(v, Mapping)}
    own = {name: value for name, value in options.items() if name not in filed}
    for name, inner in filed.items():
        if _ALIASES.get(name, name) == protocol:
            own.update(inner)
    return own


def without_credentials(url: str) -> str:
    """`url` with its login hidden, and without its query, where a signature would be."""
    login_hidden = _LOGIN.sub(f"://{_HIDDEN}@", url.replace(" ", "\0"))
    has_query = "=" in url.partition("?")[2] or url.startswith("http")  # Or a name has a `?`.
    return (_QUERY.sub(r"\1", login_hidden) if has_query else login_hidden).replace("\0", " ")


def _secrets_in(url: str, options: Mapping[str, object]) -> tuple[str, ...]:
    """Every text that may be a secret, as a client might spell it. The longest is first."""
    found = {
        spelling
        for secret in (*_in_url(url), *_in_option(options))
        for plain in (secret, urllib.parse.unquote(secret))
        for spelling in (plain, repr(plain)[1:-1], urllib.parse.quote(plain, safe=""))
    }
    return tuple(sorted((s for s in found if len(s) >= _SHORTEST), key=len, reverse=True))


def _hide(message: str, secrets: tuple[str, ...]) -> str:
    for secret in secrets:
        message = message.replace(secret, _HIDDEN)
    # A redirect may have led to a signed URL that the user never saw.
    return _QUERY.sub(r"\1", _LOGIN.sub(f"://{_HIDDEN}@", message))


def _in_url(url: str) -> Iterator[str]:
    for login in _LOGIN.findall(url):
        yield from (login, *login.split(":", 1), *re.split(r"[:/?#]", login))
    for _, query in _QUERY.findall(url):
        yield from (pair.partition("=")[2] or pair for pair in query.split("&"))


def _in_option(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # The token of "Bearer ..." too.
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _in_url(str(inner)) if name in _PUBLIC_OPTIONS else _in_option(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_option(inner)

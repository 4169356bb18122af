"""One of fsspec's file systems, whose failures become treekit's errors."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from treekit._core.errors import TreeError, import_extra
from treekit.checkpoint.storage import secrets
from treekit.checkpoint.storage.files import (
    DiskError,
    MissingFileError,
    RefusedError,
    file_error,
    first_line,
)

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

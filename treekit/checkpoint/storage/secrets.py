"""Keeps the credentials in a URL or in `storage_options` out of messages."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterator, Mapping

HIDDEN = "***"
# A user and password. The second form has a password with a `/`, `?` or `#` that nobody escaped.
# In `hf://model@revision`, the `@` means something else.
_LOGIN = re.compile(r"(?:(?<!\bhf)|(?=://[^/@]*:))://([^/?#\s]*|[^/?#:\s]*:(?!\d+[/?#])\S*?)@")
_QUERY = re.compile(r"(://[^?\s]*)\?(\S*)")
_PUBLIC_OPTIONS = frozenset({"endpoint_url", "endpoint", "region_name", "host", "project"})
_SHORTEST = 4  # Hiding every "1" would only garble a message.


def without_credentials(url: str) -> str:
    """`url` with its login hidden, and without its query, where a signature would be."""
    login_hidden = _LOGIN.sub(f"://{HIDDEN}@", url.replace(" ", "\0"))
    has_query = "=" in url.partition("?")[2] or url.startswith("http")  # Or a name has a `?`.
    return (_QUERY.sub(r"\1", login_hidden) if has_query else login_hidden).replace("\0", " ")


def secrets_in(url: str, options: Mapping[str, object]) -> tuple[str, ...]:
    """Every text that may be a secret, as a client might spell it. The longest is first."""
    found = {
        spelling
        for secret in (*_in_url(url), *_in_option(options))
        for plain in (secret, urllib.parse.unquote(secret))
        for spelling in (plain, repr(plain)[1:-1], urllib.parse.quote(plain, safe=""))
    }
    return tuple(sorted((s for s in found if len(s) >= _SHORTEST), key=len, reverse=True))


def hide(message: str, secrets: tuple[str, ...]) -> str:
    for secret in secrets:
        message = message.replace(secret, HIDDEN)
    # A redirect may have led to a signed URL that the user never saw.
    return _QUERY.sub(r"\1", _LOGIN.sub(f"://{HIDDEN}@", message))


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

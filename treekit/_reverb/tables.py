"""Asking a server about a table, and saying why a wait for one ran out."""

from __future__ import annotations

import math
from typing import Any

import reverb

from treekit._core.errors import nearest, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.paths import show_value

# reverb's calls don't hear Ctrl-C, so a wait without end is made of waits this long.
_RETRY_SECONDS = 5


def find_table(client: Any, table: str, timeout: float) -> Any:
    """reverb's `TableInfo` for `table`."""
    if not isinstance(client, reverb.Client):
        remedy = 'Pass reverb.Client("host:port"), or server.localhost_client().'
        raise tree_error(None, f"client is {show_leaf(client)}.", remedy)
    tables = _tables(client, math.ceil(timeout) if timeout < math.inf else _RETRY_SECONDS)
    while tables is None:
        if timeout < math.inf:
            raise no_answer(client)
        tables = _tables(client, _RETRY_SECONDS)
    if not isinstance(table, str) or table not in tables:
        raise tree_error(
            None,
            f"The server at {client.server_address} has no table {show_value(table)}.",
            f"Its tables are {', '.join(map(repr, sorted(tables)))}.{nearest(str(table), tables)}",
        )
    return tables[table]


def probe(client: Any, table: str) -> Any:
    """The table's `TableInfo`, or None if its server doesn't answer promptly."""
    return (_tables(client, 1) or {}).get(table)


def _tables(client: Any, seconds: int, *, retry: bool = True) -> dict[str, Any] | None:
    try:
        return dict(client.server_info(seconds))
    except reverb.DeadlineExceededError:
        return None
    except (ValueError, NotImplementedError) as error:
        raise tree_error(
            None,
            f"reverb can't list the tables at {client.server_address}: {error}",
            "One unreadable signature does this to every table of a server: look for a namedtuple "
            "field such as _0, or deep nesting. treekit.reverb.signature makes neither.",
        ) from error
    except RuntimeError:
        if not retry:
            raise
        # The first call to find a connection broken fails at once. The next waits for a new one.
        return _tables(client, seconds, retry=False)


def no_answer(client: Any, consequence: str = "") -> Exception:
    return reverb.DeadlineExceededError(  # type: ignore[no-any-return]
        f"The reverb server at {client.server_address} doesn't answer.{consequence}\n"
        "  Check that it is running, and that the address is right."
    )


def blocked(info: Any, action: str, timeout: float, consequence: str, remedy: str) -> Exception:
    """The error of a live server whose table wouldn't `action` in time."""
    size, needed = info.current_size, info.rate_limiter_info.min_size_to_sample
    state = f"its rate limiter is holding back, with {size} of at most {info.max_size} items in it"
    if action == "give" and size < needed:
        state = f"it has {size} of the {needed} items that it needs" if size else "it is empty"
    return reverb.DeadlineExceededError(  # type: ignore[no-any-return]
        f"The table {info.name!r} didn't {action} items within {timeout:g} s: {state}."
        f"{consequence}\n  {remedy}, or raise timeout=."
    )

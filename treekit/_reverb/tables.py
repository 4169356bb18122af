"""Asking a server about a table, and saying why a wait for one ran out."""

from __future__ import annotations

import math
import time
from typing import Literal

import reverb
from reverb.reverb_types import TableInfo

from treekit._core.errors import nearest, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.paths import show_value
from treekit._reverb.signatures import columns_by_name

# reverb's calls don't hear Ctrl-C, so a wait without end is made of waits this long.
_RETRY_SECONDS = 5
RECHECK_SECONDS = 1.0
_AGE_ROUNDING = 0.02

Action = Literal["give", "take"]


def find_table(client: reverb.Client, table: str, timeout: float) -> TableInfo:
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


class Watch:
    """Notices that a server has restarted, and refuses one that has another table by this name.

    reverb reconnects without a word, and goes on matching columns by position.
    """

    def __init__(self, client: reverb.Client, info: TableInfo, consequence: str) -> None:
        self._client, self._name, self._consequence = client, info.name, consequence
        self._layout = _layout(info)
        self._seen, self._age = time.monotonic(), _age(info)
        self._due = self._seen + RECHECK_SECONDS
        self.changed = False
        self.restarted = False
        """Set when the table is like the old one, but younger. Whoever acts on it resets it."""

    def check_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.check()
            self._due = time.monotonic() + RECHECK_SECONDS

    def check(self) -> TableInfo | None:
        """The table's state, or None if its server doesn't answer promptly."""
        self._due = -math.inf  # A wait has failed, so the next call asks again.
        if not self.changed:
            asked, tables = time.monotonic(), _tables(self._client, 1)
            if tables and time.monotonic() - asked > self._age:
                # A new table may have grown as old as the last while the client reconnected.
                asked, tables = time.monotonic(), _tables(self._client, 1)
            if tables is None:
                return None
            info = tables.get(self._name)
            if info is not None and _layout(info) == self._layout:
                self._note_age(_age(info), asked)
                return info
            self.changed = True
        raise tree_error(
            None,
            f"The server at {self._client.server_address} has been replaced: its table "
            f"{self._name!r} is gone, or has another signature or max_times_sampled. "
            f"{self._consequence}",
            "Make a new one, with a codec like the new table's.",
        )

    def _note_age(self, age: float, asked: float) -> None:
        # The same table would be at least this old, though its clock may run a little slow.
        least = self._age + 0.999 * (asked - self._seen)
        is_new = age < least - _AGE_ROUNDING
        self.restarted |= is_new
        now = time.monotonic()
        # A slow answer understates the age, so it doesn't replace a better reckoning.
        self._age = age if is_new else max(age, least + 0.999 * (now - asked))
        self._seen = now


def _age(info: TableInfo) -> float:
    """Seconds since the table was made: its worker accounts for every millisecond."""
    return float(sum(time for _, time in info.table_worker_time.ListFields()) / 1000)


def _layout(info: TableInfo) -> object:
    specs = {} if info.signature is None else columns_by_name(info.signature)
    columns = [(name, spec.name, spec.dtype, str(spec.shape)) for name, spec in specs.items()]
    return columns, info.max_times_sampled > 0


def _tables(client: reverb.Client, seconds: int, retry: bool = True) -> dict[str, TableInfo] | None:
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


def no_answer(client: reverb.Client, consequence: str = "") -> reverb.DeadlineExceededError:
    return reverb.DeadlineExceededError(
        f"The reverb server at {client.server_address} doesn't answer.{consequence}\n"
        "  Check that it is running, and that the address is right."
    )


def blocked(
    info: TableInfo, action: Action, timeout: float, consequence: str = ""
) -> reverb.DeadlineExceededError:
    """The error of a live server whose table wouldn't `action` in time."""
    size, needed = info.current_size, info.rate_limiter_info.min_size_to_sample
    remedy = "Write to it" if action == "give" else "Sample from it"
    if would(info, action):
        state = f"it has {size} items and would {action} more now, so the connection may be slow"
        remedy = "Try again, make a new " + ("iterator" if action == "give" else "writer")
    elif action == "give" and size < needed:
        state = f"it has {size} of the {needed} items that it needs" if size else "it is empty"
    else:
        state = f"its rate limiter is holding back, with {size} of at most {info.max_size} items"
        state += " in it"
    return reverb.DeadlineExceededError(
        f"The table {info.name!r} didn't {action} items within {timeout:g} s: {state}."
        f"{consequence}\n  {remedy}, or raise timeout=."
    )


def would(info: TableInfo, action: Action) -> bool:
    """Whether the rate limiter would let one more item through now, by reverb's own rule."""
    limiter = info.rate_limiter_info
    inserted, sampled = limiter.insert_stats.completed, limiter.sample_stats.completed
    credit = inserted * limiter.samples_per_insert - sampled
    has_minimum = info.current_size >= limiter.min_size_to_sample
    if action == "give":
        return bool(has_minimum and credit - 1 >= limiter.min_diff)
    return bool(not has_minimum or credit + limiter.samples_per_insert <= limiter.max_diff)

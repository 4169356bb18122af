"""One table of a server, as a writer or a reader holds on to it across lost connections."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal

from treekit._core.errors import tree_error
from treekit._reverb.client import (
    RETRY_SECONDS,
    Stream,
    TableInfo,
    as_client,
    ask_server,
    find_table,
    no_answer,
    timeout_error,
)
from treekit._reverb.signatures import columns_by_name

PROMPT = 1.0
"""The seconds in which a live server answers a question. None is given less."""


class RemoteTable:
    """Opens streams, but only to a table like the one that it first saw.

    reverb matches columns by position, and a restarted server may have another table by this name.
    """

    def __init__(self, client: object, name: str, timeout: float) -> None:
        self.client, self.name, self.timeout = as_client(client), name, timeout
        self.info, self.server_id = find_table(self.client, name, max(timeout, PROMPT))
        self.is_queue = self.info.max_times_sampled > 0
        self._columns = list(columns_by_name(self.info.signature).items())
        self._pid = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            cause = f"This writer or iterator of {self.name!r} belongs to the parent process."
            raise tree_error(None, cause, "Make one in each process.")

    def when_dropped(self, owner: object, close: Callable[[], None]) -> weakref.finalize[Any, Any]:
        """Call `close` when `owner` is dropped or Python exits, but not in a fork."""
        return weakref.finalize(owner, lambda: close() if os.getpid() == self._pid else None)

    def refresh(self, timeout: float) -> TableInfo:
        """The table's state now."""
        server = ask_server(self.client, max(timeout, PROMPT))
        for info in (TableInfo.of(table) for table in server.tables if table.name == self.name):
            if (info.max_times_sampled > 0) == self.is_queue and (
                info.signature is self.info.signature
                or list(columns_by_name(info.signature).items()) == self._columns
            ):
                self.info, self.server_id = info, server.server_id
                return info
        raise tree_error(
            None,
            f"The server at {self.client.server_address} has been replaced: its table "
            f"{self.name!r} is gone, or has another signature or max_times_sampled.",
            "Make a new writer or iterator, with a codec like the new table's.",
        )

    def open(self, method: str, timeout: float) -> Stream:
        """The stream comes first, so the table is checked on the connection that it will use."""
        deadline = time.monotonic() + max(timeout, PROMPT)
        while True:
            stream = Stream(self.client, method)
            try:
                self.refresh(deadline - time.monotonic())
            except BaseException:
                stream.close()
                raise
            if stream.is_open:
                return stream
            stream.close()
            if time.monotonic() > deadline + PROMPT:
                raise no_answer(self.client)
            time.sleep(RETRY_SECONDS)

    def dropped(self, consequence: str, remedy: str) -> Exception:
        """The error of a lost connection that left a queue's items in doubt."""
        try:
            if self.timeout < math.inf:
                ask_server(self.client, max(self.timeout, PROMPT))
        except TimeoutError:
            return no_answer(self.client, f" {consequence}")
        cause = f"The connection to {self.client.server_address} was lost. {consequence}"
        return tree_error(None, cause, remedy)

    def too_slow(self, action: Literal["give", "take"], consequence: str = "") -> TimeoutError:
        """The error of a wait that ran out, with the reason."""
        try:
            info = self.refresh(PROMPT)
        except TimeoutError:
            return no_answer(self.client, consequence)
        size, needed = info.current_size, info.rate_limiter_info.min_size_to_sample
        remedy = "Write to it" if action == "give" else "Sample from it"
        if ready_items(info) if action == "give" else _has_room(info):
            state = f"it has {size} items and would {action} more, so the connection may be slow"
            remedy = "Try again"
        elif action == "give" and size < needed:
            state = f"it has {size} of the {needed} items that it needs" if size else "it is empty"
        else:
            state = f"its rate limiter is holding back, with {size} of at most {info.max_size} "
            state += "items in it"
        return timeout_error(
            f"The table {self.name!r} didn't {action} items within {self.timeout:g} s: {state}."
            f"{consequence}\n  {remedy}, or raise timeout=."
        )


def ready_items(info: TableInfo) -> int:
    """How many items the rate limiter would give now, at the least."""
    limiter = info.rate_limiter_info
    above_minimum = info.current_size - limiter.min_size_to_sample + 1
    return max(0, int(min(above_minimum, _credit(info) - limiter.min_diff)))


def _has_room(info: TableInfo) -> bool:
    limiter = info.rate_limiter_info
    is_filling = info.current_size < limiter.min_size_to_sample
    return bool(is_filling or _credit(info) + limiter.samples_per_insert <= limiter.max_diff)


def _credit(info: TableInfo) -> float:
    """The samples that the inserts so far have paid for, less those that were taken."""
    limiter = info.rate_limiter_info
    paid = limiter.insert_stats.completed * limiter.samples_per_insert
    return float(paid - limiter.sample_stats.completed)

"""`Client`: the calls of a reverb server, over gRPC."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
import queue
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsFloat

import grpc

from treekit._core.dtypes import PyTree
from treekit._core.errors import TreeError, check_argument, nearest, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.paths import show_value
from treekit._reverb.arguments import bad_argument, check_priority, check_timeout
from treekit._reverb.messages import priority_updates, proto
from treekit._reverb.signatures import parse_signature

_SERVICE = "/deepmind.reverb.ReverbService/"
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A call that gRPC repeated by itself could reach another server than the one that was checked.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
_ADDRESS = re.compile(r"(?!https?://)\S+:\d+|unix:.+")
_THIS_MACHINE = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")
_REFUSALS = {
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
}
_REPEATABLE = ("ServerInfo", "MutatePriorities")
RETRY_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's settings and state, under reverb's own names."""

    name: str
    sampler_options: Any
    remover_options: Any
    max_size: int
    max_times_sampled: int
    rate_limiter_info: Any
    signature: PyTree
    current_size: int
    num_episodes: int
    num_deleted_episodes: int
    num_unique_samples: int

    @classmethod
    def of(cls, message: Any) -> TableInfo:
        fields = {name: getattr(message, name) for name in cls.__dataclass_fields__}
        return cls(**fields | {"signature": parse_signature(message.signature)})

    @property
    def is_weighted(self) -> bool:
        """Whether priorities are weights, which must be finite and not negative."""
        return any(s.HasField("prioritized") for s in (self.sampler_options, self.remover_options))


class Client:
    """A connection to the reverb server at `address`, which is "host:port".

    It needs neither dm-reverb nor TensorFlow. Threads may share it, and it pickles as its address.
    Each call waits for the server to be up, or raises a `TimeoutError` after `timeout` seconds.
    """

    __module__ = "treekit.reverb"

    def __init__(self, address: str) -> None:
        if not isinstance(address, str) or not _ADDRESS.fullmatch(address):
            raise bad_argument("address", address, '"host:port", such as server.address')
        self.server_address = address
        self._channels: dict[int, grpc.Channel] = {}

    @property
    def _channel(self) -> grpc.Channel:
        """Each process has its own, since a fork would speak into its parent's connection."""
        if (pid := os.getpid()) not in self._channels:
            proxy = ("grpc.enable_http_proxy", int(not _THIS_MACHINE.match(self.server_address)))
            channel = grpc.insecure_channel(self.server_address, [*_OPTIONS, proxy])
            self._channels.setdefault(pid, channel)
        return self._channels[pid]

    def server_info(self, timeout: float | None = None) -> dict[str, TableInfo]:
        """Each table's settings and state, such as `max_size` and `current_size`, by its name."""
        tables = ask_server(self, check_timeout(timeout)).tables
        return {table.name: TableInfo.of(table) for table in tables}

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, SupportsFloat] | None = None,
        deletes: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Delete some items, and give others new priorities, by the keys in `sample.info.key`.

        A key that is no longer in the table is ignored. One that `jit` cut to 32 bits is refused.
        """
        seconds = check_timeout(timeout)
        updates, deletes = {} if updates is None else updates, () if deletes is None else deletes
        check_argument("updates", updates, Mapping, "dict(zip(keys.tolist(), priorities.tolist()))")
        check_argument("deletes", deletes, Iterable, "a list of keys")
        weighted = functools.cache(lambda: find_table(self, table, seconds)[0].is_weighted)
        keys, deletes = list(map(_checked_key, updates)), list(map(_checked_key, deletes))
        priorities = [check_priority(priority, weighted) for priority in updates.values()]
        self._change(
            "MutatePriorities", table, seconds, deletes, priority_updates(keys, priorities)
        )

    def reset(self, table: str, timeout: float | None = None) -> None:
        """Delete all of a table's items."""
        self._change("Reset", table, check_timeout(timeout))

    def checkpoint(self, timeout: float | None = None) -> str:
        """Have the server save all its tables. Returns the folder, on the server's machine."""
        answer = _call(self, "Checkpoint", b"", check_timeout(timeout))
        return str(proto.CheckpointResponse.FromString(answer).path)

    def _change(
        self, method: str, table: str, timeout: float, deletes: Any = (), updates: bytes = b""
    ) -> None:
        check_argument("table", table, str, "a table's name")
        request = proto.TableRequest(table=table, deletes=deletes).SerializeToString()
        try:
            _call(self, method, request + updates, timeout)
        except TreeError:
            find_table(self, table, timeout)  # Its error lists the tables.
            raise

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Client, (self.server_address,)

    def __repr__(self) -> str:
        return f"Client({self.server_address!r})"


def as_client(client: object) -> Client:
    """Of reverb's own client, only the address is used."""
    if isinstance(client, Client):
        return client
    if isinstance(client, getattr(sys.modules.get("reverb"), "Client", ())):
        return Client(client.server_address)  # type: ignore[attr-defined]
    remedy = 'Pass treekit.reverb.Client("host:port"), or a reverb.Client.'
    raise tree_error(None, f"client is {show_leaf(client)}.", remedy)


def ask_server(client: Client, timeout: float) -> Any:
    return proto.ServerInfo.FromString(_call(client, "ServerInfo", b"", timeout))


def find_table(client: Client, name: str, timeout: float) -> tuple[TableInfo, bytes]:
    """The table's state, and the id of its server, which a restart changes."""
    server = ask_server(client, timeout)
    tables = {table.name: table for table in server.tables}
    if not isinstance(name, str) or name not in tables:
        raise tree_error(
            None,
            f"The server at {client.server_address} has no table {show_value(name)}.",
            f"Its tables are {', '.join(map(repr, sorted(tables)))}.{nearest(str(name), tables)}",
        )
    return TableInfo.of(tables[name]), server.server_id


def _call(client: Client, method: str, request: bytes, timeout: float) -> bytes:
    call = client._channel.unary_unary(_SERVICE + method)
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        try:
            return bytes(call(request, left if left < math.inf else None, wait_for_ready=True))
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            break
        if code in _REFUSALS or method not in _REPEATABLE:
            raise _failure(client, method, details)
        time.sleep(RETRY_SECONDS)
    raise no_answer(client)


class Stream:
    """A call with many requests and responses, which lives and dies with one connection."""

    def __init__(self, client: Client, method: str) -> None:
        self._client, self._method = client, method
        self._requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        requests = itertools.chain.from_iterable(iter(self._requests.get, None))
        self._call = client._channel.stream_stream(_SERVICE + method)(requests)
        self.timed_out = False
        """Whether the server ended it, because a wait for its rate limiter ran out."""

    @property
    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def send(self, requests: Iterable[bytes]) -> None:
        """gRPC's own thread draws each request once the one before has left."""
        self._requests.put(requests)

    def responses(self) -> Iterator[bytes]:
        """All that arrive. A lost connection ends them, and a server's refusal raises."""
        try:
            yield from self._call
        except grpc.RpcError:
            pass
        finally:
            self.close()
        self.timed_out = self._call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        if self._call.code() in _REFUSALS:
            raise _failure(self._client, self._method, self._call.details())

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)


def _checked_key(key: Any) -> int:
    if type(key) is not int and getattr(key, "shape", None) == ():
        key = key.item()
    # Keys are random, so a smaller one has all but surely been cut, and would be ignored.
    if not isinstance(key, int) or not 2**32 <= key < 2**64:
        raise tree_error(
            None,
            f"{show_value(key)} isn't an item's key, which is an integer of 64 bits.",
            "jit and jax.numpy cut keys to 32 bits. Keep sample.info.key out of them, and pass "
            "sample.info.key.tolist().",
        )
    return key


def _failure(client: Client, method: str, details: str) -> TreeError:
    cause = f"The call {method} to the server at {client.server_address} failed: {details}"
    return tree_error(None, cause, "Check that a reverb server is running there, and read its log.")


def no_answer(client: Client, consequence: str = "") -> TimeoutError:
    return timeout_error(
        f"The reverb server at {client.server_address} doesn't answer.{consequence}\n"
        "  Check that it is running, and that the address is right."
    )


def timeout_error(message: str) -> TimeoutError:
    """In a program that has imported reverb, it is a `reverb.DeadlineExceededError` too."""
    native = getattr(sys.modules.get("reverb"), "DeadlineExceededError", None)
    return TimeoutError(message) if native is None else _with_timeout_error(native)(message)


@functools.cache
def _with_timeout_error(native: type) -> type[TimeoutError]:
    members = {"__reduce__": lambda error: (timeout_error, error.args, vars(error))}
    return type(native.__name__, (TimeoutError, native), members)

"""The program that a `Server`'s child runs. It imports dm-reverb, and nothing of treekit.

It reads its job from standard input, reports one line on standard output, and serves until its
parent is gone.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import pickle
import secrets
import select
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


def main() -> None:
    # The files beside this one must not stand in for packages.
    sys.path = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    parent, job = os.getppid(), pickle.load(sys.stdin.buffer)
    watcher = threading.Thread(target=_exit_with, args=[parent], daemon=True)
    watcher.start()
    if job["port"]:
        _free_port(job["port"])  # Before the slow import, too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if "://" not in (job["checkpoints"] or ""):
        os.environ.setdefault("NO_GCE_CHECK", "true")
    try:
        import reverb
    except Exception as error:
        _fail("import", f"{type(error).__name__}: {error}")

    folder = job["checkpoints"]
    if folder is None:  # It is made only if a client asks for a checkpoint.
        folder = os.path.join(tempfile.gettempdir(), f"reverb-{secrets.token_hex(8)}")
        os.umask(0o077)
    port = _free_port(job["port"])
    with _claim(port):
        try:
            tables = [_table(**table) for table in job["tables"]]
            server = reverb.Server(tables, port, reverb.checkpointers.DefaultCheckpointer(folder))
        except Exception as error:
            _fail("start", f"reverb's server didn't start: {error}")
        if not job["public"]:
            try:
                _serve_this_machine_only(server.port)
            except OSError as error:
                _fail("exposed", f"This system can't keep the server from other machines: {error}")
        _report("port", port)
        watcher.join()


def _table(name: str, sampler: str, limiter: tuple[float, ...], specs: Any, **settings: Any) -> Any:
    import reverb

    exponent = [settings["priority_exponent"]] if sampler == "prioritized" else []
    return reverb.Table(
        name,
        sampler=getattr(reverb.selectors, sampler.title())(*exponent),
        remover=reverb.selectors.Fifo(),
        max_size=settings["max_size"],
        rate_limiter=reverb.rate_limiters.RateLimiter(*limiter),
        max_times_sampled=settings["max_times_sampled"],
        signature=_signature(specs),
    )


def _signature(specs: Any) -> Any:
    import tensorflow as tf

    if isinstance(specs, dict):
        return {key: _signature(value) for key, value in specs.items()}
    return tuple(map(_signature, specs)) if isinstance(specs, tuple) else tf.TensorSpec(*specs)


def _exit_with(parent: int) -> None:
    """The parent's end closes the pipe, unless a fork of it holds that open."""
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    os._exit(0)


def _free_port(port: int) -> int:
    """gRPC would share a port with another gRPC server, and each would get some of the clients."""
    has_ipv6 = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if has_ipv6 else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if has_ipv6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            probe.bind(("", port))
        except OSError as error:
            _fail("taken", f"The port {port} is taken, or not allowed: {error.strerror}.")
        return int(probe.getsockname()[1])


def _claim(port: int) -> socket.socket:
    """A lock that ends with this process, for two servers that find one port free at once."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0treekit.reverb:{port}")
    except OSError:
        _fail("taken", f"The port {port} is taken by a server that is starting.")
    return lock


def _serve_this_machine_only(port: int) -> None:
    """reverb has no option for its address, so its sockets are tied to the loopback device."""
    devices = []
    for own in _sockets_on(port):
        if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo\0")
            devices.append(own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    if {device.rstrip(b"\0") for device in devices} != {b"lo"}:
        raise OSError("its listening socket isn't bound to the loopback device.")
    # Once the server greets this one, the connections that came earlier have been accepted.
    with socket.create_connection(("localhost", port), timeout=60) as probe:
        probe.recv(1)
    for own in _sockets_on(port):
        with contextlib.suppress(OSError):  # It listens, or has closed since.
            peer = ipaddress.ip_address(own.getpeername()[0])
            if not (getattr(peer, "ipv4_mapped", None) or peer).is_loopback:
                own.shutdown(socket.SHUT_RDWR)


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """A duplicate of each of this process's sockets that has this port."""
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            own = socket.socket(fileno=os.dup(number))
        except OSError:  # It has closed since.
            continue
        with own:
            if own.family in (socket.AF_INET, socket.AF_INET6) and own.getsockname()[1] == port:
                yield own


def _report(kind: str, detail: object) -> None:
    print("\n" + json.dumps({"treekit": [kind, detail]}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads the pipe from here on.


def _fail(kind: str, cause: str) -> NoReturn:
    _report(kind, cause)
    os._exit(1)


if __name__ == "__main__":
    main()

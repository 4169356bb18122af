"""`Table` and `Server`: dm-reverb's own server, in a child process of another interpreter."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import numbers
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO, Any, Literal, Self

from treekit._convert.codec import Codec
from treekit._core.errors import Fault, TreeError, check_argument, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit._reverb.arguments import Length, bad_argument, check_count, checked_wire, item_axes
from treekit._reverb.client import Client, TableInfo
from treekit._reverb.signatures import column_specs, match_table

_SCRIPT = pathlib.Path(__file__).with_name("server_main.py")
_INSTALL = (
    "python3.11 -m venv .venv-reverb && "
    '.venv-reverb/bin/pip install dm-reverb==0.14.0 "tensorflow-cpu==2.15.*"'
)
_SAMPLERS = ("uniform", "prioritized", "fifo", "lifo")
_PRIORITY_EXPONENT = 0.6
_LEAST_SLACK = 100
_LOG_LINES = 8


class Table:
    """The description of a table for a `Server`, whose items are steps like the codec's.

    >>> tk.reverb.Table("replay", tk.Codec({"reward": 0.0}), max_size=1000, length=4)
    Table('replay', max_size=1000, sampler='uniform', min_size=1, max_times_sampled=0)

    - `sampler` is "uniform", "prioritized", "fifo" or "lifo". The last two make a queue and a
      stack: each item is sampled once, and writers wait while the table is full. Any other full
      table drops its oldest item.
    - "prioritized" weighs an item by its priority to the power `priority_exponent`, by default 0.6.
    - Sampling waits while the table has fewer than `min_size` items.
    - With `samples_per_insert`, the learner waits so as not to sample more than that for each item
      written, and writers wait once they are another `min_size` items ahead (at least 100).
    - An item goes after `max_times_sampled` samples. 0 is no limit.
    - `length` and `partial` say what an item is, as for `Writer`.
    """

    __module__ = "treekit.reverb"

    def __init__(
        self,
        name: str,
        codec: Codec[Any],
        max_size: int,
        sampler: Literal["uniform", "prioritized", "fifo", "lifo"] = "uniform",
        *,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        priority_exponent: float | None = None,
        max_times_sampled: int | None = None,
        length: Length = None,
        partial: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise bad_argument("name", name, 'one such as "replay"')
        if not isinstance(sampler, str) or sampler not in _SAMPLERS:
            remedy = f"Pass one of {_SAMPLERS}.{nearest(str(sampler), _SAMPLERS)}"
            raise tree_error(None, f"sampler is {show_value(sampler)}.", remedy)
        if priority_exponent is not None and sampler != "prioritized":
            cause = f"priority_exponent is given, but the sampler {sampler!r} ignores priorities."
            raise tree_error(None, cause, 'Pass sampler="prioritized".')
        self.name = name
        self._wire, self._axes = checked_wire(codec), item_axes(length, partial)
        self._specs = column_specs(self._wire, self._axes)
        max_size = check_count("max_size", max_size, 2**62)
        min_size = check_count("min_size", min_size, max_size)
        in_order = sampler in ("fifo", "lifo")
        times = int(in_order) if max_times_sampled is None else max_times_sampled
        times = check_count("max_times_sampled", times, 2**31 - 1, least=0)
        self._settings: dict[str, Any] = {
            "max_size": max_size,
            "sampler": sampler,
            "min_size": min_size,
            "max_times_sampled": times,
        }
        if sampler == "prioritized":
            exponent = _PRIORITY_EXPONENT if priority_exponent is None else priority_exponent
            self._settings["priority_exponent"] = _number("priority_exponent", exponent, zero=True)

        # reverb's limiter keeps `inserts * samples_per_insert - samples` between two bounds.
        self._limiter = (1.0, min_size, -sys.float_info.max, sys.float_info.max)
        if in_order and times:
            if samples_per_insert not in (None, times):
                cause = f"samples_per_insert is given, but this queue's is always {times}."
                raise tree_error(None, cause, "Drop it, or set max_times_sampled.")
            if sampler == "lifo" and times > 1:
                cause = "reverb can't keep a stack from overflowing with max_times_sampled above 1."
                raise tree_error(None, cause, 'Drop max_times_sampled, or pass sampler="fifo".')
            self._limiter = (float(times), min_size, 0.0, float(times * max_size))
        elif samples_per_insert is not None:
            ratio = _number("samples_per_insert", samples_per_insert, zero=False)
            self._settings["samples_per_insert"] = ratio
            ahead = ratio * (min_size + max(min_size, _LEAST_SLACK))
            self._limiter = (ratio, min_size, 0.0, max(ahead, 2.0))

    def __repr__(self) -> str:
        return f"Table({self.name!r}, {_show_settings(self._settings)})"

    def _description(self) -> dict[str, Any]:
        """In builtins, for the child."""
        signature = self._wire.nest([[s.shape, s.dtype, s.name] for s in self._specs])
        return self._settings | {"name": self.name, "limiter": self._limiter, "specs": signature}

    def _differences(self, info: TableInfo) -> list[Fault]:
        """reverb takes a restored table's signature and settings from the checkpoint, unasked."""
        try:
            match_table(self._wire, self.name, info.signature, self._axes)
        except TreeError as error:
            return list(error.faults)
        selector, limiter = info.sampler_options, info.rate_limiter_info
        samplers = [field.name for field, _ in selector.ListFields() if field.name in _SAMPLERS]
        stored = {
            "max_size": info.max_size,
            "sampler": samplers[0] if samplers else self._settings["sampler"],
            "min_size": limiter.min_size_to_sample,
            "max_times_sampled": max(0, info.max_times_sampled),
        }
        if samplers == ["prioritized"]:
            stored["priority_exponent"] = selector.prioritized.priority_exponent
        is_queue = stored["sampler"] in ("fifo", "lifo") and stored["max_times_sampled"]
        if limiter.max_diff < sys.float_info.max and not is_queue:
            stored["samples_per_insert"] = limiter.samples_per_insert
        cause = f"The checkpoint has {_show_settings(stored)}, but this is {self!r}."
        remedy = "Give the table the checkpoint's settings."
        return [] if stored == self._settings else [Fault(None, cause, remedy)]


class Server:
    """Runs dm-reverb's server of `tables` in a child process, which ends with this one.

    `python` is an interpreter that has dm-reverb, by default this one. It needs neither treekit
    nor your code. `port` is by default a free one. `checkpoints` is the folder to which
    `Client.checkpoint` saves, and from whose newest checkpoint the server starts.

    The server has no authentication, so it serves only this machine. With `public=True`, anyone
    who can reach its port can read and change its tables.
    """

    __module__ = "treekit.reverb"
    address: str
    """For a `Client` on this machine. Others use this machine's name and `port`."""
    port: int

    def __init__(
        self,
        tables: Sequence[Table],
        python: str | os.PathLike[str] | None = None,
        *,
        port: int | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        public: bool = False,
    ) -> None:
        _check_tables(tables)
        check_argument("python", python, str | os.PathLike | None, "an interpreter's path")
        check_argument("checkpoints", checkpoints, str | os.PathLike | None, "a folder's path")
        check_argument("public", public, bool, "True or False")
        job = {
            "tables": [table._description() for table in tables],
            "port": 0 if port is None else check_count("port", port, 2**16 - 1, least=0),
            "checkpoints": None if checkpoints is None else _make_folder(checkpoints),
            "public": public,
        }
        # This interpreter's PYTHONPATH and the like would only break another.
        command = [sys.executable] if python is None else [os.path.expanduser(python), "-E"]
        with tempfile.TemporaryFile() as log:
            child = _start(command, log)
            self._finalizer = weakref.finalize(self, _stop, child, os.getpid())
            try:
                self.port = _await_port(child, job, command[0], log)
                self.address = f"localhost:{self.port}"
                if checkpoints is not None:
                    self._check_restored(tables, job["checkpoints"])
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """End the server, as leaving the `with` block does. Only a checkpoint outlives it."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server at {self.address}{'' if self._finalizer.alive else ', stopped'}>"

    def _check_restored(self, tables: Sequence[Table], folder: object) -> None:
        restored = Client(self.address).server_info(timeout=60)
        try:
            raise_faults([f for table in tables for f in table._differences(restored[table.name])])
        except TreeError as error:
            error.add_note(f"The tables are from {folder}. To start anew, pass another folder.")
            raise


def _check_tables(tables: Sequence[Table]) -> None:
    if not (isinstance(tables, Sequence) and tables and all(isinstance(t, Table) for t in tables)):
        raise bad_argument("tables", tables, "a list of one treekit.reverb.Table or more")
    [(name, count)] = collections.Counter(table.name for table in tables).most_common(1)
    if count > 1:
        raise tree_error(None, f"Two tables are named {name!r}.", "Rename one of them.")


def _number(name: str, value: object, *, zero: bool) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if is_number else math.nan  # type: ignore[arg-type]
    if not 0 <= number < math.inf or not (number or zero):
        raise bad_argument(name, value, "a number of 0 or more" if zero else "a number above 0")
    return number


def _show_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _make_folder(path: str | os.PathLike[str]) -> str:
    if "://" in os.fspath(path):  # TensorFlow reads buckets itself.
        return os.fspath(path)
    folder = pathlib.Path(path).expanduser().absolute()
    if (folder / "DONE").exists():
        cause = f"{folder} is one checkpoint, and the server would start empty."
        raise tree_error(None, cause, "Pass the folder that holds it as checkpoints=.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"The folder {folder} can't be made: {error.strerror}."
        raise tree_error(None, cause, "Pass another as checkpoints=.") from None
    return str(folder)


def _start(command: list[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        # Ctrl-C is for the parent's group, which may still want to flush or to save a checkpoint.
        return subprocess.Popen(
            [*command, _SCRIPT], bufsize=0, stdin=pipe, stdout=pipe, stderr=log, process_group=0
        )
    except OSError as error:
        raise _wrong_python(command[0], f"can't be run: {error.strerror}.") from None


def _await_port(child: subprocess.Popen[bytes], job: object, python: str, log: IO[bytes]) -> int:
    assert child.stdin is not None
    assert child.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        unsent = memoryview(pickle.dumps(job, protocol=4))
        while unsent:
            unsent = unsent[child.stdin.write(unsent) :]
    lines = (line for line in child.stdout if line.startswith(b'{"treekit": '))
    kind, detail = json.loads(next(lines, b'{"treekit": ["crash", ""]}'))["treekit"]
    if kind == "port":
        return int(detail)
    if kind == "import":
        raise _wrong_python(python, f"can't import dm-reverb: {detail}")
    if kind == "crash":
        log.seek(0)
        tail = " ".join(log.read().decode(errors="replace").splitlines()[-_LOG_LINES:])
        raise _wrong_python(python, f"ended before it served. {tail}".strip())
    remedies = {
        "taken": "Stop what is using it, or pass another port=, or None for a free one.",
        "exposed": "Pass public=True to let other machines reach it, behind a firewall.",
        "start": "If it is the checkpoint, give the server each table in it, or another folder.",
    }
    raise tree_error(None, detail, remedies[kind])


def _wrong_python(python: str, cause: str) -> TreeError:
    remedy = f'Pass python=".venv-reverb/bin/python", after: {_INSTALL}'
    return tree_error(None, f"The server's interpreter {python} {cause}", remedy)


def _stop(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # A fork doesn't own the server.
        with child:
            child.kill()

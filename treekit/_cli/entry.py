"""The command's arguments, and its exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from treekit._cli.convert import convert
from treekit._cli.diff import diff
from treekit._cli.show import show
from treekit._core.errors import TreeError
from treekit._core.paths import printable
from treekit.checkpoint._write import WRITABLE

_ERROR = 2
_PATH = "a checkpoint: a file, a shard index, a model's folder, or an Orbax run, step or item"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_ERROR, f"{self.prog}: {printable(message)}\n  See `{self.prog} --help`.\n")


def _not_negative(kind: Callable[[str], float], what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if (number := kind(text)) >= 0:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}, 0 or more")

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="treekit",
        description="Look at, compare and convert checkpoints: safetensors, Orbax, Flax msgpack, "
        "npz, Equinox and PyTorch.",
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(title="commands", metavar="{show,diff,convert}", required=True)

    def command(run: Callable[..., int], summary: str) -> Callable[..., Any]:
        sub = commands.add_parser(run.__name__, help=summary, description=run.__doc__)
        sub.set_defaults(run=run)
        sub.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return sub.add_argument

    add = command(show, "list a checkpoint's tensors")
    add("path", metavar="PATH", help=_PATH)
    add("--depth", metavar="N", type=_not_negative(int, "a whole number"), help="levels to show")
    add("--stats", action="store_true", help="read the data: range, mean, NaNs and infinities")

    add = command(diff, "compare two checkpoints by name")
    add("left", metavar="A", help=_PATH)
    add("right", metavar="B", help="the checkpoint to compare it with")
    add("--rules", metavar="FILE", help="TOML rules to apply to A first")
    tolerance = _not_negative(float, "a number")
    add("--rtol", metavar="X", type=tolerance, default=0.0, help="tolerance, relative to B")
    add("--atol", metavar="X", type=tolerance, default=0.0, help="absolute tolerance")

    add = command(convert, "write a checkpoint in another format, or under other names")
    add("source", metavar="SOURCE", help=_PATH)
    add("target", metavar="TARGET", help=".safetensors, .msgpack, .npz, or no suffix for Orbax")
    formats = ", ".join(name for name in WRITABLE if name != "eqx")
    add("--format", metavar="F", help=f"in place of the target's suffix: {formats}")
    add("--rules", metavar="FILE", help="TOML rules that rename, reshape or drop tensors")
    add("--dtype", metavar="T", help="cast every float array, as to bfloat16")
    add("--dry-run", action="store_true", help="check and print the plan; write nothing")
    add("--verify", action="store_true", help="read the result back before it becomes the target")
    add("--overwrite", action="store_true", help="replace a checkpoint that is at TARGET")
    return parser


def _version() -> str:
    try:
        return f"treekit {importlib.metadata.version('treekit')}"
    except importlib.metadata.PackageNotFoundError:
        return "treekit (not installed)"


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Quiet, as Orbax logs a traceback for each error that it raises; and tidy when terminated."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. Returns 0; 1 if `diff` finds a difference; 2 after an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = vars(_parser().parse_args(argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with _as_a_command():
            status: int = options.pop("run")(**options)
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # As with `| head`. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("treekit: interrupted.", file=sys.stderr)
        return 130
    except (TreeError, ImportError, OSError) as error:
        print(f"treekit: {error}", file=sys.stderr)
    except MemoryError as error:
        print(f"treekit: out of memory. {error}", file=sys.stderr)
    except Exception:  # A bug. Python's own status, 1, would pass for "different".
        traceback.print_exc()
    return _ERROR

"""The `treekit` command: its list of commands, and their exit statuses."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from treekit._core.errors import TreeError
from treekit._core.paths import printable

# Each is a module, imported only if it is asked for, with `add_arguments` and `run`.
_COMMANDS = {
    "show": "list a checkpoint's tensors",
    "diff": "compare two checkpoints by name",
    "convert": "write a checkpoint in another format, or under other names",
    "export": "write a folder that transformers or peft loads",
    "infer": "work out the rules that turn one checkpoint into another",
}
_ERROR = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_ERROR, f"{self.prog}: {printable(message)}\n  See `{self.prog} --help`.\n")


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="treekit",
        description="Look at, compare and convert checkpoints: safetensors, Orbax, Flax msgpack, "
        "npz, Equinox, PyTorch and GGUF.",
    )
    chosen = next((word for word in words if word in _COMMANDS), None)
    version = "" if words and words[0] == chosen else _version()
    parser.add_argument("--version", action="version", version=version)
    names = "{" + ",".join(_COMMANDS) + "}"
    commands = parser.add_subparsers(title="commands", metavar=names, required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.run.__doc__
            command.set_defaults(run=module.run)
            command.add_argument("--json", action="store_true", help="print JSON")
            module.add_arguments(command)
    return parser


def _version() -> str:
    from importlib import metadata  # Slow to import.

    try:
        return f"treekit {metadata.version('treekit')}"
    except metadata.PackageNotFoundError:
        return "treekit (not installed)"


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"treekit: warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Quiet, as Orbax logs a traceback for each error that it raises; and tidy when terminated."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = _show_warning
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. Returns 0; 1 if `diff` finds a difference; 2 after an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser(sys.argv[1:] if argv is None else argv).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with _as_a_command():
            status: int = options.run(options)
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

"""What the commands share: arguments, entries as leaves and as JSON, and the progress bar."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from treekit._core.errors import tree_error
from treekit._debug.wording import show_bytes, show_count
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.model.subtrees import beside
from treekit.checkpoint.reading import locate
from treekit.checkpoint.rules.rules import Rules, as_rules

Advance = Callable[[int], None]
PATH_HELP = "a checkpoint: a file, a shard index, a model's folder, or an Orbax run, step or item"


def not_negative(kind: Callable[[str], float], what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if (number := kind(text)) >= 0:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}, 0 or more")

    return parse


def pair(form: str) -> Callable[[str], tuple[str, str]]:
    def parse(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")
        return name, value

    return parse


def unique_pairs(pairs: Sequence[tuple[str, str]], flag: str) -> dict[str, str]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise tree_error(None, f"{flag} gives {name!r} {count} times.", "Give each name once.")
    return dict(pairs)


def add_rule_arguments(parser: argparse.ArgumentParser, source: str) -> None:
    """The flags that `read_rules` and `open_with` take, for the argument called `source`."""
    add = parser.add_argument
    add("--at", metavar="NAME", help=f"use only the part of {source} under this name")
    add(
        "--with",
        dest="others",
        metavar="NAME=PATH",
        type=pair("NAME=PATH"),
        action="append",
        default=[],
        help=f"add another checkpoint to {source}, under the prefix NAME; may be repeated",
    )
    add(
        "--rules",
        metavar="FILE",
        action="append",
        default=[],
        help=f"TOML rules to apply to {source}; repeat it for further passes",
    )
    add("--inverse", action="store_true", help="apply the rules backwards")
    add("--skip-drops", action="store_true", help="with --inverse, do without dropped tensors")


def read_rules(files: Sequence[str], inverse: bool = False, skip_drops: bool = False) -> Rules:
    if (inverse and not files) or (skip_drops and not inverse):
        flag, needed = ("--inverse", "--rules FILE") if inverse else ("--skip-drops", "--inverse")
        raise tree_error(None, f"{flag} needs {needed}.", f"Add it, or remove {flag}.")
    rules = as_rules(functools.reduce(Rules.then, files, Rules()))
    return rules.inverse(skip_drops) if inverse else rules


def open_with(path: str, at: str | None, others: Sequence[tuple[str, str]]) -> Checkpoint:
    paths = unique_pairs(others, "--with")
    return beside(locate.open(path, at=at), {name: locate.open(p) for name, p in paths.items()})


class Unread:
    """An array that `describe` and `diff` read only if they need its values, and then let go."""

    def __init__(self, data: lazy.Lazy) -> None:
        self.shape, self.dtype, self._read = data.shape, data.dtype, data.read

    def __array__(self, dtype: object = None, copy: bool | None = None) -> lazy.Array:
        return self._read()


def entry_json(entry: Entry) -> dict[str, object]:
    return {"shape": list(entry.shape), "dtype": entry.type_name, "bytes": entry.nbytes}


def scalar_json(value: object) -> object:
    """Strict JSON has no NaN, infinity, complex numbers or bytes: they become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if value.bit_length() <= 1024 else hex(value)
    return value if isinstance(value, str | None) else str(value)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def total_bytes(entries: Mapping[str, Entry]) -> int:
    return sum(entry.nbytes for entry in entries.values())


def summary(entries: Mapping[str, Entry]) -> str:
    return f"{show_count(len(entries), 'tensor')}, {show_bytes(total_bytes(entries))}"


@contextlib.contextmanager
def progress(verb: str, total: int) -> Iterator[Advance]:
    """A bar of bytes on standard error, if that is a terminal."""
    if not total or sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import console, progress

    with progress.Progress(
        verb,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda count: bar.advance(task, count)

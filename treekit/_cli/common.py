"""What the commands share: arguments, and entries as leaves and as JSON."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treekit import checkpoint
from treekit._core.errors import tree_error
from treekit._core.progress import Advance
from treekit._debug.wording import show_bytes, show_count
from treekit.checkpoint.model import lazy
from treekit.checkpoint.model.entry import Checkpoint, Entry, beside
from treekit.checkpoint.reading.locate import open_source
from treekit.checkpoint.rules.rules import Rules, as_rules

PATH_HELP = "the path or URL of a file, a shard index, a model's folder, or an Orbax run or step"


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


def add_repeated(
    parser: argparse.ArgumentParser, flag: str, metavar: str, help: str, **more: Any
) -> None:
    help = f"{help}; may be repeated"
    parser.add_argument(flag, metavar=metavar, action="append", default=[], help=help, **more)


def add_source(parser: argparse.ArgumentParser, source: str) -> None:
    """A command's first checkpoint, and what it does to that, in this order."""
    add, repeated = parser.add_argument, functools.partial(add_repeated, parser)
    add("source", metavar=source, help=PATH_HELP)
    add("--dequantize", action="store_true", help=f"apply {source}'s float8 or MXFP4 scales")
    repeated("--adapter", "PATH", f"merge a LoRA that peft saved into {source}")
    add("--at", metavar="NAME", help=f"use only the part of {source} under this name")
    other = f"add another checkpoint to {source}, under the prefix NAME"
    repeated("--with", "NAME=PATH", other, dest="others", type=pair("NAME=PATH"))
    repeated("--rules", "FILE", f"a pass of TOML rules to apply to {source}")
    add("--inverse", action="store_true", help="apply the rules backwards")
    add("--skip-drops", action="store_true", help="with --inverse, do without dropped tensors")


def read_source(options: argparse.Namespace) -> Checkpoint:
    others = unique_pairs(options.others, "--with")
    model = checkpoint.open(options.source)
    model = model.dequantize() if options.dequantize else model
    for adapter in options.adapter:
        model = model.merge_adapter(adapter)
    return beside(open_source(model, options.at), {n: open_source(p) for n, p in others.items()})


def read_rules(options: argparse.Namespace) -> Rules:
    for flag, needed, is_alone in [
        ("--inverse", "--rules FILE", options.inverse and not options.rules),
        ("--skip-drops", "--inverse", options.skip_drops and not options.inverse),
    ]:
        if is_alone:
            raise tree_error(None, f"{flag} needs {needed}.", f"Add it, or remove {flag}.")
    rules = as_rules(functools.reduce(Rules.then, options.rules, Rules()))
    return rules.inverse(options.skip_drops) if options.inverse else rules


def add_writing(parser: argparse.ArgumentParser, replaced: str) -> None:
    add = parser.add_argument
    add_repeated(parser, "--skip", "PATTERN", "leave out the names that this matches")
    add("--dtype", metavar="T", help="cast every float array, as to bfloat16")
    add("--dry-run", action="store_true", help="check and print what would happen; write nothing")
    add("--verify", action="store_true", help="read the result back before it becomes the target")
    add("--overwrite", action="store_true", help=f"replace {replaced}")


def wrote(options: argparse.Namespace) -> str:
    return "Would write" if options.dry_run else "Wrote and verified" if options.verify else "Wrote"


class Unread:
    """An array that `describe` and `diff` read only if they need its values, and then let go."""

    def __init__(self, data: lazy.Lazy, advance: Advance = lambda amount: None) -> None:
        self.shape, self.dtype, self._data, self._advance = data.shape, data.dtype, data, advance

    def __array__(self, dtype: object = None, copy: bool | None = None) -> lazy.Array:
        self._advance(self._data.nbytes)
        return self._data.read()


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


def totals_json(entries: Mapping[str, Entry]) -> dict[str, object]:
    return {"count": len(entries), "bytes": total_bytes(entries)}


def summary(entries: Mapping[str, Entry]) -> str:
    return f"{show_count(len(entries), 'tensor')}, {show_bytes(total_bytes(entries))}"

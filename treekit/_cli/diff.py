"""`treekit diff`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from treekit._cli.common import PATH_HELP, Unread, not_negative, print_json, progress, total_bytes
from treekit._core.errors import raise_faults
from treekit._core.paths import printable
from treekit._debug.diff.functions import diff as diff_leaves
from treekit._debug.wording import show_count
from treekit.checkpoint import _open
from treekit.checkpoint._entry import Checkpoint, Entry, unreadable_faults
from treekit.checkpoint.rules.apply import apply_rules
from treekit.checkpoint.rules.rules import as_rules

SUMMARY = "compare two checkpoints by name"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("left", metavar="A", help=PATH_HELP)
    add("right", metavar="B", help="the checkpoint to compare it with")
    add("--rules", metavar="FILE", help="TOML rules to apply to A first")
    tolerance = not_negative(float, "a number")
    add("--rtol", metavar="X", type=tolerance, default=0.0, help="tolerance, relative to B")
    add("--atol", metavar="X", type=tolerance, default=0.0, help="absolute tolerance")


def diff(left: str, right: str, rules: str | None, rtol: float, atol: float, as_json: bool) -> int:
    """Compare two checkpoints by name. Exit 0 if they are the same, 1 if not, 2 on an error."""
    ours, theirs = _planned(left, rules), _open.open(right)
    raise_faults(unreadable_faults(theirs))
    count = len(ours)
    differences = list(_compare(ours, theirs, rtol, atol))
    if as_json:
        print_json({"same": not differences, "differences": differences})
    elif differences:
        print(printable(f"{show_count(len(differences), 'difference')}, {left} vs {right}:"))
        for difference in differences:
            print(printable(f"  {difference['name'] or '<root>'}: {difference['message']}"))
    else:
        print(f"No differences in {show_count(count, 'tensor')}.")
    return 1 if differences else 0


def _planned(path: str, rules: str | None) -> Checkpoint:
    result, _, faults, _ = apply_rules(_open.open(path), as_rules(rules))
    raise_faults(faults + unreadable_faults(result))
    return result


def _compare(left: Checkpoint, right: Checkpoint, rtol: float, atol: float) -> Iterator[Any]:
    """One pair at a time. It empties `left`, so that what a rule holds for an entry is freed."""
    unseen = dict(right.entries)
    short = {name: short for short, name in left.long_names.items()}
    with progress("Comparing", total_bytes(left)) as advance:
        for name in list(left):
            entry = left.entries.pop(name)
            # Either side may have the `value` that an NNX variable adds.
            spellings = (name, right.long_names.get(name), short.get(name))
            other = next((unseen.pop(spelt) for spelt in spellings if spelt in unseen), None)
            if other is None:
                yield _record(name, "only_left", entry, None, f"only on the left: {entry}")
            else:
                for found in diff_leaves([_leaf(entry)], [_leaf(other)], rtol, atol, "weak_type"):
                    yield _record(name, found.kind, entry, other, str(found).partition(": ")[2])
            advance(entry.nbytes)
    for name, entry in unseen.items():
        yield _record(name, "only_right", None, entry, f"only on the right: {entry}")


def _leaf(entry: Entry) -> Any:
    return Unread(entry.data) if entry.form == "array" else entry.read()


def _record(name: str, kind: str, left: Entry | None, right: Entry | None, message: str) -> Any:
    sides = {"left": left and str(left), "right": right and str(right)}
    return {"name": name, "kind": kind, **sides, "message": message}

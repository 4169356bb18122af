"""`treekit diff`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treekit._cli import common
from treekit._core.errors import raise_faults
from treekit._core.paths import Path, printable
from treekit._core.patterns import Patterns
from treekit._core.progress import progress
from treekit._debug.diff import kinds_to_ignore
from treekit._debug.diff.differences import Difference, report_lines
from treekit._debug.diff.leaves import LeafComparer
from treekit._debug.diff.values import Tolerance
from treekit._debug.wording import show_count
from treekit.checkpoint.model.entry import Checkpoint, Entry, unreadable_faults
from treekit.checkpoint.model.lazy import reading_ahead
from treekit.checkpoint.reading import locate
from treekit.checkpoint.rules.apply import apply_rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_source(parser, "A")
    add("right", metavar="B", help="the checkpoint to compare it with")
    tolerance = common.not_negative(float, "a number")
    add("--rtol", metavar="X", type=tolerance, default=0.0, help="tolerance, relative to B")
    add("--atol", metavar="X", type=tolerance, default=0.0, help="absolute tolerance")
    common.add_repeated(parser, "--skip", "PATTERN", "leave out names such as '**.rngs'")
    kinds = "only_left, only_right, type, shape, dtype or value"
    common.add_repeated(parser, "--ignore", "KIND", f"leave out one kind of difference: {kinds}")


class _EntryPair(NamedTuple):
    name: str
    left: Entry | None
    right: Entry | None


def run(options: argparse.Namespace) -> int:
    """Compare two checkpoints by name. Exit 0 if they are the same, 1 if not, 2 on an error."""
    left, right, tolerance = options.source, options.right, Tolerance(options.rtol, options.atol)
    kinds = (kind for text in options.ignore for kind in text.split(","))
    ignored, rules = [*kinds_to_ignore(kinds), "weak_type"], common.read_rules(options)
    ours, _, faults, *_ = apply_rules(common.read_source(options), rules)
    raise_faults(faults)
    theirs = locate.open_source(right)
    skipped = _drop(options.skip, ours, theirs)
    raise_faults(unreadable_faults(ours) + unreadable_faults(theirs))
    count, differences, records = len(ours), [], []
    with progress("Comparing", common.total_bytes(ours), delay=0) as advance, reading_ahead(()):
        for pair in _pairs(ours, theirs):
            for found in _compare(pair, LeafComparer(tolerance, ignored)):
                differences.append(found)
                records.append(_record(pair, found))
            if advance and pair.left:
                advance(pair.left.nbytes)
    if options.json:
        common.print_json({"same": not differences, "differences": records})
    elif differences:
        print(printable(f"{show_count(len(differences), 'difference')}, {left} vs {right}:"))
        print(*(f"  {line}" for line in report_lines(differences)), sep="\n")
    else:
        left_out = f" ({skipped:,} skipped)" if skipped else ""
        print(f"No differences in {show_count(count, 'tensor')}{left_out}.")
    return 1 if differences else 0


def _drop(skip: Sequence[str], *checkpoints: Checkpoint) -> int:
    """Take out the entries that `skip` matches, and count the first checkpoint's."""
    patterns, before = Patterns(skip), len(checkpoints[0])
    names = {name for checkpoint in checkpoints for name in checkpoint if patterns.matches(name)}
    for checkpoint in checkpoints:
        # The other side may have the name without the `value` that an NNX variable adds.
        names.update(short for short, name in checkpoint.long_names.items() if name in names)
    for checkpoint in checkpoints:
        for name in names:
            checkpoint.entries.pop(name, None)
    return before - len(checkpoints[0])


def _pairs(left: Checkpoint, right: Checkpoint) -> Iterator[_EntryPair]:
    """It empties `left` as it goes, so that what a rule holds for an entry is freed."""
    unseen = dict(right.entries)
    short = {name: short for short, name in left.long_names.items()}
    for name in list(left):
        spellings = (name, right.long_names.get(name), short.get(name))
        other = next((unseen.pop(spelt) for spelt in spellings if spelt in unseen), None)
        yield _EntryPair(name, left.entries.pop(name), other)
    yield from (_EntryPair(name, None, entry) for name, entry in unseen.items())


def _compare(pair: _EntryPair, comparer: LeafComparer) -> list[Difference]:
    """The differences, without the two sides, which would keep the tensors in memory."""
    path = (pair.name,) if pair.name else ()
    if pair.right is None:
        comparer.note(path, "only_left", None, None, f"only on the left: {pair.left}")
    elif pair.left is None:
        comparer.note(path, "only_right", None, None, f"only on the right: {pair.right}")
    else:
        comparer.compare_leaves(path, _leaf(pair.left), _leaf(pair.right))
    return [Difference(Path(path), x.kind, None, None, x._words, x.error) for x in comparer.found]


def _leaf(entry: Entry) -> object:
    return common.Unread(entry.data) if entry.form == "array" else entry.read()


def _record(pair: _EntryPair, found: Difference) -> dict[str, object]:
    return {
        "name": pair.name,
        "kind": found.kind,
        "left": pair.left and str(pair.left),
        "right": pair.right and str(pair.right),
        "message": found._words,
        "error": common.scalar_json(found.error),
    }

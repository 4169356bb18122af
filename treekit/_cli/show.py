"""`treekit show`."""

from __future__ import annotations

import argparse

import jax
import numpy as np

from treekit._cli import common
from treekit._cli.common import entry_json, scalar_json, totals_json
from treekit._core.dtypes import dtype_kind
from treekit._core.paths import printable
from treekit._core.progress import Advance, progress
from treekit._debug.describe.description import describe
from treekit._debug.describe.stats import Stats, measure, merge
from treekit.checkpoint.formats.eqx import NAMELESS
from treekit.checkpoint.model import lazy, nesting
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.reading import locate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help=common.PATH_HELP)
    whole = common.not_negative(int, "a whole number")
    add("--depth", metavar="N", type=whole, help="levels to show")
    add("--stats", action="store_true", help="read the data: range, mean, norm, NaNs, infinities")
    add("--at", metavar="NAME", help="show only the part under this name")


def run(options: argparse.Namespace) -> int:
    """List a checkpoint's tensors. Without --stats, none of them is read."""
    checkpoint = locate.open_source(options.path, options.at)
    depth, stats = options.depth, options.stats
    total = common.total_bytes(checkpoint) if stats else 0
    with progress("Reading", total, delay=0) as bar, lazy.reading_ahead(()):
        advance = bar or (lambda amount: None)
        if options.json:
            document = _document(checkpoint, depth, advance if stats else None)
        else:
            picture = describe(_tree(checkpoint, advance), depth, stats)
    if options.json:
        common.print_json(document)
        return 0
    first, *shards = checkpoint.paths
    details = [checkpoint.format]
    details += [f"{len(shards)} shards"] if len(shards) > 1 else []
    details += [NAMELESS] if checkpoint.format_state is NAMELESS else []
    print(f"{printable(str(first))} ({', '.join(details)})")
    print(picture)
    for name, entry in checkpoint.items():
        if entry.form == "unreadable":
            print(printable(f"{name}: {entry.detail}"))
    return 0


class Unreadable:
    """Its class's name is what the picture shows."""


def _tree(checkpoint: Checkpoint, advance: Advance) -> object:
    def leaf(name: str) -> object:
        entry = checkpoint[name]
        if entry.form == "array":
            return common.Unread(entry.data, advance)
        if entry.form == "key":
            return jax.ShapeDtypeStruct(entry.shape, entry.dtype)
        return Unreadable() if entry.form == "unreadable" else entry.read()

    # Dotted names nest, so that like layers fold into one row.
    is_one_leaf = checkpoint.nesting is nesting.LEAF
    containers = nesting.LEAF if is_one_leaf else nesting.nest(checkpoint, checkpoint.nesting)
    # A file may mix kinds of key, which the picture would flag as a problem for JAX.
    return nesting.fill(nesting.with_text_keys(containers, lists=True), leaf)


def _document(checkpoint: Checkpoint, depth: int | None, advance: Advance | None) -> object:
    """Each name, cut at `depth`, with its entry or with the totals of what lies beneath it."""
    groups: dict[str, dict[str, Entry]] = {}
    for name, entry in checkpoint.items():
        groups.setdefault(".".join(name.split(".")[:depth]), {})[name] = entry
    tensors = {}
    for name, group in groups.items():
        if list(group) != [name]:
            fields = totals_json(group)
        elif group[name].form in ("number", "constant"):
            fields = {**entry_json(group[name]), "value": scalar_json(group[name].read())}
        else:
            fields = entry_json(group[name])
        if advance and (stats := merge(_stats(entry, advance) for entry in group.values())):
            fields["stats"] = _stats_json(stats, group[name] if list(group) == [name] else None)
        tensors[name] = fields
    return {
        "path": str(checkpoint.paths[0]),
        "format": checkpoint.format,
        **totals_json(checkpoint),
        "metadata": checkpoint.extra,
        "tensors": tensors,
    }


def _stats_json(stats: Stats, entry: Entry | None) -> dict[str, object]:
    """Only a single `entry` has an index for its first NaN."""
    figures = {"min": stats.low, "max": stats.high, "mean": stats.mean, "norm": stats.norm}
    first_nan = None
    if entry is not None and stats.first_nan is not None:
        first_nan = list(map(int, np.unravel_index(stats.first_nan, entry.shape)))
    fields = {key: scalar_json(value) if stats.finite else None for key, value in figures.items()}
    return {**fields, "nan": stats.nans, "inf": stats.infinities, "first_nan": first_nan}


def _stats(entry: Entry, advance: Advance) -> Stats | None:
    if dtype_kind(entry.dtype) in ("key", "other"):
        return None
    return merge(measure(block)() for block in lazy.watched(entry.data, advance).blocks())

"""`treekit convert`."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treekit._cli.common import (
    PATH_HELP,
    SourceFlags,
    add_repeated,
    entry_json,
    pair,
    print_json,
    summary,
    total_bytes,
    unique_pairs,
)
from treekit._core.numbered import fold_names, natural_key
from treekit._core.paths import printable
from treekit._core.progress import progress
from treekit.checkpoint.formats import WRITABLE
from treekit.checkpoint.formats.orbax.items import merged_items
from treekit.checkpoint.model.entry import Entry
from treekit.checkpoint.rules.apply import Applied, Move
from treekit.checkpoint.rules.rule import Pass, Rule
from treekit.checkpoint.rules.rules import passes_of, value_toml
from treekit.checkpoint.writing.convert import converted, write_converted
from treekit.checkpoint.writing.write import Target, prepare

SUMMARY = "write a checkpoint in another format, or under other names"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=PATH_HELP)
    add("target", metavar="TARGET", help=".safetensors, .msgpack, .npz, .pt; no suffix for Orbax")
    formats = ", ".join(name for name in WRITABLE if name != "eqx")
    add("--format", metavar="F", help=f"in place of the target's suffix: {formats}")
    SourceFlags.add_to(parser, "SOURCE")
    add_repeated(parser, "--skip", "PATTERN", "leave out the names that this matches")
    add("--dtype", metavar="T", help="cast every float array, as to bfloat16")
    add("--max-shard-size", metavar="SIZE", help="split a safetensors file into shards, as of 5GB")
    add_repeated(parser, "--metadata", "K=V", "text to store beside the arrays", type=pair("K=V"))
    add("--dry-run", action="store_true", help="check and print what would happen; write nothing")
    add("--verify", action="store_true", help="read the result back before it becomes the target")
    add("--overwrite", action="store_true", help="replace a checkpoint that is at TARGET")


def convert(
    source: str,
    target: str,
    format: str | None,
    skip: list[str],
    dtype: str | None,
    max_shard_size: str | None,
    metadata: list[tuple[str, str]],
    dry_run: bool,
    verify: bool,
    overwrite: bool,
    as_json: bool,
    **source_flags: Any,
) -> int:
    """Stream a checkpoint into another format. The target is written whole, or not at all."""
    flags = SourceFlags(**source_flags)
    notes = unique_pairs(metadata, "--metadata")
    destination = Target.of(target, format, overwrite, None, max_shard_size, notes)
    rules, before = flags.read_rules(), flags.open(source)
    applied = converted(before, destination.format, rules, dtype, skip)
    after = applied.result
    if dry_run:
        prepare(after, destination)
    else:
        with progress("Converting", total_bytes(after) * (1 + verify), delay=0) as advance:
            write_converted(after, destination, verify, advance)
    if note := merged_items(before, destination.format):
        print(printable(note), file=sys.stderr)
    passes = _passes(before, applied)
    if as_json:
        steps = [
            {
                **({"pass": number} if len(passes) > 1 else {}),
                "rule": move.rule,
                "sources": {name: entry_json(entry) for name, entry in move.sources.items()},
                "targets": {name: entry_json(entry) for name, entry in move.targets.items()},
            }
            for number, moves in enumerate(passes, 1)
            for move in moves
        ]
        print_json(
            {
                "source": before.origin,
                "target": str(destination.path),
                "format": destination.format,
                "written": not dry_run,
                "verified": verify and not dry_run,
                "count": len(after),
                "bytes": total_bytes(after),
                "plan": steps,
            }
        )
        return 0
    for number, moves in enumerate(passes if dry_run else (), 1):
        if len(passes) > 1:
            print(f"Pass {number}:")
        for text in _described(moves, passes_of(rules)[number - 1 : number]):
            print(text)
    dropped = sum(len(move.sources) for moves in passes for move in moves if not move.targets)
    line = (
        f"{'Would write' if dry_run else 'Wrote and verified' if verify else 'Wrote'} "
        f"{destination.path} ({destination.format}): {summary(after)}, from {before.origin}."
    )
    print(printable(line + (f" {dropped} dropped." if dropped else "")))
    return 0


def _passes(source: Mapping[str, Entry], applied: Applied) -> list[list[Move]]:
    """Each pass's moves. The last has the tensors as they are written, after --dtype."""
    unchanged = [Move({name: e}, {name: e}, None) for name, e in source.items()]
    *earlier, last = applied.moves or [unchanged]
    written = applied.result.entries
    return [*earlier, [m._replace(targets={n: written[n] for n in m.targets}) for m in last]]


def _described(moves: list[Move], each: Sequence[Pass]) -> Iterator[str]:
    """Moves that differ only in their numbers, as each layer's do, are shown as one."""
    kinds: dict[object, list[Move]] = {}
    for move in moves:
        sides = (move.sources, move.targets)
        outline = [
            frozenset((re.sub("[0-9]+", "0", n), str(e)) for n, e in s.items()) for s in sides
        ]
        kinds.setdefault((move.rule, *outline), []).append(move)
    for alike in kinds.values():
        number = alike[0].rule
        sources = _listed({name: e for move in alike for name, e in move.sources.items()})
        targets = _listed({name: e for move in alike for name, e in move.targets.items()})
        targets = targets or ["dropped" if number else "skipped"]
        cause = f"  (rule {number}{_arithmetic(each[0].rules[number - 1])})" if number else ""
        if len(sources) == len(targets) == 1:
            yield f"{sources[0]} -> {targets[0]}{cause}"
        else:
            yield "\n  -> ".join(["\n".join(sources) + cause, *targets])


def _arithmetic(rule: Rule) -> str:
    """What a rule does that the names and shapes don't show."""
    keys = {key: getattr(rule, key) for key in ("compute", "take", "pad", "fill")}
    return printable("".join(f", {k} = {value_toml(v)}" for k, v in keys.items() if v is not None))


def _listed(entries: Mapping[str, Entry]) -> list[str]:
    """A line for each run of like tensors."""
    by_type: dict[str, list[str]] = {}
    for name, entry in entries.items():
        by_type.setdefault(str(entry), []).append(name)
    lines = []
    for kind, names in by_type.items():
        for label, indices in fold_names(names):
            run = sorted((names[index] for index in indices), key=natural_key)
            if label.count("…") == 1 and "," not in label:  # It has no gaps: its ends say it all.
                label = f"{run[0]} … {run[-1]}"
            lines.append(
                printable(f"{label} {len(run)} × {kind}" if run[1:] else f"{label} {kind}")
            )
    return lines

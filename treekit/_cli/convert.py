"""`treekit convert`."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from treekit._cli import common
from treekit._core.numbered import fold_names, natural_key
from treekit._core.paths import printable
from treekit._core.progress import progress
from treekit.checkpoint.formats import WRITABLE
from treekit.checkpoint.formats.orbax.items import merged_items
from treekit.checkpoint.model.entry import Checkpoint, Entry
from treekit.checkpoint.rules.apply import Applied, Move
from treekit.checkpoint.rules.groups import Applier
from treekit.checkpoint.rules.rule import Rule
from treekit.checkpoint.rules.rules import value_toml
from treekit.checkpoint.writing.convert import converted
from treekit.checkpoint.writing.write import Target, prepare, write


class _PlanRow(NamedTuple):
    sources: dict[str, Entry]
    targets: dict[str, Entry]
    applier: Applier | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_source(parser, "SOURCE")
    add("target", metavar="TARGET", help=".safetensors, .msgpack, .npz, .pt; no suffix for Orbax")
    formats = ", ".join(name for name in WRITABLE if name != "eqx")
    add("--format", metavar="F", help=f"in place of the target's suffix: {formats}")
    add("--max-shard-size", metavar="SIZE", help="split a safetensors file into shards, as of 5GB")
    note = "text to store beside the arrays"
    common.add_repeated(parser, "--metadata", "K=V", note, type=common.pair("K=V"))
    common.add_writing(parser, "a checkpoint that is at TARGET")


def run(options: argparse.Namespace) -> int:
    """Stream a checkpoint into another format. The target is written whole, or not at all."""
    dry_run, verify, limit = options.dry_run, options.verify, options.max_shard_size
    notes = common.unique_pairs(options.metadata, "--metadata")
    target = Target.of(options.target, options.format, options.overwrite, None, limit, notes)
    rules, before = common.read_rules(options), common.read_source(options)
    applied = converted(before, target.format, rules, options.dtype, options.skip)
    after = applied.result
    if dry_run:
        prepare(after, target)
    else:
        with progress("Converting", common.total_bytes(after) * (1 + verify), delay=0) as advance:
            write(after, target, verify, advance=advance)
    if note := merged_items(before, target.format):
        print(printable(note), file=sys.stderr)
    passes = _passes(before, applied) if options.json or dry_run else []
    if options.json:
        plan = [
            {
                **({"pass": number} if len(passes) > 1 else {}),
                "rule": step.applier and step.applier.number,
                "sources": {name: common.entry_json(e) for name, e in step.sources.items()},
                "targets": {name: common.entry_json(e) for name, e in step.targets.items()},
            }
            for number, steps in enumerate(passes, 1)
            for step in steps
        ]
        places = {"source": before.origin, "target": str(target.path), "format": target.format}
        done = {"written": not dry_run, "verified": verify and not dry_run}
        common.print_json({**places, **done, **common.totals_json(after), "plan": plan})
        return 0
    for number, steps in enumerate(passes, 1):
        if len(passes) > 1:
            print(f"Pass {number}:")
        for text in _described(steps):
            print(text)
    dropped = sum(len(x.sources) for moves in applied.moves for x in moves if not x.targets)
    line = f"{common.wrote(options)} {target.path} ({target.format}): {common.summary(after)}, "
    print(printable(f"{line}from {before.origin}." + f" {dropped} dropped." * bool(dropped)))
    return 0


def _passes(source: Checkpoint, applied: Applied) -> list[list[_PlanRow]]:
    """Each pass's moves. The last has the tensors as they are written, after --dtype."""
    stages = [*([before for before, _ in applied.passes] or [source]), applied.result]
    unchanged = [Move((name,), (name,), None) for name in source]
    return [
        [
            _PlanRow({n: before[n] for n in old}, {n: after[n] for n in new}, k)
            for old, new, k in moves
        ]
        for moves, before, after in zip(applied.moves or [unchanged], stages, stages[1:])
    ]


def _described(moves: list[_PlanRow]) -> Iterator[str]:
    """Moves that differ only in their numbers, as each layer's do, are shown as one."""
    kinds: dict[object, list[_PlanRow]] = {}
    for move in moves:
        sides = (move.sources, move.targets)
        outline = [
            frozenset((re.sub("[0-9]+", "0", n), str(e)) for n, e in s.items()) for s in sides
        ]
        kinds.setdefault((move.applier, *outline), []).append(move)
    for alike in kinds.values():
        applier = alike[0].applier
        sources = _listed({name: e for move in alike for name, e in move.sources.items()})
        targets = _listed({name: e for move in alike for name, e in move.targets.items()})
        targets = targets or ["dropped" if applier else "skipped"]
        cause = f"  (rule {applier.number}{_arithmetic(applier.rule)})" if applier else ""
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

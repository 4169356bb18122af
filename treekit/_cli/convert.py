"""`treekit convert`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from treekit._cli.common import PATH_HELP, entry_json, print_json, progress, summary, total_bytes
from treekit._core.paths import printable
from treekit.checkpoint._convert import Conversion
from treekit.checkpoint._entry import Entry
from treekit.checkpoint.formats import WRITABLE

SUMMARY = "write a checkpoint in another format, or under other names"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=PATH_HELP)
    add("target", metavar="TARGET", help=".safetensors, .msgpack, .npz, or no suffix for Orbax")
    formats = ", ".join(name for name in WRITABLE if name != "eqx")
    add("--format", metavar="F", help=f"in place of the target's suffix: {formats}")
    add("--rules", metavar="FILE", help="TOML rules that rename, reshape or drop tensors")
    add("--dtype", metavar="T", help="cast every float array, as to bfloat16")
    add("--dry-run", action="store_true", help="check and print the plan; write nothing")
    add("--verify", action="store_true", help="read the result back before it becomes the target")
    add("--overwrite", action="store_true", help="replace a checkpoint that is at TARGET")


def convert(
    source: str,
    target: str,
    format: str | None,
    rules: str | None,
    dtype: str | None,
    dry_run: bool,
    verify: bool,
    overwrite: bool,
    as_json: bool,
) -> int:
    """Stream a checkpoint into another format. The target is written whole, or not at all."""
    conversion = Conversion(source, target, rules, dtype, format, overwrite)
    before, after = conversion.source, conversion.result
    if dry_run:
        conversion.check()
    else:
        with progress("Converting", total_bytes(after) * (1 + verify)) as advance:
            conversion.run(verify, advance)
    if as_json:
        steps = [
            {
                "rule": move.rule,
                "sources": {name: entry_json(before[name]) for name in move.sources},
                "targets": {name: entry_json(after[name]) for name in move.targets},
            }
            for move in conversion.moves
        ]
        print_json(
            {
                "source": str(before.paths[0]),
                "target": str(conversion.target),
                "format": conversion.format,
                "written": not dry_run,
                "verified": verify and not dry_run,
                "count": len(after),
                "bytes": total_bytes(after),
                "plan": steps,
            }
        )
        return 0
    for move in conversion.moves if dry_run else ():
        sources = _listed(move.sources, before)
        targets = _listed(move.targets, after) or ["dropped"]
        cause = f"  (rule {move.rule})" if move.rule else ""
        if len(sources) == len(targets) == 1:
            print(f"{sources[0]} -> {targets[0]}{cause}")
        else:
            print("\n".join(sources) + cause, *targets, sep="\n  -> ")
    dropped = sum(len(move.sources) for move in conversion.moves if not move.targets)
    line = (
        f"{'Would write' if dry_run else 'Wrote and verified' if verify else 'Wrote'} "
        f"{conversion.target} ({conversion.format}): {summary(after)}, from {before.paths[0]}."
    )
    print(printable(line + (f" {dropped} dropped." if dropped else "")))
    return 0


def _listed(names: list[str], entries: Mapping[str, Entry]) -> list[str]:
    """A line for each name, or one for a long run of like tensors."""
    if len(names) > 4 and len({str(entries[name]) for name in names}) == 1:
        return [printable(f"{names[0]} … {names[-1]} {len(names)} × {entries[names[0]]}")]
    return [printable(f"{name} {entries[name]}") for name in names]

"""`treekit convert`."""

from __future__ import annotations

from collections.abc import Mapping

from treekit._cli.common import entry_json, print_json, progress, summary, total_bytes
from treekit._core.paths import printable
from treekit.checkpoint._convert import Conversion
from treekit.checkpoint._entry import Entry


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

"""`treekit export`."""

from __future__ import annotations

import argparse
from typing import Any

from treekit._cli.common import (
    PATH_HELP,
    SourceFlags,
    add_repeated,
    print_json,
    summary,
    total_bytes,
)
from treekit._core.paths import printable
from treekit.checkpoint.pretrained.export import SHARD_SIZE, plan_export
from treekit.checkpoint.reading.locate import open_source
from treekit.checkpoint.storage.url import location
from treekit.checkpoint.writing.convert import write_converted
from treekit.checkpoint.writing.write import prepare

SUMMARY = "write a folder that transformers or peft loads"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=PATH_HELP)
    add("target", metavar="FOLDER", help="the folder to write, or its URL")
    add("--base", metavar="PATH", required=True, help="the original model's folder or URL")
    SourceFlags.add_to(parser, "SOURCE")
    add("--lora-alpha", metavar="X", type=float, help="SOURCE is a LoRA, scaled by X / rank")
    add_repeated(parser, "--skip", "PATTERN", "leave out the names that this matches")
    add_repeated(parser, "--keep", "PATTERN", "take the names that this matches from the base")
    add("--dtype", metavar="T", help="cast every float array, as to bfloat16")
    add("--max-shard-size", metavar="SIZE", default=SHARD_SIZE, help=f"{SHARD_SIZE} by default")
    add("--dry-run", action="store_true", help="check and print what would happen; write nothing")
    add("--verify", action="store_true", help="read the result back before it becomes the target")
    add("--overwrite", action="store_true", help="replace a model or an adapter in FOLDER")


def export(
    source: str,
    target: str,
    base: str,
    lora_alpha: float | None,
    skip: list[str],
    keep: list[str],
    dtype: str | None,
    max_shard_size: str,
    dry_run: bool,
    verify: bool,
    overwrite: bool,
    as_json: bool,
    **source_flags: Any,
) -> int:
    """Write a model with its base's config and tokenizer, or a LoRA as an adapter for peft."""
    flags, folder = SourceFlags(**source_flags), location(target)
    weights, destination, files = plan_export(
        flags.open(source),
        folder,
        open_source(base),
        flags.read_rules(),
        lora_alpha=lora_alpha,
        dtype=dtype,
        keep=keep,
        skip=skip,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    if dry_run:
        prepare(weights, destination, beside=files)
    else:
        write_converted(weights, destination, verify, beside=files)
    if as_json:
        counts = {"count": len(weights), "bytes": total_bytes(weights), "files": sorted(files)}
        print_json({"target": str(folder), "written": not dry_run, **counts})
    else:
        verb = "Would write" if dry_run else "Wrote and verified" if verify else "Wrote"
        print(printable(f"{verb} {folder}: {summary(weights)}, with {', '.join(sorted(files))}."))
    return 0

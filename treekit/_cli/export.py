"""`treekit export`."""

from __future__ import annotations

import argparse

from treekit._cli import common
from treekit._core.paths import printable
from treekit.checkpoint.pretrained.export import SHARD_SIZE, plan_export
from treekit.checkpoint.reading.locate import open_source
from treekit.checkpoint.storage.url import location
from treekit.checkpoint.writing.write import prepare, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_source(parser, "SOURCE")
    add("target", metavar="FOLDER", help="the folder to write, or its URL")
    add("--base", metavar="PATH", required=True, help="the original model's folder or URL")
    add("--lora-alpha", metavar="X", type=float, help="SOURCE is a LoRA, scaled by X / rank")
    common.add_repeated(parser, "--keep", "PATTERN", "take the names that match from the base")
    add("--max-shard-size", metavar="SIZE", default=SHARD_SIZE, help=f"{SHARD_SIZE} by default")
    common.add_writing(parser, "a model or an adapter in FOLDER")


def run(options: argparse.Namespace) -> int:
    """Write a model with its base's config and tokenizer, or a LoRA as an adapter for peft."""
    folder, source = location(options.target), common.read_source(options)
    passed_on = ("lora_alpha", "dtype", "keep", "skip", "overwrite", "max_shard_size")
    weights, destination, files = plan_export(
        source,
        folder,
        open_source(options.base),
        common.read_rules(options),
        **{name: getattr(options, name) for name in passed_on},
    )
    if options.dry_run:
        prepare(weights, destination, beside=files)
    else:
        write(weights, destination, options.verify, beside=files)
    if options.json:
        counts = {**common.totals_json(weights), "files": sorted(files)}
        common.print_json({"target": str(folder), "written": not options.dry_run, **counts})
    else:
        contents = f"{common.summary(weights)}, with {', '.join(sorted(files))}"
        print(printable(f"{common.wrote(options)} {folder}: {contents}."))
    return 0

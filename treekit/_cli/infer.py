"""`treekit infer`."""

from __future__ import annotations

import argparse
import dataclasses

from treekit._cli.common import PATH_HELP, print_json
from treekit.checkpoint.inference.infer import infer as infer_port

SUMMARY = "work out the rules that turn one checkpoint into another"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=PATH_HELP)
    parser.add_argument("target", metavar="TARGET", help="a checkpoint of the model to port it to")


def infer(source: str, target: str, as_json: bool) -> int:
    """Print a rule file. The status is 0 if it is sure, and 1 if there are doubts or gaps."""
    port = infer_port(source, target)
    if as_json:
        doubts = [dataclasses.asdict(doubt) for doubt in port.doubts]
        rules = port.rules.to_toml()
        print_json(
            {"rules": rules, "doubts": doubts, "missing": port.missing, "unused": port.unused}
        )
    else:
        print(port)
    return int(bool(port.doubts or port.missing))

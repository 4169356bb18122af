"""`treekit infer`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from treekit._cli.common import PATH_HELP, SourceFlags, print_json
from treekit.checkpoint.inference.infer import infer as infer_port

SUMMARY = "work out the rules that turn one checkpoint into another"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=PATH_HELP)
    parser.add_argument("target", metavar="TARGET", help="a checkpoint of the model to port it to")
    SourceFlags.add_to(parser, "SOURCE")
    answer = "an option for each doubt, as in 0,1; 1+3 takes two options of one doubt"
    parser.add_argument("--answer", metavar="N,N", type=_answers, help=answer)


def _answers(text: str) -> list[list[int]]:
    try:
        doubts = text.strip("[] ,").replace(",", " ").split()
        return [[int(option) for option in each.split("+")] for each in doubts]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of options, as 0,1") from None


def infer(
    source: str, target: str, answer: list[list[int]] | None, as_json: bool, **source_flags: Any
) -> int:
    """Print a rule file. The status is 0 if it is sure, and 1 if there are doubts or gaps."""
    flags = SourceFlags(**source_flags)
    port = infer_port(flags.open(source), target, rules=flags.read_rules())
    port = port if answer is None else port.answer(answer)
    if as_json:
        doubts = [dataclasses.asdict(doubt) for doubt in port.doubts]
        text = port.rules.to_toml()
        print_json(
            {"rules": text, "doubts": doubts, "missing": port.missing, "unused": port.unused}
        )
    else:
        print(port)
    return int(bool(port.doubts or port.missing))

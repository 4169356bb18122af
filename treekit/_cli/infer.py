"""`treekit infer`."""

from __future__ import annotations

import argparse
import dataclasses

from treekit._cli import common
from treekit.checkpoint.inference.infer import infer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "SOURCE")
    parser.add_argument("target", metavar="TARGET", help="a checkpoint of the model to port it to")
    answer = "an option for each doubt, as in 0,1; 1+3 takes two options of one doubt"
    parser.add_argument("--answer", metavar="N,N", type=_answers, help=answer)


def _answers(text: str) -> list[list[int]]:
    try:
        doubts = text.strip("[] ,").replace(",", " ").split()
        return [[int(option) for option in each.split("+")] for each in doubts]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of options, as 0,1") from None


def run(options: argparse.Namespace) -> int:
    """Print a rule file. The status is 0 if it is sure, and 1 if there are doubts or gaps."""
    port = infer(common.read_source(options), options.target, rules=common.read_rules(options))
    port = port if options.answer is None else port.answer(options.answer)
    if options.json:
        doubts = [dataclasses.asdict(doubt) for doubt in port.doubts]
        gaps = {"missing": port.missing, "unused": port.unused}
        common.print_json({"rules": port.rules.to_toml(), "doubts": doubts, **gaps})
    else:
        print(port)
    return int(bool(port.doubts or port.missing))

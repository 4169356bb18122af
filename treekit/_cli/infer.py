"""`treekit infer`."""

from __future__ import annotations

import argparse
import dataclasses

from treekit._cli.common import PATH_HELP, print_json, read_rules
from treekit.checkpoint.inference.infer import infer as infer_port

SUMMARY = "work out the rules that turn one checkpoint into another"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=PATH_HELP)
    parser.add_argument("target", metavar="TARGET", help="a checkpoint of the model to port it to")
    known = "TOML rules that stand, so that only the rest is inferred; may be repeated"
    parser.add_argument("--rules", metavar="FILE", action="append", default=[], help=known)
    answer = "an option for each doubt, as in 0,1; 1+3 takes two options of one doubt"
    parser.add_argument("--answer", metavar="N,N", type=_answers, help=answer)


def _answers(text: str) -> list[list[int]]:
    try:
        doubts = text.strip("[] ,").replace(",", " ").split()
        return [[int(option) for option in each.split("+")] for each in doubts]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of options, as 0,1") from None


def infer(
    source: str, target: str, rules: list[str], answer: list[list[int]] | None, as_json: bool
) -> int:
    """Print a rule file. The status is 0 if it is sure, and 1 if there are doubts or gaps."""
    port = infer_port(source, target, rules=read_rules(rules))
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

"""A list of rules: reading it from TOML, and turning it round."""

from __future__ import annotations

import graphlib
import itertools
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.rules.rule import (
    KEYS,
    Rule,
    known_axes,
    rule_faults,
    settings,
    sides,
    templates,
)
from treekit.checkpoint.storage.files import StrPath, disk_error, file_error
from treekit.checkpoint.storage.locations import local_path

_MAX_FILE_BYTES = 10_000_000


class Rules(Sequence[Rule]):
    """Rules in order. The first that matches a name wins; a name that none matches is unchanged.

    >>> rules = tk.checkpoint.Rules([tk.checkpoint.Rule("h.{n}.w", "layers.w", stack="n")])
    >>> rules.inverse()
    Rules([Rule(source='layers.w', target='h.{n}.w', unstack='n')])
    """

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules = tuple(rules)
        for rule in self._rules:
            if not isinstance(rule, Rule):
                raise _not_rules(rule)

    @classmethod
    def from_file(cls, path: StrPath) -> Rules:
        """The `[[rule]]` tables of a TOML file."""
        file = local_path(path)
        document = _read_toml(file)
        tables = document.pop("rule", [])
        start = "Start each rule with a line [[rule]]."
        faults = [Fault(None, f"{file}: unknown key {key!r}.", start) for key in document]
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise file_error(file, "rule is not a list of tables.", start)
        if not tables and not faults:
            raise file_error(file, "it has no rules.", start)
        for number, table in enumerate(tables, 1):
            where = f"{file}: {label(number, table.get('source'))}"
            unknown = [key for key in table if key not in KEYS]
            for key in unknown:
                cause = f"{where}: unknown key {key!r}.{nearest(key, KEYS)}"
                faults.append(Fault(None, cause, f"A rule's keys are {', '.join(KEYS)}."))
            if table.get("target") == "":
                faults.append(Fault(None, f"{where}: its target is empty.", "Fill it in, or drop."))
            faults += [] if unknown else rule_faults(table, where)
        raise_faults(faults)
        return cls(Rule(**table) for table in tables)

    def inverse(self, skip_drops: bool = False) -> Rules:
        """The rules that undo these. `skip_drops` accepts that dropped tensors don't come back."""
        kept = {n: rule for n, rule in enumerate(self, 1) if not (rule.drop and skip_drops)}
        faults = [
            Fault(None, f"{label(number, rule.source)} can't be undone: {cause}.", remedy)
            for number, rule in kept.items()
            for cause, remedy in _obstacles(rule)
        ]
        kept = {number: rule for number, rule in kept.items() if not rule.drop}
        order = _narrowest_first(kept, faults)
        raise_faults(faults)
        return Rules(_undo(kept[number]) for number in order)

    @overload
    def __getitem__(self, index: int) -> Rule: ...
    @overload
    def __getitem__(self, index: slice) -> Rules: ...
    def __getitem__(self, index: int | slice) -> Rule | Rules:
        return Rules(self._rules[index]) if isinstance(index, slice) else self._rules[index]

    def __len__(self) -> int:
        return len(self._rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self._rules == other._rules

    def __hash__(self) -> int:
        return hash(self._rules)

    def __repr__(self) -> str:
        return f"Rules({list(self._rules)!r})"


RulesLike = Rules | Rule | Iterable[Rule] | StrPath | None


def as_rules(rules: RulesLike) -> Rules:
    if isinstance(rules, str | os.PathLike):
        return Rules.from_file(rules)
    if rules is None or isinstance(rules, Rule):
        return Rules([rules] if rules else [])
    if not isinstance(rules, Iterable):
        raise _not_rules(rules)
    return Rules(rules)


def _not_rules(value: object) -> Exception:
    remedy = "Pass a list of tk.checkpoint.Rule, a Rules or the path of a TOML file."
    return tree_error(None, f"{show_value(value)} is not a Rule.", remedy)


def label(number: int, source: Any) -> str:
    return f"rule {number}" + ("" if source is None else f" ({show_value(source, 200)})")


def _read_toml(path: StrPath) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise file_error(path, "it is past the limit of 10 MB for rules.", "Check the path.")
        return tomllib.loads(text)
    except OSError as error:
        raise disk_error(path, error, "Check the path of the rule file.") from error
    except UnicodeDecodeError:
        raise file_error(path, "it is not UTF-8 text.", "Save the rules as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise file_error(path, f"it is not valid TOML: {error}.", "Correct that line.") from None


def _obstacles(rule: Rule) -> Iterator[tuple[str, str]]:
    if rule.drop:
        yield "it drops tensors", "Do without them: inverse(skip_drops=True)."
        return
    if rule.dtype is not None:
        yield f"it casts to {rule.dtype}", "Cast apart from the rules, with convert's dtype."
    for factors in sides(rule.rearrange or "->")[1]:
        unknown = [name for name in factors if name not in known_axes(rule)]
        if len(unknown) > 1 or ("..." in factors and factors != ["..."]):
            remedy = "Give the lengths of all but one of them in axes."
            yield f"it merges the axes ({' '.join(factors)}) with no sizes", remedy
    if re.search(r"\(\s*\.\.\.\s*\)", rule.rearrange or ""):
        yield "it merges the axes (...) with no sizes", "Name them, and give their lengths in axes."
    sources, targets = templates(settings(rule))
    gathered = {rule.stack, *(rule.concat or ())}
    for target in targets:
        lost = sorted(sources[0].variables.keys() - gathered - target.variables.keys())
        if lost:
            cause = f"its target {target.text!r} is ambiguous, since it forgets {{{lost[0]}}}"
            yield cause, "Keep that placeholder in the target, or spell it out in the source."
        elif target.runs_together:
            cause = f"its target {target.text!r} is ambiguous, since placeholders run together"
            yield cause, "Put some text between them."


def _narrowest_first(rules: dict[int, Rule], faults: list[Fault]) -> list[int]:
    """The order for the inverses, in which a catch-all target comes after those it covers."""
    targets = [(n, target) for n, rule in rules.items() for target in templates(settings(rule))[1]]
    before: dict[int, list[int]] = {number: [] for number in rules}
    for (first, one), (second, other) in itertools.combinations(targets, 2):
        if first == second:
            continue
        is_wider, is_narrower = one.covers(other), other.covers(one)
        if is_wider != is_narrower:
            before[first if is_wider else second].append(second if is_wider else first)
        elif is_wider or (one.variables and other.variables and one.overlaps(other)):
            cause = (
                f"rules {first} and {second} can't be undone: a name that fits both targets, "
                f"{one.text!r} and {other.text!r}, is ambiguous."
            )
            faults.append(Fault(None, cause, "Spell out enough of the targets to tell them apart."))
    if not any(before.values()):
        return list(rules)
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        cause = f"rules {sorted(set(error.args[1]))} can't be undone: their targets are ambiguous."
        faults.append(Fault(None, cause, "Spell out enough of the targets to tell them apart."))
        return []


def _undo(rule: Rule) -> Rule:
    first_source = rule.source if isinstance(rule.source, str) else rule.source[0]
    backwards = " -> ".join(side.strip() for side in (rule.rearrange or "").split("->")[::-1])
    return Rule(
        first_source if rule.target is None else rule.target,
        None if rule.target is None and isinstance(rule.source, str) else rule.source,
        unstack=rule.stack,
        concat=rule.split,
        rearrange=backwards or None,
        axes=rule.axes,
        split=rule.concat,
        stack=rule.unstack,
    )

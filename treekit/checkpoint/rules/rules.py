"""`Rules`: a list of rules in one pass or several, and the TOML file that holds it."""

from __future__ import annotations

import copy
import itertools
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

from treekit._core.errors import Fault, TreeError, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.model.metadata import is_text
from treekit.checkpoint.rules.inverse import undo_pass
from treekit.checkpoint.rules.rule import (
    KEYS,
    Pass,
    Rule,
    Settings,
    label,
    pass_prefix,
    rule_problems,
    settings,
)
from treekit.checkpoint.storage.limits import StrPath, disk_error, file_error
from treekit.checkpoint.storage.url import local_path

_MAX_FILE_BYTES = 10_000_000
_DOUBT_KEY = re.compile("doubt_[0-9]+")
_CONTROLS = re.compile("[\x7f-\x9f]")
_to_json = json.JSONEncoder(ensure_ascii=False).encode
RulesLike: TypeAlias = "Rules | Rule | Iterable[Rule] | StrPath | None"


class Rules(Sequence[Rule]):
    """Rules in order. The first that matches a name wins.

    >>> rules = tk.checkpoint.Rules([tk.checkpoint.Rule("h.{n}.w", "layers.w", stack="n")])
    >>> rules.inverse()
    Rules([Rule(source='layers.w', target='h.{n}.w', unstack='n')])

    A name that no rule matches stays as it is. With `strict=True` it is an error.

    A plain list of them, such as `[*rules, extra]`, is one pass and is not strict. Add to them
    with `then` to keep their passes.

    Rules that `infer` has doubts about can be printed, chained and inverted, but not applied.
    """

    __module__ = "treekit.checkpoint"

    def __init__(self, rules: Iterable[Rule] = (), strict: bool = False) -> None:
        if not isinstance(rules, Iterable) or isinstance(rules, str):
            raise _not_rules(rules)
        passes = rules._passes if isinstance(rules, Rules) else [Pass(tuple(rules))]
        for rule in itertools.chain.from_iterable(each.rules for each in passes):
            if not isinstance(rule, Rule):
                raise _not_rules(rule)
        doubts = rules._doubts if isinstance(rules, Rules) else ()
        self._set([Pass(each.rules, each.strict or bool(strict)) for each in passes], doubts)

    def _set(self, passes: Iterable[Pass], doubts: Iterable[str] = ()) -> Rules:
        self._passes = tuple(each for each in passes if each.rules or each.strict) or (Pass(()),)
        self._rules = tuple(rule for each in self._passes for rule in each.rules)
        carried = (doubt for rule in self._rules for doubt in vars(rule).get("_doubts", ()))
        self._doubts = tuple(dict.fromkeys([*doubts, *carried]))
        return self

    @classmethod
    def from_file(cls, path: StrPath) -> Rules:
        """Read a TOML file of `[[rule]]` tables, or of `[[pass]]` tables that hold them."""
        passes, doubts = _read_file(path)
        return in_doubt(cls()._set(passes), doubts)

    def to_toml(self) -> str:
        """The text of a file that `from_file` reads back as these rules.

        >>> rule = tk.checkpoint.Rule("fc.weight", "dense.kernel", rearrange="o i -> i o")
        >>> print(tk.checkpoint.Rules([rule]).to_toml())
        [[rule]]
        source = "fc.weight"
        target = "dense.kernel"
        rearrange = "o i -> i o"

        A rule whose `compute` is a Python function can't be written, and is an error.
        """
        doubts = "".join(map(doubt_toml, itertools.count(1), self._doubts))
        return doubts + "\n" * bool(doubts) + passes_toml(self._passes)

    def then(self, rules: RulesLike) -> Rules:
        """These rules, followed by a second pass of `rules` over their result.

        >>> first = tk.checkpoint.Rules([tk.checkpoint.Rule("model.{**p}", "{**p}")])
        >>> both = first.then(tk.checkpoint.Rule("h.{n}", "h", stack="n"))
        >>> tk.checkpoint.load({"model.h.0": 1.5, "model.h.1": 2.5}, rules=both)
        {'h': array([1.5, 2.5])}
        """
        later = _as_rules(rules)
        return Rules()._set(self._passes + later._passes, self._doubts + later._doubts)

    def inverse(self, skip_drops: bool = False) -> Rules:
        """The rules that undo these, bit for bit, or an error that says why there are none.

        `skip_drops` accepts that dropped tensors don't come back.
        """
        faults: list[Fault] = []
        undone = [
            undo_pass(each, pass_prefix(number, len(self._passes)), skip_drops, faults)
            for number, each in enumerate(self._passes, 1)
        ]
        raise_faults(faults)
        return in_doubt(Rules()._set(reversed(undone)), self._doubts)

    @overload
    def __getitem__(self, index: int) -> Rule: ...
    @overload
    def __getitem__(self, index: slice) -> Rules: ...
    def __getitem__(self, index: int | slice) -> Rule | Rules:
        if not isinstance(index, slice):
            return self._rules[index]
        owners = [number for number, each in enumerate(self._passes) for _ in each.rules]
        picked: dict[int, list[Rule]] = {}
        for number, rule in zip(owners[index], self._rules[index]):
            picked.setdefault(number, []).append(rule)
        passes = [Pass(tuple(rules), self._passes[n].strict) for n, rules in picked.items()]
        return Rules()._set(passes, self._doubts)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._passes)

    def __repr__(self) -> str:
        first, *later = (
            f"Rules({list(rules)!r}{', strict=True' * strict})" for rules, strict in self._passes
        )
        text = first + "".join(f".then({text})" for text in later)
        return f"<{text}, open doubts: {len(self._doubts)}>" if self._doubts else text

    def __getstate__(self) -> dict[str, object]:
        return {"passes": [tuple(each) for each in self._passes], "doubts": self._doubts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1 had no passes, and pickled its rules alone.
        passes = state.get("passes") or [(state["_rules"],)]
        self._set([Pass(*each) for each in passes], state.get("doubts", ()))


def passes_of(rules: Rules) -> tuple[Pass, ...]:
    return rules._passes


def in_doubt(rules: Rules, doubts: Sequence[str]) -> Rules:
    """With just these doubts. Each rule carries them, so they stay open in `[*rules, extra]`."""

    def marked(rule: Rule) -> Rule:
        vars(rule := copy.copy(rule))["_doubts"] = tuple(doubts)
        return rule

    passes = (each._replace(rules=tuple(map(marked, each.rules))) for each in rules._passes)
    return Rules()._set(passes, doubts) if doubts or rules._doubts else rules


def as_rules(rules: RulesLike) -> Rules:
    """Rules that are about to be applied, which they can't be while they are a guess."""
    found = _as_rules(rules)
    remedy = (
        "Answer it: port.answer([0, ...]).rules takes an option for each of port.doubts, as does "
        "treekit infer --answer 0,...; or let infer's score= find them. To take a rule file as it "
        "is, delete its lines that start with doubt_."
    )
    raise_faults([Fault(None, f"the rules have an open doubt. {x}", remedy) for x in found._doubts])
    return found


def _as_rules(rules: RulesLike) -> Rules:
    if isinstance(rules, str | os.PathLike):
        return Rules.from_file(rules)
    if rules is None or isinstance(rules, Rule):
        return Rules([rules] if rules else [])
    return Rules(rules)


def _not_rules(value: object) -> TreeError:
    remedy = "Pass a list of tk.checkpoint.Rule, a Rules or the path of a TOML file."
    if isinstance(value, Rules | str | os.PathLike):
        remedy = "Read a file with Rules.from_file(path), and chain passes with first.then(second)."
    elif isinstance(getattr(value, "rules", None), Rules):
        remedy = "Pass its .rules."
    return tree_error(None, f"{show_value(value)} is not a Rule.", remedy)


def _read_file(path: StrPath) -> tuple[list[Pass], list[str]]:
    """Its passes, and its open doubts."""
    file = local_path(path)
    document = _read_toml(file)
    doubts = [str(document.pop(key)) for key in list(document) if _DOUBT_KEY.fullmatch(key)]
    faults: list[Fault] = []
    if "pass" not in document:
        passes = [_read_pass(document, f"{file}: ", "rule", faults)]
    else:
        tables = _tables(document, f"{file}: ", "pass", faults)
        if "rule" in document:
            remedy = "In a file with passes, start each rule with a line [[pass.rule]]."
            faults.append(Fault(None, f"{file}: it has rules outside its passes.", remedy))
        _check_keys(document, f"{file}: ", ("strict", "pass", "rule"), "pass.rule", faults)
        shared = {"strict": document.get("strict", False)}
        passes = [
            _read_pass({**shared, **table}, f"{file}: pass {number}, ", "pass.rule", faults)
            for number, table in enumerate(tables, 1)
        ]
    raise_faults(faults)
    return passes, doubts


def _read_toml(path: StrPath) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) <= _MAX_FILE_BYTES:
            return tomllib.loads(text)
    except OSError as error:
        raise disk_error(path, error, "Check the path of the rule file.") from error
    except UnicodeDecodeError:
        raise file_error(path, "it is not UTF-8 text.", "Save the rules as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"it is not valid TOML: {error}.", "Correct that line.") from None
    raise file_error(path, "it is past the limit of 10 MB for rules.", "Check the path.")


def _start(header: str) -> str:
    return f"Start each {header.split('.')[-1]} with a line [[{header}]]."


def _check_keys(
    table: Settings, where: str, known: Sequence[str], header: str, faults: list[Fault]
) -> None:
    for key in table:
        if key not in known:
            cause = f"{where}unknown key {key!r}.{nearest(key, known)}"
            faults.append(Fault(None, cause, _start(header)))


def _tables(parent: Settings, where: str, header: str, faults: list[Fault]) -> list[Settings]:
    key = header.split(".")[-1]
    tables = parent.get(key, [])
    if isinstance(tables, list) and all(isinstance(table, dict) for table in tables):
        return tables
    faults.append(Fault(None, f"{where}{key} is not a list of tables.", _start(header)))
    return []


def _read_pass(table: Settings, where: str, header: str, faults: list[Fault]) -> Pass:
    _check_keys(table, where, ("strict", "rule"), header, faults)
    if table.keys() <= {"strict"}:
        faults.append(Fault(None, f"{where}it has no rules.", _start(header)))
    strict = table.get("strict", False)
    if not isinstance(strict, bool):
        cause = f"{where}strict is {show_value(strict)}."
        faults.append(Fault(None, cause, "Write true or false."))
    rules = []
    for number, rule in enumerate(_tables(table, where, header, faults), 1):
        name = label(where, number, rule.get("source"))
        unknown = [key for key in rule if key not in KEYS]
        for key in unknown:
            remedy = f"A rule's keys are {', '.join(KEYS)}."
            if key == "strict":
                remedy = "Move it to the top of the file, above the first rule."
            faults.append(Fault(None, f"{name}: unknown key {key!r}.{nearest(key, KEYS)}", remedy))
        if rule.get("target") == "":
            faults.append(Fault(None, f"{name}: its target is empty.", "Fill it in, or drop."))
        try:
            rules += [] if unknown else [Rule(**rule)]
        except (TreeError, TypeError):  # Said again, with its place in the file.
            faults += [Fault(None, f"{name}: {cause}.", x) for cause, x in rule_problems(rule)]
    return Pass(tuple(rules), strict)


def doubt_toml(number: int, doubt: str) -> str:
    return f"doubt_{number} = {value_toml(doubt)}  # Delete this line to accept the guess.\n"


def passes_toml(passes: Sequence[Pass]) -> str:
    is_strict = all(each.strict for each in passes)
    blocks = ["strict = true\n"] if is_strict else []
    for position, (rules, strict) in enumerate(passes, 1):
        prefix = pass_prefix(position, len(passes))
        if prefix:
            blocks.append("[[pass]]\n" + "strict = true\n" * (strict and not is_strict))
        blocks += [_rule_toml(prefix, *each) for each in enumerate(rules, 1)] or ["rule = []\n"]
    return "\n".join(blocks)


def _rule_toml(prefix: str, number: int, rule: Rule) -> str:
    """One rule's table, header included."""
    values = {**settings(rule), "target": [""]} if rule.target == "" else settings(rule)
    lines = "".join([f"{key} = {value_toml(value)}\n" for key, value in values.items()])
    if callable(rule.compute):
        cause = "computes with a Python function, which a file can't hold."
        remedy = 'Write it as an expression, as in compute="(a + b) / 2".'
    elif not is_text(lines):
        cause, remedy = "has a name that is not valid Unicode.", "Use a placeholder."
    else:
        return f"[[{'pass.' * bool(prefix)}rule]]\n{lines}"
    raise tree_error(None, f"{label(prefix, number, rule.source)} {cause}", remedy)


def value_toml(value: object) -> str:
    if isinstance(value, str):  # JSON's escapes are TOML's too. Terminals obey the rest of these.
        return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", _to_json(value))
    if isinstance(value, Mapping):
        keys = [key if re.fullmatch("[A-Za-z0-9_-]+", key) else value_toml(key) for key in value]
        pairs = [f"{key} = {value_toml(item)}" for key, item in zip(keys, value.values())]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_toml, value))}]"
    return str(value).lower()

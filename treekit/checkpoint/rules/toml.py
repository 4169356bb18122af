"""Rule files: reading and writing them."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping, Sequence

from treekit._core.errors import Fault, nearest, raise_faults, tree_error
from treekit._core.paths import show_value
from treekit.checkpoint.rules.keys import Settings, rule_faults
from treekit.checkpoint.rules.passes import Pass, label, pass_prefix
from treekit.checkpoint.rules.rule import KEYS, Rule, settings
from treekit.checkpoint.storage.files import StrPath, disk_error, file_error
from treekit.checkpoint.storage.locations import local_path

_MAX_FILE_BYTES = 10_000_000


def read_passes(path: StrPath) -> list[Pass]:
    file = local_path(path)
    document = _read(file)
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
    return passes


def _read(path: StrPath) -> Settings:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            cause = "it is past the limit of 10 MB for rules."
        else:
            return tomllib.loads(text)
    except OSError as error:
        raise disk_error(path, error, "Check the path of the rule file.") from error
    except UnicodeDecodeError:
        raise file_error(path, "it is not UTF-8 text.", "Save the rules as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"it is not valid TOML: {error}.", "Correct that line.") from None
    raise file_error(path, cause, "Check the path.")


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
        faults.append(
            Fault(None, f"{where}strict is {show_value(strict)}.", "Write true or false.")
        )
    rules = _tables(table, where, header, faults)
    for number, rule in enumerate(rules, 1):
        name = label(where, number, rule.get("source"))
        unknown = [key for key in rule if key not in KEYS]
        for key in unknown:
            remedy = f"A rule's keys are {', '.join(KEYS)}."
            if key == "strict":
                remedy = "Move it to the top of the file, above the first rule."
            faults.append(Fault(None, f"{name}: unknown key {key!r}.{nearest(key, KEYS)}", remedy))
        if rule.get("target") == "":
            faults.append(Fault(None, f"{name}: its target is empty.", "Fill it in, or drop."))
        faults += [] if unknown else rule_faults(rule, name)
    return Pass(() if faults else tuple(Rule(**rule) for rule in rules), strict)


def passes_toml(passes: Sequence[Pass]) -> str:
    is_strict = all(each.strict for each in passes)
    blocks = ["strict = true\n"] if is_strict else []
    for position, (rules, strict) in enumerate(passes, 1):
        prefix = pass_prefix(position, len(passes))
        if prefix:
            blocks.append("[[pass]]\n" + "strict = true\n" * (strict and not is_strict))
        blocks += [
            rule_toml(rule, "pass.rule" if prefix else "rule", label(prefix, number, rule.source))
            for number, rule in enumerate(rules, 1)
        ] or ["rule = []\n"]
    return "\n".join(blocks)


def rule_toml(rule: Rule, header: str = "rule", name: str = "the rule") -> str:
    """One rule's table, header included."""
    if callable(rule.compute):
        cause = f"{name} computes with a Python function, which a file can't hold."
        raise tree_error(None, cause, 'Write it as an expression, as in compute="(a + b) / 2".')
    values = {**settings(rule), **({"target": [""]} if rule.target == "" else {})}
    text = f"[[{header}]]\n" + "".join(f"{k} = {value_toml(v)}\n" for k, v in values.items())
    if re.search("[\ud800-\udfff]", text):
        raise tree_error(
            None, f"{name} has a name that is not valid Unicode.", "Use a placeholder."
        )
    return text


def value_toml(value: object) -> str:
    if isinstance(value, Mapping):
        keys = [key if re.fullmatch("[A-Za-z0-9_-]+", key) else value_toml(key) for key in value]
        pairs = [f"{key} = {value_toml(item)}" for key, item in zip(keys, value.values())]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_toml, value))}]"
    if isinstance(value, str):  # JSON's escapes are TOML's too. Terminals obey the rest of these.
        text = json.dumps(value, ensure_ascii=False)
        return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return str(value).lower()

"""One rule: what it says, checked as far as that is possible without a checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treekit._core.errors import Fault, TreeError, raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint._casts import parse_dtype
from treekit.checkpoint.rules.templates import Domains, Template

PartsSpec = Mapping[str, Sequence[str] | Mapping[str, int]]


class Parts(NamedTuple):
    """A `split` or a `concat`. Without sizes, each part is one index of the leading axis."""

    variable: str
    names: tuple[str, ...]
    sizes: tuple[int, ...] | None


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """What becomes of the names that match `source`.

    >>> tk.checkpoint.Rule("fc{n}.weight", "dense_{n}.kernel", rearrange="o i -> i o")
    Rule(source='fc{n}.weight', target='dense_{n}.kernel', rearrange='o i -> i o')

    `{n}` is a segment or part of one, and `{**p}` any number of segments. The steps apply in the
    order `unstack`, `concat`, `rearrange`, `dtype`, `split`, `stack`. A list as `target` makes
    copies, and a list as `source` merges copies, which must be equal.
    """

    source: str | Sequence[str]
    target: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    drop: bool = False
    unstack: str | None = None
    concat: PartsSpec | None = None
    rearrange: str | None = None
    axes: Mapping[str, int] | None = None
    dtype: Any = None
    split: PartsSpec | None = None
    stack: str | None = None

    def __post_init__(self) -> None:
        raise_faults(rule_faults(settings(self), f"rule {show_value(self.source, 200)}"))
        for key, value in settings(self).items():
            object.__setattr__(
                self, key, parse_dtype(value).name if key == "dtype" else _own(value)
            )

    def __hash__(self) -> int:
        return hash((self.source, self.target))

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in settings(self).items())})"


KEYS = tuple(field.name for field in dataclasses.fields(Rule))


def settings(rule: Rule) -> dict[str, Any]:
    values = {key: getattr(rule, key) for key in KEYS}
    if values["drop"] is False:
        del values["drop"]
    return {key: value for key, value in values.items() if value is not None}


def _own(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _own(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value


def parts(spec: PartsSpec | None) -> Parts | None:
    if spec is None:
        return None
    [(variable, names)] = spec.items()
    sizes = tuple(names.values()) if isinstance(names, Mapping) else None
    return Parts(variable, tuple(names), sizes)


def _domains(spec: PartsSpec | None, index: str | None) -> Domains:
    named = {variable: tuple(names) for variable, names in (spec or {}).items()}
    return {**named, index: int} if index else named


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def templates(values: Mapping[str, Any]) -> tuple[list[Template], list[Template]]:
    """A rule's sources and targets. Without a `target`, names stay as they are."""
    gathered = _domains(values.get("concat"), values.get("stack"))
    scattered = _domains(values.get("split"), values.get("unstack"))
    sources = _listed(values["source"])
    return (
        [Template(text, gathered) for text in sources],
        [Template(text, scattered) for text in _listed(values.get("target", sources[0]))],
    )


def sides(pattern: str) -> list[list[list[str]]]:
    """An einops pattern's two sides, each a list of axes, each a list of its factors."""
    return [
        [
            [factor for factor in (inner or alone).split() if factor != "1"]
            for inner, alone in re.findall(r"\(([^()]*)\)|([^\s()]+)", side)
        ]
        for side in pattern.split("->")
    ]


def known_axes(rule: Rule) -> dict[str, int]:
    """`axes`, and the length of an axis that a list of names is made from or made into."""
    known = {}
    for side, spec in zip(sides(rule.rearrange or "->"), (parts(rule.concat), parts(rule.split))):
        if spec and side and len(side[0]) == 1 and side[0][0].isidentifier():
            known[side[0][0]] = sum(spec.sizes) if spec.sizes else len(spec.names)
    return {**known, **(rule.axes or {})}


def _is_names(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    return is_list and 0 < len(value) == len(set(value))


def _is_sizes(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and type(size) is int and size > 0 for name, size in value.items()
    )


def _is_parts(value: Any) -> bool:
    if not isinstance(value, Mapping) or len(value) != 1:
        return False
    [names] = value.values()
    return _is_names(names) or (_is_sizes(names) and bool(names))


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str) and value.count("->") == 1


_NAMES = (lambda v: isinstance(v, str) or _is_names(v), "a name, or a list of different names")
_INDEX = (lambda v: isinstance(v, str) and v.isidentifier(), 'a placeholder\'s name, such as "n"')
_PARTS = (_is_parts, 'one placeholder\'s names, { s = ["q", "k"] }, or sizes, { s = { q = 4 } }')
_FORMS: dict[str, Any] = {
    "source": _NAMES,
    "target": _NAMES,
    "drop": (lambda v: isinstance(v, bool), "true or false"),
    "unstack": _INDEX,
    "concat": _PARTS,
    "rearrange": (_is_pattern, 'an einops pattern, such as "o i -> i o"'),
    "axes": (_is_sizes, "positive lengths by name, such as { h = 12 }"),
    "split": _PARTS,
    "stack": _INDEX,
}


def rule_faults(values: Mapping[str, Any], label: str) -> list[Fault]:
    problems = list(_form_problems(values)) or list(_meaning_problems(values))
    return [Fault(None, f"{label}: {cause}.", remedy) for cause, remedy in problems]


def _form_problems(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if "source" not in values:
        yield "it has no source", 'Say which names it is for: source = "...".'
    for key, (is_right, form) in _FORMS.items():
        if key in values and not is_right(values[key]):
            yield f"{key} is {show_value(values[key])}", f"{key} takes {form}."
    try:
        parse_dtype(values.get("dtype", "bool"))
    except TreeError as error:
        cause, remedy = str(error).split("\n")
        yield cause.rstrip("."), remedy.strip()


def _meaning_problems(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if values.get("drop") and (others := sorted(values.keys() - {"source", "drop"})):
        yield f"it drops its tensors, yet has {', '.join(others)}", "Keep one or the other."
        return
    if "axes" in values and "rearrange" not in values:
        yield "it has axes but no rearrange", "Add the pattern, or remove axes."
    try:
        sources, targets = templates(values)
    except ValueError as error:
        yield str(error), "Write placeholders as in h.{n}.{**rest}."
        return
    gathered = [*values.get("concat", ()), *filter(None, [values.get("stack")])]
    scattered = [*values.get("split", ()), *filter(None, [values.get("unstack")])]
    if len(set(gathered)) < len(gathered) or len(set(scattered)) < len(scattered):
        yield "two of its steps use one placeholder", "Give each its own."
    have = sources[0].variables
    if not values.get("drop") and any(source.variables != have for source in sources):
        yield "its sources have different placeholders", "Copies must have the same ones."
    for name in gathered:
        if have.get(name) is not False:
            yield f"its source has no {{{name}}}", "stack and concat gather over a placeholder."
    free = {name: spans for name, spans in have.items() if name not in gathered}
    for name in free.keys() & scattered:
        yield f"{{{name}}} is in its source already", "split and unstack need a new placeholder."
    free.update(dict.fromkeys(scattered, False))
    for target in targets:
        for name in scattered:
            if name not in target.variables:
                yield f"its target has no {{{name}}}", "Each part needs a name of its own."
        for name, spans in target.variables.items():
            if name in gathered and name not in scattered:
                yield f"{{{name}}} becomes an axis", "Give a target without that placeholder."
            elif free.get(name) is not spans:
                shown = f"{{{'**' * spans}{name}}}"
                yield f"its target has {shown}, which its source lacks", "Spell it alike in both."

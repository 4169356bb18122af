"""`Rule`, and what its keys may hold, checked as far as that is possible without a checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from treekit._core import recipes
from treekit._core.errors import Fault, TreeError, nearest, raise_faults
from treekit._core.paths import show_value
from treekit.checkpoint.model.casts import parse_dtype
from treekit.checkpoint.rules import expressions
from treekit.checkpoint.rules.templates import ANY_INDEX, Template

# A rule's keys and their values, as a user wrote them.
Settings = Mapping[str, Any]
PartsSpec = Mapping[str, Sequence[str] | Mapping[str, int]]
Selection = tuple[int | slice | EllipsisType, ...]
REVERSED = slice(None, None, -1)
_Problems = Iterator[tuple[str, str]]  # Each a cause and a remedy.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """What becomes of the tensors whose names match `source`.

    >>> tk.checkpoint.Rule("fc{n}.weight", "dense_{n}.kernel", rearrange="o i -> i o")
    Rule(source='fc{n}.weight', target='dense_{n}.kernel', rearrange='o i -> i o')

    `{n}` matches a segment of a name or part of one, `{**p}` any number of segments, and `{n-1}`
    does arithmetic on an index. The steps apply in the order of the arguments below.

    Args:
        source: The names that the rule is for. A list merges the copies that are there, which
            must be equal. A dict names the inputs of `compute`.
        target: The new name; by default, the old one. A list makes copies.
        drop: Leave the tensors out.
        range: Limits on indices: `{"n": [4, 12]}` matches only 4 <= n < 12.
        unstack: The placeholder, or placeholders, that the leading axes become in the target.
        concat: `{"s": ["q", "k", "v"]}` joins the names in `{s}` on a new leading axis. With sizes,
            as in `{"s": {"q": 8, "k": 2}}`, it joins them on the leading axis that they have.
        compute: Arithmetic on the sources, such as `"w + 2 * (b @ a)"`, or a function that takes
            them by name. Floats are computed in float32 or wider, and rounded once.
        rearrange: An einops pattern.
        axes: Lengths for `rearrange`, by name.
        take: Slices to keep, as in NumPy: `":32000, ::2"`.
        pad: New lengths for the leading axes. -1 keeps one as it is.
        fill: What `pad` adds: a number, or `"mean"`. The default is 0.
        dtype: A dtype to cast to. Floats are rounded, and overflow is an error.
        split: The reverse of `concat`.
        stack: The placeholder, or placeholders, that become new leading axes.
        axis: Where the axes of `stack` and `unstack` are, if not at the front.
    """

    source: str | Sequence[str] | Mapping[str, str]
    target: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    drop: bool = False
    range: Mapping[str, Sequence[int]] | None = None
    unstack: str | Sequence[str] | None = None
    concat: PartsSpec | None = None
    compute: str | Callable[..., ArrayLike] | None = None
    rearrange: str | None = None
    axes: Mapping[str, int] | None = None
    take: str | None = None
    pad: Sequence[int] | None = None
    fill: float | str | None = None
    dtype: DTypeLike | None = None
    split: PartsSpec | None = None
    stack: str | Sequence[str] | None = None
    axis: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        own = {key: v if key == "dtype" else _own(v) for key, v in settings(self).items()}
        if problems := rule_problems(own):
            name = f"rule {show_value(self.source, 200)}"
            raise_faults([Fault(None, f"{name}: {cause}.", remedy) for cause, remedy in problems])
        if self.dtype is not None:
            own["dtype"] = parse_dtype(self.dtype).name
        if own.get("target") == ("",):  # How a file spells the empty name, which it won't assume.
            own["target"] = ""
        vars(self).update(own)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash((repr(self.source), self.target))

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in settings(self).items())})"


Rule.__module__ = "treekit.checkpoint"  # late, as a dataclass reads its annotations by this name


KEYS = tuple(field.name for field in dataclasses.fields(Rule))


def settings(rule: Rule) -> Settings:
    """The keys that `rule` has."""
    values = {key: value for key in KEYS if (value := getattr(rule, key)) is not None}
    if values["drop"] is False:
        del values["drop"]
    return values


def _identity(rule: Rule) -> Settings:
    """Dicts compare in any order, but the order of sources and of parts matters. NaN is a fill."""
    ordered = ("source", "concat", "split", "fill")
    return {key: repr(value) if key in ordered else value for key, value in settings(rule).items()}


def _own(value: object) -> object:
    """A copy in plain Python values, which the caller can't change afterwards."""
    if type(value) is str:
        return value
    if isinstance(value, Mapping):
        return {_own(key): _own(item) for key, item in value.items()}
    if isinstance(value, range):
        return (value.start, value.stop) if value.step == 1 else value
    if isinstance(value, list | tuple):
        return tuple(map(_own, value))
    return value.item() if isinstance(value, np.generic) else value


def known_axes(rule: Rule, recipe: recipes.Recipe) -> dict[str, int]:
    """`axes`, and the length of an axis that a list of names is made from or made into."""
    # The steps between may change the leading axis, and then its length says nothing.
    concat = None if rule.compute else parts(rule.concat)
    split = None if rule.pad or (rule.take and not only_reverses(rule.take)) else parts(rule.split)
    known = {}
    for side, spec in ((recipe.left, concat), (recipe.right, split)):
        if spec and side and len(side[0].names) == 1 and side[0].names[0].isidentifier():
            known[side[0].names[0]] = sum(spec.sizes) if spec.sizes else len(spec.names)
    return {**known, **(rule.axes or {})}


class Pass(NamedTuple):
    rules: tuple[Rule, ...]
    strict: bool = False


def pass_prefix(number: int, count: int) -> str:
    """What goes before "rule 2" in a message about pass `number` of `count`."""
    return f"pass {number}, " if count > 1 else ""


def label(prefix: str, number: int, source: object) -> str:
    return f"{prefix}rule {number}" + ("" if source is None else f" ({show_value(source, 200)})")


class Parts(NamedTuple):
    """A `split` or a `concat`. Without sizes, each part is one index of the leading axis."""

    variable: str
    names: tuple[str, ...]
    sizes: tuple[int, ...] | None


def parts(spec: PartsSpec | None) -> Parts | None:
    if spec is None:
        return None
    [(variable, names)] = spec.items()
    sizes = tuple(names.values()) if isinstance(names, Mapping) else None
    return Parts(variable, tuple(names), sizes)


def listed(names: str | Sequence[str] | Mapping[str, str] | None) -> tuple[str, ...]:
    if names is None or isinstance(names, str):
        return () if names is None else (names,)
    return tuple(names.values() if isinstance(names, Mapping) else names)


def templates(settings: Settings) -> tuple[list[Template], list[Template]]:
    """A rule's sources and targets. Without a `target`, names stay as they are."""
    texts = listed(settings["source"])
    sources = [Template(text, {}) for text in texts]
    targets = [Template(text, {}) for text in listed(settings.get("target", texts[0]))]
    slots = (slot for template in (*sources, *targets) for slot in template.slots)
    indices: dict[str, Any] = {slot.name: ANY_INDEX for slot in slots if slot.has_arithmetic}
    indices |= {name: range(*ends) for name, ends in settings.get("range", {}).items()}
    for side, index_key, parts_key in ((sources, "stack", "concat"), (targets, "unstack", "split")):
        if indices or index_key in settings or parts_key in settings:
            domains = dict.fromkeys(listed(settings.get(index_key)), ANY_INDEX) | indices
            domains |= {name: tuple(names) for name, names in settings.get(parts_key, {}).items()}
            for template in side:
                template.domains = {n: domains[n] for n in template.variables if n in domains}
    return sources, targets


def selection(text: str) -> Selection | None:
    """The NumPy index that a `take` spells, if it is one."""
    number = r"\s*([-+]?[0-9](?:_?[0-9]){0,17})?\s*"
    items: list[int | slice | EllipsisType] = []
    for item in text.split(","):
        found = re.fullmatch(rf"{number}(?::{number}(?::{number})?)?", " ".join(item.split()))
        if item.strip() == "..." and ... not in items:
            items.append(...)
        elif not found or not item.strip() or (found[3] and not int(found[3])):
            return None
        elif ":" in item:
            items.append(slice(*(end and int(end) for end in found.groups())))
        else:
            items.append(int(item))
    return tuple(items)


def only_reverses(take: str) -> bool:
    """Whether a `take` keeps every element, as `":, ::-1"` does."""
    return all(item in (..., slice(None), REVERSED) for item in selection(take) or ())


def _is_list(value: object, kind: type) -> TypeGuard[Sequence[Any]]:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, kind) and not isinstance(item, bool) for item in value)


def _is_table(value: object, is_right: Callable[[object], bool]) -> TypeGuard[Settings]:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and is_right(item) for name, item in value.items()
    )


def _is_names(value: object) -> TypeGuard[str | Sequence[str]]:
    return isinstance(value, str) or (_is_list(value, str) and len(value) == len(set(value)))


def _is_source(value: object) -> bool:
    if _is_table(value, lambda name: isinstance(name, str)):
        return all(map(str.isidentifier, value)) and _is_names(list(value.values()))
    return _is_names(value)


def _is_sizes(value: object) -> bool:
    return _is_table(value, lambda size: type(size) is int and size > 0)


def _is_parts(value: object) -> bool:
    def is_right(names: object) -> bool:
        return bool(names) and not isinstance(names, str) and (_is_names(names) or _is_sizes(names))

    return _is_table(value, is_right) and len(value) == 1


def _is_bounds(value: object) -> bool:
    return _is_list(value, int) and len(value) == 2 and 0 <= value[0] < value[1]


def _is_indices(value: object) -> bool:
    return _is_names(value) and all(map(str.isidentifier, listed(value)))


_INDICES = (_is_indices, 'a placeholder\'s name, such as "n", or a list of different ones')
_PARTS = (_is_parts, 'one placeholder\'s names, { s = ["q", "k"] }, or sizes, { s = { q = 4 } }')
_FORMS: dict[str, tuple[Callable[[object], bool], str]] = {
    "source": (
        _is_source,
        'a name, a list of different names, or names for compute: { a = "x.w", b = "y.w" }',
    ),
    "target": (_is_names, "a name, or a list of different names"),
    "drop": (lambda v: isinstance(v, bool), "true or false"),
    "range": (
        lambda v: _is_table(v, _is_bounds),
        "a start, 0 or more, and a greater stop, such as { n = [4, 12] } for 4 <= n < 12",
    ),
    "unstack": _INDICES,
    "concat": _PARTS,
    "compute": (
        lambda v: isinstance(v, str) or callable(v),
        'an expression, such as "w + 2 * (b @ a)", or in Python a function',
    ),
    "rearrange": (
        lambda v: isinstance(v, str) and v.count("->") == 1,
        'an einops pattern, such as "o i -> i o"',
    ),
    "axes": (_is_sizes, "positive lengths by name, such as { h = 12 }"),
    "take": (
        lambda v: isinstance(v, str) and selection(v) is not None,
        'slices as in NumPy, such as ":32000, ::2"',
    ),
    "pad": (
        lambda v: _is_list(v, int) and min(v) >= -1,
        "the new lengths of the leading axes, such as [50304] or [-1, 1024], where -1 keeps one",
    ),
    "fill": (
        lambda v: isinstance(v, int | float) or (isinstance(v, str) and v == "mean"),
        'a number, or "mean"',
    ),
    "split": _PARTS,
    "stack": _INDICES,
    "axis": (
        lambda v: type(v) is int or _is_list(v, int),
        "a position, such as 1 or -1, or a list with one for each placeholder",
    ),
}
# Keys that mean nothing without one of some others, and what to do about it.
_NEEDS = {
    "axes": (["rearrange"], "Add the pattern, or remove axes."),
    "fill": (["pad"], "Add the new lengths, as in pad = [50304], or remove fill."),
    "axis": (
        ["stack", "unstack"],
        'split and concat use the leading axis. Move another there: rearrange = "a b -> b a".',
    ),
}


def rule_problems(settings: Settings) -> list[tuple[str, str]]:
    problems = list(_form_problems(settings))
    return problems or list(_company_problems(settings)) or list(_name_problems(settings))


def _form_problems(settings: Settings) -> _Problems:
    if "source" not in settings:
        yield "it has no source", 'Say which names it is for: source = "...".'
    for key, (is_right, form) in _FORMS.items():
        if key in settings and not is_right(settings[key]):
            yield f"{key} is {show_value(settings[key])}", f"{key} takes {form}."
    try:
        if "dtype" in settings:
            parse_dtype(settings["dtype"])
    except TreeError as error:
        yield from ((cause.rstrip("."), remedy) for _, cause, remedy in error.faults)


def _company_problems(settings: Settings) -> _Problems:
    """Keys that need each other, or exclude each other."""
    if settings.get("drop") and (others := sorted(settings.keys() - {"source", "drop", "range"})):
        yield f"it drops its tensors, yet has {', '.join(others)}", "Keep one or the other."
        return
    for key, (needed, remedy) in _NEEDS.items():
        if key in settings and settings.keys().isdisjoint(needed):
            yield f"it has {key} but no {' or '.join(needed)}", remedy
    for key in ("stack", "unstack"):
        count, axis = len(listed(settings.get(key))), settings.get("axis", 0)
        if count and not isinstance(axis, int) and not len(axis) == len(set(axis)) == count:
            yield f"axis is {list(axis)}, and {key} has {count}", "Give each its own position."
    source, compute = settings["source"], settings.get("compute")
    if compute is None and isinstance(source, Mapping):
        remedy = f'Say how they combine, as in compute = "{" + ".join(source)}".'
        yield "it names its sources, but has no compute", remedy
    elif compute is not None and not isinstance(source, Mapping):
        remedy = f'Write source = {{ w = "{listed(source)[0]}" }}, and use w in compute.'
        yield "compute needs a name for each source", remedy
    elif isinstance(compute, str):
        yield from _expression_problems(compute, source)


def _expression_problems(text: str, sources: Mapping[str, str]) -> _Problems:
    try:
        names = expressions.parse(text).names
    except ValueError as error:
        language = "compute has its sources' names, numbers, + - * / @, .T and brackets."
        yield f"compute {show_value(text)} {error}", language
        return
    for name in dict.fromkeys(names):
        if name not in sources:
            remedy = f"Its sources are {', '.join(sources)}.{nearest(name, sources)}"
            yield f"compute uses {name}, which is not a source", remedy
    for name in sources:
        if name not in names:
            remedy = "Use it, or take it out of this rule and drop it with another."
            yield f"compute never uses the source {name}", remedy


def _name_problems(settings: Settings) -> _Problems:
    try:
        sources, targets = templates(settings)
    except ValueError as error:
        yield str(error), "Write placeholders as in h.{n}.{**rest}, or h.{n-1}.{**rest}."
        return
    gathered = [*settings.get("concat", ()), *listed(settings.get("stack"))]
    scattered = [*settings.get("split", ()), *listed(settings.get("unstack"))]
    if len(set(gathered)) < len(gathered) or len(set(scattered)) < len(scattered):
        yield "two of its steps use one placeholder", "Give each its own."
    have = sources[0].variables
    if not settings.get("drop") and any(source.variables != have for source in sources):
        yield "its sources have different placeholders", "Give them all the same ones."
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
    slots = [slot for template in (*sources, *targets) for slot in template.slots]
    indices = {slot.name for slot in slots if not slot.spans}
    indices -= {*settings.get("concat", ()), *settings.get("split", ())}
    for name in settings.get("range", ()):
        if name not in indices:
            yield f"range is for {name}, and it has no index {{{name}}}", "Spell it alike in both."
    for name in {slot.name for slot in slots if slot.has_arithmetic} - indices:
        yield f"{{{name}}} stands for names, not numbers", "Take the arithmetic off it."

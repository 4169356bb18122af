"""The rules that undo a pass, or why there are none: a step that loses, or targets that overlap."""

from __future__ import annotations

import collections
import contextlib
import functools
import graphlib
import itertools
import math
import operator
import re
from collections.abc import Iterator

from treekit._core import recipes
from treekit._core.errors import Fault, TreeError
from treekit.checkpoint.rules.rule import (
    REVERSED,
    Pass,
    Rule,
    Settings,
    known_axes,
    label,
    listed,
    only_reverses,
    selection,
    settings,
    templates,
)
from treekit.checkpoint.rules.templates import BelowZero, Template, TemplateIndex

_STAND_IN = "\0"  # In no real name, so only a placeholder matches it.
_SPELL_OUT = "Spell out enough of the targets to tell them apart."
_BY_HAND = "Leave it out of the rules to undo, and write the way back yourself"
_REVERSIBLE = (
    *("source", "target", "range", "unstack", "concat", "rearrange"),
    *("axes", "take", "split", "stack", "axis"),
)
_IRREVERSIBLE = {
    "drop": ("it drops tensors", "Do without them: inverse(skip_drops=True), or --skip-drops."),
    "dtype": ("it casts to {}", "Cast apart from the rules, with convert's dtype."),
    "compute": ("compute keeps only its result", f"{_BY_HAND}."),
    "pad": ("pad doesn't record the old lengths", f"{_BY_HAND}, with take."),
}


def undo_pass(forward: Pass, prefix: str, skip_drops: bool, faults: list[Fault]) -> Pass:
    kept = {n: rule for n, rule in enumerate(forward.rules, 1) if not (rule.drop and skip_drops)}
    targets = []
    for number, rule in kept.items():
        [source, *_], own = templates(keys := settings(rule))
        targets += [] if rule.drop else [(number, target) for target in own]
        for cause, remedy in _obstacles(rule, keys, source, own):
            name = label(prefix, number, rule.source)
            faults.append(Fault(None, f"{name} can't be undone: {cause}.", remedy))
    order = _narrowest_first(targets, prefix, faults)
    return Pass(() if faults else tuple(_undo(kept[number]) for number in order), forward.strict)


def _obstacles(
    rule: Rule, keys: Settings, source: Template, targets: list[Template]
) -> Iterator[tuple[str, str]]:
    for key, value in keys.items():
        if key not in _REVERSIBLE and key != "fill":  # That goes with pad.
            cause, remedy = _IRREVERSIBLE.get(key, (f"it has {key}", f"{_BY_HAND}."))
            yield cause.format(value), remedy
    if rule.drop:
        return
    if rule.take and not only_reverses(rule.take):
        yield "take keeps only a part", f"{_BY_HAND}, with pad."
    if rule.rearrange:
        yield from _rearrange_obstacles(rule, rule.rearrange)
    gathered = {*listed(rule.stack), *(rule.concat or ())}
    for target in targets:
        lost = sorted(source.variables.keys() - gathered - target.variables.keys())
        if lost:
            cause = f"its target {target.text!r} is ambiguous, since it forgets {{{lost[0]}}}"
            yield cause, "Keep that placeholder in the target, or spell it out in the source."
        elif _runs_together(target):
            cause = f"its target {target.text!r} is ambiguous, since placeholders run together"
            yield cause, "Put some text between them."


def _rearrange_obstacles(rule: Rule, pattern: str) -> Iterator[tuple[str, str]]:
    try:
        recipe = recipes.parse(pattern)
    except TreeError as error:
        yield from ((cause.rstrip("."), remedy) for _, cause, remedy in error.faults)
        return
    if rule.take and only_reverses(rule.take) and _take_before(rule) is None:
        yield "take reverses an axis that rearrange makes", "Give take a pass of its own."
    known = known_axes(rule, recipe)
    for axis in recipe.right:
        cause = f"it merges the axes ({' '.join(axis.names)}) with no sizes"
        if recipes.ELLIPSIS in axis.names and not axis.is_ellipsis:
            yield cause, "Name them, and give their lengths in axes."
        elif sum(name not in known for name in axis.names) > 1:
            yield cause, "Give the lengths of all but one of them in axes."


def may_clash(targets: list[Template]) -> Iterator[tuple[int, int]]:
    """The pairs of targets that one name might fit."""
    patterned = [position for position, target in enumerate(targets) if target.slots]
    fixed = [_fixed_characters(targets[position]) for position in patterned]
    # As sets of bits: the targets that have a character at a place, and those that have this one.
    having: dict[object, int] = collections.defaultdict(int)
    for number, characters in enumerate(fixed):
        for place, character in characters.items():
            having[place] |= 1 << number
            having[place, character] |= 1 << number
    for number, characters in enumerate(fixed):
        unlike = (having[place] ^ having[place, own] for place, own in characters.items())
        earlier = ((1 << number) - 1) & ~functools.reduce(operator.or_, unlike, 0)
        for bit in re.finditer("1", f"{earlier:b}"[::-1]):
            yield patterned[bit.start()], patterned[number]
    index = TemplateIndex(enumerate(targets))
    for position, target in enumerate(targets):
        for other in () if target.slots else index.candidates(target.text):
            is_new = targets[other].slots or other < position
            if is_new and targets[other].match(target.text) is not None:
                yield min(position, other), max(position, other)


def _fixed_characters(template: Template) -> dict[tuple[int, int], str]:
    """What every name that fits has, by segment and offset. Negative ones count from the end."""
    segments = template.text.split(".")
    dotted = [name for name, parts in _named(template).items() if "." in "".join(parts)]
    loose = [k for k, s in enumerate(segments) if "{**" in s or any(name in s for name in dotted)]
    ahead = range(min(loose, default=len(segments)))
    behind = range(max(loose, default=-1) + 1 - len(segments), 0)
    found = {}
    for k in (*ahead, *behind):
        head, tail = f"{segments[k]}.".partition("{")[0], f".{segments[k]}".rpartition("}")[2]
        for offset, character in (*enumerate(head), *enumerate(tail, -len(tail))):
            found[k, offset] = character
    return found


def _narrowest_first(
    targets: list[tuple[int, Template]], prefix: str, faults: list[Fault]
) -> list[int]:
    """The order for the inverses, in which a catch-all target comes after those it covers."""
    before: dict[int, list[int]] = {number: [] for number, _ in targets}
    for pair in sorted(may_clash([target for _, target in targets])):
        (first, one), (second, other) = targets[pair[0]], targets[pair[1]]
        if first == second or not overlap(one, other):
            continue
        is_wider, is_narrower = covers(one, other), covers(other, one)
        if is_wider != is_narrower:
            before[first if is_wider else second].append(second if is_wider else first)
        elif is_wider or (one.slots and other.slots):
            cause = (
                f"{prefix}rules {first} and {second} can't be undone: a name that fits both "
                f"targets, {one.text!r} and {other.text!r}, is ambiguous."
            )
            faults.append(Fault(None, cause, _SPELL_OUT))
    if not any(before.values()):
        return list(before)
    try:
        return list(graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        numbers = sorted(set(error.args[1]))
        cause = f"{prefix}rules {numbers} can't be undone: their targets are ambiguous."
        faults.append(Fault(None, cause, _SPELL_OUT))
        return []


def _undo(rule: Rule) -> Rule:
    sources = rule.source if isinstance(rule.source, str) else listed(rule.source)
    return Rule(
        listed(sources)[0] if rule.target is None else rule.target,
        None if rule.target is None and isinstance(sources, str) else sources,
        range=rule.range,
        unstack=rule.stack,
        concat=rule.split,
        rearrange=rule.rearrange and recipes.parse(rule.rearrange).inverse().text,
        axes=rule.axes,
        take=_take_before(rule),
        split=rule.concat,
        stack=rule.unstack,
        axis=rule.axis,
    )


def _take_before(rule: Rule) -> str | None:
    """The `take` that reverses, before the rule's `rearrange`, what its own reverses after it."""
    if not (rule.take and rule.rearrange):
        return rule.take
    recipe, items = recipes.parse(rule.rearrange), list(selection(rule.take) or ())
    split = items.index(...) if ... in items else len(items)
    names: set[str] = set()
    for given, axes in ((items[:split], recipe.right), (items[:split:-1], recipe.right[::-1])):
        named = list(itertools.takewhile(lambda axis: not axis.is_ellipsis, axes))
        if REVERSED in given[len(named) :]:
            return None
        names.update(n for item, axis in zip(given, named) if item == REVERSED for n in axis.names)
    if any(0 < len(names.intersection(axis.names)) < len(axis.names) for axis in recipe.left):
        return None
    return ", ".join(
        "..." if axis.is_ellipsis else ":" if names.isdisjoint(axis.names) else "::-1"
        for axis in recipe.left
    )


def _named(template: Template) -> dict[str, tuple[str, ...]]:
    return {name: names for name, names in template.domains.items() if isinstance(names, tuple)}


def _runs_together(template: Template) -> bool:
    """Whether nothing shows where one placeholder ends and the next begins."""
    named = _named(template)
    free = re.sub(r"\{(\w+)\}", lambda found: "-" if found[1] in named else found[0], template.text)
    return bool(re.search(r"\}\{|\{\*\*\w+\}\.(\{[^{}]+\}\.)*\{\*\*", free))


def _examples(template: Template) -> Iterator[str]:
    """Names so general that a template which matches them matches all of this one's."""
    choices = {}
    for slot in template.slots:
        numbers = template.numbers(slot)
        if slot.spans:
            choices[slot.name] = ["", f"{_STAND_IN}.", f"{_STAND_IN}." * 9]
        elif numbers is not None:
            ends = {*numbers[:2], *numbers[-1:]}
            choices[slot.name] = [str((end - slot.offset) // slot.scale) for end in ends]
        else:
            choices[slot.name] = list(_named(template).get(slot.name, [_STAND_IN]))
    for values in itertools.product(*choices.values()):
        with contextlib.suppress(BelowZero):
            yield template.fill(dict(zip(choices, values)))


def covers(wide: Template, narrow: Template) -> bool:
    return all(wide.match(name) is not None for name in _examples(narrow))


def overlap(one: Template, other: Template) -> bool:
    """Whether some name fits both."""
    ours, theirs = _numbers_by_place(one), _numbers_by_place(other)
    if any(_are_disjoint(ours[place], theirs[place]) for place in ours.keys() & theirs):
        return False
    return any(_meet(*pair) for pair in itertools.product(_tokens(one), _tokens(other)))


def _numbers_by_place(template: Template) -> dict[str, range]:
    """The numbers that each index or literal number allows, under the outline that leads to it."""
    outline, numbers = "", []
    for literal, slot in itertools.zip_longest(template.literals, template.slots):
        numbers += [range(int(run), int(run) + 1) for run in re.findall("[0-9]+", literal)]
        outline += re.sub("[0-9]+", "{#}", literal)
        if slot is not None:
            allowed = template.numbers(slot)
            numbers += [] if allowed is None else [allowed]
            outline += "{**}." if slot.spans else "{}" if allowed is None else "{#}"
    return {
        outline[: found.end()]: allowed
        for found, allowed in zip(re.finditer(r"\{#\}", outline), numbers)
        # Beside another placeholder, a number has no certain start or end.
        if outline[found.end()] != "{" and outline[: found.start()][-1:] != "}"
    }


def _are_disjoint(one: range, other: range) -> bool:
    if not one or not other or one[-1] < other[0] or other[-1] < one[0]:
        return True
    if one[0] == one[-1] or other[0] == other[-1]:
        return one[0] not in other and other[0] not in one
    return (one[0] - other[0]) % math.gcd(one.step, other.step) != 0


def _tokens(template: Template) -> Iterator[list[str]]:
    """As characters and classes: part, digit and any, which repeat where `*` follows."""
    named = _named(template)
    for chosen in itertools.product(*named.values()):
        values, tokens = dict(zip(named, chosen)), list(template.literals[0])
        for slot, literal in zip(template.slots, template.literals[1:]):
            kind = "part" if template.numbers(slot) is None else "digit"
            tokens += ["any*"] if slot.spans else values.get(slot.name, (kind, f"{kind}*"))
            tokens += literal
        yield tokens


def _meet(left: list[str], right: list[str]) -> bool:
    """Whether two token lists spell a text in common, by walking both at once."""

    def closure(tokens: list[str], position: int, at_segment: bool) -> Iterator[int]:
        yield position
        token = tokens[position] if position < len(tokens) else ""
        if token in ("part*", "digit*") or (token == "any*" and at_segment):
            yield from closure(tokens, position + 1, at_segment)

    def step(tokens: list[str], position: int, char: str) -> Iterator[int]:
        token = tokens[position] if position < len(tokens) else ""
        kind = token.removesuffix("*") if len(token) > 1 else token
        if {"any": True, "part": char != ".", "digit": char.isdigit()}.get(kind, kind == char):
            yield from closure(tokens, position + (kind == token), char == ".")

    seen = set(itertools.product(closure(left, 0, True), closure(right, 0, True)))
    pending = list(seen)
    while pending:
        here, there = pending.pop()
        literals = [t for t in left[here : here + 1] + right[there : there + 1] if len(t) == 1]
        for char in literals[:1] or ("0", "."):  # Between two classes, these two are every case.
            new = set(itertools.product(step(left, here, char), step(right, there, char))) - seen
            seen |= new
            pending += new
    return (len(left), len(right)) in seen

"""The rules that undo a pass, or why there are none."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Iterator, Mapping

from treekit._core import recipes
from treekit._core.errors import Fault, TreeError
from treekit.checkpoint.rules.keys import listed, templates
from treekit.checkpoint.rules.overlaps import covers, overlap, runs_together
from treekit.checkpoint.rules.passes import Pass, label
from treekit.checkpoint.rules.rule import Rule, known_axes, settings
from treekit.checkpoint.rules.templates import Template, TemplateIndex

_SPELL_OUT = "Spell out enough of the targets to tell them apart."
_BY_HAND = "Leave it out of the rules to undo, and write the way back yourself"


def undo_pass(forward: Pass, prefix: str, skip_drops: bool, faults: list[Fault]) -> Pass:
    kept = {n: rule for n, rule in enumerate(forward.rules, 1) if not (rule.drop and skip_drops)}
    faults += [
        Fault(None, f"{label(prefix, number, rule.source)} can't be undone: {cause}.", remedy)
        for number, rule in kept.items()
        for cause, remedy in _obstacles(rule)
    ]
    kept = {number: rule for number, rule in kept.items() if not rule.drop}
    order = _narrowest_first(kept, prefix, faults)
    return Pass(() if faults else tuple(_undo(kept[number]) for number in order), forward.strict)


def _obstacles(rule: Rule) -> Iterator[tuple[str, str]]:
    if rule.drop:
        yield "it drops tensors", "Do without them: inverse(skip_drops=True), or --skip-drops."
        return
    if rule.dtype is not None:
        yield f"it casts to {rule.dtype}", "Cast apart from the rules, with convert's dtype."
    if rule.compute is not None:
        yield "compute keeps only its result", f"{_BY_HAND}."
    if rule.take is not None:
        yield "take keeps only a part", f"{_BY_HAND}, with pad."
    if rule.pad is not None:
        yield "pad doesn't record the old lengths", f"{_BY_HAND}, with take."
    if rule.rearrange:
        yield from _merged_axes(rule, rule.rearrange)
    sources, targets = templates(settings(rule))
    gathered = {*listed(rule.stack), *(rule.concat or ())}
    for target in targets:
        lost = sorted(sources[0].variables.keys() - gathered - target.variables.keys())
        if lost:
            cause = f"its target {target.text!r} is ambiguous, since it forgets {{{lost[0]}}}"
            yield cause, "Keep that placeholder in the target, or spell it out in the source."
        elif runs_together(target):
            cause = f"its target {target.text!r} is ambiguous, since placeholders run together"
            yield cause, "Put some text between them."


def _merged_axes(rule: Rule, pattern: str) -> Iterator[tuple[str, str]]:
    try:
        recipe = recipes.parse(pattern)
    except TreeError as error:
        cause, remedy = str(error).split("\n")
        yield cause.rstrip("."), remedy.strip()
        return
    known = known_axes(rule, recipe)
    for axis in recipe.right:
        cause = f"it merges the axes ({' '.join(axis.names)}) with no sizes"
        if recipes.ELLIPSIS in axis.names and not axis.is_ellipsis:
            yield cause, "Name them, and give their lengths in axes."
        elif sum(name not in known for name in axis.names) > 1:
            yield cause, "Give the lengths of all but one of them in axes."


def _rivals(targets: list[Template]) -> Iterator[tuple[int, int]]:
    """The pairs of targets that one name might fit."""
    index = TemplateIndex(enumerate(targets))
    yield from itertools.combinations([n for n, target in enumerate(targets) if target.slots], 2)
    for position, target in enumerate(targets):
        for other in () if target.slots else index.candidates(target.text):
            if targets[other].slots or other < position:
                yield min(position, other), max(position, other)


def _narrowest_first(rules: Mapping[int, Rule], prefix: str, faults: list[Fault]) -> list[int]:
    """The order for the inverses, in which a catch-all target comes after those it covers."""
    targets = [(n, target) for n, rule in rules.items() for target in templates(settings(rule))[1]]
    before: dict[int, list[int]] = {number: [] for number in rules}
    for pair in sorted(_rivals([target for _, target in targets])):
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
        return list(rules)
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
        split=rule.concat,
        stack=rule.unstack,
        axis=rule.axis,
    )

"""Compares templates as the sets of names that they match."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator

from treekit.checkpoint.rules.templates import BelowZero, Template

_STAND_IN = "\0"  # In no real name, so only a placeholder matches it.


def _named(template: Template) -> dict[str, tuple[str, ...]]:
    return {name: names for name, names in template.domains.items() if isinstance(names, tuple)}


def runs_together(template: Template) -> bool:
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
    if not (_agree(one.text, other.text, "{") and _agree(one.text[::-1], other.text[::-1], "}")):
        return False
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


def _agree(first: str, second: str, brace: str) -> bool:
    """Whether two texts start alike, as far as their first placeholders."""
    one, other = (text.partition(brace)[0].rstrip(".") for text in (first, second))
    return one.startswith(other) or other.startswith(one)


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

"""The names in a rule, such as `h.{n}.attn.{**rest}`: matching them and filling them in."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# What a placeholder may stand for, where not any text: some numbers, or one of some names.
Domains = Mapping[str, range | tuple[str, ...]]
# What each placeholder stands for in one name. A `{**p}` has a dot after each of its segments.
Values = dict[str, str]

ANY_INDEX = range(10**40)
_BRACES = re.compile(r"\{([^{}.]*)\}")
_CROWDED = re.compile(r"\{[^.]*\{")  # Two placeholders in one segment.
_NAME = r"[A-Za-z_]\w*"
_PLAIN_SLOT = re.compile(rf"(\*\*)?{_NAME}")
_PRODUCT = rf"(?:[0-9]{{1,18}}|{_NAME})(?:\*(?:[0-9]{{1,18}}|{_NAME}))?"


class BelowZero(Exception):
    """Index arithmetic gave a negative number."""

    def __init__(self, template: Template, slot: Slot, value: int) -> None:
        index = slot.scale * value + slot.offset
        super().__init__(f"{template.text!r} gives the index {index} for {slot.name}={value}")
        self.template, self.slot = template, slot


class Slot(NamedTuple):
    """One placeholder. With arithmetic, a name has `scale * value + offset` in its place."""

    name: str
    spans: bool = False
    scale: int = 1
    offset: int = 0

    @property
    def has_arithmetic(self) -> bool:
        return (self.scale, self.offset) != (1, 0)


def _parse_slot(text: str, inside: str) -> Slot:
    if _PLAIN_SLOT.fullmatch(inside):
        return Slot(inside.lstrip("*"), spans=inside.startswith("**"))
    terms = re.sub(r" *([-+*]) *", r"\1", inside)
    names = re.findall(_NAME, terms)
    if len(names) == 1 and re.fullmatch(rf"-?{_PRODUCT}([-+]{_PRODUCT})*", terms):
        scale = offset = 0
        for sign, term in re.findall(r"([-+]?)([^-+]+)", terms):
            factors = [int(factor) for factor in term.split("*") if factor not in names]
            amount = math.prod(factors) * (-1 if sign == "-" else 1)
            scale, offset = (amount, offset) if names[0] in term else (scale, offset + amount)
        if scale:
            return Slot(names[0], scale=scale, offset=offset)
    if "/" in inside:
        raise ValueError(f"{text!r} divides an index: multiply it on the other side, as in {{2*n}}")
    raise ValueError(f"{text!r} has braces that are not {{name}}, {{**name}} or like {{2*n+1}}")


class Template:
    """`{x}` is a segment or part of one, and `{**x}` any number of segments, even none."""

    def __init__(self, text: str, domains: Domains) -> None:
        # Every segment ends in a dot, so that a run of no segments is an empty text.
        cuts = _BRACES.split(f"{text}.")
        self.text, self.domains, literals = text, domains, cuts[::2]
        self.slots = tuple([_parse_slot(text, inside) for inside in cuts[1::2]])
        self.variables = {slot.name: slot.spans for slot in self.slots}
        """Each placeholder, and whether it spans segments."""
        if not text.count("{") == text.count("}") == len(self.slots):
            raise ValueError(f"{text!r} has braces that are neither {{name}} nor {{**name}}")
        if "{**" in text:
            if any(slot.spans != self.variables[slot.name] for slot in self.slots):
                raise ValueError(f"{text!r} has one placeholder both with and without **")
            if any("{**" in part and not _BRACES.fullmatch(part) for part in text.split(".")):
                raise ValueError(f"in {text!r}, {{**name}} must stand alone between dots")
            for position, slot in enumerate(self.slots, 1):
                literals[position] = literals[position][slot.spans :]
        self._fits_one_way = text.count("{**") < 2 and not _CROWDED.search(text)
        self.literals, self._groups = tuple(literals), tuple(dict.fromkeys(self.slots))
        self._regexes: dict[object, re.Pattern[str]] = {}

    def numbers(self, slot: Slot) -> range | None:
        """The numbers that may stand in a name at `slot`; None if it is not an index."""
        domain = self.domains.get(slot.name, ANY_INDEX if slot.has_arithmetic else None)
        if not isinstance(domain, range) or slot.spans:
            return None
        first, last = sorted(slot.scale * end + slot.offset for end in (domain[0], domain[-1]))
        step = abs(slot.scale)
        return range(first if first >= 0 else first % step, last + 1, step)

    @functools.cached_property
    def _indices(self) -> dict[Slot, range]:
        return {s: numbers for s in self._groups if (numbers := self.numbers(s)) is not None}

    def _regex(self, laziness: str, choices: tuple[tuple[str, ...], ...] = ()) -> re.Pattern[str]:
        if (key := (laziness, choices) if choices else laziness) not in self._regexes:
            listed = dict(zip(self._indices, choices))
            regex = re.escape(self.literals[0])
            for position, (slot, literal) in enumerate(zip(self.slots, self.literals[1:])):
                names = listed.get(slot, self.domains.get(slot.name))
                if slot.spans:
                    group = rf"(?:[^.]*\.)*{laziness}"
                elif isinstance(names, tuple):
                    group = "|".join(map(re.escape, sorted(names, key=len, reverse=not laziness)))
                else:
                    group = f"{'[0-9]' if slot in self._indices else '[^.]'}+{laziness}"
                label = f"g{self._groups.index(slot)}"
                is_new = self.slots.index(slot) == position
                regex += f"(?P<{label}>{group})" if is_new else f"(?P={label})"
                regex += re.escape(literal)
            self._regexes[key] = re.compile(regex)
        return self._regexes[key]

    def match(self, name: str, laziness: str = "") -> Values | None:
        if not self.slots:
            return {} if name == self.text else None
        found = self._regex(laziness).fullmatch(f"{name}.")
        if found is None or not self._indices:
            return found and dict(zip(self.variables, found.groups()))
        values = self._values(found.groups())
        if values is not None or self._fits_one_way:
            return values
        # An index is out of its range. Another number in the name may be the one that is meant.
        other = self._regex("" if laziness else "?").fullmatch(f"{name}.")
        if other is None or other.groups() == found.groups():
            return None
        runs = sorted(set(re.findall("[0-9]+", name)))
        choices = tuple(tuple(r for r in runs if int(r) in ok) for ok in self._indices.values())
        found = self._regex(laziness, choices).fullmatch(f"{name}.") if all(choices) else None
        return None if found is None else self._values(found.groups())

    def _values(self, texts: Iterable[str]) -> Values | None:
        values: Values = {}
        for slot, text in zip(self._groups, texts):
            if (numbers := self._indices.get(slot)) is not None:
                if int(text) not in numbers:
                    return None
                if slot.offset or slot.scale != 1:
                    text = str((int(text) - slot.offset) // slot.scale)
            if values.setdefault(slot.name, text) != text:
                return None
        return values

    def other_match(self, name: str, values: Values) -> Values | None:
        """A second way in which `name` fits, if there is one."""
        found = None if self._fits_one_way else self.match(name, "?")
        return None if found == values else found

    def fill(self, values: Mapping[str, str]) -> str:
        filled = self.literals[0]
        for slot, literal in zip(self.slots, self.literals[1:]):
            text = values[slot.name]
            if slot.offset or slot.scale != 1:
                if (index := slot.scale * int(text) + slot.offset) < 0:
                    raise BelowZero(self, slot, int(text))
                text = str(index)
            filled += text + literal
        return filled[:-1]


class TemplateIndex:
    """Finds the few of many templates that a name could fit, without trying each."""

    def __init__(self, templates: Iterable[tuple[int, Template]]) -> None:
        self._by_name: dict[str, list[int]] = {}
        self._by_segment: dict[str, list[int]] = {}
        self._always: list[int] = []
        patterned = []
        for number, template in templates:
            if template.slots:
                patterned.append((number, [s for s in template.text.split(".") if "{" not in s]))
            else:
                self._by_name.setdefault(template.text, []).append(number)
        counts = collections.Counter(segment for _, segments in patterned for segment in segments)
        for number, segments in patterned:
            if segments:
                rarest = min(segments, key=counts.__getitem__)
                self._by_segment.setdefault(rarest, []).append(number)
            else:
                self._always.append(number)

    def candidates(self, *names: str) -> list[int]:
        """The numbers that came with the templates, in rising order."""
        found = self._always[:]
        for name in names:
            found += self._by_name.get(name, ())
            for segment in name.split(".") if self._by_segment else ():
                if segment in self._by_segment:
                    found += self._by_segment[segment]
        return sorted(set(found)) if len(found) > 1 else found

"""The names in a rule, such as `h.{n}.attn.{**rest}`: matching them and filling them in."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

_PLACEHOLDER = re.compile(r"\{(\*\*)?([A-Za-z_]\w*)\}")
_STAND_IN = "\0"  # In no real name, so only a placeholder matches it.

# What a placeholder may stand for, where not any text: `int`, or one of some names.
Domains = Mapping[str, type[int] | Sequence[str]]


class Template:
    """`{x}` is a segment or part of one, and `{**x}` any number of segments, even none."""

    def __init__(self, text: str, domains: Domains) -> None:
        self.text, self._domains = text, domains
        self._segments = text.split(".")
        found = _PLACEHOLDER.findall(text)
        self.variables: dict[str, bool] = {name: bool(stars) for stars, name in found}
        """Each placeholder, and whether it spans segments."""
        if {"{", "}"} & set(_PLACEHOLDER.sub("", text)):
            raise ValueError(f"{text!r} has braces that are neither {{name}} nor {{**name}}")
        if any(bool(stars) != self.variables[name] for stars, name in found):
            raise ValueError(f"{text!r} has one placeholder both with and without **")
        if any("{**" in part and not _PLACEHOLDER.fullmatch(part) for part in self._segments):
            raise ValueError(f"in {text!r}, {{**name}} must stand alone between dots")
        self._greedy, self._lazy = self._compile(""), self._compile("?")

    def _compile(self, laziness: str) -> re.Pattern[str]:
        """A regex for a name followed by a dot, so that a run of no segments is an empty text."""
        seen = set()

        def group(stars: str | None, name: str) -> str:
            if name in seen:
                return f"(?P={name})"
            seen.add(name)
            domain = self._domains.get(name)
            if stars:
                return rf"(?P<{name}>(?:[^.]*\.)*{laziness})"
            if domain is None or isinstance(domain, type):
                return f"(?P<{name}>{'[0-9]' if domain else '[^.]'}+{laziness})"
            choices = sorted(domain, key=len, reverse=not laziness)
            return f"(?P<{name}>{'|'.join(map(re.escape, choices))})"

        regex = ""
        for segment in self._segments:
            first, *rest = _PLACEHOLDER.split(segment)
            regex += re.escape(first)
            for stars, name, literal in zip(rest[::3], rest[1::3], rest[2::3]):
                regex += group(stars, name) + re.escape(literal)
            regex += "" if segment.startswith("{**") else r"\."
        return re.compile(regex)

    def match(self, name: str) -> dict[str, str] | None:
        found = self._greedy.fullmatch(f"{name}.")
        return None if found is None else found.groupdict()

    def other_match(self, name: str, values: dict[str, str]) -> dict[str, str] | None:
        """A second way in which `name` fits, if there is one."""
        found = self._lazy.fullmatch(f"{name}.") if len(values) > 1 else None
        return None if found is None or found.groupdict() == values else found.groupdict()

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(
            _PLACEHOLDER.sub(lambda found: values[found[2]], segment)
            + ("" if segment.startswith("{**") else ".")
            for segment in self._segments
        )[:-1]

    @property
    def runs_together(self) -> bool:
        """Whether nothing shows where one placeholder ends and the next begins."""
        free = _PLACEHOLDER.sub(lambda m: "-" if m[2] in self._named() else m[0], self.text)
        return bool(re.search(r"\}\{|\{\*\*\w+\}\.(\{\w+\}\.)*\{\*\*", free))

    def _named(self) -> dict[str, Sequence[str]]:
        domains = {name: self._domains.get(name) for name in self.variables}
        return {k: v for k, v in domains.items() if v is not None and not isinstance(v, type)}

    def _examples(self) -> Iterator[str]:
        """Names so general that a template which matches them matches all of this one's."""
        choices = []
        for name, spans in self.variables.items():
            if spans:
                choices.append(["", f"{_STAND_IN}.", f"{_STAND_IN}." * 9])
            else:
                other = ["90817263"] if name in self._domains else [_STAND_IN]
                choices.append(list(self._named().get(name, other)))
        for values in itertools.product(*choices):
            yield self.fill(dict(zip(self.variables, values)))

    def covers(self, other: Template) -> bool:
        return all(self.match(name) is not None for name in other._examples())

    def overlaps(self, other: Template) -> bool:
        """Whether some name fits both."""
        if not (
            _agree(self.text, other.text, "{") and _agree(self.text[::-1], other.text[::-1], "}")
        ):
            return False
        return any(_meet(*pair) for pair in itertools.product(self._tokens(), other._tokens()))

    def _tokens(self) -> Iterator[list[str]]:
        """As characters and classes: part, digit and any, which repeat where `*` follows."""
        named = self._named()
        for chosen in itertools.product(*named.values()):
            values, tokens = dict(zip(named, chosen)), list[str]()
            for segment in self._segments:
                first, *rest = _PLACEHOLDER.split(segment)
                if segment.startswith("{**"):
                    tokens.append("any*")
                    continue
                tokens += first
                for name, literal in zip(rest[1::3], rest[2::3]):
                    kind = "digit" if name in self._domains else "part"
                    tokens += [*values.get(name, (kind, f"{kind}*")), *literal]
                tokens.append(".")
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

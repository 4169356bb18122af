"""Applies rules to a checkpoint's names and shapes. No data is read."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from treekit._core.errors import Fault, tree_error
from treekit.checkpoint import _nesting
from treekit.checkpoint._entry import Checkpoint, Entry, name_path, short_names
from treekit.checkpoint._suggestions import Suggester
from treekit.checkpoint.rules import steps
from treekit.checkpoint.rules.rule import Rule, known_axes, parts, settings, templates
from treekit.checkpoint.rules.rules import Rules, label
from treekit.checkpoint.rules.steps import StepError
from treekit.checkpoint.rules.templates import Template
from treekit.checkpoint.storage.files import PastLimit


class Move(NamedTuple):
    """Names that become other names together. A drop has no targets."""

    sources: list[str]
    targets: list[str]
    rule: int | None  # Counted from 1.


class Plan(NamedTuple):
    result: Checkpoint
    moves: list[Move]
    faults: list[Fault]
    # Names that a faulty rule would have made, so that they aren't reported again as missing.
    unmade: list[Template]


class _Match(NamedTuple):
    source: int
    values: dict[str, str]
    name: str  # As matched, which may be an NNX variable's short name.


class _Applier:
    def __init__(self, number: int, rule: Rule) -> None:
        self.number, self.rule = number, rule
        self.label = label(number, rule.source)
        self.sources, self.targets = templates(settings(rule))
        self.concat, self.split = parts(rule.concat), parts(rule.split)
        self.axes = known_axes(rule)
        self.gathered = (rule.stack, self.concat and self.concat.variable)
        # The placeholders before the index say which list of layers a name is in.
        self.owners = re.findall(
            r"\{\**(\w+)\}", self.sources[0].text.split(f"{{{rule.stack}}}")[0]
        )
        self.is_one_to_one = not (rule.stack or rule.unstack or rule.concat or rule.split)

    def match(self, *spellings: str) -> _Match | None:
        for name, (index, source) in itertools.product(spellings, enumerate(self.sources)):
            if (values := source.match(name)) is not None:
                return _Match(index, values, name)
        return None

    def free(self, match: _Match) -> dict[str, str]:
        return {name: value for name, value in match.values.items() if name not in self.gathered}

    def apply(self, group: dict[str, _Match], entries: dict[str, Entry]) -> list[tuple[str, Entry]]:
        """The outputs of the names that differ only in what this rule gathers."""
        rule, first = self.rule, next(iter(group.values()))
        free = self.free(first)
        layers: list[dict[tuple[str, str], Entry]] = []
        layer_names = []
        for layer in self._layers(group, entries, free):
            layer_names.append(next(iter(layer)))
            layers.append(dict(self._transform(layer)))
            if layers[-1].keys() != layers[0].keys():
                raise StepError(f"{layer_names[0]} and {layer_names[-1]} unstack unequally")
        results = layers[0]
        if rule.stack:
            results = {
                key: steps.join({n: layer[key] for n, layer in zip(layer_names, layers)}, "stack")
                for key in results
            }
        if rule.target is None and len(group) == len(results) == 1:
            return [(next(iter(group)), entry) for entry in results.values()]
        scattered = (rule.unstack or "", self.split.variable if self.split else "")
        return [
            (target.fill({**free, **dict(zip(scattered, key))}), entry)
            for target in self.targets
            for key, entry in results.items()
        ]

    def _layers(
        self, group: dict[str, _Match], entries: dict[str, Entry], free: dict[str, str]
    ) -> list[dict[str, Entry]]:
        """For each index to stack, the parts to concatenate, by name."""
        stack, concat = self.rule.stack or "", self.concat.variable if self.concat else ""
        found: dict[tuple[int, str, int], str] = {}
        for name, (source, values, spelling) in group.items():
            if other := self.sources[source].other_match(spelling, values):
                cause = f"the name is ambiguous: it fits with {_show(values)} and {_show(other)}"
                raise StepError(cause, "Spell out more of the source.")
            place = (int(values.get(stack, 0)), values.get(concat, ""), source)
            if found.setdefault(place, name) != name:
                raise StepError(f"{found[place]} and {name} both have the index {place[0]}")
        count = 1 + max(index for index, _, _ in found)
        part_names = self.concat.names if self.concat else ("",)
        copies = range(len(self.sources))
        # Lazily, for the highest index may be anything.
        places = ((n, part, copy) for n in range(count) for part in part_names for copy in copies)
        absent = [
            self.sources[copy].fill({**free, stack: str(n), concat: part})
            for n, part, copy in itertools.islice((p for p in places if p not in found), 6)
        ]
        if absent:
            listed = ", ".join(absent[:5]) + (" and more" if absent[5:] else "")
            remedy = "stack needs every index from 0 up, concat every part, and a list every copy."
            raise StepError(f"missing {listed}", remedy)
        return [
            {
                found[n, part, 0]: steps.merge_copies(
                    {found[n, part, copy]: entries[found[n, part, copy]] for copy in copies}
                )
                for part in part_names
            }
            for n in range(count)
        ]

    def _transform(self, layer: dict[str, Entry]) -> Iterator[tuple[tuple[str, str], Entry]]:
        """Each result, under its unstacked index and its split name."""
        rule = self.rule
        rows = [steps.unstack(entry) if rule.unstack else [entry] for entry in layer.values()]
        if len(set(map(len, rows))) > 1:
            raise StepError(f"{' and '.join(layer)} unstack unequally")
        for index, row in enumerate(zip(*rows)):
            entry = row[0]
            if self.concat:
                entry = steps.join(dict(zip(layer, row)), "concat", self.concat.sizes)
            if rule.rearrange:
                entry = steps.rearrange(entry, rule.rearrange, self.axes)
            if rule.dtype:
                entry = steps.cast(entry, np.dtype(rule.dtype), next(iter(layer)))
            if self.split:
                for part, piece in zip(self.split.names, steps.split(entry, self.split)):
                    yield (str(index), part), piece
            else:
                yield (str(index), ""), entry


def _show(values: dict[str, str]) -> str:
    return ", ".join(f"{name}={value.rstrip('.')!r}" for name, value in values.items())


def plan(checkpoint: Checkpoint, rules: Rules, skipped: Collection[str] = ()) -> Plan:
    """The checkpoint that `rules` make, less the `skipped` names, and every fault on the way."""
    if not rules and not skipped:
        return Plan(checkpoint, [Move([name], [name], None) for name in checkpoint], [], [])
    appliers = [_Applier(number, rule) for number, rule in enumerate(rules, 1)]
    short = short_names(checkpoint)
    spellings = {name: (name, short[name]) if name in short else (name,) for name in checkpoint}
    unused = set(appliers)
    unmatched = []
    groups: dict[object, tuple[_Applier | None, dict[str, _Match]]] = {}
    for name in checkpoint:
        applier, match = _first_match(appliers, spellings[name])
        if applier is None or match is None:
            unmatched.append(name)
            key, match = name, _Match(0, {}, name)
        else:
            unused.discard(applier)
            key = (applier, frozenset(applier.free(match).items()))  # type: ignore[assignment]
        if name not in skipped:
            groups.setdefault(key, (applier, {}))[1][name] = match

    suggest = Suggester()
    broken = [applier for applier in appliers if applier in unused]
    faults = [_no_match(a, appliers, spellings, unmatched, suggest) for a in broken]
    if broken and checkpoint.nameless:
        faults.insert(0, nameless_fault(checkpoint))
    entries: dict[str, Entry] = {}
    origins: dict[str, str] = {}
    moves = []
    stacked: list[tuple[_Applier, dict[str, _Match]]] = []
    for applier, group in groups.values():
        first = next(iter(group))
        outputs = [] if applier else [(first, checkpoint.entries[first])]
        if applier and not applier.rule.drop:
            try:
                outputs = applier.apply(group, checkpoint.entries)
                stacked += [(applier, group)] if applier.rule.stack else []
            except StepError as error:
                cause = f"{applier.label}: {error.cause}."
                faults.append(Fault(name_path(first), cause, error.remedy))
                broken.append(applier)
        origin = f"{first} ({f'rule {applier.number}' if applier else 'unchanged'})"
        for name, entry in outputs:
            if name in entries:
                cause = f"both {origins[name]} and {origin} would get this name."
                faults.append(Fault(name_path(name), cause, "Rename or drop one of them."))
            entries[name], origins[name] = entry, origin
        moves.append(
            Move([*group], [name for name, _ in outputs], applier.number if applier else None)
        )

    faults += _short_stacks(stacked)

    def rename(name: str) -> str | None:
        applier, match = _first_match(appliers, (name,))
        if applier is None or match is None:
            return name
        is_renamed = applier.is_one_to_one and not applier.rule.drop
        return applier.targets[0].fill(match.values) if is_renamed else None

    for name in entries:
        try:
            _nesting.check_name(name)
        except PastLimit as error:
            raise tree_error(name_path(name), f"{error}.", "Give it a shorter name.") from None
    nesting = _nesting.renest(checkpoint.nesting, entries, rename)
    result = dataclasses.replace(checkpoint, entries=entries, nesting=nesting)
    unmade = [t for a in dict.fromkeys(broken) if not a.rule.drop for t in a.targets]
    return Plan(result, moves, faults, unmade)


def nameless_fault(checkpoint: Checkpoint) -> Fault:
    cause = f"{checkpoint.paths[0]} has no names, so rules see only positions: 0, 1, 2 and so on."
    remedy = (
        "Give every position its name with a rule; or load it without rules, like the model that "
        "it was saved from, and save that to give it names."
    )
    return Fault(None, cause, remedy)


def _short_stacks(stacked: list[tuple[_Applier, dict[str, _Match]]]) -> Iterator[Fault]:
    """Groups that end before another that one rule takes from the same list of layers."""
    lists: dict[object, list[tuple[int, str, _Applier, _Match]]] = {}
    for applier, group in stacked:
        depth, name = max(
            (1 + int(m.values[applier.rule.stack or ""]), n) for n, m in group.items()
        )
        free = applier.free(group[name])
        key = (applier, *map(free.get, applier.owners))
        lists.setdefault(key, []).append((depth, name, applier, group[name]))
    for groups in lists.values():
        full, deepest, *_ = max(groups, key=lambda group: group[0])
        for depth, name, applier, match in groups:
            if depth < full:
                values = {**match.values, applier.rule.stack or "": str(depth)}
                cause = (
                    f"{applier.label}: missing {applier.sources[match.source].fill(values)}, so "
                    f"this stacks to a depth of {depth}, and {deepest} to {full}."
                )
                remedy = "If only the first layers have it, give it a rule of its own before this."
                yield Fault(name_path(name), cause, remedy)


def _first_match(
    appliers: Iterable[_Applier], spellings: tuple[str, ...]
) -> tuple[_Applier | None, _Match | None]:
    for applier in appliers:
        if match := applier.match(*spellings):
            return applier, match
    return None, None


def _no_match(
    applier: _Applier,
    appliers: list[_Applier],
    spellings: Mapping[str, tuple[str, ...]],
    unmatched: list[str],
    suggest: Suggester,
) -> Fault:
    for name, forms in spellings.items():
        if applier.match(*forms) and (winner := _first_match(appliers, forms)[0]):
            cause = f"{applier.label} matches nothing that is left: {winner.label} takes {name}."
            return Fault(None, cause, "The first rule that matches wins: put the narrower first.")
    text = applier.sources[0].text
    # Judged without the placeholders, whose spelling says nothing about the names.
    hint = suggest(re.sub(r"\{[^}]*\}", "0", text), unmatched) or suggest(text, spellings)
    remedy = "Correct its source, or remove it."
    if "*" in re.sub(r"\{[^}]*\}", "", text):
        remedy = "A source has no wildcards: write {n} for a segment, or {**p} for any number."
    return Fault(None, f"{applier.label} matches nothing.{hint}", remedy)

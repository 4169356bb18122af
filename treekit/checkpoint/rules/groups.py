"""One rule at work: which names it takes, and what it makes of each group of them."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treekit._core import recipes
from treekit._core.dtypes import DType, is_inexact
from treekit._core.errors import TreeError
from treekit.checkpoint.model.casts import Computed
from treekit.checkpoint.model.entry import Entry
from treekit.checkpoint.model.lazy import Lazy, Shape
from treekit.checkpoint.rules import steps
from treekit.checkpoint.rules.compute import Computation, working_dtype
from treekit.checkpoint.rules.rule import (
    Rule,
    known_axes,
    label,
    listed,
    parts,
    settings,
    templates,
)
from treekit.checkpoint.rules.steps import refusal
from treekit.checkpoint.rules.templates import ANY_INDEX, BelowZero, Values

T = TypeVar("T")
Entries = Mapping[str, Entry]
# The names that make one index of a stack: for each part of a concat, one for each source.
_Layer = Sequence[Sequence[str]]


class Match(NamedTuple):
    source: int
    values: Values
    name: str  # As matched, which may be an NNX variable's short name.


class Applier:
    def __init__(self, prefix: str, number: int, rule: Rule) -> None:
        self.number, self.rule = number, rule
        self.label = label(prefix, number, rule.source)
        self.sources, self.targets = templates(settings(rule))
        self.stack, self.unstack = listed(rule.stack), listed(rule.unstack)
        self._concat, self._split = parts(rule.concat), parts(rule.split)
        self._gathered = (*self.stack, *(rule.concat or ()))
        self._free = [name for name in self.sources[0].variables if name not in self._gathered]
        self._scattered = (*self.unstack, *(rule.split or ()))
        self._dtype = None if rule.dtype is None else np.dtype(rule.dtype)
        self._computation = rule.compute and Computation(rule.compute, bool(rule.dtype), self.label)
        self._order = list(enumerate(self.sources))
        if rule.compute:  # `lora.{**p}.A.weight` fits `{**p}.weight` too, so it is tried first.
            self._order.sort(key=lambda pair: -sum(map(len, pair[1].literals)))

    def match(self, spellings: Sequence[str]) -> Match | None:
        for name in spellings:
            for index, source in self._order:
                if (values := source.match(name)) is not None:
                    return Match(index, values, name)
        return None

    def free(self, match: Match) -> Values:
        """The placeholders that tell one group of names from another."""
        return {name: match.values[name] for name in self._free}

    def group_of(self, match: Match) -> tuple[object, ...]:
        return self, *map(match.values.get, self._free)

    def partners(self, match: Match) -> list[str]:
        """The names that a `compute` needs beside its first source; none for any other name."""
        try:
            others = self.sources[1:] if self._computation and not match.source else []
            return [source.fill(match.values) for source in others]
        except BelowZero:
            return []

    def rename(self, match: Match) -> str | None:
        """Where a container goes, if this rule moves what is inside it as it is."""
        if self.rule.drop or self._gathered or self._scattered:
            return None
        try:
            is_first = not (self._computation and match.source)
            return self.targets[0].fill(match.values) if is_first else None
        except BelowZero:
            return None

    def indices(self, placeholder: str) -> range:
        bounds = (self.rule.range or {}).get(placeholder)
        return range(*bounds) if bounds else ANY_INDEX

    def apply(self, group: Mapping[str, Match], entries: Entries) -> list[tuple[str, Entry]]:
        """The outputs of the names that differ only in what this rule gathers."""
        try:
            outputs = self._apply(group, entries, self._dtype)
        except BelowZero as error:
            if error.template not in self.targets:
                remedy = "Start its range where that index is 0."
                raise refusal(f"its source {error}, which is below zero", remedy) from None
            name, _, scale, offset = error.slot
            bounds = [0, -(offset // scale)] if scale > 0 else [offset // -scale + 1, 1_000_000]
            remedy = (
                f"If those are to go, drop them with a rule before this one: source = "
                f'"{self.sources[0].text}", range = {{ {name} = {bounds} }}, drop = true'
            )
            raise refusal(f"its target {error}, which is below zero", remedy) from None
        if self._dtype is not None or not (self._computation or _computed(group, entries)):
            return outputs
        inputs = {name: entries[name] for name in group}
        again = functools.cache(functools.partial(self._apply, group, inputs))

        def remake(position: int, dtype: DType) -> Lazy:
            return again(dtype)[position][1].data

        return [
            (name, Entry(Computed(entry.data, functools.partial(remake, position)), entry.form))
            for position, (name, entry) in enumerate(outputs)
        ]

    def _apply(
        self, group: Mapping[str, Match], entries: Entries, dtype: DType | None
    ) -> list[tuple[str, Entry]]:
        if dtype is not None and (computed := _computed(group, entries)):
            entries = self._unrounded(group, entries, computed, dtype)
        free = self.free(next(iter(group.values())))
        lengths, layers = self._layers(group, free)
        made: dict[tuple[str, ...], dict[str, Entry]] = collections.defaultdict(dict)
        for layer in layers:
            for key, entry in self._transform(layer, entries, dtype):
                made[key][layer[0][0]] = entry
        every = next(iter(made.values()))
        first_name = next(iter(every))
        if odd := next((each for each in made.values() if len(each) < len(every)), None):
            lacking = next(name for name in every if name not in odd)
            raise refusal(f"{next(iter(odd))} and {lacking} unstack unequally")
        results = {
            key: steps.stack(each, lengths, self.rule.axis) if self.stack else each[first_name]
            for key, each in made.items()
        }
        is_whole = len(results) == 1 and (len(group) == 1 or not self._gathered)
        if self.rule.target is None and is_whole:
            return [(first_name, entry) for entry in results.values()]
        return [
            (target.fill({**free, **dict(zip(self._scattered, key))}), entry)
            for target in self.targets
            for key, entry in results.items()
        ]

    def _unrounded(
        self, names: Iterable[str], entries: Entries, computed: set[DType], dtype: DType
    ) -> Entries:
        """The inputs in the dtype that comes out, before a step hides that they are computed."""
        found = {name: entries[name] for name in names}
        for name, entry in found.items():
            wanted = (
                np.result_type(*map(working_dtype, (dtype, entry.data.dtype)))
                if self._computation
                else dtype
            )
            if entry.data.dtype in computed and is_inexact(wanted):
                found[name] = steps.cast(entry, wanted, name, self.label)
        return found

    def _layers(self, group: Mapping[str, Match], free: Values) -> tuple[Shape, Iterator[_Layer]]:
        """The lengths of the axes to stack, and the names at each index of them."""
        concat = self._concat.variable if self._concat else ""
        found: dict[tuple[Any, ...], str] = {}  # By its indices, its part and its source.
        for name, (source, values, spelling) in group.items():
            if other := self.sources[source].other_match(spelling, values):
                cause = f"the name is ambiguous: it fits with {_show(values)} and {_show(other)}"
                raise refusal(cause, "Spell out more of the source.")
            place = (*map(int, map(values.__getitem__, self.stack)), values.get(concat, ""), source)
            if found.setdefault(place, name) != name:
                shown = ", ".join(map(str, place[:-2] or values.values()))
                raise refusal(f"{found[place]} and {name} both have the index {shown}")
        spans = [
            range(self.indices(placeholder).start, 1 + max(indices))
            for placeholder, indices in zip(self.stack, zip(*found))
        ]
        part_names = self._concat.names if self._concat else ("",)
        sources = range(len(self.sources))
        if sources[1:] and not self._computation:  # A file may hold a tied weight only once.
            found = {
                (*place[:-1], s): name for place, name in found.items() for s in sources
            } | found
        # A name's index may be anything, and no more of a span than this is needed to find a gap.
        starts = [span[: len(found) + 6] for span in spans]
        places: Iterator[tuple[Any, ...]] = itertools.product(*starts, part_names, sources)
        if absent := list(itertools.islice(itertools.filterfalse(found.__contains__, places), 6)):
            names = [
                self.sources[s].fill({**free, **dict(zip(self.stack, map(str, i))), concat: part})
                for *i, part, s in absent
            ]
            raise self._missing(", ".join(names[:5]) + (" and more" if names[5:] else ""), group)
        ordered = list(map(found.__getitem__, itertools.product(*spans, part_names, sources)))
        return tuple(map(len, spans)), _in_runs(_in_runs(ordered, len(sources)), len(part_names))

    def _missing(self, names: str, group: Mapping[str, Match]) -> TreeError:
        if not self._computation or self._gathered:
            remedy = (
                "stack needs every index from 0 up, or from the start of a range; concat needs "
                "every part."
            )
            return refusal(f"missing {names}", remedy)
        if any(match.source for match in group.values()):
            remedy = "Correct the sources, or drop what is left over with a rule before this one."
        else:
            remedy = (
                "Correct the sources. A first source with no partner at all can go to a later "
                f'rule: source = "{self.sources[0].text}", target = "{self.targets[0].text}".'
            )
        return refusal(f"it has no partner for compute: missing {names}", remedy)

    def _transform(
        self, layer: _Layer, entries: Entries, dtype: DType | None
    ) -> Iterator[tuple[tuple[str, ...], Entry]]:
        """Each result, under its unstacked indices and its split name."""
        rule, name = self.rule, layer[0][0]
        for index, entry in self._combined(layer, entries, dtype):
            if rule.rearrange:
                entry = self._rearrange(entry)
            if rule.take:
                entry = steps.take(entry, rule.take)
            if rule.pad:
                entry = steps.pad(entry, rule.pad, rule.fill)
            if dtype is not None:
                entry = steps.cast(entry, dtype, name, self.label)
            if self._split:
                for part, piece in zip(self._split.names, steps.split(entry, self._split)):
                    yield (*index, part), piece
            else:
                yield index, entry

    def _combined(
        self, layer: _Layer, entries: Entries, dtype: DType | None
    ) -> list[tuple[tuple[str, ...], Entry]]:
        """The one tensor that a layer's names make, at each unstacked index."""
        if len(self.sources) == 1 and not (self._concat or self._computation or self.unstack):
            return [((), entries[layer[0][0]])]
        if self._computation:
            inputs = {each: entries[each] for names in layer for each in names}
        else:
            inputs = {
                names[0]: steps.merge_copies({n: entries[n] for n in names}) for names in layer
            }
        return [(index, self._combine(layer, row, dtype)) for index, row in self._rows(inputs)]

    def _rows(self, inputs: Entries) -> Iterator[tuple[tuple[str, ...], Entries]]:
        """The inputs at each unstacked index."""
        if not self.unstack:
            yield (), inputs
            return
        cuts = [steps.unstack(e, len(self.unstack), self.rule.axis) for e in inputs.values()]
        lengths = cuts[0][0]
        if any(other != lengths for other, _ in cuts):
            raise refusal(f"{' and '.join(inputs)} unstack unequally")
        spans = [self.indices(each)[:length] for each, length in zip(self.unstack, lengths)]
        for placeholder, span, length in zip(self.unstack, spans, lengths):
            if len(span) < length:
                cause = (
                    f"unstack makes {length} indices, and range has {len(span)} for {placeholder}"
                )
                raise refusal(cause, "Widen the range, or cut the axis with take in a pass before.")
        for index, row in zip(itertools.product(*spans), zip(*(rows for _, rows in cuts))):
            yield tuple(map(str, index)), dict(zip(inputs, row))

    def _combine(self, layer: _Layer, row: Entries, dtype: DType | None) -> Entry:
        def joined(source: int) -> Entry:
            pieces = {names[source]: row[names[source]] for names in layer}
            concat = self._concat
            return (
                steps.join(pieces, "concat", concat.sizes) if concat else pieces[layer[0][source]]
            )

        if not self._computation:
            return joined(0)
        keys = list(self.rule.source)
        sources = {key: joined(source) for source, key in enumerate(keys)}
        return self._computation.entry(sources, dict(zip(keys, layer[0])), dtype)

    @functools.cached_property
    def _rearrange(self) -> Callable[[Entry], Entry]:
        try:
            recipe = recipes.parse(str(self.rule.rearrange))
        except TreeError as error:
            _, cause, remedy = error.faults[0]
            raise refusal(f"rearrange: {cause.rstrip('.')}", remedy) from None
        return steps.rearranging(recipe, known_axes(self.rule, recipe))


def _computed(names: Iterable[str], entries: Entries) -> set[DType]:
    """The dtypes of those floats that an earlier pass or step has computed."""
    found = {data.dtype for name in names if type(data := entries[name].data) is Computed}
    return set(filter(is_inexact, found))


def _in_runs(items: Iterable[T], length: int) -> Iterator[tuple[T, ...]]:
    return zip(*[iter(items)] * length)


def _show(values: Values) -> str:
    return ", ".join(f"{name}={value.rstrip('.')!r}" for name, value in values.items())

"""One rule at work: which names it takes, and what it makes of each group of them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
# Where a name is in its group: its stacked indices, its part of a concat, and its source's number.
_Place = tuple[Any, ...]


class Match(NamedTuple):
    applier: Applier
    source: int
    values: Values
    name: str  # As matched, which may be an NNX variable's short name.


@dataclasses.dataclass(slots=True)
class Group:
    """The names that differ only in what a rule gathers."""

    applier: Applier
    free: Values  # The placeholders that tell it from the rule's other groups.
    names: list[str] = dataclasses.field(default_factory=list)
    places: dict[_Place, str] = dataclasses.field(default_factory=dict)
    error: TreeError | None = None  # Why some name has no place.


class Applier:
    def __init__(self, prefix: str, number: int, rule: Rule) -> None:
        self.number, self.rule = number, rule
        self.label = label(prefix, number, rule.source)
        self.sources, self.targets = templates(settings(rule))
        self.stack, self.unstack = listed(rule.stack), listed(rule.unstack)
        self._concat, self._split = parts(rule.concat), parts(rule.split)
        self._part = self._concat.variable if self._concat else ""
        self._gathered = (*self.stack, *(rule.concat or ()))
        self._free = tuple(x for x in self.sources[0].variables if x not in self._gathered)
        self._scattered = (*self.unstack, *(rule.split or ()))
        self._dtype = None if rule.dtype is None else np.dtype(rule.dtype)
        self._computation = rule.compute and Computation(rule.compute, bool(rule.dtype), self.label)
        self._combines = bool(self.sources[1:] or self._concat or rule.compute or self.unstack)
        has_more = self._combines or rule.take or rule.pad or rule.split
        self._is_plain_stack = bool(self.stack and rule.rearrange and not has_more)
        self.is_one_to_one = rule.drop or not (self._combines or self.stack or self._split)
        self._order: Sequence[int] = range(len(self.sources))
        if rule.compute:  # `lora.{**p}.A.weight` fits `{**p}.weight` too, so it is tried first.
            self._order = sorted(self._order, key=lambda k: -len("".join(self.sources[k].literals)))

    def match(self, spellings: Sequence[str]) -> Match | None:
        for name in spellings:
            for index in self._order:
                if (values := self.sources[index].match(name)) is not None:
                    return Match(self, index, values, name)
        return None

    def gather(self, name: str, match: Match, groups: dict[object, Any]) -> None:
        """Puts a name in its group. Only its place is kept, which the cycle collector ignores."""
        values = match.values
        key = (self.number, *map(values.get, self._free))
        if (group := groups.get(key)) is None:
            group = groups[key] = Group(self, {x: values[x] for x in self._free if x in values})
        group.names.append(name)
        place = (*[int(values[x]) for x in self.stack], values.get(self._part, ""), match.source)
        group.error = group.error or self._ambiguity(match)
        if not group.error and (earlier := group.places.setdefault(place, name)) != name:
            shown = ", ".join(map(str, place[:-2] or values.values()))
            group.error = refusal(f"{earlier} and {name} both have the index {shown}")

    def _ambiguity(self, match: Match) -> TreeError | None:
        if other := self.sources[match.source].other_match(match.name, match.values):
            cause = f"the name is ambiguous: it fits with {_show(match.values)} and {_show(other)}"
            return refusal(cause, "Spell out more of the source.")
        return None

    def name_at(self, group: Group, place: _Place) -> str:
        *indices, part, source = place
        stacked = dict(zip(self.stack, map(str, indices)))
        return self.sources[source].fill({**group.free, **stacked, self._part: part})

    def partners(self, match: Match) -> list[str]:
        """The names that a `compute` needs beside its first source; none for any other name."""
        try:
            others = self.sources[1:] if self._computation and not match.source else []
            return [source.fill(match.values) for source in others]
        except BelowZero:
            return []

    def rename(self, match: Match) -> str | None:
        """Where a container goes, if this rule moves what is inside it as it is."""
        is_partner = self._computation and match.source
        if self.rule.drop or self._gathered or self._scattered or is_partner:
            return None
        try:
            return self.targets[0].fill(match.values)
        except BelowZero:
            return None

    def indices(self, placeholder: str) -> range:
        bounds = (self.rule.range or {}).get(placeholder)
        return range(*bounds) if bounds else ANY_INDEX

    def apply_to_one(self, match: Match, name: str, entry: Entry) -> list[tuple[str, Entry]]:
        """A rule that `is_one_to_one` needs no group, unless an earlier pass computed the entry."""
        if self.rule.drop:
            return []
        if error := self._ambiguity(match):
            raise error
        entry = self._steps(entry, name, self._dtype)
        if self.rule.target is None:
            return [(name, entry)]
        return [(target.fill(match.values), entry) for target in self.targets]

    def below_zero(self, error: BelowZero) -> TreeError:
        if error.template not in self.targets:
            remedy = "Start its range where that index is 0."
            return refusal(f"its source {error}, which is below zero", remedy)
        name, _, scale, offset = error.slot
        bounds = [0, -(offset // scale)] if scale > 0 else [offset // -scale + 1, 1_000_000]
        remedy = (
            f"If those are to go, drop them with a rule before this one: source = "
            f'"{self.sources[0].text}", range = {{ {name} = {bounds} }}, drop = true'
        )
        return refusal(f"its target {error}, which is below zero", remedy)

    def apply(self, group: Group, entries: Entries) -> list[tuple[str, Entry]]:
        """What the rule makes of a group, given just its own `entries`."""
        if group.error:
            raise group.error
        outputs = self._apply(group, entries, self._dtype)
        if self._dtype is not None or not (self._computation or _computed(entries)):
            return outputs
        again = functools.cache(functools.partial(self._apply, group, entries))

        def remake(position: int, dtype: DType) -> Lazy:
            return again(dtype)[position][1].data

        return [
            (name, Entry(Computed(entry.data, functools.partial(remake, position)), entry.form))
            for position, (name, entry) in enumerate(outputs)
        ]

    def _apply(
        self, group: Group, entries: Entries, dtype: DType | None
    ) -> list[tuple[str, Entry]]:
        if dtype is not None and (computed := _computed(entries)):
            entries = self._unrounded(entries, computed, dtype)
        lengths, layers = self._layers(group)
        if self._is_plain_stack and dtype is None and _are_alike(entries.values()):
            arrays = [entries[layer[0][0]].data for layer in layers]
            stacked = steps.stack_rearranged(arrays, self._rearrange, lengths, self.rule.axis)
            return [(target.fill(group.free), stacked) for target in self.targets]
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
        is_whole = len(results) == 1 and (len(entries) == 1 or not self._gathered)
        if self.rule.target is None and is_whole:
            return [(first_name, entry) for entry in results.values()]
        return [
            (target.fill({**group.free, **dict(zip(self._scattered, key))}), entry)
            for target in self.targets
            for key, entry in results.items()
        ]

    def _unrounded(self, entries: Entries, computed: set[DType], dtype: DType) -> Entries:
        """The inputs in the dtype that comes out, before a step hides that they are computed."""
        found = dict(entries)
        for name, entry in entries.items():
            wanted = dtype
            if self._computation:
                wanted = np.result_type(working_dtype(dtype), working_dtype(entry.data.dtype))
            if entry.data.dtype in computed and is_inexact(wanted):
                found[name] = steps.cast(entry, wanted, name, self.label)
        return found

    def _layers(self, group: Group) -> tuple[Shape, Iterator[_Layer]]:
        """The lengths of the axes to stack, and the names at each index of them."""
        found = group.places
        spans = [
            range(self.indices(placeholder).start, 1 + max(place[k] for place in found))
            for k, placeholder in enumerate(self.stack)
        ]
        part_names = self._concat.names if self._concat else ("",)
        sources = range(len(self.sources))
        if sources[1:] and not self._computation:  # A file may hold a tied weight only once.
            copies = {(*place[:-1], s): name for place, name in found.items() for s in sources}
            found = copies | found
        # A name's index may be anything, and no more of a span than this is needed to find a gap.
        starts = [span[: len(found) + 6] for span in spans]
        places: Iterator[_Place] = itertools.product(*starts, part_names, sources)
        if absent := list(itertools.islice(itertools.filterfalse(found.__contains__, places), 6)):
            names = [self.name_at(group, place) for place in absent]
            raise self._missing(", ".join(names[:5]) + (" and more" if names[5:] else ""), group)
        ordered = list(map(found.__getitem__, itertools.product(*spans, part_names, sources)))
        return tuple(map(len, spans)), _in_runs(_in_runs(ordered, len(sources)), len(part_names))

    def _missing(self, names: str, group: Group) -> TreeError:
        if not self._computation or self._gathered:
            remedy = (
                "stack needs every index from 0 up, or from the start of a range; concat needs "
                "every part."
            )
            return refusal(f"missing {names}", remedy)
        if any(source for *_, source in group.places):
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
        name = layer[0][0]
        rows = self._combined(layer, entries, dtype) if self._combines else [((), entries[name])]
        for index, row in rows:
            entry = self._steps(row, name, dtype)
            if self._split:
                for part, piece in zip(self._split.names, steps.split(entry, self._split)):
                    yield (*index, part), piece
            else:
                yield index, entry

    def _steps(self, entry: Entry, name: str, dtype: DType | None) -> Entry:
        """Those that make one tensor of one."""
        rule = self.rule
        if rule.rearrange:
            entry = self._rearrange(entry)
        if rule.take:
            entry = steps.take(entry, rule.take)
        if rule.pad:
            entry = steps.pad(entry, rule.pad, rule.fill)
        return entry if dtype is None else steps.cast(entry, dtype, name, self.label)

    def _combined(
        self, layer: _Layer, entries: Entries, dtype: DType | None
    ) -> list[tuple[tuple[str, ...], Entry]]:
        """The one tensor that a layer's names make, at each unstacked index."""
        if self._computation:
            inputs = {each: entries[each] for names in layer for each in names}
        else:
            inputs = {x[0]: steps.merge_copies({name: entries[name] for name in x}) for x in layer}
        rows = self._unstacked(inputs) if self.unstack else [((), inputs)]
        return [(index, self._combine(layer, row, dtype)) for index, row in rows]

    def _unstacked(self, inputs: Entries) -> Iterator[tuple[tuple[str, ...], Entries]]:
        """The inputs at each index."""
        cuts = [steps.unstack(e, len(self.unstack), self.rule.axis) for e in inputs.values()]
        lengths = cuts[0][0]
        if any(other != lengths for other, _ in cuts):
            raise refusal(f"{' and '.join(inputs)} unstack unequally")
        spans = [self.indices(each)[:length] for each, length in zip(self.unstack, lengths)]
        for index, span, length in zip(self.unstack, spans, lengths):
            if len(span) < length:
                cause = f"unstack makes {length} indices, and range has {len(span)} for {index}"
                raise refusal(cause, "Widen the range, or cut the axis with take in a pass before.")
        for place, row in zip(itertools.product(*spans), zip(*(rows for _, rows in cuts))):
            yield tuple(map(str, place)), dict(zip(inputs, row))

    def _combine(self, layer: _Layer, row: Entries, dtype: DType | None) -> Entry:
        def joined(source: int) -> Entry:
            pieces = {names[source]: row[names[source]] for names in layer}
            if self._concat:
                return steps.join(pieces, "concat", self._concat.sizes)
            return pieces[layer[0][source]]

        if not self._computation:
            return joined(0)
        keys = list(self.rule.source)
        sources = {key: joined(source) for source, key in enumerate(keys)}
        return self._computation.entry(sources, dict(zip(keys, layer[0])), dtype)

    @functools.cached_property
    def _rearrange(self) -> steps.Step:
        try:
            recipe = recipes.parse(str(self.rule.rearrange))
        except TreeError as error:
            _, cause, remedy = error.faults[0]
            raise refusal(f"rearrange: {cause.rstrip('.')}", remedy) from None
        return steps.rearranging(recipe, known_axes(self.rule, recipe))


def _computed(entries: Entries) -> set[DType]:
    """The dtypes of those floats that an earlier pass or step has computed."""
    found = {entry.data.dtype for entry in entries.values() if type(entry.data) is Computed}
    return set(filter(is_inexact, found))


def _are_alike(entries: Iterable[Entry]) -> bool:
    kinds = {(entry.form, entry.data.shape, entry.data.dtype) for entry in entries}
    return [form for form, _, _ in kinds] == ["array"]


def _in_runs(items: Iterable[T], length: int) -> Iterator[tuple[T, ...]]:
    return zip(*[iter(items)] * length)


def _show(values: Values) -> str:
    return ", ".join(f"{name}={value.rstrip('.')!r}" for name, value in values.items())

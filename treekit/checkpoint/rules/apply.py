"""Applies rules to a checkpoint's names and shapes. No data is read."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treekit._core.errors import Fault, Suggester, TreeError, tree_error
from treekit._core.numbered import fold_names
from treekit.checkpoint.model import nesting
from treekit.checkpoint.model.casts import Computed
from treekit.checkpoint.model.entry import IN_MEMORY, Checkpoint, Entry, name_path
from treekit.checkpoint.rules.groups import Applier, Group, Match
from treekit.checkpoint.rules.rule import Pass, Rule, pass_prefix
from treekit.checkpoint.rules.rules import Rules, passes_of
from treekit.checkpoint.rules.templates import BelowZero, Template, TemplateIndex
from treekit.checkpoint.storage.limits import MAX_DEPTH, MAX_ENTRIES, PastLimit, check_name

_FAULTS_OF_A_KIND = 20
# In the checkpoint's order. A name that needs no group is its own key, and has its match, if any.
_Groups = dict[Any, Group | Match | None]


class Move(NamedTuple):
    """Tensors that become other tensors together. A drop has no targets."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    applier: Applier | None


class Applied(NamedTuple):
    result: Checkpoint
    moves: list[list[Move]]  # For each pass; none at all if there was nothing to apply.
    faults: list[Fault]
    # Names that a faulty rule would have made, so that they aren't reported again as missing.
    unmade: list[Template]
    # For each pass, what it saw, and where it would move a node of any name, if anywhere.
    passes: Sequence[tuple[Checkpoint, Callable[[str], str | None]]] = ()

    @property
    def source(self) -> Checkpoint:
        return self.passes[0][0] if self.passes else self.result

    def origins(self) -> dict[str, Collection[str]]:
        """For each name that the moves leave, the source's names that it is made of."""
        found: dict[str, Collection[str]] = {name: (name,) for name in self.source}
        for moves in self.moves:
            before, found = found, {}
            for move in moves:
                origin = {name for each in move.sources for name in before[each]}
                found.update(dict.fromkeys(move.targets, origin))
        return found

    def made_by(self) -> dict[str, list[Rule]]:
        """For each name that the moves leave, the rules that had a part in it, in order."""
        found: dict[str, list[Rule]] = {name: [] for name in self.source}
        for moves in self.moves:
            before, found = found, {}
            for sources, targets, applier in moves:
                used = [rule for name in sources for rule in before[name]]
                found.update(dict.fromkeys(targets, [*used, applier.rule] if applier else used))
        return found


def apply_rules(
    checkpoint: Checkpoint, rules: Rules, skipped: Collection[str] = (), nests: bool = True
) -> Applied:
    """The checkpoint that `rules` make, less the `skipped` names, and every fault on the way.

    Unless it `nests`, the result has only names.
    """
    passes = passes_of(rules)
    moves: list[list[Move]] = []
    renamings = []
    if passes == (Pass(()),) and not skipped:
        return Applied(checkpoint, moves, [], [])
    for number, each in enumerate(passes, 1):
        run = _PassRun(checkpoint, each, pass_prefix(number, len(passes)), () if moves else skipped)
        renamings.append((checkpoint, run.rename))
        checkpoint = run.result(nests)
        moves.append(run.moves)
        if run.faults:  # A later pass would only report their consequences.
            unmade = [t for applier in run.broken if not applier.rule.drop for t in applier.targets]
            if number < len(passes):
                checkpoint = dataclasses.replace(checkpoint, entries={}, nesting=nesting.FLAT)
                unmade = [Template("{**anything}", {})]
            return Applied(checkpoint, moves, run.faults, unmade, renamings)
    return Applied(checkpoint, moves, [], [], renamings)


class _PassRun:
    """One pass over one checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, each: Pass, prefix: str, skipped: Collection[str]
    ) -> None:
        self._checkpoint, self._prefix, self._skipped = checkpoint, prefix, skipped
        self._is_strict = each.strict
        self._appliers = [Applier(prefix, n, rule) for n, rule in enumerate(each.rules, 1)]
        self._index = TemplateIndex(
            (n, source) for n, applier in enumerate(self._appliers) for source in applier.sources
        )
        self._short = {name: short for short, name in checkpoint.long_names.items()}
        self.moves: list[Move] = []
        self.faults: list[Fault] = []
        self.broken: dict[Applier, None] = {}

    def result(self, nests: bool) -> Checkpoint:
        entries = self._entries(self._groups())
        if len(entries) > MAX_ENTRIES:
            cause = f"the rules make {len(entries):,} names, past the limit of {MAX_ENTRIES:,}."
            raise tree_error(None, cause, "Unstack fewer axes.")
        for name in (name for name in entries if len(name) >= MAX_DEPTH):
            try:
                check_name(name)
            except PastLimit as error:
                raise tree_error(name_path(name), f"{error}.", "Give it a shorter name.") from None
        old = self._checkpoint
        is_flat = old.format == IN_MEMORY and self._appliers and _holds_flat_dicts(old.nesting)
        containers = self._renested(entries) if nests and not is_flat else nesting.FLAT
        return dataclasses.replace(old, entries=entries, nesting=containers)

    def _renested(self, names: Collection[str]) -> nesting.Nesting:
        old = self._checkpoint.nesting
        new = nesting.renest(old, names, self.rename)
        if type(new) is dict and nesting.are_positions(new):
            # A sequence whose prefix a rule takes off is still a sequence, now at the root.
            for name, _, node in nesting.nodes(old):
                if name and type(node) in (list, tuple) and self.rename(name) == "":
                    return nesting.as_sequence(new, node)
        return new

    def _matches(self, name: str, only_first: bool = False) -> list[Match]:
        spellings, found = (name, self._short[name]) if name in self._short else (name,), []
        for number in self._index.candidates(*spellings):
            if match := self._appliers[number].match(spellings):
                found.append(match)
                if only_first and not match.applier.rule.compute:
                    break
        return found

    def _is_alone(self, match: Match) -> bool:
        """Whether this is a `compute`'s first source, and none of the others is there."""
        long_names, entries = self._checkpoint.long_names, self._checkpoint.entries
        partners = [long_names.get(name, name) for name in match.applier.partners(match)]
        return bool(partners) and not any(n in entries and n not in self._skipped for n in partners)

    def _winner(self, name: str) -> Match | None:
        if len(found := self._matches(name, only_first=True)) < 2:
            return found[0] if found else None
        return next(itertools.filterfalse(self._is_alone, found), found[0])

    def rename(self, name: str) -> str | None:
        if name in self._skipped:
            return None
        winner = self._winner(name)
        return name if winner is None else winner.applier.rename(winner)

    def _groups(self) -> _Groups:
        unused, unmatched = dict.fromkeys(self._appliers), []
        groups: _Groups = {}
        for name, entry in self._checkpoint.items():
            if winner := self._winner(name):
                unused.pop(applier := winner.applier, None)
            if name in self._skipped:
                self.moves.append(Move((name,), (), None))
            elif not winner:
                unmatched.append(name)
                groups[name] = None
            elif applier.is_one_to_one and (type(entry.data) is not Computed or applier.rule.drop):
                groups[name] = winner
            else:
                applier.gather(name, winner, groups)
        if unused:
            self.faults += self._unused_faults(list(unused), unmatched)
            self.broken.update(unused)
        if self._is_strict:
            self.faults += _strict_faults(unmatched, self._prefix)
        return groups

    def _entries(self, groups: _Groups) -> dict[str, Entry]:
        before = self._checkpoint.entries
        entries: dict[str, Entry] = {}
        makers: dict[str, Move] = {}
        failures: dict[tuple[Applier, str], list[Fault]] = {}
        stacked: list[Group] = []
        for key, group in groups.items():
            names, outputs = tuple(group.names) if isinstance(group, Group) else (key,), []
            try:
                if isinstance(group, Group):
                    outputs = group.applier.apply(group, {name: before[name] for name in names})
                    stacked += [group] if group.applier.stack else []
                elif group:
                    outputs = group.applier.apply_to_one(group, key, before[key])
                else:
                    outputs = [(key, before[key])]
            except (TreeError, BelowZero) as error:
                assert group
                applier = group.applier
                refused = applier.below_zero(error) if isinstance(error, BelowZero) else error
                _, cause, remedy = refused.faults[0]
                fault = Fault(name_path(names[0]), f"{applier.label}: {cause}.", remedy)
                failures.setdefault((applier, remedy), []).append(fault)
                self.broken[applier] = None
            move = Move(names, tuple(dict(outputs)), group.applier if group else None)
            self.moves.append(move)
            for name, entry in outputs:
                if name in entries:
                    both = " and ".join(map(self._origin, (makers[name], move)))
                    cause = f"both {both} would get this name."
                    self.faults.append(Fault(name_path(name), cause, "Rename or drop one of them."))
                entries[name], makers[name] = entry, move
            if len(entries) > MAX_ENTRIES:
                break
        for (applier, remedy), faults in failures.items():
            self.faults += faults[:_FAULTS_OF_A_KIND]
            if more := len(faults[_FAULTS_OF_A_KIND:]):
                self.faults.append(Fault(None, f"{applier.label}: and {more:,} more.", remedy))
        self.faults += _short_stacks(stacked)
        return entries

    def _origin(self, move: Move) -> str:
        rule = f"{self._prefix}rule {move.applier.number}" if move.applier else "unchanged"
        return f"{move.sources[0]} ({rule})"

    def _unused_faults(self, unused: list[Applier], unmatched: list[str]) -> Iterator[Fault]:
        lost: dict[Applier, tuple[str, Match]] = {}
        for name in self._checkpoint:
            for match in self._matches(name):
                lost.setdefault(match.applier, (name, match))
        suggest = Suggester()
        for applier in unused:
            if applier not in lost:
                yield _no_match(applier, unmatched, self._checkpoint, suggest)
                continue
            name, match = lost[applier]
            if self._is_alone(match):
                partner = applier.partners(match)[0]
                hint = suggest(partner, self._checkpoint)
                cause = f"no source has a partner for compute. {name} needs {partner}.{hint}"
                yield Fault(None, f"{applier.label}: {cause}", "Correct its sources, or remove it.")
            elif winner := self._winner(name):
                cause = f"matches nothing that is left: {winner.applier.label} takes {name}."
                remedy = "The first rule that matches wins: put the narrower first."
                yield Fault(None, f"{applier.label} {cause}", remedy)


def _holds_flat_dicts(root: object) -> bool:
    """Whether this is `state_dict`s in dicts, whose dotted names should stay whole."""
    keys = nesting.keys_in(root)
    if not all(isinstance(key, str) for key in keys) or "." not in "".join(map(str, keys)):
        return False
    return all(x is nesting.LEAF or (isinstance(x, dict) and x) for _, _, x in nesting.nodes(root))


def _no_match(
    applier: Applier, unmatched: list[str], names: Mapping[str, Entry], suggest: Suggester
) -> Fault:
    text = applier.sources[0].text
    # Judged without the placeholders, whose spelling says nothing about the names.
    hint = suggest(re.sub(r"\{[^}]*\}", "0", text), unmatched) or suggest(text, names)
    remedy = f"Correct its source{' or its range' * bool(applier.rule.range)}, or remove it."
    if "*" in re.sub(r"\{[^}]*\}", "", text):
        remedy = "A source has no wildcards: write {n} for a segment, or {**p} for any number."
    return Fault(None, f"{applier.label} matches nothing.{hint}", remedy)


def _strict_faults(unmatched: Sequence[str], prefix: str) -> Iterator[Fault]:
    remedy = (
        "Give each a rule, if only one with a source and nothing else, which keeps it as it is."
    )
    for label, indices in fold_names(unmatched):
        first = unmatched[indices[0]]
        others = f", or any other of {label}" if label != first else ""
        cause = f"{prefix}no rule matches it{others}, and the rules are strict."
        yield Fault(name_path(first), cause, remedy)


def _short_stacks(stacked: list[Group]) -> Iterator[Fault]:
    """Groups that end before another that one rule takes from the same list of layers."""
    lists: dict[tuple[Applier, int, tuple[str | None, ...]], list[Group]] = {}
    for group in stacked:
        names = [slot.name for slot in group.applier.sources[0].slots]
        for axis, index in enumerate(group.applier.stack):
            # The placeholders before the index say which list of layers a name is in.
            owners = tuple(map(group.free.get, names[: names.index(index)]))
            lists.setdefault((group.applier, axis, owners), []).append(group)
    for (applier, axis, _), groups in lists.items():
        lasts = [max((p[axis], name, p) for p, name in group.places.items()) for group in groups]
        full, deepest, _place = max(lasts, key=lambda last: last[0])
        start = applier.indices(applier.stack[axis]).start
        for group, (last, name, place) in zip(groups, lasts):
            if last < full:
                absent = applier.name_at(group, (*place[:axis], last + 1, *place[axis + 1 :]))
                cause = (
                    f"{applier.label}: missing {absent}, so this stacks to a depth of "
                    f"{last + 1 - start}, and {deepest} to {full + 1 - start}."
                )
                remedy = "If only the first layers have it, give it a rule of its own before this."
                yield Fault(name_path(name), cause, remedy)

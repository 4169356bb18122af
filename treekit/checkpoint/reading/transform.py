"""A checkpoint less what is skipped, and through the rules."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection

from treekit._core.errors import Fault, Suggester
from treekit._core.paths import Path, show_value
from treekit._core.selection import Choice, Picked, Selector, choices_in, pick_names
from treekit.checkpoint.formats import FORMATS
from treekit.checkpoint.model import nesting
from treekit.checkpoint.model.entry import Checkpoint, Like
from treekit.checkpoint.rules.apply import Applied, apply_rules
from treekit.checkpoint.rules.rule import listed
from treekit.checkpoint.rules.rules import Rules, RulesLike, as_rules, passes_of


def transform(
    source: Checkpoint, given: RulesLike, skip: Selector, like: Like | None, faults: list[Fault]
) -> Applied:
    """Under names that `like` can find, as far as the source's format can see to that."""
    rules = None if given is None else as_rules(given)
    row = None if source.format_state is None else FORMATS[source.format]
    if row:
        first = passes_of(rules)[0].rules if rules else ()  # Only that sees the source's own names.
        sources = [name for rule in first for name in listed(rule.source)]
        spelt = sources or (like.names if like else ())
        source = row.respell(source, [name for name in spelt if not name.startswith("{")])
    applied = Applied(source, [], [], [])
    if rules is not None or not is_nothing(skip):
        nests = like is None or row is not None  # If not, `like` has the only containers needed.
        applied = _apply(source, Rules() if rules is None else rules, skip, nests)
        faults += applied.faults
    return applied._replace(result=row.align(applied.result, like, faults)) if row else applied


def _apply(source: Checkpoint, rules: Rules, skip: Selector, nests: bool) -> Applied:
    """A pattern that picks none of the source's names is tried on those that the rules make."""
    if is_nothing(skip):
        return apply_rules(source, rules, (), nests)
    choices = choices_in(skip, functools.partial(pick_names, source.entries))
    early, skipped = _skipped_names(source, choices)
    applied = apply_rules(source, rules, skipped, nests)
    if not early.unmatched:
        return applied
    late, skipped = _skipped_names(applied.result, early.unmatched)
    applied.faults.extend(unmatched_faults(late, "skip", source))
    last = apply_rules(applied.result, Rules(), skipped)
    moves, passes = applied.moves + last.moves, [*applied.passes, *last.passes]
    return applied._replace(result=last.result, moves=moves, passes=passes)


def _skipped_names(checkpoint: Checkpoint, choices: list[Choice]) -> tuple[Picked, set[str]]:
    """The names to leave out. A part takes its `None`s and empty containers with it."""
    picked = pick_names(checkpoint.entries, choices)
    names = set(itertools.compress(checkpoint, picked.marks))
    patterns = [c for c in choices if isinstance(c, str | Path) and c not in picked.unmatched]
    empty = {name: 0 for name, _, node in nesting.nodes(checkpoint.nesting) if name and not node}
    if patterns and empty:
        names.update(itertools.compress(empty, pick_names(empty, patterns).marks))
    return picked, names


def unmatched_faults(picked: Picked, argument: str, names: Collection[str]) -> list[Fault]:
    """A fault for each part of `keep` or `skip` that picks none of `names`."""
    patterns = [choice for choice in picked.unmatched if isinstance(choice, str | Path)]
    others: list[Choice] = [c for c in picked.unmatched if not isinstance(c, str | Path)]
    suggest, nodes = Suggester(), nesting.node_names(names if patterns else ())

    def hint(pattern: str) -> str:
        # With at=, it is easy to leave the prefix on.
        ends = [name for name in nodes if pattern.endswith(f".{name}")]
        return suggest(pattern, nodes) or (f" Did you mean {max(ends, key=len)!r}?" if ends else "")

    causes = (f"{argument}={show_value(p, 200)} picks nothing.{hint(str(p))}" for p in patterns)
    faults = [Fault(None, cause, "Correct the pattern, or remove it.") for cause in causes]
    return faults + picked._replace(unmatched=others).unmatched_faults(argument)


def is_nothing(selector: Selector) -> bool:
    return isinstance(selector, list | tuple) and not isinstance(selector, Path) and not selector

"""What `load` and `convert` read: a path or a tree, less what is skipped, through the rules."""

from __future__ import annotations

import functools
import io
import itertools
import os
from collections.abc import Collection

from treekit._core.errors import Fault, tree_error
from treekit._core.paths import Path, show_value
from treekit._core.selection import Choice, Picked, Selector, choices_in, pick_names
from treekit.checkpoint.model import nesting
from treekit.checkpoint.model.entry import Checkpoint
from treekit.checkpoint.model.subtrees import At, subtree
from treekit.checkpoint.model.suggestions import Suggester, node_names
from treekit.checkpoint.reading import locate
from treekit.checkpoint.reading.from_tree import from_tree
from treekit.checkpoint.rules.apply import Applied, apply_rules
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.storage.limits import PastLimit
from treekit.checkpoint.storage.url import StorageOptions


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def open_source(
    source: object, at: At = None, storage_options: StorageOptions = None, registry: str = "auto"
) -> Checkpoint:
    """A path, an opened checkpoint, or a tree that may hold opened checkpoints."""
    if isinstance(source, str | bytes | os.PathLike):
        return locate.open(os.fsdecode(source), at=at, storage_options=storage_options)
    if isinstance(source, Checkpoint):
        return subtree(source, at)
    if source is None or isinstance(source, int | float | io.IOBase):
        cause = f"expected a path or a tree, got {type(source).__name__}."
        raise tree_error(None, cause, "Pass a str, a Path, or a tree of arrays.")
    try:
        return subtree(from_tree(source, registry), at)
    except PastLimit as error:
        raise tree_error(None, f"the tree can't be read: {error}.", "Use a part of it.") from None


def idle_faults(picked: Picked, argument: str, names: Collection[str]) -> list[Fault]:
    """A fault for each part of `keep` or `skip` that picks none of `names`."""
    patterns = [choice for choice in picked.idle if isinstance(choice, str | Path)]
    others: list[Choice] = [c for c in picked.idle if not isinstance(c, str | Path)]
    suggest, nodes = Suggester(), node_names(names if patterns else ())

    def hint(pattern: str) -> str:
        # With at=, it is easy to leave the prefix on.
        ends = [name for name in nodes if pattern.endswith(f".{name}")]
        return suggest(pattern, nodes) or (f" Did you mean {max(ends, key=len)!r}?" if ends else "")

    causes = (f"{argument}={show_value(p, 200)} picks nothing.{hint(str(p))}" for p in patterns)
    faults = [Fault(None, cause, "Correct the pattern, or remove it.") for cause in causes]
    return faults + picked._replace(idle=others).idle_faults(argument)


def is_nothing(selector: Selector) -> bool:
    return isinstance(selector, list | tuple) and not isinstance(selector, Path) and not selector


def apply_skipping(source: Checkpoint, rules: Rules, skip: Selector) -> Applied:
    """A pattern that picks none of the source's names is tried on those that the rules make."""
    if is_nothing(skip):
        return apply_rules(source, rules)
    choices = choices_in(skip, functools.partial(pick_names, source.entries), prefer_patterns=True)
    early, skipped = _skipped(source, choices)
    applied = apply_rules(source, rules, skipped)
    if not early.idle:
        return applied
    late, skipped = _skipped(applied.result, early.idle)
    applied.faults.extend(idle_faults(late, "skip", source))
    last = apply_rules(applied.result, Rules(), skipped)
    return applied._replace(result=last.result, moves=applied.moves + last.moves)


def _skipped(checkpoint: Checkpoint, choices: list[Choice]) -> tuple[Picked, set[str]]:
    """The names to leave out. A part takes its `None`s and empty containers with it."""
    picked = pick_names(checkpoint.entries, choices)
    names = set(itertools.compress(checkpoint, picked.marks))
    patterns = [c for c in choices if isinstance(c, str | Path) and c not in picked.idle]
    empty = {name: 0 for name, _, node in nesting.nodes(checkpoint.nesting) if name and not node}
    if patterns and empty:
        names.update(itertools.compress(empty, pick_names(empty, patterns).marks))
    return picked, names

"""What `load` and `convert` read: a path or a tree, less what is skipped, through the rules."""

from __future__ import annotations

import io
import os

from treekit._core.errors import Fault, tree_error
from treekit._core.paths import Path, show_value
from treekit._core.patterns import Selector, mark_leaves, selectors
from treekit.checkpoint import _open
from treekit.checkpoint._entry import Checkpoint
from treekit.checkpoint._subtrees import At, subtree
from treekit.checkpoint._suggestions import Suggester, node_names
from treekit.checkpoint._trees import from_tree
from treekit.checkpoint.rules.apply import Applied, apply_rules
from treekit.checkpoint.rules.rules import Rules
from treekit.checkpoint.storage.files import PastLimit
from treekit.checkpoint.storage.locations import StorageOptions


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def open_source(
    source: object, at: At = None, storage_options: StorageOptions = None, registry: str = "auto"
) -> Checkpoint:
    """A path, an opened checkpoint, or a tree that may hold opened checkpoints."""
    if isinstance(source, str | bytes | os.PathLike):
        return _open.open(os.fsdecode(source), at=at, storage_options=storage_options)
    if isinstance(source, Checkpoint):
        return subtree(source, at)
    if source is None or isinstance(source, int | float | io.IOBase):
        cause = f"expected a path or a tree, got {type(source).__name__}."
        raise tree_error(None, cause, "Pass a str, a Path, or a tree of arrays.")
    try:
        return subtree(from_tree(source, registry), at)
    except PastLimit as error:
        raise tree_error(None, f"the tree can't be read: {error}.", "Use a part of it.") from None


def picks_nothing(argument: str, part: object, hint: str) -> Fault:
    cause = f"{argument}={show_value(part, 200)} picks nothing.{hint}"
    return Fault(None, cause, "Correct the pattern, or remove it.")


def apply_skipping(source: Checkpoint, rules: Rules, skip: Selector) -> Applied:
    """A pattern that picks none of the source's names is tried on those that the rules make."""

    def picked(checkpoint: Checkpoint, part: Selector) -> set[str]:
        pattern = str(part) if isinstance(part, Path) else part
        return {n.path[0] for n, yes in mark_leaves(checkpoint.entries, pattern, "jax") if yes}

    before = [(part, picked(source, part)) for part in selectors(skip)]
    applied = apply_rules(source, rules, {name for _, names in before for name in names})
    after = [(part, picked(applied.result, part)) for part, names in before if not names]
    for part, names in after:
        if not names:
            hint = Suggester()(str(part), node_names(source))
            applied.faults.append(picks_nothing("skip", part, hint))
    if late := {name for _, names in after for name in names}:
        last = apply_rules(applied.result, Rules(), late)
        return applied._replace(result=last.result, moves=applied.moves + last.moves)
    return applied

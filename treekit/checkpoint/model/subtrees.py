"""A part of a checkpoint as a checkpoint, and several checkpoints as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from treekit._core.errors import Suggester, tree_error
from treekit._core.paths import Path, show_value
from treekit.checkpoint.model import nesting as _nesting
from treekit.checkpoint.model.entry import Checkpoint, under
from treekit.checkpoint.model.nesting import FLAT, LEAF

At = str | tuple[Hashable, ...] | None


def at_name(at: At) -> str:
    if not isinstance(at, str | tuple | None):
        raise tree_error(None, f"at={show_value(at)} is not a name.", 'Write at="state.params".')
    return at if isinstance(at, str) else str(Path(at or ()))


def subtree(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """What lies under a name, without that prefix."""
    entries = {
        inner[len(name) + 1 :]: entry
        for inner, entry in checkpoint.entries.items()
        if inner == name or inner.startswith(f"{name}.")
    }
    if name in checkpoint.long_names:  # An NNX variable stands for its array.
        entries = {"": checkpoint[name]}
    found = _nodes_at(checkpoint.nesting, name)
    if not entries and not found:
        names = _nesting.node_names(checkpoint)
        hint = Suggester()(name, names)
        roots = [root for root in names if "." not in root]
        listed = ", ".join(roots[:8]) + (", …" if roots[8:] else "")
        cause = f"{checkpoint.origin} has nothing at {name!r}.{hint}"
        remedy = f"Its names start with {listed}." if roots else "It is empty."
        raise tree_error(None, cause, remedy)
    nesting = LEAF if list(entries) == [""] else found[0] if len(found) == 1 else FLAT
    return dataclasses.replace(checkpoint, entries=entries, nesting=nesting, format_state=None)


def _nodes_at(node: object, name: str) -> list[object]:
    """A key may have dots in it, so a name may lead to several places."""
    found, within = [], {}
    for key, child in _nesting.children(node):
        if str(key) == name:
            found.append(child)
        elif name.startswith(f"{key!s}."):
            found += _nodes_at(child, name.removeprefix(f"{key!s}."))
        elif str(key).startswith(f"{name}."):
            rest = str(key).removeprefix(f"{name}.")
            within[_nesting.WholeKey(rest) if type(key) is _nesting.WholeKey else rest] = child
    return [*found, within] if within else found


def beside(main: Checkpoint, others: Mapping[str, Checkpoint]) -> Checkpoint:
    """`main` as it is, and each of the `others` under its prefix."""
    entries, paths = dict(main.entries), main.paths
    for prefix, other in others.items():
        if taken := next((name for name in entries if f"{name}.".startswith(f"{prefix}.")), None):
            cause = f"{other.origin} can't go under {prefix!r}, since there is a {taken} already."
            raise tree_error(None, cause, "Choose another name for it.")
        entries.update(under(prefix, other))
        paths += other.paths
    nesting = main.nesting
    if others and nesting is not FLAT:
        nesting = _nesting.renest(nesting, entries, lambda name: name)
    return dataclasses.replace(main, entries=entries, nesting=nesting, paths=paths)

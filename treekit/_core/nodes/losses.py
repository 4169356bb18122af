"""What a tree loses when it is taken apart: ties, and state that is not among its leaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from treekit._core import peers
from treekit._core.compat import is_tracer
from treekit._core.errors import LossNotice
from treekit._core.hidden import attributes, holds_arrays
from treekit._core.nodes.shells import Shell
from treekit._core.nodes.statics import is_mutable, same_static, static_contents
from treekit._core.paths import Keys, show_path

Purpose = Literal["rebuild", "export"]
"""A tree that is rebuilt keeps its static data, but not its ties. An export has only its leaves."""


def spare_attributes(shell: Shell, node: object, children: Sequence[object]) -> dict[str, Any]:
    """The attributes of a node that are neither its children nor its static data."""
    if not shell.may_drop_attributes or peers.has_library_state(shell.type):
        return {}
    if not (found := attributes(node)):
        return {}
    kept = {*map(id, children), *map(id, static_contents(shell.data))}
    names = set(map(str, shell.keys))
    return {
        name: value
        for name, value in found.items()
        if name not in names and id(value) not in kept and not _only_lists(value, kept)
    }


def _only_lists(value: object, kept: set[int]) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, (dict, list, tuple)) and kept.issuperset(map(id, items))  # type: ignore[call-overload]


def dropped_attributes(shell: Shell, node: object, children: Sequence[object]) -> dict[str, Any]:
    """The attributes that the node would lack, or have otherwise, once it was rebuilt."""
    spare = spare_attributes(shell, node, children)
    if shell.registry == "python":  # a mapping lays its items out anew, and may shadow some
        own = set(map(id, children))
        return {name: item for name, item in spare.items() if holds_arrays(item, besides=own)}
    spare = {
        name: value
        for name, value in spare.items()
        if not is_tracer(value) and (not name.startswith("_") or holds_arrays(value))
    }
    if not spare:
        return spare
    try:
        twin = attributes(shell.close(children))
    except Exception:  # an export never rebuilds, so a class that can't be is not yet a fault
        return {name: value for name, value in spare.items() if holds_arrays(value)}
    return {
        name: value
        for name, value in spare.items()
        if name not in twin or not (is_tracer(twin[name]) or same_static(value, twin[name]))
    }


def dropped_notices(
    path: Keys, shell: Shell, node: object, children: Sequence[object]
) -> Iterator[LossNotice]:
    for name in dropped_attributes(shell, node, children):
        cause = f"this {shell.type.__name__} doesn't flatten this attribute, so it is dropped."
        yield LossNotice((*path, name), cause, "Make it a field, or a child of its class.")


def static_notices(path: Keys, shell: Shell, node: object) -> Iterator[LossNotice]:
    if has_static_arrays(shell):
        fields = shell.static(node).items()
        names = [name for name, value in fields if holds_arrays(value, in_functions=False)]
        for where in [(*path, name) for name in names] or [tuple(path)]:
            cause = "this holds an array, but is static data and not a leaf, so it is left out."
            yield LossNotice(where, cause, "Make it an ordinary field.")


def has_static_arrays(shell: Shell) -> bool:
    return shell.type is not dict and holds_arrays(shell.data, in_functions=False)


def can_be_tied(shell: Shell, node: object) -> bool:
    """Whether two of this node would behave otherwise than one, as two `nnx.Param`s do."""
    return shell.kind == "record" and is_mutable(node)


def tie_notice(path: Keys, first: Keys) -> LossNotice:
    cause = f"{show_path(first)} and {show_path(path)} are one object, and come back untied."
    return LossNotice(path, cause, "Tie them again afterwards. With NNX, pass nnx.state(model).")


class Screen:
    """Passes over the nodes that surely lose nothing, at little cost, for the length of a call."""

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose
        self.cleared: set[Shell] = set()
        """Shells whose every node loses nothing."""
        self._attribute_counts: dict[type, int] = {}

    def may_lose(self, shell: Shell, node: object, children: Sequence[object]) -> bool:
        """Whether the node has spare attributes or, in an export, static arrays."""
        if self._purpose == "export" and has_static_arrays(shell):
            return True
        count = len(getattr(node, "__dict__", ()))
        if shell.kind != "record" or self._attribute_counts.get(shell.type) != count:
            if spare_attributes(shell, node, children):
                return True
            self._attribute_counts[shell.type] = count
        if not shell.may_drop_attributes or (
            dataclasses.is_dataclass(node) and not is_mutable(node)
        ):
            self.cleared.add(shell)
        return False

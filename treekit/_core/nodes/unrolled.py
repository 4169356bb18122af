"""A structure's loops, written out as straight code for trees that come by again and again.

The loops cost more than all the rest of `Codec.encode`, and a tenth of a warm ravel. The source
holds only numbered names: keys and classes reach it as values, never as text.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treekit._core.dtypes import PyTree
from treekit._core.nodes.nodedefs import DictDef, NodeDef, NoneDef, SequenceDef

Branch = tuple[NodeDef, int, int, int]
"""An inner node: its nodedef, its slot, and the start and stop of its children's slots."""


def unrolled_split(
    branches: Sequence[Branch], leaf_slots: Sequence[int]
) -> Callable[[PyTree], Sequence[Any] | None]:
    """`Structure.split`. It raises KeyError for a dict with other keys."""
    lines: list[str] = []
    scope: dict[str, object] = {}
    for nodedef, slot, start, stop in branches:
        node, children = f"v{slot}", _names(range(start, stop))
        if type(nodedef) is NoneDef:
            lines.append(f"if {node} is not None: return None")
        elif type(nodedef) is SequenceDef or _has_string_keys(nodedef):
            cls = nodedef.type.__name__
            lines.append(
                f"if type({node}) is not {cls} or len({node}) != {stop - start}: return None"
            )
            if nodedef.type is dict:
                scope |= {f"k{child}": key for child, key in enumerate(nodedef.keys, start)}
                lines += [f"v{child} = {node}[k{child}]" for child in range(start, stop)]
            else:
                lines.append(f"[{children}] = {node}")
        else:
            scope[f"split{slot}"] = nodedef.split
            lines.append(f"if (children := split{slot}({node})) is None: return None")
            lines.append(f"[{children}] = children")
    return _function("v0", [*lines, f"return [{_names(leaf_slots)}]"], scope)


def unrolled_unflatten(
    branches: Sequence[Branch],
    leaf_slots: Sequence[int],
    unflattener: Callable[[NodeDef, int], Callable[[Sequence[object]], PyTree]],
) -> Callable[[Sequence[object]], PyTree]:
    """`Structure.unflatten`. `unflattener` gives the function that closes a nodedef in its slot."""
    lines = [f"[{_names(leaf_slots)}] = leaves"]
    scope: dict[str, object] = {}
    for nodedef, slot, start, stop in reversed(branches):
        children = _names(range(start, stop))
        if isinstance(nodedef, DictDef):
            slots = {key: child for child, key in enumerate(nodedef.keys, start)}
            scope |= {f"k{child}": key for key, child in slots.items()}
            node = "{" + ", ".join(f"k{slots[key]}: v{slots[key]}" for key in nodedef.order) + "}"
        elif type(nodedef) is SequenceDef:
            node = f"[{children}]" if nodedef.type is list else f"({children})"
        else:
            scope[f"close{slot}"] = unflattener(nodedef, slot)
            node = f"close{slot}([{children}])"
        lines.append(f"v{slot} = {node}")
    return _function("leaves", [*lines, "return v0"], scope)


def _has_string_keys(nodedef: NodeDef) -> bool:
    """1, 1.0 and True find one another in a dict, but have other names."""
    return type(nodedef) is DictDef and all(type(key) is str for key in nodedef.keys)


def _names(slots: Sequence[int]) -> str:
    return "".join(f"v{slot}, " for slot in slots)


def _function(argument: str, lines: list[str], scope: dict[str, Any]) -> Callable[[Any], Any]:
    source = "\n ".join([f"def unrolled({argument}):", *lines])
    exec(compile(source, "<treekit structure>", "exec"), scope)
    return scope.pop("unrolled")  # type: ignore[no-any-return]

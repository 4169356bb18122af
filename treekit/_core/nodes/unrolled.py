"""A structure's loops, written out as straight code for trees that come by again and again.

The loops cost more than all the rest of `Codec.encode`, and a tenth of a warm ravel. The source
holds only numbered names: keys and classes reach it as values, never as text.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treekit._core.compat import flatten_one_level
from treekit._core.dtypes import PyTree
from treekit._core.nodes.nodedefs import (
    DictDef,
    NamedTupleDef,
    NodeDef,
    NoneDef,
    OrderedDictDef,
    SequenceDef,
)
from treekit._core.nodes.registered import JaxDef, plain_fields
from treekit._core.nodes.statics import same_static

Branch = tuple[NodeDef, int, int, int]
"""An inner node: its nodedef, its slot, and the start and stop of its children's slots."""
Split = Callable[[PyTree], Sequence[Any] | None]
MOST_SLOTS = 20_000


def unrolled_split(
    branches: Sequence[Branch],
    leaf_slots: Sequence[int],
    tests: Mapping[int, Callable[[Any], bool]] | None = None,
    distinct: Sequence[int] = (),
) -> Split:
    """`Structure.split`. Given `tests`, it passes only what `unflatten` would give back as it is.

    Then dicts must be in order, and static data equal to JAX too. Some slots' nodes must pass
    their test, and those in the slots `distinct` must be as many objects.
    """
    is_exact = tests is not None
    scope = {"flatten": flatten_one_level, "same": _interchangeable if is_exact else same_static}
    lines = [line for branch in branches for line in _opening(branch, scope, is_exact)]
    for slot, test in (tests or {}).items():
        scope[f"test{slot}"] = test
        lines.append(f"if not test{slot}(v{slot}): return None")
    if len(distinct) > 1:
        lines.append(f"if len(set(map(id, [{_names(distinct)}]))) < {len(distinct)}: return None")
    body = [f" {line}" for line in (*lines, f"return [{_names(leaf_slots)}]")]
    return _function("v0", ["try:", *body, "except (KeyError, ValueError): return None"], scope)


def _interchangeable(data: Any, known: Any) -> bool:
    are_tuples = type(data) is tuple is type(known) and len(data) == len(known)
    if are_tuples and all(map(operator.is_, data, known)):
        return True
    return same_static(data, known) and (data == known) is True


def _opening(branch: Branch, scope: dict[str, Any], is_ordered: bool) -> list[str]:
    """Lines that name a node's children. For other keys or children, they may raise instead."""
    nodedef, slot, start, stop = branch
    node, children = f"v{slot}", _names(range(start, stop))
    if type(nodedef) is NoneDef:
        return [f"if {node} is not None: return None"]
    scope[f"cls{slot}"] = nodedef.type
    check = f"if type({node}) is not cls{slot}"
    if type(nodedef) is SequenceDef or (
        type(nodedef) is NamedTupleDef and not nodedef.type.__dictoffset__
    ):
        return [f"{check}: return None", f"[{children}] = {node}"]
    if type(nodedef) is OrderedDictDef or (is_ordered and isinstance(nodedef, DictDef)):
        scope[f"order{slot}"] = order = getattr(nodedef, "order", nodedef.keys)
        slots = {key: child for child, key in enumerate(nodedef.keys, start)}
        check += "" if nodedef.type is dict else f" or {node}.__dict__"
        return [
            f"{check} or not same(tuple({node}), order{slot}): return None",
            f"[{_names([slots[key] for key in order])}] = {node}.values()",
        ]
    if isinstance(nodedef, DictDef) and (classes := set(map(type, nodedef.keys))) <= {str, int}:
        if int in classes:  # 1, 1.0 and True find one another in a dict, but have other names
            check += f" or not {{str, int}}.issuperset(map(type, {node}))"
        scope |= {f"k{child}": key for child, key in enumerate(nodedef.keys, start)}
        items = [f"v{child} = {node}[k{child}]" for child in range(start, stop)]
        return [f"{check} or len({node}) != {stop - start}: return None", *items]
    if type(nodedef) is JaxDef:
        scope[f"data{slot}"] = nodedef.data
        if nodedef.attribute_count is not None:
            check += f" or len({node}.__dict__) != {nodedef.attribute_count}"
        return [
            f"{check}: return None",
            f"[{children}], data = flatten({node})",
            f"if data is not data{slot} and not same(data, data{slot}): return None",
        ]
    scope[f"split{slot}"] = nodedef.split
    return [f"if (items := split{slot}({node})) is None: return None", f"[{children}] = items"]


def unrolled_unflatten(
    branches: Sequence[Branch],
    leaf_slots: Sequence[int],
    mutable_slots: set[int],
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
        elif type(nodedef) is NoneDef:
            node = "None"
        elif type(nodedef) is NamedTupleDef and not nodedef.data:
            scope |= {f"cls{slot}": nodedef.type, "new": tuple.__new__}
            node = f"new(cls{slot}, ({children}))"
        elif slot not in mutable_slots and (fields := _stored_fields(nodedef, start, scope)):
            scope |= {f"cls{slot}": nodedef.type, "blank": object.__new__}
            lines.append(f"(v{slot} := blank(cls{slot})).__dict__.update({{{fields}}})")
            continue
        else:
            scope[f"close{slot}"] = unflattener(nodedef, slot)
            node = f"close{slot}([{children}])"
        lines.append(f"v{slot} = {node}")
    return _function("leaves", [*lines, "return v0"], scope)


def _stored_fields(nodedef: NodeDef, start: int, scope: dict[str, object]) -> str:
    """A dataclass's attributes as a dict's items, if its constructor would only store them."""
    cls: Any = nodedef.type
    fields = plain_fields(cls) if type(nodedef) is JaxDef else None
    if fields is None or not _only_stores(cls):
        return ""
    values = {key: f"v{child}" for child, key in enumerate(nodedef.keys, start)}
    for name, value in zip(fields.static, nodedef.data):
        scope[values.setdefault(name, f"static{len(scope)}")] = value
    items = []
    for field in dataclasses.fields(cls):
        scope[key := f"field{len(scope)}"] = field.name
        items.append(f"{key}: {values[field.name]}")
    return ", ".join(items)


def _only_stores(cls: Any) -> bool:
    """Whether `dataclass` wrote this class's constructor, and it calls none of the class's code."""
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    is_frozen = cls.__dataclass_params__.frozen
    return (
        getattr(code, "co_filename", None) == "<string>"
        and getattr(code, "co_qualname", "").startswith("__create_fn__")
        and not hasattr(cls, "__post_init__")
        and (is_frozen or cls.__setattr__ is object.__setattr__)
        and cls.__new__ is object.__new__
        and type(cls).__call__ is type.__call__
    )


def _names(slots: Sequence[int]) -> str:
    return "".join(f"v{slot}, " for slot in slots)


def _function(argument: str, lines: list[str], scope: dict[str, Any]) -> Callable[[Any], Any]:
    source = "\n ".join([f"def unrolled({argument}):", *lines])
    exec(compile(source, "<treekit structure>", "exec"), scope)
    return scope.pop("unrolled")  # type: ignore[no-any-return]

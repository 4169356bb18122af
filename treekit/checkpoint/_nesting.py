"""A checkpoint's containers, apart from its values.

A nesting is made of dicts, lists, tuples and None, with LEAF wherever an entry goes. The entry's
name is the keys on the way to it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from treekit.checkpoint.storage.files import (
    MAX_DEPTH,
    MAX_ENTRIES,
    MAX_NAME_LENGTH,
    check_limit,
    unique,
)


class _Mark(enum.Enum):
    LEAF = "leaf"
    FLAT = "flat"  # In place of a nesting: only the names are known.


LEAF, FLAT = _Mark.LEAF, _Mark.FLAT


def _items(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node))


def _is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple)


def check_name(name: str) -> None:
    check_limit(len(name), MAX_NAME_LENGTH, "the length of a name")
    check_limit(name.count(".") + 1, MAX_DEPTH, "its nesting")


def fill(tree: Any, leaf: Callable[[str, Any], Any]) -> Any:
    """A copy of `tree` with `leaf(name, value)` at each leaf. It enforces the limits."""
    count = 0

    def visit(node: Any, prefix: str) -> Any:
        nonlocal count
        if not _is_container(node):
            return None if node is None else leaf(prefix[:-1], node)
        count += len(node)
        check_limit(count, MAX_ENTRIES, "its number of entries")
        check_name(prefix[:-1])
        if isinstance(node, dict):
            return {key: visit(child, f"{prefix}{key!s}.") for key, child in node.items()}
        children = [visit(child, f"{prefix}{index}.") for index, child in enumerate(node)]
        return children if isinstance(node, list) else tuple(children)

    return visit(tree, "")


def separate(tree: Any) -> tuple[Any, dict[str, Any]]:
    """The nesting of a tree of builtins, and its leaves by name."""
    leaves: list[tuple[str, Any]] = []

    def take(name: str, value: Any) -> Any:
        leaves.append((name, value))
        return LEAF

    return fill(tree, take), unique(leaves)


def _nodes(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix[:-1], node
    if _is_container(node):
        for key, child in _items(node):
            yield from _nodes(child, f"{prefix}{key!s}.")


def nest(
    names: Collection[str], old: Any = FLAT, rename: Callable[[str], str | None] = lambda name: name
) -> Any:
    """The nesting that dotted `names` spell, with what `old` knows and names can't say: its
    sequences, its keys that are not strings and its leafless nodes, each where `rename` puts it.
    """
    ends: dict[str, Any] = {}
    models: dict[str | None, Any] = {None: old}
    wanted = set(names)
    for old_name, node in _nodes(old):
        name = None if node is old else rename(old_name)
        if name is None:
            continue
        if node is LEAF:
            if name in wanted:
                ends[name] = LEAF
        elif node:
            models[name] = node
        elif name not in wanted:
            ends[name] = node
    ends.update(dict.fromkeys(names, LEAF))

    root: dict[str, Any] = {}
    for name, end in ends.items():
        branch, start = root, 0
        # Where `a` is an end itself, `a.b` stays one key beside it.
        while (dot := name.find(".", start)) >= 0 and name[:dot] not in ends:
            branch, start = branch.setdefault(name[start:dot], {}), dot + 1
        branch[name[start:]] = end

    def remodel(node: Any, name: str | None) -> Any:
        if not isinstance(node, dict) or not node:
            return node
        prefix, model = "" if name is None else f"{name}.", models.get(name)
        children = {key: remodel(child, prefix + key) for key, child in node.items()}
        positions = [str(index) for index in range(len(children))]
        if isinstance(model, list | tuple) and children.keys() == set(positions):
            return type(model)(children[position] for position in positions)
        keys = {str(key): key for key, _ in _items(model)} if _is_container(model) else {}
        return {keys.get(key, key): child for key, child in children.items()}

    return remodel(root, None)


def renest(old: Any, names: Collection[str], rename: Callable[[str], str | None]) -> Any:
    """The nesting after rules have changed the names."""
    if old is FLAT or separate(old)[1].keys() == set(names):
        return old
    if isinstance(old, dict) and all(type(k) is str and v is LEAF for k, v in old.items()):
        return FLAT
    return nest(names, old, rename)


def for_library(nesting: Any, values: Mapping[str, Any], *, lists: bool) -> Any:
    """The tree that Flax or Orbax sees: string keys, dotted names nested, and never empty."""

    def visit(node: Any, prefix: str) -> Any:
        if not _is_container(node):
            return None if node is None else values.get(prefix[:-1])
        children = {str(key): visit(child, f"{prefix}{key!s}.") for key, child in _items(node)}
        if lists and not isinstance(node, dict):
            return type(node)(children.values())
        return children

    return visit(nest(values, nesting), "") or {"": None}


def to_json(node: Any) -> Any:
    if isinstance(node, dict):
        return {"dict": [[_key_to_json(key), to_json(child)] for key, child in node.items()]}
    if isinstance(node, list | tuple):
        return {type(node).__name__: [to_json(child) for child in node]}
    return None if node is None else node.value


def from_json(data: Any, depth: int = 0) -> Any:
    check_limit(depth, MAX_DEPTH, "its nesting")
    if data is None or data == LEAF.value or (data == FLAT.value and not depth):
        return None if data is None else _Mark(data)
    [(kind, children)] = data.items()
    if kind == "dict":
        return unique([(_key_from_json(k), from_json(child, depth + 1)) for k, child in children])
    return {"list": list, "tuple": tuple}[kind](from_json(child, depth + 1) for child in children)


def plain_key(key: Any) -> Any:
    """`key` if a file can hold it, and otherwise its name."""
    if type(key) is tuple and all(plain_key(part) is part for part in key):
        return key
    return key if key is None or type(key) in (str, int, bool, float, bytes) else str(key)


def _key_to_json(key: Any) -> Any:
    key = plain_key(key)
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    return {"bytes": key.hex()} if isinstance(key, bytes) else key


def _key_from_json(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(map(_key_from_json, key))
    return bytes.fromhex(key["bytes"]) if isinstance(key, dict) else key

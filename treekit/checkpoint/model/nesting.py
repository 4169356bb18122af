"""A checkpoint's containers, apart from its values.

A nesting is made of dicts, lists, tuples and None, with LEAF wherever an entry goes. The entry's
name is the keys on the way to it. A nesting that Flax or Orbax wrote also has the three subclasses
below, which say what a conversion must keep and what the file could not tell.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from treekit.checkpoint.storage.limits import (
    MAX_DEPTH,
    MAX_ENTRIES,
    MAX_NAME_LENGTH,
    check_limit,
    unique,
)

Nesting: TypeAlias = object
Json: TypeAlias = Any
_Unwrap: TypeAlias = Callable[[object], object] | None


class _Mark(enum.Enum):
    LEAF = "leaf"
    FLAT = "flat"  # In place of a nesting: only the names are known.


LEAF, FLAT = _Mark.LEAF, _Mark.FLAT


class WholeKey(str):
    """A key with a dot in it that must stay one key. Any other is nested for Flax and Orbax."""


class MaybeList(dict[object, Nesting]):
    """Flax stores a list or a tuple as a dict with the keys "0", "1", and so on."""


class MaybeEmpty(tuple[()]):
    """None. Orbax stores a namedtuple with no fields, such as optax's EmptyState, as None too."""


_CONTAINERS = (dict, list, tuple)


def children(node: Nesting) -> Iterable[tuple[object, Nesting]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def nodes(
    node: Nesting, prefix: str = "", key: object = None
) -> Iterator[tuple[str, object, Nesting]]:
    """The name, the key and the node at every level, parents first."""
    yield prefix[:-1], key, node
    for inner, child in children(node):
        yield from nodes(child, f"{prefix}{inner!s}.", inner)


def _are_positions(keys: Collection[object]) -> bool:
    return "0" in keys and set(keys) == set(map(str, range(len(keys))))


def check_name(name: str) -> None:
    check_limit(len(name), MAX_NAME_LENGTH, "the length of a name")
    check_limit(name.count(".") + 1, MAX_DEPTH, "its nesting")


def fill(tree: object, leaf: Callable[[str, object], object], unwrap: _Unwrap = None) -> object:
    """Plain builtins like `tree`, with `leaf(name, value)` at each leaf. It enforces the limits.

    `unwrap` may replace each node first.
    """
    count = 0

    def visit(node: object, prefix: str) -> object:
        nonlocal count
        node = unwrap(node) if unwrap else node
        if node is None or isinstance(node, MaybeEmpty):
            return None
        if not isinstance(node, _CONTAINERS):
            return leaf(prefix[:-1], node)
        count += len(node)
        check_limit(count, MAX_ENTRIES, "its number of entries")
        check_name(prefix[:-1])
        if isinstance(node, dict):
            return {
                str(key) if type(key) is WholeKey else key: visit(child, f"{prefix}{key!s}.")
                for key, child in node.items()
            }
        filled = [visit(child, f"{prefix}{index}.") for index, child in enumerate(node)]
        return filled if isinstance(node, list) else tuple(filled)

    return visit(tree, "")


def separate(tree: object, unwrap: _Unwrap = None) -> tuple[Nesting, dict[str, object]]:
    """The nesting of a tree of builtins, and its leaves by name."""
    leaves: list[tuple[str, object]] = []

    def take(name: str, value: object) -> Nesting:
        leaves.append((name, value))
        return LEAF

    return fill(tree, take, unwrap), unique(leaves)


def mark(node: Nesting, applies: Callable[[type, str], bool], prefix: str = "") -> Nesting:
    """Use each of the three subclasses wherever it could stand and `applies(subclass, name)`."""
    if node is None:
        return MaybeEmpty() if applies(MaybeEmpty, prefix[:-1]) else None
    if not isinstance(node, _CONTAINERS):
        return node
    marked = {}
    for key, child in children(node):
        name = f"{prefix}{key!s}"
        is_whole = isinstance(key, str) and "." in key and applies(WholeKey, name)
        marked[WholeKey(key) if is_whole else key] = mark(child, applies, f"{name}.")
    if not isinstance(node, dict):
        return type(node)(marked.values())
    return (
        MaybeList(marked) if _are_positions(marked) and applies(MaybeList, prefix[:-1]) else marked
    )


def as_written(nesting: Nesting, unsure: type | None = None) -> Nesting:
    """A nesting whose keys a conversion keeps, from a format that can't tell what `unsure` is."""
    return mark(nesting, lambda kind, _: kind in (WholeKey, unsure))


def marks(nesting: Nesting) -> dict[type, list[str]]:
    """The names at which each of the three subclasses stands."""
    found: dict[type, list[str]] = {}
    for name, key, node in nodes(nesting):
        for kind in (type(key), type(node)):
            if kind in (WholeKey, MaybeList, MaybeEmpty):
                found.setdefault(kind, []).append(name)
    return found


def nest(
    names: Collection[str],
    old: Nesting = FLAT,
    rename: Callable[[str], str | None] = lambda name: name,
) -> Nesting:
    """The nesting that dotted `names` spell, with what `old` knows and names can't say: its
    sequences, its keys that are not plain strings and its leafless nodes, each where `rename`
    puts it.
    """
    ends: dict[str, Nesting] = {}
    models: dict[str | None, Nesting] = {None: old}
    whole: dict[str, int] = {}  # A node's name -> where its WholeKey starts.
    wanted = set(names)
    for old_name, key, node in nodes(old):
        name = None if node is old else rename(old_name)
        if name is None:
            continue
        if type(key) is WholeKey and f".{name}".endswith(f".{key}"):
            whole[name] = len(name) - len(key)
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
        dots = [at for at, char in enumerate(name) if char == "."]
        for stop in [*dots, len(name)] if whole else ():
            dots = [dot for dot in dots if not whole.get(name[:stop], stop) <= dot < stop]
        branch, start = root, 0
        for dot in dots:
            if name[:dot] in ends:  # Where `a` is an end itself, `a.b` stays one key beside it.
                break
            branch, start = branch.setdefault(name[start:dot], {}), dot + 1
        branch[name[start:]] = end

    def remodel(node: Nesting, name: str | None) -> Nesting:
        if not isinstance(node, dict) or not node:
            return node
        prefix, model = "" if name is None else f"{name}.", models.get(name)
        built = {key: remodel(child, prefix + key) for key, child in node.items()}
        if isinstance(model, list | tuple) and _are_positions(built):
            ordered = [built[str(position)] for position in range(len(built))]
            return ordered if isinstance(model, list) else tuple(ordered)
        if isinstance(model, MaybeList) and _are_positions(built):
            return MaybeList(built.items())
        keys = {str(key): key for key, _ in children(model)}
        return {
            WholeKey(key) if whole.get(prefix + key) == len(prefix) else keys.get(key, key): child
            for key, child in built.items()
        }

    return remodel(root, None)


def renest(old: Nesting, names: Collection[str], rename: Callable[[str], str | None]) -> Nesting:
    """The nesting after rules have changed the names."""
    if old is FLAT or separate(old)[1].keys() == set(names):
        return old
    if type(old) is dict and all(type(k) is str and v is LEAF for k, v in old.items()):
        return FLAT
    return nest(names, old, rename)


def for_library(nesting: Nesting, values: Mapping[str, object], *, lists: bool) -> Json:
    """The tree that Flax or Orbax sees: string keys, dotted names nested, and never empty."""

    def visit(node: Nesting, prefix: str) -> object:
        if node is None or isinstance(node, MaybeEmpty):
            return None
        if not isinstance(node, _CONTAINERS):
            return values.get(prefix[:-1])
        built = {str(key): visit(child, f"{prefix}{key!s}.") for key, child in children(node)}
        return type(node)(built.values()) if lists and not isinstance(node, dict) else built

    has_dots = any(type(key) is str and "." in key for _, key, _ in nodes(nesting))
    if has_dots or not isinstance(nesting, _CONTAINERS):
        nesting = nest(values, nesting)
    return visit(nesting, "") or {"": None}


def to_json(node: Nesting) -> Json:
    if isinstance(node, _Mark):
        return node.value
    if node is None or isinstance(node, MaybeEmpty):
        return None
    if isinstance(node, dict):
        return {"dict": [[_key_to_json(key), to_json(child)] for key, child in node.items()]}
    return {type(node).__name__: [to_json(child) for _, child in children(node)]}


def from_json(data: Json, depth: int = 0) -> Nesting:
    check_limit(depth, MAX_DEPTH, "its nesting")
    if data is None or data == LEAF.value or (data == FLAT.value and not depth):
        return None if data is None else _Mark(data)
    [(kind, inner)] = data.items()
    if kind == "dict":
        return unique([(_key_from_json(key), from_json(child, depth + 1)) for key, child in inner])
    return {"list": list, "tuple": tuple}[kind](from_json(child, depth + 1) for child in inner)


def plain_key(key: object) -> object:
    """`key` if a file can hold it, and otherwise its name."""
    if type(key) is tuple and all(plain_key(part) is part for part in key):
        return key
    return key if key is None or type(key) in (str, int, bool, float, bytes) else str(key)


def _key_to_json(key: object) -> Json:
    key = plain_key(key)
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    return {"bytes": key.hex()} if isinstance(key, bytes) else key


def _key_from_json(key: Json) -> object:
    if isinstance(key, list):
        return tuple(map(_key_from_json, key))
    return bytes.fromhex(key["bytes"]) if isinstance(key, dict) else key

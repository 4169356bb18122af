"""A checkpoint's containers, apart from its values.

A nesting is made of dicts, lists, tuples and None, with LEAF wherever an entry goes. The entry's
name is the keys on the way to it.
"""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from treekit.checkpoint.storage import limits
from treekit.checkpoint.storage.limits import check_count, check_name, unique

Nesting: TypeAlias = object
Json: TypeAlias = Any
_Unwrap: TypeAlias = Callable[[object], object] | None


class _Mark(enum.Enum):
    FLAT = "flat"


LEAF = ...  # The cycle collector leaves a dict of these alone, as it would not one of enums.
FLAT = _Mark.FLAT  # In place of a nesting: only the names are known.


class WholeKey(str):
    """A key with a dot in it that must stay one key. Any other is nested for Flax and Orbax."""


_CONTAINERS = (dict, list, tuple)
PLAIN_KEYS = frozenset({type(None), str, int, bool, float, bytes})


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


def keys_in(nesting: Nesting) -> list[object]:
    """The keys of all its dicts. Few are unusual, and this is far quicker than naming each node."""
    found, pending = list[object](), [nesting] if isinstance(nesting, _CONTAINERS) else []
    for node in pending:
        if isinstance(node, dict):
            found += node
            node = node.values()  # type: ignore[assignment]
        pending += [child for child in node if child is not LEAF and child]
    return found


def are_positions(keys: Collection[object]) -> bool:
    return "0" in keys and set(keys) == set(map(str, range(len(keys))))


def as_sequence(by_position: Mapping[str, Nesting], model: Nesting) -> Nesting:
    """A list or a tuple, as `model` is."""
    items = [by_position[str(position)] for position in range(len(by_position))]
    return items if isinstance(model, list) else tuple(items)


def node_names(names: Iterable[str]) -> list[str]:
    """The names of some leaves, and of every node above them."""
    paths = (itertools.accumulate(name.split("."), "{}.{}".format) for name in names)
    return list(dict.fromkeys(itertools.chain.from_iterable(paths)))


def fill(node: Nesting, leaf: Callable[[str], object], prefix: str = "") -> object:
    """Plain builtins, with `leaf(name)` in each entry's place."""
    if node is LEAF:
        return leaf(prefix[:-1])
    if isinstance(node, dict):
        return {
            str(key) if type(key) is WholeKey else key: fill(child, leaf, f"{prefix}{key!s}.")
            for key, child in node.items()
        }
    if isinstance(node, list | tuple):
        return type(node)([fill(child, leaf, f"{prefix}{k}.") for k, child in enumerate(node)])
    return None


def separate(tree: object, unwrap: _Unwrap = None) -> tuple[Nesting, dict[str, object]]:
    """The nesting of a tree of builtins, and its leaves by name. It enforces the limits.

    `unwrap` may replace each node first.
    """
    leaves: dict[str, object] = {}
    count = 0

    def visit(node: object, name: str, dot: str = ".") -> Nesting:
        nonlocal count
        if (node := unwrap(node) if unwrap else node) is None:
            return None
        if not isinstance(node, _CONTAINERS):
            if name in leaves:
                unique([(name, node)] * 2)
            leaves[name] = node
            return LEAF
        count, prefix = count + len(node), name + dot
        if count > limits.MAX_ENTRIES or len(name) >= limits.MAX_DEPTH:
            check_count(count)
            check_name(name)
        if isinstance(node, dict):
            return {key: visit(child, f"{prefix}{key!s}") for key, child in node.items()}
        items = [visit(child, f"{prefix}{index}") for index, child in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)

    return visit(tree, "", dot=""), leaves


def as_written(node: Nesting, only: Collection[str] | None = None, prefix: str = "") -> Nesting:
    """With each dotted key, or `only` those at these names, as a `WholeKey`."""
    are_plain = not prefix and all(type(k) is str and "." not in k for k in keys_in(node))
    if are_plain or not isinstance(node, _CONTAINERS):
        return node
    marked = {}
    for key, child in children(node):
        name = f"{prefix}{key!s}"
        is_whole = isinstance(key, str) and "." in key and (only is None or name in only)
        marked[WholeKey(key) if is_whole else plain_key(key)] = as_written(child, only, f"{name}.")
    return marked if isinstance(node, dict) else type(node)(marked.values())


def whole_keys(nesting: Nesting) -> list[str]:
    return [name for name, key, _ in nodes(nesting) if type(key) is WholeKey]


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
        dots = [found.start() for found in re.finditer(r"\.", name)]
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
        if isinstance(model, list | tuple) and are_positions(built):
            return as_sequence(built, model)
        keys = {str(key): key for key, _ in children(model)}
        return {
            WholeKey(key) if whole.get(prefix + key) == len(prefix) else keys.get(key, key): child
            for key, child in built.items()
        }

    return remodel(root, None)


def renest(old: Nesting, names: Collection[str], rename: Callable[[str], str | None]) -> Nesting:
    """The nesting after rules have changed the names."""
    if old is FLAT or (leaves := separate(old)[1].keys()) == set(names):
        return old
    if type(old) is dict and all(type(k) is str and v is LEAF for k, v in old.items()):
        return FLAT
    if leaves > set(names):  # Some were left out, and the others keep their keys.
        return as_written(nest(names, as_written(old), rename), set(whole_keys(old)))
    return nest(names, old, rename)


def with_text_keys(node: Nesting, *, lists: bool) -> Nesting:
    """Without `lists`, a sequence becomes a dict of its positions."""
    if not isinstance(node, _CONTAINERS):
        return node
    built = {str(key): with_text_keys(child, lists=lists) for key, child in children(node)}
    return type(node)(built.values()) if lists and not isinstance(node, dict) else built


def for_library(nesting: Nesting, values: Mapping[str, object], *, lists: bool) -> Json:
    """The tree that Flax or Orbax sees: string keys, dotted names nested, and never empty."""
    has_dots = any(type(key) is str and "." in key for key in keys_in(nesting))
    if has_dots or not isinstance(nesting, _CONTAINERS):
        nesting = nest(values, nesting)
    return fill(with_text_keys(nesting, lists=lists), values.get) or {"": None}


def to_json(node: Nesting) -> Json:
    if isinstance(node, dict):
        pairs = [
            (key if type(key) is str else _key_to_json(key), "leaf" if x is LEAF else to_json(x))
            for key, x in node.items()
        ]
        return {"dict": pairs}
    if isinstance(node, list | tuple):
        return {type(node).__name__: ["leaf" if x is LEAF else to_json(x) for x in node]}
    return "leaf" if node is LEAF else node and "flat"


class _ParsedList(list[object]):
    """A list of the nesting, as opposed to one of the JSON that spells it."""


def json_object(pairs: list[tuple[str, Json]]) -> object:
    """For the JSON parser. It makes a container at once, so that lists of pairs don't pile up."""
    if len(pairs) == 1 and type(inner := pairs[0][1]) is list:
        if (kind := pairs[0][0]) == "dict":
            return unique([(k if type(k) is str else _key_from_json(k), x) for k, x in inner])
        if kind in ("list", "tuple"):
            return _ParsedList(inner) if kind == "list" else tuple(inner)
    return dict(pairs)


def from_json(data: Json) -> tuple[Nesting, Collection[str]]:
    """The nesting that `json_object` has parsed, and the names of its entries."""
    nesting, leaves = (FLAT, {}) if data == "flat" else separate(data)
    if set(leaves.values()) - {"leaf", LEAF}:
        raise ValueError("treekit's metadata has containers that don't parse")
    return nesting, leaves


def plain_key(key: object) -> object:
    """`key` if a file can hold it, and otherwise its name."""
    if type(key) is tuple and all(plain_key(part) is part for part in key):
        return key
    return key if type(key) in PLAIN_KEYS else str(key)


def _key_to_json(key: object) -> Json:
    key = plain_key(key)
    if isinstance(key, tuple):
        return [_key_to_json(part) for part in key]
    return {"bytes": key.hex()} if isinstance(key, bytes) else key


def _key_from_json(key: Json) -> object:
    if isinstance(key, list):
        return tuple(map(_key_from_json, key))
    return bytes.fromhex(key["bytes"]) if isinstance(key, dict) else key

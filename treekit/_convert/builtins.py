"""`to_builtins` and `from_builtins`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from treekit._convert.namedtuples import record_class
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, name_clash, raise_faults, tree_error
from treekit._core.leaves import is_code, reading_fault
from treekit._core.nodes.losses import Screen
from treekit._core.nodes.matching import ABSENT, match, missing
from treekit._core.nodes.registries import Openers, UnsortableKeysError
from treekit._core.nodes.shells import BUILTIN_TYPES, Opener, Shell
from treekit._core.nodes.structure import Structure, flatten
from treekit._core.paths import Key, show_value

T = TypeVar("T")


_SHALLOW = 24


class _NeedsCareError(Exception):
    """The quick way keeps no paths, so it leaves cycles, odd keys and losses to the other."""


def to_builtins(
    tree: PyTree, records: Literal["dict", "namedtuple"] = "dict", *, registry: str = "auto"
) -> PyTree:
    """`tree` made of dicts, tuples, namedtuples and None, around the very same leaves.

    >>> import dataclasses
    >>> Step = dataclasses.make_dataclass("Step", ["reward", "info"])
    >>> tk.to_builtins(Step(1.0, [2, 3]))
    {'reward': 1.0, 'info': (2, 3)}
    >>> tk.to_builtins(Step(1.0, [2, 3]), records="namedtuple")
    Step(reward=1.0, info=(2, 3))
    """
    if records not in ("dict", "namedtuple"):
        raise tree_error(None, f"records is {show_value(records)}.", 'Use "dict" or "namedtuple".')
    build = _as_builtin if records == "dict" else _as_namedtuple
    with contextlib.suppress(_NeedsCareError, UnsortableKeysError):
        return _convert_shallow(tree, build, Openers(registry))
    leaves, structure = flatten(tree, registry, "export")
    raise_faults(key_clashes(structure, only_unsortable=True))
    return structure.fold(leaves, lambda _, shell, children: build(shell, children))


def _convert_shallow(
    tree: PyTree, build: Callable[[Shell, list[Any]], Any], openers: Openers
) -> PyTree:
    known, records_are_dicts = openers.known, build is _as_builtin
    screen = Screen("export")
    cleared = screen.cleared

    def convert(node: object, open_node: Opener, depth: int) -> PyTree:
        if depth > _SHALLOW:
            raise _NeedsCareError
        shell, children = open_node(node)
        is_safe = shell in cleared or shell.type in BUILTIN_TYPES
        if not is_safe and screen.may_lose(shell, node, children):
            raise _NeedsCareError
        is_dict = records_are_dicts and shell.is_dict_like
        keys, index = shell.keys, 0
        built: Any = {} if is_dict else list(children)
        for child in children:
            try:
                opener = known[type(child)]
            except KeyError:
                opener = openers.learn(child)
            if opener is not None:
                child = convert(child, opener, depth + 1)
            built[keys[index] if is_dict else index] = child
            index += 1  # noqa: SIM113  (enumerate costs a tenth of the whole)
        return built if is_dict else build(shell, built)

    opener = openers.opener(tree)
    return tree if opener is None else convert(tree, opener, 0)


def _as_builtin(shell: Shell, children: list[Any]) -> PyTree:
    kind = shell.kind
    if kind == "record" or kind == "mapping":
        named = dict(zip(shell.keys if shell.is_dict_like else map(str, shell.keys), children))
        if len(named) < len(children):
            raise _NeedsCareError
        return named
    if kind == "namedtuple":
        return tuple.__new__(shell.type, children)
    return None if kind == "none" else tuple(children)


def _as_namedtuple(shell: Shell, children: list[Any]) -> PyTree:
    cls = record_class(shell.type.__name__, shell.keys) if shell.kind == "record" else None
    return _as_builtin(shell, children) if cls is None else tuple.__new__(cls, children)


def key_clashes(structure: Structure, *, only_unsortable: bool = False) -> list[Fault]:
    """A fault for each two keys of one node that are the same as strings."""
    faults = []
    for path, shell in structure.nodes():
        if shell.kind in ("mapping", "record") and not (only_unsortable and shell.is_dict_like):
            first: dict[str, Key] = {}
            for key in shell.keys:
                if first.setdefault(str(key), key) is not key:
                    faults.append(name_clash((*path, key), first[str(key)], key, str(key)))
    return faults


def from_builtins(data: PyTree, like: T, *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `data`, by name.

    >>> tk.from_builtins({"b": [2, 3], "0": 1}, like={0: 0, "b": (0, 0), "act": abs})
    {0: 1, 'b': (2, 3), 'act': <built-in function abs>}
    """
    own, structure = flatten(like, registry, "rebuild")
    found, faults = match(structure, data)
    return fill(structure, found, own, faults)  # type: ignore[no-any-return]


def fill(
    structure: Structure, found: Sequence[Any], own: Sequence[Any], faults: list[Fault]
) -> PyTree:
    """Close `structure` around `found`, taking absent functions and strings from `own`."""
    if type(ABSENT) in set(map(type, found)):
        found, absent = list(found), list[Fault]()
        for index, path in enumerate(structure.paths):
            if found[index] is ABSENT and is_code(own[index]):
                found[index] = own[index]
                absent += filter(None, [reading_fault(own[index], path)])
            elif found[index] is ABSENT:
                absent.append(missing(path))
        faults = absent + faults
    raise_faults(faults)
    return structure.unflatten(found)

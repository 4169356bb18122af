"""`to_flat` and `from_flat`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from treekit._convert.builtins import fill
from treekit._core.dtypes import PyTree
from treekit._core.errors import Fault, check_argument, name_clash, tree_error
from treekit._core.leaves import show_leaf
from treekit._core.names import pair_names
from treekit._core.nodes.matching import ABSENT, unexpected
from treekit._core.nodes.structure import flatten
from treekit._core.paths import Key

T = TypeVar("T")


def to_flat(tree: PyTree, sep: str = ".", *, registry: str = "auto") -> dict[str, Any]:
    """A flat dict with each leaf under its dotted name.

    >>> tk.to_flat({"layers": [{"w": 1.0}, {"w": 2.0}]})
    {'layers.0.w': 1.0, 'layers.1.w': 2.0}
    """
    check_argument("sep", sep, str, 'a string, such as "/"')
    leaves, structure = flatten(tree, registry, "export")
    return dict(zip(structure.names(sep), leaves))


def from_flat(flat: Mapping[Key, object], like: T, sep: str = ".", *, registry: str = "auto") -> T:
    """A tree with the classes and static data of `like`, and the leaves of `flat`, by name.

    >>> tk.from_flat({"layers.0.w": 5.0}, like={"layers": [{"w": 0.0}]})
    {'layers': [{'w': 5.0}]}

    The keys of `flat` may be paths too, as `select` gives them.
    """
    if not isinstance(flat, Mapping):
        raise tree_error(
            None, f"`flat` is {show_leaf(flat)}.", "Pass a dict of names, or use from_builtins."
        )
    check_argument("sep", sep, str, 'a string, such as "/"')
    own, structure = flatten(like, registry, "rebuild")
    faults: list[Fault] = []
    keys: dict[str, Key] = {}
    for key in flat:
        name = sep.join(map(str, key)) if isinstance(key, tuple) else str(key)
        if keys.setdefault(name, key) is not key:
            faults.append(name_clash((name,), keys[name], key, name))
    names = pair_names(structure, keys, sep)
    found = [ABSENT if name is None else flat[keys.pop(name)] for name in names]
    faults += [unexpected(name.split(sep) if sep else [name]) for name in keys]
    return fill(structure, found, own, faults)  # type: ignore[no-any-return]
